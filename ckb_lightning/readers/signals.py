"""Preparing signals that differ in length, or that have drop-outs.

Signals are time series, held as one array (rows, channels, time). NaN marks two things there. NaN
in every channel up to the end of a row is *padding* after a short signal. Any other NaN is a
*drop-out*, which is a reading that was lost. The *source* is the labelled data that a model learns
from, and its longest signal sets the length that shorter ones are brought to.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.gap_codes import check_signal_gap_codes
from ckb_lightning.readers.numbers import is_missing_code
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.storage.size_limits import check_dense_size


def stack_signals(name: Path, signals: Sequence[np.ndarray], options: ReadOptions) -> np.ndarray:
    """Return signals of any lengths as one float32 array, in which short ones are padded with NaN.

    Args:
        name: How messages refer to the signals.
        signals: Each is (channels, time) or (time,).
        options: With ``channels_last``, the signals and the result have time before channels.

    Raises:
        InputError: If the signals differ in their number of channels, or the result is too large.
    """
    rows = []
    for signal in signals:
        row = np.asarray(signal, np.float32)
        if options.channels_last:
            row = row.T
        rows.append(np.atleast_2d(row))

    channel_counts = sorted({len(row) for row in rows})
    if len(channel_counts) > 1:
        raise InputError(
            f"The signals of {name} have {short_list(channel_counts)} channels. Give each as "
            "(channels, time) with the same channels, or as (time, channels) with "
            f"{setting('channels_last', True)}."
        )
    n_channels = channel_counts[0]
    n_steps = max(row.shape[1] for row in rows)
    # This refuses a padded array that would be too large for the memory.
    check_dense_size(
        name, len(rows), n_channels * n_steps, remedy="Cut the longest signals into windows"
    )

    padded = np.full((len(rows), n_channels, n_steps), np.nan, np.float32)
    for index, row in enumerate(rows):
        padded[index, :, : row.shape[1]] = row
    if options.channels_last:
        return padded.transpose(0, 2, 1)
    return padded


def complete_signals(name: Path, signals: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Bridge drop-outs with straight lines, and repeat short signals to the source's length.

    The default network for signals describes each by the mean and the peak of each convolution's
    response, and repeating leaves both about as they were. A signal longer than the source's is
    kept whole, and widens the array. The others are still repeated only to the source's length, and
    end in NaN after it, so that no row depends on which others came with it.

    Args:
        name: How messages refer to the signals.
        signals: An array (rows, channels, time), with NaN for padding and for drop-outs.
        options: Once there is a model, ``steps`` is its source's length, and ``signal_mean`` has
            the source's mean of each channel, which fills a channel that has no reading. Before
            there is a model, or if the model has another number of channels, the array's own length
            and means are used instead. Lines for the user are added to ``notes``.

    Returns:
        An array (rows, channels, time). It is ``signals`` itself if there was nothing to do.

    Raises:
        InputError: If a row holds only NaN, or if a reading looks like a code for a drop-out and
            is not among the ``missing_values``.
    """
    check_signal_gap_codes(name, signals, options)
    if options.missing_values:
        signals = np.where(is_missing_code(signals, options.missing_values), np.nan, signals)

    n_rows, n_channels, n_steps = signals.shape
    source_is_known = len(options.signal_mean) == n_channels
    source_length = options.steps if source_is_known else n_steps
    is_missing = np.isnan(signals)
    if n_steps >= source_length and not is_missing.any():
        return signals

    lengths = _lengths_without_padding(name, is_missing)
    if source_is_known:
        channel_means = np.array(options.signal_mean)
    else:
        channel_means = _channel_means(signals, is_missing)

    completed = np.full((n_rows, n_channels, max(n_steps, source_length)), np.nan, np.float32)
    n_bridged = 0
    for row, length in enumerate(lengths):
        signal = signals[row, :, :length].astype(np.float32)  # A copy, which is changed below.
        is_drop_out = is_missing[row, :, :length]
        if is_drop_out.any():
            _bridge_drop_outs(signal, is_drop_out, channel_means)
            n_bridged += 1
        new_length = max(length, source_length)
        repeated_steps = np.arange(new_length) % length
        completed[row, :, :new_length] = signal[:, repeated_steps]

    n_repeated = np.count_nonzero(lengths < source_length)
    if n_repeated:
        options.notes.append(
            f"{n_repeated:,} signal(s) of under {source_length} steps are repeated to that length"
        )
    if n_bridged:
        options.notes.append(f"{n_bridged:,} signal(s) have drop-outs, which are bridged")
    return completed


def _lengths_without_padding(name: Path, is_missing: np.ndarray) -> np.ndarray:
    """Return each signal's number of steps up to its last reading, and refuse one that has none."""
    is_empty_row = is_missing.all((1, 2))
    if is_empty_row.any():
        raise InputError(f"Row {is_empty_row.argmax()} of {name} holds only NaN. Remove it.")

    is_empty_step = is_missing.all(1)
    from_the_end = np.flip(is_empty_step, axis=1)
    padding_lengths = from_the_end.argmin(1)  # The index of the first step that has a reading.
    return is_missing.shape[2] - padding_lengths


def _channel_means(signals: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return the mean of each channel's readings in all the rows, or 0 if it has none."""
    totals = np.nansum(signals, (0, 2), dtype=float)
    counts = (~is_missing).sum((0, 2))
    return totals / np.maximum(counts, 1)


def _bridge_drop_outs(
    signal: np.ndarray, is_drop_out: np.ndarray, channel_means: np.ndarray
) -> None:
    """Interpolate one signal (channels, time) in place. A channel with no reading gets its mean."""
    all_steps = range(signal.shape[1])
    for channel in np.flatnonzero(is_drop_out.any(1)):
        known_steps = np.flatnonzero(~is_drop_out[channel])
        if len(known_steps):
            signal[channel] = np.interp(all_steps, known_steps, signal[channel, known_steps])
        else:
            signal[channel] = channel_means[channel]
