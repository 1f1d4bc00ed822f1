"""Settles the task of a user's network, and checks it against a sample of the source's labels."""

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.own_networks.tasks import (
    MultiLabel,
    NetworkTask,
    NetworkTaskName,
    Segmentation,
    SingleLabel,
    Values,
    are_probabilities,
    are_whole,
    has_spatial_axes,
    is_within,
)


def check_task_name(name: str | None) -> None:
    """Refuse anything but None and the names of the four tasks."""
    if name is not None and name not in get_args(NetworkTaskName):
        names = ", ".join(map(repr, get_args(NetworkTaskName)))
        raise InputError(f"There is no task {name!r}. Give one of {names}.")


def choose_task(
    name: str | None,
    outputs: Tensor,
    labels: Sequence[Tensor],
    ignore_index: int | None,
    one_hot_means: str | None = None,
) -> NetworkTask:
    """Return the task that the user named, or else the only one that the labels allow.

    Args:
        name: The user's choice, or None.
        outputs: The network's output for the first batch.
        labels: The labels of the source's first batches. There are none if there is no source.
        ignore_index: The void label of masks.
        one_hot_means: The task to take if each row has one label among several columns. With None,
            the user is asked.

    Raises:
        InputError: If the labels allow several tasks, or do not suit the one that was named.
    """
    name = name or _infer_task_name(outputs, labels, one_hot_means)
    tasks = SingleLabel(), MultiLabel(), Values(), Segmentation(ignore_index)
    task = next(task for task in tasks if task.name == name)

    scores = task.as_scores(outputs)
    checked_labels = []
    for batch_labels in labels:
        # Batches differ in their number of rows, and the check needs only the scores' shape.
        batch_scores = scores[:1].expand(len(batch_labels), *scores.shape[1:])
        checked_labels.append(task.as_labels(batch_labels.to(scores.device), batch_scores))
    if isinstance(task, Segmentation) and labels:
        _check_foreground_is_kept(labels, checked_labels)
    return task


def _infer_task_name(outputs: Tensor, labels: Sequence[Tensor], one_hot_means: str | None) -> str:
    if has_spatial_axes(outputs):
        if not all(are_whole(batch) for batch in labels):
            raise InputError(
                "The labels hold fractions. Pass task='segmentation' if they are masks with "
                "blurred edges, or task='regression' if they are a series of values. A value for "
                "each pixel of an image is not supported."
            )
        return "segmentation"
    if not labels:
        raise _question("With no source, there are no labels to tell the task from")

    n_outputs = outputs[0].numel()
    if any(batch[0].numel() != n_outputs for batch in labels):
        return "classification"  # Only a class index is shorter than the outputs.
    rows = torch.cat([batch.reshape(len(batch), n_outputs) for batch in labels])
    if not is_within(rows, 0, 1):
        return "regression"

    if n_outputs > 1 and are_probabilities(rows):
        if one_hot_means is None:
            raise _question("The labels of each row sum to 1, which suits more than one task")
        return one_hot_means
    if not are_whole(rows):
        raise _question("The labels lie between 0 and 1, and may be values or soft labels")
    if n_outputs == 1:
        return "classification"
    return "multilabel"


def _question(reason: str) -> InputError:
    return InputError(
        f"{reason}. Pass task='classification' for one class in each row, task='multilabel' for "
        "any number of labels, or task='regression' for values."
    )


def _check_foreground_is_kept(raw_masks: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
    """Refuse masks that mark something, and yet are read as nothing but background and void."""
    marks_something = any(batch.any() for batch in raw_masks)
    if marks_something and all(batch.max() <= 0 for batch in masks):
        has_void = any((batch == UNLABELLED).any() for batch in masks)
        cause = "the void label" if has_void else "too small a number to be class 1"
        largest = max(float(batch.max()) for batch in raw_masks)
        raise InputError(
            f"The source's masks hold only the background and {largest:g}, which is {cause}. If "
            "it marks the foreground, have the loader give mask > 0."
        )
