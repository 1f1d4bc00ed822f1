"""Read delimited text, such as a CSV or TSV file or the output of ``np.savetxt``, as a DataFrame.

The first lines give the file's *layout*: its delimiter, its header and its decimal mark. CleverCSV
finds the delimiter, and pandas then reads all the cells. What the cells mean is left to
``tables.py``.

Rows are numbered in two ways. Messages use a spreadsheet's numbers, which count every line from 1.
A row's *item*, its name in a file of predictions, is the number that ``pd.read_csv`` would give it.
"""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np
import pandas as pd
from clevercsv import Detector

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import header
from ckb_lightning.readers.domain import ITEM_COLUMN
from ckb_lightning.readers.numbers import DecimalMark, is_number, proven_decimal_mark
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import normalise_text, read_utf8, read_utf8_pieces

#: How much of a file is read when only its first rows are wanted.
_PREVIEW_BYTES = 2**22
#: About how much of a file is searched for its layout.
_LAYOUT_BYTES = 2**20
#: The longest cell that Python's ``csv`` module is told to accept.
_MAX_CELL_CHARACTERS = 2**24
#: How many of each row's first cells are searched for the decimal mark.
_DECIMAL_SAMPLE_COLUMNS = 50
#: From this many columns, a table is not parsed in chunks, and is copied into few blocks of memory.
_WIDE_TABLE_COLUMNS = 500
#: This many cells with a leading zero are looked at, to find the columns that have them.
_MAX_PADDED_CELLS = 10_000
#: A line of this length or more is shortened before CleverCSV looks for the delimiter.
_LONG_LINE_CHARACTERS = 5000
#: How much of a long line is kept for CleverCSV.
_SHORTENED_LINE_CHARACTERS = 500
#: A column is taken for prose if its median cell has at least this many spaces.
_MIN_PROSE_SPACES = 2
#: What a note to the user calls each delimiter.
_DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces"}

#: A comment above the table: "# made in May", "## v2" or "#title", but not the header "#id,size".
_TOP_COMMENT_LINE = re.compile(r"#[ #].*\n|#[^,;\t|\n]*\n")
#: A quoted cell, or a comment line such as "# checked" or "#". Quoted cells are matched so that a
#: line within one is not taken for a comment.
_QUOTED_CELL_OR_COMMENT = re.compile(r'"[^"]*"|^#(?:[ #].*)?$', re.MULTILINE)
#: A line of nothing but numbers and spaces: "1.5e-03 nan -inf".
_LINE_OF_NUMBERS = re.compile(r"[-+.\deEnaif \n]+")


@dataclass
class _Layout:
    """What the first lines of a file show about its table.

    Attributes:
        delimiter: The character between cells. A space stands for any run of white space.
        has_space_after_delimiter: Whether cells are set apart as in "a, b", so that pandas is to
            skip those spaces. It is always False for tabs.
        decimal: The decimal mark, if the user named it or the first rows prove it. Otherwise None.
        n_header_rows: The rows above the data: any comments, title and header.
        names: The names of the columns, with "" for a column that has none.
        sample_rows: The first rows of data, split into cells.
    """

    delimiter: str
    has_space_after_delimiter: bool
    decimal: DecimalMark | None
    n_header_rows: int
    names: list[str]
    sample_rows: list[list[str]]


def read_delimited(path: Path, options: ReadOptions, n_rows: int | None) -> pd.DataFrame:
    """Read the cells below a file's header.

    Args:
        path: The file, which may end in ``.gz``.
        options: How to read it. Whatever is inferred is added to its ``notes``.
        n_rows: The most rows to read from the file's first ``_PREVIEW_BYTES``, or None for all.

    Returns:
        The cells, indexed by the row numbers that a spreadsheet would show. Its ``attrs`` hold the
        "delimiter", and the "decimal" mark or None, by which cells are later parsed as numbers. If
        empty rows were dropped above the last row, the column ``ITEM_COLUMN`` holds the items.

    Raises:
        InputError: If the file is not text, or is not a regular table.
    """
    max_bytes = _PREVIEW_BYTES if n_rows else None
    # Whatever the file's encoding and line endings, this gives UTF-8 with plain newlines.
    data = read_utf8(path, options.encoding, options.notes, max_bytes)
    layout = _find_layout(path, data, options)
    return _read_table(path, data, layout, options, n_rows)


def read_delimited_pieces(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """Yield what ``read_delimited`` returns a piece at a time, with the rows numbered through.

    Each later piece is read with the first one's header and delimiter, and with its decimal mark if
    it had one. No piece ends within a quoted cell, unless the quote seems to be a stray one.
    """
    header_lines = b""
    n_rows_read = 0
    for piece in read_utf8_pieces(path, options.encoding, options.notes):
        data = header_lines + piece
        layout = _find_layout(path, data, options)
        frame = _read_table(path, data, layout, options, n_earlier_rows=n_rows_read)

        # The first piece's header is put in front of each later one, to make it a whole table.
        if n_rows_read == 0:
            header_lines = b"".join(islice(io.BytesIO(piece), layout.n_header_rows))
            options = replace(options, delimiter=layout.delimiter, decimal=layout.decimal)
        # The last row's number also counts the rows that were dropped, which ``len`` would not.
        n_rows_read = int(frame.index[-1]) - layout.n_header_rows
        yield frame


def _find_layout(path: Path, data: bytes, options: ReadOptions) -> _Layout:
    """Infer from a file's first lines whatever the user has not said about its layout."""
    # The limit holds for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    text = _leading_text(data)
    comments, lines = _top_comments_and_lines(text)
    delimiter = options.delimiter or _detect_delimiter(lines, options)

    # An empty row stands in for each comment, so that the indices are those of the file's rows.
    rows: list[list[str]] = [[] for _ in comments]
    rows += _split_lines(lines, delimiter)
    # This passes over any title. It gives no names if the table has no header.
    n_header_rows, names = header.find_header(path, rows, options)
    sample_rows = rows[n_header_rows:]
    if not names:
        names = _names_without_header(comments, delimiter, len(sample_rows[0]), options)

    # A cell such as "1,5" proves a decimal mark, and "1,234" does not.
    sample_cells = chain.from_iterable(row[:_DECIMAL_SAMPLE_COLUMNS] for row in sample_rows)
    return _Layout(
        delimiter=delimiter,
        has_space_after_delimiter=delimiter != "\t" and f"{delimiter} " in text,
        decimal=options.decimal or proven_decimal_mark(sample_cells),
        n_header_rows=n_header_rows,
        names=names,
        sample_rows=sample_rows,
    )


def _leading_text(data: bytes) -> str:
    """Decode the first ``_LAYOUT_BYTES`` of a file, and on to the end of that line."""
    line_end = data.find(b"\n", _LAYOUT_BYTES)
    if line_end < 0:
        return data.decode()
    return data[: line_end + 1].decode()


def _top_comments_and_lines(text: str) -> tuple[list[str], list[str]]:
    """Return the comments that a text starts with, and the first lines below them.

    Among those lines, any that starts with "# " is made a blank line.
    """
    comment_lines = takewhile(_TOP_COMMENT_LINE.fullmatch, io.StringIO(text))
    comments = [line.removesuffix("\n") for line in comment_lines]

    lines = []
    for line in islice(io.StringIO(text), len(comments), len(comments) + header.SAMPLE_ROWS):
        if line.startswith("# "):
            lines.append("\n")
        else:
            lines.append(line)
    return comments, lines


def _detect_delimiter(lines: list[str], options: ReadOptions) -> str:
    """Return the delimiter of a table's first lines. Where nothing shows one, it is the comma."""
    # Excel's "sep=;" line is no part of the table.
    lines = [line for line in lines if line.strip() and not line.startswith("sep=")]
    if not lines or _is_single_known_column(lines[0], options):
        return ","

    # Lines of bare numbers are split at spaces, or are one column. The first line is left out of
    # that test, as it may be a header of words.
    data_lines = lines[1:] or lines
    if all(_LINE_OF_NUMBERS.fullmatch(line) for line in data_lines):
        if " " in lines[-1].strip():
            return " "
        return ","

    sample = "".join(_shorten_long_line(line) for line in lines)
    dialect = Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    if dialect and dialect.delimiter:
        return dialect.delimiter
    return ","


def _is_single_known_column(header_line: str, options: ReadOptions) -> bool:
    """Return whether a whole line names the text column, or one of a model's input columns.

    The table then has only that column, whatever delimiters its cells seem to hold.
    """
    known_names = [field.name.casefold() for field in options.fields]
    known_names.append((options.text_column or "").casefold())
    return normalise_text(header_line).casefold() in known_names


def _shorten_long_line(line: str) -> str:
    if len(line) < _LONG_LINE_CHARACTERS:
        return line
    return line[:_SHORTENED_LINE_CHARACTERS] + "\n"


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    """Split lines into rows of stripped cells. A quoted cell may span several lines."""
    if delimiter == " ":
        return [line.split() for line in lines]
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    return [list(map(normalise_text, row)) for row in rows]


def _names_without_header(
    comments: list[str], delimiter: str, n_columns: int, options: ReadOptions
) -> list[str]:
    """Return the names in the last comment, where ``np.savetxt`` puts them, or default names."""
    if comments:
        last_comment = comments[-1].lstrip("# ")
        names = _split_lines([last_comment], delimiter)[0]
        if len(names) == n_columns and options.header is not False:
            return names
    # These are a model's input columns if it has as many, and else "column 1" and so on.
    return header.default_names(n_columns, options)


def _read_table(
    path: Path,
    data: bytes,
    layout: _Layout,
    options: ReadOptions,
    n_rows: int | None = None,
    n_earlier_rows: int = 0,
) -> pd.DataFrame:
    """Parse the text of a file, or of a piece of one, into what ``read_delimited`` returns.

    ``n_earlier_rows`` counts the rows below the header that earlier pieces held.
    """
    delimiter = layout.delimiter
    if b"#" in data:
        data = _blank_out_comments(data, layout, options.notes)
    frame = _parse_cells(path, data, layout, options, n_rows)

    n_rows_above = layout.n_header_rows + n_earlier_rows
    frame.index += n_rows_above + 1  # A spreadsheet counts from 1.
    # This names the columns, drops empty rows, and refuses a last row of totals.
    frame = header.apply_header(path, frame, layout.names)
    if b'"' in data:
        _refuse_stray_quotes(path, frame, delimiter)

    # By default a row's item is its position. After an empty row is dropped it may not be, so the
    # items are then stored in a column.
    has_dropped_rows = frame.index[-1] - n_rows_above > len(frame)
    if has_dropped_rows:
        row_numbers = frame.index.to_numpy() - n_earlier_rows
        items = _pandas_row_numbers(row_numbers, data, delimiter) + n_earlier_rows
        frame = frame.assign(**{ITEM_COLUMN: items})

    if delimiter != ",":
        delimiter_name = _DELIMITER_NAMES.get(delimiter, delimiter)
        options.notes.append(f"split at {delimiter_name} ({setting('delimiter')})")
    frame.attrs = {"delimiter": delimiter, "decimal": layout.decimal}
    return frame


def _blank_out_comments(data: bytes, layout: _Layout, notes: list[str]) -> bytes:
    """Make each comment a blank line, so that the other rows keep their numbers.

    A comment is a lone "#", or a line that starts with "# " or "##". Such a line is kept as data if
    it has a cell for each column. The exception is a table of several columns with numbers in the
    first, where the line is always a comment.
    """
    n_columns = len(layout.names)
    first_cells = [row[0] for row in layout.sample_rows if row]
    rows_start_with_numbers = n_columns > 1 and any(map(is_number, first_cells))

    def blank_if_comment(match: re.Match[str]) -> str:
        text = match[0]
        if text.startswith('"'):
            return text
        if not rows_start_with_numbers:
            cells = _split_lines([text], layout.delimiter)[0]
            if len(cells) == n_columns:
                return text
        notes.append("lines that start with # are comments")
        return ""

    return _QUOTED_CELL_OR_COMMENT.sub(blank_if_comment, data.decode()).encode()


def _parse_cells(
    path: Path, data: bytes, layout: _Layout, options: ReadOptions, n_rows: int | None
) -> pd.DataFrame:
    """Have pandas parse the rows below the header, with rows and columns numbered from 0."""
    separator = layout.delimiter
    if separator == " ":
        separator = r"\s+"

    # If the comma is both the decimal mark and the delimiter, the cells stay text and need no mark.
    decimal = "."
    if layout.decimal == "," and layout.delimiter != ",":
        decimal = ","

    # The dtype ``object`` keeps cells as text: in every column, or only in those of the dict.
    dtype: type | dict[int, type] = object
    if _can_pandas_parse_numbers(data, layout):
        verbatim = _verbatim_columns(layout.names, options)
        if not options.is_source:  # A target's cells are shown to the user.
            verbatim += _zero_padded_columns(data, layout.delimiter)
        dtype = dict.fromkeys(verbatim, object)

    # A row may be longer than the header. ``apply_header`` refuses any values in its extra cells.
    n_columns = max(len(row) for row in [layout.names, *layout.sample_rows])
    is_wide = len(layout.names) >= _WIDE_TABLE_COLUMNS
    frame = _read_csv(
        path,
        data,
        in_chunks=not is_wide,
        sep=separator,
        decimal=decimal,
        names=range(n_columns),
        skiprows=layout.n_header_rows,
        nrows=n_rows,
        dtype=dtype,
        skipinitialspace=layout.has_space_after_delimiter,
    )
    if is_wide:
        # A copy has one block of memory for each dtype, and not one for each column.
        return frame.copy()
    return frame


def _can_pandas_parse_numbers(data: bytes, layout: _Layout) -> bool:
    """Return whether pandas can be trusted with the numbers, or every cell has to stay text.

    With decimal commas, 1.234 is over a thousand. So the cells stay text, for ``numbers.py`` to
    parse, if the mark is also the delimiter, or if it is not known yet and may be the comma. It may
    be the comma in a file split at semicolons, and in one that has commas but is not split at them.
    """
    if layout.decimal is not None:
        return layout.decimal != layout.delimiter
    if layout.delimiter == ";":
        return False
    return layout.delimiter == "," or b"," not in data


def _verbatim_columns(names: list[str], options: ReadOptions) -> list[int]:
    """Return the indices of the columns in which 007 has to stay 007, and not become 7.

    They are those of the classes, the categories, the text, the ids, the groups and the recordings.
    """
    class_columns: Sequence[str] = ()
    if options.task.is_classification:
        class_columns = options.label_columns or header.DEFAULT_LABEL_COLUMNS

    learnt_columns = [field.name for field in options.fields if field.kind in ("category", "text")]
    named_columns = [*options.categorical_columns, options.text_column]
    named_columns += [options.id_column, options.group_column, options.series_column]
    verbatim_names = {
        name.casefold() for name in (*class_columns, *learnt_columns, *named_columns) if name
    }

    indices = []
    for index, name in enumerate(names):
        # The labels may also be given by their position, from the left or from the right.
        index_from_right = index - len(names)
        is_label_position = str(index) in class_columns or str(index_from_right) in class_columns
        if is_label_position or name.casefold() in verbatim_names:
            indices.append(index)
    return indices


def _zero_padded_columns(data: bytes, delimiter: str) -> set[int]:
    """Return the indices of the columns with a cell such as the postcode 00501.

    A delimiter within quotes gives a wrong index, which only keeps one more column as text.
    """
    mark = delimiter.encode()
    boundary = b'[\r\n"' + re.escape(mark) + b"]"
    # The pattern starts with the 0, which makes the search fast.
    matches = re.finditer(b"0(?<=%b0)[0-9]+(?=%b)" % (boundary, boundary), data)

    indices = set()
    for match in islice(matches, _MAX_PADDED_CELLS):
        line_start = data.rfind(b"\n", 0, match.start()) + 1
        indices.add(data.count(mark, line_start, match.start()))
    return indices


def _read_csv(path: Path, data: bytes, in_chunks: bool, **settings: object) -> pd.DataFrame:
    """Call ``pd.read_csv`` so that it keeps blank lines, and takes only empty cells as missing.

    Reading in chunks is twice as fast. If the chunks disagree on a column's dtype, the data is read
    again in one go.
    """
    # pandas reads a file faster than it does bytes, so it gets the path if ``data`` is the file's
    # whole content unchanged. Cutting it short or removing its comments changes its length. The
    # suffix rules out a compressed file, and the test for ASCII one whose encoding was converted.
    is_as_on_disk = len(data) == path.stat().st_size and path.suffix == ".csv" and data.isascii()
    file = path if is_as_on_disk else io.BytesIO(data)
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                file,
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                low_memory=in_chunks,
                **settings,
            )
    except pd.errors.DtypeWarning:
        return _read_csv(path, data, in_chunks=False, **settings)
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise InputError(
            f"{path} is not a regular table ({first_line(error)}). Give every row the same "
            f"columns, close every quote, or name the delimiter with {setting('delimiter')}."
        ) from error


def _refuse_stray_quotes(path: Path, frame: pd.DataFrame, delimiter: str) -> None:
    """Refuse a cell that holds whole rows, as it does if they lie between two stray quotes.

    Such a cell has a row's worth of delimiters for each of its line breaks. Prose may have that by
    chance, so columns of prose are let through.
    """
    delimiters_per_row = frame.shape[1] - 1
    if delimiters_per_row == 0:
        return

    for name, cells in frame.select_dtypes(exclude="number").items():
        texts = cells.dropna().drop_duplicates().astype(str)
        n_breaks = texts.str.count("\n")
        n_delimiters = texts.str.count(re.escape(delimiter))
        holds_rows = (n_breaks > 0) & (n_delimiters == n_breaks * delimiters_per_row)
        if holds_rows.any() and texts.str.count(" ").median() < _MIN_PROSE_SPACES:
            row = texts.index[holds_rows][0]
            raise InputError(
                f"{path}, row {row}: a quote opens in the column '{name}', and takes in the "
                f"next {n_breaks[row]} row(s). Remove the stray quotes."
            )


def _pandas_row_numbers(row_numbers: np.ndarray, data: bytes, delimiter: str) -> np.ndarray:
    """Return the numbers that pandas would give to some rows, counting the first of them as 0.

    pandas skips a blank line, but counts a row of empty cells such as ",,".

    Args:
        row_numbers: The rows' numbers in a spreadsheet, which count from 1 and skip nothing.
        data: The file's text, as UTF-8.
        delimiter: The character between cells.
    """
    reader = csv.reader(io.StringIO(data.decode()), delimiter=delimiter)
    rows = islice(reader, row_numbers[-1])
    running_count = np.cumsum([not _is_blank_line(row) for row in rows])
    counts = running_count[row_numbers - 1]
    return counts - counts[0]


def _is_blank_line(row: list[str]) -> bool:
    """Return whether a row of ``csv.reader`` came from a line of nothing but white space."""
    if row == [""]:  # This is an empty cell in quotes.
        return False
    return not ",".join(row).strip()
