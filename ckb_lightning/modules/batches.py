"""The forms in which a batch may come, from our DataModule or from the user's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ckb_lightning.errors import InputError


def unpack(part: Any) -> tuple[Tensor, Tensor | None]:
    """``inputs``, ``(inputs,)`` or ``(inputs, labels)`` as a pair."""
    if isinstance(part, tuple | list):
        return part[0], part[1] if len(part) > 1 else None
    return part, None


def by_domain(batch: Any, default: str) -> dict[str, tuple[Tensor, Tensor | None]]:
    """An evaluation batch by domain. One that names no domain is taken to be ``default``."""
    if isinstance(batch, Mapping):
        return {name: unpack(batch[name]) for name in ("source", "target") if name in batch}
    return {default: unpack(batch)}


def training_parts(batch: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Source inputs, source labels and target inputs. Any target labels are dropped here."""
    parts = by_domain(batch, "source")
    if len(parts) < 2 or (labels := parts["source"][1]) is None:
        raise InputError(
            "A training batch must be {'source': (inputs, labels), 'target': inputs}. Use "
            "PairedDataModule, or return a dict of two loaders with those keys."
        )
    return parts["source"][0], labels, parts["target"][0]


def fingerprints(inputs: Tensor) -> Tensor:
    """An integer for each row, the same for equal rows in any batch."""
    bits = inputs.detach().flatten(1).float().contiguous().view(torch.int32)
    positions = torch.arange(1, bits.shape[1] + 1, device=bits.device)
    return (bits * (positions.pow(3) * 2654435761 % 2147483647)).sum(1)
