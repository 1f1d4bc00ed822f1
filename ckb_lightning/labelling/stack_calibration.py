"""Correcting the stack, which has learnt only the source, by a few true labels of the target.

The *stack* is a weighted mean of boosted trees and linear models. A prediction blends it with a
network that learns the *consensus*: the pseudo-labels of an ensemble that has adapted to the
target. Here the consensus stands in for that network.

A few labels cannot teach a model anew, but they do show how common each class is, or how far the
values are off. They also show whether the consensus deserves more weight.
"""

import torch
from torch import Tensor

from ckb_lightning.labelling.blend import snap_weight
from ckb_lightning.labelling.stack import Stack

#: A fit with a source calibrates the stack on up to this many target labels, and trains the stack
#: on any further ones.
CALIBRATION_ROWS = 200

#: The weights that are tried for the stack go from 0 to its present one in this many equal steps.
_WEIGHT_STEPS = 4
#: The stack's weight is lowered only if that gains this much in the labels' log-likelihood.
_CLEAR_GAIN = 4
#: The offset of values is shrunk towards 0, as if this many further rows had no error.
_PRIOR_ROWS = 3
#: The steps of Newton's method that find the offsets of logits.
_NEWTON_STEPS = 30


def calibrate_on_target_labels(
    stack: Stack, rows: Tensor, labels: Tensor, consensus: Tensor | None = None
) -> None:
    """Fit the stack's offset to true labels, and lower its weight if they favour the ensemble.

    The *offset* is what the stack adds to each of its logits or values.

    Args:
        stack: The stack, which is changed in place.
        rows: The labelled target rows' vectors, (n, width).
        labels: Their one-hot classes or values, (n, outputs).
        consensus: The ensemble's predictions of those rows, each made without the row's own label.
            Without them, the stack's weight stays as it is.
    """
    if stack.task.is_classification:
        # An offset cannot mend a class that the stack never learnt, so its rows are left out.
        is_usable = ~labels[:, stack.is_unlearnt].any(1)
        fit_offset = logit_offset
    else:
        is_usable = labels.isfinite().all(1)
        fit_offset = value_offset
    if not is_usable.any():
        return

    rows = rows[is_usable]
    labels = labels[is_usable]
    scores = stack(rows)  # Its own logits or values, with the present offset and no blending.
    stack.offset = stack.offset + fit_offset(scores, labels)
    if consensus is not None:
        stack.blend_weight = _best_weight(stack, rows, labels, consensus[is_usable])


def _best_weight(stack: Stack, rows: Tensor, labels: Tensor, consensus: Tensor) -> float:
    """Return the stack's weight in the blend, or a lower one if the labels clearly favour that."""
    stack_predictions = stack.task.to_predictions(stack(rows))

    def loss(weight: float) -> Tensor:
        blended = consensus.lerp(stack_predictions, weight)
        return stack.task.negative_log_likelihood(blended, labels)

    weights = [stack.blend_weight * step / _WEIGHT_STEPS for step in range(_WEIGHT_STEPS + 1)]
    best = min(weights, key=loss)
    if loss(best) < loss(stack.blend_weight) - _CLEAR_GAIN:
        return snap_weight(best)  # A weight within 0.05 of 0 or 1 is rounded to it.
    return stack.blend_weight


def value_offset(scores: Tensor, labels: Tensor) -> Tensor:
    """Return what to add to each predicted value: the median error, shrunk if rows are few."""
    median_error = (labels - scores).quantile(0.5, 0)
    return median_error * len(labels) / (len(labels) + _PRIOR_ROWS)


def logit_offset(scores: Tensor, labels: Tensor) -> Tensor:
    """Return what to add to each class's logit, so that the class shares suit the one-hot labels.

    It is the most probable offset under a Student's t prior, whose long tails allow that a class is
    sometimes far more common or rare than in the source.
    """
    offset = torch.zeros(scores.shape[1])
    for _ in range(_NEWTON_STEPS):
        probabilities = (scores + offset).softmax(1)
        # The prior acts like a normal one whose pull towards 0 weakens as the offsets grow.
        prior_precision = 2 / (1 + offset.square().mean())

        gradient = (labels - probabilities).sum(0) - prior_precision * offset
        curvature = (probabilities.sum(0) + prior_precision).diag()
        curvature = curvature - probabilities.T @ probabilities
        newton_step = torch.linalg.solve(curvature, gradient)
        offset += newton_step.clamp(-1, 1)  # A whole step can overshoot where the curve is flat.
    return offset
