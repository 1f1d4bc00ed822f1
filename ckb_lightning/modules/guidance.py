"""The points in a training step at which a callback can change what the module does.

The module asks its ``guidance`` at each of these points. It also asks for ``first_steps`` to learn
when adapting begins, and for ``temperature`` when it is saved. The base class here changes nothing,
and serves a module that adapts by loss terms alone, or not at all. Under the ``SelfTraining``
callback, in which a second model gives the target its pseudo-labels, the subclass
``TeacherGuidance`` takes its place.
"""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.losses import DomainOutput


class WeightedLoss(NamedTuple):
    """A scalar to add to the loss, with the name that it is logged under and its factor."""

    name: str
    weight: float
    value: Tensor


class Guidance:
    """The guidance of a module that has no such callback, which leaves every step as it is."""

    @property
    def uses_target(self) -> bool:
        """Whether the target must go through the network, even if there is no loss term."""
        return False

    @property
    def stops_adapting(self) -> bool:
        """Whether the target has proved too small to adapt to, even by the loss terms."""
        return False

    def first_steps(self, total_steps: int) -> dict[str, int]:
        """Return the step at which each of the ``extra_losses`` begins, by its name."""
        return {}

    def extra_losses(self, target: DomainOutput) -> list[WeightedLoss]:
        """Return what to add to the loss, given the target's batch after the forward pass."""
        return []

    def pseudo_labels(self, target: DomainBatch) -> Tensor | None:
        """Return a target batch's pseudo-labels, (rows, outputs), or None for the network's own."""
        return None

    def batch_norm_weights(self, source_labels: Tensor) -> Tensor | None:
        """Return how much each source row counts in batch statistics, or None for equally.

        Self-training uses this to give the source's batch the target's mix of classes.
        """
        return None

    def loss_weights(self, source_ids: Tensor | None) -> Tensor | None:
        """Return how much each source row counts in the supervised loss, or None for equally.

        Self-training uses this to favour those of several sources that its pseudo-labels rely on.

        Args:
            source_ids: With several sources, the one that each row comes from, numbered from 0.
                With one source it is None.
        """
        return None

    def source_scores(self, scores: Tensor) -> Tensor:
        """Return the source's logits or values as the supervised loss should see them.

        Self-training rescales a regression's values to the mean and spread of the source's labels.
        """
        return scores

    def temperature(self, weights: Mapping[str, Tensor]) -> float | None:
        """Return the softmax temperature for a checkpoint, or None to save the module's own.

        ``weights`` is the ``state_dict`` that is being saved.
        """
        return None
