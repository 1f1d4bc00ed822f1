"""Finding the target rows that fit no class of the source, which are called *novel* here.

The method is semi-relaxed optimal transport. Each class of the source sends one unit of mass to
the target rows that are most like its own, and a row that receives little belongs to no class. A
row that does fit a class is *known*, and a row's *margin* is its novelty score less the threshold.

``problem.graph`` joins each target row to its nearest neighbours, and its ``propagate`` smooths
values over them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.core.errors import InputError
from ckb_lightning.labelling.graph import NeighbourGraph
from ckb_lightning.labelling.problem import STRONG_WHITENING, Problem
from ckb_lightning.labelling.subspaces import class_moments, discriminant_projection

#: How far the directions that do not separate the source's classes are shrunk, from 0 to 1.
_FOCUS = 0.8
#: The softmax temperature of the transport, in units of a cosine.
_TEMPERATURE = 0.1
#: This is added to a row's mass, which is 1 on average, so that no row's logarithm dominates.
_MASS_FLOOR = 0.1
#: A target's known rows score this much above the source's rows, so the threshold is raised by it.
#: It was set on targets that have no novel rows.
_KNOWN_ROW_ALLOWANCE = 0.19
#: At most this many rows of the source set the threshold.
_CALIBRATION_ROWS = 2048
#: No row counts as novel if fewer than this many would be left to adapt to.
_MIN_KNOWN_ROWS = 10

#: At this margin, the odds of being novel are 4. They grow with the square of the margin and not
#: exponentially, as a network learns such long tails more easily.
_SOFTNESS = 0.15
#: A margin beyond this, of either sign, changes the odds no further. It can be -inf, which the
#: caller gives to a row that the user labelled with a class of the source.
_MAX_MARGIN = 10

#: The target counts as one class if over this fraction of it is nearest to the same class mean.
_ONE_CLASS_FRACTION = 0.9
#: In a target of one class, a row's margin is capped by its distance from the source. The cap is 0
#: at the distance that is usual within the source, and this much at twice that distance.
_DISTANCE_MARGIN = 10

#: Rows of up to this many columns are also judged by plain distances, in ``_far_group``.
_FEW_COLUMNS = 100
#: This many source rows show the usual distance to a nearest neighbour.
_DISTANCE_ROWS = 1000
#: The usual distance is this quantile of the source rows' distances to their nearest neighbours.
_USUAL_QUANTILE = 0.9
#: A target row is far if the source is more than this many usual distances away.
_FAR = 2
#: The far rows count as a group of their own only if they are over this fraction of the target.
_MIN_GROUP_FRACTION = 0.05
#: The far rows must also be under this fraction of the target.
_MAX_GROUP_FRACTION = 0.6
#: Of the rows that are not far, over this fraction must be within the source's usual distance.
_MIN_AMONG_SOURCE = 0.75


class Novelty(NamedTuple):
    """How poorly each target row fits the source's classes.

    Attributes:
        margins: Each row's novelty score less the threshold, (m,). It is positive for novel rows.
        probabilities: Each row's probabilities of the source's classes, (m, k).
    """

    margins: Tensor
    probabilities: Tensor

    @property
    def is_novel(self) -> Tensor:
        """Whether each row is novel. No row is, if that would leave too few rows to adapt to."""
        leaves_enough = (self.margins <= 0).sum() >= _MIN_KNOWN_ROWS
        return (self.margins > 0) & leaves_enough

    def add_new_classes(self, probabilities: Tensor, new_class_shares: Tensor) -> Tensor:
        """Give the classes that the source lacks a probability in every row.

        Together they beat the likeliest of the source's classes wherever the margin is positive.

        Args:
            probabilities: Each row's probabilities, which are 0 for the new classes, (m, k).
            new_class_shares: How the new classes divide their probability, (k,).
        """
        # The odds are against the likeliest of the source's classes. They are 1 at the threshold.
        distance = self.margins.abs().clamp_max(_MAX_MARGIN)
        odds = (1 + distance / _SOFTNESS) ** (2 * self.margins.sign())
        new_mass = probabilities.amax(1) * odds
        return normalize(probabilities + torch.outer(new_mass, new_class_shares), p=1)


def check_false_unknown_rate(rate: float) -> None:
    """Refuse a rate that does not lie strictly between 0 and 1."""
    if not 0 < rate < 1:
        raise InputError(f"false_unknown_rate is {rate}. Give a share, such as 0.1.")


def score_novelty(problem: Problem, false_unknown_rate: float) -> Novelty:
    """Score how poorly each target row fits the source's classes.

    The threshold has to come from rows that are known to fit. Held-out source rows would show no
    shift, and set it far too low. So the transport is also run backwards, from the target's classes
    to the source's rows, which are all known and lie across the same shift.

    Args:
        problem: Both domains. Every class must have a source row.
        false_unknown_rate: About what fraction of the known rows may exceed the threshold.
    """
    # Both domains' directions are on shared principal axes, about the source's mean. The projection
    # whitens the covariance within classes, and shrinks what does not separate the class means.
    source, target = problem.directions.weakly_whitened()
    means, covariance = class_moments(source, problem.labels)
    projection = discriminant_projection(covariance, means, _FOCUS)
    cosines = _cosines(source @ projection, problem.labels, target @ projection)

    mass = _received_mass(cosines, problem.labels)
    probabilities = normalize(problem.graph.propagate(mass) + 1e-12, p=1)

    sample = torch.randperm(len(source))[:_CALIBRATION_ROWS]
    known_scores = _backward_scores(problem, sample, cosines, probabilities)
    threshold = known_scores.quantile(1 - false_unknown_rate)
    margins = _novelty_scores(mass, problem.graph) - threshold - _KNOWN_ROW_ALLOWANCE

    # The transport centres the target, which leaves only noise if it is of one class. In such a
    # target, a row is known if it lies as near to the source as source rows do to each other.
    nearest_classes = torch.cdist(target, means).argmin(1)
    if nearest_classes.bincount().max() > _ONE_CLASS_FRACTION * len(target):
        source_distances = _neighbour_distances(source[sample], source)
        usual_distance = source_distances.quantile(1 - false_unknown_rate)
        distances = torch.cdist(target, source).amin(1, keepdim=True)
        distances = problem.graph.propagate(distances)[:, 0]
        excess = distances / usual_distance.clamp_min(1e-9) - 1
        margins = margins.minimum(_DISTANCE_MARGIN * excess)

    # The rows of a far group are novel, whatever the transport found. Their margin is at least 1.
    is_in_far_group = _far_group(problem.source, problem.target)
    margins = margins.where(~is_in_far_group, margins.clamp_min(1))
    return Novelty(margins, probabilities)


def _cosines(source: Tensor, labels: Tensor, target: Tensor) -> Tensor:
    """Return the cosine between each source row and each target row, (n, m).

    About the target's plain mean, its commonest class would have no direction. So each domain is
    centred halfway to the mean that it would have with classes of equal size.
    """
    rough_cosines = normalize(source) @ normalize(target - target.mean(0)).T
    # Each class sends the same mass, so a row of a common class receives little.
    balancing_weights = _received_mass(rough_cosines, labels).sum(1)
    # Those weights are 1 on average. The plain mean has the weight 1 in every row.
    target_centre = ((balancing_weights + 1) @ target) / (2 * len(target))

    # ``Problem.directions`` has put the source's plain mean at 0, so halfway is a division by 2.
    balanced_source_mean = normalize(labels.T, p=1).mean(0) @ source
    source_centre = balanced_source_mean / 2
    return normalize(source - source_centre) @ normalize(target - target_centre).T


def _received_mass(cosines: Tensor, sender_labels: Tensor) -> Tensor:
    """Return the mass that each receiver gets from each class of the senders.

    Args:
        cosines: The similarities, (senders, receivers).
        sender_labels: The senders' one-hot classes, (senders, classes).

    Returns:
        The masses, (receivers, classes). A receiver's total is 1 on average.
    """
    n_receivers = cosines.shape[1]
    n_classes = sender_labels.shape[1]
    plan = (cosines / _TEMPERATURE).softmax(1)
    sent = sender_labels / sender_labels.sum(0)
    return plan.T @ sent * n_receivers / n_classes


def _novelty_scores(mass: Tensor, graph: NeighbourGraph) -> Tensor:
    """Return a score that is high for rows that receive little from any one class, (rows,).

    Neighbours are mostly of one class, so the scores are smoothed over the graph. A second pass
    smooths them more widely than one does.
    """
    log_mass = (mass.amax(1, keepdim=True) + _MASS_FLOOR).log()
    smoothed = graph.propagate(graph.propagate(log_mass))
    return -smoothed[:, 0]


def _backward_scores(
    problem: Problem, sample: Tensor, cosines: Tensor, target_probabilities: Tensor
) -> Tensor:
    """Return the novelty scores of a sample of source rows, with the target's classes sending."""
    n_classes = target_probabilities.shape[1]
    pseudo_labels = torch.eye(n_classes)[target_probabilities.argmax(1)]
    pseudo_labels = pseudo_labels[:, pseudo_labels.any(0)]  # A class with no row cannot send.
    mass = _received_mass(cosines[sample].T, pseudo_labels)

    # The source's rows are whitened as in ``problem.graph``, so that both domains' scores compare.
    source, _, spread = problem.directions  # ``spread`` is each axis's relative singular value.
    graph = NeighbourGraph(normalize(source[sample] / spread**STRONG_WHITENING))
    return _novelty_scores(mass, graph)


def _neighbour_distances(sample: Tensor, rows: Tensor) -> Tensor:
    """Return the distance from each row of a sample of ``rows`` to its nearest other row."""
    two_nearest = torch.cdist(sample, rows).topk(2, largest=False).values
    return two_nearest[:, 1]  # The first is the row itself.


def _far_group(source: Tensor, target: Tensor) -> Tensor:
    """Return whether each target row is in a group far from the source, while the rest are near.

    The transport goes by directions, which say little in a table of a few columns.
    """
    if source.shape[1] > _FEW_COLUMNS:
        return torch.zeros(len(target), dtype=torch.bool)

    source_distances = _neighbour_distances(source[:_DISTANCE_ROWS], source)
    usual_distance = source_distances.quantile(_USUAL_QUANTILE)
    distances = torch.cdist(target, source).amin(1) / usual_distance
    is_far = distances > _FAR

    is_group = _MIN_GROUP_FRACTION < is_far.float().mean() < _MAX_GROUP_FRACTION
    rest_is_near = (distances[~is_far] <= 1).float().mean() > _MIN_AMONG_SOURCE
    # A usual distance of 0, as among copies, gives no scale to judge by.
    return is_far & bool(is_group and rest_is_near and usual_distance > 0)
