"""Labels the whole target from time to time, for a model that has a ``Labeller``."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import one_hot

from ckb_lightning.data.loaders import Guide, TrainLoader
from ckb_lightning.distributed import from_first
from ckb_lightning.losses import DomainOutput
from ckb_lightning.modules.outputs import outputs

_MOST_SOURCE = 5000


class Relabelling(Callback):
    """The loader hands the labels out with each batch. Other loaders' batches label themselves."""

    def __init__(self, model: Any) -> None:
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
        known, found = (outputs(self.model, x, x is source)[1:] for x in (source, target))
        labels = one_hot(source.labels[source.indices], known[1].shape[1]).float()  # type: ignore[index]
        with torch.autocast("cpu", enabled=False):
            weights, classes = term.assign(
                DomainOutput(*known, labels), DomainOutput(*found, found[1].softmax(1))
            ).max(1)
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
            aware = self.model.objective.labeller.class_aware
            loader.guide = Guide(self._labels["classes"], self._labels["weights"], aware)
