"""Refusing the ways in which scikit-learn's own tools would spoil ``X_target`` in silence.

They pass on whatever ``fit`` is given, and leave no trace in the data. So the call stack has to
show whether one of them is at work.
"""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from ckb_lightning.core.errors import InputError


def check_callers(estimator: BaseEstimator, X_target: Any, y_target: Any) -> None:
    """Raise an ``InputError`` if a Pipeline or a cross-validation has made a target unusable."""
    for frame in _callers():
        package = frame.f_globals.get("__name__", "")
        if package == "sklearn.pipeline":
            _check_pipeline(frame.f_locals.get("self"), estimator)
        elif package.startswith("sklearn.model_selection") and "X" in frame.f_locals:
            _check_cross_validation(frame.f_locals["X"], frame.f_locals, X_target, y_target)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _check_pipeline(pipeline: Any, estimator: BaseEstimator) -> None:
    """A Pipeline transforms ``X``, and other arguments only if it is told to."""
    if not isinstance(pipeline, Pipeline) or "X_target" in (pipeline.transform_input or ()):
        return
    *earlier, last = (step for _, step in pipeline.steps)
    parts = [last, *last.get_params().values()] if isinstance(last, BaseEstimator) else []
    ends_in_estimator = any(isinstance(part, type(estimator)) for part in parts)
    if ends_in_estimator and any(step not in (None, "passthrough") for step in earlier):
        raise InputError(
            "The Pipeline transforms X and not X_target, so the two would not match. Give it "
            "transform_input=['X_target'], and fit it within "
            "sklearn.config_context(enable_metadata_routing=True)."
        )


def _check_cross_validation(
    X: Any, variables: Mapping[str, Any], X_target: Any, y_target: Any
) -> None:
    """Cross-validation cuts every argument that is as long as ``X``, but for a dict."""
    training_rows = variables.get("train")
    is_cut = training_rows is not None and _length(X_target) == len(training_rows) < _length(X)
    names_rows = isinstance(y_target, Mapping | pd.Series) and len(y_target) != _length(X_target)
    if is_cut and names_rows and not isinstance(X_target, pd.DataFrame):
        raise InputError(
            "Cross-validation has cut X_target, because it is as long as X, so y_target no longer "
            "names the right rows. Give y_target an entry for every row, with None where there is "
            "no label."
        )


def _length(rows: Any) -> int:
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)
