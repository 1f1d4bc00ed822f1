"""Parse a table's columns of numbers and dates into floats, and refuse cells that do not fit.

Each column comes with its ``Field``, which says what the model's labelled *source* had there:
numbers or dates, and their ``unit``. That is a *sign* such as $ or % (never a minus), a time zone,
or "" if the source had none. A cell in another unit is refused, though a number may leave out its
sign. If a field records no unit at all, which is None, signs and zones are ignored.

A missing cell, or *gap*, becomes NaN. ``fields.py`` then fills the gaps and encodes the floats.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.schema import Field
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import dates
from ckb_lightning.readers.numbers import (
    MAX_MAGNITUDE,
    NUMERIC_KINDS,
    cell_units,
    is_missing,
    is_missing_code,
    refuse_bad_cells,
    to_numbers,
)
from ckb_lightning.readers.options import ReadOptions


def parse_scalar_columns(
    path: Path, frame: pd.DataFrame, fields: Sequence[Field], options: ReadOptions
) -> np.ndarray:
    """Return a column of floats for each field of numbers or dates.

    Args:
        path: The table's file, for messages.
        frame: The cells. It has the fields' columns in the same order, and may have others.
        fields: The fields of numbers and dates.
        options: How to read the cells.

    Returns:
        Floats (rows, fields), with NaN for a missing cell. A date is the days since 1970-01-01,
        and 50% is 0.5.

    Raises:
        InputError: If a cell is no number or date, is too large, or is in another unit.
    """
    if len(fields) < frame.shape[1]:  # Otherwise the frame has just these columns already.
        frame = frame[[field.name for field in fields]]
    values = _parse_number_columns(path, frame, fields, options)

    # One quick pass finds the columns that may hold a NaN or a value beyond ``MAX_MAGNITUDE``, the
    # largest float32, as either shows in the sum of squares. Dates are still NaN here, and so are
    # among them. Any other column of a numeric dtype is finished, unless it holds per cents or the
    # user named ``missing_values``.
    sums_of_squares = np.einsum("ij,ij->j", values, values)
    is_all_usable = sums_of_squares < MAX_MAGNITUDE**2

    for index, (field, dtype) in enumerate(zip(fields, frame.dtypes, strict=True)):
        is_plain_numbers = dtype.kind in NUMERIC_KINDS and field.unit != "%"
        is_finished = is_plain_numbers and is_all_usable[index] and not options.missing_values
        if not is_finished:
            _finish_column(path, frame.iloc[:, index], values[:, index], field, options)
    return values


def _parse_number_columns(
    path: Path, frame: pd.DataFrame, fields: Sequence[Field], options: ReadOptions
) -> np.ndarray:
    """Return floats (rows, fields) in which the numbers are parsed, and the dates are all NaN.

    A cell that is no number is NaN too. Signs are passed over, so 50% is still 50.
    """
    is_number = np.array([field.kind == "number" for field in fields], dtype=bool)
    if is_number.all():
        return to_numbers(path, frame, options.decimal, options.notes)

    values = np.full(frame.shape, np.nan)
    number_cells = frame.loc[:, is_number]
    values[:, is_number] = to_numbers(path, number_cells, options.decimal, options.notes)
    return values


def _finish_column(
    path: Path, cells: pd.Series, values: np.ndarray, field: Field, options: ReadOptions
) -> None:
    """Set a column's gaps to NaN, parse its dates or apply its unit, and refuse any bad cell.

    ``values`` is a view of the caller's matrix, which is changed in place.
    """
    is_coded = is_missing_code(values, options.missing_values)  # A number such as -999.
    is_blank_or_missing_word = is_missing(cells, options.missing_values)
    is_gap = is_coded | is_blank_or_missing_word
    values[is_gap] = np.nan

    is_present = ~is_gap
    if field.kind == "date":
        values[is_present] = _parse_dates(path, cells[is_present], field, options)
    elif field.unit is not None:
        values[is_present] = _apply_unit(
            path, cells[is_present], values[is_present], field, options
        )

    is_usable = np.abs(values) < MAX_MAGNITUDE  # NaN compares as false.
    is_bad = is_present & ~is_usable
    _refuse_serials_beside_dates(path, cells[is_bad], field)
    remedy = (
        f"Correct it or leave it blank, or name the column in {setting('categorical_columns')} "
        f"or {setting('exclude_columns')}."
    )
    refuse_bad_cells(path, cells, is_bad, fault=f"is not a usable {field.kind}", remedy=remedy)


def _refuse_serials_beside_dates(path: Path, bad_cells: pd.Series, field: Field) -> None:
    """Refuse a column that has dates in one place, and a spreadsheet's serials in another.

    A *serial* is a count of days, such as 45322. It is not converted, as the cell does not say from
    which day it counts: that is in 1900 or 1904 for spreadsheets, and in 1960 for SAS and Stata.
    """
    if field.kind == "date":
        is_other_form = [dates.is_serial(cell) for cell in bad_cells]
        fault = "looks like a spreadsheet's serial number for a date, in a column of dates"
    elif dates.is_serial(field.fill):  # The fill is about the source's median.
        is_other_form = [dates.is_date(cell) for cell in bad_cells]
        fault = "is a date, where the source seems to have a spreadsheet's serial numbers for dates"
    else:
        return
    remedy = "Give the column the same format in every file, best as dates such as 2024-01-31."
    refuse_bad_cells(path, bad_cells, np.array(is_other_form, dtype=bool), fault, remedy)


def _parse_dates(path: Path, cells: pd.Series, field: Field, options: ReadOptions) -> np.ndarray:
    """Return dates as the days since 1970-01-01, with NaN for a cell that is no date."""
    # The order of day and month is the one that the cells prove, as 25/1/24 does. Failing that it
    # is the user's setting, and failing that the source's order.
    assumed_order = options.dayfirst
    if assumed_order is None:
        assumed_order = field.dayfirst
    dayfirst = dates.day_comes_first(f"{path}, column '{field.name}'", cells, assumed_order)
    # ``first_year`` fixes the century of a year of two digits. ``utc`` converts times with an
    # offset to UTC, which is the unit of a source that had offsets.
    days = dates.to_days(cells, dayfirst, utc=field.unit == "UTC", first_year=field.first_year)

    if field.unit is not None:
        _check_time_zones(path, cells, days, field.unit)
    return days


def _check_time_zones(path: Path, cells: pd.Series, days: np.ndarray, source_zone: str) -> None:
    """Refuse a date that is in another zone than the source's, for which "" means none.

    Every date with an offset such as +01:00 has the zone "UTC", and EST and EDT are one zone.
    """
    cell_indices, distinct_cells = pd.factorize(cells)
    distinct_zones = [dates.time_zone(cell) for cell in distinct_cells]
    zones = np.array(distinct_zones, dtype=str)[cell_indices]

    # A cell that is no date is left to ``_finish_column``, which refuses it as such.
    is_in_other_zone = (zones != source_zone) & ~np.isnan(days)
    fault = f"is not in the time zone of the source's first date ({source_zone or 'none'})"
    remedy = "Write every date with an offset such as +01:00, or none with a zone."
    refuse_bad_cells(path, cells, is_in_other_zone, fault, remedy)


def _apply_unit(
    path: Path, cells: pd.Series, values: np.ndarray, field: Field, options: ReadOptions
) -> np.ndarray:
    """Return the values with per cents as fractions. Refuse $5 beside €5, and 50 beside 50%."""
    units = cell_units(cells)
    has_unit = units != ""
    unit = field.unit
    if not unit and has_unit.any():  # The source had no sign, so this column's first is the unit.
        unit = units[has_unit][0]

    remedy = "Write the column in one unit, in every domain."
    has_other_unit = has_unit & (units != unit)
    refuse_bad_cells(
        path, cells, has_other_unit, fault=f"is in another unit than {unit}", remedy=remedy
    )
    if unit != "%":
        return values

    # Numbers without the % sign are taken for fractions, which is implausible if most are above 1.
    bare_values = values[~has_unit & ~np.isnan(values)]
    if len(bare_values) and np.median(np.abs(bare_values)) > 1:
        fault = "lacks the % sign of the source's cells"
        refuse_bad_cells(path, cells, ~has_unit, fault, remedy)

    # Per cents become fractions, so a source with no % sign must have held fractions. Its median,
    # which is the field's ``fill``, tells whether it did. The check is skipped while the source
    # itself is read, when ``options.fields`` is empty and no fill has been learnt.
    source_had_no_sign = bool(options.fields) and not field.unit
    if source_had_no_sign and abs(field.fill) > 1:
        fault = "has a % sign, and the source's cells have none"
        refuse_bad_cells(path, cells, has_unit, fault, remedy)

    return np.where(has_unit, values / 100, values)
