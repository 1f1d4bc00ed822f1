"""Choosing the shipped configs that a new fit uses without being asked.

There are two kinds. A *preset* suits one kind of data: ``features``, ``signals``, ``texts`` or
``images``. The *method*, ``method/recommended``, says how to adapt. They go beneath the user's own
settings, which override them.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from jsonargparse import Namespace
from lightning.pytorch.accelerators import CUDAAccelerator

from ckb_lightning.core.errors import InputWarning
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.data.settings import plain_settings
from ckb_lightning.readers.formats import choose_config, read
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.schemas import input_schema
from ckb_lightning.readers.several_sources import as_sources
from ckb_lightning.readers.texts import is_english
from ckb_lightning.runs.setting_keys import select_group
from ckb_lightning.storage.shipped_configs import CONFIG_FOLDER


def implied_configs(
    given: Mapping[str, Any], defaults: Namespace, config_files: Sequence[Path]
) -> list[str]:
    """Return the names of the shipped configs that a fit implies, in the order in which they apply.

    Args:
        given: The settings that the user gave, by dotted keys such as ``data.source``.
        defaults: The parser's default for every setting.
        config_files: The configs that the user named.
    """
    data = vars(defaults.data) | select_group(given, "data")

    # A method is named by its loss terms. A benchmark of the paper's keeps the model's own default
    # method, unless the model has to find unknown classes.
    keeps_paper_method = data["benchmark"] and not given.get("model.open_set")
    has_method = bool("model.losses" in given or keeps_paper_method)

    names = _implied_presets(given, data, config_files, has_method)
    if not has_method:
        names.append("method/recommended")
    return names


def _implied_presets(
    given: Mapping[str, Any], data: dict[str, Any], config_files: Sequence[Path], has_method: bool
) -> list[str]:
    """Return the presets for the source's kind of data, unless the user's settings rule them out.

    Args:
        given: The settings that the user gave, by dotted keys.
        data: Every setting of the data, by its name, with the defaults filled in.
        config_files: The configs that the user named.
        has_method: Whether the method is decided, so that the recommended one is not implied.
    """
    if given.get("init_from"):  # The checkpoint has the model's settings.
        return []
    if CONFIG_FOLDER / "images.yaml" in config_files:
        return [_image_training_preset(given)]
    if data["source"] is None or data["benchmark"]:
        return []

    sources = as_sources(data["source"])
    preset_name = choose_config(sources[0], _read_options(data, "source"))
    has_backbone = "model.backbone" in given

    if preset_name == "texts":
        if has_backbone or _are_texts_english(data):
            return ["texts"]
        return ["texts", "multilingual"]
    if has_backbone or not preset_name:
        return []
    if preset_name == "images":
        if has_method:
            return []
        return [_image_training_preset(given), "images"]
    return [preset_name]


def _image_training_preset(given: Mapping[str, Any]) -> str:
    """Return ``"frozen"`` or ``"fine_tune"``, which says whether an image backbone learns.

    Unless the user has chosen, it is frozen on a CPU, where to fine-tune would take hours.
    """
    is_on_cpu = given.get("trainer.accelerator") == "cpu" or not CUDAAccelerator.is_available()
    if given.get("model.freeze_backbone", is_on_cpu):
        return "frozen"
    return "fine_tune"


def _are_texts_english(data: dict[str, Any]) -> bool:
    """Read the sources and the target, and return whether all of them are in English.

    The target counts too, as its language may be what has shifted.
    """
    source_options = _read_options(data, "source")
    # The fit reads the data again, and gives its warnings then.
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        domains = [read(source, source_options) for source in as_sources(data["source"])]
        if data["target"] is not None:
            # The target is read in the form of the first source, but for the user's own task.
            schema = input_schema(domains[0], CLASSIFICATION)
            target_options = _read_options(data, "target").for_model(schema)
            target_options = replace(target_options, task=source_options.task)
            domains.append(read(data["target"], target_options))

    for domain in domains:
        texts = getattr(domain.rows, "texts", ())
        if not is_english(texts):
            return False
    return True


def _read_options(data: dict[str, Any], side: Literal["source", "target"]) -> ReadOptions:
    return ReadOptions.from_settings(plain_settings(data), side)
