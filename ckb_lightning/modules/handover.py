"""Keeps a module's ``Predictor`` true to its weights during a fit."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from ckb_lightning.data.module import paired_data
from ckb_lightning.modules.base import NetworkModule


class HandOver(Callback):
    """Clears what an earlier fit left in the predictor, and completes it when this one ends.

    It comes after every callback that changes the ``model``.
    """

    def __init__(self, model: NetworkModule) -> None:
        self.model = model
        self._has_cleared = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._has_cleared = False
        if trainer.global_step:
            self._clear()
        if (data := paired_data(trainer)) is not None:
            self.model.predictor.trained_on |= data.labels_in_training

    def on_before_backward(self, *_: Any, **__: Any) -> None:
        """Until its weights first change, a trained model stays whole, as a run may go by it."""
        if not self._has_cleared:
            self._clear()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if (data := paired_data(trainer)) is not None:
            self.model.predictor.build_reference(data)

    def _clear(self) -> None:
        if self.model.schema is not None:
            self.model.predictor.forget_fit()
            self.model.predictor.estimates.class_weights = self.model.class_weights
            self._has_cleared = True
