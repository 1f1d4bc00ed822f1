"""Turning an array of features, from a file or from Python, into a ``Domain``.

*Features* here are the user's inputs, as in scikit-learn. The array's shape and type decide what it
holds: images, signals (rows, channels, time), or vectors. A dense matrix of vectors is treated like
a table, unless it is for the user's own backbone. For speed it goes through the reader of tables
(``tables.from_frame``) only where that would change something, as when it has missing cells.

The same code reads a new *source*, the labelled data that decides how columns become numbers
(``options.learns_encoding``), and later data, which has to match a model. ``options.width`` is then
the width of the model's vectors. ``options.fields`` hold the recipe for each column if the model's
source went through the reader of tables, and are otherwise empty.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import positional_names
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers import fields, id_columns, signals, tables
from ckb_lightning.readers.array_labels import add_labels
from ckb_lightning.readers.domain import ArrayRows, Domain
from ckb_lightning.readers.feature_files import FeatureArrays
from ckb_lightning.readers.images import ByteImageRows
from ckb_lightning.readers.numbers import NUMERIC_KINDS, is_missing_code
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.sparse import SparseMatrix, SparseRows, validate_sparse

#: Bytes with three axes are grey images if both sides have at least this many pixels, and else
#: signals.
_MIN_SIDE_WITH_THREE_AXES = 16
#: Bytes with four axes are images if both sides have at least this many pixels, which pooled
#: feature maps of the shape (rows, width, 1, 1) do not.
_MIN_SIDE_WITH_FOUR_AXES = 2
#: Values are checked this many rows at a time, so that a mapped file is never copied whole.
_ROWS_PER_BLOCK = 4096


def from_arrays(path: Path, arrays: FeatureArrays, options: ReadOptions) -> Domain:
    """Check features, dense or sparse, and return them as a domain with any labels.

    Args:
        path: The file that held the arrays, or a name for them in messages.
        arrays: The features, and any labels and class names. If there are no labels,
            ``options.label_columns`` may number the columns of a matrix that hold them.
        options: How to read them.

    Raises:
        InputError: If the features have an unusable shape, type or value, or if the labels do not
            fit them.
    """
    features = arrays.features
    labels = arrays.labels
    # ``options.tensors`` says that the model is not one of resized images. Bytes with three axes
    # are then signals, however long their sides are. Bytes with four axes are still images.
    keeps_as_signals = options.tensors and features.ndim == 3

    if are_images(features) and not keeps_as_signals:
        # The images are resized to ``image_shape`` as they are fetched.
        domain = Domain(str(path), ByteImageRows(features, options.image_shape))
    else:
        features = _validate_features(path, features, options)
        if labels is None and _has_label_columns(features, options):
            features, labels = _split_off_labels(path, features, options)
        domain = _unlabelled_domain(path, features, options)

    if labels is not None:
        # This checks the labels, and stores them in the domain.
        add_labels(domain, labels, arrays.classes, options)
    return domain


def are_images(features: np.ndarray | Tensor | SparseMatrix) -> bool:
    """Return whether an array holds images: it has bytes, and two axes long enough to be sides."""
    # The type is compared by its name, which covers both NumPy's "uint8" and "torch.uint8".
    if features.ndim not in (3, 4) or not str(features.dtype).endswith("uint8"):
        return False

    # The channels may come first or last, so the two longest axes are taken for the sides.
    shorter_side = sorted(features.shape[1:])[-2]
    if features.ndim == 3:
        return shorter_side >= _MIN_SIDE_WITH_THREE_AXES
    return shorter_side >= _MIN_SIDE_WITH_FOUR_AXES


def matrix_as_frame(path: Path, matrix: np.ndarray, options: ReadOptions) -> pd.DataFrame:
    """Return a matrix as a table, with the names that the model knows its columns by.

    Raises:
        InputError: If there is a model, and the matrix has another width than its source.
    """
    width = matrix.shape[1]
    if options.learns_encoding:
        return pd.DataFrame(matrix, columns=positional_names(width))

    names = _expected_columns(options)
    if width != len(names):
        raise InputError(
            f"{path} has {width} columns, and the source has {len(names)}. "
            "Pass a DataFrame, so that they can be matched by name."
        )
    return pd.DataFrame(matrix, columns=names)


def _expected_columns(options: ReadOptions) -> list[str]:
    """Return the names of the columns that a matrix must have for a model of a table, in order.

    If the source was an array too, its columns were named "column 0" and so on, and the result
    includes those that were dropped from it (``options.unused``). If it had names of its own, the
    result has only the columns that the model uses.
    """
    used = [field.name for field in options.fields]
    by_position = positional_names(len(used) + len(options.unused))
    source_was_array = set(by_position) == {*used, *options.unused}
    if source_was_array:
        return by_position
    return used


# The shape of the features


def _validate_features(
    path: Path, features: np.ndarray | SparseMatrix, options: ReadOptions
) -> np.ndarray | SparseMatrix:
    """Return the features as vectors (rows, width), or as signals (rows, channels, time)."""
    if not isinstance(features, np.ndarray):
        return validate_sparse(path, features)  # The result is in CSR form.

    if features.ndim == 3 and options.channels_last:
        features = features.transpose(0, 2, 1)
    features = _flatten_vectors(features, options)

    is_numeric = features.dtype.kind in NUMERIC_KINDS
    if features.ndim not in (2, 3) or not features.size or not is_numeric:
        raise InputError(
            f"{path} has features of shape {features.shape} and type {features.dtype}. Save "
            "numbers of shape (samples, width) or (samples, channels, time), or images as uint8, "
            "with at least one sample."
        )
    if features.ndim == 2:
        return features

    _check_axis_order(path, features, options)
    # This interpolates lost readings, and repeats short signals to the source's length.
    return signals.complete_signals(path, features, options)


def _flatten_vectors(features: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return the features as (rows, width) if each row has at most one axis longer than 1.

    Pooled feature maps (rows, width, 1, 1) are an example. Signals with one channel are another,
    but they keep their shape unless the model takes vectors (``options.vectors``). Any other array
    is returned as it is, for the caller to check.
    """
    if not features.ndim or not features.size:
        return features
    longest_axis = max(features.shape[1:], default=1)
    has_several_long_axes = features[0].size != longest_axis
    if has_several_long_axes:
        return features

    is_one_channel = features.ndim == 3 and features.shape[2] > 1
    if is_one_channel:
        if not options.vectors:
            return features
        options.notes.append("one channel is read as a vector (see the signals config)")
    return features.reshape(len(features), -1)


def _check_axis_order(path: Path, features: np.ndarray, options: ReadOptions) -> None:
    """Refuse a source with more channels than steps, unless the user has set ``channels_last``."""
    _, n_channels, n_steps = features.shape
    if n_channels > n_steps and options.channels_last is None and options.is_source:
        raise InputError(
            f"{path} has the shape {features.shape}, with more channels than steps. If it is "
            f"(rows, time, channels), add {setting('channels_last', True)}, and if not, false. "
            "Grey images need an axis for their one channel."
        )


# Labels among the columns


def _has_label_columns(features: np.ndarray | SparseMatrix, options: ReadOptions) -> bool:
    """Return whether the labels are to be taken from the columns of a matrix.

    A model remembers its source's label columns, but later data may come without them. So where
    the model's width is known, the matrix must be wider by just those columns.
    """
    if not options.label_columns or features.ndim != 2:
        return False

    input_width = options.width
    if options.fields:
        input_width = len(_expected_columns(options))
    if input_width is None:
        return True
    return features.shape[1] == input_width + len(options.label_columns)


def _split_off_labels(
    path: Path, matrix: np.ndarray | SparseMatrix, options: ReadOptions
) -> tuple[np.ndarray | SparseMatrix, np.ndarray]:
    """Split a matrix into its inputs and its labels, by the positions in ``label_columns``."""
    width = matrix.shape[1]
    try:
        label_indices = [int(column) for column in options.label_columns]
        input_indices = np.delete(np.arange(width), label_indices)
        labels = matrix[:, label_indices]
        if not isinstance(labels, np.ndarray):
            labels = labels.toarray()
        return matrix[:, input_indices], labels
    except (ValueError, IndexError) as error:
        raise InputError(
            f"{path} has {width} unnamed columns and no 'labels' entry. Give "
            f"{setting('label_column')} as a number from 0, or -1 for the last."
        ) from error


# The values of the features


def _unlabelled_domain(
    path: Path, features: np.ndarray | SparseMatrix, options: ReadOptions
) -> Domain:
    """Return vectors or signals as a domain. A matrix's missing cells are filled, or refused."""
    if not isinstance(features, np.ndarray):
        return Domain(str(path), SparseRows(features))

    is_matrix = features.ndim == 2
    if is_matrix and _needs_table_reader(features, options):
        frame = matrix_as_frame(path, features, options)
        # Any labels were split off already, so the reader must not look for a column of them.
        return tables.from_frame(path, frame, replace(options, labels_elsewhere=True))

    # ``options.fills`` has a value near the source's median for each column. It is empty if there
    # is no model yet, or if the user's own backbone takes arrays as they are. ``_check_finite``
    # then refuses any NaN in a matrix.
    missing_cells: dict[str, np.ndarray] = {}
    if is_matrix and len(options.fills) == features.shape[1]:
        features, missing_cells = _fill_missing_cells(features, options)
    _check_finite(path, features)
    return Domain(str(path), ArrayRows(features), missing_cells=missing_cells)


def _needs_table_reader(matrix: np.ndarray, options: ReadOptions) -> bool:
    """Return whether a matrix must go through the reader of tables, as that would change it.

    Later data does if the model's source did. A new source does if it has missing cells, a column
    too far from zero for float32, or a column that counts its rows, or if a setting excludes
    columns or declares them categorical. A new source for the user's own backbone never does.
    """
    if not options.learns_encoding:
        return bool(options.fields)
    if options.raw_arrays:  # The user's own backbone takes the numbers as they are.
        return False

    # ``needs_offset`` subtracts these, which could overflow in the matrix's own type.
    lowest = matrix.min(0).astype(float)  # It is NaN for a column with a missing cell.
    highest = matrix.max(0).astype(float)
    if np.isnan(lowest).any() or fields.needs_offset(lowest, highest).any():
        return True
    if id_columns.has_id_column(matrix):
        return True
    if options.missing_values and is_missing_code(matrix, options.missing_values).any():
        return True
    return bool(options.exclude_columns or options.categorical_columns)


def _fill_missing_cells(
    matrix: np.ndarray, options: ReadOptions
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Put the source's medians, ``options.fills``, in place of NaN and of codes such as -999.

    The codes are the numbers among the user's ``missing_values``.

    Returns:
        The filled matrix, and for each column that had missing cells a mask (rows,) of them.
    """
    # The minimum is NaN if any cell is, and finding it needs no mask of the whole matrix.
    if not options.missing_values and not np.isnan(matrix.min()):
        return matrix, {}

    is_missing = np.isnan(matrix) | is_missing_code(matrix, options.missing_values)
    names = positional_names(matrix.shape[1])
    missing_cells = {}
    for name, column_mask in zip(names, is_missing.T, strict=True):
        if column_mask.any():
            missing_cells[name] = column_mask

    if missing_cells:
        options.notes.append(f"missing cells get the source's median: {short_list(missing_cells)}")
    return np.where(is_missing, options.fills, matrix), missing_cells


def _check_finite(path: Path, features: np.ndarray) -> None:
    """Refuse values that are NaN, infinite, or too large for float32. Signals may hold NaN."""
    for start in range(0, len(features), _ROWS_PER_BLOCK):
        block = features[start : start + _ROWS_PER_BLOCK]
        block = block.reshape(len(block), -1)
        # A value that is too large for float32 becomes infinite in the cast, and so is found too.
        with np.errstate(over="ignore"):
            is_invalid = ~np.isfinite(block.astype(np.float32))
        if features.ndim == 3:  # A signal that is shorter than the array is padded with NaN.
            is_invalid &= ~np.isnan(block)

        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            raise InputError(
                f"{path} holds {block[row, column]} at row {start + row}, column {column} "
                "(counting from 0). Replace NaN, infinite and huge values, or remove their rows. "
                "Signals that are filled up with NaN need an axis for their channels."
            )
