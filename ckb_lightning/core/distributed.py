"""Every exchange between processes. With one process, each function does nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(local: Tensor) -> Tensor:
    """Every rank's rows, in rank order. All ranks must hold the same shape.

    Each rank then computes the same global loss, and differentiates it through its own rows only.
    DDP averages the ranks' gradients, so the factor ``size`` turns that average into their sum.
    """
    rank, size = rank_and_size()
    if size == 1:
        return local
    fixed = local.detach().contiguous()
    parts = [torch.empty_like(fixed) for _ in range(size)]
    dist.all_gather(parts, fixed)
    if local.requires_grad:
        parts[rank] = fixed + size * (local - fixed)
    return torch.cat(parts)


def from_first(local: Any) -> Any:
    """The first rank's object."""
    return gather_objects(local)[0]


def gather_objects(local: Any) -> list[Any]:
    """Every rank's object, in rank order."""
    size = rank_and_size()[1]
    if size == 1:
        return [local]
    objects = [None] * size
    with torch.inference_mode(False):
        dist.all_gather_object(objects, local)
    return objects
