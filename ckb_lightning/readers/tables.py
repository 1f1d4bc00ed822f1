"""Read a table with named columns as a ``Domain`` of vectors, texts, images or signals.

``read_frame`` loads a file's cells into a DataFrame, whatever its format. ``from_frame`` then tells
the inputs from the labels and ids, and reads each. A model's labelled *source* decides how its
columns are encoded, which is recorded as a ``Field`` for each. Any later table, such as a *target*,
gets those in ``options.fields``, and is encoded by them. A target's label columns hold its own
labels, which are optional and never trained on. Readers add a line to ``options.notes`` for
whatever they infer or drop, and the user is shown those lines.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Field
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import dates, long_tables, sheets
from ckb_lightning.readers.categories import MAX_CATEGORIES
from ckb_lightning.readers.column_roles import (
    find_columns,
    find_image_column,
    find_text_column,
    require_columns,
    split_inputs_and_labels,
)
from ckb_lightning.readers.delimited import read_delimited, read_delimited_pieces
from ckb_lightning.readers.domain import ITEM_COLUMN, ArrayRows, Domain
from ckb_lightning.readers.fields import column_names, encode_table, learn_and_encode
from ckb_lightning.readers.header import no_rows_error
from ckb_lightning.readers.id_columns import id_columns, is_named_like_id
from ckb_lightning.readers.labels import class_labels, value_labels
from ckb_lightning.readers.lists import images_from_entries, match_classes_by_folder
from ckb_lightning.readers.numbers import (
    cell_units,
    check_numbers,
    is_missing,
    refuse_bad_cells,
    to_numbers,
)
from ckb_lightning.readers.one_table import rows_of_part
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.row_attributes import add_row_attributes
from ckb_lightning.readers.row_filter import filter_rows
from ckb_lightning.readers.text_files import normalise_text
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.readers.unnamed_recordings import refuse_unnamed_recordings

#: How many rows are read for a quick look at what a table holds.
PREVIEW_ROWS = 50


def read_frame(path: Path, options: ReadOptions, n_rows: int | None = None) -> pd.DataFrame:
    """Load the cells of a Parquet table, a workbook or a delimited text file.

    Args:
        path: The file, or a folder of Parquet parts.
        options: How to read it. Whatever is inferred is added to its ``notes``.
        n_rows: If it is given, the reader may stop after this many rows.

    Returns:
        The cells under their column names, indexed by the row numbers that messages quote.

    Raises:
        InputError: If the file is damaged, or holds no regular table.
    """
    if sheets.is_parquet(path):
        return sheets.read_parquet(path, options)
    if path.suffix.lower() in sheets.WORKBOOK_SUFFIXES:
        return sheets.read_workbook(path, options, n_rows)
    return read_delimited(path, options, n_rows)


def read_frame_pieces(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """Return a table's cells a piece at a time, so that a large file need not fit in memory.

    Each piece is like a result of ``read_frame``, with the rows numbered through. A workbook is
    always one piece.
    """
    if sheets.is_parquet(path):
        return sheets.read_parquet_pieces(path, options)
    if path.suffix.lower() in sheets.WORKBOOK_SUFFIXES:
        return iter([sheets.read_workbook(path, options, n_rows=None)])
    return read_delimited_pieces(path, options)


def from_frame(path: Path, frame: pd.DataFrame, options: ReadOptions) -> Domain:
    """Turn a table's cells into a domain, with its inputs, labels and the names of its rows.

    The inputs are images if a column holds their paths, and the other input columns are then
    ignored. They are texts if a column is named or was learnt as the text, or if the only input is
    prose. Otherwise, and always with ``options.tabular``, they are vectors of the encoded columns.
    A long table, whose recordings and times the user has named, gives a signal for each recording.
    With ``options.part``, only the rows with a label are read, or only the others.

    Args:
        path: How messages refer to the table. The paths of images start from its folder.
        frame: The cells, from ``read_frame`` or ``sheets.plain_frame``.
        options: How to read them. Whatever is inferred or dropped is added to its ``notes``.

    Raises:
        InputError: If a column that is needed is absent, or a cell cannot be used.

    Example:
        >>> frame = pd.DataFrame({"size": [1.5, 2.5], "label": ["a", "b"]})
        >>> domain = from_frame(Path("sizes"), frame, ReadOptions())
        >>> domain.columns, domain.labels.tolist()
        (['size'], ['a', 'b'])
    """
    if len(frame) == 0:
        frame = _empty_model_inputs(path, options)
    # ``inputs`` is the table without its label columns, its excluded columns, the user's columns of
    # ids, groups and weights, and any index that pandas saved.
    inputs, label_columns = split_inputs_and_labels(path, frame, options)

    if options.is_long_table:
        recordings = long_tables.find_recordings(path, frame, label_columns, options)
        positions = rows_of_part(path, recordings.table[label_columns], options)
        positions = filter_rows(path, recordings.table, positions, options)
        if positions is not None:
            recordings = recordings.select(positions)
        domain = long_tables.read_signals(path, inputs, recordings, options)
        frame = recordings.table  # All that follows takes a recording for one row.
    else:
        positions = rows_of_part(path, frame[label_columns], options)
        positions = filter_rows(path, frame, positions, options)
        if positions is not None:
            frame = frame.iloc[positions]
            inputs = inputs.iloc[positions]
        domain = _read_inputs(path, inputs, frame[label_columns], options)
    domain.row_numbers = positions

    # A target keeps its input cells as they were written, for reports to show and for
    # ``with_date_order`` to read. ``ITEM_COLUMN`` holds the rows' names, if the reader added it.
    if not options.is_source:
        excluded = find_columns(frame, options.exclude_columns)
        domain.raw_table = frame.drop(
            columns=[*label_columns, *excluded, ITEM_COLUMN], errors="ignore"
        )
        domain.spare_columns = _spare_columns(frame.drop(columns=label_columns), domain.fields)

    if options.part == "unlabelled":
        domain.name = f"the unlabelled part of {path}"
    elif label_columns:
        domain.label_names = label_columns
        if options.task.is_classification:
            # A classification has only one label column.
            domain.labels = _read_classes(path, frame[label_columns[0]], options)
            if domain.rows.kind == "images":
                # If each class has its own folder, this orders the classes by folder, and relabels
                # a target that numbers its folders unlike the source.
                match_classes_by_folder(domain, options)
        else:
            domain.labels = _read_values(path, frame[label_columns], options)

    add_row_attributes(domain, path, frame, options)
    return domain


def with_date_order(piece: Domain, field: Field, options: ReadOptions) -> Field:
    """Return a field with the order of day and month that one piece of a file proves.

    A large file is predicted a piece at a time. The caller reads the later pieces by the field that
    is returned, as their own dates may all be ambiguous.

    Args:
        piece: The piece that has just been read. Its ``first_row`` is 0 if it starts the file.
        field: The field by which it was read. Only a date's field is changed.
        options: If these set ``dayfirst``, no order is carried from piece to piece.

    Raises:
        InputError: If the piece contradicts the order in which earlier pieces were read.
    """
    if field.kind != "date" or piece.raw_table is None or options.dayfirst is not None:
        return field

    (name,) = require_columns(Path(piece.name), piece.raw_table, [field.name])
    # A number above 12 proves the order. Without one, any order that the field has stands.
    dayfirst = dates.day_comes_first(piece.name, piece.raw_table[name].dropna(), field.dayfirst)
    has_order_changed = field.dayfirst is not None and field.dayfirst != dayfirst
    # The first piece may overrule the source's order, as no rows of this file have been read in
    # that order yet.
    if has_order_changed and piece.first_row > 0:
        raise InputError(
            f"{piece.name}, column '{name}': dates far down the file have day and month in "
            "another order than the rows before them were read in. Say which is right with "
            f"{setting('dayfirst', True)} or {setting('dayfirst', False)}."
        )
    return replace(field, dayfirst=dayfirst)


def _spare_columns(frame: pd.DataFrame, fields: list[Field]) -> pd.DataFrame:
    """Return the columns that are no inputs, or are inputs that seem to name people."""
    measurements = {
        field.name.casefold()
        for field in fields
        if not is_named_like_id(field.name) and len(field.categories) < MAX_CATEGORIES
    }
    return frame[[name for name in frame if name.casefold() not in measurements]]


def _empty_model_inputs(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Return a model's input columns with no rows. Refuse an empty table in any other case."""
    if options.is_source or not options.fields or options.part:
        raise no_rows_error(path)
    return pd.DataFrame(columns=[field.name for field in options.fields], dtype=float)


# Inputs


def _read_inputs(
    path: Path, inputs: pd.DataFrame, label_cells: pd.DataFrame, options: ReadOptions
) -> Domain:
    """Read each row as an image, a text or a vector. Refuse a new source that holds recordings."""
    if options.tabular:  # The caller takes every column as a value, as the estimators do.
        return _vector_domain(path, inputs, options)
    if image_column := find_image_column(inputs, options):
        if other_columns := inputs.columns.drop(image_column).tolist():
            options.notes.append(f"not used beside the images: {short_list(other_columns)}")
        return _image_domain(path, inputs[image_column], options)
    if text_column := find_text_column(inputs, options):
        return _text_domain(path, inputs, text_column, options)

    if options.is_source and options.learns_encoding and label_cells.shape[1]:
        refuse_unnamed_recordings(path, inputs, label_cells.iloc[:, 0], options)
    return _vector_domain(path, inputs, options)


def _vector_domain(
    path: Path, inputs: pd.DataFrame, options: ReadOptions, is_beside_text: bool = False
) -> Domain:
    """Encode the input columns as vectors, by a model's fields or by fields learnt from them.

    A source with no usable column is refused, unless ``is_beside_text`` says that the table also
    has a column of text to learn from.
    """
    if options.fields:
        return _encode_for_model(path, inputs, options)

    ids = _unwanted_id_columns(inputs, options, is_beside_text)
    if ids:
        options.notes.append(f"left out, as they only number the rows: {short_list(ids)}")
    _warn_of_shuffled_running_numbers(path, inputs[ids])
    # A column that is empty, or has only rare texts, gets no field.
    fields, matrix = learn_and_encode(path, inputs.drop(columns=ids), options)

    if not fields and not is_beside_text:
        remedy = "Give it columns of numbers, dates, or categories that several rows share"
        if not options.tabular:
            remedy += f". Check its delimiter, or name free text with {setting('text_column')}"
        raise InputError(f"{path} has no usable columns beside its labels. {remedy}.")

    return Domain(
        str(path),
        ArrayRows(matrix),
        columns=column_names(fields),
        fields=fields,
        unused=_columns_without_field(inputs, fields),
        running_numbers={
            name: inputs[name].to_numpy(float) for name in ids if not is_named_like_id(name)
        },
    )


def _encode_for_model(path: Path, inputs: pd.DataFrame, options: ReadOptions) -> Domain:
    """Encode the columns that a model takes, in its order, and warn of any that are new."""
    fields = list(options.fields)
    field_names = [field.name for field in fields]
    # These are the table's own spellings of the names, which may differ in letter case.
    columns = require_columns(path, inputs, field_names)

    # ``options.unused`` names the source's columns that were dropped, which deserve no warning.
    expected = [*columns, *options.unused, options.filter_column]
    new_columns = inputs.columns.difference(expected, sort=False).tolist()
    if new_columns:
        warn(
            f"Ignored column(s) of {path} that the model's source lacks: {short_list(new_columns)}."
        )

    model_inputs = inputs[columns].set_axis(field_names, axis=1)
    matrix, missing_cells = encode_table(path, model_inputs, options)
    return Domain(
        str(path),
        ArrayRows(matrix),
        columns=column_names(fields),
        fields=fields,
        missing_cells=missing_cells,
    )


def _unwanted_id_columns(
    inputs: pd.DataFrame, options: ReadOptions, is_beside_text: bool
) -> list[str]:
    """Return the columns to drop because they look like ids, and no setting names them.

    If dropping them would leave the model with no input at all, none is returned.
    """
    named_columns = options.named_columns()
    ids = [name for name in id_columns(inputs) if name.casefold() not in named_columns]
    if len(ids) == inputs.shape[1] and not is_beside_text:
        return []
    return ids


def _warn_of_shuffled_running_numbers(path: Path, ids: pd.DataFrame) -> None:
    """Warn of each dropped column that only its values mark as an id, as it may be a rank."""
    for name, cells in ids.items():
        if not is_named_like_id(name) and not pd.to_numeric(cells).is_monotonic_increasing:
            warn(
                f"The column '{name}' of {path} is left out, as it seems to number the rows. If it "
                f"is a measurement, such as a rank, name it in {setting('numeric_columns')}. "
                f"Otherwise name it in {setting('exclude_columns')}."
            )


def _columns_without_field(inputs: pd.DataFrame, fields: list[Field]) -> list[str]:
    return inputs.columns.difference([field.name for field in fields]).tolist()


def _text_domain(
    path: Path, inputs: pd.DataFrame, text_column: str, options: ReadOptions
) -> Domain:
    """Read one column as texts, and encode any other input columns as numbers beside them."""
    (name,) = require_columns(path, inputs, [text_column], setting_name="text_column")
    texts = _read_texts(inputs[name], options.notes)
    text_field = Field(name, kind="text")

    other_inputs = inputs.drop(columns=name)
    other_fields = options.fields[1:]  # A model's first field is that of the text.
    if options.fields:
        has_other_inputs = len(other_fields) > 0
    else:
        # A constant column says nothing, so it is dropped, and a target then need not have it. The
        # cells are compared as text, and a missing cell counts as a value.
        varies = other_inputs.astype(str).nunique(dropna=False) > 1
        other_inputs = other_inputs.loc[:, varies]
        has_other_inputs = other_inputs.shape[1] > 0
    if not has_other_inputs:
        return Domain(str(path), TextRows(texts), fields=[text_field])

    other_options = replace(options, fields=other_fields)
    table = _vector_domain(path, other_inputs, other_options, is_beside_text=True)
    fields = [text_field, *table.fields]
    return replace(
        table,
        # ``encoded_columns`` is the matrix that ``_vector_domain`` has just made.
        rows=TextRows(texts, table.rows.encoded_columns()),
        fields=fields,
        unused=_columns_without_field(inputs, fields),
    )


def _read_texts(cells: pd.Series, notes: list[str]) -> list[str]:
    """Return a column as texts, with "" for a missing cell."""
    n_missing = cells.isna().sum()
    if n_missing:
        notes.append(f"{n_missing:,} text(s) are empty")
    return ["" if pd.isna(cell) else normalise_text(str(cell)) for cell in cells]


def _image_domain(path: Path, cells: pd.Series, options: ReadOptions) -> Domain:
    """Find the image files that a column names."""
    blank_rows = cells.index[cells.isna()]
    if len(blank_rows):
        raise InputError(f"{path}, row {blank_rows[0]} has no image path. Add one, or remove it.")

    image_paths = [str(cell).strip() for cell in cells]
    try:
        return images_from_entries(path, image_paths, options)
    except InputError as error:
        hint = f"If '{cells.name}' is only an id, drop it with {setting('exclude_columns')}."
        raise InputError(f"{error} {hint}") from error


# Labels


def _read_classes(path: Path, cells: pd.Series, options: ReadOptions) -> np.ndarray:
    """Return a column as class names (rows,). A missing one is None, or in a source an error."""
    is_unlabelled = is_missing(cells, options.missing_values, are_labels=True)
    if options.is_source and is_unlabelled.any():
        first = is_unlabelled.argmax()
        message = (
            f"{path}, row {cells.index[first]}, column '{cells.name}': the label is missing. "
            "Fill it in, or remove the row."
        )
        cell = cells.iloc[first]
        if not pd.isna(cell):
            message += f" If '{cell}' is a class, add {setting('missing_values', [])}."
        raise InputError(message)

    labels = class_labels(cells)
    labels[is_unlabelled] = None
    return labels


def _read_values(path: Path, label_cells: pd.DataFrame, options: ReadOptions) -> np.ndarray:
    """Return regression labels (rows, outputs). A missing one is NaN, or in a source an error."""
    values = to_numbers(path, label_cells, options.decimal)
    if options.is_source:
        check_numbers(path, label_cells, values, remedy="Fill it in, or remove the row.")
        for _, cells in label_cells.items():
            units = cell_units(cells)
            fault = "has another unit than the first label"
            refuse_bad_cells(
                path, cells, units != units[0], fault, remedy="Write them all in one unit."
            )
    # This also treats a code such as -999 as missing.
    return value_labels(values, str(path), options, row_numbers=label_cells.index)
