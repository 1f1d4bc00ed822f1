"""Standardisation, backbone, bottleneck and head."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ckb_lightning.errors import InputError, first_line
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.networks.backbones import Backbone
from ckb_lightning.networks.norms import SourceStatistics, has_statistics, normalised
from ckb_lightning.schema import Schema
from ckb_lightning.tensors import are_images

LayerOrder = Literal["norm_first", "activation_first"]


class Outputs(NamedTuple):
    embeddings: Tensor
    features: Tensor
    scores: Tensor


class Precomputed(NamedTuple):
    """Inputs that have been through the backbone already."""

    embeddings: Tensor


class Standardiser(nn.Module):
    """(x - mean) / std by column or channel, and its inverse. The identity until it is set.

    Columns with a knee are first ``robust.compressed``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set([], [])

    def set(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        trailing: int = 0,
        knees: Sequence[float] = (),
    ) -> None:
        # The values are saved in the schema, not among the weights.
        for name, values in (("mean", mean), ("std", std), ("knees", knees)):
            device = getattr(self, name).device if hasattr(self, name) else None
            tensor = torch.tensor(values, device=device).view(len(values), *[1] * trailing)
            self.register_buffer(name, tensor, persistent=False)

    mean: Tensor
    std: Tensor
    knees: Tensor

    def forward(self, values: Tensor) -> Tensor:
        if len(self.knees):
            skewed = self.knees > 0
            logs = values.sign() * (values.abs() / self.knees.where(skewed, 1)).log1p()
            values = logs.where(skewed, values)
        return (values - self.mean) / self.std if len(self.mean) else values

    def undo(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean if len(self.mean) else values


class Network(nn.Module):
    """Maps inputs to logits, or in regression to values in the labels' own units.

    Each bottleneck layer is a projection, batch norm and an activation: tanh for the last, and
    LeakyReLU(0.2) before it. In evaluation, the logits are divided by ``temperature``, and any
    ``stack`` is blended in. That is no submodule, as it appears during a run and never learns.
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
        self.inputs, self.labels = Standardiser(), Standardiser()
        frozen = frozen or "takes" in backbone.description  # Only image backbones are trained.
        self.backbone, self.frozen = backbone, frozen
        self.takes_embeddings, self.temperature = False, 1.0
        self.stack: Stack | None = None
        self._recorded: list[Outputs] | None = None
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
        layers_by_name = self.named_modules() if target_statistics else ()
        norms = [name for name, layer in layers_by_name if has_statistics(layer)]
        learns = [name for name in norms if not (frozen and name.startswith("backbone."))]
        self.sources = SourceStatistics(learns)
        self.sources.keep(self, 1)
        self.register_state_dict_post_hook(_save_extras)
        self.register_load_state_dict_pre_hook(_load_extras)

    def on_source(self, number: int = 0) -> AbstractContextManager[None]:
        """With ``target_statistics``, batch norm uses that source's within the block."""
        return self.sources.use(self, number)

    @property
    def is_lazy(self) -> bool:
        """Whether the backbone's width is still unknown."""
        return any(isinstance(layer, nn.LazyLinear) for layer in self.bottleneck)

    def adopt(self, schema: Schema, sample: Any = None) -> None:
        """Take on the data's scaling. A ``sample`` of inputs, or zeros, shows an unknown width."""
        facts = self.backbone.description
        if schema.kind == "images":
            mean, std, bands = facts.get("mean", []), facts.get("std", []), schema.shape[0]
            if bands not in (1, 3) and mean:
                mean, std = (mean * bands)[:bands], (std * bands)[:bands]
            self.inputs.set(mean, std, trailing=2)
            if bands == 1 and facts["name"] == "custom":
                self.inputs.set([0.5], [0.5], trailing=2)
        elif schema.kind == "signals":
            self.inputs.set(schema.mean, schema.std, trailing=1)
        elif schema.scale != 1 and facts["name"] == "none":
            self.inputs.set([0.0], [schema.scale])
        else:
            self.inputs.set(schema.mean, schema.std, knees=schema.knees)
        self.labels.set(schema.label_mean, schema.label_std)
        named = facts["name"] not in ("none", "custom") and len(schema.shape) == 3
        self.takes_embeddings = self.frozen and (
            named or schema.kind in ("images", "signals", "texts")
        )
        if self.is_lazy and facts["width"]:
            self.bottleneck[0](self.head.weight.new_zeros(1, facts["width"]))
        elif self.is_lazy:
            self.try_out(schema, sample)
        facts["width"] = facts["width"] or self.bottleneck[0].in_features

    def try_out(self, schema: Schema, sample: Any = None) -> None:
        """Pass a sample, or zeros, through the backbone. That settles a width that is unknown."""
        sample = self.head.weight.new_zeros(2, *schema.shape) if sample is None else sample
        with torch.inference_mode(False), torch.no_grad(), evaluating(self.backbone):
            try:
                self.bottleneck[:1](self.backbone(sample))
            except RuntimeError as error:
                remedy = "Check the data, or give its width as in_features"
                if "head" in self.backbone.description:
                    remedy = "Pass tensors that are prepared as they were in its training"
                raise InputError(
                    f"The backbone fails on a trial batch of shape {schema.shape} "
                    f"({first_line(error)}). {remedy}."
                ) from error

    def embed(self, inputs: Any) -> Tensor:
        """The backbone's output. A frozen backbone lets cached embeddings pass."""
        if isinstance(inputs, Precomputed):
            return inputs.embeddings
        cached = self.takes_embeddings and isinstance(inputs, Tensor) and inputs.ndim == 2
        found = inputs if cached and inputs.is_floating_point() else self.backbone_output(inputs)
        if columns := self.backbone.description.get("columns"):  # A table's, beside its texts.
            return torch.cat([found[:, :-columns], self.inputs(found[:, -columns:])], 1)
        return found

    def shares_a_pass(self, first: Any, second: Any) -> bool:
        """Whether two batches of images may go through the backbone as one. Only a GPU gains."""
        alike = are_images(first) and are_images(second) and first.shape[1:] == second.shape[1:]
        known = alike and first.is_cuda and self.backbone.description["name"] != "custom"
        return known and (self.frozen or not self.backbone.is_normed)

    def embed_together(self, first: Tensor, second: Tensor) -> list[Precomputed]:
        both = self.embed(torch.cat([first, second]))
        return list(map(Precomputed, both.split([len(first), len(second)])))

    def backbone_output(self, inputs: Any) -> Tensor:
        """This is what a cache holds. Any columns beside a text are not yet standardised."""
        if self.frozen and self.backbone.training:
            self.backbone.eval()  # Its batch-norm statistics must not move either.
        texts = self.backbone.description.get("takes") == "texts"
        return self.backbone(inputs if texts else self.inputs(inputs))

    def stages(self, inputs: Any, weights: Tensor | None = None) -> Outputs:
        """In training, each row counts by its weight in the bottleneck's batch statistics."""
        features = embeddings = self.embed(inputs)
        for layer in self.bottleneck:
            features = normalised(layer, features, weights)
        scores = self.head(features)
        if not self.training:
            scores = self.blended(embeddings, scores / self.temperature)
        return Outputs(embeddings, features, scores)

    def blended(self, embeddings: Tensor, scores: Tensor) -> Tensor:
        return self.stack.blend(embeddings, scores) if self.stack else scores

    @contextmanager
    def unblended(self) -> Iterator[None]:
        """Without the stack, within the block."""
        stack, self.stack = self.stack, None
        try:
            yield
        finally:
            self.stack = stack

    def stack_state(self, prefix: str) -> dict[str, Tensor]:
        state = self.stack.state() if self.stack else {}
        return {f"{prefix}stack.{name}": value for name, value in state.items()}

    def forward(self, inputs: Any) -> Tensor:
        outputs = self.stages(inputs)
        if self._recorded is not None:
            self._recorded.append(outputs)
        return self.labels.undo(outputs.scores)

    @contextmanager
    def recording(self) -> Iterator[list[Outputs]]:
        """Collects the stages of each call within the block."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None


def _save_extras(network: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    network.sources.save(state, prefix)
    state.update(network.stack_state(prefix))


def _load_extras(network: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    network.sources.load(network, state, prefix)
    names = [name for name in state if name.startswith(f"{prefix}stack.")]
    own = {name.removeprefix(f"{prefix}stack."): state.pop(name) for name in names}
    network.stack = Stack.from_state(own) if own else None


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode within the block, and afterwards each layer's own mode."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training
