"""A model's arguments: checked, kept in step with ``hparams``, and saved as plain data."""

import copy
import inspect
import math
from collections.abc import Mapping, MutableMapping
from pathlib import PurePath
from typing import Any, Self

import torch
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters

from ckb_lightning.descriptions import describe, rebuild
from ckb_lightning.errors import InputError, listing
from ckb_lightning.losses import LossTerm

_CHOICES = {
    "layer_order": ("norm_first", "activation_first"),
    "batch_norm": ("mixed", "target"),
    "augmentation": ("none", "strong"),
    "optimizer": ("adam", "sgd"),
    "schedule": (None, "constant", "inverse", "decay"),
    "embedding_precision": ("auto", "float32", "bfloat16"),
}
_POSITIVE = ("epsilon", "lr", "head_lr_scale", "num_outputs", "in_features")
_NOT_NEGATIVE = ("alignment_weight", "warmup", "backbone_lr_scale", "weight_decay")
_STRUCTURAL = {"num_outputs", "backbone", "pretrained", "freeze_backbone", "in_features"}
_STRUCTURAL |= {"bottleneck", "layer_order", "batch_norm", "losses", "embedding_precision"}


class RemembersCall:
    """Keeps the constructor's arguments as they came, before any subclass changes them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        vars(model)["_call"] = args, kwargs
        return model


class Settings(dict[str, Any]):
    """The values that ``AdaptationModule`` works with.

    A subclass may take other arguments, or change ours on their way in. ``hparams`` therefore
    holds the outermost call over these, as that is the call that loading repeats.
    """

    def __init__(self, values: dict[str, Any], cls: type, call: tuple[Any, Any]) -> None:
        super().__init__(values)
        self._check()
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        bound = signature.bind_partial(None, *call[0], **call[1])
        self._given = _by_name(bound)
        bound.apply_defaults()
        self._call = _by_name(bound)
        # Under a LightningCLI, the config that each object was made from.
        self._configs = _given_hyperparameters.get() or {}
        self._seen: dict[str, Any] = {}

    def initial_hparams(self) -> dict[str, Any]:
        """Ours as plain data, and a subclass's own as they came, unless they cannot be saved."""
        ours = {name: self._call[name] for name in self if self._call.get(name) is not None}
        own = {n: v for n, v in self._call.items() if n not in self and _stored(v)[1] != "withheld"}
        return self.plain() | _described(ours) | own

    def plain(self) -> dict[str, Any]:
        return _described(self)

    def note(self, hparams: MutableMapping[str, Any], ignored: Any) -> None:
        """After ``save_hyperparameters``: make ours plain again, and take them as unchanged."""
        hparams.update(_described({name: hparams[name] for name in self if name in hparams}))
        self._seen = copy.deepcopy({name: hparams.get(name) for name in self})
        for name in [ignored] if isinstance(ignored, str) else ignored or ():
            self._given.pop(name, None)

    def follow(self, hparams: MutableMapping[str, Any], built: bool) -> bool:
        """Take on what the user has since changed in ``hparams``, and say if there was any."""
        changes = {n: hparams[n] for n, old in self._seen.items() if hparams.get(n, old) != old}
        if built and (late := sorted(changes.keys() & _STRUCTURAL)):
            hparams.update({name: copy.deepcopy(self._seen[name]) for name in late})
            raise InputError(
                f"hparams.{late[0]} cannot change once the network is built. Make a new model."
            )
        if changes:
            self.update(rebuild(changes))
            self._check()
            self.note(hparams, None)
        return bool(changes)

    def for_checkpoint(self, hparams: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The constructor's arguments as plain data, and how to get back those that were not."""
        values, forms = {}, {}
        for name, value in (
            {n: v for n, v in self._given.items() if n not in self} | dict(hparams)
        ).items():
            if name in self and name not in self._call:
                continue  # The subclass sets it, or leaves it alone.
            stored, how = _stored(value)
            if how == "withheld" or (name == "backbone" and value == "custom"):
                stored = self._configs.get(name, stored)
            if how != "withheld" or name in self._configs:
                values[name] = stored
            if how != "plain" and (how != "withheld" or name in self._given):
                forms[name] = how
        if "_class_path" in self._configs:
            values["_class_path"] = self._configs["_class_path"]
        return values, forms

    def _check(self) -> None:
        if isinstance(self["bottleneck"], int):
            self["bottleneck"] = [self["bottleneck"]]
        for name, choices in _CHOICES.items():
            if self[name] not in choices:
                raise InputError(f"{name} must be one of {listing(choices)}, got {self[name]!r}.")
        for name in _POSITIVE + _NOT_NEGATIVE:
            value = self[name]
            if value is not None and (
                not 0 <= value < math.inf or (name in _POSITIVE and not value)
            ):
                bound = "above 0" if name in _POSITIVE else "0 or more"
                raise InputError(f"{name} must be {bound}, got {value}.")
        if min(self["bottleneck"], default=self["in_features"] or 0) < 1:
            raise InputError(f"bottleneck must list widths above 0, got {self['bottleneck']}.")
        losses = self["losses"]
        if not isinstance(losses, Mapping) or not all(
            isinstance(t, LossTerm) for t in losses.values()
        ):
            raise InputError(
                "losses must map names to terms of ckb_lightning.losses, as in {'ckb': CKBTerm()}."
            )
        if self["open_set"] and not any(term.polls and term.weight for term in losses.values()):
            raise InputError(
                "open_set needs method/recommended, whose panel finds the unknown rows. The other "
                "methods stay as their authors made them."
            )


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = bound.signature.parameters[name].kind
        if kind != inspect.Parameter.VAR_POSITIONAL:
            named |= value if kind == inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def _described(settings: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(settings)
    if "backbone" in settings and not isinstance(backbone := settings["backbone"], str):
        settings["backbone"] = "none" if backbone is None else "custom"
    return describe(settings)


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
