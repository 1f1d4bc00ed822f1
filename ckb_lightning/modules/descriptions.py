"""Loss terms, kernels and self-training as plain data, so that checkpoints need no pickles.

An object is described as in a LightningCLI config, by its class and its constructor's arguments::

    {"class_path": "ckb_lightning.losses.EntropyTerm", "init_args": {"weight": 0.05, ...}}
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ckb_lightning.core.errors import InputError
from ckb_lightning.estimators import AdaptiveEstimator
from ckb_lightning.kernels import Kernel
from ckb_lightning.losses import LossTerm
from ckb_lightning.self_training import SelfTraining

#: Only instances of these classes and of their subclasses can be described and rebuilt.
_DESCRIBABLE_CLASSES = (LossTerm, Kernel, SelfTraining, AdaptiveEstimator)


def describe(value: object) -> Any:
    """Return a setting as plain data: None, numbers, text, lists and dicts.

    Raises:
        InputError: If the setting holds an object that cannot be described.
    """
    if isinstance(value, np.generic):
        return value.item()
    # The type must match exactly, as a subclass such as an enum would have to be pickled.
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [describe(item) for item in value]
    if isinstance(value, _DESCRIBABLE_CLASSES):
        arguments = _constructor_arguments(value)
        return {"class_path": dotted_name(type(value)), "init_args": describe(arguments)}
    raise InputError(
        f"A checkpoint cannot hold a {type(value).__name__}. Settings must be numbers, text, "
        "lists, dicts, or subclasses of ckb_lightning's LossTerm and Kernel."
    )


def rebuild(description: object) -> Any:
    """Return the setting that ``describe`` turned into plain data, with its objects made anew.

    Raises:
        InputError: If the description names a class that the program has not imported. Nothing is
            imported here, so that a checkpoint cannot choose what code runs.
    """
    if isinstance(description, list):
        return [rebuild(item) for item in description]
    if not isinstance(description, Mapping):
        return description
    if "class_path" not in description:
        return {key: rebuild(item) for key, item in description.items()}

    cls = _find_imported_class(description["class_path"])
    arguments = rebuild(description.get("init_args", {}))
    return cls(**arguments)


def _constructor_arguments(instance: object) -> dict[str, object]:
    """Read the arguments that an object was made with from its attributes of the same names.

    For an estimator, those that a checkpoint may be unable to hold become None.
    """
    names = _parameter_names(type(instance))
    for name in names:
        if not hasattr(instance, name):
            raise InputError(
                f"{type(instance).__name__} cannot be saved. Keep its argument '{name}' in an "
                "attribute of the same name."
            )

    arguments = {name: getattr(instance, name) for name in names}
    if isinstance(instance, AdaptiveEstimator):
        # An estimator occurs as an argument of SelfTraining. Its learners (the models in its
        # ensemble), and a random state that is not a seed, may be any objects.
        arguments["learners"] = None
        if not isinstance(instance.random_state, Integral):
            arguments["random_state"] = None
    return arguments


def _parameter_names(cls: type) -> list[str]:
    """Return the names of a constructor's parameters, with its parent's in place of **kwargs."""
    names = []
    for parameter in inspect.signature(cls).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            parent = cls.__mro__[1]
            names += _parameter_names(parent)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.append(parameter.name)
    return names


def dotted_name(cls: type) -> str:
    """Return a class's dotted name.

    Our loss terms, callback and estimators go by their public names, so that their files can move.
    """
    module = cls.__module__
    if module.startswith("ckb_lightning.losses."):
        module = "ckb_lightning.losses"
    elif module.startswith(("ckb_lightning.self_training.", "ckb_lightning.estimators.")):
        module = "ckb_lightning"
    return f"{module}.{cls.__qualname__}"


def _find_imported_class(class_path: str) -> type:
    """Return the describable class with this dotted name, among those that exist already."""
    classes_by_path = {}
    for base in _DESCRIBABLE_CLASSES:
        for cls in class_and_subclasses(base):
            classes_by_path[dotted_name(cls)] = cls

    if class_path not in classes_by_path:
        raise InputError(
            f"'{class_path}' is not a known loss term or kernel, and a checkpoint never "
            "chooses what is imported. If the class is yours, import it before loading, or pass "
            "the run's config.yaml with --config."
        )
    return classes_by_path[class_path]


def class_and_subclasses(cls: type) -> Iterator[type]:
    """Yield a class, and its subclasses at any depth."""
    yield cls
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield from class_and_subclasses(subclass)
