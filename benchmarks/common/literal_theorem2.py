"""The conditional kernel Bures (CKB) distance, typed in as the paper's Theorem 2 prints it.

It uses an explicit inverse, an eigendecomposition, and autograd through an SVD. It is the baseline
against which the package's tuned loss is timed. The names follow the paper: for one domain of n
rows, ``k_x`` and ``k_y`` are the Gram matrices of the features and of the labels, and ``h`` is the
centring matrix I - 1/n.
"""

import torch
from torch import Tensor


def conditional_kernel_bures(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor,
    target_labels: Tensor,
    epsilon: float = 1e-2,
) -> Tensor:
    """Return the squared CKB distance between two domains, with Gaussian kernels.

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        source_labels: The source's one-hot or soft labels, (n, classes).
        target_labels: The target's one-hot or soft labels, (m, classes).
        epsilon: The regularisation of the inverse of the labels' Gram matrix.
    """
    n = len(source)
    m = len(target)
    k_x = _gaussian_gram(torch.cat([source, target]))
    k_y = _gaussian_gram(torch.cat([source_labels, target_labels]).detach())

    source_trace, source_factor = _trace_and_factor(k_x[:n, :n], k_y[:n, :n], epsilon)
    target_trace, target_factor = _trace_and_factor(k_x[n:, n:], k_y[n:, n:], epsilon)

    cross_term = target_factor.T @ k_x[n:, :n] @ source_factor
    nuclear_norm = torch.linalg.svd(cross_term).S.sum()
    return source_trace + target_trace - 2 * nuclear_norm / (n * m) ** 0.5


def _gaussian_gram(points: Tensor) -> Tensor:
    """Return the Gram matrix of a Gaussian kernel whose bandwidth is the mean squared distance."""
    squared_norms = points.square().sum(1)
    squared_distances = squared_norms[:, None] + squared_norms[None] - 2 * points @ points.T
    return torch.exp(-squared_distances / squared_distances.mean().detach())


def _trace_and_factor(k_x: Tensor, k_y: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return one domain's trace term, and its factor H C, where C Cᵀ = εn (εn I + H K_y H)⁻¹."""
    n = len(k_x)
    identity = torch.eye(n, dtype=k_x.dtype, device=k_x.device)
    h = identity - 1 / n
    inverse = torch.linalg.inv(epsilon * n * identity + h @ k_y @ h)
    eigenvalues, eigenvectors = torch.linalg.eigh(epsilon * n * inverse)

    trace = epsilon * torch.trace(h @ k_x @ h @ inverse)
    factor = h @ eigenvectors @ eigenvalues.sqrt().diag()
    return trace, factor
