"""The order of monitored batches, and whether it is an order in time.

Months, weeks and files that arrive one after another are *in time*. The last of them is then the
present, and a chart may join them by a line. Regions and shops are not.
"""

import re
from collections.abc import Sequence

from ckb_lightning.monitoring.entries import BatchEntry
from ckb_lightning.readers.batch_names import BLANK_BATCH
from ckb_lightning.readers.labels import natural_key

_MONTHS = [
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
]
#: A month's English name, or its first three letters, as a word.
_MONTH = re.compile(
    rf"(?<![a-z])({'|'.join(f'{name[:3]}(?:{name[3:]})?' for name in _MONTHS)})(?![a-z])"
)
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


def is_in_time(batches: Sequence[BatchEntry]) -> bool:
    """Return whether all the batches that say so have a place in time."""
    return all(batch["origin"]["is_in_time"] for batch in batches if "origin" in batch)


def in_order(batches: Sequence[BatchEntry]) -> list[BatchEntry]:
    """Sort batches by the times in their names, or else by name, and leave files as they came.

    The batch of rows whose cell is blank comes last.
    """
    blank = [batch for batch in batches if batch["name"] == BLANK_BATCH]
    named = {batch["name"]: batch for batch in batches if batch["name"] != BLANK_BATCH}
    times = {name: time for name in named if (time := _time_of(name)) is not None}
    months = {name: month for name in named if (month := _month_of(name)) is not None}

    names = list(named)
    if len(times) == len(names):
        names.sort(key=times.__getitem__)
    elif len(set(months.values())) == len(names):  # A month that recurs has no one place.
        first_month = _first_month(list(months.values()))
        names.sort(key=lambda name: (months[name] - first_month) % 12)
    elif all(batch["origin"]["by"] for batch in named.values() if "origin" in batch):
        names.sort(key=natural_key)
    return [named[name] for name in names] + blank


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
    return [full_name[:3] for full_name in _MONTHS].index(month[1][:3])


def _first_month(months: list[int]) -> int:
    """Return the month after the longest gap, so that November to February stay in that order.

    With no gap, it is the first of the list.
    """

    def gap_before(month: int) -> int:
        return min(((month - other) % 12 for other in months if other != month), default=12)

    return max(months, key=gap_before)


def name_sort_key(name: str) -> tuple[int, Sequence[object]]:
    """Return the key by which one call's batches are first sorted: January first, 2 before 10."""
    return _month_of(name) or 0, natural_key(name)
