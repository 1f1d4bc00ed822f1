"""The regressor with scikit-learn's interface.

This module checks and shapes the labels. The base class ``AdaptiveEstimator`` does the rest: it
checks the rows in ``_validate_domains``, sets most fitted attributes in ``_fit_predictor``, and
runs the model in ``_predict_scores``.
"""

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
from ckb_lightning.estimators.data import (
    Matrix,
    MatrixLike,
    TargetLabelsLike,
    VectorLike,
    labels_by_position,
    refuse_minus_one_as_mark,
)
from ckb_lightning.labelling import Learner
from ckb_lightning.labelling.network_learner import DEFAULT_STEPS
from ckb_lightning.readers.python_objects import as_array


class AdaptiveRegressor(RegressorMixin, AdaptiveEstimator):
    """A regressor that learns from a labelled source, and adapts to an unlabelled target.

    It predicts one number or several. The *stack* combines linear models and boosted trees, and
    does not adapt. Beside it, an *ensemble* of simple models, the *learners*, gives pseudo-labels
    to the target, and a small network learns those. A prediction is a weighted mean of the stack's
    and that adapted network's, in which the network counts only as far as the data supports. Some
    data, such as very wide rows, gets no stack.

    It takes arrays, sparse matrices, and DataFrames with categories, dates and missing values. They
    are read and checked as a file is. To predict classes, use ``AdaptiveClassifier``.

    Args:
        learners: The learners of the ensemble, by name. By default they are those of
            ``labelling.default_panel(classes=False)``.
        adapt: With False, the model is the one that did not adapt, against which every gain is
            measured. A target then serves to estimate its quality.
        blend: Whether to blend the adapted network with the stack. Otherwise no stack is fitted.
        steps: The number of training steps of each small network. Some learners are such networks.
        random_state: An int for the same model in every fit, a ``RandomState`` to draw a seed from,
            or None to draw one from NumPy's global generator.
        exclude_columns: Columns to leave out. Those of an array are called "column 0" and so on.
        categorical_columns: Columns of codes, which would otherwise be read as numbers.
        numeric_columns: Columns of measurements, which would otherwise be left out as ids.
        missing_values: Words or codes for a missing number or label, in place of NA and the like.
        allow_leakage: Whether to train on a column that gives the label away, which is otherwise an
            error.
        decimal: The decimal mark of numbers that come as text, where they leave it in doubt.
        dayfirst: Whether 1/2/24 is in February, where the other dates leave it in doubt.

    Attributes:
        predictor_: The fitted model as a ``Predictor``, to save, export or monitor.
        deviation_: Each output's expected root-mean-square error on the target, of shape
            (n_outputs,) and in the labels' units. It is None if the fit could not estimate it.
        diagnosis_: A ``Diagnosis`` with what moved between the domains, any issues, and the
            ``expected`` mean absolute error, beside that of the model that did not adapt.
        adaptation_: The adapted network's weight in a prediction, from 0 to 1. The stack has the
            rest. It is 0 if the fit chose not to adapt, or had too few target rows or none.
        learner_weights_: Each learner's weight in the pseudo-labels, by name.
        source_weights_: With several sources, each one's weight in the pseudo-labels, in the sorted
            order of their ids.
        feature_importances_: How far the predictions change when each column of ``X`` is shuffled,
            as fractions that sum to 1. A matrix of over 1,000 columns has none.
        n_features_in_: The number of columns of ``X``.
        feature_names_in_: The names of the columns, if ``X`` was a DataFrame with text for names.

    Example:
        >>> import numpy as np
        >>> from ckb_lightning import AdaptiveRegressor
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(100, 2))
        >>> y = 3 * X[:, 0] + rng.normal(size=100)
        >>> X_target = rng.normal(size=(60, 2))
        >>> model = AdaptiveRegressor(steps=50, random_state=0).fit(X, y, X_target=X_target)
        >>> model.predict(X_target).shape
        (60,)
    """

    task = REGRESSION

    def __init__(
        self,
        learners: Mapping[str, Learner] | None = None,
        *,
        adapt: bool = True,
        blend: bool = True,
        steps: int = DEFAULT_STEPS,
        random_state: Any = None,
        exclude_columns: list[str] | None = None,
        categorical_columns: list[str] | None = None,
        numeric_columns: list[str] | None = None,
        missing_values: list[str | int | float] | None = None,
        allow_leakage: bool = False,
        decimal: Literal[".", ","] | None = None,
        dayfirst: bool | None = None,
    ) -> None:
        self.learners = learners
        self.adapt = adapt
        self.blend = blend
        self.steps = steps
        self.random_state = random_state
        self.exclude_columns = exclude_columns
        self.categorical_columns = categorical_columns
        self.numeric_columns = numeric_columns
        self.missing_values = missing_values
        self.allow_leakage = allow_leakage
        self.decimal = decimal
        self.dayfirst = dayfirst

    def fit(
        self,
        X: MatrixLike,
        y: VectorLike,
        sample_weight: VectorLike | str | None = None,
        *,
        X_target: MatrixLike | None = None,
        y_target: TargetLabelsLike | None = None,
        source_ids: VectorLike | None = None,
        groups: VectorLike | str | None = None,
    ) -> Self:
        """Learn the source, and adapt to the target. With no target, it is an ordinary regressor.

        Args:
            X: The source's rows, of shape (n_samples, n_features): an array, a tensor, a sparse
                matrix or a DataFrame. Dense data may have missing values.
            y: The values of every source row, of shape (n_samples,) or (n_samples, n_outputs).
            sample_weight: How much each source row counts, of shape (n_samples,), or the name of
                a column of ``X``, which is then no input. A row of weight 3 counts as three copies.
            X_target: The target's rows, of shape (n_target_samples, n_features). It may be a
                DataFrame only if ``X`` is one, and its columns are then matched by name.
            y_target: The values of a few target rows, to train on. Give a dict or a Series by row,
                where a DataFrame's rows go by its index. Or give an entry for every row, with None
                or NaN where there is no label. Here -1 is a value, and marks no row as unlabelled.
                A label for every row, with mostly -1, is refused as a likely mistake.
            source_ids: With several sources, the name or number of each row's source, of shape
                (n_samples,).
            groups: Which source rows belong together, such as one patient's visits, of shape
                (n_samples,). Cross-validation keeps them together. It may be a column of ``X`` or
                that column's name, and the column is then no input.

        Returns:
            The fitted estimator.

        Raises:
            InputError: If the data or an argument is unusable. The message names the remedy. It is
                a ``ValueError``, as are the errors of scikit-learn's own checks.
        """
        X, X_target = self._validate_domains(X, y, X_target, y_target)
        values = _validate_labels(y)
        self._label_shape = values.shape[1:]  # It is empty if ``y`` is flat.

        output_names = None
        if isinstance(y, pd.Series | pd.DataFrame):
            output_names = pd.DataFrame(y).columns  # A Series gives its name, or else 0.
        labels = pd.DataFrame(values.reshape(len(values), -1), columns=output_names)
        target_labels = _labelled_target_rows(y_target, X_target, n_outputs=labels.shape[1])

        self._fit_predictor(X, labels, X_target, target_labels, source_ids, groups, sample_weight)
        deviation = self.predictor_.estimates.deviation  # A list, which is empty if there is none.
        self.deviation_ = np.array(deviation) if deviation else None
        return self

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return each row's values, in the units of the labels.

        Args:
            X: Any rows from the target's domain, of shape (n_samples, n_features).

        Returns:
            Values of shape (n_samples,) if ``y`` was flat, and else (n_samples, n_outputs).
        """
        values = self._predict_scores(X).numpy()
        return values.reshape(-1, *self._label_shape)

    def predict_interval(
        self, X: MatrixLike, coverage: float = 0.9
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends of an interval for each row's values. Its width suits the prediction.

        Args:
            X: Any rows from the target's domain, of shape (n_samples, n_features).
            coverage: The fraction of the true values that the intervals should hold.

        Returns:
            The lower and the upper ends, each in the shape that ``predict`` gives.

        Raises:
            InputError: If ``coverage`` is not between 0 and 1, or the source was too small to
                cross-validate on and there was no target.
        """
        predictions = self._predict_scores(X)
        low, high = self.predictor_.interval_rule(coverage)(predictions)
        shape = (-1, *self._label_shape)
        return low.numpy().reshape(shape), high.numpy().reshape(shape)

    def __sklearn_tags__(self) -> Tags:
        """Tell scikit-learn that ``y``, which it calls the target, may have several columns."""
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _validate_labels(y: VectorLike) -> np.ndarray:
    """Return the source's labels as finite float64, in the shape that they came in."""
    if isinstance(y, Tensor):
        y = as_array(y)
    try:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    except ValueError as error:
        raise InputError(f"{error}. Give numbers as y, or use AdaptiveClassifier.") from error


def _labelled_target_rows(
    y_target: TargetLabelsLike | None, X_target: Matrix | None, n_outputs: int
) -> dict[int, np.ndarray]:
    """Return the values (n_outputs,) of each labelled target row, by the row's position."""
    label_table = labels_by_position(y_target, X_target, n_outputs)  # It drops unlabelled rows.
    if X_target is not None:
        # scikit-learn's users may mark unlabelled rows with -1, which would be learnt as a value.
        # A label for every row, with mostly -1, is therefore refused.
        first_output = label_table[0]  # The table's columns are the outputs, numbered from 0.
        refuse_minus_one_as_mark(first_output, X_target.shape[0])
    return dict(zip(label_table.index, label_table.to_numpy(), strict=True))
