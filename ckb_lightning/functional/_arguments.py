"""The checks and conversions that the distances share, for their arguments and their results.

A distance turns autocast off, brings its features and labels to the precision that it computes
in, and hands its value back on the caller's device.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import one_hot

#: The most samples of a domain that an exact distance takes, as its cost is up to cubic in them.
MAX_EXACT_SAMPLES = 10_000


def no_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Return a context in which autocast is off for the device that ``like`` is on."""
    device_type = like.device.type
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def as_features(source: Tensor, target: Tensor, *, double: bool = False) -> tuple[Tensor, Tensor]:
    """Check two samples, and return them in the precision to compute in.

    That is float64 if either sample is, or if torch is set to round float32 products. Otherwise
    it is float32. Samples on an Apple GPU are moved to the CPU.

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        double: Whether to use float64 in any case.

    Raises:
        ValueError: If a sample is empty or no matrix, or the widths differ.
    """
    are_matrices = _is_filled_matrix(source) and _is_filled_matrix(target)
    if not are_matrices or source.shape[1] != target.shape[1]:
        raise ValueError(
            "Features must have shapes (n, d) and (m, d) with n, m, d > 0, "
            f"got {tuple(source.shape)} and {tuple(target.shape)}."
        )

    if source.device.type == "mps":  # Apple's GPUs lack float64 and the decompositions.
        source = source.cpu()
        target = target.cpu()

    dtype = torch.float32
    if double or _is_either_double(source, target) or _has_reduced_matmul(source.is_cuda):
        dtype = torch.float64
    return source.to(dtype), target.to(dtype)


def check_size(source: Tensor, target: Tensor) -> None:
    """Raise a ``ValueError`` if either sample has too many rows for an exact distance."""
    if max(source.shape[0], target.shape[0]) > MAX_EXACT_SAMPLES:
        raise ValueError(
            f"The exact distance takes at most {MAX_EXACT_SAMPLES:,} samples a domain, got "
            f"{len(source):,} and {len(target):,}. For whole data sets, use the "
            "ckb_lightning.ConditionalKernelBures metric, which runs in constant memory."
        )


def as_label_matrices(
    source_labels: Tensor, target_labels: Tensor, source: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    """Return both domains' labels as float matrices of one width. Class indices become one-hot.

    If both domains have indices, only the classes that occur get a column.

    Args:
        source_labels: Class indices (n,), or floats (n, k) or (n,).
        target_labels: The target's m labels, in any of those forms.
        source: The source's n features, whose device and dtype the labels take.
        target: The target's m features.

    Raises:
        ValueError: If there is not one label for each sample, or the two forms do not match.
    """
    source_labels = source_labels.to(source.device)
    target_labels = target_labels.to(source.device)
    shapes = f"{tuple(source_labels.shape)} and {tuple(target_labels.shape)}"
    if not (
        _has_label_per_row(source_labels, source) and _has_label_per_row(target_labels, target)
    ):
        raise ValueError(
            f"Labels must have one row per sample: got labels {shapes} "
            f"for features {tuple(source.shape)} and {tuple(target.shape)}."
        )

    if are_class_indices(source_labels) and are_class_indices(target_labels):
        source_labels, target_labels = _one_hot_together(source_labels, target_labels)
    elif are_class_indices(source_labels):
        source_labels = _one_hot_like(source_labels, target_labels, shapes)
    elif are_class_indices(target_labels):
        target_labels = _one_hot_like(target_labels, source_labels, shapes)

    source_matrix = source_labels.reshape(source_labels.shape[0], -1).to(source.dtype)
    target_matrix = target_labels.reshape(target_labels.shape[0], -1).to(source.dtype)
    if source_matrix.shape[1] != target_matrix.shape[1]:
        raise ValueError(f"Labels must have the same width in both domains, got shapes {shapes}.")
    return source_matrix, target_matrix


def lift_to_zero(distance: Tensor) -> Tensor:
    """Raise a value that rounding took below zero to 0. Unlike a clamp, this keeps its gradient."""
    return distance - distance.detach().clamp(max=0)


def as_result(distance: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Return a distance on the device of the original ``source``, in float64 if an input was."""
    dtype = torch.float32
    if _is_either_double(source, target):
        dtype = torch.float64
    return distance.to(dtype).to(source.device)


def _is_filled_matrix(features: Tensor) -> bool:
    return features.ndim == 2 and 0 not in features.shape


def _is_either_double(source: Tensor, target: Tensor) -> bool:
    return torch.float64 in (source.dtype, target.dtype)


@torch.compiler.assume_constant_result
def _has_reduced_matmul(is_cuda: bool) -> bool:
    """Return whether the caller lets float32 products run in TF32 or bfloat16.

    That setting is global and the caller's, so the distances leave it alone and use float64. The
    decorator has ``torch.compile`` call this once and keep the answer, instead of tracing it.
    """
    if hasattr(torch.backends, "fp32_precision"):
        backend = torch.backends.cuda if is_cuda else torch.backends.mkldnn
        # "none" means that nothing is set, and "ieee" is full float32. ``mkldnn`` is the CPU's.
        return backend.matmul.fp32_precision not in ("none", "ieee")

    # Before torch 2.9 there is one switch for all devices. "high" allows TF32, which counts only on
    # CUDA, and "medium" allows bfloat16.
    precision = torch.get_float32_matmul_precision()
    if is_cuda:
        return precision != "highest"
    return precision not in ("highest", "high")


def _has_label_per_row(labels: Tensor, features: Tensor) -> bool:
    return labels.ndim in (1, 2) and labels.shape[0] == features.shape[0]


def are_class_indices(labels: Tensor) -> bool:
    """Return whether labels are one integer for each row."""
    return labels.ndim == 1 and not labels.is_floating_point()


def _one_hot_together(source_indices: Tensor, target_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return both domains' labels as one-hot rows, with a column for each class that occurs."""
    indices = torch.cat([source_indices.long(), target_indices.long()])
    _, classes = indices.unique(return_inverse=True)
    source_rows, target_rows = one_hot(classes).split([len(source_indices), len(target_indices)])
    return source_rows, target_rows


def _one_hot_like(indices: Tensor, probabilities: Tensor, shapes: str) -> Tensor:
    """Return class indices as one-hot rows that are as wide as the other domain's probabilities.

    ``shapes`` describes both domains' labels, for the error message.
    """
    indices = indices.long()
    if probabilities.ndim != 2 or indices.min() < 0 or indices.max() >= probabilities.shape[1]:
        raise ValueError(
            "Beside class indices, the other labels must be indices too, or probabilities "
            f"with a column for each class. Got shapes {shapes}, with indices from "
            f"{int(indices.min())} to {int(indices.max())}."
        )
    return one_hot(indices, probabilities.shape[1])
