"""Finding the dates and counters that a model must not go by.

Labelled data is often collected class by class, so that its date or its serial number gives the
class away. Cross-validation cannot show that, as it holds in every fold. But if the whole target
lies outside the source's period, nothing in the source says what such a column means there. It is
then ignored. A regression keeps it, as it can follow a trend. But if the source's labels come in
its very order, they were more likely sorted than grown, and the user is asked.

A *counter* is a column of whole numbers that is named like one, such as a year or a batch. Under
another name such a column may be a measurement, as when the target's patients are older. It is then
kept, but if it decides the class by itself, the user is asked.

The *encoded* columns are the numbers that the network takes. A date has several: the days elapsed,
and its place in the year, the week and the day.
"""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Field, Schema, positional_names
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.fields import encoded_spans, parts_of_spanned_cycles

#: The target lies outside the source's period if at least this fraction of its rows do. That allows
#: for a day that both share, and for a few stray cells.
_MIN_OUTSIDE_FRACTION = 0.9
#: A date's place in a cycle is kept if the source goes round it about twice, which tells a season
#: from the order of collecting.
_MIN_CYCLES_TO_PROVE = 1.85
#: A name that is or ends in one of these words says that a column counts time or samples.
_COUNTER_NAME = re.compile(
    r"(^|[\W_])(year|yr|quarter|month|week|day|date|time|timestamp|epoch|period|wave|batch|lot|run"
    r"|session|serial|seq|sequence|counter|index|id|no|nr)$",
    re.IGNORECASE,
)
#: A column decides the class if its bins leave under this fraction of the errors of a constant.
_MAX_ERRORS_LEFT = 0.25
#: It is cut into at most this many bins for that.
_MAX_BINS = 20
#: A bin has at least about this many rows, as a few are of one class by chance.
_ROWS_PER_BIN = 10
#: Labels come in a column's order if their rank correlation is this fraction of the highest that
#: the ties allow. A real trend is seldom so free of noise.
_MIN_ORDERED_CORRELATION = 0.995
#: Counters are ignored only if they are at most this fraction of the columns of numbers. If most
#: have moved, that is another sensor's offset, which adapting can mend.
_MAX_COUNTER_FRACTION = 0.5
#: A difference counts as whole if it is this close to a whole number, as float32 rounds.
_ROUNDING = 1e-3


def has_time_candidates(source: Domain, schema: Schema) -> bool:
    """Return whether a source has a date or a counter among its columns."""
    if schema.kind not in ("vectors", "texts"):
        return False
    values = source.rows.encoded_columns()
    if not values.size:  # Sparse rows and plain texts give no columns.
        return False
    fields = _scalar_fields(schema)
    return any(_may_tell_time(field, values[:, start]) for field, start in fields)


def find_time_columns(
    source: Domain, target: Domain, schema: Schema, allow_leakage: bool
) -> dict[str, list[int]]:
    """Return the encoded columns to ignore, by the name of the date or counter that they are from.

    ``has_time_candidates`` must be true of the source.

    Raises:
        InputError: If a column that may be either a counter or a measurement decides the class, or
            if a regression's labels come in the order of a date or a counter. ``allow_leakage``
            allows both.
    """
    source_values = source.rows.encoded_columns()
    target_values = target.rows.encoded_columns()
    if not target_values.size:
        return {}

    fields = list(_scalar_fields(schema))
    outside = []
    for field, start in fields:
        cells = source_values[:, start]
        is_missing = target.missing_cells.get(field.name, np.zeros(len(target), dtype=bool))
        if _may_tell_time(field, cells) and _lie_outside(target_values[~is_missing, start], cells):
            outside.append((field, start))

    n_numbers = sum(field.kind == "number" for field, _ in fields)
    n_counters = sum(field.kind == "number" for field, _ in outside)
    if n_counters > _MAX_COUNTER_FRACTION * n_numbers:
        outside = [(field, start) for field, start in outside if field.kind == "date"]

    ignored = {}
    is_classifier = schema.task.is_classification
    decides_label = _decides_class if is_classifier else _orders_labels
    for field, start in outside:
        cells = source_values[:, start]
        if is_classifier and field.kind == "date":
            parts = _unproven_date_parts(field, period=float(np.ptp(cells)))
            ignored[field.name] = [start + part for part in parts]
        elif is_classifier and _COUNTER_NAME.search(field.name):
            ignored[field.name] = [start]
        elif not allow_leakage and decides_label(cells, source):
            raise InputError(
                f"The column '{field.name}' nearly decides the label in {source.name}, and "
                f"{target.name} lies outside its range. If it only says when a row was collected, "
                f"drop it with {setting('exclude_columns')}. If the label truly follows it, add "
                f"{setting('allow_leakage', True)}."
            )
    return ignored


def _orders_labels(cells: np.ndarray, source: Domain) -> bool:
    """Return whether sorting by a column nearly sorts one of a regression's labels too."""
    assert source.labels is not None
    if len(cells) < 2 * _ROWS_PER_BIN:
        return False
    times = pd.Series(cells).rank()
    for _, ranks in pd.DataFrame(source.labels).rank().items():
        if ranks.nunique() == 1:
            continue
        highest = np.corrcoef(np.sort(times), np.sort(ranks))[0, 1]
        if abs(times.corr(ranks)) > _MIN_ORDERED_CORRELATION * highest:
            return True
    return False


def _decides_class(cells: np.ndarray, source: Domain) -> bool:
    """Return whether the commonest class in each bin of a column is nearly always the right one."""
    n_bins = min(len(cells) // _ROWS_PER_BIN + 1, _MAX_BINS)
    bins = pd.qcut(cells, n_bins, labels=False, duplicates="drop")
    counts = pd.crosstab(bins, source.labels).to_numpy()  # It is (bins, classes).
    errors = counts.sum() - counts.max(1).sum()
    errors_of_a_constant = counts.sum() - counts.sum(0).max()
    return bool(errors < _MAX_ERRORS_LEFT * errors_of_a_constant)


def _scalar_fields(schema: Schema) -> Iterator[tuple[Field, int]]:
    """Yield each column of numbers or dates, with the index of its first encoded column."""
    fields = schema.fields
    if not fields:  # An array is taken as a table of plain numbers.
        fields = [Field(name, kind="number") for name in positional_names(schema.shape[0])]

    for field, span in encoded_spans(fields):
        if field.kind in ("number", "date"):
            yield field, span.start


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
    proven = parts_of_spanned_cycles(period, _MIN_CYCLES_TO_PROVE)
    return [index for index, part in enumerate(field.parts) if part not in proven]
