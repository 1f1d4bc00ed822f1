"""How ``ckb monitor --by COLUMN`` splits a table into batches.

Each row gets the name of its batch. That is the row's cell in the column or, if the column holds
dates, the period that the date falls in, such as "2024-03". A large file is read a piece at a time,
and each piece is a ``Domain`` whose ``raw_table`` is the table as the file has it.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import did_you_mean, short_list
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.readers import dates
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_labels, natural_key
from ckb_lightning.readers.numbers import is_missing
from ckb_lightning.readers.text_files import normalise_text

Period = Literal["day", "week", "month", "quarter", "year"]

#: The name of the batch of rows whose cell is blank.
_BLANK = "(blank)"
#: The ``strftime`` format that names each period. A date has no such format for its quarter.
_PERIOD_FORMATS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
#: The error for a missing column lists at most this many of the table's columns.
_MAX_LISTED_COLUMNS = 15


class BatchNamer:
    """Names the batch of each row of a table, piece by piece.

    The first cells settle whether the column holds dates, and whether the day or the month comes
    first. Later pieces are read in the same way.

    Args:
        column: The column to split by, in any letter case.
        period: The length of a batch. Giving one declares that the cells are dates. With None it
            is a month, if the cells look like dates.
        data: The new data, which is read by a model's schema. Its settings or that schema may give
            the order of day and month.
    """

    def __init__(self, column: str, period: Period | None, data: DomainPair) -> None:
        self._column = normalise_text(column)  # Stripped, and with accents spelt as in headers.
        self._period = period or "month"
        self._is_day_first = _known_day_order(self._column, data)

        #: Whether the column holds dates. It is None until a piece has a cell that is not blank.
        self._holds_dates: bool | None = None
        if period:
            self._holds_dates = True

    def name_rows(self, piece: Domain) -> np.ndarray:
        """Return the name of each row's batch, as an array of strings (rows,).

        Raises:
            InputError: If the piece is no table, lacks the column, or has an invalid or an
                ambiguous date.
        """
        cells = self._find_column(piece)
        # With None, the usual words such as "NA" count as missing, as blank cells do.
        filled_cells = cells[~is_missing(cells, missing_values=None)]
        if self._holds_dates is None and len(filled_cells):
            self._holds_dates = dates.looks_like_dates(filled_cells)

        if not self._holds_dates:
            texts = pd.Series(class_labels(cells))  # Each cell as a name, or None if it is blank.
            return texts.fillna(_BLANK).to_numpy(object)

        location = f"{piece.name}, column '{cells.name}'"
        days = self._parse_dates(filled_cells, location)
        names = pd.Series(_name_periods(days, self._period), filled_cells.index)
        return names.reindex(cells.index, fill_value=_BLANK).to_numpy(object)

    def _find_column(self, piece: Domain) -> pd.Series:
        """Return the cells to split by. An exact match of the name beats one in another case."""
        table = piece.raw_table
        if table is None:
            raise InputError(f"--by splits a table, and {piece.name} is none. Leave it out.")

        matches = [name for name in table if name.casefold() == self._column.casefold()]
        if not matches:
            raise InputError(
                f"{piece.name} has no column '{self._column}'{did_you_mean(self._column, table)} "
                f"beside its labels. Set --by to one of {short_list(table, _MAX_LISTED_COLUMNS)}."
            )

        if self._column in matches:
            return table[self._column]
        return table[matches[0]]

    def _parse_dates(self, cells: pd.Series, location: str) -> np.ndarray:
        """Return each cell's date in days since 1970. Errors name the column by ``location``."""
        # A number above 12 settles whether the day or the month comes first. This raises if that
        # matters and is unknown. A year of two digits is read in the century from ``first_year``.
        self._is_day_first = dates.day_comes_first(location, cells, self._is_day_first)
        days = dates.to_days(cells, self._is_day_first, first_year=dates.FIRST_TWO_DIGIT_YEAR)

        is_invalid = np.isnan(days)
        if is_invalid.any():
            invalid_cells = cells[is_invalid]
            raise InputError(
                f"{location}, row {invalid_cells.index[0]}: '{invalid_cells.iloc[0]}' "
                "is not a date. Correct it or leave it blank."
            )
        return days


def batch_sort_key(name: str) -> tuple[bool, Sequence[object]]:
    """Return a key that sorts batch names with 2 before 10, and with the blank batch last."""
    return name == _BLANK, natural_key(name)


def _known_day_order(column: str, data: DomainPair) -> bool | None:
    """Return whether the day comes first in a column's dates, or None if that is not known yet.

    The user's setting decides, or else the column of the same name that the model was trained on.
    """
    if data.settings["dayfirst"] is not None:
        return data.settings["dayfirst"]

    for field in data.schema.fields:
        if field.name.casefold() == column.casefold():
            return field.dayfirst
    return None


def _name_periods(days: np.ndarray, period: Period) -> np.ndarray:
    """Return the name of the period that each date falls in. The dates are in days since 1970."""
    # Each distinct day is formatted only once.
    day_indices, distinct_days = pd.factorize(np.floor(days))
    times = pd.to_datetime(distinct_days, unit="D")
    if period == "quarter":
        names = times.to_period("Q").strftime("%Y-Q%q")
    else:
        names = times.strftime(_PERIOD_FORMATS[period])
    return names.to_numpy(object)[day_indices]
