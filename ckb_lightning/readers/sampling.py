"""Read the times of a long table, and bring each recording's readings to evenly spaced steps.

A *long table* has a row for each time of each *recording*, with a column for each channel. A
network for signals counts in *steps* and knows no clock, so a step must be equally long in all
recordings. It is the usual interval between two rows of the *source*, the labelled data that the
model learns from. A *drop-out* is a lost reading, which is NaN here and is bridged later.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import dates
from ckb_lightning.readers.numbers import is_number, refuse_bad_cells, to_numbers
from ckb_lightning.readers.options import ReadOptions

#: An interval counts as a whole number of steps if it is within this many steps of one. That allows
#: for a clock's jitter, for rounded times and for the lengths of months.
STEP_TOLERANCE = 0.25
#: Two rates of sampling count as the same if they differ by up to this fraction.
RATE_TOLERANCE = 0.05
#: A recording is resampled if its interval is up to this many times longer or shorter than a step.
#: Beyond that, its times are more likely in another unit.
_MAX_STEP_RATIO = 4
#: A gap of up to this many steps is always bridged. A longer one must be under half the recording.
_MAX_SHORT_GAP_STEPS = 10
_SECONDS_PER_DAY = 86_400
#: The range of the numbers that may be dates with no separators.
_COMPACT_DATES = (19000101, 20991231)

_EVEN_STEPS_REMEDY = (
    "To take the rows as evenly spaced, number them 0, 1, 2 in the time column of both domains, "
    "and fit the model on those."
)


def read_times(path: Path, cells: pd.Series, options: ReadOptions) -> np.ndarray:
    """Return a column of numbers as it is, and one of timestamps or durations in seconds.

    Raises:
        InputError: If a cell is missing, or is not of the same kind as the first.
    """
    if cells.dtype.kind == "m":
        times = cells.dt.total_seconds().to_numpy()
    elif cells.dtype.kind == "M":
        times = _seconds_from_start(cells)
    elif is_number(cells.iloc[0]):
        times = to_numbers(path, cells.to_frame(), options.decimal)[:, 0]
        _refuse_compact_dates(path, cells.name, times)
    else:
        times = _parse_timestamps(path, cells, options)

    remedy = (
        f"Give every row a number, or every row a timestamp, or check {setting('time_column')}."
    )
    refuse_bad_cells(path, cells, ~np.isfinite(times), fault="is no time", remedy=remedy)
    return times


def _refuse_compact_dates(path: Path, name: object, times: np.ndarray) -> None:
    """Refuse dates such as 20240131, which as numbers leap at the end of each month."""
    if not (_COMPACT_DATES[0] <= times.min() and times.max() <= _COMPACT_DATES[1]):
        return
    digits = pd.Series(np.unique(times)).map("{:.15g}".format)
    if pd.to_datetime(digits, format="%Y%m%d", errors="coerce").notna().all():
        raise InputError(
            f"The column '{name}' of {path} seems to hold dates such as {digits[0]}. Write them "
            f"with hyphens, as in 2024-01-31. {_EVEN_STEPS_REMEDY}"
        )


def usual_step(times_of_recordings: list[np.ndarray]) -> float | None:
    """Return the median of the recordings' median intervals, or None if none has two times.

    Of two middle values it takes the shorter, so that the step is one that a recording has.
    """
    steps = [np.median(np.diff(times)) for times in times_of_recordings if len(times) > 1]
    if not steps:
        return None
    return float(np.quantile(steps, 0.5, method="lower"))


def check_sampling(location: str, times: np.ndarray, step: float) -> None:
    """Refuse a recording that would be more made up than measured once it has even steps.

    Args:
        location: How a message names the recording.
        times: Its times, which rise.
        step: The length of a step, in the unit of the times.
    """
    intervals = np.diff(times)
    if not len(intervals):
        return

    own_step = np.median(intervals)
    ratio = max(own_step / step, step / own_step)
    if ratio > _MAX_STEP_RATIO * (1 + RATE_TOLERANCE):
        raise InputError(
            f"{location} has a row every {own_step:g}, and the source's recordings usually have "
            f"one every {step:g}. Write all times in one unit, where timestamps count seconds, or "
            f"resample the recording. {_EVEN_STEPS_REMEDY}"
        )

    gap = intervals.max()
    if gap > max(_MAX_SHORT_GAP_STEPS * step, intervals.sum() / 2):
        raise InputError(
            f"{location} has a gap of {gap / step:,.0f} steps, which is most of its length. "
            f"Correct its times, or name its parts as two recordings. {_EVEN_STEPS_REMEDY}"
        )


def step_numbers(times: np.ndarray, step: float) -> np.ndarray | None:
    """Return the step at which each of some rising times lies, or None if they lie between steps.

    Example:
        >>> step_numbers(np.array([5.0, 5.1, 5.31, 5.4]), step=0.1).tolist()
        [0, 1, 3, 4]
    """
    intervals = np.diff(times) / step
    whole_intervals = np.maximum(np.round(intervals), 1)
    errors = intervals - whole_intervals
    if (np.abs(errors) > STEP_TOLERANCE).any():
        return None
    # Small errors that all point one way are another rate of sampling.
    if abs(errors.sum()) > max(RATE_TOLERANCE * intervals.sum(), STEP_TOLERANCE):
        return None
    return np.concatenate([[0], np.cumsum(whole_intervals)]).astype(int)


def place_readings(readings: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return readings (times, channels) as a signal (channels, steps). A skipped step is NaN."""
    signal = np.full((readings.shape[1], steps[-1] + 1), np.nan, np.float32)
    signal[:, steps] = readings.T
    return signal


def resample(readings: np.ndarray, times: np.ndarray, step: float) -> np.ndarray:
    """Return readings (times, channels) as a signal (channels, steps), by linear interpolation.

    A channel with no reading at all stays NaN.
    """
    positions = (times - times[0]) / step
    steps = np.arange(round(positions[-1]) + 1)
    signal = np.full((readings.shape[1], len(steps)), np.nan, np.float32)
    for channel, values in enumerate(readings.T):
        is_known = ~np.isnan(values)
        if is_known.any():
            signal[channel] = np.interp(steps, positions[is_known], values[is_known])
    return signal


def _parse_timestamps(path: Path, cells: pd.Series, options: ReadOptions) -> np.ndarray:
    """Return a column of written dates in seconds, with NaN for a cell that is none."""
    # pandas parses the usual form many times faster than ``dates.to_days``, which knows the others.
    timestamps = pd.to_datetime(cells.astype(str), format="ISO8601", errors="coerce", utc=True)
    if timestamps.notna().all():
        return _seconds_from_start(timestamps)

    location = f"{path}, column '{cells.name}'"
    dayfirst = dates.day_comes_first(location, cells.dropna(), options.dayfirst)
    days = dates.to_days(cells, dayfirst, utc=True, first_year=dates.FIRST_TWO_DIGIT_YEAR)
    return days * _SECONDS_PER_DAY


def _seconds_from_start(timestamps: pd.Series) -> np.ndarray:
    """Return the seconds since the earliest timestamp, which keeps fractions of a second exact."""
    return (timestamps - timestamps.min()).dt.total_seconds().to_numpy()
