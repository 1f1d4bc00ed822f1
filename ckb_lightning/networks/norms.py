"""Batch norm for domain adaptation.

In domain-specific batch norm (Chang et al., 2019) the domains share each layer's weights, but each
has running statistics of its own. ``SourceStatistics`` adds that to any network. This file also has
a batch norm whose rows have weights, and a correction of a regression's values for the source.

A *source* is labelled data, and there may be several, numbered from 0. The *target* is the data
that the network is adapted to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

#: The buffers of a norm layer that are saved for each source.
_SAVED_BUFFERS = ("running_mean", "running_var")
#: The buffers of a norm layer that each source has a copy of.
_ALL_BUFFERS = (*_SAVED_BUFFERS, "num_batches_tracked")
#: ``rescale_to_source`` multiplies the spread of the predictions by at least this.
_MIN_GAIN = 0.5
#: ``rescale_to_source`` multiplies the spread of the predictions by at most this.
_MAX_GAIN = 2


class _BufferPair(NamedTuple):
    """One buffer of a norm layer, and the name of one source's copy in ``SourceStatistics``."""

    layer: nn.Module
    name: str
    copy_name: str


class SourceStatistics(nn.Module):
    """Holds each source's running statistics, while the norm layers themselves hold the target's.

    It is a child of the network, so it keeps only the layers' names, and its methods are given the
    network. In the network's ``state_dict``, the statistics stand beside each layer's own, as
    ``running_mean_source``, then ``running_mean_source_2`` and so on.

    Args:
        layers: The names of the norm layers in the network. With none, the network is unaffected.

    Attributes:
        count: The number of sources that have statistics.
    """

    def __init__(self, layers: list[str]) -> None:
        super().__init__()
        self.layers = layers
        self.count = 0

    def allocate(self, network: nn.Module, count: int) -> None:
        """Make room for at least ``count`` sources. A new one copies the layers' statistics."""
        for source in range(self.count, count):
            for layer, name, copy_name in self._buffer_pairs(network, source):
                # It is not persistent, as ``save`` stores the statistics under other keys.
                self.register_buffer(copy_name, getattr(layer, name).clone(), persistent=False)
        self.count = max(self.count, count)

    @contextmanager
    def use(self, network: nn.Module, source: int) -> Iterator[None]:
        """Have the layers read and update that source's statistics within the block."""
        self.allocate(network, source + 1)
        pairs = self._buffer_pairs(network, source)
        # This runs in every step, and a module's dict of buffers is far quicker than ``setattr``.
        target_buffers = [pair.layer._buffers[pair.name] for pair in pairs]
        for layer, name, copy_name in pairs:
            layer._buffers[name] = self._buffers[copy_name]
        try:
            yield
        finally:
            for pair, target_buffer in zip(pairs, target_buffers, strict=True):
                pair.layer._buffers[pair.name] = target_buffer

    def copy_to_target(self, network: nn.Module) -> None:
        """Overwrite the target's statistics with those of the first source.

        This is for a target that is too small to adapt to, whose rows are then predicted as the
        source's would be.
        """
        for layer, name, copy_name in self._buffer_pairs(network, source=0):
            getattr(layer, name).copy_(getattr(self, copy_name))

    def save(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add the statistics to the ``state_dict`` of a network whose keys have ``prefix``."""
        for source in range(self.count):
            for layer_index, layer_name in enumerate(self.layers):
                for name in _SAVED_BUFFERS:
                    key = _source_key(f"{prefix}{layer_name}.{name}", source)
                    state[key] = getattr(self, _copy_name(name, layer_index, source))

    def load(self, network: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
        """Load the statistics from a network's ``state_dict``, and remove them from there.

        A source that the state lacks starts from the statistics of the layer itself.
        """
        if not self.layers:
            return

        # The state may have more sources than there is room for so far.
        first_key = f"{prefix}{self.layers[0]}.running_mean"
        while _source_key(first_key, self.count) in state:
            self.allocate(network, self.count + 1)
        for source in range(self.count):
            self._load_source(state, prefix, source)

    def _load_source(self, state: dict[str, Tensor], prefix: str, source: int) -> None:
        """Fill one source's buffers from its entries in ``state``, or else from the layers'."""
        for layer_index, layer_name in enumerate(self.layers):
            for name in _ALL_BUFFERS:
                layer_key = f"{prefix}{layer_name}.{name}"
                # ``num_batches_tracked`` is not saved for a source, so it is always the layer's.
                value = state.pop(_source_key(layer_key, source), state.get(layer_key))
                if value is not None:
                    getattr(self, _copy_name(name, layer_index, source)).copy_(value)

    def _buffer_pairs(self, network: nn.Module, source: int) -> list[_BufferPair]:
        """Return every buffer of the norm layers, with the name of that source's copy of it."""
        pairs = []
        for layer_index, layer_name in enumerate(self.layers):
            # The layer is looked up each time, as synchronised batch norm replaces the layers.
            layer = network.get_submodule(layer_name)
            for name in _ALL_BUFFERS:
                if layer._buffers.get(name) is not None:
                    pairs.append(_BufferPair(layer, name, _copy_name(name, layer_index, source)))
        return pairs


def has_running_statistics(layer: nn.Module) -> bool:
    """Return whether a layer keeps running statistics, as batch norm does."""
    return isinstance(getattr(layer, "running_mean", None), Tensor)


def weighted_batch_norm(layer: nn.BatchNorm1d, features: Tensor, row_weights: Tensor) -> Tensor:
    """Apply batch norm as in training, with each row counting in the statistics by its weight.

    The weights serve to give a source batch's statistics the target's mix of classes.

    Args:
        layer: The layer, whose running statistics are updated.
        features: Its input, (rows, width).
        row_weights: The weight of each row, (rows,). They need not sum to 1.
    """
    # Under mixed precision, the statistics are still computed in the precision of the weights.
    inputs = features.to(layer.weight.dtype)
    weights = row_weights / row_weights.sum()
    weights = weights.to(inputs.dtype)[:, None]

    mean = (weights * inputs).sum(0)
    centred = inputs - mean
    variance = (weights * centred.square()).sum(0)
    _update_running_statistics(layer, mean.detach(), variance.detach())

    scale = layer.weight * (variance + layer.eps).rsqrt()
    return torch.addcmul(layer.bias, centred, scale).to(features.dtype)


def rescale_to_source(values: Tensor, label_moments: list[list[list[float]]]) -> Tensor:
    """Give a regression's predictions for source rows the mean and spread of the source's labels.

    Batch norm normalises each domain by its own statistics, so the predictions of both come out
    with about the same mean and spread. Training makes those match the target's *pseudo-labels*,
    which are predictions that stand in for its unknown labels. The source's labels may have another
    mean and spread. The correction of the spread is limited by ``_MIN_GAIN`` and ``_MAX_GAIN``.

    Args:
        values: Standardised predictions, (rows, outputs).
        label_moments: ``[[mean, std], [mean, std]]`` of the source's labels and of the target's
            pseudo-labels, each with a number for each output. If no regression has trained on
            pseudo-labels, it is empty and the values stay as they are.
    """
    if not label_moments:
        return values

    moments = torch.tensor(label_moments, dtype=values.dtype)
    # Copying in a second step lets the CPU go on without waiting for a GPU.
    moments = moments.to(values.device, non_blocking=True)
    (source_mean, source_std), (target_mean, target_std) = moments

    gain = source_std / target_std.clamp_min(1e-6)
    gain = gain.clamp(_MIN_GAIN, _MAX_GAIN)
    return (values - target_mean) * gain + source_mean


def _update_running_statistics(layer: nn.BatchNorm1d, mean: Tensor, variance: Tensor) -> None:
    assert layer.running_mean is not None and layer.running_var is not None
    assert layer.num_batches_tracked is not None
    layer.num_batches_tracked += 1
    # With no momentum, torch keeps the plain average of all the batches.
    momentum = layer.momentum or 1 / int(layer.num_batches_tracked)
    layer.running_mean.lerp_(mean, momentum)
    layer.running_var.lerp_(variance, momentum)


def _copy_name(buffer_name: str, layer_index: int, source: int) -> str:
    """Return the attribute of ``SourceStatistics`` that holds one source's copy of a buffer."""
    return f"{buffer_name}_{layer_index}_{source}"


def _source_key(layer_key: str, source: int) -> str:
    """Return the key in a ``state_dict`` for one source's copy of the buffer at ``layer_key``."""
    if source == 0:
        return f"{layer_key}_source"
    return f"{layer_key}_source_{source + 1}"
