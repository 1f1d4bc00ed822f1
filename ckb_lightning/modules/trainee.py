"""A ``CKBClassifier`` or ``CKBRegressor`` as the ``SelfTraining`` callback sees it.

The callback fits a teacher, a second model that turns the backbone's embeddings into pseudo-labels
for the target. It reaches the module that learns them only through a ``Trainee``. The one here also
passes the teacher's estimate of its accuracy on the target to the module's predictor, and
calibrates the module's confidence to match it.

The *predictor* is the module's network with what a fit found out about it, and predicts without
Lightning. The embeddings are *fixed* if the backbone has nothing to learn. A *sourceless* run
adapts a trained classifier without its source. The *stack* is a model of the source that does not
adapt, and that such a classifier may have come with. The *context* holds the settings that the
module's loss terms share. Scores are logits, or in regression values.
"""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.core.randomness import SEED_LIMIT, seeded
from ckb_lightning.core.run_length import step_of
from ckb_lightning.core.tensors import are_images
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.labelling.estimate import inverse_temperature
from ckb_lightning.labelling.network_learner import DEFAULT_STEPS
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.losses import Context
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.networks.network import evaluating
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.self_training.teacher_model import TeacherModel
from ckb_lightning.self_training.trainee import MAX_INTERIM_TEACHER_STEPS, Trainee
from ckb_lightning.self_training.training_sample import TRIAL_ROWS, TrainingData

#: The number of target rows that the softmax temperature is fitted on.
_CALIBRATION_ROWS = 2048
#: The number of target rows that the softmax temperature is fitted on, if they are images.
_CALIBRATION_IMAGES = 256


class ModuleTrainee(Trainee):
    """Joins a ``CKBClassifier`` or ``CKBRegressor`` to the callback that self-trains it.

    The public methods override those of ``Trainee``, except for ``can_calibrate`` and
    ``fit_temperature``. The callback calls them, and so does the module's ``TeacherGuidance``.

    Args:
        model: The module that learns the pseudo-labels.
        callback: The callback that fits its teacher.
    """

    def __init__(self, model: NetworkModule, callback: SelfTraining) -> None:
        self.model = model
        self.callback = callback
        self.task = model.task
        self._calibration_batches: list[DomainBatch] = []

    @property
    def output_count(self) -> int:
        return self.model.network.head.out_features

    @property
    def has_fixed_embeddings(self) -> bool:
        return self._context.fixed_embeddings

    @property
    def ramps_up_loss(self) -> bool:
        """Whether to phase in the loss against the pseudo-labels, if the backbone learns.

        The loss has its full weight at once only for a pretrained backbone that is unfrozen mid-run
        or has batch norm. Any other is treated as if it learnt from scratch, and so would take on
        the first teacher's mistakes.
        """
        return not self._context.fine_tunes

    def embed(self, batch: DomainBatch, is_source: bool) -> tuple[Tensor, Tensor]:
        """Return the backbone's embeddings of a batch and the head's scores, in evaluation mode.

        Unlike ``target_scores``, the scores are calibrated, and values are in the labels' units.
        """
        outputs = self.model.predictor.outputs(batch, is_source=is_source)
        return outputs.embeddings, outputs.scores

    def target_scores(self, batch: DomainBatch) -> Tensor:
        """Return the logits or standardised values of a target batch, with gradients."""
        return self.model.network.stages(batch.inputs).scores

    def pseudo_labels(self, teacher: TeacherModel, batch: DomainBatch) -> Tensor:
        """Return the teacher's pseudo-labels for a target batch, which it sees unaugmented."""
        embeddings, scores = self.embed(batch, is_source=False)
        if teacher.anchor:  # It holds what ``anchor`` returned when the teacher was fitted.
            embeddings = self._anchored_embeddings(teacher, batch.inputs)

        # If the backbone learns, the module's probabilities are averaged with the teacher's.
        trainee_logits = None if self.has_fixed_embeddings else scores
        # Any class weights multiply the teacher's probabilities before that.
        return teacher.predict(embeddings, trainee_logits, self._context.class_weights)

    def first_step(self, start: float | None, total_steps: int) -> int:
        """Return the step at which adapting begins.

        ``start`` is a fraction of the run if below 1, otherwise a step, or None for the module's
        ``warmup``. A sourceless run ignores it, and adapts from step 0.
        """
        if self._context.sourceless:  # There is nothing to warm up on.
            return 0
        if start is None:
            start = self.model.hparams["warmup"]
        return step_of(start, total_steps)

    def default_recipe(self, total_steps: int) -> Recipe:
        """Return the teacher's settings. Its small networks train for no longer than the run."""
        max_steps = DEFAULT_STEPS if self.has_fixed_embeddings else MAX_INTERIM_TEACHER_STEPS
        return Recipe(
            steps=min(total_steps, max_steps),
            seed=self._seed,
            unknown=self._context.unknown,  # The output for rows that fit no class, or None.
            false_unknown_rate=self.model.hparams["false_unknown_rate"],
        )

    def loss_context(self, output_count: int) -> Context:
        """Return the settings that the module's own loss terms share, such as the kernels."""
        return self._context

    def standardise(self, values: Tensor) -> Tensor:
        """Return a regression's labels on the scale of the scores, as float32 on the CPU."""
        # The layer that scales the labels is copied, as moving a module changes it in place.
        label_encoder = copy.deepcopy(self.model.network.labels).cpu().float()
        return label_encoder(values)

    def source_knowledge(self) -> tuple[list[int], Stack | None]:
        """Return the class counts of the source that the model learnt, and its stack if any.

        The stack reads the embeddings, and so is left out if they are going to change.
        """
        class_counts = self.model.predictor.schema.counts
        if not self.has_fixed_embeddings:
            return class_counts, None
        return class_counts, self.model.network.calibration.stack

    def anchor(self) -> dict[str, Tensor]:
        """Return a copy of the backbone's changing tensors, if the run unfreezes the backbone.

        The teacher's rows go on being embedded with that copy. A teacher that followed the changing
        embeddings of a fine-tuning could collapse to one class. For other runs the dict is empty.
        """
        if self.has_fixed_embeddings or not self.model.hparams["unfreeze"]:
            return {}

        backbone = self.model.network.backbone
        tensors: dict[str, Tensor] = {
            name: parameter
            for name, parameter in backbone.named_parameters()
            if parameter.requires_grad
        }
        tensors.update(backbone.named_buffers())
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def begin_run(self, data: TrainingData) -> None:
        """Show the module a batch, and set aside the target rows that will calibrate it.

        From that batch the module learns the form of its inputs, and whether the run has a source.
        """
        # The samples are repeatable, and the global random state is put back afterwards.
        with seeded(self._seed):
            source, target = next(iter(data.sample(TRIAL_ROWS, TRIAL_ROWS)))
            self.model.adopt_batch(source, target)
            self._calibration_batches = _sample_unlabelled_target(data)

    def end_step(self, teacher: TeacherModel | None) -> None:
        """Keep the predictor true to the teacher, as a checkpoint may be saved after any step."""
        if teacher is None:  # The warm-up has not ended.
            return
        if teacher.adapts:
            self.model.predictor.estimates = self._estimates(teacher)
        else:
            # The target is too small to adapt to, so batch norm's statistics for it are overwritten
            # with the first source's.
            network = self.model.network
            network.sources.copy_to_target(network)

    def end_run(self, teacher: TeacherModel | None) -> None:
        """Give the trained network its calibration."""
        calibration = self.model.network.calibration
        temperature = broadcast_from_rank_zero(self.fit_temperature())
        if temperature is not None:
            calibration.temperature = temperature
        if teacher is not None and self._context.sourceless:
            # Training dropped any stack that the model came with, and the teacher kept it. It is
            # put back, because nothing else still knows what the source taught.
            calibration.stack = teacher.stack
        self._calibration_batches = []

    @property
    def can_calibrate(self) -> bool:
        """Whether there is an estimated accuracy to calibrate to, and rows to do it on.

        A model with class weights is never calibrated, as its probabilities include those weights.
        """
        if self.callback.estimate is None or not self._calibration_batches:
            return False
        return self._context.class_weights is None

    def fit_temperature(self) -> float | None:
        """Return the softmax temperature at which the mean confidence is the estimated accuracy.

        It is None unless the module ``can_calibrate``.
        """
        estimate = self.callback.estimate
        if estimate is None or not self.can_calibrate:
            return None

        predictor = self.model.predictor
        with self.model.network.uncalibrated():
            logits = [predictor.outputs(batch).scores for batch in self._calibration_batches]
        # The search is bounded, so the temperature lies between 1/8 and 8.
        return 1 / inverse_temperature(torch.cat(logits), confidence=estimate.accuracy)

    @property
    def _context(self) -> Context:
        return self.model.objective.context

    @property
    def _seed(self) -> int:
        return self.model.seed % SEED_LIMIT

    @torch.no_grad()
    def _anchored_embeddings(self, teacher: TeacherModel, inputs: Tensor) -> Tensor:
        """Embed inputs with the backbone's weights as they were when the teacher was fitted."""
        network = self.model.network
        # The anchor is on the CPU after a broadcast or a checkpoint, and is kept where it is moved.
        teacher.anchor = {name: tensor.to(inputs.device) for name, tensor in teacher.anchor.items()}
        with evaluating(network.backbone):
            scaled_inputs = network.inputs(inputs)  # ``inputs`` is the layer that scales them.
            backbone_output = functional_call(network.backbone, teacher.anchor, (scaled_inputs,))
        return network.vectors(backbone_output)  # That layer scales the embeddings, if need be.

    def _estimates(self, teacher: TeacherModel) -> FitEstimates:
        """Return what the teacher knows of the model's quality, for the predictor to report."""
        deviation_in_label_units = []
        if teacher.deviation:  # Only a regression has one: each output's expected error.
            label_std = self.model.predictor.schema.label_std or 1  # It is empty if unscaled.
            deviation_in_label_units = np.multiply(teacher.deviation, label_std).tolist()

        return FitEstimates(
            estimate=teacher.estimate,
            has_temperature=self.can_calibrate,
            class_weights=self.model.class_weights,
            deviation=deviation_in_label_units,
            adaptation=1.0,  # The adapted network makes the whole of each prediction.
            source_weights=teacher.source_weights,
            # In regression, these are the mean and deviation of the source's labels and of the
            # pseudo-labels. With batch norm by domain, the source's predictions get the latter, and
            # are later rescaled to the former.
            label_moments=teacher.value_moments,
        )


def _sample_unlabelled_target(data: TrainingData) -> list[DomainBatch]:
    """Return batches of random target rows that have no ``target_labels``, enough to calibrate on.

    ``target_labels`` are true labels that the user gave to be trained on.
    """
    batches = []
    row_count = 0
    for target in data.sample_target(_CALIBRATION_ROWS):
        unlabelled = target.unlabelled_rows()
        if unlabelled.n_rows:
            batches.append(unlabelled)
        row_count += unlabelled.n_rows

        needed_rows = _CALIBRATION_IMAGES if are_images(target.inputs) else _CALIBRATION_ROWS
        if row_count >= needed_rows:
            break
    return batches
