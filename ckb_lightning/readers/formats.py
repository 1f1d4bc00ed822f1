"""Recognising the kind of an input, and checking that it suits a model."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckb_lightning.core.errors import InputError, InputWarning, suggestion
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task
from ckb_lightning.readers import arrays, sheets, sparse, suspect_columns, tables
from ckb_lightning.readers.digits import read_demo
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.folders import read_folder
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.labels import class_names, settle_missing_classes
from ckb_lightning.readers.lists import is_list, read_list
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.python_objects import read_object
from ckb_lightning.readers.text_files import read_text

_LISTS = (".txt", ".lst", ".list", ".dat", ".data", "")
_TABLES = (".csv", ".tsv", ".tab", *sheets.PARQUET, *sheets.WORKBOOKS, *_LISTS)


def read(data: Any, options: ReadOptions) -> Domain:
    """Open a path of any supported kind, or data from Python."""
    options = replace(options, notes=[])
    domain = _read(data, options)
    if isinstance(domain.rows, ImageRows) and options.finds_bands:
        domain.rows.shape[0] = domain.rows.bands()
    settle_missing_classes(domain, options)
    if options.is_source and options.is_learning:
        suspect_columns.check_leaks(domain, options)
    domain.notes = list(dict.fromkeys(options.notes))
    return domain


def read_pieces(data: Any, options: ReadOptions) -> Iterator[Domain]:
    """The same, with a table's file a piece at a time."""
    is_file = isinstance(data, str | os.PathLike) and os.access(Path(data).expanduser(), os.R_OK)
    if not is_file or _format(path := existing(data), options) != "table":
        yield read(data, options)
        return
    options, done = replace(options, notes=[]), 0
    for frame in tables.frames(path, options):
        domain = tables.from_frame(path, frame, options)
        settle_missing_classes(domain, options)
        domain.first_row, done = done, done + len(domain)
        options.fields = [tables.with_date_order(domain, x, options) for x in options.fields]
        yield domain


def _read(data: Any, options: ReadOptions) -> Domain:
    if not isinstance(data, str | os.PathLike):
        return read_object(data, options)
    if str(data).startswith("demo:"):
        return read_demo(str(data))
    path = existing(data)
    try:
        match _format(path, options):
            case "folder":
                return read_folder(path, options)
            case "image":
                return Domain(str(path), ImageRows([str(path)], options.image_shape), [path.name])
            case "arrays":
                return arrays.read_array(path, options)
            case "list":
                return read_list(path, options)
            case "libsvm":
                found = sparse.read_libsvm(path, read_text(path), options)
                return arrays.from_arrays(path, found, options)
            case "table":
                return tables.from_frame(path, tables.read_frame(path, options), options)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions."
        ) from error
    raise InputError(
        f"{path} is not a kind of file that can be read. Unpack an archive, or save an old "
        "workbook as .xlsx. Inputs are folders of images, and .txt, .csv, .tsv, .gz, .xlsx, "
        ".parquet, .libsvm, .npz, .npy, .pt and .mat files."
    )


def _format(path: Path, options: ReadOptions) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir():
        return "table" if sheets.is_parquet(path) else "folder"
    if is_image_name(path.name):
        return "image"
    if path.suffix.lower() in arrays.SUFFIXES or suffix in sparse.SUFFIXES:
        return "libsvm" if suffix in sparse.SUFFIXES else "arrays"
    if suffix in _LISTS:
        start = read_text(path, options.encoding, most=2**20)
        return "list" if is_list(start) else "libsvm" if sparse.is_libsvm(start) else "table"
    return "table" if suffix in _TABLES else None


def preset(data: Any, options: ReadOptions) -> str | None:
    """The shipped config that suits some data, from a quick look."""
    options = replace(options, is_source=False, side="source", notes=[])
    if options.text_column:
        return "texts"
    if not isinstance(data, str | os.PathLike):
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            rows = read_object(data, options).rows
        named = rows.kind in ("texts", "signals")
        return rows.kind if named else {1: "features", 3: "images"}.get(len(rows.shape))
    path = Path(data).expanduser()
    match _format(path, options) if path.is_file() or path.is_dir() else None:
        case "arrays":
            if arrays.are_images(features := arrays.load_arrays(path, options)["features"]):
                return "images"
            shape = features.shape
            return "signals" if len(shape) == 3 and min(shape[1:]) > 1 else "features"
        case "libsvm":
            return "features"
        case "table":
            return tables.preset(path, options)
    return "images"


def form_of(source: Domain, task: Task) -> Schema:
    """What another domain has to match."""
    learnt = {
        name: getattr(source, name)
        for name in ("columns", "fields", "unused", "first_label", "folders")
    }
    return Schema(task, source.rows.kind, source.rows.shape, [], **learnt)


def infer_schema(source: Domain, task: Task) -> Schema:
    check_labelled(source)
    assert source.labels is not None
    schema = form_of(source, task)
    if not task.is_classification:
        count = source.labels.shape[1]
        schema.outputs = source.label_names or [str(number) for number in range(count)]
    else:
        schema.outputs = class_names(source)
        schema.counts = list(map(Counter(source.labels).__getitem__, schema.outputs))
    return schema


def check_labelled(source: Domain) -> None:
    if source.labels is None:
        raise InputError(
            f"No labels were found in {source.name}, and a source needs them. Give a folder with "
            f"one subfolder per class, a file with 'labels', or {setting('label_column')}."
        )
    if source.labels.dtype == object and None in source.labels:
        row = source.item(list(source.labels).index(None))
        raise InputError(f"{source.name}, row {row} has no label. Fill it in, or remove the row.")


def check_suits(domain: Domain, schema: Schema, image_size: int | None = None) -> None:
    """Refuse inputs of another kind or width than the model takes."""
    rows = domain.rows
    if image_size and schema.kind == "images" and image_size != schema.shape[-1]:
        raise InputError(
            f"image_size is {image_size}, but the model or the source has images of size "
            f"{schema.shape[-1]}. Leave image_size out."
        )
    if rows.kind == "images" and schema.kind == "tensors":
        raise InputError(
            f"{domain.name} holds images, but the source is a dataset of tensors, whose "
            "preprocessing is unknown. Pass tensors that are prepared in the same way."
        )
    alike = len(rows.shape) == len(schema.shape) and (rows.kind == "texts") == (
        schema.kind == "texts"
    )
    if alike and rows.shape[:1] == schema.shape[:1]:
        return

    def words(kind: str, shape: list[int]) -> str:
        if kind == "texts":
            return kind
        return f"vectors of width {shape[0]}" if len(shape) == 1 else f"{kind} of shape {shape}"

    hint = ", or set channels_last" * (
        schema.kind == "signals" and rows.shape[-1] == schema.shape[0]
    )
    raise InputError(
        f"{domain.name} holds {words(rows.kind, rows.shape)}, but the source has "
        f"{words(schema.kind, schema.shape)}. Prepare both domains in the same way{hint}."
    )


def existing(data: str | os.PathLike[str]) -> Path:
    path = Path(data).expanduser()
    if "://" in str(data):
        raise InputError(f"{data} is a URL, and data is read from local files. Copy it here.")
    if not str(data) or not os.path.exists(path):
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        lists = " Several sources go as [A,B], and a run has one target." * ("," in str(data))
        hint = suggestion(path.name, siblings[:1000])
        raise InputError(f"'{data}' does not exist{hint}. Check the path.{lists}")
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save the data to a file first.")
    return path
