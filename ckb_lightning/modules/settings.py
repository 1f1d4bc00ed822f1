"""Checks on a model's constructor arguments."""

import math
from collections.abc import Mapping
from typing import Any

from ckb_lightning.errors import InputError, listing
from ckb_lightning.losses import LossTerm

_CHOICES = {
    "layer_order": ("norm_first", "activation_first"),
    "batch_norm": ("mixed", "target"),
    "augmentation": ("none", "strong"),
    "optimizer": ("adam", "sgd"),
    "schedule": (None, "constant", "inverse", "decay"),
}
_POSITIVE = ("epsilon", "lr", "head_lr_scale", "num_outputs", "in_features")
_NOT_NEGATIVE = ("alignment_weight", "warmup", "backbone_lr_scale", "weight_decay")


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, choices in _CHOICES.items():
        if settings[name] not in choices:
            raise InputError(f"{name} must be one of {listing(choices)}, got {settings[name]!r}.")
    for name in _POSITIVE + _NOT_NEGATIVE:
        value = settings[name]
        if value is not None and (not 0 <= value < math.inf or (name in _POSITIVE and not value)):
            bound = "above 0" if name in _POSITIVE else "0 or more"
            raise InputError(f"{name} must be {bound}, got {value}.")
    if not settings["bottleneck"] or min(settings["bottleneck"]) < 1:
        raise InputError(f"bottleneck must list widths above 0, got {settings['bottleneck']}.")
    losses = settings["losses"]
    if not isinstance(losses, Mapping) or not all(isinstance(t, LossTerm) for t in losses.values()):
        raise InputError(
            "losses must map names to terms of ckb_lightning.losses, as in {'ckb': CKBTerm()}."
        )
