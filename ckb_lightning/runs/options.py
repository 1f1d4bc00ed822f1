"""The flags and config files that all commands share. Nothing here imports Lightning."""

import argparse
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jsonargparse import ArgumentParser

from ckb_lightning.core.errors import InputError, first_line, listing, suggestion
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.readers.text_files import read_text
from ckb_lightning.storage import migrations

GROUPS = ("model", "data", "trainer")
TEXT = str | None


class Flag(NamedTuple):
    """A flag's type, default and help. A list of one type stands for several values."""

    kind: Any
    default: Any
    purpose: str


CHECKPOINT = {"ckpt_path": Flag(TEXT, None, "The checkpoint to use, or to resume.")}
DECISION = {
    "positive_class": Flag(TEXT, None, "The class to find. Of two, a rare one by default."),
    "threshold": Flag(float | None, None, "The probability from which it is predicted."),
}
WANTED_RATES = {
    f"wanted_{rate}": Flag(float | None, None, "Set the threshold so as to get this.")
    for rate in ("recall", "precision", "false_alarm_rate")
}
PROBABILITIES = {"probabilities": Flag(bool, False, "Write each class's with the predictions.")}
LOG_REPORT = {"log_report": Flag(bool, False, "Also send W&B the page, which shows rows of data.")}
#: What a fit's config has at its top, beside the groups.
FIT_FLAGS = {
    **CHECKPOINT,
    **DECISION,
    **WANTED_RATES,
    **PROBABILITIES,
    **LOG_REPORT,
    "seed_everything": Flag(bool | int, 0, "A seed, or true to draw one."),
    "init_from": Flag(TEXT, None, "A checkpoint whose network a new fit starts from."),
    "pictures": Flag(bool, True, "Draw them after a fit, and write report.html."),
    "save_every_n_steps": Flag(int | None, None, "Besides every epoch."),
    "format_version": Flag(int, migrations.CONFIG_VERSION, "Of the config."),
}

#: The data's paths are taken as text, so that the parser opens none.
_PATHS = {
    "target_labels": "A CSV file of item,label for some target rows: to fit on, or to test on.",
    "image_root": "The folder that holds the images of a list file on this computer.",
    "target_image_root": "The same for the target's list, if it is another.",
    "root": "The benchmark's folder.",
}
_NAMES = {
    "source": "The labelled data: a folder, list, table or feature file, or several as [A,B,C].",
    "target": "The data to adapt to, or to predict.",
    "label_column": "A table's label column, by name or place, or in regression several.",
    "exclude_columns": "A table's columns to leave out.",
    "categorical_columns": "Columns of codes, which would otherwise be read as numbers.",
    "missing_values": "Words or codes for a missing number or label, in place of NA and the like.",
}
#: What people type for some settings.
_MEANT = {
    "seed": "seed_everything",
    "learning_rate": "model.lr",
    "ckpt": "ckpt_path",
    "checkpoint": "ckpt_path",
    "epochs": "trainer.max_epochs",
}


def add_flags(parser: ArgumentParser, flags: dict[str, Flag]) -> None:
    for name, flag in flags.items():
        form = {"type": flag.kind}
        if isinstance(flag.kind, list):
            form = {"type": flag.kind[0], "nargs": "+"}
        elif flag.kind is bool:
            form |= {"nargs": "?", "const": True}
        parser.add_argument(f"--{name}", default=flag.default, help=flag.purpose, **form)


def add_data_flags(parser: ArgumentParser, names: Collection[str]) -> None:
    """Add ``--data.NAME`` for those of ``DomainPair``'s arguments."""
    by_signature = set(names) - _PATHS.keys() - _NAMES.keys()
    skipped = set(DomainPair.setting_names()) - by_signature
    parser.add_class_arguments(
        DomainPair, "data", skip=skipped, instantiate=False, fail_untyped=False
    )  # type: ignore[arg-type]
    for name, purpose in _NAMES.items():
        if name in names:
            parser.add_argument(
                f"--data.{name}", action=_Names, nargs="+", metavar="NAME", help=purpose
            )
    add_flags(parser, {f"data.{n}": Flag(TEXT, None, x) for n, x in _PATHS.items() if n in names})


def config_places(args: Sequence[str]) -> list[int]:
    """Return the places of the arguments that name a config."""
    places = []
    for place, (before, arg) in enumerate(zip(["", *args], args, strict=False)):
        follows_flag = before in ("-c", "--config") and not arg.startswith("-")
        if follows_flag or arg.startswith("--config="):
            places.append(place)
    return places


def flag_names(args: Sequence[str]) -> list[str]:
    """Return the settings that some arguments name, such as ``model.lr``."""
    return [arg[2:].partition("=")[0].rstrip("+") for arg in args if arg.startswith("--")]


def load_config(path: Path) -> dict[str, Any]:
    """Return a config file's settings as plain data, in today's format."""
    try:
        settings = yaml.safe_load(read_text(path)) or {}
    except (yaml.YAMLError, OSError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or first_line(error)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{path}{where} is not valid YAML: {cause}. Correct it.") from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise InputError(f"{path} must hold sections such as 'model:', 'data:' and 'trainer:'.")
    if settings.get("format_version", 1) not in range(1, migrations.CONFIG_VERSION + 1):
        raise InputError(f"{path} has a config format from a later release. Upgrade ckb-lightning.")
    migrations.config(settings)
    return settings


def setting_of(key: str) -> str:
    """Return the setting that a key lies within, such as "model.losses" for "model.losses.ckb"."""
    return ".".join(key.split(".")[:2])


def check_known(keys: Iterable[str], known: Collection[str]) -> None:
    """Raise an ``InputError`` with a hint for the first key that is not within a known setting."""
    for key in keys:
        if key in GROUPS or any(f"{key}.".startswith(f"{name}.") for name in known):
            continue
        close = [name for name in known if name.endswith(f".{key}")]
        if (meant := _MEANT.get(key.rpartition(".")[2])) in known:
            close = [str(meant)]
        hint = f" (did you mean '{close[0]}'?)" if close else suggestion(key, known)
        raise InputError(f"There is no setting '{key}'{hint}. --help lists them all.")


def parse_flags(parser: ArgumentParser, args: Sequence[str], defaults: bool = True) -> Any:
    """Return the parser's namespace, or raise an ``InputError`` of one line."""
    try:
        return parser.parse_args(list(args), defaults=defaults)
    except argparse.ArgumentError as error:
        check_known(flag_names(args), [*parser.get_defaults().keys(), "config"])
        raise complaint(error) from error


def complaint(error: Exception) -> InputError:
    """Return the parser's own error, on one line."""
    text = re.sub(r"\s+", " ", str(error)).replace("Parser key ", "")
    if term := re.search(r"NestedArg\(key='(\w+)\.init_args", text):
        return no_such_term(term[1])
    return InputError(f"{text[:450]}. Correct it; --help describes it. Write a list as [16,8].")


def no_such_term(name: str) -> InputError:
    return InputError(
        f"There is no loss term '{name}' with that setting. Check its name, and put this flag "
        "after a --config method/NAME that has it."
    )


class _Names(argparse.Action):
    """Takes names as they were typed, even 01. A repeated flag adds to the list, or is refused."""

    _typed: tuple[Any, list[str]] = None, []

    def __call__(self, parser: Any, config: Any, values: Any, flag: Any = None) -> None:
        text = " ".join(values)
        if text == "null":
            self._typed, config[self.dest] = (config, []), None
            return
        earlier = self._typed[1] if self._typed[0] is config else []
        is_list = text.startswith("[") and not os.path.exists(text)
        names = _parse_list(flag, text) if is_list else list(values)
        takes_one_flag = self.dest in ("data.target", "data.label_column")
        if takes_one_flag and earlier and names not in ([], earlier):
            raise InputError(f"{flag} is given twice, as {listing(earlier)} and {text}. Give one.")
        if self.dest == "data.target" and len(names) > 1:
            raise InputError(f"A run has one target, and {flag} names {listing(names)}. Give one.")
        if names != earlier:
            names = earlier + names
        self._typed = config, names
        is_one_path = len(names) == 1 and self.dest in ("data.source", "data.target")
        config[self.dest] = names[0] if is_one_path else names


def _parse_list(flag: str, text: str) -> list[str]:
    try:
        names = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{text} is no list of names. Write [A,B,C], or repeat {flag}.")
    return names
