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


class SavedStatistics:
    """A copy of the running statistics of some norm layers, and of their counts of batches."""

    def __init__(self, norms: Iterable[nn.Module]) -> None:
        self._buffers = [buffer for layer in norms for buffer in layer.buffers(recurse=False)]
        self.save()

    def save(self) -> None:
        self._values = [buffer.clone() for buffer in self._buffers]

    def restore(self) -> None:
        for buffer, value in zip(self._buffers, self._values, strict=True):
            # Through ``data``, a graph that awaits its backward pass does not object to the change.
            buffer.data.copy_(value)


@contextmanager
def with_momentum(norms: list[Any], momentum: float) -> Iterator[None]:
    """Give some norm layers another momentum within the block."""
    own_momenta = [layer.momentum for layer in norms]
    for layer in norms:
        layer.momentum = momentum
    try:
        yield
    finally:
        for layer, own_momentum in zip(norms, own_momenta, strict=True):
            layer.momentum = own_momentum


@contextmanager
def evaluating_except(module: nn.Module, norms: Iterable[Any]) -> Iterator[None]:
    """Put a module in evaluation mode within the block, but have some norms use each batch."""
    with evaluating(module):  # It restores each layer's own mode afterwards.
        for layer in norms:
            layer.training = True
        yield


@contextmanager
def forgetting_batches(norms: list[Any]) -> Iterator[SavedStatistics]:
    """Give some norm layers the running statistics that were last saved, when the block ends."""
    statistics = SavedStatistics(norms)
    try:
        yield statistics
    finally:
        statistics.restore()
