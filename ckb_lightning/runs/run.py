"""A model, its data and its Trainer, made from settings."""

import os
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ckb_lightning.callbacks import FitReport, LastCheckpoint, PredictionWriter, tracking
from ckb_lightning.core.errors import InputError, Stopped
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.spelling import settings_as_flags
from ckb_lightning.data.module import PairedDataModule
from ckb_lightning.prediction.checkpoints import (
    Checkpoint,
    plain_only,
    read_checkpoint,
    write_checkpoint,
)
from ckb_lightning.reports.findings import FitRecord
from ckb_lightning.reports.fit import snapshot, write_report
from ckb_lightning.reports.monitored_batches import Period
from ckb_lightning.runs import folders, loggers, models, one_pass, resumption, trainers
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.parser import BENCHMARK_FLAGS
from ckb_lightning.runs.serving import Serving, WrittenPredictions, files_of_fit
from ckb_lightning.runs.settings import Resolved, resolve
from ckb_lightning.runs.trainers import as_input_errors
from ckb_lightning.storage import migrations
from ckb_lightning.storage.files import StrPath, replacing


def from_config(
    *configs: StrPath,
    source: Any = None,
    target: Any = None,
    model: Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "Run":
    """Return the run that ``ckb fit`` would make from the same settings, ready to fit.

    Args:
        configs: Files or shipped names, such as ``"method/recommended"``. Later ones win.
        source: A path or a dataset, or a list of several.
        target: A path or a dataset.
        model: Arguments of the model, over the configs'. They may be objects.
        data: Arguments of the ``PairedDataModule``.
        trainer: Arguments of the Trainer.
        settings: Any other flag, such as ``seed_everything=1`` or ``ckpt_path="last.ckpt"``.
    """
    domains = {name: x for name, x in (("source", source), ("target", target)) if x is not None}
    groups = {"model": model or {}, "data": domains | dict(data or {}), "trainer": trainer or {}}
    objects = {
        f"{group}.{name}": value
        for group, values in groups.items()
        for name, value in values.items()
    }
    args = [f"--config={config}" for config in configs]
    args += [f"--{key}={value}" for key, value in settings.items() if value is not None]
    with settings_as_flags():
        return Run(resolve("fit", args, objects=objects))


class Run:
    """What ``from_config`` returns. Each command is a method.

    Attributes:
        model: The module. After a fit, its ``predictor`` is the trained model. Before one, it also
            suits a Trainer of your own, under which the recommended method teaches its network.
        data: Its ``PairedDataModule``.
        settings: All of them, as in ``config.yaml``.
        trainer: That of the last command which needed one.
        folder: Where the fit wrote its files.
        summary: The fit's ``summary.json``.
    """

    trainer: Trainer
    folder: Path

    def __init__(self, settings: Resolved) -> None:
        self._resolved, self._config = settings, settings.config
        if self._config.seed_everything is True:
            self._config.seed_everything = _drawn_seed()
        self._decision = DecisionRequest.of(vars(self._config))
        with as_input_errors(), self._seeded():
            arguments = settings.arguments("data")
            if arguments["seed"] is None and self._config.seed_everything is not False:
                arguments["seed"] = self._config.seed_everything
            self.data = PairedDataModule(**arguments)
            self.model = models.build_model(settings, self.data.settings["task"])
        self._fits_labels = self.data.target_labels
        if settings.checkpoint and "data.target_labels" not in settings.given:
            self.data.target_labels = None  # Only a resumed fit takes the checkpoint's.
        self.settings = self._plain_settings()
        self.summary: dict[str, Any] = {}
        #: Further callbacks for a fit that trains.
        self.callbacks: list[Callback] = []
        #: It is called with this run as a fit starts, once the data has been read.
        self.on_start: Callable[[Run], None] = lambda run: None
        self._finished_loggers: list[Logger] = []

    def fit(self) -> "Run":
        """Train, and write the checkpoint, predictions and summary into a new folder."""
        if self.data.target_labels is None:
            self.data.target_labels = self._fits_labels
        resume_path, checkpoint = self._config.ckpt_path, self._resolved.checkpoint
        if resume_path and "://" not in resume_path:
            resume_path = os.path.abspath(os.path.expanduser(resume_path))
        root = self._resolved.objects.get("trainer.default_root_dir")
        root = root or self._config.trainer.default_root_dir
        self.folder = folders.new_run_folder(root, resume_path)
        with settings_as_flags(), self._tidying_up():
            is_first = folders.is_first_process()
            if latest := resumption.requeued(self.folder, self.settings, is_first):
                resume_path, checkpoint = str(latest), read_checkpoint(latest)
            config = self._config
            report = FitReport(
                self.folder, config.pictures, config.probabilities, config.log_report
            )
            report.previous = models.starting_predictor(self._resolved)
            with self._with_trainer(self._fit_settings(checkpoint, report)), self._seeded():
                self._write_settings()
                if one_pass.adapts_once(self.model):
                    self._adapt_once(self._resolved.checkpoint, report)
                else:
                    self._train(resume_path, checkpoint)
        self.summary = report.summary
        self._decision = DecisionRequest()  # The model has it now.
        return self

    def validate(self) -> Mapping[str, float]:
        """Return the scores on held-out source rows, and those that need no labels."""
        with settings_as_flags(), self._with_trainer(self._scoring_settings()):
            return self.trainer.validate(self.model, self.data)[0]

    def test(
        self, wanted_accuracy: float = 0.9, against: StrPath | None = None
    ) -> Mapping[str, Any]:
        """Return the scores on the target's labelled rows, and what they prove if they are random.

        From the confidence ``test/threshold``, if any, predictions have the wanted accuracy. With
        another checkpoint, ``against`` holds how the two differ, and no labels are needed.
        """
        with self._serving() as serving:
            result = serving.test(wanted_accuracy, against)
        loggers.log_test(self._last_loggers(), result)
        return result

    def monitor(
        self,
        by: str | None = None,
        period: Period | None = None,
        output: StrPath | None = None,
        append: bool = False,
    ) -> dict[str, Any]:
        """Check the target for drift from that of the fit. The arguments are ``monitor``'s."""
        with self._serving() as serving:
            result = serving.monitor(by, period, output, append)
        loggers.log_monitoring(self._last_loggers(), result, output, self._config.log_report)
        return result

    def suggest(
        self,
        count: int = 30,
        output: StrPath | None = None,
        random: bool = False,
        against: StrPath | None = None,
    ) -> list[str]:
        """Return the target's items that are most worth labelling, or a ``random`` sample.

        With ``output``, they are also written there, for someone to fill in. With another
        checkpoint, they are those that show soonest which of the two is better.
        """
        with self._serving() as serving:
            return serving.suggest(count, output, random, against)

    def predict(
        self,
        output: StrPath | None = None,
        probabilities: bool | None = None,
        embeddings: bool = False,
        interval: float | None = None,
        heat_maps: StrPath | None = None,
    ) -> WrittenPredictions:
        """Write the target's predictions. The result has their ``path`` and ``count``.

        The new folder ``heat_maps`` gets a picture of where the model looks in each image.
        """
        if probabilities is None:
            probabilities = self._config.probabilities
        with self._serving() as serving:
            if self.trainer.world_size == 1 and self.trainer.precision == "32-true":
                return serving.predict(output, probabilities, embeddings, interval, heat_maps)
            path, radius = serving.prepare_predictions(output, interval, heat_maps)
            writer = PredictionWriter(path, probabilities, embeddings, radius)
            settings = self._scoring_settings()
            settings["callbacks"].append(writer)
            with self._with_trainer(settings):
                self.trainer.predict(self.model, datamodule=self.data, return_predictions=False)
            if self.trainer.is_global_zero:
                serving.write_heat_maps(heat_maps)
        return WrittenPredictions(path, writer.count)

    def checkpoints(self) -> list[Path]:
        """Return the last one, and the best of any ``ModelCheckpoint``."""
        best = [getattr(x, "best_model_path", "") for x in self.trainer.checkpoint_callbacks]
        return [path for path in [self.folder / "last.ckpt", *map(Path, best)] if path.is_file()]

    # The two ways to fit

    def _train(self, resume_path: str | None, checkpoint: Checkpoint | None) -> None:
        with ExitStack() as stack:
            if resume_path and "://" in resume_path:
                # Lightning would look for a URL in a cache, by the file's name alone.
                resume_path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/last.ckpt"
                torch.save(checkpoint, resume_path)
            self.trainer.fit(self.model, self.data, ckpt_path=resume_path, weights_only=True)

    def _adapt_once(self, checkpoint: Checkpoint | None, report: FitReport) -> None:
        """Fit with no training loop. The Trainer only says where to compute and to log."""
        trainer, data = self.trainer, self.data
        steps = one_pass.planned_steps(trainer, data)
        thorough = trainer.limit_val_batches != 0
        own_callbacks = self._resolved.objects.get("trainer.callbacks")
        has_callbacks = bool(own_callbacks or self._config.trainer.callbacks)
        one_pass.warn_of_unused(self.model, self._resolved.typed, has_callbacks)

        if checkpoint is not None and self._resume(checkpoint, steps):
            one_pass.prepare_model_and_data(
                self.model, data, trainer.strategy.root_device, keeps_model=True
            )
            self._announce()
            self.model.predictor.build_reference(data)
            scores_before = one_pass.stored_scores_before(checkpoint)
            record = one_pass.record_of(self.model, data, steps, thorough, scores_before)
        else:
            with one_pass.whole_source(data):
                one_pass.prepare_model_and_data(self.model, data, trainer.strategy.root_device)
                self._announce()
                record = one_pass.adapt_and_record(self.model, data, steps, thorough)
        self._decision.apply_after_fit(self.model.predictor, data)
        if folders.is_first_process():
            self._write_adapted(record, report, steps)

    def _resume(self, checkpoint: Checkpoint, steps: int) -> bool:
        """Check that the data is a checkpoint's, and return whether its model is finished.

        If it is not, or if there are labels that it has not learnt, the method runs afresh.
        """
        model, data = self.model, self.data
        model.use_data(data)
        if data.source is not None:
            data.domain("source")
        data.resume(checkpoint.get("PairedDataModule") or data.fit_state())
        if checkpoint.get("global_step", steps) >= steps and data.unseen_answers() is None:
            return True
        if data.source is not None and not model.network.has_backbone:
            self.model = models.untrained_copy(model)  # It learns the table's encoding anew too.
        return False

    def _announce(self) -> None:
        self._decision.apply(self.model.predictor)
        if self._config.probabilities and not self.model.task.is_classification:
            raise InputError("A regression has no class probabilities. Leave that option out.")
        self.on_start(self)

    def _write_adapted(self, record: FitRecord, report: FitReport, steps: int) -> None:
        """Write and log what a Trainer's callbacks and loggers do for a fit that trains."""
        predictor, trainer = self.model.predictor, self.trainer
        record.previous = report.previous
        if report.pictures and predictor.estimates.adaptation:
            record.before = snapshot(predictor, self.data, of_embeddings=True)
        try:
            written = write_report(
                self.folder, predictor, self.data, record, report.pictures, report.probabilities
            )
        finally:  # The report completes the model's estimate, but its failure must lose no fit.
            self._save_last_checkpoint(steps, record)
        assert written is not None
        report.summary = written.summary
        for logger in trainer.loggers:
            logger.log_hyperparams({**self.model.hparams, **self.data.hparams})
            logger.log_metrics(written.summary["scores"], record.training.steps)
        for tracker in tracking.trackers(trainer.loggers):
            tracker.log_hyperparams(tracking.identity(self.model, self.data))
            tracking.send_fit(tracker, written, report.log_report)
        for logger in trainer.loggers:
            logger.finalize("success")

    def _save_last_checkpoint(self, steps: int, record: FitRecord) -> None:
        for callback in self.trainer.checkpoint_callbacks:
            if isinstance(callback, LastCheckpoint):
                write_checkpoint(self._checkpoint(steps, record), callback.path)
                callback.offer_to_loggers(self.trainer)

    def _checkpoint(self, steps: int, record: FitRecord) -> Checkpoint:
        """Return what a Trainer would save of a finished run, but for its own state."""
        checkpoint = self.model.to_checkpoint() | {"global_step": steps, "epoch": 0}
        checkpoint["datamodule_hyper_parameters"] = dict(self.data.hparams)
        checkpoint["PairedDataModule"] = self.data.fit_state()
        checkpoint["callbacks"] = {"FitReport": {"history": record.history}}
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, resumption.SavedRunSettings):
                callback.on_save_checkpoint(self.trainer, self.model, checkpoint)
        return checkpoint

    # Settings, folders and Trainers

    def _plain_settings(self) -> dict[str, Any]:
        settings = self._resolved.plain()
        for name in BENCHMARK_FLAGS:
            settings.pop(name, None)
        settings.update(format_version=migrations.CONFIG_VERSION, ckpt_path=None)
        settings["data"] |= self.data.settings
        of_trainer = plain_only(self._resolved.objects_in("trainer"))
        for group, values in (("model", self.model.hparams), ("trainer", of_trainer)):
            for name in values.keys() & settings[group].keys():
                if values[name] != "custom":  # A config that names a custom backbone keeps it.
                    settings[group][name] = values[name]
        return settings

    def _write_settings(self) -> None:
        if folders.is_first_process():
            with replacing(self.folder / "config.yaml") as path:
                path.write_text(yaml.safe_dump(self.settings, sort_keys=False), "utf-8")
        for logger in tracking.trackers(self.trainer.loggers):
            logger.log_hyperparams(self.settings)

    def _fit_settings(self, checkpoint: Checkpoint | None, report: FitReport) -> dict[str, Any]:
        earlier = (checkpoint or {}).get("ckb_run", {})
        announcer = LambdaCallback(on_fit_start=lambda *_: self.on_start(self))
        name = tracking.run_name(self.model, self.data)
        callbacks = [announcer, *self.callbacks, report]
        settings = trainers.fit_settings(
            self._resolved, self.folder, name, earlier, self._decision, callbacks
        )
        trainers.count_steps_across_epochs(settings, self.data.settings["steps_per_epoch"])
        return settings

    def _scoring_settings(self) -> dict[str, Any]:
        return trainers.scoring_settings(self._resolved, self._finished_loggers)

    def _last_loggers(self) -> list[Logger]:
        """Return the Trainer's loggers, and note that any W&B run of theirs ends now."""
        self._finished_loggers += tracking.trackers(self.trainer.loggers)
        return self.trainer.loggers

    @contextmanager
    def _with_trainer(self, settings: dict[str, Any]) -> Iterator[None]:
        with as_input_errors():
            self.trainer = Trainer(**settings)
        with (
            loggers.ending_wandb(self._last_loggers()),
            as_input_errors(MisconfigurationException),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Experiment logs directory")  # It is a new one.
            yield

    @contextmanager
    def _serving(self) -> Iterator[Serving]:
        """Yield the model's predictor with the data, on the device that the settings name."""
        resolved = self._resolved
        with settings_as_flags():
            with as_input_errors():
                self.trainer = Trainer(**self._scoring_settings())
            self.model.use_data(self.data)
            self.model.to(self.trainer.strategy.root_device)
            is_same_target = "data.target" not in resolved.given
            yield Serving(
                self.model.predictor,
                self.data,
                self._decision,
                [self._config.ckpt_path, *resolved.files, *files_of_fit(resolved.checkpoint or {})],
                self.data.settings["target_labels"] if is_same_target else None,
                bool(resolved.checkpoint) and "data.target_labels" in resolved.given,
            )

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Seed the block. The caller's own generators are left as they were."""
        with ExitStack() as stack:
            if (seed := self._config.seed_everything) is not False:
                stack.enter_context(seeded(seed))
            yield

    @contextmanager
    def _tidying_up(self) -> Iterator[None]:
        """Remove the folder of a fit that fails at once, and say so if a signal has ended one."""
        try:
            yield
        except BaseException as error:
            if not (hasattr(self, "trainer") and self.trainer.global_step):
                folders.remove_unused(self.folder)
            if isinstance(error, SIGTERMException):
                raise Stopped(signal.SIGTERM, self.folder / "last.ckpt") from None
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning exits with status 1.
                raise Stopped(signal.SIGINT, self.folder / "last.ckpt") from None
            raise


def _drawn_seed() -> int:
    """Lightning starts the other processes with the first one's environment."""
    if folders.is_first_process() and os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ["PL_GLOBAL_SEED"] = str(int.from_bytes(os.urandom(4)))
    return int(os.environ.get("PL_GLOBAL_SEED", 0))  # A fit then takes the first rank's.
