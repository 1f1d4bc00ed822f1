"""A record of how a model was constructed, so that loading a checkpoint can repeat the call.

A user's subclass may have a constructor of its own, with arguments of any type. A checkpoint holds
plain data only, so each of those arguments is stored in one of four forms:

=========  ============================================================
plain      As it is: a number, a text, a tensor, or a container of them
path       As the text of a ``pathlib`` path
described  As a class's name and arguments, such as a loss term's
withheld   Not at all. The user must pass it again when loading
=========  ============================================================
"""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import torch

from ckb_lightning.core.errors import InputError
from ckb_lightning.modules.descriptions import describe
from ckb_lightning.modules.factories import CUSTOM

Form = Literal["plain", "path", "described", "withheld"]


class _StoredArgument(NamedTuple):
    value: object
    form: Form


class ConstructorCall:
    """The arguments of a model's outermost constructor, which may be a subclass's.

    An argument is *passed on* if this package's constructor got the same object by the same name.

    Args:
        outermost_arguments: What the outermost constructor was called with, by name.
        base_arguments: What this package's constructor was called with in turn.

    Attributes:
        subclass_arguments: The arguments that were not passed on, by name. The withheld ones are
            left out.
    """

    def __init__(
        self, outermost_arguments: Mapping[str, object], base_arguments: Mapping[str, object]
    ) -> None:
        self.subclass_arguments: dict[str, object] = {}
        self._passed_on_names: list[str] = []
        self._stored: dict[str, _StoredArgument] = {}

        for name, value in outermost_arguments.items():
            is_passed_on = name in base_arguments and value is base_arguments[name]
            if is_passed_on:
                self._passed_on_names.append(name)
                continue
            self._stored[name] = _store(value)
            if self._stored[name].form != "withheld":
                self.subclass_arguments[name] = value

    def stored_arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the call's arguments as plain data, for a checkpoint's ``hyper_parameters``.

        Args:
            settings: The model's settings as plain data. They supply the current value of each
                argument that was passed on.
        """
        arguments = {name: settings[name] for name in self._passed_on_names if name in settings}
        # "custom" only stands for the user's own code, such as a backbone, and cannot rebuild it.
        # With the entry gone, Lightning's own command line takes that argument from its flags.
        arguments = {name: value for name, value in arguments.items() if value != CUSTOM}
        for name in self.subclass_arguments:
            arguments[name] = self._stored[name].value
        return arguments

    def stored_forms(self) -> dict[str, Form]:
        """Return the form of each of a subclass's arguments that is not stored as it is."""
        return {
            name: argument.form
            for name, argument in self._stored.items()
            if argument.form != "plain"
        }


def _store(value: object) -> _StoredArgument:
    """Return a value as a checkpoint holds it, in the first form that suits it."""
    if _is_plain(value):
        return _StoredArgument(value, form="plain")
    if isinstance(value, PurePath):
        return _StoredArgument(str(value), form="path")
    try:
        return _StoredArgument(describe(value), form="described")
    except InputError:  # ``describe`` takes only a few classes, such as loss terms and kernels.
        return _StoredArgument(value=None, form="withheld")


def _is_plain(value: Any) -> bool:
    """Return whether a value can be loaded without unpickling. A subclass of a plain type can't."""
    if type(value) is dict:
        return all(map(_is_plain, value.items()))  # Each item is a tuple of a key and a value.
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor, torch.dtype)
