"""Divide one table into a source and a target, by which of its rows have a label.

The *source* is the labelled data that a model learns from, and the *target* is the data to predict.
If the user gives no target, the rows of the source's table whose label is blank are the target.
The table is then read once for each *part*, "labelled" and "unlabelled", and each part is read as
a file of only those rows would be. In a long table of signals, a row here is a whole recording.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.labels import class_labels
from ckb_lightning.readers.numbers import is_missing, is_missing_code, to_numbers
from ckb_lightning.readers.options import ReadOptions

#: A fit takes blank labels for its target from this many. Fewer are more likely an oversight, and
#: too few to adapt to.
MIN_UNLABELLED_ROWS = 20


@dataclass(frozen=True, eq=False)
class UnlabelledRows:
    """A target that is the rows of a table whose label is blank. ``formats.read`` takes it.

    Attributes:
        table: The table's path, or a DataFrame.
    """

    table: object


def rows_of_part(path: Path, label_cells: pd.DataFrame, options: ReadOptions) -> np.ndarray | None:
    """Return the positions of the rows in ``options.part`` of a table, or None for all its rows.

    Args:
        path: The table's file, for messages.
        label_cells: The table's label columns, of which there may be none.
        options: The part to read, and the words that stand for a missing label.

    Raises:
        InputError: If the part is empty, or if a source's blank labels may be a mistake.
    """
    if options.part is None:
        return None

    # A regression's row that has only some of its labels stays in the source, which refuses it.
    is_unlabelled: np.ndarray = np.zeros(len(label_cells), bool)
    if label_cells.shape[1]:
        is_absent = find_missing_labels(path, label_cells, options)
        is_unlabelled = np.asarray(is_absent.all(axis=1))

    if options.part == "unlabelled":
        if not is_unlabelled.any():
            raise InputError(
                f"No target was given, and no label of {path} is blank. Pass the data to predict "
                f"as {setting('target')}."
            )
        return np.flatnonzero(is_unlabelled)

    if not is_unlabelled.any():
        return None
    if is_unlabelled.all():
        raise InputError(
            f"Every label of {path} is blank. Fill in those that are known, or check "
            f"{setting('label_column')}."
        )
    if options.is_source:
        _check_blanks_are_meant(path, label_cells.iloc[is_unlabelled, 0], options)
    return np.flatnonzero(~is_unlabelled)


def find_missing_labels(path: Path, label_cells: pd.DataFrame, options: ReadOptions) -> np.ndarray:
    """Return whether each label is blank, or a word or code for none, as (rows, label columns)."""
    are_classes = options.task.is_classification
    columns = []
    for _, cells in label_cells.items():
        is_absent = is_missing(cells, options.missing_values, are_labels=are_classes)
        if options.missing_values and are_classes:
            names = pd.Series(class_labels(cells))  # The class -1.0 is then named "-1".
            is_absent = is_absent | names.isin(options.missing_values).to_numpy()
        elif options.missing_values:
            values = to_numbers(path, cells.to_frame(), options.decimal)[:, 0]
            is_absent = is_absent | is_missing_code(values, options.missing_values)
        columns.append(is_absent)
    return np.column_stack(columns)


def _check_blanks_are_meant(path: Path, missing_labels: pd.Series, options: ReadOptions) -> None:
    """Refuse missing labels that are too few for a target, or of which some may be a class."""
    is_blank = is_missing(missing_labels, missing_values=[])
    words = missing_labels[~is_blank]
    may_be_class = options.task.is_classification and options.missing_values is None and len(words)

    if len(missing_labels) < MIN_UNLABELLED_ROWS:
        unit = "recording" if options.series_column else "row"
        message = (
            f"{path}, row {missing_labels.index[0]}, column '{missing_labels.name}': the label is "
            f"missing. Fill it in, or remove the {unit}. The {unit}s without a label become the "
            f"target if there are {MIN_UNLABELLED_ROWS} or more, and this table has "
            f"{len(missing_labels)}."
        )
        if may_be_class:
            message += f" If '{words.iloc[0]}' is a class, add {setting('missing_values', [])}."
        raise InputError(message)

    # A table marks its missing labels in one way, so a word such as NA beside blanks is in doubt.
    if may_be_class and is_blank.any():
        word = str(words.iloc[0])
        raise InputError(
            f"The column '{words.name}' of {path} has both blank labels and '{word}', as in row "
            f"{words.index[0]}. If '{word}' is a class, add {setting('missing_values', [])}. If "
            f"its rows are to be predicted too, add {setting('missing_values', [word])}."
        )
