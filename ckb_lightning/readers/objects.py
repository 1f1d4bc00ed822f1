"""Data from Python: arrays, tensors, DataFrames, lists of paths or texts, and pairs (X, y)."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ckb_lightning.errors import InputError
from ckb_lightning.readers import arrays
from ckb_lightning.readers.datasets import read_dataset
from ckb_lightning.readers.domain import Domain, ReadOptions
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.sheets import plain_frame
from ckb_lightning.readers.tables import from_frame
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.schema import Field


def read_object(data: Any, options: ReadOptions) -> Domain:
    """Anything else is taken to be a map-style dataset."""
    if isinstance(data, tuple) and len(data) == 2 and _are_rows(data[0]):
        data = np.array(data[0]), data[1]
    inputs, labels = data if _is_pair(data) else (data, None)
    name = Path(f"the {'source' if options.is_source else 'target'} {type(inputs).__name__}")
    if isinstance(inputs, Tensor) and inputs.ndim <= 3 and inputs.is_floating_point():
        inputs = as_array(inputs)
    if isinstance(inputs, np.ndarray) and inputs.ndim == 2 and options.fields:
        if inputs.shape[1] != len(options.fields):
            raise InputError(
                f"{name} has {inputs.shape[1]} columns, and the source has {len(options.fields)}. "
                "Pass a DataFrame, so that they can be matched by name."
            )
        inputs = pd.DataFrame(inputs, columns=[field.name for field in options.fields])
    if isinstance(inputs, pd.DataFrame):
        own = options if labels is None else replace(options, labels_elsewhere=True)
        domain = from_frame(name, plain_frame(name, inputs), own)
    elif _are_strings(inputs):
        domain = _strings(list(map(os.fspath, inputs)), options)
    elif scipy.sparse.issparse(inputs) or (isinstance(inputs, np.ndarray) and inputs.ndim <= 3):
        found = {"features": inputs} | ({} if labels is None else {"labels": as_array(labels)})
        return arrays.from_arrays(name, found, options)
    elif isinstance(inputs, np.ndarray | Tensor):
        domain = read_dataset(TensorDataset(torch.as_tensor(inputs)), options)
    else:
        return read_dataset(data, options)
    if labels is not None:
        arrays.add_labels(domain, as_array(labels), None, options)
    return domain


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if isinstance(values, pd.Series) and values.hasnans:
        return values.to_numpy(object, na_value=None)
    return np.asarray(values)


def _is_pair(data: Any) -> bool:
    """A list of two samples is none, as its second has the form of its first."""
    if (
        not isinstance(data, tuple | list)
        or len(data) != 2
        or isinstance(data[1], str | os.PathLike)
    ):
        return False
    inputs, labels = data
    return (
        _are_strings(inputs)
        or (getattr(inputs, "ndim", 0) >= 2 and np.ndim(labels) <= 2 and isinstance(data, tuple))
        or (getattr(inputs, "ndim", 0) >= 2 and np.ndim(labels) == 1)
    )


def _are_rows(data: Any) -> bool:
    rows = isinstance(data, list) and data and all(isinstance(row, list) for row in data)
    return bool(rows) and len(set(map(len, data))) == 1


def _are_strings(data: Any) -> bool:
    listed = (
        isinstance(data, list | tuple | pd.Series | np.ndarray) and getattr(data, "ndim", 1) == 1
    )
    return listed and len(data) > 0 and all(isinstance(x, str | os.PathLike) for x in data)


def _strings(strings: list[str], options: ReadOptions) -> Domain:
    if options.fields and options.fields[0].kind == "text":
        return Domain("the list of texts", TextRows(strings), fields=list(options.fields))
    if options.side != "source" or all(map(is_image_name, strings[:20])):
        return Domain("the list of images", ImageRows(strings, options.image_shape), strings)
    return Domain("the list of texts", TextRows(strings), fields=[Field("text", "text")])
