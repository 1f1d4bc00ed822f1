"""New runs that start from trained weights."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import yaml
from torch import nn

from ckb_lightning.descriptions import describe, rebuild
from ckb_lightning.errors import InputError
from ckb_lightning.modules.checkpoints import restore
from ckb_lightning.networks.heads import Headless, copied, describe_layers, find_head, grown
from ckb_lightning.shipped import find_config

#: A head that was trained elsewhere keeps its scale, so there is no weight decay.
_GENTLY = {"lr": 1e-3, "head_lr_scale": 1.0, "backbone_lr_scale": 0.1, "weight_decay": 0.0}


def recommended() -> dict[str, Any]:
    """The model's arguments in ``method/recommended``."""
    return rebuild(yaml.safe_load(find_config("method/recommended").read_text())["model"])


def from_checkpoint(cls: Any, checkpoint: dict[str, Any], changes: dict[str, Any]) -> Any:
    """The network's weights and the schema carry over, and nothing that was learnt of a target."""
    changes = {name: x for name, x in changes.items() if name != "losses" or x is not None}
    changes, saved = changes if "losses" in changes else recommended() | changes, checkpoint["ckb"]
    for name in {"bottleneck", "layer_order", "in_features"} & changes.keys():
        if (stored := saved["settings"][name]) not in (given := describe(changes[name]), [given]):
            raise InputError(f"The checkpoint's {name} is {stored}, and it cannot be changed.")
    saved = saved | {"trained_on": {}, "teacher": None, "seed": torch.initial_seed()}
    saved["decision"] = saved.get("decision", [None])[0], None
    if changes.get("embedding_precision", "auto") != "auto":
        saved["backbone"] = saved["backbone"] | {"precision": changes["embedding_precision"]}
    weights = checkpoint["state_dict"].items()
    kept = {name: x for name, x in weights if not re.search(r"running_\w+_source(_\d+)?$", name)}
    for name in ("network.head.weight", "network.head.bias"):  # A new run has no temperature yet.
        kept[name] = kept[name] / saved["temperature"]
    fresh = {"ckb": saved | {"temperature": 1.0}, "state_dict": kept, "optimizer_states": []}
    model = restore(cls, checkpoint | fresh, changes)
    if model.schema is not None:
        model.adopt(model.schema.extended([], model.hparams["open_set"]))
    model.warm_start = True
    return model


def check_source_free(model: Any) -> None:
    """Refuse what cannot be done without a source."""
    objective, schema = model.objective, model.schema
    others = len(objective.terms) - len(objective.members()) - 1
    opens = model.hparams["open_set"] and schema.unknown_index >= model.learnt_outputs
    reasons = {
        "The model is not trained": not model.learnt_outputs,
        "A regression has no clusters to go by": model.task == "regression",
        "Only method/recommended adapts without one": not objective.self_training or others,
        "Unknown rows are found by comparing with the source's": opens,
    }
    for reason in (reason for reason, holds in reasons.items() if holds):
        raise InputError(f"There is no source. {reason}. Give --data.source.")


def from_classifier(
    cls: Any, classifier: nn.Module, classes: Sequence[Any] | None, head: str | None, changes: Any
) -> Any:
    name, layer = find_head(classifier, head)
    names = list(map(str, range(layer.out_features) if classes is None else classes))
    if not len(set(names)) == len(names) == layer.out_features > 1:
        raise InputError(
            f"The head '{name}' has {layer.out_features} output(s), and there are "
            f"{len(set(names))} different classes. It needs a name for each, and two or more: give "
            "a single logit a row of zeros before it. If that layer is not the head, pass head=."
        )
    plain = copied(classifier, {id(layer): grown(layer, layer.out_features)})
    shape = {"bottleneck": [], "in_features": layer.in_features}
    model = cls(len(names), Headless(classifier, name), **recommended() | _GENTLY | shape | changes)
    model.network.backbone.description |= {
        "head": name,
        "classes": names,
        "layers": describe_layers(plain),
    }
    ours = model.network.head
    ours.load_state_dict(grown(layer, ours.out_features).state_dict())
    model.learnt_outputs, model.warm_start = len(names), True
    return model.eval()
