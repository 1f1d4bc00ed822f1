"""The diagnosis of a finished fit, whichever way it came about."""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ckb_lightning.core.errors import Issue
from ckb_lightning.core.randomness import plain_float32
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tensors import moved_to
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.evaluation.diagnoses import diagnose_fit
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.labelling import Diagnosis, Estimate, Problem, default_panel, label
from ckb_lightning.labelling.adaptation import STEPS
from ckb_lightning.labelling.diagnosis import (
    FEWEST_ROWS,
    SMALL_TARGET,
    estimate_accuracy,
    new_class,
    unused_sources,
)
from ckb_lightning.labelling.novelty import novelty
from ckb_lightning.networks.norms import has_statistics
from ckb_lightning.prediction.predictor import Predictor

#: A group has rows this far above the threshold. Known rows that are only hard lie just above it.
_CLEAR_MARGIN = 0.6
#: So large a share of the target's rows makes a group.
_LEAST_GROUP = 0.05
#: With so many of its rows labelled, the model has learnt what a group is.
_LABELS_OF_A_GROUP = 3
#: The bottleneck's features stand in for wider embeddings.
_WIDEST = 4096
#: So many target rows are tallied, if the caller has not tallied them all.
_MOST_TALLIED = 20_000


@dataclass(frozen=True)
class Training:
    """How a predictor was trained. The defaults describe the recommended method on fixed vectors.

    Attributes:
        steps: How long it trained.
        is_recommended: Whether the recommended method adapted it.
        has_loss_terms: Whether terms such as CKB did.
        has_fixed_embeddings: Whether its backbone stayed as it was.
        mixes_statistics: Whether its batch norm averages both domains.
        has_source: Whether there was a source.
    """

    steps: int
    is_recommended: bool = True
    has_loss_terms: bool = False
    has_fixed_embeddings: bool = True
    mixes_statistics: bool = False
    has_source: bool = True


class Assessment(NamedTuple):
    """A diagnosis, with the sampled target rows that fit no class, and their share of it."""

    diagnosis: Diagnosis
    strange_rows: np.ndarray
    strange_share: float = 0.0


class _Samples(NamedTuple):
    """Embeddings of some of each domain, with the target's ``logits`` and ``rows``."""

    source: Tensor
    labels: Tensor
    target: Tensor
    logits: Tensor
    rows: np.ndarray


def assess_fit(
    predictor: Predictor,
    data: DomainPair,
    training: Training,
    outcomes: Outcomes | None = None,
    thorough: bool = True,
) -> Assessment:
    """Diagnose a predictor on the data of its fit. Its reference takes on the final estimate.

    Args:
        predictor: Just fitted.
        data: The fit's.
        training: How it was fitted.
        outcomes: Its predictions of the target, if they have been tallied already.
        thorough: Also look for a new class, and have an ensemble judge another method's result.
    """
    issues = unused_sources(source_usage(predictor, data))
    no_rows = np.empty(0, int)
    if data.target is None:
        return Assessment(Diagnosis(None, issues), no_rows)
    if training.is_recommended and predictor.estimates.adaptation is None:
        return Assessment(Diagnosis(None, [*issues, SMALL_TARGET]), no_rows)
    if predictor.reference is None:
        predictor.build_reference(data)
    reference = predictor.reference
    assert reference is not None

    has_closed_classes = predictor.is_classifier and predictor.schema.unknown is None
    samples = _samples(predictor, data) if thorough and has_closed_classes else None
    strange_rows, share = no_rows, 0.0
    if samples is not None:
        if not training.is_recommended:
            reference.estimate = _estimate_by_vote(samples, data, training)
        strange_rows = _strange_rows(predictor, samples, data)
        share = len(strange_rows) / len(samples.rows)
    if share:
        issues.append(new_class(share))
    reference.estimate = reference.estimate and reference.estimate.doubted(share)
    if training.has_loss_terms and not training.is_recommended:
        issues += _negative_transfer(reference.estimate)

    if outcomes is None:
        outcomes = predictor.tally(data.split("target").sample(_MOST_TALLIED))
    diagnosis = diagnose_fit(outcomes, reference, predictor.schema)
    return Assessment(replace(diagnosis, issues=diagnosis.issues + issues), strange_rows, share)


def source_usage(predictor: Predictor, data: DomainPair) -> dict[str, float]:
    """Return each source's share of what was learnt, by name, if there are several."""
    if data.source_count < 2:
        return {}
    names = data.domain("source").sources
    shares = predictor.estimates.source_weights or [1 / len(names)] * len(names)
    unsampled = [0.0] * (len(names) - len(shares))
    return dict(zip(names, shares + unsampled, strict=False))


def source_decline(history: dict[str, list[list[float]]], rows: int) -> list[Issue]:
    """Return an issue if the score on so many held-out ``rows`` got clearly worse during a run."""
    accuracies = [value for _, value in history.get("val/source_accuracy", [])]
    errors = [value for _, value in history.get("val/source_mae", [])]
    if accuracies and accuracies[-1] < max(accuracies) - max(0.05, 0.7 / rows**0.5):
        change = f"accuracy fell from {max(accuracies):.1%} to {accuracies[-1]:.1%}"
    elif errors and errors[-1] > 1.25 * min(errors):
        change = f"error rose from {min(errors):.3g} to {errors[-1]:.3g}"
    else:
        return []
    remedy = "Lower --model.alignment_weight, and compare with method/source_only."
    return [Issue("source_score_fell", f"The source's {change}. {remedy}")]


@torch.no_grad()
def mixed_statistics(predictor: Predictor, data: DomainPair, accuracy: float) -> list[Issue]:
    """Return an issue if the held-out source beats that ``accuracy`` with its own statistics."""
    held_out = data.split("val")
    held_out = held_out.sample(512 if len(held_out.rows.shape) == 1 else 64)
    if len(held_out) < FEWEST_ROWS:
        return []
    inputs, labels = held_out.fetch(np.arange(len(held_out)), seed=0)
    network = copy.deepcopy(predictor.network).eval()
    for layer in filter(has_statistics, network.modules()):
        layer.train()
    predictions = network(moved_to(network.head.weight, inputs)).argmax(1).cpu()
    in_training = float((predictions == labels).float().mean())
    if in_training <= accuracy + 0.15:
        return []
    message = (
        f"Source accuracy fell from {in_training:.0%} in training to {accuracy:.0%} in the "
        "checkpoint, whose batch statistics mix two domains that lie far apart. The target suffers "
        "too. Use --model.batch_norm target, or method/recommended."
    )
    return [Issue("mixed_batch_statistics", message)]


def _samples(predictor: Predictor, data: DomainPair) -> _Samples | None:
    """Return None if there is no source, or too little to judge."""
    if data.source is None:
        return None
    most = 2000 if len(data.split("train").rows.shape) == 1 else 800
    source, target = data.split("train").sample(2 * most), data.unlabelled().sample(most)
    if min(len(source), len(target)) < 2 or source.labels is None:
        return None
    of_source = predictor.outputs_of(source, is_source=True)
    of_target = predictor.outputs_of(target)
    vectors = of_source.embeddings, of_target.embeddings
    if of_target.embeddings.shape[1] > _WIDEST:
        vectors = of_source.features, of_target.features
    if not all(part.isfinite().all() for part in vectors):
        return None
    labels = source.labels[source.indices]
    return _Samples(vectors[0], labels, vectors[1], of_target.scores, target.indices)


def _estimate_by_vote(samples: _Samples, data: DomainPair, training: Training) -> Estimate | None:
    """Fit an ensemble now, to judge the predictions of a method that has no estimate of its own."""
    if training.has_loss_terms and not training.has_fixed_embeddings:
        return None  # The embeddings have learnt the method's mistakes, and would vouch for them.
    answers = data.answers("target")
    labels = answers.labels[samples.rows] if answers else torch.full((len(samples.rows),), -1)
    if not (unlabelled := labels < 0).any():
        return None
    panel = default_panel(steps=min(training.steps, STEPS))
    vote = label(samples.source, samples.labels, samples.target, panel, answers=labels)
    consensus = pad(vote.labels, (0, samples.logits.shape[1] - vote.labels.shape[1]))
    predictions = samples.logits.argmax(1)
    return estimate_accuracy(
        consensus[unlabelled], vote.unadapted[unlabelled], predictions[unlabelled]
    )


def _strange_rows(predictor: Predictor, samples: _Samples, data: DomainPair) -> np.ndarray:
    stack = predictor.network.calibration.stack
    classes_are_clusters = stack is None or stack.least_share < 1
    if not classes_are_clusters:
        return samples.rows[:0]
    rows = _novel_group(samples, predictor.schema)
    answers = data.answers("target")
    if answers and np.isin(answers.rows, rows).sum() >= _LABELS_OF_A_GROUP:
        return rows[:0]
    return rows


def _novel_group(samples: _Samples, schema: Schema) -> np.ndarray:
    """Return the rows that form a group far from every class, and that no added class has taken."""
    _, classes = samples.labels.unique(return_inverse=True)
    if min(len(samples.source), len(samples.target)) < FEWEST_ROWS or not classes.any():
        return samples.rows[:0]
    with plain_float32(0):
        problem = Problem.scaled(samples.source, one_hot(classes).float(), samples.target)
        margins = novelty(problem, 0.1).margins
    margins[torch.isin(samples.logits.argmax(1), torch.tensor(schema.foreign))] = 0
    if (margins > _CLEAR_MARGIN).float().mean() <= _LEAST_GROUP:
        return samples.rows[:0]
    return samples.rows[(margins > 0).numpy()]


def _negative_transfer(estimate: Estimate | None) -> list[Issue]:
    if estimate is None or not estimate.suggests_negative_transfer:
        return []
    message = (
        f"Adapting may have done harm: it changed {estimate.changed:.0%} of the predictions, "
        "and other methods find the changes to be for the worse. Try method/recommended."
    )
    return [Issue("negative_transfer", message)]
