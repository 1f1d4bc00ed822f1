"""New runs that start from trained weights."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import yaml
from torch import nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.modules.descriptions import describe, rebuild
from ckb_lightning.modules.restoration import Module, restore, with_settings
from ckb_lightning.networks.heads import Headless, copied, describe_layers, find_head, grown
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.storage.shipped_configs import find_config

#: A head that was trained elsewhere keeps its scale, so there is no weight decay.
_GENTLE_RATES = {"lr": 1e-3, "head_lr_scale": 1.0, "backbone_lr_scale": 0.1, "weight_decay": 0.0}
_SOURCE_STATISTICS = re.compile(r"running_\w+_source(_\d+)?$")


def from_checkpoint(cls: type[Module], checkpoint: Checkpoint, changes: dict[str, Any]) -> Module:
    """Return a model with a checkpoint's network and schema, and no estimate for its target."""
    checkpoint = with_settings(checkpoint)
    changes, saved = _with_method(changes), dict(checkpoint["ckb"])
    for name in {"bottleneck", "layer_order", "in_features"} & changes.keys():
        stored, given = saved["settings"][name], describe(changes[name])
        if stored not in (given, [given]):
            raise InputError(f"The checkpoint's {name} is {stored}, and it cannot be changed.")
    if changes.get("embedding_precision", "auto") != "auto":
        saved["backbone"] = saved["backbone"] | {"precision": changes["embedding_precision"]}

    weights = checkpoint["state_dict"]
    weights = {name: x for name, x in weights.items() if not _SOURCE_STATISTICS.search(name)}
    for name in ("network.head.weight", "network.head.bias"):  # A new run has no temperature yet.
        weights[name] = weights[name] / saved.get("temperature", 1.0)
    saved |= {"temperature": 1.0, "class_offsets": None, "seed": torch.initial_seed()}
    saved |= {"estimates": {}, "reference": None}
    saved["decision"] = saved.get("decision", {}) | {"threshold": None}

    arguments = checkpoint["hyper_parameters"]
    model = restore(
        cls, {"ckb": saved, "state_dict": weights, "hyper_parameters": arguments}, changes
    )
    if model.schema is not None:
        model.adopt(model.schema.extended([], model.hparams["open_set"]))
    model.warm_start = True
    return model


def from_classifier(
    cls: type[Module],
    classifier: nn.Module,
    classes: Sequence[Any] | None,
    head: str | None,
    changes: dict[str, Any],
) -> Module:
    """Return a model whose backbone and head are copies of the user's classifier."""
    head_name, layer = find_head(classifier, head)
    names = list(map(str, range(layer.out_features) if classes is None else classes))
    if not len(set(names)) == len(names) == layer.out_features > 1:
        raise InputError(
            f"The head '{head_name}' has {layer.out_features} output(s), and there are "
            f"{len(set(names))} different classes. It needs a name for each, and two or more: give "
            "a single logit a row of zeros before it. If that layer is not the head, pass head=."
        )
    settings: dict[str, Any] = (
        _recommended() | _GENTLE_RATES | {"bottleneck": [], "in_features": layer.in_features}
    )
    settings |= _with_method(changes)
    model = cls(len(names), Headless(classifier, head_name), **settings)
    with_plain_head = copied(classifier, {id(layer): grown(layer, layer.out_features)})
    facts = {"head": head_name, "classes": names, "layers": describe_layers(with_plain_head)}
    model.network.backbone.description |= facts
    own_head = model.network.head
    own_head.load_state_dict(grown(layer, own_head.out_features).state_dict())
    model.learnt_outputs, model.warm_start = len(names), True
    return model.eval()


def _with_method(changes: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with a whole method: their own ``losses``, or the recommended one."""
    if changes.get("losses") is not None:
        return {"self_training": None} | changes
    return _recommended() | {name: value for name, value in changes.items() if name != "losses"}


def _recommended() -> dict[str, Any]:
    """Return the model's arguments in ``method/recommended``."""
    return rebuild(yaml.safe_load(find_config("method/recommended").read_text())["model"])
