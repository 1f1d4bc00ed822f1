"""Refuse a long table of signals that is about to be read as unrelated rows.

A *long table* has a row for each time of each recording. One row says little of its recording's
label, so a model of rows would learn the recordings' names and nothing of the signals. Such a table
shows itself by a column whose values each have many rows and one label, and by another column that
advances evenly within those rows. A few visits for each patient do not fit that, and neither does a
panel whose label changes over time.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import dates, sampling
from ckb_lightning.readers.id_columns import id_columns
from ckb_lightning.readers.numbers import NUMERIC_KINDS, is_number
from ckb_lightning.readers.options import ReadOptions

#: The median recording has at least this many rows. A year of monthly visits has fewer.
_MIN_RECORDING_ROWS = 16
#: A column with fewer values than this is an ordinary category.
_MIN_RECORDINGS = 4
#: Times advance evenly if this fraction of their intervals are about the usual one.
_MIN_EVEN_INTERVALS = 0.7
#: Beside the recordings and the times, a long table has at least one channel.
_MIN_COLUMNS = 3

#: A name that says that a column holds times: "t", "Timestamp" or "elapsed_ms".
_TIME_NAME = re.compile(r"time|(^|[\W_])(t|ts|ms|sec|seconds|step|frame|tick)($|[\W_])", re.I)


def refuse_unnamed_recordings(
    path: Path, inputs: pd.DataFrame, labels: pd.Series, options: ReadOptions
) -> None:
    """Raise an ``InputError`` if a source's rows are the times of recordings.

    Args:
        path: The table's file, for the message.
        inputs: The table's input columns.
        labels: Its label column, or the first of several.
        options: How to read its times. With a ``group_column``, the user has said that rows are
            meant, and nothing is refused.
    """
    if options.group_column or inputs.shape[1] < _MIN_COLUMNS:
        return

    label_of_row, distinct_labels = pd.factorize(labels, use_na_sentinel=False)
    if len(distinct_labels) < 2:
        return
    min_recordings = _MIN_RECORDINGS
    if options.task.is_classification:  # A column with a value for each class restates the label.
        min_recordings = max(min_recordings, len(distinct_labels) + 1)

    for series_column, cells in inputs.items():
        recording_of_row = _as_recordings(cells, label_of_row, min_recordings)
        if recording_of_row is None:
            continue
        other_inputs = inputs.drop(columns=series_column)
        time_column = _find_time_column(path, other_inputs, recording_of_row, options)
        if time_column is not None:
            raise InputError(
                f"{path} looks like a long table of signals: each '{series_column}' has one label "
                f"and many rows, at even steps of '{time_column}'. To predict a label for each "
                f"recording, name '{series_column}' as {setting('series_column')} and "
                f"'{time_column}' as {setting('time_column')}. To predict each row by itself, "
                f"name '{series_column}' as {setting('group_column')}."
            )


def _as_recordings(
    cells: pd.Series, label_of_row: np.ndarray, min_recordings: int
) -> np.ndarray | None:
    """Return the number of each row's recording, or None if the column cannot name recordings."""
    # One fraction rules a column out, which spares a wide table of measurements the work below.
    if cells.dtype.kind == "f" and pd.notna(cells.iloc[0]) and cells.iloc[0] % 1:
        return None

    recording_of_row, names = pd.factorize(cells, use_na_sentinel=False)
    row_counts = np.bincount(recording_of_row)
    if len(names) < min_recordings or np.median(row_counts) < _MIN_RECORDING_ROWS:
        return None

    label_of_recording = np.empty(len(names), int)
    label_of_recording[recording_of_row] = label_of_row
    if (label_of_recording[recording_of_row] != label_of_row).any():
        return None
    return recording_of_row


def _find_time_column(
    path: Path, inputs: pd.DataFrame, recording_of_row: np.ndarray, options: ReadOptions
) -> str | None:
    """Return the first column that advances evenly within each recording, if there is one."""
    # A column that numbers the table's rows advances evenly too, so only its name can tell.
    row_counters = [name for name in id_columns(inputs) if not _TIME_NAME.search(name)]
    for name, cells in inputs.drop(columns=row_counters).items():
        is_filled = cells.notna().to_numpy()
        times = _as_times(path, cells[is_filled], options)
        if times is not None and _advance_evenly(times, recording_of_row[is_filled]):
            return str(name)
    return None


def _as_times(path: Path, cells: pd.Series, options: ReadOptions) -> np.ndarray | None:
    """Return some filled cells as times, or None if they are not all numbers or all timestamps."""
    if cells.empty:
        return None
    is_text = cells.dtype.kind not in NUMERIC_KINDS
    if is_text and not is_number(cells.iloc[0]) and not dates.looks_like_dates(cells):
        return None
    try:
        return sampling.read_times(path, cells, options)
    except InputError:
        return None


def _advance_evenly(times: np.ndarray, recording_of_row: np.ndarray) -> bool:
    """Return whether most of the intervals within the recordings are about equal, and not 0."""
    order = np.lexsort((times, recording_of_row))
    is_within_recording = np.diff(recording_of_row[order]) == 0
    intervals = np.diff(times[order])[is_within_recording]
    if len(intervals) < _MIN_RECORDING_ROWS:
        return False

    step = np.median(intervals)
    is_even = np.abs(intervals - step) < sampling.STEP_TOLERANCE * step
    return bool(is_even.mean() >= _MIN_EVEN_INTERVALS)
