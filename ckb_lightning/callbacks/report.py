"""The callback that notes what happens in a fit, and has its report written."""

from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from ckb_lightning.advice.assessment import Training
from ckb_lightning.callbacks import tracking
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.data.module import paired_data
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.scores import validation_scores
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports.findings import FitRecord, Snapshot
from ckb_lightning.reports.fit import score_before_adapting, snapshot, write_report
from ckb_lightning.storage.files import StrPath

#: The curves of the losses have about so many points.
_CURVE_POINTS = 200


class FitReport(Callback):
    """The files that ``ckb fit`` leaves, for a model of ours under any Trainer.

    It writes ``predictions.csv`` (computed in float32), ``summary.json``, ``report.html`` and
    PNG pictures, and sends the scores and the pictures to a ``WandbLogger``. With your own loaders
    it writes the summary and the curves alone: add a ``PredictionWriter``, and call
    ``trainer.predict``.

    Args:
        folder: Where to write.
        pictures: Whether to draw them, and to write the report.
        probabilities: Give the predictions a column for each class.
        log_report: Also send ``report.html`` to W&B. It shows rows of the target.
    """

    def __init__(
        self,
        folder: StrPath,
        pictures: bool = True,
        probabilities: bool = False,
        log_report: bool = False,
    ) -> None:
        self.folder = Path(folder)
        self.pictures, self.probabilities, self.log_report = pictures, probabilities, log_report
        self.summary: dict[str, Any] = {}
        #: A model to compare the fitted one with, such as that which it started from.
        self.previous: Predictor | None = None
        self._history: dict[str, list[list[float]]] = {}
        self._before: Snapshot | None = None

    def state_dict(self) -> dict[str, Any]:
        """Leave out the picture's features from before adapting, as a checkpoint holds no row."""
        return {"history": self._history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = state_dict["history"]

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        model = _ours(module)
        if self.probabilities and not model.task.is_classification:
            raise InputError("A regression has no class probabilities. Leave that option out.")
        for logger in tracking.trackers(trainer.loggers):
            logger.log_hyperparams(tracking.identity(model, paired_data(trainer)))
        if paired_data(trainer) is None:
            warn(
                "With your own loaders, FitReport writes no predictions. For those, add a "
                "PredictionWriter and call trainer.predict."
            )

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        """Note how the model stands at the step at which adapting begins."""
        model, data = _ours(module), paired_data(trainer)
        first = 0 if model.warm_start else min(model.adaptation_starts().values(), default=None)
        if trainer.global_step != first or data is None or not trainer.is_global_zero:
            return
        if any(name.startswith("before/") for name in self._history):
            return
        if self.pictures and self._before is None:
            self._before = snapshot(model.predictor, data)
        is_trained = first or model.warm_start  # An untrained network is no baseline.
        if is_trained and trainer.enable_validation:
            self._note(trainer, score_before_adapting(model.predictor, data))

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        logged_every = trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
        stride = max(_ours(module).run_length() // (_CURVE_POINTS * logged_every), 1)
        if trainer.global_step % (logged_every * stride) == 0:
            self._note_logged(trainer, "train/")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._note_logged(trainer, "val/")

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        model, data = _ours(module).to(trainer.strategy.root_device), paired_data(trainer)
        self._validate_last_step(trainer, model)
        training, thorough = _training_of(model, trainer), trainer.enable_validation
        record = FitRecord(training, self._history, self._before, self.previous, thorough)
        report = write_report(
            self.folder, model.predictor, data, record, self.pictures, self.probabilities
        )
        if report is None:
            return
        self.summary = report.summary
        for logger in tracking.trackers(trainer.loggers):
            tracking.send_fit(logger, report, self.log_report)

    def _note(self, trainer: Trainer, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._history.setdefault(name, []).append([trainer.global_step, value])

    def _note_logged(self, trainer: Trainer, prefix: str) -> None:
        logged = trainer.callback_metrics.items()
        self._note(trainer, {name: float(x) for name, x in logged if name.startswith(prefix)})

    def _validate_last_step(self, trainer: Trainer, model: AdaptationModule) -> None:
        """A run that stops within an epoch has not been validated on its last weights."""
        data = paired_data(trainer)
        steps = [pairs[-1][0] for name, pairs in self._history.items() if name.startswith("val/")]
        if data is None or not trainer.enable_validation or trainer.global_step in steps:
            return
        scores = validation_scores(model.predictor, data)
        self._note(trainer, scores)
        for logger in trainer.loggers:
            logger.log_metrics(scores, trainer.global_step)
            logger.save()


def _ours(module: LightningModule) -> AdaptationModule:
    if not isinstance(module, AdaptationModule):
        raise InputError("FitReport is for CKBClassifier and CKBRegressor. Leave it out.")
    return module


def _training_of(model: AdaptationModule, trainer: Trainer) -> Training:
    context = model.objective.context
    return Training(
        steps=trainer.global_step,
        is_recommended=model.self_training is not None,
        has_loss_terms=bool(model.objective.terms),
        has_fixed_embeddings=context.fixed_embeddings,
        mixes_statistics=model.hparams["batch_norm"] == "mixed" and model.adapts,
        has_source=not context.sourceless,
    )
