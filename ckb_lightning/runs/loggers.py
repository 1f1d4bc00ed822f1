"""Building a command's loggers from settings, sending results to them, and ending their W&B runs.

W&B is Weights & Biases. In a parsed ``trainer.logger``, each logger is still a ``class_path`` with
arguments.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace
from lightning.pytorch.loggers import Logger

from ckb_lightning.callbacks import tracking
from ckb_lightning.data.settings import SETTINGS_OF_CELLS
from ckb_lightning.runs.setting_errors import parser_error
from ckb_lightning.storage.files import StrPath


def build_loggers(description: object) -> list[Logger]:
    """Return the loggers that a config's ``trainer.logger`` describes, with no Trainer.

    Args:
        description: The setting as YAML gives it: a class path, a dict with a ``class_path``, or a
            list of those.

    Raises:
        InputError: If it does not describe loggers.
    """
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--logger", type=Logger | list[Logger])
    try:
        parsed = parser.parse_object({"logger": description})
    except ArgumentError as error:
        raise parser_error(error) from error
    loggers = as_list(parser.instantiate(parsed).logger)
    keep_console_private(loggers)
    return loggers


def log_test(loggers: Sequence[Logger], result: Mapping[str, Any]) -> None:
    """Send the scores in the result of ``ckb test`` to every logger, and end the loggers' runs."""
    scores = {name: value for name, value in result.items() if name.startswith("test/")}
    with ending_wandb(loggers):
        for logger in loggers:
            logger.log_metrics(scores, step=0)  # A test has no steps, and logs once.
            logger.finalize("success")


def log_monitoring(
    loggers: Sequence[Logger], result: Mapping[str, Any], output: StrPath | None, log_report: bool
) -> None:
    """Send the result of ``ckb monitor`` to any W&B loggers, and end their run.

    Args:
        loggers: Loggers of any kind. Only those of W&B are used.
        result: The content of ``monitor.json``.
        output: The folder that holds ``monitor.html``, or None if that page was not written.
        log_report: Whether to send the page too. It shows rows of the data.
    """
    page = None
    if output is not None:
        page = Path(output).expanduser() / "monitor.html"
    with ending_wandb(loggers):
        for logger in tracking.wandb_loggers(loggers):
            tracking.send_monitoring(logger, result, page, log_report)


@contextmanager
def ending_wandb(loggers: Sequence[Logger]) -> Iterator[None]:
    """End the loggers' W&B run after the block, as the next W&B logger would otherwise reuse it.

    The run is marked as failed if the block raises an exception.
    """
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        if tracking.wandb_loggers(loggers):
            import wandb

            wandb.finish(exit_code=exit_code)


def keep_console_private(loggers: Sequence[Logger]) -> None:
    """Stop W&B from uploading what is printed or typed, where that may quote a cell of the data.

    A warning may quote any cell, and a command line may hold ``filter_values``. This changes the
    loggers in place, and has no effect on a run that has started. The user's own settings stay.
    """
    private_settings: dict[str, object] = {"console": "off"}
    command_line = " ".join(sys.argv)
    if any(name in command_line for name in SETTINGS_OF_CELLS):
        private_settings["x_disable_meta"] = True  # W&B's metadata includes the command line.

    for logger in tracking.wandb_loggers(loggers):
        init_arguments = logger._wandb_init  # The logger passes these to ``wandb.init``.
        user_settings = init_arguments.get("settings") or {}
        if not isinstance(user_settings, Mapping):  # It is a ``wandb.Settings``.
            given_names = user_settings.model_fields_set
            user_settings = {name: getattr(user_settings, name) for name in given_names}
        init_arguments["settings"] = private_settings | dict(user_settings)


def wandb_configs(logger_setting: object) -> list[Namespace]:
    """Return the entries of a parsed ``trainer.logger`` from which W&B loggers will be built."""
    configs = []
    for logger_config in as_list(logger_setting):
        class_path = getattr(logger_config, "class_path", "")
        if class_path.endswith("WandbLogger"):
            configs.append(logger_config)
    return configs


def as_list(setting: object) -> list[Any]:
    """Return as a list a Trainer's setting that may be None or False, one object, or several.

    None and False give an empty list. True counts as one object.
    """
    if isinstance(setting, list | tuple):
        return list(setting)
    if setting:
        return [setting]
    return []
