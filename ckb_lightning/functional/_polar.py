"""The polar factor U Vᵀ of a matrix M whose singular value decomposition is U S Vᵀ.

Every Bures distance contains a nuclear norm, the sum of the singular values. The polar factor gives
both that norm, as ⟨U Vᵀ, M⟩, and its gradient, which is U Vᵀ itself. Unlike the derivative of an
SVD, it is safe at repeated and zero singular values.
"""

import math
from typing import Literal

import torch
from torch import Tensor

#: How a polar factor is found: by a decomposition, or by matrix products alone.
Solver = Literal["exact", "iterative"]

#: In float64, a singular value below this fraction of the largest counts as zero.
_SINGULAR_VALUE_CUTOFF = 1e-14
#: In float32, a squared singular value below this fraction of the largest is rounding noise.
_SQUARED_NOISE_LEVEL = 1e-12
#: The iterative solver converges for singular values down to this fraction of the Frobenius norm.
_MIN_SINGULAR_VALUE = 1e-6
#: The iterative solver has enough steps to bring ``_MIN_SINGULAR_VALUE`` this close to 1.
_TOLERANCE = 1e-8
#: No step of the iterative solver is tuned for a singular value below this. Such a step would map
#: the largest singular value to nearly 0.
_MIN_TUNED_VALUE = 0.05


def polar_factor(matrix: Tensor, solver: Solver = "exact") -> Tensor:
    """Return the polar factor of ``matrix``, which has the same shape.

    Args:
        matrix: A float32 or float64 matrix. Entries that are not finite count as 0.
        solver: ``"exact"`` decomposes the matrix, and ``"iterative"`` only multiplies matrices.

    Raises:
        ValueError: If the solver is unknown.
    """
    if solver not in ("exact", "iterative"):
        raise ValueError(f"solver must be 'exact' or 'iterative', got {solver!r}.")
    n_rows, n_columns = matrix.shape
    if n_rows < n_columns:  # Mᵀ M is the smaller product only for a tall matrix.
        return polar_factor(matrix.T, solver).T

    # Decompositions raise on NaN. A NaN still reaches the loss, because callers find the norm as
    # ⟨U Vᵀ, M⟩ with their own, uncleaned values.
    matrix = matrix.nan_to_num(0, 0, 0)
    if solver == "iterative":
        return _polar_by_newton_schulz(matrix)
    if matrix.dtype == torch.float64:
        return _polar_by_svd(matrix)
    return _polar_by_eigh(matrix)


def _polar_by_svd(matrix: Tensor) -> Tensor:
    """Return U Vᵀ, without the directions whose singular value is zero."""
    left, singular_values, right = torch.linalg.svd(matrix, full_matrices=False)
    is_nonzero = singular_values > _SINGULAR_VALUE_CUTOFF * singular_values[0]
    return (left * is_nonzero) @ right


def _polar_by_eigh(matrix: Tensor) -> Tensor:
    """Return M V S⁻¹ Vᵀ for a float32 matrix M, from the eigenvectors of Mᵀ M = V S² Vᵀ.

    This is faster than an SVD. Squaring in float64 keeps every singular value that float32 holds.
    """
    in_float64 = matrix.double()
    # The square is symmetric, so transposing it only gives it the layout that LAPACK wants.
    square = in_float64.T.mm(in_float64).T
    eigenvalues, eigenvectors = torch.linalg.eigh(square)

    # The last eigenvalue is the largest. Raising the tiny ones to a floor shrinks their directions,
    # which are only rounding noise. The 1e-60 keeps 1 / √floor finite in float32 if M is all zeros.
    floor = eigenvalues[-1].mul(_SQUARED_NOISE_LEVEL).clamp_min_(1e-60)
    eigenvectors = eigenvectors.float()
    inverse_singular_values = eigenvalues.clamp_min_(floor).rsqrt_().float()
    return matrix.mm(eigenvectors).mul_(inverse_singular_values).mm(eigenvectors.T)


def _polar_by_newton_schulz(matrix: Tensor) -> Tensor:
    """Approximate U Vᵀ by a fixed number of matrix products, so a GPU never waits for the host.

    A step with the scale a keeps the singular vectors, and moves each singular value s to
    1.5 (a s) - 0.5 (a s)³. Repeated, this takes them all to 1.
    """
    # Dividing by the Frobenius norm puts every singular value in [0, 1].
    factor = matrix / matrix.norm().clamp_min(1e-30)
    for scale in _NEWTON_SCHULZ_SCALES:
        gram = factor.T @ factor
        factor = torch.addmm(factor, factor, gram, beta=1.5 * scale, alpha=-0.5 * scale**3)
    return factor


def _newton_schulz_scales(smallest: float) -> list[float]:
    """Return the scales that carry singular values in [smallest, 1] to 1 in the fewest steps."""
    scales = []
    while smallest < 1 - _TOLERANCE:
        # This scale maps both ends of the interval [bound, 1] to the same value.
        bound = max(smallest, _MIN_TUNED_VALUE)
        scale = math.sqrt(3 / (1 + bound + bound**2))
        scales.append(scale)

        scaled = scale * smallest
        smallest = scaled * (3 - scaled**2) / 2
    return scales


_NEWTON_SCHULZ_SCALES = _newton_schulz_scales(_MIN_SINGULAR_VALUE)
