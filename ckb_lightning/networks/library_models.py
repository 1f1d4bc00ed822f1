"""Whole classifiers of timm and of Hugging Face transformers, as plain data and back.

A user may start a fit from such a classifier. Its *description* lets a checkpoint rebuild it with
no download and none of the user's code. The checkpoint's weights are then loaded into it.
"""

import json
from collections import Counter
from typing import Any

import torch
from torch import nn

from ckb_lightning.core.errors import InputError, import_optional
from ckb_lightning.core.randomness import seeded_torch
from ckb_lightning.networks.folding import is_same_output
from ckb_lightning.networks.heads import copy_module
from ckb_lightning.networks.hugging_face import describe_config, restore_config
from ckb_lightning.networks.timm_models import restore_timm_model

#: The entries of a timm model's ``pretrained_cfg`` that say how to prepare its images.
_TIMM_PREPROCESSING = ("mean", "std", "input_size", "crop_pct", "crop_mode", "interpolation")


def is_timm_model(model: nn.Module) -> bool:
    return "architecture" in getattr(model, "pretrained_cfg", {})


def is_transformers_model(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(model, "base_model_prefix")


def declared_classes(classifier: Any, n_classes: int) -> list[str] | None:
    """Return the class names that a classifier carries, or None if it has none for each output.

    A name that several classes share, as ImageNet's "crane" is, gets each one's index after it.
    """
    names: list[str] = []
    if is_transformers_model(classifier):
        id2label = classifier.config.id2label or {}
        names = [str(id2label[index]) for index in sorted(id2label)]
    elif is_timm_model(classifier):
        names = [str(name) for name in classifier.pretrained_cfg.get("label_names") or []]

    placeholders = [f"LABEL_{index}" for index in range(n_classes)]  # Transformers' own default.
    if len(names) != n_classes or names == placeholders:
        return None

    counts = Counter(names)
    for index, name in enumerate(names):
        if counts[name] > 1:
            names[index] = f"{name} ({index})"
    return names


def describe_library_model(classifier: nn.Module) -> dict[str, Any] | None:
    """Return the description of a classifier, or None if plain data would not rebuild it."""
    library = type(classifier).__module__.partition(".")[0]  # A user's subclass is of neither.
    if library == "transformers" and is_transformers_model(classifier):
        description = {
            "class": type(classifier).__name__,
            "config": describe_config(classifier.config),
        }
    elif library == "timm" and is_timm_model(classifier):
        description = _describe_timm_model(classifier)
    else:
        return None

    with seeded_torch(0):  # The trial leaves the caller's random numbers as they were.
        if _rebuilds(description, classifier):
            return description
    return None


def rebuild_library_model(description: dict[str, Any]) -> nn.Module:
    """Return the classifier of a description, with random weights.

    Raises:
        InputError: If the description names anything but a model of its library.
    """
    if "architecture" in description:
        model: Any = restore_timm_model(description, n_classes=description["classes"])
        model.pretrained_cfg.update(description["preprocessing"])
        return model

    transformers = import_optional(
        "transformers", extra="huggingface", purpose="This checkpoint's classifier"
    )
    model_class = getattr(transformers, description["class"], None)
    if not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        raise InputError(
            f"This release of transformers has no model {description['class']}. Upgrade it."
        )
    return model_class(restore_config(transformers, description["config"]))


def _describe_timm_model(model: Any) -> dict[str, Any]:
    config = model.pretrained_cfg
    preprocessing = {key: config[key] for key in _TIMM_PREPROCESSING if key in config}
    description = {
        "architecture": config["architecture"],
        "classes": model.num_classes,
        "preprocessing": json.loads(json.dumps(preprocessing)),
    }
    # A transformer may have been built for another size than the published one.
    if image_size := getattr(getattr(model, "patch_embed", None), "img_size", None):
        description["size"] = list(image_size)
    return description


@torch.no_grad()
def _rebuilds(description: dict[str, Any], classifier: nn.Module) -> bool:
    """Return whether a description gives a model that takes the weights, and computes the same.

    It does not if the user has changed a layer, or built the model with unusual arguments.
    """
    try:
        rebuilt = rebuild_library_model(description).eval()
        rebuilt.load_state_dict(classifier.state_dict())
        if "config" in description:  # The configuration holds every argument of the constructor.
            return repr(rebuilt) == repr(classifier)

        channels, *published_size = description["preprocessing"]["input_size"]
        image = torch.randn(1, channels, *description.get("size", published_size))
        original = copy_module(classifier).cpu().float().eval()
        return is_same_output(rebuilt(image), original(image))
    except Exception:  # The libraries raise many kinds, and a description is optional.
        return False
