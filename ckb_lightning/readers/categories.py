"""Learn the categories of a table's column from the source, and encode a column as one-hot rows.

The *source* is the labelled table that a model learns from, and a ``Field`` is the recipe for one
of its columns. A field lists only the common categories, because it is stored in files that users
share, and a rare one could name a person. The others are *pooled*: like a category that the source
lacks, they get a row of zeros, and the field's ``pooled_share`` is their fraction of the source's
rows. A missing cell is a category of its own, the *blank* "". A *spelling* is a cell's text, tidied
by ``cell_key``, which strips it and writes 5.0 as 5 but keeps its letter case.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core import privacy
from ckb_lightning.core.errors import warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Field
from ckb_lightning.readers.labels import cell_key
from ckb_lightning.readers.options import ReadOptions

#: The most categories of a column that get a one-hot column each.
MAX_CATEGORIES = 100
#: Of spellings that differ only in case, such as "AA" and "Aa", a common one needs this many rows.
_COMMON_SPELLING_ROWS = 5
#: A common spelling also needs this fraction of the rows that have its word in any letter case.
_COMMON_SPELLING_FRACTION = 0.05
#: Rows of no listed category get a warning above this multiple of their fraction in the source.
_UNLISTED_WARNING_FACTOR = 2
#: The index that stands for a category that the field does not list.
_UNLISTED = -1


def learn_category_field(cells: pd.Series, notes: list[str]) -> Field:
    """Return the field that lists the common categories of a source's column.

    Args:
        cells: The column.
        notes: A list that gets a line if any categories are pooled.

    Example:
        >>> colours = pd.Series(["red"] * 4 + ["Red"] + ["blue"] * 5 + ["teal"], name="colour")
        >>> learn_category_field(colours, notes=[]).categories
        ['blue', 'red']
    """
    counts = _count_categories(cells)
    min_rows = privacy.MIN_SHARED_ROWS  # The fewest rows behind anything that a model stores.
    # The blank names nobody, so it may be listed however rare it is.
    is_listable = (counts >= min_rows) | (counts.index == "")
    n_listable = is_listable.sum()
    n_rare = len(counts) - n_listable
    if n_listable > MAX_CATEGORIES:
        notes.append(f"'{cells.name}' keeps its {MAX_CATEGORIES} commonest categories")
    elif n_listable and n_rare:
        notes.append(f"'{cells.name}' pools {n_rare:,} categories of under {min_rows} rows")

    # ``counts`` is sorted by name, and ``keep`` only breaks a tie for the last places: the names
    # that sort last are kept.
    listed_counts = counts[is_listable].nlargest(MAX_CATEGORIES, keep="last")
    pooled_fraction = float(1 - listed_counts.sum() / len(cells))
    return Field(
        str(cells.name),
        kind="category",
        categories=sorted(listed_counts.index),
        pooled_share=pooled_fraction,
    )


def one_hot_columns(
    path: Path, cells: pd.Series, field: Field, options: ReadOptions
) -> Iterator[np.ndarray]:
    """Yield a mask (rows,) for each of a field's categories, of the cells that have it.

    Args:
        path: The table's file, for messages.
        cells: The column.
        field: The categories that were learnt from the source.
        options: If these have ``fields``, the table is not the one that the categories were learnt
            from, and it gets a warning if unusually many of its cells have no listed category.
    """
    codes, spellings = _factorize(cells)
    category_of_spelling = _match_categories(spellings, field.categories)
    category_of_row = category_of_spelling[codes]

    n_unlisted_rows = (category_of_row == _UNLISTED).sum()
    unlisted_fraction = n_unlisted_rows / max(len(cells), 1)
    if options.fields and _is_surprising(unlisted_fraction, field):
        unlisted = spellings[category_of_spelling == _UNLISTED]
        _report_unlisted(path, field, unlisted, n_unlisted_rows, options)

    for index in range(len(field.categories)):
        yield category_of_row == index


def count_new_categories(cells: pd.Series, field: Field) -> pd.Series:
    """Count the rows of each category that a field lacks, but that a new field would list.

    There are none if the cells are all of one category, from which nothing can be learnt.
    """
    counts = _count_categories(cells)
    if len(counts) == 1:
        return counts[:0]
    listed = np.array(learn_category_field(cells, notes=[]).categories, dtype=object)
    is_new = _match_categories(listed, field.categories) == _UNLISTED
    return counts.loc[listed[is_new]]


def _factorize(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's index among the column's spellings, and those spellings.

    A missing cell has the index -1, and the last spelling is then "".
    """
    codes, distinct_cells = pd.factorize(cells)
    spellings = [cell_key(cell) for cell in distinct_cells]
    if (codes < 0).any():
        spellings.append("")
    return codes, np.array(spellings, dtype=object)


def _count_categories(cells: pd.Series) -> pd.Series:
    """Return the number of rows in each category, indexed by its name.

    Spellings that differ only in letter case are one category, which is named in lower case. If
    two or more of them are common, as "AA" and "Aa" may be, each of those stays apart. A *word* is
    a spelling in lower case.
    """
    codes, spellings = _factorize(cells)
    row_counts = np.bincount(codes % len(spellings))  # The remainder turns -1 into the last index.
    spelling_counts = pd.Series(row_counts).groupby(spellings).sum()

    # This uses Python's ``lower``, as ``_match_categories`` does. pandas' ``.str.lower()`` may run
    # in the Arrow library, which lowers İ and Σ differently.
    words = spelling_counts.index.map(str.lower)
    word_counts = spelling_counts.groupby(words).transform("sum")
    has_many_rows = spelling_counts >= _COMMON_SPELLING_ROWS
    is_common = has_many_rows & (spelling_counts >= _COMMON_SPELLING_FRACTION * word_counts)
    n_common_spellings = is_common.groupby(words).transform("sum")

    keeps_case = is_common & (n_common_spellings > 1)
    categories = np.where(keeps_case, spelling_counts.index, words)
    return spelling_counts.groupby(categories).sum()


def _match_categories(spellings: np.ndarray, categories: list[str]) -> np.ndarray:
    """Return the index of each spelling's category, matched exactly or else in lower case."""
    index_of_category = {category: index for index, category in enumerate(categories)}
    indices = []
    for spelling in spellings:
        if spelling in index_of_category:
            indices.append(index_of_category[spelling])
        else:
            indices.append(index_of_category.get(spelling.lower(), _UNLISTED))
    return np.array(indices, dtype=int)


def _is_surprising(unlisted_fraction: float, field: Field) -> bool:
    """Return whether the rows of no listed category far exceed the source's pooled fraction."""
    # A field that lists a single category is taken for a column that only names the data set, so
    # other values are expected. One that lists ``MAX_CATEGORIES`` may have left common ones out.
    if not 1 < len(field.categories) < MAX_CATEGORIES:
        return False
    return unlisted_fraction > _UNLISTED_WARNING_FACTOR * field.pooled_share


def _report_unlisted(
    path: Path, field: Field, spellings: np.ndarray, n_rows: int, options: ReadOptions
) -> None:
    """Warn of the categories that a field does not list, and add a note of them."""
    names = short_list(quote_category(spelling) for spelling in spellings)
    lacks = "lacks"
    if field.pooled_share:
        lacks = "lacks or seldom has"
    owner = "source"
    if options.is_source:  # The table is itself a source, for a model that is trained already.
        owner = "model"
    warn(
        f"In {n_rows:,} row(s) of {path}, '{field.name}' has a category that the {owner} {lacks}: "
        f"{names}. They count as none of the known ones."
    )
    options.notes.append(f"new categories of '{field.name}': {names}")


def quote_category(spelling: str) -> str:
    """Return a category as a message names it."""
    if not spelling:
        return "a blank"
    return f"'{spelling}'"
