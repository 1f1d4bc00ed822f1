"""Find a target's rows that have a damaged cell, such as a gap code, a spike or another unit.

Adapting goes by the target's means, spreads and neighbours, so a minority of such rows would move
the predictions of all the others. They are left out of what the model adapts to.

A cell is *stray* if it lies far from both the *source*, which is the labelled data, and the bulk of
its own column in the target. So a column that has moved as a whole has no stray cell, and nor has a
long tail that the source has too. Columns with such a tail are judged on a logarithmic scale. Far
cells that hardly change their column's spread do no harm, and are taken for the ends of its tail.
"""

import numpy as np

from ckb_lightning.core.long_tails import signed_log1p
from ckb_lightning.core.schema import Schema
from ckb_lightning.readers.domain import ArrayRows, Domain

#: The bulk of a target's column is its middle half, and reaches this many times that half's width
#: further each way. So it is found as long as under a quarter of the cells are damaged.
_BULK_REACH = 1.5
#: The *usual range* of a column covers the source and that bulk. A stray cell is beyond it by more
#: than this fraction of its width.
_MARGIN = 0.25
#: Far cells count only if they multiply their column's standard deviation by more than this.
_MAX_HARMLESS_INFLATION = 1.15
#: If over this fraction of the target has a stray cell, that is a shift and no damage.
_MAX_STRAY_FRACTION = 0.3
#: The ranges come from a random sample of each domain with about this many cells.
_SAMPLE_CELLS = 2**22
#: The target is searched in chunks of about this many cells, which bounds the memory.
_CHUNK_CELLS = 2**20


def find_stray_cells(
    target: Domain, source: Domain, source_outliers: list[int], schema: Schema
) -> dict[int, int]:
    """Return the index of each target row with a stray cell, mapped to that cell's column.

    Args:
        target: The data to adapt to. Only dense vectors in memory are searched.
        source: The labelled data.
        source_outliers: The indices of the source's own damaged rows, which set no range.
        schema: How the model scales its inputs.
    """
    for domain in (source, target):
        if not isinstance(domain.rows, ArrayRows) or not domain.rows.are_vectors or not len(domain):
            return {}
    log_scales = np.array(schema.log_scales)

    def cells(domain: Domain, rows: np.ndarray) -> np.ndarray:
        return signed_log1p(domain.rows.take(rows).numpy(), log_scales)

    width = source.rows.shape[0]
    source_rows = np.delete(np.arange(len(source)), source_outliers)
    target_rows = np.arange(len(target))
    source_sample = cells(source, _sample(source_rows, width))
    target_sample = cells(target, _sample(target_rows, width))
    low, high = _usual_range(source_sample, target_sample)
    margins = _margins(high - low, schema)

    near_cells = np.ma.masked_where(
        (target_sample < low - margins) | (target_sample > high + margins), target_sample
    )
    is_harmless = target_sample.std(0) <= _MAX_HARMLESS_INFLATION * near_cells.std(0).data
    margins[is_harmless] = np.inf

    stray_columns: dict[int, int] = {}
    for rows in np.array_split(target_rows, len(target) * width // _CHUNK_CELLS + 1):
        values = cells(target, rows)
        excess = np.maximum(low - values, values - high) / margins
        is_stray = excess.max(1, initial=0) > 1
        columns = excess[is_stray].argmax(1)
        stray_columns.update(zip(rows[is_stray].tolist(), columns.tolist(), strict=True))

    if len(stray_columns) > _MAX_STRAY_FRACTION * len(target):
        return {}
    return stray_columns


def _sample(rows: np.ndarray, width: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[: max(_SAMPLE_CELLS // width, 2)]


def _usual_range(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of the range that covers each column's source and its target's bulk."""
    lower_quartile, upper_quartile = np.quantile(target, [0.25, 0.75], axis=0)
    reach = _BULK_REACH * (upper_quartile - lower_quartile)
    low = np.minimum(source.min(0), lower_quartile - reach)
    high = np.maximum(source.max(0), upper_quartile + reach)
    return low, high


def _margins(widths: np.ndarray, schema: Schema) -> np.ndarray:
    """Return how far beyond its usual range a cell of each column may lie."""
    if not schema.own_units:
        # The columns share one unit, so a narrow one cannot do much harm by leaving its range.
        widths = np.full_like(widths, widths.max())

    # A column with one value has no scale to judge by, as with a category that is rare.
    margins = _MARGIN * np.where(widths > 0, widths, np.inf)
    margins[schema.ignored] = np.inf  # The network reads these columns as 0.
    return margins
