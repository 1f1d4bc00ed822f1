"""Finding the table in a CSV or TSV file, as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import pandas as pd

from ckb_lightning.errors import InputError, first_line
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.text import read_text, tidy

_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d[.,]?([eE][-+]?\d+)?")
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean"}


def read_delimited(
    path: Path, known: Collection[str], text_columns: Collection[str] | None, rows: int | None
) -> pd.DataFrame:
    """The cells under the header, indexed by their row number in a spreadsheet.

    Args:
        path: The file.
        known: Column names, which help to find the header below a title.
        text_columns: Columns to keep as they are written, in lower case. None means all.
        rows: Read no more than this many.
    """
    text = read_text(path)
    try:
        delimiter, sample = _delimiter(text)
        start, header = _header(sample, known)
        width = max(map(len, sample[max(start - 1, 0) :])) + 1
        names = header + [""] * (width - len(header))
        # With semicolons, 1.234 may be a thousand: leave every number for the caller to judge.
        as_text = [
            column
            for column, name in enumerate(names)
            if delimiter == ";" or text_columns is None or name.casefold() in text_columns
        ]
        frame = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            names=range(width),
            skiprows=start,
            nrows=rows,
            dtype=dict.fromkeys(as_text, object),
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=delimiter != "\t",
            float_precision="round_trip",
            low_memory=False,
        )
    except (csv.Error, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(
            f"{path} is not a regular table ({first_line(error)}). Give every row the same "
            "columns, and close every quote."
        ) from error
    frame.index += start + 1
    frame = _without_padding(path, frame, names)
    frame.attrs["delimiter"] = delimiter
    return frame


def _delimiter(text: str) -> tuple[str, list[list[str]]]:
    """The delimiter that splits the most rows evenly, and the first rows as it splits them."""
    lines = list(islice(io.StringIO(text), 200))
    best, choice = -1.0, (",", [[""]])
    for delimiter in "\t;|,":  # A comma comes last, as it may be a decimal mark.
        sample = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t"))
        widths = Counter(len(row) for row in sample if any(map(str.strip, row)))
        score = max((count for width, count in widths.items() if width > 1), default=0)
        if score > best or (delimiter == "," and best <= 0):
            best, choice = score, (delimiter, sample)
    return choice


def _header(sample: list[list[str]], known: Collection[str]) -> tuple[int, list[str]]:
    """The index of the first row of data, and the column names."""
    rows = [(i, [tidy(cell) for cell in row]) for i, row in enumerate(sample)]
    filled = {i: sum(map(bool, row)) for i, row in rows}
    usual = Counter(count for count in filled.values() if count).most_common(1)
    rows = [(i, row) for i, row in rows if usual and 2 * filled[i] > usual[0][0]]
    if not rows:
        raise csv.Error("it has no rows")
    wanted = {name.casefold() for name in known if not _NUMBER.fullmatch(name) or len(known) > 1}
    for i, row in rows[:20]:
        if 2 * len(wanted & {cell.casefold() for cell in row}) > len(wanted):
            return i + 1, row
    header = None
    for i, row in rows:
        cells = [cell for cell in row if cell]
        values = [bool(_NUMBER.fullmatch(cell)) or is_image_name(cell) for cell in cells]
        # pandas names unnamed columns 0, 1, 2...
        counting = [cell for cell, value in zip(cells, values, strict=True) if value]
        if header is None and len(counting) > 1 and counting == list(map(str, range(sum(values)))):
            return i + 1, row
        if any(map(is_image_name, cells)) or 2 * sum(values) >= len(values):
            return header or (i, [f"column {n + 1}" for n in range(len(row))])
        header = header if header and any(values) else (i + 1, row)
    return rows[0][0] + 1, rows[0][1]


def _without_padding(path: Path, frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Drop empty rows, empty unnamed columns and a saved index. Then name the columns."""
    texts = [column for column in frame if frame[column].dtype.kind not in "fiub"]
    for column in texts:
        frame[column] = frame[column].astype(object).replace(r"^\s*$", None, regex=True)
    frame = frame.dropna(how="all")
    if frame.empty:
        raise InputError(f"{path} has a header but no rows. Export it again with its data.")
    last = frame.iloc[-1].dropna()
    word = last.iloc[0]
    if str(word).strip(" :").lower() in _SUMMARIES and frame[last.index[0]].eq(word).sum() == 1:
        raise InputError(f"{path}, row {frame.index[-1]} is a '{word}' row. Remove it.")
    keep = []
    for column, name in enumerate(names):
        if name and not re.fullmatch(r"Unnamed: 0(\.\d+)?", name):
            keep.append(column)
        elif column > 0 and not name and (row := frame[column].first_valid_index()) is not None:
            raise InputError(
                f"{path}, row {row} has a value in column {column + 1}, which has no name. Name "
                "the column, or put quotes round values that hold the delimiter."
            )
    return frame[keep].set_axis([names[column] for column in keep], axis=1)
