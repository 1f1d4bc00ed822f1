"""The recommended method, from both domains' vectors to a model of the target.

A stack of boosted trees and linear models learns the source. An ensemble of simple learners gives
a sample of the target soft pseudo-labels, and a small network is distilled from them. A prediction
is a blend of the two, by how much of a shift there is that those learners can mend.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import plain_float32
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.labelling import blend
from ckb_lightning.labelling.diagnosis import (
    FEWEST_ROWS,
    Estimate,
    estimate_accuracy,
    inverse_temperature,
)
from ckb_lightning.labelling.ensemble import label, sample_sizes
from ckb_lightning.labelling.learners import default_panel
from ckb_lightning.labelling.problem import Learner
from ckb_lightning.labelling.source_free import relabel
from ckb_lightning.labelling.stack import Stack, linked
from ckb_lightning.labelling.stack_fit import MOST_CELLS, HeldOut, fit_stack
from ckb_lightning.labelling.student import Student, distil
from ckb_lightning.labelling.target_labels import one_hot_answers
from ckb_lightning.labelling.votes import MANY_CLASSES, Labelling, without_networks

#: How long each small network trains by default.
STEPS = 400
#: Past so many outputs, the student trains for longer in proportion.
_OUTPUTS_PER_RUN = 250
#: The disagreement between stack and ensemble that stands for a large shift.
_LARGE_DISAGREEMENT = 0.3


@dataclass(frozen=True)
class Recipe:
    """The settings of the recommended method.

    Attributes:
        learners: The ensemble, by name. By default it is ``default_panel``.
        blend: Whether to start from the stack. Without it, the ensemble alone decides.
        steps: How long each of the small networks trains.
        seed: Of every random choice.
        unknown: The index of the output for target rows that fit no class, if there is one.
        false_unknown_rate: About what share of the known rows may get that class.
    """

    learners: Mapping[str, Learner] | None = None
    blend: bool = True
    steps: int = STEPS
    seed: int = 0
    unknown: int | None = None
    false_unknown_rate: float = 0.1

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"steps must be 1 or more, got {self.steps}.")


@dataclass
class Adaptation:
    """A model of the target's vectors, and what was learnt on the way to it.

    Attributes:
        student: The network that was distilled from the pseudo-labels.
        stack: The model that does not adapt, if it keeps a share of the blend.
        temperature: The student's logits are divided by it before they are blended.
        adapted: Whether the target had enough rows to adapt to.
        estimate: Of the accuracy on the target, where there can be one.
        deviation: In regression, the expected size of each output's error, (outputs,).
        learner_weights: Each learner's share of the pseudo-labels.
        source_weights: With several sources, each one's share.
        held_out: The stack's cross-validated predictions of the source.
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
        """The adapted network's share of a prediction, from 0 to 1."""
        if self.stack is not None:
            return 1 - self.stack.share
        return float(self.adapted)


class _Target(NamedTuple):
    """A sample of the target, with the rows that have a true label first.

    Attributes:
        rows: The places of the sample in the whole target.
        vectors: Their vectors.
        labels: Class indices with -1 for none, or values with NaN for none.
        is_labelled: Whether each row has a label.
        known_labels: Those labels alone, one-hot or as values.
    """

    rows: np.ndarray
    vectors: Tensor
    labels: Tensor
    is_labelled: Tensor
    known_labels: Tensor


class AdaptResult(NamedTuple):
    """What ``adapt`` returns.

    Attributes:
        model: The adapted model.
        target_rows: The places of the target's rows that were adapted to.
        unadapted: Their logits or values by a model that did not adapt, if there is a target.
    """

    model: Adaptation
    target_rows: np.ndarray
    unadapted: Tensor | None


def adapt(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    outputs: int,
    recipe: Recipe,
    target_labels: Tensor | None = None,
    source_ids: Tensor | None = None,
) -> AdaptResult:
    """Learn the source, and adapt to the target as far as the evidence goes.

    Args:
        source: Encoded vectors, (n, width).
        labels: Their class indices (n,), or values (n, outputs).
        target: Encoded vectors, (m, width). With too few of them, nothing adapts.
        outputs: The number of classes or of values. The source may lack some classes.
        recipe: The settings.
        target_labels: True labels of some target rows, with -1 or NaN for the others.
        source_ids: With several sources, each source row's, numbered from 0.
    """
    is_classification = not labels.is_floating_point()
    random = np.random.RandomState(recipe.seed)
    most_source, _ = sample_sizes(outputs)
    with plain_float32(recipe.seed):
        seen = source_sample(labels, most_source, random)
        sample = _sample_target(target, target_labels, labels, outputs, random)

        # The stack learns the source.
        stack, held_out = _fit_stack(source, labels, sample, outputs, recipe)

        # The ensemble labels the target.
        seen_ids = None if source_ids is None else source_ids[seen]
        if recipe.learners is None and _stack_decides_alone(held_out, sample, seen_ids, recipe):
            recipe = replace(recipe, learners=without_networks(default_panel(), True))
        ensemble = _run_ensemble(source[seen], labels[seen], seen_ids, sample, outputs, recipe)
        if ensemble is not None and source_ids is not None and not all(ensemble.usage):
            is_used = torch.tensor(ensemble.usage)[source_ids] > 0
            stack, held_out = _fit_stack(source[is_used], labels[is_used], sample, outputs, recipe)

        # The stack yields to the ensemble as far as the evidence goes.
        unadapted = _unadapted_scores(stack, ensemble, sample, is_classification)
        shift = 0.0
        if ensemble is not None:
            shift = blend.shift(ensemble.evidence, source[seen], sample.vectors)
        if stack is not None and held_out is not None:
            _weigh_stack(stack, held_out, ensemble, shift, sample)

        # A network extends the pseudo-labels to any row.
        seen_source = source[seen], _dense(labels[seen], outputs)
        student = _distil_student(seen_source, sample, ensemble, stack, is_classification, recipe)

        model = Adaptation(student, held_out=held_out)
        if stack is not None and stack.share:
            model.stack = stack
        if ensemble is not None:
            model.adapted = True
            model.learner_weights = ensemble.weights
            model.source_weights = ensemble.usage
            if not is_classification:
                model.deviation = _expected_deviation(ensemble, stack, held_out)
            elif recipe.unknown is None and not sample.is_labelled.all():
                _estimate_and_calibrate(model, ensemble, stack, shift, sample)
    return AdaptResult(model, sample.rows, unadapted)


def adapt_without_source(
    target: Tensor,
    logits: Tensor,
    recipe: Recipe,
    target_labels: Tensor | None = None,
    class_counts: list[int] | None = None,
    stack: Stack | None = None,
) -> Adaptation | None:
    """Improve a trained classifier by the target's own clusters.

    Args:
        target: The classifier's embeddings of a sample of the target, (m, width).
        logits: Its scores for them, (m, classes).
        recipe: Its seed is used.
        target_labels: True class indices of some rows, and -1 for the others.
        class_counts: The rows of each class in the classifier's source, if they are known.
        stack: The classifier's own. It keeps the share that it would have under a large shift.

    Returns:
        The adapted model, or None if the target has too few distinct rows.
    """
    if len(target.unique(dim=0)) < FEWEST_ROWS:
        return None
    shares = None
    if class_counts and sum(class_counts):
        shares = torch.tensor(class_counts) / sum(class_counts)
    pseudo_labels = relabel(target, logits, target_labels, recipe.seed, shares).labels
    with plain_float32(recipe.seed):
        model = Adaptation(distil(target, pseudo_labels, True, STEPS), adapted=True)
        if stack is not None:
            stack = replace(stack, share=stack.least_share)
            if target_labels is not None:
                known = target_labels >= 0
                answers = _dense(target_labels[known], logits.shape[1])
                blend.calibrate_on_target_labels(stack, target[known], answers)
            if stack.share:
                model.stack = stack
    return model


def most_source_rows(width: int, outputs: int) -> int:
    """Return how many of the source's rows ``adapt`` can make use of."""
    return max(sample_sizes(outputs)[0], MOST_CELLS // max(width, outputs))


def source_sample(labels: Tensor, most: int, random: np.random.RandomState) -> np.ndarray:
    """Return the places of about ``most`` rows in random order, with a row of every class."""
    order = random.permutation(len(labels))
    kept = np.arange(len(order)) < most
    if not labels.is_floating_point():
        _, first_of_each_class = np.unique(labels.numpy()[order], return_index=True)
        kept[first_of_each_class] = True
    return order[kept]


def target_sample(has_label: np.ndarray, outputs: int, random: np.random.RandomState) -> np.ndarray:
    """Return the places of the target rows to adapt to, with the labelled ones first."""
    _, most = sample_sizes(outputs)
    order = random.permutation(len(has_label))
    labelled, unlabelled = order[has_label[order]], order[~has_label[order]]
    return np.concatenate([labelled[:most], unlabelled[:most]])


def _sample_target(
    target: Tensor,
    labels: Tensor | None,
    source_labels: Tensor,
    outputs: int,
    random: np.random.RandomState,
) -> _Target:
    """Return distinct rows only, as copies would be each other's nearest neighbours."""
    if labels is None and source_labels.is_floating_point():
        labels = torch.full((len(target), outputs), torch.nan)
    elif labels is None:
        labels = torch.full((len(target),), -1)
    rows = target_sample(is_labelled(labels), outputs, random)
    if len(rows):
        _, distinct = np.unique(target[rows].numpy(), axis=0, return_index=True)
        rows = rows[np.sort(distinct)]
    labels = labels[rows]
    has_label = torch.from_numpy(is_labelled(labels))
    return _Target(rows, target[rows], labels, has_label, _dense(labels[has_label], outputs))


def _dense(labels: Tensor, outputs: int) -> Tensor:
    """Return class indices as one-hot rows, and values as they are."""
    if labels.is_floating_point():
        return labels
    return one_hot_answers(labels, outputs)


def _as_scores(predictions: Tensor, is_classification: bool) -> Tensor:
    """Return probabilities as logits, and values as they are."""
    if is_classification:
        return predictions.clamp_min(1e-9).log()
    return predictions


def _run_ensemble(
    source: Tensor,
    labels: Tensor,
    source_ids: Tensor | None,
    target: _Target,
    outputs: int,
    recipe: Recipe,
) -> Labelling | None:
    if len(target.vectors) < FEWEST_ROWS or len(source) < 2:
        return None
    learners = recipe.learners or default_panel(not labels.is_floating_point(), steps=recipe.steps)
    ensemble = label(
        source,
        labels,
        target.vectors,
        learners,
        seed=recipe.seed,
        answers=target.labels,
        origins=source_ids,
        unknown=recipe.unknown,
        false_unknown_rate=recipe.false_unknown_rate,
    )
    # The ensemble knows nothing of any last classes that no row has.
    further_outputs = (0, outputs - ensemble.labels.shape[1])
    ensemble.labels = pad(ensemble.labels, further_outputs)
    if ensemble.leave_one_out_predictions is not None:
        ensemble.leave_one_out_predictions = pad(
            ensemble.leave_one_out_predictions, further_outputs
        )
    return ensemble


def _stack_decides_alone(
    held_out: HeldOut | None, target: _Target, source_ids: Tensor | None, recipe: Recipe
) -> bool:
    """Return whether no consensus could take any share from a stack of classes.

    That is so for most rare outcomes. The ensemble's networks, which take most of a fit's time,
    would then change neither a prediction nor the estimate.
    """
    if held_out is None or held_out.classes is None:
        return False
    has_several_sources = source_ids is not None and bool(source_ids.any())
    if has_several_sources or target.is_labelled.any() or recipe.unknown is not None:
        return False  # The ensemble has a further say in each of these.
    return blend.snap_weight(blend.suitability(held_out, True, stake=1.0)) == 0


def _fit_stack(
    source: Tensor, labels: Tensor, target: _Target, outputs: int, recipe: Recipe
) -> tuple[Stack, HeldOut] | tuple[None, None]:
    """Fit the stack to the source, and to the target's labels beyond those that calibrate it."""
    is_classification = not labels.is_floating_point()
    if not recipe.blend:
        return None, None
    if is_classification and not 1 < len(labels.unique()) <= MANY_CLASSES:
        return None, None
    most = MOST_CELLS // max(source.shape[1], outputs)
    if len(labels) > most:
        rows = np.sort(source_sample(labels, most, np.random.RandomState(recipe.seed)))
        source, labels = source[rows], labels[rows]
    inputs, answers = source, _dense(labels, outputs)
    if len(target.known_labels) > blend.CALIBRATING:
        further = slice(blend.CALIBRATING, None)
        inputs = torch.cat([inputs, target.vectors[target.is_labelled][further]])
        answers = torch.cat([answers, target.known_labels[further]])
    if not is_classification:
        return fit_stack(inputs, answers, False, recipe.seed) or (None, None)

    source_classes = labels.unique()
    answers = answers[:, source_classes]
    is_of_source_class = answers.any(1)
    fitted = fit_stack(inputs[is_of_source_class], answers[is_of_source_class], True, recipe.seed)
    if fitted is None:
        return None, None
    stack, held_out = fitted
    held_out.classes = source_classes
    return stack.expand_classes(source_classes, outputs), held_out


def _unadapted_scores(
    stack: Stack | None, ensemble: Labelling | None, target: _Target, is_classification: bool
) -> Tensor | None:
    if stack is not None and len(target.vectors):
        return stack(target.vectors)
    if ensemble is not None and "source_only" in ensemble.votes:
        return _as_scores(ensemble.votes["source_only"], is_classification)
    return None


def _weigh_stack(
    stack: Stack, held_out: HeldOut, ensemble: Labelling | None, shift: float, target: _Target
) -> None:
    """Set the stack's share of the blend, and fit its offset to any labels of the target."""
    is_classification = stack.classes

    def stack_weight(shift: float, disagreement: float) -> float:
        suitability = blend.suitability(held_out, is_classification, disagreement)
        return blend.snap_weight(1 - shift * suitability)

    stack.least_share = stack_weight(1.0, _LARGE_DISAGREEMENT)
    consensus = None
    if ensemble is not None:
        stack_alone = _blended(stack, ensemble, target)  # Its share is still 1.
        disagreement = blend.distance(stack_alone, ensemble.labels, is_classification)
        stack.share = stack_weight(shift, disagreement)
        if ensemble.leave_one_out_predictions is not None:
            consensus = ensemble.leave_one_out_predictions[: blend.CALIBRATING]
    if len(target.known_labels):
        rows = target.vectors[target.is_labelled][: blend.CALIBRATING]
        answers = target.known_labels[: blend.CALIBRATING]
        blend.calibrate_on_target_labels(stack, rows, answers, consensus)


def _blended(stack: Stack, ensemble: Labelling, target: _Target) -> Tensor:
    """Return the blend of the stack and the consensus, as probabilities or values."""
    consensus = _as_scores(ensemble.labels, stack.classes)
    return linked(stack.blend(target.vectors, consensus), stack.classes)


def _distil_student(
    source: tuple[Tensor, Tensor],
    target: _Target,
    ensemble: Labelling | None,
    stack: Stack | None,
    is_classification: bool,
    recipe: Recipe,
) -> Student:
    """Fit the student to the pseudo-labels, or with none to the true labels of both domains."""
    vectors, labels = source
    steps = max(recipe.steps, recipe.steps * labels.shape[1] // _OUTPUTS_PER_RUN)
    if ensemble is None:
        vectors = torch.cat([vectors, target.vectors[target.is_labelled]])
        return distil(vectors, torch.cat([labels, target.known_labels]), is_classification, steps)
    pseudo_labels = ensemble.labels
    if stack is not None and stack.share == 1:
        pseudo_labels = _blended(stack, ensemble, target)
    return distil(target.vectors, pseudo_labels, is_classification, steps, source)


def _expected_deviation(
    ensemble: Labelling, stack: Stack | None, held_out: HeldOut | None
) -> Tensor | None:
    """Return the mean of the ensemble's and the stack's errors, by their shares of the blend."""
    if stack is None or held_out is None or ensemble.deviation is None:
        return ensemble.deviation
    stack_error = (held_out.stacked - held_out.truth).square().mean(0).sqrt()
    return ensemble.deviation.lerp(stack_error, stack.share)


def _estimate_and_calibrate(
    model: Adaptation, ensemble: Labelling, stack: Stack | None, shift: float, target: _Target
) -> None:
    """Estimate the accuracy on the unlabelled rows, and give the student a matching confidence."""
    unlabelled = ~target.is_labelled
    consensus, unadapted = ensemble.labels[unlabelled], ensemble.unadapted[unlabelled]

    def disputed_share(predictions: Tensor, adaptation: float) -> float:
        if target.is_labelled.any():  # True labels have settled the dispute.
            return 0.0
        return ensemble.disputed(predictions.argmax(1), adaptation)

    disputed = disputed_share(ensemble.labels, 1.0)
    model.estimate = estimate_accuracy(consensus, unadapted, disputed=disputed)
    student_confidence = model.estimate.accuracy
    if stack is not None and model.held_out is not None:
        probabilities = stack(target.vectors).softmax(1)
        possible_adaptation = shift * (1 - stack.least_share) if stack.share else 1.0
        blended = ensemble.labels.lerp(probabilities, stack.share)
        model.estimate = blend.blended_estimate(
            estimate_accuracy(consensus, unadapted),
            probabilities[unlabelled],
            stack.share,
            model.held_out,
            shift,
            disputed_share(blended, possible_adaptation),
        )
        if not stack.share or model.estimate.guessing:
            student_confidence = model.estimate.accuracy
    if student_confidence:
        logits = model.student(target.vectors[unlabelled])
        model.temperature = 1 / inverse_temperature(logits, student_confidence)
