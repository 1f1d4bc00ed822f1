"""The flags of the commands that come after a fit, and what they take from a config."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from torch import nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.reports.monitored_batches import Period
from ckb_lightning.runs import options
from ckb_lightning.runs.options import TEXT, Flag
from ckb_lightning.runs.stored_data_settings import labels_are_for_another_target
from ckb_lightning.storage.shipped_configs import find_config

_CSV = Flag(TEXT, None, "The CSV file. By default a new name.")
#: Each command's own flags.
_OWN_FLAGS = {
    "predict": {
        "output": _CSV,
        **options.PROBABILITIES,
        "embeddings": Flag(bool, False, "Add the embeddings."),
        "interval": Flag(float | None, None, "In regression, add a range with this coverage."),
        "heat_maps": Flag(
            TEXT, None, "A new folder for a picture of where it looks in each image."
        ),
        **options.DECISION,
        **options.WANTED_RATES,
    },
    "test": {
        "wanted_accuracy": Flag(float, 0.9, "Find the confidence that has it."),
        "against": Flag(TEXT, None, "Another checkpoint, to learn which of the two is better."),
        **options.DECISION,
        **options.WANTED_RATES,
    },
    "suggest": {
        "count": Flag(int, 30, "How many rows."),
        "output": _CSV,
        "random": Flag(bool, False, "Draw a plain sample, to check a model on."),
        "against": Flag(TEXT, None, "Another checkpoint: draw rows on which the two disagree."),
    },
    "monitor": {
        "by": Flag(
            TEXT, None, "A table's column. Each value, or each period of dates, is a batch."
        ),
        "period": Flag(Period | None, None, "Of the dates in --by. By default a month."),
        "output": Flag(TEXT, None, "The folder for the page and its JSON. By default a new one."),
        "append": Flag(bool, False, "Keep the folder's earlier batches."),
        "fail_on_drift": Flag(bool, False, "Exit with status 3 if a new batch has drifted."),
        **options.LOG_REPORT,
        **options.DECISION,
    },
    "export": {
        "output": Flag(TEXT, None, "A .onnx or .pt2 file, or a folder for both."),
        **options.DECISION,
    },
}
#: How a new target is read.
_READING = (
    *("target", "target_labels", "label_column", "id_column", "exclude_columns", "missing_values"),
    *("decimal", "dayfirst", "encoding", "delimiter", "header", "sheet", "image_root"),
    *("first_label", "channels_last"),
)
#: Where a fit's own data is now, and which rows of a target to take.
_OF_THE_FIT = ("target_sheet", "target_image_root", "text_column", "benchmark", "root")
_DATA_FLAGS = {
    "predict": (*_READING, *_OF_THE_FIT, "source", "skip_unreadable", "batch_size", "num_workers"),
    "test": (*_READING, *_OF_THE_FIT, "source", "skip_unreadable"),
    "suggest": (*_READING, *_OF_THE_FIT, "skip_unreadable", "seed"),
    "monitor": _READING,
}
_ACCELERATOR = {"trainer.accelerator": Flag(str, "auto", "Where to compute: auto, cpu or gpu.")}
#: With any of these, a Trainer predicts.
TRAINER_FLAGS = {
    "trainer.devices": Flag(list[int] | int | str | None, None, "How many to use. By default one."),
    "trainer.num_nodes": Flag(int | None, None, "How many computers share the work."),
    "trainer.precision": Flag(int | str | None, None, "Such as bf16-mixed. By default float32."),
}


@dataclass
class Settings:
    """A command's settings, from its flags over its configs.

    Attributes:
        flags: Every flag's value, by its name.
        data: The data's settings that were given.
        backbone: The user's own, if one was named.
        logger: A config's ``trainer.logger`` as plain data, if it has one.
        files: The config files.
    """

    flags: Namespace
    data: dict[str, Any]
    backbone: nn.Module | None
    logger: Any
    files: list[Path]


def parse(command: str, args: Sequence[str]) -> Settings:
    """Return a command's settings. Of a fit's ``config.yaml``, it takes only what it needs."""
    parser = _build_parser(command)
    _refuse_flags_of_training(command, args, parser)
    typed = options.parse_flags(parser, args, defaults=False)
    files = [find_config(name) for name in typed.pop("config", None) or ()]
    stored: dict[str, Any] = {}
    for path in files:
        stored |= _flattened(options.load_config(path), command)
    backbone = stored.get("model.backbone")
    if not isinstance(backbone, dict):  # The checkpoint has any that goes by a name.
        stored.pop("model.backbone", None)

    flags = parser.get_defaults()
    of_command = {
        key: x for key, x in stored.items() if key in flags and not key.startswith("data.")
    }
    try:
        flags.update(parser.parse_object(of_command, defaults=False))
    except argparse.ArgumentError as error:
        raise options.complaint(error) from error
    flags.update(typed)
    if not flags.ckpt_path:
        raise InputError(
            f"'ckb {command}' needs a trained model. Add --ckpt_path with a fit's last.ckpt."
        )
    data = {key.removeprefix("data."): x for key, x in stored.items() if key.startswith("data.")}
    typed_data = vars(typed.get("data", Namespace()))
    if labels_are_for_another_target(files, typed_data):
        del data["target_labels"]
    data |= typed_data
    built = parser.instantiate(Namespace({"model": flags.model}))
    logger = stored.get("trainer.logger")
    is_described = isinstance(logger, dict | list | str)
    return Settings(flags, data, built.model.backbone, logger if is_described else None, files)


def _refuse_flags_of_training(command: str, args: Sequence[str], parser: ArgumentParser) -> None:
    known = parser.get_defaults()
    for name in options.flag_names(args):
        if name.startswith(("model.", "trainer.")) and options.setting_of(name) not in known:
            raise InputError(
                f"'ckb {command}' trains nothing, and has no setting '{name}'. Leave it out."
            )


def _build_parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"ckb {command}", description="", exit_on_error=False, allow_abbrev=False
    )
    options.add_flags(parser, {"ckpt_path": Flag(TEXT, None, "The model: a fit's last.ckpt.")})
    options.add_flags(parser, _OWN_FLAGS[command])
    purpose = "A run's config.yaml, another YAML file, or wandb. Flags go over it."
    parser.add_argument("-c", "--config", action="append", help=purpose)
    purpose = "The class of a custom backbone."
    options.add_flags(parser, {"model.backbone": Flag(nn.Module | None, None, purpose)})
    if command != "export":
        options.add_data_flags(parser, _DATA_FLAGS[command])
        options.add_flags(parser, _ACCELERATOR)
    if command == "predict":
        options.add_flags(parser, TRAINER_FLAGS)
    return parser


def _flattened(config: dict[str, Any], command: str) -> dict[str, Any]:
    """Return a config's settings that are not null, by keys such as ``data.target``."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if key in options.GROUPS and isinstance(value, dict):
            settings |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            settings[key] = value
    of_data = [f"data.{name}" for name in DomainPair.setting_names()]
    known = [*options.FIT_FLAGS, *_OWN_FLAGS[command], *of_data, "model", "trainer"]
    options.check_known(settings, known)
    return {key: value for key, value in settings.items() if value is not None}
