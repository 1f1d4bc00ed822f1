"""Helpers for a batch of inputs, which may be one tensor or a collection of tensors."""

from typing import Any, TypeAlias

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ckb_lightning.core.tasks import task_of

#: A batch of inputs. It is one tensor, or whatever nest of lists, dicts and dataclasses the user's
#: own dataset yields. All its tensors have the rows as their first axis.
Inputs: TypeAlias = Any


def tensors_in(inputs: Inputs) -> list[Tensor]:
    """Return all the tensors of a batch, at any depth."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    apply_to_collection(inputs, Tensor, collect)
    return tensors


def row_count(inputs: Inputs) -> int:
    """Return the number of rows in a batch."""
    if isinstance(inputs, Tensor):
        return len(inputs)
    return len(tensors_in(inputs)[0])


def select_rows(inputs: Inputs, rows: Tensor | slice) -> Inputs:
    """Return a batch of the same structure, with only those rows of each tensor."""
    return apply_to_collection(inputs, Tensor, lambda tensor: tensor[rows])


def moved_to(weight: Tensor, inputs: Inputs) -> Inputs:
    """Return a batch on the device of a network's ``weight``, with floats in its dtype too."""

    def move(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.to(weight)
        return tensor.to(weight.device)

    return apply_to_collection(inputs, Tensor, move)


def are_images(inputs: Inputs) -> bool:
    """Return whether a batch is one tensor of the shape (rows, channels, height, width)."""
    return isinstance(inputs, Tensor) and inputs.ndim == 4


def is_labelled(labels: Tensor) -> np.ndarray:
    """Return whether each row has a label.

    Labels are class indices (n,) with -1 for none, or values (n, outputs) with NaN for none.
    """
    task = task_of(labels)  # Integers mean classification, and floats regression.
    return task.is_labelled(labels).numpy()


def at_least_float32(values: Tensor) -> Tensor:
    """Return float64 values as they are, and any others as float32."""
    if values.dtype == torch.float64:
        return values
    return values.float()
