"""The estimator of numbers."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import REGRESSION
from ckb_lightning.estimators.base import AdaptiveEstimator
from ckb_lightning.estimators.data import labels_by_position, refuse_minus_one_as_mark
from ckb_lightning.labelling import Learner
from ckb_lightning.labelling.adaptation import STEPS
from ckb_lightning.readers.python_objects import as_array


class AdaptiveRegressor(RegressorMixin, AdaptiveEstimator):
    """Learns one or several numbers from a labelled source, adapted to an unlabelled target.

    It takes the same inputs as ``AdaptiveClassifier``, and the same arguments on how to read them.

    Args:
        learners: The ensemble, by name. By default it is ``labelling.default_panel(False)``.
        blend: Start from the stack, which does not adapt. Without it, the ensemble alone decides.
        steps: How long each of the small networks trains.
        random_state: A seed, as elsewhere in scikit-learn.

    Attributes:
        predictor_: The fitted model, to save, export or monitor.
        adaptation_: The adapted network's share of a prediction. The stack has the rest.
        deviation_: Each output's expected root-mean-square error on the target, or None.
        diagnosis_: What moved, any issues, and the ``expected`` mean absolute error.
    """

    task = REGRESSION

    def __init__(
        self,
        learners: Mapping[str, Learner] | None = None,
        *,
        blend: bool = True,
        steps: int = STEPS,
        random_state: Any = None,
        exclude_columns: list[str] | None = None,
        categorical_columns: list[str] | None = None,
        missing_values: list[str | int | float] | None = None,
        allow_leakage: bool = False,
        decimal: Literal[".", ","] | None = None,
        dayfirst: bool | None = None,
    ) -> None:
        self.learners = learners
        self.blend = blend
        self.steps = steps
        self.random_state = random_state
        self.exclude_columns = exclude_columns
        self.categorical_columns = categorical_columns
        self.missing_values = missing_values
        self.allow_leakage = allow_leakage
        self.decimal = decimal
        self.dayfirst = dayfirst

    def fit(
        self, X: Any, y: Any, *, X_target: Any = None, y_target: Any = None, source_ids: Any = None
    ) -> Self:
        """Learn the source, and adapt to the target.

        The arguments are those of ``AdaptiveClassifier.fit``. In ``y_target``, None or NaN marks a
        row with no label.
        """
        X, X_target = self._checked_domains(X, y, X_target, y_target)
        values = as_array(y) if isinstance(y, Tensor) else y
        try:
            values = check_array(values, ensure_2d=False, dtype=np.float64, input_name="y")
        except ValueError as error:
            raise InputError(f"{error}. Give numbers as y, or use AdaptiveClassifier.") from error
        self._label_shape = values.shape[1:]
        names = None
        if isinstance(y, pd.Series | pd.DataFrame):
            names = pd.DataFrame(y).columns
        labels = pd.DataFrame(values.reshape(len(values), -1), columns=names)

        given = labels_by_position(y_target, X_target, labels.shape[1])
        if X_target is not None:
            refuse_minus_one_as_mark(given[0], X_target.shape[0])
        target_labels = dict(zip(given.index, given.to_numpy(), strict=True))

        self._fit(X, labels, X_target, target_labels, source_ids)
        deviation = self.predictor_.estimates.deviation
        self.deviation_ = np.array(deviation) if deviation else None
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the values, in the labels' own units and shape."""
        return self._scores(X).numpy().reshape(-1, *self._label_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
