"""The callback that keeps a module's ``Predictor`` true to its weights during a fit.

The predictor shares the module's network. It also holds what a fit found out about those weights:
their calibration, the estimated accuracy, and the reference that later data is compared with to
detect drift. All of that goes stale when the weights train further.
"""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from ckb_lightning.data.module import paired_data
from ckb_lightning.modules.base import NetworkModule


class HandOver(Callback):
    """Clears what an earlier fit left in the predictor, and completes it when this fit ends.

    It must come after every callback that changes the model, as the reference sums up the final
    predictions. Its public methods are Lightning's hooks.

    Args:
        model: The module whose predictor it looks after.
    """

    def __init__(self, model: NetworkModule) -> None:
        self.model = model
        self._has_cleared = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record which target rows have their labels trained on, so that no score counts them.

        A resumed run also clears the predictor at once. Its checkpoint may hold a calibration that
        was fitted only for saving, and that the interrupted run did not have while it trained.
        """
        self._has_cleared = False
        is_resumed = trainer.global_step > 0
        if is_resumed:
            self._clear_earlier_fit()

        data = paired_data(trainer)  # It is None with the user's own loaders.
        if data is not None:
            # This merges two dicts, which identify the labelled target rows by their digests.
            self.model.predictor.trained_on |= data.labels_in_training

    def on_before_backward(self, *_: Any, **__: Any) -> None:
        """Clear the predictor just before the weights first change.

        Until then a trained model keeps its calibration, as a new run with no source takes its
        first pseudo-labels from the model's predictions.
        """
        if not self._has_cleared:
            self._clear_earlier_fit()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Build the predictor's reference for drift, if the data is a ``PairedDataModule``."""
        data = paired_data(trainer)
        if data is not None:
            self.model.predictor.build_reference(data)

    def _clear_earlier_fit(self) -> None:
        """Drop the calibration, the estimates and the reference, and note this fit's class weights.

        The predictor records the class weights because training with them tilts its probabilities.
        """
        if self.model.schema is None:  # The model has seen no data, and has no predictor yet.
            return
        predictor = self.model.predictor
        predictor.forget_fit()
        predictor.estimates.class_weights = self.model.class_weights
        self._has_cleared = True
