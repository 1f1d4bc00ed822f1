"""The Contrastive Adaptation Network, CAN (Kang, Jiang, Yang and Hauptmann, CVPR 2019).

CAN labels the target by clustering it. Its loss then pulls each class together across the two
domains, and pushes different classes apart. It measures both by the maximum mean discrepancy (MMD),
which is the distance between two samples' means in a kernel's space. "The paper" in this file is
CAN's.

The term is a ``Labeller``: the model calls its ``assign`` from time to time to give the target
pseudo-labels, and its ``forward`` on a batch of each domain in every training step. A batch has the
``features`` that the model's last layer takes, the ``scores`` (logits) that it gives, and for the
source one-hot ``labels``.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.kernels import centred
from ckb_lightning.losses.term import DomainOutput, Labeller

#: The kernel is a sum of Gaussians, whose bandwidths are these times the mean squared distance.
_BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)
#: k-means stops after this many iterations, if its labels have not settled before.
_MAX_K_MEANS_ITERATIONS = 100
#: This is added to the cosines of a class that the source lacks, so that it is never the nearest.
_ABSENT_CLASS_PENALTY = -9.0


class CANTerm(Labeller):
    """The contrastive domain discrepancy of CAN (Kang et al., 2019).

    Spherical k-means labels the target, starting from the source's class centres. The discrepancy
    is the mean MMD² between a class in the source and the same class in the target, minus the mean
    between different classes. The value is the discrepancy of the features plus that of the class
    probabilities. Only classes that both domains have in a batch count, so the loaders of a
    ``PairedDataModule`` fill half of each batch with the same few classes in both domains.

    Args:
        weight: The term's factor in the objective, the paper's β. With 0, the term only labels the
            target for other terms.
        start: When the term begins: a share of the run if below 1, otherwise a step. By default it
            follows the model's ``warmup``, in which the model trains on the source alone.
        period: The time between two clusterings of the target, as a share of the run.
        distance: The paper's $D_0$. A row is left out unless $(1 - cosine) / 2$ to its centre is
            below this. The default turns that filter off.
        fewest: The paper's $N_0$. A class is left out unless it keeps more rows than this.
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
        self.distance = distance
        self.fewest = fewest

    def assign(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """Return the target's one-hot clusters, with zeros for far rows and for small classes."""
        labels, cosines = _spherical_k_means(target.features, source.features, source.labels)

        is_near_centre = (1 - cosines) / 2 < self.distance
        labels = labels * is_near_centre[:, None]
        has_enough_rows = labels.sum(0) > self.fewest
        return labels * has_enough_rows

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        # These are this batch's rows of what ``assign`` returned, with zeros for those left out.
        pseudo_labels = target.trusted_labels
        with no_autocast(source.features):
            feature_discrepancy = _contrastive_discrepancy(
                source.features, target.features, source.labels, pseudo_labels
            )
            prediction_discrepancy = _contrastive_discrepancy(
                source.scores.softmax(1), target.scores.softmax(1), source.labels, pseudo_labels
            )
            return feature_discrepancy + prediction_discrepancy


def _spherical_k_means(
    target: Tensor, source: Tensor, source_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Cluster the target by cosine. Each cluster starts at a source class, and keeps its label.

    Args:
        target: The features to cluster, (m, d).
        source: The source's features, (n, d).
        source_labels: The source's one-hot labels, (n, classes).

    Returns:
        The target's one-hot labels, (m, classes), and each row's cosine with its centre, (m,).
    """
    points = normalize(target)
    n_classes = source_labels.shape[1]
    source_centres = normalize(source_labels.T @ normalize(source))
    is_absent = source_labels.sum(0) == 0
    penalties = _ABSENT_CLASS_PENALTY * is_absent

    centres = source_centres
    previous_labels = None
    for _ in range(_MAX_K_MEANS_ITERATIONS):
        cosines, nearest = (points @ centres.T + penalties).max(1)
        labels = one_hot(nearest, n_classes).to(points)
        if previous_labels is not None and torch.equal(labels, previous_labels):
            break
        previous_labels = labels

        # An empty cluster goes back to where it started.
        has_rows = labels.any(0)
        centres = normalize(labels.T @ points).where(has_rows[:, None], source_centres)
    return labels, cosines


def _contrastive_discrepancy(
    source: Tensor, target: Tensor, source_labels: Tensor, pseudo_labels: Tensor
) -> Tensor:
    """Return the mean MMD² within classes minus that between them (the paper's Eq. 5).

    Only the classes that both domains have in this batch count.
    """
    mmds = _mmds_between_classes(source, target, source_labels, pseudo_labels)
    is_shared = (source_labels.any(0) & pseudo_labels.any(0)).to(mmds)
    within_classes = is_shared @ mmds.diagonal()
    between_classes = is_shared @ mmds @ is_shared - within_classes

    n_classes = is_shared.sum()
    n_pairs = n_classes * (n_classes - 1)
    return within_classes / n_classes.clamp_min(1) - between_classes / n_pairs.clamp_min(1)


def _mmds_between_classes(
    source: Tensor, target: Tensor, source_labels: Tensor, pseudo_labels: Tensor
) -> Tensor:
    """Return the MMD² between each source class and each target class, (classes, classes)."""
    gram = _multi_bandwidth_gram(torch.cat([source, target]))

    # Each column averages the rows of one class in one domain, with the source's classes first.
    # So ``products`` holds the inner products of all those means in the kernel's space.
    source_weights = normalize(source_labels, p=1, dim=0)
    target_weights = normalize(pseudo_labels, p=1, dim=0)
    weights = torch.block_diag(source_weights, target_weights)
    products = weights.T @ gram @ weights

    n_classes = source_labels.shape[1]
    squared_norms = products.diagonal()
    source_norms = squared_norms[:n_classes, None]
    target_norms = squared_norms[n_classes:]
    cross_products = products[:n_classes, n_classes:]
    return source_norms + target_norms - 2 * cross_products


def _multi_bandwidth_gram(points: Tensor) -> Tensor:
    """Return the sum of the points' Gaussian Gram matrices, one for each of ``_BANDWIDTHS``."""
    points = centred(points)  # Subtracting the mean changes no distance, and saves precision.
    squared_norms = points.square().sum(1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * points @ points.T
    squared_distances = squared_distances.clamp_min(0)

    relative_distances = squared_distances / squared_distances.detach().mean().clamp_min(1e-30)
    grams = [(-relative_distances / bandwidth).exp() for bandwidth in _BANDWIDTHS]
    return torch.stack(grams).sum(0)
