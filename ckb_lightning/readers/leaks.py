"""Find the columns of a source, the labelled data, from which its label can be read off.

- A *leak* restates the label, so a model would learn nothing else. It is an error. One kind is a
  *code* for the class: a column of a few values, each of which occurs in only one class.
- A *perfect predictor* determines the label too, but may be an honest measurement, so it only gets
  a warning.
- A *possible id* is a perfect predictor of the class whose values are whole and all differ. Ids
  look like that if the rows were collected class by class, and measurements seldom do. Only the
  user can tell, so it is an error that asks.

They are sought in the *encoded columns*, the numbers that a table's own columns become. A ``Field``
describes one of its own columns. A category has a one-hot column for each value. A number or a date
has its value first, and if it is ``flagged``, a last column that marks its missing cells.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Field, positional_names
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.fields import encoded_spans
from ckb_lightning.readers.label_formulas import find_formulas
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.sparse import SparseMatrix, SparseRows

#: The fewest rows in which a leak is sought. With fewer, a pattern may be chance.
_MIN_ROWS = 30
#: How many random rows are searched.
_SAMPLE_ROWS = 2000
#: Of very wide dense data, fewer rows are searched, so that they have about this many cells.
_SAMPLE_CELLS = 2**24
#: However wide the data is, this many rows are searched. That is ample to rule out chance.
_MIN_SAMPLE_ROWS = 200
#: The sample is topped up to this many rows of each class, so that a rare class is searched too.
_SAMPLE_ROWS_PER_CLASS = 30
#: Columns are compared with the classes in dense blocks of about this many cells.
_BLOCK_CELLS = 2**22

#: Leaks of a class are sought only if at least this many rows lie outside the commonest class.
_MIN_MINORITY_ROWS = 10
#: Leaks of a class are sought only if the classes have at least this many rows on average.
_MIN_ROWS_PER_CLASS = 5
#: Categories count as a leak only if they have at least this many rows on average. A category of
#: one row would always seem to decide the class.
_MIN_ROWS_PER_CATEGORY = 5
#: At least this fraction of an encoded id's values differ, as float32 may merge a few large ones.
_MIN_DISTINCT_FRACTION = 0.99


@dataclass
class _Suspects:
    """The indices of the encoded columns from which the label can be read off."""

    leaks: list[int] = field(default_factory=list)
    possible_ids: list[int] = field(default_factory=list)
    perfect_predictors: list[int] = field(default_factory=list)


def check_leaks(domain: Domain, options: ReadOptions) -> None:
    """Refuse a column that restates the label, and warn of one that only predicts it perfectly.

    Args:
        domain: The source. Only a labelled table or matrix, dense or sparse, is searched.
        options: The task, and whether the user has set ``allow_leakage``.

    Raises:
        InputError: If a column leaks the label, or may be an id that gives the class away.
    """
    if domain.labels is None or options.allow_leakage or len(domain) < _MIN_ROWS:
        return
    values = domain.rows.encoded_columns()
    if isinstance(domain.rows, SparseRows):
        values = domain.rows.matrix
    # Signals or images have over two axes. Image files and users' own datasets have no columns.
    if values.ndim != 2 or values.shape[1] == 0:
        return

    if options.task.is_classification:
        suspects = _suspects_for_classes(domain.fields, values, domain.labels)
    else:
        suspects = _suspects_for_values(values, domain.labels)

    if suspects.leaks:
        refuse_leak(domain, _column_names(domain, suspects.leaks))
    if suspects.possible_ids:
        names = short_list(_column_names(domain, suspects.possible_ids))
        raise InputError(
            f"The label of {domain.name} can be read off from {names}, whose whole numbers all "
            f"differ, as ids do. If that is an id, drop it with {setting('exclude_columns')}. If "
            f"it is a measurement, add {setting('allow_leakage', True)}."
        )
    if suspects.perfect_predictors:
        names = short_list(_column_names(domain, suspects.perfect_predictors))
        warn(
            f"The label of {domain.name} can be read off from {names}. Unless that is also known "
            f"when you predict, drop it with {setting('exclude_columns')}."
        )


def refuse_leak(domain: Domain, columns: list[str]) -> None:
    """Raise the ``InputError`` that names the columns which leak a source's label."""
    remedy = f"Drop that with {setting('exclude_columns')}"
    if isinstance(domain.rows, SparseRows):  # That setting does not apply to a sparse matrix.
        remedy = "Remove that from both domains"
    raise InputError(
        f"The label of {domain.name} can be read off from {short_list(columns)}, so a model would "
        f"learn nothing else. {remedy}. If it is also known when you predict, add "
        f"{setting('allow_leakage', True)}."
    )


def _column_names(domain: Domain, indices: list[int]) -> list[str]:
    """Return the user's names of the columns that some encoded columns come from, each once."""
    names = [column.name for column in domain.fields for _ in column.columns]
    if not names:
        names = positional_names(max(indices) + 1)
    return list(dict.fromkeys(names[index] for index in sorted(indices)))


def _sample_rows(values: np.ndarray | SparseMatrix, classes: np.ndarray) -> np.ndarray:
    """Return the indices of random rows, with enough of each class, in the order of the classes."""
    n_rows = _SAMPLE_ROWS
    if isinstance(values, np.ndarray):
        n_rows = np.clip(_SAMPLE_CELLS // values.shape[1], _MIN_SAMPLE_ROWS, _SAMPLE_ROWS)

    # The seed is fixed, so a table always gets one verdict.
    shuffled = np.random.default_rng(0).permutation(len(classes))
    place_in_class = pd.Series(shuffled).groupby(classes[shuffled]).cumcount().to_numpy()
    is_sampled = place_in_class < _SAMPLE_ROWS_PER_CLASS
    is_sampled[:n_rows] = True
    rows = shuffled[is_sampled]
    return rows[np.argsort(classes[rows], kind="stable")]


def _suspects_for_values(values: np.ndarray | SparseMatrix, labels: np.ndarray) -> _Suspects:
    """Find a few columns of which a regression's label is an exact linear formula.

    They leak if there is only one, or if the label is their plain sum or difference. Under any
    other formula they are perfect predictors.

    Args:
        values: The encoded rows (rows, encoded columns).
        labels: Their labels (rows, outputs).
    """
    # A label such as an insurance claim is the same in nearly all rows. The others count as a
    # class, so that the sample has some.
    is_unusual = (labels != np.median(labels, axis=0)).any(axis=1)
    rows = _sample_rows(values, classes=is_unusual)

    suspects = _Suspects()
    for formula in find_formulas(values[rows], labels[rows]):
        if formula.restates_label:
            suspects.leaks += formula.columns
        else:
            suspects.perfect_predictors += formula.columns
    return suspects


def _suspects_for_classes(
    fields: list[Field], values: np.ndarray | SparseMatrix, labels: np.ndarray
) -> _Suspects:
    """Find the columns that are codes for the class, and those that separate the classes.

    Args:
        fields: A table's own columns. An array has none, and holds plain numbers.
        values: The encoded rows (rows, encoded columns).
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

    rows = _sample_rows(values, classes)
    sample = values[rows]
    classes = classes[rows]

    is_scalar = np.ones(sample.shape[1], bool)  # Whether it is a value, or marks missing cells.
    is_date = np.zeros(sample.shape[1], bool)
    for table_field, span in encoded_spans(fields):
        if table_field.kind == "category":
            is_scalar[span] = False
            if _is_category_code(sample[:, span], classes):
                suspects.leaks.append(span.start)
        elif table_field.kind == "date":  # Its places in the year, week and day are passed over.
            is_date[span] = True
            is_scalar[span.start + 1 : span.start + len(table_field.parts)] = False

    for indices, block in _dense_blocks(sample, is_scalar, classes):
        is_code, separates = _compare_with_classes(block, classes)
        suspects.leaks += indices[is_code].tolist()
        for position in np.flatnonzero(separates & ~is_code):
            index = int(indices[position])
            if not is_date[index] and _looks_like_id(block[:, position]):
                suspects.possible_ids.append(index)
            else:
                suspects.perfect_predictors.append(index)
    return suspects


def _is_category_code(one_hot: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether each category of a field occurs in only one class.

    A field lists only its common categories. The rows of all the others must be of one class too,
    or else of classes that no listed category has, as when a label of very many classes is copied.
    """
    categories = one_hot @ np.arange(1, one_hot.shape[1] + 1)  # An unlisted category gets 0.
    if len(set(categories)) > len(classes) / _MIN_ROWS_PER_CATEGORY:
        return False

    is_listed = categories > 0
    listed_pairs = set(zip(categories[is_listed], classes[is_listed], strict=True))
    if len(listed_pairs) > len(set(categories[is_listed])):
        return False

    listed_classes = set(classes[is_listed])
    unlisted_classes = set(classes[~is_listed])
    if len(unlisted_classes) <= 1:
        return True
    return len(listed_classes) > 1 and listed_classes.isdisjoint(unlisted_classes)


def _dense_blocks(
    sample: np.ndarray | SparseMatrix, is_wanted: np.ndarray, classes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of a few wanted columns at a time, and those columns as dense floats.

    Sparse columns that are zero in more rows than any class has cannot tell the classes apart, and
    are left out.
    """
    if not isinstance(sample, np.ndarray):
        sample = sample.tocsc()
        n_zeros = len(classes) - np.diff(sample.indptr)
        is_wanted = is_wanted & (n_zeros <= np.bincount(classes).max())

    wanted = np.flatnonzero(is_wanted)
    block_width = max(_BLOCK_CELLS // len(classes), 1)
    for start in range(0, len(wanted), block_width):
        indices = wanted[start : start + block_width]
        block = sample[:, indices]
        if not isinstance(block, np.ndarray):
            block = block.toarray()
        yield indices, block.astype(float)


def _compare_with_classes(block: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each column is a code for the class, and whether it separates the classes.

    A column separates the classes if each has a range of its values to itself. It is a code if each
    of those ranges is one value, or if it is zero in all of one of two classes, and nowhere else.

    Args:
        block: Numbers (rows, columns), in the order of their classes.
        classes: Each row's class (rows,). They count from 0, and each has a row.
    """
    n_classes = classes[-1] + 1
    class_starts = np.searchsorted(classes, np.arange(n_classes))
    lowest = np.minimum.reduceat(block, class_starts)  # (classes, columns)
    highest = np.maximum.reduceat(block, class_starts)

    # Ranges are disjoint just if, with their ends sorted, each ends before the next begins.
    separates = (np.sort(highest, axis=0)[:-1] < np.sort(lowest, axis=0)[1:]).all(axis=0)
    is_code = separates & (lowest == highest).all(axis=0)
    if n_classes == 2:
        marks_class = (block == 0) == classes[:, None].astype(bool)
        is_code |= marks_class.all(axis=0) | ~marks_class.any(axis=0)
    return np.asarray(is_code), np.asarray(separates)


def _looks_like_id(column: np.ndarray) -> bool:
    """Return whether an encoded column holds whole numbers that all differ, but for rounding."""
    numbers = column - column.min()  # This cancels any offset that the encoding has subtracted.
    whole_numbers = numbers.round()
    rounding = np.finfo(np.float32).eps * np.abs(column).max()  # The encoding may be in float32.
    if np.abs(numbers - whole_numbers).max() > rounding:
        return False
    return len(np.unique(whole_numbers)) >= _MIN_DISTINCT_FRACTION * len(column)
