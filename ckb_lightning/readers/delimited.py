"""Finding the table in delimited text, as spreadsheets and scripts save it."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from clevercsv import Detector

from ckb_lightning.errors import InputError, first_line
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.numbers import proven_mark
from ckb_lightning.readers.text import tidy

USUAL_LABELS = ("label", "labels", "class")
_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d[.,]?([eE][-+]?\d+)?|nan", re.IGNORECASE)
_COMMENT = re.compile(r"^#(?:[ #].*)?$", re.MULTILINE)
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean"}
_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces"}


def read_delimited(path: Path, text: str, options: ReadOptions, rows: int | None) -> pd.DataFrame:
    """The cells under the header, indexed by their row number in a spreadsheet.

    Its ``attrs`` hold the ``delimiter`` and any ``decimal`` mark that is known. ``items`` numbers
    the rows from 0, if some of them were empty.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    try:
        prose = options.text_column or next(
            (f.name for f in options.fields if f.kind == "text"), None
        )
        text, comment = (text, "") if prose else _without_comments(text, options.notes)
        lines = text[: 2**21].split("\n", 200)
        lines = [f"{line}\n" for line in lines[: max(len(lines) - (len(text) > 2**21), 1)][:200]]
        alone = prose is not None and tidy(lines[0]).casefold() == prose.casefold()
        delimiter = options.delimiter or ("," if alone else _delimiter(lines))
        sample = _split(lines, delimiter)
        start, header = _header(sample, options)
        width = max(map(len, sample[max(start - 1, 0) :])) + 1
        header = header or _unnamed(len(sample[start]), _split([comment], delimiter)[0], options)
        names = header + [""] * (width - len(header))
        cells = [cell for row in sample[start:] for cell in row[:50]]
        decimal = options.decimal or proven_mark(cells)
        # 1.234 may be a thousand. Unless the mark is known, leave it for the caller to judge.
        commas = delimiter == ";" or (delimiter != "," and re.search(r"\d,\d", text) is not None)
        doubt = commas if decimal is None else decimal == delimiter
        kept = {name.casefold() for name in _text_columns(options, names)}
        frame = _parse(
            text.encode(),
            sep=r"\s+" if delimiter == " " else delimiter,
            decimal="," if decimal == "," != delimiter else ".",
            names=range(width),
            skiprows=start,
            nrows=rows,
            dtype={n: object for n, name in enumerate(names) if doubt or name.casefold() in kept},
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=delimiter != "\t",
        )
    except (csv.Error, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(
            f"{path} is not a regular table ({first_line(error)}). Give every row the same "
            "columns, close every quote, or name the delimiter with --data.delimiter."
        ) from error
    if delimiter != ",":
        options.notes.append(f"split at {_NAMES.get(delimiter, delimiter)} (--data.delimiter)")
    frame.index += start + 1
    _check_quotes(path, frame, names, delimiter, options)
    frame = _without_padding(path, frame, names, options.notes)
    frame.attrs |= {"delimiter": delimiter, "decimal": decimal}
    if frame.index[-1] - start > len(frame):
        frame.attrs["items"] = _items(frame.index.to_numpy(), text, delimiter, options.notes)
    return frame


def _parse(data: bytes, **settings: Any) -> pd.DataFrame:
    """In chunks, which is twice as fast, unless they disagree on a column's type."""
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                io.BytesIO(data), low_memory=len(settings["names"]) < 500, **settings
            )
    except pd.errors.DtypeWarning:
        frame = pd.read_csv(io.BytesIO(data), low_memory=False, **settings)
    # A copy has one block for each type, and not for each column.
    return frame.copy() if frame.shape[1] >= 500 else frame


def _text_columns(options: ReadOptions, names: list[str]) -> Collection[str]:
    """Those that are kept as they are written, so that 007 stays 007."""
    labels = () if options.regression else options.label_columns or USUAL_LABELS
    named = list(filter(None, names))
    numbers = (int(name) for name in labels if re.fullmatch(r"-?\d+", name) and name not in named)
    placed = [named[number] for number in numbers if -len(named) <= number < len(named)]
    learnt = [field.name for field in options.fields if field.kind in ("category", "text")]
    return [*labels, *placed, *learnt, *options.categorical_columns, options.text_column or "\0"]


def _without_comments(text: str, notes: list[str]) -> tuple[str, str]:
    """With comment lines blanked, and the last one above the table, where NumPy puts a header."""
    if "#" not in text:
        return text, ""
    end = quote if (quote := text.find('"')) >= 0 else len(text)  # A quoted cell may have lines.
    end = text.find("\n", end) + 1 or len(text)
    top = re.match(r"(?:#[ #].*\n|#[^,;\t|\n]*\n)*", text)[0].splitlines()  # type: ignore[index]
    above = re.match(r"(?:#[^,;\t|\n]*\n)*", text)[0]  # type: ignore[index]
    plain = "\n" * above.count("\n") + _COMMENT.sub("", text[len(above) : max(end, len(above))])
    if plain != text[: (end := max(end, len(above)))]:
        notes.append("lines that start with # are comments")
    return plain + text[end:], top[-1] if top else ""


def _delimiter(lines: list[str]) -> str:
    lines = [line for line in lines if line.strip() and not line.startswith("sep=")][:50]
    if lines and all(
        re.fullmatch(r"[-+.\deEnaif ]+\s", line[:999] + " "[: len(line) > 999]) for line in lines
    ):
        return " " if any(" " in line.strip() for line in lines) else ","
    sample = "".join(line if len(line) < 5000 else f"{line[:500]}\n" for line in lines)
    dialect = Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    return (dialect and dialect.delimiter) or ","


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == " ":
        return [line.split() for line in lines]
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t"))


def _header(sample: list[list[str]], options: ReadOptions) -> tuple[int, list[str]]:
    """The index of the first row of data, and the column names if there are any."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in sample]
    usual = Counter(count for count in filled if count).most_common(1)
    full = [i for i, count in enumerate(filled) if usual and 2 * count > usual[0][0]]
    if not full:
        raise csv.Error("it has no rows")
    unnamed = options.fields and all(re.fullmatch(r"column \d+", f.name) for f in options.fields)
    named = any(re.fullmatch(r"column \d+", cell) for cell in sample[full[0]])
    if options.header is False or (options.header is None and unnamed and not named):
        return full[0], []
    known = [field.name for field in options.fields] or options.columns or options.label_columns
    wanted = {name.casefold() for name in known if not _NUMBER.fullmatch(name) or len(known) > 1}
    rows = [(i, [tidy(cell) for cell in sample[i]]) for i in full[: 20 if usual[0][0] < 500 else 5]]
    for i, row in rows:
        folded = {cell.casefold() for cell in row}
        usual_label = not folded.isdisjoint(USUAL_LABELS) and not _recurs(row, sample[i + 1 :])
        by_label = not wanted and i in full[:4] and usual_label
        if by_label or 2 * len(wanted & folded) > len(wanted):
            return i + 1, row
    first, top = rows[0]
    header = (first + 1, top) if options.header else None
    for i, row in rows:
        cells = [cell for cell in row if cell]
        values = [bool(_NUMBER.fullmatch(cell)) or is_image_name(cell) for cell in cells]
        # pandas names unnamed columns 0, 1, 2...
        counting = [cell for cell, value in zip(cells, values, strict=True) if value]
        counts = len(counting) > 1 and counting == list(map(str, range(sum(values))))
        if header is None and counts and not _recurs(row, sample[i + 1 :]):
            return i + 1, row
        if any(map(is_image_name, cells)) or 2 * sum(values) >= len(values):
            return header or (i, [])
        if header is None or not (any(values) or _recurs(row, sample[i + 1 :])):
            header = header if header and filled[header[0] - 1] >= filled[i] else (i + 1, row)
    return (
        (first, [])
        if options.header is None and _recurs(top, sample[first + 1 :])
        else (first + 1, top)
    )


def _recurs(row: list[str], below: list[list[str]]) -> bool:
    """Whether a word of the row comes again in its column, as a value does and a name does not."""
    words = [(n, cell) for n, cell in enumerate(row) if cell and not _NUMBER.fullmatch(cell)]
    return any(other[n : n + 1] == [cell] for n, cell in words for other in below)


def _unnamed(width: int, comment: list[str], options: ReadOptions) -> list[str]:
    names = [tidy(cell.removeprefix("#")) for cell in comment if cell != "#"]
    if len(names) == width and options.header is not False:
        return names
    options.notes.append("no header (--data.header)")
    known = [field.name for field in options.fields] or list(options.columns)
    return known if len(known) == width else [f"column {n + 1}" for n in range(width)]


def _check_quotes(
    path: Path, frame: pd.DataFrame, names: list[str], delimiter: str, options: ReadOptions
) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    prose = {(name or "").casefold() for name in [options.text_column]}
    prose |= {field.name.casefold() for field in options.fields if field.kind == "text"}
    gaps = sum(map(bool, names)) - 1
    for column in _of_text(frame):
        cells = frame[column].dropna().drop_duplicates().astype(str)
        for row, cell in cells[cells.str.contains("\n", regex=False)].items():
            whole = gaps and cell.count(delimiter) == gaps * cell.count("\n")
            if whole and names[column].casefold() not in prose - {""}:
                raise InputError(
                    f"{path}, row {row}: a quote opens in column {column + 1}, and takes in the "
                    f"next {cell.count(chr(10))} row(s). Remove the stray quotes."
                )


def _of_text(frame: pd.DataFrame) -> list[int]:
    return [column for column, dtype in frame.dtypes.items() if dtype.kind not in "fiub"]


def _without_padding(
    path: Path, frame: pd.DataFrame, names: list[str], notes: list[str]
) -> pd.DataFrame:
    """Drop empty rows, empty unnamed columns and a saved index. Then name the columns."""
    for column in _of_text(frame):
        blank = [cell for cell in frame[column].unique() if not str(cell).strip()]
        frame[column] = frame[column].astype(object).mask(frame[column].isin(blank), None)
    if frame[0].isna().any():
        frame = frame.dropna(how="all")
    if frame.empty:
        raise InputError(
            f"{path} has a header but no rows. If that line is data, add --data.header false."
        )
    last = frame.iloc[-1].dropna()
    word = last.iloc[0]
    if str(word).strip(" :").lower() in _SUMMARIES and frame[last.index[0]].eq(word).sum() == 1:
        raise InputError(f"{path}, row {frame.index[-1]} is a '{word}' row. Remove it.")
    unnamed = [n for n, x in enumerate(names) if not x or re.fullmatch(r"Unnamed: 0(\.\d+)?", x)]
    for column in unnamed:
        if (row := frame[column].first_valid_index()) is None:
            continue
        if column > 0 and not names[column]:
            raise InputError(
                f"{path}, row {row} has a value in column {column + 1}, which has no name. Name "
                "the column, or put quotes round values that hold the delimiter."
            )
        notes.append(f"column {column + 1} has no name, and is dropped as a saved index")
    frame = frame.drop(columns=unnamed)
    return frame.set_axis([names[column] for column in frame.columns], axis=1)


def _items(kept: np.ndarray, text: str, delimiter: str, notes: list[str]) -> "_Items":
    """A row of empty cells keeps its number, as it does in pandas. A blank line has none."""
    records = islice(csv.reader(io.StringIO(text), delimiter=delimiter), kept[-1])
    counted = np.cumsum([record == [""] or bool(",".join(record).strip()) for record in records])
    numbers = counted[kept - 1] - counted[kept[0] - 1]
    if skipped := numbers[-1] + 1 - len(kept):
        notes.append(f"{skipped} empty row(s) are skipped, and keep their item numbers")
    return _Items(numbers)


class _Items:
    """pandas copies ``attrs`` at every step, and compares them."""

    def __init__(self, numbers: np.ndarray) -> None:
        self.names = list(map(str, numbers))

    def __deepcopy__(self, _: object) -> "_Items":
        return self
