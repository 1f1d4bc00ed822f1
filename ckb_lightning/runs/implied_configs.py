"""Choosing the shipped configs that a new fit uses without being asked.

A shipped config is a YAML file that comes with the package. There are two kinds. A *preset* suits
one kind of data: ``features``, ``signals``, ``texts`` or ``images``. The preset ``multilingual``
adds to ``texts``, and ``frozen`` or ``fine_tune`` adds to ``images``. The *method*,
``method/recommended``, says how to adapt. The user's own settings override them all.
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
from ckb_lightning.data.settings import plain_settings, resolve_target
from ckb_lightning.readers.formats import choose_config, read
from ckb_lightning.readers.one_table import UnlabelledRows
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

    has_method = decides_method(given)
    names = _implied_presets(given, data, config_files, has_method)
    if not has_method:
        names.append("method/recommended")
    return names


def decides_method(given: Mapping[str, Any]) -> bool:
    """Return whether the settings that a user gave, by dotted keys, decide how the model adapts.

    To give loss terms is to choose a method. A subclass of the model keeps its own default, and so
    does a standard benchmark such as Office-31, whose default is the method of the CKB paper. The
    exception is ``open_set``, as only the recommended method can find rows of unknown classes.
    """
    if "model.losses" in given:
        return True
    keeps_default = given.get("data.benchmark") or given.get("model_class")
    return bool(keeps_default) and not given.get("model.open_set")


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
    # The user has named the preset ``images``. It only names a backbone, and not how that trains.
    if CONFIG_FOLDER / "images.yaml" in config_files:
        return [_image_training_preset(given)]
    if data["source"] is None or data["benchmark"]:  # A benchmark's source is a name, not a path.
        return []

    sources = as_sources(data["source"])
    # This looks into the first source, and names the preset for its kind of data. It gives None for
    # tensors of an unusual shape.
    preset_name = choose_config(sources[0], _read_options(data, "source"))
    is_backbone_given = "model.backbone" in given

    if preset_name == "texts":
        if is_backbone_given or _are_texts_english(data):
            return ["texts"]
        return ["texts", "multilingual"]  # The second swaps in a backbone for many languages.
    if is_backbone_given or not preset_name:  # The user's own backbone rules out any other preset.
        return []
    if preset_name == "images":
        if has_method:  # The model then keeps its own defaults, which are for images.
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
        target = resolve_target(data["source"], data["target"], plain_settings(data))
        if isinstance(target, UnlabelledRows) and domains[0].row_numbers is None:
            target = None  # The table has no blank label, which the fit reports.
        if target is not None:
            # The target is read in the form of the first source, which the schema describes. A
            # schema needs a task, so it gets a placeholder. ``for_model`` copies that into the
            # options, and ``replace`` puts the user's task back.
            schema = input_schema(domains[0], CLASSIFICATION)
            target_options = _read_options(data, "target").for_model(schema)
            target_options = replace(target_options, task=source_options.task)
            domains.append(read(target, target_options))

    for domain in domains:
        texts = getattr(domain.rows, "texts", ())  # Rows of any other kind have none.
        if not is_english(texts):
            return False
    return True


def _read_options(data: dict[str, Any], side: Literal["source", "target"]) -> ReadOptions:
    # ``plain_settings`` makes paths absolute, and raises an InputError for an invalid setting.
    settings = plain_settings(data)
    options = ReadOptions.from_settings(settings, side)
    target = resolve_target(data["source"], data["target"], settings)
    if side == "source" and isinstance(target, UnlabelledRows):
        options.part = "labelled"
    return options
