"""The order of monitored batches, and whether it is an order in time.

Months, weeks and files that arrive one after another are *in time*. The last of them is then the
present, and a chart may join them by a line. Regions and shops are not.
"""

import re
from collections.abc import Sequence

from ckb_lightning.monitoring.entries import BatchEntry, days_of
from ckb_lightning.readers.batch_names import BLANK_BATCH
from ckb_lightning.readers.labels import natural_key

_MONTHS = [
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
]
#: Each month's number from 0, by its English name and by the first three letters of that.
_MONTH_NUMBERS = {word: number for number, name in enumerate(_MONTHS) for word in (name, name[:3])}
#: One of those as a whole word.
_MONTH = re.compile(rf"(?<![a-z])({'|'.join(_MONTH_NUMBERS)})(?![a-z])")
_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_QUARTER = re.compile(r"(?<![a-z])q([1-4])(?!\d)")
_WEEK = re.compile(r"(?<![a-z])w(\d\d?)(?!\d)")
#: A year and a month, and perhaps a day, as in 2024-03 or 20240315.
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_./]?(0[1-9]|1[0-2])(?:[-_./]?([0-3]\d))?(?!\d)")
#: The name of a column whose numbers count time.
_TIME_COLUMN = re.compile(
    r"(^|[\W_])(year|yr|quarter|month|mnth|week|day|date|time|period|wave|batch)s?($|[\W_])"
)
_MONTHS_PER_WEEK = 12 / 53
#: How far the numbers go in a column with one of these words in its name.
_PERIODS_PER_YEAR = {"month": 12, "mnth": 12, "week": 53, "quarter": 4}


def are_names_in_time(column: str, names: Sequence[str]) -> bool:
    """Return whether the values of a column that holds no dates still name times.

    Example:
        >>> are_names_in_time("sold", ["March", "April"]), are_names_in_time("shop", ["1", "2"])
        (True, False)
    """
    names = [name for name in names if name != BLANK_BATCH]
    if all(_time_of(name) is not None or _month_of(name) is not None for name in names):
        return True
    are_numbered = all(re.search(r"\d", name) for name in names)
    return are_numbered and bool(_TIME_COLUMN.search(column.casefold()))


def is_in_time(batch: BatchEntry) -> bool:
    """Return whether a batch has a place in time. One from release 0.3.0 is taken to have."""
    return "origin" not in batch or batch["origin"]["is_in_time"]


def in_order(batches: Sequence[BatchEntry]) -> list[BatchEntry]:
    """Sort the batches that are in time by their names' times, and then the others by name.

    Those in time stay as they came if their names give no order. A batch of blank cells is last.
    """
    blank = [batch for batch in batches if is_blank(batch)]
    timed = [batch for batch in batches if is_in_time(batch) and not is_blank(batch)]
    others = [batch for batch in batches if not is_in_time(batch) and not is_blank(batch)]
    others.sort(key=lambda batch: natural_key(batch["name"]))
    return _in_order_of_time(timed) + others + blank


def is_blank(batch: BatchEntry) -> bool:
    """Return whether a batch holds the rows whose cell in the column ``--by`` is blank."""
    return batch["name"].startswith(BLANK_BATCH)


def place_in_year(batch: BatchEntry) -> tuple[int, int] | None:
    """Return the place of a month, week or quarter that names no year, and how many a year has."""
    if _time_of(batch["name"]) is not None:
        return None
    if (month := _month_of(batch["name"])) is not None:
        return month, 12
    if "origin" in batch and batch["origin"]["value"].isdigit():
        for word, length in _PERIODS_PER_YEAR.items():
            if word in (batch["origin"]["by"] or "").casefold():
                number = int(batch["origin"]["value"])
                return (number, length) if number <= length else None
    return None


def _in_order_of_time(batches: list[BatchEntry]) -> list[BatchEntry]:
    if all(_time_of(batch["name"]) is not None for batch in batches):
        return sorted(batches, key=_start_of)

    places = {batch["name"]: place for batch in batches if (place := place_in_year(batch))}
    if len(set(places.values())) == len(batches):
        first, length = _after_longest_gap(list(places.values()))
        return sorted(batches, key=lambda batch: (places[batch["name"]][0] - first) % length)

    # A month that recurs has no one place, and a file's name says nothing of its time.
    are_values = all(batch["origin"]["by"] for batch in batches if "origin" in batch)
    if are_values and not places:
        return sorted(batches, key=lambda batch: natural_key(batch["name"]))
    return batches


def _start_of(batch: BatchEntry) -> tuple[float, list[float]]:
    """Return the time in a batch's name, and then its dates, which order the parts of a period."""
    return _time_of(batch["name"]) or 0, days_of(batch)


def _time_of(name: str) -> float | None:
    """Return roughly the months since the year 0 at which a name's date, week or quarter starts."""
    name = name.casefold()
    if date := _DATE.search(name):
        year, month, day = (int(part or 1) for part in date.groups())
        return 12 * year + (month - 1) + (day - 1) / 31

    year_match = _YEAR.search(name)
    if year_match is None:
        return None
    start_of_year = 12 * int(year_match[0])
    if (month_number := _month_of(name)) is not None:
        return start_of_year + month_number
    if quarter := _QUARTER.search(name):
        return start_of_year + 3 * (int(quarter[1]) - 1)
    if week := _WEEK.search(name):
        return start_of_year + _MONTHS_PER_WEEK * (int(week[1]) - 1)
    return None


def _month_of(name: str) -> int | None:
    """Return the number, from 0, of the month that a name spells out, if any."""
    month = _MONTH.search(name.casefold())
    if month is None:
        return None
    return _MONTH_NUMBERS[month[1]]


def _after_longest_gap(places: list[tuple[int, int]]) -> tuple[int, int]:
    """Return the place in the year to start from, so that November to February stay in that order.

    If the gaps are equal, it is the first of the list.
    """

    def gap_before(place: tuple[int, int]) -> int:
        number, length = place
        gaps = [(number - other) % length for other, _ in places if other != number]
        return min(gaps, default=length)

    return max(places, key=gap_before)


def name_sort_key(name: str) -> tuple[int, Sequence[object]]:
    """Return the key by which one call's batches are first sorted: January first, 2 before 10."""
    return _month_of(name) or 0, natural_key(name)
