"""Labels the whole target from time to time, for a model that has a ``Labeller``."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import one_hot

from ckb_lightning.core.distributed import from_first
from ckb_lightning.data.loaders import Guide, TrainLoader
from ckb_lightning.losses import DomainOutput
from ckb_lightning.modules.base import NetworkModule

_MOST_SOURCE = 5000


class Relabelling(Callback):
    """The loader hands the labels out with each batch. Other loaders' batches label themselves."""

    def __init__(self, model: NetworkModule) -> None:
        self.model, self._labels = model, dict[str, Tensor]()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._labels, self._done = self._labels if trainer.global_step else {}, -1
        self._guide(trainer)
        if not self._labels:
            self.on_train_batch_end(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        objective, loader = self.model.objective, trainer.train_dataloader
        term, step, steps = objective.labeller, trainer.global_step, self.model.run_length()
        if term is None or not isinstance(loader, TrainLoader) or step in (self._done, steps):
            return
        passed = step - objective.start(term, steps)
        if passed < 0 or passed % max(round(term.period * steps), 1):
            return
        source, target = loader.splits[0].sample(_MOST_SOURCE), loader.splits[-1]
        assert source.labels is not None
        predictor = self.model.predictor
        source_features, source_logits = predictor.outputs_of(source, is_source=True)[1:]
        target_features, target_logits = predictor.outputs_of(target)[1:]
        labels = one_hot(source.labels[source.indices], source_logits.shape[1]).float()
        with torch.autocast("cpu", enabled=False):
            assigned = term.assign(
                DomainOutput(source_features, source_logits, labels),
                DomainOutput(target_features, target_logits, target_logits.softmax(1)),
            )
        weights, classes = assigned.max(1)
        self._labels = from_first({"classes": classes, "weights": weights.nan_to_num()})
        self._done = step
        self._guide(trainer)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._guide(trainer)  # The loader may be a new one.

    def state_dict(self) -> dict[str, Any]:
        return dict(self._labels)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._labels = {name: x.cpu() for name, x in state_dict.items()}

    def _guide(self, trainer: Trainer) -> None:
        if self._labels and isinstance(loader := trainer.train_dataloader, TrainLoader):
            labeller = self.model.objective.labeller
            aware = labeller is not None and labeller.class_aware
            loader.guide = Guide(self._labels["classes"], self._labels["weights"], aware)
