"""Find the columns of a source table that a model should not see: ids, and leaks of the label.

A *leak* restates the label, so a model would learn nothing else. One kind is a *code* for the
class: a column of a few values, each of which occurs in only one class. A leak is an error.
A *perfect predictor* determines the label too, but may be an honest measurement, so it only gets a
warning.

The *source* is the labelled data that a model learns from. Leaks are sought in its *encoded
columns*, the numbers that its own columns become. A ``Field`` describes one of its own columns. A
category has a one-hot column for each value. A number or a date has its value first, and if it is
``flagged``, a last column that marks its missing cells.
"""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Field, positional_names
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.options import ReadOptions

#: The fewest rows in which a leak or a row counter is sought. With fewer, a pattern may be chance.
_MIN_ROWS = 30
#: The names that pandas gives to an index that is made a column. A column of such a name is tested
#: as a row counter even if the table is shorter than ``_MIN_ROWS``.
_PANDAS_INDEX_NAMES = ("index", "level_0")
#: A table with more encoded columns than this is not searched for leaks.
_MAX_SEARCHED_COLUMNS = 500
#: How many random rows are searched for leaks.
_SAMPLE_ROWS = 2000

#: Leaks of a class are sought only if at least this many rows lie outside the commonest class.
_MIN_MINORITY_ROWS = 10
#: Leaks of a class are sought only if the classes have at least this many rows on average.
_MIN_ROWS_PER_CLASS = 5
#: Categories count as a leak only if they have at least this many rows on average. A category of
#: one row would always seem to decide the class.
_MIN_ROWS_PER_CATEGORY = 5

#: A regression is searched only if it has at least this many rows for each column, as a few rows
#: fit some formula by chance.
_MIN_ROWS_PER_COLUMN = 3
#: A regression's *formula* is the least-squares fit of its label by the encoded columns. That fit
#: treats singular values below this fraction of the largest as 0, so that columns which repeat each
#: other get no huge weights.
_SINGULAR_VALUE_CUTOFF = 1e-6
#: A column is a term of the formula if its standardised weight is larger than this.
_MIN_TERM_WEIGHT = 0.02
#: A formula is exact if it leaves less than this fraction of the label's variance unexplained.
_MAX_UNEXPLAINED_VARIANCE = 1e-4
#: A formula with more terms than this is not reported.
_MAX_TERMS = 3
#: A formula is a sum if each weight, in the columns' own units, is this close to 1 or -1.
_SUM_WEIGHT_TOLERANCE = 0.01

#: A name that ends in the word "id": "ID", "user_id" or "userId", but not "paid".
_ID_NAME = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")


@dataclass
class _Suspects:
    """The names of the columns from which the label can be read off."""

    leaks: list[str] = field(default_factory=list)
    perfect_predictors: list[str] = field(default_factory=list)


def id_columns(frame: pd.DataFrame) -> list[str]:
    """Return the numeric columns that only identify the rows.

    Such a column either counts the rows, or is named like an id and holds whole numbers that all
    differ. A column of texts is never among them.
    """
    names = []
    for name, dtype in frame.dtypes.items():
        holds_numbers = dtype.kind in "fiu"
        if holds_numbers and _is_id_column(name, frame[name]):
            names.append(name)
    return names


def has_id_column(values: np.ndarray) -> bool:
    """Return whether an array (rows, columns) has a column that only counts its rows."""
    return len(values) >= _MIN_ROWS and bool(_is_row_counter(values).any())


def _is_id_column(name: str, cells: pd.Series) -> bool:
    may_count_rows = len(cells) >= _MIN_ROWS or name in _PANDAS_INDEX_NAMES
    if may_count_rows and not cells.hasnans:
        single_column = cells.to_numpy()[:, None]
        if _is_row_counter(single_column)[0]:
            return True

    if not _ID_NAME.search(name):
        return False
    are_whole_numbers = (cells % 1 == 0).all()
    return are_whole_numbers and cells.is_unique


def _is_row_counter(values: np.ndarray) -> np.ndarray:
    """Return whether each column only counts the rows.

    Integers do if they rise in every row. Floats do if they are whole, and rise in equal steps.
    """
    # The first rows rule out nearly every column, and quickly. Each later test takes only the
    # columns that are still True, and ``mask[mask] = result`` writes its answers back to them.
    is_counter = _rises_in_every_row(values[:_MIN_ROWS])
    is_counter[is_counter] = _rises_in_every_row(values[:, is_counter])

    if values.dtype.kind == "f":
        candidates = values[:, is_counter]
        steps = np.diff(candidates, axis=0)
        is_whole = (candidates % 1 == 0).all(axis=0)
        has_equal_steps = (steps == steps[:1]).all(axis=0)
        is_counter[is_counter] = is_whole & has_equal_steps
    return is_counter


def _rises_in_every_row(values: np.ndarray) -> np.ndarray:
    return np.all(values[1:] > values[:-1], axis=0)


def check_leaks(domain: Domain, options: ReadOptions) -> None:
    """Refuse a column that restates the label, and warn of one that only predicts it perfectly.

    Args:
        domain: The source. Only a labelled table or array of vectors is searched, and only if it
            has enough rows and not too many columns.
        options: The task, and whether the user has set ``allow_leakage``.

    Raises:
        InputError: If a column leaks the label.
    """
    # These are all the rows as one array. Signals or images give over two axes. Sparse data, image
    # files and users' own datasets give no columns. The checks below pass over all of those.
    values = domain.rows.encoded_columns()
    if domain.labels is None or options.allow_leakage or values.ndim != 2:
        return
    n_rows, n_columns = values.shape
    if n_rows < _MIN_ROWS or not 0 < n_columns <= _MAX_SEARCHED_COLUMNS:
        return

    fields = domain.fields
    column_names = domain.columns
    if not fields:  # An array is searched as a table of plain numbers.
        column_names = positional_names(n_columns)  # "column 0" and so on.
        fields = [Field(name, kind="number") for name in column_names]

    generator = np.random.default_rng(0)  # The seed is fixed, so a table always gets one verdict.
    rows = generator.choice(n_rows, min(n_rows, _SAMPLE_ROWS), replace=False)
    sample = values[rows].astype(float)
    labels = domain.labels[rows]
    if options.task.is_classification:
        suspects = _suspects_for_classes(fields, sample, labels)
    else:
        suspects = _suspects_for_values(column_names, sample, labels)

    if suspects.leaks:
        refuse_leak(domain, suspects.leaks)
    if suspects.perfect_predictors:
        warn(
            f"The label of {domain.name} can be read off from "
            f"{short_list(suspects.perfect_predictors)}. Unless that is also known when you "
            f"predict, drop it with {setting('exclude_columns')}."
        )


def refuse_leak(domain: Domain, columns: list[str]) -> None:
    """Raise the ``InputError`` that names the columns which leak a source's label."""
    raise InputError(
        f"The label of {domain.name} can be read off from {short_list(columns)}, so a model would "
        f"learn nothing else. Drop that with {setting('exclude_columns')}. If it is also known "
        f"when you predict, add {setting('allow_leakage', True)}."
    )


def _suspects_for_classes(fields: list[Field], sample: np.ndarray, labels: np.ndarray) -> _Suspects:
    """Find the columns that are codes for the class, and those that separate the classes.

    Args:
        fields: The table's columns, each of which may have several encoded columns.
        sample: Encoded rows (rows, encoded columns).
        labels: Their class names (rows,).
    """
    suspects = _Suspects()
    # A missing label counts as one more class. It would otherwise be -1, which ``bincount``
    # refuses.
    classes, _ = pd.factorize(labels, use_na_sentinel=False)
    class_counts = np.bincount(classes)
    n_classes = len(class_counts)
    n_minority_rows = len(classes) - class_counts.max()
    if n_minority_rows < _MIN_MINORITY_ROWS or len(classes) < _MIN_ROWS_PER_CLASS * n_classes:
        return suspects

    start = 0
    for table_field in fields:
        n_encoded = len(table_field.columns)  # ``columns`` names the field's encoded columns.
        if n_encoded == 0:  # A text has no encoded columns.
            continue
        encoded = sample[:, start : start + n_encoded]
        start += n_encoded

        if _is_code_for_class(table_field, encoded, classes, n_classes):
            suspects.leaks.append(table_field.name)
        elif _separates_classes(encoded[:, 0], classes, n_classes):
            suspects.perfect_predictors.append(table_field.name)
    return suspects


def _is_code_for_class(
    table_field: Field, encoded: np.ndarray, classes: np.ndarray, n_classes: int
) -> bool:
    """Return whether a field is a code for the class, given its ``encoded`` columns."""
    if table_field.kind == "category":
        category_numbers = np.arange(1, encoded.shape[1] + 1)
        categories = encoded @ category_numbers  # A row with no listed category gets 0.
        max_categories = len(classes) / _MIN_ROWS_PER_CATEGORY
        return _determines_class(categories, classes, max_categories)

    # A number may be the code itself, with at most one value for each class. Or, with two classes,
    # it may be zero or missing in all the rows of one class and in none of the other.
    numbers = encoded[:, 0]
    possible_codes = [numbers, numbers == 0]
    if table_field.flagged:
        is_missing = encoded[:, -1]
        possible_codes.append(is_missing)
    return any(_determines_class(code, classes, n_classes) for code in possible_codes)


def _separates_classes(column: np.ndarray, classes: np.ndarray, n_classes: int) -> bool:
    """Return whether each class has a range of a column's values to itself."""
    # In the order of the values each class then forms one run, with a change between two runs.
    sorted_classes = classes[np.argsort(column, kind="stable")]
    n_changes = np.count_nonzero(np.diff(sorted_classes))
    if n_changes != n_classes - 1:
        return False
    # Rows with equal values keep their order, which might be by class. So check also that no value
    # lies in two classes.
    return _determines_class(column, classes, max_values=len(column))


def _determines_class(column: np.ndarray, classes: np.ndarray, max_values: float) -> bool:
    """Return whether a column has at most ``max_values`` values, each in only one class."""
    n_values = len(set(column))
    if n_values > max_values:
        return False
    value_class_pairs = set(zip(column, classes, strict=True))
    return len(value_class_pairs) == n_values


def _suspects_for_values(
    column_names: list[str], sample: np.ndarray, labels: np.ndarray
) -> _Suspects:
    """Find a few columns of which a regression's label is an exact linear formula.

    They leak if there is only one, or if the label is their plain sum or difference. Under any
    other formula they are perfect predictors. With several outputs, the first such formula counts.

    Args:
        column_names: The names of the encoded columns.
        sample: Encoded rows (rows, encoded columns).
        labels: Their labels (rows, outputs).
    """
    n_rows, n_columns = sample.shape
    if n_rows < _MIN_ROWS_PER_COLUMN * n_columns:
        return _Suspects()

    inputs, input_deviations = _standardise(sample)
    outputs, output_deviations = _standardise(labels)
    for output, output_deviation in zip(outputs.T, output_deviations, strict=True):
        weights, *_ = np.linalg.lstsq(inputs, output, rcond=_SINGULAR_VALUE_CUTOFF)
        terms = np.flatnonzero(np.abs(weights) > _MIN_TERM_WEIGHT)
        unexplained_variance = np.square(inputs @ weights - output).mean()
        is_exact = unexplained_variance < _MAX_UNEXPLAINED_VARIANCE
        if not is_exact or not 0 < len(terms) <= _MAX_TERMS:
            continue

        names = [column_names[index] for index in terms]
        unscaled_weights = np.abs(weights[terms]) * output_deviation / input_deviations[terms]
        is_sum = np.allclose(unscaled_weights, 1, atol=_SUM_WEIGHT_TOLERANCE)
        if len(terms) == 1 or is_sum:
            return _Suspects(leaks=names)
        return _Suspects(perfect_predictors=names)
    return _Suspects()


def _standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return columns with a mean of 0 and a deviation of 1, and the deviations that they had."""
    deviations = np.maximum(values.std(axis=0), 1e-30)
    return (values - values.mean(axis=0)) / deviations, deviations
