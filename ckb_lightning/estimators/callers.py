"""Refusing two ways in which scikit-learn's own tools would corrupt ``X_target`` in silence.

``X_target`` is the data that an estimator adapts to, and ``y_target`` labels a few of its rows. To
scikit-learn they are just further arguments of ``fit``, which goes wrong in two cases:

- A ``Pipeline`` transforms ``X`` and not ``X_target``, so their columns no longer match.
- Cross-validation cuts ``X_target`` into folds if it happens to be as long as ``X``, so the row
  numbers in ``y_target`` point at other rows.

Neither leaves a trace in the data. So this module searches the call stack for those tools, and
reads their local variables: a Pipeline's ``self``, and a cross-validation's ``X`` and ``train``.
"""

import inspect
from collections.abc import Iterator, Mapping, Sized
from types import FrameType

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from ckb_lightning.core.errors import InputError


def check_callers(estimator: BaseEstimator, X_target: Sized, y_target: object) -> None:
    """Refuse a fit whose target a Pipeline or a cross-validation has made unusable.

    The whole stack is searched, so it does not matter how deep below ``fit`` this is called.

    Args:
        estimator: The estimator that is being fitted.
        X_target: The target's rows, as ``fit`` received them.
        y_target: The labels of some of them, as ``fit`` received them.

    Raises:
        InputError: If the target is unusable. The message says how to call the tool instead.
    """
    for frame in _stack_frames():
        module = frame.f_globals.get("__name__", "")
        if module == "sklearn.pipeline":
            _check_pipeline(frame.f_locals.get("self"), estimator)
        elif module.startswith("sklearn.model_selection") and "X" in frame.f_locals:
            whole_X = frame.f_locals["X"]
            training_indices = frame.f_locals.get("train")
            _check_cross_validation(whole_X, training_indices, X_target, y_target)


def _stack_frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _check_pipeline(caller: object, estimator: BaseEstimator) -> None:
    """Refuse a Pipeline that transforms ``X`` for the estimator, and leaves ``X_target`` as it is.

    A Pipeline transforms only those further arguments that its ``transform_input`` names.
    """
    if not isinstance(caller, Pipeline):
        return
    if "X_target" in (caller.transform_input or ()):
        return

    *transformers, final_step = [step for _, step in caller.steps]
    # A Pipeline that ends in another kind of estimator is not the one that feeds this fit.
    if not _is_or_wraps(final_step, type(estimator)):
        return
    if any(step not in (None, "passthrough") for step in transformers):
        raise InputError(
            "The Pipeline transforms X and not X_target, so the two would not match. Give it "
            "transform_input=['X_target'], and fit it within "
            "sklearn.config_context(enable_metadata_routing=True)."
        )


def _is_or_wraps(step: object, estimator_class: type) -> bool:
    """Return whether a step is such an estimator, or holds one as a ``GridSearchCV`` would."""
    if not isinstance(step, BaseEstimator):
        return False
    candidates = [step, *step.get_params().values()]
    return any(isinstance(candidate, estimator_class) for candidate in candidates)


def _check_cross_validation(
    whole_X: Sized, training_indices: Sized | None, X_target: Sized, y_target: object
) -> None:
    """Refuse an ``X_target`` that was cut to a fold, while ``y_target`` still names the old rows.

    Cross-validation cuts every argument that is as long as ``X``, except a dict. That does no harm
    if ``y_target`` has an entry for every row and is cut too, or if ``X_target`` is a DataFrame,
    whose rows keep the index by which ``y_target`` names them.

    Args:
        whole_X: The source's rows before they were cut.
        training_indices: This fold's rows of ``whole_X``, if the caller's frame has them.
        X_target: The target's rows, as ``fit`` received them.
        y_target: The labels of some of them, as ``fit`` received them.
    """
    # The cut cannot be seen, so it is inferred from ``X_target`` being just as long as the fold.
    was_cut = False
    if training_indices is not None:
        n_fold_rows = len(training_indices)
        was_cut = _count_rows(X_target) == n_fold_rows and n_fold_rows < _count_rows(whole_X)

    # A dict or a Series of another length than the cut ``X_target`` cannot have been cut with it.
    labels_name_rows = False
    if isinstance(y_target, Mapping | pd.Series):
        labels_name_rows = len(y_target) != _count_rows(X_target)

    if was_cut and labels_name_rows and not isinstance(X_target, pd.DataFrame):
        raise InputError(
            "Cross-validation has cut X_target, because it is as long as X, so y_target no longer "
            "names the right rows. Give y_target an entry for every row, with None where there is "
            "no label."
        )


def _count_rows(rows: Sized) -> int:
    """Return the number of rows, also of a sparse matrix, which refuses ``len``."""
    if hasattr(rows, "shape"):
        return rows.shape[0]
    return len(rows)
