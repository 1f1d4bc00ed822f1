"""The module's optimiser: the paper's two set-ups, the rates for fine-tuning, and the schedules.

The paper is Luo and Ren's on the conditional Bures metric (CVPR 2021). There are two parameter
groups, the backbone and the "head", which here is every other layer. Each group's learning rate is
a multiple of one base rate. The setting ``unfreeze`` is the fraction of the run for which the
backbone's rate is held at 0. If it is 0 itself, the backbone learns from the start.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ckb_lightning.networks import Backbone

Schedule = Literal["constant", "inverse", "decay"]


@dataclass(frozen=True)
class _Rates:
    """An optimiser's settings, under the names of the module's arguments that can replace them."""

    lr: float
    backbone_lr_scale: float
    head_lr_scale: float
    weight_decay: float
    schedule: Schedule


#: The paper's set-up for each optimiser.
_PAPER_RATES = {
    "adam": _Rates(
        lr=2e-4, backbone_lr_scale=0.1, head_lr_scale=1.5, weight_decay=1e-2, schedule="constant"
    ),
    "sgd": _Rates(
        lr=1e-3, backbone_lr_scale=1.0, head_lr_scale=10.0, weight_decay=1e-3, schedule="inverse"
    ),
}
#: SGD's Nesterov momentum.
_SGD_MOMENTUM = 0.9

#: Adam's set-up for fine-tuning a pretrained backbone that has no batch norm.
_FINE_TUNING_RATES = _Rates(
    lr=1e-3, backbone_lr_scale=0.01, head_lr_scale=1, weight_decay=0, schedule="constant"
)
#: To fine-tune a backbone that has batch norm, ``backbone_lr_scale`` is this number times the
#: typical size of the backbone's weights, and at most 1.
_LR_SCALE_PER_WEIGHT_SIZE = 4
#: The weight decay for fine-tuning a backbone that has batch norm.
_BATCH_NORM_WEIGHT_DECAY = 1e-4

#: The γ of the "inverse" schedule, (1 + γ step)^-p, which the paper's set-up for SGD has.
_INVERSE_GAMMA = 0.001
#: The power p of the "inverse" schedule, (1 + γ step)^-p.
_INVERSE_POWER = 0.75
#: The fraction of the run over which an unfrozen backbone's rate rises from 0.
_UNFREEZE_RAMP = 0.05


def build_optimizer(
    backbone: Backbone,
    head_parameters: Iterable[nn.Parameter],
    settings: Mapping[str, Any],
    run_length: Callable[[], int],
    trainer: Trainer | None,
    fine_tunes: bool,
) -> OptimizerLRScheduler:
    """Return the optimiser and any scheduler, in the form that ``configure_optimizers`` returns.

    Args:
        backbone: The layers that embed the inputs, whose parameters are the first group.
        head_parameters: All other parameters, which are the second group.
        settings: The module's constructor arguments, by name.
        run_length: Returns the number of steps in the run. The schedules do not call it for step 0,
            which is computed while the optimiser is still being set up.
        trainer: The Trainer that is fitting, if there is one.
        fine_tunes: Whether Adam gets the rates for fine-tuning, in place of the paper's. That is so
            for a pretrained backbone that is unfrozen mid-run, or self-trains with batch norm.
    """
    rates = _choose_rates(backbone, settings, fine_tunes)
    groups = _parameter_groups(backbone, head_parameters, rates)
    # None leaves the choice of the implementation to torch.
    fused = _can_fuse(groups, settings["optimizer"], trainer) or None

    optimizer: Optimizer
    if settings["optimizer"] == "adam":
        optimizer = Adam(groups, weight_decay=rates.weight_decay, fused=fused)
    else:
        optimizer = SGD(
            groups,
            momentum=_SGD_MOMENTUM,
            nesterov=True,
            weight_decay=rates.weight_decay,
            fused=fused,
        )

    if rates.schedule == "constant" and not settings["unfreeze"]:
        return {"optimizer": optimizer}
    scheduler = _build_scheduler(optimizer, rates.schedule, settings["unfreeze"], run_length)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _choose_rates(backbone: Backbone, settings: Mapping[str, Any], fine_tunes: bool) -> _Rates:
    """Return the default rates for this kind of run, overridden by any that the user set."""
    if fine_tunes and settings["optimizer"] == "adam":
        defaults = _fine_tuning_rates(backbone)
    else:
        defaults = _PAPER_RATES[settings["optimizer"]]

    names = [field.name for field in fields(_Rates)]
    given = {name: settings[name] for name in names if settings[name] is not None}
    rates = replace(defaults, **given)

    # A backbone with no pretrained weights, as LeNet always is, learns as fast as the head.
    starts_from_random_weights = settings["backbone"] == "lenet" or not settings["pretrained"]
    if starts_from_random_weights and "backbone_lr_scale" not in given:
        return replace(rates, backbone_lr_scale=rates.head_lr_scale)
    return rates


def _fine_tuning_rates(backbone: Backbone) -> _Rates:
    """Return Adam's default rates for fine-tuning a pretrained backbone.

    Behind batch norm, only a step's size relative to the weights matters, and the size of the
    weights varies widely between backbones. So the rate follows that size, up to the head's rate.
    """
    if not backbone.has_running_statistics:  # It has no batch norm.
        return _FINE_TUNING_RATES

    # Biases and the norm layers' own parameters have one axis, and are left out.
    weights = [parameter.detach() for parameter in backbone.parameters() if parameter.ndim > 1]
    root_mean_squares = torch.stack([weight.square().mean().sqrt() for weight in weights])
    typical_size = float(root_mean_squares.median())
    return replace(
        _FINE_TUNING_RATES,
        backbone_lr_scale=min(_LR_SCALE_PER_WEIGHT_SIZE * typical_size, 1),
        weight_decay=_BATCH_NORM_WEIGHT_DECAY,
    )


def _parameter_groups(
    backbone: Backbone, head_parameters: Iterable[nn.Parameter], rates: _Rates
) -> list[dict[str, Any]]:
    """Return the backbone's group and the head's, without any that has nothing to train."""
    candidates = [
        ("backbone", backbone.parameters(), rates.backbone_lr_scale),
        ("head", head_parameters, rates.head_lr_scale),
    ]
    groups = []
    for name, parameters, lr_scale in candidates:
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if trainable:
            groups.append({"params": trainable, "lr": rates.lr * lr_scale, "name": name})
    return groups


def _can_fuse(groups: list[dict[str, Any]], optimizer_name: str, trainer: Trainer | None) -> bool:
    """Return whether torch's faster, fused implementation of the optimiser is safe to use."""
    for group in groups:
        for parameter in group["params"]:
            if parameter.device.type not in ("cpu", "cuda") or not parameter.is_floating_point():
                return False
    if trainer is None:
        return True

    # Lightning cannot clip a fused optimiser's gradients under mixed precision.
    if trainer.gradient_clip_val:
        return False
    # If a gradient scaler skips the first step, fused SGD goes on with uninitialised momentum.
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    return not (has_scaler and optimizer_name == "sgd")


def _build_scheduler(
    optimizer: Optimizer, schedule: Schedule, unfreeze: float, run_length: Callable[[], int]
) -> LambdaLR:
    """Return a scheduler that follows the schedule, and holds the backbone until ``unfreeze``."""

    # These are plain functions, because LambdaLR saves the attributes of any other callable.
    def head_factor(step: int) -> float:
        return _schedule_factor(schedule, step, run_length)

    def backbone_factor(step: int) -> float:
        return head_factor(step) * _unfreeze_factor(unfreeze, step, run_length)

    factors = {"head": head_factor, "backbone": backbone_factor}
    return LambdaLR(optimizer, [factors[group["name"]] for group in optimizer.param_groups])


def _schedule_factor(schedule: Schedule, step: int, run_length: Callable[[], int]) -> float:
    """Return the factor on every learning rate at a step, from 1 down to 0."""
    if schedule == "inverse":
        return (1 + _INVERSE_GAMMA * step) ** -_INVERSE_POWER
    if schedule == "decay" and step > 0:
        # It stays at 1 for the first half of the run, and then falls linearly.
        remaining = 1 - step / run_length()
        return max(min(2 * remaining, 1), 0)
    return 1


def _unfreeze_factor(unfreeze: float, step: int, run_length: Callable[[], int]) -> float:
    """Return 0 until the fraction ``unfreeze`` of the run has passed, and then rise to 1."""
    if not unfreeze:
        return 1
    if step == 0:
        return 0
    progress = step / run_length()
    ramp = (progress - unfreeze) / _UNFREEZE_RAMP
    return min(max(ramp, 0), 1)
