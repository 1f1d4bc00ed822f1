"""Making the most of a few true labels of the target: which rows to ask for, and how to use them.

The ensemble's *consensus* is the weighted mean of its learners' pseudo-labels, or *votes*. Both
public functions here model the consensus's error as a Gaussian process over the target's rows: two
rows have similar errors if they lie close together and, for classes, get similar probabilities. The
*adapting* learners are those that take the classes to have moved.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.problem import Problem

#: The variance of a class label's noise, relative to the variance of the process.
_CLASS_NOISE = 0.3
#: The variance of a regression label's noise, relative to the variance of the process.
_VALUE_NOISE = 2.0
#: The kernel's bandwidth for the cosine between two rows.
_ROW_BANDWIDTH = 0.6
#: The kernel's bandwidth for the mean Bhattacharyya coefficient between two rows' votes.
_VOTE_BANDWIDTH = 0.4

#: The labels' log-likelihood is tempered by this factor before it changes a learner's weight.
_LIKELIHOOD_WEIGHT = 0.2
#: This is added to each learner's weight, so that the labels can bring back one that had none.
_WEIGHT_FLOOR = 0.03
#: This is added to the probability of each true label, so that one sure mistake is not fatal.
_PROBABILITY_FLOOR = 0.1
#: Even a sure prediction has this prior variance, so that asking about it is worth something.
_MIN_UNCERTAINTY = 0.01


class Correction(NamedTuple):
    """The ensemble's result after true labels have been taken into account.

    Attributes:
        consensus: Class probabilities or values, (m, k). A labelled row has its label.
        weights: Each learner's new weight.
        leave_one_out_predictions: For each labelled row, the consensus from the other labels alone.
    """

    consensus: Tensor
    weights: dict[str, float]
    leave_one_out_predictions: Tensor


def apply_target_labels(
    problem: Problem,
    votes: Mapping[str, Tensor],
    weights: Mapping[str, float],
    target_labels: Tensor,
    task: Task,
    trust: float = 1.0,
) -> Correction:
    """Reweigh the learners by some true labels, and spread the remaining errors to similar rows.

    Args:
        problem: Both domains' vectors.
        votes: Each learner's probabilities or values for the target, (m, k).
        weights: Each learner's weight so far.
        target_labels: One-hot labels or values, (m, k), with NaN in the unlabelled rows.
        task: Whether those are classes or values.
        trust: How far the evidence bore out the adapting learners, from 0 to 1. The lower it is,
            the more the labels count in the new weights.
    """
    labelled_rows = target_labels.isfinite().all(1).nonzero()[:, 0]
    labels = target_labels[labelled_rows]
    stacked_votes = torch.stack(list(votes.values()))

    prior_weights = torch.tensor([weights[name] for name in votes])
    log_likelihoods = _log_likelihoods(stacked_votes[:, labelled_rows], labels, task)
    new_weights = _posterior_weights(prior_weights, log_likelihoods, trust)
    consensus = torch.einsum("l,lmk->mk", new_weights, stacked_votes)

    # Gaussian process regression on the errors in the labelled rows. ``smoothed_target`` is the
    # target's rows as unit vectors, each drawn towards its neighbours.
    if task.is_classification:
        kernel = _kernel(problem.smoothed_target, list(stacked_votes), labelled_rows)
        noise = _CLASS_NOISE
    else:
        # The constant lets all the values be off by the same amount.
        kernel = _kernel(problem.smoothed_target, votes=[], columns=labelled_rows) + 1
        noise = _VALUE_NOISE
    covariance = kernel[labelled_rows] + noise * torch.eye(len(labelled_rows))
    precision = covariance.inverse()
    coefficients = precision @ (labels - consensus[labelled_rows])
    consensus = consensus + kernel @ coefficients

    # The leave-one-out predictions of a Gaussian process have a closed form. They are put in the
    # labelled rows for now, so that one step makes all the rows valid probabilities.
    consensus[labelled_rows] = labels - coefficients / precision.diagonal()[:, None]
    if task.is_classification:
        consensus = normalize(consensus.clamp_min(1e-6), p=1)
    leave_one_out_predictions = consensus[labelled_rows]

    consensus[labelled_rows] = labels
    weights_by_name = dict(zip(votes, new_weights.tolist(), strict=True))
    return Correction(consensus, weights_by_name, leave_one_out_predictions)


def _log_likelihoods(votes: Tensor, labels: Tensor, task: Task) -> Tensor:
    """Return how well each learner's votes, (learners, rows, k), explain the labels, (rows, k)."""
    if task.is_classification:
        probability_of_label = (votes * labels).sum(2)
        return (probability_of_label + _PROBABILITY_FLOOR).log().sum(1)
    # For one output, this is twice the log-likelihood of normal errors, up to a constant.
    mean_squared_errors = (votes - labels).square().mean((1, 2))
    return -len(labels) * (mean_squared_errors + 1e-9).log()


def _posterior_weights(prior_weights: Tensor, log_likelihoods: Tensor, trust: float) -> Tensor:
    """Update the learners' weights by Bayes' rule, with a tempered likelihood.

    With no trust in the adapting learners the prior was a guess, and the labels count three times
    as much as with full trust.
    """
    emphasis = 3 - 2 * trust
    log_prior = (prior_weights + _WEIGHT_FLOOR).log()
    return (log_prior + _LIKELIHOOD_WEIGHT * emphasis * log_likelihoods).softmax(0)


def most_informative(
    embeddings: Tensor, probabilities: Tensor | None, n_labelled: int, count: int
) -> Tensor:
    """Choose the rows whose labels would remove the most uncertainty from all the rows.

    They are uncertain, typical of many others, and unlike each other and the rows labelled so far.

    Args:
        embeddings: The backbone's output for each row, (m, width), with any labelled rows first.
        probabilities: A model's class probabilities for them, (m, k). With None, as in regression,
            all rows count as equally uncertain.
        n_labelled: How many of the first rows have a label already.
        count: How many rows to choose, if there are enough without a label.

    Returns:
        The chosen rows' indices, best first.
    """
    # ``smoothed_target`` is the rows as unit vectors, each drawn towards its neighbours. Only the
    # target's side of a ``Problem`` is needed, so the rows also stand in for its source.
    no_labels = embeddings[:, :0]  # It has no columns.
    points = Problem(embeddings, no_labels, embeddings).smoothed_target
    all_rows = torch.arange(len(points))

    if probabilities is not None:
        gini_impurity = 1 - probabilities.square().sum(1)
        uncertainty = gini_impurity.clamp_min(_MIN_UNCERTAINTY)
        covariance = _kernel(points, [probabilities], all_rows)
        covariance *= torch.outer(uncertainty, uncertainty).sqrt()
        noise = _CLASS_NOISE * uncertainty
    else:
        covariance = _kernel(points, votes=[], columns=all_rows)
        noise = torch.full((len(points),), _VALUE_NOISE)

    # The labelled rows take the first turns. After them, the choice is greedy.
    chosen: list[int] = []
    for turn in range(min(n_labelled + count, len(points))):
        if turn < n_labelled:
            row = turn
        else:
            variance_removed = covariance.square().sum(0) / (covariance.diagonal() + noise)
            variance_removed[chosen] = -1  # No row is chosen twice.
            row = int(variance_removed.argmax())
        chosen.append(row)

        # Condition the process on that row's label, whatever it turns out to be.
        with_row = covariance[row].clone()  # The next line overwrites that row.
        covariance.addr_(with_row, -with_row / (with_row[row] + noise[row]))
    return torch.tensor(chosen[n_labelled:], dtype=torch.long)


def _kernel(points: Tensor, votes: Sequence[Tensor], columns: Tensor) -> Tensor:
    """Return how alike the errors of all rows are to those of the rows ``columns``.

    Args:
        points: The rows as unit vectors, (m, width).
        votes: Learners' class probabilities for them, (m, k) each. With none, only the points
            count.
        columns: The indices of the rows to compare with.
    """
    exponent = (points @ points[columns].T - 1) / _ROW_BANDWIDTH
    for vote in votes:
        roots = vote.clamp_min(0).sqrt()
        exponent += (roots @ roots[columns].T - 1) / (_VOTE_BANDWIDTH * len(votes))
    return exponent.exp()
