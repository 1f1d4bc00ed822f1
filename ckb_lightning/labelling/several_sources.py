"""Labelling a target from several sources.

The *ensemble* is a group of simple learners. Each gives the target pseudo-labels, which are its
*vote*, and their weighted mean is the *consensus*.

Half of each pseudo-label comes from the ensemble run on all the sources pooled. The other half
comes from the ensemble run on each source alone, weighted by how near that source is to the target.

A source has a *reliability* from 0 to 1. It falls if the source's own labels cannot be learnt, or
if they contradict those of the other sources. An unreliable source is left out of the pool, and
counts less alone.

A ``Problem`` holds a ``source``'s vectors, their ``labels``, which are one-hot for classes, and the
``target``'s vectors. ``take_votes`` runs the ensemble on one, and the ``labels`` of its result are
the consensus.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.classical_learners import CentredRidgeLearner, DiscriminantLearner
from ckb_lightning.labelling.panel import without_networks
from ckb_lightning.labelling.problem import Learner, Problem
from ckb_lightning.labelling.ramp import Ramp
from ckb_lightning.labelling.votes import Labelling, take_votes

#: Each of the two tests in ``vote_by_source`` scores a source by a correlation. Its reliability
#: rises from 0 to 1 over this range of that score, as a fraction of the best source's.
_RELIABILITY = Ramp(0.25, 0.5)
#: Only a source above this reliability joins the pool.
_MIN_POOLED_RELIABILITY = 0.5
#: A source with fewer rows gets no held-out score, and its labels are taken to be learnable.
_MIN_ROWS_TO_SCORE = 20
#: A source is near if its rows are often among this many nearest neighbours of a target row.
_NEIGHBOURS = 5
#: This is added to each source's nearness, so that the weights never all vanish.
_NEARNESS_FLOOR = 1e-3


def vote_by_source(
    problem: Problem, source_ids: Tensor, panel: Mapping[str, Learner], task: Task, seed: int
) -> Labelling:
    """Label the target from several sources.

    Args:
        problem: The target, and the rows of all the sources together.
        source_ids: The source of each of those rows, numbered from 0.
        panel: The ensemble's learners, by name. A source alone gets those that train no network.
        task: Whether the labels are classes or values.
        seed: The seed of the learners' random choices.

    Returns:
        The pool's votes, with one more vote "source_N" for each source. Its ``usage`` has each
        source's total weight.
    """
    sizes = source_ids.bincount()
    problems = [problem.with_source_rows(source_ids == number) for number in range(len(sizes))]

    def vote_pooled(reliability: Tensor) -> Labelling:
        rows = _is_pooled(reliability)[source_ids]
        return take_votes(problem.with_source_rows(rows), panel, task, seed)

    # The first test: can a source's labels be learnt from its own rows?
    learnability = _reliabilities([held_out_score(alone, task) for alone in problems])
    learnability[sizes < 2] = 0  # The learners need two rows.
    if not _is_pooled(learnability).any():  # The pool must not be empty.
        learnability = torch.ones_like(learnability)
    pooled = vote_pooled(learnability)

    # The second test: does a source alone label the target much as the pool does?
    quick_panel = without_networks(panel, task)
    source_votes = {}
    agreements = []
    for number, alone in enumerate(problems):
        vote = pooled.labels  # For an unlearnable source it is a placeholder, with the weight 0.
        agreement = 0.0
        if learnability[number]:
            vote = _vote_alone(alone, pooled.labels, quick_panel, task, seed)
            agreement = _correlation(vote, pooled.labels)
        source_votes[f"source_{number}"] = vote
        agreements.append(agreement)

    reliability = learnability * _reliabilities(agreements)
    if not _is_pooled(reliability).any():  # The second test must not empty the pool either.
        reliability = learnability
    if not torch.equal(_is_pooled(reliability), _is_pooled(learnability)):
        pooled = vote_pooled(reliability)  # The second test took a source out of the pool.

    # The square favours the nearest sources. ``_combine`` scales the weights to their total.
    weights_alone = reliability * (_nearness(problem, source_ids) + _NEARNESS_FLOOR) ** 2
    pooled_rows = sizes.where(_is_pooled(reliability), 0)
    return _combine(pooled, source_votes, weights_alone, pooled_rows)


def _is_pooled(reliability: Tensor) -> Tensor:
    return reliability > _MIN_POOLED_RELIABILITY


def _combine(
    pooled: Labelling, source_votes: dict[str, Tensor], weights_alone: Tensor, pooled_rows: Tensor
) -> Labelling:
    """Give half of the weight to the pool's votes, and half to those of the sources alone.

    Args:
        pooled: The ensemble's result on the pooled sources.
        source_votes: Each source's own consensus.
        weights_alone: The relative weights of the ``source_votes``, (sources,).
        pooled_rows: How many rows each source has in the pool, (sources,).
    """
    weights_alone = weights_alone / weights_alone.sum() / 2
    weights_in_pool = pooled_rows / pooled_rows.sum() / 2

    weights = {name: weight / 2 for name, weight in pooled.weights.items()}
    weights.update(zip(source_votes, weights_alone.tolist(), strict=True))
    labelling = Labelling.from_votes(pooled.votes | source_votes, weights, pooled.evidence)
    labelling.usage = (weights_alone + weights_in_pool).tolist()
    return labelling


def _vote_alone(
    problem: Problem, pooled_labels: Tensor, panel: Mapping[str, Learner], task: Task, seed: int
) -> Tensor:
    """Return the consensus of a ``problem`` that has the rows of only one source.

    The source may lack classes. It then labels only the rows that the pool gives one of its
    classes, and only redistributes the probability that the pool gives to its classes.
    """
    if not task.is_classification:
        return take_votes(problem, panel, task, seed).labels

    has_class = problem.labels.any(0)
    rows = has_class[pooled_labels.argmax(1)]
    vote = pooled_labels.clone()  # The other rows keep the pool's labels.
    if rows.sum() > 1:  # The learners need two rows.
        within_its_classes = Problem(problem.source, problem.labels, problem.target[rows])
        consensus = take_votes(within_its_classes, panel, task, seed).labels
        probability_of_its_classes = pooled_labels[rows][:, has_class].sum(1, keepdim=True)
        redistributed = consensus * probability_of_its_classes
        vote[rows] = torch.where(has_class, redistributed, pooled_labels[rows])
    return vote


def held_out_score(problem: Problem, task: Task) -> float | None:
    """Return how well a linear model of a random half of the source predicts the other half.

    The score is the correlation of the predictions with the labels. It is None if the source is too
    small to tell, or if all its labels are equal. The problem's target is not used.
    """
    if len(problem.source) < _MIN_ROWS_TO_SCORE or not problem.labels.std(0).any():
        return None
    training, held_out = torch.randperm(len(problem.source)).chunk(2)
    # The held-out half takes the target's place.
    halves = Problem(problem.source[training], problem.labels[training], problem.source[held_out])

    if task.is_classification:
        predictions = DiscriminantLearner().vote(halves)
    else:
        predictions = CentredRidgeLearner().vote(halves)
    return _correlation(predictions.float(), problem.labels[held_out])


def _reliabilities(scores: Sequence[float | None]) -> Tensor:
    """Turn the sources' scores into reliabilities.

    A source with no score counts as reliable, and so do all if none has a positive score.
    """
    best = max((score for score in scores if score is not None), default=0)
    reliabilities = []
    for score in scores:
        if score is None or best <= 0:
            reliabilities.append(1.0)
        else:
            reliabilities.append(_RELIABILITY(score / best))
    return torch.tensor(reliabilities)


def _correlation(first: Tensor, second: Tensor) -> float:
    """Return the correlation of two sets of labels, (rows, k), each column about its own mean."""
    first = (first - first.mean(0)).flatten()
    second = (second - second.mean(0)).flatten()
    return float(cosine_similarity(first, second, dim=0))


def _nearness(problem: Problem, source_ids: Tensor) -> Tensor:
    """Return how often each source's rows are among a target row's nearest neighbours.

    Each count is divided by its source's size, and the results are scaled to sum to 1.
    """
    source, target = problem.whitened  # Unit vectors, so their products are cosines.
    sizes = source_ids.bincount()
    neighbours = (target @ source.T).topk(min(_NEIGHBOURS, len(source))).indices
    hits = source_ids[neighbours].flatten().bincount(minlength=len(sizes))
    hits_per_row = hits / sizes.clamp_min(1)
    return hits_per_row / hits_per_row.sum()
