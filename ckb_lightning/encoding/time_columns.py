"""Finding the dates and counters that a classifier must not go by.

Labelled data is often collected class by class, so that its date or its serial number gives the
class away. Cross-validation cannot show that, as it holds in every fold. But if the whole target
lies outside the source's period, nothing in the source says what such a column means there. It is
then ignored. A regression keeps it, as it can follow a trend.

A *counter* is a column of whole numbers, such as a year, a batch or a time in seconds. The
*encoded* columns are the numbers that the network takes. A date has several: the days elapsed, and
its place in the year, the week and the day.
"""

from collections.abc import Iterator

import numpy as np

from ckb_lightning.core.schema import Field, Schema, positional_names
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.fields import CYCLE_DAYS

#: The target lies outside the source's period if at least this fraction of its rows do. That allows
#: for a day that both share, and for a few stray cells.
_MIN_OUTSIDE_FRACTION = 0.9
#: A date's place in a cycle is kept if the source goes round it about twice, which tells a season
#: from the order of collecting.
_MIN_CYCLES = 1.85
#: Counters are ignored only if they are at most this fraction of the columns of numbers. If most
#: have moved, that is another sensor's offset, which adapting can mend.
_MAX_COUNTER_FRACTION = 0.5
#: A difference counts as whole if it is this close to a whole number, as float32 rounds.
_ROUNDING = 1e-3


def has_time_candidates(source: Domain, schema: Schema) -> bool:
    """Return whether a classifier's source has a date or a counter among its columns."""
    if not schema.task.is_classification or schema.kind not in ("vectors", "texts"):
        return False
    values = source.rows.encoded_columns()
    if not values.size:  # Sparse rows and plain texts give no columns.
        return False
    fields = _scalar_fields(schema)
    return any(_may_tell_time(field, values[:, start]) for field, start in fields)


def find_time_columns(source: Domain, target: Domain, schema: Schema) -> dict[str, list[int]]:
    """Return the encoded columns to ignore, by the name of the date or counter that they are from.

    ``has_time_candidates`` must be true of the source.
    """
    source_values = source.rows.encoded_columns()
    target_values = target.rows.encoded_columns()
    if not target_values.size:
        return {}

    dates = {}
    counters = {}
    fields = list(_scalar_fields(schema))
    for field, start in fields:
        cells = source_values[:, start]
        is_missing = target.missing_cells.get(field.name, np.zeros(len(target), dtype=bool))
        target_cells = target_values[~is_missing, start]
        if not _may_tell_time(field, cells) or not _lie_outside(target_cells, cells):
            continue
        if field.kind == "date":
            parts = _unproven_date_parts(field, period=float(np.ptp(cells)))
            dates[field.name] = [start + part for part in parts]
        else:
            counters[field.name] = [start]

    n_numbers = sum(field.kind == "number" for field, _ in fields)
    if len(counters) > _MAX_COUNTER_FRACTION * n_numbers:
        return dates
    return dates | counters


def _scalar_fields(schema: Schema) -> Iterator[tuple[Field, int]]:
    """Yield each column of numbers or dates, with the index of its first encoded column."""
    fields = schema.fields
    if not fields:  # An array is taken as a table of plain numbers.
        fields = [Field(name, kind="number") for name in positional_names(schema.shape[0])]

    start = 0
    for field in fields:
        if field.kind in ("number", "date"):
            yield field, start
        start += len(field.columns)


def _may_tell_time(field: Field, cells: np.ndarray) -> bool:
    """Return whether a column is a date, or has whole numbers that are not all the same."""
    if field.kind == "date":
        return True
    if field.flagged:  # A gap has been filled with a number near the median, and not a whole one.
        cells = cells[~np.isclose(cells, field.fill - field.offset)]
    # The cells may have lost an offset that is not whole, so their differences are tested.
    steps = cells - cells[:1]
    return bool(steps.any() and np.allclose(steps, steps.round(), rtol=0, atol=_ROUNDING))


def _lie_outside(target_cells: np.ndarray, source_cells: np.ndarray) -> bool:
    if not len(target_cells):
        return False
    is_outside = (target_cells < source_cells.min()) | (target_cells > source_cells.max())
    return bool(is_outside.mean() >= _MIN_OUTSIDE_FRACTION)


def _unproven_date_parts(field: Field, period: float) -> list[int]:
    """Return the places among a date's ``parts`` of the days, and of cycles seen under twice."""
    cycle_days = CYCLE_DAYS | {"day": 1}
    proven = [name for name, length in cycle_days.items() if period >= _MIN_CYCLES * length]
    # A part's name starts with that of its cycle, as in "year sin".
    return [index for index, part in enumerate(field.parts) if part.split()[0] not in proven]
