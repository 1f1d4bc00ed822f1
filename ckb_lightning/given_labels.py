"""The labels that an estimator is given: matched to rows, checked and sampled."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_consistent_length, column_or_1d
from torch import Tensor

from ckb_lightning.errors import InputError, listing


def source_sample(labels: Tensor, most: int, random: np.random.RandomState) -> np.ndarray:
    """In random order, and with a row of every class."""
    order = random.permutation(len(labels))
    kept = np.arange(len(order)) < most
    if not labels.is_floating_point():
        kept[np.unique(labels.numpy()[order], return_index=True)[1]] = True
    return order[kept]


def origins(X: Any, source_ids: Any) -> Tensor | None:
    if source_ids is None:
        return None
    check_consistent_length(X, source_ids)
    return torch.tensor(np.unique(column_or_1d(source_ids), return_inverse=True)[1])


def by_row(y_target: Any, X_target: Any, outputs: int) -> pd.DataFrame:
    """A row of labels for each of the target's, by position, with NaN where there are none."""
    count = 0 if X_target is None else X_target.shape[0]
    index = X_target.index if isinstance(X_target, pd.DataFrame) else pd.RangeIndex(count)
    if y_target is None or isinstance(y_target, Mapping):
        items = dict(y_target or {})
        values = np.array(list(items.values()), object).reshape(len(items), outputs)
        y_target = pd.DataFrame(values, list(items))
    elif not isinstance(X_target, pd.DataFrame) and len(y_target) == count:
        y_target = np.asarray(y_target, object)  # An array's rows have no index to match.
    if not isinstance(y_target, pd.Series | pd.DataFrame):
        check_consistent_length(X_target, y_target)
        y_target = pd.DataFrame(np.asarray(y_target, object).reshape(count, outputs), index)
    table = pd.DataFrame(y_target).astype(object).set_axis(range(outputs), axis=1)
    if len(table) and not table.index.equals(index):
        if len(strays := table.index.difference(index)):
            raise InputError(f"y_target names rows that X_target lacks: {listing(strays)}.")
        if not (index.is_unique and table.index.is_unique):
            raise InputError("y_target is matched by index, and an index repeats. Reset it.")
    return table.reindex(index).reset_index(drop=True)


def refuse_marks(given: pd.Series) -> None:
    if given.notna().all() and (given == -1).mean() > 0.5:
        raise InputError(
            "y_target is mostly -1, which here is also a label. Mark the rows that have none with "
            "None or NaN, or give a dict of the others."
        )


def refuse_slips(given: pd.Series, known: np.ndarray) -> None:
    names = [str(name) for name in known]
    for name, count in given.value_counts().items():
        alike = isinstance(name, str) and get_close_matches(name, names, 1, 0.75)
        if count == 1 and alike and name not in names:
            raise InputError(
                f"y_target has '{name}' once, and y has '{alike[0]}'. Correct it, or label a "
                "second row to make it a new class."
            )


def extended(known: np.ndarray, further: list[Any]) -> np.ndarray:
    """The sorted classes, in the type of the source's labels if that can hold them all."""
    names = known.tolist()
    if not (new := [name for name in further if name not in names]):
        return known
    if any(isinstance(name, str) != isinstance(names[0], str) for name in new):
        raise InputError(
            f"y has labels such as {names[0]!r}, and y_target or unknown_label has {new[0]!r}. "
            "Give them all as text, or all as numbers."
        )
    if known.dtype.kind in "biu" and all(name == int(name) for name in new):
        new = list(map(int, new))  # Beside NaN, whole numbers come as floats.
    return np.unique(np.array(names + new, object if known.dtype == object else None))
