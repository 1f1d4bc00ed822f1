"""Find a table's header in a grid of cells, and name the columns by it.

A CSV file or a sheet may have a title above its table, empty rows and columns round it, or no
header at all. The readers of both pass their first rows to ``find_header``, and then all the cells
below the header to ``apply_header``.

If the table is read for an existing model, ``options.fields`` name the input columns of that
model's *source*, the labelled table that it learnt from. Otherwise they are empty.
"""

import re
import statistics
from pathlib import Path

import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.numbers import NUMERIC_KINDS, is_number
from ckb_lightning.readers.options import ReadOptions

#: The names by which the column of labels is found, if the user names no label column.
DEFAULT_LABEL_COLUMNS = ("label", "labels", "class")
#: How many rows are searched for the header.
SAMPLE_ROWS = 50
#: One of ``DEFAULT_LABEL_COLUMNS`` marks a row as the header only within this many first rows.
_LABEL_SEARCH_ROWS = 4
#: The words that start a last row which sums up the others, and so is no data.
_SUMMARY_WORDS = ("total", "totals", "grand total", "sum", "average", "mean")

#: The name that a column gets in a table without a header: "column 3".
_DEFAULT_NAME = re.compile(r"column \d+")


def find_header(path: Path, rows: list[list[str]], options: ReadOptions) -> tuple[int, list[str]]:
    """Find where a table's data starts, and what its columns are called.

    Titles and padding are passed over. The header is the first row that has the names that are
    expected. Failing that it is the table's first row, unless that looks like data or the model's
    source had no header.

    Args:
        path: The table's file, for messages.
        rows: The first rows of the grid, with "" for an empty cell.
        options: The columns that the user or a model expects, and the setting ``header``. False
            says that there is no header, True that there is one, and None leaves it to be inferred.

    Returns:
        The index in ``rows`` of the first row of data, and the names of the columns. The names
        are an empty list if there is no header.

    Raises:
        InputError: If every cell is empty.
    """
    table_rows = _table_row_indices(path, rows)
    first_index = table_rows[0]
    if options.header is False:
        return first_index, []

    header_index = _index_of_expected_header(rows, table_rows, options)
    if header_index is not None:
        return header_index + 1, rows[header_index]

    first_row = rows[first_index]
    if options.header:
        return first_index + 1, first_row
    if _source_had_no_header(options) or _looks_like_data(first_row, rows[first_index + 1 :]):
        return first_index, []
    return first_index + 1, first_row


def default_names(n_columns: int, options: ReadOptions) -> list[str]:
    """Return names for a table with no header, and note that it has none.

    They are the names of a model's input columns if it has ``n_columns`` of them, or else
    "column 1" and so on.
    """
    options.notes.append(f"no header ({setting('header')})")
    if len(options.fields) == n_columns:
        return [field.name for field in options.fields]
    return [f"column {number}" for number in range(1, n_columns + 1)]


def apply_header(path: Path, cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Name a grid's columns, and drop its empty rows and the empty columns that have no name.

    Args:
        path: The table's file, for messages.
        cells: The cells below the header, with columns numbered from 0, and indexed by the row
            numbers that messages quote. They may be changed in place.
        names: The header's cells, with "" for a column that has no name.

    Raises:
        InputError: If there are no rows, if the last row is a total, or if a column other than
            the first has values and no name.
    """
    _mark_blank_cells_missing(cells)
    if cells[0].hasnans:  # A row can be empty only if its first cell is.
        cells = cells.dropna(how="all")
    if cells.empty:
        raise InputError(
            f"{path} has a header but no rows. If that line is data, add "
            f"{setting('header', False)}."
        )
    _refuse_summary_row(path, cells)
    _name_columns(path, cells, names)
    return cells


def non_numeric_columns(frame: pd.DataFrame) -> list:
    """Return the columns whose dtype is not that of numbers or bools."""
    return [column for column, dtype in frame.dtypes.items() if dtype.kind not in NUMERIC_KINDS]


def _table_row_indices(path: Path, rows: list[list[str]]) -> list[int]:
    """Return the indices of the rows that belong to the table, and are no title or padding.

    The usual count of filled cells is the commonest among the rows that are not empty. A row
    belongs to the table if it has over half of that count.
    """
    filled_counts = [len(row) - row.count("") for row in rows]
    if not any(filled_counts):
        raise no_rows_error(path)
    usual_count = statistics.mode(count for count in filled_counts if count > 0)
    return [index for index, count in enumerate(filled_counts) if count > usual_count / 2]


def _index_of_expected_header(
    rows: list[list[str]], table_rows: list[int], options: ReadOptions
) -> int | None:
    """Return the first of the ``table_rows`` that has most of the expected names, if any has.

    The expected names are the model's input columns, or else the label columns that the user named.
    With neither, any one of ``DEFAULT_LABEL_COLUMNS`` will do, in the table's first few rows.
    """
    names = [field.name for field in options.fields] or options.label_columns
    if not names:
        for index in table_rows[:_LABEL_SEARCH_ROWS]:
            if any(cell.casefold() in DEFAULT_LABEL_COLUMNS for cell in rows[index]):
                return index
        return None

    # A lone number is the position of the labels, and any row of data might hold it.
    if len(names) == 1 and is_number(names[0]):
        return None

    expected_names = {name.casefold() for name in names}
    for index in table_rows:
        cells = {cell.casefold() for cell in rows[index]}
        if len(expected_names & cells) > len(expected_names) / 2:
            return index
    return None


def _source_had_no_header(options: ReadOptions) -> bool:
    """Return whether there is a model, and its source's columns got default names."""
    if not options.fields:
        return False
    return _DEFAULT_NAME.fullmatch(options.fields[0].name) is not None


def _looks_like_data(row: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether a row is data, and no header.

    It is data if at least half of its filled cells are numbers, if a cell names an image, or if one
    of its words recurs lower in the same column, as a category does and a column's name does not.
    The numbers 0, 1, 2 and so on, in that order, do not count as a sign of data.
    """
    numbers = [cell for cell in row if is_number(cell)]
    words = {column: cell for column, cell in enumerate(row) if cell and not is_number(cell)}

    # pandas heads columns that have no names with 0, 1, 2 and so on.
    column_numbers = [str(column) for column in range(len(numbers))]
    is_numbered_by_pandas = len(numbers) > 1 and numbers == column_numbers
    if len(numbers) >= len(words) and not is_numbered_by_pandas:
        return True

    for column, word in words.items():
        cells_below = [other[column] for other in rows_below if column < len(other)]
        if word in cells_below or is_image_name(word):
            return True
    return False


def _mark_blank_cells_missing(cells: pd.DataFrame) -> None:
    """Replace each cell that holds only white space by NaN, in place."""
    for column in non_numeric_columns(cells):
        blanks = [cell for cell in cells[column].unique() if not str(cell).strip()]
        if blanks:
            is_blank = cells[column].isin(blanks)
            cells[column] = cells[column].mask(is_blank)


def _refuse_summary_row(path: Path, cells: pd.DataFrame) -> None:
    """Refuse a last row that starts with a word such as "Total", unless other rows have it too."""
    last_row = cells.iloc[-1].dropna()
    word = last_row.iloc[0]
    if str(word).strip(" :").lower() not in _SUMMARY_WORDS:
        return
    column = cells[last_row.index[0]]
    if column.eq(word).sum() == 1:
        raise InputError(f"{path}, row {last_row.name} is a '{word}' row. Remove it.")


def _name_columns(path: Path, cells: pd.DataFrame, names: list[str]) -> None:
    """Replace the columns' numbers by names, in place. Delete empty columns that have no name."""
    name_of_column = {column: name for column, name in enumerate(names) if name}
    unnamed_columns = cells.columns.difference(list(name_of_column))
    for column in unnamed_columns:
        first_filled_row = cells[column].first_valid_index()
        if first_filled_row is None:
            del cells[column]
        elif column == 0:
            # This is the index that ``DataFrame.to_csv`` saves. It gets the name that pandas would
            # give it, by which ``column_roles.py`` knows to drop it.
            name_of_column[column] = "Unnamed: 0"
        else:
            raise InputError(
                f"{path}, row {first_filled_row} has a value in column {column + 1}, which has no "
                "name. Name the column, or put quotes round values that hold the delimiter."
            )
    cells.columns = [name_of_column[column] for column in cells.columns]


def no_rows_error(path: object) -> InputError:
    """Return the error for a table that holds no row of data."""
    return InputError(f"{path} has no rows. Export it again with its data.")
