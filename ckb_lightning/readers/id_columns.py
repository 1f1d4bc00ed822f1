"""Find the numeric columns of a table or an array that only identify its rows.

An id holds whole numbers that all differ. So may a measurement, such as an income, so an id must
also be named like one, or be a *running number*: its values lie so close together that a
measurement would have repeated one. The order of the rows plays no part.
"""

import re

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain

#: The fewest rows in which a running number is sought. With fewer, the pattern may be chance.
_MIN_ROWS = 30
#: The names that pandas gives to an index that is made a column.
_PANDAS_INDEX_NAMES = ("index", "level_0")
#: A name that ends in the word "id": "ID", "user_id" or "userId", but not "paid".
_ID_NAME = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")

#: The median gap between a running number's neighbouring values is at most this many steps. That
#: allows for a file with about one in fifteen of the numbered rows.
_MAX_MEDIAN_GAP = 10
#: A running number has at least this many rows for each step of its median gap. A measurement that
#: is as dense would have seven repeats on average, and none in one table of a thousand.
_MIN_ROWS_PER_GAP = 20
#: From this size on, every float64 is whole.
_LARGEST_EXACT_FLOAT = 2.0**53
#: So many rows of an array rule out nearly every column that is no id, and quickly.
_SCREENING_ROWS = 200

#: A label follows a column if this many bins of the column explain this share of its variance.
_N_BINS = 10
_MIN_EXPLAINED_VARIANCE = 0.5


def id_columns(frame: pd.DataFrame) -> list[str]:
    """Return the names of a table's numeric columns that only identify its rows.

    Example:
        >>> rows = np.arange(40)
        >>> id_columns(pd.DataFrame({"no": rows[::-1], "income": 15_000 + rows**3}))
        ['no']
    """
    names = []
    for name, cells in frame.items():
        if _starts_with_digits_as_text(cells):  # A reader may have left a file's numbers as text.
            cells = pd.to_numeric(cells, errors="coerce")
        if cells.dtype.kind in "fiu" and _is_id_column(name, cells):
            names.append(name)
    return names


def has_id_column(values: np.ndarray) -> bool:
    """Return whether an array (rows, columns) has a column that is a running number."""
    # Any part of an id is whole and has no repeats, so the result does not depend on these rows.
    some_rows = np.sort(values[:_SCREENING_ROWS].astype(float), axis=0)
    is_whole = (some_rows == some_rows.round()).all(axis=0)
    has_no_repeats = (some_rows[1:] > some_rows[:-1]).all(axis=0)

    for column in np.flatnonzero(is_whole & has_no_repeats):
        gaps = _gaps_between_whole_numbers(values[:, column])
        if gaps is not None and _is_running_number(gaps):
            return True
    return False


def check_no_measurement_is_lost(source: Domain) -> None:
    """Refuse to leave out a running number that may be what a regression's label depends on.

    Doses in steps of 5 and one row for each year look like a numbering too. Plain row numbers,
    which go up by 1 from near 0, are not asked about. Nor is a classification, as labelled rows
    are so often numbered class by class.
    """
    if source.labels is None or source.has_class_labels:
        return
    for name, cells in source.running_numbers.items():
        step = np.gcd.reduce((cells - cells.min()).astype(np.int64))
        is_row_number = step == 1 and cells.min() <= np.ptp(cells)
        if not is_row_number and _explains_labels(cells, source.labels):
            raise InputError(
                f"The column '{name}' of {source.name} may only number the rows, but the label "
                f"follows it. If it is a measurement, name it in {setting('numeric_columns')}. "
                f"Otherwise drop it with {setting('exclude_columns')}."
            )


def _explains_labels(cells: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the means in a few bins of a column explain most of any output's variance."""
    values = pd.DataFrame(labels)
    bin_means = values.groupby(pd.qcut(cells, _N_BINS, labels=False)).transform("mean")
    return bool((bin_means.var() > _MIN_EXPLAINED_VARIANCE * values.var()).any())


def is_named_like_id(name: str) -> bool:
    """Return whether a column's name says that it identifies the rows."""
    return name in _PANDAS_INDEX_NAMES or bool(_ID_NAME.search(name))


def _starts_with_digits_as_text(cells: pd.Series) -> bool:
    """Return whether a column may hold whole numbers as text. Any one cell can rule that out."""
    is_text = cells.dtype.kind == "O" and not isinstance(cells.dtype, pd.CategoricalDtype)
    if not is_text or cells.empty:
        return False
    first_cell = cells.iloc[0]
    return isinstance(first_cell, str) and first_cell.strip().isdecimal()


def _is_id_column(name: str, cells: pd.Series) -> bool:
    if cells.hasnans:
        return False
    gaps = _gaps_between_whole_numbers(cells.to_numpy())
    if gaps is None:
        return False
    return is_named_like_id(name) or _is_running_number(gaps)


def _gaps_between_whole_numbers(column: np.ndarray) -> np.ndarray | None:
    """Return the gaps between a column's sorted values, or None unless all are whole and differ."""
    if column.dtype.kind == "f":
        column = column.astype(float)
        is_whole = (column == column.round()) & (np.abs(column) < _LARGEST_EXACT_FLOAT)
        if not is_whole.all():
            return None
        column = column.astype(np.int64)

    # Unsigned differences are right even where those of the column's own type would overflow.
    gaps = np.diff(np.sort(column).astype(np.uint64))
    if not gaps.all():
        return None
    return gaps


def _is_running_number(gaps: np.ndarray) -> bool:
    """Return whether whole numbers with these gaps lie too densely to all differ by chance."""
    n_rows = len(gaps) + 1
    if n_rows < _MIN_ROWS:
        return False
    step = np.gcd.reduce(gaps)  # A numbering may go up in tens.
    # Unlike the range, the median is not swayed by a few leaps, as from 2023999 to 2025000.
    median_gap = np.median(gaps // step)
    return bool(median_gap <= _MAX_MEDIAN_GAP and n_rows >= _MIN_ROWS_PER_GAP * median_gap)
