"""Read the columns of a table that describe its rows and are no inputs: ids, groups and weights.

An *id* names one row in a predictions file. A *group* is a set of rows that belong together, such
as one patient's visits. A *weight* says how much a row of the labelled *source* counts in training.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import warn
from ckb_lightning.core.row_weights import check_row_weights
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.column_roles import find_named_column
from ckb_lightning.readers.domain import ITEM_COLUMN, Domain
from ckb_lightning.readers.labels import cell_key
from ckb_lightning.readers.numbers import is_missing, refuse_bad_cells, to_numbers
from ckb_lightning.readers.options import ReadOptions


def add_row_attributes(
    domain: Domain, path: Path, frame: pd.DataFrame, options: ReadOptions
) -> None:
    """Set a domain's ``items``, ``groups`` and ``weights`` from the columns that the user named.

    Args:
        domain: The table's inputs and labels. It is changed in place.
        path: The table's file, for messages.
        frame: All of the table's cells, with a row for each of the domain's.
        options: The names of the columns. A source must have them, and other data need not.

    Raises:
        InputError: If a source lacks such a column, or a cell of one cannot be used.
    """
    _name_rows(domain, path, frame, options)

    group_column = find_named_column("group_column", path, frame, options)
    if group_column is not None:
        domain.groups = _read_groups(path, frame[group_column], options)
        options.notes.append(f"'{group_column}' names {len(set(domain.groups)):,} groups of rows")

    weight_column = find_named_column("weight_column", path, frame, options)
    if weight_column is not None and options.is_source:
        domain.weights = _read_weights(path, frame[weight_column], options)
        options.notes.append(f"'{weight_column}' weighs the rows")


def _name_rows(domain: Domain, path: Path, frame: pd.DataFrame, options: ReadOptions) -> None:
    """Set the ``items`` by which predictions refer to a domain's rows.

    They come from the user's id column. Without one, images keep their paths, and other rows take
    the column ``ITEM_COLUMN``, in which the file's reader has put any index. If that column is
    absent too, the rows go by their numbers.
    """
    id_column = find_named_column("id_column", path, frame, options)
    if id_column is not None:
        domain.items = _read_ids(path, frame[id_column])
        domain.unused = [*domain.unused, id_column]  # Later tables may have it without a warning.
    elif options.id_column and len(frame):
        warn(f"{path} has no column '{options.id_column}' to name its rows. Check its items.")

    if domain.items is None and ITEM_COLUMN in frame:
        domain.items = [str(item) for item in frame[ITEM_COLUMN]]


def _read_ids(path: Path, cells: pd.Series) -> list[str]:
    """Return a column as ids, and refuse one that is blank or repeated."""
    remedy = f"Give each row an id of its own, or leave out {setting('id_column')}."
    is_blank = is_missing(cells, missing_values=[])  # A word such as "NA" is a valid id.
    refuse_bad_cells(path, cells, is_blank, fault="is no id", remedy=remedy)

    ids = pd.Index([cell_key(cell) for cell in cells])  # Stripped text, with 5.0 written as 5.
    remedy += f" If it names a person with several rows, use {setting('group_column')}."
    refuse_bad_cells(
        path, cells, ids.duplicated(), fault="is the id of an earlier row too", remedy=remedy
    )
    return ids.tolist()


def _read_groups(path: Path, cells: pd.Series, options: ReadOptions) -> np.ndarray:
    """Return the name of each row's group, (rows,).

    A blank cell is refused in a source. In other data such rows form one group, which errs on the
    side of wider intervals.
    """
    is_blank = is_missing(cells, missing_values=[])  # A word such as "NA" is a valid name.
    if options.is_source:
        remedy = "Fill it in. A row that belongs with no other needs a name of its own."
        refuse_bad_cells(path, cells, is_blank, fault="names no group", remedy=remedy)

    names = np.array([cell_key(cell) for cell in cells], dtype=object)
    names[is_blank] = ""
    return names


def _read_weights(path: Path, cells: pd.Series, options: ReadOptions) -> np.ndarray:
    """Return a column as weights, (rows,), and refuse a cell that is blank, negative or text."""
    weights = to_numbers(path, cells.to_frame(), options.decimal)[:, 0]
    is_usable = np.isfinite(weights) & (weights >= 0)
    remedy = "Give each row a number of 0 or more."
    refuse_bad_cells(path, cells, ~is_usable, fault="is no weight", remedy=remedy)
    check_row_weights(weights, name=f"The column '{cells.name}' of {path}")
    return weights
