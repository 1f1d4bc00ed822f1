"""Tables with named columns: of values, of texts, or of image paths."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ckb_lightning.errors import InputError, listing, suggestion, warn
from ckb_lightning.readers import fields
from ckb_lightning.readers.delimited import USUAL_LABELS, read_delimited
from ckb_lightning.readers.domain import ArrayRows, Domain, ReadOptions
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.labels import class_labels
from ckb_lightning.readers.lists import listed_images, number_by_folders
from ckb_lightning.readers.numbers import check_numbers, is_missing, to_numbers
from ckb_lightning.readers.sheets import read_parquet, sheet_as_text
from ckb_lightning.readers.suspects import warn_of_suspects
from ckb_lightning.readers.text import read_text, tidy
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.schema import Field

WORKBOOKS, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")


def read_frame(path: Path, options: ReadOptions, rows: int | None = None) -> pd.DataFrame:
    """All the cells, or only those of the first ``rows``."""
    if path.suffix.lower() in PARQUET:
        return read_parquet(path)
    if path.suffix.lower() in WORKBOOKS:
        text, options = sheet_as_text(path, options, rows), replace(options, delimiter=",")
    else:
        text = read_text(path, options.encoding, options.notes, rows and 2**22)
    return read_delimited(path, text, options, rows)


def from_frame(path: Path, frame: pd.DataFrame, options: ReadOptions) -> Domain:
    if repeated := [name for name, count in Counter(frame.columns.tolist()).items() if count > 1]:
        raise InputError(f"{path} has two columns named '{repeated[0]}'. Rename or remove one.")
    labels = _placed(frame, options)
    excluded = _find(path, frame, options.exclude_columns, options.is_source, "exclude_columns")
    _find(path, frame, options.categorical_columns, options.is_source, "categorical_columns")
    frame = frame.drop(columns=excluded)
    images = image_column(frame, options)
    labels = (
        [] if options.labels_elsewhere else labels or _label_columns(path, frame, options, images)
    )
    if images is not None:
        domain = _images(path, frame[images], options)
    elif options.text_column or any(field.kind == "text" for field in options.fields):
        domain = _texts(path, frame.drop(columns=labels), options)
    else:
        domain = _vectors(path, frame.drop(columns=labels), options)
    if images is None and "items" in frame.attrs:
        domain.items = frame.attrs["items"].names
    if labels:
        _add_labels(domain, frame[labels], options)
    if options.is_source and isinstance(domain.rows, ArrayRows):
        warn_of_suspects(domain, domain.rows.array)
    if labels and images is not None and not options.regression:
        number_by_folders(domain, options)
    return domain


def _add_labels(domain: Domain, frame: pd.DataFrame, options: ReadOptions) -> None:
    path, domain.label_names = Path(domain.name), list(frame)
    if options.regression:
        domain.labels = to_numbers(path, frame, options.decimal)
        if options.is_source:
            check_numbers(path, frame, domain.labels, "Fill it in, or remove the row.")
        return
    cells = frame.iloc[:, 0]
    missing = is_missing(cells, options.missing_values, labels=True)
    if options.is_source and missing.any():
        cell = cells.iloc[missing.argmax()]
        word = "" if pd.isna(cell) else f" If '{cell}' is a class, add --data.missing_values '[]'."
        raise InputError(
            f"{path}, row {cells.index[missing.argmax()]}, column '{cells.name}': the label is "
            f"missing. Fill it in, or remove the row.{word}"
        )
    domain.labels = class_labels(cells.astype(object).mask(missing, None))


def _images(path: Path, cells: pd.Series, options: ReadOptions) -> Domain:
    if len(blank := cells.index[cells.isna()]):
        raise InputError(f"{path}, row {blank[0]} has no image path. Add one, or remove it.")
    try:
        return listed_images(path, [str(cell).strip() for cell in cells], options)
    except InputError as error:
        hint = f"If '{cells.name}' is only an id, drop it with --data.exclude_columns."
        raise InputError(f"{error} {hint}") from error


def _texts(path: Path, frame: pd.DataFrame, options: ReadOptions) -> Domain:
    wanted = options.text_column or options.fields[0].name
    (name,) = _find(path, frame, [wanted], True, "text_column")
    if others := [column for column in frame if column != name]:
        options.notes.append(f"only '{name}' is used, and not {listing(others)}")
    if empty := frame[name].isna().sum():
        options.notes.append(f"{empty:,} text(s) are empty")
    texts = ["" if pd.isna(cell) else tidy(str(cell)) for cell in frame[name]]
    return Domain(str(path), TextRows(texts), fields=[Field(name, "text")])


def image_column(frame: pd.DataFrame, options: ReadOptions) -> str | None:
    """The column of image paths, if there is one that is not excluded."""
    if options.width or options.fields or options.text_column:
        return None
    excluded = {name.casefold() for name in options.exclude_columns}
    for name in (name for name, dtype in frame.dtypes.items() if dtype.kind not in "fiub"):
        cells = frame.loc[:, [name]].iloc[:, 0].dropna()[:20]
        paths = len(cells) and all(is_image_name(str(cell).strip()) for cell in cells)
        if paths and name.casefold() not in excluded:
            return name
    return None


def _placed(frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """The label columns, if they are given by their places. A target may lack them."""
    names, wanted = list(frame.columns), options.label_columns
    if not all(re.fullmatch(r"-?\d+", x) and x not in names for x in wanted):
        return []
    found = [names[int(x)] for x in wanted if -len(names) <= int(x) < len(names)]
    taken = {
        name.casefold() for name in (*(f.name for f in options.fields), *options.exclude_columns)
    }
    usable = len(found) == len(wanted) and taken.isdisjoint(name.casefold() for name in found)
    return found if usable and (options.regression or len(found) == 1) else []


def _find(
    path: Path, frame: pd.DataFrame, names: Sequence[str], required: bool, setting: str = ""
) -> list[str]:
    """The file's own spelling of each name. Letter case matters only where it must."""
    exact = set(frame.columns.tolist()) if names else set()
    folded = {name.casefold(): name for name in sorted(exact)}
    found = []
    for name in map(tidy, names):
        if name.casefold() in folded:
            found.append(name if name in exact else folded[name.casefold()])
        elif required:
            remedy = f"Check --data.{setting}" if setting else "The source has it: add or rename it"
            raise InputError(
                f"{path} has no column '{name}'{suggestion(name, frame)}. Its columns are "
                f"{listing(frame, 15)}. {remedy}."
            )
    return found


def _label_columns(
    path: Path, frame: pd.DataFrame, options: ReadOptions, images: str | None
) -> list[str]:
    if len(options.label_columns) > 1 and not options.regression:
        raise InputError(
            "Several label columns need --config regression. Multi-label data is not supported: "
            "train one classifier for each label."
        )
    if options.label_columns:
        found = _find(path, frame, options.label_columns, options.is_source, "label_column")
        return found if len(found) == len(options.label_columns) else []
    found = _find(path, frame, USUAL_LABELS, False)
    found = [name for name in found if name not in (f.name for f in options.fields)]
    if not found and images is not None and frame.shape[1] == 2:
        found = [name for name in frame if name != images]
    if len(found) != 1 and options.is_source:
        raise InputError(
            f"Name the column of {path} that holds the labels, with --data.label_column. Its "
            f"columns are {listing(frame, 15)}."
        )
    return found[:1]


def _vectors(path: Path, frame: pd.DataFrame, options: ReadOptions) -> Domain:
    unused = []
    if options.fields:
        known = list(options.fields)
        names = _find(path, frame, [field.name for field in known], True)
        if extra := frame.columns.difference([*names, *options.unused], sort=False).tolist():
            warn(f"Ignored column(s) of {path} that the model's source lacks: {listing(extra)}.")
        numbers = fields.encode(
            path, frame[names].set_axis([f.name for f in known], axis=1), options
        )
    else:
        known, numbers = fields.learn(path, frame, options)
        unused = frame.columns.difference([field.name for field in known]).tolist()
    return Domain(
        str(path),
        ArrayRows(numbers),
        columns=fields.column_names(known),
        fields=known,
        unused=unused,
    )
