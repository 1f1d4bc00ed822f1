"""Fitting the *stack*: the weighted mean of linear models and boosted trees that learns the source.

Each of those models, a *member*, is cross-validated. The predictions of the held-out rows then set
the members' weights and, for classes, a temperature that calibrates the probabilities. A
``Candidate`` is a model that may become a member, together with those predictions.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from ckb_lightning.core.tasks import CLASSIFICATION, Task
from ckb_lightning.labelling.folds import Candidate, Fold, make_folds, model_outputs
from ckb_lightning.labelling.stack import MIN_PROBABILITY, Stack
from ckb_lightning.labelling.stack_linear import fit_linear_members
from ckb_lightning.labelling.stack_trees import fit_tree_members

#: The members' weights are drawn towards equal ones, as if by this many rows.
#: ``benchmarks/tables.py`` varies it.
EQUAL_WEIGHT_PRIOR = 10.0
#: A member with no more than this weight is dropped, as it would cost time and change little.
_NEGLIGIBLE_WEIGHT = 0.02
#: With fewer held-out rows the members cannot be judged, and there is no stack.
_MIN_HELD_OUT_ROWS = 20

#: A source of fewer rows gets no trees.
_MIN_ROWS_FOR_TREES = 100
#: Trees are too slow if the outputs times the informative cells of a row are more than this.
_MAX_TREE_WORK = 1500
#: At most this many rows are sampled to count how many informative cells a row has.
_WORK_SAMPLE_ROWS = 500
#: Trees are not needed if a linear model's loss is under this fraction of the loss of always
#: predicting the class shares.
_SOLVED_LOSS_FRACTION = 0.1
#: If one kind of trees, such as deep ones, earns less than this weight beside the linear model, no
#: further kind is tried.
_MIN_TREE_WEIGHT = 0.1

#: Each doubling or halving of the temperature has to gain this much in the log-likelihood.
_TEMPERATURE_PENALTY = 25
#: The temperature may double or halve at most this many times.
_MAX_TEMPERATURE_DOUBLINGS = 2


@dataclass
class HeldOut:
    """The stack's cross-validated predictions of the source. Each tensor is (rows, outputs).

    Attributes:
        labels: The held-out rows' one-hot classes, or their values.
        stack_predictions: The stack's probabilities or values for them.
        linear_predictions: Those of its best linear model alone.
        class_indices: The classes of the whole model that the columns stand for. The caller of
            ``fit_stack`` sets it for classes, and it stays None in regression.
    """

    labels: Tensor
    stack_predictions: Tensor
    linear_predictions: Tensor
    class_indices: Tensor | None = None


def fit_stack(rows: Tensor, labels: Tensor, task: Task, seed: int) -> tuple[Stack, HeldOut] | None:
    """Fit a stack to the source.

    Args:
        rows: The source's vectors, (n, width).
        labels: Their one-hot classes, each of which has a row, or their values, (n, outputs).
        task: Which of the two those are.
        seed: The seed of the folds and of the trees.

    Returns:
        The stack and its cross-validated predictions, or None if the source is too small.
    """
    # There are only as many folds as it takes to judge a model, so not every row is held out.
    folds = make_folds(rows, labels, task, seed)
    if sum(len(fold.held_out) for fold in folds) < _MIN_HELD_OUT_ROWS:
        return None
    held_out_rows = np.concatenate([fold.held_out for fold in folds])

    mean, deviation = task.label_scale(labels)  # For classes they are 0 and 1.
    scaled_labels = (labels - mean) / deviation
    held_out_labels = scaled_labels[held_out_rows]

    candidates = fit_linear_members(rows, scaled_labels, task, folds)
    linear_predictions = candidates[-1].predictions  # The best linear model comes last.
    is_solved = _is_solved(linear_predictions, held_out_labels, labels, task)
    n_outputs = model_outputs(labels, task)  # Two classes count as one output.
    if not is_solved and _can_afford_trees(rows, n_outputs):
        candidates += _useful_trees(rows, scaled_labels, task, folds, seed, linear_predictions)

    candidates, weights = _select_members(candidates, held_out_labels, task)
    predictions = torch.stack([candidate.predictions for candidate in candidates], 2) @ weights

    if task.is_classification:
        logits = predictions.clamp_min(MIN_PROBABILITY).log()
        inverse_temperature = _fit_inverse_temperature(logits, held_out_labels)
        predictions = (inverse_temperature * logits).softmax(1)
        output_scale = deviation * inverse_temperature
    else:
        predictions = predictions * deviation + mean
        linear_predictions = linear_predictions * deviation + mean
        output_scale = deviation

    members = [candidate.model for candidate in candidates]
    # The stack multiplies its logits or values by ``output_map``, and then adds the ``offset``.
    stack = Stack(members, weights, task, output_map=output_scale.diag(), offset=mean)
    return stack, HeldOut(labels[held_out_rows], predictions, linear_predictions)


def _is_solved(
    predictions: Tensor, held_out_labels: Tensor, all_labels: Tensor, task: Task
) -> bool:
    """Return whether a classifier's held-out predictions leave almost nothing to gain."""
    if not task.is_classification:
        return False
    loss = task.negative_log_likelihood(predictions, held_out_labels)
    loss_of_class_shares = task.negative_log_likelihood(all_labels.mean(0), held_out_labels)
    return bool(loss < _SOLVED_LOSS_FRACTION * loss_of_class_shares)


def _can_afford_trees(rows: Tensor, n_outputs: int) -> bool:
    """Return whether there are enough rows for trees, and few enough columns to be quick.

    The work counts only *informative* cells, which differ from their column's median. So a one-hot
    column counts little.
    """
    sample = rows[:: len(rows) // _WORK_SAMPLE_ROWS + 1]  # The rows are evenly spaced.
    is_informative = sample != sample.median(0).values
    work = n_outputs * is_informative.sum(1).float().mean()
    return len(rows) >= _MIN_ROWS_FOR_TREES and bool(work <= _MAX_TREE_WORK)


def _useful_trees(
    rows: Tensor,
    labels: Tensor,
    task: Task,
    folds: list[Fold],
    seed: int,
    linear_predictions: Tensor,
) -> list[Candidate]:
    """Fit the kinds of trees in turn, and stop after one that adds little to the linear model."""
    held_out_labels = torch.cat([labels[fold.held_out] for fold in folds])
    candidates = []
    # This is a generator, so the kinds after the break are never fitted.
    for trees in fit_tree_members(rows, labels, task, folds, seed):
        candidates.append(trees)
        pair = [linear_predictions, trees.predictions]
        # The prior is weaker than in the final weighing, so it props useless trees up less.
        _, tree_weight = _fit_weights(pair, held_out_labels, task, prior=1)
        if tree_weight < _MIN_TREE_WEIGHT:
            break
    return candidates


def _select_members(
    candidates: list[Candidate], labels: Tensor, task: Task
) -> tuple[list[Candidate], Tensor]:
    """Return the candidates that earn a weight on the held-out ``labels``, and their weights."""
    predictions = [candidate.predictions for candidate in candidates]
    weights = _fit_weights(predictions, labels, task, EQUAL_WEIGHT_PRIOR)

    is_kept = weights > _NEGLIGIBLE_WEIGHT
    members = [candidate for candidate, keep in zip(candidates, is_kept, strict=True) if keep]
    return members, weights[is_kept] / weights[is_kept].sum()


@torch.enable_grad()  # The caller may have turned gradients off.
def _fit_weights(predictions: list[Tensor], labels: Tensor, task: Task, prior: float) -> Tensor:
    """Return the weights with which the mean of some models' predictions best explains the labels.

    A Dirichlet prior, as strong as ``prior`` rows, draws them towards equal weights.
    """
    stacked = torch.stack(predictions, 2).double()

    # The weights are the softmax of the point that is searched for, so they always sum to 1.
    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_weights = torch.tensor(point, requires_grad=True)
        mean_predictions = stacked @ log_weights.softmax(0)
        loss = task.negative_log_likelihood(mean_predictions, labels)
        loss = loss - prior * log_weights.log_softmax(0).mean()
        (gradient,) = torch.autograd.grad(loss, log_weights)
        return loss.item(), gradient.numpy()

    equal_weights = np.zeros(len(predictions))
    optimum = minimize(loss_and_gradient, equal_weights, jac=True, method="L-BFGS-B", tol=1e-7)
    return torch.tensor(optimum.x).softmax(0).float()


def _fit_inverse_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the factor on the logits that calibrates them (Guo et al., 2017).

    It stays 1 unless the held-out rows clearly speak against that.
    """

    def loss(doublings: float) -> float:
        probabilities = (logits * 2**doublings).softmax(1)
        misfit = float(CLASSIFICATION.negative_log_likelihood(probabilities, labels))
        return misfit + _TEMPERATURE_PENALTY * abs(doublings)

    bounds = (-_MAX_TEMPERATURE_DOUBLINGS, _MAX_TEMPERATURE_DOUBLINGS)
    return float(2 ** minimize_scalar(loss, bounds=bounds).x)
