"""Statistics of a column that give no single row's cell away.

Users share checkpoints and exports. So those hold no category or value that fewer than
``MIN_SHARED_ROWS`` rows have.
"""

from collections.abc import Sequence

import numpy as np

#: A category, a value or an aggregate is stored only if at least this many rows stand behind it.
MIN_SHARED_ROWS = 5
#: A grid's points are shifted by this fraction of its step. Any number that is not round would do,
#: as it keeps them off the values that people record.
_GRID_OFFSET = 3**-0.5


def shared_quantiles(values: np.ndarray, levels: Sequence[float]) -> list[float]:
    """Return quantiles of a column that are no single row's value.

    A quantile that enough rows share is returned as it is. Any other is replaced by a shared value
    next to it, or by a point among its neighbours. NaN is ignored, and a column with too few values
    has no quantiles.
    """
    sorted_values = np.sort(values[~np.isnan(values)]).astype(float)
    if len(sorted_values) < MIN_SHARED_ROWS:
        return []
    ranks = (np.asarray(levels) * (len(sorted_values) - 1)).astype(int)
    return [_shared_value_near(sorted_values, rank) for rank in ranks.tolist()]


def shared_median(values: np.ndarray) -> float:
    """Return a column's median as ``shared_quantiles`` gives it, or 0 if it has too few values."""
    quantiles = shared_quantiles(values, [0.5])
    if not quantiles:
        return 0.0
    return quantiles[0]


def lone_value_columns(rows: np.ndarray) -> np.ndarray:
    """Return whether each column has one value in all but a handful of the ``rows``.

    The mean and the deviation of such a column would tell what those few rows hold, so callers do
    not store them. A constant column does not count.
    """
    exceptions = (rows != np.median(rows, axis=0)).sum(axis=0)
    # In a tiny table, the exceptions must also be fewer than half of the rows.
    enough_exceptions = min(MIN_SHARED_ROWS, len(rows) / 2)
    return (exceptions > 0) & (exceptions < enough_exceptions)


def _shared_value_near(sorted_values: np.ndarray, rank: int) -> float:
    """Return a number close to ``sorted_values[rank]`` that is safe to store.

    A value is *shared* if ``MIN_SHARED_ROWS`` rows have it. The *neighbours* are that many sorted
    values around the rank.
    """
    start = np.clip(rank - MIN_SHARED_ROWS // 2, 0, len(sorted_values) - MIN_SHARED_ROWS)
    neighbours = sorted_values[start : start + MIN_SHARED_ROWS]

    first_ranks = np.searchsorted(sorted_values, neighbours, "left")
    counts = np.searchsorted(sorted_values, neighbours, "right") - first_ranks
    shared = neighbours[counts >= MIN_SHARED_ROWS]
    if len(shared):
        distances = np.abs(shared - sorted_values[rank])
        return float(shared[distances.argmin()])

    # An exact average could be solved for one of its terms, so take a point of a coarse grid.
    # The grid's step is a power of 2, and at most half of the neighbours' range. The range is not
    # 0, as equal neighbours would have been a shared value.
    lowest = neighbours[0]
    highest = neighbours[-1]
    grid_step = 2 ** np.floor(np.log2((highest - lowest) / 2))
    middle = (lowest + highest) / 2
    return float((np.floor(middle / grid_step) + _GRID_OFFSET) * grid_step)
