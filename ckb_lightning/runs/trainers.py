"""The Trainer of each command, from a run's settings."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import Precision

from ckb_lightning.callbacks import LastCheckpoint, tracking
from ckb_lightning.callbacks.progress import RunProgress
from ckb_lightning.core.errors import InputError, first_line
from ckb_lightning.data.module import paired_data
from ckb_lightning.prediction.predictor import as_predictor
from ckb_lightning.runs import resumption
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.loggers import keep_console_private, listed, wandb_settings
from ckb_lightning.runs.precision import default_precision
from ckb_lightning.runs.settings import Resolved


@contextmanager
def as_input_errors(
    kinds: Any = (ValueError, TypeError, MisconfigurationException),
) -> Iterator[None]:
    """Turn the errors that a bad setting causes in another library into an ``InputError``."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"A setting is not valid: {first_line(error)}") from error


class SelectThreshold(Callback):
    """Checks a ``DecisionRequest`` before a fit, and carries it out afterwards."""

    def __init__(self, request: DecisionRequest) -> None:
        self.request = request

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.request.apply(as_predictor(module))

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if (data := paired_data(trainer)) is not None:
            self.request.apply_after_fit(
                as_predictor(module.to(trainer.strategy.root_device)), data
            )


def trainer_settings(resolved: Resolved) -> dict[str, Any]:
    """Return the Trainer's arguments as the user gave them, with the callbacks as a list."""
    keep_console_private(resolved.config.trainer.logger)
    with as_input_errors():
        settings = resolved.arguments("trainer")
    return settings | {"callbacks": listed(settings["callbacks"])}


def scoring_settings(resolved: Resolved, finished_loggers: list[Any]) -> dict[str, Any]:
    """Return the arguments of a Trainer that saves nothing, and logs only where it is told to."""
    settings = trainer_settings(resolved)
    callbacks = [x for x in settings["callbacks"] if not isinstance(x, ModelCheckpoint)]
    loggers = [x for x in listed(settings["logger"]) if x not in finished_loggers]
    logger = True if loggers == [True] else loggers or False
    return settings | {"callbacks": callbacks, "logger": logger, "enable_checkpointing": False}


def fit_settings(
    resolved: Resolved,
    folder: Path,
    run_name: str,
    earlier: Mapping[str, Any],
    request: DecisionRequest,
    further_callbacks: list[Callback],
) -> dict[str, Any]:
    """Return the arguments of a fit's Trainer.

    Args:
        resolved: The run's settings.
        folder: The run's.
        run_name: What W&B calls it, unless the user has named it.
        earlier: What a checkpoint knows of the run that this one resumes.
        request: What is asked of the decision rule.
        further_callbacks: They come after those that may change the model.
    """
    tracked = earlier.get("wandb")
    log_model = bool(tracked and tracked["log_model"])
    for logger in wandb_settings(resolved.config.trainer.logger):
        arguments = logger.init_args
        log_model = arguments.log_model
        arguments.name = arguments.name or run_name
        arguments.id = arguments.id or (tracked and tracked["id"])
        if str(arguments.save_dir) == ".":
            arguments.save_dir = str(folder)
    settings = trainer_settings(resolved)
    settings["default_root_dir"] = folder
    if settings["logger"] is None and tracked:
        settings["logger"] = resumption.wandb_logger(tracked, folder)
    elif settings["logger"] in (None, True):
        settings["logger"] = CSVLogger(folder, name="", version="")

    every_n_steps = resolved.config.save_every_n_steps or earlier.get("save_every_n_steps")
    callbacks = settings["callbacks"]
    _add_checkpoints(settings, folder, earlier, every_n_steps)
    is_tracked = tracking.trackers(listed(settings["logger"]))
    if is_tracked and not _has(callbacks, LearningRateMonitor):
        callbacks.append(LearningRateMonitor("step"))
    callbacks.append(resumption.SavedRunSettings(settings, every_n_steps, log_model, request))
    callbacks += [SelectThreshold(request), *further_callbacks]
    if settings["enable_progress_bar"] is not False and not _has(callbacks, ProgressBar):
        callbacks.append(RunProgress())

    if not _has(listed(settings["plugins"]), Precision) and not settings["precision"]:
        settings["precision"] = default_precision(settings["accelerator"])
    return settings


def count_steps_across_epochs(settings: dict[str, Any], steps_per_epoch: int | None) -> None:
    """Allow a ``val_check_interval`` that is longer than an epoch."""
    interval = settings["val_check_interval"]
    if isinstance(interval, int) and steps_per_epoch and interval > steps_per_epoch:
        settings["check_val_every_n_epoch"] = None


def _add_checkpoints(
    settings: dict[str, Any], folder: Path, earlier: Mapping[str, Any], every_n_steps: int | None
) -> None:
    callbacks = settings["callbacks"]
    if not _has(callbacks, ModelCheckpoint):
        callbacks += resumption.best_checkpoints(earlier, folder)
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = os.path.realpath(folder / "checkpoints")
    if settings["enable_checkpointing"] is not False:
        callbacks.append(LastCheckpoint(folder / "last.ckpt", every_n_steps))


def _has(objects: list[Any], kind: type) -> bool:
    return any(isinstance(x, kind) for x in objects)
