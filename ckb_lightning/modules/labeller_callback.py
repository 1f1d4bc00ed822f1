"""The callback that labels the whole target from time to time, for a model with a ``Labeller``.

A ``Labeller`` is a loss term that also assigns the target's pseudo-labels, as in the methods CAN
(contrastive adaptation network) and RSDA (robust spherical domain adaptation). It gives each row a
class, and a weight from 0 to 1 for how far that class is trusted. Its ``period`` is the fraction of
the run between two labellings. It works on *features*, which are the inputs of the network's head.
A ``Split`` is a selection of one domain's rows.
"""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import one_hot

from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.data.loaders import PseudoLabels, TrainLoader
from ckb_lightning.data.split import Split
from ckb_lightning.losses import DomainOutput, Labeller
from ckb_lightning.modules.base import NetworkModule

#: The labeller sees the whole target, but a sample of at most this many rows of the source.
_MAX_SOURCE_ROWS = 5000


class Relabelling(Callback):
    """Labels the whole target at intervals, and has the loader hand the labels out with each batch.

    That needs the ``TrainLoader`` of a ``PairedDataModule``. With any other loader this callback
    does nothing, and the training step runs the labeller on each batch. Its public methods are
    Lightning's hooks, and its state in a checkpoint is the latest pseudo-labels.

    Args:
        model: The module whose loss terms include a ``Labeller``.
    """

    def __init__(self, model: NetworkModule) -> None:
        self.model = model
        # The "classes" and the "weights" of all target rows, or empty before the first labelling.
        self._labels: dict[str, Tensor] = {}
        self._last_labelled_step: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_resumed = trainer.global_step > 0
        if not is_resumed:
            self._labels = {}
        self._last_labelled_step = None

        self._pass_labels_to_loader(trainer)
        # The labeller may start at this very step, before any batch has ended.
        if not self._labels:
            self._relabel_if_due(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_labels_to_loader(trainer)  # The loader may be a new one.

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._relabel_if_due(trainer)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._labels)

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self._labels = {name: tensor.cpu() for name, tensor in state_dict.items()}

    def _relabel_if_due(self, trainer: Trainer) -> None:
        labeller = self.model.objective.labeller
        loader = trainer.train_dataloader
        if labeller is None or not isinstance(loader, TrainLoader):
            return
        if not self._is_due(labeller, trainer.global_step):
            return

        labels = self._label_target(labeller, loader)
        self._labels = broadcast_from_rank_zero(labels)  # Every rank goes on with the same labels.
        self._last_labelled_step = trainer.global_step
        self._pass_labels_to_loader(trainer)

    def _is_due(self, labeller: Labeller, step: int) -> bool:
        """Return whether a whole number of the labeller's periods has passed since it started."""
        total_steps = self.model.run_length()
        if step == total_steps:  # No step is left to use the labels.
            return False
        if step == self._last_labelled_step:  # With gradient accumulation, batches share a step.
            return False

        steps_since_start = step - self.model.objective.first_step(labeller, total_steps)
        period = max(round(labeller.period * total_steps), 1)
        return steps_since_start >= 0 and steps_since_start % period == 0

    def _label_target(self, labeller: Labeller, loader: TrainLoader) -> dict[str, Tensor]:
        """Return the class and the weight that the labeller gives each row of the target."""
        # The splits are the source's and then the target's. A model with loss terms has both.
        source_split = loader.splits[0].sample(_MAX_SOURCE_ROWS)
        target_split = loader.splits[-1]
        source_features, source_logits = self._features_and_logits(source_split, is_source=True)
        target_features, target_logits = self._features_and_logits(target_split, is_source=False)

        assert source_split.labels is not None
        # A split keeps the labels of its whole domain, and ``indices`` picks its own rows.
        source_classes = source_split.labels[source_split.indices]
        source_labels = one_hot(source_classes, source_logits.shape[1]).float()
        # The labeller computes in full precision, even under a Trainer's mixed precision.
        with torch.autocast("cpu", enabled=False):
            source = DomainOutput(source_features, source_logits, source_labels)
            target = DomainOutput(target_features, target_logits, target_logits.softmax(1))
            # Each row of the result has its weight in its class's column, and 0 in the others.
            weighted_one_hot = labeller.assign(source, target)

        weights, classes = weighted_one_hot.max(1)
        return {"classes": classes, "weights": weights.nan_to_num()}  # A NaN gets no trust.

    def _features_and_logits(self, split: Split, is_source: bool) -> tuple[Tensor, Tensor]:
        """Run a split in evaluation mode with its domain's batch norm, and return CPU tensors."""
        outputs = self.model.predictor.outputs_of(split, is_source=is_source)
        return outputs.features, outputs.scores

    def _pass_labels_to_loader(self, trainer: Trainer) -> None:
        """Have the loader add each target row's class and weight to its batches from now on."""
        loader = trainer.train_dataloader
        if not self._labels or not isinstance(loader, TrainLoader):
            return

        # Some labellers want part of each batch to have the same few classes in both domains.
        labeller = self.model.objective.labeller
        is_class_aware = labeller is not None and labeller.class_aware
        loader.pseudo_labels = PseudoLabels(
            self._labels["classes"], self._labels["weights"], class_aware=is_class_aware
        )
