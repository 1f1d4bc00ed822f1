"""The callback that records a fit under a Trainer, and has its report written at the end.

While the model trains, it keeps a history of the logged losses and scores. At the step at which
adapting begins, it also scores the model and takes a *snapshot*, which is a sample of both domains'
features. The report compares the final model with that score and that snapshot. ``reports.fit``
writes the files.

The ``on_*`` methods, ``state_dict`` and ``load_state_dict`` are hooks of Lightning's ``Callback``,
which the Trainer calls. ``paired_data`` gives the Trainer's source and target, or None if the
user's own loaders feed it. W&B is Weights & Biases.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from ckb_lightning.advice.assessment import History, Training
from ckb_lightning.advice.baseline import score_unadapted_model
from ckb_lightning.advice.fit_record import FitRecord, Snapshot, take_snapshot
from ckb_lightning.callbacks import tracking
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.randomness import SEED_LIMIT
from ckb_lightning.data.module import paired_data
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.scores import validation_scores
from ckb_lightning.networks.network import evaluating
from ckb_lightning.prediction.one_pass_fit import fit_unadapted_model
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports.fit import write_report
from ckb_lightning.storage.files import StrPath

#: In a long run, the history keeps about this many points of each loss.
_CURVE_POINTS = 200


class FitReport(Callback):
    """Write the files that ``ckb fit`` leaves, for a CKBClassifier or CKBRegressor in any Trainer.

    It writes ``predictions.csv`` (computed in float32), ``summary.json``, ``report.html`` and
    PNG pictures, and sends the scores and the pictures to a ``WandbLogger``. With your own loaders
    in place of a ``PairedDataModule``, it writes the summary and the curves alone. For predictions,
    add a ``PredictionWriter`` and call ``trainer.predict``.

    Args:
        folder: Where to write the files.
        pictures: Whether to draw the pictures, and to write ``report.html``.
        probabilities: Whether to give the predictions a column for each class.
        log_report: Whether W&B also gets ``report.html`` and the picture of predicted values, which
            show rows of the target.

    Attributes:
        summary: The content of ``summary.json``, on the first process once the fit has ended.
    """

    def __init__(
        self,
        folder: StrPath,
        pictures: bool = True,
        probabilities: bool = False,
        log_report: bool = False,
    ) -> None:
        self.folder = Path(folder)
        self.pictures = pictures
        self.probabilities = probabilities
        self.log_report = log_report
        self.summary: dict[str, Any] = {}
        #: A model for the report to compare the fitted one with. Nothing here sets it, but
        #: ``ckb fit`` does if the run starts from a trained model.
        self.previous: Predictor | None = None
        self._history: History = {}
        self._snapshot_before: Snapshot | None = None

    def state_dict(self) -> dict[str, History]:
        """Return the history alone. The snapshot is left out, as a checkpoint must hold no row."""
        return {"history": self._history}

    def load_state_dict(self, state_dict: dict[str, History]) -> None:
        self._history = state_dict["history"]

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Refuse now what would fail at the end, and tell W&B what the run is."""
        model = _as_adaptation_module(module)
        if self.probabilities:
            model.task.require_probabilities()

        data = paired_data(trainer)
        for logger in tracking.wandb_loggers(trainer.loggers):
            logger.log_hyperparams(tracking.run_identity(model, data))
        if data is None:
            warn(
                "With your own loaders, FitReport writes no predictions. For those, add a "
                "PredictionWriter and call trainer.predict."
            )

    def on_train_batch_start(  # type: ignore[override]
        self, trainer: Trainer, module: LightningModule, *_: object
    ) -> None:
        """Record how the model stands at the step at which adapting begins."""
        model = _as_adaptation_module(module)
        data = paired_data(trainer)
        first_step = _first_adapting_step(model)
        if trainer.global_step != first_step or data is None or not trainer.is_global_zero:
            return

        # A step can come up again: after a resume, or once for each batch that it accumulates.
        if any(name.startswith("before/") for name in self._history):
            return
        if self.pictures and self._snapshot_before is None:
            self._snapshot_before = take_snapshot(model.predictor, data)

        # With no source, the model that did not adapt is the one that the fit starts from.
        if data.source is None and trainer.enable_validation:
            # This is a score named "before/...", or nothing if the target's file has no labels.
            self._record(trainer, score_unadapted_model(model.predictor, data))

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: LightningModule, *_: object
    ) -> None:
        """Record the losses at some of the steps at which Lightning logs them."""
        steps_per_log = trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
        total_steps = _as_adaptation_module(module).run_length()  # The steps that are planned.
        logs_per_point = max(total_steps // (_CURVE_POINTS * steps_per_log), 1)
        if trainer.global_step % (steps_per_log * logs_per_point) == 0:
            self._record_logged(trainer, prefix="train/")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._record_logged(trainer, prefix="val/")

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Write the report, and send it to W&B."""
        # Lightning has moved the model to the CPU by now.
        model = _as_adaptation_module(module).to(trainer.strategy.root_device)
        data = paired_data(trainer)
        self._validate_last_step(trainer, model)

        unadapted = self._fit_baseline(trainer, model)

        record = FitRecord(
            training=_describe_training(model, trainer),
            history=self._history,
            snapshot_before=self._snapshot_before,
            previous_model=self.previous,
            unadapted_model=unadapted,
            # Those checks, such as the search for a new class, pass more rows through the model.
            runs_extra_checks=trainer.enable_validation,
        )
        # Every process has to call this, as they share the predicting.
        report = write_report(
            self.folder, model.predictor, data, record, self.pictures, self.probabilities
        )
        if report is None:  # Only the first process gets one.
            return

        self.summary = report.summary
        for logger in tracking.wandb_loggers(trainer.loggers):
            tracking.send_fit(logger, report, self.log_report)

    def _fit_baseline(self, trainer: Trainer, model: AdaptationModule) -> Predictor | None:
        """Fit the model that does not adapt above a fixed backbone, and record its score.

        With a backbone that learns there is none, as it would take a second training.
        """
        data = paired_data(trainer)
        if data is None or data.source is None or not model.has_fixed_backbone:
            return None
        if not trainer.enable_validation or not trainer.is_global_zero:
            return None
        if model.predictor.custom_model is not None or not model.predictor.schema.shape:
            return None  # The user's own ``forward`` or inputs may need more than the backbone.

        seed = model.seed % SEED_LIMIT
        unadapted = fit_unadapted_model(model.predictor, data, seed, model.class_weights)
        # A resumed fit has the scores of its earlier end, which these replace.
        for name, score in score_unadapted_model(unadapted, data).items():
            self._history[name] = [[trainer.global_step, score]]
        return unadapted

    def _validate_last_step(self, trainer: Trainer, model: AdaptationModule) -> None:
        """Validate the final weights, unless Lightning has. A run may stop within an epoch."""
        data = paired_data(trainer)
        if data is None or not trainer.enable_validation:
            return
        if self._has_validated(trainer.global_step):
            return

        with evaluating(model):
            scores = validation_scores(model.predictor, data, model.new_validation_losses())
        self._record(trainer, scores)
        for logger in trainer.loggers:
            logger.log_metrics(scores, trainer.global_step)
            logger.save()

    def _has_validated(self, step: int) -> bool:
        """Return whether the latest value of any validation score is from that step."""
        for name, points in self._history.items():
            if name.startswith("val/"):
                last_step, _ = points[-1]
                if last_step == step:
                    return True
        return False

    def _record_logged(self, trainer: Trainer, prefix: str) -> None:
        """Add to the history the latest logged values whose names start with ``prefix``."""
        metrics = trainer.callback_metrics
        values = {name: float(value) for name, value in metrics.items() if name.startswith(prefix)}
        self._record(trainer, values)

    def _record(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            points = self._history.setdefault(name, [])
            points.append([trainer.global_step, value])


def _as_adaptation_module(module: LightningModule) -> AdaptationModule:
    if not isinstance(module, AdaptationModule):
        raise InputError("FitReport is for CKBClassifier and CKBRegressor. Leave it out.")
    return module


def _first_adapting_step(model: AdaptationModule) -> int | None:
    """Return the step at which a model begins to adapt, or None if it never does."""
    if model.warm_start:  # It was trained before this fit, so all of this fit counts as adapting.
        return 0
    # Each loss term has a first step of its own, and so has any self-training.
    return min(model.adaptation_first_steps().values(), default=None)


def _describe_training(model: AdaptationModule, trainer: Trainer) -> Training:
    """Return how a module was trained. Its objective holds the loss terms that adapt it."""
    context = model.objective.context
    return Training(
        steps=trainer.global_step,
        method=model.method_name,
        # Under a Trainer, the recommended method runs as the callback ``SelfTraining``.
        uses_recommended_method=model.self_training is not None,
        has_loss_terms=bool(model.objective.terms),
        has_fixed_embeddings=context.fixed_embeddings,
        # Batch norm can mix the domains only if the model ``adapts``, and so sees the target.
        mixes_statistics=model.hparams["batch_norm"] == "mixed" and model.adapts,
        has_source=not context.sourceless,
    )
