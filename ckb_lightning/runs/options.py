"""The flags that several commands share, and the functions that add them to a parser.

The parsers are jsonargparse's, which check a value by its type annotation and nest dotted names
such as ``--data.source``. Nothing here imports Lightning, so the commands after a fit can use it.
"""

import argparse
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import yaml
from jsonargparse import ArgumentParser, Namespace

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.runs.setting_errors import check_known, parser_error
from ckb_lightning.runs.setting_keys import flags_with_values, keys_of_flags
from ckb_lightning.runs.user_classes import class_paths_in, import_class, searching_working_folder
from ckb_lightning.storage.config_migration import CONFIG_VERSION


class Flag(NamedTuple):
    """The definition of a flag. Tables of flags are dicts, whose keys are the flags' names.

    Attributes:
        value_type: The annotation by which a value is parsed, such as ``float | None``.
        default: The value if the flag is not given.
        help: The text that ``--help`` shows.
        takes_several: Whether the flag takes one or more values, and gives a list.
        accumulates: Whether a repeated flag adds its texts to that list, and does not replace it.
    """

    value_type: object
    default: object
    help: str
    takes_several: bool = False
    accumulates: bool = False


#: With these, a classifier predicts one class wherever its probability reaches a threshold.
DECISION_FLAGS = {
    "positive_class": Flag(str | None, None, "The class to find. Of two, a rare one by default."),
    "threshold": Flag(float | None, None, "The probability from which it is predicted."),
}
#: With one of these, the positive class's threshold is chosen so as to reach a given rate.
WANTED_RATE_FLAGS = {
    f"wanted_{rate}": Flag(float | None, None, "Set the threshold so as to get this.")
    for rate in ("recall", "precision", "false_alarm_rate")
}
PROBABILITIES_FLAG = Flag(bool, False, "Write each class's with the predictions.")
MODEL_CLASS_FLAG = Flag(str | None, None, "Your subclass of the model, as module.Class.")
LOG_REPORT_FLAG = Flag(bool, False, "Also send W&B the page, which shows rows of data.")

#: The settings of a fit that belong neither to the model, nor to the data, nor to the Trainer.
FIT_FLAGS = {
    "ckpt_path": Flag(str | None, None, "The checkpoint to use, or to resume."),
    "model_class": MODEL_CLASS_FLAG,
    **DECISION_FLAGS,
    **WANTED_RATE_FLAGS,
    "probabilities": PROBABILITIES_FLAG,
    "log_report": LOG_REPORT_FLAG,
    "seed_everything": Flag(bool | int, 0, "A seed, or true to draw one."),
    "init_from": Flag(str | None, None, "A checkpoint whose network a new fit starts from."),
    "adapt": Flag(bool, True, "With false, fit the model that does not adapt."),
    "pictures": Flag(bool, True, "Draw them after a fit, and write report.html."),
    "save_every_n_steps": Flag(int | None, None, "Besides every epoch."),
    "format_version": Flag(int, CONFIG_VERSION, "Of the config."),
}

#: The help of the data's flags that take a path. Their type is text, so the parser opens no file.
_PATH_FLAG_HELP = {
    "target_labels": "A CSV file of item,label for some target rows: to fit on, or to test on.",
    "image_root": "The folder that holds the images of a list file on this computer.",
    "target_image_root": "The same for the target's list, if it is another.",
    "root": "The benchmark's folder.",
}
#: The help of the data's flags that take names of files, columns or values.
_NAME_FLAG_HELP = {
    "source": "The labelled data: a folder, list, table or feature file, or several as [A,B,C].",
    "target": "The data to adapt to, or to predict.",
    "label_column": "A table's label column, by name or place, or in regression several.",
    "exclude_columns": "A table's columns to leave out.",
    "categorical_columns": "Columns of codes, which would otherwise be read as numbers.",
    "numeric_columns": "Columns of measurements, which would otherwise be left out as ids.",
    "missing_values": "Words or codes for a missing number or label, in place of NA and the like.",
}
#: The flags whose value is a class, or a dict that names some.
_CLASS_FLAG_PATTERN = r"--model\.(losses(\.\w+)?|optimizer|schedule|\w+_kernel)(\.class_path)?"


class ShortHelpParser(ArgumentParser):
    """A parser whose help does not list every subclass of a flag's type. torch has hundreds."""

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        text = super().format_help(*args, **kwargs)
        return re.sub(r",\s+known\s+subclasses:[^)]*", "", text)


def new_parser(command: str) -> ArgumentParser:
    """Return an empty parser for ``ckb COMMAND``, which raises its errors and does not exit."""
    return ShortHelpParser(
        prog=f"ckb {command}", description="", exit_on_error=False, allow_abbrev=False
    )


def add_flags(parser: ArgumentParser, flags: Mapping[str, Flag]) -> None:
    """Add ``--NAME`` to a parser for each entry in a table of flags."""
    for name, flag in flags.items():
        keywords: dict[str, Any] = {"type": flag.value_type, "default": flag.default}
        if flag.accumulates:  # This action is argparse's own, which takes no annotation.
            keywords = {"action": "extend", "default": flag.default}
        if flag.takes_several:
            keywords["nargs"] = "+"
        elif flag.value_type is bool:  # --NAME alone then means --NAME true.
            keywords["nargs"] = "?"
            keywords["const"] = True
        parser.add_argument(f"--{name}", help=flag.help, **keywords)


def add_data_flags(parser: ArgumentParser, names: Collection[str]) -> None:
    """Add ``--data.NAME`` to a parser for some of the arguments of ``DomainPair``.

    That class holds a run's source and target. Most of the flags take their type, default and help
    from it. Those for paths and names are defined in this file.
    """
    from_signature = set(names) - _PATH_FLAG_HELP.keys() - _NAME_FLAG_HELP.keys()
    skipped: set[str | int] = set(DomainPair.setting_names())
    skipped -= from_signature
    # The parser only collects the values, and builds no ``DomainPair``. With ``fail_untyped`` off,
    # it accepts an argument that has no type annotation.
    parser.add_class_arguments(
        DomainPair, "data", skip=skipped, instantiate=False, fail_untyped=False
    )

    for name, help_text in _NAME_FLAG_HELP.items():
        if name in names:
            parser.add_argument(
                f"--data.{name}", action=_NameListAction, nargs="+", metavar="NAME", help=help_text
            )

    for name, help_text in _PATH_FLAG_HELP.items():
        if name in names:
            add_flags(parser, {f"data.{name}": Flag(str | None, None, help_text)})


def parse_flags(parser: ArgumentParser, args: Sequence[str], defaults: bool = True) -> Namespace:
    """Parse a command line. Without ``defaults``, the result has only what was given.

    Raises:
        InputError: If a flag is unknown, or its value is invalid.
    """
    try:
        with searching_working_folder():  # The parser imports the classes that flags name.
            return parser.parse_args(list(args), defaults=defaults)
    except argparse.ArgumentError as error:
        # If a flag is unknown, ``check_known`` raises its own error, with a hint at what was meant.
        known_keys = [*parser.get_defaults().keys(), "config"]
        check_known(keys_of_flags(args), known_keys)
        _check_flags_can_be_imported(args)
        raise parser_error(error) from error


def _check_flags_can_be_imported(args: Sequence[str]) -> None:
    """Import the classes that the model's flags name, for an error that says why one fails."""
    for flag, text in flags_with_values(args):
        if not re.fullmatch(_CLASS_FLAG_PATTERN, flag):
            continue

        with suppress(yaml.YAMLError):
            value = yaml.safe_load(text)
            if isinstance(value, str):  # It is the class's path alone.
                value = {"class_path": value}
            for class_path in class_paths_in(value):
                import_class(class_path)


class _NameListAction(argparse.Action):
    """An argparse action that stores names exactly as they were typed, so that 01 stays "01".

    The names come as ``--flag A B`` or as ``--flag [A,B]``, and ``--flag null`` clears them. A flag
    replaces the value from a config. A repeated flag adds to the list, except that a second,
    different flag for the target or the label column is refused. A single source or target is
    stored as a string, and anything else as a list.
    """

    #: The namespace that was last filled. A parser may be used again, with a new namespace.
    _namespace: argparse.Namespace | None = None
    #: The names that flags have put into ``_namespace`` so far.
    _names: list[str]

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[str] | None,
        flag: str | None = None,
    ) -> None:
        assert values is not None
        text = " ".join(values)  # The shell splits a list such as [A, B] at its spaces.
        if text == "null":
            self._remember(namespace, [])
            setattr(namespace, self.dest, None)
            return

        if text.startswith("[") and not os.path.exists(text):  # A path may begin with a bracket.
            names = _parse_name_list(text, flag)
        else:
            names = list(values)

        earlier_names = []
        if namespace is self._namespace:
            earlier_names = self._names
        self._refuse_extra_names(names, earlier_names, flag, text)
        if names != earlier_names:  # The same flag, given twice, counts once.
            names = earlier_names + names
        self._remember(namespace, names)

        is_one_path = len(names) == 1 and self.dest in ("data.source", "data.target")
        if is_one_path:
            setattr(namespace, self.dest, names[0])
        else:
            setattr(namespace, self.dest, names)

    def _remember(self, namespace: argparse.Namespace, names: list[str]) -> None:
        self._namespace = namespace
        self._names = names

    def _refuse_extra_names(
        self, names: list[str], earlier_names: list[str], flag: str | None, text: str
    ) -> None:
        """Refuse a second, different flag for the target or label column, and several targets."""
        may_repeat = self.dest not in ("data.target", "data.label_column")
        if not may_repeat and earlier_names and names and names != earlier_names:
            raise InputError(
                f"{flag} is given twice, as {short_list(earlier_names)} and {text}. Give one."
            )
        if self.dest == "data.target" and len(names) > 1:
            raise InputError(
                f"A run has one target, and {flag} names {short_list(names)}. Give one."
            )


def _parse_name_list(text: str, flag: str | None) -> list[str]:
    """Return the names in a text such as ``[A,B,C]``, which was typed after ``flag``."""
    try:
        names = yaml.load(text, yaml.BaseLoader)  # This loader leaves every scalar as text.
    except yaml.YAMLError:
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{text} is no list of names. Write [A,B,C], or repeat {flag}.")
    return names
