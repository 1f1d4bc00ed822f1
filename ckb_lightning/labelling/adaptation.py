"""The recommended method, from both domains' vectors to a model of the target.

1. A *stack* of boosted trees and linear models learns the source. It does not adapt.
2. An *ensemble* of simple learners gives a sample of the target soft pseudo-labels. Each learner
   casts a *vote*, and the weighted mean of the votes is the *consensus*.
3. A small network, the *student*, is distilled from the consensus, so that it can predict any row.

A prediction is a *blend*, or weighted mean, of the stack's and the student's. The student does not
exist until step 3, so the consensus stands in for it when the weights are set. The student's weight
grows with the evidence of a shift that the ensemble's learners can mend.

*Target labels* are the few true labels of the target that the user may give. All three steps use
them. A ``TargetSample`` is the distinct target rows that are adapted to, with the labelled ones
first. Its ``known_labels`` are their one-hot classes or values. The ensemble returns a
``Labelling``, whose ``labels`` are the consensus.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ckb_lightning.core.defaults import DEFAULT_FALSE_UNKNOWN_RATE
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded_float32
from ckb_lightning.core.tasks import CLASSIFICATION, Task, task_of
from ckb_lightning.labelling.blend import shift_strength, snap_weight, stack_weight, suitability
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.labelling.ensemble import label, sample_sizes
from ckb_lightning.labelling.estimate import (
    Estimate,
    estimate_accuracy,
    estimate_blend_accuracy,
    inverse_temperature,
)
from ckb_lightning.labelling.network_learner import DEFAULT_STEPS
from ckb_lightning.labelling.panel import MANY_CLASSES, default_panel, without_networks
from ckb_lightning.labelling.problem import Learner
from ckb_lightning.labelling.samples import (
    TargetSample,
    choose_source_rows,
    max_stack_rows,
    sample_target,
)
from ckb_lightning.labelling.source_free import relabel
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.stack_calibration import CALIBRATION_ROWS, calibrate_on_target_labels
from ckb_lightning.labelling.stack_fit import HeldOut, fit_stack
from ckb_lightning.labelling.student import LabelledRows, Student, distil
from ckb_lightning.labelling.votes import Labelling

#: With more outputs than this, the student's steps grow in proportion to the outputs.
_OUTPUTS_PER_DEFAULT_RUN = 250
#: A stack's ``min_blend_weight`` is the weight that it would keep under a large shift. A shift
#: counts as large if the stack and the ensemble disagree this much. For classes, the disagreement
#: is a fraction of the rows.
_LARGE_DISAGREEMENT = 0.3


@dataclass(frozen=True)
class Recipe:
    """The settings of the recommended method.

    Attributes:
        learners: The ensemble's learners, by name. By default they are ``default_panel``.
        blend: Whether to fit the stack. Without it, the ensemble alone decides.
        steps: How many steps each of the small networks trains.
        seed: The seed of every random choice.
        unknown: The index of the output for target rows that fit no class, if there is one.
        false_unknown_rate: About what fraction of the rows that do fit a class may get that output.
    """

    learners: Mapping[str, Learner] | None = None
    blend: bool = True
    steps: int = DEFAULT_STEPS
    seed: int = 0
    unknown: int | None = None
    false_unknown_rate: float = DEFAULT_FALSE_UNKNOWN_RATE

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"steps must be 1 or more, got {self.steps}.")


@dataclass
class Adaptation:
    """A model of the target's vectors, and what was learnt on the way to it.

    Attributes:
        student: The network that was distilled from the pseudo-labels.
        stack: The model that does not adapt. It is None if none was fitted, or its weight is 0.
        temperature: The student's logits are divided by it before they are blended.
        adapted: Whether there were enough rows to adapt.
        estimate: The estimated accuracy on the target's unlabelled rows. It is None in regression,
            with an unknown class, with no source, with no such rows, and if nothing adapted.
        deviation: In regression, the expected size of each output's error, (outputs,).
        learner_weights: Each learner's weight in the pseudo-labels.
        source_weights: With several sources, each one's weight in the pseudo-labels.
        held_out: The stack's cross-validated predictions of the source, if a stack was fitted. They
            are kept even if it got the weight 0.
    """

    student: Student
    stack: Stack | None = None
    temperature: float = 1.0
    adapted: bool = False
    estimate: Estimate | None = None
    deviation: Tensor | None = None
    learner_weights: dict[str, float] = field(default_factory=dict)
    source_weights: list[float] = field(default_factory=list)
    held_out: HeldOut | None = None

    @property
    def student_weight(self) -> float:
        """How far the model adapted, from 0 to 1, which is the student's weight in a prediction.

        It is 0 if nothing adapted, even where there is no stack and the student predicts alone.
        """
        if self.stack is not None:
            return 1 - self.stack.blend_weight
        return float(self.adapted)


class AdaptResult(NamedTuple):
    """What ``adapt`` returns.

    Attributes:
        model: The adapted model.
        target_rows: The indices of the target's rows that were adapted to.
        unadapted: Their logits or values by a model that did not adapt. It is None if the target is
            empty, or there is no such model.
    """

    model: Adaptation
    target_rows: np.ndarray
    unadapted: Tensor | None


class _Source(NamedTuple):
    """Rows of the source: their vectors, their class indices or values, and their source ids."""

    vectors: Tensor
    labels: Tensor
    ids: Tensor | None

    def select(self, rows: np.ndarray | Tensor) -> "_Source":
        ids = None if self.ids is None else self.ids[rows]
        return _Source(self.vectors[rows], self.labels[rows], ids)


def adapt(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    n_outputs: int,
    recipe: Recipe,
    target_labels: Tensor | None = None,
    source_ids: Tensor | None = None,
) -> AdaptResult:
    """Learn the source, and adapt to the target as far as the evidence goes.

    Args:
        source: The source's encoded vectors, (n, width).
        labels: Their class indices (n,), or values (n, outputs).
        target: The target's encoded vectors, (m, width). With too few of them, nothing adapts.
        n_outputs: The number of classes or of values. The source may lack some classes.
        recipe: The settings.
        target_labels: True labels of some target rows, with -1 or NaN for the others.
        source_ids: With several sources, the source of each source row, numbered from 0.
    """
    task = task_of(labels)  # Integers mean classification, and floats regression.
    whole_source = _Source(source, labels, source_ids)
    random = np.random.RandomState(recipe.seed)

    with seeded_float32(recipe.seed):
        # The ensemble and the student get a few thousand random rows, with every class among them.
        source_rows = choose_source_rows(labels, sample_sizes(n_outputs).source, random)
        source_sample = whole_source.select(source_rows)
        target_sample = sample_target(target, target_labels, task, n_outputs, random)

        # The stack learns the source.
        stack, held_out = _fit_stack(whole_source, target_sample, n_outputs, recipe)

        # The ensemble labels the target.
        if _networks_are_needless(held_out, source_sample, target_sample, recipe):
            recipe = replace(recipe, learners=without_networks(default_panel(), CLASSIFICATION))
        ensemble = _run_ensemble(source_sample, target_sample, n_outputs, recipe)

        # ``usage`` is each source's weight in the consensus. If the ensemble gave one of several
        # sources none, the stack is fitted again without that source.
        if ensemble is not None and source_ids is not None and not all(ensemble.usage):
            is_used = torch.tensor(ensemble.usage)[source_ids] > 0
            used_source = whole_source.select(is_used)
            stack, held_out = _fit_stack(used_source, target_sample, n_outputs, recipe)

        # This comes first, as ``_weigh_stack`` changes the stack by any target labels.
        unadapted = _unadapted_scores(stack, ensemble, target_sample, task)

        # The stack yields to the ensemble as far as the evidence goes.
        shift = 0.0  # How clearly the domains differ, from 0 to 1.
        if ensemble is not None:
            shift = shift_strength(ensemble.evidence, source_sample.vectors, target_sample.vectors)
        if stack is not None and held_out is not None:
            _weigh_stack(stack, held_out, ensemble, shift, target_sample)

        # The student extends the pseudo-labels to any row.
        student = _distil_student(source_sample, target_sample, ensemble, stack, n_outputs, recipe)

        model = Adaptation(student, held_out=held_out)
        if stack is not None and stack.blend_weight:
            model.stack = stack
        if ensemble is not None:
            model.adapted = True
            model.learner_weights = ensemble.weights
            model.source_weights = ensemble.usage
            model.deviation = _expected_deviation(ensemble, stack, held_out)
            if _can_estimate_accuracy(task, target_sample, recipe):
                _estimate_and_calibrate(model, ensemble, stack, shift, target_sample)
    return AdaptResult(model, target_sample.rows, unadapted)


def adapt_without_source(
    target: Tensor,
    logits: Tensor,
    recipe: Recipe,
    target_labels: Tensor | None = None,
    class_counts: list[int] | None = None,
    stack: Stack | None = None,
) -> Adaptation | None:
    """Improve a trained classifier by the target's clusters, and distil the result into a student.

    Args:
        target: The output of the classifier's backbone for a sample of the target, (m, width).
        logits: The classifier's logits for those rows, (m, classes).
        recipe: The settings, of which only the seed is used.
        target_labels: True class indices of some rows, and -1 for the others.
        class_counts: The rows of each class in the classifier's source. The more the predictions
            lean from those shares towards one class, the less the clusters are trusted. By default
            the shares are taken to be equal.
        stack: The classifier's own stack, if it has one. A copy is blended with the new student,
            with the weight that it would keep under a large shift. If that is 0, it is dropped.

    Returns:
        The adapted model, or None if the target has too few distinct rows.
    """
    if len(target.unique(dim=0)) < MIN_TARGET_ROWS:
        return None

    class_shares = None
    if class_counts and sum(class_counts):
        class_shares = torch.tensor(class_counts) / sum(class_counts)
    pseudo_labels = relabel(target, logits, target_labels, recipe.seed, class_shares).labels

    with seeded_float32(recipe.seed):
        student = distil(LabelledRows(target, pseudo_labels), CLASSIFICATION, DEFAULT_STEPS)
        model = Adaptation(student, adapted=True)
        if stack is None:
            return model

        stack = replace(stack, blend_weight=stack.min_blend_weight)
        if target_labels is not None:
            is_labelled = target_labels >= 0
            known_labels = CLASSIFICATION.dense_labels(target_labels[is_labelled], logits.shape[1])
            # This shifts the stack's logits in place, to suit the labels' class shares.
            calibrate_on_target_labels(stack, target[is_labelled], known_labels)
        if stack.blend_weight:
            model.stack = stack
    return model


def _fit_stack(
    source: _Source, target: TargetSample, n_outputs: int, recipe: Recipe
) -> tuple[Stack, HeldOut] | tuple[None, None]:
    """Fit the stack, unless it is unwanted, or the source is tiny or has one class or too many."""
    task = task_of(source.labels)
    if not recipe.blend:
        return None, None
    if task.is_classification and not 1 < len(source.labels.unique()) <= MANY_CLASSES:
        return None, None

    max_rows = max_stack_rows(source.vectors.shape[1], n_outputs)
    if len(source.labels) > max_rows:
        rows = choose_source_rows(source.labels, max_rows, np.random.RandomState(recipe.seed))
        # The sample comes shuffled, and sorting puts its rows back in the source's order.
        source = source.select(np.sort(rows))

    # The first target labels are kept back for ``_weigh_stack`` to calibrate the stack with. It
    # learns any further ones.
    vectors = source.vectors
    labels = task.dense_labels(source.labels, n_outputs)
    if len(target.known_labels) > CALIBRATION_ROWS:
        vectors = torch.cat([vectors, target.labelled_vectors[CALIBRATION_ROWS:]])
        labels = torch.cat([labels, target.known_labels[CALIBRATION_ROWS:]])

    if task.is_classification:
        fitted = _fit_stack_to_classes(vectors, labels, source.labels.unique(), recipe.seed)
    else:
        fitted = fit_stack(vectors, labels, task, recipe.seed)
    return fitted or (None, None)  # ``fit_stack`` gives None if too few rows can be held out.


def _fit_stack_to_classes(
    vectors: Tensor, labels: Tensor, class_indices: Tensor, seed: int
) -> tuple[Stack, HeldOut] | None:
    """Fit a stack to the source's classes, and give it an output for every column of ``labels``.

    A row whose target label names a class outside ``class_indices`` is left out.
    """
    source_class_labels = labels[:, class_indices]
    rows = source_class_labels.any(1)
    fitted = fit_stack(vectors[rows], source_class_labels[rows], CLASSIFICATION, seed)
    if fitted is None:
        return None

    stack, held_out = fitted
    # The held-out predictions keep only the source's columns, so they record which those are.
    held_out.class_indices = class_indices
    return stack.expand_classes(class_indices, labels.shape[1]), held_out


def _networks_are_needless(
    held_out: HeldOut | None, source: _Source, target: TargetSample, recipe: Recipe
) -> bool:
    """Return whether no consensus of the default learners could take any weight from the stack.

    That is so for most rare outcomes. The ensemble's networks, which take most of a fit's time,
    would then change neither a prediction nor the estimate.
    """
    # The shortcut is only for the default learners, and for a stack of classes. In regression there
    # are no ``class_indices``.
    if recipe.learners is not None or held_out is None or held_out.class_indices is None:
        return False

    # In these cases the ensemble does more than vote: it weighs the sources, takes in the target
    # labels, or finds the rows of no class. Source ids that are all 0 mean one source.
    has_several_sources = source.ids is not None and bool(source.ids.any())
    if has_several_sources or target.is_labelled.any() or recipe.unknown is not None:
        return False

    # The student's weight is at most this, even if the stack and the consensus never agree.
    # ``snap_weight`` rounds a weight below 0.05 to 0.
    best_case = suitability(held_out, CLASSIFICATION, disagreement=1.0)
    return snap_weight(best_case) == 0


def _run_ensemble(
    source: _Source, target: TargetSample, n_outputs: int, recipe: Recipe
) -> Labelling | None:
    """Return the ensemble's pseudo-labels, or None if a domain has too few rows."""
    if len(target.vectors) < MIN_TARGET_ROWS or len(source.vectors) < 2:
        return None

    task = task_of(source.labels)
    ensemble = label(
        source.vectors,
        source.labels,
        target.vectors,
        recipe.learners or default_panel(classes=task.is_classification, steps=recipe.steps),
        seed=recipe.seed,
        # These are ``label``'s names for the target labels and the source ids.
        answers=target.labels,
        origins=source.ids,
        unknown=recipe.unknown,
        false_unknown_rate=recipe.false_unknown_rate,
    )

    # The ensemble's columns end at the highest class that it was shown. Any later ones get 0.
    padding = (0, n_outputs - ensemble.labels.shape[1])
    ensemble.labels = pad(ensemble.labels, padding)
    if ensemble.leave_one_out_predictions is not None:
        ensemble.leave_one_out_predictions = pad(ensemble.leave_one_out_predictions, padding)
    return ensemble


def _unadapted_scores(
    stack: Stack | None, ensemble: Labelling | None, target: TargetSample, task: Task
) -> Tensor | None:
    """Return the target's logits or values by a model that did not adapt, if there is one.

    That is the stack, or else the ensemble's learner ``source_only``.
    """
    if stack is not None and len(target.vectors):
        return stack(target.vectors)
    if ensemble is not None and "source_only" in ensemble.votes:
        return task.to_scores(ensemble.votes["source_only"])
    return None


def _weigh_stack(
    stack: Stack, held_out: HeldOut, ensemble: Labelling | None, shift: float, target: TargetSample
) -> None:
    """Set the stack's two weights, and calibrate it on any target labels, in place.

    ``blend_weight`` is its weight in a prediction, and stays 1 if there is no ensemble.
    ``min_blend_weight`` is the weight that it would keep under a large shift.
    """
    stack.min_blend_weight = stack_weight(
        held_out, stack.task, shift=1.0, disagreement=_LARGE_DISAGREEMENT
    )

    consensus = None
    if ensemble is not None:
        # The stack's weight is still 1, so the blend is the stack's own predictions.
        stack_alone = _blended_predictions(stack, ensemble, target)
        disagreement = stack.task.disagreement(stack_alone, ensemble.labels)
        stack.blend_weight = stack_weight(held_out, stack.task, shift, disagreement)
        if ensemble.leave_one_out_predictions is not None:
            # Each row with a target label has a consensus that was made without that label. They
            # are in the order of ``known_labels``.
            consensus = ensemble.leave_one_out_predictions[:CALIBRATION_ROWS]

    if len(target.known_labels):
        vectors = target.labelled_vectors[:CALIBRATION_ROWS]
        labels = target.known_labels[:CALIBRATION_ROWS]
        # This shifts the stack's outputs, and lowers its weight if the labels favour the consensus.
        calibrate_on_target_labels(stack, vectors, labels, consensus)


def _blended_predictions(stack: Stack, ensemble: Labelling, target: TargetSample) -> Tensor:
    """Return the blend of the stack and the consensus, as probabilities or values."""
    consensus_scores = stack.task.to_scores(ensemble.labels)
    return stack.task.to_predictions(stack.blend(target.vectors, consensus_scores))


def _distil_student(
    source: _Source,
    target: TargetSample,
    ensemble: Labelling | None,
    stack: Stack | None,
    n_outputs: int,
    recipe: Recipe,
) -> Student:
    """Fit the student to the pseudo-labels, with the source beside them at a small weight.

    With no ensemble, it learns the source and any target labels instead.
    """
    task = task_of(source.labels)
    source_rows = LabelledRows(source.vectors, task.dense_labels(source.labels, n_outputs))
    steps = max(recipe.steps, recipe.steps * n_outputs // _OUTPUTS_PER_DEFAULT_RUN)

    if ensemble is None:
        vectors = torch.cat([source_rows.vectors, target.labelled_vectors])
        labels = torch.cat([source_rows.labels, target.known_labels])
        return distil(LabelledRows(vectors, labels), task, steps)

    pseudo_labels = ensemble.labels
    if stack is not None and stack.blend_weight == 1:
        # The consensus was rejected, so the student learns what the model does predict.
        pseudo_labels = _blended_predictions(stack, ensemble, target)
    return distil(LabelledRows(target.vectors, pseudo_labels), task, steps, source_rows)


def _expected_deviation(
    ensemble: Labelling, stack: Stack | None, held_out: HeldOut | None
) -> Tensor | None:
    """Return the blend of the ensemble's and any stack's expected errors, or None for classes."""
    if ensemble.deviation is None or stack is None or held_out is None:
        return ensemble.deviation
    # The stack's expected error is its root mean squared error on held-out source rows.
    stack_errors = held_out.stack_predictions - held_out.labels
    stack_deviation = stack_errors.square().mean(0).sqrt()
    return ensemble.deviation.lerp(stack_deviation, stack.blend_weight)


def _can_estimate_accuracy(task: Task, target: TargetSample, recipe: Recipe) -> bool:
    """Return whether there are unlabelled rows, and a closed set of classes to judge them by."""
    return task.is_classification and recipe.unknown is None and not target.is_labelled.all()


def _estimate_and_calibrate(
    model: Adaptation, ensemble: Labelling, stack: Stack | None, shift: float, target: TargetSample
) -> None:
    """Set the model's estimate for the unlabelled rows, and the student's temperature.

    The temperature makes the student's mean confidence equal to its estimated accuracy. A
    *disputed* row is one whose class depends on whether the class shares changed or the whole
    target moved. Such rows lower the estimate.
    """
    is_unlabelled = ~target.is_labelled
    consensus = ensemble.labels[is_unlabelled]
    unadapted_classes = ensemble.unadapted_classes[is_unlabelled]  # By the learner "source_only".

    def disputed_fraction(probabilities: Tensor, max_consensus_weight: float) -> float:
        if target.is_labelled.any():  # Target labels have settled the dispute.
            return 0.0
        return ensemble.disputed_fraction(probabilities.argmax(1), max_consensus_weight)

    # This is the estimate for the consensus alone, whose accuracy the student is taken to have.
    disputed = disputed_fraction(ensemble.labels, max_consensus_weight=1.0)
    model.estimate = estimate_accuracy(consensus, unadapted_classes, disputed=disputed)
    student_accuracy = model.estimate.accuracy

    if stack is not None and model.held_out is not None:
        stack_probabilities = stack(target.vectors).softmax(1)
        blended = ensemble.labels.lerp(stack_probabilities, stack.blend_weight)
        # This is the weight that the consensus would get if it disagreed strongly with the stack.
        max_consensus_weight = 1.0
        if stack.blend_weight:
            max_consensus_weight = shift * (1 - stack.min_blend_weight)

        model.estimate = estimate_blend_accuracy(
            # No rows count as disputed here, as the blend's own are passed below.
            estimate_accuracy(consensus, unadapted_classes),
            stack_probabilities[is_unlabelled],
            stack.blend_weight,
            model.held_out,
            shift,
            disputed_fraction(blended, max_consensus_weight),
        )
        # The blend's estimate is the student's too, if the student predicts alone or if the inputs
        # say nothing of the label.
        if not stack.blend_weight or model.estimate.guessing:
            student_accuracy = model.estimate.accuracy

    # With an estimate of 0, the temperature stays 1.
    if student_accuracy:
        logits = model.student(target.vectors[is_unlabelled])
        model.temperature = 1 / inverse_temperature(logits, confidence=student_accuracy)
