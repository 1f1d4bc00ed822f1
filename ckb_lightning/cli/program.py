"""``ckb fit``, ``validate``, ``test`` and ``predict``, on LightningCLI."""

import os
from argparse import ArgumentError
from pathlib import Path
from typing import Any

import yaml
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger, WandbLogger

from ckb_lightning.callbacks import FitReport, LastCheckpoint, PredictionWriter
from ckb_lightning.callbacks.progress import RunProgress
from ckb_lightning.cli import restore, runs
from ckb_lightning.cli.console import quieten_lightning
from ckb_lightning.cli.parser import add_settings, complete, parse_error
from ckb_lightning.cli.request import CONFIG_VERSION
from ckb_lightning.data import PairedDataModule
from ckb_lightning.errors import InputError, first_line
from ckb_lightning.files import check_not_input, replacing
from ckb_lightning.modules import MODULES


def run(args: list[str]) -> None:
    program = Program(args)
    if program.report is not None and program.report.summary:
        print(runs.summary_text(program.report.summary, program.folder, program.checkpoints()))


class Program(LightningCLI):
    """Parses ``args``, which start with the subcommand, and runs it."""

    def __init__(self, args: list[str]) -> None:
        quieten_lightning()
        self.command = args[0]
        self.report: FitReport | None = None
        self.request, self.checkpoint, task = complete(args[0], args[1:])
        self.module = MODULES[task]
        self.loggers: list[Any] = []
        failed = True
        try:
            super().__init__(
                self.module,
                PairedDataModule,
                save_config_callback=None,
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_kwargs={"prog": "ckb", "exit_on_error": False, self.command: {}},
                args=[self.command, *self.request.args],
            )
            failed = False
        except ArgumentError as error:
            raise parse_error(error, self.request, self._parser(self.command)) from error
        except MisconfigurationException as error:
            raise InputError(f"{first_line(error)} Check the --trainer settings.") from error
        finally:
            self._close(failed)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        hidden = {"verbose", "weights_only", "return_predictions", "ckpt_path"}
        return {self.command: LightningCLI.subcommands()[self.command] | hidden}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return super().init_parser(**kwargs | {"exit_on_error": False, "allow_abbrev": False})

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_settings(parser, self.module, self.command)

    def _parse_ckpt_path(self) -> None:
        """Lightning's own would override the flags, and import classes that the file names."""

    def instantiate_classes(self) -> None:
        config, request = self.config[self.command], self.request
        config.ckpt_path = request.given.get("ckpt_path")
        for key in request.cleared:
            config[key] = -1 if key.endswith("steps") else None
        if self.command == "fit":
            self.folder = runs.new_run_folder(config.trainer.default_root_dir, config.ckpt_path)
        self.saved = yaml.safe_load(self._parser(self.command).dump(config, skip_none=False))
        self._place_logs(config)
        try:
            build = getattr(self.parser, "instantiate", None) or self.parser.instantiate_classes
            self.config_init = build(self.config)
            settings = self.config_init[self.command]
            self._build(vars(settings.model), vars(settings.data))
            self.trainer = self._trainer(vars(settings.trainer), config)
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"A setting is not valid: {first_line(error)}") from error

    def fit(self, **_: Any) -> None:
        self.saved |= {"format_version": CONFIG_VERSION, "ckpt_path": None}
        self.saved["data"] |= self.datamodule.hparams
        if runs.is_first_process():
            with replacing(self.folder / "config.yaml") as path:
                path.write_text(yaml.safe_dump(self.saved, sort_keys=False), encoding="utf-8")
        for logger in self.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_hyperparams(self.saved)
        resume = self.request.given.get("ckpt_path")
        resume = resume and os.path.abspath(os.path.expanduser(resume))
        self.trainer.fit(self.model, self.datamodule, ckpt_path=resume, weights_only=True)

    def predict(self, **_: Any) -> None:
        self.trainer.predict(self.model, datamodule=self.datamodule, return_predictions=False)
        if self.trainer.is_global_zero:
            print(f"Wrote {self.writer.count:,} predictions to {self.output}")

    def checkpoints(self) -> list[Path]:
        chosen = [
            c.best_model_path
            for c in self.trainer.checkpoint_callbacks
            if isinstance(c, ModelCheckpoint)
        ]
        return [path for path in [self.folder / "last.ckpt", *map(Path, chosen)] if path.is_file()]

    def _build(self, model: dict[str, Any], data: dict[str, Any]) -> None:
        if self.checkpoint is None:
            self.model = self.module(**model)
        else:
            given = {name: model[name] for name in self.request.group("model")}
            self.model = restore.restore_model(self.module, self.checkpoint, given)
            self.saved["model"] |= restore.as_config(self.model.hparams, self.saved["model"])
            if resuming := self.command == "fit":
                self.saved["seed_everything"] = restore.seed(self.checkpoint, self.request.given)
            data = restore.data_settings(
                self.checkpoint, data, self.request.group("data"), resuming
            )
        self.datamodule = PairedDataModule(**data)

    def _place_logs(self, config: Any) -> None:
        """Logs go into the run's folder unless they were given a place. Only a fit is logged."""
        loggers = config.trainer.logger
        for logger in loggers if isinstance(loggers, list) else [loggers]:
            is_wandb = getattr(logger, "class_path", "").endswith("WandbLogger")
            if is_wandb and self.command == "fit" and str(logger.init_args.save_dir) == ".":
                logger.init_args.save_dir = str(self.folder)

    def _trainer(self, settings: dict[str, Any], config: Any) -> Trainer:
        callbacks = settings["callbacks"] or []
        callbacks = list(callbacks) if isinstance(callbacks, list) else [callbacks]
        if self.command == "fit":
            callbacks += self._prepare_fit(settings, config)
        else:
            settings |= {"logger": settings["logger"] or False, "enable_checkpointing": False}
            callbacks = [c for c in callbacks if not isinstance(c, ModelCheckpoint)]
        if self.command == "predict":
            self.output = Path(config.output or runs.unused_path(Path("predictions.csv")))
            data = self.datamodule.hparams
            check_not_input(self.output, config.ckpt_path, data["source"], data["target"])
            self.writer = PredictionWriter(self.output, config.probabilities, config.embeddings)
            callbacks.append(self.writer)
        settings["callbacks"] = callbacks
        trainer = Trainer(**settings)
        self.loggers = trainer.loggers
        for logger in self.loggers:  # Lightning always passes this, and W&B warns that it is gone.
            if isinstance(logger, WandbLogger) and not logger._wandb_init.get("anonymous"):
                logger._wandb_init.pop("anonymous", None)
        return trainer

    def _prepare_fit(self, settings: dict[str, Any], config: Any) -> list[Any]:
        """Complete the Trainer's ``settings``, and return the callbacks of a fit."""
        if self.checkpoint is not None:
            stored = restore.trainer_settings(self.checkpoint, self.request.group("trainer"))
            settings |= stored
            self.saved["trainer"] |= stored
        if (settings["max_epochs"], settings["max_steps"], settings["max_time"]) == (
            None,
            -1,
            None,
        ):
            settings["max_epochs"] = self.saved["trainer"]["max_epochs"] = 150
        self.report = FitReport(self.folder, config.pictures)
        callbacks: list[Any] = [restore.SavedTrainerSettings(settings), self.report]
        if settings["enable_checkpointing"] is not False:
            callbacks.insert(
                0, LastCheckpoint(self.folder / "last.ckpt", config.save_every_n_steps)
            )
        settings["precision"] = settings["precision"] or runs.default_precision(
            settings["accelerator"]
        )
        settings["default_root_dir"] = self.folder
        given = settings["callbacks"]
        given = given if isinstance(given, list) else [given]
        has_bar = any(isinstance(callback, ProgressBar) for callback in given)
        if settings["enable_progress_bar"] is not False and not has_bar:
            callbacks.append(RunProgress())
        for callback in given:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = os.path.realpath(self.folder / "checkpoints")
        if settings["logger"] in (None, True):
            settings["logger"] = CSVLogger(self.folder, name="", version="")
        return callbacks

    def _close(self, failed: bool) -> None:
        """End any W&B run, which the next logger would reuse. Remove a run that never began."""
        for logger in self.loggers:
            if isinstance(logger, WandbLogger) and logger._experiment is not None:
                logger.experiment.finish(exit_code=int(failed))
        began = hasattr(self, "trainer") and self.trainer.global_step
        if failed and not began and hasattr(self, "folder") and runs.is_first_process():
            runs.remove_unused(self.folder)
