"""Finding the table in a grid of cells, which may have a title above it and padding round it."""

import re
import statistics
from pathlib import Path

import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.numbers import is_number
from ckb_lightning.readers.options import ReadOptions

USUAL_LABELS = ("label", "labels", "class")
#: How many rows are searched for the header.
SAMPLE_ROWS = 50
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")


def find_header(path: Path, rows: list[list[str]], options: ReadOptions) -> tuple[int, list[str]]:
    """The place of the first row of data among some first rows, and any names of the columns."""
    filled = [len(row) - row.count("") for row in rows]
    if not any(filled):
        raise InputError(f"{path} has no rows. Export it again with its data.")
    usual = statistics.mode(filter(None, filled))
    full = [place for place, count in enumerate(filled) if 2 * count > usual]
    if options.header is False:
        return full[0], []
    known = [field.name for field in options.fields] or options.label_columns
    wanted = {name.casefold() for name in known if len(known) > 1 or not is_number(name)}
    for place in full:
        names = {cell.casefold() for cell in rows[place]}
        labelled = not known and place in full[:4] and not names.isdisjoint(USUAL_LABELS)
        if labelled or 2 * len(wanted & names) > len(wanted):
            return place + 1, rows[place]
    first = full[0]
    source_had_none = bool(options.fields) and re.fullmatch(r"column \d+", known[0]) is not None
    if options.header or not (source_had_none or _is_data(rows[first], rows[first + 1 :])):
        return first + 1, rows[first]
    return first, []


def _is_data(row: list[str], below: list[list[str]]) -> bool:
    """Whether it is mostly numbers, names an image, or has a word that recurs in its column."""
    numbers = [cell for cell in row if is_number(cell)]
    words = [(place, cell) for place, cell in enumerate(row) if cell and not is_number(cell)]
    recurs = any(other[place : place + 1] == [word] for place, word in words for other in below)
    numbered_by_pandas = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    mostly_numbers = len(numbers) >= len(words) and not numbered_by_pandas
    return recurs or mostly_numbers or any(is_image_name(word) for _, word in words)


def default_names(width: int, options: ReadOptions) -> list[str]:
    options.notes.append(f"no header ({setting('header')})")
    known = [field.name for field in options.fields]
    return known if len(known) == width else [f"column {place + 1}" for place in range(width)]


def named_table(path: Path, cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Name the numbered columns, and drop empty rows and the empty columns that have no name."""
    for column in text_columns(cells):
        if blank := [cell for cell in cells[column].unique() if not str(cell).strip()]:
            cells[column] = cells[column].mask(cells[column].isin(blank))
    if cells[0].hasnans:
        cells = cells.dropna(how="all")
    if cells.empty:
        raise InputError(
            f"{path} has a header but no rows. If that line is data, add "
            f"{setting('header', False)}."
        )
    last = cells.iloc[-1].dropna()
    word = last.iloc[0]
    if str(word).strip(" :").lower() in _SUMMARIES and cells[last.index[0]].eq(word).sum() == 1:
        raise InputError(f"{path}, row {last.name} is a '{word}' row. Remove it.")
    named = {column: name for column, name in enumerate(names) if name}
    for column in cells.columns.difference(list(named)):
        if (row := cells[column].first_valid_index()) is None:
            del cells[column]
        elif column == 0:
            named[column] = "Unnamed: 0"  # A saved index, under the name that pandas gives it.
        else:
            raise InputError(
                f"{path}, row {row} has a value in column {column + 1}, which has no name. Name "
                "the column, or put quotes round values that hold the delimiter."
            )
    cells.columns = [named[column] for column in cells.columns]
    return cells


def text_columns(frame: pd.DataFrame) -> list:
    """Those that are not typed as numbers."""
    return [column for column, dtype in frame.dtypes.items() if dtype.kind not in "fiub"]
