"""Fitting the *stack*: the weighted mean of linear models and boosted trees that learns the source.

Each of those models, a *member*, is cross-validated. The predictions of the held-out rows then set
the members' weights and, for classes, a temperature that calibrates the probabilities. A
``Candidate`` is a model that may become a member, together with those predictions.

Trees cannot follow a trend beyond the source's range, as into a later year. So a regression also
has *correcting* trees, which learn the errors of the best linear model, and predict together with
it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from ckb_lightning.core.duplicates import row_keys
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, Task
from ckb_lightning.labelling.folds import Candidate, Fold, make_folds, model_outputs
from ckb_lightning.labelling.label_scales import LabelScale
from ckb_lightning.labelling.stack import MIN_PROBABILITY, Stack
from ckb_lightning.labelling.stack_linear import fit_linear_members
from ckb_lightning.labelling.stack_members import Member
from ckb_lightning.labelling.stack_trees import fit_tree_members

#: The members' weights are drawn towards equal ones, as if by this many rows.
#: ``benchmarks/tables.py`` varies it.
EQUAL_WEIGHT_PRIOR = 10.0
#: A member with no more than this weight is dropped, as it would cost time and change little.
_NEGLIGIBLE_WEIGHT = 0.02
#: With fewer held-out rows the members cannot be judged, and there is no stack.
_MIN_HELD_OUT_ROWS = 20
#: Labels are learnt as logarithms if that brings a linear model's error below this fraction.
_MAX_LOGARITHMIC_ERROR = 0.97

#: A source of fewer rows gets no trees.
_MIN_ROWS_FOR_TREES = 100
#: Trees are too slow if the outputs times the informative cells of a row are more than this.
_MAX_TREE_WORK = 1500
#: At most this many rows are sampled to count how many informative cells a row has.
_WORK_SAMPLE_ROWS = 500
#: Trees are not needed if a linear model's loss is under this fraction of the loss of always
#: predicting the class shares.
_SOLVED_LOSS_FRACTION = 0.1
#: If one kind of trees, such as deep ones, earns less than this weight beside the linear model, no
#: further kind is tried.
_MIN_TREE_WEIGHT = 0.1

#: Each doubling or halving of the temperature has to gain this much in the log-likelihood.
_TEMPERATURE_PENALTY = 25
#: The temperature may double or halve at most this many times.
_MAX_TEMPERATURE_DOUBLINGS = 2


@dataclass
class HeldOut:
    """The stack's cross-validated predictions of the source. Each tensor is (rows, outputs).

    Attributes:
        labels: The held-out rows' one-hot classes, or their values.
        stack_predictions: The stack's probabilities or values for them.
        linear_predictions: Those of its best linear model alone.
        groups: Each row's group, (rows,). The rows of a group were held out together.
        class_indices: The classes of the whole model that the columns stand for. The caller of
            ``fit_stack`` sets it for classes, and it stays None in regression.
    """

    labels: Tensor
    stack_predictions: Tensor
    linear_predictions: Tensor
    groups: np.ndarray
    class_indices: Tensor | None = None


def fit_stack(
    rows: Tensor,
    labels: Tensor,
    task: Task,
    seed: int,
    groups: np.ndarray,
    floor: Tensor | None = None,
    distinct_rows: Tensor | None = None,
) -> tuple[Stack, HeldOut] | None:
    """Fit a stack to the source.

    Args:
        rows: The source's vectors, (n, width).
        labels: Their one-hot classes, each of which has a row, or their values, (n, outputs).
        task: Which of the two those are.
        seed: The seed of the folds and of the trees.
        groups: Each row's group, (n,). The rows of a group are held out together.
        floor: In regression, the lowest value that each output can have, or minus infinity. An
            output with a floor may be learnt as a logarithm.
        distinct_rows: If weights have repeated some of the rows, each of them once.

    Returns:
        The stack and its cross-validated predictions, or None if the source is too small.
    """
    # There are only as many folds as it takes to judge a model, so not every row is held out.
    folds = make_folds(labels, groups, task, seed)
    if sum(len(fold.held_out) for fold in folds) < _MIN_HELD_OUT_ROWS:
        return None

    source = _CrossValidation(rows, labels, groups, folds, seed, distinct_rows)
    if task.is_classification:
        return _fit_to_classes(source)
    assert floor is not None
    return _fit_to_values(source, floor)


class _CrossValidation(NamedTuple):
    """The source as ``fit_stack`` was given it, with its folds."""

    rows: Tensor
    labels: Tensor
    groups: np.ndarray
    folds: list[Fold]
    seed: int
    distinct_rows: Tensor | None

    @property
    def held_out_rows(self) -> np.ndarray:
        """The indices of each fold's held-out rows in turn, as a candidate predicts them."""
        return np.concatenate([fold.held_out for fold in self.folds])

    def fit_trees(self, labels: Tensor, task: Task) -> Iterator[Candidate]:
        """Yield each kind of boosted trees in turn, fitted to some labels of these rows."""
        return fit_tree_members(self.rows, labels, task, self.folds, self.seed, self.distinct_rows)

    def held_out(self, stack_predictions: Tensor, linear_predictions: Tensor) -> HeldOut:
        rows = self.held_out_rows
        return HeldOut(self.labels[rows], stack_predictions, linear_predictions, self.groups[rows])


def _fit_to_classes(source: _CrossValidation) -> tuple[Stack, HeldOut]:
    rows, labels, folds = source.rows, source.labels, source.folds
    held_out_labels = labels[source.held_out_rows]

    candidates = fit_linear_members(rows, labels, CLASSIFICATION, folds)
    linear_predictions = candidates[-1].predictions  # The best linear model comes last.
    is_solved = _is_solved(linear_predictions, held_out_labels, labels)
    n_outputs = model_outputs(labels, CLASSIFICATION)  # Two classes count as one output.
    if not is_solved and _can_afford_trees(rows, n_outputs):
        trees = source.fit_trees(labels, CLASSIFICATION)
        candidates += _useful_trees(trees, linear_predictions, held_out_labels, CLASSIFICATION)

    weights = _member_weights(candidates, held_out_labels, CLASSIFICATION)
    logits = _weighted_mean(candidates, weights).clamp_min(MIN_PROBABILITY).log()
    inverse_temperature = _fit_inverse_temperature(logits, held_out_labels)

    n_classes = labels.shape[1]
    stack = Stack(
        *_weighted_members(candidates, weights),
        CLASSIFICATION,
        output_map=inverse_temperature * torch.eye(n_classes),
        offset=torch.zeros(n_classes),
    )
    predictions = (inverse_temperature * logits).softmax(1)
    return stack, source.held_out(predictions, linear_predictions)


def _fit_to_values(source: _CrossValidation, floor: Tensor) -> tuple[Stack, HeldOut]:
    rows, labels, folds = source.rows, source.labels, source.folds
    scale = _choose_label_scale(source, floor)
    values = scale.standardise(labels)
    held_out_values = values[source.held_out_rows]

    candidates = fit_linear_members(rows, values, REGRESSION, folds)
    best_linear = len(candidates) - 1  # It comes last.
    linear = candidates[best_linear]
    correcting_trees = []
    if _can_afford_trees(rows, n_outputs=labels.shape[1]):
        trees = source.fit_trees(values, REGRESSION)
        candidates += _useful_trees(trees, linear.predictions, held_out_values, REGRESSION)
        trees = _fit_correcting_trees(source, values, linear)
        correcting_trees = _useful_trees(trees, linear.predictions, held_out_values, REGRESSION)

    n_plain_candidates = len(candidates)
    candidates += correcting_trees
    weights = _member_weights(candidates, held_out_values, REGRESSION)
    predictions = _weighted_mean(candidates, weights)
    # The correcting trees' predictions include the linear model's, and their members do not.
    weights[best_linear] += weights[n_plain_candidates:].sum()

    held_out_labels = labels[source.held_out_rows]
    factor, offset = scale.final_map(predictions, held_out_labels)
    stack = Stack(
        *_weighted_members(candidates, weights),
        REGRESSION,
        output_map=factor.diag(),
        offset=offset,
        log_deviation=scale.log_deviation,
        log_limit=scale.limit,
    )
    return stack, source.held_out(
        scale.restore(predictions, held_out_labels).maximum(floor),
        scale.restore(linear.predictions, held_out_labels),
    )


def _choose_label_scale(source: _CrossValidation, floor: Tensor) -> LabelScale:
    """Take the logarithm of each output with a floor, if a linear model then clearly errs less."""
    no_floor = torch.full_like(floor, -torch.inf)
    # A scale is stored, so the copies of one row must not pass for several rows that share a label.
    keys = row_keys(source.rows.numpy()) + row_keys(source.labels.numpy())
    labels = source.labels[np.unique(keys, return_index=True)[1]]
    plain = LabelScale.fit(labels, no_floor)
    if not floor.isfinite().any():
        return plain

    held_out_labels = source.labels[source.held_out_rows]

    def mean_errors(scale: LabelScale) -> Tensor:
        values = scale.standardise(source.labels)
        linear = fit_linear_members(source.rows, values, REGRESSION, source.folds)[-1]
        predictions = scale.restore(linear.predictions, held_out_labels)
        return (predictions - held_out_labels).abs().mean(0)

    logarithmic = LabelScale.fit(labels, floor)
    is_better = mean_errors(logarithmic) < _MAX_LOGARITHMIC_ERROR * mean_errors(plain)
    return LabelScale.fit(labels, floor.where(is_better, no_floor))


def _fit_correcting_trees(
    source: _CrossValidation, values: Tensor, linear: Candidate
) -> Iterator[Candidate]:
    """Yield each kind of trees that learns a linear model's errors, with joint predictions."""
    # A held-out row gets the error of a model that had not seen it, or the trees' held-out score
    # would be flattered by the linear model's own fit.
    linear_values = linear.model(source.rows)
    linear_values[source.held_out_rows] = linear.predictions
    errors = values - linear_values

    for trees in source.fit_trees(errors, REGRESSION):
        yield Candidate(trees.model, trees.predictions + linear.predictions)


def _is_solved(predictions: Tensor, held_out_labels: Tensor, all_labels: Tensor) -> bool:
    """Return whether a classifier's held-out predictions leave almost nothing to gain."""
    class_shares = all_labels.mean(0)
    loss = CLASSIFICATION.negative_log_likelihood(predictions, held_out_labels)
    loss_of_class_shares = CLASSIFICATION.negative_log_likelihood(class_shares, held_out_labels)
    return bool(loss < _SOLVED_LOSS_FRACTION * loss_of_class_shares)


def _can_afford_trees(rows: Tensor, n_outputs: int) -> bool:
    """Return whether there are enough rows for trees, and few enough columns to be quick.

    The work counts only *informative* cells, which differ from their column's median. So a one-hot
    column counts little.
    """
    sample = rows[:: len(rows) // _WORK_SAMPLE_ROWS + 1]  # The rows are evenly spaced.
    is_informative = sample != sample.median(0).values
    work = n_outputs * is_informative.sum(1).float().mean()
    return len(rows) >= _MIN_ROWS_FOR_TREES and bool(work <= _MAX_TREE_WORK)


def _useful_trees(
    kinds_of_trees: Iterator[Candidate],
    linear_predictions: Tensor,
    held_out_labels: Tensor,
    task: Task,
) -> list[Candidate]:
    """Fit the kinds of trees in turn, and stop after one that adds little to the linear model."""
    candidates = []
    # This is a generator, so the kinds after the break are never fitted.
    for trees in kinds_of_trees:
        candidates.append(trees)
        pair = [linear_predictions, trees.predictions]
        # The prior is weaker than in the final weighing, so it props useless trees up less.
        _, tree_weight = _fit_weights(pair, held_out_labels, task, prior=1)
        if tree_weight < _MIN_TREE_WEIGHT:
            break
    return candidates


def _member_weights(candidates: list[Candidate], labels: Tensor, task: Task) -> Tensor:
    """Return the weight that each candidate earns on the held-out ``labels``, which may be 0."""
    predictions = [candidate.predictions for candidate in candidates]
    weights = _fit_weights(predictions, labels, task, EQUAL_WEIGHT_PRIOR)
    weights[weights <= _NEGLIGIBLE_WEIGHT] = 0
    return weights / weights.sum()


def _weighted_mean(candidates: list[Candidate], weights: Tensor) -> Tensor:
    return torch.stack([candidate.predictions for candidate in candidates], 2) @ weights


def _weighted_members(candidates: list[Candidate], weights: Tensor) -> tuple[list[Member], Tensor]:
    """Return the models that have a weight, and their weights."""
    indices = weights.nonzero()[:, 0]
    return [candidates[index].model for index in indices], weights[indices]


@torch.enable_grad()  # The caller may have turned gradients off.
def _fit_weights(predictions: list[Tensor], labels: Tensor, task: Task, prior: float) -> Tensor:
    """Return the weights with which the mean of some models' predictions best explains the labels.

    A Dirichlet prior, as strong as ``prior`` rows, draws them towards equal weights.
    """
    stacked = torch.stack(predictions, 2).double()

    # The weights are the softmax of the point that is searched for, so they always sum to 1.
    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_weights = torch.tensor(point, requires_grad=True)
        mean_predictions = stacked @ log_weights.softmax(0)
        loss = task.negative_log_likelihood(mean_predictions, labels)
        loss = loss - prior * log_weights.log_softmax(0).mean()
        (gradient,) = torch.autograd.grad(loss, log_weights)
        return loss.item(), gradient.numpy()

    equal_weights = np.zeros(len(predictions))
    optimum = minimize(loss_and_gradient, equal_weights, jac=True, method="L-BFGS-B", tol=1e-7)
    return torch.tensor(optimum.x).softmax(0).float()


def _fit_inverse_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the factor on the logits that calibrates them (Guo et al., 2017).

    It stays 1 unless the held-out rows clearly speak against that.
    """

    def loss(doublings: float) -> float:
        probabilities = (logits * 2**doublings).softmax(1)
        misfit = float(CLASSIFICATION.negative_log_likelihood(probabilities, labels))
        return misfit + _TEMPERATURE_PENALTY * abs(doublings)

    bounds = (-_MAX_TEMPERATURE_DOUBLINGS, _MAX_TEMPERATURE_DOUBLINGS)
    return float(2 ** minimize_scalar(loss, bounds=bounds).x)
