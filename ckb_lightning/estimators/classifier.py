"""The estimator of classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.estimators.base import AdaptiveEstimator
from ckb_lightning.estimators.data import labels_by_position, refuse_minus_one_as_mark
from ckb_lightning.labelling import Learner
from ckb_lightning.labelling.adaptation import STEPS, Recipe
from ckb_lightning.labelling.novelty import check_rate
from ckb_lightning.readers.labels import class_key, class_labels
from ckb_lightning.readers.python_objects import as_array


class AdaptiveClassifier(ClassifierMixin, AdaptiveEstimator):
    """Learns classes from a labelled source, adapted to an unlabelled target.

    It takes arrays, sparse matrices, and DataFrames with categories, dates and gaps. They are read
    and checked as a file is, so ``ckb fit`` gives the same model for the same data and seed.

    Args:
        learners: The ensemble, by name. By default it is ``labelling.default_panel()``.
        open_set: Add a class for target rows that fit none of the source's.
        unknown_label: That class. By default it is ``"unknown"`` among names, and -1 among numbers.
        false_unknown_rate: About what share of the known rows may get that class.
        blend: Start from the stack, which does not adapt. Without it, the ensemble alone decides.
        steps: How long each of the small networks trains.
        random_state: A seed, as elsewhere in scikit-learn.
        exclude_columns: Columns to leave out. Those of an array are called "column 0" and so on.
        categorical_columns: Columns of codes, which would otherwise be read as numbers.
        missing_values: Words or codes for a missing number or label, in place of NA and the like.
        allow_leakage: Train on a column even though it gives the label away.
        decimal: The decimal mark of numbers that come as text, where they leave it in doubt.
        dayfirst: Whether 1/2/24 is in February, where the other dates leave it in doubt.

    Attributes:
        predictor_: The fitted model, to save, export or monitor.
        classes_: The labels, sorted, in the order of ``predict_proba``'s columns.
        adaptation_: The adapted network's share of a prediction. The stack has the rest.
        diagnosis_: The estimate of the accuracy on the target, what moved, and any issues.
        learner_weights_: Each learner's share of the pseudo-labels.
        source_weights_: With several sources, each one's share, in the sorted order of their ids.
    """

    task = CLASSIFICATION

    def __init__(
        self,
        learners: Mapping[str, Learner] | None = None,
        *,
        open_set: bool = False,
        unknown_label: Any = None,
        false_unknown_rate: float = 0.1,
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
        self.open_set = open_set
        self.unknown_label = unknown_label
        self.false_unknown_rate = false_unknown_rate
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
        """Learn the source, and adapt to the target. With no target, it is an ordinary classifier.

        Args:
            X: The source's rows.
            y: Their labels.
            X_target: The target's rows, with the same columns.
            y_target: Labels of a few of them, to train on. Give a dict or a Series by row, or an
                entry for every row, with None, NaN or -1 where there is no label.
            source_ids: With several sources, the name or number of each row's source.
        """
        X, X_target = self._checked_domains(X, y, X_target, y_target)
        labels = column_or_1d(as_array(y) if isinstance(y, Tensor) else y, warn=True)
        labels = check_array(labels, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(labels)
        known = np.unique(labels)

        given = labels_by_position(y_target, X_target, 1)[0]
        if -1 not in known.tolist():
            given = given[given != -1]
        elif X_target is not None:
            refuse_minus_one_as_mark(given, X_target.shape[0])
        unknown_label = self._unknown_label(known, X_target)

        named_labels = pd.Series(labels, name=getattr(y, "name", None))
        self._fit(X, named_labels, X_target, given.to_dict(), source_ids)
        outputs = _typed_outputs(self.predictor_.schema, known, unknown_label)
        self._order = np.argsort(outputs, kind="stable")
        self.classes_ = outputs[self._order]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability, (n, classes), for any rows from the target's domain."""
        return self._scores(X).softmax(1).numpy()[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's class, in the type that the labels came in."""
        scores = self._scores(X)
        outputs = self.predictor_.decode(scores).predictions.numpy()
        return self.classes_[np.argsort(self._order)[outputs]]

    def unknown_score(self, X: Any) -> np.ndarray:
        """Return how poorly each row fits the known classes. Above 0, it is unknown."""
        if not self.open_set:
            raise InputError("Only a model with open_set=True scores unknown rows. Fit one.")
        logits = self._scores(X).numpy()
        unknown = self.predictor_.schema.unknown_index
        assert unknown is not None
        return logits[:, unknown] - np.delete(logits, unknown, 1).max(1)

    def _unknown_label(self, known: np.ndarray, X_target: Any) -> Any:
        if not self.open_set:
            return None
        check_rate(self.false_unknown_rate)
        if X_target is None:
            raise InputError("open_set finds unknown rows in a target. Pass X_target.")
        label = self.unknown_label
        if label is None:
            label = -1 if known.dtype.kind in "biuf" else "unknown"
        if label in known.tolist():
            raise InputError(f"The source has the class {label!r}. Give another unknown_label.")
        _check_same_type(label, known)
        return label

    def _extended(self, schema: Schema) -> Schema:
        if not self.open_set or self.unknown_label is None:
            return schema.extended([], self.open_set)
        (name,) = class_labels([self.unknown_label])
        return replace(schema.extended([name], False), added=[], unknown=name)

    def _for_schema(self, recipe: Recipe, schema: Schema) -> Recipe:
        rate = self.false_unknown_rate
        return replace(recipe, unknown=schema.unknown_index, false_unknown_rate=rate)


def _typed_outputs(schema: Schema, known: np.ndarray, unknown_label: Any) -> np.ndarray:
    """Return the predictor's class names as labels, in the type of the source's if that can be."""
    names = [class_key(name) for name in class_labels(known)]
    places = {name: place for place, name in reversed(list(enumerate(names)))}
    own = known[[places[class_key(name)] for name in schema.outputs if class_key(name) in places]]
    further = []
    for name in schema.outputs[len(own) :]:
        label = unknown_label if name == schema.unknown else _as_label(name, known)
        _check_same_type(label, known)
        further.append(label)
    if not further:
        return own
    return np.array(own.tolist() + further, object if known.dtype == object else None)


def _as_label(name: str, known: np.ndarray) -> Any:
    """Return a class that ``y_target`` added as a number, if it and the ``known`` ones are."""
    if isinstance(known[0], str) or not name.lstrip("-").isdigit():
        return name
    return int(name)


def _check_same_type(label: Any, known: np.ndarray) -> None:
    if isinstance(label, str) != isinstance(known[0], str):
        raise InputError(
            f"y has labels such as {known.tolist()[0]!r}, and y_target or unknown_label has "
            f"{label!r}. Give them all as text, or all as numbers."
        )
