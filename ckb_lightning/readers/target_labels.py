"""Read the ``target_labels``: the true labels that a user gives for a few rows of the target.

The target is the data that a model adapts to. A fit trains on these labels, unlike the target's own
labels, which its file may hold and which are never trained on. They come as a dict by item, or as a
table that people have edited in a spreadsheet. ``ckb suggest`` writes such a table with the labels
left blank. Its columns are:

===========  ================================================================================
item         The row's name in a file of predictions: its id, its image's path or its number.
label        Its class or value. A regression's further outputs are in ``label_<name>``.
chosen       Optional. How the row was chosen, such as "suggested" or "random".
fingerprint  Optional. A hash by which the row is found even after the target is sorted.
===========  ================================================================================

A *row* here is one of the target. A *line* is one of the table of labels, and goes by its row
number in the file or by its key in the dict. A *slip* is a mistyped class name. Some models have
an output "unknown" for rows that fit no class, whose name is ``schema.unknown``. Items and classes
are compared by ``cell_key``, which strips a cell and writes 5.0 as 5 but keeps its letter case.
"""

import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import did_you_mean, short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.fingerprints import NAMED_ROW, fingerprints
from ckb_lightning.readers.formats import existing_path
from ckb_lightning.readers.label_units import describe_other_scale
from ckb_lightning.readers.labels import cell_key
from ckb_lightning.readers.numbers import check_numbers, to_numbers
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.tables import read_frame

#: The path of a table of labels, or the labels themselves by item.
LabelsInput: TypeAlias = str | os.PathLike[str] | Mapping[Hashable, object] | pd.Series

#: The entries of the column "chosen" which say that a row was picked for being hard: the model
#: suggested it, or two models disagreed on it.
_NON_RANDOM_CHOICES = ("suggested", "disagreement")
#: A class that the model lacks must be on this many lines or have the mark ``new:``, so that a slip
#: makes no class.
_MIN_NEW_CLASS_ROWS = 2
#: A name this similar to a known class, by ``difflib``'s ratio, is taken for a slip.
_SLIP_SIMILARITY = 0.75
#: How many known names are searched for the one that an unknown name may have meant.
_MAX_HINT_CANDIDATES = 5000

#: The mark by which a user insists that a label is a new class: "new:" in "new:pallet".
_NEW_CLASS_PREFIX = re.compile(r"^\s*new:", re.IGNORECASE)
#: Any character but a digit: each letter of "type12".
_NON_DIGIT = re.compile(r"\D")


@dataclass
class TargetLabels:
    """The labels that a user gave, matched to the rows of a target.

    Attributes:
        rows: The indices of the target's rows that have a label, in the order they were given.
        labels: A label for every row of the target, as the model takes them: class indices (rows,)
            with -1 where none was given, or values (rows, outputs) with NaN.
        choice_methods: For the index of each row that has an entry in the column "chosen", that
            entry, such as "suggested" or "random".
    """

    rows: list[int]
    labels: Tensor
    choice_methods: dict[int, str]

    @property
    def non_random_rows(self) -> list[int]:
        """The rows that are known to be no random sample, and so would bias a score."""
        return [row for row, method in self.choice_methods.items() if method in _NON_RANDOM_CHOICES]


def read_target_labels(
    data: LabelsInput, target: Domain, schema: Schema, options: ReadOptions, lenient: bool = False
) -> TargetLabels:
    """Read a user's labels, and match them to a target's rows and a model's outputs.

    Args:
        data: The path of a table of labels, or the labels by item.
        target: The data whose rows they label.
        schema: The model's task and the names of its outputs.
        options: They give the decimal mark and the encoding of a file. Their ``target_labels_name``
            is how messages refer to labels that come as a dict.
        lenient: Whether to accept classes that the model lacks, with a warning, as when the labels
            only measure a trained model. They count as its output "unknown" if it has one.
            Otherwise likely slips are still refused, and the rest get the index after the last
            class, so that their rows count as wrong. A fit is not lenient: it first adds the
            classes from ``find_new_classes`` to the schema. Values far from the source's likewise
            get only a warning, as a score must be able to show that a model has failed.

    Raises:
        InputError: If every label is blank, an item or a class is unknown, a value is no number,
            the values are on another scale than the source's, or an item has two different labels.
    """
    label_columns = label_headers(schema)
    table_name, frame = _load_table(data, label_columns, options)
    frame = frame.dropna(subset=label_columns, how="all")
    if frame.empty:
        raise InputError(
            f"Every label of {table_name} is blank. Fill in its column 'label' and save it, or "
            "give no target_labels."
        )
    if "fingerprint" in frame:
        frame = _update_items_by_fingerprint(table_name, frame, target)

    # Every row starts unlabelled, and ``_assign_labels`` fills in those that were given.
    labels = schema.task.no_labels(len(target), len(label_columns))
    if schema.task.is_classification:
        cells = frame["label"].map(_strip_new_prefix)
        class_indices = {cell_key(output): index for index, output in enumerate(schema.outputs)}
        if lenient:
            class_indices |= _indices_for_absent_classes(
                table_name, cells, class_indices, data, schema, options
            )
        values = _parse_classes(table_name, cells, class_indices)
    else:
        values = _parse_values(table_name, frame[label_columns], options)
        if scale_message := describe_other_scale(table_name, values, schema):
            if not lenient:
                raise InputError(scale_message)
            warn(scale_message)
        labels = labels.double()  # Keep the precision of the parsed values.

    line_of_row = _assign_labels(table_name, frame["item"], values, target, labels)
    return TargetLabels(list(line_of_row), labels, _choice_methods(frame, line_of_row))


def label_headers(schema: Schema) -> list[str]:
    """Return the names of the columns that hold a model's labels in a table of target labels."""
    if schema.task.is_classification:
        return ["label"]
    further_outputs = schema.outputs[1:]
    return ["label", *(f"label_{name}" for name in further_outputs)]


def find_new_classes(data: LabelsInput, schema: Schema, options: ReadOptions) -> list[str]:
    """Return the classes among a user's labels that the model lacks, and that are no slips.

    A class is no slip if two or more lines have it and it looks like no known name, or if the user
    wrote ``new:`` before it.

    Args:
        data: The path of a table of labels, or the labels by item.
        schema: The model's classes.
        options: The encoding of a file.

    Returns:
        The names, sorted, and without any ``new:``.
    """
    _, frame = _load_table(data, ["label"], options)
    cells = frame["label"].dropna()
    names = cells.map(lambda cell: cell_key(_strip_new_prefix(cell)))
    known_classes = {cell_key(output) for output in schema.outputs}

    added_classes = []
    for name, class_cells in cells.groupby(names, sort=True):
        if not name or not known_classes.isdisjoint(_spellings(name)):  # It is blank or known.
            continue
        is_marked_new = any(_NEW_CLASS_PREFIX.match(str(cell)) for cell in class_cells)
        is_repeated = len(class_cells) >= _MIN_NEW_CLASS_ROWS
        if is_marked_new or (is_repeated and not _resembles_any(name, known_classes)):
            added_classes.append(name)
    return added_classes


def _load_table(
    data: LabelsInput, label_columns: list[str], options: ReadOptions
) -> tuple[str, pd.DataFrame]:
    """Return the name by which messages refer to the labels, and their table.

    The table has the column "item" and the ``label_columns``. Its index holds each label's line.
    """
    if isinstance(data, pd.Series):
        data = data.to_dict()
    if isinstance(data, Mapping):
        table_name = options.target_labels_name
        return table_name, _table_from_dict(table_name, data, label_columns)
    return str(data), _table_from_file(data, label_columns, options)


def _table_from_dict(
    table_name: str, labels_by_item: Mapping[Hashable, object], label_columns: list[str]
) -> pd.DataFrame:
    rows = []
    for item, label in labels_by_item.items():
        cells = np.ravel(np.asarray(label, object))
        if len(cells) != len(label_columns):
            raise InputError(f"Each item of {table_name} needs {len(label_columns)} label(s).")
        rows.append([item, *cells])

    # Keys that are tuples stay whole, where pandas would make a MultiIndex of them.
    index = pd.Index(list(labels_by_item), tupleize_cols=False)
    return pd.DataFrame(rows, index, columns=["item", *label_columns], dtype=object)


def _table_from_file(
    path: str | os.PathLike[str], label_columns: list[str], options: ReadOptions
) -> pd.DataFrame:
    """Read a table of labels, whose columns may be named in any letter case."""
    required_columns = ["item", *label_columns]
    # The reader finds the header's row by the ``label_columns``, and leaves their cells as they are
    # written. So "item" is named as one too, and the item 007 does not become 7.
    file_options = ReadOptions(
        decimal=options.decimal, encoding=options.encoding, label_columns=required_columns
    )
    # ``existing_path`` refuses a file that is absent. The index holds the file's row numbers.
    frame = read_frame(existing_path(path), file_options)

    known_columns = [*required_columns, "chosen", "fingerprint"]
    spellings = {name.casefold(): name for name in known_columns}
    frame = frame.rename(columns=lambda name: spellings.get(name.casefold(), name))
    for name in required_columns:
        if name not in frame:
            raise InputError(
                f"{path} has no column '{name}'. Its first row must name the columns "
                f"{','.join(required_columns)}, as in the file that 'ckb suggest' writes."
            )
    return frame


def _update_items_by_fingerprint(
    table_name: str, frame: pd.DataFrame, target: Domain
) -> pd.DataFrame:
    """Return the table with each item as the name that its row has now, after any sort or edit.

    A label whose row is gone is dropped with a warning, and one with no fingerprint keeps its item.
    """
    stored = frame["fingerprint"].dropna().map(cell_key)
    if target.items is not None:  # A name still finds its row after a cell has been corrected.
        stored = stored[[not fingerprint.startswith(NAMED_ROW) for fingerprint in stored]]
    if stored.empty:
        return frame

    # From here on, only the digits after the letter count.
    stored = stored.str[1:]
    rows = range(len(target))
    row_fingerprints = [fingerprint[1:] for fingerprint in fingerprints(target, rows)]
    earlier_fingerprints = [fingerprint[1:] for fingerprint in target.earlier_fingerprints]
    if stored.isin(earlier_fingerprints).sum() > stored.isin(row_fingerprints).sum():
        row_fingerprints = earlier_fingerprints
    target_items = map(target.item_name, rows)
    fingerprint_of_item = dict(zip(target_items, row_fingerprints, strict=True))
    item_of_fingerprint = {fingerprint: item for item, fingerprint in fingerprint_of_item.items()}
    is_in_target = stored.isin(item_of_fingerprint)
    if not is_in_target.any():
        raise InputError(
            f"No fingerprint in {table_name} is that of a row of {target.name}, so the file is "
            "for another target, or the source's columns have changed. If its items still name "
            f"the right rows, delete its column 'fingerprint'.{_filled_rows_hint(target)}"
        )

    # Equal rows share a fingerprint, so an item whose row still has that fingerprint is left alone.
    items = frame["item"].astype(object).map(cell_key)
    has_moved = []
    for item, fingerprint in zip(items[stored.index], stored, strict=True):
        has_moved.append(fingerprint_of_item.get(item) != fingerprint)
    items.update(stored[has_moved].map(item_of_fingerprint).dropna())

    lost_lines = stored.index[~is_in_target]
    if len(lost_lines):
        warn(
            f"{target.name} no longer has what {table_name} labels in row(s) "
            f"{short_list(lost_lines)}."
        )
    return frame.assign(item=items).drop(lost_lines)


def _indices_for_absent_classes(
    table_name: str,
    cells: pd.Series,
    class_indices: dict[str, int],
    data: LabelsInput,
    schema: Schema,
    options: ReadOptions,
) -> dict[str, int]:
    """Return an index for the classes in ``cells`` that the model lacks, and warn of them.

    If the model has an output "unknown", they all get its index. Otherwise likely slips get no
    index, and so are refused later. ``data`` and ``options`` serve to read the labels again for
    ``find_new_classes``, which needs the marks ``new:`` that ``cells`` have lost.
    """
    keys = {cell_key(cell) for cell in cells}
    absent_classes = [key for key in keys if class_indices.keys().isdisjoint(_spellings(key))]
    if not absent_classes:
        return {}

    if schema.unknown:
        names = short_list(sorted(absent_classes))
        warn(f"In {table_name}, these count as '{schema.unknown}': {names}.")
        return dict.fromkeys(absent_classes, class_indices[schema.unknown])

    plausible_classes = find_new_classes(data, schema, options)
    if plausible_classes:
        warn(
            f"{table_name} has classes that the model cannot predict: "
            f"{short_list(plausible_classes)}."
        )
    index_after_last = len(class_indices)  # No prediction has it, so such rows count as wrong.
    return dict.fromkeys(plausible_classes, index_after_last)


def _parse_classes(table_name: str, cells: pd.Series, class_indices: dict[str, int]) -> np.ndarray:
    """Return the class index of each label (lines,), or refuse a class that has none."""
    indices = []
    for line, cell in cells.items():
        indices.append(_look_up(f"{table_name}, row {line}", cell, class_indices, kind="class"))
    return np.array(indices)


def _parse_values(table_name: str, cells: pd.DataFrame, options: ReadOptions) -> np.ndarray:
    """Return a regression's labels (lines, outputs), or refuse a cell that is no number."""
    values = to_numbers(Path(table_name), cells, options.decimal)  # A bad cell becomes NaN.
    check_numbers(Path(table_name), cells, values, remedy="Correct it, or leave it blank.")
    return values


def _assign_labels(
    table_name: str, items: pd.Series, values: np.ndarray, target: Domain, labels: Tensor
) -> dict[int, Hashable]:
    """Write each of the ``values`` into ``labels``, at the target's row that its item names.

    Returns:
        The rows that got a label, each mapped to the first line of the table that gave it.
    """
    row_of_item = {}
    for row in range(len(target)):
        key = _with_forward_slashes(cell_key(target.item_name(row)))
        row_of_item[key] = row

    line_of_row: dict[int, Hashable] = {}
    given_labels = torch.tensor(values).to(labels)
    for (line, item), label in zip(items.items(), given_labels, strict=True):
        location = f"{table_name}, row {line}"
        try:
            row = _look_up(location, _with_forward_slashes(str(item)), row_of_item, kind="item")
        except InputError as error:
            raise InputError(f"{error}{_filled_rows_hint(target)}") from None
        first_line = line_of_row.setdefault(row, line)
        if first_line != line and not torch.equal(labels[row], label):
            raise InputError(
                f"{location} gives '{item}' another label than row {first_line} does. "
                "Remove the wrong one."
            )
        labels[row] = label
    return line_of_row


def _filled_rows_hint(target: Domain) -> str:
    """Return a sentence to add to an error if the target is the unlabelled part of a table."""
    if target.row_numbers is None:
        return ""
    return " A row whose label is filled in the table is in the source, and needs no line here."


def _choice_methods(frame: pd.DataFrame, line_of_row: dict[int, Hashable]) -> dict[int, str]:
    """Return what the column "chosen" says of each labelled row, where it says anything."""
    if "chosen" not in frame:
        return {}
    methods = frame["chosen"]
    return {row: methods[line] for row, line in line_of_row.items() if pd.notna(methods[line])}


def _look_up(
    location: str, cell: str, indices: Mapping[str, int], kind: Literal["item", "class"]
) -> int:
    """Return the index of the item or the class that a cell names, or refuse an unknown name."""
    key = cell_key(cell)
    for spelling in _spellings(key):
        if spelling in indices:
            return indices[spelling]

    hint = ""
    if not key.isdigit():  # A number gets no hint of similar names.
        hint = did_you_mean(key, list(indices)[:_MAX_HINT_CANDIDATES])
    owner = "the target"
    remedy = f"Correct the {kind}, or leave the label blank."
    if kind == "class":
        owner = "the source"
        remedy += f" For a fit to add it as a class, write 'new:{key}'."
    raise InputError(
        f"{location}: {owner} has no {kind} '{key}'{hint}. It has {short_list(indices)}. {remedy}"
    )


def _spellings(key: str) -> list[str]:
    """Return the names that a cell may stand for, after its trip through a spreadsheet.

    The files that this package writes have an apostrophe before a name that looks like a formula,
    and spreadsheets write TRUE for True.
    """
    spellings = [key, key.removeprefix("'")]
    if key.lower() in ("true", "false"):
        spellings += [key.title(), key.lower(), key.upper()]
    return spellings


def _resembles_any(name: str, known_classes: set[str]) -> bool:
    """Return whether a name is close to a known class with the same digits.

    So "forklfit" resembles "forklift", but "type2" does not resemble "type1".
    """
    digits = _NON_DIGIT.sub("", name)
    candidates = [
        known.casefold() for known in known_classes if _NON_DIGIT.sub("", known) == digits
    ]
    return bool(get_close_matches(name.casefold(), candidates, cutoff=_SLIP_SIMILARITY))


def _strip_new_prefix(cell: object) -> str:
    return _NEW_CLASS_PREFIX.sub("", str(cell))


def _with_forward_slashes(item: str) -> str:
    """Return an item so that an image's path is the same on Windows as elsewhere."""
    return item.replace("\\", "/")
