"""The polar factor U Vᵀ of a matrix U S Vᵀ.

It gives both the nuclear norm, ⟨U Vᵀ, M⟩, and its gradient, and unlike the derivative of an SVD
it is safe at repeated and zero singular values.
"""

import math
from typing import Literal

import torch
from torch import Tensor

Solver = Literal["exact", "iterative"]


def polar_factor(matrix: Tensor, solver: Solver = "exact") -> Tensor:
    if solver not in ("exact", "iterative"):
        raise ValueError(f"solver must be 'exact' or 'iterative', got {solver!r}.")
    if matrix.shape[0] < matrix.shape[1]:
        return polar_factor(matrix.T, solver).T
    # Decompositions raise on NaN. It still reaches the loss through the Gram matrix.
    matrix = matrix.nan_to_num(0, 0, 0)
    if solver == "iterative":
        return _by_products(matrix)
    return _by_svd(matrix) if matrix.dtype == torch.float64 else _by_eigenvectors(matrix)


def _by_svd(matrix: Tensor) -> Tensor:
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return (left * (values > 1e-14 * values[0])) @ right


def _by_eigenvectors(matrix: Tensor) -> Tensor:
    """Faster than an SVD. Squaring in float64 keeps every singular value that float32 holds."""
    wide = matrix.double()
    squares, right = torch.linalg.eigh(wide.T.mm(wide))
    # The floor fades out the directions that are only rounding noise.
    floor = squares[-1].mul(1e-12).clamp_min_(1e-60)
    right, inverse = right.float(), squares.clamp_min_(floor).rsqrt_().float()
    return matrix.mm(right).mul_(inverse).mm(right.T)


def _newton_schulz_scales(lowest: float) -> list[float]:
    """Step sizes that carry singular values in [lowest, 1] to 1 in the fewest steps."""
    scales = []
    while lowest < 1 - 1e-8:
        # The floor stops the largest singular values from being folded down to nearly zero.
        bound = max(lowest, 0.05)
        scale = math.sqrt(3 / (1 + bound + bound**2))
        lowest = scale * lowest * (3 - (scale * lowest) ** 2) / 2
        scales.append(scale)
    return scales


_SCALES = _newton_schulz_scales(1e-6)


def _by_products(matrix: Tensor) -> Tensor:
    """A fixed number of matrix products, so a GPU never waits for the host."""
    factor = matrix / matrix.norm().clamp_min(1e-30)
    for scale in _SCALES:
        square = factor.T @ factor
        factor = torch.addmm(factor, factor, square, beta=1.5 * scale, alpha=-0.5 * scale**3)
    return factor
