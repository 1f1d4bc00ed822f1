"""A table's cells as numbers, whichever decimal mark and sign of a unit they have."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting

#: The network computes in float32.
LARGEST = float(np.finfo(np.float32).max)
#: In any letter case. Among numbers and dates, so are ``_ALSO_MISSING``.
MISSING = ("na", "n/a", "#n/a", "nan", "null", "<na>")
_ALSO_MISSING = ("none", "nat", "?", "-", "--", ".", "9999-12-31", "9999-12-31 00:00:00")
_WORDS = {"true": "1", "false": "0"}
_UNIT = re.compile(r"\s?([$€£¥%])\s?")
_DURATION = re.compile(r"(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?")
_THOUSANDS = r"[-+]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
#: By the decimal mark.
_NUMBER = {
    mark: re.compile(
        rf"{_THOUSANDS.format(other)}(?:[{mark}]\d*)?"
        rf"|[-+]?(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def is_missing(cells: pd.Series, words: Sequence[str] | None, labels: bool = False) -> np.ndarray:
    """Blank, or one of ``words``, which by default are the usual ones."""
    if cells.dtype.kind == "f" and not labels:
        return cells.isna().to_numpy()
    if words is None:
        words = MISSING if labels else MISSING + _ALSO_MISSING
    known, (codes, distinct) = {word.lower() for word in ("", *words)}, pd.factorize(cells)
    return np.array([*(str(cell).strip().lower() in known for cell in distinct), True])[codes]


def is_code(values: np.ndarray, missing_values: Sequence[str] | None) -> np.ndarray:
    """Where numbers are among the ``missing_values``."""
    return np.isin(values, code_numbers(missing_values))


def code_numbers(missing_values: Sequence[str] | None) -> list[float]:
    """Return those of the ``missing_values`` that are numbers."""
    values = [_value(word, ".") for word in missing_values or ()]
    return [value for value in values if not np.isnan(value)]


def is_number(cell: Any) -> bool:
    return not (np.isnan(_value(cell, ".")) and np.isnan(_value(cell, ",")))


def units_of(cells: pd.Series) -> np.ndarray:
    """Each cell's currency or per cent sign, or ""."""
    if cells.dtype.kind in "fiub":
        return np.full(len(cells), "")
    codes, distinct = pd.factorize(cells)
    signs = (_UNIT.search(str(cell)) for cell in distinct)
    return np.array([*(sign[1] if sign else "" for sign in signs), ""])[codes]


def to_numbers(
    path: Path, frame: pd.DataFrame, decimal: str | None, notes: list[str] | None = None
) -> np.ndarray:
    """Floats, with NaN for every cell that is not a number. Signs of units are passed over."""
    typed = np.array([dtype.kind in "fiub" for dtype in frame.dtypes], dtype=bool)
    mark = decimal or frame.attrs.get("decimal") or _decimal_mark(path, frame.loc[:, ~typed])
    if notes is not None and mark == "," and not decimal:
        notes.append(f"decimal commas ({setting('decimal')})")
    if typed.all():
        return frame.astype(float).to_numpy(copy=True)
    numbers = np.empty(frame.shape, order="F")
    numbers[:, typed] = frame.loc[:, typed].to_numpy(float, na_value=np.nan)
    for place in np.flatnonzero(~typed):
        codes, distinct = pd.factorize(frame.iloc[:, place])
        numbers[:, place] = np.array([*(_value(cell, mark) for cell in distinct), np.nan])[codes]
    return numbers


def check_numbers(path: Path, frame: pd.DataFrame, numbers: np.ndarray, remedy: str) -> None:
    for place, bad in enumerate(~(np.abs(numbers.T) < LARGEST)):
        refuse_cell(path, frame.iloc[:, place], bad, "is not a usable number", remedy)


def refuse_cell(path: Path, cells: pd.Series, bad: np.ndarray, fault: str, remedy: str) -> None:
    """Name the first bad cell of a column, if there is one."""
    if not bad.any():
        return
    cell = cells.iloc[bad.argmax()]
    fault = "the value is missing" if pd.isna(cell) else f"'{cell}' {fault}"
    others = f" ({bad.sum() - 1} more cells are like it)" if bad.sum() > 1 else ""
    row = cells.index[bad.argmax()]
    raise InputError(f"{path}, row {row}, column '{cells.name}': {fault}{others}. {remedy}")


def proven_mark(cells: Iterable[Any]) -> str | None:
    """The decimal mark that most of some cells prove. 1,234 proves nothing."""
    proofs = dict.fromkeys(".,", 0)
    for digits in (_digits(cell) for cell in cells if isinstance(cell, str)):
        marks = [mark for mark, number in _NUMBER.items() if number.fullmatch(digits)]
        if len(marks) == 1:
            proofs[marks[0]] += 1
    return max(proofs, key=proofs.__getitem__) if any(proofs.values()) else None


def _decimal_mark(path: Path, frame: pd.DataFrame) -> str:
    distinct = {name: cells.drop_duplicates() for name, cells in frame.items()}
    if mark := proven_mark(cell for cells in distinct.values() for cell in cells):
        return mark
    doubtful = re.compile(_THOUSANDS.format(".," if frame.attrs.get("delimiter") == ";" else ","))
    for cells in distinct.values():
        either = np.array([bool(doubtful.fullmatch(_digits(str(cell)))) for cell in cells])
        fault = "could be a decimal or a number of thousands"
        refuse_cell(
            path, cells, either, fault, f"Name the mark with {setting('decimal')} ',' or '.'."
        )
    return "."


def _digits(cell: str) -> str:
    """Without its unit and the spaces between thousands, and with any minus sign in front."""
    text = _UNIT.sub("", cell.strip().lower().replace("−", "-"), count=1)
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    elif text.endswith("-"):
        text = f"-{text[:-1]}"
    return re.sub(r"(?<=\d)[\s'’](?=\d{3}(\D|$))", "", _WORDS.get(text, text))


def _value(cell: Any, mark: str) -> float:
    """A duration counts in seconds."""
    if not isinstance(cell, str) and isinstance(cell, Real | Decimal):
        return float(cell)
    digits = _digits(str(cell))
    if _NUMBER[mark].fullmatch(digits):
        return float(digits.replace("," if mark == "." else ".", "").replace(",", "."))
    if _DURATION.fullmatch(digits):
        return pd.to_timedelta(digits, errors="coerce").total_seconds()
    return np.nan
