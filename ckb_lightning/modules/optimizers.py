"""The paper's two optimiser set-ups, and the learning-rate schedules."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from lightning import Trainer
from torch import nn

from ckb_lightning.networks import Backbone

# Base rate, the backbone's and the head's multiples of it, weight decay, schedule.
_PAPER = {"adam": (2e-4, 0.1, 1.5, 1e-2, "constant"), "sgd": (1e-3, 1.0, 10.0, 1e-3, "inverse")}
_SETTINGS = ("lr", "backbone_lr_scale", "head_lr_scale", "weight_decay", "schedule")
#: The share of a run over which an unfrozen backbone's rate rises from 0.
_RISE = 0.05


def build_optimizer(
    backbone: Backbone,
    head: Iterable[nn.Parameter],
    settings: Mapping[str, Any],
    steps: Callable[[], int],
    trainer: Trainer | None,
    fine_tunes: bool,
) -> dict[str, Any]:
    """What ``configure_optimizers`` returns. ``steps`` gives the length of the run.

    A run that ``fine_tunes`` has rates of its own, by whether the backbone has batch norm.
    """
    weights, normed = list(backbone.parameters()), backbone.is_normed
    paper: dict[str, Any] = dict(zip(_SETTINGS, _PAPER[settings["optimizer"]], strict=True))
    if fine_tunes and settings["optimizer"] == "adam":
        # Behind batch norm only a step's size against the weights' matters, and that varies widely.
        sizes = torch.stack([p.detach().square().mean().sqrt() for p in weights if p.ndim > 1])
        scale, decay = (min(4 * float(sizes.median()), 1), 1e-4) if normed else (0.01, 0)
        paper |= {"lr": 1e-3, "backbone_lr_scale": scale, "head_lr_scale": 1, "weight_decay": decay}
    chosen = paper | {name: settings[name] for name in _SETTINGS if settings[name] is not None}
    from_scratch = settings["backbone"] == "lenet" or not settings["pretrained"]
    if from_scratch and settings["backbone_lr_scale"] is None:
        chosen["backbone_lr_scale"] = chosen["head_lr_scale"]
    groups: list[dict[str, Any]] = [
        {"params": trained, "lr": chosen["lr"] * chosen[f"{name}_lr_scale"], "name": name}
        for name, parameters in (("backbone", weights), ("head", head))
        if (trained := [parameter for parameter in parameters if parameter.requires_grad])
    ]
    every = (parameter for group in groups for parameter in group["params"])
    fused = all(p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in every)
    if trainer is not None:
        # Lightning cannot clip a fused optimiser's gradients under mixed precision. And if a
        # scaler skips the first step, fused SGD goes on with uninitialised momentum.
        scales = getattr(trainer.precision_plugin, "scaler", None) is not None
        fused &= not trainer.gradient_clip_val and not (scales and settings["optimizer"] == "sgd")
    options: dict[str, Any] = {"weight_decay": chosen["weight_decay"], "fused": fused or None}
    optimizer: torch.optim.Optimizer
    if settings["optimizer"] == "adam":
        optimizer = torch.optim.Adam(groups, **options)
    else:
        optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, **options)
    if chosen["schedule"] == "constant" and not settings["unfreeze"]:
        return {"optimizer": optimizer}

    def factor(step: int) -> float:
        if chosen["schedule"] == "inverse":
            return (1 + 0.001 * step) ** -0.75
        return (
            max(min(2 * (1 - step / steps()), 1), 0)
            if step and chosen["schedule"] == "decay"
            else 1
        )

    def backbone_factor(step: int) -> float:
        if not settings["unfreeze"]:
            return factor(step)
        rise = (step / steps() - settings["unfreeze"]) / _RISE if step else 0
        return factor(step) * min(max(rise, 0), 1)

    factors: Any = [backbone_factor if group["name"] == "backbone" else factor for group in groups]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
