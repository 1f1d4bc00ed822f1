"""Columns with a long upper tail, such as amounts of money, which a network reads as logarithms.

Such a column has a *log scale* s, and its value x becomes sign(x) log(1 + |x| / s). That is nearly
linear below s, and logarithmic above it. Any other column has a log scale of 0, and stays as it is.
"""

import numpy as np

from ckb_lightning.core.privacy import shared_quantiles

#: A tail is long if the 98th percentile is over this many interquartile ranges above the median.
_LONG_TAIL = 5
#: The quantiles of a column's positive values that are looked at. The first becomes its log scale.
_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.98)
#: With fewer positive values, the 98th percentile would be that of a single row.
_MIN_POSITIVE_VALUES = 50
#: A longer table is thinned evenly to at most this many rows.
_MAX_ROWS = 20_000


def find_log_scales(rows: np.ndarray) -> np.ndarray:
    """Return the log scale of each column of ``rows``, (n, width)."""
    sample = rows[:: len(rows) // _MAX_ROWS + 1]
    return np.array([_log_scale(column) for column in sample.T], dtype=float)


def _log_scale(column: np.ndarray) -> float:
    """Return a column's log scale, or 0 unless it has a long tail and no negative value."""
    positive = column[column > 0]
    is_amount = len(positive) >= _MIN_POSITIVE_VALUES and column.min() >= 0
    if not is_amount:
        return 0.0

    # The scale is stored in checkpoints, so it must not be any single row's value. Where few rows
    # share a quantile, ``shared_quantiles`` gives a number close to it instead.
    small, lower_quartile, median, upper_quartile, large = shared_quantiles(positive, _QUANTILES)
    interquartile_range = upper_quartile - lower_quartile
    if interquartile_range > 0 and large - median > _LONG_TAIL * interquartile_range:
        return small
    return 0.0


def signed_log1p(rows: np.ndarray, log_scales: np.ndarray) -> np.ndarray:
    """Return the rows with the logarithm taken in each column whose log scale is not 0."""
    columns = np.flatnonzero(log_scales)
    if not len(columns):
        return rows
    # This copies the caller's rows, as float32 or as a wider float if their dtype needs one.
    rows = rows.astype(np.result_type(rows, np.float32))
    values = rows[:, columns]
    rows[:, columns] = np.sign(values) * np.log1p(np.abs(values) / log_scales[columns])
    return rows
