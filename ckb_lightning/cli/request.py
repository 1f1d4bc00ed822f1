"""What the user asked for, read before LightningCLI parses it.

The parser cannot tell a given value from a default, and lets a later config reset ``ckpt_path``.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ckb_lightning.cli.configs import FOLDER, find_config
from ckb_lightning.errors import InputError, first_line
from ckb_lightning.inputs.text import read_text

CONFIG_VERSION = 1
_GROUPS = ("model", "data", "trainer")
_LENGTHS = {"trainer.max_epochs": "trainer.max_steps", "trainer.max_steps": "trainer.max_epochs"}


@dataclass
class Request:
    """Settings in the order given.

    Attributes:
        args: For the parser, with each config named by its path.
        given: The last value of each setting that was given, by a key such as ``model.lr``.
        cleared: Run lengths of shipped configs that a later length of the other kind replaces.
    """

    args: list[str] = field(default_factory=list)
    given: dict[str, Any] = field(default_factory=dict)
    cleared: set[str] = field(default_factory=set)
    _shipped: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, args: Sequence[str]) -> "Request":
        request = cls()
        for flag, value in flags(args):
            if flag in ("--config", "-c") and value is not None:
                path = find_config(value)
                request._add(settings := _load(path), shipped=FOLDER in path.parents)
                # The parser reads a file in the system's encoding, so it gets any other as text.
                value = str(path) if path.read_bytes().isascii() else yaml.safe_dump(settings)
            elif flag[2:] in _GROUPS and value is not None:
                request._add(
                    {flag[2:]: _load(Path(value)) if Path(value).is_file() else _yaml(value)}
                )
            elif flag.startswith("--"):
                request._add({flag[2:].rstrip("+"): None if value == "null" else value})
            request.args.append(flag if value is None else f"{flag}={value}")
        return request

    def group(self, name: str) -> set[str]:
        """The given settings of ``model``, ``data`` or ``trainer``."""
        return {key.split(".")[1] for key in self.given if key.startswith(f"{name}.")}

    def _add(self, settings: dict[str, Any], shipped: bool = False) -> None:
        flat: dict[str, Any] = {}
        for key, value in settings.items():
            if key in _GROUPS and isinstance(value, dict):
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
            yield tuple(flag.split("=", 1))  # type: ignore[misc]
        elif (flag.startswith("--") or flag == "-c") and rest and not rest[0].startswith("--"):
            yield "--config" if flag == "-c" else flag, rest.pop(0)
        else:
            yield flag, None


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
