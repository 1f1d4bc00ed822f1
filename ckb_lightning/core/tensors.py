"""The tensors of a batch. A sample's inputs are one, or a list or dict of them."""

from typing import Any, TypeAlias

import numpy as np
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

#: A batch of inputs: one tensor, or for a sample with several inputs a list or dict of them.
Inputs: TypeAlias = Any


def tensors_in(inputs: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(inputs, Tensor, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return found


def row_count(inputs: Inputs) -> int:
    return len(inputs if isinstance(inputs, Tensor) else tensors_in(inputs)[0])


def select(inputs: Any, rows: Tensor | slice) -> Any:
    return apply_to_collection(inputs, Tensor, lambda x: x[rows])


def moved_to(weight: Tensor, inputs: Any) -> Any:
    """On the weight's device, and if they are floats in its precision."""
    return apply_to_collection(
        inputs, Tensor, lambda x: x.to(weight if x.is_floating_point() else weight.device)
    )


def are_images(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 4


def is_labelled(labels: Tensor) -> np.ndarray:
    """For each row. A class index of -1, or a value of NaN, stands for none."""
    return (labels.isfinite().all(1) if labels.is_floating_point() else labels >= 0).numpy()
