"""Making a run's loggers, and ending them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch.loggers import Logger

from ckb_lightning.callbacks import tracking
from ckb_lightning.runs.options import complaint
from ckb_lightning.storage.files import StrPath


def listed(value: Any) -> list[Any]:
    """Return a Trainer's setting that may be None, one object or several as a list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []


def wandb_settings(logger_setting: Any) -> list[Any]:
    """Return the W&B loggers among a parsed ``trainer.logger``, before they are built."""
    loggers = listed(logger_setting)
    return [x for x in loggers if getattr(x, "class_path", "").endswith("WandbLogger")]


def keep_console_private(logger_setting: Any) -> None:
    """Stop W&B from uploading what is printed, as a warning may quote a cell."""
    for logger in wandb_settings(logger_setting):
        extra = dict(logger.get("dict_kwargs") or {})
        extra["settings"] = {"console": "off"} | dict(extra.get("settings") or {})
        logger["dict_kwargs"] = extra


def build_loggers(setting: Any) -> list[Logger]:
    """Return the loggers that a config's ``trainer.logger`` describes as plain data."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--logger", type=Logger | list[Logger])
    try:
        parsed = parser.parse_object({"logger": setting})
    except ArgumentError as error:
        raise complaint(error) from error
    keep_console_private(parsed.logger)
    return listed(parser.instantiate(parsed).logger)


@contextmanager
def ending_wandb(loggers: Sequence[Logger]) -> Iterator[None]:
    """End any W&B run after the block, as the next logger would reuse it."""
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        if tracking.trackers(loggers):
            import wandb

            wandb.finish(exit_code=int(has_failed))


def log_test(loggers: Sequence[Logger], result: Mapping[str, Any]) -> None:
    scores = {name: value for name, value in result.items() if name.startswith("test/")}
    with ending_wandb(loggers):
        for logger in loggers:
            logger.log_metrics(scores, 0)
            logger.finalize("success")


def log_monitoring(
    loggers: Sequence[Logger], result: Mapping[str, Any], output: StrPath | None, log_report: bool
) -> None:
    page = None if output is None else Path(output).expanduser() / "monitor.html"
    with ending_wandb(loggers):
        for logger in tracking.trackers(loggers):
            tracking.send_batches(logger, result, page, log_report)
