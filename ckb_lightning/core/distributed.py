"""Every exchange between the processes of a distributed run, which are called ranks.

With a single process, nothing is exchanged. With several, every rank must make the same calls.
"""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather_rows(local_rows: Tensor) -> Tensor:
    """Return every rank's rows joined in rank order, with a gradient for this rank's own.

    All ranks must hold the same shape. Each then computes the same global loss, and differentiates
    it through its own rows only. DDP averages the ranks' gradients where their sum is wanted, so
    the gradient is multiplied by the number of ranks.
    """
    rank, world_size = rank_and_world_size()
    if world_size == 1:
        return local_rows

    detached = local_rows.detach().contiguous()
    parts = [torch.empty_like(detached) for _ in range(world_size)]
    dist.all_gather(parts, detached)
    if local_rows.requires_grad:
        # The difference is 0, so this changes only the gradient.
        parts[rank] = detached + world_size * (local_rows - detached)
    return torch.cat(parts)


def gather_objects(local_object: T) -> list[T]:
    """Return every rank's object, in rank order. The objects are pickled on the way."""
    _, world_size = rank_and_world_size()
    if world_size == 1:
        return [local_object]

    objects = [local_object] * world_size  # These are placeholders, which the call overwrites.
    # A Trainer may evaluate in inference mode. The call's buffers are made as ordinary tensors.
    with torch.inference_mode(False):
        dist.all_gather_object(objects, local_object)
    return objects


def broadcast_from_rank_zero(local_object: T) -> T:
    """Return the first rank's object on every rank."""
    return gather_objects(local_object)[0]
