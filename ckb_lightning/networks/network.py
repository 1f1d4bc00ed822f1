"""The plain ``nn.Module`` behind every model::

    inputs -> scaling -> backbone -> embeddings -> bottleneck -> features -> head -> scores

*Scores* are logits, or in regression values. In evaluation, a calibration follows the head. It may
blend in the *stack*: trees and linear models that learnt only the *source*, the labelled data. The
*target* is the data that the network is adapted to.

The bottleneck and the head are either trained in place, as in Luo and Ren (CVPR 2021), or taken
from a ``Student``: a small network that was *distilled* from an ensemble's predictions. A
``Schema`` describes the data, with the statistics by which its inputs and labels are scaled. A
backbone's ``description`` is a dict of plain facts about it, whose keys ``Backbone`` lists.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import scipy.sparse
import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tensors import Inputs, are_images, select_rows
from ckb_lightning.encoding.encoder import Encoder
from ckb_lightning.labelling.student import Student
from ckb_lightning.networks.backbones import Backbone
from ckb_lightning.networks.bottleneck import (
    LayerOrder,
    any_precision_layer,
    apply_bottleneck,
    build_bottleneck,
    distilled_bottleneck,
)
from ckb_lightning.networks.calibration import Calibration
from ckb_lightning.networks.heads import convert_head, grow_head
from ckb_lightning.networks.norms import SourceStatistics, has_running_statistics

#: The most columns that a network trains on. A first layer for more would take gigabytes.
_MAX_TRAINED_COLUMNS = 100_000


class Outputs(NamedTuple):
    """The backbone's embeddings of some rows, the bottleneck's features, and the head's scores."""

    embeddings: Tensor
    features: Tensor
    scores: Tensor


class Precomputed(NamedTuple):
    """Marks a batch as embeddings already, so that the network starts at its bottleneck."""

    embeddings: Tensor


class Network(nn.Module):
    """Maps inputs to logits, or in regression to values in the labels' own units.

    Args:
        backbone: The feature extractor.
        widths: The output width of each of the bottleneck's linear layers, which may be none. For
            a distilled network, they are the input and the output width of its first layer.
        outputs: The number of classes, or of predicted values.
        layer_order: Whether the bottleneck has batch norm before or after each activation, or is
            "distilled" and has none.
        frozen: Whether the backbone keeps its weights and its running statistics. A backbone for
            texts or signals always does.
        target_statistics: Whether batch norm keeps each domain's running statistics apart.

    Attributes:
        inputs: The ``Encoder``, or fixed scaling layer, of the inputs.
        vectors: The encoder that scales or projects the backbone's output, as the student's inputs
            were. It is the identity until the code that distils a student sets it.
        labels: The encoder that standardises a regression's labels. For classes it is the identity.
        sources: With ``target_statistics``, each source's batch-norm statistics. The layers
            themselves hold the target's.
        calibration: The steps that follow the head in evaluation.
        takes_embeddings: Whether a batch of float vectors is taken to be the backbone's cached
            output. ``adopt_schema`` sets it.
    """

    bottleneck: nn.Sequential
    head: nn.Linear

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
        self.widths = list(widths)
        self.layer_order = layer_order
        self.takes_embeddings = False
        self.calibration = Calibration()
        self._recorded_outputs: list[Outputs] | None = None  # A list during ``stages_through``.

        self.inputs = Encoder()
        # Only this encoder is in the ``state_dict``. The other two are set from the schema.
        self.vectors = Encoder(persistent=True)
        self.labels = Encoder()
        self.backbone = backbone
        # Only a backbone for texts or for signals has the key "takes".
        takes_texts_or_signals = "takes" in backbone.description
        self.frozen = frozen or takes_texts_or_signals
        if self.frozen:
            backbone.requires_grad_(False)
        self._build_bottleneck_and_head(outputs)

        self.sources = SourceStatistics(layers=[])  # With no layers, it does nothing.
        self.target_statistics = False
        if target_statistics:
            self.enable_domain_specific_batch_norm()
        self.register_state_dict_post_hook(_save_extra_state)
        self.register_load_state_dict_pre_hook(_load_extra_state)

    @classmethod
    def for_embedding(cls, backbone: Backbone, outputs: int) -> Self:
        """Return a network that only embeds, until ``load_student`` replaces its other layers."""
        # The widths are placeholders, as the bottleneck and the head are not used before then.
        return cls(backbone, widths=[1, 1], outputs=outputs, layer_order="distilled", frozen=True)

    def architecture(self) -> dict[str, Any]:
        """Return the constructor's arguments but the backbone, as plain data for a checkpoint."""
        return {
            "widths": self.widths,
            "outputs": self.head.out_features,
            "layer_order": self.layer_order,
            "frozen": self.frozen,
            "target_statistics": self.target_statistics,
        }

    @property
    def is_distilled(self) -> bool:
        return self.layer_order == "distilled"

    @property
    def has_backbone(self) -> bool:
        return self.backbone.description["name"] != "none"

    @property
    def is_lazy(self) -> bool:
        """Whether the bottleneck is still waiting to learn the width of the backbone's output."""
        return any(isinstance(layer, nn.LazyLinear) for layer in self.bottleneck)

    # The forward pass. Its *stages* are the backbone, the bottleneck and the head.

    def forward(self, inputs: Inputs) -> Tensor:
        outputs = self.stages(inputs)
        # ``stages_through`` collects the outputs in this way.
        if self._recorded_outputs is not None:
            self._recorded_outputs.append(outputs)
        return self.labels.inverse_transform(outputs.scores)

    def stages(
        self,
        inputs: Inputs,
        row_weights: Tensor | None = None,
        precision: torch.dtype | None = None,
    ) -> Outputs:
        """Return the output of each stage. In regression, the scores are still standardised.

        Args:
            inputs: A batch.
            row_weights: In training, how much each row counts in the bottleneck's batch norm. They
                give a source batch the target's mix of classes.
            precision: For a distilled network, the dtype of all that follows the backbone. With
                None, the embeddings keep theirs.
        """
        embeddings = self.embed(inputs)
        if precision is not None:
            embeddings = embeddings.to(precision)
        features = apply_bottleneck(self.bottleneck, embeddings, row_weights)
        scores = self.head(features)
        if not self.training:
            scores = self.calibration(embeddings, scores)
        return Outputs(embeddings, features, scores)

    def embed(self, inputs: Inputs) -> Tensor:
        """Return the embeddings, (rows, width): the backbone's output, after ``vectors``."""
        if isinstance(inputs, Precomputed):
            return inputs.embeddings

        if self.takes_embeddings and _are_vectors(inputs):
            embeddings = inputs  # They are the backbone's output, from its cache.
        else:
            embeddings = self.backbone_output(inputs)

        if n_columns := self.backbone.description.get("columns"):
            # A table's other columns follow each text's embedding, and have yet to be scaled.
            text_embeddings = embeddings[:, :-n_columns]
            columns = self.inputs(embeddings[:, -n_columns:])
            embeddings = torch.cat([text_embeddings, columns], 1)
        return self.vectors(embeddings)

    def embed_sparse(self, rows: scipy.sparse.csr_matrix) -> Precomputed:
        """Return the embeddings of very wide, sparse rows without making the rows dense."""
        # Such rows have no backbone, and ``inputs`` at most divides them all by one number. So the
        # projection can come before the scaling.
        projected = self.vectors.project_sparse(rows)
        return Precomputed(self.inputs(projected))

    def backbone_output(self, inputs: Inputs) -> Tensor:
        """Scale the inputs and run the backbone. This is what a cache of embeddings holds."""
        if self.frozen and self.backbone.training:
            self.backbone.eval()  # Its batch-norm statistics must not move either.
        if self.backbone.takes_texts:  # They are bytes. ``embed`` scales any columns beside them.
            return self.backbone(inputs)
        return self.backbone(self.inputs(inputs))

    def can_embed_together(self, first: Inputs, second: Inputs) -> bool:
        """Return whether a batch of each domain's images may go through the backbone as one.

        Only a GPU gains from that, and batch norm in training must not see both domains at once. A
        user's own backbone always gets them apart.
        """
        if not (are_images(first) and are_images(second)):
            return False
        if first.shape[1:] != second.shape[1:]:
            return False
        if not first.is_cuda or self.backbone.is_custom:
            return False
        return self.frozen or not self.backbone.has_running_statistics

    def embed_together(self, first: Tensor, second: Tensor) -> list[Precomputed]:
        """Embed two batches in one pass through the backbone, and return them apart again."""
        embeddings = self.embed(torch.cat([first, second]))
        parts = embeddings.split([len(first), len(second)])
        return [Precomputed(part) for part in parts]

    def domain_stages(
        self,
        run: Callable[[Inputs, Tensor | None], Outputs],
        inputs: Inputs,
        is_source: bool,
        source_ids: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Outputs:
        """Return the output of each stage, with batch norm on the statistics of the rows' domain.

        Args:
            run: ``stages``, or a function that calls it with the inputs and the row weights.
            inputs: A batch of one domain.
            is_source: Whether that domain is the source.
            source_ids: If there are several sources, the index of each row's source.
            row_weights: In training, how much each row counts in the bottleneck's batch norm.
        """
        if not is_source:  # The layers hold the target's statistics, unless ``use`` swaps them.
            return run(inputs, row_weights)
        if source_ids is None or not self.sources.layers:
            # There is one source, or no layer keeps the domains apart and ``use`` does nothing.
            with self.sources.use(self, source=0):
                return run(inputs, row_weights)

        source_ids = source_ids.to(self.head.weight.device)
        outputs_by_source = []
        for source in source_ids.unique().tolist():
            is_member = source_ids == source
            weights = None if row_weights is None else row_weights[is_member]
            with self.sources.use(self, source):
                outputs_by_source.append(run(select_rows(inputs, is_member), weights))

        # The outputs are sorted by source. The second ``argsort`` inverts that permutation.
        original_order = source_ids.argsort(stable=True).argsort()
        return _join_outputs(outputs_by_source, original_order)

    def stages_through(self, forward: Callable[[Inputs], Tensor], inputs: Inputs) -> Outputs:
        """Return the output of each stage, with the scores of a ``forward`` around this network.

        That lets a user's subclass of the LightningModule change the inputs or the scores in its
        own ``forward``. A regression's scores are standardised again, as ``stages`` gives them.

        Raises:
            InputError: If ``forward`` does not call this network.
        """
        recorded: list[Outputs] = []
        self._recorded_outputs = recorded
        try:
            standardised_scores = self.labels(forward(inputs))
        finally:
            self._recorded_outputs = None

        if not recorded:
            raise InputError("A subclass's forward must call super().forward or self.network.")
        return recorded[-1]._replace(scores=standardised_scores)

    @contextmanager
    def uncalibrated(self) -> Iterator[None]:
        """Give the head's own scores within the block, so that a temperature can be fitted."""
        calibration = self.calibration
        self.calibration = Calibration()
        try:
            yield
        finally:
            self.calibration = calibration

    # Fitting the layers to the data

    def adopt_schema(self, schema: Schema, sample: Inputs | None = None) -> None:
        """Take on the data's scaling, and settle the backbone's width if it is still unknown.

        Args:
            schema: The form and the statistics of the data.
            sample: A batch of inputs to measure the width with. By default it is zeros.

        Raises:
            InputError: If the data has too many columns to train on, or the backbone fails on it.
        """
        self._set_scaling(schema)
        self.takes_embeddings = self._can_cache_embeddings(schema)
        if self.is_lazy:
            self._materialise_bottleneck(schema, sample)

    def run_trial_batch(self, schema: Schema, sample: Inputs | None = None) -> None:
        """Pass a sample, or zeros, through the backbone and the bottleneck's first layer.

        That checks that they suit the data, and gives a lazy first layer its width.

        Raises:
            InputError: If either of them fails.
        """
        if sample is None:
            sample = self.head.weight.new_zeros(2, *schema.shape)

        # A lazy layer that got its weights in inference mode could not be trained.
        with torch.inference_mode(False), torch.no_grad(), evaluating(self.backbone):
            try:
                embeddings = self.vectors(self.backbone(sample))
                self.bottleneck[:1](embeddings)  # Unlike an index, a slice allows for no layers.
            except RuntimeError as error:
                remedy = "Check the data, or give its width as in_features"
                if "head" in self.backbone.description:  # It is a user's trained classifier.
                    remedy = "Pass tensors that are prepared as they were in its training"
                raise InputError(
                    f"The backbone fails on a trial batch of shape {schema.shape} "
                    f"({first_line(error)}). {remedy}."
                ) from error

    def add_outputs(self, outputs: int) -> None:
        """Grow the head to ``outputs`` in all. No new class is predicted until it is trained."""
        n_old = self.head.out_features
        head = grow_head(self.head, outputs)  # It is a plain ``nn.Linear``, whatever the head was.
        if self.is_distilled:
            head = any_precision_layer(head)
        # This restores any special kind of head, which the key "classifier" names.
        self.head = convert_head(head, self.backbone.description.get("classifier"))

        calibration = self.calibration
        if calibration.stack is not None:
            # The stack's outputs keep the first places, and the new classes count as never learnt.
            calibration.stack = calibration.stack.expand_classes(
                indices=slice(n_old), n_classes=outputs
            )
        if calibration.class_offsets is not None:
            calibration.class_offsets += [0.0] * (outputs - n_old)

    def enable_domain_specific_batch_norm(self) -> None:
        """Have batch norm keep each source's running statistics apart from the target's."""
        if self.target_statistics:
            return

        norm_names = [name for name, layer in self.named_modules() if has_running_statistics(layer)]
        if self.frozen:  # The backbone's statistics do not change, so one set is enough.
            norm_names = [name for name in norm_names if not name.startswith("backbone.")]
        self.target_statistics = True
        self.sources = SourceStatistics(norm_names)
        self.sources.allocate(self, count=1)

    def load_student(self, student: Student) -> None:
        """Replace the bottleneck and the head with the layers of a distilled network."""
        device = self.head.weight.device
        self._set_student_layers(student)
        self.layer_order = "distilled"
        self.widths = [student.project.in_features, student.project.out_features]

        # The new layers have no batch norm, and no special kind of head for "classifier" to name.
        self.target_statistics = False
        self.sources = SourceStatistics(layers=[])
        self.backbone.description.pop("classifier", None)
        self.to(device)

    def _build_bottleneck_and_head(self, n_outputs: int) -> None:
        if self.is_distilled:
            embedding_width, projected_width = self.widths
            self._set_student_layers(Student(embedding_width, projected_width, n_outputs))
        else:
            embedding_width = self.backbone.description["width"]
            feature_width = self.widths[-1] if self.widths else embedding_width
            self.bottleneck = build_bottleneck(embedding_width, self.widths, self.layer_order)
            self.head = nn.Linear(feature_width, n_outputs)
        # The key "classifier" names the kind of head, if a loss term needs a special one.
        self.head = convert_head(self.head, self.backbone.description.get("classifier"))

    def _set_student_layers(self, student: Student) -> None:
        """Share the student's parameters, in layers that can also compute in float64."""
        self.bottleneck = distilled_bottleneck(student)
        self.head = any_precision_layer(student.head).requires_grad_()

    def _set_scaling(self, schema: Schema) -> None:
        """Scale images as the backbone expects, and all else by the source's statistics."""
        if schema.kind == "images":
            mean, std = self.backbone.pixel_normalisation(n_channels=schema.shape[0])
            # The statistics are per channel. ``trailing_axes`` counts the axes that follow it.
            self.inputs.set(mean=mean, std=std, trailing_axes=2)
        elif schema.kind == "signals":
            self.inputs.set(mean=schema.mean, std=schema.std, trailing_axes=1)
        else:
            # Columns with units of their own are standardised one by one. Columns that share a unit
            # are not, and ``rescales`` divides them all by one number that makes them moderate.
            self.inputs.set_from_schema(schema, rescales=not self.has_backbone)
        self.labels.set(mean=schema.label_mean, std=schema.label_std)

    def _can_cache_embeddings(self, schema: Schema) -> bool:
        """Return whether there is a frozen backbone that takes images, signals or texts.

        Any other inputs may be vectors of floats, which ``embed`` would take for cached embeddings.
        """
        if not (self.frozen and self.has_backbone):
            return False
        if schema.kind in ("images", "signals", "texts"):
            return True
        # A named backbone takes a dataset's tensors of (channels, height, width) as images.
        return self.backbone.is_named and len(schema.shape) == 3

    def _materialise_bottleneck(self, schema: Schema, sample: Inputs | None) -> None:
        """Give the bottleneck's lazy first layer its weights, by calling it once."""
        if len(schema.shape) == 1 and schema.shape[0] > _MAX_TRAINED_COLUMNS:
            raise InputError(
                f"The data has {schema.shape[0]:,} columns, past the limit of "
                f"{_MAX_TRAINED_COLUMNS:,} for a network that trains on them. Use the recommended "
                "method, or reduce both domains together, as with scikit-learn's TruncatedSVD."
            )

        description = self.backbone.description
        if description["width"]:  # A checkpoint gave the width after the bottleneck was built.
            self.bottleneck[0](self.head.weight.new_zeros(1, description["width"]))
        else:
            self.run_trial_batch(schema, sample)
            description["width"] = self.bottleneck[0].in_features


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode within the block, and then each layer back in its own."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, was_training in modes:
            layer.training = was_training


def _are_vectors(inputs: Inputs) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.is_floating_point()


def _join_outputs(parts: list[Outputs], order: Tensor) -> Outputs:
    """Concatenate the outputs of several batches, and put the rows in ``order``."""
    embeddings = torch.cat([part.embeddings for part in parts])[order]
    features = torch.cat([part.features for part in parts])[order]
    scores = torch.cat([part.scores for part in parts])[order]
    return Outputs(embeddings, features, scores)


def _save_extra_state(network: Network, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Add to a ``state_dict`` the tensors that are no parameters or persistent buffers."""
    network.sources.save(state, prefix)
    network.calibration.save_stack(state, prefix)


def _load_extra_state(network: Network, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Take those tensors out of a ``state_dict`` again, before torch finds them unexpected."""
    network.sources.load(network, state, prefix)
    network.calibration.load_stack(state, prefix)
