"""Checking the arguments ``groups`` and ``sample_weight`` of an estimator's ``fit``.

Each has an entry for every row of ``X``, the labelled rows. Or it is one of the columns of ``X``,
which is then no input.
"""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.row_weights import check_row_weights
from ckb_lightning.readers.python_objects import as_array, check_same_index


def column_of(X: Any, values: object) -> str | None:
    """Return the name of the column of ``X`` that ``values`` names or is, if there is one.

    Raises:
        InputError: If ``values`` is a name, and ``X`` has no such column.
    """
    columns = X.columns if isinstance(X, pd.DataFrame) else []
    if isinstance(values, str):
        if values not in columns:
            raise InputError(f"X has no column '{values}'. Pass an entry for every row instead.")
        return values
    if isinstance(values, pd.Series) and values.name in columns and values.equals(X[values.name]):
        return str(values.name)
    return None


def validate_groups(groups: object, X: Any) -> np.ndarray:
    """Return each row's group, (n_samples,), and refuse a row that has none."""
    names = _one_for_each_row("groups", groups, X)
    if pd.isna(names).any():
        raise InputError(
            f"groups has no entry for row {pd.isna(names).argmax()}. A row that belongs with no "
            "other needs a group of its own."
        )
    return names


def validate_weights(sample_weight: object, X: Any) -> np.ndarray:
    """Return each row's weight, (n_samples,). One number is the weight of every row."""
    if np.isscalar(sample_weight):
        sample_weight = np.full(X.shape[0], sample_weight)
    weights = _one_for_each_row("sample_weight", sample_weight, X)
    weights = check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
    check_row_weights(weights, name="sample_weight")
    return weights


def _one_for_each_row(name: str, values: object, X: Any) -> np.ndarray:
    check_same_index(f"X and {name}", X, values)  # Entries go by position, and not by index.
    array = as_array(values)
    if array.shape != (X.shape[0],):
        raise InputError(
            f"{name} has the shape {array.shape}, and X has {X.shape[0]:,} rows. Give one entry "
            "for each row."
        )
    return array
