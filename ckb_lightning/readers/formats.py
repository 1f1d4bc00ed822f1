"""The way in to the readers: recognising the kind of an input, and checking that it suits a model.

``read`` turns a path or a Python object into a ``Domain``, which holds one data set's inputs and
raw labels. A ``Schema`` describes a model's inputs and outputs. It is learnt from the source, and
all other data is checked against it.
"""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ckb_lightning.core.errors import InputError, InputWarning
from ckb_lightning.core.phrases import did_you_mean
from ckb_lightning.core.schema import InputKind, Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task
from ckb_lightning.readers import feature_files, libsvm, sheets, suspect_columns, tables
from ckb_lightning.readers.arrays import are_images, from_arrays
from ckb_lightning.readers.digits import read_demo
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.folders import read_folder
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.labels import class_names, unlabel_missing_classes
from ckb_lightning.readers.lists import is_image_list, read_image_list
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.python_objects import read_object
from ckb_lightning.readers.text_files import read_text

#: What a path may hold. A "folder" and a "list" are of images, and "arrays" is a feature file.
FileFormat = Literal["folder", "image", "arrays", "list", "libsvm", "table"]

#: The suffixes of files that are always tables.
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *sheets.PARQUET_SUFFIXES, *sheets.WORKBOOK_SUFFIXES)
#: The suffixes of text files whose content says whether they are a list, libsvm's or a table.
_AMBIGUOUS_SUFFIXES = (".txt", ".lst", ".list", ".dat", ".data", "")
#: This many bytes of such a file are read to tell which it is.
_SNIFFED_BYTES = 2**20
#: A mistyped path is compared with at most this many names in its folder, to suggest one.
_MAX_SUGGESTION_CANDIDATES = 1000


# Reading


def read(data: object, options: ReadOptions) -> Domain:
    """Read a path of any supported kind, or data from Python.

    Args:
        data: The path of a file or a folder, the name of a demo set such as "demo:mnist", or an
            object such as an array, a DataFrame, a pair ``(inputs, labels)`` or a dataset.
        options: How to read it. They are not changed.

    Returns:
        The inputs with any labels, and with notes on whatever was inferred.

    Raises:
        InputError: If the data cannot be read, or if a column of a new source gives its label away.
    """
    options = replace(options, notes=[])
    domain = _read_by_format(data, options)
    if isinstance(domain.rows, ImageRows) and options.finds_bands:
        domain.rows.shape[0] = domain.rows.count_channels()

    unlabel_missing_classes(domain, options)
    if options.is_source and options.learns_encoding:
        suspect_columns.check_leaks(domain, options)
    domain.notes = list(dict.fromkeys(options.notes))  # Each note once, in order.
    return domain


def read_pieces(data: object, options: ReadOptions) -> Iterator[Domain]:
    """Read a table's file a piece at a time, so that memory does not grow with its rows.

    Args:
        data: Anything that ``read`` takes. All but a table's file comes as one piece.
        options: How to read it, with the encoding of a model's columns.

    Yields:
        Each piece as a domain, whose ``first_row`` says where it lies in the file.
    """
    path = _table_path(data, options)
    if path is None:
        yield read(data, options)
        return

    options = replace(options, notes=[])
    n_rows_read = 0
    for frame in tables.read_frame_pieces(path, options):
        piece = tables.from_frame(path, frame, options)
        unlabel_missing_classes(piece, options)
        piece.first_row = n_rows_read
        n_rows_read += len(piece)
        # If this piece proves whether days or months come first, the later ones follow it.
        options.fields = [tables.with_date_order(piece, field, options) for field in options.fields]
        yield piece


def existing_path(data: str | os.PathLike[str]) -> Path:
    """Return the path of a local file or folder, with any ``~`` expanded.

    Raises:
        InputError: If it is a URL, a pipe or a device, or if it does not exist.
    """
    path = Path(data).expanduser()
    if "://" in str(data):
        raise InputError(f"{data} is a URL, and data is read from local files. Copy it here.")

    if not str(data) or not os.path.exists(path):
        siblings = []
        if os.path.isdir(path.parent):
            siblings = os.listdir(path.parent)
        hint = did_you_mean(path.name, siblings[:_MAX_SUGGESTION_CANDIDATES])
        message = f"'{data}' does not exist{hint}. Check the path."
        if "," in str(data):
            message += " Several sources go as [A,B], and a run has one target."
        raise InputError(message)

    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save the data to a file first.")
    return path


def _read_by_format(data: object, options: ReadOptions) -> Domain:
    """Hand the data to the reader of its kind."""
    if not isinstance(data, str | os.PathLike):
        return read_object(data, options)
    if str(data).startswith("demo:"):
        return read_demo(str(data))

    path = existing_path(data)
    try:
        match _detect_format(path, options):
            case "folder":
                return read_folder(path, options)
            case "image":
                rows = ImageRows([str(path)], options.image_shape)
                return Domain(str(path), rows, items=[path.name])
            case "arrays":
                arrays = feature_files.load_feature_file(path, options)
                return from_arrays(path, arrays, options)
            case "list":
                return read_image_list(path, options)
            case "libsvm":
                arrays = libsvm.parse_libsvm(path, read_text(path), options)
                return from_arrays(path, arrays, options)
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


def _table_path(data: object, options: ReadOptions) -> Path | None:
    """Return the data's path if it is that of a table that can be read, and else None."""
    if not isinstance(data, str | os.PathLike):
        return None
    if not os.access(Path(data).expanduser(), os.R_OK):
        return None
    path = existing_path(data)
    if _detect_format(path, options) != "table":
        return None
    return path


def _detect_format(path: Path, options: ReadOptions) -> FileFormat | None:
    """Return what an existing path holds, by its name or else its content. None is unsupported."""
    if path.is_dir():
        if sheets.is_parquet(path):  # The parts of one table.
            return "table"
        return "folder"
    if is_image_name(path.name):
        return "image"
    if path.suffix.lower() in feature_files.SUFFIXES:
        return "arrays"

    uncompressed_name = path.name.lower().removesuffix(".gz")
    suffix = Path(uncompressed_name).suffix
    if suffix in libsvm.SUFFIXES:
        return "libsvm"
    if suffix in _AMBIGUOUS_SUFFIXES:
        return _format_of_text(read_text(path, options.encoding, max_bytes=_SNIFFED_BYTES))
    if suffix in _TABLE_SUFFIXES:
        return "table"
    return None


def _format_of_text(start_of_file: str) -> FileFormat:
    if is_image_list(start_of_file):
        return "list"
    if libsvm.is_libsvm(start_of_file):
        return "libsvm"
    return "table"


# Choosing a config


def choose_config(data: object, options: ReadOptions) -> str | None:
    """Return the name of the shipped config that suits a source, from a quick look at it.

    Args:
        data: Anything that ``read`` takes. It need not have labels.
        options: How to read it. They are not changed.

    Returns:
        "images", "features", "signals" or "texts". It is None for tensors of an unusual shape.
    """
    # It is the source's side of the data, but its labels are not checked yet.
    options = replace(options, is_source=False, side="source", notes=[])
    if options.text_column:
        return "texts"
    if not isinstance(data, str | os.PathLike):
        return _config_for_object(data, options)

    path = Path(data).expanduser()
    if not path.is_file() and not path.is_dir():  # A demo set, or a mistake that ``read`` reports.
        return "images"
    match _detect_format(path, options):
        case "arrays":
            return _config_for_feature_file(path, options)
        case "libsvm":
            return "features"
        case "table":
            return tables.table_preset(path, options)
    return "images"


def _config_for_object(data: object, options: ReadOptions) -> str | None:
    # Any warnings are given when the data is read for the fit.
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        rows = read_object(data, options).rows

    if rows.kind in ("texts", "signals"):
        return rows.kind
    if len(rows.shape) == 1:
        return "features"
    if len(rows.shape) == 3:
        return "images"
    return None


def _config_for_feature_file(path: Path, options: ReadOptions) -> str:
    features = feature_files.load_feature_file(path, options).features
    if are_images(features):
        return "images"
    # With only one channel or one step, the rows are read as vectors.
    if features.ndim == 3 and min(features.shape[1:]) > 1:
        return "signals"
    return "features"


# Learning a schema from the source, and holding other data to it


def infer_schema(source: Domain, task: Task) -> Schema:
    """Return the schema of a model of this source: its inputs, and its classes or outputs.

    The scaling of the inputs is not yet in it.

    Raises:
        InputError: If any row of the source lacks its label.
    """
    check_labelled(source)
    assert source.labels is not None
    schema = input_schema(source, task)

    if task.is_classification:
        schema.outputs = class_names(source)
        rows_per_class = Counter(source.labels)
        schema.counts = [rows_per_class[name] for name in schema.outputs]
    else:
        n_outputs = source.labels.shape[1]
        schema.outputs = source.label_names or [str(index) for index in range(n_outputs)]
    return schema


def input_schema(source: Domain, task: Task) -> Schema:
    """Return a schema with no outputs, which says only how to read other data like this source."""
    return Schema(
        task,
        source.rows.kind,
        source.rows.shape,
        outputs=[],
        columns=source.columns,
        fields=source.fields,
        unused=source.unused,
        first_label=source.first_label,
        folders=source.folders,
    )


def check_labelled(source: Domain) -> None:
    """Raise an ``InputError`` if a source has no labels, or if one of its rows has no class."""
    if source.labels is None:
        raise InputError(
            f"No labels were found in {source.name}, and a source needs them. Give a folder with "
            f"one subfolder per class, a file with 'labels', or {setting('label_column')}."
        )
    if source.labels.dtype == object and None in source.labels:
        first_unlabelled = list(source.labels).index(None)
        raise InputError(
            f"{source.name}, row {source.item_name(first_unlabelled)} has no label. Fill it in, or "
            "remove the row."
        )


def check_matches_schema(domain: Domain, schema: Schema, image_size: int | None = None) -> None:
    """Refuse inputs of another kind or width than a model takes.

    Only the first axis of a row has to match: the width of vectors, or the number of channels.

    Args:
        domain: The data for the model.
        schema: What the model takes.
        image_size: The side that the user asked images to have, if any.

    Raises:
        InputError: If the inputs or ``image_size`` do not suit the model.
    """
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

    same_number_of_axes = len(rows.shape) == len(schema.shape)
    same_first_axis = rows.shape[:1] == schema.shape[:1]
    both_or_neither_are_texts = (rows.kind == "texts") == (schema.kind == "texts")
    if same_number_of_axes and same_first_axis and both_or_neither_are_texts:
        return

    remedy = "Prepare both domains in the same way"
    if schema.kind == "signals" and rows.shape[-1] == schema.shape[0]:
        remedy += ", or set channels_last"
    raise InputError(
        f"{domain.name} holds {_describe_inputs(rows.kind, rows.shape)}, but the source has "
        f"{_describe_inputs(schema.kind, schema.shape)}. {remedy}."
    )


def _describe_inputs(kind: InputKind, shape: list[int]) -> str:
    """Return a phrase for a message, such as "vectors of width 6"."""
    if kind == "texts":
        return kind
    if len(shape) == 1:
        return f"vectors of width {shape[0]}"
    return f"{kind} of shape {shape}"
