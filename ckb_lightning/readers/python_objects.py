"""Reading data that comes from Python, and not from a path.

The *inputs* may be an array, a tensor, a sparse matrix, a table in any of several forms, or a list
of image paths, texts or signals. They come alone or in a pair ``(inputs, labels)``. This module
tells those forms apart, and hands each to the reader that a file of the same data would get.

``options.fields`` describe the columns of a model's *source*, the labelled data that it learnt
from. They are empty while there is no model, and if its source was neither a table nor texts. A
model of vectors sets ``options.width``, and one of signals, or time series, sets ``options.steps``.
*Features* here are the user's inputs, and a *feature file* holds arrays, as a ``.npz`` file does.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Field
from ckb_lightning.readers import leaks
from ckb_lightning.readers.array_labels import add_labels
from ckb_lightning.readers.arrays import are_images, from_arrays, matrix_as_frame
from ckb_lightning.readers.column_kinds import are_image_paths
from ckb_lightning.readers.column_roles import split_inputs_and_labels
from ckb_lightning.readers.datasets import read_dataset
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.feature_files import FeatureArrays, side_being_read
from ckb_lightning.readers.images import ImageRows
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.sheets import plain_frame
from ckb_lightning.readers.signals import stack_signals
from ckb_lightning.readers.sparse import SparseMatrix
from ckb_lightning.readers.tables import from_frame
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.readers.unnamed_recordings import refuse_unnamed_recordings


def read_object(data: object, options: ReadOptions) -> Domain:
    """Return data from Python as a domain.

    Args:
        data: Inputs, or a pair ``(inputs, labels)``. Anything that has none of the known forms is
            taken to be a map-style dataset.
        options: How to read it.

    Raises:
        InputError: If the data has no usable form, or if the labels do not fit the inputs.
    """
    data = _in_standard_form(data, options)
    inputs, labels = _split_pair(data, options)
    has_labels = labels is not None
    # The readers take a file's path for their messages, so this name stands in for one.
    name = Path(f"the {side_being_read(options)} {type(inputs).__name__}")
    check_same_index(name, inputs, labels)

    if _are_signals(inputs, options):
        # The result is one array, in which short signals are padded with NaN.
        inputs = stack_signals(name, [as_array(signal) for signal in inputs], options)
        # ``vectors=False`` keeps ``from_arrays`` from reading a signal of one channel as a vector.
        # ``bool`` turns a ``channels_last`` of None into False, because with None ``from_arrays``
        # refuses a source that has more channels than steps, and asks for the order of its axes.
        options = replace(options, vectors=False, channels_last=bool(options.channels_last))
    if _are_byte_images(inputs, options) or _is_feature_tensor(inputs):
        inputs = as_array(inputs)  # ``_is_feature_array`` below accepts no tensor of floats.

    frame = _as_frame(name, inputs, options)
    if frame is not None:
        domain = _read_frame(name, frame, has_labels, options)
    elif _are_strings(inputs):
        domain = _read_strings([os.fspath(string) for string in inputs], options)
    elif _is_feature_array(inputs, options):
        domain = _read_feature_array(name, inputs, has_labels, options)
    elif isinstance(inputs, np.ndarray | Tensor):  # Such as float images, which pass as they are.
        domain = read_dataset(TensorDataset(torch.as_tensor(inputs)), options)
    else:
        # A dataset's samples hold their own labels, so ``data`` goes whole and none are added.
        return read_dataset(data, options)

    # A pair of empty inputs and empty labels stays unlabelled. If only one of the two is empty,
    # ``add_labels`` refuses the mismatch.
    if labels is not None and (len(domain) or len(labels)):
        _add_given_labels(domain, frame, labels, options)
    return domain


def as_array(values: object) -> np.ndarray:
    """Return a tensor on any device, a pandas object or a list as a NumPy array.

    bfloat16, which NumPy lacks, becomes float32. The missing values of a Series become None.
    """
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            tensor = tensor.float()
        return tensor.numpy()
    if isinstance(values, pd.Series) and values.hasnans:
        return values.to_numpy(object, na_value=None)
    return np.asarray(values)


def check_same_index(name: object, inputs: object, labels: object) -> None:
    """Refuse pandas inputs and labels if matching them by index and by position might differ.

    Labels are always matched by position. Indices that differ are accepted only where the user
    cannot have meant a match by index: one of them is the default 0, 1, 2, ..., and the labels'
    index lacks some entry of the inputs' index.

    Args:
        name: How the message refers to the inputs.
        inputs: The inputs. Nothing is checked unless they are a DataFrame or a Series.
        labels: The labels, to which the same applies.

    Raises:
        InputError: If the indices differ in any other way.
    """
    if not isinstance(inputs, pd.DataFrame | pd.Series):
        return
    if not isinstance(labels, pd.DataFrame | pd.Series) or inputs.index.equals(labels.index):
        return

    one_is_default = _is_default_index(inputs.index) or _is_default_index(labels.index)
    if not one_is_default or inputs.index.isin(labels.index).all():
        raise InputError(
            f"The index of {name} differs from that of its labels. To match them by index, pass "
            "labels.loc[inputs.index]. To match them by position, pass labels.to_numpy()."
        )


def _is_default_index(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))


# Separating the inputs from the labels


def _in_standard_form(data: object, options: ReadOptions) -> object:
    """Rewrite three forms of data that the later steps would not recognise.

    In a pair, a list of equally long lists becomes an array. A list of samples ``(signal, label)``
    becomes a pair ``(signals, labels)``. One Pillow image becomes a list of one.
    """
    if _is_tuple_of_two(data) and _is_matrix_of_lists(data[0]):
        rows, labels = data
        return np.array(rows), labels

    if isinstance(data, list) and all(_is_tuple_of_two(sample) for sample in data):
        # Samples (input, label) are a dataset, unless they are signals, which are stacked.
        inputs = [sample_input for sample_input, _ in data]
        if _are_signals(inputs, options):
            return inputs, [label for _, label in data]

    if isinstance(data, Image.Image):
        return [data]
    return data


def _split_pair(data: object, options: ReadOptions) -> tuple[object, Collection[object] | None]:
    """Return the inputs and the labels of a pair, or for other data that data and None."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return data, None

    first, second = data
    is_tuple = isinstance(data, tuple)
    if is_tuple and _are_signals(first, options):
        return first, second
    if _are_inputs_and_labels(first, second, is_tuple):
        return first, second
    return data, None


def _are_inputs_and_labels(first: object, second: Any, is_tuple: bool) -> bool:
    """Return whether the two parts of a tuple or a list are inputs and labels, and not two samples.

    Two samples would have the same form. A tuple is more readily taken for a pair than a list is.
    """
    if isinstance(second, str | os.PathLike):  # Labels are never one string, but a sample may be.
        return False
    if _are_strings(first):
        return True
    if is_tuple and (isinstance(first, Mapping) or _are_records(first)):
        return True

    if getattr(first, "ndim", 0) < 2:
        return False
    # A list of two matrices is two samples, so only a tuple may have labels with two axes.
    if is_tuple:
        return np.ndim(second) <= 2
    return np.ndim(second) == 1


# Recognising the form of the inputs


def _is_tuple_of_two(data: object) -> TypeGuard[tuple[object, object]]:
    return isinstance(data, tuple) and len(data) == 2


def _is_matrix_of_lists(data: object) -> bool:
    """Return whether the data is a list of one or more lists that all have the same length."""
    if not isinstance(data, list) or not all(isinstance(row, list) for row in data):
        return False
    row_lengths = {len(row) for row in data}
    return len(row_lengths) == 1


def _are_records(data: object) -> bool:
    """Return whether the data is a list of one or more dicts, each of which is a table's row."""
    if not isinstance(data, list) or not data:
        return False
    return all(isinstance(row, Mapping) for row in data)


def _are_strings(data: object) -> TypeGuard[Collection[str | os.PathLike[str]]]:
    """Return whether the data is a flat sequence of one or more texts or paths."""
    if not isinstance(data, list | tuple | pd.Series | np.ndarray):
        return False
    if getattr(data, "ndim", 1) != 1 or not len(data):
        return False
    return all(isinstance(value, str | os.PathLike) for value in data)


def _are_signals(data: object, options: ReadOptions) -> TypeGuard[Collection[np.ndarray | Tensor]]:
    """Return whether the data is a list of signals, each (channels, time) or (time,).

    Such arrays count as signals if they differ in shape, or if the model takes signals. They never
    do for a model that takes vectors or a table.
    """
    if not isinstance(data, list | np.ndarray):
        return False
    if isinstance(data, np.ndarray) and data.dtype != object:
        return False
    if not all(isinstance(row, np.ndarray | Tensor) and row.ndim in (1, 2) for row in data):
        return False
    if options.width or options.fields or not len(data):
        return False

    model_takes_signals = bool(options.steps)
    return model_takes_signals or len({row.shape for row in data}) > 1


def _are_byte_images(inputs: object, options: ReadOptions) -> bool:
    """Return whether the inputs are uint8 images that are to be prepared like image files."""
    takes_images = not options.tensors  # ``tensors`` is set for a model of any other inputs.
    return isinstance(inputs, np.ndarray | Tensor) and are_images(inputs) and takes_images


def _is_feature_tensor(inputs: object) -> bool:
    """Return whether the inputs are a tensor of vectors or signals, which is read like an array."""
    return isinstance(inputs, Tensor) and inputs.ndim <= 3 and inputs.is_floating_point()


def _is_feature_array(inputs: object, options: ReadOptions) -> TypeGuard[np.ndarray | SparseMatrix]:
    """Return whether the inputs are what a feature file could hold: images, vectors or signals."""
    if _are_byte_images(inputs, options) or scipy.sparse.issparse(inputs):
        return True
    return isinstance(inputs, np.ndarray) and inputs.ndim <= 3


def _as_frame(name: Path, inputs: object, options: ReadOptions) -> pd.DataFrame | None:
    """Return the inputs as a DataFrame if they are a table's rows in any form, and else None."""
    if isinstance(inputs, pd.DataFrame):
        return inputs
    if isinstance(inputs, Mapping):
        return _dict_as_frame(name, inputs)
    if _are_records(inputs):
        return pd.DataFrame(inputs)

    # The other forms are a table only for a model whose source was one.
    if not options.fields:
        return None
    if isinstance(inputs, list) and not inputs:  # An empty batch of rows.
        return pd.DataFrame(inputs)
    if isinstance(inputs, pd.Series):
        return _series_as_frame(inputs, options.fields[0])
    if isinstance(inputs, np.ndarray) and inputs.ndim == 2:
        # The columns get the model's names by position, and another width is refused.
        return matrix_as_frame(name, inputs, options)
    return None


def _dict_as_frame(name: Path, inputs: Mapping[object, object]) -> pd.DataFrame:
    """Return a dict as a table. It holds columns if every value is a list, and else one row."""
    holds_columns = all(pd.api.types.is_list_like(value) for value in inputs.values())
    try:
        if holds_columns:
            return pd.DataFrame(dict(inputs))
        return pd.DataFrame([inputs])
    except ValueError as error:
        raise InputError(f"The columns of {name} differ in length. Fill them up.") from error


def _series_as_frame(series: pd.Series, first_field: Field) -> pd.DataFrame:
    """Return a Series as a table. It is the column of texts that a model takes, or else one row.

    A model of texts has the text as its first field. If the Series has that field's name in its
    index, it is taken for one row of a table, whose index holds the names of the columns.
    """
    is_column_of_texts = first_field.kind == "text" and first_field.name not in series.index
    if is_column_of_texts:
        return series.to_frame(first_field.name)
    # A row of mixed types has the dtype object. ``infer_objects`` gives each column its own dtype.
    return series.to_frame().T.infer_objects()


# Reading each form


def _read_frame(name: Path, frame: pd.DataFrame, has_labels: bool, options: ReadOptions) -> Domain:
    """Read a table. If its labels came beside it, none of its columns is taken for them."""
    labels_elsewhere = options.labels_elsewhere or has_labels
    table_options = replace(options, labels_elsewhere=labels_elsewhere)
    # ``plain_frame`` makes the column names text, and keeps any index as the names of the rows.
    return from_frame(name, plain_frame(name, frame, options), table_options)


def _read_feature_array(
    name: Path, features: np.ndarray | SparseMatrix, has_labels: bool, options: ReadOptions
) -> Domain:
    """Read an array. If its labels came beside it, none of its columns is taken for them."""
    if has_labels:
        options = replace(options, label_columns=())
    return from_arrays(name, FeatureArrays(features), options)


def _read_strings(strings: list[str], options: ReadOptions) -> Domain:
    """Read strings as texts or as image paths.

    They are texts for a model of texts, whose first field is the text. In a source they are also
    texts unless nearly all are named like images. In every other case they are paths.
    """
    model_takes_texts = bool(options.fields) and options.fields[0].kind == "text"
    if model_takes_texts:
        other_columns = [field.name for field in options.fields[1:]]
        if other_columns:
            raise InputError(
                f"The model also takes the columns {short_list(other_columns)}. Pass a DataFrame "
                "that has them beside the texts."
            )
        return Domain("the list of texts", TextRows(strings), fields=list(options.fields))

    if options.side == "source" and not are_image_paths(pd.Series(strings)):
        return Domain(
            "the list of texts", TextRows(strings), fields=[Field(name="text", kind="text")]
        )
    return Domain("the list of images", ImageRows(strings, options.image_shape), items=strings)


def _add_given_labels(
    domain: Domain, frame: pd.DataFrame | None, labels: object, options: ReadOptions
) -> None:
    """Store the labels of a pair in the domain. ``frame`` holds its inputs, if they are a table."""
    # With no list of ``classes`` for the labels to index, each label is the name of its class.
    add_labels(domain, as_array(labels), classes=None, options=options)

    is_regression = not options.task.is_classification
    if is_regression and isinstance(labels, pd.DataFrame):
        domain.label_names = [str(column) for column in labels.columns]

    is_new_source = options.is_source and not options.fields  # No model has chosen its columns.
    if frame is None or not is_new_source:
        return
    if not options.allow_leakage:
        _check_labels_are_not_inputs(domain, frame, labels)
    if domain.rows.kind == "vectors" and not options.tabular:
        _check_rows_are_no_recordings(domain, frame, options)


def _check_rows_are_no_recordings(
    domain: Domain, frame: pd.DataFrame, options: ReadOptions
) -> None:
    """Refuse a long table of signals whose labels came beside it, as one that holds them is."""
    assert domain.labels is not None
    name = Path(domain.name)
    table_options = replace(options, labels_elsewhere=True)
    inputs, _ = split_inputs_and_labels(name, plain_frame(name, frame, options), table_options)
    first_labels = domain.labels.reshape(len(domain), -1)[:, 0]
    refuse_unnamed_recordings(name, inputs, pd.Series(first_labels), options)


def _check_labels_are_not_inputs(domain: Domain, frame: pd.DataFrame, labels: object) -> None:
    """Refuse a table that still has its label among its inputs, as in ``(table, table["y"])``."""
    if not isinstance(labels, pd.DataFrame | pd.Series):
        return
    input_names = {field.name for field in domain.fields}
    label_frame = pd.DataFrame(labels)

    leaked_columns = []
    for column in label_frame:
        is_input = column in input_names and column in frame
        if is_input and frame[column].equals(label_frame[column]):
            leaked_columns.append(column)
    if leaked_columns:
        leaks.refuse_leak(domain, leaked_columns)
