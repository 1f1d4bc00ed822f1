"""The raw tables: published tables with their categories and gaps, each split into domains.

A folder of them holds ``NAME.csv.gz`` for each table, in which the column ``domain`` says where a
row belongs. Its ``index.csv`` has a row for each table, with these columns:

============  =====================================================================
``name``      The table's name.
``label``     The column to predict.
``positive``  The positive class of a yes-or-no label. It is empty in a regression.
``pairs``     The pairs of domains, each as ``SOURCE>TARGET``, joined by ``;``.
============  =====================================================================
"""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from common.domains import LabelledDomain, SourceAndTarget

#: The only cells that count as missing. pandas by default takes more words, such as "None".
MISSING_CELLS = ["", "NA", "?"]
#: Among other tasks, a pair of domains is named ``table:NAME:SOURCE:TARGET``.
TABLE_PREFIX = "table:"


class TableShift(NamedTuple):
    """The names of a table, and of the two of its domains that are the source and the target."""

    table: str
    source: str
    target: str

    @property
    def pair(self) -> str:
        """The two domains as ``index.csv`` spells them."""
        return f"{self.source}>{self.target}"

    @property
    def file_stem(self) -> str:
        """The start of the name of a file with results on this shift."""
        return f"{self.table}_{self.source}-{self.target}"


def list_shifts(folder: Path) -> list[TableShift]:
    """Return every pair of domains that a folder's index lists, in its order."""
    shifts = []
    for table, pairs in _read_index(folder)["pairs"].items():
        for pair in pairs.split(";"):
            source, target = pair.split(">")
            shifts.append(TableShift(table, source, target))
    return shifts


def load_shift(folder: Path, shift: TableShift) -> SourceAndTarget[pd.DataFrame]:
    """Return the two domains, without the columns that are empty in the source.

    A yes-or-no label comes as bools, and a value as floats.
    """
    entry = _read_index(folder).loc[shift.table]
    is_classification = bool(entry.positive)
    label_type = str if is_classification else float
    table = pd.read_csv(
        folder / f"{shift.table}.csv.gz",
        dtype={"domain": str, entry.label: label_type},
        low_memory=False,
        keep_default_na=False,
        na_values=MISSING_CELLS,
    )

    labels = table.pop(entry.label).to_numpy()
    if is_classification:
        labels = labels == entry.positive

    domain_names = table.pop("domain").to_numpy()
    in_source = domain_names == shift.source
    in_target = domain_names == shift.target
    filled_columns = table[in_source].dropna(axis=1, how="all").columns
    table = table[filled_columns]

    source = LabelledDomain(table[in_source].reset_index(drop=True), labels[in_source])
    target = LabelledDomain(table[in_target].reset_index(drop=True), labels[in_target])
    return SourceAndTarget(source, target)


def table_tasks(data: Path, classes: bool, one_per_table: bool = False) -> list[str]:
    """Return the names of the pairs in ``DATA/raw-tables`` with a yes-or-no label, or a value."""
    folder = data / "raw-tables"
    has_classes = _read_index(folder).positive.astype(bool)
    tasks: dict[str, str] = {}
    for shift in list_shifts(folder):
        if has_classes[shift.table] == classes:
            key = shift.table if one_per_table else shift.file_stem
            tasks.setdefault(key, TABLE_PREFIX + ":".join(shift))
    return list(tasks.values())


def load_table_task(data: Path, task: str) -> SourceAndTarget[pd.DataFrame]:
    """Return the two domains of one of the ``table_tasks``."""
    names = task.removeprefix(TABLE_PREFIX).split(":")
    return load_shift(data / "raw-tables", TableShift(*names))


def _read_index(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "index.csv", dtype=str, keep_default_na=False, index_col="name")
