"""The arguments of the Lightning Trainer for each command, made from a run's settings.

A fit's Trainer gets the user's arguments, and beyond those a logger, checkpoints, a progress bar
and a precision. The Trainer of any other command saves nothing.

W&B is Weights & Biases. The helpers named ``_add_*`` change the dict of arguments in place.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.plugins import Precision

from ckb_lightning.callbacks import LastCheckpoint, tracking
from ckb_lightning.callbacks.progress import RunProgress
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.data.module import paired_data
from ckb_lightning.prediction.predictor import as_predictor
from ckb_lightning.runs import resumption
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.loggers import as_list, keep_console_private, wandb_configs
from ckb_lightning.runs.precision import default_precision
from ckb_lightning.runs.resolved_settings import ResolvedSettings
from ckb_lightning.runs.resumption import LogModel, SavedRun, SavedRunSettings

#: The errors with which a constructor in Lightning or another library rejects an argument.
_SETTING_ERRORS = (ValueError, TypeError, MisconfigurationException)


def fit_arguments(
    resolved: ResolvedSettings,
    folder: Path,
    run_name: str,
    earlier_run: SavedRun,
    request: DecisionRequest,
    further_callbacks: Sequence[Callback],
) -> dict[str, Any]:
    """Return the arguments of a fit's Trainer.

    Args:
        resolved: The run's settings.
        folder: The folder in which the fit writes its files.
        run_name: The name of the W&B run, unless the user has named it.
        earlier_run: What a checkpoint remembers of the run that this one resumes, or an empty dict.
        request: The class that the user wants to find, and its threshold or a rate to set it by.
        further_callbacks: Callbacks that must see the final model, such as the report's. They come
            after the user's own and after ``SelectThreshold``.
    """
    _complete_wandb_configs(resolved, folder, run_name, earlier_run)
    log_model = _log_model_setting(resolved, earlier_run)
    arguments = _user_arguments(resolved)
    arguments["default_root_dir"] = folder
    _add_default_logger(arguments, folder, earlier_run)

    every_n_steps = resolved.config.save_every_n_steps or earlier_run.get("save_every_n_steps")
    _add_checkpoint_callbacks(arguments, folder, earlier_run, every_n_steps)

    callbacks = arguments["callbacks"]
    wandb_loggers = tracking.wandb_loggers(as_list(arguments["logger"]))
    if wandb_loggers and not _has_instance(callbacks, LearningRateMonitor):
        callbacks.append(LearningRateMonitor(logging_interval="step"))
    # This callback writes into each checkpoint what a resumed fit reads back as ``earlier_run``.
    # It copies the arguments now, so it stores a precision only if the settings name one.
    callbacks.append(SavedRunSettings(arguments, every_n_steps, log_model, request))
    callbacks.append(SelectThreshold(request))
    callbacks.extend(further_callbacks)
    wants_progress_bar = arguments["enable_progress_bar"] is not False  # The default is None.
    if wants_progress_bar and not _has_instance(callbacks, ProgressBar):
        callbacks.append(RunProgress())

    has_precision_plugin = _has_instance(as_list(arguments["plugins"]), Precision)
    if not has_precision_plugin and not arguments["precision"]:
        # The default is mixed precision on a CUDA GPU, and float32 elsewhere.
        arguments["precision"] = default_precision(arguments["accelerator"])
    return arguments


def scoring_arguments(
    resolved: ResolvedSettings, finished_loggers: Sequence[Logger]
) -> dict[str, Any]:
    """Return the arguments of a Trainer that saves nothing, and logs only where it is told to.

    Args:
        resolved: The run's settings.
        finished_loggers: Loggers to leave out, as an earlier command has ended their W&B runs.
    """
    arguments = _user_arguments(resolved)
    arguments["enable_checkpointing"] = False
    arguments["callbacks"] = [
        callback for callback in arguments["callbacks"] if not isinstance(callback, ModelCheckpoint)
    ]

    loggers = [logger for logger in as_list(arguments["logger"]) if logger not in finished_loggers]
    if not loggers:
        arguments["logger"] = False
    elif loggers == [True]:  # The user has asked for Lightning's default logger.
        arguments["logger"] = True
    else:
        arguments["logger"] = loggers
    return arguments


def allow_long_validation_interval(arguments: dict[str, Any], steps_per_epoch: int | None) -> None:
    """Change a Trainer's arguments so that ``val_check_interval`` may be longer than an epoch.

    With no ``check_val_every_n_epoch``, Lightning counts the interval's steps across epochs.
    """
    interval = arguments["val_check_interval"]
    if isinstance(interval, int) and steps_per_epoch and interval > steps_per_epoch:
        arguments["check_val_every_n_epoch"] = None


@contextmanager
def as_input_errors(
    error_types: type[Exception] | tuple[type[Exception], ...] = _SETTING_ERRORS,
) -> Iterator[None]:
    """Turn the errors that a bad setting causes in another library into an ``InputError``."""
    try:
        yield
    except InputError:  # It is a ValueError too, and has its own message.
        raise
    except error_types as error:
        raise InputError(f"A setting is not valid: {first_line(error)}") from error


class SelectThreshold(Callback):
    """A callback that gives the fitted model the positive class and threshold that were requested.

    The request is checked as the fit starts, so that a mistake costs no training. A threshold for a
    wanted rate, such as a recall, can only be chosen at the end.
    """

    def __init__(self, request: DecisionRequest) -> None:
        self.request = request

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.request.apply(as_predictor(module))  # With no data, a wanted rate is only checked.

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        data = paired_data(trainer)
        if data is None:  # The fit has no PairedDataModule to choose a threshold on.
            return
        module = module.to(trainer.strategy.root_device)  # Lightning has moved it to the CPU.
        self.request.apply_after_fit(as_predictor(module), data)  # If it fails, it only warns.


def _user_arguments(resolved: ResolvedSettings) -> dict[str, Any]:
    """Return the Trainer's arguments as the user gave them, with the callbacks in a new list."""
    with as_input_errors():
        arguments = resolved.instantiate_arguments("trainer")
    arguments["callbacks"] = as_list(arguments["callbacks"])
    keep_console_private(as_list(arguments["logger"]))
    return arguments


def _complete_wandb_configs(
    resolved: ResolvedSettings, folder: Path, run_name: str, earlier_run: SavedRun
) -> None:
    """Give the config's W&B loggers a name, a folder and an earlier run's id, unless they have one.

    This changes the config in place, before the loggers are built from it.
    """
    earlier_wandb = earlier_run.get("wandb")
    earlier_id = earlier_wandb["id"] if earlier_wandb else None
    for logger_config in wandb_configs(resolved.config.trainer.logger):
        init_args = logger_config.init_args
        init_args.name = init_args.name or run_name
        init_args.id = init_args.id or earlier_id
        if str(init_args.save_dir) == ".":  # That is the logger's default.
            # W&B's service reads a relative path from the folder in which it was started.
            init_args.save_dir = str(folder.absolute())


def _log_model_setting(resolved: ResolvedSettings, earlier_run: SavedRun) -> LogModel:
    """Return whether W&B uploads checkpoints, by the config's logger or else the earlier run's."""
    logger_configs = wandb_configs(resolved.config.trainer.logger)
    if logger_configs:
        return logger_configs[-1].init_args.log_model
    earlier_wandb = earlier_run.get("wandb")
    if earlier_wandb:
        return earlier_wandb["log_model"]
    return False


def _add_default_logger(arguments: dict[str, Any], folder: Path, earlier_run: SavedRun) -> None:
    """Continue an earlier run's W&B logging, or else log to CSV, unless the user has chosen."""
    earlier_wandb = earlier_run.get("wandb")
    if arguments["logger"] is None and earlier_wandb:
        arguments["logger"] = resumption.rebuild_wandb_logger(earlier_wandb, folder)
        keep_console_private(as_list(arguments["logger"]))
    elif arguments["logger"] in (None, True):
        arguments["logger"] = CSVLogger(folder, name="", version="")  # It makes no subfolder.


def _add_checkpoint_callbacks(
    arguments: dict[str, Any], folder: Path, earlier_run: SavedRun, every_n_steps: int | None
) -> None:
    """Add the callback that saves ``last.ckpt``, and have any ``ModelCheckpoint`` write nearby.

    If the user gave no ``ModelCheckpoint``, those of the earlier run are rebuilt. Any that has no
    ``dirpath`` writes in ``folder``. With ``enable_checkpointing`` off, there is no ``last.ckpt``.
    """
    callbacks = arguments["callbacks"]
    if not _has_instance(callbacks, ModelCheckpoint):
        callbacks.extend(resumption.rebuild_best_checkpoint_callbacks(earlier_run, folder))

    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            # The callback's constructor resolves a dirpath in the same way.
            callback.dirpath = os.path.realpath(folder / "checkpoints")

    if arguments["enable_checkpointing"] is not False:
        callbacks.append(LastCheckpoint(folder / "last.ckpt", every_n_steps))


def _has_instance(objects: Sequence[object], cls: type) -> bool:
    return any(isinstance(candidate, cls) for candidate in objects)
