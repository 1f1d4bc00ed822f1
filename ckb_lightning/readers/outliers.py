"""Find outliers: rows so far from the others that one would upset a whole batch's statistics.

A wrong unit or a code such as -9999 makes such a row. Messages call it *wild*, and it is left out
of training. The search is built to spare a long tail, a rare category and a source's rare class.

Distances follow the way that the model scales its inputs, which its ``Schema`` gives. Columns with
a long tail (``schema.log_scales``) are on a logarithmic scale, and ``signed_log1p`` changes only
those. If the columns are in different units (``schema.own_units``) each is divided by its own
spread, and otherwise they keep their relative sizes, as pixels do. The *source* is the labelled
data that those scales were learnt from, and a *target* is any data to predict.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy.sparse.linalg

from ckb_lightning.core.long_tails import signed_log1p
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.sparse import SparseRows

#: An outlier is over this many times as far from the median as the *bulk* of the rows reaches.
_OUTLIER_FACTOR = 10
#: The bulk of some values ends at this quantile. Outliers in over 5% of the rows go unnoticed.
_UPPER_QUANTILE = 0.95
#: The bulk of a column starts at this quantile, and ends at ``_UPPER_QUANTILE``.
_LOWER_QUANTILE = 0.05
#: If most cells of a column equal its median, its scale is widened to cover the other cells,
#: provided that the sample has at least this many of those.
_MIN_OTHER_VALUES = 10
#: The least that a column is divided by. A column that is constant in the sample gets this.
_MIN_SCALE = 1e-30
#: A target's column gets a warning if its deviation is over this multiple of the source's. The
#: warning says "five", and has to change with this.
_MAX_SPREAD_RATIO = 5

#: The most rows that medians and spreads are estimated from, if each column is scaled by itself.
_SAMPLE_ROWS_FOR_OWN_UNITS = 2000
#: The most rows that medians are estimated from, if the columns keep their relative sizes.
_SAMPLE_ROWS_FOR_SHARED_UNIT = 200
#: The most numbers in a sample of rows, which bounds its memory if the rows are very wide.
_MAX_SAMPLE_CELLS = 2**25
#: Distances are computed for a chunk of rows at a time, which holds about this many numbers.
_CHUNK_CELLS = 2**19


def find_outliers(domain: Domain, schema: Schema, is_source: bool) -> dict[int, int]:
    """Find the rows whose distance from the median is over ten times that which 95% stay within.

    Args:
        domain: The data. Only vectors that are held in memory are searched.
        schema: How the model scales its inputs.
        is_source: Whether the data is the model's labelled source, and not a target.

    Returns:
        The index of each outlier, mapped to the index of the column in which it is furthest out.
    """
    if not has_vectors_in_memory(domain):
        return {}
    # A sparse matrix whose columns keep their relative sizes is measured without making it dense.
    if isinstance(domain.rows, SparseRows) and not schema.own_units:
        return _sparse_outliers(domain, domain.rows, is_source)
    return _dense_outliers(domain, schema, is_source)


def outlier_warnings(domain: Domain, outliers: dict[int, int], schema: Schema | None) -> list[str]:
    """Return warnings about a domain's outliers, and about columns that scaling would blow up.

    Args:
        domain: The data.
        outliers: Each outlier's row, mapped to the column in which it is furthest out.
        schema: For a target, the model's schema, so that each column's spread is compared with the
            source's. For the source itself, None.
    """
    messages = []
    if outliers:
        messages.append(_describe_outliers(domain, outliers))

    if schema is not None and schema.own_units and has_vectors_in_memory(domain):
        columns = _widened_columns(domain, schema, list(outliers))
        if columns:
            messages.append(
                f"{len(columns)} column(s) vary over five times as much in {domain.name} as in the "
                f"source: {short_list(columns)}. "
                f"Check their units, or drop them with {setting('exclude_columns')}."
            )
    return messages


def has_vectors_in_memory(domain: Domain) -> bool:
    """Return whether a domain's rows are vectors, and are all held in memory."""
    return domain.rows.in_memory and domain.rows.are_vectors


def evenly_spaced_rows(domain: Domain, schema: Schema, without: Sequence[int] = ()) -> np.ndarray:
    """Return evenly spaced rows of a domain of vectors, from which to estimate its scale.

    Args:
        domain: The data.
        schema: How the model scales its inputs. The sample has up to 2,000 rows if each column is
            scaled by itself, and otherwise up to 200.
        without: The indices of rows to leave out.

    Returns:
        Floats (rows, columns).
    """
    max_rows = _SAMPLE_ROWS_FOR_SHARED_UNIT
    if schema.own_units:
        max_rows = _SAMPLE_ROWS_FOR_OWN_UNITS
    n_columns = domain.rows.shape[0]  # ``rows.shape`` is the shape of one row.
    affordable_rows = max(_MAX_SAMPLE_CELLS // n_columns, 2)  # A spread needs two rows.
    max_rows = min(max_rows, affordable_rows)

    indices = np.delete(np.arange(len(domain)), without)
    step = math.ceil(len(indices) / max_rows)
    return domain.rows.take(indices[::step]).numpy()


def _dense_outliers(domain: Domain, schema: Schema, is_source: bool) -> dict[int, int]:
    """Find outliers by each row's Euclidean distance from the columns' medians."""
    log_scales = np.array(schema.log_scales)
    sample_rows = signed_log1p(evenly_spaced_rows(domain, schema), log_scales)
    medians = np.median(sample_rows, axis=0)
    scales = None
    if schema.own_units:
        scales = _column_scales(sample_rows, medians, schema, is_source)

    def offsets(indices: np.ndarray) -> np.ndarray:
        """Return how far some rows lie from the median, in each column."""
        differences = signed_log1p(domain.rows.take(indices).numpy(), log_scales) - medians
        if scales is None:
            return differences
        return differences / scales

    n_rows = len(domain)
    n_chunks = n_rows * len(medians) // _CHUNK_CELLS + 1
    distances = np.empty(n_rows)
    for indices in np.array_split(np.arange(n_rows), n_chunks):
        distances[indices] = np.linalg.norm(offsets(indices), axis=1)

    is_outlier = _flag_outliers(domain, distances, is_source)
    furthest_columns = {}
    for row in np.flatnonzero(is_outlier).tolist():
        row_offsets = offsets(np.array([row]))
        furthest_columns[row] = int(np.abs(row_offsets).argmax())
    return furthest_columns


def _sparse_outliers(domain: Domain, rows: SparseRows, is_source: bool) -> dict[int, int]:
    """Find outliers by each row's distance from 0, which is where a sparse column's median is."""
    distances = scipy.sparse.linalg.norm(rows.matrix, axis=1)
    is_outlier = _flag_outliers(domain, distances, is_source)

    furthest_columns = {}
    for row in np.flatnonzero(is_outlier).tolist():
        magnitudes = abs(rows.matrix[[row]])
        furthest_columns[row] = int(magnitudes.argmax())
    return furthest_columns


def _column_scales(
    sample_rows: np.ndarray, medians: np.ndarray, schema: Schema, is_source: bool
) -> np.ndarray:
    """Return a spread for each column that a few outliers do not inflate.

    It is the width of the column's middle 90%. Where that is 0, a target takes the source's
    standard deviation. A source takes the column's whole range, as does a target whose schema has
    no ``std``. A source cannot use ``std``, which is learnt after this search and without outliers.
    """
    if not is_source and len(schema.std):
        fallback_scales = np.array(schema.std)
    else:
        fallback_scales = np.ptp(sample_rows, axis=0)

    # "higher" rounds to the cell nearer the median, so that a low outlier cannot pull this down.
    lower = np.quantile(sample_rows, _LOWER_QUANTILE, axis=0, method="higher")
    upper = _upper_quantile(sample_rows)
    scales = np.where(upper > lower, upper - lower, fallback_scales)
    scales = np.maximum(scales, _MIN_SCALE)

    # A column may mostly have one value, as rainfall is mostly 0. Its other values are no outliers,
    # so the scale has to cover them if there are enough to judge by.
    is_mostly_median = (sample_rows == medians).mean(axis=0) > 0.5
    for column in np.flatnonzero(is_mostly_median):
        offsets = np.abs(sample_rows[:, column] - medians[column])
        other_offsets = offsets[offsets > 0]
        if len(other_offsets) >= _MIN_OTHER_VALUES:
            scales[column] = max(scales[column], _upper_quantile(other_offsets))

    if is_source:
        # A column looks constant if the sample missed the few rows that use it. Those rows are no
        # outliers, and dividing by infinity leaves the column out of every distance.
        scales[scales == _MIN_SCALE] = np.inf
    return scales


def _flag_outliers(domain: Domain, distances: np.ndarray, is_source: bool) -> np.ndarray:
    """Return whether each row is an outlier, given its distance from the median."""
    bulk_distance = _upper_quantile(distances)
    if bulk_distance == 0:  # Nearly all rows are equal, so any other row would count as an outlier.
        return np.zeros(len(distances), dtype=bool)
    is_outlier = distances > _OUTLIER_FACTOR * bulk_distance

    # A rare class may rightly lie far out. So if most rows of a source's class are flagged, none of
    # that class counts as an outlier.
    labels = domain.labels
    if is_source and labels is not None and domain.has_class_labels:
        for name in set(labels[is_outlier]):
            is_member = labels == name
            is_class_mostly_far = is_outlier[is_member].mean() > 0.5
            if is_class_mostly_far:
                is_outlier &= ~is_member
    return is_outlier


def _upper_quantile(values: np.ndarray) -> np.ndarray:
    """Return where the bulk of each column ends. It is never interpolated towards an outlier."""
    return np.quantile(values, _UPPER_QUANTILE, axis=0, method="lower")


def _describe_outliers(domain: Domain, outliers: dict[int, int]) -> str:
    cells = []
    for row, column in outliers.items():
        cells.append(f"item {domain.item_name(row)} (column {_column_name(domain, column)})")
    return (
        f"{len(outliers)} row(s) of {domain.name} have wild values: {short_list(cells)}. Items "
        "count from 0, below any header. They are not trained on. In a table, a code such as -9999 "
        "is predicted as a gap, and any other value as it stands. Check them for a wrong unit."
    )


def _widened_columns(target: Domain, schema: Schema, outlier_rows: list[int]) -> list[str]:
    """Return the columns that vary far more in a target than in the source, the worst first."""
    sample_rows = evenly_spaced_rows(target, schema, without=outlier_rows)
    sample_rows = signed_log1p(sample_rows, np.array(schema.log_scales))
    ratios = sample_rows.std(axis=0, dtype=float) / schema.std
    ratios[schema.ignored] = 0  # The network reads these columns as 0, whatever they hold.

    worst_first = np.argsort(-ratios)
    widened = [column for column in worst_first if ratios[column] > _MAX_SPREAD_RATIO]
    return [_column_name(target, column) for column in widened]


def _column_name(domain: Domain, column: int) -> str:
    """Return the name of a table's column, or the number of an array's."""
    if domain.columns:
        return domain.columns[column]
    return str(column)
