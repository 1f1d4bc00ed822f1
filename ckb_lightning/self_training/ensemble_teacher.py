"""The teacher of classification and regression, which is the package's recommended method.

When the warm-up ends, it embeds a sample of both domains and fits a ``TeacherModel`` to it. An
ensemble of simple models labels the target there, and its labels may be blended with those of the
*stack*, a model of the source that does not adapt. From then on, the module learns that model's
predictions for each target batch, which are the *pseudo-labels*.

The module is reached only through a *trainee*, an adapter that gives its embeddings and scores
(logits or values). The embeddings are *fixed* if training cannot change them.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.labelling import Estimate
from ckb_lightning.self_training.embedded_samples import embed_domains
from ckb_lightning.self_training.settings import TeacherSettings
from ckb_lightning.self_training.task_teacher import TaskTeacher
from ckb_lightning.self_training.teacher_model import TeacherModel
from ckb_lightning.self_training.trainee import Trainee
from ckb_lightning.self_training.training_sample import TrainingData

#: The weight of the pseudo-labels' loss on fixed embeddings, where the source's loss has 1. It is
#: large so that the module follows the teacher.
_FIXED_EMBEDDINGS_WEIGHT = 4.0
#: If the trainee ``ramps_up_loss``, the loss starts at this fraction of its weight. A network that
#: learns from scratch would otherwise learn the first teacher's mistakes.
_RAMP_START = 0.1
#: A loss that ramps up rises to its full weight with this power of the run's progress.
_RAMP_POWER = 3


class EnsembleTeacher(TaskTeacher):
    """Fits a model of the target during a run, and fits it anew whenever it has gone stale.

    Args:
        trainee: The adapter of the module that learns.
        settings: The user's settings.

    Attributes:
        model: The model that labels the target. It is None until the warm-up ends.
    """

    def __init__(self, trainee: Trainee, settings: TeacherSettings) -> None:
        self.trainee = trainee
        self.settings = settings
        self.model: TeacherModel | None = None
        self._progress = 0.0  # The fraction of the run that has passed.

    @property
    def estimate(self) -> Estimate | None:
        if self.model is None:
            return None
        return self.model.estimate

    @staticmethod
    def estimate_in(state: dict[str, Any]) -> Estimate | None:
        """Return the estimate that a saved state holds, if it holds one."""
        if not state.get("teacher"):
            return None
        return TeacherModel.from_state(state["teacher"]).estimate

    @property
    def has_begun(self) -> bool:
        return self.model is not None

    @property
    def can_label(self) -> bool:
        return self.model is not None and self.model.can_label

    def begin_step(self, data: TrainingData, step: int, total_steps: int) -> None:
        trainee = self.trainee
        self._progress = min(step / total_steps, 1)
        if step < trainee.first_step(self.settings.start, total_steps):
            return
        if self.model is not None and not self._is_stale(self.model):
            return

        model = self._fit(data, total_steps)
        _keep_first_estimate(model, self.model)
        self.model = _broadcast_from_rank_zero(model)

    def loss(self, target: DomainBatch) -> Tensor:
        assert self.model is not None
        pseudo_labels = self.trainee.pseudo_labels(self.model, target)
        return self.loss_of_scores(self.trainee.target_scores(target), pseudo_labels)

    def loss_of_scores(self, scores: Tensor, pseudo_labels: Tensor) -> Tensor:
        """Return the soft cross-entropy or the squared error, without the user's ``weight``.

        It is scaled up on fixed embeddings. On others it is phased in over the run, if the trainee
        asks for that. A module of this package calls this from its own step, and not ``loss``.

        Args:
            scores: The module's logits or values for a target batch, (rows, outputs).
            pseudo_labels: The teacher's probabilities or values for that batch, (rows, outputs).
        """
        trainee = self.trainee
        loss = trainee.task.loss(scores, pseudo_labels.to(scores))
        if trainee.has_fixed_embeddings:
            return _FIXED_EMBEDDINGS_WEIGHT * loss
        if trainee.ramps_up_loss:
            ramp = _RAMP_START + (1 - _RAMP_START) * self._progress**_RAMP_POWER
            return ramp * loss
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"teacher": None if self.model is None else self.model.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model = TeacherModel.from_state(state["teacher"]) if state["teacher"] else None

    def _is_stale(self, model: TeacherModel) -> bool:
        """Return whether a refit is due, which it never is on embeddings that stay the same."""
        keeps_anchor = bool(model.anchor) and not self.trainee.outgrows_anchor
        return model.is_stale(self._progress, self.trainee.has_fixed_embeddings or keeps_anchor)

    def _fit(self, data: TrainingData, total_steps: int) -> TeacherModel:
        """Embed a sample of the training data with the module as it is now, and fit a model."""
        trainee = self.trainee
        # The full recipe needs the number of outputs, which only the embedded sample shows.
        sampling_seed = trainee.default_recipe(total_steps).seed
        source, target, sampler_weights = embed_domains(data, trainee, sampling_seed)
        recipe = self.settings.recipe(trainee, total_steps, output_count=target.scores.shape[1])

        if source is None:  # A trained classifier is being adapted without its source.
            # All that is left of it is the size of each class, and any stack to blend with.
            class_counts, stack = trainee.source_knowledge()
            model = TeacherModel.fit_without_source(
                target, recipe, self._progress, class_counts, stack
            )
        else:
            if not trainee.has_fixed_embeddings:
                # Only on fixed embeddings does the teacher have a stack to blend with.
                recipe = replace(recipe, blend=False)
            model = TeacherModel.fit(source, target, recipe, self._progress)

        model.sampler_weights = sampler_weights
        # The anchor is a copy of the backbone's weights, or empty. With a copy, the teacher goes on
        # seeing the embeddings as they are now, while the backbone learns.
        model.anchor = trainee.anchor()
        return model


def _keep_first_estimate(teacher: TeacherModel, previous: TeacherModel | None) -> None:
    """Replace a new teacher's estimate of the accuracy by the previous teacher's, in place.

    A backbone that learns grows sure of its mistakes too, so a later estimate is too hopeful. Only
    the upper end of the estimate's interval may therefore rise. As every teacher inherits the
    estimate in turn, it is the first teacher's that lasts.
    """
    if previous is None or previous.estimate is None or teacher.estimate is None:
        return
    upper_end = max(previous.estimate.high, teacher.estimate.high)
    teacher.estimate = replace(previous.estimate, high=upper_end)


def _broadcast_from_rank_zero(teacher: TeacherModel) -> TeacherModel:
    """Return a copy of the first rank's teacher, so that all ranks learn the same labels."""
    return TeacherModel.from_state(broadcast_from_rank_zero(teacher.state()))
