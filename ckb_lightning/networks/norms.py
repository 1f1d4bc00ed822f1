"""Domain-specific batch norm (Chang et al., 2019): shared weights, and statistics by domain."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_STATISTICS = ("running_mean", "running_var")
_BUFFERS = (*_STATISTICS, "num_batches_tracked")


class SourceStatistics(nn.Module):
    """Each source's running statistics. The norm layers themselves keep the target's.

    In a network's state they stand beside the layer's own, as ``running_mean_source``, then
    ``running_mean_source_2`` and so on.

    Args:
        layers: The names of the network's norm layers.
    """

    def __init__(self, layers: list[str]) -> None:
        super().__init__()
        self.layers, self.count = layers, 0

    def keep(self, network: nn.Module, count: int) -> None:
        """Make room for so many sources. A new one starts as the layers are now."""
        for source in range(self.count, count):
            for own, layer, name in self._buffers_of(network, source):
                self.register_buffer(own, getattr(layer, name).clone(), persistent=False)
        self.count = max(self.count, count)

    @contextmanager
    def use(self, network: nn.Module, source: int) -> Iterator[None]:
        """Within the block, the layers read and update that source's statistics."""
        self.keep(network, source + 1)
        kept = [(*place, getattr(*place[1:])) for place in self._buffers_of(network, source)]
        for own, layer, name, _ in kept:
            setattr(layer, name, getattr(self, own))
        try:
            yield
        finally:
            for _, layer, name, targets in kept:
                setattr(layer, name, targets)

    def copy_to_target(self, network: nn.Module) -> None:
        for own, layer, name in self._buffers_of(network, 0):
            getattr(layer, name).copy_(getattr(self, own))

    def save(self, state: dict[str, Any], prefix: str) -> None:
        for source, (place, layer) in itertools.product(range(self.count), enumerate(self.layers)):
            for name in _STATISTICS:
                value = getattr(self, f"{name}_{place}_{source}")
                state[f"{prefix}{layer}.{name}{_suffix(source)}"] = value

    def load(self, network: nn.Module, state: dict[str, Any], prefix: str) -> None:
        """Take ours out of ``state``. A source that it lacks starts from the layer's own."""
        while (
            self.layers and f"{prefix}{self.layers[0]}.running_mean{_suffix(self.count)}" in state
        ):
            self.keep(network, self.count + 1)
        for source, (place, layer) in itertools.product(range(self.count), enumerate(self.layers)):
            for name in _BUFFERS:
                key = f"{prefix}{layer}.{name}"
                if (value := state.pop(key + _suffix(source), state.get(key))) is not None:
                    getattr(self, f"{name}_{place}_{source}").copy_(value)

    def _buffers_of(self, network: nn.Module, source: int) -> Iterator[tuple[str, nn.Module, str]]:
        """Layers are found anew each time, as synchronised batch norm replaces them."""
        for place, layer in enumerate(map(network.get_submodule, self.layers)):
            for name in _BUFFERS:
                if getattr(layer, name, None) is not None:
                    yield f"{name}_{place}_{source}", layer, name


def _suffix(source: int) -> str:
    return f"_source_{source + 1}" if source else "_source"


def has_statistics(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "running_mean", None), Tensor)


def normalised(layer: Any, values: Tensor, weights: Tensor | None) -> Tensor:
    """``layer(values)``. If it is a batch norm in training, each row counts by its weight."""
    weighs = isinstance(layer, nn.BatchNorm1d) and layer.training
    if weights is None or not weighs:
        return layer(values)
    wide = values.to(layer.weight.dtype)
    shares = (weights / weights.sum()).to(wide.dtype)[:, None]
    mean = (shares * wide).sum(0)
    centred = wide - mean
    variance = (shares * centred.square()).sum(0)
    layer.num_batches_tracked += 1
    momentum = layer.momentum or 1 / int(layer.num_batches_tracked)
    layer.running_mean.lerp_(mean.detach(), momentum)
    layer.running_var.lerp_(variance.detach(), momentum)
    scale = layer.weight * (variance + layer.eps).rsqrt()
    return torch.addcmul(layer.bias, centred, scale).to(values.dtype)


def on_source_scale(values: Tensor, label_moments: list[list[list[float]]]) -> Tensor:
    """Return a regression's values for source rows, with the source's mean and spread.

    Batch norm gives both domains' values one mean and spread, which have to be the target's.

    Args:
        values: Standardised predictions, (n, outputs).
        label_moments: The mean and the deviation of the source's labels, and of the target's.
    """
    if not label_moments:
        return values
    moments = torch.tensor(label_moments, dtype=values.dtype).to(values.device, non_blocking=True)
    (source_mean, source_spread), (target_mean, target_spread) = moments
    gain = (source_spread / target_spread.clamp_min(1e-6)).clamp(0.5, 2)
    return (values - target_mean) * gain + source_mean
