r"""Kernels for the distances. Each maps two samples to the Gram matrix of both together.

That pooled matrix has the source's rows first, so a distance can read all its blocks from it:

$$
K = \begin{pmatrix}
    K_ss & K_st \\
    K_ts & K_tt
\end{pmatrix}
$$
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard

import torch
from torch import Tensor

__all__ = ["GaussianKernel", "Kernel", "LinearKernel"]


class Kernel(ABC):
    """The base class of kernels, which are called with a source and a target sample.

    Write a kernel as a dataclass, so that checkpoints can describe it.
    """

    @abstractmethod
    def __call__(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the Gram matrix of both samples together.

        Args:
            source: The source's rows, (n, d).
            target: The target's rows, (m, d).

        Returns:
            The kernel's value for every pair of rows, (n + m, n + m), with the source first.
        """

    @property
    def positive_definite(self) -> bool:
        """Whether all blocks come from one kernel, so only rounding makes a distance negative."""
        return True


@dataclass(frozen=True)
class LinearKernel(Kernel):
    """The linear kernel, $k(a, b) = ⟨a - μ, b - μ⟩$, where $μ$ is the mean of both samples.

    Subtracting $μ$ changes no distance, and saves precision.

    Example:
        >>> LinearKernel()(torch.tensor([[1.0]]), torch.tensor([[3.0]])).tolist()
        [[1.0, -1.0], [-1.0, 1.0]]
    """

    def __call__(self, source: Tensor, target: Tensor) -> Tensor:
        points = centred(torch.cat([source, target]))
        return points @ points.T


@dataclass(frozen=True)
class GaussianKernel(Kernel):
    """The Gaussian kernel, $k(a, b) = exp(-‖a - b‖² / bandwidth)$.

    No gradient flows through the bandwidth.

    Args:
        bandwidth: A positive number, or a rule that takes it from the samples. ``"pooled"`` is
            the mean squared distance over both samples together. ``"per_block"`` takes that mean
            within the source, within the target and between them, as Luo and Ren (CVPR 2021) do;
            a distance can then fall below zero.

    Raises:
        ValueError: If ``bandwidth`` is neither one of those names nor a positive, finite number.

    Example:
        >>> kernel = GaussianKernel(bandwidth=4.0)
        >>> kernel(torch.tensor([[0.0]]), torch.tensor([[2.0]]))
        tensor([[1.0000, 0.3679],
                [0.3679, 1.0000]])
    """

    bandwidth: Literal["pooled", "per_block"] | float = "pooled"

    def __post_init__(self) -> None:
        if self.bandwidth in ("pooled", "per_block"):
            return
        if isinstance(self.bandwidth, str) or not 0 < self.bandwidth < math.inf:
            raise ValueError(
                "bandwidth must be 'pooled', 'per_block' or a positive number, "
                f"got {self.bandwidth!r}."
            )

    @property
    def positive_definite(self) -> bool:
        return self.bandwidth != "per_block"

    @property
    def fixed_bandwidth(self) -> float | None:
        """The bandwidth if it is a number, and None if it is taken from the samples."""
        if isinstance(self.bandwidth, str):
            return None
        return self.bandwidth

    def __call__(self, source: Tensor, target: Tensor) -> Tensor:
        if self.bandwidth == "per_block":
            return _per_block_gram(source, target)
        return _differentiable_gram(torch.cat([source, target]), self.fixed_bandwidth)


def is_single_gaussian(kernel: Kernel) -> TypeGuard[GaussianKernel]:
    """Return whether the kernel is a Gaussian with one bandwidth, for which CKB has a fast path.

    A subclass does not count, as it may compute something else.
    """
    # A Gaussian is positive definite unless each block has a bandwidth of its own.
    return type(kernel) is GaussianKernel and kernel.positive_definite


def centred(points: Tensor) -> Tensor:
    """Return the rows of ``points`` minus their mean, which is a constant in the gradient."""
    # Subtracting the first row beforehand makes identical rows come out as exact zeros.
    shifted = points - points[:1].detach()
    return shifted.sub_(shifted.detach().mean(0))


def gaussian_gram(
    points: Tensor, bandwidth: Tensor | float | None
) -> tuple[Tensor, Tensor | float]:
    """Compute a Gaussian Gram matrix in a single buffer, with no gradient.

    Args:
        points: Rows, (n, d), shifted so that one of them lies at 0. Distances are found from
            inner products, which lose precision far from the origin.
        bandwidth: What squared distances are divided by. With None it is their mean.

    Returns:
        The Gram matrix, (n, n), and half the bandwidth, which a gradient needs.
    """
    # The exponent starts as ⟨a, b⟩ - ‖a‖²/2 - ‖b‖²/2, which is -‖a - b‖²/2.
    exponents = torch.mm(points, points.T)
    half_squared_norms = exponents.diagonal() * 0.5
    exponents.sub_(half_squared_norms).sub_(half_squared_norms.unsqueeze(1))

    half_bandwidth: Tensor | float
    if bandwidth is None:
        # Identical points have no spread. Any bandwidth then gives a matrix of ones.
        half_bandwidth = exponents.mean().neg_().clamp_min_(1e-30)
    else:
        half_bandwidth = bandwidth / 2

    # Rounding can leave an exponent just above 0, which would give a value above 1.
    gram = exponents.div_(half_bandwidth).clamp_max_(0).exp_()
    return gram, half_bandwidth


def _per_block_gram(source: Tensor, target: Tensor) -> Tensor:
    """Return a pooled Gram matrix in which each block has a bandwidth of its own."""
    n_source = len(source)
    points = torch.cat([source, target])
    cross_bandwidth = _mean_cross_distance(points.detach(), n_source).clamp_min(1e-30)
    # ``_differentiable_gram`` takes one set of points, so the block is cut from the whole matrix.
    cross_block = _differentiable_gram(points, cross_bandwidth)[n_source:, :n_source]

    top = [_differentiable_gram(source), cross_block.T]
    bottom = [cross_block, _differentiable_gram(target)]
    return torch.cat([torch.cat(top, 1), torch.cat(bottom, 1)])


def _mean_cross_distance(points: Tensor, n_source: int) -> Tensor:
    """Return the mean squared distance between the first ``n_source`` points and the others."""
    points = centred(points)
    source = points[:n_source]
    target = points[n_source:]
    mean_squared_norms = source.square().sum(1).mean() + target.square().sum(1).mean()
    return mean_squared_norms - 2 * source.mean(0) @ target.mean(0)


def _differentiable_gram(points: Tensor, bandwidth: Tensor | float | None = None) -> Tensor:
    """Return the Gaussian Gram matrix of ``points``, with a gradient if they require one.

    With no ``bandwidth``, it is their mean squared distance.
    """
    if points.requires_grad:
        return _GaussianGram.apply(points, bandwidth)
    gram, _ = gaussian_gram(points - points[0], bandwidth)  # It is precise only near the origin.
    return gram


class _GaussianGram(torch.autograd.Function):
    """A Gaussian Gram matrix K that saves only one square matrix for its backward pass.

    That pass is one matrix product. With G the loss's gradient by K, and h half the bandwidth::

        coupling = (G + Gᵀ) ∘ K / h
        gradient of point i = Σ_j coupling_ij (x_j - x_i)
    """

    @staticmethod
    def forward(ctx: Any, points: Tensor, bandwidth: Tensor | float | None) -> Tensor:
        points = points - points[0]  # ``gaussian_gram`` is precise only near the origin.
        gram, half_bandwidth = gaussian_gram(points, bandwidth)
        ctx.half_bandwidth = half_bandwidth
        ctx.save_for_backward(gram, points)
        return gram

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        gram, points = ctx.saved_tensors
        # Autocast would run the matrix product in half precision.
        with torch.autocast(grad.device.type, enabled=False):
            coupling = (grad + grad.T).mul_(gram).div_(ctx.half_bandwidth)
            # The row sums, taken off the diagonal, supply the terms in -x_i.
            coupling.diagonal().sub_(coupling.sum(1))
            return coupling.mm(points), None
