"""What both estimators do: hand their arguments to the readers, and the result to a Predictor."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)
from torch import Tensor

from ckb_lightning.advice.assessment import Training, assess_fit
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import plain_float32
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import Task
from ckb_lightning.data.loaders import Split
from ckb_lightning.estimators.callers import check_callers
from ckb_lightning.estimators.data import ArrayPair
from ckb_lightning.labelling import Diagnosis, Learner
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.networks import Network, build_backbone
from ckb_lightning.prediction.one_pass_fit import adapt_predictor
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.python_objects import as_array, check_same_index

#: The arguments that say how to read the columns. ``PairedDataModule`` has the same.
_READING = (
    "exclude_columns",
    "categorical_columns",
    "missing_values",
    "allow_leakage",
    "decimal",
    "dayfirst",
)


class AdaptiveEstimator(BaseEstimator):
    """The base of ``AdaptiveClassifier`` and ``AdaptiveRegressor``."""

    # A Pipeline passes these on without being asked to.
    __metadata_request__fit: ClassVar = {"X_target": True, "y_target": True, "source_ids": True}

    task: ClassVar[Task]
    learners: Mapping[str, Learner] | None
    blend: bool
    steps: int
    random_state: Any

    def recipe(self) -> Recipe:
        """Return the method's settings. Unless ``random_state`` is a number, a seed is drawn."""
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        return Recipe(self.learners, self.blend, self.steps, int(seed))

    def reading(self) -> dict[str, Any]:
        """Return the arguments that say how to read the columns."""
        return {name: getattr(self, name) for name in _READING}

    def diagnose(self, X: Any) -> Diagnosis:
        """Say whether later rows have drifted from the fit's target, and what scores to expect."""
        check_is_fitted(self)
        return self.predictor_.diagnose(self._checked_rows(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    def _fit(
        self, X: Any, y: Any, X_target: Any, target_labels: dict[int, Any], source_ids: Any
    ) -> None:
        """Fit ``predictor_`` to inputs that ``_checked_domains`` has passed."""
        recipe = self.recipe()
        reading = self.reading()
        data = ArrayPair(X, y, X_target, target_labels, source_ids, task=self.task.name, **reading)
        with plain_float32(recipe.seed):
            data.read_as(self._extended(data.infer_schema(self.task)))
            schema = data.add_classes(warm_start=False)
            data.begin_fit(needs_target=False)
            backbone = build_backbone(None, pretrained=False)
            backbone.description["width"] = schema.shape[0]
            predictor = Predictor(Network.for_embedding(backbone, len(schema.outputs)), schema)
            predictor.network.adopt(schema)
            result = adapt_predictor(predictor, data, self._for_schema(recipe, schema))
            self.diagnosis_ = assess_fit(predictor, data, Training(recipe.steps)).diagnosis

        self.predictor_ = predictor
        self.adaptation_ = predictor.estimates.adaptation or 0.0
        self.learner_weights_ = result.learner_weights
        self.source_weights_ = predictor.estimates.source_weights

    def _extended(self, schema: Schema) -> Schema:
        """Return the source's schema with any outputs that this estimator's arguments add."""
        return schema

    def _for_schema(self, recipe: Recipe, schema: Schema) -> Recipe:
        """Return the recipe with whatever depends on the schema."""
        return recipe

    def _scores(self, X: Any) -> Tensor:
        """Return each row's logits or values, in the order of the predictor's outputs."""
        check_is_fitted(self)
        domain = self.predictor_.read(self._checked_rows(X))
        batches = self.predictor_.batches_of(Split(domain.rows, np.arange(len(domain))))
        return torch.cat([batch.scores.cpu() for batch in batches]).double()

    def _checked_domains(self, X: Any, y: Any, X_target: Any, y_target: Any) -> tuple[Any, Any]:
        """Return ``X`` and ``X_target``, after scikit-learn's checks of ``fit``'s arguments."""
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None.")
        if X_target is None and y_target is not None:
            raise InputError("y_target labels rows of X_target. Pass that too.")
        if X_target is not None:
            check_callers(self, X_target, y_target)
        if isinstance(X_target, pd.DataFrame) and not isinstance(X, pd.DataFrame):
            raise InputError("X_target is a DataFrame and X is not. Pass both in the same form.")
        X = self._checked_rows(X, reset=True)
        check_consistent_length(X, y)
        check_same_index("X", X, y)
        if X_target is None:
            return X, None
        try:
            return X, self._checked_rows(X_target)
        except ValueError as error:
            raise InputError(f"X_target does not suit X: {error}") from error

    def _checked_rows(self, X: Any, reset: bool = False) -> Any:
        """Return a matrix of numbers, or if the fit had one a DataFrame with its own types."""
        if isinstance(X, Tensor):
            X = as_array(X)
        if reset:
            self._columns = list(X.columns) if isinstance(X, pd.DataFrame) else None
        if self._columns is None:
            _refuse_texts(X)
            accepted = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
            return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan", **accepted)
        if reset:
            validate_data(self, X, skip_check_array=True)
        if not isinstance(X, pd.DataFrame):
            X = check_array(X, dtype=None, ensure_all_finite=False)
            validate_data(self, X, reset=False, skip_check_array=True)
            X = pd.DataFrame(X, columns=self._columns).infer_objects()
        if X.empty:
            raise InputError(f"The DataFrame has the shape {X.shape}. Pass rows and columns.")
        return X


def _refuse_texts(X: Any) -> None:
    """Raise an ``InputError`` that names the remedy, if ``X`` is a path or an array with words."""
    if isinstance(X, str | os.PathLike):
        raise InputError(
            "The estimators take data in memory. Read the file, or give its path to from_config "
            "or to predictor_.predict."
        )
    if isinstance(X, np.ndarray) and X.dtype.kind in "OU":
        try:
            X.astype(float)
        except ValueError as error:
            raise InputError(f"{error}. Pass categories and dates in a DataFrame.") from error
