"""How the learning rates change over a run: by a named schedule, or by the user's own scheduler.

The optimiser has a parameter group for the backbone, and one for the "head", which here is every
other layer. The setting ``unfreeze`` is the fraction of the run for which the backbone's rate is
held at 0. If it is 0 itself, the backbone learns from the start.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from lightning import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR, ReduceLROnPlateau

from ckb_lightning.core.defaults import DEFAULT_PLATEAU_MONITOR
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.modules.factories import SchedulerFactory, bound_arguments

ScheduleName = Literal["constant", "inverse", "decay"]
#: How often a scheduler takes a step.
Interval = Literal["step", "epoch"]

#: The γ of the "inverse" schedule, (1 + γ step)^-p, which the paper's set-up for SGD has.
_INVERSE_GAMMA = 0.001
#: The power p of the "inverse" schedule, (1 + γ step)^-p.
_INVERSE_POWER = 0.75
#: The fraction of the run over which an unfrozen backbone's rate rises from 0.
_UNFREEZE_RAMP = 0.05
#: These arguments of torch's schedulers are learning rates, and may have a value for each group.
_RATE_ARGUMENTS = ("max_lr", "base_lr", "min_lr")


def named_schedule(
    optimizer: Optimizer, name: ScheduleName, unfreeze: float, run_length: Callable[[], int]
) -> LRSchedulerConfigType:
    """Return a scheduler that follows a named schedule, and holds the backbone until ``unfreeze``.

    ``run_length`` returns the number of steps in the run. It is not called for step 0, which is
    computed while the optimiser is still being set up.
    """

    # These are plain functions, because LambdaLR saves the attributes of any other callable.
    def head_factor(step: int) -> float:
        return _schedule_factor(name, step, run_length)

    def backbone_factor(step: int) -> float:
        return head_factor(step) * _unfreeze_factor(unfreeze, step, run_length)

    factors = {"head": head_factor, "backbone": backbone_factor}
    scheduler = LambdaLR(optimizer, [factors[group["name"]] for group in optimizer.param_groups])
    return {"scheduler": scheduler, "interval": "step"}


def own_schedule(
    optimizer: Optimizer,
    factory: SchedulerFactory,
    lr_scales: Sequence[float],
    interval: Interval | None,
    trainer: Trainer | None,
) -> LRSchedulerConfigType:
    """Return the user's scheduler, with what Lightning needs to know to step it.

    Args:
        optimizer: The optimiser whose rates it changes.
        factory: Makes the scheduler.
        lr_scales: Each group's multiple of the base rate. A rate among the scheduler's arguments,
            such as ``max_lr``, is multiplied by these, which keeps the groups' rates apart.
        interval: How often it takes a step. With None that is after each epoch, as in Lightning,
            except for the schedulers that torch defines by the batch.
        trainer: The Trainer that is fitting, if there is one.

    Raises:
        InputError: If the scheduler refuses its arguments or this optimiser.
    """
    rates_by_group = {}
    for name, value in bound_arguments(factory).items():
        if name in _RATE_ARGUMENTS and isinstance(value, int | float):
            rates_by_group[name] = [value * scale for scale in lr_scales]
    try:
        scheduler = factory(optimizer, **rates_by_group)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The scheduler could not be made ({first_line(error)}). Check its arguments."
        ) from error

    if isinstance(scheduler, ReduceLROnPlateau):  # It steps after each epoch that is validated.
        if interval == "step":
            raise InputError("ReduceLROnPlateau counts epochs. Leave schedule_interval out.")
        epochs_between_validations = getattr(trainer, "check_val_every_n_epoch", None)
        return {
            "scheduler": scheduler,
            "monitor": getattr(scheduler, "monitor", DEFAULT_PLATEAU_MONITOR),
            "frequency": epochs_between_validations or 1,
        }

    if interval is None:
        interval = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
    return {"scheduler": scheduler, "interval": interval}


def hold_backbone(
    optimizer: Optimizer, unfreeze: float, trainer: Trainer, run_length: Callable[[], int]
) -> None:
    """Hold the backbone's weights until ``unfreeze``, under the user's own scheduler.

    A scheduler may compute each rate from the last one, and would never leave a rate of 0. So the
    rate is lowered only while the optimiser takes its step.
    """
    # An optimiser that calls its parent's ``step`` runs both hooks twice, so this is a stack.
    saved_rates: list[list[float]] = []

    def lower_rate(*_: object) -> None:
        saved_rates.append([group["lr"] for group in optimizer.param_groups])
        factor = _unfreeze_factor(unfreeze, trainer.global_step, run_length)
        for group, scheduled_rate in zip(optimizer.param_groups, saved_rates[0], strict=True):
            if group["name"] == "backbone":
                group["lr"] = factor * scheduled_rate

    def restore_rate(*_: object) -> None:
        for group, rate in zip(optimizer.param_groups, saved_rates.pop(), strict=True):
            group["lr"] = rate

    optimizer.register_step_pre_hook(lower_rate)
    optimizer.register_step_post_hook(restore_rate)


def _schedule_factor(schedule: ScheduleName, step: int, run_length: Callable[[], int]) -> float:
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
