"""The arguments of an estimator's ``fit``, brought into the forms that the readers take.

``X`` and ``y`` are the labelled *source*. ``X_target`` is the *target* to adapt to, and
``y_target`` labels a few of its rows. A ``DomainPair`` reads and holds a source and a target, and
its *readers* turn a table or an array into a ``Domain``. A *role* is "source" or "target".
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_consistent_length, column_or_1d
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.pair_reader import Role
from ckb_lightning.estimators.row_attributes import column_of, validate_groups, validate_weights
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.python_objects import as_array
from ckb_lightning.readers.several_sources import Sources
from ckb_lightning.readers.sparse import SparseMatrix

#: Rows (n_samples, n_features), once an estimator has checked them.
Matrix: TypeAlias = np.ndarray | SparseMatrix | pd.DataFrame
#: Rows as a user may pass them.
MatrixLike: TypeAlias = Matrix | Tensor | Sequence[Sequence[object]]
#: An entry for every row, such as its label. In regression an entry may be several numbers.
VectorLike: TypeAlias = np.ndarray | Tensor | pd.Series | pd.DataFrame | Sequence[object]
#: The forms of ``y_target``: an entry for every row, or a dict by the row's number or its index.
TargetLabelsLike: TypeAlias = VectorLike | Mapping[Any, object]


class ArrayPair(DomainPair):
    """A source and a target from scikit-learn's ``X`` and ``y``, with no validation split.

    Args:
        X: The source's rows.
        y: The source's labels, as a Series of classes or a DataFrame of values.
        X_target: The target's rows, if there are any.
        target_labels: The labels of some target rows, by their positions in ``X_target``.
        source_ids: With several sources, the name or number of each row's source.
        groups: Each row's group, or the column of ``X`` that has them, or None.
        sample_weight: Each row's weight, or the column of ``X`` that has them, or None.
        settings: Further arguments of ``DomainPair``, whose ``read_options`` and ``_read`` this
            class overrides. The pair calls those when a domain is first needed.
    """

    def __init__(
        self,
        X: Matrix,
        y: pd.Series | pd.DataFrame,
        X_target: Matrix | None,
        target_labels: Mapping[int, object],
        source_ids: VectorLike | None,
        groups: VectorLike | str | None,
        sample_weight: VectorLike | str | None,
        **settings: Any,
    ) -> None:
        # A column of ``X`` is left to the readers, which also keep it out of the inputs.
        settings["group_column"] = column_of(X, groups)
        # A weight such as an exposure may be an input too, so only a name takes its column away.
        settings["weight_column"] = None
        if isinstance(sample_weight, str):
            settings["weight_column"] = column_of(X, sample_weight)
        self._groups = None
        if groups is not None and settings["group_column"] is None:
            self._groups = validate_groups(groups, X)
        self._weights = None
        if sample_weight is not None and settings["weight_column"] is None:
            self._weights = validate_weights(sample_weight, X)

        # The readers name a DataFrame's rows by its index, and ``target_labels`` go by position.
        n_rows = X.shape[0]
        X = _with_default_index(X)
        y = _with_default_index(y)
        X_target = _with_default_index(X_target)

        # ``Sources`` is a list that the readers know to hold a pair (rows, labels) for each source.
        sources = Sources([(X, y)])
        self._source_names = []
        # This is the place in ``X`` of each row of the joined sources.
        self._row_order = np.arange(n_rows)
        if source_ids is not None:
            pair_of_id = _split_by_source(X, y, source_ids)
            sources = Sources(pair_of_id.values())
            self._source_names = [f"Source {source_id}" for source_id in pair_of_id]
            self._row_order = np.argsort(column_or_1d(source_ids), kind="stable")

        # The model remembers the names of ``y``. If it is later evaluated on a file, it finds the
        # labels there by those names.
        label_columns = _label_columns(X, y)
        if label_columns:
            settings["label_column"] = label_columns

        # An empty dict means that there are no target labels. No source row is held out for
        # validation, so the pair's ``seed`` has no split to choose. The fit has a seed of its own.
        settings |= {"target_labels": target_labels or None, "val_fraction": 0, "seed": 0}
        super().__init__(sources, X_target, **settings)

    def read_options(self, role: Role) -> ReadOptions:
        """Return the user's options for reading a domain, with those that suit ``X`` and ``y``.

        No column is taken for free text or image paths (``tabular``), or for the labels
        (``labels_elsewhere``). The readers still drop columns, such as the ``exclude_columns``.
        Their messages call the target's labels "y_target".
        """
        options = super().read_options(role)
        return replace(options, tabular=True, labels_elsewhere=True, target_labels_name="y_target")

    def _read(self, role: Role, options: ReadOptions) -> Domain:
        """Read a domain, and give the source the user's names, groups and weights."""
        domain = super()._read(role, options)
        if domain.source_names:  # It is empty unless the domain joins several sources.
            domain.source_names = self._source_names
        if role == "source" and self._groups is not None:
            domain.groups = self._groups[self._row_order]
        if role == "source" and self._weights is not None:
            domain.weights = self._weights[self._row_order]
        return domain


def labels_by_position(
    y_target: TargetLabelsLike | None, X_target: Matrix | None, n_outputs: int
) -> pd.DataFrame:
    """Return the rows of ``y_target`` that hold a label, indexed by position in ``X_target``.

    Args:
        y_target: None, a dict or a Series by row, or an entry for every row. None and NaN in it
            mark a row with no label.
        X_target: A DataFrame, whose rows go by its index, or a matrix, whose rows go by number. It
            may be None only if ``y_target`` is.
        n_outputs: How many labels a row has.

    Returns:
        A table of objects, with the columns 0 to ``n_outputs - 1``.

    Raises:
        InputError: If ``y_target`` names rows that ``X_target`` lacks, or must be matched by an
            index that repeats.
    """
    if y_target is None:
        return pd.DataFrame(columns=range(n_outputs), dtype=object)

    assert X_target is not None
    if isinstance(X_target, pd.DataFrame):
        target_index = X_target.index
    else:
        target_index = pd.RangeIndex(X_target.shape[0])
    labels = _as_label_table(y_target, X_target, target_index, n_outputs)

    # Labels with the target's very index line up as they are, even if that index repeats.
    if len(labels) and not labels.index.equals(target_index):
        _check_rows_match(labels.index, target_index)
    in_target_order = labels.reindex(target_index)
    return in_target_order.reset_index(drop=True).dropna(how="all")


def refuse_minus_one_as_mark(labels: pd.Series, n_target_rows: int) -> None:
    """Refuse a ``y_target`` that has a label for every target row, and mostly the label -1.

    The user then probably meant -1 as "unlabelled", as in scikit-learn's semi-supervised learning.
    Call this only where -1 would be trained on as a true label. The regressor always calls it, and
    the classifier does if the source has the class -1.

    Args:
        labels: A column of ``labels_by_position``, which has left out the rows of None or NaN.
        n_target_rows: The number of rows of ``X_target``.
    """
    has_entry_for_every_row = len(labels) == n_target_rows
    if has_entry_for_every_row and (labels == -1).mean() > 0.5:
        raise InputError(
            "y_target is mostly -1, which here is also a label. Mark the rows that have none with "
            "None or NaN, or give a dict of the others."
        )


def _as_label_table(
    y_target: TargetLabelsLike, X_target: Matrix, target_index: pd.Index, n_outputs: int
) -> pd.DataFrame:
    """Return any form of ``y_target`` as a table, whose index names rows of ``target_index``."""
    if isinstance(y_target, Mapping):
        values = np.array(list(y_target.values()), object)
        return pd.DataFrame(values.reshape(len(y_target), n_outputs), index=list(y_target))

    if isinstance(y_target, pd.Series | pd.DataFrame):
        # If ``X_target`` is a plain matrix, labels for all of its rows go by position instead.
        goes_by_index = isinstance(X_target, pd.DataFrame) or len(y_target) != len(target_index)
        if goes_by_index:
            table = pd.DataFrame(y_target).astype(object)
            return table.set_axis(range(n_outputs), axis=1)

    check_consistent_length(X_target, y_target)
    if isinstance(y_target, Tensor):
        y_target = as_array(y_target)
    values = np.asarray(y_target, object)
    return pd.DataFrame(values.reshape(len(target_index), n_outputs), index=target_index)


def _check_rows_match(label_index: pd.Index, target_index: pd.Index) -> None:
    """Refuse labels unless each names exactly one row of the target."""
    unknown_rows = label_index.difference(target_index)
    if len(unknown_rows):
        raise InputError(f"y_target names rows that X_target lacks: {short_list(unknown_rows)}.")
    if not (target_index.is_unique and label_index.is_unique):
        raise InputError("y_target is matched by index, and an index repeats. Reset it.")


def _split_by_source(
    X: Matrix, y: pd.Series | pd.DataFrame, source_ids: VectorLike
) -> dict[object, tuple[Matrix, Matrix]]:
    """Return each source's rows and labels, in the sorted order of the ids."""
    check_consistent_length(X, source_ids)
    id_of_row = column_or_1d(source_ids)
    pair_of_id = {}
    for source_id in np.unique(id_of_row):
        indices = np.flatnonzero(id_of_row == source_id)
        pair_of_id[source_id] = (_take_rows(X, indices), _take_rows(y, indices))
    return pair_of_id


def _label_columns(X: Matrix, y: pd.Series | pd.DataFrame) -> list[str]:
    """Return the name or the column names of ``y``, if they could be further columns of ``X``.

    They could if ``X`` is a DataFrame, and they are all texts that it lacks. Otherwise the list is
    empty.
    """
    if not isinstance(X, pd.DataFrame):
        return []
    names = [y.name] if isinstance(y, pd.Series) else list(y.columns)
    if all(isinstance(name, str) and name not in X for name in names):
        return names
    return []


def _with_default_index(rows: Matrix | pd.Series | None) -> Matrix | pd.Series | None:
    """Return a pandas object with its rows numbered from 0, and anything else as it is."""
    if isinstance(rows, pd.Series | pd.DataFrame):
        return rows.reset_index(drop=True)
    return rows


def _take_rows(rows: Matrix | pd.Series, indices: np.ndarray) -> Matrix | pd.Series:
    """Return the rows at some positions. Those of a pandas object are numbered from 0 again."""
    if isinstance(rows, pd.Series | pd.DataFrame):
        return rows.iloc[indices].reset_index(drop=True)
    return rows[indices]
