"""Data from Python: arrays, tensors, DataFrames, lists of paths or texts, and pairs (X, y)."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset

from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.core.schema import Field
from ckb_lightning.readers import arrays, signals, suspect_columns
from ckb_lightning.readers.datasets import read_dataset
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows, is_image_name
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.sheets import plain_frame
from ckb_lightning.readers.tables import from_frame
from ckb_lightning.readers.texts import TextRows


def read_object(data: Any, options: ReadOptions) -> Domain:
    """Anything else is taken to be a map-style dataset."""
    if isinstance(data, tuple) and len(data) == 2 and _are_rows(data[0]):
        data = np.array(data[0]), data[1]
    if isinstance(data, list) and all(isinstance(x, tuple) and len(x) == 2 for x in data):
        apart = [x for x, _ in data], [y for _, y in data]
        data = apart if _are_signals(apart[0], options) else data
    if isinstance(data, Image.Image):
        data = [data]
    listed = isinstance(data, tuple) and len(data) == 2 and _are_signals(data[0], options)
    inputs, labels = data if listed or _is_pair(data) else (data, None)
    side = options.side or ("source" if options.is_source else "target")
    name = Path(f"the {side} {type(inputs).__name__}")
    check_same_index(name, inputs, labels)
    if _are_signals(inputs, options):
        inputs = signals.stacked(name, list(map(as_array, inputs)), options)
        options = replace(options, vectors=False, channels_last=bool(options.channels_last))
    images = (
        isinstance(inputs, np.ndarray | Tensor)
        and arrays.are_images(inputs)
        and not options.tensors
    )
    if images or (isinstance(inputs, Tensor) and inputs.ndim <= 3 and inputs.is_floating_point()):
        inputs = as_array(inputs)
    if (frame := _as_frame(name, inputs, options)) is not None:
        own = replace(options, labels_elsewhere=options.labels_elsewhere or labels is not None)
        domain = from_frame(name, plain_frame(name, frame, options), own)
    elif _are_strings(inputs):
        domain = _strings(list(map(os.fspath, inputs)), options)
    elif (
        images
        or scipy.sparse.issparse(inputs)
        or (isinstance(inputs, np.ndarray) and inputs.ndim <= 3)
    ):
        own = options if labels is None else replace(options, label_columns=())
        domain = arrays.from_arrays(name, {"features": inputs}, own)
    elif isinstance(inputs, np.ndarray | Tensor):
        domain = read_dataset(TensorDataset(torch.as_tensor(inputs)), options)
    else:
        return read_dataset(data, options)
    if labels is None or not (len(domain) or len(labels)):
        return domain
    arrays.add_labels(domain, as_array(labels), None, options)
    if not options.task.is_classification and isinstance(labels, pd.DataFrame):
        domain.label_names = list(map(str, labels.columns))
    if frame is not None and options.is_source and not options.fields:
        _check_label_is_no_input(domain, frame, labels, options)
    return domain


def _as_frame(name: Path, inputs: Any, options: ReadOptions) -> pd.DataFrame | None:
    """The inputs as a table, if they are its rows in any form."""
    names = [field.name for field in options.fields]
    if isinstance(inputs, pd.DataFrame):
        return inputs
    if isinstance(inputs, Mapping):
        of_columns = all(map(pd.api.types.is_list_like, inputs.values()))
        try:
            return pd.DataFrame(dict(inputs) if of_columns else [inputs])
        except ValueError as error:
            raise InputError(f"The columns of {name} differ in length. Fill them up.") from error
    if _are_records(inputs) or (names and isinstance(inputs, list) and not inputs):
        return pd.DataFrame(inputs)
    if names and isinstance(inputs, pd.Series):
        of_texts = options.fields[0].kind == "text" and names[0] not in inputs.index
        return inputs.to_frame(names[0]) if of_texts else inputs.to_frame().T.infer_objects()
    if names and isinstance(inputs, np.ndarray) and inputs.ndim == 2:
        return arrays.as_frame(name, inputs, options)
    return None


def check_same_index(name: object, inputs: Any, labels: Any) -> None:
    """Refuse inputs and labels whose indices match them otherwise than their order does.

    Where only one has rows numbered from 0 and the other has other numbers, order decides.
    """
    if not all(isinstance(part, pd.DataFrame | pd.Series) for part in (inputs, labels)):
        return
    first, second = inputs.index, labels.index
    numbered = any(index.equals(pd.RangeIndex(len(index))) for index in (first, second))
    if not first.equals(second) and (not numbered or first.isin(second).all()):
        raise InputError(
            f"The index of {name} differs from that of its labels. To match them by index, pass "
            "labels.loc[inputs.index]. To match them by position, pass labels.to_numpy()."
        )


def _check_label_is_no_input(
    domain: Domain, frame: pd.DataFrame, labels: Any, options: ReadOptions
) -> None:
    if isinstance(labels, pd.DataFrame | pd.Series) and not options.allow_leakage:
        used, given = {field.name for field in domain.fields}, pd.DataFrame(labels)
        if left := [x for x in given if x in used and x in frame and frame[x].equals(given[x])]:
            suspect_columns.refuse_leak(domain, left)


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
        or (isinstance(data, tuple) and (isinstance(inputs, Mapping) or _are_records(inputs)))
        or (getattr(inputs, "ndim", 0) >= 2 and np.ndim(labels) <= 2 and isinstance(data, tuple))
        or (getattr(inputs, "ndim", 0) >= 2 and np.ndim(labels) == 1)
    )


def _are_rows(data: Any) -> bool:
    rows = isinstance(data, list) and data and all(isinstance(row, list) for row in data)
    return bool(rows) and len(set(map(len, data))) == 1


def _are_signals(data: Any, options: ReadOptions) -> bool:
    """A list of arrays is, if they differ in shape or if the model takes signals."""
    listed = isinstance(data, list) or (isinstance(data, np.ndarray) and data.dtype == object)
    if not listed or not all(isinstance(x, np.ndarray | Tensor) and x.ndim in (1, 2) for x in data):
        return False
    tabular = options.width or options.fields or not len(data)
    return not tabular and (bool(options.steps) or len({x.shape for x in data}) > 1)


def _are_records(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and all(isinstance(x, Mapping) for x in data)


def _are_strings(data: Any) -> bool:
    listed = (
        isinstance(data, list | tuple | pd.Series | np.ndarray) and getattr(data, "ndim", 1) == 1
    )
    return listed and len(data) > 0 and all(isinstance(x, str | os.PathLike) for x in data)


def _strings(strings: list[str], options: ReadOptions) -> Domain:
    if options.fields and options.fields[0].kind == "text":
        if others := [field.name for field in options.fields[1:]]:
            raise InputError(
                f"The model also takes the columns {listing(others)}. Pass a DataFrame that has "
                "them beside the texts."
            )
        return Domain("the list of texts", TextRows(strings), fields=list(options.fields))
    if options.side != "source" or all(map(is_image_name, strings[:20])):
        return Domain("the list of images", ImageRows(strings, options.image_shape), strings)
    return Domain("the list of texts", TextRows(strings), fields=[Field("text", "text")])
