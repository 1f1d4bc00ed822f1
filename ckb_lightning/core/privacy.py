"""Statistics that give no row's cell away, for the files that users share.

Checkpoints and exports hold no category or value that fewer than ``FEWEST_SHARING`` rows have.
"""

from collections.abc import Sequence

import numpy as np

#: A category, a value or an aggregate is stored only if at least so many rows stand behind it.
FEWEST_SHARING = 5
#: Any number that is not round keeps a grid's points off the values that people record.
_GRID_OFFSET = 3**-0.5


def shared_quantiles(values: np.ndarray, levels: Sequence[float]) -> list[float]:
    """Return quantiles of a column that are no single row's value.

    A quantile that enough rows share is returned as it is. Any other is replaced by a shared value
    next to it, or by a point among its neighbours. NaN is ignored, and a column with too few values
    has no quantiles.
    """
    ordered = np.sort(values[~np.isnan(values)]).astype(float)
    if len(ordered) < FEWEST_SHARING:
        return []
    places = (np.asarray(levels) * (len(ordered) - 1)).astype(int)
    return [_shared_value_near(ordered, place) for place in places.tolist()]


def shared_median(values: np.ndarray) -> float:
    """Return a column's median as ``shared_quantiles`` gives it, or 0 if it has too few values."""
    quantiles = shared_quantiles(values, [0.5])
    return quantiles[0] if quantiles else 0.0


def lone_value_columns(rows: np.ndarray) -> np.ndarray:
    """Return whether each column of ``rows`` has one value in all but a handful of them.

    The mean and the deviation of such a column would tell what those few rows hold.
    """
    deviating = (rows != np.median(rows, axis=0)).sum(axis=0)
    too_few = min(FEWEST_SHARING, len(rows) / 2)
    return (deviating > 0) & (deviating < too_few)


def _shared_value_near(ordered: np.ndarray, place: int) -> float:
    start = np.clip(place - FEWEST_SHARING // 2, 0, len(ordered) - FEWEST_SHARING)
    neighbours = ordered[start : start + FEWEST_SHARING]
    counts = np.searchsorted(ordered, neighbours, "right") - np.searchsorted(ordered, neighbours)
    if len(shared := neighbours[counts >= FEWEST_SHARING]):
        return float(shared[np.abs(shared - ordered[place]).argmin()])

    # An exact average could be solved for one of its terms, so take a point of a coarse grid.
    lowest, highest = neighbours[0], neighbours[-1]
    step = 2 ** np.floor(np.log2((highest - lowest) / 2))
    middle = (lowest + highest) / 2
    return float((np.floor(middle / step) + _GRID_OFFSET) * step)
