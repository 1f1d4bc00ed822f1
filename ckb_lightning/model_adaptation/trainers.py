"""The Trainer that ``adapt_model`` runs: the user's own, or one from their settings."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar

from ckb_lightning.callbacks.progress import RunProgress
from ckb_lightning.core.errors import InputError

#: The length of a run if neither ``steps`` nor the Trainer gives one.
DEFAULT_STEPS = 400
#: Patterns of Lightning's warnings that a user of ``adapt_model`` need not act on.
_IGNORED_WARNINGS = (
    r".*does not have many workers",
    r".*smaller than the logging interval",
    r".*isinstance\(treespec, LeafSpec\)",
    r"`max_epochs` was not set",
    r"Detected call of `lr_scheduler.step",  # Float16's scaler may skip the first step.
)


def as_trainer(
    trainer: Trainer | Mapping[str, Any] | None, steps: int | None, verbose: bool
) -> tuple[Trainer, int | None]:
    """Return the Trainer, and the steps after which to stop it, or None if its own length holds.

    Raises:
        InputError: If the Trainer has fitted before, or a setting is none of a Trainer's.
    """
    if not isinstance(trainer, Trainer):
        return _new_trainer(dict(trainer or {}), steps, verbose), steps

    if trainer.global_step > 0:
        raise InputError(
            "This Trainer has fitted before, and counts on from there. Pass a new one."
        )
    has_length = trainer.max_steps > 0 or (trainer.max_epochs or 0) > 0
    if steps is None and not has_length:
        steps = DEFAULT_STEPS
    return trainer, steps


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners, tips and routine warnings within the block."""
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings():
            for pattern in _IGNORED_WARNINGS:
                warnings.filterwarnings("ignore", pattern)
            yield
    finally:
        logger.setLevel(level)


def _new_trainer(settings: dict[str, Any], steps: int | None, verbose: bool) -> Trainer:
    """Return a Trainer with the user's settings, which by default writes no file."""
    callbacks = settings.pop("callbacks", None) or []
    callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    defaults = {
        "devices": 1,
        "logger": False,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_model_summary": False,
        "enable_progress_bar": verbose or has_own_bar,
        "log_every_n_steps": 10,
    }
    if steps is not None or "max_epochs" not in settings:
        defaults["max_steps"] = steps or DEFAULT_STEPS

    settings = defaults | settings
    if settings["enable_progress_bar"] and not has_own_bar:
        callbacks.append(RunProgress())
    try:
        return Trainer(callbacks=callbacks, **settings)
    except TypeError as error:
        raise InputError(
            f"The trainer's settings must be a Trainer's arguments: {error}."
        ) from error
