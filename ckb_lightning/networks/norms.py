"""Batch norm with a set of statistics for each domain."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

_STATISTICS = ("running_mean", "running_var")


class DomainNorm(nn.Module):
    """Two ordinary norm layers that share their scale and shift.

    Being ordinary, both are found by weight averaging and by conversion to synchronised batch
    norm. The state is that of one layer, with ``running_mean_source`` and ``running_var_source``.
    """

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.target = norm
        self.source = copy.deepcopy(norm, {id(shared): shared for shared in norm.parameters()})
        self.on_source, self.training = False, norm.training
        self.register_state_dict_post_hook(_as_one_layer)

    @property
    def active(self) -> nn.Module:
        return self.source if self.on_source else self.target

    def forward(self, inputs: Tensor) -> Tensor:
        return self.active(inputs)

    def copy_source_statistics(self) -> None:
        for name in _STATISTICS:
            getattr(self.target, name).copy_(getattr(self.source, name))

    def __getattr__(self, name: str) -> Any:
        """A backbone's own code may read the layer that this one replaced."""
        if name in ("weight", "bias", "eps", "num_features", *_STATISTICS):
            return getattr(self.target, name)
        return super().__getattr__(name)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        own = {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}
        for name, value in own.items():
            if not name.endswith("_source"):
                state[f"{prefix}target.{name}"] = value
                state[f"{prefix}source.{name}"] = own.get(f"{name}_source", value)
        super()._load_from_state_dict(state, prefix, *rest)


def _as_one_layer(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    for key in [key for key in state if key.startswith((f"{prefix}target.", f"{prefix}source."))]:
        value, (domain, name) = state.pop(key), key[len(prefix) :].split(".", 1)
        if domain == "target" or name in _STATISTICS:
            state[prefix + name + "_source" * (domain == "source")] = value


def separate_domains(module: nn.Module) -> None:
    """Replace every layer below ``module`` that keeps running statistics by a ``DomainNorm``."""
    for name, child in module.named_children():
        if isinstance(child, DomainNorm):
            continue
        if isinstance(getattr(child, "running_mean", None), Tensor):
            setattr(module, name, DomainNorm(child))
        else:
            separate_domains(child)


def weighted_norm(layer: Any, values: Tensor, weights: Tensor) -> Tensor:
    """Batch norm in training, with each row counting by its weight."""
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
