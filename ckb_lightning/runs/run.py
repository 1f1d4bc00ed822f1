"""The Python form of the command line: ``from_config``, and the ``Run`` that it returns.

A run is a model, its data and a Trainer, all made from one set of settings. It is fitted in one of
two ways:

- By *training*, which is Lightning's usual loop over batches.
- In *one pass*, if the method is the default ("recommended") one and no backbone has anything to
  learn. That method labels the target with an ensemble of simple models, and is then called once on
  the whole data. A Trainer is still made, but only to say where to compute and to log.

Either way ends in a ``Predictor``, the trained model without Lightning. ``test``, ``predict``,
``suggest`` and ``monitor`` hand it to a ``Serving``, which does their work.

``target_labels`` are true labels that the user gives for a few target rows. A classifier's
*decision rule* is its positive class and that class's threshold. W&B is Weights & Biases.
"""

import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ckb_lightning.advice.fit_record import FitRecord, take_snapshot
from ckb_lightning.callbacks import FitReport, PredictionWriter, tracking
from ckb_lightning.core.defaults import DEFAULT_SUGGESTED_ROWS, DEFAULT_WANTED_ACCURACY
from ckb_lightning.core.errors import Stopped
from ckb_lightning.core.spelling import settings_as_flags
from ckb_lightning.data.module import PairedDataModule
from ckb_lightning.modules.new_encoding import can_relearn_encoding, relearn_encoding
from ckb_lightning.prediction.checkpoints import Checkpoint, read_checkpoint
from ckb_lightning.readers.batch_names import Period
from ckb_lightning.reports.fit import write_report
from ckb_lightning.runs import (
    folders,
    loggers,
    models,
    one_pass,
    resumption,
    saved_config,
    trainers,
)
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.resolved_settings import ResolvedSettings
from ckb_lightning.runs.seeds import draw_seed, seeding
from ckb_lightning.runs.serving import Serving, WrittenPredictions, data_files_of_fit
from ckb_lightning.runs.settings import resolve_run_settings
from ckb_lightning.runs.trainers import as_input_errors
from ckb_lightning.storage.files import StrPath


def from_config(
    *configs: StrPath,
    source: object = None,
    target: object = None,
    model: Mapping[str, object] | None = None,
    data: Mapping[str, object] | None = None,
    trainer: Mapping[str, object] | None = None,
    **settings: object,
) -> "Run":
    """Return the run that ``ckb fit`` would make from the same settings, ready to fit.

    Args:
        configs: YAML files, or names of shipped configs such as ``"method/recommended"``. Later
            ones override earlier ones.
        source: The labelled data: a path or a dataset, or a list of several.
        target: The data to adapt to: a path or a dataset.
        model: Arguments of the model, which override the configs. They may be Python objects.
        data: Arguments of the ``PairedDataModule``, which override the configs.
        trainer: Arguments of the Trainer, which override the configs.
        settings: Any other flag, such as ``seed_everything=1`` or ``ckpt_path="last.ckpt"``.

    Raises:
        InputError: If a setting is unknown or invalid, or a config or checkpoint is unreadable.

    Example:
        >>> run = from_config("method/ckb", model={"lr": 0.01}, seed_everything=1)
        >>> run.settings["model"]["lr"]
        0.01
    """
    python_values: dict[str, object] = {}
    if model:
        python_values |= _with_prefix("model.", model)
    if source is not None:
        python_values["data.source"] = source
    if target is not None:
        python_values["data.target"] = target
    if data:
        python_values |= _with_prefix("data.", data)
    if trainer:
        python_values |= _with_prefix("trainer.", trainer)

    args = [f"--config={config}" for config in configs]
    args += [f"--{name}={value}" for name, value in settings.items() if value is not None]
    with settings_as_flags():  # Messages then spell a setting as the command line does.
        return Run(resolve_run_settings("fit", args, python_values))


class Run:
    """A model with its data and settings, as ``from_config`` returns it. Each command is a method.

    Attributes:
        model: The LightningModule. After a fit, its ``predictor`` is the trained model. You may
            instead fit it with a Trainer of your own. The recommended method then trains the
            model's network on the ensemble's labels, in Lightning's loop.
        data: The ``PairedDataModule``, which holds the source and the target.
        settings: Every setting of the run, as in ``config.yaml``.
        trainer: The Trainer of the last command that needed one.
        folder: The folder in which the fit wrote its files.
        summary: The content of the fit's ``summary.json``.
    """

    trainer: Trainer
    folder: Path

    def __init__(self, settings: ResolvedSettings) -> None:
        self._resolved = settings
        self._config = settings.config
        if self._config.seed_everything is True:  # It is a seed, True to draw one, or False.
            self._config.seed_everything = draw_seed()
        self._decision = DecisionRequest.from_settings(vars(self._config))

        # A constructor's ValueError or TypeError becomes an InputError about the settings.
        with as_input_errors(), seeding(self._config.seed_everything):
            self.data = _build_data(settings)
            self.model = models.build_model(settings, self.data.settings["task"])

        # Target labels that the user did not give were inherited from the checkpoint. Its model has
        # learnt them, so they must not be tested on. They are set aside until ``fit`` is called.
        self._target_labels_for_fit = self.data.target_labels
        if settings.checkpoint and "data.target_labels" not in settings.given_keys:
            self.data.target_labels = None

        self.settings = saved_config.describe_run(settings, self.model, self.data)
        self.summary: dict[str, Any] = {}
        #: Further callbacks for a fit that trains.
        self.callbacks: list[Callback] = []
        #: A function that is called with this run as a fit starts, once the data has been read.
        self.on_start: Callable[[Run], None] = lambda run: None
        #: W&B loggers whose runs have ended. Later commands do not log to them.
        self._finished_loggers: list[Logger] = []

    def fit(self) -> "Run":
        """Fit the model, write its checkpoint, predictions and summary, and return this run.

        The files go into a new ``folder``. A run that was made with ``ckpt_path`` resumes that fit.
        """
        if self.data.target_labels is None:
            self.data.target_labels = self._target_labels_for_fit

        resume_path = self._config.ckpt_path
        if resume_path:
            resume_path = folders.absolute_unless_url(resume_path)
        if self._resolved.checkpoint is not None:
            models.check_resumed_class(self.model, self._resolved.checkpoint)
        root = self._resolved.python_values.get("trainer.default_root_dir")
        root = root or self._config.trainer.default_root_dir
        self.folder = folders.new_run_folder(root, resume_path)

        with settings_as_flags(), self._handling_failed_fit():
            self.summary = self._fit_in_folder(resume_path)
        # The fitted model holds the decision rule, so later commands must not apply it again.
        self._decision = DecisionRequest()
        return self

    def validate(self) -> Mapping[str, float]:
        """Return the scores on held-out source rows, and those that need no labels."""
        with settings_as_flags(), self._using_new_trainer(self._scoring_arguments()):
            return self.trainer.validate(self.model, self.data)[0]

    def test(
        self, wanted_accuracy: float = DEFAULT_WANTED_ACCURACY, against: StrPath | None = None
    ) -> Mapping[str, Any]:
        """Score the model on the target's labelled rows.

        The result has scores such as ``test/accuracy``. If the rows are a random sample, it also
        has what they prove about the whole target, such as an interval for the accuracy.

        Args:
            wanted_accuracy: A fraction between 0 and 1. If the result has a ``test/threshold``,
                predictions with at least that confidence are proven to have this accuracy.
            against: Another checkpoint. The result's entry ``against`` then says how the two models
                differ, and no labels are needed.
        """
        with self._serving() as serving:
            result = serving.test(wanted_accuracy, against)
        loggers.log_test(self._loggers_for_last_use(), result)
        return result

    def monitor(
        self,
        by: str | None = None,
        period: Period | None = None,
        output: StrPath | None = None,
        append: bool = False,
    ) -> dict[str, Any]:
        """Check the target for drift from the fit's, and return the content of ``monitor.json``.

        Args:
            by: A table's column. Each of its values, or each period of its dates, makes a batch.
            period: The span of dates in one batch. By default it is a month.
            output: A folder for ``monitor.json`` and ``monitor.html``. By default none is written.
            append: Whether to keep the earlier batches in that folder.
        """
        with self._serving() as serving:
            result = serving.monitor(by, period, output, append)
        log_report = self._config.log_report
        loggers.log_monitoring(self._loggers_for_last_use(), result, output, log_report)
        return result

    def suggest(
        self,
        count: int = DEFAULT_SUGGESTED_ROWS,
        output: StrPath | None = None,
        random: bool = False,
        against: StrPath | None = None,
    ) -> list[str]:
        """Return the names of the target's items that are most worth labelling.

        Args:
            count: The number of items.
            output: A CSV file to write them to, for someone to fill in.
            random: Whether to draw a random sample instead, on which to test the model.
            against: Another checkpoint. The items are then those that show soonest which of the two
                models is better.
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
        """Write the target's predictions, and return the file's ``path`` and its ``count`` of rows.

        Args:
            output: The CSV file. By default it is ``predictions.csv``, or a name that is not taken.
            probabilities: Whether to add a column for each class. By default the run's setting of
                that name decides.
            embeddings: Whether to add each row's features, which the model's last layer takes.
            interval: In regression, add a range that should cover this fraction of the true values.
            heat_maps: A new folder, which gets a picture of where the model looks in each image.
        """
        if probabilities is None:
            probabilities = self._config.probabilities
        with self._serving() as serving:
            if self.trainer.world_size == 1 and self.trainer.precision == "32-true":
                return serving.predict(output, probabilities, embeddings, interval, heat_maps)

            # Several devices, or another precision than float32, need Lightning's loop.
            # This call also checks the arguments, and sets any requested threshold.
            path, intervals = serving.prepare_predictions(output, interval, heat_maps)
            writer = PredictionWriter(path, probabilities, embeddings, intervals)
            arguments = self._scoring_arguments()
            arguments["callbacks"].append(writer)
            with self._using_new_trainer(arguments):
                self.trainer.predict(self.model, datamodule=self.data, return_predictions=False)
            if self.trainer.is_global_zero:
                serving.write_heat_maps(heat_maps)
        return WrittenPredictions(path, writer.count)

    def checkpoints(self) -> list[Path]:
        """Return the fit's last checkpoint, and the best one of each ``ModelCheckpoint``."""
        paths = [self.folder / "last.ckpt"]
        for callback in self.trainer.checkpoint_callbacks:
            paths.append(Path(getattr(callback, "best_model_path", "")))
        return [path for path in paths if path.is_file()]

    # The steps of a fit

    def _fit_in_folder(self, resume_path: str | None) -> dict[str, Any]:
        """Make the Trainer, fit in whichever way suits the model, and return the fit's summary."""
        checkpoint = self._resolved.checkpoint
        # This marks the folder with any SLURM job. If the job was requeued, its training goes on
        # from its own latest checkpoint. A fit in one pass goes by ``ckpt_path`` alone.
        requeued_path = resumption.track_slurm_job(self.folder, self.settings)
        if requeued_path is not None:
            resume_path = str(requeued_path)
            checkpoint = read_checkpoint(requeued_path)

        config = self._config
        report = FitReport(self.folder, config.pictures, config.probabilities, config.log_report)
        # The report compares the fitted model with that of any ``init_from``.
        report.previous = models.initial_predictor(self._resolved)

        arguments = self._fit_arguments(checkpoint, report)
        with self._using_new_trainer(arguments), seeding(config.seed_everything):
            saved_config.write_and_log(self.settings, self.folder, self.trainer.loggers)
            if one_pass.fits_in_one_pass(self.model):
                self._fit_in_one_pass(report)
            else:
                self._train(resume_path, checkpoint)
        return report.summary

    def _train(self, resume_path: str | None, checkpoint: Checkpoint | None) -> None:
        """Fit with Lightning's loop. ``checkpoint`` is the content of any ``resume_path``."""
        # With ``weights_only``, loading cannot run code from the file. The whole fit still resumes.
        if not (resume_path and folders.is_url(resume_path)):
            self.trainer.fit(self.model, self.data, ckpt_path=resume_path, weights_only=True)
            return
        # Lightning would look a URL up in a cache by its file name alone, and might find another
        # run's. So it gets a local copy.
        with tempfile.TemporaryDirectory() as folder:
            local_path = f"{folder}/last.ckpt"
            torch.save(checkpoint, local_path)
            self.trainer.fit(self.model, self.data, ckpt_path=local_path, weights_only=True)

    def _fit_in_one_pass(self, report: FitReport) -> None:
        """Fit with no training loop. A checkpoint's model is kept if its fit had finished."""
        plan = one_pass.plan_fit(self.trainer, self.data)
        one_pass.warn_of_unused_settings(self.model, self._resolved)

        checkpoint = self._resolved.checkpoint
        if checkpoint is None:
            record = self._adapt(plan)
        else:
            record = self._resume_one_pass(checkpoint, plan)

        # This sets the requested decision rule, and only warns if it cannot.
        self._decision.apply_after_fit(self.model.predictor, self.data)
        if folders.is_first_process():
            self._write_one_pass_results(record, report, plan.steps)

    def _adapt(self, plan: one_pass.Plan) -> FitRecord:
        """Run the recommended method once, and return what to report of it."""
        # The method cross-validates, so by default it needs no held-out source rows.
        with one_pass.holding_out_nothing(self.data):
            if can_relearn_encoding(self.model, self.data):
                relearn_encoding(self.model, self.data)
            one_pass.prepare_model_and_data(self.model, self.data, plan.device)
            self._on_one_pass_start()
            return one_pass.adapt_and_record(self.model, self.data, plan)

    def _resume_one_pass(self, checkpoint: Checkpoint, plan: one_pass.Plan) -> FitRecord:
        """Report on a checkpoint's model if it is finished, and otherwise run the method afresh."""
        one_pass.resume_data(self.model, self.data, checkpoint)  # It refuses data that has changed.
        # A fit is unfinished if it took fewer steps than the plan, or there are new target labels.
        if not one_pass.is_finished(checkpoint, self.data, plan):
            if self.data.source is not None and not self.model.network.has_backbone:
                # The inputs are vectors or a table. A trained model would keep its encoding of the
                # columns, and an untrained one learns it from the source again.
                self.model = models.untrained_copy(self.model)
            return self._adapt(plan)

        one_pass.prepare_model_and_data(self.model, self.data, plan.device, is_fitted=True)
        self._on_one_pass_start()
        return one_pass.record_finished_fit(self.model, self.data, plan, checkpoint)

    def _on_one_pass_start(self) -> None:
        """Check the settings and call ``on_start``, as callbacks do for a fit that trains."""
        self._decision.apply(self.model.predictor)  # With no data, a wanted rate is only checked.
        if self._config.probabilities:  # A regression is refused.
            self.model.task.require_probabilities()
        self.on_start(self)

    def _write_one_pass_results(self, record: FitRecord, report: FitReport, steps: int) -> None:
        """Write the report and the checkpoint and log them, as callbacks do for a fit that trains.

        The callback ``report`` never runs here. It supplies the options, and gets the summary.
        """
        predictor = self.model.predictor
        record.previous_model = report.previous
        # The method blends a model of the source alone with a network that has adapted, and
        # ``adaptation`` is that network's weight. If it is 0, or None for a target too small to
        # adapt to, there is no before and after to draw. The backbone has not changed, so its
        # embeddings still show the domains as they were before adapting.
        if report.pictures and predictor.estimates.adaptation:
            record.snapshot_before = take_snapshot(predictor, self.data, of_embeddings=True)

        try:
            written = write_report(
                self.folder, predictor, self.data, record, report.pictures, report.probabilities
            )
        finally:
            # The report comes first, as it completes the model's estimate of its own accuracy. But
            # a failure of the report must not lose the fit.
            one_pass.save_last_checkpoint(self.trainer, self.model, self.data, record, steps)
        assert written is not None  # It is None on any process but the first.
        report.summary = written.summary

        one_pass.log_fit(self.trainer, self.model, self.data, record, written, report.log_report)

    @contextmanager
    def _handling_failed_fit(self) -> Iterator[None]:
        """Remove the folder of a fit that fails at once, and raise ``Stopped`` after a signal."""
        try:
            yield
        except BaseException as error:
            # The fit may have failed before it had a Trainer. A fit in one pass never counts a
            # step, but its folder is kept if it holds anything besides settings.
            has_trained = hasattr(self, "trainer") and self.trainer.global_step
            if not has_trained:
                folders.remove_unused_folder(self.folder)

            last_checkpoint = self.folder / "last.ckpt"
            if isinstance(error, SIGTERMException):
                raise Stopped(signal.SIGTERM, last_checkpoint) from None
            # Lightning catches Ctrl-C and raises SystemExit, whose context is then the interrupt.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise Stopped(signal.SIGINT, last_checkpoint) from None
            raise

    # Each command has a Trainer of its own

    def _fit_arguments(self, checkpoint: Checkpoint | None, report: FitReport) -> dict[str, Any]:
        """Return the arguments of the Trainer for a fit, which resumes any ``checkpoint``."""
        call_on_start = LambdaCallback(on_fit_start=lambda *_: self.on_start(self))
        arguments = trainers.fit_arguments(
            self._resolved,
            folder=self.folder,
            run_name=tracking.run_name(self.model, self.data),
            earlier_run=resumption.saved_run_of(checkpoint),
            request=self._decision,
            further_callbacks=[call_on_start, *self.callbacks, report],
        )
        trainers.allow_long_validation_interval(arguments, self.data.settings["steps_per_epoch"])
        return arguments

    def _scoring_arguments(self) -> dict[str, Any]:
        """Return the arguments of the Trainer for any other command than a fit."""
        return trainers.scoring_arguments(self._resolved, self._finished_loggers)

    def _loggers_for_last_use(self) -> list[Logger]:
        """Return the Trainer's loggers, and note that the caller will end their W&B runs."""
        self._finished_loggers += tracking.wandb_loggers(self.trainer.loggers)
        return self.trainer.loggers

    @contextmanager
    def _using_new_trainer(self, arguments: dict[str, Any]) -> Iterator[None]:
        """Make ``self.trainer`` for the block, and end its W&B run afterwards."""
        with as_input_errors():
            self.trainer = Trainer(**arguments)
        with (
            loggers.ending_wandb(self._loggers_for_last_use()),
            as_input_errors(MisconfigurationException),
            warnings.catch_warnings(),
        ):
            # The CSV logger warns that its folder is not empty, though it is new with this run.
            warnings.filterwarnings("ignore", "Experiment logs directory")
            yield

    @contextmanager
    def _serving(self) -> Iterator[Serving]:
        """Yield the model's predictor with the data, on the device that the settings name."""
        with settings_as_flags():
            with as_input_errors():  # This Trainer runs nothing. It has the device and the loggers.
                self.trainer = Trainer(**self._scoring_arguments())
            self.model.use_data(self.data)  # The data is then read in the model's form.
            self.model.to(self.trainer.strategy.root_device)

            resolved = self._resolved
            fit_files = data_files_of_fit(resolved.checkpoint or {})
            serving = Serving(self.model.predictor, self.data, self._decision)
            # No output may replace these files.
            serving.protected_files = [self._config.ckpt_path, *resolved.config_files, *fit_files]
            if "data.target" not in resolved.given_keys:  # The target is still the fit's.
                # ``suggest`` then builds on the labels that the fit was given.
                serving.fit_labels_file = self.data.settings["target_labels"]
            if resolved.checkpoint and "data.target_labels" in resolved.given_keys:
                # ``test`` then refuses the labels if the model was trained on all of them.
                serving.labels_are_for_testing = True
            yield serving


def _with_prefix(prefix: str, settings: Mapping[str, object]) -> dict[str, object]:
    return {f"{prefix}{name}": value for name, value in settings.items()}


def _build_data(settings: ResolvedSettings) -> PairedDataModule:
    """Return a run's DataModule. It takes the run's seed, unless it has one of its own."""
    arguments = settings.instantiate_arguments("data")
    run_seed = settings.config.seed_everything
    if arguments["seed"] is None and run_seed is not False:  # False seeds nothing, but 0 is a seed.
        arguments["seed"] = run_seed
    return PairedDataModule(**arguments)
