"""Batch norm with a set of statistics for each domain."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn

_STATISTICS = ("running_mean", "running_var")


class DomainNorm(nn.Module):
    """Two ordinary norm layers that share their scale and shift.

    Being ordinary, both are found by weight averaging and by conversion to synchronised batch
    norm. The state is that of one layer, with ``running_mean_source`` and ``running_var_source``.
    Further sources have ``running_mean_source_2`` and so on.
    """

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.target = norm
        self.source, self.others = _twin(norm), nn.ModuleList()
        self.on_source, self.training = False, norm.training
        #: Each row's source, if there are several.
        self.origins: Tensor | None = None
        self.register_state_dict_post_hook(_as_one_layer)

    def keep_sources(self, count: int) -> None:
        self.others.extend(_twin(self.source) for _ in range(count - 1 - len(self.others)))

    def forward(self, inputs: Tensor, weights: Tensor | None = None) -> Tensor:
        if not self.on_source or self.origins is None or not len(inputs):
            return normalised(self.source if self.on_source else self.target, inputs, weights)
        numbers, counts = (x.tolist() for x in self.origins.unique(return_counts=True))
        self.keep_sources(numbers[-1] + 1)
        order, parts = self.origins.argsort(stable=True), []
        for number, rows in zip(numbers, order.split(counts), strict=True):
            layer = [self.source, *self.others][number]
            layer.training = self.source.training and len(rows) > 1
            parts.append(
                normalised(layer, inputs[rows], None if weights is None else weights[rows])
            )
            layer.training = self.target.training
        return torch.cat(parts)[order.argsort()]

    def copy_source_statistics(self) -> None:
        for name in _STATISTICS:
            getattr(self.target, name).copy_(getattr(self.source, name))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A move to some devices makes new parameters for each layer, which must share again."""
        super()._apply(*args, **kwargs)
        for twin in (self.source, *self.others):
            for name, parameter in self.target.named_parameters():
                owner, _, leaf = name.rpartition(".")
                setattr(twin.get_submodule(owner), leaf, parameter)
        return self

    def __getattr__(self, name: str) -> Any:
        """A backbone's own code may read the layer that this one replaced."""
        if name in ("weight", "bias", "eps", "num_features", *_STATISTICS):
            return getattr(self.target, name)
        return super().__getattr__(name)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        own = {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}
        numbers = (re.fullmatch(r"running_mean_source_(\d\d?)", name) for name in own)
        self.keep_sources(max((int(number[1]) for number in numbers if number), default=1))
        for name, value in own.items():
            for part, suffix in self.suffixes().items() if "_source" not in name else ():
                state[f"{prefix}{part}.{name}"] = own.get(name + suffix, value)
        super()._load_from_state_dict(state, prefix, *rest)

    def suffixes(self) -> dict[str, str]:
        """What marks each layer's statistics in the state."""
        others = {f"others.{n}": f"_source_{n + 2}" for n in range(len(self.others))}
        return {"target": "", "source": "_source", **others}


def _twin(norm: nn.Module) -> nn.Module:
    return copy.deepcopy(norm, {id(shared): shared for shared in norm.parameters()})


def _as_one_layer(norm: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    for part, suffix in norm.suffixes().items():
        for key in [key for key in state if key.startswith(f"{prefix}{part}.")]:
            value, name = state.pop(key), key.removeprefix(f"{prefix}{part}.")
            if not suffix or name in _STATISTICS:
                state[prefix + name + suffix] = value


def separate_domains(module: nn.Module) -> None:
    """Replace every layer below ``module`` that keeps running statistics by a ``DomainNorm``."""
    for name, child in module.named_children():
        if isinstance(child, DomainNorm):
            continue
        if isinstance(getattr(child, "running_mean", None), Tensor):
            setattr(module, name, DomainNorm(child))
        else:
            separate_domains(child)


def normalised(layer: Any, values: Tensor, weights: Tensor | None) -> Tensor:
    """``layer(values)``. If it is a batch norm in training, each row counts by its weight."""
    if isinstance(layer, DomainNorm):
        return layer(values, weights)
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
