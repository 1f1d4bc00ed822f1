"""Building a ``Reference`` from a fitted model's outputs on a sample of each domain.

The reference is the summary of a fit's data that its checkpoint keeps, and that later data is
compared with. It counts events on each row's *watched* numbers: its input columns, some projections
of its embedding, and its prediction. An *event* is a yes-or-no question, such as "at most the
median", and a ``Profile`` holds the counts. Users share checkpoints, so nothing in it may give a
single row away. The two *domains* are the labelled source and the target to predict.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ckb_lightning.core.privacy import MIN_SHARED_ROWS, lone_value_columns
from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation.columns import Column, build_columns, watched_values
from ckb_lightning.evaluation.drift import MAX_TOLERATED_DAMAGE, drift_from_source
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.evaluation.reference import Profile, Reference
from ckb_lightning.evaluation.relatedness import Grouping, RowSample
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.readers.domain import Domain

#: A domain's sample of vectors has about this many numbers, within the limits on its rows.
_SAMPLE_CELLS = 2**23
#: ``sample_size`` is at least this many rows, and exactly this many for images and signals.
_MIN_SAMPLE_ROWS = 500
#: ``sample_size`` is at most this many rows.
_MAX_SAMPLE_ROWS = 5000


class Sample(NamedTuple):
    """Some rows of a domain, with a model's outputs for them.

    Attributes:
        domain: The data that the rows belong to.
        rows: The rows' indices in the domain, (n,).
        embeddings: The model's embeddings of the rows, (n, width).
        scores: The model's logits or values, (n, outputs).
        labels: The source's labels. They are None for the target, even if it has its own.
    """

    domain: Domain
    rows: np.ndarray
    embeddings: Tensor
    scores: Tensor
    labels: Tensor | None = None


class _WatchedSample(NamedTuple):
    """The rows of a sample that gave a prediction, in the form that is summed up.

    Attributes:
        values: The watched numbers, (n, columns).
        embeddings: The model's embeddings, (n, width).
        memberships: Each row's weight in each class, (n, classes): its one-hot label, or else its
            predicted probabilities. A regression has one class.
        grouping: What may say which of the rows belong together.
    """

    values: np.ndarray
    embeddings: np.ndarray
    memberships: np.ndarray
    grouping: Grouping


def build_reference(
    schema: Schema,
    target: Sample,
    source: Sample | None,
    importances: list[float],
    estimates: FitEstimates,
) -> Reference:
    """Sum up a sample of each domain. A sample with too few rows to keep them private is left out.

    Args:
        schema: The model's description of its inputs and outputs.
        target: A sample of the target.
        source: A sample of the source, if the fit had one.
        importances: What ``permutation_importance`` gives for the input columns, if there are any.
        estimates: What the fit found about its own quality.
    """
    watched_target = _watch(schema, target)
    watched_source = None if source is None else _watch(schema, source)
    samples = [sample for sample in (watched_target, watched_source) if sample is not None]

    # The samples' quantiles define the columns' events.
    columns = build_columns(schema, [sample.values for sample in samples])
    # The input columns come first, and only they have an importance, so ``zip`` stops after them.
    for column, importance in zip(columns, importances, strict=False):
        column.importance = importance

    # The centres are those of the source's classes, or of the target's with no source sample.
    reference = Reference(
        columns,
        target=_private_profile(columns, watched_target),
        source=_private_profile(columns, watched_source),
        centres=_class_centres(watched_source or watched_target),
        calibrated=estimates.is_calibrated,
        estimate=estimates.estimate,
    )
    _allow_for_damage(reference, estimates.stack_weight, len(schema.outputs))
    if schema.task.is_classification and watched_target is not None:
        # The target's sample has no labels, so its memberships are the predicted probabilities.
        reference.confidence = _mean_confidence(watched_target.memberships, estimates.class_weights)
    reference.error = estimates.mean_absolute_error
    if not estimates.adaptation:  # An adapted model is no better on the source's own kind of rows.
        reference.error_growth = estimates.error_growth
    return reference


def sample_size(shape: list[int]) -> int:
    """Return how many rows of each domain a reference needs, given the shape of one input."""
    if len(shape) > 1:  # Images and signals have several axes.
        return _MIN_SAMPLE_ROWS
    n_rows = _SAMPLE_CELLS // shape[0]
    return min(max(n_rows, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)


def _watch(schema: Schema, sample: Sample) -> _WatchedSample | None:
    """Return what is watched of the rows that gave a prediction, or None if they are too few."""
    is_predicted = sample.scores.isfinite().all(1).numpy()
    rows = sample.rows[is_predicted]
    if len(rows) < MIN_TARGET_ROWS:
        return None
    scores = sample.scores[is_predicted]
    embeddings = sample.embeddings.numpy()[is_predicted]

    if schema.task.is_classification:
        memberships = _class_memberships(sample, is_predicted)
    else:
        memberships = np.ones((len(rows), 1))
    values = watched_values(schema, sample.domain, rows, embeddings, scores.numpy())
    return _WatchedSample(values, embeddings, memberships, Grouping.of_rows(sample.domain, rows))


def _class_memberships(sample: Sample, is_kept: np.ndarray) -> np.ndarray:
    """Return the kept rows' one-hot labels, or their predicted probabilities if they have none."""
    if sample.labels is None:
        return sample.scores[is_kept].softmax(1).numpy()
    n_classes = sample.scores.shape[1]
    return np.eye(n_classes)[sample.labels[is_kept]]


def _private_profile(columns: list[Column], sample: _WatchedSample | None) -> Profile | None:
    """Return a sample's profile, without the sums from which a few rows could be read."""
    if sample is None:
        return None
    profile = Profile.from_values(columns, sample.values, sample.memberships).without_small_groups()
    row_sample = RowSample(columns)
    row_sample.add(sample.values, sample.grouping)
    profile.relatedness = row_sample.relatedness()

    # If all but a handful of rows share one value, the moments would tell what those few hold.
    for index, values in enumerate(sample.values.T):
        known_values = values[~np.isnan(values), None]
        if len(known_values) and lone_value_columns(known_values)[0]:
            profile.moments[..., index] = 0
    return profile


def _class_centres(sample: _WatchedSample | None) -> np.ndarray:
    """Return the mean embedding of each class that is large enough to give no single row away.

    If no class is that large, the one centre is the mean of all the rows.
    """
    if sample is None:
        return np.empty(0)
    has_enough_rows = sample.memberships.sum(0) >= MIN_SHARED_ROWS
    if has_enough_rows.any():
        weights = sample.memberships[:, has_enough_rows]
    else:
        weights = np.ones((len(sample.embeddings), 1))
    weights = weights / weights.sum(0)
    return (weights.T @ sample.embeddings).astype(np.float32)


def _allow_for_damage(reference: Reference, stack_weight: float, n_classes: int) -> None:
    """Trust the fit less if columns of its target look damaged, as by a change of units.

    Args:
        reference: The reference, whose estimate and ``calibrated`` are changed in place.
        stack_weight: The weight in a prediction of the *stack*, the trees and linear models that
            learnt only the source. The rest is that of a network that adapted to the target.
        n_classes: The number of the model's classes.
    """
    if reference.estimate is None:
        return
    drift = drift_from_source(reference)
    if drift is None:  # The reference lacks the profile of a domain.
        return
    # The ``damage`` runs from 0 to 1, and weighs each damaged column's change by its importance.
    reference.calibrated &= drift.damage <= MAX_TOLERATED_DAMAGE
    # The network has adapted to any damaged columns, so only the stack's part may be made wrong.
    corrupted = stack_weight * drift.corrupted_fraction(n_classes)
    reference.estimate = reference.estimate.allowing_for(corrupted)  # It gives a lower estimate.


def _mean_confidence(probabilities: np.ndarray, class_weights: list[float] | None) -> float:
    """Return the mean probability of the likeliest class, with any class weights taken out."""
    if class_weights:
        probabilities = probabilities / class_weights
    # Once the weights are divided out, the rows no longer sum to 1.
    confidences = probabilities.max(1) / probabilities.sum(1)
    return float(confidences.mean())
