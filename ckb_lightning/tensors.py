"""A sample's inputs are a tensor, or a list or dict of them."""

from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


def tensors_in(inputs: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(inputs, Tensor, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return found


def select(inputs: Any, rows: Tensor | slice) -> Any:
    return apply_to_collection(inputs, Tensor, lambda x: x[rows])


def moved_to(weight: Tensor, inputs: Any) -> Any:
    """On the weight's device, and if they are floats in its precision."""
    return apply_to_collection(
        inputs, Tensor, lambda x: x.to(weight if x.is_floating_point() else weight.device)
    )


def are_images(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 4
