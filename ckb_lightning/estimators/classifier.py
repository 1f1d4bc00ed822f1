"""The classifier with scikit-learn's interface.

The fitted model, ``predictor_``, knows its classes as text and in an order of its own. This module
translates between those *outputs* and scikit-learn's ``classes_``, which are the user's labels in
their own type, sorted. Its ``Schema`` names the outputs, and a ``Recipe`` holds the method's
settings.

The base class ``AdaptiveEstimator`` checks the rows in ``_validate_domains``, and gives logits in
``_predict_scores``. Its ``_fit_predictor`` runs the fit, calls the overrides ``_extend_schema`` and
``_extend_recipe`` on the way, and sets most fitted attributes.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from ckb_lightning.core.defaults import DEFAULT_FALSE_UNKNOWN_RATE
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION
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
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.labelling.network_learner import DEFAULT_STEPS
from ckb_lightning.labelling.novelty import check_false_unknown_rate
from ckb_lightning.readers.labels import class_key, class_labels
from ckb_lightning.readers.python_objects import as_array


class AdaptiveClassifier(ClassifierMixin, AdaptiveEstimator):
    """A classifier that learns from a labelled source, and adapts to an unlabelled target.

    The *stack* combines linear models and boosted trees, and does not adapt. Beside it, an
    *ensemble* of simple models, the *learners*, gives pseudo-labels to the target, and a small
    network learns those. A prediction is a weighted mean of the stack's and that adapted network's,
    in which the network counts only as far as the data supports. Some data, such as very wide rows,
    gets no stack.

    It takes arrays, sparse matrices, and DataFrames with categories, dates and missing values. They
    are read and checked as a file is, so ``ckb fit`` gives the same model for the same data and
    seed. To predict numbers, use ``AdaptiveRegressor``.

    Args:
        learners: The learners of the ensemble, by name. By default they are those of
            ``labelling.default_panel()``.
        open_set: Whether to add a class for target rows that fit none of the source's classes.
        unknown_label: The label of the class that ``open_set`` adds. By default it is ``"unknown"``
            among names, and -1 among numbers.
        false_unknown_rate: With ``open_set``, about what fraction of the rows of known classes may
            be called unknown, between 0 and 1.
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
        classes_: The labels, sorted, in the order of ``predict_proba``'s columns. They include any
            that ``y_target`` or ``open_set`` added.
        predictor_: The fitted model as a ``Predictor``, to save, export or monitor.
        diagnosis_: A ``Diagnosis`` with the estimated accuracy on the target, what moved between
            the domains, and any issues.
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
        >>> from ckb_lightning import AdaptiveClassifier
        >>> rng = np.random.default_rng(0)
        >>> centres = np.repeat([[0.0, 0.0], [3.0, 3.0]], 30, axis=0)
        >>> X = centres + rng.normal(size=(60, 2))
        >>> y = np.repeat(["low", "high"], 30)
        >>> X_target = centres + 1 + rng.normal(size=(60, 2))
        >>> model = AdaptiveClassifier(steps=50, random_state=0).fit(X, y, X_target=X_target)
        >>> model.predict([[1.0, 1.0], [4.0, 4.0]]).tolist()
        ['low', 'high']
    """

    task = CLASSIFICATION

    def __init__(
        self,
        learners: Mapping[str, Learner] | None = None,
        *,
        open_set: bool = False,
        unknown_label: Any = None,
        false_unknown_rate: float = DEFAULT_FALSE_UNKNOWN_RATE,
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
        self.open_set = open_set
        self.unknown_label = unknown_label
        self.false_unknown_rate = false_unknown_rate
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
        """Learn the source, and adapt to the target if there is one. ``open_set`` needs a target.

        Args:
            X: The source's rows, of shape (n_samples, n_features): an array, a tensor, a sparse
                matrix or a DataFrame. Dense data may have missing values.
            y: The class of every source row, of shape (n_samples,), as names or numbers.
            sample_weight: How much each source row counts, of shape (n_samples,), or the name of
                a column of ``X``, which is then no input. A row of weight 3 counts as three copies.
            X_target: The target's rows, of shape (n_target_samples, n_features). It may be a
                DataFrame only if ``X`` is one, and its columns are then matched by name.
            y_target: The classes of a few target rows, to train on. Give a dict or a Series by row,
                where a DataFrame's rows go by its index. Or give an entry for every row, with None
                or NaN where there is no label, or -1 if that is no class of the source.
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
        labels = _validate_labels(y)
        source_classes = np.unique(labels)
        target_labels = _labelled_target_rows(y_target, X_target, source_classes)
        unknown_label = self._choose_unknown_label(source_classes, X_target)

        # The checks made ``y`` an array. Its name is put back, as the model remembers that as the
        # name of its label column.
        named_labels = pd.Series(labels, name=getattr(y, "name", None))
        self._fit_predictor(
            X, named_labels, X_target, target_labels, source_ids, groups, sample_weight
        )

        output_labels = _labels_of_outputs(self.predictor_.schema, source_classes, unknown_label)
        # For each of ``classes_``, the index of the predictor's output for it.
        self._output_of_class = np.argsort(output_labels, kind="stable")
        self.classes_ = output_labels[self._output_of_class]
        return self

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return each row's class, in the type that the labels came in.

        Args:
            X: Any rows from the target's domain, of shape (n_samples, n_features).

        Returns:
            One of ``classes_`` for each row, of shape (n_samples,).
        """
        logits = self._predict_scores(X)
        # ``decode`` takes the likeliest output. Only if the user has since set a decision threshold
        # on ``predictor_`` does it go by that, and so differ from the peak of ``predict_proba``.
        predicted_outputs = self.predictor_.decode(logits).predictions.numpy()
        class_of_output = np.argsort(self._output_of_class)  # The inverse permutation.
        return self.classes_[class_of_output[predicted_outputs]]

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Return each row's probability of each class.

        Args:
            X: Any rows from the target's domain, of shape (n_samples, n_features).

        Returns:
            Probabilities of shape (n_samples, n_classes), in the order of ``classes_``.
        """
        probabilities = self._predict_scores(X).softmax(1).numpy()
        return probabilities[:, self._output_of_class]

    def unknown_score(self, X: MatrixLike) -> np.ndarray:
        """Return how poorly each row fits the known classes.

        Args:
            X: Any rows from the target's domain, of shape (n_samples, n_features).

        Returns:
            The logit of the unknown class less the highest logit of a known one, of shape
            (n_samples,). Above 0, the row is unknown.

        Raises:
            InputError: If ``open_set`` is False.
        """
        if not self.open_set:
            raise InputError("Only a model with open_set=True scores unknown rows. Fit one.")
        logits = self._predict_scores(X).numpy()
        unknown_index = self.predictor_.schema.unknown_index
        assert unknown_index is not None
        known_logits = np.delete(logits, unknown_index, axis=1)
        return logits[:, unknown_index] - known_logits.max(1)

    def _choose_unknown_label(self, source_classes: np.ndarray, X_target: Matrix | None) -> object:
        """Check the arguments of ``open_set``, and return its class's label, or None without it."""
        if not self.open_set:
            return None
        check_false_unknown_rate(self.false_unknown_rate)
        if X_target is None:
            raise InputError("open_set finds unknown rows in a target. Pass X_target.")

        label = self.unknown_label
        if label is None:
            classes_are_numbers = source_classes.dtype.kind in "biuf"
            label = -1 if classes_are_numbers else "unknown"
        if label in source_classes.tolist():
            raise InputError(f"The source has the class {label!r}. Give another unknown_label.")
        _check_same_type(label, source_classes)
        return label

    def _extend_schema(self, schema: Schema) -> Schema:
        """Return the schema with an output for unknown rows, if ``open_set`` asks for one."""
        if not self.open_set or self.unknown_label is None:
            # No ordinary class is ``added``. With ``open_set``, the schema adds an output for
            # unknown rows, and chooses its name.
            return schema.extended(added=[], unknown=self.open_set)

        # With ``unknown=True`` the schema would name the output itself. So the user's label is
        # added as an ordinary class, and then moved from the ``added`` classes to ``unknown``.
        (name,) = class_labels([self.unknown_label])  # The label as text.
        with_new_class = schema.extended(added=[name], unknown=False)
        return replace(with_new_class, added=[], unknown=name)

    def _extend_recipe(self, recipe: Recipe, schema: Schema) -> Recipe:
        """Return the method's settings with the output for unknown rows, if there is one."""
        return replace(
            recipe, unknown=schema.unknown_index, false_unknown_rate=self.false_unknown_rate
        )


def _validate_labels(y: VectorLike) -> np.ndarray:
    """Return the source's labels as (n_samples,), after scikit-learn's checks for a classifier."""
    if isinstance(y, Tensor):
        y = as_array(y)
    labels = column_or_1d(y, warn=True)  # A column (n_samples, 1) is flattened, with a warning.
    # This refuses NaN. With ``dtype=None`` the labels keep their type, and may be text.
    labels = check_array(labels, ensure_2d=False, dtype=None, input_name="y")
    check_classification_targets(labels)
    return labels


def _labelled_target_rows(
    y_target: TargetLabelsLike | None, X_target: Matrix | None, source_classes: np.ndarray
) -> dict[int, object]:
    """Return the class of each labelled target row, by the row's position.

    Unless it is a class, -1 marks an unlabelled row, as in scikit-learn's semi-supervised learning.
    """
    label_table = labels_by_position(y_target, X_target, n_outputs=1)
    labels = label_table[0]
    if -1 not in source_classes.tolist():
        labels = labels[labels != -1]
    elif X_target is not None:  # Here -1 is a class, and it may have been meant as the mark.
        refuse_minus_one_as_mark(labels, X_target.shape[0])
    return labels.to_dict()


def _labels_of_outputs(
    schema: Schema, source_classes: np.ndarray, unknown_label: object
) -> np.ndarray:
    """Return the label of each of the predictor's outputs, in the source's type where it can be.

    The source's classes are the first outputs. Any that ``open_set`` or ``y_target`` added follow.
    """
    # ``class_labels`` turns labels into names, as the predictor has them. ``class_key`` turns a
    # name into a form that is the same for "5" and for "5.0". The predictor has one output for two
    # such labels, and ``setdefault`` gives it the first of them.
    class_index_of_key: dict[str, int] = {}
    for index, name in enumerate(class_labels(source_classes)):
        class_index_of_key.setdefault(class_key(name), index)
    output_keys = [class_key(name) for name in schema.outputs]
    class_indices = [class_index_of_key[key] for key in output_keys if key in class_index_of_key]
    source_labels = source_classes[class_indices]

    added_labels = []
    for name in schema.outputs[len(source_labels) :]:
        label = unknown_label
        if name != schema.unknown:
            label = _parse_added_class(name, source_classes)
        _check_same_type(label, source_classes)
        added_labels.append(label)
    if not added_labels:
        return source_labels

    # With None NumPy chooses the dtype anew, as the source's may be too narrow for an added label,
    # such as a longer text. An array of objects holds any label, and stays one.
    dtype = object if source_classes.dtype == object else None
    return np.array(source_labels.tolist() + added_labels, dtype)


def _parse_added_class(name: str, source_classes: np.ndarray) -> str | int:
    """Return the name of a class that ``y_target`` added, as an int if the labels are numbers.

    A name that is no whole number stays text.
    """
    if isinstance(source_classes[0], str) or not name.lstrip("-").isdigit():
        return name
    return int(name)


def _check_same_type(label: object, source_classes: np.ndarray) -> None:
    """Refuse a text among numbers, or a number among texts, as one array cannot keep both."""
    if isinstance(label, str) != isinstance(source_classes[0], str):
        raise InputError(
            f"y has labels such as {source_classes.tolist()[0]!r}, and y_target or unknown_label "
            f"has {label!r}. Give them all as text, or all as numbers."
        )
