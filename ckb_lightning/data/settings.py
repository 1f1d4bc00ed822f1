"""A DataModule's arguments: checked, and as the plain data that a checkpoint keeps."""

import os
from typing import Any

import numpy as np

from ckb_lightning.core.errors import InputError, suggestion
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.several_sources import as_sources

_NAME_LISTS = ("label_column", "exclude_columns", "categorical_columns", "missing_values")


def plain_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    settings = {k: v.item() if isinstance(v, np.generic) else v for k, v in arguments.items()}
    sources = [_name(data, settings["benchmark"]) for data in as_sources(settings["source"])]
    settings["source"] = (
        None if None in sources or not sources else sources if sources[1:] else sources[0]
    )
    settings["target"] = _name(settings["target"], settings["benchmark"])
    for name in ("target_labels", "image_root", "target_image_root", "root"):
        settings[name] = _absolute(settings[name])
    settings = with_names_as_text(settings)
    if settings["seed"] is None:
        settings["seed"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    _check(settings)
    return settings


def reading_options(reading: dict[str, Any]) -> ReadOptions:
    """Return a target's options, from some arguments of a ``PairedDataModule``."""
    known = ReadOptions.__dataclass_fields__.keys() | {*_NAME_LISTS, "target_sheet"}
    if unknown := sorted(reading.keys() - known):
        raise InputError(f"There is no setting '{unknown[0]}'{suggestion(unknown[0], known)}.")
    settings = {"label_column": reading.get("label_columns")} | reading
    return ReadOptions.of(with_names_as_text(settings), "target")


def with_names_as_text(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with the names of columns and sheets as text."""
    lists = {name: _names(settings.get(name)) for name in _NAME_LISTS}
    sheets = [name for name in ("sheet", "target_sheet") if settings.get(name) is not None]
    return settings | lists | {name: str(settings[name]) for name in sheets}


def _name(data: Any, benchmark: str | None) -> str | None:
    return str(data) if benchmark and data else _absolute(data)


def _absolute(data: Any) -> str | None:
    """A path as a checkpoint keeps it. A dataset is not kept."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = os.fspath(data)
    return path if path.startswith("demo:") else os.path.abspath(os.path.expanduser(path))


def _names(names: Any) -> list[str] | None:
    if names is None:
        return None
    return [str(names)] if isinstance(names, str | int) else [str(name) for name in names]


def _check(settings: dict[str, Any]) -> None:
    least = {"batch_size": 1, "num_workers": 0, "image_size": 1, "steps_per_epoch": 1, "seed": 0}
    for name, lowest in least.items():
        if settings[name] is not None and settings[name] < lowest:
            raise InputError(f"{name} must be {lowest} or more, got {settings[name]}.")
    if not 0 <= (settings["val_fraction"] or 0) < 1:
        raise InputError(f"val_fraction must be from 0 to below 1, got {settings['val_fraction']}.")
    if settings["root"] and not settings["benchmark"]:
        raise InputError("root is a benchmark's folder. Name the benchmark, or use image_root.")
    ReadOptions.of(settings, "source")  # It checks the options on reading.
