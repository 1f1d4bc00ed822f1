"""The cross-validation by which the members of the stack are tuned, weighed and calibrated.

The *stack* is the model of the source that does not adapt. It is a weighted mean of its *members*,
which are linear models and boosted trees.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ckb_lightning.core.groups import first_members
from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.stack_members import Member

#: The source is cut into this many parts, and each fold holds out one.
_PARTS = 4
#: From 50,000 rows on, a source is instead cut into parts of about this many rows, and gets only
#: one fold. ``stack_trees`` relies on that: above 50,000 rows, it keeps the fold's model without a
#: refit.
_LARGE_PART_ROWS = 10_000
#: Folds are added until this many predictions are held out, counting each output of a row.
_ENOUGH_PREDICTIONS = 3000
#: With two classes, folds are also added until this many rows of the rarer class are held out.
_ENOUGH_RARE_ROWS = 200
#: The part number that is given to a row which is never held out.
_ALWAYS_TRAINED = -1


class Fold(NamedTuple):
    """The indices of the rows that a model is trained on, and of those that it is judged on."""

    training: np.ndarray
    held_out: np.ndarray


class Candidate(NamedTuple):
    """A model that may join the stack.

    Attributes:
        model: The model to keep.
        predictions: Its cross-validated probabilities or values, for the held-out rows of each fold
            in turn.
    """

    model: Member
    predictions: Tensor


def make_folds(labels: Tensor, groups: np.ndarray, task: Task, seed: int) -> list[Fold]:
    """Return stratified folds, and no more of them than it takes to judge a model.

    The rows of a group are held out together. A class that would otherwise be missing from a fold's
    training rows has a group that is never held out. In regression, all rows count as one class.

    Args:
        labels: The source's one-hot classes or values, (n, outputs).
        groups: Each row's group, (n,).
        task: Whether the labels are classes or values.
        seed: The seed of the shuffle.
    """
    n_parts = max(_PARTS, len(labels) // _LARGE_PART_ROWS)
    part_of_row = _assign_parts(groups, task.strata(labels).numpy(), n_parts, seed)

    max_folds = _PARTS if n_parts == _PARTS else 1
    # Rows in groups tell less than independent ones, so more of them are needed.
    rows_per_group = len(groups) / len(np.unique(groups))
    folds_needed = math.ceil(_fraction_to_hold_out(labels, task) * rows_per_group * n_parts)

    folds = []
    for part in range(min(folds_needed, max_folds)):
        is_held_out = part_of_row == part
        if is_held_out.any():
            folds.append(Fold(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)))
    return folds


def model_outputs(labels: Tensor, task: Task) -> int:
    """Return how many numbers a member gives for a row. For two classes it gives one logit."""
    if task.is_classification and labels.shape[1] == 2:
        return 1
    return labels.shape[1]


def _assign_parts(groups: np.ndarray, strata: np.ndarray, n_parts: int, seed: int) -> np.ndarray:
    """Return each row's part. The groups of each class are dealt out in a random order.

    A group is known by its first row, its *leader*, and counts towards that row's class.
    """
    leader_of_row = first_members(groups)
    leaders = np.random.default_rng(seed).permutation(np.unique(leader_of_row))
    # A stratum is a class. The stable sort orders the leaders by it, and keeps each class shuffled.
    by_stratum = leaders[np.argsort(strata[leaders], kind="stable")]

    part_of_leader = np.zeros(len(groups), int)
    part_of_leader[by_stratum] = np.arange(len(by_stratum)) % n_parts
    for stratum in np.unique(strata):
        stratum_leaders = leader_of_row[strata == stratum]
        is_in_one_part = np.ptp(part_of_leader[stratum_leaders]) == 0
        if is_in_one_part:
            part_of_leader[stratum_leaders[0]] = _ALWAYS_TRAINED
    return part_of_leader[leader_of_row]


def _fraction_to_hold_out(labels: Tensor, task: Task) -> float:
    """Return the fraction of the rows that gives enough to judge by. It may be above 1."""
    n_outputs = model_outputs(labels, task)
    fraction = _ENOUGH_PREDICTIONS / n_outputs / len(labels)
    if task.is_classification and n_outputs == 1:  # There are two classes.
        rare_rows = max(int(labels.sum(0).min()), 1)
        return max(fraction, _ENOUGH_RARE_ROWS / rare_rows)
    return fraction
