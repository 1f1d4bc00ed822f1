"""The flags of the commands that come after a fit, and what those commands take from a config.

``predict``, ``test``, ``suggest``, ``monitor`` and ``export`` train nothing, so they have small
parsers that import no Lightning. They still accept a fit's whole ``config.yaml``, and take from it
only the settings that they have. Flags override configs, whatever their order.

A *key* is a setting's dotted name, such as ``data.target``. A setting is *typed* if it came as a
flag, and *configured* if it came from a config.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from torch import nn

from ckb_lightning.core.defaults import DEFAULT_SUGGESTED_ROWS, DEFAULT_WANTED_ACCURACY
from ckb_lightning.core.errors import InputError
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.readers.batch_names import Period
from ckb_lightning.runs import options
from ckb_lightning.runs.config_files import flatten_groups, load_config
from ckb_lightning.runs.lightning_forms import translate_flags
from ckb_lightning.runs.options import Flag
from ckb_lightning.runs.setting_errors import check_known, missing_checkpoint_error, parser_error
from ckb_lightning.runs.setting_keys import keys_of_flags, select_group, setting_of
from ckb_lightning.runs.stored_data_settings import labels_are_for_another_target
from ckb_lightning.runs.user_classes import import_class, searching_working_folder
from ckb_lightning.storage.shipped_configs import find_config

_CHECKPOINT_FLAG = Flag(str | None, None, "The model: a fit's last.ckpt.")
_BACKBONE_FLAG = Flag(nn.Module | None, None, "The class of a custom backbone.")
_ACCELERATOR_FLAG = Flag(str, "auto", "Where to compute: auto, cpu or gpu.")
_CSV_OUTPUT_FLAG = Flag(str | None, None, "The CSV file. By default a new name.")

#: Each command's own flags.
_COMMAND_FLAGS = {
    "predict": {
        "output": _CSV_OUTPUT_FLAG,
        "probabilities": options.PROBABILITIES_FLAG,
        "embeddings": Flag(bool, False, "Add the embeddings."),
        "interval": Flag(float | None, None, "In regression, add a range with this coverage."),
        "heat_maps": Flag(
            str | None, None, "A new folder for a picture of where it looks in each image."
        ),
        **options.DECISION_FLAGS,
        **options.WANTED_RATE_FLAGS,
    },
    "test": {
        "wanted_accuracy": Flag(float, DEFAULT_WANTED_ACCURACY, "Find the confidence that has it."),
        "against": Flag(
            str | None, None, "Another checkpoint, to learn which of the two is better."
        ),
        **options.DECISION_FLAGS,
        **options.WANTED_RATE_FLAGS,
    },
    "suggest": {
        "count": Flag(int, DEFAULT_SUGGESTED_ROWS, "How many rows."),
        "output": _CSV_OUTPUT_FLAG,
        "random": Flag(bool, False, "Draw a plain sample, to check a model on."),
        "against": Flag(
            str | None, None, "Another checkpoint: draw rows on which the two disagree."
        ),
    },
    "monitor": {
        "by": Flag(
            str | None, None, "A table's column. Each value, or each period of dates, is a batch."
        ),
        "period": Flag(Period | None, None, "Of the dates in --by. By default a month."),
        "output": Flag(
            str | None, None, "The folder for the page and its JSON. By default a new one."
        ),
        "append": Flag(bool, False, "Keep the folder's earlier batches."),
        "fail_on_drift": Flag(
            bool, False, "Exit with status 3 if a new batch has drifted, or its score fell."
        ),
        "log_report": options.LOG_REPORT_FLAG,
        **options.DECISION_FLAGS,
    },
    "export": {
        "output": Flag(str | None, None, "A .onnx or .pt2 file, or a folder for both."),
        "original": Flag(bool, False, "Write the timm or Hugging Face model that it began as."),
        **options.DECISION_FLAGS,
    },
}
#: The flags of ``ckb predict`` that ask for a Lightning Trainer.
TRAINER_FLAGS = {
    "trainer.devices": Flag(list[int] | int | str | None, None, "How many to use. By default one."),
    "trainer.num_nodes": Flag(int | None, None, "How many computers share the work."),
    "trainer.precision": Flag(int | str | None, None, "Such as bf16-mixed. By default float32."),
}

#: The data's settings that name a new target, and say how to read it.
_NEW_TARGET_SETTINGS = (
    "target",
    "target_labels",
    "label_column",
    "id_column",
    "group_column",
    "series_column",
    "time_column",
    "exclude_columns",
    "missing_values",
    "decimal",
    "dayfirst",
    "encoding",
    "delimiter",
    "header",
    "sheet",
    "filter_column",
    "filter_values",
    "image_root",
    "first_label",
    "channels_last",
)
#: The data's settings of a command that can read a new target or the fit's own.
_ANY_TARGET_SETTINGS = (
    *_NEW_TARGET_SETTINGS,
    "target_sheet",
    "target_image_root",
    "text_column",
    "benchmark",
    "root",
    "skip_unreadable",
)
#: The data's settings that each command has as flags. The ``source`` serves a wanted rate, whose
#: threshold may be chosen on the source's held-out rows. ``export`` reads a target only to fit the
#: head of an original model.
_DATA_SETTINGS = {
    "predict": (*_ANY_TARGET_SETTINGS, "source", "batch_size", "num_workers"),
    "test": (*_ANY_TARGET_SETTINGS, "source"),
    "suggest": (*_ANY_TARGET_SETTINGS, "seed"),
    "monitor": _NEW_TARGET_SETTINGS,
    "export": ("target", "image_root"),
}


@dataclass
class CommandSettings:
    """The settings of one command, from its flags and its configs.

    Attributes:
        flags: The value of every flag of the command, with defaults. For the data, use ``data``.
        data: The data's settings that the user gave, by names such as ``target``. There are no
            defaults, as the checkpoint supplies the rest.
        backbone: The user's own backbone if its class was named, and otherwise None.
        logger: A config's ``trainer.logger`` as YAML gives it, or None if that describes no logger.
        config_files: The configs that were read.
    """

    flags: Namespace
    data: dict[str, Any]
    backbone: nn.Module | None
    logger: dict[str, object] | list[object] | str | None
    config_files: list[Path]


def parse(command: str, args: Sequence[str]) -> CommandSettings:
    """Return the settings of ``ckb COMMAND ARGS``.

    Raises:
        InputError: If a setting is unknown, invalid or only for training, or if no checkpoint is
            named.
    """
    args = translate_flags(args)
    parser = _build_parser(command)
    _refuse_training_flags(command, args, parser)
    typed = options.parse_flags(parser, args, defaults=False)
    config_names = typed.pop("config", None) or []
    config_files = [find_config(name) for name in config_names]
    configured = _read_configs(config_files, command)

    flags = _merge_flags(parser, configured, typed)
    if not flags.ckpt_path:
        raise missing_checkpoint_error(command)

    data = select_group(configured, "data")
    typed_data = vars(typed.get("data", Namespace()))
    # A config's target_labels are for that config's target, and are dropped if another is typed.
    if labels_are_for_another_target(config_files, typed_data):
        del data["target_labels"]
    data |= typed_data

    if flags.model_class is not None:
        import_class(flags.model_class)  # A checkpoint looks for its subclass among those imported.
    # This builds the user's own backbone, if its class was named.
    instantiated = parser.instantiate(Namespace({"model": flags.model}))
    backbone = instantiated.model.backbone
    logger = configured.get("trainer.logger")
    if not isinstance(logger, dict | list | str):  # True and False describe no logger.
        logger = None
    return CommandSettings(flags, data, backbone, logger, config_files)


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings whose value is not None."""
    return {key: value for key, value in settings.items() if value is not None}


def _build_parser(command: str) -> ArgumentParser:
    parser = options.new_parser(command)
    options.add_flags(parser, {"ckpt_path": _CHECKPOINT_FLAG})
    options.add_flags(parser, _COMMAND_FLAGS[command])
    # The parser only collects the names of the configs, as it would refuse most of their settings.
    parser.add_argument(
        "-c",
        "--config",
        action="append",
        help="A run's config.yaml, another YAML file, or wandb. Flags go over it.",
    )
    options.add_flags(parser, {"model.backbone": _BACKBONE_FLAG})
    options.add_flags(parser, {"model_class": options.MODEL_CLASS_FLAG})
    options.add_data_flags(parser, _DATA_SETTINGS[command])
    if command != "export":
        options.add_flags(parser, {"trainer.accelerator": _ACCELERATOR_FLAG})
    if command == "predict":
        options.add_flags(parser, TRAINER_FLAGS)
    return parser


def _refuse_training_flags(command: str, args: Sequence[str], parser: ArgumentParser) -> None:
    """Refuse any flag of the model or the Trainer that the command's parser does not have."""
    defaults = parser.get_defaults()
    for key in keys_of_flags(args):
        # ``setting_of`` keeps a key's first two parts, so model.backbone.init_args.X passes.
        if key.startswith(("model.", "trainer.")) and setting_of(key) not in defaults:
            raise InputError(
                f"'ckb {command}' trains nothing, and has no setting '{key}'. Leave it out."
            )


def _read_configs(config_files: Sequence[Path], command: str) -> dict[str, Any]:
    """Return the configs' settings that are not null, by key. Later configs override earlier ones.

    Raises:
        InputError: If a config has a setting that neither a fit nor this command knows.
    """
    data_keys = [f"data.{name}" for name in DomainPair.setting_names()]
    # Any key within "model" or "trainer" passes, as checking those would need Lightning.
    known_keys = [*options.FIT_FLAGS, *_COMMAND_FLAGS[command], *data_keys, "model", "trainer"]

    configured: dict[str, Any] = {}
    for path in config_files:
        settings = flatten_groups(load_config(path))
        check_known(settings, known_keys)
        configured |= without_nulls(settings)

    # Only a custom backbone is kept, which is a dict with a class path. The checkpoint can rebuild
    # one that goes by a name.
    if not isinstance(configured.get("model.backbone"), dict):
        configured.pop("model.backbone", None)
    return configured


def _merge_flags(
    parser: ArgumentParser, configured: Mapping[str, object], typed: Namespace
) -> Namespace:
    """Return the value of every flag: as it was typed, or else from a config, or else its default.

    The configs' settings of the data are left out, as are those for which the parser has no flag.
    """
    flags = parser.get_defaults()
    applicable = {}
    for key, value in configured.items():
        if key in flags and not key.startswith("data."):
            applicable[key] = value

    try:
        with searching_working_folder():  # A config may name the class of a backbone.
            flags.update(parser.parse_object(applicable, defaults=False))
    except argparse.ArgumentError as error:
        raise parser_error(error) from error
    flags.update(typed)
    return flags
