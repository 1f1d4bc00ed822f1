"""Learning how to scale the source's columns and labels, and storing that in the model's schema.

The *source* is the labelled data, and the *schema* describes what the model takes and gives. An
*outlier* is a row that lies far from nearly all the others, as one with a code of -9999 does.

The main decision is whether vectors have *own units*, which means that each column has a unit of
its own, as in a table. Such columns are standardised one by one. Columns that share one unit, such
as pixels or a network's embeddings, keep their relative sizes, and at most get one common scale.

A file, a DataFrame and an array of the same plain numbers get the same scaling. The exception is a
model with the user's own *backbone*, or feature extractor: a table is then always standardised, and
an array is not. A *signal* is a row of shape (channels, time). A *spread* is a standard deviation.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch

from ckb_lightning.core.long_tails import find_log_scales, signed_log1p
from ckb_lightning.core.privacy import lone_value_columns, shared_median
from ckb_lightning.core.randomness import seeded_float32, seeded_torch
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import task_of_raw_labels
from ckb_lightning.labelling.problem import Problem
from ckb_lightning.labelling.several_sources import held_out_score
from ckb_lightning.readers import outliers
from ckb_lightning.readers.domain import ArrayRows, Domain
from ckb_lightning.readers.fields import column_fills, unscaled_column_mask

#: Rows of plain numbers that are wider than this are not standardised. Any vectors that are wider
#: are projected onto fewer axes before pseudo-labelling.
MAX_UNPROJECTED_WIDTH = 4096
#: Up to this width, uneven spreads are a sign of different units. Wider rows are mostly a network's
#: embeddings or word counts, whose spreads are uneven in one unit.
_MAX_NARROW_WIDTH = 100
#: Spreads are uneven if the largest is more than this many times the median one.
_UNEVEN_SPREAD_RATIO = 3
#: A column is far from zero if its mean exceeds this many typical spreads. That leaves bfloat16
#: about two bits for the column's changes, so the columns are standardised.
_FAR_FROM_ZERO = 50
#: Standardising helps clearly only if it removes this fraction of the held-out error.
_MIN_RELATIVE_GAIN = 0.15
#: Standardising helps clearly only if it also raises the held-out score by this much.
_MIN_ABSOLUTE_GAIN = 0.02
#: Vectors whose typical deviation is in this range are not rescaled. Batch norm copes with such a
#: size, with no harm from its own epsilon or from float16.
_HARMLESS_SCALES = (0.25, 64)
#: A column beside a text is scaled up by 1 plus this many times its correlation with the label.
_BOOST_BESIDE_TEXT = 8
#: A column's correlation with the label is put down to chance up to this many standard errors.
_CHANCE_STANDARD_ERRORS = 3

#: At most this many rows decide whether to standardise.
_MAX_DECIDING_ROWS = 2000
#: At most this many signals give each channel's mean and deviation.
_MAX_SIGNALS = 2000
#: At most this many cells give the means and deviations of vectors.
_MAX_CELLS = 2**25
#: At most this many rows give the *fills*, which are the values that stand in for missing cells.
_MAX_FILL_ROWS = 20_000

#: A column may be constant but for rounding if its range is within this fraction of its mean.
_ROUNDING_RANGE = 1e-6
#: A column within ``_ROUNDING_RANGE`` is constant if it has at most this many distinct values.
_MAX_ROUNDED_VALUES = 4


@dataclass
class Scaling:
    """How columns are brought to one scale. With no entries, they stay as they are.

    Attributes:
        mean: Each column's mean, after any logarithm.
        std: What each column is then divided by.
        log_scales: Each column's log scale s, by which x becomes sign(x) log(1 + |x| / s). A column
            with 0 stays linear, and the list is empty if they all do.
        ignored: The indices of the columns that become 0.
    """

    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    log_scales: list[float] = field(default_factory=list)
    ignored: list[int] = field(default_factory=list)


def learn_scaling(schema: Schema, source: Domain, held_out: np.ndarray, raw_arrays: bool) -> None:
    """Fill in the schema's scaling from the source.

    Standardisation learns from neither the held-out rows nor the outliers among vectors. The common
    scale and the fills do count the held-out rows.

    Signals, vectors in memory and the columns beside a text get a scaling, and so do the labels of
    a regression. Other inputs, such as images, get none here.

    Args:
        schema: The source's schema, so far without a scaling. It is changed in place.
        source: The labelled data. Its ``columns`` are empty unless it is a table.
        held_out: The indices of the validation rows.
        raw_arrays: Whether arrays go to the user's own backbone, which expects them as they are.
    """
    assert source.labels is not None
    train_indices = np.delete(np.arange(len(source)), held_out)
    if source.weights is not None:  # A row of weight 0 counts as absent.
        train_indices = train_indices[source.weights[train_indices] > 0]
    if not schema.task.is_classification:
        labels = source.labels[train_indices]
        weights = _weights(source, train_indices)
        schema.label_mean, schema.label_std = mean_and_std(labels, weights)
        # The median is stored, so it goes by the rows and not by their weights.
        schema.label_median = [shared_median(column) for column in labels.T]

    if source.rows.kind == "signals":
        _learn_for_signals(schema, source, train_indices)
    elif source.rows.kind == "texts" and source.columns:
        _learn_beside_texts(schema, source, train_indices)
    elif outliers.has_vectors_in_memory(source):
        _learn_for_vectors(schema, source, train_indices, raw_arrays)


def deciding_sample(indices: np.ndarray) -> np.ndarray:
    """Return a fixed random sample of these row indices, for ``has_own_units`` to judge by."""
    return np.random.default_rng(0).permutation(indices)[:_MAX_DECIDING_ROWS]


def has_own_units(rows: np.ndarray, labels: np.ndarray, are_embeddings: bool = False) -> bool:
    """Return whether plain columns of numbers should be standardised one by one.

    That suits a table, and harms pixels, spectra and a network's embeddings, which share one unit.
    Where the sizes of the columns do not settle it, a linear model does: it learns half of the rows
    with and without standardising, and is scored on the other half.

    Args:
        rows: A sample of the source, (n, width).
        labels: The sample's classes (n,), or values (n, k).
        are_embeddings: Whether the columns are known to be a network's embeddings. Only the linear
            model decides then.
    """
    width = rows.shape[1]
    if width > MAX_UNPROJECTED_WIDTH:
        return False
    spreads = rows.std(0, dtype=float)
    if not spreads.any():
        return False

    # This is the median, but the lower of the two middle spreads and not their mean. Of only two
    # columns, the larger could never be three times their mean.
    typical_spread = np.quantile(spreads[spreads > 0], 0.5, method="lower")
    if not are_embeddings:
        has_uneven_spreads = spreads.max() > _UNEVEN_SPREAD_RATIO * typical_spread
        if has_uneven_spreads and width <= _MAX_NARROW_WIDTH:
            return True
        largest_mean = np.abs(rows.mean(0)).max()
        if largest_mean > _FAR_FROM_ZERO * typical_spread:
            return True
    return _standardising_helps(rows, labels)


def fit_standardisation(
    rows: np.ndarray, log_scales: list[float] | None = None, weights: np.ndarray | None = None
) -> Scaling:
    """Return the scaling that gives each column of ``rows`` the mean 0 and the deviation 1.

    A column with one value in all but a handful of rows is ignored instead, as its mean and
    deviation would tell anyone who has the checkpoint what those few rows hold.

    Args:
        rows: The numbers to learn from, (n, width).
        log_scales: Each column's log scale, as in ``Scaling``. With None, they are found from
            ``rows``.
        weights: How much each row counts in the mean and the deviation, (n,), or None.
    """
    if log_scales is None:
        log_scales = _find_log_scales(rows)
    rows = signed_log1p(rows, np.array(log_scales))  # Columns with no log scale stay as they are.
    mean, std = mean_and_std(rows, weights)

    ignored = np.flatnonzero(lone_value_columns(rows)).tolist()
    for column in ignored:
        mean[column] = 0.0
        std[column] = 1.0
    return Scaling(mean, std, log_scales, ignored)


def mean_and_std(
    values: np.ndarray, weights: np.ndarray | None = None
) -> tuple[list[float], list[float]]:
    """Return each column's mean and deviation. A constant column gets the deviation 1."""
    if weights is None:
        mean = values.mean(0, dtype=float)
        std = values.std(0, dtype=float)
    else:
        mean = np.average(values, axis=0, weights=weights)
        std = np.sqrt(np.average(np.square(values - mean), axis=0, weights=weights))

    # A column that varies only by rounding counts as constant, or that noise would be blown up.
    ranges = values.max(0) - values.min(0)
    rounding_ranges = np.maximum(_ROUNDING_RANGE * np.abs(mean), 1e-12)
    for column in np.flatnonzero(ranges <= rounding_ranges):
        n_distinct = len(np.unique(values[:, column]))
        if n_distinct <= _MAX_ROUNDED_VALUES:
            std[column] = 1
    return mean.tolist(), std.tolist()


def _weights(source: Domain, indices: np.ndarray) -> np.ndarray | None:
    if source.weights is None:
        return None
    return source.weights[indices]


def _learn_for_signals(schema: Schema, source: Domain, train_indices: np.ndarray) -> None:
    """Standardise each channel, over all rows and all times."""
    signals = source.rows.take(_evenly_spaced(train_indices, _MAX_SIGNALS))
    time_steps = signals.transpose(1, 2).flatten(0, 1)  # (rows × time, channels)
    schema.mean, schema.std = mean_and_std(time_steps.numpy())


def _learn_beside_texts(schema: Schema, source: Domain, train_indices: np.ndarray) -> None:
    """Standardise the table columns that come with a text.

    Those that correlate with the label are then enlarged, so that the text's wide embedding does
    not drown them.
    """
    assert source.labels is not None
    columns = source.rows.encoded_columns()[train_indices]  # They are numbers, without the text.
    schema.own_units = True
    _store(schema, fit_standardisation(columns))

    columns = signed_log1p(columns, np.array(schema.log_scales))
    boosts = 1 + _BOOST_BESIDE_TEXT * _label_correlations(columns, source.labels[train_indices])
    # The columns will be divided by ``std``, so a smaller one enlarges them.
    schema.std = (schema.std / boosts).tolist()


def _learn_for_vectors(
    schema: Schema, source: Domain, train_indices: np.ndarray, raw_arrays: bool
) -> None:
    """Decide whether the columns have their own units, and learn the scaling that suits them."""
    assert source.labels is not None
    width = source.rows.shape[0]
    is_table = bool(source.columns)
    # A user's own dataset of vectors has the kind "tensors", and is never standardised.
    may_standardise = (
        source.rows.kind == "vectors" and not raw_arrays and width <= MAX_UNPROJECTED_WIDTH
    )

    # ``is_encoded`` is true of a table with categories, dates or gaps. Such a table has own units,
    # as has any table that goes to the user's own backbone. Plain numbers go by their values.
    if schema.is_encoded or (is_table and raw_arrays):
        schema.own_units = True
    elif may_standardise:
        sample = deciding_sample(train_indices)
        schema.own_units = has_own_units(source.rows.take(sample).numpy(), source.labels[sample])

    # A table got its fills when it was read. A dense array (``ArrayRows``) gets them here, for the
    # missing cells of later data. Each fill is about its column's median.
    if isinstance(source.rows, ArrayRows) and not is_table and not raw_arrays:
        sample = _evenly_spaced(np.arange(len(source)), _MAX_FILL_ROWS)
        schema.fills = column_fills(source.rows.array[sample])

    max_rows = max(_MAX_CELLS // width, 1)
    train_indices = _evenly_spaced(train_indices, max_rows)
    if schema.own_units:
        _learn_column_scales(schema, source, train_indices)
        return

    _learn_common_scale(schema, source)
    if may_standardise and width <= _MAX_NARROW_WIDTH:
        # As in ``fit_standardisation``, ignore a column with one value in all but a few rows.
        is_lone_value = lone_value_columns(source.rows.take(train_indices).numpy())
        schema.ignored = np.flatnonzero(is_lone_value).tolist()
    # The model reads only ``scale``. A table's ``mean`` and ``std`` say the same thing by column,
    # for users who scale the rows themselves for a module of their own.
    if is_table:
        schema.mean = [0.0] * width
        schema.std = [schema.scale] * width


def _learn_column_scales(schema: Schema, source: Domain, train_indices: np.ndarray) -> None:
    """Standardise each column, without the rows that are outliers."""
    # ``find_outliers`` reads the log scales from the schema, to judge rows after the logarithm. It
    # returns a dict whose keys are the outliers' indices.
    schema.log_scales = _find_log_scales(source.rows.take(train_indices).numpy())
    outlier_indices = list(outliers.find_outliers(source, schema, is_source=True))

    inlier_indices = train_indices[~np.isin(train_indices, outlier_indices)]
    inliers = source.rows.take(inlier_indices).numpy()
    weights = _weights(source, inlier_indices)
    _store(schema, fit_standardisation(inliers, schema.log_scales, weights))


def _learn_common_scale(schema: Schema, source: Domain) -> None:
    """Store the columns' typical deviation as their scale, unless that size is harmless."""
    outlier_indices = list(outliers.find_outliers(source, schema, is_source=True))
    inliers = outliers.evenly_spaced_rows(source, schema, without=outlier_indices)
    mean_variance = inliers.var(0, dtype=np.float64).mean()
    scale = float(np.sqrt(mean_variance))

    min_scale, max_scale = _HARMLESS_SCALES
    if scale > 0 and not min_scale <= scale <= max_scale:
        schema.scale = scale


def _store(schema: Schema, scaling: Scaling) -> None:
    """Put a scaling into the schema.

    Of a table's columns, only numbers and dates' counts of days are divided by their deviation. The
    others, which ``unscaled_column_mask`` marks, lie within ±1 already. Dividing would blow up the
    one-hot column of a rare category.
    """
    schema.mean = scaling.mean
    schema.std = scaling.std
    if schema.columns:
        schema.std = np.where(unscaled_column_mask(schema.fields), 1, scaling.std).tolist()
    schema.log_scales = scaling.log_scales
    schema.ignored = scaling.ignored


def _find_log_scales(rows: np.ndarray) -> list[float]:
    """Return each column's log scale, or an empty list if no column has a long tail."""
    scales = find_log_scales(rows)
    if not scales.any():
        return []
    return scales.tolist()


def _standardising_helps(rows: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether a linear model of half the rows predicts the rest clearly better if scaled."""
    task = task_of_raw_labels(labels)  # It goes by shape: (n,) are classes, and (n, k) are values.
    dense_labels = _as_dense_labels(labels)
    if not task.is_classification:
        dense_labels = dense_labels - dense_labels.mean(0)
    label_tensor = torch.tensor(dense_labels, dtype=torch.float32)

    def score(inputs: np.ndarray) -> float | None:
        """Return the held-out correlation, or None if the rows are few or the labels all equal."""
        vectors = torch.tensor(inputs)
        # ``scaled`` divides all columns by one number, so their relative sizes stay. It needs a
        # target, which ``held_out_score`` does not look at.
        problem = Problem.scaled(source=vectors, labels=label_tensor, target=vectors)
        with seeded_torch(0):  # Both scores get the same split.
            return held_out_score(problem, task)

    # The scores are found in float32, whatever precision or inference mode a Trainer has set.
    with seeded_float32(0):
        raw_score = score(rows)
        _, std = mean_and_std(rows)
        standardised_score = score(rows / np.array(std))
    if raw_score is None or standardised_score is None:
        return False

    raw_error = 1 - raw_score
    min_gain = max(_MIN_RELATIVE_GAIN * raw_error, _MIN_ABSOLUTE_GAIN)
    return standardised_score - raw_score > min_gain


def _label_correlations(columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each column's strongest correlation with a class or a value, less that of chance."""
    n_rows = len(labels)
    correlations = _z_scores(columns).T @ _z_scores(_as_dense_labels(labels)) / n_rows
    strongest = np.abs(correlations).max(1)
    by_chance = _CHANCE_STANDARD_ERRORS / n_rows**0.5
    return np.maximum(strongest - by_chance, 0)


def _z_scores(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / np.maximum(values.std(0), 1e-12)


def _as_dense_labels(labels: np.ndarray) -> np.ndarray:
    """Return classes (n,) as one-hot columns, and values (n, k) as they are."""
    if task_of_raw_labels(labels).is_classification:
        return pd.get_dummies(labels).to_numpy(float)
    return labels


def _evenly_spaced(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most ``max_count`` of the indices, at even steps."""
    step = math.ceil(len(indices) / max_count)
    return indices[::step]
