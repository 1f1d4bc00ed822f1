"""Learning how to scale the source's columns and labels.

The result depends on the numbers alone. A file, a DataFrame and an array of the same numbers get
the same scaling.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch

from ckb_lightning.core.privacy import lone_value_columns
from ckb_lightning.core.randomness import plain_float32, seeded_torch
from ckb_lightning.core.robust import log_scales, signed_log1p
from ckb_lightning.core.schema import Schema
from ckb_lightning.labelling.problem import Problem
from ckb_lightning.labelling.several_sources import held_out_score
from ckb_lightning.readers import outliers
from ckb_lightning.readers.domain import ArrayRows, Domain
from ckb_lightning.readers.fields import column_fills, unscaled

#: Wider rows are never standardised, and the recommended method projects them first.
MOST_COLUMNS = 4096
#: Up to this width, uneven spreads are a sign of different units. Wider rows are mostly a network's
#: features or word counts, whose spreads are uneven in one unit.
_NARROW = 100
#: Spreads are uneven if the largest is this many times the median one.
_UNEVEN_SPREADS = 3
#: A mean of so many typical spreads leaves bfloat16 about two bits for a column's changes.
_FAR_FROM_ZERO = 50
#: Standardising helps clearly if it removes this share of the held-out error, and this much of it.
_CLEAR_SHARE, _CLEAR_GAIN = 0.15, 0.02
#: Batch norm undoes any common scale in this range, where its epsilon and float16 do no harm.
_HARMLESS_SCALES = 0.25, 64
#: A column beside a text is scaled up by 1 plus this many times its correlation with the label.
_BOOST_BESIDE_TEXT = 8
#: So many rows decide whether to standardise, and so many cells give the means and the spreads.
_DECIDING_ROWS, _MOST_CELLS = 2000, 2**25


@dataclass
class Scaling:
    """How columns are brought to one scale. With no entries, they stay as they are.

    Attributes:
        mean: Each column's mean, after any logarithm.
        std: What each column is then divided by.
        knees: For each column, the size from which it is read as a logarithm, or 0.
        ignored: The places of the columns that become 0.
    """

    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    knees: list[float] = field(default_factory=list)
    ignored: list[int] = field(default_factory=list)


def learn_scaling(schema: Schema, source: Domain, held_out: np.ndarray, raw_arrays: bool) -> None:
    """Fill in the ``schema``'s scaling, from the source's rows that are not held out or wild.

    Args:
        schema: That of the source, so far without scaling.
        source: The labelled domain.
        held_out: The indices of the rows to learn nothing from.
        raw_arrays: Whether arrays go to the user's own backbone, which expects them as they are.
    """
    assert source.labels is not None
    kept = np.delete(np.arange(len(source)), held_out)
    if not schema.task.is_classification:
        schema.label_mean, schema.label_std = moments(source.labels[kept])
    if source.rows.kind == "signals":
        windows = source.rows.take(_spaced(kept, _DECIDING_ROWS))
        schema.mean, schema.std = moments(windows.transpose(1, 2).flatten(0, 1).numpy())
    elif source.rows.kind == "texts" and source.columns:
        _learn_beside_texts(schema, source, kept)
    elif outliers.in_memory_vectors(source):
        _learn_for_vectors(schema, source, kept, raw_arrays)


def deciding_sample(rows: np.ndarray) -> np.ndarray:
    """Return those of some rows' indices by which ``has_own_units`` is to judge."""
    return np.random.default_rng(0).permutation(rows)[:_DECIDING_ROWS]


def has_own_units(rows: np.ndarray, labels: np.ndarray, are_embeddings: bool = False) -> bool:
    """Return whether plain columns of numbers should be standardised one by one.

    That suits a table, and harms pixels, spectra and a network's features, which share one unit.
    Where the sizes of the columns do not settle it, cross-validation on the source does.

    Args:
        rows: A sample of the source, (n, width).
        labels: Their classes (n,), or values (n, k).
        are_embeddings: Whether the columns are known to be a network's features.
    """
    if rows.shape[1] > MOST_COLUMNS:
        return False
    spreads = rows.std(0, dtype=float)
    if not spreads.any():
        return False
    typical_spread = np.quantile(spreads[spreads > 0], 0.5, method="lower")
    is_narrow = rows.shape[1] <= _NARROW and not are_embeddings
    if is_narrow and spreads.max() > _UNEVEN_SPREADS * typical_spread:
        return True
    if not are_embeddings and np.abs(rows.mean(0)).max() > _FAR_FROM_ZERO * typical_spread:
        return True
    return _standardising_helps(rows, labels)


def standardise(rows: np.ndarray, knees: list[float] | None = None) -> Scaling:
    """Return the scaling that gives each column of ``rows`` the mean 0 and the deviation 1."""
    if knees is None:
        knees = _knees(rows)
    rows = signed_log1p(rows, np.array(knees))
    mean, std = moments(rows)
    lone = np.flatnonzero(lone_value_columns(rows)).tolist()
    for place in lone:
        mean[place], std[place] = 0.0, 1.0
    return Scaling(mean, std, knees, lone)


def moments(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Return each column's mean and deviation. A constant column gets the deviation 1."""
    mean = values.mean(0, dtype=float)
    spread = values.std(0, dtype=float)
    extent = values.max(0) - values.min(0)
    for column in np.flatnonzero(extent <= np.maximum(1e-6 * np.abs(mean), 1e-12)):
        differs_only_by_rounding = len(np.unique(values[:, column])) <= 4
        if differs_only_by_rounding:
            spread[column] = 1
    return mean.tolist(), spread.tolist()


def _learn_for_vectors(schema: Schema, source: Domain, kept: np.ndarray, raw_arrays: bool) -> None:
    assert source.labels is not None
    width = source.rows.shape[0]
    is_encoded_here = source.rows.kind == "vectors" and not raw_arrays and width <= MOST_COLUMNS
    if schema.is_encoded or (source.columns and raw_arrays):
        schema.own_units = True
    elif is_encoded_here:
        sample = deciding_sample(kept)
        schema.own_units = has_own_units(source.rows.take(sample).numpy(), source.labels[sample])
    if isinstance(source.rows, ArrayRows) and not source.columns and not raw_arrays:
        schema.fills = column_fills(source.rows.array[_spaced(np.arange(len(source)), 20_000)])

    kept = _spaced(kept, max(_MOST_CELLS // width, 1))
    if schema.own_units:
        schema.knees = _knees(source.rows.take(kept).numpy())
    wild_rows = list(outliers.wild_rows(source, schema, is_source=True))
    if schema.own_units:
        tame = source.rows.take(kept[~np.isin(kept, wild_rows)]).numpy()
        _store(schema, standardise(tame, schema.knees))
        return

    sample_rows = outliers.sample(source, schema, wild_rows)
    scale = float(np.sqrt(sample_rows.var(0, dtype=np.float64).mean()))
    if scale > 0 and not _HARMLESS_SCALES[0] <= scale <= _HARMLESS_SCALES[1]:
        schema.scale = scale
    if is_encoded_here and width <= _NARROW:
        lone = lone_value_columns(source.rows.take(kept).numpy())
        schema.ignored = np.flatnonzero(lone).tolist()
    if source.columns:  # Users who feed their own module read a table's scaling from these two.
        schema.mean, schema.std = [0.0] * width, [schema.scale] * width


def _learn_beside_texts(schema: Schema, source: Domain, kept: np.ndarray) -> None:
    """Standardise the columns, and boost telling ones so that the text does not drown them."""
    assert source.labels is not None
    columns = source.rows.numbers()[kept]
    schema.own_units = True
    _store(schema, standardise(columns))
    relevance = _relevance(signed_log1p(columns, np.array(schema.knees)), source.labels[kept])
    schema.std = (schema.std / (1 + _BOOST_BESIDE_TEXT * relevance)).tolist()


def _store(schema: Schema, scaling: Scaling) -> None:
    """Put a scaling into the schema. One-hot columns and the like keep their size."""
    if schema.columns:
        scaling.std = np.where(unscaled(schema.fields), 1, scaling.std).tolist()
    schema.mean, schema.std = scaling.mean, scaling.std
    schema.knees, schema.ignored = scaling.knees, scaling.ignored


def _knees(rows: np.ndarray) -> list[float]:
    knees = log_scales(rows)
    return knees.tolist() if knees.any() else []


def _standardising_helps(rows: np.ndarray, labels: np.ndarray) -> bool:
    is_classification = labels.ndim == 1
    answers = _as_columns(labels)
    if not is_classification:
        answers = answers - answers.mean(0)
    answers_tensor = torch.tensor(answers, dtype=torch.float32)

    def score(inputs: np.ndarray) -> float | None:
        vectors = torch.tensor(inputs)
        problem = Problem.scaled(vectors, answers_tensor, vectors)
        with seeded_torch(0):
            return held_out_score(problem, is_classification)

    with plain_float32(0):
        plain = score(rows)
        standardised = score(rows / np.array(moments(rows)[1]))
    if plain is None or standardised is None:
        return False
    return standardised - plain > max(_CLEAR_SHARE * (1 - plain), _CLEAR_GAIN)


def _relevance(columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each column's strongest correlation with a class or a value, less that of chance."""

    def z_scores(values: np.ndarray) -> np.ndarray:
        return (values - values.mean(0)) / np.maximum(values.std(0), 1e-12)

    correlations = z_scores(columns).T @ z_scores(_as_columns(labels)) / len(labels)
    chance = 3 / len(labels) ** 0.5
    return np.maximum(np.abs(correlations).max(1) - chance, 0)


def _as_columns(labels: np.ndarray) -> np.ndarray:
    """Return classes (n,) as one-hot columns, and values (n, k) as they are."""
    if labels.ndim == 1:
        return pd.get_dummies(labels).to_numpy(float)
    return labels


def _spaced(indices: np.ndarray, most: int) -> np.ndarray:
    """Return at most so many of the indices, at even steps."""
    return indices[:: -(-len(indices) // most)]
