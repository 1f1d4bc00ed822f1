"""The distances as functions of a pooled Gram matrix whose first n rows are the source."""

import math

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ckb_lightning.functional._polar import Solver, polar_factor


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
    """CKB² given the labels' Gram matrix, and kernel Bures² without it.

    With L Lᵀ = I + H K_Y H / (εn) and W = L⁻¹ H / √n for each domain, and P the polar factor of
    W_t K_ts W_sᵀ, the distance is ⟨W_sᵀ W_s, K_ss⟩ + ⟨W_tᵀ W_t, K_tt⟩ - 2 ⟨W_tᵀ P W_s, K_ts⟩.
    That is linear in K, so the coefficients are also its gradient and nothing else needs autograd.
    """
    m = len(gram) - n
    with torch.no_grad():
        weights = torch.zeros_like(gram)
        cross = _double_centred(gram[n:, :n])
        if label_gram is None:
            weights.diagonal().fill_(1)
            coupling = polar_factor(cross, solver)
        else:
            lower_s = _label_factor(label_gram[:n, :n], epsilon)
            lower_t = _label_factor(label_gram[n:, n:], epsilon)
            cross = solve_triangular(lower_t, cross, upper=False)
            cross = solve_triangular(lower_s.T, cross, upper=True, left=False)
            coupling = solve_triangular(lower_t.T, polar_factor(cross, solver), upper=True)
            coupling = solve_triangular(lower_s, coupling, upper=False, left=False)
            weights[:n, :n] = _inverse(lower_s)
            weights[n:, n:] = _inverse(lower_t)
        # Each inverse B keeps the constant vector, so H B H = B - 11ᵀ/n.
        weights[:n, :n].sub_(1 / n).div_(n)
        weights[n:, n:].sub_(1 / m).div_(m)
        weights[n:, :n] = _double_centred(coupling).mul_(-2 / math.sqrt(n * m))
    return (weights * gram).sum()


def _double_centred(matrix: Tensor) -> Tensor:
    """H M H, without forming H."""
    matrix = matrix - matrix.mean(0)
    return matrix.sub_(matrix.mean(1, keepdim=True))


def _label_factor(label_gram: Tensor, epsilon: float) -> Tensor:
    matrix = _double_centred(label_gram).div_(epsilon * len(label_gram))
    matrix.diagonal().add_(1)
    lower, failure = torch.linalg.cholesky_ex(matrix)
    return lower.masked_fill_(failure != 0, math.nan)


def _inverse(lower: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹. ``cholesky_inverse`` would make a GPU wait for its error check."""
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    inverse = solve_triangular(lower, identity, upper=False)
    return inverse.T @ inverse
