"""Telling the package's own CSV files from those that hold a user's work, before one is replaced.

The package writes two kinds: a table of predictions, and a table of rows to label, whose labels are
blank. Users open both in a spreadsheet, and fill in labels or columns of their own.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from ckb_lightning.core.errors import InputError

#: The columns that the package fills in a table of rows to label.
_LABEL_FILE_COLUMNS = ("item", "chosen", "fingerprint")
#: A regression's column of predictions: "prediction", or "prediction_width" for a further output.
_PREDICTION_COLUMN = re.compile(r"prediction(?P<output>(_.*)?)", re.DOTALL)
#: This many rows show whether a column that is named like one of the package's holds its numbers.
_SAMPLE_ROWS = 1000


def check_replaceable(output: Path) -> None:
    """Check that nothing of the user's is lost if predictions or rows to label go to a path.

    Raises:
        InputError: If the file there is no table of predictions or of rows to label, or has a
            filled column that the package does not fill, such as one of labels.
    """
    path = output.expanduser()
    if not path.is_file() or path.stat().st_size == 0:
        return

    other_data = InputError(
        f"{output} holds other data than predictions or suggested rows, which would be lost. "
        "Give --output another name, or delete that file."
    )
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = csv.reader(file)
            header = next(rows, [])
            if "item" not in header or not ("prediction" in header or "label" in header):
                raise other_data
            column = _find_users_column(header, rows)
    except csv.Error as error:
        raise other_data from error
    except OSError as error:
        raise InputError(
            f"Cannot read {output}: {error.strerror}. Give --output another name."
        ) from error

    if column is not None:
        raise InputError(
            f"{output} holds labels or notes in {column}, which would be lost. Give --output "
            "another name."
        )


def _find_users_column(header: list[str], rows: Iterator[list[str]]) -> str | None:
    """Return how a message names the first column that a user has filled, if there is one."""
    sample = list(islice(rows, _SAMPLE_ROWS))
    written = _written_columns(header, sample)
    other_columns = [index for index in range(len(header)) if index not in written]

    for row in chain(sample, rows):
        for index in chain(other_columns, range(len(header), len(row))):
            if index >= len(row) or not row[index].strip():
                continue
            if index < len(header) and header[index]:
                return f"the column '{header[index]}'"
            return f"column {index + 1}"
    return None


def _written_columns(header: list[str], sample: list[list[str]]) -> set[int]:
    """Return the indices of the columns that the package fills, given a table's first rows."""
    if "prediction" not in header:
        return {header.index(name) for name in _LABEL_FILE_COLUMNS if name in header}

    written = {header.index("item"), header.index("prediction")}
    number_column = _number_column_pattern(header)
    for index, name in enumerate(header):
        cells = (row[index] for row in sample if index < len(row))
        if number_column.fullmatch(name) and all(map(_is_number_or_blank, cells)):
            written.add(index)
    return written


def _number_column_pattern(header: list[str]) -> re.Pattern[str]:
    """Return what matches the columns of numbers that a table of predictions may have.

    The table may be another model's, so the names of its classes or outputs are not known.
    """
    patterns = [r"embedding_\d+"]
    if "confidence" in header:
        patterns.append("confidence")
        if sum(name.startswith("probability_") for name in header) > 1:  # One for each class.
            patterns.append("probability_.*")
    else:
        for name in header:
            if match := _PREDICTION_COLUMN.fullmatch(name):
                patterns.append("(prediction|low|high)" + re.escape(match["output"]))
    return re.compile("|".join(patterns), re.DOTALL)


def _is_number_or_blank(cell: str) -> bool:
    try:
        float(cell or 0)
    except ValueError:
        return False
    return True
