"""Which rows of each domain the recommended method works on, if it cannot take them all.

Its *ensemble*, which gives the target pseudo-labels, takes a few thousand rows of each domain. Its
*stack*, of boosted trees and linear models, takes many more of the source. *Target labels* are the
few true labels of the target that the user may give.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.tasks import Task, task_of
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.labelling.ensemble import sample_sizes

#: The stack is fitted to at most this many cells of the source, which is 256 MiB of float32.
_MAX_STACK_CELLS = 2**26


class TargetSample(NamedTuple):
    """The distinct rows of the target that are adapted to, with any labelled ones first.

    Attributes:
        vectors: Their vectors, (m, width).
        labels: Their target labels: class indices with -1 for none, or values with NaN for none.
        is_labelled: Whether each row has a label.
        known_labels: The labelled rows' one-hot classes or values, (labelled, outputs).
    """

    vectors: Tensor
    labels: Tensor
    is_labelled: Tensor
    known_labels: Tensor

    @property
    def labelled_vectors(self) -> Tensor:
        """The vectors that go with the ``known_labels``."""
        return self.vectors[self.is_labelled]


def sample_target(
    target: Tensor, labels: Tensor | None, task: Task, n_outputs: int, random: np.random.RandomState
) -> TargetSample:
    """Draw the target's sample. Copies are dropped, as they would be each other's neighbours.

    Args:
        target: The whole target's vectors, (m, width).
        labels: Its target labels, with -1 or NaN for the other rows, or None if there are none.
        task: Whether those are classes or values.
        n_outputs: The number of classes or of values.
        random: The source of the random order.
    """
    if labels is None:
        labels = task.no_labels(len(target), n_outputs)  # Every row gets -1 or NaN.

    rows = choose_target_rows(is_labelled(labels), n_outputs, random)
    if len(rows):
        _, distinct = np.unique(target[rows].numpy(), axis=0, return_index=True)
        # The first copy stays, so a labelled one is never lost. Sorting undoes the order that
        # ``np.unique`` gives, and so keeps the labelled rows first.
        rows = rows[np.sort(distinct)]

    labels = labels[rows]
    has_label = torch.from_numpy(is_labelled(labels))
    known_labels = task.dense_labels(labels[has_label], n_outputs)
    return TargetSample(target[rows], labels, has_label, known_labels)


def choose_target_rows(
    has_label: np.ndarray, n_outputs: int, random: np.random.RandomState
) -> np.ndarray:
    """Return the indices of a sample of the labelled rows, and then a sample of the unlabelled.

    Each of the two has up to the ensemble's limit for a target, which is a few thousand rows.
    """
    max_rows = sample_sizes(n_outputs).target
    order = random.permutation(len(has_label))
    labelled = order[has_label[order]]
    unlabelled = order[~has_label[order]]
    return np.concatenate([labelled[:max_rows], unlabelled[:max_rows]])


def choose_source_rows(labels: Tensor, max_rows: int, random: np.random.RandomState) -> np.ndarray:
    """Return the indices of up to ``max_rows`` rows, in a random order.

    One more row is added for each class that the sample would otherwise miss.
    """
    order = random.permutation(len(labels))
    is_kept = np.arange(len(order)) < max_rows
    if task_of(labels).is_classification:  # The labels are integers.
        _, first_of_each_class = np.unique(labels.numpy()[order], return_index=True)
        is_kept[first_of_each_class] = True
    return order[is_kept]


def max_stack_rows(width: int, n_outputs: int) -> int:
    """Return how many of the source's rows the stack is fitted to at most."""
    return _MAX_STACK_CELLS // max(width, n_outputs)


def max_source_rows(width: int, n_outputs: int) -> int:
    """Return how many of the source's rows the method can use, so that callers load no more."""
    return max(sample_sizes(n_outputs).source, max_stack_rows(width, n_outputs))
