"""A summary of two labelled samples, of fixed size, from which their CKB distance is estimated.

Conditional Kernel Bures (CKB) is the Bures distance between two domains' covariances of features
given labels, in the space of a Gaussian kernel. That space has no finite coordinates. Nyström's
method gives it some, by projecting every row on the span of a few fixed rows, the *landmarks*. The
covariances of those coordinates follow from sums, which take the same memory for any number of
rows.

What the projection misses of a row is its *residual*. Some further rows, the *probes*, are kept to
estimate how much the residuals add to the distance.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

#: Directions of the landmarks' Gram matrix with an eigenvalue up to this get no coordinate.
_MIN_EIGENVALUE = 1e-4
#: The labels get one landmark for this many of the features' landmarks.
_LANDMARKS_PER_LABEL_LANDMARK = 4
#: A domain gets up to one probe for this many of the features' landmarks.
_LANDMARKS_PER_PROBE = 2
#: Rows are projected this many at a time, which bounds the memory.
_CHUNK_ROWS = 4096


class LabelledRows(NamedTuple):
    """Some rows of one domain: their features, (n, d), and their n labels."""

    features: Tensor
    labels: Tensor


class FeatureMap(NamedTuple):
    """Nyström coordinates for a Gaussian kernel, whose inner products approximate the kernel.

    Attributes:
        centre: The mean row, (d,). It is subtracted before distances are taken.
        bandwidth: What the kernel divides squared distances by: their mean, as a scalar.
        landmarks: The rows on whose span others are projected, (landmarks, d).
        whitening: Turns a row's kernel values with the landmarks into orthonormal coordinates,
            (landmarks, coordinates).
    """

    centre: Tensor
    bandwidth: Tensor
    landmarks: Tensor
    whitening: Tensor

    @classmethod
    def fit(cls, sample: Tensor, landmarks: Tensor) -> Self:
        """Return the map onto ``landmarks``, with a bandwidth that suits the whole ``sample``."""
        centre = sample.mean(0)
        total_variance = (sample - centre).square().sum(1).mean()
        bandwidth = 2 * total_variance.clamp_min(1e-30)  # That is the mean squared distance.

        gram = _gaussian_kernel(landmarks.double(), landmarks.double(), centre, bandwidth)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram)
        is_kept = eigenvalues > _MIN_EIGENVALUE
        whitening = eigenvectors[:, is_kept] * eigenvalues[is_kept].rsqrt()
        return cls(centre, bandwidth, landmarks, whitening.float())

    @property
    def n_coordinates(self) -> int:
        return self.whitening.shape[1]

    def kernel(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the exact kernel between each row of ``first`` and each row of ``second``."""
        return _gaussian_kernel(first, second, self.centre, self.bandwidth)

    def transform(self, points: Tensor) -> Tensor:
        """Return the coordinates of some rows, (n, coordinates)."""
        return self.kernel(points, self.landmarks) @ self.whitening

    def change_of_basis(self, other: "FeatureMap") -> Tensor:
        """Return the matrix that carries ``other``'s coordinates to these."""
        other_landmarks = other.landmarks.to(self.centre)
        other_whitening = other.whitening.to(self.centre)
        return (other_whitening.T @ self.transform(other_landmarks)).double()


@dataclass
class Sketch:
    """The sums over both domains' rows that CKB needs. Domain 0 is the source, and 1 the target.

    Attributes:
        feature_map: Gives the coordinates of features.
        label_map: Gives the coordinates of labels.
        source_probes: The features of some source rows that are not landmarks.
        target_probes: The features of some target rows that are not landmarks.
        landmark_counts: How many of the features' landmarks came from each domain, (2,).
        moments: For each domain, the sum of z zᵀ over its rows, where z is
            [1, feature coordinates, label coordinates]. So in a domain's matrix, entry [0, 0]
            counts the rows, and the rest of that line holds the sums of the coordinates.
        label_moments: Over both domains, the sum of the centred labels and then the sum of their
            squared norms, (label width + 1,). They show whether the labels' bandwidth still suits.
    """

    feature_map: FeatureMap
    label_map: FeatureMap
    source_probes: Tensor
    target_probes: Tensor
    landmark_counts: Tensor
    moments: Tensor
    label_moments: Tensor

    @classmethod
    def start(cls, source: LabelledRows, target: LabelledRows, n_landmarks: int) -> Self:
        """Return an empty sketch whose landmarks, probes and bandwidths come from these rows.

        The labels must be float matrices. The rows themselves are not yet added.
        """
        features = torch.cat([source.features, target.features])
        labels = torch.cat([source.labels, target.labels])
        n_source = len(source.features)
        label_width = labels.shape[1]

        order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
        landmark_rows = order[:n_landmarks]
        feature_map = FeatureMap.fit(features, features[landmark_rows])
        is_target_landmark = landmark_rows >= n_source

        label_rows = order[: n_landmarks // _LANDMARKS_PER_LABEL_LANDMARK]
        # Each class's one-hot row is a landmark too, as some classes may not have come yet. For
        # continuous labels, those rows are just a few more landmarks.
        every_class = torch.eye(label_width).to(labels)
        label_map = FeatureMap.fit(labels, torch.cat([labels[label_rows], every_class]))

        spare_rows = order[n_landmarks:]
        n_probes = n_landmarks // _LANDMARKS_PER_PROBE
        source_probe_rows = spare_rows[spare_rows < n_source][:n_probes]
        target_probe_rows = spare_rows[spare_rows >= n_source][:n_probes]

        width = 1 + feature_map.n_coordinates + label_map.n_coordinates
        return cls(
            feature_map,
            label_map,
            source_probes=features[source_probe_rows],
            target_probes=features[target_probe_rows],
            landmark_counts=is_target_landmark.long().bincount(minlength=2),
            moments=features.new_zeros(2, width, width, dtype=torch.float64),
            label_moments=features.new_zeros(label_width + 1, dtype=torch.float64),
        )

    def to_tensors(self) -> list[Tensor]:
        """Return the whole sketch as a flat list, which a metric can hold as its state."""
        return [
            *self.feature_map,
            *self.label_map,
            self.source_probes,
            self.target_probes,
            self.landmark_counts,
            self.moments,
            self.label_moments,
        ]

    @classmethod
    def from_tensors(cls, tensors: list[Tensor]) -> Self:
        """Undo ``to_tensors``. Nothing is copied, so adding to the sketch changes ``tensors``."""
        map_size = len(FeatureMap._fields)
        feature_map = FeatureMap(*tensors[:map_size])
        label_map = FeatureMap(*tensors[map_size : 2 * map_size])
        return cls(feature_map, label_map, *tensors[2 * map_size :])

    def add(self, domain: int, rows: LabelledRows) -> None:
        """Add some rows to the sums of the source (0) or the target (1)."""
        feature_chunks = rows.features.split(_CHUNK_ROWS)
        label_chunks = rows.labels.split(_CHUNK_ROWS)
        for features, labels in zip(feature_chunks, label_chunks, strict=True):
            coordinates = self._joint_coordinates(features, labels)
            self.moments[domain] += coordinates.T @ coordinates

            centred_labels = labels - self.label_map.centre
            sum_of_squares = centred_labels.square().sum()
            self.label_moments += torch.cat([centred_labels.sum(0), sum_of_squares[None]])

    def merge(self, other: "Sketch") -> None:
        """Add another sketch to this one in place, projected on this one's landmarks."""
        change_of_basis = torch.block_diag(
            self.moments.new_ones(1, 1),
            self.feature_map.change_of_basis(other.feature_map),
            self.label_map.change_of_basis(other.label_map),
        )
        self.moments += change_of_basis.T @ other.moments.to(change_of_basis) @ change_of_basis
        # The other's sums stay about its own centre, so this is exact only if the centres agree.
        self.label_moments += other.label_moments.to(change_of_basis)

    def label_bandwidth_ratio(self) -> float:
        """Return the labels' bandwidth over all rows, relative to the one that ``start`` found."""
        means = self.label_moments / self._row_counts().sum()
        mean_label = means[:-1]
        mean_squared_norm = means[-1]
        bandwidth = 2 * (mean_squared_norm - mean_label.square().sum())
        return float(bandwidth.clamp_min(1e-30) / self.label_map.bandwidth)

    def distance(self, epsilon: float) -> Tensor:
        """Return CKB²: the Bures distance within the landmarks' span, plus the residuals' part.

        For covariances F_s F_sᵀ and F_t F_tᵀ, the squared Bures distance is the sum of their
        traces, minus twice their *fidelity*, which is the nuclear norm of F_sᵀ F_t.
        """
        source_factor, source_residual = self._conditional_covariance(domain=0, epsilon=epsilon)
        target_factor, target_residual = self._conditional_covariance(domain=1, epsilon=epsilon)

        cross = source_factor.T @ target_factor
        # The singular values of M are the roots of the eigenvalues of Mᵀ M.
        singular_values = torch.linalg.eigvalsh(cross.T @ cross).clamp_min(0).sqrt()
        fidelity = singular_values.sum()
        # The residuals' fidelity is at most the root below. The overlap is the fraction reached.
        fidelity += self._residual_overlap() * (source_residual * target_residual).sqrt()

        traces = source_factor.square().sum() + target_factor.square().sum()
        traces = traces + source_residual + target_residual
        return (traces - 2 * fidelity).clamp_min(0)

    def _row_counts(self) -> Tensor:
        """Return how many rows each domain has added, (2,)."""
        return self.moments[:, 0, 0]

    def _joint_coordinates(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return [1, feature coordinates, label coordinates] for each row."""
        ones = features.new_ones(len(features), 1)
        parts = [ones, self.feature_map.transform(features), self.label_map.transform(labels)]
        return torch.cat(parts, 1)

    def _conditional_covariance(self, domain: int, epsilon: float) -> tuple[Tensor, Tensor]:
        """Describe a domain's covariance of features x given labels y.

        Returns:
            A factor F with F Fᵀ = Σ_xx - Σ_xy (Σ_yy + ε I)⁻¹ Σ_yx within the landmarks' span, and
            the mean squared norm of the residuals outside it.
        """
        features = slice(1, 1 + self.feature_map.n_coordinates)
        labels = slice(features.stop, None)
        sums = self.moments[domain]
        mean_products = sums / sums[0, 0]

        # In a Gaussian kernel's space, every row has the squared norm 1. The residual has the part
        # of it that the coordinates do not capture.
        captured = mean_products.diagonal()[features].sum()
        residual = (1 - captured).clamp_min(0)

        means = mean_products[0]
        covariance = mean_products - means.outer(means)
        cov_xx = covariance[features, features]
        cov_xy = covariance[features, labels]
        cov_yy = covariance[labels, labels]
        cov_yy.diagonal().add_(epsilon)
        conditional = cov_xx - cov_xy @ torch.linalg.solve(cov_yy, cov_xy.T)

        eigenvalues, eigenvectors = torch.linalg.eigh(conditional)
        return eigenvectors * eigenvalues.clamp_min(0).sqrt(), residual

    def _residual_overlap(self) -> float:
        """Estimate the *overlap*: the residuals' fidelity, as a fraction of the most possible.

        It is measured on the probes, and extrapolated to the rows of the smaller domain. Its odds,
        overlap / (1 - overlap), are taken to grow as the root of the number of rows, as they do for
        the nuclear norm of a random matrix. With no probes it is 0.
        """
        n_probes = min(len(self.source_probes), len(self.target_probes))
        if not n_probes:
            return 0
        source = self.feature_map.transform(self.source_probes)
        target = self.feature_map.transform(self.target_probes)
        gram = self.feature_map.kernel(self.source_probes, self.target_probes)
        residual_gram = gram.sub_(source @ target.T)
        fidelity = float(torch.linalg.svdvals(residual_gram).sum())
        overlap = fidelity / math.sqrt(_residual_energy(source) * _residual_energy(target))

        # The landmarks themselves have no residual.
        row_counts = self._row_counts().cpu() - self.landmark_counts.cpu()
        probe_odds = overlap / max(1 - overlap, 1e-6)
        odds = probe_odds * math.sqrt(row_counts.min() / n_probes)
        return odds / (1 + odds)


def _gaussian_kernel(first: Tensor, second: Tensor, centre: Tensor, bandwidth: Tensor) -> Tensor:
    distances = torch.cdist(first - centre, second - centre)
    return distances.square_().div_(-bandwidth).exp_()


def _residual_energy(coordinates: Tensor) -> float:
    """Return the summed squared norms of the residuals of the rows that have these coordinates."""
    squared_norms = 1 - coordinates.square().sum(1)
    return float(squared_norms.sum().clamp_min(1e-9))
