"""Fitting the linear members of the stack: logistic regression for classes, ridge for values.

The *stack* is the model of the source that does not adapt. It is a weighted mean of its *members*,
which are linear models and boosted trees.
"""

from collections.abc import Iterator

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor

from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.folds import Candidate, Fold
from ckb_lightning.labelling.problem import MAX_AXES
from ckb_lightning.labelling.stack_members import LinearModel, member_predictions, scale_and_clip
from ckb_lightning.labelling.subspaces import principal_axes

#: The inverse L2 penalties that are tried, from the strongest penalty on.
_INVERSE_PENALTIES = (0.01, 0.1, 1, 10, 100)
#: A weaker penalty is taken only if it gains this much in the held-out log-likelihood.
_MIN_GAIN = 1
#: A linear model is fitted to at most about this many rows. A larger source is thinned evenly.
_MAX_TRAINING_ROWS = 50_000
#: The columns' centre, spread and principal axes come from at most this many rows.
_MAX_SCALING_ROWS = 4000
#: If the columns times the outputs are more than this, and there are over ``MAX_AXES`` columns,
#: a model is fitted on ``MAX_AXES`` principal axes, which is quicker.
_MAX_COEFFICIENTS = 2000


def fit_linear_members(
    rows: Tensor, labels: Tensor, task: Task, folds: list[Fold]
) -> list[Candidate]:
    """Fit linear models with weaker and weaker penalties, until that stops helping.

    Args:
        rows: The source's vectors, (n, width).
        labels: Their one-hot classes or standardised values, (n, outputs).
        task: Which of the two those are.
        folds: For each fold, the indices of its ``training`` rows and of its ``held_out`` ones.

    Returns:
        The model with the best penalty, last. Before it is the one with ten times that penalty, if
        there is one, so that the stack can weigh the two. Both are refitted to all the rows, and
        come with the predictions that the folds' models made.
    """
    fitter = _LinearFitter(rows, labels, task)
    held_out_labels = torch.cat([labels[fold.held_out] for fold in folds])
    # The paths are generators, so the penalties after the break are never fitted.
    paths = [fitter.regularisation_path(fold.training) for fold in folds]

    accepted_predictions: list[Tensor] = []
    last_loss = torch.tensor(torch.inf)
    for fold_models in zip(*paths, strict=True):
        scores = [
            model(rows[fold.held_out]) for model, fold in zip(fold_models, folds, strict=True)
        ]
        # Logits become probabilities, and values stay. A model of two classes gives only one logit,
        # which becomes two probabilities.
        predictions = member_predictions(torch.cat(scores), task)
        loss = task.negative_log_likelihood(predictions, held_out_labels)
        if loss > last_loss - _MIN_GAIN:
            break
        accepted_predictions.append(predictions)
        last_loss = loss

    # The same penalties are fitted again in the same order, now to all the rows.
    full_path = fitter.regularisation_path(np.arange(len(rows)))
    candidates = [Candidate(next(full_path), predictions) for predictions in accepted_predictions]
    return candidates[-2:]


class _LinearFitter:
    """Fits linear models to subsets of the source, all on the same scaled inputs."""

    def __init__(self, rows: Tensor, labels: Tensor, task: Task) -> None:
        self.rows = rows
        self.task = task

        sample = rows[:: len(rows) // _MAX_SCALING_ROWS + 1]  # The rows are evenly spaced.
        self.centre = sample.mean(0)
        # All columns are divided by the widest one's deviation, so they keep their relative sizes.
        self.spread = float(sample.std(0).max()) or 1.0  # It is 1 if every column is constant.

        width = rows.shape[1]
        self.axes: Tensor | None = None
        if width > MAX_AXES and width * labels.shape[1] > _MAX_COEFFICIENTS:
            self.axes, _ = principal_axes(sample - self.centre, MAX_AXES)

        if task.is_classification:
            self.labels = labels.argmax(1).numpy()
        else:
            self.labels = labels.numpy()

    def regularisation_path(self, indices: np.ndarray) -> Iterator[LinearModel]:
        """Yield a model of those rows for each penalty. Each is fitted when it is asked for."""
        indices = self._thinned(indices)
        # This cuts cells off at five times the spread, as a ``LinearModel`` does when it predicts.
        inputs = scale_and_clip(self.rows[indices], self.centre, self.spread)
        if self.axes is not None:
            inputs = inputs @ self.axes
        inputs = inputs.double()
        labels = self.labels[indices]

        # One classifier serves all the penalties, so that each fit starts from the last one's.
        classifier = LogisticRegression(warm_start=True, tol=1e-3)
        for inverse_penalty in _INVERSE_PENALTIES:
            if self.task.is_classification:
                model = classifier.set_params(C=inverse_penalty)
            else:
                model = Ridge(alpha=1 / inverse_penalty)
            model.fit(inputs.numpy(), labels)
            yield self._as_member(model)

    def _thinned(self, indices: np.ndarray) -> np.ndarray:
        """Return evenly spaced rows of a large source, with at least one of each class."""
        stride = len(self.rows) // _MAX_TRAINING_ROWS + 1
        is_kept = indices % stride == 0
        if self.task.is_classification:
            _, first_of_each_class = np.unique(self.labels[indices], return_index=True)
            is_kept[first_of_each_class] = True
        return indices[is_kept]

    def _as_member(self, model: LogisticRegression | Ridge) -> LinearModel:
        """Convert a fitted model, and fold any projection into its coefficients."""
        weight = torch.tensor(np.atleast_2d(model.coef_).T).float()
        bias = torch.tensor(model.intercept_).float().reshape(-1)
        if self.axes is not None:
            weight = self.axes @ weight
        return LinearModel(self.centre, weight, bias, self.spread)
