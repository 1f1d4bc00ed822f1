"""Recognise a table's column of dates or times, and turn it into numbers.

A date is first parsed into the days since 1970-01-01, with the time of day as a fraction. The
network then gets its *parts*: the days elapsed, and the sine and the cosine of the position in the
year, the week and the day. The days elapsed count from an *offset*, and are clipped at a *reach*.
The caller learns both from the training table. A *UTC offset*, such as +01:00, is another thing,
and is what the group "offset" of ``_CLOCK_AND_ZONE`` matches.
"""

import re

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting

#: The name and the formula of each part of a date. An export's ``model.json`` quotes these.
DATE_PARTS = {
    "days": (
        "days since 1970-01-01 00:00, with fractions, less the field's offset, and "
        "then cut off at plus or minus any 'reach'"
    ),
    "year sin": "sin(2 pi days / 365.2425)",
    "year cos": "cos(2 pi days / 365.2425)",
    "week sin": "sin(2 pi floor(days) / 7)",
    "week cos": "cos(2 pi floor(days) / 7)",
    "day sin": "sin(2 pi days)",
    "day cos": "cos(2 pi days)",
}
#: A year of two digits is this one or one of the next 99, as it is in Excel. A new model stores
#: this year, and passes it to ``to_days`` as ``first_year``.
FIRST_TWO_DIGIT_YEAR = 1930
#: The mean length of a year in the Gregorian calendar.
_DAYS_PER_YEAR = 365.2425
_DAYS_PER_WEEK = 7
_MONTHS_PER_YEAR = 12
#: The names of zones that say which instant is meant, as a UTC offset does.
_UTC_NAMES = ("Z", "UTC", "GMT")

#: A month's name, whole or shortened: "Jan", "Sept." or "January".
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
#: A day and a month in either order, up to the year: "31/1/" in "31/1/24".
_DAY_AND_MONTH = r"(?P<first>\d\d?)(?P<separator>[-/.])(?P<second>\d\d?)(?P=separator)"
#: A day and a month's name, after any weekday and up to the year: "31-Jan-" or "Wed, Jan 31, ".
_DAY_AND_MONTH_NAME = rf"(?:[a-z]{{3,9}},? )?(?:\d\d?[- ]{_MONTH_NAME}[- ]|{_MONTH_NAME} \d\d?,? )"
#: A date that ends in its year: "1/31/24" or "31 Jan 2024".
_YEAR_LAST = rf"(?:{_DAY_AND_MONTH}|{_DAY_AND_MONTH_NAME})(?:\d\d|\d{{4}})"
#: A date or a month that starts with its year: "2024-01-31", "2024/1/31" or "2024-01".
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-\d\d"
#: Whatever follows a date and starts like a time: " 8:30 pm" or "T08:30:00+01:00".
_TIME_AFTER_DATE = r"[ t,]+\d\d?:.*"

#: A time with no date: "08:30" or "8:30:15 pm".
_TIME_OF_DAY = re.compile(
    r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?(?: ?[ap]m)?",
    re.IGNORECASE,
)
#: A date, a time or both: "2024-01-31", "08:30" or "1/31/24 8:30".
_DATE_OR_TIME = re.compile(
    rf"(?:{_YEAR_LAST}|{_YEAR_FIRST})(?:{_TIME_AFTER_DATE})?|{_TIME_OF_DAY.pattern}",
    re.IGNORECASE,
)
#: A month, or a season that spans two years: "2024-01" or "2018-19".
_MONTH_OR_SEASON = re.compile(r"(?P<year>\d{4})-(?P<end>\d\d)")
#: A *serial*, which is a spreadsheet's count of days for a date from 1927 on: "45322" or "45322.5".
_SERIAL = re.compile(r"[1-9]\d{4}(?:[.,]\d+)?")
#: The day and the month with which a cell starts: "31.1." in "31.1.2024".
_LEADING_DAY_AND_MONTH = re.compile(rf"^\s*{_DAY_AND_MONTH}")
#: A date whose year has two digits: "1/31/24" in "1/31/24 8:30".
_SHORT_YEAR_DATE = re.compile(
    rf"^(?:{_DAY_AND_MONTH}|{_DAY_AND_MONTH_NAME})(?P<year>\d\d)\b",
    re.IGNORECASE,
)
#: The end of a time, with any zone: ":30", ":30 PM EST", ":00Z" or ":00.5+01:00".
_CLOCK_AND_ZONE = re.compile(
    r"(?P<clock>:\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?+) ?"
    r"(?P<name>Z|[A-Z]{3,5})? ?(?P<offset>[-+]\d\d:?\d\d)?$"
)
#: The end of a zone's name that tells standard from daylight time: "ST" in "EST", "DT" in "EDT".
_STANDARD_OR_DAYLIGHT = re.compile("[SD]T$")


def looks_like_dates(cells: pd.Series) -> bool:
    """Return whether most of a column's cells are dates or times.

    Seasons such as 2018-19 are no dates. Beside a date, a spreadsheet's serials such as 45322 count
    as dates, so that a column which has lost part of its format is refused when it is parsed. The
    caller removes the missing cells first.
    """
    if cells.dtype.kind == "M":  # It is one of pandas' dtypes for dates.
        return not cells.empty

    date_texts = []
    n_dates = 0
    n_serials = 0
    for cell, count in cells.astype(object).value_counts(sort=False).items():
        text = str(cell).strip()
        if _DATE_OR_TIME.fullmatch(text):
            date_texts.append(text)
            n_dates += count
        elif is_serial(text):
            n_serials += count

    if _are_seasons(date_texts):
        return False
    if any(is_date(text) for text in date_texts):
        n_dates += n_serials
    return n_dates > len(cells) / 2


def is_date(cell: object) -> bool:
    """Return whether a cell is written like a date, and not like a time of day alone."""
    text = str(cell).strip()
    return bool(_DATE_OR_TIME.fullmatch(text)) and not _TIME_OF_DAY.fullmatch(text)


def is_serial(cell: object) -> bool:
    """Return whether a cell could be a spreadsheet's count of days for a date, such as 45322."""
    return bool(_SERIAL.fullmatch(str(cell).strip()))


def day_comes_first(location: str, cells: pd.Series, assumed: bool | None) -> bool | None:
    """Return whether a column writes dates such as 1/2/24 with the day before the month.

    A number above 12 proves the order. Without one, the assumed order holds. If none is assumed,
    dates with dots such as 1.2.24 have the day first.

    Args:
        location: How a message names the column, such as "sales.csv, column 'date'".
        cells: The column, without its missing cells.
        assumed: The order that the user or earlier data gave, if any.

    Returns:
        True for the day first, and False for the month first. It is None if no order is assumed and
        the cells read the same either way, as 2024-01-31 and 1/1/24 do.

    Raises:
        InputError: If the column has both orders, or if the order matters and nothing settles it.
    """
    distinct_cells = cells.unique()
    texts = pd.Series(distinct_cells).astype(str)
    matches = texts.str.extract(_LEADING_DAY_AND_MONTH.pattern).dropna()
    first_numbers = matches["first"].astype(int)
    second_numbers = matches["second"].astype(int)

    proves_day_first = (first_numbers > _MONTHS_PER_YEAR).any()
    proves_month_first = (second_numbers > _MONTHS_PER_YEAR).any()
    if proves_day_first and proves_month_first:
        raise InputError(
            f"{location} has dates with the day first, and with the month first. Use one."
        )
    if proves_day_first:
        return True
    if proves_month_first:
        return False

    is_ambiguous = first_numbers != second_numbers
    if assumed is not None or not is_ambiguous.any():
        return assumed
    if (matches["separator"] == ".").all():
        return True
    # ``matches`` kept the positions of ``distinct_cells`` as its index.
    example = distinct_cells[is_ambiguous.idxmax()]
    raise InputError(
        f"{location}: '{example}' could have the day or the month first. "
        f"Say which with {setting('dayfirst', True)} or {setting('dayfirst', False)}."
    )


def time_zone(cell: object) -> str:
    """Return the zone of a date, by which the dates of a column are checked to be comparable.

    Returns:
        "UTC" for any date that says which instant it is, as one with a UTC offset does. Otherwise
        the zone's name without its season, so that EST and EDT are both "ET", or "" for no zone.
    """
    match = _CLOCK_AND_ZONE.search(str(cell).strip())
    if match is None:
        return ""
    if match["offset"] or match["name"] in _UTC_NAMES:
        return "UTC"
    return _STANDARD_OR_DAYLIGHT.sub("T", match["name"] or "")


def to_days(
    cells: pd.Series, dayfirst: bool | None, utc: bool = False, first_year: int | None = None
) -> np.ndarray:
    """Parse a column of dates into the days since 1970-01-01.

    Args:
        cells: The column. A time with no date counts as a time on 1970-01-01.
        dayfirst: Whether 1/2/24 is 1 February. Otherwise it is 2 January.
        utc: Whether to convert times with a UTC offset to UTC. Otherwise zones are ignored.
        first_year: The earliest year that two digits can stand for. With None, pandas decides.

    Returns:
        The days (rows,), with the time as a fraction, and NaN where a cell is no date.

    Example:
        >>> to_days(pd.Series(["2/1/1970 18:00", "soon"]), dayfirst=True).tolist()
        [1.75, nan]
    """
    codes, distinct_cells = pd.factorize(cells)
    texts = [_normalise_date(cell, dayfirst, utc, first_year) for cell in distinct_cells]
    # pandas always gets ``utc=True``, which lets the texts differ in their UTC offsets. A text that
    # has none keeps its clock time, and without ``utc`` none has one any more.
    timestamps = pd.to_datetime(
        pd.Series(texts, dtype=object), format="mixed", errors="coerce", utc=True
    )
    instants = timestamps.dt.tz_localize(None).to_numpy("datetime64[us]")
    days = (instants - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    # A missing cell has the code -1, and so gets the NaN at the end.
    return np.append(days, np.nan)[codes]


def date_parts(days: np.ndarray, offset: float, reach: float | None) -> dict[str, np.ndarray]:
    """Return each of the ``DATE_PARTS`` of some dates, by its name.

    Args:
        days: The days since 1970-01-01 (rows,).
        offset: The day from which the part "days" counts. It is about the median training date.
        reach: The part "days" is clipped to plus or minus this, so that a network does not follow
            a trend for ever. With None, it is not clipped.
    """
    limit = np.inf if reach is None else reach
    parts = {"days": (days - offset).clip(-limit, limit)}

    cycles_elapsed = {
        "year": days / _DAYS_PER_YEAR,
        "week": np.floor(days) / _DAYS_PER_WEEK,
        "day": days,
    }
    for cycle, elapsed in cycles_elapsed.items():
        angle = 2 * np.pi * (elapsed % 1)
        parts[f"{cycle} sin"] = np.sin(angle)
        parts[f"{cycle} cos"] = np.cos(angle)
    return parts


def _are_seasons(distinct_texts: list[str]) -> bool:
    """Return whether most of some texts name two years in a row, as 2011-12 and 2018-19 do.

    One such text alone is a month if it can be, so 2011-12 is then December 2011.
    """
    ends_of_seasons = []
    for text in distinct_texts:
        match = _MONTH_OR_SEASON.fullmatch(text)
        if match and int(match["end"]) == (int(match["year"]) + 1) % 100:
            ends_of_seasons.append(int(match["end"]))

    if len(ends_of_seasons) <= len(distinct_texts) / 2:
        return False
    return len(ends_of_seasons) > 1 or not 1 <= ends_of_seasons[0] <= _MONTHS_PER_YEAR


def _normalise_date(
    cell: object, dayfirst: bool | None, utc: bool, first_year: int | None
) -> str | None:
    """Rewrite a date so that pandas can read it in only one way. Return None if it is no date."""
    text = str(cell).strip()
    if not _DATE_OR_TIME.fullmatch(text):
        return None
    if _TIME_OF_DAY.fullmatch(text):
        return f"1970-01-01 {text}"

    if first_year:
        text = _expand_short_year(text, first_year)

    # pandas takes the month to come first. Either way, the separators become slashes.
    if dayfirst:
        text = _LEADING_DAY_AND_MONTH.sub(r"\g<second>/\g<first>/", text)
    else:
        text = _LEADING_DAY_AND_MONTH.sub(r"\g<first>/\g<second>/", text)

    # A zone's name is always dropped. A UTC offset is kept only if pandas is to convert the time.
    if utc:
        text = _CLOCK_AND_ZONE.sub(r"\g<clock> \g<offset>", text)
    else:
        text = _CLOCK_AND_ZONE.sub(r"\g<clock>", text)
    return text.strip()


def _expand_short_year(text: str, first_year: int) -> str:
    """Write a year of two digits in full, as one of the hundred that start at ``first_year``."""
    match = _SHORT_YEAR_DATE.match(text)
    if match is None:
        return text
    year = first_year + (int(match["year"]) - first_year) % 100
    start, end = match.span("year")
    return f"{text[:start]}{year}{text[end:]}"
