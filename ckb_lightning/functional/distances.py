"""The Bures distance, its kernel and conditional kernel (CKB) forms, and the MMD.

They follow Luo and Ren, "Conditional Bures Metric for Domain Adaptation", CVPR 2021. MMD is the
maximum mean discrepancy. The default kernel is a Gaussian with a *pooled* bandwidth, which is the
mean squared distance over both samples together.

Each function takes (n, d) source and (m, d) target features and returns a squared distance as a
scalar tensor. It computes in at least float32 with autocast off. Non-finite input gives NaN and
does not raise, so that a gradient scaler can skip the batch. Only first derivatives are defined.

``as_features`` checks both samples and converts them to float32 or float64, and ``check_size``
refuses over 10,000 rows. ``as_result`` returns the value on the caller's device, and in float64
only if the input was. A kernel gives one Gram matrix of both samples, with the source first.

Rounding can take a distance just below zero. ``lift_to_zero`` raises it to 0, and keeps its
gradient. That is skipped for a kernel that is not positive definite, whose distances can truly be
negative.
"""

import math

import torch
from torch import Tensor

from ckb_lightning.core.defaults import DEFAULT_EPSILON
from ckb_lightning.functional._arguments import (
    as_features,
    as_label_matrices,
    as_result,
    check_size,
    lift_to_zero,
    no_autocast,
)
from ckb_lightning.functional._gaussian_bures import gaussian_bures
from ckb_lightning.functional._grams import bures_from_gram, label_whitening, mmd_from_gram
from ckb_lightning.functional._polar import Solver, polar_factor
from ckb_lightning.kernels import GaussianKernel, Kernel, is_single_gaussian

_DEFAULT_KERNEL = GaussianKernel()
#: Below this ε, CKB computes in float64. It inverts the labels' centred Gram matrix plus εn I,
#: whose condition number is up to about 1/ε.
_MIN_FLOAT32_EPSILON = 1e-3


def conditional_kernel_bures(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor,
    target_labels: Tensor,
    *,
    epsilon: float = DEFAULT_EPSILON,
    feature_kernel: Kernel | None = None,
    label_kernel: Kernel | None = None,
    solver: Solver = "exact",
) -> Tensor:
    """Return the squared Conditional Kernel Bures distance (Luo and Ren, CVPR 2021, Theorem 2).

    CKB is the Bures distance between the two domains' covariance operators of features given
    labels. So it compares how the features vary within the classes. With $K_X$ and $K_Y$ the Gram
    matrices of features and labels, $H$ the centring matrix, $G = H K H$,
    $C Cᵀ = εn (G_Y + εn I)⁻¹$ and $‖·‖_*$ the nuclear norm, or the sum of the singular values:

    $$
    ε tr[G_X^s (εn I + G_Y^s)⁻¹] + ε tr[G_X^t (εm I + G_Y^t)⁻¹]
        - 2 ‖(H C_t)ᵀ K_X^ts (H C_s)‖_* / √(nm)
    $$

    The cost is cubic in the number of samples. For whole data sets, use the
    ``ConditionalKernelBures`` metric.

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        source_labels: Integer class indices (n,), or floats (n, k) or (n,): probabilities or
            continuous values. No gradient flows to labels.
        target_labels: The target's m labels in any of those forms, usually a model's predictions.
        epsilon: The regulariser ε. Larger values condition less on the labels.
        feature_kernel: The kernel on features. By default it is a Gaussian with a pooled bandwidth,
            which is the mean squared distance over both samples together.
        label_kernel: The kernel on labels, with the same default.
        solver: How the nuclear norm is found. ``"exact"`` decomposes a matrix, and
            ``"iterative"`` uses matrix products alone, so a GPU never waits for the host.

    Returns:
        A scalar, which is NaN if the input is not finite.

    Raises:
        ValueError: If ``epsilon`` is not positive, the solver is unknown, the shapes do not match,
            or a domain has more than 10,000 samples.

    Example:
        >>> features = torch.tensor([[0.0], [1.0], [4.0], [6.0]])
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> bool(conditional_kernel_bures(features, features, labels, labels) < 1e-6)
        True
        >>> mixed_labels = torch.tensor([0, 1, 0, 1])
        >>> bool(conditional_kernel_bures(features, features, labels, mixed_labels) > 0.1)
        True
    """
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon must be a positive number, got {epsilon}.")
    feature_kernel = feature_kernel or _DEFAULT_KERNEL
    label_kernel = label_kernel or _DEFAULT_KERNEL
    # A Gaussian's values are at most 1. Another kernel's may be any size, so the matrix that CKB
    # inverts may be too ill-conditioned for float32 at any ε.
    needs_float64 = epsilon < _MIN_FLOAT32_EPSILON or not isinstance(label_kernel, GaussianKernel)

    with no_autocast(source):
        source_rows, target_rows = as_features(source, target, double=needs_float64)
        check_size(source_rows, target_rows)
        # Both domains' labels become float matrices of one width, with class indices as one-hot.
        labels = as_label_matrices(
            source_labels.detach(), target_labels.detach(), source_rows, target_rows
        )

        if is_single_gaussian(feature_kernel):
            # This fast path gives the value of the other branch, and floors it at 0 itself. For a
            # Gaussian with one bandwidth the gradient has a closed form, which saves memory.
            # A domain's *whitening* stands for the formula's (H C)ᵀ / √n. The ``fixed_bandwidth``
            # is None for a pooled one, which is then taken from the rows.
            whitenings = label_whitening(labels, label_kernel, epsilon)
            bandwidth = feature_kernel.fixed_bandwidth
            distance = gaussian_bures(source_rows, target_rows, bandwidth, whitenings, solver)
        else:
            gram = feature_kernel(source_rows, target_rows)
            label_gram = label_kernel(*labels)
            distance = bures_from_gram(gram, len(source_rows), label_gram, epsilon, solver)
            if feature_kernel.positive_definite:
                distance = lift_to_zero(distance)
        return as_result(distance, source, target)


def kernel_bures(source: Tensor, target: Tensor, *, kernel: Kernel | None = None) -> Tensor:
    """Return the squared Bures distance between covariance operators in a kernel's space.

    This is CKB without the labels (Luo and Ren, 2021, Eq. 7). In the notation of
    ``conditional_kernel_bures``, with $G$ and $K$ those of the features:

    $$
    tr[G_s] / n + tr[G_t] / m - 2 ‖H K_ts H‖_* / √(nm)
    $$

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        kernel: The kernel on features. By default a Gaussian with a pooled bandwidth.

    Returns:
        A scalar, which is NaN if the input is not finite.

    Raises:
        ValueError: If the shapes do not match, or a domain has more than 10,000 samples.

    Example:
        >>> features = torch.tensor([[0.0], [1.0], [3.0]])
        >>> bool(kernel_bures(features, features) < 1e-6)
        True
        >>> bool(kernel_bures(features, 10 * features) > 0.1)
        True
    """
    kernel = kernel or _DEFAULT_KERNEL
    with no_autocast(source):
        source_rows, target_rows = as_features(source, target)
        check_size(source_rows, target_rows)

        gram = kernel(source_rows, target_rows)
        distance = bures_from_gram(gram, n_source=len(source_rows))
        if kernel.positive_definite:
            distance = lift_to_zero(distance)
        return as_result(distance, source, target)


def bures(source: Tensor, target: Tensor) -> Tensor:
    """Return the squared Bures distance between the two samples' covariance matrices.

    The covariances $Σ$ are normalised by $1/n$, and there is no term for the means (Luo and Ren,
    2021, Eq. 6). The cost is linear in the number of samples:

    $$
    tr[Σ_s] + tr[Σ_t] - 2 tr[(Σ_s^½ Σ_t Σ_s^½)^½]
    $$

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).

    Returns:
        A scalar in the features' squared units, which is NaN if the input is not finite.

    Raises:
        ValueError: If the shapes do not match.

    Example:
        In one dimension it is the squared difference of the standard deviations.

        >>> features = torch.tensor([[-1.0], [1.0]])
        >>> round(float(bures(features, 3 * features)), 4)
        4.0
    """
    with no_autocast(source):
        source_rows, target_rows = as_features(source, target)
        source_factor = _covariance_factor(source_rows)
        target_factor = _covariance_factor(target_rows)

        # The last trace is the nuclear norm of the factors' product, M = U S Vᵀ. Its *polar factor*
        # P = U Vᵀ gives that norm as ⟨P, M⟩, and is also its gradient. So P can be held constant.
        cross = target_factor @ source_factor.T
        nuclear_norm = (polar_factor(cross.detach()) * cross).sum()
        traces = source_factor.square().sum() + target_factor.square().sum()
        distance = lift_to_zero(traces - 2 * nuclear_norm)
        return as_result(distance, source, target)


def mmd(source: Tensor, target: Tensor, *, kernel: Kernel | None = None) -> Tensor:
    """Return the squared maximum mean discrepancy, as the biased estimate.

    MMD is the distance between the two samples' means in a kernel's space. With $K$ the Gram
    matrix:

    $$
    mean(K_ss) + mean(K_tt) - 2 mean(K_ts)
    $$

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        kernel: The kernel on features. By default a Gaussian with a pooled bandwidth.

    Returns:
        A scalar, which is NaN if the input is not finite.

    Raises:
        ValueError: If the shapes do not match, or a domain has more than 10,000 samples.

    Example:
        With a linear kernel it is the squared distance between the plain means.

        >>> from ckb_lightning import LinearKernel
        >>> features = torch.tensor([[0.0], [2.0]])
        >>> float(mmd(features, features + 3, kernel=LinearKernel()))
        9.0
    """
    kernel = kernel or _DEFAULT_KERNEL
    with no_autocast(source):
        source_rows, target_rows = as_features(source, target)
        check_size(source_rows, target_rows)

        gram = kernel(source_rows, target_rows)
        distance = mmd_from_gram(gram, n_source=len(source_rows))
        if kernel.positive_definite:
            distance = lift_to_zero(distance)
        return as_result(distance, source, target)


def _covariance_factor(points: Tensor) -> Tensor:
    """Return F with Fᵀ F = Σ and at most d rows, so the cost is linear in the sample size."""
    n_rows, width = points.shape
    factor = (points - points.mean(0)) / math.sqrt(n_rows)
    if n_rows <= width:
        return factor
    # An orthonormal basis of the columns shortens them to d entries, and keeps their products.
    # The basis is a constant in the gradient. It is found with zeros for any NaN, which still
    # reaches the result through ``factor``.
    basis = torch.linalg.qr(factor.detach().nan_to_num(0, 0, 0)).Q
    return basis.T @ factor
