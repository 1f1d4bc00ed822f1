"""A model's arguments: checked, and as the plain data that a checkpoint holds."""

import inspect
import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

import torch

from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.labelling.novelty import check_rate
from ckb_lightning.losses import Labeller, LossTerm
from ckb_lightning.modules.descriptions import describe, rebuild
from ckb_lightning.modules.tasks import Classes, Values
from ckb_lightning.self_training import SelfTraining

#: The arguments that may be objects. ``hparams`` holds their descriptions.
OBJECTS = ("backbone", "losses", "feature_kernel", "label_kernel", "self_training")
_POSITIVE = ("epsilon", "lr", "head_lr_scale", "in_features")
_NOT_NEGATIVE = ("alignment_weight", "warmup", "backbone_lr_scale", "weight_decay")


def checked(
    given: dict[str, Any], task: Classes | Values, cls: type, saved: dict[str, Any] | None
) -> dict[str, Any]:
    """Return valid arguments, with the defaults or a ``saved`` model's values filled in."""
    settings, parameters = dict(given), inspect.signature(cls).parameters
    for name, value in (saved["settings"] if saved else {}).items():
        if name in settings and settings[name] is parameters[name].default:
            settings[name] = rebuild(value)
    count = settings["num_classes"]
    name, fewest = ("num_classes", 2) if isinstance(task, Classes) else ("num_outputs", 1)
    if count is not None and count < fewest:
        raise InputError(f"{name} must be {fewest} or more, got {count}.")
    settings["bottleneck"] = as_widths(settings["bottleneck"])
    if settings["losses"] is None:
        settings["losses"] = {} if settings["self_training"] else task.default_losses()
    for name, value in settings.items():
        kind = parameters[name].annotation
        choices = (*get_args(get_args(kind)[0]), None) if name == "schedule" else get_args(kind)
        if (get_origin(kind) is Literal or name == "schedule") and value not in choices:
            raise InputError(f"{name} must be one of {listing(choices)}, got {value!r}.")
        if name in _POSITIVE and value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be above 0, got {value}.")
        if name in _NOT_NEGATIVE and value is not None and not 0 <= value < math.inf:
            raise InputError(f"{name} must be 0 or more, got {value}.")
    if not 0 <= settings["unfreeze"] < 1:
        raise InputError(f"unfreeze must be from 0 to below 1, got {settings['unfreeze']}.")
    check_rate(settings["false_unknown_rate"])
    if min(settings["bottleneck"], default=settings["in_features"] or 0) < 1:
        raise InputError(f"bottleneck must list widths above 0, got {settings['bottleneck']}.")
    if settings["open_set"] and isinstance(task, Values):
        raise InputError("A regression has no classes, known or unknown. Leave open_set out.")
    check_method(settings["losses"], settings["self_training"], settings["open_set"])
    return settings


def check_method(losses: Any, self_training: Any, open_set: bool) -> None:
    """Refuse loss terms and self-training that are of the wrong type, or do not go together."""
    if not isinstance(losses, Mapping) or not all(isinstance(x, LossTerm) for x in losses.values()):
        raise InputError(
            "losses must map names to terms of ckb_lightning.losses, as in {'ckb': CKBTerm()}."
        )
    if not isinstance(self_training, SelfTraining | None):
        raise InputError("self_training must be a callback, as in self_training=SelfTraining().")
    if self_training is not None and (self_training.embed or self_training.forward):
        raise InputError(
            "SelfTraining's embed and forward are for your own module. Leave them out."
        )
    estimator = None if self_training is None else self_training.estimator
    if getattr(estimator, "open_set", False):
        raise InputError("Give open_set=True to the model, and not to SelfTraining's estimator.")
    labellers = [name for name, term in losses.items() if isinstance(term, Labeller)]
    if self_training is not None:
        labellers.insert(0, "self_training")
    if len(labellers) > 1:
        raise InputError(f"{' and '.join(labellers)} each label the target. Keep one.")
    if open_set and self_training is None:
        raise InputError(
            "open_set needs method/recommended, whose ensemble finds the unknown rows. The other "
            "methods stay as their authors made them."
        )


def as_widths(widths: Any) -> list[int]:
    """Return a bottleneck's one width, or its several, as a list."""
    return [widths] if isinstance(widths, int) else list(widths)


def plain(settings: Mapping[str, Any], cls: type | None = None) -> dict[str, Any]:
    """Return a model's arguments as plain data, and with ``cls`` only those that it takes."""
    names = inspect.signature(cls).parameters if cls else settings
    kept = {name: settings[name] for name in names if name in settings}
    if not isinstance(backbone := kept["backbone"], str):
        kept["backbone"] = "none" if backbone is None else "custom"
    return describe(kept)


class Call:
    """The arguments of the outermost constructor, which is the call that loading repeats."""

    def __init__(self, outermost: dict[str, Any], ours: dict[str, Any]) -> None:
        self.passed_on = [n for n, value in outermost.items() if n in ours and value is ours[n]]
        self.own = {n: _stored(value) for n, value in outermost.items() if n not in self.passed_on}
        self.values = {n: outermost[n] for n, (_, form) in self.own.items() if form != "withheld"}

    def stored(self, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The arguments as plain data, and the form of each that was not plain."""
        values = {name: settings[name] for name in self.passed_on if name in settings}
        if values.get("backbone") == "custom":
            del values["backbone"]  # A stock LightningCLI then takes it from the flags.
        values |= {name: self.own[name][0] for name in self.values}
        return values, {name: form for name, (_, form) in self.own.items() if form != "plain"}


def _stored(value: Any) -> tuple[Any, str]:
    """A value as a checkpoint holds it, and its form: plain, path, described or withheld."""
    if _is_plain(value):
        return value, "plain"
    if isinstance(value, PurePath):
        return str(value), "path"
    try:
        return describe(value), "described"
    except InputError:
        return None, "withheld"


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor, torch.dtype)
