"""The places in a training step at which a callback may have a say."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ckb_lightning.data.batches import Part
from ckb_lightning.losses import DomainOutput


class Guidance:
    """Changes nothing, which is how the paper's methods train. ``SelfTraining`` has its own."""

    @property
    def uses_target(self) -> bool:
        """Whether the target is to go through the network, even with no loss term."""
        return False

    @property
    def stops_adapting(self) -> bool:
        """Whether the target is to stay out of the network, even with loss terms."""
        return False

    def starts(self, steps: int) -> dict[str, int]:
        """Return the first step of each of its ``terms``, in a run of so many."""
        return {}

    def terms(self, target: DomainOutput) -> list[tuple[str, float, Tensor]]:
        """Return the name, the weight and the value of each term that it adds to the loss."""
        return []

    def target_labels(self, target: Part) -> Tensor | None:
        """Return the target's pseudo-labels, or None for the network's own predictions."""
        return None

    def statistics_weights(self, source_labels: Tensor) -> Tensor | None:
        """Return how much each source row counts in batch statistics, or None for equally."""
        return None

    def label_weights(self, source_ids: Tensor | None) -> Tensor | None:
        """Return how much each source row counts in the supervised loss, or None for equally."""
        return None

    def source_scores(self, scores: Tensor) -> Tensor:
        """Return the source's scores as the supervised loss is to see them."""
        return scores

    def temperature(self, weights: Mapping[str, Any]) -> float | None:
        """Return the temperature that a checkpoint with these weights needs, if it knows one."""
        return None
