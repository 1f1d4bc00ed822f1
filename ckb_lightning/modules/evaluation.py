"""Validation and testing, for both tasks."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ckb_lightning.errors import InputError
from ckb_lightning.modules.batches import by_domain
from ckb_lightning.modules.inference import InferenceModule
from ckb_lightning.networks import Outputs


class EvaluationModule(InferenceModule):
    """Logs ``val/source_*``, ``val/target_*``, label-free ``val/*`` scores and ``test/*``.

    A batch that names no domain is the source's in validation, and the target's in testing.
    """

    _metrics: dict[str, Metric]

    def on_fit_start(self) -> None:
        watchers = [getattr(c, "monitor", None) for c in self.trainer.callbacks]  # type: ignore
        if peeking := [name for name in watchers if str(name).startswith("val/target_")]:
            label_free = "val/score" if self.task == "classification" else "val/source_mae"
            raise InputError(
                f"A callback monitors {peeking[0]}, which uses the target's labels. They are only "
                f"reported, and never stop a run or choose a checkpoint. Monitor {label_free}."
            )

    def on_validation_epoch_start(self) -> None:
        self._start_scoring(label_free=True)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        for name, (inputs, labels) in by_domain(batch, "source").items():
            outputs = self._score(name, inputs, labels)
            if name == "target":
                self._update_label_free(outputs)

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            for name, value in self._validation_scores().items():
                shown = name in ("score", "source_accuracy", "source_mae")
                self.log(f"val/{name}", value, prog_bar=shown, sync_dist=True)

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """The validation scores over ``batches``, without a Trainer."""
        self._start_scoring(label_free=True)
        with torch.no_grad(), self.evaluating():
            for number, batch in enumerate(batches):
                self.validation_step(batch, number)
        return {f"val/{name}": float(value) for name, value in self._validation_scores().items()}

    def _validation_scores(self) -> dict[str, Tensor]:
        scores: dict[str, Tensor] = {}
        for name, metric in self._metrics.items():
            if metric.update_called and isinstance(value := metric.compute(), dict):
                scores |= {f"{name}_{key}": part for key, part in value.items()}
            elif metric.update_called:
                scores[name] = value
        if (overall := self._overall(scores)) is not None:
            scores["score"] = overall
        return scores

    def on_test_epoch_start(self) -> None:
        self._start_scoring(label_free=False)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        inputs, labels = by_domain(batch, "target").get("target", (None, None))
        if inputs is None or labels is None:
            raise InputError("Testing needs the target's (inputs, labels). Without them, predict.")
        self._score("target", inputs, labels)

    def on_test_epoch_end(self) -> None:
        for name, value in self._metrics["target"].compute().items():
            self.log(f"test/{name}", value, sync_dist=True)

    def _start_scoring(self, label_free: bool) -> None:
        self._check_built()
        metrics = self._new_metrics(label_free)
        self._metrics = {name: metric.to(self.device) for name, metric in metrics.items()}

    def _score(self, name: str, inputs: Tensor, labels: Tensor | None) -> Outputs:
        with self.network.on_source() if name == "source" else nullcontext():
            outputs = self._infer(inputs)
        if labels is not None:
            values = self.network.labels.undo(outputs.scores)
            self._metrics[name].update(values, labels.to(self.device))
        return outputs

    def _new_metrics(self, label_free: bool) -> dict[str, Metric]:
        """Metrics named ``source`` and ``target``, and any label-free ones."""
        raise NotImplementedError

    def _update_label_free(self, outputs: Outputs) -> None:
        """A task with label-free scores feeds them here."""

    def _overall(self, scores: dict[str, Tensor]) -> Tensor | None:
        """``val/score``, if the task has one."""
        return None
