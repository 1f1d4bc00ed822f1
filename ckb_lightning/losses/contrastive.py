"""The Contrastive Adaptation Network, CAN (Kang, Jiang, Yang and Hauptmann, CVPR 2019)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.kernels import centred
from ckb_lightning.losses.term import DomainOutput, Labeller

#: The kernel is a sum of Gaussians, with these multiples of the mean squared distance.
_BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)


class CANTerm(Labeller):
    """The contrastive domain discrepancy, on spherical k-means' labels, in class-aware batches.

    The value is the sum of that of the features and that of the class probabilities.

    Args:
        weight: The paper's β. With 0, the term only labels the target for other terms.
        start: When the term begins.
        period: How often the target is clustered again, as a share of the run.
        distance: The paper's D₀. A row is left out if (1 - cosine) / 2 to its centre is over this.
        fewest: The paper's N₀. A class is left out unless it keeps more rows than this.
    """

    class_aware = True

    def __init__(
        self,
        weight: float = 0.3,
        start: float | None = None,
        period: float = 0.05,
        distance: float = 1.0,
        fewest: int = 3,
    ) -> None:
        super().__init__(weight, start, period)
        self.distance, self.fewest = distance, fewest

    def assign(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """The clusters start from the source's class centres, and keep their classes."""
        points, count = normalize(target.features), source.labels.shape[1]
        first = centres = normalize(source.labels.T @ normalize(source.features))
        absent, labels = -9.0 * (source.labels.sum(0) == 0), source.labels[:0]
        for _ in range(100):
            cosines, nearest = (points @ centres.T + absent).max(1)
            if torch.equal(labels, labels := one_hot(nearest, count).to(points)):
                break
            centres = normalize(labels.T @ points).where(labels.any(0)[:, None], first)
        labels = labels * ((1 - cosines) / 2 < self.distance)[:, None]
        return labels * (labels.sum(0) > self.fewest)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        labels = source.labels, target.trusted_labels
        with no_autocast(source.features):
            value = _discrepancy(source.features, target.features, *labels)
            return value + _discrepancy(source.scores.softmax(1), target.scores.softmax(1), *labels)


def _discrepancy(source: Tensor, target: Tensor, known: Tensor, guessed: Tensor) -> Tensor:
    """Eq. 5: the mean MMD² within classes less that between them, for the classes of both."""
    points = centred(torch.cat([source, target]))
    squares = points.square().sum(1)
    distances = (squares[:, None] + squares - 2 * points @ points.T).clamp_min(0)
    scaled = distances / distances.detach().mean().clamp_min(1e-30)
    gram = torch.stack([(-scaled / width).exp() for width in _BANDWIDTHS]).sum(0)
    means = torch.block_diag(normalize(known, 1, 0), normalize(guessed, 1, 0))
    products, count = means.T @ gram @ means, known.shape[1]
    own = products.diagonal()
    mmds = own[:count, None] + own[count:] - 2 * products[:count, count:]
    shared = (known.any(0) & guessed.any(0)).to(mmds)
    within, classes = shared @ mmds.diagonal(), shared.sum()
    between = shared @ mmds @ shared - within
    return within / classes.clamp_min(1) - between / (classes * (classes - 1)).clamp_min(1)
