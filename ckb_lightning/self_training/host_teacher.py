"""The ensemble as the teacher of a *host*, which is a ``CKBClassifier`` or ``CKBRegressor``.

A host adds the teacher's loss and keeps each domain's batch statistics by itself. So this teacher
only tells the host's adapter, the *trainee*, when a run or a step begins and ends.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.data.batches import unpack_batch
from ckb_lightning.self_training.ensemble_teacher import EnsembleTeacher
from ckb_lightning.self_training.training_sample import TrainingData


class HostTeacher(EnsembleTeacher):
    """Gives the ensemble the methods by which the callback runs a ``Teacher``."""

    _data: TrainingData

    def begin_run(self, data: TrainingData, is_resumed: bool) -> None:
        if not is_resumed:  # The callback may still hold the model of an earlier fit.
            self.model = None
        self._data = data
        self.trainee.begin_run(data)

    @contextmanager
    def training_step(self, batch: Any, step: int, total_steps: int) -> Iterator[None]:
        self.begin_step(self._data, step, total_steps)
        try:
            yield
        finally:
            self.trainee.end_step(self.model)

    def loss(self, target: Any) -> Tensor:
        """Return the weighted loss of a loader's batch, for a subclass that has its own step."""
        if not self.can_label:
            return torch.zeros(())
        return self.settings.weight * super().loss(unpack_batch(target))

    def end_run(self, is_trial: bool = False) -> None:
        if not self.has_begun and not is_trial:
            raise InputError("The run ended before adapting began. Lower SelfTraining's start.")
        self.trainee.end_run(self.model)
