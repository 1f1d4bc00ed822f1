"""The cross-validation by which the members of the stack are tuned, weighed and calibrated.

The *stack* is the model of the source that does not adapt. It is a weighted mean of its *members*,
which are linear models and boosted trees.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ckb_lightning.core.duplicates import first_copies, row_keys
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


def make_folds(rows: Tensor, labels: Tensor, task: Task, seed: int) -> list[Fold]:
    """Return stratified folds, and no more of them than it takes to judge a model.

    Copies of a row are held out together, unless they are so many that they count as a common case.
    The first row of each class is never held out, so that every fold trains on every class. In
    regression, all rows count as one class.

    Args:
        rows: The source's vectors, (n, width).
        labels: Their one-hot classes or values, (n, outputs).
        task: Which of the two those are.
        seed: The seed of the shuffle.
    """
    n_parts = max(_PARTS, len(rows) // _LARGE_PART_ROWS)
    part_of_row = _assign_parts(rows, task.strata(labels).numpy(), n_parts, seed)

    max_folds = _PARTS if n_parts == _PARTS else 1
    folds_needed = math.ceil(_fraction_to_hold_out(labels, task) * n_parts)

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


def _assign_parts(rows: Tensor, strata: np.ndarray, n_parts: int, seed: int) -> np.ndarray:
    """Return each row's part. The distinct rows of each class are dealt out in a random order.

    A row's *original* is the first row that is equal to it. Every copy gets its original's part.
    """
    # If over two rows and over 2% of all are equal, ``first_copies`` makes each its own original.
    original_of_row = first_copies(row_keys(rows.numpy()))
    distinct_rows = np.random.default_rng(seed).permutation(np.unique(original_of_row))
    # A stratum is a class. The stable sort groups the rows by it, and keeps each group shuffled.
    by_stratum = distinct_rows[np.argsort(strata[distinct_rows], kind="stable")]

    part_of_original = np.zeros(len(rows), int)
    part_of_original[by_stratum] = np.arange(len(by_stratum)) % n_parts
    _, first_of_each_stratum = np.unique(strata, return_index=True)
    part_of_original[original_of_row[first_of_each_stratum]] = _ALWAYS_TRAINED
    return part_of_original[original_of_row]


def _fraction_to_hold_out(labels: Tensor, task: Task) -> float:
    """Return the fraction of the rows that gives enough to judge by. It may be above 1."""
    n_outputs = model_outputs(labels, task)
    fraction = _ENOUGH_PREDICTIONS / n_outputs / len(labels)
    if task.is_classification and n_outputs == 1:  # There are two classes.
        rare_rows = max(int(labels.sum(0).min()), 1)
        return max(fraction, _ENOUGH_RARE_ROWS / rare_rows)
    return fraction
