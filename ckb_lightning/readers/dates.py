"""A column of dates, and the numbers that stand for them."""

import re

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting

#: Each part's name, and how it is made. ``model.json`` quotes these.
PARTS = {
    "days": "days since 1970-01-01 00:00, with fractions, less the field's offset, and "
    "then cut off at plus or minus any 'reach'",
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
#: A year of two digits is this one or one of the next 99, as it is in Excel.
FIRST_YEAR = 1930
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY_AND_MONTH = r"(\d\d?)([-/.])(\d\d?)\2"
_IN_WORDS = rf"(?:[a-z]{{3,9}},? )?(?:\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )"
_TIME = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?(?: ?[ap]m)?"
_DATE = re.compile(
    rf"(?:(?:{_DAY_AND_MONTH}|{_IN_WORDS})(?:\d\d|\d{{4}})|\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}-\d\d)"
    rf"(?:[ t,]+\d\d?:.*)?|{_TIME}",
    re.IGNORECASE,
)
_SHORT_YEAR = re.compile(rf"^(?:{_DAY_AND_MONTH}|{_IN_WORDS})(?P<year>\d\d)\b", re.IGNORECASE)
_ZONE = re.compile(
    r"(?P<clock>:\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?+) ?"
    r"(?P<name>Z|[A-Z]{3,5})? ?(?P<offset>[-+]\d\d:?\d\d)?$"
)


def looks_like_dates(cells: pd.Series) -> bool:
    """Whether most of the first of some cells, none of them missing, are dates."""
    found = [bool(_DATE.fullmatch(str(cell).strip())) for cell in cells[:200]]
    return 2 * sum(found) > len(found)


def zone_of(cell: object) -> str:
    """UTC if it says which instant it is, or else any zone's name, without summer time."""
    zone = _ZONE.search(str(cell).strip())
    if zone and (zone["offset"] or zone["name"] in ("Z", "UTC", "GMT")):
        return "UTC"
    return re.sub("[SD]T$", "T", zone["name"] or "") if zone else ""


def day_comes_first(place: str, cells: pd.Series, assumed: bool | None) -> bool | None:
    """What the cells prove, or else what is ``assumed``. It is None if they do not depend on it."""
    parts = pd.Series(cells.unique()).astype(str).str.extract(rf"^\s*{_DAY_AND_MONTH}").dropna()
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
        f"first. Say which with {setting('dayfirst', True)} or {setting('dayfirst', False)}."
    )


def to_days(
    cells: pd.Series, dayfirst: bool | None, utc: bool = False, first_year: int | None = None
) -> np.ndarray:
    """Since 1970, in ``utc`` or else by each cell's own clock. NaN where there is no date."""

    def whole_year(date: re.Match[str]) -> str:
        assert first_year is not None
        return f"{date[0][:-2]}{first_year + (int(date['year']) - first_year) % 100}"

    def plain(text: str) -> str | None:
        if not _DATE.fullmatch(text):
            return None
        if re.fullmatch(_TIME, text, re.IGNORECASE):
            return f"1970-01-01 {text}"
        text = _SHORT_YEAR.sub(whole_year, text) if first_year else text
        text = re.sub(rf"^{_DAY_AND_MONTH}", r"\3/\1/" if dayfirst else r"\1/\3/", text)
        return _ZONE.sub(r"\g<clock> \g<offset>" if utc else r"\g<clock>", text).strip()

    codes, distinct = pd.factorize(cells)
    texts = pd.Series([plain(str(cell).strip()) for cell in distinct], dtype=object)
    dates = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True).dt.tz_localize(None)
    days = (dates.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    return np.append(days, np.nan)[codes]


def parts(days: np.ndarray, offset: float, reach: float | None) -> dict[str, np.ndarray]:
    turns = days / 365.2425, np.floor(days) / 7, days
    waves = (wave(2 * np.pi * (turn % 1)) for turn in turns for wave in (np.sin, np.cos))
    limit = np.inf if reach is None else reach
    return dict(zip(PARTS, [(days - offset).clip(-limit, limit), *waves], strict=True))
