"""Makes a ``Reference`` of what a fitted model says of a sample of each domain."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.labelling import Estimate
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS
from ckb_lightning.monitoring.columns import columns_of, spans, watched
from ckb_lightning.monitoring.drift import DAMAGED, since_source
from ckb_lightning.monitoring.outcomes import Outcomes
from ckb_lightning.monitoring.reference import FEWEST_IN_CLASS, Profile, Reference
from ckb_lightning.readers.domain import Domain
from ckb_lightning.schema import Schema


class Sample(NamedTuple):
    """Some ``rows`` of a domain. The ``labels`` are a source's class indices or values."""

    domain: Domain
    rows: np.ndarray
    embeddings: Tensor
    scores: Tensor
    labels: Tensor | None = None


class Claims(NamedTuple):
    """What the fit says of itself. The first three are as in ``Reference``.

    Attributes:
        unadapted: The share of a prediction that comes from the stack.
        deviation: In regression, the expected size of each output's error, in its own units.
    """

    estimate: Estimate | None = None
    calibrated: bool = False
    class_weights: np.ndarray | None = None
    unadapted: float = 0.0
    deviation: np.ndarray | None = None


def sample_size(width: int) -> int:
    """How many vectors to take of each domain."""
    return min(max(2**23 // width, 500), 5000)


def summed(
    schema: Schema, samples: Mapping[str, Sample], importance: list[float], claims: Claims
) -> Reference:
    """Of the target and then any source. One with too few rows to keep them private is left out."""
    values, groups, centres = {}, {}, np.empty(0)
    for role, (domain, rows, embeddings, scores, labels) in samples.items():
        kept = scores.isfinite().all(1).numpy()
        rows, vectors, scores = rows[kept], embeddings.numpy()[kept], scores[kept]
        if len(rows) < FEWEST_ROWS:
            continue
        values[role] = watched(schema, domain, rows, vectors, scores.numpy())
        if schema.task == "regression":
            groups[role] = np.ones((len(rows), 1))
        elif labels is not None:
            groups[role] = np.eye(scores.shape[1])[labels[kept]]
        else:
            groups[role] = scores.softmax(1).numpy()
        centres = _centres(vectors, groups[role])
    columns = columns_of(schema, list(values.values()))
    for column, share in zip(columns, importance, strict=False):
        column.importance = share
    profiles = {
        n: Profile.of(columns, x, groups[n]).without_small_groups() for n, x in values.items()
    }
    found = Reference(columns, profiles.get("target"), profiles.get("source"), centres)
    found.estimate, found.calibrated, found.class_weights = claims[:3]
    if found.estimate and (drift := since_source(found)):
        found.calibrated &= drift.damage <= DAMAGED
        # The network has adapted to any damaged columns, and the stack has not.
        spoilt = claims.unadapted * drift.spoilt(len(schema.outputs))
        found.estimate = found.estimate.doubted(spoilt)
    if schema.task == "classification" and "target" in groups:
        seen = Outcomes(class_weights=found.class_weights)
        seen.add(groups["target"].argmax(1), groups["target"], None)
        found.confidence = seen.confidence / seen.rows
    if claims.deviation is not None:  # The mean size of normal errors.
        found.error = float(math.sqrt(2 / math.pi) * claims.deviation.mean())
    return found


def permutation_importance(
    schema: Schema, fetch: Callable[[int], list[Tensor]], score: Callable[[Tensor], Tensor]
) -> list[float]:
    """Each input column's share (Breiman, 2001), by the change in the predictions themselves.

    ``fetch`` gives at most so many rows of each domain, as ``score`` takes them. The higher share
    counts, as a column may be blank in the target, and an adapted model may not suit the source.
    """
    if not (places := spans(schema)):
        return []
    samples = fetch(min(max(10_000 // len(places), 8), 256))
    if not samples[0].is_floating_point() or samples[0].shape[1] < len(schema.columns):
        return [1 / len(places)] * len(places)  # They are bytes of texts, or have been projected.

    def said(rows: Tensor, shuffled: list[slice]) -> Tensor:
        others = rows[np.random.default_rng(0).permutation(len(rows))]
        copies = rows.repeat(len(shuffled), 1, 1)
        for copy, span in zip(copies, shuffled, strict=True):
            copy[:, span] = others[:, span]
        scores = score(copies.flatten(0, 1)).unflatten(0, (len(shuffled), -1))
        return scores.softmax(2) if schema.task == "classification" else scores

    shares = torch.zeros(len(places))
    for rows in samples:
        usual, step = said(rows, [slice(0)]), 1024 // len(rows)
        parts = (said(rows, places[n : n + step]) for n in range(0, len(places), step))
        changes = torch.cat([(x - usual).abs().nan_to_num().mean((1, 2)) for x in parts]) + 1e-9
        shares = shares.maximum((changes / changes.sum()).cpu())
    return (shares / shares.sum()).tolist()


def _centres(vectors: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Of the classes that have enough rows, or else of all rows."""
    enough = classes.sum(0) >= FEWEST_IN_CLASS
    weights = classes[:, enough] if enough.any() else np.ones((len(vectors), 1))
    return ((weights / weights.sum(0)).T @ vectors).astype(np.float32)
