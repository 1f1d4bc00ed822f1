"""A column of dates, and the numbers that stand for them."""

import re

import numpy as np
import pandas as pd

from ckb_lightning.errors import InputError

#: Each part's name, and how it is made. ``model.json`` quotes these.
PARTS = {
    "days": "days since 1970-01-01 00:00, with fractions, less the field's offset",
    **{
        f"{cycle} {wave}": f"{wave}(2 pi {phase})"
        for cycle, phase in {
            "year": "days / 365.2425",
            "week": "floor(days) / 7",
            "day": "days",
        }.items()
        for wave in ("sin", "cos")
    },
}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY_OR_MONTH = r"(\d\d?)([-/.])(\d\d?)\2(?:\d\d|\d{4})"
_TIME = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?(?: ?[ap]m)?"
_DATE = re.compile(
    rf"(?:{_DAY_OR_MONTH}|\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}-\d\d"
    rf"|(?:[a-z]{{3,9}},? )?(?:\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )\d{{2,4}})"
    rf"(?:[ t,]+\d\d?:.*)?|{_TIME}",
    re.IGNORECASE,
)


def looks_like_dates(cells: pd.Series) -> bool:
    """Whether most of the first of some cells, none of them missing, are dates."""
    found = [bool(_DATE.fullmatch(str(cell).strip())) for cell in cells[:200]]
    return 2 * sum(found) > len(found)


def day_comes_first(place: str, cells: pd.Series, assumed: bool | None) -> bool | None:
    """What the cells prove, or else what is ``assumed``. It is None if they do not depend on it."""
    parts = pd.Series(cells.unique()).astype(str).str.extract(rf"^\s*{_DAY_OR_MONTH}\b").dropna()
    first, second = parts[0].astype(int), parts[2].astype(int)
    if (first > 12).any() and (second > 12).any():
        raise InputError(
            f"{place} has dates with the day first, and with the month first. Use one."
        )
    if (first > 12).any() or (second > 12).any():
        return bool((first > 12).any())
    if assumed is not None or (first == second).all():
        return assumed
    if (parts[1] == ".").all():
        return True
    raise InputError(
        f"{place}: '{cells.unique()[(first != second).idxmax()]}' could have the day or the month "
        "first. Say which with --data.dayfirst true or false."
    )


def to_days(cells: pd.Series, dayfirst: bool | None) -> np.ndarray:
    """Since 1970, by the clock that each cell was written in. NaN where there is no date."""
    codes, distinct = pd.factorize(cells)
    text = pd.Series(distinct, dtype=object).astype(str).str.strip()
    text = text.where(text.map(_DATE.fullmatch).notna())
    text = text.mask(text.str.fullmatch(_TIME, case=False, na=False), "1970-01-01 " + text)
    text = text.astype(object).str.replace(
        r"(:\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?+) ?(?:Z|[A-Z]{3,5})? ?(?:[-+]\d\d:?\d\d)?$",
        r"\1",
        regex=True,
    )
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    rest = pd.to_datetime(
        text[dates.isna()], format="mixed", dayfirst=bool(dayfirst), errors="coerce", utc=True
    )
    days = (dates.fillna(rest) - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    return np.append(days.to_numpy(float, na_value=np.nan), np.nan)[codes]


def parts(days: np.ndarray, offset: float) -> dict[str, np.ndarray]:
    turns = days / 365.2425, np.floor(days) / 7, days
    waves = (wave(2 * np.pi * (turn % 1)) for turn in turns for wave in (np.sin, np.cos))
    return dict(zip(PARTS, [days - offset, *waves], strict=True))
