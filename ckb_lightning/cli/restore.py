"""Settings from a checkpoint. A flag that differs either takes effect or is refused.

Saved settings never go through the parser, which would import any class that they name.
"""

import os
from collections.abc import Collection, Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import nn

from ckb_lightning.descriptions import describe
from ckb_lightning.errors import InputError
from ckb_lightning.modules import AdaptationModule

_TRAINER_SETTINGS = (
    "max_epochs",
    "max_steps",
    "min_epochs",
    "min_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "check_val_every_n_epoch",
    "val_check_interval",
    "limit_train_batches",
    "limit_val_batches",
    "log_every_n_steps",
)


class SavedTrainerSettings(Callback):
    """Keeps the settings that shape a run in its checkpoints, so that one alone can resume."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = _plain({name: settings.get(name) for name in _TRAINER_SETTINGS})

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["ckb_trainer"] = self.settings


def trainer_settings(checkpoint: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    saved = _plain(checkpoint.get("ckb_trainer", {}))
    if "max_epochs" in given or "max_steps" in given:  # A new length replaces the old one.
        given = {*given, "max_epochs", "max_steps"}
    return {name: saved[name] for name in _TRAINER_SETTINGS if name in saved and name not in given}


def data_settings(
    checkpoint: dict[str, Any], settings: dict[str, Any], given: Collection[str], resuming: bool
) -> dict[str, Any]:
    """The saved settings, under those that were given."""
    saved = _plain(checkpoint.get("datamodule_hyper_parameters", {}))
    saved = {name: value for name, value in saved.items() if name in settings}
    saved["download"] = False
    if resuming and settings["seed"] not in (None, saved.get("seed", settings["seed"])):
        _refuse("data.seed", settings["seed"], saved["seed"])
    if "target" in given and "benchmark" not in given and _is_path(settings["target"]):
        saved |= {"benchmark": None, "root": None, "source": None} if saved.get("benchmark") else {}
    changes = {name: settings[name] for name in given if settings.get(name) is not None}
    return settings | saved | changes


def restore_model(
    cls: type[AdaptationModule], checkpoint: dict[str, Any], given: dict[str, Any]
) -> AdaptationModule:
    """The checkpoint's model. ``given`` settings must agree with it."""
    saved = checkpoint["hyper_parameters"] | {"num_outputs": checkpoint["ckb"]["outputs"]}
    objects: dict[str, Any] = {}
    for name, value in given.items():
        stored = saved.get("num_outputs" if name == "num_classes" else name)
        if isinstance(value, nn.Module):
            objects[name], value = value, "custom"
        elif name == "backbone":
            value = value or "none"
        elif value is None and name in ("losses", "num_classes", "num_outputs"):
            continue
        if describe(value) != stored:
            _refuse(f"model.{name}", describe(value), stored)
    return cls.from_saved(checkpoint, **objects)


def seed(checkpoint: dict[str, Any], given: Mapping[str, Any]) -> int:
    """A resumed run keeps its seed."""
    saved, asked = checkpoint["ckb"]["seed"], str(given.get("seed_everything"))
    if asked.isdigit() and int(asked) != saved:
        _refuse("seed_everything", asked, saved)
    return saved % 2**32


def as_config(saved: Mapping[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """A model's saved settings as they stand in a config. A custom backbone keeps its own."""
    return {name: saved[name] for name in config if name in saved and saved[name] != "custom"}


def _refuse(name: str, value: Any, stored: Any) -> None:
    value, stored = (
        list(v) if isinstance(v, dict) and name == "model.losses" else v for v in (value, stored)
    )
    raise InputError(
        f"{name} is {value}, which differs from the checkpoint's {stored}. It cannot be changed: "
        "leave the setting out, or start a new fit."
    )


def _is_path(name: str | None) -> bool:
    return name is not None and (os.path.exists(os.path.expanduser(name)) or ":" in name)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """Only numbers, text and lists of text."""

    def plain(value: Any) -> bool:
        if isinstance(value, list):
            return all(isinstance(item, str) for item in value)
        return value is None or isinstance(value, bool | int | float | str)

    return {name: value for name, value in settings.items() if plain(value)}
