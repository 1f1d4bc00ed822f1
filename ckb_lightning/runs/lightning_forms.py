"""LightningCLI's ways to name an optimiser, a scheduler and a subclass, as this package's settings.

==============================  ===========================================
LightningCLI                    Here
==============================  ===========================================
``optimizer``                   ``model.optimizer``
The optimiser's ``lr``          ``model.lr``, and likewise ``weight_decay``
``lr_scheduler``                ``model.schedule``
``model.class_path``            ``model_class``
``model.init_args.NAME``        ``model.NAME``
==============================  ===========================================

With one key for each setting, a later config or flag overrides an earlier one in either form.
Nothing here imports Lightning.
"""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from ckb_lightning.core.defaults import DEFAULT_PLATEAU_MONITOR, RATE_SETTINGS
from ckb_lightning.core.errors import InputError
from ckb_lightning.storage.config_migration import flag_text

#: The sections of a LightningCLI config that are settings of the model here.
_MODEL_SETTING_OF_SECTION = {"optimizer": "optimizer", "lr_scheduler": "schedule"}
#: Each pattern at the start of a flag, and what replaces it. They are applied in this order.
_FLAG_REPLACEMENTS = {
    r"--model\.class_path\b": "--model_class",
    r"--model\.init_args\.": "--model.",
    r"--optimizer\b": "--model.optimizer",
    r"--lr_scheduler\b": "--model.schedule",
    r"--model\.optimizer\.(?:init_args\.)?(lr|weight_decay)\b": r"--model.\1",
}
#: The scheduler that lowers the rates once a logged value stops improving.
_PLATEAU_SCHEDULER = "ReduceLROnPlateau"
#: The name of a class with its module, such as ``my_models.MyClassifier``.
_CLASS_PATH_PATTERN = r"\w+(\.\w+)+"


def translate_config(config: dict[str, Any]) -> None:
    """Give a config's settings this package's keys, in place.

    Raises:
        InputError: If the config sets a rate both for the model and for its optimiser.

    Example:
        >>> config = {"optimizer": {"class_path": "AdamW", "init_args": {"lr": 0.1}}}
        >>> translate_config(config)
        >>> config
        {'model': {'optimizer': {'class_path': 'AdamW', 'init_args': {}}, 'lr': 0.1}}
    """
    model = config.get("model") or {}
    if not isinstance(model, dict):  # The parser will refuse it.
        return

    if "class_path" in model:
        config["model_class"] = model.pop("class_path")
    model.update(model.pop("init_args", None) or {})
    for section, name in _MODEL_SETTING_OF_SECTION.items():
        choice = config.pop(section, None)
        if choice is not None:
            model[name] = choice
    _move_rates_out_of_optimizer(model)
    _name_plateau_scheduler(model)

    config.pop("model", None)
    if model:
        config["model"] = model


def translate_flags(args: Sequence[str]) -> list[str]:
    """Return a command line with this package's keys. One that has those already is unchanged.

    Example:
        >>> translate_flags(["--optimizer", "AdamW", "--optimizer.lr=0.1"])
        ['--model.optimizer=AdamW', '--model.lr=0.1']
        >>> translate_flags(["--model", "mine.Model", "--model.init_args.width", "8"])
        ['--model_class=mine.Model', '--model.width', '8']
    """
    remaining = [_rename_flag(arg) for arg in args]
    translated = []
    while remaining:
        arg = remaining.pop(0)
        flag, equals_sign, value = arg.partition("=")
        may_name_class = flag in ("--model", "--model.optimizer", "--model.schedule")
        if not may_name_class or not (equals_sign or remaining):
            translated.append(arg)
            continue
        if not equals_sign:
            value = remaining.pop(0)
        translated += _flags_for_value(flag, value)
    return translated


def _rename_flag(arg: str) -> str:
    for pattern, replacement in _FLAG_REPLACEMENTS.items():
        arg = re.sub(f"^{pattern}", replacement, arg)
    return arg


def _flags_for_value(flag: str, value: str) -> list[str]:
    """Translate a flag whose value may be a class, or a dict with a class and its arguments."""
    is_file = value.endswith((".yaml", ".yml", ".json"))
    if flag == "--model" and re.fullmatch(_CLASS_PATH_PATTERN, value) and not is_file:
        return [f"--model_class={value}"]

    try:
        content = yaml.safe_load(value)
    except yaml.YAMLError:  # The parser will say what is wrong with it.
        content = None
    names_class = isinstance(content, dict) and "class_path" in content
    if not names_class and content != _PLATEAU_SCHEDULER:
        return [f"{flag}={value}"]

    config: dict[str, Any] = {"model": content}
    if flag != "--model":
        config["model"] = {flag.removeprefix("--model."): content}
    translate_config(config)

    flags = []
    if "model_class" in config:
        flags.append(f"--model_class={config['model_class']}")
    for name, setting in config.get("model", {}).items():
        flags.append(f"--model.{name}={flag_text(setting)}")
    return flags


def _move_rates_out_of_optimizer(model: dict[str, Any]) -> None:
    optimizer = model.get("optimizer")
    if not isinstance(optimizer, dict):
        return

    arguments = optimizer.get("init_args") or {}
    for name in RATE_SETTINGS:
        if name not in arguments:
            continue
        value = arguments.pop(name)
        if model.get(name) not in (None, value):
            raise InputError(
                f"A config sets model.{name} to {model[name]}, and its optimiser's {name} to "
                f"{value}. They are one setting, so keep one."
            )
        model[name] = value


def _name_plateau_scheduler(model: dict[str, Any]) -> None:
    """Say which ``ReduceLROnPlateau`` is meant, as torch and Lightning both have one.

    Lightning's takes the argument ``monitor``, which is "val/loss" unless the user sets it.
    """
    schedule = model.get("schedule")
    if not isinstance(schedule, dict):
        schedule = {"class_path": schedule}
    if schedule.get("class_path") == _PLATEAU_SCHEDULER:
        model["schedule"] = {
            "class_path": f"lightning.pytorch.cli.{_PLATEAU_SCHEDULER}",
            "init_args": {"monitor": DEFAULT_PLATEAU_MONITOR} | (schedule.get("init_args") or {}),
        }
