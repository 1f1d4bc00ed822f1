"""The distances as functions of a pooled Gram matrix whose first n rows are the source."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import one_hot

from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.functional._polar import Solver, polar_factor
from ckb_lightning.kernels import GaussianKernel, Kernel, gaussian_parts


def mmd_from_gram(gram: Tensor, n: int) -> Tensor:
    m = len(gram) - n
    signs = torch.cat([gram.new_full((n,), 1 / n), gram.new_full((m,), -1 / m)])
    return signs @ gram @ signs


def bures_from_gram(
    gram: Tensor,
    n: int,
    label_gram: Tensor | None = None,
    epsilon: float = 1e-2,
    solver: Solver = "exact",
) -> Tensor:
    """CKB² given the labels' Gram matrix, and kernel Bures² without it."""
    with torch.no_grad():
        w_s, w_t = whitening(n, len(gram) - n, gram, label_gram, epsilon)
        weights = torch.ones_like(gram)
        weigh(weights, gram[n:, :n], w_s, w_t, solver)
    return (weights * gram).sum()


def whitening(
    n: int, m: int, like: Tensor, label_gram: Tensor | None, epsilon: float
) -> "list[Whitening]":
    """W = L⁻¹ H / √n for each domain, where L Lᵀ = I + H K_Y H / (εn). No labels means L = I."""
    if label_gram is None:
        identities = (torch.eye(k, dtype=like.dtype, device=like.device) for k in (n, m))
        return [Dense(eye.sub_(1 / len(eye)).div_(math.sqrt(len(eye)))) for eye in identities]
    if n == m:  # One batch of two, as small batches spend their time on calls.
        blocks = label_gram.contiguous().as_strided((2, n, n), (2 * n * n + n, 2 * n, 1))
        return [Dense(matrix) for matrix in _whitening(blocks, epsilon).unbind()]
    return [Dense(_whitening(block, epsilon)) for block in (label_gram[:n, :n], label_gram[n:, n:])]


class Dense(NamedTuple):
    """W as a matrix."""

    matrix: Tensor

    def times(self, other: Tensor, transposed: bool = False) -> Tensor:
        return (self.matrix.T if transposed else self.matrix).mm(other)

    def square(self) -> Tensor:
        return self.matrix.T.mm(self.matrix)


class LowRank(NamedTuple):
    """W = (I + Y C Yᵀ) / √n, for one-hot labels Y (n, k) and a ``core`` C (k, k)."""

    labels: Tensor
    core: Tensor

    @classmethod
    def of(cls, labels: Tensor, contrast: float, epsilon: float) -> "LowRank":
        """For a label kernel that is lower between classes than within them by ``contrast``.

        Then H K_Y H = contrast · H Y Yᵀ H, and L differs from I only on the span of Y.
        """
        n, roots = len(labels), labels.sum(0).sqrt_()
        identity = torch.eye(len(roots), dtype=labels.dtype)
        centring = identity.addr(roots, roots, alpha=-1 / n)  # H, in the basis Y / roots.
        half = centring * roots
        lower = torch.linalg.cholesky(identity.addmm(half, half.T, alpha=contrast / (epsilon * n)))
        core, scale = solve_triangular(lower, centring, upper=False), roots.clamp_min_(1)
        return cls(labels, core.sub_(identity).div_(scale).div_(scale[:, None]))

    def times(self, matrix: Tensor, transposed: bool = False) -> Tensor:
        core, scale = self.core.T if transposed else self.core, len(matrix) ** -0.5
        return matrix.addmm(self.labels, core.mm(self.labels.T.mm(matrix)), beta=scale, alpha=scale)

    def square(self) -> Tensor:
        """Wᵀ W."""
        labels, core = self
        inner = (core + core.T).addmm_(core.T * labels.sum(0), core).div_(len(labels))
        square = labels.mm(inner).mm(labels.T)
        square.diagonal().add_(1 / len(labels))
        return square


Whitening = Dense | LowRank


def label_whitening(labels: Sequence[Tensor], kernel: Kernel, epsilon: float) -> list[Whitening]:
    """``whitening``, in the cheaper form for a domain with hard labels of few classes."""
    source, target = labels
    plain = type(kernel) is GaussianKernel and kernel.positive_definite
    large = min(len(source), len(target)) >= max(4 * source.shape[1], 96)
    pays = plain and large and source.is_cpu and not torch.compiler.is_compiling()
    if not (pays and _is_one_hot(source)):
        return whitening(len(source), len(target), source, kernel(source, target), epsilon)
    width = kernel.bandwidth  # type: ignore[attr-defined]
    if width == "pooled":
        width = max(2 * float(torch.cat([source, target]).var(0, correction=0).sum()), 1e-30)
    contrast = -math.expm1(-2 / width)
    if _is_one_hot(target):
        return [LowRank.of(part, contrast, epsilon) for part in labels]
    gram = gaussian_parts(target - target[0], width)[0]
    return [LowRank.of(source, contrast, epsilon), Dense(_whitening(gram, epsilon))]


def _is_one_hot(labels: Tensor) -> bool:
    return torch.equal(labels, one_hot(labels.argmax(1), labels.shape[1]).to(labels))


def weigh(matrix: Tensor, cross: Tensor, w_s: Whitening, w_t: Whitening, solver: Solver) -> None:
    """Multiply ``matrix`` in place by the symmetric A for which the distance is ⟨A, K⟩.

    With P the polar factor of W_t K_ts W_sᵀ, the distance is
    ⟨W_sᵀ W_s, K_ss⟩ + ⟨W_tᵀ W_t, K_tt⟩ - 2 ⟨W_tᵀ P W_s, K_ts⟩. P maximises the last term, so A is
    also the gradient with respect to K, and nothing else needs autograd.
    """
    n = cross.shape[1]
    polar = polar_factor(w_t.times(w_s.times(cross.T).T), solver)
    between = w_t.times(w_s.times(polar.T, True).T, True)
    top, bottom = matrix[:n], matrix[n:]
    top[:, n:] = bottom[:, :n].mul_(between.neg_()).T
    top[:, :n].mul_(w_s.square())
    bottom[:, n:].mul_(w_t.square())


def _whitening(label_gram: Tensor, epsilon: float) -> Tensor:
    n = label_gram.shape[-1]
    means = label_gram.mean(-1, keepdim=True)
    means.sub_(means.mean(-2, keepdim=True), alpha=0.5)
    identity = torch.eye(n, dtype=label_gram.dtype, device=label_gram.device)
    # H K H + εn I. Its transpose is equal, and is laid out as LAPACK wants it.
    matrix = (label_gram - means).sub_(means.mT).add_(identity, alpha=epsilon * n).mT
    # It fails only on labels that are not finite, whose NaN then reaches the result.
    lower = torch.linalg.cholesky_ex(matrix).L
    return solve_triangular(lower, identity.sub_(1 / n).mul_(math.sqrt(epsilon)).T, upper=False)


def gaussian_bures(
    source: Tensor,
    target: Tensor,
    bandwidth: float | None,
    w_s: Whitening,
    w_t: Whitening,
    solver: Solver,
) -> Tensor:
    """``bures_from_gram`` for one Gaussian kernel, in a single step that keeps one matrix."""
    n = len(source)
    with torch.no_grad():
        points = torch.cat([source, target]).sub_(source[0])
        pull, half = gaussian_parts(points, bandwidth)
        weigh(pull, pull[n:, :n], w_s, w_t, solver)
        sums = pull.sum(1)
        pull.diagonal().sub_(sums)
        pull.div_(half)
    return _Total.apply(source, target, sums, pull, points)


class _Total(torch.autograd.Function):
    """The total of ``sums``, whose gradient for both domains is 2 · pull · points.

    It takes tensors alone, as torch 2.6 fails to compile it with a ``Whitening`` as an argument.
    """

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, target: Tensor, sums: Tensor, pull: Tensor, points: Tensor
    ) -> Tensor:
        ctx.sizes = source.shape[0], target.shape[0]
        ctx.save_for_backward(pull, points)
        return sums.sum().clamp_min_(0)  # Rounding may take it just below.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pull, points = ctx.saved_tensors
        with no_autocast(grad):
            source, target = (pull * (grad + grad)).split_with_sizes(ctx.sizes)
            return source.mm(points), target.mm(points), None, None, None
