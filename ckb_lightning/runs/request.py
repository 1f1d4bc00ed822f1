"""What the user asked for, read before the parser sees it.

The checkpoint and the data's preset go beneath these settings, and both depend on them.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ckb_lightning.errors import InputError, first_line, listing, suggestion, warn
from ckb_lightning.readers.text import read_text
from ckb_lightning.runs.configs import FOLDER, find_config

CONFIG_VERSION = 1
GROUPS = ("model", "data", "trainer")
_LENGTHS = {"trainer.max_epochs": "trainer.max_steps", "trainer.max_steps": "trainer.max_epochs"}


@dataclass
class Request:
    """Settings in the order given.

    Attributes:
        args: For the parser, with each config named by its path.
        given: The last value of each setting that was given, by a key such as ``model.lr``.
        cleared: Run lengths of shipped configs that a later length of the other kind replaces.
        files: The config files.
    """

    args: list[str] = field(default_factory=list)
    given: dict[str, Any] = field(default_factory=dict)
    cleared: set[str] = field(default_factory=set)
    files: list[Path] = field(default_factory=list)
    _shipped: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, args: Sequence[str], objects: Mapping[str, Any] | None = None) -> "Request":
        """``objects`` are settings from Python, which come last."""
        request = cls()
        typed: dict[str, str] = {}
        for flag, value in flags(args):
            key = flag[2:].rstrip("+")
            if key == "config" and value is not None:
                request.files.append(path := find_config(value))
                request._add(settings := _load(path), shipped=FOLDER in path.parents)
                # The parser reads a file in the system's encoding, so it gets any other as text.
                value = str(path) if path.read_bytes().isascii() else yaml.safe_dump(settings)
            elif key in GROUPS and value is not None:
                request._add({key: _load(Path(value)) if Path(value).is_file() else _yaml(value)})
            elif flag.startswith("--"):
                if key == "data.source" and value and (found := _sources(value)) != [value]:
                    value = json.dumps(found)
                if value is not None and not flag.endswith("+"):
                    value = typed[key] = _repeated(key, typed.get(key, value), value)
                request._check_term(key)
                request._add({key: None if value == "null" else value})
            request.args.append(flag if value is None else f"{flag}={value}")
        request._add(dict(objects or {}))
        return request

    def group(self, name: str) -> set[str]:
        """The given settings of ``model``, ``data`` or ``trainer``."""
        return {key.split(".")[1] for key in self.given if key.startswith(f"{name}.")}

    def _check_term(self, key: str) -> None:
        """A flag may change a term that is there, or add one by its class."""
        parts = key.split(".")
        if parts[:2] != ["model", "losses"] or parts[3:] in ([], ["class_path"], ["help"]):
            return
        terms = self.given.get("model.losses") or {}
        known = [*((_yaml(terms) or {}) if isinstance(terms, str) else terms)]
        known += [k.split(".")[2] for k in self.given if k.startswith("model.losses.")]
        if parts[2] not in known:
            raise InputError(
                f"There is no loss term '{parts[2]}'{suggestion(parts[2], known)}. Put this flag "
                f"after a --config method/NAME that has it. The configs so far name: "
                f"{listing(dict.fromkeys(known)) or 'none (method/ckb_mmd is the default)'}."
            )

    def _add(self, settings: dict[str, Any], shipped: bool = False) -> None:
        flat: dict[str, Any] = {}
        for key, value in settings.items():
            if key in GROUPS and isinstance(value, dict):
                flat |= {f"{key}.{name}": item for name, item in value.items()}
            elif key != "ckpt_path" or value is not None:
                flat[key] = value
        for key, other in _LENGTHS.items():
            if key in flat:
                self.cleared.discard(key)
                self._shipped = self._shipped | {key} if shipped else self._shipped - {key}
            if flat.get(key) not in (None, -1, "-1") and other in self._shipped - flat.keys():
                self.cleared.add(other)
        self.given |= flat


def flags(args: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag with its value, whether written ``--a b`` or ``--a=b``."""
    rest = list(args)
    while rest:
        flag = rest.pop(0)
        if flag.startswith("--") and "=" in flag:
            flag, value = flag.split("=", 1)
        elif (flag.startswith("--") or flag == "-c") and rest and not rest[0].startswith("--"):
            flag, value = "--config" if flag == "-c" else flag, rest.pop(0)
        else:
            yield flag, None
            continue
        while value[:1] in ("[", "{") and value[-1] not in "]}" and rest and rest[0][:2] != "--":
            value += f" {rest.pop(0)}"  # The shell has split a list at its spaces.
        yield flag, value


def names(value: Any) -> list[str]:
    """One column's name or several, as a list."""
    if isinstance(value, str) and value.startswith("["):
        value = _yaml(value)
    values = value if isinstance(value, list | tuple) else [value]
    return [str(name) for name in values if name is not None]


def _sources(value: str) -> list[str]:
    """Each as text, even a folder named 01."""
    if not value.startswith("[") or os.path.exists(value):
        return [value]
    try:
        found = yaml.load(value, yaml.BaseLoader)
    except yaml.YAMLError:
        found = None
    if not found or not all(isinstance(name, str) for name in found):
        raise InputError(f"{value} is no list of sources. Write [A,B,C], or repeat --data.source.")
    return found


def _repeated(key: str, earlier: str, value: str) -> str:
    """The last of a repeated flag wins, but no data is dropped in silence."""
    if value == earlier or "null" in (earlier, value):
        return value
    if key in ("data.exclude_columns", "data.categorical_columns"):
        return json.dumps(names(earlier) + names(value))
    if key == "data.source":
        return json.dumps(_sources(earlier) + _sources(value))
    if key in ("data.target", "data.label_column"):
        warn(f"--{key} is given twice. {value} is used, and {earlier} is not.")
    return value


def _yaml(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"'{text}' is neither a file nor valid YAML. Check it.") from error


def _load(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(read_text(path)) or {}
    except (yaml.YAMLError, OSError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or first_line(error)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{path}{where} is not valid YAML: {cause}. Correct it.") from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise InputError(f"{path} must hold sections such as 'model:', 'data:' and 'trainer:'.")
    if settings.get("format_version", CONFIG_VERSION) not in range(1, CONFIG_VERSION + 1):
        raise InputError(f"{path} has a config format from a later release. Upgrade ckb-lightning.")
    return settings
