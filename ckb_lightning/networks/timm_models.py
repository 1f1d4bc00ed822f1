"""Image backbones from timm: by name, from the Hugging Face hub, from a folder or a checkpoint.

A *backbone* is a feature extractor. A loaded one comes with its *description*, which is the plain
data that rebuilds it from a checkpoint without a download. ``backbones.Backbone`` lists the keys.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import did_you_mean

#: The files of weights that a user may name in place of their folder.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
#: A name with a slash is taken for a transformers model, unless it starts with one of these.
_TIMM_PREFIXES = ("timm/", "hf-hub:", "local-dir:")
#: A stored model's arguments are dropped if they start with one of these. They would choose the
#: weights or the head, which ``_create_model`` decides itself.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache", "num_classes")


class _ModelConfig(NamedTuple):
    """The arguments for ``timm.create_model``, and whether the model takes only one image size."""

    arguments: dict[str, Any]
    has_fixed_size: bool


def timm_name(name: str) -> str | None:
    """Return how timm spells a model, or None if the model is one for transformers.

    Args:
        name: A model's name, its repository on the hub, its folder, or its file of weights.

    Raises:
        InputError: If ``name`` is a file that does not say which model it is for.

    Example:
        >>> timm_name("timm/resnet18"), timm_name("facebook/dinov2-small")
        ('resnet18', None)
    """
    path = Path(name).expanduser()
    if path.is_file():
        has_config = (path.parent / "config.json").is_file()
        if path.name not in _WEIGHT_FILES or not has_config:
            raise InputError(
                f"{name} does not say which model it is for. Give a folder with config.json and "
                "model.safetensors, as timm's save_for_hf and transformers' save_pretrained write."
            )
        path = path.parent

    if (path / "config.json").is_file():
        if "architecture" in _read_config(path):  # Only timm writes this key.
            return f"local-dir:{path}"
        return None

    if "/" in name and not name.startswith(_TIMM_PREFIXES):
        return None
    return name.removeprefix("timm/")


def load_timm_model(
    name: str, pretrained: bool, size: Sequence[int] | None
) -> tuple[nn.Module, dict[str, Any]]:
    """Return a timm model without its classifier, and its description.

    Args:
        name: The result of ``timm_name``.
        pretrained: Whether to load its weights.
        size: The images' (height, width). A model that takes only one size is built for this one,
            or with None for its published size. Any other model ignores it.

    Raises:
        InputError: If timm has no such model.
    """
    origin, _, location = name.partition(":")
    if origin == "hf-hub":
        config = _config_from_hub(location)
    elif origin == "local-dir":
        config = _config_from_folder(Path(location))
    else:
        # The name is one of timm's own, with no origin before a colon and no stored arguments.
        config = _config_from_registry(name, arguments={})
    return _create_model(name, config, pretrained, size)


def restore_timm_model(description: dict[str, Any], n_classes: int = 0) -> nn.Module:
    """Rebuild a checkpoint's timm model with random weights. Nothing is fetched from anywhere.

    With ``n_classes`` at 0, it has no classifier.
    """
    name = description["architecture"]  # It is timm's own name, wherever the weights came from.
    arguments = description.get("model_args") or {}
    config = _config_from_registry(name, arguments)
    size = description.get("size")
    model, _ = _create_model(name, config, pretrained=False, size=size, n_classes=n_classes)
    return model


def _config_from_hub(repository: str) -> _ModelConfig:
    import timm

    pretrained_config, _, arguments = timm.models.load_model_config_from_hf(repository)
    return _ModelConfig(arguments, bool(pretrained_config.get("fixed_input_size")))


def _config_from_folder(folder: Path) -> _ModelConfig:
    config = _read_config(folder)
    arguments = config.get("model_args", {})
    # A file with no "pretrained_cfg" is taken to have those settings at its top level.
    pretrained_config = config.get("pretrained_cfg", config)
    return _ModelConfig(arguments, bool(pretrained_config.get("fixed_input_size")))


def _config_from_registry(name: str, arguments: dict[str, Any]) -> _ModelConfig:
    """Return the configuration of one of timm's own models.

    A name with an origin, such as "hf-hub:", is refused, so a checkpoint cannot cause a download.
    """
    import timm

    if ":" in name or not timm.is_model(name):
        hint = did_you_mean(name, [*timm.list_models(), "lenet", "alexnet"])  # It may be "".
        raise InputError(
            f"There is no backbone '{name}'{hint}. Use a timm name, a Hugging Face name such as "
            "facebook/dinov2-small, a model's folder, lenet, alexnet, rocket for signals, or none "
            "for vectors."
        )
    pretrained_config = timm.models.get_pretrained_cfg(name)
    return _ModelConfig(arguments, getattr(pretrained_config, "fixed_input_size", False))


def _create_model(
    name: str,
    config: _ModelConfig,
    pretrained: bool,
    size: Sequence[int] | None,
    n_classes: int = 0,
) -> tuple[nn.Module, dict[str, Any]]:
    """Return the model and its description. With ``n_classes`` at 0, it has no classifier."""
    import timm

    arguments = {
        key: value
        for key, value in config.arguments.items()
        if not key.startswith(_LOADING_ARGUMENTS)
    }
    resizing: dict[str, Any] = {}
    if size and config.has_fixed_size:
        resizing["img_size"] = tuple(size)
    all_arguments = arguments | resizing
    model: Any = timm.create_model(
        name, pretrained=pretrained, num_classes=n_classes, **all_arguments
    )

    pretrained_config = model.pretrained_cfg
    description = {
        "architecture": pretrained_config["architecture"],
        # A few models keep a layer of their head, whose output is not ``num_features`` wide.
        "width": getattr(model, "head_hidden_size", model.num_features),
        "mean": list(pretrained_config["mean"]),
        "std": list(pretrained_config["std"]),
    }
    if arguments:
        description["model_args"] = arguments
    if pretrained_config.get("fixed_input_size"):
        default_size = pretrained_config["input_size"][1:]
        description["size"] = list(resizing.get("img_size", default_size))
    return model, description


def _read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text("utf-8"))
