"""How far some rows resemble each other by belonging together, as one customer's orders do.

A mean over related rows is less certain than their number suggests, and a test that ignored this
would raise false alarms. The *design effect* is how many such rows tell as much as one independent
row. If the user has named the groups, it is measured on them. Otherwise there are three signs:

- Rows resemble those that share their cell in a *spare* column, which the model does not go by.
- Rows resemble those next to them in the file.
- Each row has a few *relatives*, which lie clearly nearer to it than any others.

A ``Column`` is one watched number of a row, and its *events* are yes-or-no questions about it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy.fft import irfft, rfft
from scipy.sparse import csr_array

from ckb_lightning.core.groups import mean_group_size
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.labelling.related_rows import similarities_within
from ckb_lightning.readers.domain import Domain

#: A sample has at most this many rows.
_MAX_SAMPLE_ROWS = 2000
#: A sample of wide rows has about this many cells, but never under ``_MIN_SAMPLE_ROWS`` rows.
_SAMPLE_CELLS = 2**17
_MIN_SAMPLE_ROWS = 200
#: Multiples of this number, modulo 1, are spread evenly. They stand in for random draws.
_GOLDEN_RATIO = (1 + 5**0.5) / 2

#: A few named groups cannot show how alike their rows are. So this many more are imagined, whose
#: rows are all alike.
_IMAGINED_GROUPS = 2
#: Fewer rows than this are not searched for unnamed groups.
_MIN_ROWS_TO_SEARCH = 40
#: A sign of unnamed groups counts if it exceeds chance by this many standard errors.
_MIN_Z_SCORE = 3.5
#: At most this many spare columns are tried as the name of a group.
_MAX_SPARE_COLUMNS = 20
#: A spare column names groups if they give a quarter of the inputs a design effect above this.
_MIN_SPARE_EFFECT = 1.5
#: A class with fewer rows has no mean worth taking out.
_MIN_CLASS_ROWS = 5
#: Rows that lie up to this far apart in the file may be related by that.
_MAX_LAG = 50
#: Relatives are sought only if at most this fraction of the rows would be copies by chance.
_MAX_CHANCE_COPIES = 0.1
#: This many rows, the *probes*, are searched for relatives.
_PROBES = 200
#: A probe may have up to this many relatives.
_MAX_RELATIVES = 24
#: Fewer clusters than this are more likely kinds of rows than groups of them.
_MIN_GROUPS = 8
#: The spacing at the edge of a group is at least this many times that among strangers.
_MIN_SPACING_RATIO = 1.2


class Grouping(NamedTuple):
    """What some n rows have beside their inputs that may say which of them belong together.

    Attributes:
        groups: Each row's group, (n,), if the user named any.
        spare_columns: The cells of a table's spare columns, if it has any.
    """

    groups: np.ndarray | None = None
    spare_columns: pd.DataFrame | None = None

    @classmethod
    def of_rows(cls, domain: Domain, rows: np.ndarray) -> Self:
        """Return the grouping of a domain's rows at these indices."""
        if domain.groups is not None:
            return cls(groups=domain.groups[rows])
        if domain.spare_columns is not None:
            return cls(spare_columns=domain.spare_columns.iloc[rows, :_MAX_SPARE_COLUMNS])
        return cls()


class RowSample:
    """A bounded sample of some rows' watched numbers, from which their relatedness is measured.

    Rows with named groups are sampled evenly. Of other rows the first are kept, as a file's order
    is one of the signs of unnamed groups.

    Args:
        columns: The watched columns.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        affordable_rows = _SAMPLE_CELLS // max(len(columns), 1)
        self._max_rows = min(max(affordable_rows, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        self._n_seen = 0
        self._values = np.empty((0, len(columns)))
        self._groups = np.empty(0, object)
        self._priorities = np.empty(0)
        self._spare_cells: list[pd.DataFrame] = []

    def add(self, values: np.ndarray, grouping: Grouping) -> None:
        """Offer the sample some rows' watched numbers, (n, columns)."""
        priorities = self._n_seen + np.arange(len(values), dtype=float)
        if grouping.groups is not None:
            priorities = priorities * _GOLDEN_RATIO % 1
        elif grouping.spare_columns is not None and self._n_seen < self._max_rows:
            self._spare_cells.append(grouping.spare_columns.head(self._max_rows - self._n_seen))
        self._n_seen += len(values)

        priorities = np.concatenate([self._priorities, priorities])
        kept = np.argsort(priorities, kind="stable")[: self._max_rows]
        self._priorities = priorities[kept]
        self._values = np.concatenate([self._values, values])[kept]
        if grouping.groups is not None:
            self._groups = np.concatenate([self._groups, grouping.groups])[kept]

    def relatedness(self) -> np.ndarray:
        """Return the mean correlation between two of the rows, for each column.

        It is 0 for independent rows. The variance of a mean over n rows is that of one row, times
        ``1 / n + relatedness``.
        """
        columns, values = self._columns, self._values
        if len(self._groups):
            effects = _effects_of_groups(columns, values, self._groups)
        elif len(values) >= _MIN_ROWS_TO_SEARCH:
            spare_columns = pd.concat(self._spare_cells or [pd.DataFrame()])
            effects = _effects_of_unnamed_groups(columns, values, spare_columns)
        else:
            return np.zeros(len(columns))
        return (effects - 1) / len(values)


def _effects_of_groups(
    columns: Sequence[Column], values: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return each column's design effect, which errs on the high side if the groups are few."""
    largest_effect = mean_group_size(groups)  # That of groups whose rows are all alike.
    imagined_share = _IMAGINED_GROUPS / (len(pd.unique(groups)) - 1 + _IMAGINED_GROUPS)
    effects = _variance_ratios(columns, values, groups) + imagined_share * largest_effect
    return np.nan_to_num(effects, nan=largest_effect).clip(1, largest_effect)


def _variance_ratios(
    columns: Sequence[Column], values: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return each column's variance between groups over that between rows (Kish, 1965).

    It is NaN for a constant column.
    """
    codes, _ = pd.factorize(groups, use_na_sentinel=False)
    membership = csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))

    ratios = np.full(len(columns), np.nan)
    for index, column in enumerate(columns):
        events = column.events(values[:, index])
        deviations = events - events.mean(0)
        if deviations.any():
            ratios[index] = np.square(membership @ deviations).sum() / np.square(deviations).sum()
    return ratios


def _effects_of_unnamed_groups(
    columns: Sequence[Column], values: np.ndarray, spare_columns: pd.DataFrame
) -> np.ndarray:
    """Return each column's design effect, by the strongest of the signs of groups.

    Only the inputs are searched. An embedding has clusters by nature, such as topics or scenes.
    """
    inputs = [column for column in columns if column.role == "input"]  # They come first.
    if not inputs:
        return np.ones(len(columns))
    cells = values[:, : len(inputs)]

    # The rows of a class are alike too, and often lie together. That is no relatedness, so each
    # class's mean is taken out.
    classes = np.zeros(len(values))
    if columns[-1].role == "prediction" and columns[-1].categories:
        classes = values[:, -1]
    is_quantity = [not column.categories for column in inputs]
    residuals = np.where(is_quantity, _without_class_means(cells, classes), cells)

    effects = np.maximum(_effects_of_order(inputs, cells, classes), 1 + _count_relatives(residuals))
    for _, spare_cells in spare_columns.items():
        effects = np.maximum(effects, _effects_of_spare_column(inputs, cells, spare_cells))
    # The other columns follow from all the inputs.
    return np.pad(effects, (0, len(columns) - len(inputs)), constant_values=effects.max())


def _effects_of_spare_column(
    inputs: Sequence[Column], values: np.ndarray, spare_cells: pd.Series
) -> np.ndarray:
    """Return the inputs' design effects if a column names many groups of alike rows, and else 1."""
    groups = spare_cells.astype(str).to_numpy(object)
    if _MIN_SPARE_EFFECT < mean_group_size(groups) <= len(groups) / _MIN_GROUPS:
        ratios = np.nan_to_num(_variance_ratios(inputs, values, groups))
        if np.quantile(ratios, 0.75, method="lower") > _MIN_SPARE_EFFECT:
            return _effects_of_groups(inputs, values, groups)
    return np.ones(len(inputs))


def _without_class_means(cells: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Subtract each class's mean from its rows of (n, columns) cells. Small classes are pooled."""
    codes, _ = pd.factorize(classes)
    codes[np.bincount(codes)[codes] < _MIN_CLASS_ROWS] = -1
    table = pd.DataFrame(cells, dtype=float)
    return (table - table.groupby(codes).transform("mean")).to_numpy()


# Rows that resemble those next to them


def _effects_of_order(
    columns: Sequence[Column], values: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Return each column's design effect, from its correlation between nearby rows of the file.

    That correlation ends where a group does. In a file that is sorted, or is damaged from some row
    on, it instead fades slowly along a straight line, which is no sign of groups.
    """
    n_rows = len(values)
    max_lag = min(_MAX_LAG, n_rows // 8)
    correlations = np.array(
        [
            _autocorrelations(_without_class_means(column.events(cells), classes), 2 * max_lag)
            for column, cells in zip(columns, values.T, strict=True)
        ]
    )
    near, far = np.hsplit(correlations, 2)
    # Fit that line to the far lags, and follow it back to the first.
    _, line_at_first_lag = np.polyfit(np.arange(max_lag, 2 * max_lag), far.T, deg=1)
    has_groups = near[:, 0] - line_at_first_lag > _MIN_Z_SCORE / n_rows**0.5
    excess = near - far.mean(1, keepdims=True)
    has_groups &= excess[:, 0] > _MIN_Z_SCORE / n_rows**0.5
    if has_groups.sum() < 2:  # In one column alone, it is more likely a stretch of damage.
        return np.ones(len(columns))

    # The columns share the groups, so their mean shows best how the correlation fades.
    fading = excess[has_groups].mean(0)
    end = np.append(fading > 0, False).argmin()
    # The effect is 1 + 2 Σ r(lag), as a row has related rows on both sides.
    related_rows = 2 * fading[:end].sum() / fading[0]
    return 1 + related_rows * excess[:, 0].clip(min=0)


def _autocorrelations(deviations: np.ndarray, n_lags: int) -> np.ndarray:
    """Return the correlation of (n, events) deviations with themselves, from lag 1 to n_lags."""
    n_rows = len(deviations)
    power = np.square(np.abs(rfft(deviations, 2 * n_rows, axis=0))).sum(1)
    covariances = irfft(power)[: n_lags + 1] / (n_rows - np.arange(n_lags + 1))
    if np.isclose(covariances[0], 0):
        return np.zeros(n_lags)
    return covariances[1:] / covariances[0]


# Rows with a few near relatives


def _count_relatives(cells: np.ndarray) -> float:
    """Return how many other rows of (n, columns) cells belong with a typical row, or 0.

    Among independent rows, the similarities of a row's nearest neighbours thin out evenly: k times
    the step from the k-th to the next, its *spacing*, is about the same for each k (Rényi, 1953).
    If a row has k relatives, that spacing stands out.
    """
    excess = _excess_spacings(cells)
    if not excess.any():
        return 0.0

    # A table of few columns or categories has such clusters by chance, even once it is shuffled.
    shuffled = np.random.default_rng(0).permuted(cells, axis=0)
    has_chance_copies = pd.DataFrame(shuffled).duplicated().mean() > _MAX_CHANCE_COPIES
    if has_chance_copies or _excess_spacings(shuffled).any():
        return 0.0
    return float(np.average(np.arange(1, len(excess) + 1), weights=excess))


def _excess_spacings(cells: np.ndarray) -> np.ndarray:
    """Return for each near rank how far its mean spacing exceeds that of the further ranks.

    The excess is relative, and is 0 where it could be chance.
    """
    n_ranks = min(_MAX_RELATIVES, len(cells) // _MIN_GROUPS)
    probes = np.random.default_rng(0).permutation(len(cells))[:_PROBES]
    rows = torch.from_numpy(np.nan_to_num(cells, nan=-np.inf))
    nearest = similarities_within(rows, probes).topk(2 * n_ranks + 1).values.numpy()
    steps = -np.diff(nearest, axis=1).mean(0)
    near, far = np.split(steps * np.arange(1, 2 * n_ranks + 1), 2)

    excess = np.zeros(n_ranks)
    if not far.any():  # The further neighbours are all alike, and give nothing to compare with.
        return excess
    for start in range(n_ranks):
        # Groups differ in size, so a rank is judged together with those up to half as high again.
        ranks = slice(start, start + (start + 1) // 2 + 1)
        ratios = near[ranks] / far.mean()
        standard_error = (len(probes) * len(ratios)) ** -0.5
        if ratios.mean() > max(_MIN_SPACING_RATIO, 1 + _MIN_Z_SCORE * standard_error):
            excess[ranks] = (ratios - 1).clip(min=0)
    return excess
