"""Robust Spherical Domain Adaptation, RSDA (Gu, Sun and Xu, CVPR 2020)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from ckb_lightning import functional
from ckb_lightning.core.spherical_layer import RADIUS, SphericalLinear
from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.losses.adversarial import DANNTerm
from ckb_lightning.losses.term import Context, DomainOutput, Labeller, LossTerm, as_constant


class SphericalDANNTerm(DANNTerm):
    """DANN on a sphere, with a spherical classifier and a spherical discriminator."""

    needs_classes, head = True, "spherical"

    def _discriminator(self, width: int) -> nn.Sequential:
        return nn.Sequential(
            _Perceptron(width, 257), _Perceptron(257, 257), SphericalLinear(257, 1)
        )


class _Perceptron(nn.Module):
    """A linear layer between the tangent planes at two spheres' north poles, and then a ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs - 1, outputs - 1)

    def forward(self, points: Tensor) -> Tensor:
        with no_autocast(points := points.to(self.linear.weight.dtype)):
            angle = torch.atan2(points[:, :-1].norm(dim=1, keepdim=True), points[:, -1:])
            tangent = self.linear(RADIUS * angle * normalize(points[:, :-1]))
            angle = tangent.norm(dim=1, keepdim=True) / RADIUS
            moved = pad(angle.sin() * normalize(tangent), (0, 1)) + pad(
                angle.cos(), (tangent.shape[1], 0)
            )
            return RADIUS * normalize(moved.relu())


class MSTNTerm(LossTerm):
    """The semantic loss of Xie et al. (ICML 2018), on the sphere.

    It is the sum of the cosine distances between each class's centroids in the two domains, times
    tanh(5 progress). The centroids are moving averages, which keep 0.7 of their last value.
    """

    needs_classes, warmups = True, 0

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.centroids = nn.Buffer(torch.zeros(2, context.outputs, context.width))

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        guessed = one_hot(target.scores.argmax(1), self.context.outputs).to(source.labels)
        pairs = (source.labels, source.features), (guessed, target.features)
        with no_autocast(source.features):
            means = torch.stack([normalize(y.T, 1) @ normalize(x) for y, x in pairs])
            centroids = 0.7 * self.centroids + 0.3 * means
        if self.training:
            self.centroids.copy_(centroids.detach().where(centroids.isfinite(), self.centroids))
        cosines = normalize(centroids, dim=2).prod(0).sum(1)
        return self.context.ramp * ((1 - cosines) * centroids.any(2).all(0)).sum()


class FeatureEntropyTerm(LossTerm):
    """The target's entropy times tanh(5 progress). It trains the features, and not the head."""

    aligns, needs_classes = False, True

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        return self.context.ramp * functional.entropy(
            as_constant(self.context.head, target.features)
        )


class RobustLabelTerm(Labeller):
    """The mean absolute error against pseudo-labels, each weighted by its chance of being right.

    A row's cosine distance from its class's centre is half-normal if its label is right, and
    uniform if not. EM fits that mixture to each class. Chances under a half count as 0.
    """

    aligns = False

    def assign(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        points = normalize(target.features)
        labels = one_hot(target.scores.argmax(1), target.scores.shape[1]).to(points)
        distances = 1 - points @ normalize(labels.T @ points).T
        least = distances.where(labels > 0, 2).amin(0)
        chances = _gaussian_uniform((distances - least) * labels, labels)
        return chances * (chances >= 0.5)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        labels = target.trusted_labels
        return (labels * (1 - target.scores.softmax(1))).sum() / labels.sum().clamp_min(1e-10)


def _gaussian_uniform(distances: Tensor, members: Tensor, steps: int = 50) -> Tensor:
    """Each member's posterior for the Gaussian part of its column's mixture, (n, classes)."""

    def mean(values: Tensor, weights: Tensor) -> Tensor:
        return (values * weights).sum(0) / weights.sum(0).clamp_min(1e-10)

    squares = distances.square() / mean(distances.square(), members).clamp_min(1e-20)
    share, variance, reach = squares.new_tensor([0.1, 1.0, 2.5])  # The authors start from these.
    for _ in range(steps):
        normal = share * (-squares / variance / 2).exp() / (2 * math.pi * variance).sqrt()
        chances = members * normal / (normal + (1 - share) / (2 * reach))
        share = mean(chances, members).clamp_max(0.5)
        variance = mean(squares, chances) + 1e-3
        reach = (3 * mean(squares, members - chances)).sqrt().clamp_min(1e-3)
    return chances
