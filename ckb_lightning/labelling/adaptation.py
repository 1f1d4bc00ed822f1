"""The recommended method, from both domains' vectors to a model of the target.

1. A *stack* of boosted trees and linear models learns the source. It does not adapt.
2. An *ensemble* of simple learners gives a sample of the target soft pseudo-labels. Each learner
   casts a *vote*, and the weighted mean of the votes is the *consensus*.
3. A small network, the *student*, is distilled from the consensus, so that it can predict any row.

A prediction is a *blend*, or weighted mean, of the stack's and the student's. The student does not
exist until step 3, so the consensus stands in for it when the weights are set. The student's weight
grows with the evidence of a shift that the ensemble's learners can mend. The *unadapted* model is
the stack alone, or where there is none a student of the source. Every gain is measured against it.

*Target labels* are the few true labels of the target that the user may give. All three steps use
them. A ``TargetSample`` is the distinct target rows that are adapted to, with the labelled ones
first. Its ``known_labels`` are their one-hot classes or values. The ensemble returns a
``Labelling``, whose ``labels`` are the consensus.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ckb_lightning.core.defaults import DEFAULT_FALSE_UNKNOWN_RATE
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded_float32
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, task_of
from ckb_lightning.labelling import blend
from ckb_lightning.labelling.adapted_model import Adaptation, AdaptResult
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.labelling.ensemble import label, sample_sizes
from ckb_lightning.labelling.evidence import Evidence, shared_offset
from ckb_lightning.labelling.expectations import add_accuracy_estimates, add_error_estimates
from ckb_lightning.labelling.label_scales import find_floor
from ckb_lightning.labelling.network_learner import DEFAULT_STEPS
from ckb_lightning.labelling.panel import default_panel, without_networks
from ckb_lightning.labelling.problem import Learner, Problem
from ckb_lightning.labelling.samples import TargetSample, choose_source_rows, sample_target
from ckb_lightning.labelling.source_free import relabel
from ckb_lightning.labelling.source_model import Source, fit_source_model
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.stack_calibration import CALIBRATION_ROWS, calibrate_on_target_labels
from ckb_lightning.labelling.stack_fit import HeldOut
from ckb_lightning.labelling.student import LabelledRows, Student, distil
from ckb_lightning.labelling.votes import Labelling

#: With more outputs than this, the student's steps grow in proportion to the outputs.
_OUTPUTS_PER_DEFAULT_RUN = 250


@dataclass(frozen=True)
class Recipe:
    """The settings of the recommended method.

    Attributes:
        learners: The ensemble's learners, by name. By default they are those of ``default_panel``.
        blend: Whether to fit the stack. Without it, the ensemble alone decides.
        adapts: Whether a fit delivers the adapted model, and not the unadapted one. ``adapt``
            returns both in any case.
        steps: How many steps each of the small networks trains.
        seed: The seed of every random choice.
        unknown: The index of the output for target rows that fit no class, if there is one.
        false_unknown_rate: About what fraction of the rows that do fit a class may get that output.
    """

    learners: Mapping[str, Learner] | None = None
    blend: bool = True
    adapts: bool = True
    steps: int = DEFAULT_STEPS
    seed: int = 0
    unknown: int | None = None
    false_unknown_rate: float = DEFAULT_FALSE_UNKNOWN_RATE

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"steps must be 1 or more, got {self.steps}.")


def adapt(
    source: Source,
    target: Tensor,
    n_outputs: int,
    recipe: Recipe,
    target_labels: Tensor | None = None,
    label_zero: Tensor | None = None,
) -> AdaptResult:
    """Learn the source, and adapt to the target as far as the evidence goes.

    Args:
        source: The source's encoded vectors and labels.
        target: The target's encoded vectors, (m, width). With too few of them, nothing adapts.
        n_outputs: The number of classes or of values. The source may lack some classes.
        recipe: The settings.
        target_labels: True labels of some target rows, with -1 or NaN for the others.
        label_zero: If a regression's labels have been standardised, what zero has become in each
            output, (outputs,).
    """
    task = task_of(source.labels)  # Integers mean classification, and floats regression.
    source = source.in_fixed_order()
    random = np.random.RandomState(recipe.seed)

    with seeded_float32(recipe.seed):
        # The ensemble and the student get a few thousand random rows, with every class among them.
        source_rows = choose_source_rows(source.labels, sample_sizes(n_outputs).source, random)
        source_sample = source.select(source_rows)
        target_sample = sample_target(target, target_labels, task, n_outputs, random)
        floor = _label_floor(source, target_sample, label_zero)

        # The stack learns the source.
        stack, held_out = None, None
        if recipe.blend:
            stack, held_out = fit_source_model(source, target_sample, n_outputs, recipe.seed, floor)

        # The ensemble labels the target.
        if _networks_are_needless(held_out, source_sample, target_sample, recipe):
            panel = default_panel(classes=task.is_classification)
            recipe = replace(recipe, learners=without_networks(panel, task))
        ensemble = _run_ensemble(source_sample, target_sample, n_outputs, recipe)

        # ``usage`` is each source's weight in the consensus. If the ensemble gave one of several
        # sources none, the stack is fitted again without that source.
        if recipe.blend and ensemble is not None and not all(ensemble.usage):
            is_used = np.array(ensemble.usage)[np.asarray(source.ids)] > 0
            source = source.select(is_used)
            stack, held_out = fit_source_model(source, target_sample, n_outputs, recipe.seed, floor)

        # The stack yields to the ensemble as far as the evidence goes.
        shift = 0.0  # How clearly the domains differ, from 0 to 1.
        if ensemble is not None:
            vectors = (source_sample.vectors, target_sample.vectors)
            shift = blend.shift_strength(ensemble.evidence, *vectors, source_sample.groups)
        if stack is not None and held_out is not None:
            _weigh_stack(stack, held_out, ensemble, shift, target_sample)

        # The student extends the pseudo-labels to any row.
        student = _distil_student(source_sample, target_sample, ensemble, stack, n_outputs, recipe)
        model = Adaptation(student, floor=floor, held_out=held_out)
        if stack is not None and stack.blend_weight:
            model.stack = stack
        if ensemble is not None:
            model.has_target = True
            model.adapted = model.stack is None or model.stack.blend_weight < 1
            model.learner_weights = ensemble.weights
            model.source_weights = ensemble.usage

        unadapted = replace(model, adapted=False)
        if stack is not None:
            unadapted.stack = replace(stack, blend_weight=1.0)
        elif ensemble is not None:
            unadapted.student = _distil_student(
                source_sample, target_sample, None, None, n_outputs, recipe
            )

        result = AdaptResult(model, unadapted)
        if not task.is_classification:
            add_error_estimates(result, ensemble, target_sample)
        elif ensemble is not None and recipe.unknown is None:
            add_accuracy_estimates(result, ensemble, stack, shift, target_sample)
    return result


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
        model = Adaptation(student, has_target=True, adapted=True)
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


def _label_floor(source: Source, target: TargetSample, zero: Tensor | None) -> Tensor | None:
    """Return the lowest value that each output can have, or minus infinity. Classes have None."""
    if task_of(source.labels).is_classification:
        return None
    labels = torch.cat([source.labels, target.known_labels])
    if zero is None:
        zero = torch.zeros(labels.shape[1])
    return find_floor(labels, zero)


def _networks_are_needless(
    held_out: HeldOut | None, source: Source, target: TargetSample, recipe: Recipe
) -> bool:
    """Return whether no consensus of the default learners could take any weight from the stack.

    That is so for most rare outcomes and most regressions. The ensemble's networks, which take most
    of a fit's time, would then change neither a prediction nor the estimate.
    """
    if recipe.learners is not None or held_out is None or len(target.vectors) < MIN_TARGET_ROWS:
        return False

    # In these cases the ensemble does more than vote: it weighs the sources, takes in the target
    # labels, or finds the rows of no class. Source ids that are all 0 mean one source.
    has_several_sources = source.ids is not None and bool(source.ids.any())
    if has_several_sources or target.is_labelled.any() or recipe.unknown is not None:
        return False

    if task_of(source.labels) is REGRESSION:
        offset = shared_offset(Problem(source.vectors, source.labels, target.vectors))
        return blend.stack_weight_for_values(Evidence(offset, shared_offset=offset)) == 1
    # This is the stack's weight even if the domains differ, and it never agrees with the consensus.
    return blend.stack_weight(held_out, shift=1.0, disagreement=1.0) == 1


def _run_ensemble(
    source: Source, target: TargetSample, n_outputs: int, recipe: Recipe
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


def _weigh_stack(
    stack: Stack, held_out: HeldOut, ensemble: Labelling | None, shift: float, target: TargetSample
) -> None:
    """Set the stack's two weights, and calibrate it on any target labels, in place.

    ``blend_weight`` is its weight in a prediction, and stays 1 if there is no ensemble.
    For classes, ``min_blend_weight`` is the weight that it would keep under a large shift.
    """
    if stack.task.is_classification:
        stack.min_blend_weight = blend.stack_weight_under_large_shift(held_out)

    consensus = None
    if ensemble is not None:
        if stack.task.is_classification:
            # The stack's weight is still 1, so the blend is the stack's own predictions.
            stack_alone = _blended_predictions(stack, ensemble, target)
            disagreement = CLASSIFICATION.disagreement(stack_alone, ensemble.labels)
            stack.blend_weight = blend.stack_weight(held_out, shift, disagreement)
        else:
            stack.blend_weight = blend.stack_weight_for_values(ensemble.evidence)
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
    source: Source,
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
