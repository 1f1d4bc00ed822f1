"""The one parser of flags and configs, for every command. It is LightningCLI's."""

import argparse
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from torch import nn

from ckb_lightning.advice.watching import Period
from ckb_lightning.data import PairedDataModule
from ckb_lightning.errors import InputError, first_line, listing, suggestion
from ckb_lightning.modules import CKBClassifier
from ckb_lightning.readers.text import read_text
from ckb_lightning.shipped import FOLDER, find_config

CONFIG_VERSION = 1
GROUPS = ("model", "data", "trainer")
_TEXT = str | None
#: Each command's own flags: the type, the default and the help.
OPTIONS: dict[str, dict[str, tuple[Any, Any, str]]] = {
    "predict": {
        "output": (_TEXT, None, "The CSV file. By default a new name."),
        "embeddings": (bool, False, "Add the embeddings."),
        "interval": (float | None, None, "In regression, add a range with this coverage."),
        "heat_maps": (_TEXT, None, "A new folder for a picture of where it looks in each image."),
    },
    "test": {
        "wanted_accuracy": (float, 0.9, "Find the confidence that has it."),
        "against": (_TEXT, None, "Another checkpoint, to learn which of the two is better."),
    },
    "monitor": {
        "by": (_TEXT, None, "A table's column. Each value, or each period of dates, is a batch."),
        "period": (Period | None, None, "Of the dates in --by. By default a month."),
        "output": (
            _TEXT,
            None,
            "The folder for monitor.html and monitor.json. By default a new one.",
        ),
        "append": (bool, False, "Keep the folder's earlier batches."),
        "fail_on_drift": (bool, False, "Exit with status 3 if a new batch has drifted."),
    },
    "suggest": {
        "count": (int, 30, "How many rows."),
        "output": (_TEXT, None, "The CSV file. By default a new name."),
        "random": (bool, False, "Draw a plain sample, to check a model on."),
        "against": (_TEXT, None, "Another checkpoint: draw rows on which the two disagree."),
    },
    "export": {
        "output": (_TEXT, None, "A .onnx or .pt2 file, or a folder for both."),
        "model.backbone": (nn.Module | None, None, "The class of a custom backbone."),
    },
    "compare": {
        "model.backbone": (_TEXT, None, "Compare this backbone's features."),
        "epsilon": (float, 1e-2, "CKB's regulariser."),
        "permutations": (int, 199, "For the p-values."),
        "test_size": (int, 300, "Samples a side in the tests."),
        "seed": (int, 0, "Of the samples and the permutations."),
        "output": (_TEXT, None, "Also write the results to this JSON file."),
    },
    "benchmark": {
        "tasks": ([str], None, "Each as SOURCE:TARGET. By default all of a benchmark's."),
        "methods": ([str], ["source_only", "ckb", "ckb_mmd"], "Names or files."),
        "seeds": ([int], [0, 1, 2], "One run for each."),
        "lambdas": ([float], None, "A grid of alignment weights."),
        "epsilons": ([float], None, "A grid of regularisers."),
        "output": (str, "runs/benchmark", "The folder. Run it again to resume or to add runs."),
    },
}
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
_FOR_TRAINING = {"batch_size", "target_labels", "val_fraction", "num_workers", "steps_per_epoch"}
_FOR_TRAINING |= {"seed", "benchmark", "root", "download"}
_MEANT = {"seed": "seed_everything", "learning_rate": "model.lr", "ckpt": "ckpt_path"}
_MEANT |= {"checkpoint": "ckpt_path", "epochs": "trainer.max_epochs"}


@dataclass
class Parsed:
    """Settings, with the config files that gave them, and the run lengths that shipped ones set."""

    config: Namespace
    files: list[Path]
    shipped_lengths: list[tuple[str, int]]


def build_parser(command: str) -> LightningArgumentParser:
    """The three main classes are left for ``Run`` to build, as a checkpoint may supply them."""
    parser = LightningArgumentParser(
        prog=f"ckb {command}", description="", exit_on_error=False, allow_abbrev=False
    )
    add = parser.add_argument
    add("--ckpt_path", type=_TEXT, help="The checkpoint to use, or to resume.")
    for name, (kind, default, purpose) in OPTIONS.get(command, {}).items():
        form = {"type": kind[0], "nargs": "+"} if isinstance(kind, list) else {"type": kind}
        form |= {"nargs": "?", "const": True} if kind is bool else {}
        add(f"--{name}", default=default, help=purpose, **form)
    if command != "compare":
        add(
            "--positive_class", type=_TEXT, help="The class to find. Of two, a rare one by default."
        )
        add("--threshold", type=float | None, help="The probability from which it is predicted.")
    if command == "export":
        return parser
    unused = _FOR_TRAINING if command == "compare" else set()
    classes: Any = {"instantiate": False, "fail_untyped": False}
    parser.add_class_arguments(
        PairedDataModule, "data", skip={*_PATHS, *_NAMES, *unused}, **classes
    )
    for name, purpose in _NAMES.items():
        add(f"--data.{name}", action=_Names, nargs="+", metavar="NAME", help=purpose)
    for name in (name for name in _PATHS if name not in unused):
        add(f"--data.{name}", type=_TEXT, help=_PATHS[name])  # As text, so that none is opened.
    if command == "compare":
        return parser
    if command == "benchmark":
        add("--keep_checkpoints", action="store_true", help="Of finished runs too.")
    # Every command takes these, so that any of them can read a run's config.yaml.
    add("-c", "--config", action="config", help="A YAML file, or a shipped config's name.")
    add("--seed_everything", type=bool | int, default=0, help="A seed, or true to draw one.")
    add("--init_from", type=_TEXT, help="A checkpoint whose network a new fit starts from.")
    add("--pictures", type=bool, default=True, help="Draw them after a fit, and write report.html.")
    add(
        "--probabilities", type=bool, default=False, help="Write each class's with the predictions."
    )
    for rate in ("recall", "precision", "false_alarm_rate"):
        add(f"--wanted_{rate}", type=float | None, help="Set the threshold so as to get this.")
    add("--save_every_n_steps", type=int | None, help="Besides every epoch.")
    add("--format_version", type=int, default=CONFIG_VERSION, help="Of the config.")
    parser.add_class_arguments(CKBClassifier, "model", **classes)
    parser.add_class_arguments(Trainer, "trainer", **classes)
    quiet = {"num_sanity_val_steps": 0, "enable_model_summary": False, "log_every_n_steps": 10}
    parser.set_defaults({f"trainer.{name}": value for name, value in quiet.items()})
    parser.set_defaults({"model.batch_norm": "mixed"})  # A named method is as its authors ran it.
    return parser


def parse(parser: LightningArgumentParser, args: Sequence[str], defaults: bool = True) -> Parsed:
    """Without ``defaults``, the result has only what was given."""
    args, found = list(args), Parsed(Namespace(), [], [])
    for place in config_places(args):
        flag, sign, name = (
            args[place].partition("=") if args[place][:1] == "-" else ("", "", args[place])
        )
        found.files.append(path := find_config(name))
        settings = _load(path)
        if FOLDER in path.parents:
            lengths = settings.get("trainer", {}).items()
            found.shipped_lengths += [
                (k, x) for k, x in lengths if k in ("max_epochs", "max_steps")
            ]
        # The parser reads a file in the system's encoding, so it gets any other as text.
        args[place] = (
            flag + sign + (str(path) if path.read_bytes().isascii() else yaml.safe_dump(settings))
        )
    try:
        found.config = parser.parse_args(args, defaults=defaults)
    except argparse.ArgumentError as error:
        check_known((x[2:].partition("=")[0].rstrip("+") for x in args if x[:2] == "--"), parser)
        raise _complaint(error) from error
    for name, term in (found.config.get("model.losses") or {}).items():
        if term.get("class_path", ".LossTerm").endswith(".LossTerm"):  # The parser made it up.
            raise _no_term(name)
    return found


def config_places(args: Sequence[str]) -> list[int]:
    """Where the arguments name a config."""
    return [
        place
        for place, (before, arg) in enumerate(zip(["", *args], args, strict=False))
        if arg.startswith("--config=") or (before in ("-c", "--config") and arg[:1] != "-")
    ]


def check_known(keys: Iterable[str], parser: LightningArgumentParser) -> None:
    known = list(parser.get_defaults().keys())
    for key in keys:
        if key not in GROUPS and not any(f"{key}.".startswith(f"{name}.") for name in known):
            close = [name for name in known if name.endswith(f".{key}")]
            close = [_MEANT[last]] if (last := key.rpartition(".")[2]) in _MEANT else close
            hint = f" (did you mean '{close[0]}'?)" if close else suggestion(key, known)
            raise InputError(f"There is no setting '{key}'{hint}. --help lists them all.")


class _Names(argparse.Action):
    """Names as they were typed, even 01. A repeated flag adds to the list, or is refused."""

    _typed: tuple[Any, list[str]] = None, []

    def __call__(self, parser: Any, config: Any, values: Any, flag: Any = None) -> None:
        text, earlier = " ".join(values), self._typed[1] if self._typed[0] is config else []
        listed = text.startswith("[") and not os.path.exists(text)
        names = _list(flag, text) if listed else [] if text == "null" else list(values)
        one_only = self.dest in ("data.target", "data.label_column")
        if one_only and earlier and names not in ([], earlier):
            raise InputError(f"{flag} is given twice, as {listing(earlier)} and {text}. Give one.")
        if self.dest == "data.target" and len(names) > 1:
            raise InputError(f"A run has one target, and {flag} names {listing(names)}. Give one.")
        names = names if text == "null" or names == earlier else earlier + names
        self._typed = config, names
        single = len(names) == 1 and self.dest in ("data.source", "data.target")
        config[self.dest] = None if text == "null" else names[0] if single else names


def _list(flag: str, text: str) -> list[str]:
    try:
        names = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{text} is no list of names. Write [A,B,C], or repeat {flag}.")
    return names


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


def _no_term(name: str) -> InputError:
    return InputError(
        f"There is no loss term '{name}' with that setting. Check its name, and put this flag "
        "after a --config method/NAME that has it."
    )


def _complaint(error: Exception) -> InputError:
    """The parser's own, on one line."""
    text = re.sub(r"\s+", " ", str(error)).replace("Parser key ", "")
    if term := re.search(r"NestedArg\(key='(\w+)\.init_args", text):
        return _no_term(term[1])
    return InputError(f"{text[:450]}. Correct it; --help describes it. Write a list as [16,8].")
