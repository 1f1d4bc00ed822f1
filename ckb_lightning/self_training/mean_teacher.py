"""The teacher of segmentation, which is a moving average of the network's own weights.

This is the mean teacher of Tarvainen and Valpola (2017). It labels each pixel of a target image,
and the network learns those *pseudo-labels* from a recoloured copy of the image. It has neither
class mixing (DACS) nor masked consistency (MIC), which make a small U-Net worse.
"""

from typing import Any

from torch import Tensor

from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.run_length import step_of
from ckb_lightning.core.tensors import at_least_float32
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.own_networks.augmentation import Augmentation
from ckb_lightning.own_networks.class_shares import differs_only_in_shares
from ckb_lightning.own_networks.network import OwnNetwork, Weights
from ckb_lightning.self_training.task_teacher import TaskTeacher
from ckb_lightning.self_training.training_sample import TrainingData

#: After each step, the average moves this far towards the network. A teacher that simply was the
#: network drifted with its own mistakes.
_AVERAGING_RATE = 0.02
#: The two domains are compared on at most so many rows of each, in at most so many batches.
_SAMPLE_ROWS = 128
_SAMPLE_BATCHES = 16


class MeanTeacher(TaskTeacher):
    """Labels pixels with an exponential moving average of the network.

    Args:
        network: The network that learns.
        start: When to begin: a fraction of the run if below 1, otherwise a step.
        augmentation: Changes the inputs that the network sees. It must move no pixel.
    """

    def __init__(self, network: OwnNetwork, start: float, augmentation: Augmentation) -> None:
        self.network = network
        self.start = start
        self.augmentation = augmentation
        self._average: Weights = {}
        self._averaged_step: int | None = None  # The last step that the average has taken in.

    @property
    def has_begun(self) -> bool:
        return self._averaged_step is not None

    def begin_step(self, data: TrainingData, step: int, total_steps: int) -> None:
        if step < step_of(self.start, total_steps) or step == self._averaged_step:
            return

        if not self.has_begun:
            self._choose_statistics(data)
        self._averaged_step = step
        for name, parameter in self.network.trainable_parameters().items():
            # Half precision would round a small move away.
            weight = at_least_float32(parameter.detach())
            average = self._average.get(name, weight).to(weight)
            self._average[name] = average.lerp(weight, _AVERAGING_RATE)

    def loss(self, target: DomainBatch) -> Tensor:
        task = self.network.task
        pseudo_labels = task.decisions(self.network.steady_scores(target.inputs, self._average))
        scores = self.network.target_scores(self.augmentation(target.inputs))
        return task.loss(scores, pseudo_labels)

    def state_dict(self) -> dict[str, Any]:
        return {
            "average": dict(self._average),
            "step": self._averaged_step,
            "keeps_source_statistics": self.network.keeps_source_statistics,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average = dict(state["average"])
        self._averaged_step = state["step"]
        self.network.keeps_source_statistics = state["keeps_source_statistics"]

    def _choose_statistics(self, data: TrainingData) -> None:
        """Keep the source's batch statistics if the target only has other shares of the classes."""
        self.network.keeps_source_statistics = False
        with seeded(0):
            sources, targets = data.first_batches(_SAMPLE_ROWS, _SAMPLE_BATCHES)
            source_inputs = [batch.inputs for batch in sources]
            target_inputs = [batch.inputs for batch in targets]
            has_other_shares = differs_only_in_shares(self.network, source_inputs, target_inputs)
        self.network.keeps_source_statistics = broadcast_from_rank_zero(has_other_shares)
