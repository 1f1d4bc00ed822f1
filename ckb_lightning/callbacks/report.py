"""The end of a fit: predictions, summary and pictures."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import WandbLogger
from torch import Tensor

from ckb_lightning.advice import words
from ckb_lightning.advice.assessing import assess, is_calibrated
from ckb_lightning.callbacks.findings import Findings, warning_signs
from ckb_lightning.callbacks.predictions import PredictionFile, paired_data
from ckb_lightning.callbacks.source_check import source_scores
from ckb_lightning.callbacks.tracking import send
from ckb_lightning.errors import InputError, warn
from ckb_lightning.files import StrPath, write_json
from ckb_lightning.metrics.supervised import ClassificationScores, RegressionScores
from ckb_lightning.modules import AdaptationModule

SUMMARY_VERSION = 1
_SNAPSHOT_ROWS = 400
_UNTRAINED = (
    "No step was trained, as the checkpoint's run had already finished. The model is not adapted "
    "to a new target. Start a new fit, or raise --trainer.max_steps."
)


class FitReport(Callback):
    """The files that ``ckb fit`` leaves, for a model of ours under any Trainer.

    It writes ``predictions.csv`` (computed in float32), ``summary.json``, ``report.html`` and
    PNG pictures, and sends them to a ``WandbLogger``. With your own loaders it writes the summary
    and the curves alone: add a ``PredictionWriter``, and call ``trainer.predict``.

    Args:
        folder: Where to write.
        pictures: Whether to draw them, and to write the report.
    """

    def __init__(self, folder: StrPath, pictures: bool = True) -> None:
        self.folder, self.pictures = Path(folder), pictures
        self.summary: dict[str, Any] = {}
        self._history: dict[str, list[list[float]]] = {}
        self._before: dict[str, Tensor] = {}
        self._trained = False

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history, "before": self._before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history, self._before = state_dict["history"], state_dict["before"]

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        if not isinstance(model, AdaptationModule):
            raise InputError("FitReport is for CKBClassifier and CKBRegressor. Leave it out.")
        self._trained = False
        if paired_data(trainer) is None:
            warn(
                "With your own loaders, FitReport writes no predictions. For those, add a "
                "PredictionWriter and call trainer.predict."
            )

    def on_train_batch_start(self, trainer: Trainer, model: Any, *_: Any) -> None:  # type: ignore
        starting = trainer.global_step == model.objective.first_step and not self._before
        if starting and self.pictures and trainer.is_global_zero and paired_data(trainer):
            self._before = _snapshot(trainer, model)

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:  # type: ignore
        self._trained = True
        every = trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
        if trainer.global_step % (every * max(model.objective.steps // (200 * every), 1)) == 0:
            self._record(trainer, "train/")

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        if not trainer.sanity_checking:
            self._record(trainer, "val/")

    def on_fit_end(self, trainer: Trainer, model: Any) -> None:
        model.to(trainer.strategy.root_device)
        scores = {k: v[-1][1] for k, v in self._history.items() if k.startswith("val/")}
        data, nothing = paired_data(trainer), np.empty(0)
        findings = Findings(model.schema, scores, self._history, nothing, None, nothing, None, {})
        if data is not None:
            self._predict_target(trainer, model, findings)
        if not trainer.is_global_zero:
            return
        self._summarise(trainer, model, findings)
        paths = self._draw(trainer, model, findings) if self.pictures else {}
        page = self.folder / "report.html" if self.pictures and data is not None else None
        if page is not None:
            from ckb_lightning.advice.page import write_page

            write_page(
                page, model, data, self.summary, paths, findings.predictions, findings.confidence
            )
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                send(logger, findings, self.summary, paths, page, data)

    def _predict_target(self, trainer: Trainer, model: Any, findings: Findings) -> None:
        data = paired_data(trainer)
        self._validate_last_step(trainer, model)
        kept: dict[str, list[np.ndarray]] = {"predictions": [], "confidence": []}
        path = self.folder / "predictions.csv"
        with PredictionFile(path, data.domain("test"), data.schema) as file:
            for inputs in data.predict_dataloader():
                batch = file.write(_predict(model, inputs))
                for key in kept.keys() & batch.keys():
                    kept[key].append(batch[key])
        if model.objective.terms and trainer.enable_validation:
            findings.scores |= source_scores(model, data.split("val"), data.batch_size)
        if not trainer.is_global_zero:
            return
        train, labels = data.split("train"), data.split("test").labels
        findings.predictions = np.concatenate(kept["predictions"])
        findings.confidence = np.concatenate(kept["confidence"]) if kept["confidence"] else None
        findings.source_labels = train.labels.numpy()[train.indices]
        findings.target_labels = None if labels is None else labels.numpy()
        findings.scores |= {k: v[-1][1] for k, v in self._history.items() if k.startswith("val/")}
        findings.scores |= _test_scores(findings)

    def _record(self, trainer: Trainer, prefix: str) -> None:
        for name, value in trainer.callback_metrics.items():
            if name.startswith(prefix):
                self._history.setdefault(name, []).append([trainer.global_step, float(value)])

    def _validate_last_step(self, trainer: Trainer, model: Any) -> None:
        """A run that stops within an epoch has not been validated on its last weights."""
        steps = [pairs[-1][0] for name, pairs in self._history.items() if name.startswith("val/")]
        if trainer.enable_validation and (trainer.global_step not in steps or not self._trained):
            scores = model.evaluate(trainer.datamodule.val_dataloader())  # type: ignore
            for name, value in scores.items():
                self._history.setdefault(name, []).append([trainer.global_step, value])
            for logger in trainer.loggers:
                logger.log_metrics(scores, trainer.global_step)
                logger.save()

    def _summarise(self, trainer: Trainer, model: Any, findings: Findings) -> None:
        data, rows = paired_data(trainer), len(findings.predictions)
        self.summary = {
            "format_version": SUMMARY_VERSION,
            "steps": trainer.global_step,
            "scores": findings.scores,
            "warnings": [_UNTRAINED] * (not self._trained)
            + (warning_signs(findings) if rows else []),
        }
        answered = len(data.trained_rows("target")) if data else 0
        if data is not None:
            scored = len(data.split("test").labelled())
            counts = {"target": rows, "scored": scored, "labelled": answered}
            self.summary["rows"] = counts | {"held_out": len(data.split("val"))}
            self.summary["data"] = data.overview()
            self.summary["warnings"] += [doubt for part in data.doubts.values() for doubt in part]
        trust, adapted = None, bool(model.objective.terms)
        if model.task == "regression":
            known = model.objective.verdict is not None
            verdict = words.regression_verdict(model.radius(0.5).tolist() if known else None)
        else:
            # With no step trained, the checkpoint's vote may be on another target.
            trust = assess(model, data if trainer.enable_validation else None, self._trained)
            calibrated = is_calibrated(model, trust, findings.confidence)
            verdict = words.verdict(trust, rows, adapted, calibrated)
            self.summary |= {"estimate": None, "confidence_is_calibrated": calibrated}
        if trust is not None:
            self.summary["estimate"] = {n: getattr(trust, n) for n in ("accuracy", "low", "high")}
            self.summary["changed"] = trust.changed
            self.summary["warnings"] += words.harm_warning(trust) * adapted
        self.summary |= {"verdict": verdict, "next_step": words.next_step(trust, answered > 0)}
        write_json(self.folder / "summary.json", self.summary)

    def _draw(self, trainer: Trainer, model: Any, findings: Findings) -> dict[str, Path]:
        from ckb_lightning.callbacks.pictures import draw_all

        after = _snapshot(trainer, model) if paired_data(trainer) else {}
        for name, snapshot in (("before", self._before), ("after", after)):
            if snapshot:
                findings.snapshots[name] = {k: v.float().numpy() for k, v in snapshot.items()}
        return draw_all(findings, self.folder)


def _predict(model: Any, inputs: Tensor) -> dict[str, Tensor]:
    with torch.no_grad(), model.evaluating():
        return model.predict_step(inputs)


def _snapshot(trainer: Trainer, model: Any) -> dict[str, Tensor]:
    """The features of a fixed sample of each domain."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    parts: dict[str, list[Tensor]] = {"features": [], "labels": [], "is_target": []}
    for name in ("train", "target"):
        split = data.split(name).sample(_SNAPSHOT_ROWS)
        for positions in np.array_split(np.arange(len(split)), -(-len(split) // 40)):
            inputs, labels = split.fetch(positions, seed=0)
            with model.network.on_source() if name == "train" else nullcontext():
                outputs = _predict(model, inputs)
            parts["features"].append(outputs["embeddings"].cpu().half())
            parts["labels"].append(labels if name == "train" else outputs["predictions"].cpu())
            parts["is_target"].append(torch.full((len(inputs),), name == "target"))
    return {key: torch.cat(values) for key, values in parts.items()}


def _test_scores(findings: Findings) -> dict[str, float]:
    """The predictions against the target's labels. Unreadable images do not count."""
    if findings.target_labels is None:
        return {}
    predictions, labels = map(torch.from_numpy, (findings.predictions, findings.target_labels))
    metric: Callable[[Tensor, Tensor], dict[str, Tensor]]
    if findings.schema.task == "regression":
        metric, known = RegressionScores(findings.schema.label_mean), predictions.isfinite().all(1)
    else:
        metric, known = ClassificationScores(len(findings.schema.outputs)), predictions >= 0
    return {f"test/{k}": float(v) for k, v in metric(predictions[known], labels[known]).items()}
