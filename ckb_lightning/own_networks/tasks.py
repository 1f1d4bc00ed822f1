"""The four tasks of a user's own network, and the arithmetic that differs between them.

==============  ============================  =================================
Task            Scores                        Labels
==============  ============================  =================================
classification  Logits (rows, classes)        Class probabilities, like those
multilabel      Logits (rows, labels)         From 0 to 1, like those
regression      Values (rows, outputs)        Values, like those
segmentation    Logits (rows, classes, ...)   Class indices (rows, ...), or -1
==============  ============================  =================================

The dots stand for one to three spatial axes, and -1 marks a *void* pixel, which has no class.
Networks and loaders give these in many layouts. Each task brings them to the one in the table.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    interpolate,
    mse_loss,
    one_hot,
)

from ckb_lightning.core.defaults import DEFAULT_IGNORE_INDEX
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.core.tensors import at_least_float32
from ckb_lightning.data.batches import PROBABILITY_SUM_TOLERANCE

NetworkTaskName = Literal["classification", "multilabel", "regression", "segmentation"]

#: The linear interpolation of ``torch``, by the number of spatial axes.
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
#: So many pixels are added to both sides of Dice's ratio, which keeps a tiny class's finite.
_DICE_SMOOTHING = 1.0


class NetworkTask(ABC):
    """What a user's network predicts.

    Attributes:
        name: How the argument ``task`` spells it.
        predicted: What each of its predictions is, in the plural, for messages.
    """

    name: ClassVar[NetworkTaskName]
    predicted: ClassVar[str]

    def as_scores(self, outputs: Tensor) -> Tensor:
        """Return a network's logits or values in the task's layout, and in at least float32."""
        if has_spatial_axes(outputs):
            raise InputError(
                f"The task '{self.name}' needs one vector for each row, and the network gives "
                f"{tuple(outputs.shape)}. For a class in each pixel, pass task='segmentation'."
            )
        return at_least_float32(outputs.reshape(len(outputs), -1))

    @abstractmethod
    def as_labels(self, labels: Tensor, scores: Tensor) -> Tensor:
        """Return a batch's labels in the task's layout.

        Raises:
            InputError: If they do not suit the task, or the network's ``scores`` for that batch.
        """

    @abstractmethod
    def loss(self, scores: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Return the task's usual loss, with a weight for each class or label if they are given."""

    @abstractmethod
    def decisions(self, scores: Tensor) -> Tensor:
        """Return what the scores predict: class indices, a bool for each label, or the values."""

    def _mismatch(self, labels: Tensor, scores: Tensor, expected: str) -> InputError:
        return InputError(
            f"For the task '{self.name}' and scores of shape {tuple(scores.shape)}, the labels "
            f"must be {expected}. They have the shape {tuple(labels.shape)}, and run from "
            f"{float(labels.min()):g} to {float(labels.max()):g}. Check the task, and that each "
            "batch is (inputs, labels), with several inputs in one dict."
        )


class SingleLabel(NetworkTask):
    """Each row has one class."""

    name = "classification"
    predicted = "classes"

    def as_scores(self, outputs: Tensor) -> Tensor:
        return _with_two_logits(super().as_scores(outputs))

    def as_labels(self, labels: Tensor, scores: Tensor) -> Tensor:
        n_classes = scores.shape[1]
        if labels.shape == scores.shape and are_probabilities(labels):
            return labels.to(scores)
        if labels.numel() == len(scores) and _are_indices(labels, n_classes):
            return one_hot(labels.flatten().long(), n_classes).to(scores)
        expected = f"class indices from 0 to {n_classes - 1}, or probabilities that sum to 1"
        raise self._mismatch(labels, scores, expected)

    def loss(self, scores: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return cross_entropy(scores, labels, weight=class_weights)

    def decisions(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)


class MultiLabel(NetworkTask):
    """Each row has any number of the labels, each of which has a sigmoid of its own."""

    name = "multilabel"
    predicted = "labels"

    def as_labels(self, labels: Tensor, scores: Tensor) -> Tensor:
        if labels.numel() == scores.numel() and is_within(labels, 0, 1):
            return labels.reshape(scores.shape).to(scores)
        raise self._mismatch(labels, scores, "a 0 or a 1 for each score")

    def loss(self, scores: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return binary_cross_entropy_with_logits(scores, labels, pos_weight=class_weights)

    def decisions(self, scores: Tensor) -> Tensor:
        return scores > 0


class Values(NetworkTask):
    """Each row has one number, or several."""

    name = "regression"
    predicted = "values"

    def as_scores(self, outputs: Tensor) -> Tensor:
        if outputs.ndim == 3:  # A forecast has (rows, horizon, variables).
            outputs = outputs.flatten(1)
        return super().as_scores(outputs)

    def as_labels(self, labels: Tensor, scores: Tensor) -> Tensor:
        if labels.numel() == scores.numel() and labels.isfinite().all():
            return labels.reshape(scores.shape).to(scores)
        raise self._mismatch(labels, scores, "a finite number for each score")

    def loss(self, scores: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return mse_loss(scores, labels)

    def decisions(self, scores: Tensor) -> Tensor:
        return scores


@dataclass(frozen=True)
class Segmentation(NetworkTask):
    """Each pixel has one class, unless its label is ``ignore_index``."""

    name = "segmentation"
    predicted = "pixels"

    ignore_index: int | None = DEFAULT_IGNORE_INDEX

    def as_scores(self, outputs: Tensor) -> Tensor:
        if outputs.ndim - 2 not in _LINEAR_MODES:
            raise InputError(
                "Segmentation needs logits of the shape (rows, classes, height, width), or with "
                f"one or three spatial axes. The network gives {tuple(outputs.shape)}."
            )
        return _with_two_logits(at_least_float32(outputs))

    def as_labels(self, labels: Tensor, scores: Tensor) -> Tensor:
        n_classes = scores.shape[1]
        masks = _as_index_masks(labels, scores)
        if masks.ndim != scores.ndim - 1 or _has_classes_last(scores, masks):
            raise self._mismatch(
                labels,
                scores,
                "masks (rows, height, width), beside scores with their classes first",
            )

        if not are_whole(masks):
            raise InputError("The masks hold fractions. Resize them with the mode 'nearest'.")

        is_void = torch.zeros_like(masks, dtype=torch.bool)
        if self.ignore_index is not None:
            is_void = masks == self.ignore_index
        if not _are_indices(masks.masked_fill(is_void, 0), n_classes):
            expected = (
                f"class indices from 0 to {n_classes - 1}, or the void label "
                f"{self.ignore_index}, which ignore_index sets"
            )
            raise self._mismatch(labels, scores, expected)
        return masks.long().masked_fill(is_void, UNLABELLED)

    def loss(self, scores: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Return the cross-entropy plus the Dice loss, in which a small class counts as much."""
        scores = resized(scores, labels.shape[1:])
        is_labelled = labels != UNLABELLED
        if not is_labelled.any():  # The mean over no pixel would be NaN.
            return 0 * scores.sum()
        pixel_loss = cross_entropy(scores, labels, class_weights, ignore_index=UNLABELLED)
        return pixel_loss + _dice_loss(scores.softmax(1), labels, is_labelled)

    def decisions(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)


def has_spatial_axes(outputs: Tensor) -> bool:
    """Return whether a network's outputs have several positions for each row."""
    return outputs.shape[2:].numel() > 1


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return maps (rows, channels, ...) at another size, as some networks give smaller ones."""
    if maps.shape[2:] == size:
        return maps
    return interpolate(maps, size, mode=_LINEAR_MODES[len(size)])


def is_within(labels: Tensor, low: float, high: float) -> bool:
    """Return whether every label lies in a range that includes its ends. NaN does not."""
    values = labels.float()
    return bool(((values >= low) & (values <= high)).all())


def are_whole(labels: Tensor) -> bool:
    """Return whether no label has a fraction."""
    return not labels.is_floating_point() or not (labels % 1).any()


def are_probabilities(labels: Tensor) -> bool:
    """Return whether labels (rows, classes, ...) are from 0 to 1, and sum to 1 over the classes."""
    sums = labels.float().sum(1)
    tolerance = PROBABILITY_SUM_TOLERANCE
    return is_within(labels, 0, 1) and is_within(sums, 1 - tolerance, 1 + tolerance)


def _are_indices(labels: Tensor, n_classes: int) -> bool:
    return are_whole(labels) and is_within(labels, 0, n_classes - 1)


def _with_two_logits(logits: Tensor) -> Tensor:
    """Return a single logit as that of the second class, against 0 for the first."""
    if logits.shape[1] == 1:
        return torch.cat([torch.zeros_like(logits), logits], 1)
    return logits


def _as_index_masks(labels: Tensor, scores: Tensor) -> Tensor:
    """Return masks with no axis of channels, as floats. Those of no known form keep their shape."""
    n_classes = scores.shape[1]
    masks = labels.float()  # A byte would wrap around when it is compared with a negative index.
    if masks.ndim == scores.ndim and masks.shape[1] == n_classes:
        if not are_probabilities(masks):
            raise InputError(
                "The masks have a channel for each class, but some pixels are in none or in "
                "several. Segmentation needs one class in each pixel, with one for the background."
            )
        return masks.argmax(1).float()

    if masks.ndim == scores.ndim and masks.shape[1] == 1:
        masks = masks.squeeze(1)
    if n_classes == 2 and is_within(masks, 0, 1):  # Resizing blurs the edges of such a mask.
        masks = masks.round()
    return masks


def _has_classes_last(scores: Tensor, masks: Tensor) -> bool:
    """Return whether scores are laid out as a tagger's are, with the classes on the last axis."""
    size = masks.shape[1:]
    return size == scores.shape[1:-1] and size != scores.shape[2:]


def _dice_loss(probabilities: Tensor, masks: Tensor, is_labelled: Tensor) -> Tensor:
    """Return 1 less the mean soft Dice score of the classes that occur in a batch's masks."""
    n_classes = probabilities.shape[1]
    probabilities = probabilities * is_labelled.unsqueeze(1)
    classes = masks.clamp_min(0)  # A void pixel gets class 0, and adds nothing to it.
    correct = probabilities.gather(1, classes.unsqueeze(1))

    # Summing by class in this way needs no one-hot masks, which would be as large as the logits.
    zeros = probabilities.new_zeros(n_classes)
    overlaps = zeros.index_add(0, classes.flatten(), correct.flatten())
    true_sizes = zeros.index_add(0, classes.flatten(), is_labelled.flatten().to(zeros))
    predicted_sizes = probabilities.flatten(2).sum((0, 2))

    dice = (2 * overlaps + _DICE_SMOOTHING) / (predicted_sizes + true_sizes + _DICE_SMOOTHING)
    return 1 - dice[true_sizes > 0].mean()
