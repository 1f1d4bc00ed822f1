"""Delimited text as a table. CleverCSV finds the delimiter, and pandas reads the cells."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from clevercsv import Detector

from ckb_lightning.core.errors import InputError, first_line
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import header
from ckb_lightning.readers.domain import ITEMS
from ckb_lightning.readers.numbers import is_number, proven_mark
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import read_utf8, tidy, utf8_pieces

_TOP_COMMENTS = re.compile(r"(?:#[ #].*\n|#[^,;\t|\n]*\n)*")
_QUOTED_OR_COMMENT = re.compile(r'"[^"]*"|^#(?:[ #].*)?$', re.MULTILINE)
_WIDE = 500
_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces"}


def read_delimited(path: Path, options: ReadOptions, rows: int | None) -> pd.DataFrame:
    """The cells under the header, indexed by their row number in a spreadsheet.

    Its ``attrs`` hold the ``delimiter`` and any ``decimal`` mark that is known.
    """
    data = read_utf8(path, options.encoding, options.notes, rows and 2**22)
    return _frame(path, data, options, rows)


def delimited_pieces(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """The same a piece at a time. Each later piece gets the first one's header and decimal mark."""
    head, done = b"", 0
    for data in utf8_pieces(path, options.encoding, options.notes):
        frame = _frame(path, head + data, options, None, done)
        start = frame.attrs["start"]
        if not done:
            head = b"".join(islice(io.BytesIO(data), start))
            options = replace(options, **{n: frame.attrs[n] for n in ("delimiter", "decimal")})
        done = int(frame.index[-1]) - start
        yield frame


def _frame(
    path: Path, data: bytes, options: ReadOptions, rows: int | None, skipped: int = 0
) -> pd.DataFrame:
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    top = data[: data.find(b"\n", 2**20) + 1 or None].decode()
    comments = _TOP_COMMENTS.match(top)[0].split("\n")[:-1]  # type: ignore[index]
    lines = list(islice(io.StringIO(top), len(comments), len(comments) + header.SAMPLE_ROWS))
    lines = ["\n" if line.startswith("# ") else line for line in lines]
    delimiter = options.delimiter or _delimiter(lines, options)
    sample: list[list[str]] = [[]] * len(comments) + _split(lines, delimiter)
    start, names = header.find_header(path, sample, options)
    if not names:  # np.savetxt writes its header as a comment.
        names = _split([comments[-1].lstrip("# ")], delimiter)[0] if comments else []
        if len(names) != len(sample[start]) or options.header is False:
            names = header.default_names(len(sample[start]), options)
    if b"#" in data:
        data = _without_comments(data, sample[start:], len(names), delimiter, options.notes)
    decimal = options.decimal or proven_mark(cell for row in sample[start:] for cell in row[:50])
    # 1.234 may be a thousand. Unless the mark is known, such cells are kept as text.
    commas = delimiter == ";" or (delimiter != "," and b"," in data)
    in_doubt = commas if decimal is None else decimal == delimiter
    frame = _parse(
        path,
        data,
        sep=r"\s+" if delimiter == " " else delimiter,
        decimal="," if decimal == "," and delimiter != "," else ".",
        names=range(max([len(names), *map(len, sample[start:])])),
        skiprows=start,
        nrows=rows,
        dtype=object if in_doubt else dict.fromkeys(_kept_as_written(names, options), object),
        skipinitialspace=delimiter != "\t" and f"{delimiter} " in top,
        low_memory=len(names) < _WIDE,
    )
    if len(names) >= _WIDE:  # A copy has one block for each type, and not for each column.
        frame = frame.copy()
    frame.index += start + skipped + 1
    frame = header.named_table(path, frame, names)
    if b'"' in data:
        _check_quotes(path, frame, delimiter)
    if frame.index[-1] - start - skipped > len(frame):
        items = _items(frame.index.to_numpy() - skipped, data, delimiter) + skipped
        frame = frame.assign(**{ITEMS: items})
    if delimiter != ",":
        options.notes.append(
            f"split at {_NAMES.get(delimiter, delimiter)} ({setting('delimiter')})"
        )
    frame.attrs = {"delimiter": delimiter, "decimal": decimal, "start": start}
    return frame


def _parse(path: Path, data: bytes, **settings: Any) -> pd.DataFrame:
    """In chunks, which is twice as fast, unless they disagree on a column's type."""
    settings |= {"keep_default_na": False, "na_values": [""], "skip_blank_lines": False}
    unchanged = len(data) == path.stat().st_size and path.suffix == ".csv" and data.isascii()
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            # pandas reads a file faster than it does bytes.
            return pd.read_csv(path if unchanged else io.BytesIO(data), **settings)
    except pd.errors.DtypeWarning:
        return _parse(path, data, **settings | {"low_memory": False})
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(
            f"{path} is not a regular table ({first_line(error)}). Give every row the same "
            f"columns, close every quote, or name the delimiter with {setting('delimiter')}."
        ) from error


def _delimiter(lines: list[str], options: ReadOptions) -> str:
    lines = [line for line in lines if line.strip() and not line.startswith("sep=")]
    lone_names = [options.text_column or "", *(field.name for field in options.fields)]
    if not lines or tidy(lines[0]).casefold() in map(str.casefold, lone_names):
        return ","
    if all(re.fullmatch(r"[-+.\deEnaif \n]+", line) for line in lines[1:] or lines):
        return " " if " " in lines[-1].strip() else ","
    sample = "".join(line if len(line) < 5000 else f"{line[:500]}\n" for line in lines)
    dialect = Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    return (dialect and dialect.delimiter) or ","


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == " ":
        return [line.split() for line in lines]
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    return [list(map(tidy, row)) for row in rows]


def _kept_as_written(names: list[str], options: ReadOptions) -> list[int]:
    """The places of the columns in which 007 has to stay 007."""
    labels = (
        () if not options.task.is_classification else options.label_columns or header.USUAL_LABELS
    )
    learnt = [field.name for field in options.fields if field.kind in ("category", "text")]
    given = [*options.categorical_columns, options.text_column, options.id_column]
    kept = {name.casefold() for name in (*labels, *learnt, *given) if name}
    return [
        place
        for place, name in enumerate(names)
        if name.casefold() in kept or str(place) in labels or str(place - len(names)) in labels
    ]


def _without_comments(
    data: bytes, sample: list[list[str]], width: int, delimiter: str, notes: list[str]
) -> bytes:
    """Blank the comment lines. One that would fit the table as a row is a row."""
    starts_with_number = any(row and is_number(row[0]) for row in sample) and width > 1

    def blanked(match: re.Match[str]) -> str:
        if match[0].startswith('"'):
            return match[0]
        if not starts_with_number and len(_split([match[0]], delimiter)[0]) == width:
            return match[0]
        notes.append("lines that start with # are comments")
        return ""

    return _QUOTED_OR_COMMENT.sub(blanked, data.decode()).encode()


def _check_quotes(path: Path, frame: pd.DataFrame, delimiter: str) -> None:
    """Two stray quotes make one cell of all the rows between them. Prose may look like that."""
    for name, cells in frame.select_dtypes(exclude="number").items():
        cells = cells.dropna().drop_duplicates().astype(str)
        breaks = cells.str.count("\n")
        whole_rows = cells.str.count(re.escape(delimiter)) == breaks * (frame.shape[1] - 1)
        stray = cells.index[whole_rows & (breaks > 0)]
        if len(stray) and frame.shape[1] > 1 and cells.str.count(" ").median() < 2:
            raise InputError(
                f"{path}, row {stray[0]}: a quote opens in the column '{name}', and takes in the "
                f"next {breaks[stray[0]]} row(s). Remove the stray quotes."
            )


def _items(kept: np.ndarray, data: bytes, delimiter: str) -> np.ndarray:
    """A row of empty cells keeps its number, as it does in pandas. A blank line has none."""
    records = islice(csv.reader(io.StringIO(data.decode()), delimiter=delimiter), kept[-1])
    counted = np.cumsum([record == [""] or bool(",".join(record).strip()) for record in records])
    return counted[kept - 1] - counted[kept[0] - 1]
