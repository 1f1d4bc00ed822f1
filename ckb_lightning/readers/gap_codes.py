"""Deal with gap codes, such as -9999, that the user has not named.

A few rows with such a code are left out of training as outliers, and the model reads their codes as
gaps when it predicts. But if a code is common in the source, it sets the column's scale, and every
model but the trees then loses what the true values say. It may then be a true value too, so the fit
stops and asks.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Schema, positional_names
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import ArrayRows, Domain
from ckb_lightning.readers.numbers import USUAL_CODES
from ckb_lightning.readers.options import ReadOptions

#: The fewest and the most rows that a code is looked for in, as fractions. A rarer one makes
#: outliers. A commoner one is the column's usual value, as 0 is in many amounts.
_CODE_FRACTIONS = (0.05, 0.5)
#: A code lies further from the column's other values than this many times their range.
_MIN_DISTANCE = 10
#: Those have to include this many different numbers, or they are levels and have no scale.
_MIN_OTHER_VALUES = 10
#: The search goes by a random sample of the source with about this many cells.
_SAMPLE_CELLS = 2**22
#: Wider vectors that share one unit are embeddings, pixels or spectra, and not typed-in columns.
_MAX_PLAIN_TABLE_WIDTH = 100
#: No usual code is as large as this.
_BEYOND_ALL_CODES = 1e10


def check_gap_codes(source: Domain, schema: Schema, missing_values: Sequence[str] | None) -> None:
    """Refuse a source of dense vectors whose lowest or highest value in a column looks like a code.

    An empty list of ``missing_values`` says that every value is a true one.
    """
    if _are_all_values_true(missing_values):
        return
    if not isinstance(source.rows, ArrayRows) or not source.rows.are_vectors:
        return

    width = source.rows.shape[0]
    rows = np.random.default_rng(0).permutation(len(source))[: _SAMPLE_CELLS // width + 1]
    sample = source.rows.array[rows]
    names = source.columns or positional_names(width)
    offsets = {field.name: field.offset for field in schema.fields}  # The reader subtracted them.

    for extremes in (sample.min(0), sample.max(0)):
        fractions = (sample == extremes).mean(0)
        is_common = (_CODE_FRACTIONS[0] <= fractions) & (fractions < _CODE_FRACTIONS[1])
        for column in np.flatnonzero(is_common):
            if _lies_far_apart(extremes[column], sample[:, column]):
                name = names[column]
                code = float(extremes[column]) + offsets.get(name, 0)
                remedy = "blank those cells"
                if not _is_true_value_elsewhere(code, sample, source):
                    marks = [*(missing_values or ["NA"]), f"{code:.10g}"]
                    remedy = f"add {setting('missing_values', marks)}"
                raise InputError(
                    f"The column '{name}' of {source.name} has {code:.10g} in "
                    f"{fractions[column]:.0%} of its rows, far from all its other values. If that "
                    f"stands for a gap, {remedy}. If it is a true value, add "
                    f"{setting('missing_values', [])}."
                )


def find_gap_rules(
    source: Domain, schema: Schema, missing_values: Sequence[str] | None
) -> list[list[float]]:
    """Return a schema's ``gap_rules``, once it has its scaling and its fills.

    A usual code counts as a gap in a column of numbers if it lies far from all that the source has
    there. An empty list of ``missing_values`` says that every value is a true one.
    """
    # An array has its fills in the schema, and a table in its fields. A column with an offset has
    # had that subtracted from its codes too.
    fills = dict(enumerate(schema.fills))
    flags = set()
    for field in schema.fields:
        if field.kind == "number" and not field.offset:
            index = schema.columns.index(field.name)
            fills[index] = field.fill
            if field.flagged:
                flags.add(index + 1)
    is_table = schema.own_units or len(fills) <= _MAX_PLAIN_TABLE_WIDTH
    if _are_all_values_true(missing_values) or not fills or not is_table:
        return []

    rules = []
    for index, cells in enumerate(source.rows.encoded_columns().T):
        low_code, high_code = -_BEYOND_ALL_CODES, _BEYOND_ALL_CODES
        if index in fills:
            low_code, high_code = _nearest_far_codes(cells)
        rules.append([low_code, high_code, fills.get(index, 0.0), float(index in flags)])
    return rules


def _are_all_values_true(missing_values: Sequence[str] | None) -> bool:
    """Return whether the user has said that no value is a code, which an empty list does."""
    return missing_values is not None and not missing_values


def _nearest_far_codes(cells: np.ndarray) -> tuple[float, float]:
    """Return the first usual codes that lie far below and far above a column's true values.

    They are stored in place of the column's extremes, which would be single rows' cells. A code
    that the column has counts among its true values, unless it is rare and lies far apart.
    """
    codes = np.array(USUAL_CODES, dtype=np.float32)
    for code in np.intersect1d([cells.min(), cells.max()], codes):
        is_code = cells == code
        if is_code.mean() < _CODE_FRACTIONS[0] and _lies_far_apart(code, cells):
            cells = cells[~is_code]

    lowest, highest = float(cells.min()), float(cells.max())
    if lowest == highest:  # The column has no scale to judge by.
        return -_BEYOND_ALL_CODES, _BEYOND_ALL_CODES

    reach = _MIN_DISTANCE * (highest - lowest)
    below = codes[codes < lowest - reach].max(initial=-_BEYOND_ALL_CODES)
    above = codes[codes > highest + reach].min(initial=_BEYOND_ALL_CODES)
    return float(below), float(above)


def check_signal_gap_codes(name: Path, signals: np.ndarray, options: ReadOptions) -> None:
    """Refuse signals (rows, channels, time) in which a channel seems to have an unnamed code.

    One such reading can outweigh the rest of its signal, so even a rare code is refused, and in a
    target too. A sensor may truly spike, so only the codes that people usually write are sought.
    """
    if options.missing_values is not None:
        return
    for channel, readings in enumerate(signals.swapaxes(0, 1)):
        readings = readings[~np.isnan(readings)]
        for code in np.intersect1d([readings.min(initial=0), readings.max(initial=0)], USUAL_CODES):
            if _lies_far_apart(code, readings):
                raise InputError(
                    f"Channel {channel} of {name} has {code:.0f} in {(readings == code).sum():,} "
                    "reading(s), far from all its other values. If that stands for a gap, add "
                    f"{setting('missing_values', ['NA', f'{code:.0f}'])}. If it is a true value, "
                    f"add {setting('missing_values', [])}."
                )


def _is_true_value_elsewhere(code: float, sample: np.ndarray, source: Domain) -> bool:
    """Return whether a label or another column has the code, as ``missing_values`` covers all."""
    assert source.labels is not None
    if (pd.to_numeric(source.labels.ravel(), errors="coerce") == code).any():
        return True
    columns = sample.T[(sample == code).any(0)]
    return not all(_lies_far_apart(code, cells) for cells in columns)


def _lies_far_apart(value: float, cells: np.ndarray) -> bool:
    others = np.unique(cells[cells != value]).astype(float)
    if len(others) < _MIN_OTHER_VALUES:
        return False
    distance = np.abs(others - value).min()
    return bool(distance > _MIN_DISTANCE * np.ptp(others))
