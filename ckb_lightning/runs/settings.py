"""One order for settings: defaults, implied configs, the checkpoint, then configs and flags."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.cli import LightningArgumentParser

from ckb_lightning.core.errors import InputError, InputWarning, warn
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.data.settings import plain_settings
from ckb_lightning.prediction.checkpoints import (
    Checkpoint,
    data_settings,
    plain_only,
    read_checkpoint,
)
from ckb_lightning.readers.formats import form_of, preset, read
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.several_sources import as_sources
from ckb_lightning.readers.texts import is_english
from ckb_lightning.runs.decision_request import THRESHOLD_SETTINGS
from ckb_lightning.runs.options import check_known, flag_names, setting_of
from ckb_lightning.runs.parser import build_parser, parse
from ckb_lightning.runs.stored_data_settings import (
    check_task,
    labels_are_for_another_target,
    remembered_data,
)
from ckb_lightning.storage.shipped_configs import FOLDER

#: The Trainer's settings that shape a run. A checkpoint keeps them, so that it alone can resume.
KEPT = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "precision", "log_every_n_steps"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_train_batches", "limit_val_batches"),
    *("devices", "num_nodes", "sync_batchnorm"),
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
        given: The keys that the user gave, such as ``model.lr``.
        typed: Those of them that came as flags or from Python, and not from a config.
        files: The config files.
        origin: The checkpoint of ``init_from``.
    """

    config: Namespace
    objects: dict[str, Any]
    given: set[str]
    typed: set[str]
    files: list[Path]
    checkpoint: dict[str, Any] | None
    parser: LightningArgumentParser
    origin: dict[str, Any] | None = None

    def arguments(self, group: str) -> dict[str, Any]:
        """For the model, the data or the Trainer, with the classes that they name built."""
        built = self.parser.instantiate(Namespace({group: self.config[group].clone()}))[group]
        return vars(built) | self.objects_in(group)

    def objects_in(self, group: str) -> dict[str, Any]:
        prefix = f"{group}."
        return {k.removeprefix(prefix): x for k, x in self.objects.items() if k.startswith(prefix)}

    def given_in(self, group: str) -> set[str]:
        return {key.split(".")[1] for key in self.given if key.startswith(f"{group}.")}

    def plain(self) -> dict[str, Any]:
        return yaml.safe_load(self.parser.dump(self.config, skip_unset=False, skip_validation=True))


def resolve(
    command: str, args: Sequence[str], objects: Mapping[str, Any] | None = None
) -> Resolved:
    """Merge the settings of ``ckb COMMAND ARGS``. Configs and flags count from left to right."""
    parser, objects = build_parser(command), dict(objects or {})
    check_known(objects, list(parser.get_defaults().keys()))
    if objects.get("model.losses") is not None:  # As in a config, they name a whole method.
        objects.setdefault("model.self_training", None)
    flags = parse(parser, [x for x in args if not x.startswith("--print_config")], defaults=False)
    given = {setting_of(key): x for key, x in flags.config.items()} | objects
    # A run's config.yaml has a null there, which must not undo an earlier flag.
    path = given.get("ckpt_path") or next(iter(_checkpoint_flags(args)), None)
    checkpoint, origin, implied = read_checkpoint(path) if path else None, None, []
    if checkpoint and given.get("init_from") and not flags.files:
        raise InputError("--ckpt_path resumes a run, and --init_from starts a new one. Give one.")
    if not checkpoint:
        if command not in ("fit", "benchmark"):
            raise InputError(
                f"'ckb {command}' needs a trained model. Add --ckpt_path with a fit's last.ckpt."
            )
        origin = given.get("init_from") and read_checkpoint(given["init_from"])
        implied = _implied(parser, given, flags.files)
    merged = parse(parser, [*(f"--config={name}" for name in implied), *args])
    config = merged.config
    config.ckpt_path = path
    typed = {setting_of(name) for name in flag_names(args)} | objects.keys()
    found = Resolved(config, objects, set(given), typed, flags.files, checkpoint, parser, origin)
    if not 0 <= config.seed_everything < 2**32:
        raise InputError(f"seed_everything must be from 0 to {2**32 - 1}. Choose another seed.")
    _drop_labels_of_another_target(found)
    if origin:
        _start_from(origin, found)
    if checkpoint:
        _take_from(checkpoint, found, resuming=command in ("fit", "benchmark"))
    _settle_length(config.trainer, objects, merged.shipped_lengths)
    return found


def refuse_change(name: str, value: Any, stored: Any) -> None:
    if name == "model.losses" and isinstance(value, dict) and list(value) != list(stored or ()):
        value, stored = list(value), list(stored or ())
    raise InputError(
        f"{name} is {value}, which differs from the checkpoint's {stored}. It cannot be changed: "
        "leave the setting out, or start a new fit."
    )


def _drop_labels_of_another_target(found: Resolved) -> None:
    data = vars(found.config.data) | found.objects_in("data")
    typed = {name: value for name, value in data.items() if f"data.{name}" in found.typed}
    if not labels_are_for_another_target(found.files, typed):
        return
    if not found.checkpoint:  # A resumed fit checks its target, and takes the checkpoint's labels.
        warn(
            f"The config's target_labels are not used, as they are for another target. If they "
            f"suit this one, add --data.target_labels {data['target_labels']}."
        )
    found.config.data.target_labels = None
    found.given.discard("data.target_labels")


def _checkpoint_flags(args: Sequence[str]) -> list[str]:
    after = [b for a, b in pairwise(args) if a == "--ckpt_path"]
    joined = [x.partition("=")[2] for x in args if x.startswith("--ckpt_path=")]
    return [path for path in after + joined if path != "null"]


def _implied(
    parser: LightningArgumentParser, given: Mapping[str, Any], files: list[Path]
) -> list[str]:
    """The data's preset, unless a backbone is named, and the method, unless one is."""
    data = {key[5:]: x for key, x in given.items() if key.startswith("data.")}
    data = vars(parser.get_defaults().data) | data
    chosen = "model.losses" in given or (data["benchmark"] and not given.get("model.open_set"))
    method = [] if chosen else ["method/recommended"]
    if FOLDER / "images.yaml" in files and not given.get("init_from"):
        return [_affordable(given), *method]
    if data["source"] is None or data["benchmark"] or given.get("init_from"):
        return method
    sources, options = as_sources(data["source"]), ReadOptions.of(plain_settings(data), "source")
    name = preset(sources[0], options)
    if "model.backbone" in given:
        return ["texts", *method] if name == "texts" else method
    if name == "images":
        return [_affordable(given), "images", *method] if method else []
    if name == "texts" and not _are_english(sources, data):
        return ["texts", "multilingual", *method]
    return [name, *method] if name else method


def _affordable(given: Mapping[str, Any]) -> str:
    """Whether images get a frozen backbone. To fine-tune would take a CPU hours."""
    on_cpu = given.get("trainer.accelerator") == "cpu" or not CUDAAccelerator.is_available()
    return "frozen" if given.get("model.freeze_backbone", on_cpu) else "fine_tune"


def _are_english(sources: Sequence[Any], data: dict[str, Any]) -> bool:
    """The target counts too, as its language may be what has shifted."""
    options = ReadOptions.of(plain_settings(data), "source")
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # The fit gives them.
        domains = [read(source, options) for source in sources]
        if data["target"] is not None:
            form = form_of(domains[0], CLASSIFICATION)
            later = ReadOptions.of(plain_settings(data), "target").for_model(form)
            domains.append(read(data["target"], replace(later, task=options.task)))
    return all(is_english(getattr(domain.rows, "texts", ())) for domain in domains)


def _settle_length(
    trainer: Namespace, objects: Mapping[str, Any], shipped: list[tuple[str, int]]
) -> None:
    """A shipped config's length gives way to a length of the other kind."""
    unset = {"max_epochs": None, "max_steps": -1}
    lengths = {name: objects.get(f"trainer.{name}", trainer[name]) for name in unset}
    for name, value in shipped:
        if lengths[name] == value and all(x not in (None, -1) for x in lengths.values()):
            trainer[name] = lengths[name] = unset[name]
    if lengths == unset and trainer.max_time is None:
        trainer.max_epochs = 150


def _start_from(origin: dict[str, Any], found: Resolved) -> None:
    """A new run reads files and trains as the first did, but on its own data and seed."""
    config = found.config
    check_task(origin, config.data.task)
    if "://" not in config.init_from:
        config.init_from = os.path.abspath(os.path.expanduser(config.init_from))
    data = data_settings(origin)
    for name in (data.keys() & vars(config.data)) - found.given_in("data") - _OF_ONE_RUN:
        config.data[name] = data[name]
    lengths = {"max_epochs", "max_steps"}
    if not (lengths | {"max_time"}) & found.given_in("trainer"):
        # A Trainer of the user's own leaves no length. The presets' then stands in.
        for name, value in plain_only(origin.get("ckb_trainer", {"max_steps": 400})).items():
            if name in lengths:
                config.trainer[name] = value


def _take_from(checkpoint: Checkpoint, found: Resolved, resuming: bool) -> None:
    """Put the checkpoint's settings wherever the user gave none."""
    config, given = found.config, found.given
    given_data = {name: config.data[name] for name in found.given_in("data")}
    data = remembered_data(checkpoint, given_data | found.objects_in("data"), resuming)
    trainer = plain_only(checkpoint.get("ckb_trainer", {})) if resuming else {}
    if {"max_epochs", "max_steps"} & found.given_in("trainer"):  # A new length replaces the old.
        trainer = {k: v for k, v in trainer.items() if k not in ("max_epochs", "max_steps")}
    if resuming:
        seeds = {
            "seed_everything": checkpoint["ckb"].get("seed", 0) % 2**32,
            "data.seed": data.get("seed"),
        }
        for key, seed in seeds.items():
            if key in given and type(config[key]) is int and seed not in (None, config[key]):
                refuse_change(key, config[key], seed)
        config.seed_everything = seeds["seed_everything"]
        if all(config[name] is None for name in THRESHOLD_SETTINGS):
            config.update(Namespace(plain_only(checkpoint.get("ckb_wanted", {}))))
    for name in data.keys() & vars(config.data):
        if f"data.{name}" not in given or config.data[name] is None:
            config.data[name] = data[name]
    for name in (trainer.keys() & KEPT) - found.given_in("trainer"):
        config.trainer[name] = trainer[name]
