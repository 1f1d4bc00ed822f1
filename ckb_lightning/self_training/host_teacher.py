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
from ckb_lightning.labelling import Estimate
from ckb_lightning.self_training.ensemble_teacher import EnsembleTeacher
from ckb_lightning.self_training.training_sample import TrainingData


class HostTeacher:
    """Runs the ensemble for a host. It has the methods of ``Teacher`` that the callback calls."""

    _data: TrainingData

    def __init__(self, ensemble: EnsembleTeacher) -> None:
        self.ensemble = ensemble

    @property
    def estimate(self) -> Estimate | None:
        return self.ensemble.estimate

    def begin_run(self, data: TrainingData, is_resumed: bool) -> None:
        if not is_resumed:  # The callback may still hold the model of an earlier fit.
            self.ensemble.model = None
        self._data = data
        self.ensemble.trainee.begin_run(data)

    @contextmanager
    def training_step(self, batch: Any, step: int, total_steps: int) -> Iterator[None]:
        self.ensemble.begin_step(self._data, step, total_steps)
        try:
            yield
        finally:
            self.ensemble.trainee.end_step(self.ensemble.model)

    def loss(self, target: Any) -> Tensor:
        """Return the weighted loss of a loader's batch, for a subclass that has its own step."""
        if not self.ensemble.can_label:
            return torch.zeros(())
        return self.ensemble.settings.weight * self.ensemble.loss(unpack_batch(target))

    def end_run(self, is_trial: bool = False) -> None:
        if not self.ensemble.has_begun and not is_trial:
            raise InputError("The run ended before adapting began. Lower SelfTraining's start.")
        self.ensemble.trainee.end_run(self.ensemble.model)

    def state_dict(self) -> dict[str, Any]:
        return self.ensemble.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ensemble.load_state_dict(state)
