"""A table's cells as numbers, whichever decimal mark they use."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.errors import InputError

_WORDS = {"true": "1", "false": "0"}
#: In any letter case. Among numbers and dates, so are ``_ALSO_MISSING``.
MISSING = ("na", "n/a", "#n/a", "nan", "null", "<na>")
_ALSO_MISSING = ("none", "nat", "?", "-", "--", ".")


def is_missing(cells: pd.Series, words: Sequence[str] | None, labels: bool = False) -> np.ndarray:
    """Blank, or one of ``words``, which by default are the usual ones."""
    if words is None:
        words = MISSING if labels else MISSING + _ALSO_MISSING
    known, (codes, distinct) = {word.lower() for word in ("", *words)}, pd.factorize(cells)
    return np.array([*(str(cell).strip().lower() in known for cell in distinct), True])[codes]


def looks_numeric(cells: pd.Series, rows: int) -> bool:
    """Whether half of the cells that are not missing are numbers, and the rest are not all ids."""
    text = _cleaned(cells[:: max(len(cells) // 2000, 1)])
    numeric = max((np.isfinite(_parse(text, mark)) for mark in ".,"), key=np.sum)
    ids = text[~numeric].nunique() > max(len(text) / 10, 10) and cells.nunique() > rows / 2
    return not len(text) or bool(numeric.mean() >= 0.5 and not ids)


def to_numbers(
    path: Path, frame: pd.DataFrame, decimal: str | None, notes: list[str] | None = None
) -> np.ndarray:
    """Floats, with NaN for every cell that is not a number."""
    plain = np.array([dtype.kind in "fiub" for dtype in frame.dtypes], dtype=bool)
    texts = {name: _cleaned(frame[name]) for name in frame.columns[~plain]}
    mark = (
        decimal
        or frame.attrs.get("decimal")
        or (_decimal_mark(path, frame, texts) if texts else ".")
    )
    if notes is not None and mark == "," != decimal:
        notes.append("decimal commas (--data.decimal)")
    if not texts:
        return frame.astype(float).to_numpy()
    numbers = np.empty(frame.shape, order="F")
    numbers[:, plain] = frame.loc[:, plain].to_numpy(float, na_value=np.nan)
    for position, cells in zip(np.flatnonzero(~plain), texts.values(), strict=True):
        numbers[:, position] = _parse(cells, mark)
    return numbers


def check_numbers(path: Path, frame: pd.DataFrame, numbers: np.ndarray, remedy: str) -> None:
    for position, bad in enumerate(~(np.abs(numbers.T) < np.finfo(np.float32).max)):
        refuse_cell(path, frame.iloc[:, position], bad, "number", remedy)


def refuse_cell(path: Path, cells: pd.Series, bad: np.ndarray, kind: str, remedy: str) -> None:
    """Name the first bad cell of a column, if there is one."""
    if not bad.any():
        return
    cell = cells.iloc[bad.argmax()]
    fault = "the value is missing" if pd.isna(cell) else f"'{cell}' is not a usable {kind}"
    others = f" ({bad.sum() - 1} more cells are like it)" if bad.sum() > 1 else ""
    row = cells.index[bad.argmax()]
    raise InputError(f"{path}, row {row}, column '{cells.name}': {fault}{others}. {remedy}")


def proven_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that most of some cells prove. 1,234 proves nothing."""
    cells = [cell.strip().lower() for cell in cells]
    proofs = {}
    for mark, other in (".,", ",."):
        decimal, grouped = re.compile(_decimal(mark, other)), re.compile(_grouped(mark))
        proofs[mark] = sum(bool(decimal.fullmatch(x)) and not grouped.fullmatch(x) for x in cells)
    return max(proofs, key=proofs.__getitem__) if any(proofs.values()) else None


def _decimal(mark: str, other: str) -> str:
    return rf"[-+]?(?:\d*|{_grouped(other)})[{mark}]\d+(?:e[-+]?\d+)?"


def _cleaned(cells: pd.Series) -> pd.Series:
    text = cells.astype(object).where(cells.notna(), "").astype(str).str.strip().str.lower()
    text = text.str.replace("−", "-").str.replace(r"^(-?)[$€£] ?|\s?[$€£%]$", r"\1", regex=True)
    text = text.replace(_WORDS)
    return text.str.replace("(?<=\\d)[ '\u00a0\u202f\u2019](?=\\d{3}(\\D|$))", "", regex=True)


def _grouped(separator: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+"


def _decimal_mark(path: Path, frame: pd.DataFrame, texts: dict[str, pd.Series]) -> str:
    """The mark that most cells prove. 1,234 proves nothing, as the comma may group thousands."""
    cells = pd.concat(texts)
    proofs = {}
    for mark, other in (".,", ",."):
        decimal = cells.str.fullmatch(_decimal(mark, other))
        proofs[mark] = int((decimal & ~cells.str.fullmatch(_grouped(mark))).sum())
    proofs["."] += sum(
        int((frame[name] % 1 > 0).sum()) for name in frame if frame[name].dtype.kind == "f"
    )
    if any(proofs.values()):
        return max(proofs, key=lambda mark: proofs[mark])
    doubtful = cells[
        cells.str.fullmatch(_grouped(".," if frame.attrs.get("delimiter") == ";" else ","))
    ]
    if len(doubtful):
        column, row = doubtful.index[0]
        raise InputError(
            f"{path}, row {row}, column '{column}': '{doubtful.iloc[0]}' could be a decimal or a "
            "number of thousands. Name the decimal mark with --data.decimal ',' or '.'."
        )
    return "."


def _parse(cells: pd.Series, mark: str) -> np.ndarray:
    other = "," if mark == "." else "."
    grouped = cells.str.fullmatch(rf"{_grouped(other)}(?:[{mark}]\d*)?")
    cells = cells.where(~grouped, cells.str.replace(other, ""))
    valid = cells.str.fullmatch(rf"[-+]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?")
    return cells.str.replace(mark, ".").where(valid, "nan").to_numpy(object).astype(float)
