"""Signals of different lengths, and with drop-outs. NaN marks both."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.storage.files import check_dense_size


def stacked(name: Path, signals: Sequence[Any], options: ReadOptions) -> np.ndarray:
    """A list of (channels, time), or of (time,), as one array with NaN after each one's end."""
    rows = [np.asarray(signal, np.float32) for signal in signals]
    rows = [np.atleast_2d(row.T if options.channels_last else row) for row in rows]
    if len(channels := sorted({len(row) for row in rows})) > 1:
        raise InputError(
            f"The signals of {name} have {listing(channels)} channels. Give each as (channels, "
            "time) with the same channels, or as (time, channels) with "
            f"{setting('channels_last', True)}."
        )
    longest = max(row.shape[1] for row in rows)
    check_dense_size(name, len(rows), channels[0] * longest, "Cut the longest signals into windows")
    whole = np.full((len(rows), channels[0], longest), np.nan, np.float32)
    for place, row in zip(whole, rows, strict=True):
        place[:, : row.shape[1]] = row
    return whole.transpose(0, 2, 1) if options.channels_last else whole


def completed(name: Path, signals: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Drop-outs are bridged, and a short signal is repeated to the source's length.

    Repeating leaves the mean and the peak of a kernel's response about as they were. If some are
    longer than the source's, the others end in NaN, so that none depends on its company.
    """
    known = len(options.signal_mean) == signals.shape[1]
    steps, gaps = max(signals.shape[2], options.steps * known), np.isnan(signals)
    usual = options.steps if known else steps
    if steps == signals.shape[2] and not gaps.any():
        return signals
    if (empty := gaps.all((1, 2))).any():
        raise InputError(f"Row {empty.argmax()} of {name} holds only NaN. Remove it.")
    lengths = signals.shape[2] - gaps.all(1)[:, ::-1].argmin(1)
    levels = np.array(options.signal_mean)
    if not known:
        levels = np.nansum(signals, (0, 2), dtype=float) / np.maximum((~gaps).sum((0, 2)), 1)
    whole, broken = np.full((*signals.shape[:2], steps), np.nan, np.float32), 0
    for row, length in enumerate(lengths):
        signal, missing = signals[row, :, :length].astype(np.float32), gaps[row, :, :length]
        broken += bool(missing.any())
        for channel in np.flatnonzero(missing.any(1)):
            places, values = np.flatnonzero(~missing[channel]), signal[channel]
            values[:] = (
                np.interp(range(length), places, values[places]) if len(places) else levels[channel]
            )
        whole[row, :, : max(length, usual)] = signal[:, np.arange(max(length, usual)) % length]
    if short := np.count_nonzero(lengths < usual):
        options.notes.append(
            f"{short:,} signal(s) of under {usual} steps are repeated to that length"
        )
    if broken:
        options.notes.append(f"{broken:,} signal(s) have drop-outs, which are bridged")
    return whole
