"""The LightningModule that ``adapt_model`` trains: a user's network with ``SelfTraining``."""

import math
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.core.run_length import run_length
from ckb_lightning.core.tensors import moved_to
from ckb_lightning.data.batches import split_training_batch
from ckb_lightning.model_adaptation.source_loss import SourceLoss
from ckb_lightning.own_networks.augmentation import Augmentation
from ckb_lightning.own_networks.network import OwnNetwork
from ckb_lightning.self_training import SelfTraining, Teacher

#: The learning rate rises over this fraction of the run, and then falls linearly to 0.
_WARMUP = 0.1


class OwnNetworkModule(LightningModule):
    """Trains a network on the source's labels, and on the target's pseudo-labels from the start.

    Args:
        inspected: The network, whose task is settled. It is trained in place.
        source_loss: The loss on the source.
        learning_rate: Adam's highest rate.
        ignore_index: The void label of masks.
        augment: The user's choice of augmentation.

    Attributes:
        steps: The most steps to train for, or None to leave the length to the Trainer.
    """

    def __init__(
        self,
        inspected: OwnNetwork,
        source_loss: SourceLoss,
        learning_rate: float,
        ignore_index: int | None,
        augment: bool | Augmentation,
    ) -> None:
        super().__init__()
        self.network = inspected.module
        self.inspected = inspected
        self.source_loss = source_loss
        self.learning_rate = learning_rate
        self.steps: int | None = None
        if isinstance(source_loss.function, nn.Module):  # Its class weights move to the device.
            self.loss_module = source_loss.function
        self.self_training = _SelfTrainingForSteps(
            start=0,
            forward=self.network,
            task=inspected.task.name,
            ignore_index=ignore_index,
            augment=augment,
        )
        self._outcome: dict[str, Any] = {}

    def total_steps(self) -> int:
        """Return the length of the run, which is the shorter of ``steps`` and the Trainer's."""
        return min(self.steps or math.inf, run_length(self.trainer))  # type: ignore[return-value]

    def configure_callbacks(self) -> list[Callback]:
        return [self.self_training]

    def configure_optimizers(self) -> OptimizerLRScheduler:
        rate = broadcast_from_rank_zero(self.learning_rate)
        optimizer = torch.optim.Adam(self.inspected.trainable_parameters().values(), rate)
        steps = self.total_steps()

        def factor(step: int) -> float:
            rising = (step + 1) / (_WARMUP * steps)
            # It stops at 0, as a Trainer's ``min_epochs`` may make the run longer.
            falling = max(1 - step / steps, 0)
            return min(rising, falling)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Give floats the dtype of the weights, which may be wider than the original's."""
        return moved_to(next(self.network.parameters()), batch)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        teacher = self.self_training.teacher
        assert isinstance(teacher, Teacher)
        source, target = split_training_batch(teacher.network.regroup(batch))
        assert target is not None

        terms = {}
        if source is not None:
            terms["supervised"] = self.source_loss(teacher.network, source)
        terms["self_training"] = teacher.loss(batch["target"]).to(self.device)
        loss = sum(terms.values(), start=self._zero_from_every_parameter())
        for name, value in (terms | {"loss": loss}).items():
            self.log(f"train/{name}", value.detach(), batch_size=target.n_rows)
        return loss

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self.global_step >= self.total_steps():
            self.trainer.should_stop = True

    def get_extra_state(self) -> dict[str, Any]:
        """Return how the run went. In the ``state_dict``, it comes back from spawned processes."""
        teacher = self.self_training.teacher
        if not isinstance(teacher, Teacher):
            return self._outcome
        return {
            "steps": self.global_step,
            "has_taught": teacher.is_teaching,
            "keeps_source_statistics": teacher.network.keeps_source_statistics,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._outcome = state

    def _zero_from_every_parameter(self) -> Tensor:
        """Return a 0 that gives every parameter a gradient, if there are several processes.

        They would otherwise wait for ever for that of an unused layer, such as an auxiliary head.
        """
        zero = torch.zeros((), device=self.device)
        if self.trainer.world_size == 1:
            return zero
        parameters = self.inspected.trainable_parameters().values()
        return sum((0 * weight.flatten()[0] for weight in parameters), start=zero)


class _SelfTrainingForSteps(SelfTraining):
    """Schedules its teacher by the module's length, which may be shorter than the Trainer's."""

    def total_steps(self, trainer: Trainer) -> int:
        module = trainer.lightning_module
        assert isinstance(module, OwnNetworkModule)
        return module.total_steps()
