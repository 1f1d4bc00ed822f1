"""The ``config.yaml`` that a fit leaves in its folder, from which the fit can be repeated."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.loggers import Logger

from ckb_lightning.callbacks import tracking
from ckb_lightning.data.module import PairedDataModule
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.prediction.checkpoints import plain_only
from ckb_lightning.runs.folders import is_first_process
from ckb_lightning.runs.parser import BENCHMARK_FLAGS
from ckb_lightning.runs.resolved_settings import ResolvedSettings
from ckb_lightning.storage.config_migration import CONFIG_VERSION
from ckb_lightning.storage.files import atomic_write


def describe_run(
    resolved: ResolvedSettings, model: AdaptationModule, data: PairedDataModule
) -> dict[str, Any]:
    """Return the content of a run's ``config.yaml``, as numbers, text, lists and dicts.

    It starts from the parsed configs and flags. The values that the model and the data really have
    go over those, as they may have come from Python or from a checkpoint.
    """
    settings = resolved.config_as_dict()
    for name in BENCHMARK_FLAGS:  # A benchmark's fit has them, but ``ckb fit`` would refuse them.
        settings.pop(name, None)
    settings["format_version"] = CONFIG_VERSION
    settings["ckpt_path"] = None  # The config repeats the fit from its start.

    settings["data"] |= data.settings  # Its paths are absolute, and data in memory is None.
    _overwrite_section(settings["model"], model.call_arguments())
    # ``plain_only`` leaves out objects such as callbacks, which cannot be written as YAML.
    trainer_values = plain_only(resolved.python_values_in("trainer"))
    _overwrite_section(settings["trainer"], trainer_values)
    return settings


def write_and_log(settings: dict[str, Any], folder: Path, loggers: Sequence[Logger]) -> None:
    """Write a run's settings to ``config.yaml``, and send them to any Weights & Biases logger."""
    if is_first_process():
        with atomic_write(folder / "config.yaml") as path:
            path.write_text(yaml.safe_dump(settings, sort_keys=False), "utf-8")
    for logger in tracking.wandb_loggers(loggers):
        logger.log_hyperparams(settings | {"data": tracking.without_cells(settings["data"])})


def _overwrite_section(section: dict[str, object], values: Mapping[str, object]) -> None:
    """Replace, in place, those settings of a section for which there are ``values``."""
    for name in values.keys() & section.keys():
        section[name] = values[name]
