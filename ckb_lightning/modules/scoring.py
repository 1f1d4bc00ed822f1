"""The part of the module that scores and predicts."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ckb_lightning.errors import InputError, warn
from ckb_lightning.functional._arguments import upcast
from ckb_lightning.labelling import trust
from ckb_lightning.modules import predictions
from ckb_lightning.modules.batches import (
    Part,
    are_images,
    by_domain,
    evaluation_parts,
    like,
)
from ckb_lightning.modules.building import Building
from ckb_lightning.modules.logs import log_scores
from ckb_lightning.modules.tasks import check_level
from ckb_lightning.networks import Outputs
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.networks.network import evaluating
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.schema import Schema


class Scoring(Building):
    _metrics: dict[str, Metric]

    def forward(self, inputs: Any) -> Tensor:
        """Logits, or in regression values. Images are floats in [0, 1], and tables are raw."""
        self._check_built()
        return self.network(inputs)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A batch that names no domain is the source's."""
        for domain, part in evaluation_parts(batch, dataloader_idx, self._trainer, self._several):
            self._score(domain, part, label_free=True)

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            log_scores(self._trainer, "val", self._scores())

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A batch that names no domain is the target's."""
        for domain, part in evaluation_parts(
            batch, dataloader_idx, self._trainer, self._several, "target"
        ):
            if domain == "target":
                self._score(domain, part, label_free=False)

    def on_test_epoch_end(self) -> None:
        if not self._metrics or not self._metrics["target"].update_called:
            raise InputError("Testing needs the target's (inputs, labels). Without them, predict.")
        log_scores(self._trainer, "test", self._metrics["target"].compute())

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """The validation scores over ``batches``, without a Trainer."""
        self._metrics = {}
        with torch.no_grad(), self.evaluating():
            for batch in batches:
                for domain, part in by_domain(batch, "source", self._several).items():
                    self._score(domain, part, label_free=True)
        return {f"val/{name}": float(value) for name, value in self._scores().items()}

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """A dict of ``predictions``, ``embeddings``, and for classes their probabilities."""
        parts = by_domain(batch, "target", self._several)
        outputs = self._infer(parts.get("target") or parts["source"])
        return {**self._task.decode(outputs.scores, self.network), "embeddings": outputs.features}

    def predict(
        self, data: Any, interval: float | None = None, **reading: Any
    ) -> predictions.Predictions:
        """Predict in one call, with the preprocessing that the model was trained with.

        Args:
            data: Any path that ``PairedDataModule`` takes, an image's path or a list of them, a
                DataFrame, a list of texts, a dataset, or a tensor or array. Images are
                (n, channels, height, width) of any size, as uint8 or as floats in [0, 1].
            interval: In regression, the share of true values that ``low`` to ``high`` should hold.
            reading: ``label_columns``, or a DataModule's argument on how to read files.
        """
        schema, shape = self.schema, list(getattr(data, "shape", ()))[1:]
        if schema is None and self._given_classes and shape:
            schema = Schema(self.task, "tensors", shape, self._given_classes)
            schema = schema.extended([], self._settings["open_set"])
        if schema is None:
            state = "has not been fitted here" if self._trained else "is not trained"
            raise InputError(f"The model {state}. Fit it, or use load_from_checkpoint.")
        if self._several:
            raise InputError("A sample has several inputs. Use predict_step, or Trainer.predict.")
        with torch.no_grad(), self.evaluating():
            found = predictions.predict(self.predict_step, schema, data, ReadOptions(**reading))
        if interval is not None:
            reach = self.radius(interval)
            found.low, found.high = found.predictions - reach, found.predictions + reach
        return found

    def radius(self, level: float) -> Tensor:
        """How far an interval that holds ``level`` of the true values reaches, by the panel."""
        check_level(level, self.task)
        if (verdict := self.objective.verdict) is None or verdict.deviation is None:
            raise InputError(
                "An interval needs a model from method/recommended, or a random sample of "
                "labels as --data.target_labels."
            )
        scale = self.network.labels.std.cpu() if len(self.network.labels.std) else 1
        return trust.radius(verdict.deviation.cpu() * scale, level)

    def infer(self, inputs: Any) -> Outputs:
        """The backbone's embeddings, the bottleneck's features and the scores of a batch."""
        return self._infer(Part(inputs))

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode for the length of a ``with`` block."""
        return evaluating(self)

    def _infer(self, part: Part) -> Outputs:
        """The network's outputs in float32 or more, for a batch that may be empty."""
        self._check_built()
        head = self.network.head
        if not part.rows:
            sizes = (0, head.in_features, head.out_features)
            return Outputs(*(head.weight.new_empty(0, size).float() for size in sizes))
        inputs, frozen = like(head.weight, part.inputs), FrozenBackbone(self.network)
        embeds = self.network.takes_embeddings and are_images(inputs) and not inputs.requires_grad
        inputs = frozen(inputs) if embeds and frozen.streamlines else inputs  # As in training.
        return Outputs(*map(upcast, self._stages(inputs)))

    def _score(self, domain: str, part: Part, label_free: bool) -> None:
        self._check_built()
        with self.network.on_source(part.origins) if domain == "source" else nullcontext():
            _, features, scores = self._infer(part)
        scores = self.objective.source_scores(scores) if domain == "source" else scores
        if not self._metrics:
            metrics = self._task.metrics(self.network, self.objective.context.unknown)
            self._metrics = {name: metric.to(scores.device) for name, metric in metrics.items()}
        if part.labels is not None:
            labels = self._task.scored_labels(part.labels.to(scores.device), self.network)
            self._metrics[domain].update(self.network.labels.undo(scores), labels)
        elif domain == "source":
            warn(
                "A validation batch of the source has no labels, so it is not scored. Give "
                "(inputs, labels), a dict with the key 'label', or {'target': inputs}."
            )
        if label_free and domain == "target" and "bnm" in self._metrics:
            self._metrics["bnm"].update(probabilities := scores.softmax(1))
            self._metrics["info_max"].update(probabilities)
            self._metrics["class_ami"].update(probabilities, features)

    def _scores(self) -> dict[str, Tensor]:
        scores: dict[str, Tensor] = {}
        for name, metric in self._metrics.items():
            if metric.update_called and isinstance(value := metric.compute(), dict):
                scores |= {f"{name}_{key}": part for key, part in value.items()}
            elif metric.update_called:
                scores[name] = value
        if "bnm" in scores:  # Each factor is near 0 for one kind of failure.
            agreement = scores["class_ami"].clamp_min(0)
            scores["score"] = scores["bnm"] * agreement * scores.get("source_accuracy", 1)
        return scores

    def _stages(self, inputs: Any, weights: Tensor | None = None) -> Outputs:
        """The network's outputs. If a subclass overrides ``forward``, the scores are its result."""
        if type(self).forward is Scoring.forward:
            return self.network.stages(inputs, weights)
        with self.network.recording() as seen:
            scores = self.network.labels(self.forward(inputs))
        if not seen:
            raise InputError("A subclass's forward must call super().forward or self.network.")
        return seen[-1]._replace(scores=scores)
