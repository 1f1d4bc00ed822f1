"""New runs that start from trained weights."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ckb_lightning.descriptions import describe
from ckb_lightning.errors import InputError
from ckb_lightning.losses import CKBTerm, MCCTerm, NeighbourTerm
from ckb_lightning.modules.checkpoints import saved_settings
from ckb_lightning.networks.heads import Headless, find_head, grown

#: A head that was trained elsewhere keeps its scale, so there is no weight decay.
_GENTLY = {"lr": 1e-3, "head_lr_scale": 1.0, "backbone_lr_scale": 0.1, "weight_decay": 0.0}


def recipe() -> dict[str, Any]:
    """``method/recommended``. A test holds the two together."""
    losses = {"neighbours": NeighbourTerm(), "mcc": MCCTerm(), "ckb": CKBTerm()}
    settings = {"warmup": 0.2, "batch_norm": "target", "augmentation": "strong"}
    return settings | {"schedule": "decay", "losses": losses}


def from_checkpoint(cls: Any, checkpoint: dict[str, Any], changes: dict[str, Any]) -> Any:
    """The network's weights and the schema carry over, and nothing that was learnt of a target."""
    changes = {name: x for name, x in changes.items() if name != "losses" or x is not None}
    changes = changes if "losses" in changes else recipe() | changes
    for name in {"bottleneck", "layer_order", "in_features"} & changes.keys():
        if (stored := saved_settings(checkpoint)[name]) not in (
            given := describe(changes[name]),
            [given],
        ):
            raise InputError(f"The checkpoint's {name} is {stored}, and it cannot be changed.")
    opens = changes.pop("open_set", saved_settings(checkpoint)["open_set"])
    saved = checkpoint["ckb"] | {"answered": {}, "seed": torch.initial_seed()}
    if changes.get("embedding_precision", "auto") != "auto":
        saved["backbone"] = saved["backbone"] | {"precision": changes["embedding_precision"]}
    weights = checkpoint["state_dict"].items()
    kept = {name: x for name, x in weights if not re.search(r"running_\w+_source(_\d+)?$", name)}
    fresh: dict[str, Any] = checkpoint | {"ckb": saved, "state_dict": kept, "optimizer_states": []}
    model = cls.from_saved(fresh, **changes, open_set=False)
    model.hparams["open_set"] = opens  # Only now, as it adds an output to those that were loaded.
    model._meet_data()
    model.started_elsewhere = True
    return model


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
    shape = {"bottleneck": [], "in_features": layer.in_features}
    model = cls(len(names), Headless(classifier, name), **recipe() | _GENTLY | shape | changes)
    model.network.backbone.description |= {"head": name, "classes": names}
    ours = model.network.head
    nn.init.zeros_(ours.bias)  # Theirs may have none.
    ours.load_state_dict(grown(layer, ours.out_features).state_dict(), strict=False)
    model._trained = model.started_elsewhere = True
    return model.eval()
