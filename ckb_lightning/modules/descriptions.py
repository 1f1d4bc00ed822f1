"""Loss terms, kernels and self-training as plain data, so that checkpoints need no pickles."""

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

_DESCRIBED = (LossTerm, Kernel, SelfTraining, AdaptiveEstimator)


def describe(value: Any) -> Any:
    """``value`` as numbers, text, lists and dicts."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [describe(item) for item in value]
    if not isinstance(value, _DESCRIBED):
        raise InputError(
            f"A checkpoint cannot hold a {type(value).__name__}. Settings must be numbers, text, "
            "lists, dicts, or subclasses of ckb_lightning's LossTerm and Kernel."
        )
    names = _arguments(type(value))
    if missing := [name for name in names if not hasattr(value, name)]:
        raise InputError(
            f"{type(value).__name__} cannot be saved. Keep its argument '{missing[0]}' in an "
            "attribute of the same name."
        )
    arguments = {name: getattr(value, name) for name in names}
    if isinstance(value, AdaptiveEstimator):  # These two may be any object.
        arguments["learners"] = None
        if not isinstance(value.random_state, Integral):
            arguments["random_state"] = None
    return {"class_path": _path(type(value)), "init_args": describe(arguments)}


def rebuild(value: Any) -> Any:
    """Undo ``describe``. Only terms and kernels that the program has imported can be named."""
    if isinstance(value, list):
        return [rebuild(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "class_path" not in value:
        return {key: rebuild(item) for key, item in value.items()}
    known = {_path(cls): cls for base in _DESCRIBED for cls in (base, *_subclasses(base))}
    if value["class_path"] not in known:
        raise InputError(
            f"'{value['class_path']}' is not a known loss term or kernel, and a checkpoint never "
            "chooses what is imported. If the class is yours, import it before loading, or pass "
            "the run's config.yaml with --config."
        )
    return known[value["class_path"]](**rebuild(value.get("init_args", {})))


def _arguments(cls: type) -> list[str]:
    names = []
    for parameter in inspect.signature(cls).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += _arguments(cls.__mro__[1])
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.append(parameter.name)
    return names


def _path(cls: type) -> str:
    """Our own classes go by their public name, so that their files are free to move."""
    module = cls.__module__
    if module.startswith("ckb_lightning.losses."):
        module = "ckb_lightning.losses"
    elif module.startswith(("ckb_lightning.self_training.", "ckb_lightning.estimators.")):
        module = "ckb_lightning"
    return f"{module}.{cls.__qualname__}"


def _subclasses(base: Any) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)
