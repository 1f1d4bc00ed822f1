"""An estimator's ``feature_importances_``: a permutation importance for each column of its ``X``.

The model knows a table by its *fields*, one for each column that it takes. A column of ``X`` that
was left out has no field, and a column of lists has one for each place in the lists.
"""

import numpy as np
import pandas as pd

from ckb_lightning.core.schema import positional_names
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.estimators.data import Matrix
from ckb_lightning.evaluation.columns import input_slices
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.prediction.summaries import column_importances
from ckb_lightning.readers.sheets import plain_frame

#: A wider matrix gets no importances, as each column costs a pass over some rows.
MAX_MATRIX_COLUMNS = 1000


def feature_importances(predictor: Predictor, data: DomainPair, X: Matrix) -> np.ndarray | None:
    """Return a fraction for each column of ``X``, which sum to 1, or None if it is too wide."""
    schema = predictor.schema
    n_columns = X.shape[1]
    if not schema.fields and n_columns > MAX_MATRIX_COLUMNS:
        return None

    splits = [data.split("train")]
    if data.target is not None:
        splits.insert(0, data.split("target"))
    if not schema.fields:
        column_slices = [slice(index, index + 1) for index in range(n_columns)]
        return np.array(column_importances(predictor, splits, column_slices))

    importances = column_importances(predictor, splits, input_slices(schema))
    by_field = dict(zip([field.name for field in schema.fields], importances, strict=True))
    totals = [sum(by_field.get(name, 0.0) for name in names) for names in _field_names(X)]
    return np.array(totals)


def _field_names(X: Matrix) -> list[list[str]]:
    """Return for each column of ``X`` the names that its fields would have."""
    if not isinstance(X, pd.DataFrame):
        return [[name] for name in positional_names(X.shape[1])]

    names = []
    for index in range(X.shape[1]):
        first_filled_cell = X.iloc[:, [index]].dropna()[:1].reset_index(drop=True)
        names.append(list(plain_frame("X", first_filled_cell).columns))
    return names
