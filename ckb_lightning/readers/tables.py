"""Tables with named columns: of numbers, or of image paths."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ckb_lightning.errors import InputError, first_line, listing, require, suggestion, warn
from ckb_lightning.files import check_expanded_size
from ckb_lightning.readers.delimited import read_delimited
from ckb_lightning.readers.domain import ArrayRows, Domain, ReadOptions
from ckb_lightning.readers.images import is_image_name
from ckb_lightning.readers.labels import class_labels
from ckb_lightning.readers.lists import folder_order, listed_images
from ckb_lightning.readers.numbers import check_numbers, to_numbers
from ckb_lightning.readers.text import tidy

_USUAL_LABELS = ("label", "labels", "class")


def read_table(path: Path, options: ReadOptions) -> Domain:
    frame = read_frame(path, options)
    excluded = _find(path, frame, options.exclude_columns, options.is_source, "exclude_columns")
    frame = frame.drop(columns=excluded)
    images = image_column(frame, options)
    labels = _label_columns(path, frame, options, images)
    if images is None:
        domain = _vectors(path, frame.drop(columns=labels), options)
    else:
        if len(blank := frame.index[frame[images].isna()]):
            raise InputError(f"{path}, row {blank[0]} has no image path. Add one, or remove it.")
        try:
            domain = listed_images(path, [str(cell).strip() for cell in frame[images]], options)
        except InputError as error:
            hint = f"If '{images}' is only an id, drop it with --data.exclude_columns."
            raise InputError(f"{error} {hint}") from error
    if not labels:
        return domain
    domain.label_names = labels
    if options.regression:
        domain.labels = to_numbers(path, frame[labels], options.decimal)
        if options.is_source:
            check_numbers(path, frame[labels], domain.labels, "Fill it in, or remove the row.")
        return domain
    cells = frame[labels[0]]
    domain.labels = class_labels(cells.astype(object).where(cells.notna(), None))
    if options.is_source and None in domain.labels:
        raise InputError(
            f"{path}, row {frame.index[list(domain.labels).index(None)]}, column '{labels[0]}': "
            "the label is missing. Fill it in, or remove the row."
        )
    if images is not None:
        domain.classes = folder_order(domain)
    return domain


def read_frame(path: Path, options: ReadOptions, rows: int | None = None) -> pd.DataFrame:
    if path.suffix.lower() in (".parquet", ".pq"):
        frame = _parquet(path)
    else:
        labels = {name.casefold() for name in options.label_columns or _USUAL_LABELS}
        text_columns = None if options.decimal == "," else () if options.regression else labels
        frame = read_delimited(path, options.columns or options.label_columns, text_columns, rows)
    if repeated := [name for name, count in Counter(frame.columns).items() if count > 1]:
        raise InputError(f"{path} has two columns named '{repeated[0]}'. Rename or remove one.")
    return frame


def image_column(frame: pd.DataFrame, options: ReadOptions) -> str | None:
    """The column of image paths, if there is one that is not excluded."""
    if options.width:
        return None
    excluded = {name.casefold() for name in options.exclude_columns}
    for name in frame:
        cells = frame[name].dropna()[:20]
        paths = len(cells) and all(is_image_name(str(cell).strip()) for cell in cells)
        if paths and name.casefold() not in excluded:
            return name
    return None


def _parquet(path: Path) -> pd.DataFrame:
    parquet = require("pyarrow.parquet", "formats", "A Parquet file")
    try:
        file = parquet.ParquetFile(path)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        check_expanded_size(path, max(8 * cells, sum(g.total_byte_size for g in groups)))
        frame = file.read().to_pandas(ignore_metadata=True)
        if frame.empty:
            raise InputError(f"{path} has no rows. Export it again with its data.")
        parts = []
        for name, cells in frame.items():
            if isinstance(cells.iloc[0], np.ndarray):  # A column of embeddings.
                parts.append(pd.DataFrame(np.stack(cells)).add_prefix(f"{name}_"))
            elif not name.startswith("__index_level_"):
                parts.append(cells.rename(tidy(name)))
        return pd.concat(parts, axis=1)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged or is not a Parquet table ({first_line(error)}). Save it again."
        ) from error


def _find(
    path: Path, frame: pd.DataFrame, names: Sequence[str], required: bool, setting: str = ""
) -> list[str]:
    """The file's own spelling of each name. Letter case matters only where it must."""
    folded = {name.casefold(): name for name in frame}
    found = []
    for name in map(tidy, names):
        if name in frame or name.casefold() in folded:
            found.append(name if name in frame else folded[name.casefold()])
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
        raise InputError("Several label columns need --config regression. A classifier takes one.")
    if options.label_columns:
        found = _find(path, frame, options.label_columns, options.is_source, "label_column")
        return found if len(found) == len(options.label_columns) else []
    found = _find(path, frame, _USUAL_LABELS, False)
    found = [name for name in found if name not in (options.columns)]
    if not found and images is not None and frame.shape[1] == 2:
        found = [name for name in frame if name != images]
    if len(found) != 1 and options.is_source:
        raise InputError(
            f"Name the column of {path} that holds the labels, with --data.label_column. Its "
            f"columns are {listing(frame, 15)}."
        )
    return found[:1]


def _vectors(path: Path, frame: pd.DataFrame, options: ReadOptions) -> Domain:
    if options.columns:
        names = _find(path, frame, options.columns, True)
        if extra := [name for name in frame if name not in names]:
            warn(f"Ignored column(s) of {path} that the source lacks: {listing(extra)}.")
        frame = frame[names]
    if not frame.shape[1]:
        raise InputError(f"{path} has no columns beside its labels. Check its delimiter.")
    numbers = to_numbers(path, frame, options.decimal)
    remedy = "Correct it or remove the row, or drop the column with --data.exclude_columns."
    check_numbers(path, frame, numbers, remedy)
    for name, values in zip(frame, numbers.T, strict=True):
        named = re.search(r"(^|[\W_])(id|index)$", name, re.IGNORECASE)
        if options.is_source and named and len(set(values)) == len(values):
            warn(f"'{name}' in {path} looks like an id. Drop it with --data.exclude_columns.")
    return Domain(str(path), ArrayRows(numbers), columns=list(frame))
