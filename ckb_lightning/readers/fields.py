"""Encode a table's columns as the matrix of numbers that a network takes.

A ``Field`` is the recipe for one column. ``learn_and_encode`` learns the fields from a model's
labelled source, as plain data that a checkpoint can hold, and ``encode_table`` applies them to any
later table. A field gives these encoded columns:

========  ================================================================
Kind      Encoded columns
========  ================================================================
number    The number, less any offset
date      The days elapsed, and the position in the year, week and day
category  A one-hot column for each common category
========  ================================================================

Numbers and dates are *scalar* fields, as each of their cells is first parsed into one float. A
*gap* is a missing cell. A scalar field fills its gaps with about the source's median, and if the
source had any, it gets a further column that flags them. Its *offset* is subtracted from its
values. The offset is that same fill for a date or for a number that float32 would blur, and is
otherwise 0. The fill need not be the exact median, for the reason that ``column_fills`` gives.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.privacy import MIN_SHARED_ROWS, shared_median
from ckb_lightning.core.schema import Field
from ckb_lightning.readers import dates
from ckb_lightning.readers.categories import one_hot_columns
from ckb_lightning.readers.column_kinds import infer_fields
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.scalar_columns import parse_scalar_columns
from ckb_lightning.storage.size_limits import check_dense_size

#: A column gets an offset if its range is under this fraction of its magnitude, as float32 has only
#: about seven digits.
_MAX_RELATIVE_RANGE = 1e-4
#: A column whose range is no more than this fraction of its magnitude counts as constant, and gets
#: no offset.
_MIN_RELATIVE_RANGE = 1e-13
#: A column whose range is no more than this gets no offset, whatever its magnitude.
_MIN_RANGE = 1e-6
#: The median of a column without gaps is taken from at most this many evenly spaced rows.
_MEDIAN_SAMPLE_ROWS = 20_000
#: A date's days are clipped at this many periods from the source's median date, where a period runs
#: from its first date to its last. A network would otherwise follow a trend for ever.
_REACH_IN_PERIODS = 1.5
#: The length in days of each cycle that a date's place is encoded in.
_CYCLE_DAYS = {"year": 365, "week": 7, "day": 1}
#: A week or a year is encoded only if the source's dates span this much of one. The dates of a
#: whole week span six days.
_MIN_CYCLES_TO_ENCODE = 0.85
#: A column with no value at all gets a warning if the table has more rows than this.
_MAX_ROWS_EMPTY_BY_CHANCE = 20


def learn_and_encode(
    path: Path, frame: pd.DataFrame, options: ReadOptions
) -> tuple[list[Field], np.ndarray]:
    """Learn a field for each usable column of a source, and encode the source by them.

    Args:
        path: The table's file, for messages.
        frame: The input columns, without the labels.
        options: How to read the cells. Columns that are dropped are named in its ``notes``.

    Returns:
        The fields, and the encoded table (rows, encoded columns). With no usable column, there are
        no fields and the table has a width of 0.

    Raises:
        InputError: If a cell does not fit its column, or the encoded table would be too large.
    """
    # This decides each column's kind, and learns its categories. Ids and unused texts get no field.
    fields = infer_fields(path, frame, options)
    fields = _drop_fields_without_categories(fields, options.notes)
    # Floats (rows, scalar fields), with NaN for a gap and with a date as the days since 1970.
    scalars = parse_scalar_columns(path, frame, _scalar_fields(fields), options)
    fields, scalars = _drop_empty_fields(fields, scalars, options.notes)
    if not fields:
        return [], scalars

    _fit_scalar_fields(_scalar_fields(fields), scalars)
    return fields, _build_matrix(path, frame, fields, scalars, options)


def encode_table(
    path: Path, frame: pd.DataFrame, options: ReadOptions
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Encode a table by the fields that were learnt from the source.

    Args:
        path: The table's file, for messages.
        frame: A column for each field, in the same order and under the same name.
        options: How to read the cells. Its ``fields`` are the source's.

    Returns:
        The encoded table (rows, encoded columns), and for each column that has gaps, whether each
        row has one (rows,). The checks for drift need those masks, as the table's gaps are filled.

    Raises:
        InputError: If a cell does not fit its field, or the encoded table would be too large.
    """
    scalar_fields = _scalar_fields(options.fields)
    scalars = parse_scalar_columns(path, frame, scalar_fields, options)

    gaps = {}
    for field, is_gap in zip(scalar_fields, np.isnan(scalars).T, strict=True):
        gaps[field.name] = is_gap
    for field in options.fields:
        if field.categories:
            gaps[field.name] = frame[field.name].isna().to_numpy()
    # Each mask is copied, as a view would keep the mask of the whole table in memory.
    gaps = {column: is_gap.copy() for column, is_gap in gaps.items() if is_gap.any()}

    return _build_matrix(path, frame, options.fields, scalars, options), gaps


def encoded_spans(fields: Sequence[Field]) -> Iterator[tuple[Field, slice]]:
    """Yield each field with the slice of its encoded columns. A text's slice is empty."""
    start = 0
    for field in fields:
        stop = start + len(field.columns)
        yield field, slice(start, stop)
        start = stop


def column_names(fields: Sequence[Field]) -> list[str]:
    """Return the names of the encoded columns, in order."""
    return [name for field in fields for name in field.columns]


def unscaled_column_mask(fields: Sequence[Field]) -> list[bool]:
    """Return whether each encoded column lies within ±1 already, and so is not to be standardised.

    Every column does, except a number itself and a date's days. Standardising would blow up the
    one-hot column of a rare category.
    """
    flags = []
    for field in fields:
        starts_with_magnitude = field.kind == "number" or field.parts[:1] == ["days"]
        for index in range(len(field.columns)):
            is_magnitude = starts_with_magnitude and index == 0
            flags.append(not is_magnitude)
    return flags


def needs_offset(lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Return whether each column lies so far from 0 that float32 would lose its changes.

    Args:
        lowest: Each column's minimum (columns,).
        highest: Each column's maximum (columns,).

    Example:
        >>> needs_offset(np.array([0.0, 1e9]), np.array([60.0, 1e9 + 60])).tolist()
        [False, True]
    """
    magnitude = np.abs(lowest)
    value_range = highest - lowest
    varies = value_range > np.maximum(_MIN_RELATIVE_RANGE * magnitude, _MIN_RANGE)
    is_narrow = value_range < _MAX_RELATIVE_RANGE * magnitude
    return varies & is_narrow


def column_fills(values: np.ndarray) -> list[float]:
    """Return what stands in for a gap in each column.

    It is about the column's median, but is never a value that only a few rows have, as it is stored
    in files that users share. It is 0 for a column with fewer than ``MIN_SHARED_ROWS`` values.

    Args:
        values: Numbers (rows, columns), with NaN for a gap.
    """
    step = math.ceil(len(values) / _MEDIAN_SAMPLE_ROWS)
    fills = []
    for column in values.T:
        has_gaps = np.isnan(column).any()
        # A column with gaps is taken whole, as a sample of its rows could miss its few values.
        sample = column if has_gaps else column[::step]
        fills.append(shared_median(sample))
    return fills


def parts_of_spanned_cycles(period: float, n_cycles: float) -> list[str]:
    """Return a date's parts, such as "year sin", whose cycle fits so often into these many days."""
    cycles = [name for name, length in _CYCLE_DAYS.items() if period >= n_cycles * length]
    return [part for part in dates.DATE_PARTS if part.split()[0] in cycles]


def _scalar_fields(fields: Sequence[Field]) -> list[Field]:
    """Return the fields of numbers and dates. ``tables.py`` never passes a text's field here."""
    return [field for field in fields if field.kind != "category"]


def _drop_fields_without_categories(fields: list[Field], notes: list[str]) -> list[Field]:
    """Leave out the categorical fields that list no category but the blank, which stands for a gap.

    For privacy, a field lists only the categories that ``MIN_SHARED_ROWS`` rows or more have.
    """
    dropped = [field.name for field in fields if field.lacks_categories]
    if dropped:
        notes.append(
            f"dropped, as no category has {MIN_SHARED_ROWS} rows or more: {short_list(dropped)}"
        )
    return [field for field in fields if field.name not in dropped]


def _drop_empty_fields(
    fields: list[Field], scalars: np.ndarray, notes: list[str]
) -> tuple[list[Field], np.ndarray]:
    """Leave out the scalar fields that have no value at all, and their columns of ``scalars``."""
    # Only a column that starts with a gap has to be searched.
    candidates = np.flatnonzero(np.isnan(scalars[0]))
    is_empty = np.zeros(scalars.shape[1], dtype=bool)
    is_empty[candidates] = np.isnan(scalars[:, candidates]).all(axis=0)
    if not is_empty.any():
        return fields, scalars

    scalar_fields = _scalar_fields(fields)
    dropped = [scalar_fields[index].name for index in np.flatnonzero(is_empty)]
    notes.append(f"dropped, as they are empty: {short_list(dropped)}")
    kept_fields = [field for field in fields if field.name not in dropped]
    return kept_fields, scalars[:, ~is_empty]


def _fit_scalar_fields(scalar_fields: list[Field], scalars: np.ndarray) -> None:
    """Complete each field, in place, with what its column of the source's ``scalars`` shows."""
    has_gaps = np.isnan(scalars.max(axis=0))  # A column's maximum is NaN if any of its cells is.
    lowest = np.nanmin(scalars, axis=0)
    highest = np.nanmax(scalars, axis=0)
    is_offset_needed = needs_offset(lowest, highest)
    fills = column_fills(scalars)

    for index, field in enumerate(scalar_fields):
        field.fill = fills[index]
        field.flagged = bool(has_gaps[index])
        if field.kind == "date" or is_offset_needed[index]:
            field.offset = field.fill
        if field.kind == "date":
            period = float(highest[index] - lowest[index])
            field.reach = _REACH_IN_PERIODS * period
            field.parts = _useful_date_parts(scalars[:, index])


def _useful_date_parts(days: np.ndarray) -> list[str]:
    """Return the names of a date's encoded columns: the days elapsed, and its place in each cycle.

    The time of day is left out if no date has one. The week or the year is left out unless the
    source goes about once round it. A model would otherwise take its part of the cycle for a trend,
    and carry that into the next one.
    """
    period = np.nanmax(days) - np.nanmin(days)
    useful = {"days", *parts_of_spanned_cycles(period, _MIN_CYCLES_TO_ENCODE)}
    time_of_day = {"day sin", "day cos"}
    has_times = np.nanmax(days % 1) > 0
    useful = useful | time_of_day if has_times else useful - time_of_day
    return [part for part in dates.DATE_PARTS if part in useful]


def _build_matrix(
    path: Path,
    frame: pd.DataFrame,
    fields: Sequence[Field],
    scalars: np.ndarray,
    options: ReadOptions,
) -> np.ndarray:
    """Return the encoded table (rows, encoded columns).

    ``scalars`` has the parsed column of each scalar field, and ``frame`` the cells of the others.
    """
    scalar_fields = _scalar_fields(fields)
    is_gap = np.isnan(scalars)
    if is_gap.any():
        _report_gaps(path, scalar_fields, is_gap, options.notes)
        fills = [field.fill for field in scalar_fields]
        scalars = np.where(is_gap, fills, scalars)

    # A table of plain numbers has no further columns, so it is not rebuilt as float32 as below.
    if all(field.kind == "number" and not field.flagged for field in fields):
        offsets = np.array([field.offset for field in fields])
        if offsets.any():
            return scalars - offsets
        return scalars

    scalar_indices = {field.name: index for index, field in enumerate(scalar_fields)}

    def encoded_columns() -> Iterator[np.ndarray]:
        for field in fields:
            if field.kind == "category":
                # A category that the field does not list is 0 in every column.
                yield from one_hot_columns(path, frame[field.name], field, options)
            else:
                index = scalar_indices[field.name]
                yield from _encode_scalar(field, scalars[:, index], is_gap[:, index])

    n_columns = len(column_names(fields))
    check_dense_size(path, len(frame), n_columns, remedy="Drop columns of many categories")
    matrix = np.empty((len(frame), n_columns), np.float32)
    for index, column in enumerate(encoded_columns()):
        matrix[:, index] = column
    return matrix


def _report_gaps(
    path: Path, scalar_fields: list[Field], is_gap: np.ndarray, notes: list[str]
) -> None:
    """Note how many gaps each column has, and warn of the first column that has nothing else."""
    n_rows = len(is_gap)
    gap_counts = is_gap.sum(axis=0)

    empty_columns = np.flatnonzero(gap_counts == n_rows)
    if len(empty_columns) and n_rows > _MAX_ROWS_EMPTY_BY_CHANCE:
        name = scalar_fields[empty_columns[0]].name
        warn(f"The column '{name}' of {path} is empty. Check how it was made.")

    descriptions = []
    for field, count in zip(scalar_fields, gap_counts, strict=True):
        if count:
            descriptions.append(f"{field.name} ({count:,})")
    notes.append(f"missing cells get the source's median: {short_list(descriptions)}")


def _encode_scalar(field: Field, values: np.ndarray, is_gap: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the encoded columns of a number or a date, whose gaps have been filled."""
    if field.kind == "date":
        # This subtracts the offset from the days, and clips them at the reach.
        parts = dates.date_parts(values, field.offset, field.reach)
        for name in field.parts:
            yield parts[name]
    else:
        yield values - field.offset

    if field.flagged:
        yield is_gap
