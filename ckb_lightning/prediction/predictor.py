"""The model that every fit ends in, and that every later step takes."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded_torch
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task
from ckb_lightning.core.tensors import Inputs, are_images, moved_to
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.split import Split
from ckb_lightning.evaluation import reference_builder
from ckb_lightning.evaluation.batch_summary import BatchSummary
from ckb_lightning.evaluation.columns import watched_values
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Reference
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS, Diagnosis
from ckb_lightning.labelling.estimate import interval_radius
from ckb_lightning.networks.backbones import restore_backbone
from ckb_lightning.networks.calibration import Calibration
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.networks.network import Network, Outputs, evaluating
from ckb_lightning.networks.norms import rescale_to_source
from ckb_lightning.prediction import subclasses
from ckb_lightning.prediction.checkpoints import (
    Checkpoint,
    data_settings,
    read_checkpoint,
    weights_do_not_fit,
    write_checkpoint,
)
from ckb_lightning.prediction.decision import Decision, decided
from ckb_lightning.prediction.inputs import read_inputs
from ckb_lightning.prediction.pickles import read_pickled_estimator
from ckb_lightning.prediction.predictions import ColumnCheck, Decoded, Failures, Predictions
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.sparse import SparseRows
from ckb_lightning.storage.checkpoint_migration import CHECKPOINT_VERSION
from ckb_lightning.storage.files import StrPath

#: Rows per batch, for vectors and for anything larger.
_VECTORS_PER_BATCH, _OTHERS_PER_BATCH = 512, 32
#: Rows whose outputs are held at a time while new data is summed up, likewise.
_VECTORS_HELD, _OTHERS_HELD = 8192, 256
#: Beside a mean of so many deviations, float32 keeps under four digits of a label's changes.
_LARGE_OFFSET = 1000


class Predictor(nn.Module):
    """A fitted model, with all that it takes to read new data, predict it and judge it.

    The estimators have one as ``predictor_``, and ``CKBClassifier`` and ``CKBRegressor`` as
    ``predictor``. Calling it on a batch gives logits, or in regression values.

    Attributes:
        network: The encoder, backbone, bottleneck and head, and their calibration.
        schema: The classes, the columns and their scaling.
        decision: The rule that turns probabilities into a class.
        estimates: What the fit said of this model.
        reference: Aggregates of the fit's data, which later data is compared with.
        trained_on: Digests of the target rows whose labels it was trained on.

    Example:
        >>> from ckb_lightning import AdaptiveClassifier
        >>> rows = np.array([[0.0], [0.1], [5.0], [5.1]] * 5)
        >>> labels = ["low", "low", "high", "high"] * 5
        >>> predictor = AdaptiveClassifier(steps=50).fit(rows, labels).predictor_
        >>> predictor.predict(np.array([[4.9]])).predictions
        ['high']
    """

    def __init__(self, network: Network, schema: Schema) -> None:
        super().__init__()
        self.network, self.schema = network, schema
        self.decision = Decision()
        self.estimates = FitEstimates()
        self.reference: Reference | None = None
        self.trained_on: dict[str, str] = {}
        #: The digest of a source that it learnt whole, and of which no row can validate it.
        self.learnt_source: str | None = None
        #: The subclass of a LightningModule whose ``forward`` gives the scores, if there is one.
        self.custom_model: nn.Module | None = None
        #: The settings and the state of the fit's data, from which a reference can be built late.
        self._fit_data: tuple[dict[str, Any], dict[str, Any]] | None = None

    # Saving and loading

    @classmethod
    def load(cls, path: StrPath | IO[bytes], backbone: nn.Module | None = None) -> "Predictor":
        """Open the checkpoint of any fit, of any release. Nothing is downloaded or unpickled.

        Args:
            path: A path, an fsspec URL or an open file.
            backbone: Your own module, if the model was fitted with one.

        Raises:
            InputError: If the file is no checkpoint of this package, or needs code that is absent.
        """
        return cls.from_checkpoint(read_checkpoint(path), backbone)

    @classmethod
    def load_pickled_estimator(cls, path: StrPath) -> "Predictor":
        """Open an estimator that release 0.3.0 wrote with ``pickle`` or ``joblib``.

        Unpickling can run any code, so open only a file that you trust. Then ``save`` the result.
        """
        return cls.from_checkpoint(read_pickled_estimator(path))

    def save(self, path: StrPath) -> None:
        """Write a checkpoint that this and every later release opens. It holds none of the rows."""
        write_checkpoint(self.to_checkpoint(), path)

    def to_checkpoint(self) -> Checkpoint:
        if isinstance(self.custom_model, subclasses.CustomModel):
            return self.custom_model.to_checkpoint()
        weights = self.network.state_dict(prefix="network.")
        return {"ckb": self.description(), "state_dict": {k: x.cpu() for k, x in weights.items()}}

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, backbone: nn.Module | None = None
    ) -> "Predictor":
        saved = checkpoint["ckb"]
        if saved["schema"] is None:
            raise InputError("The checkpoint's model is not trained. Give the last.ckpt of a fit.")
        if saved["custom_forward"]:
            model: Any = subclasses.load_custom_model(checkpoint, backbone)
            return model.predictor
        with seeded_torch(0):  # The weights that are drawn here are replaced at once.
            network = Network(restore_backbone(saved["backbone"], backbone), **saved["network"])
            predictor = cls(network, Schema.from_dict(saved["schema"]))
            network.adopt_schema(predictor.schema)
        predictor.restore(saved)
        predictor.remember_fit_data(checkpoint)
        weights = checkpoint["state_dict"]
        weights = {name: x for name, x in weights.items() if name.startswith("network.")}
        try:
            predictor.load_state_dict(weights)
        except RuntimeError as error:
            raise weights_do_not_fit(error) from error
        return predictor.eval()

    def description(self) -> dict[str, Any]:
        """Return all but the weights as plain data, which is a checkpoint's entry "ckb"."""
        calibration, custom_model = self.network.calibration, self.custom_model
        return describe_network(self.network, self.schema.task) | {
            "schema": self.schema.to_dict(),
            "custom_forward": custom_model and subclasses.class_path(custom_model),
            "temperature": calibration.temperature,
            "class_offsets": calibration.class_offsets,
            "decision": asdict(self.decision),
            "estimates": self.estimates.state(),
            "reference": self.reference and self.reference.state(),
            "trained_on": self.trained_on,
            "learnt_source": self.learnt_source,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Take on what a ``description`` says of the fit."""
        self.network.calibration.temperature = saved["temperature"]
        self.network.calibration.class_offsets = saved["class_offsets"]
        self.decision = Decision(**saved["decision"])
        self.estimates = FitEstimates.from_state(saved["estimates"])
        self.reference = saved["reference"] and Reference.from_state(saved["reference"])
        self.trained_on = dict(saved["trained_on"])
        self.learnt_source = saved.get("learnt_source")

    def remember_fit_data(self, checkpoint: Checkpoint) -> None:
        if settings := data_settings(checkpoint):
            self._fit_data = settings, checkpoint.get("PairedDataModule", {})

    def forget_fit(self) -> None:
        """Drop all that held for the weights as they were, before they are trained further."""
        self.network.calibration = Calibration()
        self.estimates = FitEstimates()
        self.reference, self._fit_data = None, None

    # Predicting

    def forward(self, inputs: Inputs) -> Tensor:
        with evaluating(self):  # It shares its network with any module that is still training.
            if self.custom_model is not None:
                return self.custom_model.forward(inputs)
            return self.network(inputs)

    def predict(self, data: Any, interval: float | None = None, **reading: Any) -> Predictions:
        """Predict in one call, with the preprocessing that the model was trained with.

        Args:
            data: Any path that ``PairedDataModule`` takes, an image's path or a list of them, a
                DataFrame, a list of texts, a dataset, or a tensor or array. Images are
                (n, channels, height, width) of any size, as uint8 or as floats in [0, 1].
            interval: In regression, the share of true values that ``low`` to ``high`` should hold.
            reading: Arguments of ``PairedDataModule`` on how to read files. By default they are
                those of the fit.
        """
        reach = None if interval is None else self.radius(interval)
        domain = self.read(data, **reading)
        column_check = ColumnCheck(self.schema, self.reference)
        column_check.add(domain)
        column_check.warn()

        batches = self.batches_of(Split(domain.rows, np.arange(len(domain))))
        parts = [(batch.features.float().cpu(), batch.scores.cpu()) for batch in batches]
        features, scores = (torch.cat(column) for column in zip(*parts, strict=True))
        failures = Failures()
        failures.add(domain, features.isnan().any(1).nonzero()[:, 0].tolist())
        failures.report(domain.name, len(domain))

        items = [domain.item_name(row) for row in range(len(domain))]
        decoded = self.decode(scores)
        result = Predictions(items, *decoded, features)
        if self.is_classifier:
            names = [*self.schema.outputs, None]
            result.predictions = [names[index] for index in decoded.predictions.tolist()]
        if reach is not None:
            result.low, result.high = decoded.predictions - reach, decoded.predictions + reach
        return result

    def predict_batch(self, inputs: Inputs) -> dict[str, Tensor]:
        """Return a batch's ``predictions`` and ``embeddings``, and for classes probabilities."""
        outputs = self.outputs(DomainBatch(inputs))
        entries = self.decode(outputs.scores)._asdict()
        entries["embeddings"] = outputs.features.float()
        return {name: values for name, values in entries.items() if values is not None}

    def read(self, data: Any, **reading: Any) -> Domain:
        """Read data in the model's form. The arguments are those of ``predict``."""
        if not self.schema.shape:
            raise InputError("A sample has several inputs. Use predict_step, or Trainer.predict.")
        return read_inputs(data, self.schema, reading)

    def attach(self, data: DomainPair, embeds: bool = True) -> None:
        """Have ``data`` read in the model's form. With ``embeds``, a frozen backbone runs once."""
        takes_embeddings = embeds and self.network.takes_embeddings
        embedder = FrozenBackbone(self.network) if takes_embeddings else None
        data.use_schema(self.schema, embedder, self.trained_on, self.learnt_source)

    @torch.no_grad()
    def outputs(self, part: DomainBatch, is_source: bool = False) -> Outputs:
        """Return a batch's outputs in evaluation mode. Values are in the labels' own units.

        They are float32 or better. A source's rows are normalised by its own batch statistics.
        """
        network = self.network
        if not part.n_rows:
            sizes = (0, network.head.in_features, network.head.out_features)
            return Outputs(*(network.head.weight.new_empty(0, size).float() for size in sizes))
        inputs = moved_to(network.head.weight, part.inputs)
        frozen = FrozenBackbone(network)
        if network.takes_embeddings and are_images(inputs) and frozen.uses_fast_copy:
            inputs = frozen(inputs)  # As in training.
        with evaluating(self):
            stages = network.domain_stages(self._stages, inputs, is_source, part.source_ids)
        embeddings, features, scores = (_at_least_float32(stage) for stage in stages)
        if is_source:
            scores = rescale_to_source(scores, self.estimates.label_moments)
        return Outputs(embeddings, features, self.in_units(scores))

    def in_units(self, scores: Tensor) -> Tensor:
        """Return a regression's standardised values in the labels' own units. Logits stay."""
        if not self.schema.label_mean:
            return scores
        if self._score_type == torch.float64:
            scores = scores.cpu().double()  # Apple's GPUs lack that type.
        std, mean = self.schema.label_std, self.schema.label_mean
        return scores * scores.new_tensor(std) + scores.new_tensor(mean)

    def batches_of(self, split: Split, is_source: bool = False) -> Iterator[Outputs]:
        """Yield the ``outputs`` of a split's rows, a batch at a time."""
        for positions in _batch_positions(split):
            source_ids = split.source_ids(positions).get("source_ids")
            yield self.outputs(
                DomainBatch(self._fetch(split, positions), None, source_ids), is_source
            )

    def outputs_of(self, split: Split, is_source: bool = False) -> Outputs:
        """Return the ``outputs`` of all of a split's rows, on the CPU."""
        batches = self.batches_of(split, is_source)
        parts = [
            (embeddings.float().cpu(), features.float().cpu(), scores.cpu().to(self._score_type))
            for embeddings, features, scores in batches
        ]
        return Outputs(*(torch.cat(stage) for stage in zip(*parts, strict=True)))

    @torch.no_grad()
    def embeddings_of(self, split: Split) -> Tensor:
        """Return the vectors that the bottleneck takes for a split's rows, as CPU float32."""
        network, parts = self.network, []
        with evaluating(network):
            for positions in _batch_positions(split):
                inputs = moved_to(network.head.weight, self._fetch(split, positions))
                parts.append(network.embed(inputs).float().cpu())
        return torch.cat(parts)

    def decode(self, scores: Tensor) -> Decoded:
        """Turn the scores of ``outputs`` into predictions, by the decision rule."""
        scores = scores.to(self._score_type)
        if not self.is_classifier:
            return Decoded(scores)
        probabilities = scores.softmax(1)
        classes = decided(probabilities, self.positive, self.decision.threshold)
        confidence = probabilities.gather(1, classes[:, None])[:, 0]
        return Decoded(torch.where(confidence.isnan(), -1, classes), confidence, probabilities)

    @property
    def _score_type(self) -> torch.dtype:
        """The type of the scores. It is float64 for labels such as seconds since 1970."""
        moments = zip(self.schema.label_mean, self.schema.label_std, strict=True)
        is_far_out = any(abs(mean) > _LARGE_OFFSET * std for mean, std in moments)
        return torch.float64 if is_far_out else torch.float32

    def _fetch(self, split: Split, positions: np.ndarray) -> Inputs:
        is_projected = len(self.network.vectors.projection) and not self.network.has_backbone
        if is_projected and isinstance(split.rows, SparseRows) and len(positions):
            return self.network.embed_sparse(split.rows.matrix[split.indices[positions]])
        inputs, _ = split.fetch(positions, seed=0)
        return inputs

    def _stages(self, inputs: Inputs, _: Tensor | None) -> Outputs:
        network = self.network
        if self.custom_model is not None:
            return network.stages_through(self.custom_model.forward, inputs)
        if not (network.is_distilled and network.head.weight.is_cpu):
            return network.stages(inputs)
        # In double precision, a row's prediction does not depend on the rest of its batch.
        with torch.autocast("cpu", enabled=False):
            return network.stages(inputs, precision=torch.float64)

    # Classes, thresholds and intervals

    @property
    def is_classifier(self) -> bool:
        return self.schema.task.is_classification

    @property
    def classes(self) -> list[str]:
        """The class names in the order of the probabilities, or a regression's outputs."""
        return self.schema.outputs

    @property
    def positive(self) -> int | None:
        """The index of the class to find, if there is one."""
        return self.decision.positive(self.schema)

    @property
    def rare_class(self) -> str | None:
        """The name of the class to find, if it is under a quarter of the source."""
        counts, positive = self.schema.counts, self.positive
        if positive is None or not counts or 4 * counts[positive] >= sum(counts):
            return None
        return self.classes[positive]

    def decide_by(self, positive_class: Any = None, threshold: float | None = None) -> None:
        """Name the class to find, and the probability from which it is predicted.

        Both are saved and exported. Of two classes, the default is one that has under 40% of the
        source, or else the second.
        """
        self.decision = self.decision.changed(self.schema, positive_class, threshold)

    def radius(self, level: float) -> Tensor:
        """Return half the width of an interval that should hold ``level`` of the true values."""
        self.check_interval(level)
        if not self.estimates.deviation:
            raise InputError(
                "An interval needs a model from method/recommended, or a random sample of "
                f"labels as {setting('target_labels')}."
            )
        return interval_radius(torch.tensor(self.estimates.deviation), level)

    def check_interval(self, level: float) -> None:
        if self.is_classifier:
            raise InputError("Only a regression has intervals. For classes, use the confidence.")
        if not 0 < level < 1:
            raise InputError(f"interval is {level}. Give a share between 0 and 1, such as 0.9.")

    # Judging data

    def diagnose(self, data: Any, **reading: Any) -> Diagnosis:
        """Say whether later rows have drifted from the fit's target, and what scores to expect.

        The arguments are those of ``predict``. Any labels in the data are not used.

        Raises:
            InputError: If the fit had no target of 20 rows or more to compare with.
        """
        summary = self.new_summary()
        domain = self.read(data, **reading)
        for _ in self.summarise_in_parts(summary, domain, np.arange(len(domain))):
            pass
        return summary.diagnose()

    def new_outcomes(self) -> Outcomes:
        """Return an empty tally of this model's predictions."""
        return Outcomes(self.schema, self.positive, self.estimates.class_weights)

    def count(self, outcomes: Outcomes, scores: Tensor, labels: Tensor | None = None) -> None:
        """Add the predictions for some scores to a tally, with their labels if there are any."""
        decoded = self.decode(scores.cpu())
        probabilities = None if decoded.probabilities is None else decoded.probabilities.numpy()
        if labels is not None and labels.is_floating_point():
            labels = labels.cpu().double()  # NumPy has no bfloat16.
        truth = None if labels is None else labels.cpu().numpy()
        outcomes.add(decoded.predictions.numpy(), probabilities, truth)

    def tally(self, split: Split) -> Outcomes:
        """Return the tally of a split's predictions, against any labels that it has."""
        outcomes = self.new_outcomes()
        for positions, batch in zip(_batch_positions(split), self.batches_of(split), strict=True):
            labels = None if split.labels is None else split.labels[split.indices[positions]]
            self.count(outcomes, batch.scores, labels)
        return outcomes

    def new_summary(self) -> BatchSummary:
        """Return an empty summary of later rows, to compare with the fit's target."""
        if self.reference is None and self._fit_data is not None:
            self._rebuild_reference(*self._fit_data)
        if self.reference is None or self.reference.target is None:
            raise InputError(
                "The model has no target to compare with. Fit it with a target of "
                f"{MIN_TARGET_ROWS} rows or more, as X_target or in a PairedDataModule."
            )
        return BatchSummary(self.reference, self.new_outcomes())

    def summarise_in_parts(
        self, batch: BatchSummary, domain: Domain, rows: np.ndarray, labels: Tensor | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Predict some rows of a domain, and add them to a summary a part at a time.

        Yields:
            The rows of each part that gave a prediction, and their embeddings.
        """
        are_vectors = len(domain.rows.shape) == 1 and domain.rows.in_memory
        size = _VECTORS_HELD if are_vectors else _OTHERS_HELD
        batch.rows += len(rows)
        for part in np.array_split(rows, len(rows) // size + 1):
            outputs = self.outputs_of(Split(domain.rows, part))
            is_predicted = outputs.scores.isfinite().all(1).numpy()
            if not is_predicted.any():
                continue
            part, scores = part[is_predicted], outputs.scores[is_predicted]
            embeddings = outputs.embeddings.numpy()[is_predicted]
            self.count(batch.outcomes, scores, None if labels is None else labels[part])
            batch.add_watched_values(
                watched_values(self.schema, domain, part, embeddings, scores.numpy())
            )
            yield part, embeddings

    def build_reference(self, data: DomainPair) -> None:
        """Sum up the fit's data, so that later data can be compared with it."""
        target_split = data.split("target")
        size = reference_builder.sample_size(target_split.rows.shape)
        splits = [target_split]
        target = self._sample(data.domain("target"), target_split.sample(size), is_source=False)
        source = None
        if data.source is not None:
            splits.append(data.split("train"))
            source = self._sample(data.domain("source"), splits[-1].sample(size), is_source=True)

        importances = []
        if count := reference_builder.rows_to_shuffle(self.schema):
            samples = [split.sample(count) for split in splits]
            inputs = [sample.fetch(np.arange(len(sample)), seed=0)[0] for sample in samples]
            importances = reference_builder.permutation_importance(
                self.schema, inputs, lambda rows: self.outputs(DomainBatch(rows)).scores
            )
        self.reference = reference_builder.build_reference(
            self.schema, target, source, importances, self.estimates
        )

    def _sample(self, domain: Domain, split: Split, is_source: bool) -> reference_builder.Sample:
        outputs = self.outputs_of(split, is_source)
        labels = split.labels[split.indices] if is_source and split.labels is not None else None
        return reference_builder.Sample(
            domain, split.indices, outputs.embeddings, outputs.scores, labels
        )

    def _rebuild_reference(self, settings: dict[str, Any], state: dict[str, Any]) -> None:
        """Build the reference of a checkpoint from before a fit's end, from that fit's files."""
        settings = settings | {"download": False, "target_labels": None}
        try:
            data = DomainPair(**settings)
            self.attach(data)
            if data.source is not None:
                data.domain("source")
            data.resume(state or {"seed": data.settings["seed"]})
            self.build_reference(data)
        except InputError as error:
            raise InputError(
                "The checkpoint holds no summary of its data, and the fit's own files cannot give "
                f"one ({error}) Use the last.ckpt of a finished fit, or fit again with --init_from."
            ) from error


def describe_network(network: Network, task: Task) -> dict[str, Any]:
    """Return the part of a checkpoint's description that even an untrained network has."""
    return {
        "format_version": CHECKPOINT_VERSION,
        "task": task.name,
        "backbone": network.backbone.description,
        "network": network.architecture(),
        "schema": None,
    }


def as_predictor(model: Any) -> Predictor:
    """Return the ``Predictor`` of an estimator, a LightningModule of ours or a checkpoint."""
    if isinstance(model, str | os.PathLike):
        return Predictor.load(model)
    for candidate in (model, getattr(model, "predictor_", None), getattr(model, "predictor", None)):
        if isinstance(candidate, Predictor):
            return candidate
    raise InputError(
        f"The {type(model).__name__} is no trained model of this package. Give a Predictor, a "
        "checkpoint's path, or a fitted estimator, CKBClassifier or CKBRegressor."
    )


def _batch_positions(split: Split) -> list[np.ndarray]:
    size = _VECTORS_PER_BATCH if len(split.rows.shape) == 1 else _OTHERS_PER_BATCH
    return np.split(np.arange(len(split)), range(size, len(split), size))


def _at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()
