"""One order for settings: defaults, the data's preset, the checkpoint, then configs and flags."""

import os
from argparse import ArgumentError
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from ckb_lightning.data.settings import plain_settings
from ckb_lightning.errors import InputError
from ckb_lightning.modules.checkpoints import read_checkpoint
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.readers.read import preset
from ckb_lightning.readers.several import as_sources
from ckb_lightning.runs.parser import build_parser, check_known, plain_complaint
from ckb_lightning.runs.request import Request

#: The Trainer's settings that shape a run. A checkpoint keeps them, so that it alone can resume.
KEPT = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "precision", "log_every_n_steps"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_train_batches", "limit_val_batches"),
    *("devices", "sync_batchnorm"),
)
#: The data's settings that say where one run's files are.
_OF_ONE_RUN = {
    *("source", "target", "target_labels", "image_root", "target_image_root", "sheet"),
    *("target_sheet", "benchmark", "root", "download", "seed"),
}


@dataclass
class Resolved:
    """A run's settings. The model's own stay in ``checkpoint``, where they name no import.

    Attributes:
        config: Every setting, with classes still named by their paths.
        objects: Values from Python that go over ``config``, by a key such as ``data.source``.
        request: What the user gave.
        origin: The checkpoint of ``init_from``.
    """

    config: Namespace
    objects: dict[str, Any]
    request: Request
    checkpoint: dict[str, Any] | None
    parser: LightningArgumentParser
    origin: dict[str, Any] | None = None

    def arguments(self, group: str) -> dict[str, Any]:
        """For the model, the data or the Trainer, with the classes that they name built."""
        built = self.parser.instantiate(Namespace({group: self.config[group].clone()}))[group]
        own = {k.split(".")[1]: v for k, v in self.objects.items() if k.startswith(f"{group}.")}
        return vars(built) | own

    def plain(self) -> dict[str, Any]:
        return yaml.safe_load(self.parser.dump(self.config, skip_none=False, skip_validation=True))


def resolve(
    command: str,
    args: Sequence[str],
    parser: LightningArgumentParser | None = None,
    objects: Mapping[str, Any] | None = None,
) -> Resolved:
    """Merge the settings of ``ckb COMMAND ARGS``. Configs and flags count from left to right."""
    parser, objects = parser or build_parser(command), dict(objects or {})
    check_known(objects, parser)
    request = Request.read(args, objects)
    given = request.given
    checkpoint = read_checkpoint(given["ckpt_path"]) if given.get("ckpt_path") else None
    config = _parse(parser, request)
    origin = None
    if checkpoint is None:
        origin = (
            read_checkpoint(config.init_from) if config.init_from and command == "fit" else None
        )
        implied = [_preset(config, given, objects)] if origin is None else []
        opens = objects.get("model.open_set", config.model.open_set)
        if (origin or opens) and not any(key.startswith("model.losses") for key in given):
            implied.append("method/recommended")
        if any(implied):
            request = Request.read([*(f"--config={x}" for x in implied if x), *args], objects)
            config = _parse(parser, request)
    elif given.get("init_from") and not request.files:
        raise InputError("--ckpt_path resumes a run, and --init_from starts a new one. Give one.")
    if origin is not None:
        _start_from(origin, config, request)
    config.ckpt_path = given.get("ckpt_path")  # A later config's null does not undo it.
    for key in request.cleared:
        config[key] = -1 if key.endswith("steps") else None
    if not 0 <= config.seed_everything < 2**32:
        raise InputError(f"seed_everything must be from 0 to {2**32 - 1}. Choose another seed.")
    if checkpoint is not None:
        _take_from(checkpoint, config, request, resuming=command == "fit")
    elif command != "fit":
        raise InputError(
            f"'ckb {command}' needs a trained model. Add --ckpt_path with the last.ckpt of a fit."
        )
    if (
        command in ("test", "predict", "suggest")
        and given.get("data.source")
        and not given.get("data.target")
    ):
        raise InputError(f"'ckb {command}' reads the target alone. Give it as --data.target.")
    trainer = config.trainer
    if (trainer.max_epochs, trainer.max_steps, trainer.max_time) == (None, -1, None):
        trainer.max_epochs = None if "trainer.max_steps" in objects else 150
    return Resolved(config, objects, request, checkpoint, parser, origin)


def refuse_change(name: str, value: Any, stored: Any) -> None:
    if name == "model.losses" and isinstance(value, dict) and list(value) != list(stored):
        value, stored = list(value), list(stored)
    raise InputError(
        f"{name} is {value}, which differs from the checkpoint's {stored}. It cannot be changed: "
        "leave the setting out, or start a new fit."
    )


def plain_only(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Only numbers, text and lists of text. Anything else could name a class to import."""

    def plain(value: Any) -> bool:
        if isinstance(value, list):
            return all(isinstance(item, str) for item in value)
        return value is None or isinstance(value, bool | int | float | str)

    return {name: value for name, value in settings.items() if plain(value)}


def _parse(parser: LightningArgumentParser, request: Request) -> Namespace:
    try:
        return parser.parse_args(request.args)
    except ArgumentError as error:
        check_known(request.given, parser)
        raise plain_complaint(error) from error


def _preset(config: Namespace, given: Mapping[str, Any], objects: Mapping[str, Any]) -> str | None:
    """Texts get theirs even with another encoder. Other data gets none if a backbone is named."""
    data = vars(config.data) | {k[5:]: v for k, v in objects.items() if k.startswith("data.")}
    if data["source"] is None or data["benchmark"]:
        return None
    if "model.backbone" in given and not data["text_column"]:
        return None
    return preset(as_sources(data["source"])[0], ReadOptions.of(plain_settings(data), "source"))


def _start_from(origin: dict[str, Any], config: Namespace, request: Request) -> None:
    """A new run reads files and trains as the first did, but on its own data and seed."""
    _check_task(origin, config)
    if "://" not in config.init_from:
        config.init_from = os.path.abspath(os.path.expanduser(config.init_from))
    data = plain_only(origin.get("datamodule_hyper_parameters", {}))
    for name in (data.keys() & vars(config.data)) - request.group("data") - _OF_ONE_RUN:
        config.data[name] = data[name]
    lengths = {"max_epochs", "max_steps"}
    if not (lengths | {"max_time"}) & request.group("trainer"):
        # A Trainer of the user's own leaves no length. The presets' then stands in.
        for name, value in plain_only(origin.get("ckb_trainer", {"max_steps": 400})).items():
            if name in lengths:
                config.trainer[name] = value


def _check_task(checkpoint: Any, config: Namespace) -> None:
    if config.data.task not in (None, task := checkpoint["ckb"]["task"]):
        raise InputError(
            f"The checkpoint is for {task}, not {config.data.task}. Leave data.task out, and any "
            "config that sets it, such as regression."
        )


def _take_from(checkpoint: Any, config: Namespace, request: Request, resuming: bool) -> None:
    """Put the checkpoint's settings wherever the user gave none."""
    given = request.given
    _check_task(checkpoint, config)
    data = plain_only(checkpoint.get("datamodule_hyper_parameters", {})) | {"download": False}
    target = str(config.data.target or "")
    if data.get("benchmark") and (os.path.exists(os.path.expanduser(target)) or ":" in target):
        data |= {} if "data.benchmark" in given else dict.fromkeys(("benchmark", "root", "source"))
    moved = given.get("data.target") is not None and (
        os.path.abspath(str(given["data.target"])) != data.get("target")
    )
    stale = ["target_sheet", "target_image_root"] * moved + ["sheet"] * (moved and not resuming)
    for name in stale + ["target_sheet"] * ("data.sheet" in given and not resuming):
        data.pop(name, None)
    if moved or not resuming:
        data.pop("target_labels", None)  # The model itself knows the rows that it was trained on.
    trainer = plain_only(checkpoint.get("ckb_trainer", {})) if resuming else {}
    if {"max_epochs", "max_steps"} & request.group("trainer"):  # A new length replaces the old.
        trainer = {k: v for k, v in trainer.items() if k not in ("max_epochs", "max_steps")}
    if resuming:
        seeds = {
            "seed_everything": checkpoint["ckb"]["seed"] % 2**32,
            "data.seed": data.get("seed"),
        }
        for key, seed in seeds.items():
            if key in given and type(config[key]) is int and seed not in (None, config[key]):
                refuse_change(key, config[key], seed)
        config.seed_everything = seeds["seed_everything"]
    for name in data.keys() & vars(config.data):
        if f"data.{name}" not in given or config.data[name] is None:
            config.data[name] = data[name]
    for name in (trainer.keys() & KEPT) - request.group("trainer"):
        config.trainer[name] = trainer[name]
