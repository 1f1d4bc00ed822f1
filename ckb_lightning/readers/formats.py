"""The way in to the readers: recognising the kind of an input, and handing it to its reader.

``read`` turns a path or a Python object into a ``Domain``, which holds one data set's inputs and
raw labels. The data set is the labelled *source*, or later data such as the *target* to predict.
``choose_config`` takes a quick look at a source, to choose among the *shipped configs*: the files
of default settings that come with the package, one for each kind of input.
"""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pandas as pd

from ckb_lightning.core.errors import InputError, InputWarning
from ckb_lightning.core.phrases import did_you_mean
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import feature_files, leaks, libsvm, sheets, tables
from ckb_lightning.readers.arrays import are_images, from_arrays
from ckb_lightning.readers.digits import read_demo
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.folders import read_folder
from ckb_lightning.readers.id_columns import check_no_measurement_is_lost
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.labels import unlabel_missing_classes
from ckb_lightning.readers.lists import is_image_list, read_image_list
from ckb_lightning.readers.one_table import UnlabelledRows
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.python_objects import read_object
from ckb_lightning.readers.table_configs import config_for_table
from ckb_lightning.readers.text_files import read_text

#: What a path may hold. A "folder" holds images, and a "list" is a text file of their paths.
#: "arrays" is a feature file, such as a ``.npz``.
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
            object such as an array, a DataFrame, a pair ``(inputs, labels)``, a dataset, or the
            ``UnlabelledRows`` of a table.
        options: How to read it. They are not changed.

    Returns:
        The inputs with any labels, and with notes on whatever was inferred.

    Raises:
        InputError: If the data cannot be read, or if a column of a new source gives its label away.
    """
    options = replace(options, notes=[])  # The readers add their notes to this new list.
    if isinstance(data, UnlabelledRows):
        options = replace(options, part="unlabelled", side="source")  # Messages name the table so.
        data = data.table
    domain = _read_by_format(data, options)
    # ``finds_bands`` is set for a new model, which takes its number of channels from the first
    # readable image file. That is 3 for a grey or RGB image, and else the image's number of bands.
    if isinstance(domain.rows, ImageRows) and options.finds_bands:
        domain.rows.shape[0] = domain.rows.count_channels()

    if options.filter_column and domain.row_numbers is None:
        raise InputError(
            f"{setting('filter_column')} names a column, and {domain.name} is no table. Leave "
            "it out."
        )

    # Class labels among the user's ``missing_values`` become None. Without that setting, a source
    # is refused if its label -1 could mean either a class or no label.
    unlabel_missing_classes(domain, options)
    if options.is_source:
        _check_row_attributes_were_read(domain, options)
    is_new_source = options.is_source and options.learns_encoding  # There is no model yet.
    if is_new_source:
        leaks.check_leaks(domain, options)
        check_no_measurement_is_lost(domain)
    domain.notes = list(dict.fromkeys(options.notes))  # Each note once, in order.
    return domain


def read_pieces(data: object, options: ReadOptions) -> Iterator[Domain]:
    """Read a table's file a piece at a time, so that memory does not grow with its rows.

    Args:
        data: Anything that ``read`` takes. Only delimited text and Parquet come in several pieces.
            A long table of signals does not, as the rows of a recording may lie anywhere in it.
            Nor does a table of which only some rows are kept.
        options: How to read it, from ``ReadOptions.for_model``. Their ``fields`` say how each of a
            model's columns becomes numbers, so that all the pieces are encoded alike.

    Yields:
        Each piece as a domain, whose ``first_row`` says where it lies in the file.
    """
    path = _table_path(data, options)
    if path is None or options.is_long_table or options.filter_column:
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


def is_table(data: object, options: ReadOptions) -> bool:
    """Return whether the data is a DataFrame or a table's path. Any fault is left to ``read``."""
    if not isinstance(data, str | os.PathLike):
        return isinstance(data, pd.DataFrame)

    path = Path(data).expanduser()
    try:
        if not path.is_file() and not path.is_dir():
            return path.suffix.lower() in _TABLE_SUFFIXES
        return _detect_format(path, options) == "table"
    except (InputError, OSError):
        return False


def is_libsvm_file(data: object, options: ReadOptions) -> bool:
    """Return whether the data is the path of a libsvm file. Any fault is left to ``read``."""
    if not isinstance(data, str | os.PathLike):
        return False

    path = Path(data).expanduser()
    try:
        return path.is_file() and _detect_format(path, options) == "libsvm"
    except (InputError, OSError):
        return False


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
                arrays = libsvm.parse_libsvm(path, read_text(path, options.encoding), options)
                return from_arrays(path, arrays, options)
            case "table":
                return tables.from_frame(path, tables.read_frame(path, options), options)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions."
        ) from error

    # No case matched, as the format is None.
    raise InputError(
        f"{path} is not a kind of file that can be read. Unpack an archive, or save an old "
        "workbook as .xlsx. Inputs are folders of images, and .txt, .csv, .tsv, .gz, .xlsx, "
        ".parquet, .libsvm, .npz, .npy, .pt and .mat files."
    )


def _check_row_attributes_were_read(source: Domain, options: ReadOptions) -> None:
    """Refuse a column of groups, weights or recordings for a source that has no named columns."""
    # A model of signals remembers the columns of a long table, and may learn from arrays too.
    if options.is_long_table and not source.reading and not options.steps:
        raise InputError(
            f"{setting('series_column')} and {setting('time_column')} name columns, and "
            f"{source.name} is no table. Leave them out."
        )
    for setting_name, values in [
        ("group_column", source.groups),
        ("weight_column", source.weights),
    ]:
        if getattr(options, setting_name) and values is None:
            raise InputError(
                f"{setting(setting_name)} names a column, and {source.name} is no table. Give a "
                "table, which may hold images' paths. For arrays, the estimators take groups and "
                "sample_weight."
            )


def _table_path(data: object, options: ReadOptions) -> Path | None:
    """Return the path if the data is a readable table, and else None, to leave it to ``read``."""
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
        "images", "signals", "texts", or "features" for tables and other vectors. It is None for
        tensors of an unusual shape.
    """
    # ``is_source=False`` keeps missing labels from being an error yet. ``side`` still takes the
    # source's arrays from a feature file that holds both a source and a target.
    options = replace(options, is_source=False, side="source", notes=[])
    if options.is_long_table:
        return "signals"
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
            return config_for_table(path, options)
    return "images"  # A folder, an image or a list, or a format that ``read`` refuses.


def _config_for_object(data: object, options: ReadOptions) -> str | None:
    """Read an object from Python, and choose by the kind or the shape of one of its rows."""
    # Any warnings are given when the data is read for the fit.
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        rows = read_object(data, options).rows

    if rows.kind in ("texts", "signals"):
        return rows.kind
    if rows.are_vectors:
        return "features"
    if len(rows.shape) == 3:  # (channels, height, width)
        return "images"
    return None


def _config_for_feature_file(path: Path, options: ReadOptions) -> str:
    features = feature_files.load_feature_file(path, options).features
    if are_images(features):  # Only an array of uint8 can be.
        return "images"
    # With only one channel or one step, the rows are read as vectors.
    if features.ndim == 3 and min(features.shape[1:]) > 1:
        return "signals"
    return "features"
