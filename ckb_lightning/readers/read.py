"""Recognising the kind of an input, and checking that it suits a model."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ckb_lightning.errors import InputError, InputWarning, suggestion
from ckb_lightning.readers import arrays, sheets, sparse, tables, wild
from ckb_lightning.readers.digits import read_demo
from ckb_lightning.readers.domain import Domain, ReadOptions
from ckb_lightning.readers.fields import unscaled
from ckb_lightning.readers.folders import read_folder
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.labels import class_names, settle_missing_classes
from ckb_lightning.readers.lists import is_list, read_list
from ckb_lightning.readers.objects import read_object
from ckb_lightning.readers.text import read_text
from ckb_lightning.robust import compressed, knees
from ckb_lightning.schema import Schema, Task

#: A column beside a text is scaled up by 1 plus this many times its correlation with the label.
_BOOST = 8
_LISTS = (".txt", ".lst", ".list", ".dat", ".data", "")
_TABLES = (".csv", ".tsv", ".tab", *sheets.PARQUET, *sheets.WORKBOOKS, *_LISTS)


def read(data: Any, options: ReadOptions) -> Domain:
    """Open a path of any supported kind, or data from Python."""
    options = replace(options, notes=[])
    domain = _read(data, options)
    if isinstance(domain.rows, ImageRows) and options.finds_bands:
        domain.rows.shape[0] = domain.rows.bands()
    settle_missing_classes(domain, options)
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
        options.fields = [tables.with_date_order(domain, x, options) for x in options.fields]
        domain.first_row, done = done, done + len(domain)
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


def options_for(schema: Schema, options: ReadOptions) -> ReadOptions:
    """The options for reading more data in the form that ``schema`` describes."""
    vectors = len(schema.shape) == 1 and schema.kind != "texts"
    return replace(
        options,
        is_source=False,
        finds_bands=False,
        regression=schema.task == "regression",
        image_shape=schema.shape if schema.kind == "images" else options.image_shape,
        width=schema.shape[0] if vectors else None,
        vectors=vectors,
        tensors=schema.kind != "images",
        steps=schema.shape[1] if schema.kind == "signals" else 0,
        signal_mean=schema.mean,
        fields=schema.fields,
        unused=schema.unused,
        folders=schema.folders,
        first_label=schema.first_label if options.first_label is None else options.first_label,
    )


def form_of(source: Domain, task: Task) -> Schema:
    """What another domain has to match."""
    learnt = {
        name: getattr(source, name)
        for name in ("columns", "fields", "unused", "first_label", "folders")
    }
    return Schema(task, source.rows.kind, source.rows.shape, [], **learnt)


def infer_schema(source: Domain, regression: bool) -> Schema:
    check_labelled(source)
    assert source.labels is not None
    schema = form_of(source, "regression" if regression else "classification")
    if regression:
        count = source.labels.shape[1]
        schema.outputs = source.label_names or [str(number) for number in range(count)]
    else:
        schema.outputs = class_names(source)
        schema.counts = list(map(Counter(source.labels).__getitem__, schema.outputs))
    return schema


def learn_scaling(schema: Schema, source: Domain, held_out: np.ndarray) -> None:
    """From the source's rows that are neither held out nor wild."""
    rows, kept = source.rows, np.delete(np.arange(len(source)), held_out)
    if schema.task == "regression":
        schema.label_mean, schema.label_std = _moments(source.labels[kept])  # type: ignore[index]
    if source.columns:
        knee = knees(rows.numbers()[kept[:: len(kept) // 20_000 + 1]])
        schema.knees = knee.tolist() if knee.any() else []
    left_out = list(wild.wild_rows(source, schema, is_source=True))
    if source.columns:
        tame = rows.numbers()[kept[~np.isin(kept, left_out)]]
        schema.mean, spreads = _moments(compressed(tame, knee))
        scales = np.where(unscaled(source.fields), 1, spreads)
        if rows.kind == "texts":  # A telling column must not drown among hundreds from the text.
            labels = source.labels[kept[~np.isin(kept, left_out)]]  # type: ignore[index]
            scales = scales / (1 + _BOOST * _relevance(compressed(tame, knee), labels))
        schema.std = scales.tolist()
    elif rows.kind == "signals":
        values = rows.take(kept[:: -(-len(kept) // 2000)]).transpose(1, 2)
        schema.mean, schema.std = _moments(values.flatten(0, 1).numpy())
    elif wild.in_memory_vectors(source):
        scale = float(np.sqrt(wild.sample(source, left_out).var(0, dtype=np.float64).mean()))
        # Batch norm undoes any scale at which its own epsilon and half precision do no harm.
        schema.scale = scale if 0 < scale < 0.25 or scale > 64 else 1.0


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


def _relevance(columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each column's strongest correlation with a class or a value, less what chance gives."""
    outputs = pd.get_dummies(labels).to_numpy(float) if labels.dtype == object else labels
    first, second = ((x - x.mean(0)) / np.maximum(x.std(0), 1e-12) for x in (columns, outputs))
    return np.maximum(np.abs(first.T @ second).max(1) / len(labels) - 3 / len(labels) ** 0.5, 0)


def _moments(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Each column's mean and deviation. One that is constant, but for rounding, keeps its scale."""
    mean, low, high = values.mean(0, dtype=float), values.min(0), values.max(0)
    spread = values.std(0, dtype=float)
    for column in np.flatnonzero(high - low <= np.maximum(1e-6 * np.abs(mean), 1e-12)):
        if len(np.unique(values[:, column])) <= 4:
            spread[column] = 1
    return mean.tolist(), spread.tolist()
