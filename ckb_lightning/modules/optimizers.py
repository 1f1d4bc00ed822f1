"""The module's optimiser: the paper's two set-ups, the rates for fine-tuning, or the user's own.

The paper is Luo and Ren's on the conditional Bures metric (CVPR 2021). There are two parameter
groups, the backbone and the "head", which here is every other layer. Each group's learning rate is
a multiple of one base rate. ``schedules.py`` changes the rates over the run.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

import torch
from lightning import Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import SGD, Adam, Optimizer

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.modules import schedules
from ckb_lightning.modules.factories import OptimizerFactory, as_factory
from ckb_lightning.networks import Backbone

#: A parameter group, as torch's optimisers take it. Its "name" is "backbone" or "head".
_Group = dict[str, Any]


@dataclass(frozen=True)
class _Rates:
    """An optimiser's settings, under the names of the module's arguments that can replace them.

    An ``lr`` or a ``weight_decay`` of None is left to the optimiser. The ``schedule`` is a name, or
    the user's own scheduler.
    """

    lr: float | None
    backbone_lr_scale: float
    head_lr_scale: float
    weight_decay: float | None
    schedule: Any

    def scale_of(self, group: _Group) -> float:
        """Return a group's multiple of the base rate."""
        if group["name"] == "backbone":
            return self.backbone_lr_scale
        return self.head_lr_scale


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
#: The set-up for an optimiser of the user's own. Its rate is the head's, and a pretrained backbone
#: gets a tenth of that.
_OWN_OPTIMIZER_RATES = _Rates(
    lr=None, backbone_lr_scale=0.1, head_lr_scale=1, weight_decay=None, schedule="constant"
)

#: Adam's set-up for fine-tuning a pretrained backbone that has no batch norm.
_FINE_TUNING_RATES = _Rates(
    lr=1e-3, backbone_lr_scale=0.01, head_lr_scale=1, weight_decay=0, schedule="constant"
)
#: To fine-tune a backbone that has batch norm, ``backbone_lr_scale`` is this number times the
#: typical size of the backbone's weights, and at most 1.
_LR_SCALE_PER_WEIGHT_SIZE = 4
#: The weight decay for fine-tuning a backbone that has batch norm.
_BATCH_NORM_WEIGHT_DECAY = 1e-4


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
        run_length: Returns the number of steps in the run.
        trainer: The Trainer that is fitting, if there is one.
        fine_tunes: Whether Adam gets the rates for fine-tuning, in place of the paper's. That is so
            for a pretrained backbone that is unfrozen mid-run, or self-trains with batch norm.

    Raises:
        InputError: If the user's own optimiser or scheduler cannot be made.
    """
    rates = _choose_rates(backbone, settings, fine_tunes)
    groups = _parameter_groups(backbone, head_parameters)
    optimizer = _make_optimizer(settings["optimizer"], groups, trainer)
    _set_rates(optimizer, rates)

    unfreeze = settings["unfreeze"]
    if rates.schedule == "constant" and not unfreeze:
        return {"optimizer": optimizer}
    if rates.schedule in get_args(schedules.ScheduleName):
        scheduler = schedules.named_schedule(optimizer, rates.schedule, unfreeze, run_length)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    scheduler = schedules.own_schedule(
        optimizer,
        factory=as_factory("schedule", rates.schedule),
        lr_scales=[rates.scale_of(group) for group in optimizer.param_groups],
        interval=settings["schedule_interval"],
        trainer=trainer,
    )
    if unfreeze and trainer is not None:
        schedules.hold_backbone(optimizer, unfreeze, trainer, run_length)
    return {"optimizer": optimizer, "lr_scheduler": scheduler}


def complete_outside_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    """Give the model's new parameters to an optimiser that was made before it saw the data.

    A stock ``LightningCLI`` makes the optimiser of its flag ``--optimizer`` that early. The data
    may then have the model build its network, or replace its head. The optimiser is left as it is
    unless it holds a parameter that the model no longer has.
    """
    current = set(model.parameters())
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    missing = [
        parameter
        for parameter in model.parameters()
        if parameter.requires_grad and parameter not in held
    ]
    for group in optimizer.param_groups:
        kept = [parameter for parameter in group["params"] if parameter in current]
        if len(kept) < len(group["params"]):
            group["params"] = kept + missing
            missing = []


def _make_optimizer(choice: object, groups: list[_Group], trainer: Trainer | None) -> Optimizer:
    """Return the optimiser that the model's setting ``optimizer`` asks for, with its own rates."""
    if choice not in ("adam", "sgd"):
        return _make_own_optimizer(as_factory("optimizer", choice), groups)

    # None leaves the choice of the implementation to torch.
    fused = _can_fuse(groups, choice, trainer) or None
    if choice == "adam":
        return Adam(groups, fused=fused)
    return SGD(groups, momentum=_SGD_MOMENTUM, nesterov=True, fused=fused)


def _make_own_optimizer(factory: OptimizerFactory, groups: list[_Group]) -> Optimizer:
    try:
        return factory(groups)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The optimiser could not be made ({first_line(error)}). Check its arguments. To give "
            "it other parameter groups, override configure_optimizers in a subclass."
        ) from error


def _set_rates(optimizer: Optimizer, rates: _Rates) -> None:
    """Give each group its multiple of the base rate, and the weight decay."""
    if rates.weight_decay and "weight_decay" not in optimizer.defaults:
        raise InputError(f"{type(optimizer).__name__} has no weight_decay. Set that to 0.")

    for group in optimizer.param_groups:
        base_rate = rates.lr or group["lr"]
        group["lr"] = base_rate * rates.scale_of(group)
        if rates.weight_decay is not None:
            group["weight_decay"] = rates.weight_decay


def _choose_rates(backbone: Backbone, settings: Mapping[str, Any], fine_tunes: bool) -> _Rates:
    """Return the default rates for this kind of run, overridden by any that the user set."""
    defaults = _default_rates(backbone, settings["optimizer"], fine_tunes)
    names = [field.name for field in fields(_Rates)]
    given = {name: settings[name] for name in names if settings[name] is not None}
    rates = replace(defaults, **given)

    # A backbone with no pretrained weights, as LeNet always is, learns as fast as the head.
    starts_from_random_weights = settings["backbone"] == "lenet" or not settings["pretrained"]
    if starts_from_random_weights and "backbone_lr_scale" not in given:
        return replace(rates, backbone_lr_scale=rates.head_lr_scale)
    return rates


def _default_rates(backbone: Backbone, optimizer: object, fine_tunes: bool) -> _Rates:
    if optimizer == "sgd":
        return _PAPER_RATES["sgd"]
    if optimizer == "adam":
        return _fine_tuning_rates(backbone) if fine_tunes else _PAPER_RATES["adam"]
    if fine_tunes:
        backbone_lr_scale = _fine_tuning_rates(backbone).backbone_lr_scale
        return replace(_OWN_OPTIMIZER_RATES, backbone_lr_scale=backbone_lr_scale)
    return _OWN_OPTIMIZER_RATES


def batch_norm_fine_tuning_rate(backbone: nn.Module) -> float:
    """Return the rate at which Adam fine-tunes a pretrained backbone that has batch norm."""
    assert _FINE_TUNING_RATES.lr is not None
    return _FINE_TUNING_RATES.lr * _scale_for_weight_size(backbone)


def _fine_tuning_rates(backbone: Backbone) -> _Rates:
    """Return Adam's default rates for fine-tuning a pretrained backbone.

    Behind batch norm, only a step's size relative to the weights matters, and the size of the
    weights varies widely between backbones. So the rate follows that size, up to the head's rate.
    """
    if not backbone.has_running_statistics:  # It has no batch norm.
        return _FINE_TUNING_RATES
    return replace(
        _FINE_TUNING_RATES,
        backbone_lr_scale=_scale_for_weight_size(backbone),
        weight_decay=_BATCH_NORM_WEIGHT_DECAY,
    )


def _scale_for_weight_size(backbone: nn.Module) -> float:
    # Biases and the norm layers' own parameters have one axis, and are left out.
    weights = [parameter.detach() for parameter in backbone.parameters() if parameter.ndim > 1]
    root_mean_squares = torch.stack([weight.square().mean().sqrt() for weight in weights])
    typical_size = float(root_mean_squares.median())
    return min(_LR_SCALE_PER_WEIGHT_SIZE * typical_size, 1)


def _parameter_groups(backbone: Backbone, head_parameters: Iterable[nn.Parameter]) -> list[_Group]:
    """Return the backbone's group and the head's, without any that has nothing to train."""
    candidates = {"backbone": backbone.parameters(), "head": head_parameters}
    groups: list[_Group] = []
    for name, parameters in candidates.items():
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if trainable:
            groups.append({"params": trainable, "name": name})
    return groups


def _can_fuse(groups: list[_Group], optimizer_name: object, trainer: Trainer | None) -> bool:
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
