"""An optimiser or a scheduler of the user's choice, and the plain data that a checkpoint keeps.

A *factory* makes an optimiser from some parameters, or a scheduler from an optimiser. It is a
class, a ``functools.partial`` of a class, or any other function. The first two are described as in
a LightningCLI config::

    {"class_path": "torch.optim.adamw.AdamW", "init_args": {"betas": [0.9, 0.95]}}

Any other factory is code that a checkpoint cannot hold, and is described as "custom". A loaded
model keeps the description, and looks for the class only when it trains again. So it can predict
where that class is not installed.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckb_lightning.core.defaults import RATE_SETTINGS
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import model_setting
from ckb_lightning.modules.descriptions import class_and_subclasses, describe, dotted_name

#: Makes an optimiser from a list of parameter groups.
OptimizerFactory = Callable[[Iterable], Optimizer]
#: Makes a scheduler from an optimiser.
SchedulerFactory = Callable[[Optimizer], LRScheduler]

#: The model's arguments that may be a factory, each with the base class of what it makes.
FACTORY_SETTINGS: dict[str, type] = {"optimizer": Optimizer, "schedule": LRScheduler}
#: The description of a factory that is not plain data.
CUSTOM = "custom"


def describe_factory(factory: object) -> object:
    """Return a factory as plain data, without its ``RATE_SETTINGS``.

    A name such as "adam", None, and a description are returned as they are.

    Example:
        >>> import torch
        >>> describe_factory(partial(torch.optim.RMSprop, lr=0.1, momentum=0.9))
        {'class_path': 'torch.optim.rmsprop.RMSprop', 'init_args': {'momentum': 0.9}}
    """
    if not callable(factory):
        return factory
    made_class = class_made_by(factory)
    if made_class is None:
        return CUSTOM

    arguments = bound_arguments(factory)
    for name in RATE_SETTINGS:
        arguments.pop(name, None)
    try:
        return {"class_path": dotted_name(made_class), "init_args": describe(arguments)}
    except InputError:  # An argument is not plain data, such as LambdaLR's function.
        return CUSTOM


def as_factory(name: str, value: object) -> Callable[..., Any]:
    """Return the factory for a model's ``optimizer`` or ``schedule``, which may be a description.

    Raises:
        InputError: If the description is "custom", or its class has not been imported. Nothing is
            imported here, so that a checkpoint cannot choose what code runs.
    """
    if callable(value):
        return value

    remedy = f"Give {model_setting(name)} again, or the run's config.yaml with --config."
    if not isinstance(value, Mapping):
        raise InputError(f"The model's {name} was code that a checkpoint cannot hold. {remedy}")

    known_classes = class_and_subclasses(FACTORY_SETTINGS[name])
    classes_by_path = {dotted_name(cls): cls for cls in known_classes}
    class_path = value.get("class_path")
    if class_path not in classes_by_path:
        raise InputError(f"The model's {name} is {class_path}, which is not imported. {remedy}")
    return partial(classes_by_path[class_path], **value.get("init_args", {}))


def class_made_by(factory: object) -> type | None:
    """Return the class that a factory calls with keywords alone, or None if that is not known."""
    if isinstance(factory, type):
        return factory
    if not isinstance(factory, partial):
        return None
    if not factory.args:
        return class_made_by(factory.func)
    return factory.args[-1] if _is_from_parser(factory) else None


def chosen_rates(optimizer: object) -> dict[str, float]:
    """Return those of the ``RATE_SETTINGS`` that the user has bound to an optimiser's factory."""
    arguments = bound_arguments(optimizer)
    rates = {name: arguments[name] for name in RATE_SETTINGS if name in arguments}
    if not (isinstance(optimizer, partial) and _is_from_parser(optimizer)):
        return rates
    # The parser binds every argument, so one that has its default was not chosen.
    parameters = inspect.signature(optimizer.args[-1]).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return {name: rate for name, rate in rates.items() if rate != defaults.get(name)}


def bound_arguments(factory: object) -> dict[str, Any]:
    """Return a copy of the keywords that a ``partial`` has bound. Other factories have none."""
    if isinstance(factory, partial):
        return dict(factory.keywords)
    return {}


def _is_from_parser(factory: partial[Any]) -> bool:
    """Return whether LightningCLI's parser made a factory, with the class as its last argument."""
    module = getattr(factory.func, "__module__", None) or ""
    return module.startswith("jsonargparse") and bool(factory.args)
