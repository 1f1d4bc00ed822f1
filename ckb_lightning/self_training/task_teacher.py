"""The interface that the teachers of the four tasks share.

A *teacher* gives the target its *pseudo-labels*, which are predictions that a network then learns
as if they were labels. The *warm-up* is the part of the run before it begins, in which the network
learns the source alone.
"""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.labelling import Estimate
from ckb_lightning.self_training.training_sample import TrainingData


class TaskTeacher(ABC):
    """One way to make pseudo-labels during a run.

    Each step calls ``begin_step``, and then ``loss`` if the teacher ``can_label``.
    """

    @property
    def estimate(self) -> Estimate | None:
        """The estimated accuracy of the pseudo-labels, if the teacher has an estimate."""
        return None

    @property
    @abstractmethod
    def has_begun(self) -> bool:
        """Whether the warm-up is over."""

    @property
    def can_label(self) -> bool:
        """Whether there are pseudo-labels. A target that is too small never gets any."""
        return self.has_begun

    @abstractmethod
    def begin_step(self, data: TrainingData, step: int, total_steps: int) -> None:
        """Bring the teacher up to date. If gradients accumulate, a step comes several times."""

    @abstractmethod
    def loss(self, target: DomainBatch) -> Tensor:
        """Return the network's loss against the pseudo-labels of a target batch."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as plain data and tensors. It holds no row of data."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the result of ``state_dict``."""
