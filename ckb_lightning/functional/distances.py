"""The Bures family and MMD.

Each function takes (n, d) source and (m, d) target features and returns a squared distance as a
scalar tensor. It computes in at least float32 with autocast off. Non-finite input gives NaN and
does not raise, so that a gradient scaler can skip the batch. Only first derivatives are defined.
"""

import math

import torch
from torch import Tensor

from ckb_lightning.functional import _arguments as arguments
from ckb_lightning.functional._grams import (
    bures_from_gram,
    gaussian_bures,
    label_whitening,
    mmd_from_gram,
)
from ckb_lightning.functional._polar import Solver, polar_factor
from ckb_lightning.kernels import GaussianKernel, Kernel

_GAUSSIAN = GaussianKernel()


def conditional_kernel_bures(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor,
    target_labels: Tensor,
    *,
    epsilon: float = 1e-2,
    feature_kernel: Kernel | None = None,
    label_kernel: Kernel | None = None,
    solver: Solver = "exact",
) -> Tensor:
    """The squared Conditional Kernel Bures distance (Luo and Ren, CVPR 2021, Theorem 2).

    It is the Bures distance between the two domains' covariance operators of features given
    labels. With H the centring matrix, G = H K H and C Cᵀ = εn (G_Y + εn I)⁻¹::

        ε tr[G_Xˢ (εn I + G_Yˢ)⁻¹] + ε tr[G_Xᵗ (εm I + G_Yᵗ)⁻¹] - 2/√(nm) ‖(H C_t)ᵀ K_Xᵗˢ (H C_s)‖_*

    Args:
        source: Features, (n, d).
        target: Features, (m, d).
        source_labels: Integer class indices (n,), or floats (n, k) or (n,): probabilities or
            continuous values. No gradient flows to labels.
        target_labels: The same for the target, usually the model's predictions.
        epsilon: The regulariser ε. Larger values condition less on the labels.
        feature_kernel: By default a Gaussian kernel with a pooled bandwidth.
        label_kernel: By default a Gaussian kernel with a pooled bandwidth.
        solver: ``"iterative"`` finds the nuclear norm by matrix products alone.

    Example:
        >>> x, y = torch.tensor([[0.0], [1.0], [4.0], [6.0]]), torch.tensor([0, 0, 1, 1])
        >>> bool(conditional_kernel_bures(x, x, y, y) < 1e-6)
        True
    """
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon must be a positive number, got {epsilon}.")
    feature_kernel, label_kernel = feature_kernel or _GAUSSIAN, label_kernel or _GAUSSIAN
    with arguments.no_autocast(source):
        # The label system's condition number is about 1/ε, and unbounded for other kernels.
        double = epsilon < 1e-3 or not isinstance(label_kernel, GaussianKernel)
        s, t = arguments.features(source, target, double=double)
        arguments.check_size(s, t)
        labels = arguments.labels(source_labels.detach(), target_labels.detach(), s, t)
        if type(feature_kernel) is GaussianKernel and feature_kernel.positive_definite:
            w_s, w_t = label_whitening(labels, label_kernel, epsilon)
            fixed = None if isinstance(feature_kernel.bandwidth, str) else feature_kernel.bandwidth
            value = gaussian_bures(s, t, fixed, w_s, w_t, solver)
        else:
            gram = feature_kernel(s, t)
            value = bures_from_gram(gram, len(s), label_kernel(*labels), epsilon, solver)
            value = arguments.floored(value, feature_kernel.positive_definite)
        return arguments.result(value, source, target)


def kernel_bures(source: Tensor, target: Tensor, *, kernel: Kernel | None = None) -> Tensor:
    """The squared Bures distance between covariance operators in the kernel's space (Eq. 7).

    tr[G_s]/n + tr[G_t]/m - 2/√(nm) ‖H K_ts H‖_*
    """
    kernel = kernel or _GAUSSIAN
    with arguments.no_autocast(source):
        s, t = arguments.features(source, target)
        arguments.check_size(s, t)
        value = bures_from_gram(kernel(s, t), len(s))
        return arguments.result(arguments.floored(value, kernel.positive_definite), source, target)


def bures(source: Tensor, target: Tensor) -> Tensor:
    """The squared Bures distance between covariance matrices, with 1/n and no mean term (Eq. 6).

    tr Σ_s + tr Σ_t - 2 tr (Σ_s^½ Σ_t Σ_s^½)^½

    Example:
        >>> x = torch.tensor([[-1.0], [1.0]])
        >>> round(float(bures(x, 3 * x)), 4)
        4.0
    """
    with arguments.no_autocast(source):
        s, t = (_covariance_factor(x) for x in arguments.features(source, target))
        cross = t @ s.T
        nuclear = (polar_factor(cross.detach()) * cross).sum()
        value = s.square().sum() + t.square().sum() - 2 * nuclear
        return arguments.result(arguments.floored(value), source, target)


def mmd(source: Tensor, target: Tensor, *, kernel: Kernel | None = None) -> Tensor:
    """The squared maximum mean discrepancy, as the biased estimate.

    mean(K_ss) + mean(K_tt) - 2 mean(K_ts)
    """
    kernel = kernel or _GAUSSIAN
    with arguments.no_autocast(source):
        s, t = arguments.features(source, target)
        arguments.check_size(s, t)
        value = mmd_from_gram(kernel(s, t), len(s))
        return arguments.result(arguments.floored(value, kernel.positive_definite), source, target)


def _covariance_factor(points: Tensor) -> Tensor:
    """F with Fᵀ F = Σ and at most d rows, so the cost is linear in the sample size."""
    factor = (points - points.mean(0)) / math.sqrt(len(points))
    if len(points) <= points.shape[1]:
        return factor
    return torch.linalg.qr(factor.detach().nan_to_num(0, 0, 0)).Q.T @ factor
