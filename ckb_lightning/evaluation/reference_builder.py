"""Building a ``Reference`` from what a fitted model says of a sample of each domain."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.privacy import FEWEST_SHARING, lone_value_columns
from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation.columns import Column, columns_of, spans, watched
from ckb_lightning.evaluation.drift import DAMAGED, since_source
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.evaluation.reference import Profile, Reference
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS
from ckb_lightning.readers.domain import Domain

#: Each column is shuffled in so many rows at most, and all columns together in so many.
_MOST_SHUFFLED, _SHUFFLED_IN_ALL = 256, 10_000


class Sample(NamedTuple):
    """Some ``rows`` of a domain, with a model's outputs, and for a source its ``labels``."""

    domain: Domain
    rows: np.ndarray
    embeddings: Tensor
    scores: Tensor
    labels: Tensor | None = None


class _Watched(NamedTuple):
    """A sample's watched numbers (n, columns), embeddings, and weight in each class."""

    values: np.ndarray
    embeddings: np.ndarray
    classes: np.ndarray


def sample_size(shape: list[int]) -> int:
    """Return how many rows of this shape to take of each domain."""
    if len(shape) > 1:
        return 500
    return min(max(2**23 // shape[0], 500), 5000)


def build_reference(
    schema: Schema,
    target: Sample,
    source: Sample | None,
    importances: list[float],
    estimates: FitEstimates,
) -> Reference:
    """Sum up both samples. One with too few rows to keep them private is left out."""
    in_target = _watch(schema, target)
    in_source = None if source is None else _watch(schema, source)
    domains = [domain for domain in (in_target, in_source) if domain is not None]
    columns = columns_of(schema, [domain.values for domain in domains])
    for column, importance in zip(columns, importances, strict=False):
        column.importance = importance

    reference = Reference(
        columns,
        target=_private_profile(columns, in_target),
        source=_private_profile(columns, in_source),
        centres=_centres(domains[-1]) if domains else np.empty(0),
        calibrated=estimates.is_calibrated,
        estimate=estimates.estimate,
    )
    if reference.estimate and (drift := since_source(reference)):
        reference.calibrated &= drift.damage <= DAMAGED
        # The network has adapted to any damaged columns, and the stack has not.
        corrupted = estimates.stack_weight * drift.corrupted_fraction(len(schema.outputs))
        reference.estimate = reference.estimate.doubted(corrupted)
    if schema.task.is_classification and in_target is not None:
        probabilities = in_target.classes / (estimates.class_weights or 1)
        reference.confidence = float((probabilities.max(1) / probabilities.sum(1)).mean())
    if estimates.deviation:
        mean_size_of_normal_errors = math.sqrt(2 / math.pi)
        reference.error = mean_size_of_normal_errors * float(np.mean(estimates.deviation))
    return reference


def rows_to_shuffle(schema: Schema) -> int:
    """Return how many rows of each domain ``permutation_importance`` needs. It may be 0."""
    if not (count := len(spans(schema))):
        return 0
    return min(max(_SHUFFLED_IN_ALL // count, 8), _MOST_SHUFFLED)


def permutation_importance(
    schema: Schema, samples: list[Tensor], score: Callable[[Tensor], Tensor]
) -> list[float]:
    """Return each input column's share of the change in predictions when it is shuffled.

    This follows Breiman (2001). The higher share of the two domains counts, as a column may be
    blank in the target, and an adapted model may not suit the source.

    Args:
        schema: The model's.
        samples: Some inputs of each domain.
        score: Gives the logits or values of inputs.
    """
    columns = spans(schema)
    if not samples[0].is_floating_point():  # They are the bytes of texts.
        return [1 / len(columns)] * len(columns)

    def predict_shuffled(rows: Tensor, shuffled: list[slice]) -> Tensor:
        other_rows = rows[np.random.default_rng(0).permutation(len(rows))]
        copies = rows.repeat(len(shuffled), 1, 1)
        for copy, span in zip(copies, shuffled, strict=True):
            copy[:, span] = other_rows[:, span]
        scores = score(copies.flatten(0, 1)).unflatten(0, (len(shuffled), -1))
        return scores.softmax(2) if schema.task.is_classification else scores

    shares = torch.zeros(len(columns))
    for rows in samples:
        usual = predict_shuffled(rows, [slice(0)])
        step = 1024 // len(rows)
        changes = []
        for start in range(0, len(columns), step):
            shuffled = predict_shuffled(rows, columns[start : start + step])
            changes.append((shuffled - usual).abs().nan_to_num().mean((1, 2)))
        sizes = torch.cat(changes).float().cpu() + 1e-9
        shares = shares.maximum(sizes / sizes.sum())
    return (shares / shares.sum()).tolist()


def _watch(schema: Schema, sample: Sample) -> _Watched | None:
    is_predicted = sample.scores.isfinite().all(1).numpy()
    rows, scores = sample.rows[is_predicted], sample.scores[is_predicted]
    if len(rows) < FEWEST_ROWS:
        return None
    embeddings = sample.embeddings.numpy()[is_predicted]
    if not schema.task.is_classification:
        classes = np.ones((len(rows), 1))
    elif sample.labels is not None:
        classes = np.eye(scores.shape[1])[sample.labels[is_predicted]]
    else:
        classes = scores.softmax(1).numpy()
    values = watched(schema, sample.domain, rows, embeddings, scores.numpy())
    return _Watched(values, embeddings, classes)


def _private_profile(columns: list[Column], domain: _Watched | None) -> Profile | None:
    """Return a domain's profile, without the sums from which a few rows could be read."""
    if domain is None:
        return None
    profile = Profile.of(columns, domain.values, domain.classes).without_small_groups()
    for place, values in enumerate(domain.values.T):
        given = values[~np.isnan(values), None]
        if len(given) and lone_value_columns(given)[0]:
            profile.moments[..., place] = 0
    return profile


def _centres(domain: _Watched) -> np.ndarray:
    """Return the mean embedding of each class that has enough rows, or else of all rows."""
    has_enough = domain.classes.sum(0) >= FEWEST_SHARING
    weights = np.ones((len(domain.embeddings), 1))
    if has_enough.any():
        weights = domain.classes[:, has_enough]
    return ((weights / weights.sum(0)).T @ domain.embeddings).astype(np.float32)
