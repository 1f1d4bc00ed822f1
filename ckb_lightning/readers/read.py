"""Recognising the kind of an input, and checking that it suits a model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ckb_lightning.errors import InputError, suggestion
from ckb_lightning.readers import arrays, wild
from ckb_lightning.readers.datasets import read_dataset
from ckb_lightning.readers.digits import read_demo
from ckb_lightning.readers.domain import ArrayRows, Domain, ReadOptions
from ckb_lightning.readers.folders import read_folder
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.labels import class_names
from ckb_lightning.readers.lists import is_list, read_list
from ckb_lightning.readers.tables import image_column, read_frame, read_table
from ckb_lightning.readers.text import read_text
from ckb_lightning.schema import Schema

_LISTS = (".txt", ".lst", ".list", "")
_TABLES = (".csv", ".tsv", ".tab", ".parquet", ".pq", *_LISTS)


def read(data: Any, options: ReadOptions) -> Domain:
    """Open a path of any supported kind, or a map-style dataset."""
    if not isinstance(data, str | os.PathLike):
        return read_dataset(data, options)
    if str(data).startswith("demo:"):
        return read_demo(str(data))
    path = existing(data)
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            return read_folder(path, options)
        if is_image_name(path.name):
            return Domain(str(path), ImageRows([str(path)], options.image_shape), [path.name])
        if suffix in arrays.SUFFIXES:
            return arrays.read_array(path, options)
        if suffix in _LISTS and is_list(read_text(path)):
            return read_list(path, options)
        if suffix in _TABLES:
            return read_table(path, options)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions."
        ) from error
    raise InputError(
        f"{path} is not a kind of file that can be read. Unpack an archive, or save a workbook "
        "as CSV. Inputs are folders of images, and .txt, .csv, .tsv, .parquet, .npz, .npy, .pt "
        "and .mat files."
    )


def holds_vectors(data: Any, options: ReadOptions) -> bool:
    """A quick look at whether a path or a dataset gives vectors and not images."""
    if not isinstance(data, str | os.PathLike):
        return len(read_dataset(data, replace(options, is_source=False)).rows.shape) == 1
    path = Path(data).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file() or suffix not in _TABLES:
        return path.is_file() and suffix in arrays.SUFFIXES
    if suffix in _LISTS and is_list(read_text(path)):
        return False
    return image_column(read_frame(path, options, rows=50), options) is None


def options_for(schema: Schema, options: ReadOptions) -> ReadOptions:
    """The options for reading more data in the form that ``schema`` describes."""
    return replace(
        options,
        is_source=False,
        regression=schema.task == "regression",
        image_shape=schema.shape if schema.kind == "images" else options.image_shape,
        columns=schema.columns,
        width=schema.shape[0] if len(schema.shape) == 1 else None,
    )


def infer_schema(source: Domain, regression: bool) -> Schema:
    check_labelled(source)
    assert source.labels is not None
    rows = source.rows
    schema = Schema("regression" if regression else "classification", rows.kind, rows.shape, [])
    if regression:
        count = source.labels.shape[1]
        schema.outputs = source.label_names or [str(number) for number in range(count)]
        schema.label_mean, schema.label_std = _moments(source.labels)
    else:
        schema.outputs = class_names(source)
    left_out = list(wild.wild_rows(source, is_source=True))
    if source.columns and isinstance(rows, ArrayRows):
        schema.columns = source.columns
        schema.mean, schema.std = _moments(np.delete(rows.array, left_out, 0))
    elif wild.in_memory_vectors(source):
        scale = float(np.sqrt(wild.sample(source, left_out).var(0, dtype=np.float64).mean()))
        # Batch norm undoes any scale at which its own epsilon and half precision do no harm.
        schema.scale = scale if 0 < scale < 0.25 or scale > 64 else 1.0
    return schema


def check_labelled(source: Domain) -> None:
    if source.labels is None:
        raise InputError(
            f"No labels were found in {source.name}, and a source needs them. Give a folder with "
            "one subfolder per class, a file with 'labels', or --data.label_column."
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
    if len(rows.shape) == len(schema.shape) and rows.shape[:1] == schema.shape[:1]:
        return

    def words(kind: str, shape: list[int]) -> str:
        return f"vectors of width {shape[0]}" if len(shape) == 1 else f"{kind} of shape {shape}"

    raise InputError(
        f"{domain.name} holds {words(rows.kind, rows.shape)}, but the source has "
        f"{words(schema.kind, schema.shape)}. Prepare both domains in the same way."
    )


def existing(data: str | os.PathLike[str]) -> Path:
    path = Path(data).expanduser()
    if "://" in str(data):
        raise InputError(f"{data} is a URL, and data is read from local files. Copy it here.")
    if not str(data) or not os.path.exists(path):
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise InputError(
            f"'{data}' does not exist{suggestion(path.name, siblings[:1000])}. Check the path."
        )
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save the data to a file first.")
    return path


def _moments(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Each column's mean and deviation. A constant column keeps its scale."""
    constant = values.min(0) == values.max(0)
    return values.mean(0).tolist(), np.where(constant, 1, values.std(0)).tolist()
