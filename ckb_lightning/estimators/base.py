"""What the classifier and the regressor share: checking ``X``, running the fit, and predicting.

The estimators do not implement the method themselves. They hand their arguments to the readers that
``ckb fit`` uses, run the same fit, and keep the resulting ``Predictor``, which is the model that
predicts. Its ``Schema`` describes its inputs and outputs. A ``Recipe`` holds the method's settings,
such as the *learners*, which are the simple models that give pseudo-labels to the target.

``X`` and ``y`` are the *source*, which has labels. ``X_target`` is the *target*, the data to adapt
to. ``y_target`` may label a few of its rows, and is trained on.
"""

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
from ckb_lightning.core.randomness import seeded_float32
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import Task
from ckb_lightning.data.split import Split
from ckb_lightning.estimators.callers import check_callers
from ckb_lightning.estimators.data import (
    ArrayPair,
    Matrix,
    MatrixLike,
    TargetLabelsLike,
    VectorLike,
)
from ckb_lightning.estimators.importances import MAX_MATRIX_COLUMNS, feature_importances
from ckb_lightning.labelling import Diagnosis, Learner
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.networks import Network, build_backbone
from ckb_lightning.prediction.one_pass_fit import adapt_predictor
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.python_objects import as_array, check_same_index

#: The arguments that say how to read the columns. ``PairedDataModule`` has the same.
_READ_SETTINGS = (
    "exclude_columns",
    "categorical_columns",
    "numeric_columns",
    "missing_values",
    "allow_leakage",
    "decimal",
    "dayfirst",
)
#: The bound on a seed that is drawn, so that the seed fits a signed integer of 32 bits.
_SEED_LIMIT = 2**31


class AdaptiveEstimator(BaseEstimator):
    """The base of ``AdaptiveClassifier`` and ``AdaptiveRegressor``, which document the arguments.

    A subclass's ``fit`` calls ``_validate_domains``, checks its own kind of labels, and then calls
    ``_fit_predictor``. Its ``predict`` builds on ``_predict_scores``.
    """

    # With scikit-learn's metadata routing, a Pipeline passes these on without being asked to.
    __metadata_request__fit: ClassVar = {
        "X_target": True,
        "y_target": True,
        "source_ids": True,
        "groups": True,
    }

    # Each subclass sets ``task``, and its ``__init__`` sets the rest and the ``_READ_SETTINGS``.
    task: ClassVar[Task]
    learners: Mapping[str, Learner] | None
    adapt: bool
    blend: bool
    steps: int
    random_state: int | np.random.RandomState | None

    def diagnose(self, X: MatrixLike) -> Diagnosis:
        """Say whether later rows have drifted from the fit's target, and what quality to expect.

        Args:
            X: A later batch, of shape (n_samples, n_features). It needs no labels.

        Returns:
            A ``Diagnosis`` like ``diagnosis_``, for these rows. Its ``issues`` include one with the
            code ``"drift"`` if they differ from the target.

        Raises:
            NotFittedError: If the estimator has not been fitted.
            InputError: If the fit had no target of 20 rows or more to compare with.
        """
        check_is_fitted(self)
        return self.predictor_.diagnose(self._validate_rows(X))

    @property
    def feature_importances_(self) -> np.ndarray:
        """How far the predictions change when each column of ``X`` is shuffled. They sum to 1."""
        check_is_fitted(self)
        if self._importances is None:
            raise AttributeError(
                f"A matrix of over {MAX_MATRIX_COLUMNS:,} columns gets no feature_importances_. "
                "Use sklearn.inspection.permutation_importance."
            )
        return self._importances

    def recipe(self) -> Recipe:
        """Return the method's settings. Unless ``random_state`` is a number, a seed is drawn.

        ``SelfTraining``, which takes an estimator for its settings alone, calls this too.
        """
        if isinstance(self.random_state, Integral):
            seed = self.random_state
        else:
            seed = check_random_state(self.random_state).randint(_SEED_LIMIT)
        return Recipe(
            self.learners, blend=self.blend, adapts=self.adapt, steps=self.steps, seed=int(seed)
        )

    def read_settings(self) -> dict[str, Any]:
        """Return the arguments that say how to read the columns, by name."""
        return {name: getattr(self, name) for name in _READ_SETTINGS}

    def __sklearn_tags__(self) -> Tags:
        """Tell scikit-learn's checks and meta-estimators that ``X`` may be sparse, or hold NaN."""
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    # Fitting and predicting

    def _fit_predictor(
        self,
        X: Matrix,
        y: pd.Series | pd.DataFrame,
        X_target: Matrix | None,
        target_labels: Mapping[int, object],
        source_ids: VectorLike | None,
        groups: VectorLike | str | None,
        sample_weight: VectorLike | str | None,
    ) -> None:
        """Fit ``predictor_``, and set the fitted attributes that both estimators have.

        Args:
            X: The source's rows, as ``_validate_domains`` returned them.
            y: The source's labels.
            X_target: The target's rows, as ``_validate_domains`` returned them.
            target_labels: The labels of some target rows, by their positions in ``X_target``.
            source_ids: With several sources, the name or number of each row's source.
            groups: The argument of ``fit``, which is checked here.
            sample_weight: The argument of ``fit``, which is checked here.
        """
        recipe = self.recipe()
        settings = self.read_settings() | {"task": self.task.name}
        data = ArrayPair(
            X, y, X_target, target_labels, source_ids, groups, sample_weight, **settings
        )
        with seeded_float32(recipe.seed):  # It seeds torch, and makes float32 the default dtype.
            source_schema = data.infer_schema(self.task)
            # From here on, ``data`` encodes both domains by this schema.
            data.use_schema(self._extend_schema(source_schema))
            # This adds the classes that only ``y_target`` has. ``warm_start`` is for a model that
            # is already trained, to which the source may add classes too.
            schema = data.add_classes(warm_start=False)
            # This warns if the target is the same data as the source. It also records the rows of
            # ``y_target``, so that no metric counts them. A fit may have no target.
            data.begin_fit(needs_target=False)

            predictor = _untrained_predictor(schema)
            recipe = self._extend_recipe(recipe, schema)
            result = adapt_predictor(predictor, data, recipe)  # It fits the predictor in place.
            # This diagnoses the fit, and completes the predictor's record of its data, which
            # ``diagnose`` compares later rows with.
            assessment = assess_fit(predictor, data, Training(steps=recipe.steps))
            self._importances = feature_importances(predictor, data, X)

        self.diagnosis_ = assessment.diagnosis
        self.predictor_ = predictor
        # ``adaptation`` is the weight that the adapted part of the model has in a prediction. It is
        # None with no target, or with too few rows to adapt to.
        self.adaptation_ = predictor.estimates.adaptation or 0.0
        self.learner_weights_ = result.learner_weights
        self.source_weights_ = predictor.estimates.source_weights

    def _extend_schema(self, schema: Schema) -> Schema:
        """Return the source's schema with any outputs that a subclass's arguments add."""
        return schema

    def _extend_recipe(self, recipe: Recipe, schema: Schema) -> Recipe:
        """Return the method's settings with any that a subclass derives from the final schema."""
        return recipe

    def _predict_scores(self, X: MatrixLike) -> Tensor:
        """Return the model's *scores*, which are logits or predicted values, as (rows, outputs).

        They are float64, and their columns are in the order of the schema's ``outputs``.
        """
        check_is_fitted(self)
        domain = self.predictor_.read(self._validate_rows(X))  # It encodes them as in the fit.
        # A ``Split`` is a selection of rows, which the predictor runs through a batch at a time.
        all_rows = Split(domain.rows, indices=np.arange(len(domain)))
        scores = [batch.scores.cpu() for batch in self.predictor_.batches_of(all_rows)]
        return torch.cat(scores).double()

    # Checking the arguments

    def _validate_domains(
        self,
        X: MatrixLike,
        y: VectorLike | None,
        X_target: MatrixLike | None,
        y_target: TargetLabelsLike | None,
    ) -> tuple[Matrix, Matrix | None]:
        """Check that ``fit``'s arguments go together, and return ``X`` and ``X_target`` checked."""
        if y is None:  # scikit-learn's checks expect these words, in which "target" means ``y``.
            raise InputError("fit requires y to be passed, but the target y is None.")
        if X_target is None and y_target is not None:
            raise InputError("y_target labels rows of X_target. Pass that too.")
        if X_target is not None:
            # It refuses a Pipeline that transforms ``X`` but not ``X_target``, and a
            # cross-validation that has cut ``X_target`` so that ``y_target`` names the wrong rows.
            check_callers(self, X_target, y_target)
        if isinstance(X_target, pd.DataFrame) and not isinstance(X, pd.DataFrame):
            raise InputError("X_target is a DataFrame and X is not. Pass both in the same form.")

        X = self._validate_rows(X, reset=True)
        check_consistent_length(X, y)
        # Labels go by position, so pandas indices that suggest another pairing are refused.
        check_same_index(name="X", inputs=X, labels=y)
        if X_target is None:
            return X, None
        try:
            return X, self._validate_rows(X_target)
        except ValueError as error:
            raise InputError(f"X_target does not suit X: {error}") from error

    def _validate_rows(self, X: MatrixLike, reset: bool = False) -> Matrix:
        """Return rows in the form of the source's: a DataFrame, or else a matrix of floats.

        Args:
            X: The rows to check.
            reset: Whether they are the source's, whose form and columns are then remembered.
        """
        if isinstance(X, Tensor):
            X = as_array(X)
        if reset:
            # None stands for a source that is a matrix.
            self._frame_columns = list(X.columns) if isinstance(X, pd.DataFrame) else None

        if self._frame_columns is None:
            return self._validate_matrix(X, reset=reset)
        return self._validate_frame(X, reset=reset)

    def _validate_matrix(self, X: MatrixLike, reset: bool) -> Matrix:
        """Return a dense or a sparse matrix of floats, which may hold NaN."""
        _refuse_paths_and_words(X)
        return validate_data(
            self,
            X,
            reset=reset,
            ensure_all_finite="allow-nan",
            accept_sparse="csr",
            dtype=[np.float64, np.float32],  # Either is kept, and any other becomes the first.
        )

    def _validate_frame(self, X: MatrixLike, reset: bool) -> pd.DataFrame:
        """Return a DataFrame whose columns keep their types, such as categories and dates.

        A later DataFrame is left to the readers, which match its columns to the source's by name.
        A later array must have the source's columns in order, and gets their names.
        """
        if reset:  # This only sets ``n_features_in_`` and ``feature_names_in_``.
            validate_data(self, X, skip_check_array=True)

        if isinstance(X, pd.DataFrame):
            frame = X
        else:
            array = check_array(X, dtype=None, ensure_all_finite=False)
            # This only compares the array's number of columns with the source's.
            validate_data(self, array, reset=False, skip_check_array=True)
            frame = pd.DataFrame(array, columns=self._frame_columns).infer_objects()

        if frame.empty:
            raise InputError(f"The DataFrame has the shape {frame.shape}. Pass rows and columns.")
        return frame


def _untrained_predictor(schema: Schema) -> Predictor:
    """Return the empty predictor that ``adapt_predictor`` needs, and fills with trained layers.

    The rows are vectors already, so its backbone passes them through.
    """
    backbone = build_backbone(backbone=None, pretrained=False)
    backbone.description["width"] = schema.shape[0]  # The length of an encoded row.
    network = Network.for_embedding(backbone, len(schema.outputs))  # Its layers are placeholders.
    predictor = Predictor(network, schema)
    predictor.network.adopt_schema(schema)  # The network takes on the columns' scaling.
    return predictor


def _refuse_paths_and_words(X: object) -> None:
    """Raise an ``InputError`` that names the remedy, if ``X`` is a path or an array with words."""
    if isinstance(X, str | os.PathLike):
        raise InputError(
            "The estimators take data in memory. Read the file, or give its path to from_config "
            "or to predictor_.predict."
        )
    if isinstance(X, np.ndarray) and X.dtype.kind in "OU":  # Objects or strings.
        try:
            X.astype(float)
        except ValueError as error:
            raise InputError(f"{error}. Pass categories and dates in a DataFrame.") from error
