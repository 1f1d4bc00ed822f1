"""What self-training changes in the training step of a ``CKBClassifier`` or ``CKBRegressor``.

After a warm-up, the ``SelfTraining`` callback fits a teacher, a second model that gives the target
its pseudo-labels. The module asks its ``Guidance`` at several points of each step, and the class
here answers from that teacher. Until there is one that can label, it adds no loss, gives no
pseudo-labels or row weights, and leaves the source's scores (logits or values) as they are.
"""

import copy
from collections.abc import Mapping

from torch import Tensor

from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.losses import DomainOutput
from ckb_lightning.modules.guidance import Guidance, WeightedLoss
from ckb_lightning.modules.trainee import ModuleTrainee
from ckb_lightning.networks.norms import rescale_to_source
from ckb_lightning.self_training.ensemble_teacher import EnsembleTeacher
from ckb_lightning.self_training.host_teacher import HostTeacher
from ckb_lightning.self_training.teacher_model import TeacherModel

#: The name under which the loss against the pseudo-labels is logged.
_LOSS_NAME = "self_training"


class TeacherGuidance(Guidance):
    """Gives a module's training step the pseudo-labels, weights and loss of self-training.

    Every public method overrides one of ``Guidance``.

    Args:
        trainee: The link between the module and its ``SelfTraining`` callback.
    """

    def __init__(self, trainee: ModuleTrainee) -> None:
        self.trainee = trainee
        self.callback = trainee.callback

    @property
    def uses_target(self) -> bool:
        """True, as self-training needs the target's batch even if the module has no loss term."""
        return True

    @property
    def stops_adapting(self) -> bool:
        """Whether the teacher found the target too small. This overrules ``uses_target``."""
        teacher = self._ensemble.model
        return teacher is not None and not teacher.adapts

    def first_steps(self, total_steps: int) -> dict[str, int]:
        """Return the step at which the first teacher is fitted, by the name of its loss."""
        return {_LOSS_NAME: self.trainee.first_step(self.callback.start, total_steps)}

    def extra_losses(self, target: DomainOutput) -> list[WeightedLoss]:
        """Return the loss of the target's scores against its pseudo-labels.

        ``target.labels`` holds the result of ``pseudo_labels``, and any true labels the user gave.
        """
        if self._teacher is None:
            return []
        value = self._ensemble.loss_of_scores(target.scores, target.labels)
        return [WeightedLoss(_LOSS_NAME, self.callback.weight, value)]

    def pseudo_labels(self, target: DomainBatch) -> Tensor | None:
        """Return the teacher's pseudo-labels for a target batch, (rows, outputs)."""
        if self._teacher is None:
            return None
        return self.trainee.pseudo_labels(self._teacher, target)

    def batch_norm_weights(self, source_labels: Tensor) -> Tensor | None:
        """Return row weights that give the source's batch statistics the target's mix of classes.

        Batch norm centres each domain by itself, and would otherwise hide a change in that mix. A
        regression has no classes, and gets None.
        """
        if self._teacher is None or not self.trainee.task.is_classification:
            return None
        return self._teacher.label_shift_weights(source_labels)

    def loss_weights(self, source_ids: Tensor | None) -> Tensor | None:
        """Return the source rows' loss weights, by how far the teacher relies on each source.

        With only one source, ``source_ids`` and the result are None.
        """
        if self._teacher is None or source_ids is None:
            return None
        return self._teacher.source_row_weights(source_ids)

    def source_scores(self, scores: Tensor) -> Tensor:
        """Return logits as they are, and a regression's values with the source's mean and spread.

        Batch norm centres and scales each domain by itself, so the values of both come out with one
        mean and spread. The loss against the pseudo-labels trains those to be the target's. Without
        this rescaling, the supervised loss would pull them towards the source's.
        """
        if self._teacher is None:
            return scores
        # The moments are the mean and the standard deviation of the source's labels, and those of
        # the target's pseudo-labels. For classes the list is empty, and nothing is rescaled.
        return rescale_to_source(scores, self._teacher.value_moments)

    def temperature(self, weights: Mapping[str, Tensor]) -> float | None:
        """Return the softmax temperature that calibrates the module with these weights.

        This is called when a checkpoint is saved. Its weights differ from the module's current ones
        if a callback averages them, so they are loaded for the moment. The result is None if the
        module cannot be calibrated, as when it has class weights, or the teacher has no estimate of
        its accuracy on the target to calibrate to.
        """
        if not self.trainee.can_calibrate:
            return None

        model = self.trainee.model
        current_weights = copy.deepcopy(model.state_dict())
        model.load_state_dict(weights)
        try:
            return self.trainee.fit_temperature()
        finally:
            model.load_state_dict(current_weights)

    @property
    def _ensemble(self) -> EnsembleTeacher:
        """The part of the callback that fits the teacher."""
        assert isinstance(self.callback.teacher, HostTeacher)
        return self.callback.teacher.ensemble

    @property
    def _teacher(self) -> TeacherModel | None:
        """The teacher, or None during the warm-up or if it cannot give labels.

        It cannot if the target was too small, or if an older checkpoint lacks part of it.
        """
        teacher = self._ensemble.model
        if teacher is None or not teacher.can_label:
            return None
        return teacher
