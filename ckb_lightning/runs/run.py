"""A model, its data and its Trainer, made from settings."""

import os
import signal
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ckb_lightning.advice.against import against as compare_with
from ckb_lightning.advice.checking import check, conformal_radius
from ckb_lightning.advice.heat_maps import check_wanted, write_heat_maps
from ckb_lightning.advice.suggesting import suggest, write_questions
from ckb_lightning.advice.watching import Period
from ckb_lightning.callbacks import FitReport, LastCheckpoint, PredictionWriter, tracking
from ckb_lightning.callbacks.progress import RunProgress
from ckb_lightning.data import PairedDataModule
from ckb_lightning.descriptions import describe
from ckb_lightning.errors import InputError, Stopped, first_line, warn
from ckb_lightning.files import StrPath, check_not_input, replacing
from ckb_lightning.modules import MODULES, AdaptationModule, load_model, starting
from ckb_lightning.modules.checkpoints import read_checkpoint, restore
from ckb_lightning.modules.tasks import check_level
from ckb_lightning.networks.embedding import resolved_precision
from ckb_lightning.randomness import seeded
from ckb_lightning.runs import folders, resuming
from ckb_lightning.runs.deciding import Deciding
from ckb_lightning.runs.monitoring import monitor_data, rebuild_reference
from ckb_lightning.runs.parser import CONFIG_VERSION, OPTIONS
from ckb_lightning.runs.precision import default_precision
from ckb_lightning.runs.settings import Resolved, plain_only, refuse_change, resolve


def from_config(
    *configs: StrPath,
    source: Any = None,
    target: Any = None,
    model: Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "Run":
    """The run that ``ckb fit`` would make from the same settings, ready to fit.

    Args:
        configs: Files or shipped names, such as ``"method/recommended"``. Later ones win.
        source: A path or a dataset, or a list of several.
        target: A path or a dataset.
        model: Arguments of the model, over the configs'. They may be objects.
        data: Arguments of the ``PairedDataModule``.
        trainer: Arguments of the Trainer.
        settings: Any other flag, such as ``seed_everything=1`` or ``ckpt_path="last.ckpt"``.
    """
    domains = {k: v for k, v in (("source", source), ("target", target)) if v is not None}
    groups = {"model": model or {}, "data": domains | dict(data or {}), "trainer": trainer or {}}
    objects = {f"{group}.{k}": v for group, values in groups.items() for k, v in values.items()}
    args = [f"--config={config}" for config in configs]
    args += [f"--{key}={value}" for key, value in settings.items() if value is not None]
    return Run(resolve("fit", args, objects=objects))


class Run:
    """What ``from_config`` returns. Each command is a method.

    Attributes:
        model: The module, which also suits a Trainer of your own.
        data: Its ``PairedDataModule``.
        settings: All of them, as in ``config.yaml``.
        trainer: That of the last command.
        folder: Where the fit wrote its files.
        summary: The fit's ``summary.json``.
    """

    trainer: Trainer
    folder: Path

    def __init__(self, settings: Resolved) -> None:
        self._resolved, self._config = settings, settings.config
        if self._config.seed_everything is True:
            self._config.seed_everything = _drawn_seed()
        self._deciding = Deciding(self._config)
        self._previous: AdaptationModule | None = None
        with _checked(), self._seeded():
            arguments = settings.arguments("data")
            if arguments["seed"] is None and self._config.seed_everything is not False:
                arguments["seed"] = self._config.seed_everything
            self.data = PairedDataModule(**arguments)
            self.model = self._model(settings.arguments("model"), settings.checkpoint)
        self._target_labels = self.data.target_labels
        if settings.checkpoint and "data.target_labels" not in settings.given:
            self.data.target_labels = None  # Only a resumed fit takes the checkpoint's.
        self.settings = settings.plain()
        for name in [*OPTIONS["benchmark"], "keep_checkpoints"]:
            self.settings.pop(name, None)
        self.settings.update(format_version=CONFIG_VERSION, ckpt_path=None)
        self.settings["data"] |= self.data.hparams
        for group, values in (("model", self.model.hparams), ("trainer", self._own("trainer"))):
            for name in values.keys() & self.settings[group].keys():
                if values[name] != "custom":  # A config that names a custom backbone keeps it.
                    self.settings[group][name] = values[name]
        self.report: FitReport | None = None
        self.summary: dict[str, Any] = {}
        #: Further callbacks for a fit.
        self.callbacks: list[Callback] = []
        self._finished: list[WandbLogger] = []

    def fit(self) -> "Run":
        """Train, and write the checkpoint, predictions and summary into a new folder."""
        if self.data.target_labels is None:
            self.data.target_labels = self._target_labels
        resume, saved = self._config.ckpt_path, self._resolved.checkpoint or {}
        if resume and "://" not in resume:
            resume = os.path.abspath(os.path.expanduser(resume))
        root = self._resolved.objects.get("trainer.default_root_dir")
        self.folder = folders.new_run_folder(root or self._config.trainer.default_root_dir, resume)
        try:
            if latest := resuming.requeued(self.folder, self.settings, folders.is_first_process()):
                resume, saved = str(latest), read_checkpoint(latest)
            with (
                self._training(self._fit_settings(saved.get("ckb_run", {}))) as trainer,
                ExitStack() as stack,
            ):
                if resume and "://" in resume:  # Lightning would look in a cache, by its name.
                    resume = f"{stack.enter_context(tempfile.TemporaryDirectory())}/last.ckpt"
                    torch.save(saved, resume)
                if folders.is_first_process():
                    with replacing(self.folder / "config.yaml") as path:
                        path.write_text(yaml.safe_dump(self.settings, sort_keys=False), "utf-8")
                for logger in _trackers(trainer):
                    logger.log_hyperparams(self.settings)
                with self._seeded():
                    trainer.fit(self.model, self.data, ckpt_path=resume, weights_only=True)
        except BaseException as error:
            if not (hasattr(self, "trainer") and self.trainer.global_step):
                folders.remove_unused(self.folder)
            if isinstance(error, SIGTERMException):
                raise Stopped(signal.SIGTERM, self.folder / "last.ckpt") from None
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning exits with status 1.
                raise Stopped(signal.SIGINT, self.folder / "last.ckpt") from None
            raise
        self.summary = self.report.summary if self.report else {}
        self._deciding = Deciding({})  # The model has it now.
        return self

    def validate(self) -> Mapping[str, float]:
        """The scores on held-out source rows, and those that need no labels."""
        with self._training(self._scoring_settings()) as trainer:
            return trainer.validate(self.model, self.data)[0]

    def test(
        self, wanted_accuracy: float = 0.9, against: StrPath | None = None
    ) -> Mapping[str, Any]:
        """The scores on the target's labelled rows, and what they prove if they are random.

        From the confidence ``test/threshold``, if any, predictions have the wanted accuracy. With
        another checkpoint, ``against`` holds how the two differ, and no labels are needed.
        """
        if not 0 < wanted_accuracy < 1:
            raise InputError(f"wanted_accuracy is {wanted_accuracy}. Give a share, such as 0.9.")
        if self._resolved.checkpoint and "data.target_labels" in self._resolved.given:
            self._alone()
            if (given := self.data.answers()) and set(given.rows) <= set(self.data.trained_rows()):
                raise InputError(
                    "The model was trained on all of the target_labels, so they cannot test it. "
                    "Label the rows of 'ckb suggest --random true', or leave the file out."
                )
        self._decide()
        found = {}
        if against is not None:
            found["against"] = compare_with(self._alone(), load_model(against), self.data)
            given = self.data.answers()
            if not len(self.data.checked().labelled()) or (
                given and set(given.chosen.values()) == {"disagreement"}
            ):
                return found
        with self._training(self._scoring_settings()) as trainer:
            scores = trainer.test(self.model, self.data, verbose=False)[0]
        return {**scores, **check(self._alone(), self.data, wanted_accuracy), **found}

    def monitor(
        self,
        by: str | None = None,
        period: Period | None = None,
        output: StrPath | None = None,
        append: bool = False,
    ) -> dict[str, Any]:
        """Check the target for drift from that of the fit. The arguments are ``monitor``'s."""
        model, checkpoint = self._alone(), self._resolved.checkpoint
        if model.reference is None and checkpoint:
            rebuild_reference(
                model, checkpoint, plain_only(checkpoint.get("datamodule_hyper_parameters", {}))
            )
        self._decide()
        found = monitor_data(model, self.data, by, period, output, append)
        with self._training(self._scoring_settings()) as trainer:
            for logger in _trackers(trainer):
                tracking.send_batches(
                    logger, found, Path(output).expanduser() / "monitor.html" if output else None
                )
        return found

    def suggest(
        self,
        count: int = 30,
        output: StrPath | None = None,
        random: bool = False,
        against: StrPath | None = None,
    ) -> list[str]:
        """The target's items that are most worth labelling, or a ``random`` sample to check on.

        With ``output``, they are also written there, for someone to fill in. With another
        checkpoint, they are those that show soonest which of the two is better.
        """
        if output is not None:
            self._check_output(output)
            check_not_input(output, against)
        other = None if against is None else load_model(against)
        next_round = not (random or other or "data.target" in self._resolved.given)
        if next_round and os.path.isfile(str(self.data.hparams["target_labels"])):
            self.data.target_labels = self._target_labels  # The new file has those too.
        items = suggest(self._alone(), self.data, count, random, other)
        if output is not None:
            chosen = "random" if random or other else "suggested"
            disputed = other and self.model.task == "classification"
            write_questions(output, items, self.data, "disagreement" if disputed else chosen)
        return items

    def predict(
        self,
        output: StrPath | None = None,
        probabilities: bool | None = None,
        embeddings: bool = False,
        interval: float | None = None,
        heat_maps: StrPath | None = None,
    ) -> PredictionWriter:
        """Write the target's predictions. The result has their ``path`` and ``count``.

        The new folder ``heat_maps`` gets a picture of where the model looks in each image.
        """
        if heat_maps is not None:
            check_wanted(self.model, heat_maps := Path(heat_maps).expanduser(), self.data.target)
        self._check_output(output := Path(output or folders.unused_path(Path("predictions.csv"))))
        radius = None if interval is None else self._radius(interval)
        probabilities = self._config.probabilities if probabilities is None else probabilities
        self._decide()
        writer = PredictionWriter(output, probabilities, embeddings, radius)
        with self._training(self._scoring_settings(writer)) as trainer:
            trainer.predict(self.model, datamodule=self.data, return_predictions=False)
        if heat_maps is not None and trainer.is_global_zero:
            write_heat_maps(self._alone(), self.data.domain("test"), Path(heat_maps))
        return writer

    def checkpoints(self) -> list[Path]:
        """The last one, and the best of any ``ModelCheckpoint``."""
        best = [getattr(c, "best_model_path", "") for c in self.trainer.checkpoint_callbacks]
        return [path for path in [self.folder / "last.ckpt", *map(Path, best)] if path.is_file()]

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """The caller's own generators are left as they were."""
        with ExitStack() as stack:
            if (seed := self._config.seed_everything) is not False:
                stack.enter_context(seeded(seed))
            yield

    def _alone(self) -> AdaptationModule:
        """The model, on its device and with its data, for work outside the Trainer."""
        if not hasattr(self, "trainer"):
            settings: dict[str, Any] = self._scoring_settings() | {"logger": False}
            with _checked():
                self.trainer = Trainer(**settings)
        self.model.use_data(self.data)
        return self.model.to(self.trainer.strategy.root_device)

    def _decide(self) -> None:
        if self._deciding.given:
            self._deciding.apply(self._alone(), self.data)

    def _radius(self, level: float) -> list[float]:
        check_level(level, self.model.task)
        model, given = self._alone(), self.data.answers()
        if given is None or set(given.rows) <= set(self.data.trained_rows()):
            if given is not None:
                warn(
                    "The model was trained on the target_labels, so the ensemble sets the interval."
                )
            return model.radius(level).tolist()
        return conformal_radius(model, self.data, level)

    def _check_output(self, output: StrPath) -> None:
        remembered = (self._resolved.checkpoint or {}).get("datamodule_hyper_parameters", {})
        names = "source", "target", "target_labels"
        kept = (
            settings.get(name) for settings in (self.data.hparams, remembered) for name in names
        )
        paths = [path for value in kept for path in _listed(value)]
        check_not_input(output, self._config.ckpt_path, *self._resolved.files, *paths)

    def _own(self, group: str) -> dict[str, Any]:
        objects = self._resolved.objects.items()
        return plain_only({k.split(".")[1]: v for k, v in objects if k.startswith(f"{group}.")})

    def _model(self, arguments: dict[str, Any], checkpoint: Any) -> AdaptationModule:
        """A checkpoint's model is not changed: what the user gave must agree with it."""
        if (count := arguments.pop("num_classes")) is not None:
            arguments["num_outputs"] = count
        if origin := self._resolved.origin:
            given = self._resolved.given_in("model") - {"num_classes", "num_outputs"}
            changes = {name: arguments[name] for name in given}
            kind = MODULES[origin["ckb"]["task"]]
            model = starting.from_checkpoint(kind, origin, changes)
            own = {n: x for n, x in changes.items() if isinstance(x, torch.nn.Module)}
            with self._seeded():
                self._previous = restore(kind, origin, own) if origin["ckb"]["schema"] else None
            return model
        if not checkpoint:
            if arguments["freeze_backbone"]:  # So that config.yaml repeats the run anywhere.
                arguments["embedding_precision"] = resolved_precision(
                    arguments["embedding_precision"]
                )
            return MODULES[self.data.hparams["task"] or "classification"](**arguments)
        saved = checkpoint["ckb"]["settings"] | {"num_outputs": checkpoint["ckb"]["outputs"]}
        given = self._resolved.given_in("model")
        objects: dict[str, Any] = {}
        for name in {"num_outputs" if name == "num_classes" else name for name in given}:
            value = arguments[name]
            if isinstance(value, torch.nn.Module):
                objects[name], value = value, "custom"
            elif value is None and name in ("losses", "num_outputs"):
                continue
            value = "none" if name == "backbone" and value is None else describe(value)
            if saved.get(name) not in (value, [value]):
                refuse_change(f"model.{name}", value, saved.get(name))
        return restore(MODULES[checkpoint["ckb"]["task"]], checkpoint, objects)

    def _trainer_settings(self) -> dict[str, Any]:
        with _checked():
            settings = self._resolved.arguments("trainer")
        return settings | {"callbacks": _listed(settings["callbacks"])}

    def _scoring_settings(self, *extra: Callback) -> dict[str, Any]:
        settings = self._trainer_settings()
        kept = [c for c in settings["callbacks"] if not isinstance(c, ModelCheckpoint)]
        loggers = [x for x in _listed(settings["logger"]) if x not in self._finished]
        changes = {"logger": loggers == [True] or loggers or False, "enable_checkpointing": False}
        return settings | changes | {"callbacks": [*kept, *extra]}

    def _fit_settings(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """``earlier`` is what a checkpoint knows of the run that this one resumes."""
        config, tracked = self._config, earlier.get("wandb")
        log_model = bool(tracked and tracked["log_model"])
        for logger in _listed(config.trainer.logger):
            if getattr(logger, "class_path", "").endswith("WandbLogger"):
                given, log_model = logger.init_args, logger.init_args.log_model
                given.name = given.name or tracking.run_name(self.model, self.data)
                given.save_dir = str(self.folder) if str(given.save_dir) == "." else given.save_dir
                given.id = given.id or (tracked and tracked["id"])
        settings = self._trainer_settings()
        if settings["logger"] is None and tracked:
            settings["logger"] = resuming.wandb_logger(tracked, self.folder)
        elif settings["logger"] in (None, True):
            settings["logger"] = CSVLogger(self.folder, name="", version="")

        callbacks = settings["callbacks"]
        every = config.save_every_n_steps or earlier.get("save_every_n_steps")
        kinds = tuple(map(type, callbacks))
        if not any(issubclass(kind, ModelCheckpoint) for kind in kinds):
            callbacks += resuming.best_checkpoints(earlier, self.folder)
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = os.path.realpath(self.folder / "checkpoints")
        if settings["enable_checkpointing"] is not False:
            callbacks.append(LastCheckpoint(self.folder / "last.ckpt", every))
        tracks = any(isinstance(logger, WandbLogger) for logger in _listed(settings["logger"]))
        if tracks and LearningRateMonitor not in kinds:
            callbacks.append(LearningRateMonitor("step"))
        self.report = FitReport(self.folder, config.pictures, config.probabilities)
        self.report.previous = self._previous
        callbacks += [
            resuming.SavedTrainerSettings(settings, every, log_model),
            *self.callbacks,
            self._deciding,
            self.report,
        ]
        if settings["enable_progress_bar"] is not False and not any(
            issubclass(k, ProgressBar) for k in kinds
        ):
            callbacks.append(RunProgress())

        if not any(isinstance(plugin, Precision) for plugin in _listed(settings["plugins"])):
            settings["precision"] = settings["precision"] or default_precision(
                settings["accelerator"]
            )
        interval, epoch = settings["val_check_interval"], self.data.hparams["steps_per_epoch"]
        if isinstance(interval, int) and interval > (epoch or interval):
            settings["check_val_every_n_epoch"] = None  # Count the steps across epochs.
        return settings | {"default_root_dir": self.folder}

    @contextmanager
    def _training(self, settings: dict[str, Any]) -> Iterator[Trainer]:
        """Afterwards any W&B run is ended, as the next logger would reuse it."""
        with _checked():
            self.trainer = Trainer(**settings)
        failed = True
        try:
            with _checked(MisconfigurationException), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Experiment logs directory")  # It is a new one.
                yield self.trainer
            failed = False
        finally:
            if trackers := _trackers(self.trainer):
                import wandb

                self._finished += trackers
                wandb.finish(exit_code=int(failed))


def _trackers(trainer: Trainer) -> list[WandbLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]


def _drawn_seed() -> int:
    """Lightning starts the other processes with the first one's environment."""
    if folders.is_first_process() and os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ["PL_GLOBAL_SEED"] = str(int.from_bytes(os.urandom(4)))
    return int(os.environ.get("PL_GLOBAL_SEED", 0))  # A fit then takes the first rank's.


@contextmanager
def _checked(kinds: Any = (ValueError, TypeError, MisconfigurationException)) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"A setting is not valid: {first_line(error)}") from error


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []
