"""How a table's rows are named after one of its columns, as ``ckb monitor --by`` does.

Each row gets the name of its *batch*. That is the row's cell in the column or, if the column holds
dates, the period that the date falls in, such as "2024-03".
"""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import did_you_mean, printable, short_list
from ckb_lightning.readers import dates
from ckb_lightning.readers.labels import class_labels
from ckb_lightning.readers.numbers import is_missing
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import normalise_text

Period = Literal["day", "week", "month", "quarter", "year"]

#: The name of the batch of rows whose cell is blank.
BLANK_BATCH = "(blank)"
#: The ``strftime`` format that names each period. A date has no such format for its quarter.
_PERIOD_FORMATS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
#: The error for a missing column lists at most this many of the table's columns.
_MAX_LISTED_COLUMNS = 15


class NamedRows(NamedTuple):
    """Each row's batch, and its date in days since 1970, or NaN. Both are (rows,)."""

    names: np.ndarray
    days: np.ndarray


class BatchNamer:
    """Names the batch of each row of a table, piece by piece.

    The first cells settle whether the column holds dates, and whether the day or the month comes
    first. Later pieces are read in the same way.

    Args:
        column: The column to split by, in any letter case.
        period: The length of a batch. Giving one declares that the cells are dates. With None it
            is a month, if the cells look like dates.
        options: The user's setting or the model's fields may give the order of day and month.
        setting_name: What messages call the setting that names the column.
    """

    def __init__(
        self, column: str, period: Period | None, options: ReadOptions, setting_name: str
    ) -> None:
        self._column = normalise_text(column)  # Stripped, and with accents spelt as in headers.
        self._setting_name = setting_name
        self._is_day_first = _known_day_order(self._column, options)
        self._period: Period = period or "month"
        #: Whether the column holds dates. It is None until a piece has a cell that is not blank.
        self._holds_dates: bool | None = None
        if period:
            self._holds_dates = True

    def name_rows(self, table: pd.DataFrame, table_name: str) -> NamedRows:
        """Return the batch of each row of a table, or of a piece of one.

        Raises:
            InputError: If the table lacks the column, or has an invalid or an ambiguous date.
        """
        cells = self._find_column(table, table_name)
        # With None, the usual words such as "NA" count as missing, as blank cells do.
        is_filled = ~np.asarray(is_missing(cells, missing_values=None))
        if self._holds_dates is None and is_filled.any():
            self._holds_dates = dates.looks_like_dates(cells[is_filled])

        days = np.full(len(cells), np.nan)
        if not self._holds_dates:
            texts = pd.Series(class_labels(cells))  # Each cell as a name, or None if it is blank.
            codes, distinct_names = pd.factorize(texts.fillna(BLANK_BATCH))
            return NamedRows(distinct_names.map(printable).to_numpy(object)[codes], days)

        location = f"{table_name}, column '{cells.name}'"
        days[is_filled] = self._parse_dates(cells[is_filled], location)
        return NamedRows(name_periods(days, self._period), days)

    def _find_column(self, table: pd.DataFrame, table_name: str) -> pd.Series:
        """Return the cells to split by. An exact match of the name beats one in another case."""
        matches = [name for name in table if name.casefold() == self._column.casefold()]
        if not matches:
            raise InputError(
                f"{table_name} has no column '{self._column}'{did_you_mean(self._column, table)} "
                f"beside its labels. Set {self._setting_name} to one of "
                f"{short_list(table, _MAX_LISTED_COLUMNS)}."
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


def _known_day_order(column: str, options: ReadOptions) -> bool | None:
    """Return whether the day comes first in a column's dates, or None if that is not known yet.

    The user's setting decides, or else the column of the same name that the model was trained on.
    """
    if options.dayfirst is not None:
        return options.dayfirst

    for field in options.fields:
        if field.name.casefold() == column.casefold():
            return field.dayfirst
    return None


def name_periods(days: np.ndarray, period: Period) -> np.ndarray:
    """Return the name of each date's period. Dates are in days since 1970, and NaN is a blank."""
    # Each distinct day is formatted only once. NaN gets the index -1.
    day_indices, distinct_days = pd.factorize(np.floor(days))
    times = pd.to_datetime(distinct_days, unit="D")
    if period == "quarter":
        names = times.to_period("Q").strftime("%Y-Q%q")
    else:
        names = times.strftime(_PERIOD_FORMATS[period])
    return np.append(names.to_numpy(object), BLANK_BATCH)[day_indices]
