"""Finding the YAML configs on a command line, and reading them. Nothing here imports Lightning."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.readers.text_files import read_text
from ckb_lightning.runs.lightning_forms import translate_config
from ckb_lightning.runs.setting_keys import GROUPS
from ckb_lightning.storage.config_migration import CONFIG_VERSION, migrate_config

#: The flags that are followed by the name of a config.
CONFIG_FLAGS = ("-c", "--config")


def config_indices(args: Sequence[str]) -> list[int]:
    """Return the indices of the arguments that hold the name of a config.

    Example:
        >>> config_indices(["-c", "features", "--model.lr=0.1", "--config=method/ckb"])
        [1, 3]
    """
    indices = []
    previous = ""
    for index, arg in enumerate(args):
        is_value_of_flag = previous in CONFIG_FLAGS and not arg.startswith("-")
        if is_value_of_flag or arg.startswith("--config="):
            indices.append(index)
        previous = arg
    return indices


def load_config(path: Path) -> dict[str, Any]:
    """Return a config file's settings as nested dicts, migrated to the current format.

    Raises:
        InputError: If the file is not YAML, holds no settings by name, or is from a later release.
    """
    try:
        settings = yaml.safe_load(read_text(path)) or {}
    except (yaml.YAMLError, OSError) as error:
        raise _invalid_yaml_error(path, error) from error

    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise InputError(f"{path} must hold sections such as 'model:', 'data:' and 'trainer:'.")
    known_versions = range(1, CONFIG_VERSION + 1)
    if settings.get("format_version", 1) not in known_versions:
        raise InputError(f"{path} has a config format from a later release. Upgrade ckb-lightning.")

    # Both steps work in place.
    translate_config(settings)
    migrate_config(settings)
    return settings


def flatten_groups(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with its sections ``model``, ``data`` and ``trainer`` as dotted keys."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if key in GROUPS and isinstance(value, dict):
            for name, setting in value.items():
                settings[f"{key}.{name}"] = setting
        else:
            settings[key] = value
    return settings


def _invalid_yaml_error(path: Path, error: Exception) -> InputError:
    """Return the error for an unreadable config, with the line if the YAML parser names one."""
    location = f"{path}"
    mark = getattr(error, "problem_mark", None)
    if mark:
        location += f", line {mark.line + 1}"
    cause = getattr(error, "problem", None) or first_line(error)
    return InputError(f"{location} is not valid YAML: {cause}. Correct it.")
