"""A summary of two labelled samples, of fixed size, from which CKB can be estimated."""

import math
from typing import Self

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]
_MAP = ("centre", "bandwidth", "landmarks", "whitening")


class FeatureMap:
    """Nyström coordinates of a Gaussian kernel: the projection on the span of some landmarks."""

    def __init__(self, sample: Tensor, landmarks: Tensor) -> None:
        self.centre = sample.mean(0)
        self.bandwidth = 2 * (sample - self.centre).square().sum(1).mean().clamp_min(1e-30)
        self.landmarks = landmarks
        values, vectors = torch.linalg.eigh(self.gram(landmarks.double(), landmarks.double()))
        keep = values > 1e-4
        self.whitening = (vectors[:, keep] * values[keep].rsqrt()).float()

    def gram(self, first: Tensor, second: Tensor) -> Tensor:
        distances = torch.cdist(first - self.centre, second - self.centre)
        return distances.square_().div_(-self.bandwidth).exp_()

    def __call__(self, points: Tensor) -> Tensor:
        return self.gram(points, self.landmarks) @ self.whitening

    def change_from(self, other: "FeatureMap") -> Tensor:
        """The matrix that carries ``other``'s coordinates to these."""
        landmarks, whitening = other.landmarks.to(self.centre), other.whitening.to(self.centre)
        return (whitening.T @ self(landmarks)).double()


class Sketch:
    """Each domain's first and second moments of [1, feature coordinates, label coordinates].

    Args:
        first: Each domain's first (features, labels), which give landmarks and bandwidths.
        size: The number of landmarks.
    """

    def __init__(self, first: list[Pair], size: int) -> None:
        features, labels = (torch.cat(parts) for parts in zip(*first, strict=True))
        order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
        self.features = FeatureMap(features, features[order[:size]])
        corners = torch.eye(labels.shape[1]).to(labels)  # Classes that have not come yet.
        self.labels = FeatureMap(labels, torch.cat([labels[order[: size // 4]], corners]))
        rest, n = order[size:], len(first[0][0])
        self.probes = [features[side[: size // 2]] for side in (rest[rest < n], rest[rest >= n])]
        self.landmark_counts = (order[:size] >= n).long().bincount(minlength=2)
        width = self.split + self.labels.whitening.shape[1]
        self.moments = features.new_zeros(2, width, width, dtype=torch.float64)
        self.label_moments = features.new_zeros(labels.shape[1] + 1, dtype=torch.float64)

    @property
    def split(self) -> int:
        return 1 + self.features.whitening.shape[1]

    def tensors(self) -> list[Tensor]:
        """All of it, in the form of a metric's state."""
        maps = [getattr(side, name) for side in (self.features, self.labels) for name in _MAP]
        return [*maps, *self.probes, self.landmark_counts, self.moments, self.label_moments]

    @classmethod
    def over(cls, tensors: list[Tensor]) -> Self:
        """The sketch whose ``tensors`` these are. It changes them in place."""
        self = cls.__new__(cls)
        self.features, self.labels = FeatureMap.__new__(FeatureMap), FeatureMap.__new__(FeatureMap)
        vars(self.features).update(zip(_MAP, tensors[:4], strict=True))
        vars(self.labels).update(zip(_MAP, tensors[4:8], strict=True))
        *self.probes, self.landmark_counts, self.moments, self.label_moments = tensors[8:]
        return self

    def add(self, side: int, features: Tensor, labels: Tensor) -> None:
        for x, y in zip(features.split(4096), labels.split(4096), strict=True):
            rows = torch.cat([x.new_ones(len(x), 1), self.features(x), self.labels(y)], 1)
            self.moments[side] += rows.T @ rows
            y = y - self.labels.centre
            self.label_moments += torch.cat([y.sum(0), y.square().sum()[None]])

    def absorb(self, other: "Sketch") -> None:
        """Add another process's sketch, projected on this one's landmarks."""
        change = torch.block_diag(
            self.moments.new_ones(1, 1),
            self.features.change_from(other.features),
            self.labels.change_from(other.labels),
        )
        self.moments += change.T @ other.moments.to(change) @ change
        self.label_moments += other.label_moments.to(change)

    def bandwidth_drift(self) -> float:
        """The labels' bandwidth over all rows, relative to the one that the first rows gave."""
        moments = self.label_moments / self.moments[:, 0, 0].sum()
        spread = 2 * (moments[-1] - moments[:-1].square().sum())
        return float(spread.clamp_min(1e-30) / self.labels.bandwidth)

    def distance(self, epsilon: float) -> Tensor:
        """Bures within the landmarks' span, plus an estimate of what lies outside it."""
        factors, tails = [], []
        for moments in self.moments:
            moments = moments / moments[0, 0]
            tails.append((1 - moments.diagonal()[1 : self.split].sum()).clamp_min(0))
            covariance = moments - moments[0].outer(moments[0])
            xx, xy = covariance[1 : self.split, 1:].tensor_split([self.split - 1], 1)
            yy = covariance[self.split :, self.split :]
            yy.diagonal().add_(epsilon)
            values, vectors = torch.linalg.eigh(xx - xy @ torch.linalg.solve(yy, xy.T))
            factors.append(vectors * values.clamp_min(0).sqrt())
        cross = factors[0].T @ factors[1]
        fidelity = torch.linalg.eigvalsh(cross.T @ cross).clamp_min(0).sqrt().sum()
        fidelity += self._tail_overlap() * (tails[0] * tails[1]).sqrt()
        total = sum(factor.square().sum() for factor in factors) + tails[0] + tails[1]
        return (total - 2 * fidelity).clamp_min(0)

    def _tail_overlap(self) -> float:
        """How far the two domains' parts outside the span agree, from 0 to 1.

        It is measured on the probe rows. Its odds grow as the root of the sample size, as they do
        for the nuclear norm of a random matrix.
        """
        if not all(map(len, self.probes)):
            return 0
        source, target = (self.features(probe) for probe in self.probes)
        residual = self.features.gram(*self.probes) - source @ target.T
        energies = [float((1 - x.square().sum(1)).sum().clamp_min(1e-9)) for x in (source, target)]
        overlap = float(torch.linalg.svdvals(residual).sum()) / math.sqrt(math.prod(energies))
        counts = self.moments[:, 0, 0].cpu() - self.landmark_counts.cpu()
        odds = overlap / max(1 - overlap, 1e-6) * math.sqrt(counts.min() / min(residual.shape))
        return odds / (1 + odds)
