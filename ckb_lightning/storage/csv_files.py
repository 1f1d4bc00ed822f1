"""Writing CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from typing import Protocol, TextIO

#: A spreadsheet may run a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
#: A plain number such as -1,5 or +2e-3, which is harmless in spite of its sign.
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def escape_formula(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Example:
        >>> escape_formula("=SUM(A1)"), escape_formula("-1.5")
        ("'=SUM(A1)", '-1.5')
    """
    could_be_formula = cell.lstrip(" ").startswith(_FORMULA_STARTS)
    if could_be_formula and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


class CsvWriter(Protocol):
    """What ``csv.writer`` returns."""

    def writerow(self, row: Iterable[object], /) -> object: ...

    def writerows(self, rows: Iterable[Iterable[object]], /) -> None: ...


def csv_writer(file: TextIO) -> CsvWriter:
    """Return a CSV writer whose rows end in a line feed.

    ``csv.writer`` quotes only the characters of its own line ending. Told to use a line feed, it
    would leave a cell with a carriage return unquoted. So it is left to write CR LF, and
    ``_WithLineFeeds`` cuts off the CR.
    """
    return csv.writer(_WithLineFeeds(file))


class _WithLineFeeds:
    """Passes each row on to a file, with a line feed in place of its CR LF."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, row: str) -> int:
        return self._file.write(row.removesuffix("\r\n") + "\n")
