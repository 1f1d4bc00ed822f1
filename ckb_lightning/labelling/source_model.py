"""Choosing what the *stack*, the model that does not adapt, is fitted to.

It learns the source, or a sample of a huge one. It also learns any *target labels*, the few true
labels of the target that the user may give, except for the first ones, which calibrate it.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.duplicates import first_copies, row_keys
from ckb_lightning.core.errors import warn
from ckb_lightning.core.groups import first_members
from ckb_lightning.core.tasks import CLASSIFICATION, task_of
from ckb_lightning.labelling.panel import MANY_CLASSES
from ckb_lightning.labelling.related_rows import find_groups
from ckb_lightning.labelling.samples import TargetSample, choose_source_rows, max_stack_rows
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.stack_calibration import CALIBRATION_ROWS
from ckb_lightning.labelling.stack_fit import HeldOut, fit_stack


class Source(NamedTuple):
    """The labelled rows that the method learns from.

    Attributes:
        vectors: Their encoded vectors, (n, width).
        labels: Their class indices (n,), or values (n, outputs).
        ids: With several sources, the source of each row, numbered from 0.
        groups: Each row's group, (n,), if the user named any, or if texts are repeated.
        originals: A number for each row, (n,), which the copies share that its weight has made.
    """

    vectors: Tensor
    labels: Tensor
    ids: Tensor | None = None
    groups: np.ndarray | None = None
    originals: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> Self:
        """Return the rows at some indices, or those that a mask marks."""
        ids = None if self.ids is None else self.ids[rows]
        groups = None if self.groups is None else self.groups[rows]
        originals = None if self.originals is None else self.originals[rows]
        return type(self)(self.vectors[rows], self.labels[rows], ids, groups, originals)

    def in_fixed_order(self) -> Self:
        """Return the rows in an order that follows from their content, however they were sorted."""
        label_columns = self.labels.reshape(len(self.labels), -1).T.numpy()
        return self.select(np.lexsort([*label_columns, row_keys(self.vectors.numpy())]))


def fit_source_model(
    source: Source, target: TargetSample, n_outputs: int, seed: int, floor: Tensor | None
) -> tuple[Stack, HeldOut] | tuple[None, None]:
    """Fit the stack, unless the source is tiny or has one class or too many.

    Args:
        source: The labelled rows.
        target: The target's sample, with any target labels.
        n_outputs: The number of classes or of values. The source may lack some classes.
        seed: The seed of every random choice.
        floor: In regression, the lowest value of each output, or minus infinity.

    Returns:
        The stack and its cross-validated predictions of the source, or None for both.
    """
    task = task_of(source.labels)
    if task.is_classification and not 1 < len(source.labels.unique()) <= MANY_CLASSES:
        return None, None

    max_rows = max_stack_rows(source.vectors.shape[1], n_outputs)
    if len(source.labels) > max_rows:
        rows = choose_source_rows(source.labels, max_rows, np.random.RandomState(seed))
        source = source.select(rows)

    # Each labelled target row is a group by itself, with a number after those of the source.
    extra_vectors = target.labelled_vectors[CALIBRATION_ROWS:]
    extra_groups = len(source.labels) + np.arange(len(extra_vectors))
    groups = np.concatenate([_cross_validation_groups(source, target), extra_groups])
    vectors = torch.cat([source.vectors, extra_vectors])
    source_labels = task.dense_labels(source.labels, n_outputs)
    labels = torch.cat([source_labels, target.known_labels[CALIBRATION_ROWS:]])

    distinct_rows = _distinct_rows(source)
    if task.is_classification:
        class_indices = source.labels.unique()
        fitted = _fit_to_source_classes(vectors, labels, groups, class_indices, seed, distinct_rows)
    else:
        fitted = fit_stack(vectors, labels, task, seed, groups, floor, distinct_rows)
    if fitted is None and source.groups is not None:
        warn(
            "The source has too few groups in each class to hold some out. So the model has no "
            "boosted trees, and its estimate cannot allow for new groups. Add more groups."
        )
    return fitted or (None, None)  # ``fit_stack`` gives None if too few rows can be held out.


def _distinct_rows(source: Source) -> Tensor | None:
    """Return the source's vectors without the copies that weights have made, if it has any."""
    if source.originals is None:
        return None
    _, first_rows = np.unique(source.originals, return_index=True)
    if len(first_rows) == len(source.labels):
        return None
    return source.vectors[first_rows]


def _cross_validation_groups(source: Source, target: TargetSample) -> np.ndarray:
    """Return each row's group number, which is below the number of rows.

    A group is held out together. They are the user's groups, or else a row with its copies and with
    the rows that lie suspiciously near it.
    """
    if source.groups is not None:
        return first_members(source.groups)

    # Each step goes on with one row for all those that it has joined.
    leaders = np.arange(len(source.labels))
    if source.originals is not None:
        leaders = first_members(source.originals)

    rows, position = np.unique(leaders, return_inverse=True)
    leaders = rows[first_copies(row_keys(source.vectors[rows].numpy()))][position]

    rows, position = np.unique(leaders, return_inverse=True)
    related = find_groups(source.vectors[rows], target.vectors)
    if related is None:
        return leaders
    return related[position]


def _fit_to_source_classes(
    vectors: Tensor,
    labels: Tensor,
    groups: np.ndarray,
    class_indices: Tensor,
    seed: int,
    distinct_rows: Tensor | None,
) -> tuple[Stack, HeldOut] | None:
    """Fit a stack to the source's classes, and give it an output for every column of ``labels``.

    A row whose target label names a class outside ``class_indices`` is left out.
    """
    source_class_labels = labels[:, class_indices]
    rows = source_class_labels.any(1).numpy()
    fitted = fit_stack(
        vectors[rows],
        source_class_labels[rows],
        CLASSIFICATION,
        seed,
        groups[rows],
        distinct_rows=distinct_rows,
    )
    if fitted is None:
        return None

    stack, held_out = fitted
    # The held-out predictions keep only the source's columns, so they record which those are.
    held_out.class_indices = class_indices
    return stack.expand_classes(class_indices, labels.shape[1]), held_out
