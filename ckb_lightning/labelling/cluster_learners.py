"""Two learners that take each class to be a cluster of the target.

A *learner* is one member of the ensemble that gives the target pseudo-labels, which its ``vote``
returns as class probabilities, (m, classes).

Both learners here self-train. They start from the source's class means, label the target, smooth
those pseudo-labels over each row's nearest neighbours, move the means towards the target's, and
repeat. The constants are empirical. ``docs/results.md`` lists the shifts that the method was
developed on.

A graph's ``propagate`` does that smoothing. ``problem.labels`` are the source's one-hot classes.
``class_moments`` gives the class means and the covariance within classes, and both are 0 for labels
that are all 0. ``discriminant_projection`` whitens that covariance, and shrinks the directions in
which the class means do not differ.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.labelling.graph import NeighbourGraph
from ckb_lightning.labelling.problem import Assumption, Domains, Problem
from ckb_lightning.labelling.subspaces import (
    class_means,
    class_moments,
    discriminant_projection,
    joint_pca,
    row_span,
    whitening_matrix,
)

#: How many times a learner labels the target. One that lets classes be absent takes twice as many.
_ROUNDS = 10

# The constants of AlignedDiscriminant.

#: The discriminant works on at most this many principal axes.
_DISCRIMINANT_AXES = 128
#: This fraction of the mean deviation is added to each column's, so that a flat column stays small.
_DEVIATION_FLOOR = 0.1
#: The source's mean of a class counts as this fraction of an average target class's rows.
_SOURCE_MEAN_WEIGHT = 0.2
#: How far the directions that do not separate the classes are shrunk, from 0 to 1.
_DISCRIMINANT_FOCUS = 0.8
#: The softmax temperature of a row's cosines to the class means.
_COSINE_TEMPERATURE = 0.06
#: With two classes the cosines lie at the ends of their range, and need a higher temperature.
_TWO_CLASS_TEMPERATURE = 0.3

# The constants of NearestCentroids.

#: Each target row first moves this far towards the mean of its neighbours, which removes noise.
_DENOISING = 0.35
#: How far the directions that do not separate the classes are shrunk, from 0 to 1.
_CENTROID_FOCUS = 0.9
#: The ridge on the covariance within classes, as a multiple of the mean variance.
_CENTROID_RIDGE = 2
#: In a centroid, the source's mean counts as this fraction of an average target class's rows.
_SOURCE_CENTROID_WEIGHT = 0.6
#: The softmax temperature of a row's cosines to the centroids.
_CENTROID_TEMPERATURE = 0.045
#: Pseudo-labels are raised to this power before they weigh the centroids, so that sure rows count
#: most.
_SHARPENING = 3
#: The steps of Sinkhorn's algorithm in each round. It biases the classes towards equal shares.
_SINKHORN_STEPS = 10
#: Each Sinkhorn step keeps this much of the biases. With 1, the class shares would be forced equal.
_SINKHORN_STRENGTH = 0.85
#: If a class is rarer in the target than in the source, its probability is multiplied by this power
#: of the ratio of the two shares.
_SHORTFALL_POWER = 4
#: This is added to each class's share, so that the penalty of an empty class is finite.
_SHARE_FLOOR = 1e-4


@dataclass
class AlignedDiscriminant:
    """Aligns the domains' moments, and then self-trains a linear discriminant on the target.

    Attributes:
        matches: What is aligned besides the mean: each column's deviation, or the whole
            covariance. The latter is CORAL (Sun, Feng and Saenko, 2016).
        assumes: What it takes the shift to be. The evidence for that sets its weight.
    """

    matches: Literal["columns", "covariance"]
    assumes: Assumption = "shift"

    def vote(self, problem: Problem) -> Tensor:
        source, target = self._align(problem)
        graph = _half_whitened_graph(target)
        source_means, source_covariance = class_moments(source, problem.labels)

        n_classes = problem.labels.shape[1]
        source_weight = _SOURCE_MEAN_WEIGHT * len(target) / n_classes
        labels = target.new_zeros(len(target), n_classes)

        # The first round goes by the source alone, and the pseudo-labels count more in each.
        for confidence in torch.linspace(0, 1, _ROUNDS).tolist():
            target_means, target_covariance = class_moments(target, labels)
            target_weights = confidence * labels.sum(0)[:, None]
            step = target_weights / (target_weights + source_weight)
            means = source_means.lerp(target_means, step)
            covariance = source_covariance + confidence * target_covariance

            probabilities = _discriminant_logits(target, means, covariance).softmax(1)
            # Smoothing flattens the probabilities, and squaring favours each row's likeliest class.
            sharpened = graph.propagate(probabilities).square()
            labels = normalize(sharpened, p=1)
        return labels

    def _align(self, problem: Problem) -> Domains:
        """Centre each domain on its own mean, and standardise or whiten it by its own moments."""
        source, target = problem.power_normalised  # Each cell's signed square root.
        source = source - source.mean(0)
        target = target - target.mean(0)
        if self.matches == "columns":
            source = _standardise(source)
            target = _standardise(target)

        source, target = joint_pca(normalize(source), normalize(target), _DISCRIMINANT_AXES)
        if self.matches == "covariance":
            source = _whiten(source)
            target = _whiten(target)
        return Domains(source, target)


def _standardise(rows: Tensor) -> Tensor:
    """Divide each column of centred rows by about its deviation."""
    deviations = rows.std(0)
    return rows / (deviations + _DEVIATION_FLOOR * deviations.mean() + 1e-12)


def _whiten(rows: Tensor) -> Tensor:
    """Whiten centred rows by their own covariance plus a ridge, and return them as unit vectors."""
    covariance = rows.T @ rows / len(rows)
    return normalize(rows @ whitening_matrix(covariance))


def _half_whitened_graph(rows: Tensor) -> NeighbourGraph:
    """Return the rows' graph of nearest neighbours, after whitening them halfway.

    Each principal axis keeps the root of its singular value, where whitening would make it 1.
    """
    coordinates, singular_values, _ = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    return NeighbourGraph(normalize(coordinates * singular_values.sqrt()))


def _discriminant_logits(rows: Tensor, means: Tensor, covariance: Tensor) -> Tensor:
    """Return logits from each row's cosines to the class means, in the discriminant's space."""
    projection = discriminant_projection(covariance, means, _DISCRIMINANT_FOCUS)
    origin = means.mean(0)
    unit_rows = normalize((rows - origin) @ projection)
    unit_means = normalize((means - origin) @ projection)

    cosines = unit_rows @ unit_means.T
    if len(means) > 2:
        return cosines / _COSINE_TEMPERATURE
    return cosines / _TWO_CLASS_TEMPERATURE


@dataclass
class NearestCentroids:
    """Self-trains a nearest-centroid classifier on the target.

    The target's mean differs from the source's for two reasons: the whole domain has moved, or the
    class shares have changed. Each round takes out only the part that its current estimate of the
    shares does not explain. A row's *memberships* are its sharpened pseudo-labels.

    Attributes:
        assumes: With ``"shift"``, the pseudo-labels are pulled towards equal class shares. With
            ``"absent classes"`` they are not, and in further rounds a class that falls short of
            its share in the source fades out.
    """

    assumes: Assumption = "shift"

    def vote(self, problem: Problem) -> Tensor:
        # Both domains are on shared principal axes, about the source's mean.
        source, target = problem.directions.weakly_whitened()
        target = target.lerp(problem.graph.neighbour_mean(target), _DENOISING)
        target_mean = target.mean(0)
        source_means = class_means(source, problem.labels)
        unit_means, unit_covariance = class_moments(normalize(source), problem.labels)

        # The expected mean is where the target would lie if only its class shares had changed.
        wants_equal_shares = self.assumes == "shift"
        if wants_equal_shares:
            rounds = _ROUNDS
            expected_mean = source_means.mean(0)
        else:
            rounds = 2 * _ROUNDS  # Classes fade out only in the second half.
            # Until there are pseudo-labels, any offset along the class means may be due to the
            # shares.
            span = row_span(source_means)  # An orthonormal basis, as columns.
            expected_mean = target_mean @ span @ span.T

        n_classes = problem.labels.shape[1]
        biases = torch.zeros(n_classes)  # They stay 0 unless equal shares are wanted.
        memberships = target.new_zeros(len(target), n_classes)
        for round_number in range(rounds):
            aligned = normalize(target - target_mean + expected_mean)
            logits = _leave_one_out_logits(aligned, memberships, unit_means, unit_covariance)
            if wants_equal_shares:
                biases = _balancing_biases(logits, biases)
            elif round_number >= _ROUNDS:
                logits += _shortfall_penalties(memberships, source_shares=problem.class_shares)

            labels = problem.graph.propagate((logits + biases).softmax(1))
            memberships = normalize(labels**_SHARPENING, p=1)
            expected_mean = memberships.mean(0) @ source_means
        return labels


def _leave_one_out_logits(
    rows: Tensor, memberships: Tensor, source_means: Tensor, source_covariance: Tensor
) -> Tensor:
    """Return logits from each row's cosines to the class centroids, computed without that row.

    A row that counted towards its own centroid would only confirm its last label.

    Args:
        rows: The target's unit vectors, (m, width).
        memberships: Their current pseudo-labels, which are all 0 in the first round, (m, classes).
        source_means: The source's class means, (classes, width).
        source_covariance: The source's covariance within classes, (width, width).
    """
    n_classes = len(source_means)
    target_means, target_covariance = class_moments(rows, memberships)
    shares = memberships.mean(0)
    step = shares / (shares + 1 / n_classes)  # A class of average size moves halfway.
    # These means only set the projection. The centroids are then computed in its space.
    means = source_means.lerp(target_means, step[:, None])

    covariance = source_covariance + target_covariance
    projection = discriminant_projection(covariance, means, _CENTROID_FOCUS, _CENTROID_RIDGE)
    origin = means.mean(0)
    rows = normalize((rows - origin) @ projection)
    source_means = normalize((source_means - origin) @ projection)

    source_weight = _SOURCE_CENTROID_WEIGHT * len(rows) / n_classes
    centroids = source_weight * source_means + memberships.T @ rows

    # Without a unit row x of membership m, a centroid c is c - m x. So the row's product with it
    # is x·c - m, and its squared norm is |c|² - 2 m x·c + m².
    products = rows @ centroids.T
    squared_norms = centroids.square().sum(1) - 2 * memberships * products + memberships.square()
    cosines = (products - memberships) / squared_norms.clamp_min(1e-9).sqrt()
    return cosines / _CENTROID_TEMPERATURE


def _balancing_biases(logits: Tensor, biases: Tensor) -> Tensor:
    """Update a bias for each class towards equal class shares, by a softened Sinkhorn algorithm."""
    n_classes = len(biases)
    for _ in range(_SINKHORN_STEPS):
        shares = (logits + biases).softmax(1).mean(0).clamp_min(1e-9)
        biases = _SINKHORN_STRENGTH * (biases - (shares * n_classes).log())
    return biases


def _shortfall_penalties(memberships: Tensor, source_shares: Tensor) -> Tensor:
    """Return a negative logit for each class that is rarer in the target than in the source.

    A class that is commoner gets no reward, as it would then swallow the rest.
    """
    ratios = (memberships.mean(0) + _SHARE_FLOOR) / source_shares
    return _SHORTFALL_POWER * ratios.clamp_max(1).log()
