"""Counts of the cells that lie far outside what their column held at the fit.

Quantiles show that a column has moved, but not that a part of it has become absurd. So later cells
are also compared with the mean and the spread that the fit's *reference* holds. A cell is *wild* if
it lies very many standard deviations out, and *coded* if it is also a usual code for a gap, such as
-9999. It is *resized* if its size alone is far from the usual, as it would be in another unit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.reference import Moments, Profile
from ckb_lightning.readers.numbers import USUAL_CODES

#: Only a column with at least this many distinct quantiles has a scale to judge cells by.
_MIN_EDGES = 2
#: A wild cell lies this many standard deviations from the mean. By Chebyshev's inequality, at most
#: one in the square of this did at the fit.
_WILD_DEVIATIONS = 20
#: Wild cells count only if so many would occur with at most this probability.
_MAX_WILD_CHANCE = 1e-4
#: If over this fraction of a column is wild, the column has moved as a whole.
_MAX_WILD_FRACTION = 0.5
#: Coded cells count once there are this many for each row, in all the columns together.
_MIN_CODES_PER_ROW = 0.01

#: A resized cell's logarithm lies this many of the logarithms' deviations from their mean.
_RESIZED_DEVIATIONS = 3
#: Its size also differs from the usual by more than this factor.
_MIN_RESIZING = 2
#: A part in other units is between these fractions of its column. Chebyshev's inequality allows
#: 11% by nature. A larger part counts as the whole column.
_PART_FRACTIONS = (0.15, 0.85)
#: The *shoulder* of a column lies from this fraction of the way to its resized cells.
_SHOULDER_START = 2 / 3
#: A part in other units lies apart, so its shoulder has at most this many cells for each of its.
_MAX_SHOULDER_RATIO = 1 / 3

#: The places of the smaller, the usual and the larger cells in the counts by size.
_SMALLER, _USUAL, _LARGER = range(3)


class ResizedPart(NamedTuple):
    """The cells of a column that seem to be in another unit than the rest.

    Attributes:
        fraction: Their share of all the rows.
        factor: Their geometric mean, divided by that of the column at the fit.
    """

    fraction: float
    factor: float


class FarCells:
    """Counts the wild, coded and resized cells of some later rows, a piece at a time.

    Args:
        columns: The watched columns. Only inputs of numbers are judged.
        old: The profile of the fit's target.
    """

    def __init__(self, columns: Sequence[Column], old: Profile) -> None:
        is_judged = [c.role == "input" and len(c.edges) >= _MIN_EDGES for c in columns]
        self._mean, self._std = _centre_and_scale(old.value_moments, is_judged)
        self._log_mean, self._log_std = _centre_and_scale(old.log_moments, is_judged)
        self._n_old_rows = old.n_rows

        self._n_rows = 0
        self._wild = np.zeros(len(columns))
        self._coded = np.zeros(len(columns))
        # For the smaller, the usual and the larger cells: their number, and the sum of the
        # logarithms of their sizes relative to the usual size. Each is (3, columns).
        self._counts_by_size = np.zeros((3, len(columns)))
        self._logs_by_size = np.zeros((3, len(columns)))
        self._shoulders = np.zeros((3, len(columns)))  # The middle entries stay 0.

    def add(self, values: np.ndarray) -> None:
        """Count the watched numbers of n rows, (n, columns). NaN is never far."""
        self._n_rows += len(values)
        is_wild = np.abs(values - self._mean) > _WILD_DEVIATIONS * self._std
        self._wild += is_wild.sum(0)
        self._coded += (is_wild & np.isin(values, USUAL_CODES)).sum(0)

        logs = np.log(np.abs(np.where(values == 0, np.nan, values))) - self._log_mean
        reach = np.maximum(_RESIZED_DEVIATIONS * self._log_std, np.log(_MIN_RESIZING))
        has_size = np.array([logs < -reach, np.abs(logs) <= reach, logs > reach])
        self._counts_by_size += has_size.sum(1)
        self._logs_by_size += np.where(has_size, logs, 0).sum(1)
        is_shoulder = has_size[_USUAL] & (np.abs(logs) > _SHOULDER_START * reach)
        self._shoulders[_SMALLER] += (is_shoulder & (logs < 0)).sum(0)
        self._shoulders[_LARGER] += (is_shoulder & (logs > 0)).sum(0)

    def coded_fractions(self) -> np.ndarray:
        """Return the fraction of each column that is coded, or all 0 if such cells are too few."""
        fractions = self._coded / max(self._n_rows, 1)
        if fractions.sum() < _MIN_CODES_PER_ROW:
            return np.zeros_like(fractions)
        return fractions

    def wild_fractions(self) -> np.ndarray:
        """Return the fraction of each column that is wild, or 0 if that may be its natural tail."""
        # A new cell also lies beyond all the old ones by chance, once in as many rows as they were.
        natural_rate = _WILD_DEVIATIONS**-2 + 1 / self._n_old_rows
        chance = binom.sf(self._wild - 1, self._n_rows, natural_rate)
        fractions = self._wild / max(self._n_rows, 1)
        is_damage = (chance < _MAX_WILD_CHANCE) & (fractions <= _MAX_WILD_FRACTION)
        return np.maximum(fractions * is_damage, self.coded_fractions())

    def resized_part(self, index: int) -> ResizedPart | None:
        """Return the part of a column that has another size, if the rest is as it was."""
        counts = self._counts_by_size[:, index]
        logs = self._logs_by_size[:, index]
        side = _SMALLER if counts[_SMALLER] > counts[_LARGER] else _LARGER
        lowest, highest = _PART_FRACTIONS
        if not lowest * counts.sum() < counts[side] < highest * counts.sum():
            return None

        if self._shoulders[side, index] > _MAX_SHOULDER_RATIO * counts[side]:  # It is a tail.
            return None
        # A column that has moved as a whole has far cells too, but then so have its others moved.
        mean_of_rest = (logs.sum() - logs[side]) / (counts.sum() - counts[side])
        if abs(mean_of_rest) > self._log_std[index]:
            return None
        return ResizedPart(counts[side] / self._n_rows, float(np.exp(logs[side] / counts[side])))


def _centre_and_scale(moments: Moments, is_judged: list[bool]) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation, or NaN if it is constant or is not to be judged."""
    mean, std = moments.mean_and_std()
    return mean, np.where(np.array(is_judged) & (std > 0), std, np.nan)
