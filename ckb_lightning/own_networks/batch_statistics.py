"""Makes the batch norm of a user's network keep the target's running statistics (AdaBN).

Only the layers that are in training mode are touched. Any other is one that the user has frozen.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ckb_lightning.networks.network import evaluating
from ckb_lightning.networks.norms import has_running_statistics


def learning_norms(module: nn.Module) -> list[Any]:
    """Return the layers that now update running statistics. They have no class in common."""
    return [
        layer
        for layer in module.modules()
        if layer.training and has_running_statistics(layer) and hasattr(layer, "momentum")
    ]


@contextmanager
def with_momenta(momenta: dict[Any, float | None]) -> Iterator[None]:
    """Give each of some norm layers another momentum within the block. At 0 it learns nothing."""
    previous_momenta = {layer: layer.momentum for layer in momenta}
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    try:
        yield
    finally:
        for layer, momentum in previous_momenta.items():
            layer.momentum = momentum


@contextmanager
def evaluating_except(module: nn.Module, norms: Iterable[Any]) -> Iterator[None]:
    """Put a module in evaluation mode within the block, but have some norms use each batch."""
    with evaluating(module):  # It restores each layer's own mode afterwards.
        for layer in norms:
            layer.training = True
        yield


@contextmanager
def forgetting_batches(norms: list[Any]) -> Iterator[None]:
    """Have norm layers leave their running statistics and their count of batches alone."""
    saved_buffers = [dict(layer._buffers) for layer in norms]
    # The layers get copies to update. A graph that awaits its backward pass holds the originals.
    for layer in norms:
        for name, buffer in layer.named_buffers(recurse=False):
            layer._buffers[name] = buffer.clone()
    try:
        yield
    finally:
        for layer, buffers in zip(norms, saved_buffers, strict=True):
            layer._buffers.update(buffers)
