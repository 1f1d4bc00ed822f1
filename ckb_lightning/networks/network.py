"""The plain ``nn.Module`` behind every model: scaling, backbone, bottleneck and head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NamedTuple, Self

import scipy.sparse
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ckb_lightning.core.errors import InputError, first_line
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tensors import Inputs, are_images, select
from ckb_lightning.encoding.encoder import Encoder
from ckb_lightning.labelling.student import Student
from ckb_lightning.networks.backbones import Backbone
from ckb_lightning.networks.calibration import Calibration
from ckb_lightning.networks.heads import grown, of_kind
from ckb_lightning.networks.norms import SourceStatistics, has_statistics, normalised

#: Batch norm comes before or after each activation. A distilled network has none.
LayerOrder = Literal["norm_first", "activation_first", "distilled"]
#: A first layer for more columns would take gigabytes to train.
_MOST_TRAINED_COLUMNS = 100_000


class Outputs(NamedTuple):
    """The backbone's embeddings of some rows, the bottleneck's features, and the head's scores."""

    embeddings: Tensor
    features: Tensor
    scores: Tensor


class Precomputed(NamedTuple):
    """Inputs that have been through the backbone and the encoders already."""

    embeddings: Tensor


class Network(nn.Module):
    """Maps inputs to logits, or in regression to values in the labels' own units.

    Each of the paper's bottleneck layers is a projection, batch norm and an activation: tanh for
    the last, and LeakyReLU(0.2) before it.

    Args:
        backbone: The feature extractor.
        widths: Of the bottleneck's layers.
        outputs: The number of classes or of values.
        layer_order: The kind of bottleneck.
        frozen: Whether the backbone keeps its weights and statistics.
        target_statistics: Whether batch norm keeps each domain's statistics apart.

    Attributes:
        inputs: Scales what the backbone gets.
        vectors: In a distilled network, encodes what the backbone gives.
        labels: Standardises a regression's labels.
        calibration: Is applied to the scores in evaluation.
        takes_embeddings: Whether the backbone's cached output may stand in for an input.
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
        self.inputs, self.vectors, self.labels = Encoder(), Encoder(persistent=True), Encoder()
        self.backbone = backbone
        self.frozen = frozen or "takes" in backbone.description  # Only image backbones are trained.
        if self.frozen:
            backbone.requires_grad_(False)
        self.widths, self.layer_order = list(widths), layer_order
        self.target_statistics = False
        self.takes_embeddings = False
        self.calibration = Calibration()
        self._recorded: list[Outputs] | None = None

        self.head: nn.Linear
        if layer_order == "distilled":
            width, axes = widths
            self._set_student_layers(Student(width, axes, outputs))
        else:
            embedding_width = backbone.description["width"]
            self.bottleneck = _bottleneck(embedding_width, widths, layer_order)
            self.head = nn.Linear([embedding_width, *widths][-1], outputs)
        self.head = of_kind(self.head, backbone.description.get("classifier"))
        self.sources = SourceStatistics([])
        if target_statistics:
            self.keep_statistics_apart()
        self.register_state_dict_post_hook(_save_extras)
        self.register_load_state_dict_pre_hook(_load_extras)

    @classmethod
    def for_embedding(cls, backbone: Backbone, outputs: int) -> Self:
        """Return a frozen backbone under placeholder layers, which ``take_student`` replaces."""
        return cls(backbone, [1, 1], outputs, "distilled", frozen=True)

    def architecture(self) -> dict[str, Any]:
        """Return the constructor's arguments but the backbone, as plain data."""
        return {
            "widths": self.widths,
            "outputs": self.head.out_features,
            "layer_order": self.layer_order,
            "frozen": self.frozen,
            "target_statistics": self.target_statistics,
        }

    def keep_statistics_apart(self) -> None:
        """Have batch norm keep each source's running statistics apart from the target's."""
        if not self.target_statistics:
            self.target_statistics = True
            self.sources = SourceStatistics(self._learning_norms())
            self.sources.keep(self, 1)

    def take_student(self, student: Student) -> None:
        """Replace the bottleneck and the head with a distilled network."""
        device = self.head.weight.device
        self._set_student_layers(student)
        self.layer_order, self.target_statistics = "distilled", False
        self.widths = [student.project.in_features, student.project.out_features]
        self.backbone.description.pop("classifier", None)
        self.sources = SourceStatistics([])
        self.to(device)

    @property
    def is_distilled(self) -> bool:
        return self.layer_order == "distilled"

    @property
    def has_backbone(self) -> bool:
        return self.backbone.description["name"] != "none"

    @property
    def is_lazy(self) -> bool:
        """Whether the backbone's width is still unknown."""
        return any(isinstance(layer, nn.LazyLinear) for layer in self.bottleneck)

    # Fitting the layers to the data

    def adopt(self, schema: Schema, sample: Inputs | None = None) -> None:
        """Take on the data's scaling. A ``sample`` of inputs, or zeros, shows an unknown width."""
        self._adopt_scaling(schema)
        facts = self.backbone.description
        is_named = facts["name"] not in ("none", "custom")
        can_be_cached = schema.kind in ("images", "signals", "texts")
        can_be_cached |= is_named and len(schema.shape) == 3
        self.takes_embeddings = self.frozen and can_be_cached and self.has_backbone
        if not self.is_lazy:
            return
        if len(schema.shape) == 1 and schema.shape[0] > _MOST_TRAINED_COLUMNS:
            raise InputError(
                f"The data has {schema.shape[0]:,} columns, past the limit of "
                f"{_MOST_TRAINED_COLUMNS:,} for a network that trains on them. Use the recommended "
                "method, or reduce both domains together, as with scikit-learn's TruncatedSVD."
            )
        if facts["width"]:
            self.bottleneck[0](self.head.weight.new_zeros(1, facts["width"]))
        else:
            self.try_out(schema, sample)
            facts["width"] = self.bottleneck[0].in_features

    def add_outputs(self, outputs: int) -> None:
        """Grow the head to so many outputs. The new ones never win until they are trained."""
        known = self.head.out_features
        head = grown(self.head, outputs)
        if self.is_distilled:
            head = _AnyPrecisionLinear(head)
        self.head = of_kind(head, self.backbone.description.get("classifier"))
        if self.calibration.stack is not None:
            self.calibration.stack = self.calibration.stack.expand_classes(slice(known), outputs)
        if self.calibration.class_offsets is not None:
            self.calibration.class_offsets += [0.0] * (outputs - known)

    def try_out(self, schema: Schema, sample: Inputs | None = None) -> None:
        """Pass a sample, or zeros, through the backbone. That settles a width that is unknown."""
        if sample is None:
            sample = self.head.weight.new_zeros(2, *schema.shape)
        with torch.inference_mode(False), torch.no_grad(), evaluating(self.backbone):
            try:
                self.bottleneck[:1](self.vectors(self.backbone(sample)))
            except RuntimeError as error:
                remedy = "Check the data, or give its width as in_features"
                if "head" in self.backbone.description:
                    remedy = "Pass tensors that are prepared as they were in its training"
                raise InputError(
                    f"The backbone fails on a trial batch of shape {schema.shape} "
                    f"({first_line(error)}). {remedy}."
                ) from error

    def _adopt_scaling(self, schema: Schema) -> None:
        if schema.kind == "images":
            mean, std = _pixel_scaling(self.backbone, bands=schema.shape[0])
            self.inputs.set(mean=mean, std=std, trailing_axes=2)
        elif schema.kind == "signals":
            self.inputs.set(mean=schema.mean, std=schema.std, trailing_axes=1)
        else:
            self.inputs.set_columns(schema, rescales=not self.has_backbone)
        self.labels.set(mean=schema.label_mean, std=schema.label_std)

    def _set_student_layers(self, student: Student) -> None:
        project, hidden = _AnyPrecisionLinear(student.project), _AnyPrecisionLinear(student.hidden)
        self.bottleneck = nn.Sequential(project, hidden.requires_grad_(), nn.ReLU())
        self.head = _AnyPrecisionLinear(student.head).requires_grad_()

    def _learning_norms(self) -> list[str]:
        """Return the names of the norm layers whose running statistics change in training."""
        names = [name for name, layer in self.named_modules() if has_statistics(layer)]
        if self.frozen:
            return [name for name in names if not name.startswith("backbone.")]
        return names

    # The forward pass

    def forward(self, inputs: Inputs) -> Tensor:
        outputs = self.stages(inputs)
        if self._recorded is not None:
            self._recorded.append(outputs)
        return self.labels.undo(outputs.scores)

    def stages(
        self,
        inputs: Inputs,
        row_weights: Tensor | None = None,
        precision: torch.dtype | None = None,
    ) -> Outputs:
        """Return the output of each stage. In regression, the scores are still standardised.

        Args:
            inputs: A batch.
            row_weights: In training, how much each row counts in the bottleneck's batch statistics.
            precision: For a distilled network, that of all that follows the embeddings.
        """
        embeddings = self.embed(inputs)
        if precision is not None:
            embeddings = embeddings.to(precision)
        features = embeddings
        for layer in self.bottleneck:
            features = normalised(layer, features, row_weights)
        scores = self.head(features)
        if not self.training:
            scores = self.calibration(embeddings, scores)
        return Outputs(embeddings, features, scores)

    def embed(self, inputs: Inputs) -> Tensor:
        """Return the vectors that the bottleneck takes."""
        if isinstance(inputs, Precomputed):
            return inputs.embeddings
        is_vector = isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.is_floating_point()
        is_cached = self.takes_embeddings and is_vector
        embeddings: Any = inputs if is_cached else self.backbone_output(inputs)
        if count := self.backbone.description.get("columns"):  # A table's, beside its texts.
            of_text, columns = embeddings[:, :-count], embeddings[:, -count:]
            embeddings = torch.cat([of_text, self.inputs(columns)], 1)
        return self.vectors(embeddings)

    def embed_sparse(self, rows: scipy.sparse.csr_matrix) -> Precomputed:
        """Return ``embed`` of very wide rows. They have one scale, so projecting can come first."""
        return Precomputed(self.inputs(self.vectors.project_sparse(rows)))

    def backbone_output(self, inputs: Inputs) -> Tensor:
        """Return what a cache holds. Any columns beside a text are not yet standardised."""
        if self.frozen and self.backbone.training:
            self.backbone.eval()  # Its batch-norm statistics must not move either.
        if self.backbone.description.get("takes") == "texts":
            return self.backbone(inputs)
        return self.backbone(self.inputs(inputs))

    def shares_a_pass(self, first: Inputs, second: Inputs) -> bool:
        """Return whether two batches of images may go through the backbone as one.

        Only a GPU gains from that, and batch norm must not see both domains at once.
        """
        if not (are_images(first) and are_images(second)) or first.shape[1:] != second.shape[1:]:
            return False
        is_named = self.backbone.description["name"] != "custom"
        return first.is_cuda and is_named and (self.frozen or not self.backbone.is_normed)

    def embed_together(self, first: Tensor, second: Tensor) -> list[Precomputed]:
        both = self.embed(torch.cat([first, second]))
        return [Precomputed(part) for part in both.split([len(first), len(second)])]

    def domain_stages(
        self,
        run: Callable[[Inputs, Tensor | None], Outputs],
        inputs: Inputs,
        is_source: bool,
        source_ids: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Outputs:
        """Return ``stages``, with each domain and each source normalised by its own statistics.

        Args:
            run: ``stages``, or a function that calls it.
            inputs: A batch of one domain.
            is_source: Whether that is the source.
            source_ids: With several sources, each row's.
            row_weights: As for ``stages``.
        """
        if not is_source:
            return run(inputs, row_weights)
        if source_ids is None or not self.sources.layers:
            with self.on_source():
                return run(inputs, row_weights)
        source_ids = source_ids.to(self.head.weight.device)
        parts = []
        for number in source_ids.unique().tolist():
            rows = source_ids == number
            weights = None if row_weights is None else row_weights[rows]
            with self.on_source(number):
                parts.append(run(select(inputs, rows), weights))
        original_order = source_ids.argsort(stable=True).argsort()
        return Outputs(*(torch.cat(stage)[original_order] for stage in zip(*parts, strict=True)))

    def stages_through(self, forward: Callable[[Inputs], Tensor], inputs: Inputs) -> Outputs:
        """Return ``stages`` with the scores of a ``forward`` that calls this network."""
        recorded = self._recorded = []
        try:
            scores = self.labels(forward(inputs))
        finally:
            self._recorded = None
        if not recorded:
            raise InputError("A subclass's forward must call super().forward or self.network.")
        return recorded[-1]._replace(scores=scores)

    def on_source(self, number: int = 0) -> AbstractContextManager[None]:
        """With ``target_statistics``, batch norm uses that source's within the block."""
        return self.sources.use(self, number)

    @contextmanager
    def uncalibrated(self) -> Iterator[None]:
        """Give the head's own scores within the block, as in training."""
        calibration, self.calibration = self.calibration, Calibration()
        try:
            yield
        finally:
            self.calibration = calibration


class _AnyPrecisionLinear(nn.Linear):
    """A linear layer with the parameters of another, which computes in its input's precision."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight.to(inputs.dtype), self.bias.to(inputs.dtype))


def _bottleneck(
    embedding_width: int | None, widths: Sequence[int], layer_order: LayerOrder
) -> nn.Sequential:
    layers: list[nn.Module] = []
    previous = embedding_width
    for position, width in enumerate(widths, 1):
        norm = nn.BatchNorm1d(width)
        activation = nn.Tanh() if position == len(widths) else nn.LeakyReLU(0.2)
        layers.append(nn.Linear(previous, width) if previous else nn.LazyLinear(width))
        layers += [norm, activation] if layer_order == "norm_first" else [activation, norm]
        previous = width
    return nn.Sequential(*layers)


def _pixel_scaling(backbone: Backbone, bands: int) -> tuple[list[float], list[float]]:
    """Return the mean and the deviation of each band that the backbone expects."""
    facts = backbone.description
    if bands == 1 and facts["name"] == "custom":
        return [0.5], [0.5]
    mean, std = facts.get("mean", []), facts.get("std", [])
    if bands in (1, 3):
        return mean, std
    return (mean * bands)[:bands], (std * bands)[:bands]


def _save_extras(network: Network, state: dict[str, Any], prefix: str, _: Any) -> None:
    network.sources.save(state, prefix)
    network.calibration.save_stack(state, prefix)


def _load_extras(network: Network, state: dict[str, Any], prefix: str, *_: Any) -> None:
    network.sources.load(network, state, prefix)
    network.calibration.load_stack(state, prefix)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode within the block, and then each layer back in its own."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training
