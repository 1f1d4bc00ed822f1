"""The terms of Robust Spherical Domain Adaptation, RSDA (Gu, Sun and Xu, CVPR 2020).

RSDA keeps the features on a sphere, so that only their directions count. It aligns the domains
with ``SphericalDANNTerm`` and optionally ``MSTNTerm``, trains on pseudo-labels of the target
with ``RobustLabelTerm``, and makes them surer with ``FeatureEntropyTerm``. In the docstrings,
*progress* is the fraction of the run that has passed, and ``context.ramp`` is tanh(5 progress).

Each term is a ``LossTerm``. The model calls its ``setup`` once the sizes are known, and its
``forward`` on a batch of each domain in every training step. Unless it says otherwise, a term first
waits for the model's ``warmup``, in which the model trains on the source alone. The model's
``alignment_weight`` does not apply to a term with ``aligns = False``, and a regression leaves out
one with ``needs_classes = True``.

In a batch, the ``features`` are what the model's last layer, its *head*, takes: (n,
``context.width``). The ``scores`` are the head's logits, (n, ``context.outputs``), and the source's
``labels`` are one-hot. ``SPHERE_RADIUS`` is the radius of the spheres that spherical layers act on.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from ckb_lightning import functional
from ckb_lightning.core.spherical_layer import SPHERE_RADIUS, SphericalLinear
from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.losses.adversarial import DISCRIMINATOR_WIDTH, DANNTerm
from ckb_lightning.losses.term import Context, DomainOutput, Labeller, LossTerm, call_frozen

#: The weight of a class centroid's last value in its moving average.
_CENTROID_MOMENTUM = 0.7
#: The batch's weight in that average. It is written out, as 1 - 0.7 is not exactly 0.3 in floats.
_CENTROID_UPDATE = 0.3
#: A pseudo-label that is less likely than this to be right is rejected.
_MIN_POSTERIOR = 0.5
#: The mixture of right and wrong pseudo-labels is fitted by this many steps of EM.
_EM_STEPS = 50
#: That fit takes right pseudo-labels to follow a Gaussian, and wrong ones a uniform distribution.
#: It starts from the authors' Gaussian weight, Gaussian variance and uniform half-width.
_INITIAL_MIXTURE = (0.1, 1.0, 2.5)
#: The Gaussian's weight in the mixture is at most this, as in the authors' code.
_MAX_GAUSSIAN_WEIGHT = 0.5
#: The Gaussian's variance and the uniform's half-width are kept at least this large.
_MIN_SPREAD = 1e-3


class SphericalDANNTerm(DANNTerm):
    """Domain-adversarial training on a sphere, as in RSDA (Gu, Sun and Xu, 2020).

    This is ``DANNTerm`` with a discriminator whose layers map spheres to spheres. It also makes
    the model's classifier a spherical one. By default it starts at the first step.
    """

    needs_classes = True
    head = "spherical"  # The model builds its last layer as a ``SphericalLinear``.

    def _build_discriminator(self, input_width: int) -> nn.Sequential:
        """Return the network that ``DANNTerm.setup`` installs, with spherical layers."""
        # A sphere takes one more coordinate than its tangent plane, where the linear layer acts.
        hidden_width = DISCRIMINATOR_WIDTH + 1
        return nn.Sequential(
            _SphericalPerceptron(input_width, hidden_width),
            _SphericalPerceptron(hidden_width, hidden_width),
            SphericalLinear(hidden_width, 1),  # It normalises its inputs and its weights.
        )


class MSTNTerm(LossTerm):
    """The semantic loss of MSTN (Xie et al., ICML 2018), on the sphere.

    The value is the sum of the cosine distances between each class's centroids in the two domains,
    times $tanh(5 progress)$. Target rows count for their predicted class. The centroids are moving
    averages, which keep 0.7 of their last value. By default the term starts at the first step.
    """

    needs_classes = True
    warmups = 0  # The default start, as a multiple of the model's warm-up.

    def setup(self, context: Context) -> None:
        super().setup(context)
        # The first axis is the domain: the source, and then the target.
        self.centroids = nn.Buffer(torch.zeros(2, context.outputs, context.width))

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        pseudo_labels = one_hot(target.scores.argmax(1), self.context.outputs).to(source.labels)
        with no_autocast(source.features):
            source_means = _mean_directions(source.features, source.labels)
            target_means = _mean_directions(target.features, pseudo_labels)
            batch_means = torch.stack([source_means, target_means])
            centroids = _CENTROID_MOMENTUM * self.centroids + _CENTROID_UPDATE * batch_means

        if self.training:
            # One batch that is not finite would otherwise stay in the averages for good.
            finite_centroids = centroids.detach().where(centroids.isfinite(), self.centroids)
            self.centroids.copy_(finite_centroids)

        # The product is over the two domains, so each class gets the cosine of its two centroids.
        cosines = normalize(centroids, dim=2).prod(0).sum(1)
        is_seen_in_both = centroids.any(2).all(0)
        return self.context.ramp * ((1 - cosines) * is_seen_in_both).sum()


class FeatureEntropyTerm(LossTerm):
    """The entropy of the target's predictions, as RSDA uses it (Gu, Sun and Xu, 2020).

    Unlike ``EntropyTerm``, it trains only the features and not the model's head, and it ramps up
    by $tanh(5 progress)$.
    """

    aligns = False
    needs_classes = True

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        assert self.context.head is not None
        # The gradient reaches the features, and not the head's weights.
        logits = call_frozen(self.context.head, target.features)
        return self.context.ramp * functional.entropy(logits)


class RobustLabelTerm(Labeller):
    """The robust pseudo-label loss of RSDA (Gu, Sun and Xu, 2020).

    The value is the mean absolute error of the target's predictions against pseudo-labels, each
    weighted by its probability of being right. A row's pseudo-label is its predicted class.

    A row's cosine distance from its class's centre is taken to be half-normal if its label is
    right, and uniform if not. Expectation-maximisation (EM) fits that mixture to each class. A
    label that is less likely right than wrong is rejected.

    Args:
        weight: The term's factor in the objective. With 0, it only labels.
        start: When the term begins: a share of the run if below 1, otherwise a step. By default it
            follows the model's ``warmup``.
        period: The time between two labellings of the target, as a share of the run.
    """

    aligns = False

    def assign(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """Return one-hot pseudo-labels times their weights, with zeros for the rejected rows.

        A label's weight is its probability of being right. If the data comes from this package's
        ``PairedDataModule``, the model calls this on the whole target once in each ``period``.
        With other loaders it calls this on each batch.
        """
        points = normalize(target.features)
        n_classes = target.scores.shape[1]
        labels = one_hot(target.scores.argmax(1), n_classes).to(points)
        centres = normalize(labels.T @ points)
        distances = 1 - points @ centres.T

        # As in the authors' code, distances are measured from each class's nearest row. Rows of
        # other classes are passed over by giving them 2, the greatest cosine distance.
        nearest_distances = distances.where(labels > 0, 2).amin(0)
        posteriors = _gaussian_posteriors((distances - nearest_distances) * labels, labels)
        is_accepted = posteriors >= _MIN_POSTERIOR
        return posteriors * is_accepted

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        labels = target.trusted_labels  # The pseudo-labels times their weights, from ``assign``.
        # At the labelled class, this is half the L1 distance from the one-hot label.
        errors = 1 - target.scores.softmax(1)
        return (labels * errors).sum() / labels.sum().clamp_min(1e-10)


class _SphericalPerceptron(nn.Module):
    """A linear layer and a ReLU for points on a sphere, whose outputs lie on another sphere.

    Each point is unrolled onto the plane that touches its sphere at the north pole, which is on the
    last axis. The linear layer acts in that plane, and its result is wrapped onto the other sphere.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features - 1, out_features - 1)

    def forward(self, points: Tensor) -> Tensor:
        points = points.to(self.linear.weight.dtype)
        with no_autocast(points):
            tangents = self.linear(_to_tangent_plane(points))
            outputs = _to_unit_sphere(tangents)
            return SPHERE_RADIUS * normalize(outputs.relu())


def _to_tangent_plane(points: Tensor) -> Tensor:
    """Return the logarithmic map at the north pole, which takes (n, d) points to (n, d - 1).

    A point keeps its direction from the pole. Its length is its distance along the sphere.
    """
    distances_from_axis = points[:, :-1].norm(dim=1, keepdim=True)
    heights = points[:, -1:]
    angles = torch.atan2(distances_from_axis, heights)
    return SPHERE_RADIUS * angles * normalize(points[:, :-1])


def _to_unit_sphere(tangents: Tensor) -> Tensor:
    """Return the exponential map, which undoes ``_to_tangent_plane``, as unit vectors."""
    angles = tangents.norm(dim=1, keepdim=True) / SPHERE_RADIUS
    horizontal = pad(angles.sin() * normalize(tangents), (0, 1))
    vertical = pad(angles.cos(), (tangents.shape[1], 0))
    return horizontal + vertical


def _mean_directions(features: Tensor, labels: Tensor) -> Tensor:
    """Return each class's mean unit vector, (classes, width). A class with no row gets zeros."""
    row_weights = normalize(labels.T, p=1)
    return row_weights @ normalize(features)


def _gaussian_posteriors(distances: Tensor, members: Tensor) -> Tensor:
    """Fit a mixture of a Gaussian and a uniform distribution, both about 0, to each class by EM.

    Args:
        distances: Each row's distance, in the column of its class, (n, classes).
        members: The rows' one-hot classes, (n, classes).

    Returns:
        Each row's probability of coming from the Gaussian, in the column of its class.
    """
    # Each class's distances are scaled to a mean square of 1, so that one start suits them all.
    squares = distances.square()
    squares = squares / _weighted_mean(squares, members).clamp_min(1e-20)

    gaussian_weight, variance, half_width = squares.new_tensor(_INITIAL_MIXTURE)
    for _ in range(_EM_STEPS):
        bell = (-squares / variance / 2).exp()
        gaussian_density = gaussian_weight * bell / (2 * math.pi * variance).sqrt()
        uniform_density = (1 - gaussian_weight) / (2 * half_width)
        posteriors = members * gaussian_density / (gaussian_density + uniform_density)

        gaussian_weight = _weighted_mean(posteriors, members).clamp_max(_MAX_GAUSSIAN_WEIGHT)
        # Adding the floor keeps the Gaussian from collapsing onto the nearest row, which is at 0.
        variance = _weighted_mean(squares, posteriors) + _MIN_SPREAD
        # A uniform distribution on [-a, a] has the variance a² / 3.
        uniform_variance = _weighted_mean(squares, members - posteriors)
        half_width = (3 * uniform_variance).sqrt().clamp_min(_MIN_SPREAD)
    return posteriors


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of each column, which is 0 if all its weights are."""
    return (values * weights).sum(0) / weights.sum(0).clamp_min(1e-10)
