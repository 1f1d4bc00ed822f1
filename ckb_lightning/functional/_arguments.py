"""Checks and conversions that every distance applies to its arguments."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

MAX_EXACT_SAMPLES = 10_000


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def upcast(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def features(source: Tensor, target: Tensor, *, double: bool = False) -> tuple[Tensor, Tensor]:
    """Both samples in the precision to compute in: float32 or float64."""
    shapes = source.shape, target.shape
    if any(len(shape) != 2 or 0 in shape for shape in shapes) or shapes[0][1] != shapes[1][1]:
        raise ValueError(
            "Features must have shapes (n, d) and (m, d) with n, m, d > 0, "
            f"got {tuple(source.shape)} and {tuple(target.shape)}."
        )
    if source.device.type == "mps":  # It lacks float64 and the decompositions.
        source, target = source.cpu(), target.cpu()
    double = double or torch.float64 in (source.dtype, target.dtype) or _coarse(source.is_cuda)
    dtype = torch.float64 if double else torch.float32
    return source.to(dtype), target.to(dtype)


def result(value: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """The value on the caller's device: float64 for float64 features, otherwise float32."""
    double = torch.float64 in (source.dtype, target.dtype)
    return value.to(torch.float64 if double else torch.float32).to(source.device)


def check_size(source: Tensor, target: Tensor) -> None:
    if max(source.shape[0], target.shape[0]) > MAX_EXACT_SAMPLES:
        raise ValueError(
            f"The exact distance takes at most {MAX_EXACT_SAMPLES:,} samples a domain, got "
            f"{len(source):,} and {len(target):,}. For whole data sets, use the "
            "ckb_lightning.ConditionalKernelBures metric, which runs in constant memory."
        )


def labels(
    source_labels: Tensor, target_labels: Tensor, source: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    """Both sets of labels as float matrices of one width, in the features' precision."""
    pair = [source_labels.to(source.device), target_labels.to(source.device)]
    shapes = f"{tuple(source_labels.shape)} and {tuple(target_labels.shape)}"
    for values, rows in zip(pair, (source, target), strict=True):
        if values.ndim not in (1, 2) or values.shape[0] != rows.shape[0]:
            raise ValueError(
                f"Labels must have one row per sample: got labels {shapes} "
                f"for features {tuple(source.shape)} and {tuple(target.shape)}."
            )
    indices = [values.ndim == 1 and not values.is_floating_point() for values in pair]
    if all(indices):
        classes = torch.cat([values.long() for values in pair]).unique(return_inverse=True)[1]
        pair = list(one_hot(classes).split([len(source), len(target)]))
    elif any(indices):
        side = indices.index(True)
        other, classes = pair[1 - side], pair[side].long()
        if other.ndim != 2 or classes.min() < 0 or classes.max() >= other.shape[1]:
            raise ValueError(
                "Beside class indices, the other labels must be indices too, or probabilities "
                f"with a column for each class. Got shapes {shapes}, with indices from "
                f"{int(classes.min())} to {int(classes.max())}."
            )
        pair[side] = one_hot(classes, other.shape[1])
    first, second = (values.reshape(values.shape[0], -1).to(source.dtype) for values in pair)
    if first.shape[1] != second.shape[1]:
        raise ValueError(f"Labels must have the same width in both domains, got shapes {shapes}.")
    return first, second


@torch.compiler.assume_constant_result
def _coarse(cuda: bool) -> bool:
    """Whether the caller lets float32 products run in TF32 or bfloat16.

    The switch is global and theirs, so the distances move to float64 and leave it alone.
    """
    backend: Any = torch.backends.cuda if cuda else torch.backends.mkldnn
    if not hasattr(torch.backends, "fp32_precision"):  # Before torch 2.9 there is one switch.
        return torch.get_float32_matmul_precision() not in ("highest", "" if cuda else "high")
    return backend.matmul.fp32_precision not in ("none", "ieee")


def floored(value: Tensor, positive: bool = True) -> Tensor:
    """Lift a value that rounding took below zero, and keep its gradient."""
    return value - value.detach().clamp(max=0) if positive else value
