"""The checks and the defaults of a model's constructor arguments.

The arguments with their defaults filled in are the model's "settings". Its "method" is the part of
them that decides how it adapts: the loss terms, and the ``SelfTraining`` callback. That callback
gives the target its pseudo-labels, and so does a loss term that is a ``Labeller``. With
``open_set``, target rows that fit none of the source's classes get the class "unknown".

To "describe" a setting is to turn it into plain data for a checkpoint, and to "rebuild" it is the
reverse. The arguments themselves are documented in ``configuration.py``.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from types import NoneType
from typing import Any, Literal, Self, Union, get_args, get_origin

from torch import nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.tasks import Task
from ckb_lightning.kernels import Kernel
from ckb_lightning.labelling.novelty import check_false_unknown_rate
from ckb_lightning.losses import Labeller, LossTerm
from ckb_lightning.modules.descriptions import describe, rebuild
from ckb_lightning.modules.factories import (
    CUSTOM,
    FACTORY_SETTINGS,
    OptimizerFactory,
    SchedulerFactory,
    chosen_rates,
    describe_factory,
)
from ckb_lightning.modules.tasks import training_task
from ckb_lightning.self_training import SelfTraining

#: The arguments that must be finite and above 0, unless they are None.
_POSITIVE = ("epsilon", "lr", "head_lr_scale", "in_features")
#: The arguments that must be finite and 0 or more, unless they are None.
_NOT_NEGATIVE = ("alignment_weight", "warmup", "backbone_lr_scale", "weight_decay")


@dataclass
class ObjectArguments:
    """The constructor arguments that may be objects.

    They are kept apart because the model's ``hparams`` holds only their descriptions.
    """

    backbone: str | nn.Module | None
    losses: Mapping[str, LossTerm]
    feature_kernel: Kernel | None
    label_kernel: Kernel | None
    self_training: SelfTraining | None
    optimizer: str | OptimizerFactory | Mapping[str, Any]
    schedule: str | SchedulerFactory | Mapping[str, Any] | None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Pick these arguments out of all of a model's settings."""
        return cls(**{field.name: settings[field.name] for field in fields(cls)})


def resolve_settings(
    given: dict[str, Any], task: Task, constructor: type, saved: dict[str, Any] | None
) -> dict[str, Any]:
    """Fill in the defaults of a model's arguments, check them all, and return them.

    Args:
        given: The value of every argument that the constructor was called with, by name.
        task: Classification or regression.
        constructor: The class whose signature has the arguments' defaults and choices.
        saved: The description in a checkpoint that is being loaded, or None. Its settings replace
            the arguments that were left at their defaults.

    Raises:
        InputError: If an argument is out of range, or does not go with another.
    """
    parameters = inspect.signature(constructor).parameters
    settings = dict(given)
    if saved:
        for name, saved_value in saved["settings"].items():
            # The test is by identity, so passing the very object that is the default, such as None
            # or True, counts as leaving it.
            is_left_at_default = name in settings and settings[name] is parameters[name].default
            if is_left_at_default:
                settings[name] = rebuild_setting(name, saved_value)

    _check_output_count(settings["num_classes"], task)
    settings["bottleneck"] = as_widths(settings["bottleneck"])
    if settings["losses"] is None:
        settings["losses"] = _default_losses(task, settings["self_training"])
    # These replace the model's own, which may only be a preset's.
    settings |= chosen_rates(settings["optimizer"])

    for name, value in settings.items():
        _check_choice(name, value, parameters[name].annotation)
        _check_sign(name, value)
    _check_other_ranges(settings)
    if settings["open_set"]:
        # In a regression this raises "A regression has no <lacks>. <remedy>".
        task.require_classes(lacks="classes, known or unknown", remedy="Leave open_set out.")
    check_method(settings["losses"], settings["self_training"], settings["open_set"])
    return settings


def check_method(losses: object, self_training: object, open_set: bool) -> None:
    """Refuse loss terms and self-training that are of the wrong type, or do not go together."""
    if not isinstance(losses, Mapping) or not _are_loss_terms(losses):
        raise InputError(
            "losses must map names to terms of ckb_lightning.losses, as in {'ckb': CKBTerm()}."
        )

    labeller_names = [name for name, term in losses.items() if isinstance(term, Labeller)]
    if self_training is not None:
        _check_self_training(self_training)
        labeller_names.insert(0, "self_training")
    if len(labeller_names) > 1:
        raise InputError(f"{' and '.join(labeller_names)} each label the target. Keep one.")

    if open_set and self_training is None:
        raise InputError(
            "open_set needs method/recommended, whose ensemble finds the unknown rows. The other "
            "methods stay as their authors made them."
        )


def describe_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's settings as plain data."""
    return {name: describe_setting(name, value) for name, value in settings.items()}


def describe_setting(name: str, value: object) -> Any:
    """Return one of a model's settings as plain data.

    Code that cannot be described, such as a backbone that is a module, becomes "custom". A backbone
    of None becomes "none".
    """
    if name in FACTORY_SETTINGS:
        return describe_factory(value)
    if name == "backbone" and value is None:
        return "none"
    if name == "backbone" and not isinstance(value, str):
        return CUSTOM
    return describe(value)


def rebuild_setting(name: str, description: object) -> Any:
    """Return a described setting as an argument for the constructor.

    An optimiser and a scheduler stay described until the model trains.
    """
    if name in FACTORY_SETTINGS:
        return description
    return rebuild(description)


def as_widths(bottleneck: Sequence[int] | int) -> list[int]:
    """Return a bottleneck's one width, or its several, as a list."""
    if isinstance(bottleneck, int):
        return [bottleneck]
    return list(bottleneck)


def _default_losses(task: Task, self_training: object) -> dict[str, LossTerm]:
    """Return the task's default loss terms, or none for a model that self-trains."""
    if self_training:
        return {}
    return training_task(task).default_losses()


def _check_output_count(count: int | None, task: Task) -> None:
    """Refuse too few classes or values. With None, the number will come from the data."""
    training = training_task(task)  # It has the task's minimum, and the argument's name for users.
    if count is not None and count < training.min_outputs:
        raise InputError(
            f"{training.output_count_argument} must be {training.min_outputs} or more, got {count}."
        )


def _check_choice(name: str, value: object, annotation: object) -> None:
    """Refuse a value that is not among the choices of its argument's ``Literal`` annotation."""
    may_be_factory = name in FACTORY_SETTINGS
    if may_be_factory and (callable(value) or isinstance(value, Mapping) or value == CUSTOM):
        return
    if name == "class_weights":  # Its one name stands beside a dict, and is checked with the data.
        return

    alternatives = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
    literals = [option for option in alternatives if get_origin(option) is Literal]
    if not literals:
        return

    choices = get_args(literals[0])
    if NoneType in alternatives:
        choices += (None,)
    if value not in choices:
        or_class = f", or a class of {FACTORY_SETTINGS[name].__name__}" if may_be_factory else ""
        raise InputError(f"{name} must be one of {short_list(choices)}{or_class}, got {value!r}.")


def _check_sign(name: str, value: float | None) -> None:
    """Refuse a number that is too low or not finite, if its argument has such a rule."""
    if value is None:
        return
    if name in _POSITIVE and not 0 < value < math.inf:
        raise InputError(f"{name} must be above 0, got {value}.")
    if name in _NOT_NEGATIVE and not 0 <= value < math.inf:
        raise InputError(f"{name} must be 0 or more, got {value}.")


def _check_other_ranges(settings: Mapping[str, Any]) -> None:
    """Refuse an ``unfreeze``, ``false_unknown_rate`` or ``bottleneck`` that is out of range."""
    unfreeze = settings["unfreeze"]
    if not 0 <= unfreeze < 1:
        raise InputError(f"unfreeze must be from 0 to below 1, got {unfreeze}.")
    check_false_unknown_rate(settings["false_unknown_rate"])

    # With no bottleneck, the head sits on the backbone, whose width must be known.
    widths = settings["bottleneck"]
    is_named = isinstance(settings["backbone"], str) and settings["backbone"] != "none"
    has_known_width = is_named or settings["in_features"]
    if min(widths, default=1) < 1 or not (widths or has_known_width):
        raise InputError(f"bottleneck must list widths above 0, got {widths}.")


def _are_loss_terms(losses: Mapping[object, object]) -> bool:
    return all(isinstance(term, LossTerm) for term in losses.values())


def _check_self_training(callback: object) -> None:
    """Refuse anything but a ``SelfTraining`` whose settings suit a module of this package."""
    if not isinstance(callback, SelfTraining):
        raise InputError("self_training must be a callback, as in self_training=SelfTraining().")
    if callback.embed or callback.forward:
        raise InputError(
            "SelfTraining's embed and forward are for your own module. Leave them out."
        )
    if getattr(callback.estimator, "open_set", False):
        raise InputError("Give open_set=True to the model, and not to SelfTraining's estimator.")
