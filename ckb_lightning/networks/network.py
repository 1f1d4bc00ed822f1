"""Standardisation, backbone, bottleneck and head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ckb_lightning.errors import InputError, first_line
from ckb_lightning.networks.backbones import Backbone
from ckb_lightning.schema import Schema

LayerOrder = Literal["norm_first", "activation_first"]
_STATISTICS = ("running_mean", "running_var")


class Outputs(NamedTuple):
    embeddings: Tensor
    features: Tensor
    scores: Tensor


class Affine(nn.Module):
    """(x - mean) / std by column or channel, and its inverse. The identity until it is set."""

    def __init__(self) -> None:
        super().__init__()
        self.set([], [])

    def set(self, mean: Sequence[float], std: Sequence[float], trailing: int = 0) -> None:
        # The values are saved in the schema, not among the weights.
        for name, values in (("mean", mean), ("std", std)):
            device = getattr(self, name).device if hasattr(self, name) else None
            tensor = torch.tensor(values, device=device).view(len(values), *[1] * trailing)
            self.register_buffer(name, tensor, persistent=False)

    mean: Tensor
    std: Tensor

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std if len(self.mean) else values

    def undo(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean if len(self.mean) else values


class Network(nn.Module):
    """Maps inputs to logits, or in regression to values in the labels' own units.

    Each bottleneck layer is a projection, batch norm and an activation: tanh for the last, and
    LeakyReLU(0.2) before it.
    """

    def __init__(
        self,
        backbone: Backbone,
        widths: Sequence[int],
        outputs: int,
        layer_order: LayerOrder = "norm_first",
        frozen: bool = False,
        target_statistics: bool = False,
    ) -> None:
        super().__init__()
        self.inputs, self.labels = Affine(), Affine()
        self.backbone, self.frozen = backbone, frozen
        self.takes_embeddings = False
        if frozen:
            backbone.requires_grad_(False)
        layers: list[nn.Module] = []
        previous = backbone.description["width"]
        for position, width in enumerate(widths, 1):
            activation = nn.Tanh() if position == len(widths) else nn.LeakyReLU(0.2)
            pair = [nn.BatchNorm1d(width), activation]
            layers.append(nn.Linear(previous, width) if previous else nn.LazyLinear(width))
            layers += pair if layer_order == "norm_first" else pair[::-1]
            previous = width
        self.bottleneck = nn.Sequential(*layers)
        self.head = nn.Linear(previous, outputs)
        trained = (self.bottleneck if frozen else self).modules() if target_statistics else ()
        self._norms = [m for m in trained if isinstance(getattr(m, "running_mean", None), Tensor)]
        for norm in self._norms:
            for name in _STATISTICS:
                norm.register_buffer(f"{name}_source", getattr(norm, name).clone())

    @contextmanager
    def on_source(self) -> Iterator[None]:
        """With ``target_statistics``, batch norm keeps the source's apart. This swaps them in."""
        self._swap_statistics()
        try:
            yield
        finally:
            self._swap_statistics()

    def copy_source_statistics(self) -> None:
        """Overwrite the target's statistics, where they are kept apart."""
        for norm in self._norms:
            for name in _STATISTICS:
                getattr(norm, name).copy_(getattr(norm, f"{name}_source"))

    def _swap_statistics(self) -> None:
        for buffers in (norm._buffers for norm in self._norms):
            for name in _STATISTICS:
                buffers[name], buffers[f"{name}_source"] = buffers[f"{name}_source"], buffers[name]

    def adopt(self, schema: Schema) -> None:
        """Take on the scaling of the data that ``schema`` describes."""
        if schema.kind == "images":
            facts = self.backbone.description
            self.inputs.set(facts.get("mean", []), facts.get("std", []), trailing=2)
            if schema.shape[0] == 1 and facts["name"] == "custom":
                self.inputs.set([0.5], [0.5], trailing=2)
        else:
            self.inputs.set(schema.mean, schema.std)
        self.labels.set(schema.label_mean, schema.label_std)
        self.takes_embeddings = self.frozen and schema.kind == "images"
        first = self.bottleneck[0]
        if self.backbone.description["width"] is None:
            if isinstance(first, nn.LazyLinear) and first.has_uninitialized_params():
                self._materialise(schema.shape)
            self.backbone.description["width"] = first.weight.shape[1]  # type: ignore[index]

    def _materialise(self, shape: list[int]) -> None:
        """Find the backbone's width by running it."""
        training = self.backbone.training
        probe = self.head.weight.new_zeros(2, *shape)
        with torch.inference_mode(False), torch.no_grad():
            try:
                self.bottleneck[0](self.backbone.eval()(probe))
            except RuntimeError as error:
                raise InputError(
                    f"The backbone fails on floats of shape {tuple(probe.shape)} "
                    f"({first_line(error)}). Check the data, or give its width as in_features."
                ) from error
        self.backbone.train(training)

    def embed(self, inputs: Tensor) -> Tensor:
        """The backbone's output. A frozen image backbone lets cached embeddings pass."""
        if self.takes_embeddings and inputs.ndim == 2:
            return inputs
        if self.frozen and self.backbone.training:
            self.backbone.eval()  # Its batch-norm statistics must not move either.
        return self.backbone(self.inputs(inputs))

    def stages(self, inputs: Tensor, weights: Tensor | None = None) -> Outputs:
        """In training, each row counts by its weight in the bottleneck's batch statistics."""
        features = embeddings = self.embed(inputs)
        for layer in self.bottleneck:
            if weights is not None and isinstance(layer, nn.BatchNorm1d):
                features = _weighted_norm(layer, features, weights)
            else:
                features = layer(features)
        return Outputs(embeddings, features, self.head(features))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.labels.undo(self.stages(inputs).scores)


def _weighted_norm(layer: Any, values: Tensor, weights: Tensor) -> Tensor:
    wide = values.to(layer.weight.dtype)
    shares = (weights / weights.sum()).to(wide.dtype)[:, None]
    mean = (shares * wide).sum(0)
    centred = wide - mean
    variance = (shares * centred.square()).sum(0)
    layer.running_mean.lerp_(mean.detach(), layer.momentum)
    layer.running_var.lerp_(variance.detach(), layer.momentum)
    scale = layer.weight * (variance + layer.eps).rsqrt()
    return torch.addcmul(layer.bias, centred, scale).to(values.dtype)
