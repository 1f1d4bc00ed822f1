"""How far to adapt: the weights in the blend of two models.

The *stack*, of boosted trees and linear models, learns only the source. The *ensemble* of simpler
learners adapts to the target, and its pseudo-labels are its *consensus*. A small network, the
*student*, later learns the consensus. A prediction is the *blend*: a weighted mean of the stack's
and the student's. This file judges the ensemble, and the student gets the weight that it earns. For
classes that is::

    shift_strength * suitability

So the student has a say only if the domains clearly differ, and if the source is of a kind that the
ensemble's learners handle well. In regression it has a say only if the target has an instrument's
offset, as no other shift can be told from a real change in the labels. ``docs/method.md`` gives the
reasons under "How far it adapts".

The *disagreement* of two models is the fraction of rows whose likeliest classes differ. Against the
held-out labels, which are one-hot, it is the error rate.
"""

import math

import numpy as np
import torch
from scipy.stats import chi2
from torch import Tensor

from ckb_lightning.core.groups import mean_group_size
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.labelling.evidence import Evidence, offset_axes
from ckb_lightning.labelling.ramp import Ramp
from ckb_lightning.labelling.stack_fit import HeldOut

# A ``Ramp(start, end)`` is a soft threshold: 0 up to ``start``, rising to 1 at ``end``.

#: The range of -log10(p) over which the domains' means come to count as different: from p = 1e-2 to
#: p = 1e-4.
_MEAN_TEST_DIGITS = Ramp(2, 4)
#: The overlap is how often a target row's nearest neighbour is in the source. The domains count as
#: separate below this range, and as mixed above it. Two samples of one distribution have 0.5.
_NEIGHBOUR_OVERLAP = Ramp(0.3, 0.4)
#: A group counts as at most this many rows. One as large as a site is a domain in itself, so a new
#: one is a shift to adapt to.
_MAX_ROWS_PER_GROUP = 10
#: Up to this mean size of a group, so few rows share one that the overlap still says something.
_NEARLY_SINGLE_ROWS = 1.2

#: What a linear model loses against the stack, divided by the most that adapting could gain. At the
#: upper end, the ensemble would likely lose more by its simplicity than it gains by adapting.
_COST_OVER_GAIN = Ramp(0.3, 0.7)
#: The possible gain counts as at least this fraction of the rows.
_MIN_GAIN = 1e-3
#: A shift counts as large if the stack and the ensemble disagree on this fraction of the rows.
_LARGE_DISAGREEMENT = 0.3

#: The range of ``_prior_sensitivity`` in which an outcome comes to count as rare and hard to
#: predict.
_PRIOR_SENSITIVITY = Ramp(0.35, 0.55)
#: With fewer held-out rows than this, the stack may lean on the class shares only because it has so
#: few rows. ``_class_evenness`` then looks at the classes' sizes too.
_FEW_ROWS = 500
#: A source with few held-out rows also counts as even if its rarest class is large enough. The
#: evenness rises from 0 to 1 over this range of that class's size, divided by the mean size.
_RAREST_CLASS_SIZE = Ramp(0.35, 0.45)
#: The range of the stack's mean recall in which the classes come to count as separate clusters.
_SEPARATE_RECALL = Ramp(0.85, 0.95)

#: A weight this close to 0 or 1 is rounded to it. A stack with the weight 0 need not be kept.
_NEGLIGIBLE_WEIGHT = 0.05


def stack_weight(held_out: HeldOut, shift: float, disagreement: float) -> float:
    """Return a classifier's stack's weight in the blend, from 0 to 1. The student has the rest.

    Args:
        held_out: The stack's cross-validated predictions of the source.
        shift: How clearly the domains differ, as ``shift_strength`` gives it.
        disagreement: How far the stack and the consensus differ on the target. That is the most
            that adapting could gain.
    """
    return snap_weight(1 - shift * suitability(held_out, disagreement))


def stack_weight_under_large_shift(held_out: HeldOut) -> float:
    """Return the weight that a classifier's stack would keep if the target lay far away."""
    return stack_weight(held_out, shift=1.0, disagreement=_LARGE_DISAGREEMENT)


def stack_weight_for_values(evidence: Evidence) -> float:
    """Return a regression's stack's weight in the blend, from 0 to 1. The student has the rest."""
    return snap_weight(1 - evidence.artefact())


def snap_weight(weight: float) -> float:
    """Round a weight below 0.05 to 0, and one above 0.95 to 1."""
    if weight < _NEGLIGIBLE_WEIGHT:
        return 0.0
    if weight > 1 - _NEGLIGIBLE_WEIGHT:
        return 1.0
    return float(weight)


def shift_strength(
    evidence: Evidence, source: Tensor, target: Tensor, groups: np.ndarray | None = None
) -> float:
    """Return how clearly the two domains differ, from 0 to 1.

    It is the stronger of two signs: their means differ, or their rows are not each other's
    neighbours.

    Args:
        evidence: What the ensemble measured of the shift.
        source: The source's vectors that it was measured on, (n, width).
        target: The target's vectors, (m, width).
        groups: The group of each source row, if it has groups. The target's rows are taken to
            come in such groups too, which differ from the source's even with no shift.
    """
    rows_per_group = 1.0
    if groups is not None:
        rows_per_group = min(mean_group_size(groups), _MAX_ROWS_PER_GROUP)

    digits = _mean_difference_digits(evidence.offset, source, target, rows_per_group)
    means_differ = _MEAN_TEST_DIGITS(digits)
    # The overlap is not measured in regression, or with one class. And a row's nearest neighbour is
    # in its own group, whatever the shift.
    if evidence.overlap is None or rows_per_group > _NEARLY_SINGLE_ROWS:
        return means_differ
    rows_are_separate = 1 - _NEIGHBOUR_OVERLAP(evidence.overlap)
    return max(means_differ, rows_are_separate)


def _mean_difference_digits(
    offset: float, source: Tensor, target: Tensor, rows_per_group: float
) -> float:
    """Return -log10 of the p-value of equal means, given their Mahalanobis distance ``offset``.

    It is Hotelling's test, with the chi-squared approximation. Each group counts as one row.
    """
    statistic = offset**2 / (rows_per_group / len(source) + rows_per_group / len(target))
    # The offset was measured on a few principal axes, whose number ``offset_axes`` gives.
    degrees_of_freedom = min(offset_axes(len(source) + len(target)), source.shape[1])
    return -chi2.logsf(statistic, degrees_of_freedom) / math.log(10)


def suitability(held_out: HeldOut, disagreement: float) -> float:
    """Return how well the ensemble's learners suit a source of classes, from 0 to 1.

    They are about as strong as a linear model, and they take the classes to be separate clusters of
    similar sizes. The arguments are those of ``stack_weight``.
    """
    stack_error = CLASSIFICATION.disagreement(held_out.stack_predictions, held_out.labels)
    linear_error = CLASSIFICATION.disagreement(held_out.linear_predictions, held_out.labels)
    cost = linear_error - stack_error
    strong_enough = 1 - _COST_OVER_GAIN(cost / max(disagreement, _MIN_GAIN))
    return strong_enough * _class_evenness(held_out) * _class_separation(held_out)


def _class_evenness(held_out: HeldOut) -> float:
    """Return 0 if an outcome is rare and hard to predict, and 1 if the class shares matter little.

    The ensemble's learners that adapt pull towards equal shares, so they would take such a rarity
    for a shift.
    """
    evenness = 1 - _PRIOR_SENSITIVITY(_prior_sensitivity(held_out))

    n_rows, n_classes = held_out.labels.shape
    if n_rows < _FEW_ROWS:
        rarest_count = held_out.labels.sum(0).min()
        relative_size = float(rarest_count * n_classes / n_rows)
        evenness = max(evenness, _RAREST_CLASS_SIZE(relative_size))
    return evenness


def _prior_sensitivity(held_out: HeldOut) -> float:
    """Return how much the stack's predicted classes rest on the source's class shares.

    It is the fraction of the predictions that would change under equal shares, divided by the
    fraction of the rows outside the commonest class. A further division by √(classes / 2) lowers it
    where there are more than two classes.
    """
    n_rows, n_classes = held_out.labels.shape
    counts = held_out.labels.sum(0)

    # Dividing by the counts takes the class shares out. Here and below, the 1 prevents a 0.
    under_equal_shares = held_out.stack_predictions / (counts + 1)
    changed = CLASSIFICATION.disagreement(under_equal_shares, held_out.stack_predictions)
    outside_commonest = 1 - (counts.max() - 1) / n_rows
    return float(changed / outside_commonest) / (n_classes / 2) ** 0.5


def _class_separation(held_out: HeldOut) -> float:
    """Return 1 for classes that are separate or many, and down to 0.5 for two that are confused.

    A few classes that are hard to tell apart look the same whether they have moved or their shares
    have changed.
    """
    n_classes = held_out.labels.shape[1]
    predicted = torch.eye(n_classes)[held_out.stack_predictions.argmax(1)]
    recalls = (predicted * held_out.labels).sum(0) / held_out.labels.sum(0)

    # A class with no held-out row has a recall of NaN, and is left out of the mean.
    confusion = 1 - _SEPARATE_RECALL(float(recalls.nanmean()))
    ambiguity = 2 / n_classes**2  # It is 0.5 for two classes, and soon near 0 for more.
    return 1 - ambiguity * confusion
