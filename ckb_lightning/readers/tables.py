"""Tables with named columns: of values, of texts, or of image paths."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, listing, suggestion, warn
from ckb_lightning.core.schema import Field
from ckb_lightning.core.spelling import regression_setting, setting
from ckb_lightning.readers import dates, fields, sheets, suspect_columns
from ckb_lightning.readers.delimited import delimited_pieces, read_delimited
from ckb_lightning.readers.domain import ITEMS, ArrayRows, Domain
from ckb_lightning.readers.header import USUAL_LABELS, text_columns
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.labels import class_key, class_labels, value_labels
from ckb_lightning.readers.lists import listed_images, number_by_folders
from ckb_lightning.readers.numbers import (
    check_numbers,
    is_missing,
    refuse_cell,
    to_numbers,
    units_of,
)
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.text_files import tidy
from ckb_lightning.readers.texts import TextRows

_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?")


def read_frame(path: Path, options: ReadOptions, rows: int | None = None) -> pd.DataFrame:
    """All the cells, or at least those of the first ``rows``."""
    if sheets.is_parquet(path):
        return sheets.read_parquet(path, options)
    if path.suffix.lower() in sheets.WORKBOOKS:
        return sheets.read_workbook(path, options, rows)
    return read_delimited(path, options, rows)


def frames(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """The same a piece at a time, with the rows numbered through. A workbook is one piece."""
    if sheets.is_parquet(path):
        return sheets.parquet_pieces(path, options)
    if path.suffix.lower() in sheets.WORKBOOKS:
        return iter([sheets.read_workbook(path, options, None)])
    return delimited_pieces(path, options)


def from_frame(path: Path, frame: pd.DataFrame, options: ReadOptions) -> Domain:
    """A frame of ``read_frame`` or ``plain_frame`` as images, texts or vectors."""
    if not len(frame):
        if options.is_source or not options.fields:
            raise InputError(f"{path} has no rows. Export it again with its data.")
        frame = pd.DataFrame(columns=[field.name for field in options.fields], dtype=float)
    inputs, labels = _inputs_and_labels(path, frame, options)
    images = None
    if options.tabular:
        domain = _vectors(path, inputs, options)
    elif images := _image_column(inputs, options):
        domain = _images(path, inputs[images], options)
    elif text := _text_column(inputs, options):
        domain = _texts(path, inputs, text, options)
    else:
        domain = _vectors(path, inputs, options)
    if not options.is_source:
        excluded = _find(path, frame, options.exclude_columns, False)
        domain.cells = frame.drop(columns=[*labels, *excluded, ITEMS], errors="ignore")
    if labels:
        _add_labels(domain, frame[labels], options)
    if labels and images and options.task.is_classification:
        number_by_folders(domain, options)
    if ids := _id_column(path, frame, options):
        domain.items, domain.unused = _ids(path, frame[ids[0]]), domain.unused + ids
    elif options.id_column and len(frame):
        warn(f"{path} has no column '{options.id_column}' to name its rows. Check its items.")
    if domain.items is None and ITEMS in frame:
        domain.items = list(map(str, frame[ITEMS]))
    return domain


def with_date_order(domain: Domain, field: Field, options: ReadOptions) -> Field:
    """With the order of day and month that this piece of a file proves, for the pieces after it."""
    if field.kind != "date" or domain.cells is None or options.dayfirst is not None:
        return field
    (name,) = _find(Path(domain.name), domain.cells, [field.name], True)
    first = dates.day_comes_first(domain.name, domain.cells[name].dropna(), field.dayfirst)
    if domain.first_row and field.dayfirst not in (None, first):
        raise InputError(
            f"{domain.name}, column '{name}': dates far down the file have day and month in "
            "another order than the rows before them were read in. Say which is right with "
            f"{setting('dayfirst', True)} or {setting('dayfirst', False)}."
        )
    return replace(field, dayfirst=first)


def preset(path: Path, options: ReadOptions) -> str:
    """The shipped config that suits a table, from its first rows."""
    inputs, _ = _inputs_and_labels(path, read_frame(path, options, rows=50), options)
    if _image_column(inputs, options):
        return "images"
    return "texts" if _text_column(inputs, options) else "features"


def _inputs_and_labels(
    path: Path, frame: pd.DataFrame, options: ReadOptions
) -> tuple[pd.DataFrame, list[str]]:
    """The columns that may be inputs, and the names of those that hold labels."""
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise InputError(f"{path} has two columns named '{repeated[0]}'. Rename or remove one.")
    frame = frame.drop(columns=ITEMS, errors="ignore")
    placed = _placed(frame, options)
    _find(path, frame, options.categorical_columns, options.is_source, "categorical_columns")
    unused = _find(path, frame, options.exclude_columns, options.is_source, "exclude_columns")
    learnt = {field.name.casefold() for field in options.fields}
    aside = [*_id_column(path, frame, options), *filter(_SAVED_INDEX.fullmatch, frame)]
    frame = frame.drop(columns=unused + [name for name in aside if name.casefold() not in learnt])
    labels = [] if options.labels_elsewhere else placed or _label_columns(path, frame, options)
    return frame.drop(columns=labels, errors="ignore"), labels


def _id_column(path: Path, frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    names = [options.id_column] if options.id_column else []
    return _find(path, frame, names, options.is_source, "id_column")


def _ids(path: Path, cells: pd.Series) -> list[str]:
    remedy = f"Give each row an id of its own, or leave out {setting('id_column')}."
    refuse_cell(path, cells, is_missing(cells, []), "is no id", remedy)
    ids = pd.Index([class_key(tidy(str(cell))) for cell in cells])
    refuse_cell(path, cells, ids.duplicated(), "is the id of an earlier row too", remedy)
    return ids.tolist()


def _add_labels(domain: Domain, frame: pd.DataFrame, options: ReadOptions) -> None:
    path, domain.label_names = Path(domain.name), list(frame)
    if not options.task.is_classification:
        values = to_numbers(path, frame, options.decimal)
        if options.is_source:
            check_numbers(path, frame, values, "Fill it in, or remove the row.")
            for _, cells in frame.items():
                units, fault = units_of(cells), "has another unit than the first label"
                refuse_cell(path, cells, units != units[0], fault, "Write them all in one unit.")
        domain.labels = value_labels(values, domain.name, options, frame.index)
        return
    cells = frame.iloc[:, 0]
    missing = is_missing(cells, options.missing_values, labels=True)
    if options.is_source and missing.any():
        cell = cells.iloc[missing.argmax()]
        word = (
            ""
            if pd.isna(cell)
            else f" If '{cell}' is a class, add {setting('missing_values', [])}."
        )
        raise InputError(
            f"{path}, row {cells.index[missing.argmax()]}, column '{cells.name}': the label is "
            f"missing. Fill it in, or remove the row.{word}"
        )
    domain.labels = class_labels(cells)
    domain.labels[missing] = None


def _images(path: Path, cells: pd.Series, options: ReadOptions) -> Domain:
    if len(blank := cells.index[cells.isna()]):
        raise InputError(f"{path}, row {blank[0]} has no image path. Add one, or remove it.")
    try:
        return listed_images(path, [str(cell).strip() for cell in cells], options)
    except InputError as error:
        hint = f"If '{cells.name}' is only an id, drop it with {setting('exclude_columns')}."
        raise InputError(f"{error} {hint}") from error


def _text_column(frame: pd.DataFrame, options: ReadOptions) -> str | None:
    """The one that is named or learnt, or else the only column beside ids, if it is free text."""
    if options.text_column or options.fields:
        learnt = (field.name for field in options.fields if field.kind == "text")
        return options.text_column or next(learnt, None)
    names = text_columns(frame)
    alone = len(names) == 1 and frame.shape[1] == 1 + len(suspect_columns.id_columns(frame))
    free = alone and not options.categorical_columns and fields.is_prose(frame[names[0]])
    return names[0] if free else None


def _texts(path: Path, frame: pd.DataFrame, wanted: str, options: ReadOptions) -> Domain:
    (name,) = _find(path, frame, [wanted], True, "text_column")
    if empty := frame[name].isna().sum():
        options.notes.append(f"{empty:,} text(s) are empty")
    texts = ["" if pd.isna(cell) else tidy(str(cell)) for cell in frame[name]]
    others, rest = frame.drop(columns=name), replace(options, fields=options.fields[1:])
    if not options.fields:  # A constant column says nothing, and a target need not have it.
        others = others.loc[:, others.astype(str).nunique(dropna=False) > 1]
    if not (rest.fields if options.fields else others.shape[1]):
        return Domain(str(path), TextRows(texts), fields=[Field(name, "text")])
    table = _vectors(path, others, rest, beside_text=True)
    unused = frame.columns.difference([name, *(field.name for field in table.fields)]).tolist()
    known = [Field(name, "text"), *table.fields]
    return replace(table, rows=TextRows(texts, table.rows.numbers()), fields=known, unused=unused)


def _image_column(frame: pd.DataFrame, options: ReadOptions) -> str | None:
    """The column of image paths, if there is one."""
    if options.width or options.fields or options.text_column:
        return None
    for name in text_columns(frame):
        cells = frame[name].dropna()[:20]
        if len(cells) and all(is_image_name(str(cell).strip()) for cell in cells):
            return name
    return None


def _placed(frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """The label columns, if they are given by their places. A target may lack them."""
    names = [name for name in frame if not _SAVED_INDEX.fullmatch(name)]
    wanted = options.label_columns
    if not all(re.fullmatch(r"-?\d+", x) and x not in names for x in wanted):
        return []
    found = [names[int(x)] for x in wanted if -len(names) <= int(x) < len(names)]
    taken = {
        name.casefold() for name in (*(f.name for f in options.fields), *options.exclude_columns)
    }
    usable = len(found) == len(wanted) and taken.isdisjoint(name.casefold() for name in found)
    return found if usable and (not options.task.is_classification or len(found) == 1) else []


def _find(
    path: Path, frame: pd.DataFrame, names: Sequence[str], required: bool, named_by: str = ""
) -> list[str]:
    """The file's own spelling of each name. Letter case matters only where it must."""
    exact = set(frame.columns.tolist()) if names else set()
    folded = {name.casefold(): name for name in sorted(exact)}
    found = []
    for name in map(tidy, names):
        if name.casefold() in folded:
            found.append(name if name in exact else folded[name.casefold()])
        elif required:
            remedy = "The source has it as an input: add or rename it"
            if named_by:
                remedy = f"Check {setting(named_by)}"
            raise InputError(
                f"{path} has no column '{name}'{suggestion(name, frame)}. Its columns are "
                f"{listing(frame, 15)}. {remedy}."
            )
    return found


def _label_columns(path: Path, frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    if len(options.label_columns) > 1 and options.task.is_classification:
        raise InputError(
            f"Several label columns need {regression_setting()}. Multi-label data is not "
            "supported: "
            "train one classifier for each label."
        )
    if options.label_columns:
        found = _find(path, frame, options.label_columns, options.is_source, "label_column")
        return found if len(found) == len(options.label_columns) else []
    found = _find(path, frame, USUAL_LABELS, False)
    found = [name for name in found if name not in (f.name for f in options.fields)]
    if not found and frame.shape[1] == 2 and (images := _image_column(frame, options)):
        found = [name for name in frame if name != images]
    if len(found) != 1 and options.is_source:
        raise InputError(
            f"Name the column of {path} that holds the labels, with {setting('label_column')}. Its "
            f"columns are {listing(frame, 15)}."
        )
    return found[:1]


def _vectors(
    path: Path, frame: pd.DataFrame, options: ReadOptions, beside_text: bool = False
) -> Domain:
    unused, gaps = [], dict[str, np.ndarray]()
    if options.fields:
        known = list(options.fields)
        names = _find(path, frame, [field.name for field in known], True)
        if extra := frame.columns.difference([*names, *options.unused], sort=False).tolist():
            warn(f"Ignored column(s) of {path} that the model's source lacks: {listing(extra)}.")
        numbers, gaps = fields.encode(
            path, frame[names].set_axis([f.name for f in known], axis=1), options
        )
    else:
        ids = [
            x
            for x in suspect_columns.id_columns(frame)
            if x.casefold() not in options.named_columns()
        ]
        ids = ids if len(ids) < frame.shape[1] or beside_text else []
        if ids:
            options.notes.append(f"left out, as they only number the rows: {listing(ids)}")
        known, numbers = fields.learn(path, frame.drop(columns=ids), options)
        unused = frame.columns.difference([field.name for field in known]).tolist()
        if not (known or beside_text):
            remedy = "Give it columns of numbers, dates, or categories that several rows share"
            if not options.tabular:
                remedy += f". Check its delimiter, or name free text with {setting('text_column')}"
            raise InputError(f"{path} has no usable columns beside its labels. {remedy}.")
    return Domain(
        str(path),
        ArrayRows(numbers),
        columns=fields.column_names(known),
        fields=known,
        unused=unused,
        gaps=gaps,
    )
