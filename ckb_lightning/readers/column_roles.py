"""Decide which of a table's columns are its labels, its ids, its image paths, its text or inputs.

The user's settings decide first. For a table that is read for an existing model, the ``fields`` of
the options come next: they are the input columns that the model was trained on. The rest is
inferred from names and cells. A column that a setting names must be in a *source*, the labelled
data that a model learns from. Later data, such as the *target* to predict, may lack it.

A *saved index* is the nameless first column that ``DataFrame.to_csv`` writes. ``ITEM_COLUMN`` is
not the user's: the file's reader may add it to hold the names of the rows.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ckb_lightning.core.errors import MULTI_LABEL_REMEDY, InputError
from ckb_lightning.core.phrases import did_you_mean, short_list
from ckb_lightning.core.spelling import regression_setting, setting
from ckb_lightning.readers.column_kinds import are_image_paths, is_prose
from ckb_lightning.readers.domain import ITEM_COLUMN
from ckb_lightning.readers.header import DEFAULT_LABEL_COLUMNS, non_numeric_columns
from ckb_lightning.readers.id_columns import id_columns
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import normalise_text

#: The settings that name a column which describes the rows, and is no input.
_ATTRIBUTE_SETTINGS = ("id_column", "group_column", "weight_column", "series_column", "time_column")
#: How many of a table's columns a message lists.
_MAX_LISTED_COLUMNS = 15

#: The name that pandas gives to an index that was saved with a table: "Unnamed: 0", "Unnamed: 0.1".
_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?")
#: A column's position, counted from the left or from the right: "0" or "-1".
_POSITION = re.compile(r"-?\d+")


def split_inputs_and_labels(
    path: Path, frame: pd.DataFrame, options: ReadOptions
) -> tuple[pd.DataFrame, list[str]]:
    """Return a table's possible input columns, and the names of its label columns.

    The inputs are what is left without the labels, the excluded columns, any saved index and the
    user's columns of ids, groups, weights, recordings and times. All but the first two stay if an
    existing model takes them. The list of names is empty if the table has no labels, or if they
    come beside it (``options.labels_elsewhere``).

    Raises:
        InputError: If two columns have one name, or a source lacks its labels or a column that a
            setting names.
    """
    repeated_names = frame.columns[frame.columns.duplicated()]
    if len(repeated_names):
        raise InputError(
            f"{path} has two columns named '{repeated_names[0]}'. Rename or remove one."
        )
    frame = frame.drop(columns=ITEM_COLUMN, errors="ignore")

    # Positions count the columns that the user sees, so they are resolved before any is dropped.
    labels_by_position = _label_columns_by_position(frame, options)
    # These calls only check that a source has those columns.
    _columns_named_by("numeric_columns", options.numeric_columns, path, frame, options)
    _columns_named_by("categorical_columns", options.categorical_columns, path, frame, options)
    frame = frame.drop(columns=_unused_columns(path, frame, options))

    if options.labels_elsewhere:
        label_columns = []
    else:
        label_columns = labels_by_position or _label_columns_by_name(path, frame, options)
    # A label column that was found by its position may have been dropped already, as the id.
    return frame.drop(columns=label_columns, errors="ignore"), label_columns


def find_named_column(
    setting_name: str, path: Path, frame: pd.DataFrame, options: ReadOptions
) -> str | None:
    """Return the table's spelling of the column that a setting such as ``id_column`` names.

    It is None if the setting is unset, or if a table that is no source lacks the column.
    """
    name = getattr(options, setting_name)
    if not name:
        return None
    columns = _columns_named_by(setting_name, [name], path, frame, options)
    return columns[0] if columns else None


def find_image_column(frame: pd.DataFrame, options: ReadOptions) -> str | None:
    """Return the name of the first column of image paths, or None if there is none to use."""
    # ``width`` is set only for a model of vectors, and ``fields`` only for one of a table or texts.
    takes_no_images = options.width or options.fields or options.text_column
    if takes_no_images:
        return None
    for name in non_numeric_columns(frame):
        if are_image_paths(frame[name]):
            return name
    return None


def find_text_column(frame: pd.DataFrame, options: ReadOptions) -> str | None:
    """Return the name of the column of free text to learn from, if there is one.

    It is the one that the user named or the model learnt. Failing that, it is the only input column
    beside any numeric ids, if that holds prose and the user named no ``categorical_columns``.
    """
    if options.text_column:
        return options.text_column
    if options.fields:
        learnt_names = (field.name for field in options.fields if field.kind == "text")
        return next(learnt_names, None)

    candidates = non_numeric_columns(frame)
    if len(candidates) != 1 or options.categorical_columns:
        return None
    n_other_columns = frame.shape[1] - 1
    # ``id_columns`` infers numeric ids, from their names or from how densely they lie.
    is_only_input = n_other_columns == len(id_columns(frame))
    if is_only_input and is_prose(frame[candidates[0]]):
        return candidates[0]
    return None


def find_columns(frame: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """Return the table's own spelling of each of the ``names`` that it has.

    Letter case matters only where it tells two columns apart.
    """
    return [column for column in _match_columns(frame, names) if column is not None]


def require_columns(
    path: Path, frame: pd.DataFrame, names: Sequence[str], setting_name: str | None = None
) -> list[str]:
    """Return the table's own spelling of all the ``names``, which match in any letter case.

    Args:
        path: The table's file, for the message.
        frame: The table.
        names: The columns that it must have.
        setting_name: The setting that gave the names. With None, they are a model's inputs.

    Raises:
        InputError: If the table lacks one.
    """
    remedy = "The source has it as an input: add or rename it"
    if setting_name:
        remedy = f"Check {setting(setting_name)}"

    columns = []
    for name, column in zip(map(normalise_text, names), _match_columns(frame, names), strict=True):
        if column is None:
            raise InputError(
                f"{path} has no column '{name}'{did_you_mean(name, frame)}. Its columns are "
                f"{short_list(frame, _MAX_LISTED_COLUMNS)}. {remedy}."
            )
        columns.append(column)
    return columns


def _match_columns(frame: pd.DataFrame, names: Sequence[str]) -> list[str | None]:
    """Return for each name the column that has it exactly, or else in any case, or else None.

    The names are first stripped and given one spelling of accents, as the table's own have been.
    """
    if not names:
        return []
    columns = set(frame.columns.tolist())
    # Of columns that differ only in case, the one that sorts last wins, whatever the set's order.
    columns_by_folded_name = {column.casefold(): column for column in sorted(columns)}

    matches: list[str | None] = []
    for name in map(normalise_text, names):
        if name in columns:
            matches.append(name)
        else:
            matches.append(columns_by_folded_name.get(name.casefold()))
    return matches


def _columns_named_by(
    setting_name: str, names: Sequence[str], path: Path, frame: pd.DataFrame, options: ReadOptions
) -> list[str]:
    """Return the columns that a setting names. A source must have all, and other data need not."""
    if options.is_source:
        return require_columns(path, frame, names, setting_name)
    return find_columns(frame, names)


def _unused_columns(path: Path, frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """Return the columns to drop: the excluded ones, and those that only describe the rows.

    The latter are any saved index, and the columns that the ``_ATTRIBUTE_SETTINGS`` name. They are
    kept if an existing model has them as inputs.
    """
    excluded = _columns_named_by("exclude_columns", options.exclude_columns, path, frame, options)

    attributes = [name for name in frame if _SAVED_INDEX.fullmatch(name)]
    for setting_name in _ATTRIBUTE_SETTINGS:
        column = find_named_column(setting_name, path, frame, options)
        if column is not None:
            attributes.append(column)

    model_inputs = {field.name.casefold() for field in options.fields}
    return excluded + [name for name in attributes if name.casefold() not in model_inputs]


def _label_columns_by_position(frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """Return the label columns if the user gave their positions, or else an empty list.

    It is also empty if the positions do not fit, as in a target that lacks its labels.
    """
    columns = [name for name in frame if not _SAVED_INDEX.fullmatch(name)]
    label_columns = []
    for text in options.label_columns:
        is_position = _POSITION.fullmatch(text) and text not in columns
        if not is_position:
            return []
        position = int(text)
        if not -len(columns) <= position < len(columns):
            return []
        label_columns.append(columns[position])

    # In a target without labels, the position points at an input or at an excluded column.
    other_roles = {field.name.casefold() for field in options.fields}
    other_roles |= {name.casefold() for name in options.exclude_columns}
    if any(name.casefold() in other_roles for name in label_columns):
        return []
    # Several columns of classes are left for ``_label_columns_by_name`` to refuse.
    if options.task.is_classification and len(label_columns) > 1:
        return []
    return label_columns


def _label_columns_by_name(path: Path, frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """Return the label columns that the user named, or else the one that is inferred."""
    names = options.label_columns
    if not names:
        return _infer_label_column(path, frame, options)
    if options.task.is_classification and len(names) > 1:
        raise InputError(f"Several label columns need {regression_setting()}. {MULTI_LABEL_REMEDY}")

    columns = _columns_named_by("label_column", names, path, frame, options)
    if len(columns) < len(names):  # A target that lacks any of them counts as unlabelled.
        return []
    return columns


def _infer_label_column(path: Path, frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """Return a list of the one column named like "label", or else the only one beside image paths.

    The usual names are "label", "labels" and "class". A source must have exactly one candidate.
    Other data gets the first candidate, or an empty list.
    """
    model_inputs = {field.name for field in options.fields}
    usual_columns = find_columns(frame, DEFAULT_LABEL_COLUMNS)
    candidates = [name for name in usual_columns if name not in model_inputs]

    if not candidates and frame.shape[1] == 2:
        image_column = find_image_column(frame, options)
        if image_column:
            candidates = [name for name in frame if name != image_column]

    if options.is_source and len(candidates) != 1:
        raise InputError(
            f"Name the column of {path} that holds the labels, with {setting('label_column')}. Its "
            f"columns are {short_list(frame, _MAX_LISTED_COLUMNS)}."
        )
    return candidates[:1]
