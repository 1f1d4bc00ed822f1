"""The kernel distances as functions of a pooled Gram matrix.

``distances.py`` and ``comparison.py`` call them. ``_gaussian_bures.py`` is CKB's fast path for a
Gaussian kernel, and is built from ``label_whitening`` and ``multiply_by_coefficients``.

The pooled Gram matrix K holds the kernel's value for every pair of the n source and m target rows,
with the source first. Its blocks are K_ss, K_tt and the cross block K_ts, (m, n).

The Conditional Kernel Bures distance (CKB) is computed from a *whitening* matrix W for each
domain, which centres its rows and discounts what their labels explain. With H = I - 1/n the
centring matrix, K_Y the Gram matrix of the domain's labels, and ‖·‖_* the nuclear norm::

    W = L⁻¹ H / √n,  where  L Lᵀ = I + H K_Y H / (εn)
    CKB² = ⟨W_sᵀ W_s, K_ss⟩ + ⟨W_tᵀ W_t, K_tt⟩ - 2 ‖W_t K_ts W_sᵀ‖_*

Without labels L = I, which gives the kernel Bures distance. This code runs in every training step,
so it works in place where it can, and has to stay within what ``torch.compile`` traces.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import one_hot

from ckb_lightning.core.defaults import DEFAULT_EPSILON
from ckb_lightning.functional._polar import Solver, polar_factor
from ckb_lightning.kernels import GaussianKernel, Kernel, gaussian_gram, is_single_gaussian

#: The low-rank whitening pays off only if both domains have at least this many rows.
_LOW_RANK_MIN_ROWS = 96
#: The low-rank whitening also needs both domains to have this many rows for each class on average.
_LOW_RANK_MIN_ROWS_PER_CLASS = 4


def mmd_from_gram(gram: Tensor, n_source: int) -> Tensor:
    """Return the squared maximum mean discrepancy, mean(K_ss) + mean(K_tt) - 2 mean(K_ts)."""
    n_target = len(gram) - n_source
    source_weights = gram.new_full((n_source,), 1 / n_source)
    target_weights = gram.new_full((n_target,), -1 / n_target)
    signed_weights = torch.cat([source_weights, target_weights])
    return signed_weights @ gram @ signed_weights


def bures_from_gram(
    gram: Tensor,
    n_source: int,
    label_gram: Tensor | None = None,
    epsilon: float = DEFAULT_EPSILON,
    solver: Solver = "exact",
) -> Tensor:
    """Return CKB² if the labels' Gram matrix is given, and otherwise kernel Bures².

    Args:
        gram: The features' pooled Gram matrix, (n + m, n + m). The gradient flows only to it.
        n_source: The number n of source rows.
        label_gram: The labels' pooled Gram matrix, (n + m, n + m).
        epsilon: CKB's regulariser ε.
        solver: How the nuclear norm is found.
    """
    n_target = len(gram) - n_source
    with torch.no_grad():
        if label_gram is None:
            whitenings = [_centring(n_source, like=gram), _centring(n_target, like=gram)]
        else:
            whitenings = _dense_whitenings(label_gram, n_source, n_target, epsilon)
        coefficients = torch.ones_like(gram)
        multiply_by_coefficients(coefficients, gram[n_source:, :n_source], whitenings, solver)
    return (coefficients * gram).sum()


def multiply_by_coefficients(
    matrix: Tensor, cross_gram: Tensor, whitenings: Sequence["Whitening"], solver: Solver
) -> None:
    """Multiply ``matrix`` in place, entry by entry, by the A for which the distance is ⟨A, K⟩.

    The *polar factor* P of a matrix with the SVD U S Vᵀ is U Vᵀ. The nuclear norm of W_t K_ts W_sᵀ
    is its inner product with its P. So the distance is a weighted sum of the entries of K, with the
    symmetric coefficients::

        A = |  W_sᵀ W_s     -W_sᵀ Pᵀ W_t |
            | -W_tᵀ P W_s    W_tᵀ W_t    |

    P maximises that inner product, so A is also the gradient with respect to K, and nothing else
    needs autograd.

    Args:
        matrix: A symmetric matrix, (n + m, n + m). Ones become A, and K becomes A ∘ K.
        cross_gram: The block K_ts, (m, n). It may be a view of ``matrix``.
        whitenings: The source's W_s and the target's W_t.
        solver: How the polar factor is found: by a decomposition, or by matrix products alone.
    """
    source_whitening, target_whitening = whitenings
    polar = polar_factor(_multiply_both_sides(cross_gram, whitenings), solver)
    cross_coefficients = _multiply_both_sides(polar, whitenings, transposed=True).neg_()

    n_source = cross_gram.shape[1]
    source_rows = matrix[:n_source]
    target_rows = matrix[n_source:]
    cross_block = target_rows[:, :n_source].mul_(cross_coefficients)
    source_rows[:, n_source:] = cross_block.T  # The result is symmetric.
    # A whitening's ``square`` is Wᵀ W, and not the square of each entry.
    source_rows[:, :n_source].mul_(source_whitening.square())
    target_rows[:, n_source:].mul_(target_whitening.square())


def _multiply_both_sides(
    matrix: Tensor, whitenings: Sequence["Whitening"], transposed: bool = False
) -> Tensor:
    """Return W_t M W_sᵀ for an (m, n) matrix M, or W_tᵀ M W_s if ``transposed``."""
    source_whitening, target_whitening = whitenings
    right_product = source_whitening.times(matrix.T, transposed).T
    return target_whitening.times(right_product, transposed)


class Dense(NamedTuple):
    """A whitening matrix W that is stored in full, (n, n)."""

    matrix: Tensor

    def times(self, other: Tensor, transposed: bool = False) -> Tensor:
        """Return W @ other, or Wᵀ @ other if ``transposed``."""
        if transposed:
            return self.matrix.T.mm(other)
        return self.matrix.mm(other)

    def square(self) -> Tensor:
        """Return Wᵀ W."""
        return self.matrix.T.mm(self.matrix)


class LowRank(NamedTuple):
    """A whitening matrix for hard labels, stored by its factors: W = (I + Y C Yᵀ) / √n.

    Attributes:
        labels: The one-hot labels Y, (n, classes).
        core: The small matrix C, (classes, classes).
    """

    labels: Tensor
    core: Tensor

    @classmethod
    def from_one_hot(cls, labels: Tensor, contrast: float, epsilon: float) -> "LowRank":
        """Return the whitening for one-hot labels, by factorising a (classes, classes) matrix.

        On such labels a Gaussian kernel takes only two values, so H K_Y H = contrast · H Y Yᵀ H,
        and L differs from I only on the span of Y. The work is done within that span, in the
        orthonormal basis of Y's columns, each divided by the root of its class's count.

        Args:
            labels: One-hot rows, (n, classes), on the CPU.
            contrast: How much lower the label kernel is between two classes than within one.
            epsilon: CKB's regulariser ε.
        """
        n_rows, n_classes = labels.shape
        root_counts = labels.sum(0).sqrt_()
        identity = torch.eye(n_classes, dtype=labels.dtype)

        # These are H, H Y, L Lᵀ and L⁻¹ H in that basis, where a column of ones is ``root_counts``.
        centring = identity.addr(root_counts, root_counts, alpha=-1 / n_rows)
        centred = centring * root_counts
        regularised = identity.addmm(centred, centred.T, alpha=contrast / (epsilon * n_rows))
        whitening = solve_triangular(torch.linalg.cholesky(regularised), centring, upper=False)

        # C is L⁻¹ H - I, taken back to Y's own columns. The clamp is for classes with no row.
        column_norms = root_counts.clamp_min_(1)
        core = whitening.sub_(identity).div_(column_norms).div_(column_norms[:, None])
        return cls(labels, core)

    def times(self, other: Tensor, transposed: bool = False) -> Tensor:
        """Return W @ other, or Wᵀ @ other if ``transposed``."""
        core = self.core.T if transposed else self.core
        class_sums = self.labels.T.mm(other)
        scale = len(other) ** -0.5
        return other.addmm(self.labels, core.mm(class_sums), beta=scale, alpha=scale)

    def square(self) -> Tensor:
        """Return Wᵀ W, which is (I + Y (C + Cᵀ + Cᵀ Yᵀ Y C) Yᵀ) / n."""
        labels, core = self
        n_rows = len(labels)
        class_counts = labels.sum(0)  # The diagonal of Yᵀ Y, which has no other entries.
        inner = (core + core.T).addmm_(core.T * class_counts, core).div_(n_rows)
        square = labels.mm(inner).mm(labels.T)
        square.diagonal().add_(1 / n_rows)
        return square


Whitening = Dense | LowRank


def label_whitening(labels: Sequence[Tensor], kernel: Kernel, epsilon: float) -> list[Whitening]:
    """Return the source's and the target's whitening, each in the form that is cheaper.

    Args:
        labels: The source's labels, (n, k), and the target's, (m, k).
        kernel: The kernel on labels.
        epsilon: CKB's regulariser ε.
    """
    source_labels, target_labels = labels
    if is_single_gaussian(kernel) and _suits_low_rank(source_labels, target_labels):
        return _low_rank_whitenings(source_labels, target_labels, kernel, epsilon)
    label_gram = kernel(source_labels, target_labels)  # A kernel returns the pooled matrix.
    return _dense_whitenings(label_gram, len(source_labels), len(target_labels), epsilon)


def _suits_low_rank(source_labels: Tensor, target_labels: Tensor) -> bool:
    """Return whether these are large batches on a CPU, with hard source labels of few classes."""
    # The last test depends on the labels' values, which a compiled graph cannot branch on.
    if torch.compiler.is_compiling() or not source_labels.is_cpu:
        return False
    n_classes = source_labels.shape[1]
    min_rows = max(_LOW_RANK_MIN_ROWS_PER_CLASS * n_classes, _LOW_RANK_MIN_ROWS)
    if min(len(source_labels), len(target_labels)) < min_rows:
        return False
    return _is_one_hot(source_labels)


def _is_one_hot(labels: Tensor) -> bool:
    hard_labels = one_hot(labels.argmax(1), labels.shape[1])
    return torch.equal(labels, hard_labels.to(labels))


def _low_rank_whitenings(
    source_labels: Tensor, target_labels: Tensor, kernel: GaussianKernel, epsilon: float
) -> list[Whitening]:
    """Return the low-rank whitening of one-hot source labels, and the target's in either form."""
    bandwidth = kernel.fixed_bandwidth
    if bandwidth is None:
        # The kernel then takes the mean squared distance between rows, twice their total variance.
        labels = torch.cat([source_labels, target_labels])
        deviations = labels.sub_(labels.mean(0)).flatten()
        total_variance = float(deviations.dot(deviations)) / len(labels)
        bandwidth = max(2 * total_variance, 1e-30)
    # One-hot rows of different classes lie at a squared distance of 2, so the kernel is 1 within a
    # class and exp(-2 / bandwidth) between two. The contrast is the difference.
    contrast = -math.expm1(-2 / bandwidth)

    source_whitening = LowRank.from_one_hot(source_labels, contrast, epsilon)
    if _is_one_hot(target_labels):
        return [source_whitening, LowRank.from_one_hot(target_labels, contrast, epsilon)]
    # A shift changes no distance, and ``gaussian_gram`` is precise only near the origin.
    target_gram, _ = gaussian_gram(target_labels - target_labels[0], bandwidth)
    return [source_whitening, Dense(_whitening_matrix(target_gram, epsilon))]


def _centring(n_rows: int, like: Tensor) -> Whitening:
    """Return the whitening of a domain without labels, H / √n."""
    identity = torch.eye(n_rows, dtype=like.dtype, device=like.device)
    return Dense(identity.sub_(1 / n_rows).div_(math.sqrt(n_rows)))


def _dense_whitenings(
    label_gram: Tensor, n_source: int, n_target: int, epsilon: float
) -> list[Whitening]:
    """Return both domains' whitenings, from the diagonal blocks of the labels' Gram matrix."""
    if n_source != n_target:
        source_matrix = _whitening_matrix(label_gram[:n_source, :n_source], epsilon)
        target_matrix = _whitening_matrix(label_gram[n_source:, n_source:], epsilon)
        return [Dense(source_matrix), Dense(target_matrix)]

    # Two diagonal blocks of one size are viewed as a batch, without a copy. That halves the calls
    # to torch, which take most of the time when the matrices are small. The target's block starts
    # ``n_source`` rows down and ``n_source`` columns across from the source's.
    row_stride = 2 * n_source
    block_stride = row_stride * n_source + n_source
    blocks = label_gram.contiguous().as_strided(
        size=(2, n_source, n_source), stride=(block_stride, row_stride, 1)
    )
    source_matrix, target_matrix = _whitening_matrix(blocks, epsilon).unbind()
    return [Dense(source_matrix), Dense(target_matrix)]


def _whitening_matrix(label_gram: Tensor, epsilon: float) -> Tensor:
    """Return W for one domain's label Gram matrix K_Y, (n, n), or for a batch of them.

    The Cholesky factor of H K_Y H + εn I is √(εn) L, so W is that factor's inverse times √ε H.
    """
    n_rows = label_gram.shape[-1]
    identity = torch.eye(n_rows, dtype=label_gram.dtype, device=label_gram.device)

    # H K_Y H is K_Y minus its row means and its column means, plus its overall mean. Half of the
    # overall mean is folded into each of the two.
    means = label_gram.mean(-1, keepdim=True)
    means.sub_(means.mean(-2, keepdim=True), alpha=0.5)
    regularised = (label_gram - means).sub_(means.mT).add_(identity, alpha=epsilon * n_rows)

    # Both matrices that are transposed below are symmetric, so only their layout changes: LAPACK
    # wants them column by column. Unlike ``cholesky``, ``cholesky_ex`` does not raise. It fails
    # only on labels that are not finite, whose NaN then reaches the result.
    cholesky_factor = torch.linalg.cholesky_ex(regularised.mT).L
    scaled_centring = identity.sub_(1 / n_rows).mul_(math.sqrt(epsilon))
    return solve_triangular(cholesky_factor, scaled_centring.T, upper=False)
