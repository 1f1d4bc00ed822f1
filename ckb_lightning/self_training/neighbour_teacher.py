"""The teacher of several labels, which lets similar rows of the target vote on each other's.

It freezes a copy of the network's weights, the *anchor*, and predicts a sample of the target with
it. A row's *pseudo-labels* are then the mean of its own probabilities and those of its nearest
neighbours in that sample. Neighbours are near in their *embeddings*, one vector for each row.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.core.errors import warn
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.run_length import step_of
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS, SMALL_TARGET
from ckb_lightning.own_networks.augmentation import Augmentation
from ckb_lightning.own_networks.network import OwnNetwork, Weights
from ckb_lightning.self_training.task_teacher import TaskTeacher
from ckb_lightning.self_training.training_sample import TrainingData

#: The most rows of the target among which neighbours are sought.
_SAMPLE_ROWS = 4096
#: How many neighbours vote. A row of the sample is one of its own.
_NEIGHBOURS = 11
#: The neighbours' weight beside the row's own probabilities.
_NEIGHBOUR_WEIGHT = 0.5
#: The weight of the loss, where the source's has 1. It is large so that the network follows.
_LOSS_WEIGHT = 4.0


class NeighbourTeacher(TaskTeacher):
    """Smooths a frozen copy's probabilities over the target's nearest neighbours.

    Args:
        network: The network that learns.
        start: When to begin: a fraction of the run if below 1, otherwise a step.
        augmentation: Changes the inputs that the network sees.
    """

    def __init__(self, network: OwnNetwork, start: float, augmentation: Augmentation) -> None:
        self.network = network
        self.start = start
        self.augmentation = augmentation
        self._anchor: Weights | None = None
        # No checkpoint holds the sample's rows. A resumed run predicts them anew with the anchor.
        self._neighbours: Neighbours | None = None

    @property
    def has_begun(self) -> bool:
        return self._anchor is not None

    @property
    def can_label(self) -> bool:
        return self._neighbours is not None and self._neighbours.are_enough

    def begin_step(self, data: TrainingData, step: int, total_steps: int) -> None:
        if step < step_of(self.start, total_steps) or self._neighbours is not None:
            return
        if self._anchor is None:
            self._anchor = self.network.copy_weights()

        with seeded(0):
            batches = data.sample_target(_SAMPLE_ROWS)
            predicted = [self.network.embed(batch.inputs, self._anchor) for batch in batches]
        embeddings, scores = map(torch.cat, zip(*predicted, strict=True))
        self._neighbours = Neighbours.of_sample(embeddings.float(), scores.float().sigmoid())
        if not self._neighbours.are_enough:
            warn(SMALL_TARGET.message)

    def loss(self, target: DomainBatch) -> Tensor:
        assert self._neighbours is not None
        embeddings, anchor_scores = self.network.embed(target.inputs, self._anchor)
        with torch.autocast(embeddings.device.type, enabled=False):
            probabilities = anchor_scores.float().sigmoid()
            pseudo_labels = self._neighbours.label(embeddings.float(), probabilities)

        scores = self.network.target_scores(self.augmentation(target.inputs))
        return _LOSS_WEIGHT * self.network.task.loss(scores, pseudo_labels.to(scores))

    def state_dict(self) -> dict[str, Any]:
        return {"anchor": self._anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._anchor = state["anchor"]


class Neighbours(NamedTuple):
    """A sample of the target, whose probabilities smooth those of any row.

    Attributes:
        centre: The sample's mean embedding, (width,).
        directions: Each row's embedding less the centre, with length 1, (rows, width).
        probabilities: Each row's probability of each label, (rows, labels).
        sorted_probabilities: Those of each label in rising order, (labels, rows).
        sorted_smoothed: The same, of the smoothed probabilities.
    """

    centre: Tensor
    directions: Tensor
    probabilities: Tensor
    sorted_probabilities: Tensor
    sorted_smoothed: Tensor

    @classmethod
    def of_sample(cls, embeddings: Tensor, probabilities: Tensor) -> Self:
        """Return the neighbours that some rows make. Rows that are not finite are left out."""
        is_finite = embeddings.isfinite().all(1) & probabilities.isfinite().all(1)
        embeddings = embeddings[is_finite]
        probabilities = probabilities[is_finite]

        centre = embeddings.mean(0)
        directions = normalize(embeddings - centre)
        smoothed = _smooth(directions, probabilities, directions, probabilities)
        return cls(centre, directions, probabilities, _sorted(probabilities), _sorted(smoothed))

    @property
    def are_enough(self) -> bool:
        return len(self.directions) >= MIN_TARGET_ROWS

    def label(self, embeddings: Tensor, probabilities: Tensor) -> Tensor:
        """Return the pseudo-labels of some rows, (rows, labels).

        A mean would make every rare label unlikely. So the smoothed value only ranks a row within
        the sample, and the row gets the network's own probability of that rank. Each label is thus
        predicted as often as before, at any threshold.
        """
        directions = normalize(embeddings - self.centre)
        smoothed = _smooth(directions, probabilities, self.directions, self.probabilities)
        ranks = torch.searchsorted(self.sorted_smoothed, smoothed.T.contiguous())
        ranks = ranks.clamp_max(len(self.directions) - 1)
        return self.sorted_probabilities.gather(1, ranks).T


def _smooth(
    directions: Tensor, probabilities: Tensor, sample: Tensor, sample_probabilities: Tensor
) -> Tensor:
    """Average each row's probabilities with those of the sample's rows in nearby directions."""
    similarities = directions @ sample.T
    nearest = similarities.topk(min(_NEIGHBOURS, len(sample))).indices
    return probabilities.lerp(sample_probabilities[nearest].mean(1), _NEIGHBOUR_WEIGHT)


def _sorted(probabilities: Tensor) -> Tensor:
    return probabilities.T.sort(1).values.contiguous()
