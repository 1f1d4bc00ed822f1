"""Read a long table as signals, one for each recording.

A *long table* has a row for each time of each recording, in any order. The user names the column of
the recordings (``series_column``) and that of the times (``time_column``). The other inputs are the
*channels*. A label, an id, a group and a weight belong to a whole recording.

``find_recordings`` gives a table with one row for each recording, from which those are read as from
any table. ``read_signals`` then gives the inputs. A model remembers the names of its *source's*
channels and the length of its step, and later tables are read by those.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import sampling
from ckb_lightning.readers.column_roles import find_named_column, require_columns
from ckb_lightning.readers.domain import ITEM_COLUMN, ArrayRows, Domain
from ckb_lightning.readers.id_columns import id_columns
from ckb_lightning.readers.labels import cell_key, natural_key
from ckb_lightning.readers.numbers import (
    MAX_MAGNITUDE,
    is_missing,
    is_missing_code,
    refuse_bad_cells,
    to_numbers,
)
from ckb_lightning.readers.one_table import find_missing_labels
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.signals import complete_signals, stack_signals
from ckb_lightning.storage.size_limits import check_dense_size


@dataclass
class Recordings:
    """The recordings of a long table, in the order of their names.

    Attributes:
        table: A row for each recording, with the cells of its earliest row, and its name in
            ``ITEM_COLUMN``. Its label, id, group and weight come from any row that has them.
        rows: For each recording, the positions of its rows in the long table, in order of time.
        times: The time of each of the long table's rows.
    """

    table: pd.DataFrame
    rows: list[np.ndarray]
    times: np.ndarray

    @property
    def names(self) -> list[str]:
        """The name of each recording."""
        return self.table[ITEM_COLUMN].tolist()

    def select(self, positions: np.ndarray) -> Self:
        """Return the recordings at some positions."""
        rows = [self.rows[position] for position in positions]
        return replace(self, table=self.table.iloc[positions], rows=rows)


def find_recordings(
    path: Path, frame: pd.DataFrame, label_columns: list[str], options: ReadOptions
) -> Recordings:
    """Sort a long table's rows into recordings.

    Args:
        path: The table's file, for messages.
        frame: All of the table's cells.
        label_columns: The names of its label columns, if it has any.
        options: The names of the columns of recordings, times, ids, groups and weights.

    Raises:
        InputError: If a row lacks its recording or its time, if a time repeats within a recording,
            or if a recording has two labels, ids, groups or weights.
    """
    series_column, time_column = _require_series_and_time(path, frame, options)
    names, recording_of_row = _number_recordings(path, frame[series_column])
    times = sampling.read_times(path, frame[time_column], options)

    order = np.lexsort((times, recording_of_row))
    starts = np.searchsorted(recording_of_row[order], np.arange(len(names)))
    table = frame.iloc[order[starts]].assign(**{ITEM_COLUMN: names})
    recordings = Recordings(table, np.split(order, starts[1:]), times)
    _refuse_repeated_times(path, frame[time_column], recordings)

    for column, is_absent in _recording_columns(path, frame, label_columns, options).items():
        cells = frame[column]
        rows = _rows_with_value(path, cells, is_absent, recordings)
        table[column] = cells.iloc[rows].set_axis(table.index)
    return recordings


def read_signals(
    path: Path, inputs: pd.DataFrame, recordings: Recordings, options: ReadOptions
) -> Domain:
    """Return some recordings as a domain of signals, with no labels or items yet.

    Args:
        path: The table's file, for messages.
        inputs: The possible channels, with all the rows of the long table.
        recordings: The recordings to read.
        options: A model's ``channel_names`` and ``time_step``, if there is one. Whatever is
            inferred is added to its ``notes``.

    Raises:
        InputError: If a channel is absent or holds no numbers, or a recording's times do not suit
            the source's.
    """
    rows_in_file_order = np.sort(np.concatenate(recordings.rows))
    own_inputs = inputs.iloc[rows_in_file_order]
    channels = _choose_channels(path, own_inputs, options)
    values = _read_channels(path, own_inputs[channels], options)

    readings = [values[np.searchsorted(rows_in_file_order, rows)] for rows in recordings.rows]
    times = [recordings.times[rows] for rows in recordings.rows]
    step = options.time_step or sampling.usual_step(times)
    if step is None:
        raise InputError(
            f"Every recording of {path} has only one row. {setting('series_column')} must name "
            "the column whose value all the rows of a recording share."
        )
    if options.is_source and not options.channel_names:
        _refuse_constant_columns(path, channels, readings)
        options.notes.append(f"channels, with a step of {step:g}: {short_list(channels)}")

    signals = _with_even_steps(path, recordings.names, readings, times, step, options)
    padded = stack_signals(path, signals, replace(options, channels_last=False))
    return Domain(
        str(path),
        ArrayRows(complete_signals(path, padded, options)),
        unused=inputs.columns.difference(channels).tolist(),
        reading={"channel_names": channels, "time_step": step},
    )


# Recordings


def _require_series_and_time(
    path: Path, frame: pd.DataFrame, options: ReadOptions
) -> tuple[str, str]:
    """Return the table's spellings of the columns of recordings and of times."""
    if not options.series_column or not options.time_column:
        raise InputError(
            f"A long table of signals needs both {setting('series_column')} and "
            f"{setting('time_column')}. If {path} has no times, add a column that counts its rows."
        )
    if options.labels_elsewhere:
        raise InputError(
            f"The labels of a long table go in a column of it. Add them to {path}, and name that "
            f"column with {setting('label_column')}."
        )
    (series_column,) = require_columns(path, frame, [options.series_column], "series_column")
    (time_column,) = require_columns(path, frame, [options.time_column], "time_column")
    return series_column, time_column


def _number_recordings(path: Path, cells: pd.Series) -> tuple[list[str], np.ndarray]:
    """Return the recordings' sorted names, and the index among those of each row's recording."""
    is_blank = is_missing(cells, missing_values=[])  # A word such as "NA" is a valid name.
    remedy = "Write the recording's name in each of its rows."
    refuse_bad_cells(path, cells, is_blank, fault="names no recording", remedy=remedy)

    cell_indices, distinct_cells = pd.factorize(cells)
    keys = [cell_key(cell) for cell in distinct_cells]
    names = sorted(set(keys), key=natural_key)
    return names, pd.Index(names).get_indexer(keys)[cell_indices]


def _refuse_repeated_times(path: Path, time_cells: pd.Series, recordings: Recordings) -> None:
    for name, rows in zip(recordings.names, recordings.rows, strict=True):
        is_repeat = np.diff(recordings.times[rows]) == 0
        if is_repeat.any():
            first = is_repeat.argmax()
            cells = time_cells.iloc[rows[first : first + 2]]
            raise InputError(
                f"{path}: the recording '{name}' has the time {cells.iloc[0]} twice in the column "
                f"'{cells.name}', in rows {cells.index[0]} and {cells.index[1]}. Keep one row for "
                "each time, with a column for each channel, or write the times more exactly. If "
                "these are two recordings, give each a name of its own."
            )


def _recording_columns(
    path: Path, frame: pd.DataFrame, label_columns: list[str], options: ReadOptions
) -> dict[str, np.ndarray]:
    """Return the columns that describe whole recordings, each with a mask of its missing cells."""
    masks = {}
    for setting_name in ("id_column", "group_column", "weight_column"):
        column = find_named_column(setting_name, path, frame, options)
        if column is not None:
            masks[column] = is_missing(frame[column], missing_values=[])
    for column in label_columns:
        masks[column] = find_missing_labels(path, frame[[column]], options)[:, 0]
    return masks


def _rows_with_value(
    path: Path, cells: pd.Series, is_absent: np.ndarray, recordings: Recordings
) -> list[int]:
    """Return for each recording the position of a row that has its one value in a column.

    A recording whose cells are all missing gets its first row.
    """
    cell_indices, distinct_cells = pd.factorize(cells)
    keys = pd.Series([cell_key(cell) for cell in distinct_cells], dtype=object)
    value_of_cell, _ = pd.factorize(keys)  # Cells such as 5 and 5.0 are one value.

    chosen_rows = []
    for name, rows in zip(recordings.names, recordings.rows, strict=True):
        filled_rows = rows[~is_absent[rows]]
        if not len(filled_rows):
            chosen_rows.append(rows[0])
            continue

        values = value_of_cell[cell_indices[filled_rows]]
        other_rows = filled_rows[values != values[0]]
        if len(other_rows):
            raise InputError(
                f"{path}: in the recording '{name}', the column '{cells.name}' changes from "
                f"'{cells.iloc[filled_rows[0]]}' to '{cells.iloc[other_rows[0]]}' in row "
                f"{cells.index[other_rows[0]]}. It must have one value for a whole recording. "
                "Correct it, or cut the recording there and give each part a name of its own."
            )
        chosen_rows.append(filled_rows[0])
    return chosen_rows


# Channels


def _choose_channels(path: Path, inputs: pd.DataFrame, options: ReadOptions) -> list[str]:
    """Return the columns that are channels: a model's in its order, or else all but row numbers."""
    if options.channel_names:
        channels = require_columns(path, inputs, options.channel_names)
        new_columns = inputs.columns.difference([*channels, *options.unused], sort=False)
        if len(new_columns):
            names = short_list(new_columns)
            warn(f"Ignored column(s) of {path} that the model's source lacks: {names}.")
        return channels

    ids = id_columns(inputs)
    if ids:
        options.notes.append(f"left out, as they only number the rows: {short_list(ids)}")
    channels = inputs.columns.difference([*ids, *options.unused], sort=False).tolist()
    if not channels:
        raise InputError(
            f"{path} has no channel beside its recordings, times and labels. Give it a column of "
            "numbers for each."
        )
    return channels


def _read_channels(path: Path, cells: pd.DataFrame, options: ReadOptions) -> np.ndarray:
    """Return the readings (rows, channels), with NaN for a missing one. Refuse any other cell."""
    values = to_numbers(path, cells, options.decimal, options.notes)
    remedy = "A channel holds numbers. Correct the cell, or leave it blank."
    if not options.channel_names:
        remedy += (
            f" If the column is no channel, name it in {setting('exclude_columns')}, or as "
            f"{setting('group_column')} if it says whose recording it is."
        )

    for channel, (_, column) in enumerate(cells.items()):
        is_usable = np.abs(values[:, channel]) < MAX_MAGNITUDE  # NaN compares as false.
        is_absent = is_missing(column, options.missing_values)
        refuse_bad_cells(path, column, ~is_usable & ~is_absent, "is not a usable number", remedy)
    values[is_missing_code(values, options.missing_values)] = np.nan
    return values


def _refuse_constant_columns(path: Path, channels: list[str], readings: list[np.ndarray]) -> None:
    """Refuse a column that differs only between recordings, as a person's or a class's number does.

    A model would learn it in place of the signals.
    """
    # ``fmin`` and ``fmax`` pass over NaN. Both results are (recordings, channels).
    lowest = np.array([np.fmin.reduce(values) for values in readings])
    highest = np.array([np.fmax.reduce(values) for values in readings])
    varies_within = (highest > lowest).any(axis=0)
    varies_between = np.fmax.reduce(highest) > np.fmin.reduce(lowest)

    is_constant = varies_between & ~varies_within
    if is_constant.any():
        raise InputError(
            f"The column '{channels[is_constant.argmax()]}' of {path} never changes within a "
            f"recording, so it is no channel. Name it in {setting('exclude_columns')}, or as "
            f"{setting('group_column')} if it says whose recording it is."
        )


def _with_even_steps(
    path: Path,
    names: list[str],
    readings: list[np.ndarray],
    times: list[np.ndarray],
    step: float,
    options: ReadOptions,
) -> list[np.ndarray]:
    """Return each recording's readings (times, channels) as a signal (channels, steps)."""
    for name, own_readings, own_times in zip(names, readings, times, strict=True):
        location = f"The recording '{name}' of {path}"
        if np.isnan(own_readings).all():
            raise InputError(f"{location} has no reading in any channel. Remove it.")
        sampling.check_sampling(location, own_times, step)

    longest = max(np.ptp(own_times) for own_times in times) / step
    n_values = readings[0].shape[1] * round(longest)
    check_dense_size(path, len(names), n_values, remedy="Cut the longest recordings into windows")

    signals = []
    resampled_names = []
    for name, own_readings, own_times in zip(names, readings, times, strict=True):
        steps = sampling.step_numbers(own_times, step)
        if steps is None:
            signals.append(sampling.resample(own_readings, own_times, step))
        else:
            signals.append(sampling.place_readings(own_readings, steps))

        # A recording at half the rate lies on the steps, but skips every other one.
        if steps is None or steps[-1] >= 2 * (len(steps) - 1) > 0:
            resampled_names.append(name)

    if resampled_names:
        warn(
            f"{len(resampled_names):,} recording(s) of {path} are sampled unevenly or at another "
            f"rate, and are interpolated to the source's step of {step:g}: "
            f"{short_list(resampled_names)}."
        )
    return signals
