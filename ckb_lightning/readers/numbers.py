"""Parse a table's cells as numbers, and tell which cells are missing.

People write one number in many ways: "1,234.5", "1.234,5", "$1 234.50" or "(12.50)". The *decimal
mark* is the "." or "," before a fraction, and the other of the two may group thousands. A *unit* is
a currency or per cent sign beside a number. A *code* is a number such as -999 that stands for a
missing value.

A column of text is parsed once for each distinct cell, by ``pd.factorize``. That gives a missing
cell the index -1, so the result for a missing cell is appended to those of the distinct ones.
"""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting

DecimalMark = Literal[".", ","]

#: The largest usable number, as the network computes in float32.
MAX_MAGNITUDE = float(np.finfo(np.float32).max)
#: The ``dtype.kind`` of floats, integers, unsigned integers and bools.
NUMERIC_KINDS = "fiub"

#: Runs of three to nine nines, from 999 up.
_NINES = [10**n_digits - 1 for n_digits in range(3, 10)]
#: The codes that people write for a value that they do not have.
USUAL_CODES = [-99, *_NINES, *(-code for code in _NINES)]

#: The words that stand for a missing cell by default, in any letter case.
_MISSING_WORDS = ("na", "n/a", "#n/a", "nan", "null", "<na>")
#: The words that stand for a missing number or date, beside ``_MISSING_WORDS``. They do not apply
#: to class labels, as a class may be called "none". 9999-12-31 is a placeholder for "no date".
_MISSING_NUMBERS_AND_DATES = (
    "none",
    "nat",
    "?",
    "-",
    "--",
    ".",
    "9999-12-31",
    "9999-12-31 00:00:00",
)
#: The number that each word for a bool is read as.
_BOOLEAN_DIGITS = {"true": "1", "false": "0"}

#: A currency or per cent sign, with any space beside it: "$" in "$5", or " %" in "50 %".
_UNIT = re.compile(r"\s?(?P<sign>[$€£¥%])\s?")
#: A space or an apostrophe that groups thousands, as in "1 234" or "1'234".
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\s'’](?=\d{3}(\D|$))")
#: A duration as pandas or Python writes it: "1:30:00" or "2 days, 1:30:00.5".
_DURATION = re.compile(r"(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?")
#: A whole number whose thousands are grouped by commas: "1,234" or "-12,345,678".
_GROUPED_BY_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+")
#: A whole number whose thousands are grouped by points: "1.234" or "-12.345.678".
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+")
#: A whole number whose thousands are grouped by either mark: "1,234" or "1.234".
_GROUPED_BY_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}(?:[.,]\d{3})+")
#: A number whose decimal mark, if it has one, is a point: "1,234.5", "12", ".5" or "1.5e-3".
_NUMBER_WITH_POINT = re.compile(
    _GROUPED_BY_COMMAS.pattern + r"(?:\.\d*)?|[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
)
#: A number whose decimal mark, if it has one, is a comma: "1.234,5", "12", ",5" or "1,5e-3".
_NUMBER_WITH_COMMA = re.compile(
    _GROUPED_BY_POINTS.pattern + r"(?:,\d*)?|[-+]?(?:\d+,?\d*|,\d+)(?:e[-+]?\d+)?"
)
#: For each decimal mark, the pattern of a number and the mark that groups its thousands.
_NUMBER_FORMATS = {".": (_NUMBER_WITH_POINT, ","), ",": (_NUMBER_WITH_COMMA, ".")}


def to_numbers(
    path: Path, frame: pd.DataFrame, decimal: DecimalMark | None, notes: list[str] | None = None
) -> np.ndarray:
    """Parse every cell of a table as a number.

    Units are passed over, so "50%" is 50, and codes stay as they are. True and false are 1 and 0,
    and a duration is in seconds.

    Args:
        path: The table's file, for messages.
        frame: The cells. Its ``attrs`` may hold the "decimal" mark and the "delimiter" that
            ``delimited.py`` found in the file.
        decimal: The decimal mark that the user named. With None, it is inferred.
        notes: A list of lines for the user, to which a line is added if the mark is a comma that
            the user did not name.

    Returns:
        A new array of float64 (rows, columns), with NaN for each cell that is not a number.

    Raises:
        InputError: If a cell such as "1,234" depends on a decimal mark that nothing settles.

    Example:
        >>> prices = pd.DataFrame({"price": ["1.234,5 €", "(2,5)", "ask"]})
        >>> to_numbers(Path("shop.csv"), prices, decimal=None).ravel().tolist()
        [1234.5, -2.5, nan]
    """
    is_numeric = np.array([dtype.kind in NUMERIC_KINDS for dtype in frame.dtypes], dtype=bool)
    mark = decimal or frame.attrs.get("decimal")
    if not mark:
        mark = _infer_decimal_mark(path, frame.loc[:, ~is_numeric])
    if notes is not None and mark == "," and not decimal:
        notes.append(f"decimal commas ({setting('decimal')})")

    # With nothing to parse, one conversion is enough. It is a copy, as callers write into it.
    if is_numeric.all():
        return frame.astype(float).to_numpy(copy=True)

    # Column-major order keeps each column in one run of memory, as it is filled by columns.
    numbers = np.empty(frame.shape, order="F")
    numbers[:, is_numeric] = frame.loc[:, is_numeric].to_numpy(float, na_value=np.nan)
    for index in np.flatnonzero(~is_numeric):
        cell_indices, distinct_cells = pd.factorize(frame.iloc[:, index])
        distinct_numbers = [_parse_number(cell, mark) for cell in distinct_cells]
        numbers[:, index] = np.array([*distinct_numbers, np.nan])[cell_indices]
    return numbers


def is_number(cell: object) -> bool:
    """Return whether a cell can be read as a number, with either decimal mark."""
    return not np.isnan(_parse_number(cell, ".")) or not np.isnan(_parse_number(cell, ","))


def cell_units(cells: pd.Series) -> np.ndarray:
    """Return the currency or per cent sign of each cell of a column, or "" where it has none."""
    if cells.dtype.kind in NUMERIC_KINDS:
        return np.full(len(cells), "")
    cell_indices, distinct_cells = pd.factorize(cells)
    distinct_units = [_unit_of(cell) for cell in distinct_cells]
    return np.array([*distinct_units, ""])[cell_indices]


def is_missing(
    cells: pd.Series, missing_values: Sequence[str] | None, are_labels: bool = False
) -> np.ndarray:
    """Return whether each cell of a column is blank, or is a word for a missing value.

    Args:
        cells: The column.
        missing_values: The words that stand for a missing value, in any letter case. With None,
            they are the usual ones, such as "NA" and "null". Any list replaces those, so with an
            empty one only blank cells are missing.
        are_labels: Whether the cells are class labels. "none", "?" and their like are then not
            among the usual words, and a float is compared with the words as text. In any other
            column of floats only NaN is missing, and codes are left to ``is_missing_code``.

    Returns:
        Bools (rows,).
    """
    if cells.dtype.kind == "f" and not are_labels:
        return cells.isna().to_numpy()

    if missing_values is None:
        missing_values = _MISSING_WORDS
        if not are_labels:
            missing_values = _MISSING_WORDS + _MISSING_NUMBERS_AND_DATES
    missing_texts = {word.lower() for word in ("", *missing_values)}

    cell_indices, distinct_cells = pd.factorize(cells)
    distinct_flags = [str(cell).strip().lower() in missing_texts for cell in distinct_cells]
    return np.array([*distinct_flags, True])[cell_indices]


def is_missing_code(values: np.ndarray, missing_values: Sequence[str] | None) -> np.ndarray:
    """Return whether each number is a code, such as -999, that the user named as missing."""
    return np.isin(values, missing_codes(missing_values))


def missing_codes(missing_values: Sequence[str] | None) -> list[float]:
    """Return the numbers among the user's words for a missing value.

    Example:
        >>> missing_codes(["NA", "-999"])
        [-999.0]
    """
    values = [_parse_number(word, decimal_mark=".") for word in missing_values or ()]
    return [value for value in values if not np.isnan(value)]


def check_numbers(path: Path, frame: pd.DataFrame, numbers: np.ndarray, remedy: str) -> None:
    """Refuse a table with a cell that is missing, is no number, or is too large for float32.

    Args:
        path: The table's file, for the message.
        frame: The cells as they are written.
        numbers: What ``to_numbers`` made of them (rows, columns).
        remedy: A sentence that tells the user what to do.
    """
    is_usable = np.abs(numbers) < MAX_MAGNITUDE  # NaN compares as false.
    for index in range(numbers.shape[1]):
        cells = frame.iloc[:, index]
        refuse_bad_cells(
            path, cells, ~is_usable[:, index], fault="is not a usable number", remedy=remedy
        )


def refuse_bad_cells(
    path: Path, cells: pd.Series, is_bad: np.ndarray, fault: str, remedy: str
) -> None:
    """Raise an error that names the first bad cell of a column. Do nothing if there is none.

    Args:
        path: The table's file.
        cells: The column, indexed by the row numbers that the user sees.
        is_bad: Whether each cell is bad (rows,).
        fault: What the message says after the cell, such as "is not a usable number".
        remedy: A sentence that tells the user what to do.
    """
    if not is_bad.any():
        return

    first_bad = is_bad.argmax()
    cell = cells.iloc[first_bad]
    problem = f"'{cell}' {fault}"
    if pd.isna(cell):
        problem = "the value is missing"
    n_others = is_bad.sum() - 1
    if n_others:
        problem += f" ({n_others} more cells are like it)"

    row = cells.index[first_bad]
    raise InputError(f"{path}, row {row}, column '{cells.name}': {problem}. {remedy}")


def proven_decimal_mark(cells: Iterable[object]) -> DecimalMark | None:
    """Return the decimal mark that the greater number of cells prove, or None if none proves one.

    A cell proves a mark if it is a number with that mark and not with the other. "1,5" proves the
    comma, but "1,234" proves nothing. The point wins a tie.
    """
    n_points = 0
    n_commas = 0
    for cell in cells:
        if not isinstance(cell, str):
            continue
        text = _normalise_number(cell)
        fits_point = _NUMBER_WITH_POINT.fullmatch(text)
        fits_comma = _NUMBER_WITH_COMMA.fullmatch(text)
        if fits_point and not fits_comma:
            n_points += 1
        elif fits_comma and not fits_point:
            n_commas += 1

    if n_commas > n_points:
        return ","
    if n_points:
        return "."
    return None


def _infer_decimal_mark(path: Path, frame: pd.DataFrame) -> DecimalMark:
    """Return the decimal mark of some columns of text, or refuse a cell that leaves it in doubt."""
    distinct_cells = {name: cells.drop_duplicates() for name, cells in frame.items()}
    mark = proven_decimal_mark(chain.from_iterable(distinct_cells.values()))
    if mark:
        return mark

    # "1,234" is always in doubt. "1.234" is in doubt only if the file is split at semicolons, as
    # files with decimal commas usually are.
    ambiguous_number = _GROUPED_BY_COMMAS
    if frame.attrs.get("delimiter") == ";":
        ambiguous_number = _GROUPED_BY_EITHER

    fault = "could be a decimal or a number of thousands"
    remedy = f"Name the mark with {setting('decimal')} ',' or '.'."
    for cells in distinct_cells.values():
        texts = (_normalise_number(str(cell)) for cell in cells)
        is_ambiguous = np.array([bool(ambiguous_number.fullmatch(text)) for text in texts])
        refuse_bad_cells(path, cells, is_ambiguous, fault, remedy)
    return "."


def _parse_number(cell: object, decimal_mark: DecimalMark) -> float:
    """Return a cell's value, or NaN if it is no number. A duration is in seconds."""
    # The test for ``str`` changes no result. It only spares a text the slower test for ``Real``.
    if not isinstance(cell, str) and isinstance(cell, Real | Decimal):
        return float(cell)

    text = _normalise_number(str(cell))
    number_pattern, thousands_mark = _NUMBER_FORMATS[decimal_mark]
    if number_pattern.fullmatch(text):
        ungrouped = text.replace(thousands_mark, "")
        return float(ungrouped.replace(",", "."))  # Any comma that is left is the decimal mark.
    if _DURATION.fullmatch(text):
        return pd.to_timedelta(text, errors="coerce").total_seconds()
    return np.nan


def _normalise_number(cell: str) -> str:
    """Remove a number's unit and the spaces between its thousands, and put any minus in front.

    "true" and "false" become "1" and "0".
    """
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    text = _UNIT.sub("", text, count=1)  # A cell with a second sign keeps it, and is no number.

    # Bookkeepers write a negative number as (12.50) or as 12.50-.
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"

    text = _BOOLEAN_DIGITS.get(text, text)
    return _THOUSANDS_SPACE.sub("", text)


def _unit_of(cell: object) -> str:
    match = _UNIT.search(str(cell))
    if match is None:
        return ""
    return match["sign"]
