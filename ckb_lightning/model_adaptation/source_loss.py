"""The loss with which a user's network goes on learning its source.

The user's own loss is unknown unless they pass it. If it gave rare classes more weight, a plain
loss would train that away. So the weights are read off the trained network, and kept.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.model_adaptation.loaders import source_batches
from ckb_lightning.networks.network import evaluating
from ckb_lightning.own_networks.augmentation import Augmentation, choose_augmentation
from ckb_lightning.own_networks.network import OwnNetwork, as_tensor
from ckb_lightning.own_networks.tasks import (
    MultiLabel,
    NetworkTask,
    Segmentation,
    SingleLabel,
    resized,
)

#: The weights are read off about this many rows of the source.
_SAMPLE_ROWS = 2048
#: A class's weight is taken to be its rarity to one of these powers. At 0 all classes count alike,
#: and at 1 each class counts as much as any other in all.
_POWERS = (0, 0.25, 0.5, 0.75, 1)
#: A power above 0 must lower the plain loss by this fraction, as chance alone would lower it a bit.
_MIN_GAIN = 0.05


@dataclass(frozen=True)
class SourceLoss:
    """The loss on a batch of the source.

    Attributes:
        function: The user's ``loss(outputs, labels)``, or None for the task's usual one.
        class_weights: The weight of each class or label in that usual loss, or None.
        augment: The user's choice of augmentation.
    """

    function: Callable[[Tensor, Tensor], Tensor] | None
    class_weights: Tensor | None
    augment: bool | Augmentation

    def __call__(self, network: OwnNetwork, batch: DomainBatch) -> Tensor:
        task = network.task
        inputs = batch.inputs
        labels = as_tensor(batch.labels)
        if not isinstance(task, Segmentation):  # There, only the target is recoloured.
            inputs = choose_augmentation(self.augment, task)(inputs)

        with network.source_pass(inputs):
            if self.function is not None:
                return _users_loss(self.function, task, network.outputs(inputs), labels)
            scores = network.scores(inputs)
        class_weights = None if self.class_weights is None else self.class_weights.to(scores)
        return task.loss(scores, task.as_labels(labels, scores), class_weights)


@torch.no_grad()
def infer_class_weights(network: OwnNetwork, source: Iterable[Any]) -> Tensor | None:
    """Return the weights that a network seems to have been trained with, or None if they are equal.

    Weighing a class adds the weight's logarithm to its logit. So the right weights are those that,
    taken out of the logits again, give the lowest plain loss on the source.
    """
    task = network.task
    if not isinstance(task, SingleLabel | MultiLabel):  # Dice's loss looks after small segments.
        return None

    scores, labels = _score_source(network, source)
    counts = labels.sum(0) + 1  # The 1 keeps an absent class's rarity finite.
    if isinstance(task, MultiLabel):
        rarities = (len(labels) + 2 - counts) / counts
    else:
        rarities = counts.sum() / (len(counts) * counts)

    losses = {power: task.loss(scores - power * rarities.log(), labels) for power in _POWERS}
    best_power = min(losses, key=lambda power: float(losses[power]))
    if losses[best_power] >= (1 - _MIN_GAIN) * losses[0]:
        return None
    return rarities**best_power


def _score_source(network: OwnNetwork, source: Iterable[Any]) -> tuple[Tensor, Tensor]:
    """Return the scores and the labels of the source's first rows, as its sampler draws them."""
    scores = []
    labels = []
    with evaluating(network.module):
        for batch in source_batches(source, network):
            batch_scores = network.scores(batch.inputs)
            scores.append(batch_scores)
            labels.append(network.task.as_labels(as_tensor(batch.labels), batch_scores))
            if sum(map(len, scores)) >= _SAMPLE_ROWS:
                break
    return torch.cat(scores), torch.cat(labels)


def _users_loss(
    function: Callable[[Tensor, Tensor], Tensor], task: NetworkTask, outputs: Tensor, labels: Tensor
) -> Tensor:
    """Call the user's loss with outputs and labels of matching sizes, so that none is broadcast."""
    if isinstance(task, Segmentation):
        n_spatial_axes = outputs.ndim - 2
        outputs = resized(outputs, labels.shape[-n_spatial_axes:])
    elif labels.numel() == outputs.numel():
        labels = labels.reshape(outputs.shape)

    loss = function(outputs, labels)
    if loss.numel() != 1:
        raise InputError(f"The loss has the shape {tuple(loss.shape)}. Have it return its mean.")
    return loss.reshape(())
