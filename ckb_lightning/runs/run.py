"""A model, its data and its Trainer, made from settings."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import Callback, Trainer, seed_everything
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ckb_lightning.advice.checking import check, conformal_radius
from ckb_lightning.advice.suggesting import suggest, write_questions
from ckb_lightning.callbacks import FitReport, LastCheckpoint, PredictionWriter
from ckb_lightning.callbacks.progress import RunProgress
from ckb_lightning.data import PairedDataModule
from ckb_lightning.descriptions import describe
from ckb_lightning.errors import InputError, Stopped, first_line, warn
from ckb_lightning.files import StrPath, check_not_input, replacing
from ckb_lightning.modules import MODULES, AdaptationModule, starting
from ckb_lightning.modules.checkpoints import read_checkpoint, saved_settings
from ckb_lightning.modules.tasks import check_level
from ckb_lightning.runs import folders
from ckb_lightning.runs.request import CONFIG_VERSION
from ckb_lightning.runs.resuming import SavedTrainerSettings, requeued, take_up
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
        if self._config.seed_everything is not False:
            drawn = self._config.seed_everything is True
            seed = torch.seed() % 2**32 if drawn else self._config.seed_everything
            self._config.seed_everything = seed_everything(seed, workers=True, verbose=False)
        with _checked():
            self.data = PairedDataModule(**settings.arguments("data"))
            self.model = self._model(settings.arguments("model"), settings.checkpoint)
        self.settings = settings.plain()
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

    def fit(self) -> "Run":
        """Train, and write the checkpoint, predictions and summary into a new folder."""
        resume = self._config.ckpt_path
        if resume and "://" not in resume:
            resume = os.path.abspath(os.path.expanduser(resume))
        root = self._resolved.objects.get("trainer.default_root_dir")
        self.folder = folders.new_run_folder(root or self._config.trainer.default_root_dir, resume)
        saved = self._resolved.checkpoint or {}
        try:
            if latest := requeued(self.folder, self.settings, folders.is_first_process()):
                resume, saved = str(latest), read_checkpoint(latest)
            with self._training(self._fit_settings(saved.get("ckb_run", {}))) as trainer:
                if folders.is_first_process():
                    with replacing(self.folder / "config.yaml") as path:
                        path.write_text(yaml.safe_dump(self.settings, sort_keys=False), "utf-8")
                for logger in trainer.loggers:
                    if isinstance(logger, WandbLogger):
                        logger.log_hyperparams(self.settings)
                if self._config.seed_everything is not False:  # Whatever was drawn since.
                    seed_everything(self._config.seed_everything, workers=True, verbose=False)
                trainer.fit(self.model, self.data, ckpt_path=resume, weights_only=True)
        except SIGTERMException:
            raise Stopped(self.folder / "last.ckpt") from None
        except BaseException:
            if not (hasattr(self, "trainer") and self.trainer.global_step):
                folders.remove_unused(self.folder)
            raise
        self.summary = self.report.summary if self.report else {}
        return self

    def validate(self) -> Mapping[str, float]:
        """The scores on held-out source rows, and those that need no labels."""
        with self._training(self._scoring_settings()) as trainer:
            return trainer.validate(self.model, self.data)[0]

    def test(self, wanted_accuracy: float = 0.9) -> Mapping[str, float]:
        """The scores on the target's labelled rows, and what they prove if they are random.

        From the confidence ``test/threshold``, if any, predictions have the wanted accuracy.
        """
        if not 0 < wanted_accuracy < 1:
            raise InputError(f"wanted_accuracy is {wanted_accuracy}. Give a share, such as 0.9.")
        with self._training(self._scoring_settings()) as trainer:
            scores = trainer.test(self.model, self.data)[0]
        return {**scores, **check(self._alone(), self.data, wanted_accuracy)}

    def suggest(
        self, count: int = 30, output: StrPath | None = None, random: bool = False
    ) -> list[str]:
        """The target's items that are most worth labelling, or a ``random`` sample to check on.

        With ``output``, they are also written there, for someone to fill in.
        """
        if output is not None:
            self._check_output(output)
        items = suggest(self._alone(), self.data, count, random)
        if output is not None:
            write_questions(output, items, self.data.schema, random)
        return items

    def predict(
        self,
        output: StrPath | None = None,
        probabilities: bool = False,
        embeddings: bool = False,
        interval: float | None = None,
    ) -> PredictionWriter:
        """Write the target's predictions. The result has their ``path`` and ``count``."""
        self._check_output(output := Path(output or folders.unused_path(Path("predictions.csv"))))
        radius = None if interval is None else self._radius(interval)
        writer = PredictionWriter(output, probabilities, embeddings, radius)
        with self._training(self._scoring_settings(writer)) as trainer:
            trainer.predict(self.model, datamodule=self.data, return_predictions=False)
        return writer

    def checkpoints(self) -> list[Path]:
        """The last one, and the best of any ``ModelCheckpoint``."""
        best = [getattr(c, "best_model_path", "") for c in self.trainer.checkpoint_callbacks]
        return [path for path in [self.folder / "last.ckpt", *map(Path, best)] if path.is_file()]

    def _alone(self) -> AdaptationModule:
        """The model, on its device and with its data, for work outside the Trainer."""
        if not hasattr(self, "trainer"):
            settings: dict[str, Any] = self._scoring_settings() | {"logger": False}
            with _checked():
                self.trainer = Trainer(**settings)
        self.data.serve(self.model.needs())
        return self.model.to(self.trainer.strategy.root_device)

    def _radius(self, level: float) -> list[float]:
        check_level(level, self.model.task)
        model, given = self._alone(), self.data.answers()
        if given is None or set(given.rows) <= set(self.data.trained_rows()):
            if given is not None:
                warn("The model was trained on the target_labels, so the panel sets the interval.")
            return model.radius(level).tolist()
        return conformal_radius(model, self.data, level)

    def _check_output(self, output: StrPath) -> None:
        remembered = (self._resolved.checkpoint or {}).get("datamodule_hyper_parameters", {})
        names = "source", "target", "target_labels"
        kept = (
            settings.get(name) for settings in (self.data.hparams, remembered) for name in names
        )
        paths = [path for value in kept for path in _listed(value)]
        check_not_input(output, self._config.ckpt_path, *self._resolved.request.files, *paths)

    def _own(self, group: str) -> dict[str, Any]:
        objects = self._resolved.objects.items()
        return plain_only({k.split(".")[1]: v for k, v in objects if k.startswith(f"{group}.")})

    def _model(self, arguments: dict[str, Any], checkpoint: Any) -> AdaptationModule:
        """A checkpoint's model is not changed: what the user gave must agree with it."""
        count = arguments.pop("num_classes")
        arguments["num_outputs"] = arguments["num_outputs"] if count is None else count
        if (origin := self._resolved.origin) is not None:
            given = self._resolved.request.group("model") - {"num_classes", "num_outputs"}
            changes = {name: arguments[name] for name in given}
            return starting.from_checkpoint(MODULES[origin["ckb"]["task"]], origin, changes)
        if checkpoint is None:
            return MODULES[self.data.hparams["task"] or "classification"](**arguments)
        saved = saved_settings(checkpoint) | {"num_outputs": checkpoint["ckb"]["outputs"]}
        given = self._resolved.request.group("model")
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
        return MODULES[checkpoint["ckb"]["task"]].from_saved(checkpoint, **objects)

    def _trainer_settings(self) -> dict[str, Any]:
        with _checked():
            settings = self._resolved.arguments("trainer")
        return settings | {"callbacks": _listed(settings["callbacks"])}

    def _scoring_settings(self, *extra: Callback) -> dict[str, Any]:
        settings = self._trainer_settings()
        kept = [c for c in settings["callbacks"] if not isinstance(c, ModelCheckpoint)]
        changes = {"logger": settings["logger"] or False, "enable_checkpointing": False}
        return settings | changes | {"callbacks": [*kept, *extra]}

    def _fit_settings(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        for logger in _listed(self._config.trainer.logger):
            is_wandb = getattr(logger, "class_path", "").endswith("WandbLogger")
            if is_wandb and str(logger.init_args.save_dir) == ".":
                logger.init_args.save_dir = str(self.folder)
        settings, config = self._trainer_settings(), self._config
        take_up(earlier, settings, self.folder)
        every = config.save_every_n_steps or earlier.get("save_every_n_steps")
        callbacks, self.report = settings["callbacks"], FitReport(self.folder, config.pictures)
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = os.path.realpath(self.folder / "checkpoints")
        if settings["enable_checkpointing"] is not False:
            callbacks.append(LastCheckpoint(self.folder / "last.ckpt", every))
        callbacks += [SavedTrainerSettings(settings, every), *self.callbacks, self.report]
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if settings["enable_progress_bar"] is not False and not has_bar:
            callbacks.append(RunProgress())
        if settings["logger"] in (None, True):
            settings["logger"] = CSVLogger(self.folder, name="", version="")
        precision = settings["precision"] or default_precision(settings["accelerator"])
        return settings | {"precision": precision, "default_root_dir": self.folder}

    @contextmanager
    def _training(self, settings: dict[str, Any]) -> Iterator[Trainer]:
        """Afterwards any W&B run is ended, as the next logger would reuse it."""
        with _checked():
            self.trainer = Trainer(**settings)
        trackers = [logger for logger in self.trainer.loggers if isinstance(logger, WandbLogger)]
        for logger in trackers:  # Lightning always passes this, and W&B warns that it is gone.
            if not logger._wandb_init.get("anonymous"):
                logger._wandb_init.pop("anonymous", None)
        failed = True
        try:
            with _checked(MisconfigurationException), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Experiment logs directory")  # It is a new one.
                yield self.trainer
            failed = False
        finally:
            for logger in (logger for logger in trackers if logger._experiment is not None):
                logger.experiment.finish(exit_code=int(failed))


def default_precision(accelerator: Any) -> str:
    """Mixed precision on a CUDA GPU, and float32 elsewhere."""
    if accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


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
