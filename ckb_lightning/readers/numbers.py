"""A table's cells as numbers, whichever decimal mark they use."""

from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.errors import InputError

_WORDS = {"true": "1", "false": "0"}


def to_numbers(path: Path, frame: pd.DataFrame, decimal: str | None) -> np.ndarray:
    """Floats, with NaN for every cell that is not a number."""
    texts = {name: _cleaned(frame[name]) for name in frame if frame[name].dtype.kind not in "fiub"}
    if texts and decimal is None:
        decimal = _decimal_mark(path, frame, texts)
    numbers = np.empty(frame.shape)
    for position, name in enumerate(frame):
        if name in texts:
            numbers[:, position] = _parse(texts[name], decimal or ".")
        else:
            numbers[:, position] = frame[name].to_numpy(float, na_value=np.nan)
    return numbers


def check_numbers(path: Path, frame: pd.DataFrame, numbers: np.ndarray, remedy: str) -> None:
    bad = ~(np.abs(numbers) < np.finfo(np.float32).max)
    if not bad.any():
        return
    row, column = np.argwhere(bad)[0]
    cell = frame.iloc[row, column]
    fault = "the value is missing" if pd.isna(cell) else f"'{cell}' is not a usable number"
    others = f" ({bad.sum() - 1} more cells are like it)" if bad.sum() > 1 else ""
    raise InputError(
        f"{path}, row {frame.index[row]}, column '{frame.columns[column]}': {fault}{others}. "
        + remedy
    )


def _cleaned(cells: pd.Series) -> pd.Series:
    text = cells.astype(object).where(cells.notna(), "").astype(str).str.strip().str.lower()
    text = text.str.replace("−", "-").replace(_WORDS)
    return text.str.replace("(?<=\\d)[ '\u00a0\u202f\u2019](?=\\d{3}(\\D|$))", "", regex=True)


def _grouped(separator: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+"


def _decimal_mark(path: Path, frame: pd.DataFrame, texts: dict[str, pd.Series]) -> str:
    """The mark that most cells prove. 1,234 proves nothing, as the comma may group thousands."""
    cells = pd.concat(texts)
    proofs = {}
    for mark, other in (".,", ",."):
        decimal = cells.str.fullmatch(rf"[-+]?[\d{other}]*[{mark}]\d+(?:e[-+]?\d+)?")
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
