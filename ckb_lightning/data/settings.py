"""Checks the arguments of ``DomainPair``, and turns them into plain data.

``DomainPair`` holds the two *domains*, a labelled source and a target to predict, and is the base
of ``PairedDataModule``. Its constructor documents each argument.

The result is called the *settings*. It holds only text, numbers, lists and None, so that a
checkpoint or a logger can store it. A path is kept, but data that is given as an object is not.
``ReadOptions`` are those of the settings that say how to read one domain's files.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import did_you_mean
from ckb_lightning.readers.formats import is_table
from ckb_lightning.readers.one_table import UnlabelledRows
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.several_sources import as_sources

#: The settings whose values are cells of the user's table, which no logger may be given.
SETTINGS_OF_CELLS = ("filter_values",)
#: The settings that take one name or several, and are stored as a list of strings. A column's
#: position, or a code for a missing value, counts as a name here.
_NAME_LIST_SETTINGS = (
    "label_column",
    "exclude_columns",
    "categorical_columns",
    "numeric_columns",
    "missing_values",
    "filter_values",
)
#: The settings, apart from the two domains, that are stored as absolute paths.
_PATH_SETTINGS = ("target_labels", "image_root", "target_image_root", "root")
#: The lowest value that each whole-number setting may have.
_MINIMUM_VALUES = {
    "batch_size": 1,
    "num_workers": 0,
    "image_size": 1,
    "steps_per_epoch": 1,
    "seed": 0,
}


def plain_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of ``DomainPair`` as checked, plain data.

    Paths become absolute, and data in memory becomes None. The name of a benchmark's domain or of a
    demo set stays as it is. With no seed, the one that Lightning's ``seed_everything`` set is
    taken, or else 0.

    Args:
        arguments: Every argument of the constructor, by name.

    Raises:
        InputError: If a value is out of range, or does not go with another.
    """
    settings = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, np.generic):  # A NumPy scalar becomes Python's own.
            settings[name] = value.item()

    benchmark = settings["benchmark"]
    settings["source"] = _source_setting(settings["source"], benchmark)
    settings["target"] = _domain_setting(settings["target"], benchmark)
    for name in _PATH_SETTINGS:
        settings[name] = _absolute_path(settings[name])
    settings = with_names_as_text(settings)
    if settings["seed"] is None:
        settings["seed"] = int(os.environ.get("PL_GLOBAL_SEED", 0))

    _check_settings(settings)
    return settings


def resolve_target(source: object, target: object, settings: Mapping[str, Any]) -> object:
    """Return the user's target, or else the ``UnlabelledRows`` of a source that is one table.

    It is None if there is neither. Whether the table has any such rows shows only when it is read.

    Args:
        source: The source or the sources, as the user gave them.
        target: The target as the user gave it, or None.
        settings: The result of ``plain_settings``.
    """
    sources = as_sources(source)
    # A user who names the target's sheet has forgotten to name its workbook.
    expects_other_data = settings["benchmark"] or settings["target_sheet"]
    if target is not None or len(sources) != 1 or expects_other_data:
        return target
    if is_table(sources[0], ReadOptions.from_settings(settings, side="source")):
        return UnlabelledRows(sources[0])
    return None


def reading_options(arguments: dict[str, Any]) -> ReadOptions:
    """Return the options for reading data that is to be predicted.

    Args:
        arguments: Any of the arguments of ``PairedDataModule`` that say how to read a file.

    Raises:
        InputError: If an argument's name is no setting for reading.
    """
    # The last two parts add the arguments for which ``ReadOptions`` has no field of that name.
    known_names = {*ReadOptions.__dataclass_fields__, *_NAME_LIST_SETTINGS, "target_sheet"}
    unknown_names = arguments.keys() - known_names
    if unknown_names:
        name = min(unknown_names)  # A set has no order, so this makes the message repeatable.
        raise InputError(f"There is no setting '{name}'{did_you_mean(name, known_names)}.")

    # ``ReadOptions`` spells this one setting in the plural. Either spelling is accepted, and the
    # singular wins if both are given.
    settings = {"label_column": arguments.get("label_columns")} | arguments
    return ReadOptions.from_settings(with_names_as_text(settings), side="target")


def with_names_as_text(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the settings in which the names of columns and sheets are text.

    A setting that takes one name or several becomes a list, or None if it is absent.
    """
    converted = dict(settings)
    for name in _NAME_LIST_SETTINGS:
        converted[name] = _as_name_list(settings.get(name))
    for name in ("sheet", "target_sheet"):
        if settings.get(name) is not None:
            converted[name] = str(settings[name])
    return converted


def _source_setting(source: object, benchmark: str | None) -> str | list[str | None] | None:
    """Return the source's path or name, or a list of those if there are several sources.

    It is None if there is no source, or if any source is in memory.
    """
    names = [_domain_setting(data, benchmark) for data in as_sources(source)]
    if not names or None in names:
        return None
    if len(names) == 1:
        return names[0]
    return names


def _domain_setting(data: object, benchmark: str | None) -> str | None:
    """Return a domain's name within a benchmark, or else its path, or None if it is in memory."""
    if benchmark and data:
        return str(data)
    return _absolute_path(data)


def _absolute_path(data: object) -> str | None:
    """Return a path that holds from any working directory, or None for what is no path."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = os.fspath(data)
    if path.startswith("demo:"):  # The name of a data set for demonstrations.
        return path
    return os.path.abspath(os.path.expanduser(path))


def _as_name_list(names: str | int | Iterable[object] | None) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str | int):
        return [str(names)]
    return [str(name) for name in names]


def _check_settings(settings: dict[str, Any]) -> None:
    for name, minimum in _MINIMUM_VALUES.items():
        value = settings[name]
        if value is not None and value < minimum:
            raise InputError(f"{name} must be {minimum} or more, got {value}.")

    val_fraction = settings["val_fraction"]
    if val_fraction and not 0 <= val_fraction < 1:
        raise InputError(f"val_fraction must be from 0 to below 1, got {val_fraction}.")
    if bool(settings["filter_column"]) != bool(settings["filter_values"]):
        raise InputError("filter_column and filter_values go together. Give both, or neither.")
    if settings["root"] and not settings["benchmark"]:
        raise InputError("root is a benchmark's folder. Name the benchmark, or use image_root.")

    # The options are made only because their constructor checks the delimiter and the encoding.
    ReadOptions.from_settings(settings, side="source")
