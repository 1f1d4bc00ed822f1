"""The end of a fit: predictions, summary and pictures."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import WandbLogger
from torch import Tensor

from ckb_lightning.callbacks import tracking
from ckb_lightning.callbacks.findings import Findings
from ckb_lightning.callbacks.predictions import PredictionFile, paired_data
from ckb_lightning.callbacks.summary import summarise, target_scores
from ckb_lightning.errors import InputError, warn
from ckb_lightning.files import StrPath, write_json
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.outputs import outputs
from ckb_lightning.monitoring.outcomes import Outcomes

_SNAPSHOT_ROWS = 400


class FitReport(Callback):
    """The files that ``ckb fit`` leaves, for a model of ours under any Trainer.

    It writes ``predictions.csv`` (computed in float32), ``summary.json``, ``report.html`` and
    PNG pictures, and sends them to a ``WandbLogger``. With your own loaders it writes the summary
    and the curves alone: add a ``PredictionWriter``, and call ``trainer.predict``.

    Args:
        folder: Where to write.
        pictures: Whether to draw them, and to write the report.
        probabilities: Give the predictions a column for each class.
    """

    def __init__(self, folder: StrPath, pictures: bool = True, probabilities: bool = False) -> None:
        self.folder, self.pictures, self.probabilities = Path(folder), pictures, probabilities
        self.summary: dict[str, Any] = {}
        #: A model to compare the fitted one with, such as that which it started from.
        self.previous: AdaptationModule | None = None
        self._history: dict[str, list[list[float]]] = {}
        self._before: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        """Without the picture's features from before adapting, as a checkpoint holds no row."""
        return {"history": self._history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = state_dict["history"]

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        if not isinstance(model, AdaptationModule):
            raise InputError("FitReport is for CKBClassifier and CKBRegressor. Leave it out.")
        if self.probabilities and model.task == "regression":
            raise InputError("A regression has no class probabilities. Leave that option out.")
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_hyperparams(tracking.identity(model, paired_data(trainer)))
        if paired_data(trainer) is None:
            warn(
                "With your own loaders, FitReport writes no predictions. For those, add a "
                "PredictionWriter and call trainer.predict."
            )

    def on_train_batch_start(self, trainer: Trainer, model: Any, *_: Any) -> None:  # type: ignore
        first = 0 if model.warm_start else model.objective.first_step(model.run_length())
        if trainer.global_step != first or any(
            name.startswith("before/") for name in self._history
        ):
            return
        if trainer.is_global_zero and paired_data(trainer):
            if self.pictures and not self._before:
                self._before = _snapshot(trainer, model)
            trained = first or model.warm_start  # An untrained network is no baseline.
            for name, value in (_score_before(trainer, model) if trained else {}).items():
                self._history[name] = [[trainer.global_step, value]]

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:  # type: ignore
        every = trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
        if trainer.global_step % (every * max(model.run_length() // (200 * every), 1)) == 0:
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
        findings.scores |= {k: v[0][1] for k, v in self._history.items() if k.startswith("before/")}
        for name, sign in (("accuracy", 1), ("mae", -1)):
            if {f"before/{name}", f"test/{name}"} <= scores.keys():
                scores["test/gain"] = sign * (scores[f"test/{name}"] - scores[f"before/{name}"])
        self.summary = summarise(
            model,
            data,
            findings,
            trainer.global_step,
            trainer.enable_validation,
            self.folder,
            self.previous,
        )
        write_json(self.folder / "summary.json", self.summary)
        paths = self._draw(trainer, model, findings) if self.pictures else {}
        page = self.folder / "report.html" if self.pictures and data is not None else None
        if page is not None:
            from ckb_lightning.advice.page import write_page

            write_page(page, model, data, self.summary, paths, findings)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                tracking.send(logger, findings, self.summary, paths, page, data)

    def _predict_target(self, trainer: Trainer, model: Any, findings: Findings) -> None:
        data = paired_data(trainer)
        self._validate_last_step(trainer, model)
        kept: dict[str, list[np.ndarray]] = {"predictions": [], "confidence": [], "chances": []}
        path = self.folder / "predictions.csv"
        labels, counts = data.split("test").labels, data.schema.counts
        weights = model.objective.context.class_weights
        findings.outcomes = Outcomes(
            model.positive, None if weights is None else weights.cpu().numpy()
        )
        with PredictionFile(path, data.domain("test"), data.schema, self.probabilities) as file:
            for inputs in data.predict_dataloader():
                start, batch = file.count, file.write(model.predict_step(inputs))
                truth = None if labels is None else labels[start : file.count].numpy()
                findings.outcomes.add(batch["predictions"], batch.get("probabilities"), truth)
                if model.positive is not None:
                    batch["chances"] = batch["probabilities"][:, model.positive].copy()
                for key in kept.keys() & batch.keys():
                    kept[key].append(batch[key])
        if not trainer.is_global_zero:
            return
        for key, parts in kept.items():
            setattr(findings, key, np.concatenate(parts) if parts else None)
        findings.source_labels = np.repeat(np.arange(len(counts)), counts or 0)
        if data.source_count():
            findings.source_labels = data.split("train").labels.numpy()[data.split("train").indices]
        findings.target_labels = None if labels is None else labels.numpy()
        findings.scores |= {k: v[-1][1] for k, v in self._history.items() if k.startswith("val/")}
        findings.scores |= target_scores(findings)

    def _record(self, trainer: Trainer, prefix: str) -> None:
        for name, value in trainer.callback_metrics.items():
            if name.startswith(prefix):
                self._history.setdefault(name, []).append([trainer.global_step, float(value)])

    def _validate_last_step(self, trainer: Trainer, model: Any) -> None:
        """A run that stops within an epoch has not been validated on its last weights."""
        steps = [pairs[-1][0] for name, pairs in self._history.items() if name.startswith("val/")]
        if trainer.enable_validation and trainer.global_step not in steps:
            scores = model.evaluate(trainer.datamodule.val_dataloader())  # type: ignore
            for name, value in scores.items():
                self._history.setdefault(name, []).append([trainer.global_step, value])
            for logger in trainer.loggers:
                logger.log_metrics(scores, trainer.global_step)
                logger.save()

    def _draw(self, trainer: Trainer, model: Any, findings: Findings) -> dict[str, Path]:
        from ckb_lightning.callbacks.pictures import draw_all

        after = _snapshot(trainer, model) if paired_data(trainer) else {}
        for name, snapshot in (("before", self._before), ("after", after)):
            if snapshot:
                findings.snapshots[name] = {k: v.float().numpy() for k, v in snapshot.items()}
        return draw_all(findings, self.folder)


def _snapshot(trainer: Trainer, model: Any) -> dict[str, Tensor]:
    """The features of a fixed sample of each domain."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    parts: dict[str, list[Tensor]] = {"features": [], "labels": [], "is_target": []}
    for name in ("train", "target") if data.source_count() else ("target",):
        split = data.split(name).sample(_SNAPSHOT_ROWS)
        _, features, scores = outputs(model, split, source=name == "train")
        guesses = scores if model.task == "regression" else scores.argmax(1)
        parts["features"].append(features.half())
        parts["labels"].append(split.labels[split.indices] if name == "train" else guesses)
        parts["is_target"].append(torch.full((len(split),), name == "target"))
    return {key: torch.cat(values) for key, values in parts.items()}


def _score_before(trainer: Trainer, model: Any) -> dict[str, float]:
    """The network's score on a labelled target, as yet unadapted. It is only ever reported."""
    test = paired_data(trainer).split("test").labelled().sample(2000)
    if not len(test) or not trainer.enable_validation:
        return {}
    # The target's batch statistics would already be a kind of adaptation.
    scores, labels = outputs(model, test, source=True).scores, test.labels[test.indices]
    if model.task == "regression":
        return {"before/mae": float((scores - labels).abs().mean())}
    return {"before/accuracy": float((scores.argmax(1) == labels).float().mean())}
