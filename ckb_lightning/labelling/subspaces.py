"""Principal axes and linear discriminants, which the simple models that label a target share."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

#: A singular value below this fraction of the largest is taken for rounding error, and counts as 0.
_RANK_TOLERANCE = 1e-4


def principal_axes(rows: Tensor, max_axes: int) -> tuple[Tensor, Tensor]:
    """Return the leading right singular vectors of ``rows``, by a randomised SVD.

    The rows are not centred here, and torch's random generator is used. It takes one power
    iteration where torch's default is two, which is quicker and less exact.

    Returns:
        The vectors as columns, (width, axes), and their singular values, (axes,).
    """
    rank = min(max_axes, *rows.shape)
    _, singular_values, axes = torch.svd_lowrank(rows, rank, niter=1)
    return axes, singular_values


def joint_pca(source: Tensor, target: Tensor, max_axes: int) -> tuple[Tensor, Tensor]:
    """Centre both domains on their joint mean, and keep at most ``max_axes`` principal axes.

    Rows of at most ``max_axes`` columns are only centred.
    """
    both = torch.cat([source, target])
    both -= both.mean(0)
    if both.shape[1] > max_axes:
        axes, _ = principal_axes(both, max_axes)
        both = both @ axes
    return both[: len(source)], both[len(source) :]


def row_span(rows: Tensor) -> Tensor:
    """Return orthonormal columns that span the rows. Each dependent row gives a column of zeros."""
    _, singular_values, axes = torch.linalg.svd(rows, full_matrices=False)
    is_independent = singular_values > _RANK_TOLERANCE * singular_values[0]
    return axes.T * is_independent


def class_means(rows: Tensor, memberships: Tensor) -> Tensor:
    """Return each class's mean, (classes, width), from soft or one-hot labels (rows, classes)."""
    return normalize(memberships.T, p=1) @ rows


def class_moments(rows: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor]:
    """Return the class means, and the pooled covariance within the classes.

    Args:
        rows: Vectors, (n, width).
        memberships: Their soft or one-hot labels, (n, classes). A row of zeros adds nothing to the
            sums, but the covariance is still divided by all n rows. So if all are zeros, both
            results are 0.

    Returns:
        The means, (classes, width), and the covariance, (width, width).
    """
    means = class_means(rows, memberships)
    second_moment = (rows.T * memberships.sum(1)) @ rows / len(rows)
    between_classes = (means.T * memberships.mean(0)) @ means
    return means, second_moment - between_classes


def discriminant_projection(
    covariance: Tensor, means: Tensor, focus: float, ridge: float = 1
) -> Tensor:
    """Return a softened projection of linear discriminant analysis, (width, width).

    It whitens the spread within the classes, and then shrinks the directions in which the class
    means do not differ.

    Args:
        covariance: The covariance within the classes, (width, width).
        means: The class means, (classes, width).
        focus: How far it shrinks them. 0 keeps those directions, and 1 removes them.
        ridge: The multiple of the mean variance that is first added to the covariance's diagonal.
    """
    identity = torch.eye(len(covariance))
    # The constant keeps a covariance of 0 invertible.
    ridge_variance = ridge * covariance.diagonal().mean() + 1e-5
    factor = torch.linalg.cholesky(covariance + ridge_variance * identity)
    whitening = torch.linalg.solve_triangular(factor, identity, upper=False).T

    # With more classes than dimensions, the means generally span the whole space. No direction is
    # then left to shrink.
    if len(means) > len(covariance):
        return whitening

    span = row_span((means - means.mean(0)) @ whitening)
    return whitening.lerp(whitening @ span @ span.T, focus)


def whitening_matrix(covariance: Tensor) -> Tensor:
    """Return the inverse square root of a covariance, with its mean variance added as a ridge."""
    variances, axes = torch.linalg.eigh(covariance.double())  # Float32 may not converge.
    scales = (variances + variances.mean()).clamp_min(1e-12).rsqrt()
    return (axes * scales @ axes.T).float()
