"""The arguments of an estimator's ``fit``, in the forms that the readers take."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_consistent_length, column_or_1d
from torch import Tensor

from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.data.pair import DomainPair, Role
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.python_objects import as_array
from ckb_lightning.readers.several_sources import Sources


class ArrayPair(DomainPair):
    """A source and a target from scikit-learn's ``X`` and ``y``. No row is held out.

    Args:
        X: The source's rows.
        y: Their labels, as an array, a Series or a DataFrame.
        X_target: The target's rows, if there are any.
        target_labels: The labels of some of those, by their positions.
        source_ids: With several sources, each row's.
        settings: Further arguments of ``DomainPair``.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        X_target: Any,
        target_labels: dict[int, Any],
        source_ids: Any,
        **settings: Any,
    ) -> None:
        X, y, X_target = (_numbered_from_zero(part) for part in (X, y, X_target))
        sources, self._source_names = Sources([(X, y)]), []
        if source_ids is not None:
            check_consistent_length(X, source_ids)
            ids = column_or_1d(source_ids)
            members = {name: np.flatnonzero(ids == name) for name in np.unique(ids)}
            sources = Sources((_take(X, rows), _take(y, rows)) for rows in members.values())
            self._source_names = [f"Source {name}" for name in members]
        if isinstance(X, pd.DataFrame):  # A file that is scored later has its labels by that name.
            names = [y.name] if isinstance(y, pd.Series) else list(getattr(y, "columns", ()))
            if names and all(isinstance(name, str) and name not in X for name in names):
                settings["label_column"] = names
        settings |= {"target_labels": target_labels or None, "val_fraction": 0, "seed": 0}
        super().__init__(sources, X_target, **settings)

    def options(self, role: Role) -> ReadOptions:
        options = super().options(role)
        return replace(options, tabular=True, labels_elsewhere=True, target_labels_name="y_target")

    def _read(self, role: Role, options: ReadOptions) -> Domain:
        domain = super()._read(role, options)
        if domain.sources:
            domain.sources = self._source_names
        return domain


def labels_by_position(y_target: Any, X_target: Any, outputs: int) -> pd.DataFrame:
    """Return the rows of ``y_target`` that hold a label, indexed by their places in ``X_target``.

    Args:
        y_target: None, a dict or a Series by row, or an entry for every row.
        X_target: A DataFrame, whose rows go by its index, or a matrix.
        outputs: How many labels a row has.
    """
    if y_target is None:
        return pd.DataFrame(columns=range(outputs), dtype=object)
    count = X_target.shape[0]
    index = X_target.index if isinstance(X_target, pd.DataFrame) else pd.RangeIndex(count)
    is_indexed = isinstance(y_target, pd.Series | pd.DataFrame)
    if isinstance(y_target, Mapping):
        values = np.array(list(y_target.values()), object).reshape(len(y_target), outputs)
        table = pd.DataFrame(values, list(y_target))
    elif is_indexed and (isinstance(X_target, pd.DataFrame) or len(y_target) != count):
        table = pd.DataFrame(y_target).astype(object).set_axis(range(outputs), axis=1)
    else:
        check_consistent_length(X_target, y_target)
        values = as_array(y_target) if isinstance(y_target, Tensor) else y_target
        table = pd.DataFrame(np.asarray(values, object).reshape(count, outputs), index)

    if len(table) and not table.index.equals(index):
        if len(strays := table.index.difference(index)):
            raise InputError(f"y_target names rows that X_target lacks: {listing(strays)}.")
        if not (index.is_unique and table.index.is_unique):
            raise InputError("y_target is matched by index, and an index repeats. Reset it.")
    return table.reindex(index).reset_index(drop=True).dropna(how="all")


def refuse_minus_one_as_mark(labels: pd.Series, target_rows: int) -> None:
    """Refuse a ``y_target`` that is mostly -1, where that could be a label or stand for none."""
    if len(labels) == target_rows and (labels == -1).mean() > 0.5:
        raise InputError(
            "y_target is mostly -1, which here is also a label. Mark the rows that have none with "
            "None or NaN, or give a dict of the others."
        )


def _numbered_from_zero(rows: Any) -> Any:
    return rows.reset_index(drop=True) if isinstance(rows, pd.Series | pd.DataFrame) else rows


def _take(rows: Any, places: np.ndarray) -> Any:
    if isinstance(rows, pd.Series | pd.DataFrame):
        return rows.iloc[places].reset_index(drop=True)
    return rows[places]
