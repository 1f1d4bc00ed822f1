"""The fast path of the Conditional Kernel Bures distance, for a Gaussian kernel on the features.

The general path, ``_grams.bures_from_gram``, writes the squared distance as ⟨A, K⟩: the Gram matrix
K of both domains' rows together, weighted entry by entry with symmetric coefficients A that are
constant in the gradient. For a Gaussian kernel of bandwidth 2h, the gradient has a closed form::

    coupling = A ∘ K
    gradient of point i = 2 Σ_j coupling_ij (x_j - x_i) / h

So the value and all that its gradient needs are found in one step, which keeps one square matrix.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.functional._grams import Whitening, multiply_by_coefficients
from ckb_lightning.functional._polar import Solver
from ckb_lightning.kernels import gaussian_gram


def gaussian_bures(
    source: Tensor,
    target: Tensor,
    bandwidth: float | None,
    whitenings: Sequence[Whitening],
    solver: Solver,
) -> Tensor:
    """Return the squared distance as a scalar, with a gradient for both domains' features.

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        bandwidth: The kernel's bandwidth. With None it is the mean squared distance.
        whitenings: The source's and the target's matrices that centre a domain's rows, and discount
            what their labels explain.
        solver: How the distance's nuclear norm, a sum of singular values, is found.
    """
    n_source = len(source)
    with torch.no_grad():
        # A shift changes no distance, and ``gaussian_gram`` is precise only near the origin.
        points = torch.cat([source, target]).sub_(source[0])

        # One buffer holds K, and then the coupling. ``multiply_by_coefficients`` finds A
        # from the whitenings and K's target-by-source block, and multiplies in place.
        matrix, half_bandwidth = gaussian_gram(points, bandwidth)
        multiply_by_coefficients(matrix, matrix[n_source:, :n_source], whitenings, solver)
        row_sums = matrix.sum(1)

        # The formula's terms in -x_i add up to row i's sum times -x_i. With the row sums taken off
        # the diagonal, ``coupling @ points`` includes them.
        matrix.diagonal().sub_(row_sums)
        points.div_(half_bandwidth)
    return _PrecomputedDistance.apply(source, target, row_sums, matrix, points)


class _PrecomputedDistance(torch.autograd.Function):
    """The total of ``row_sums``, with 2 · coupling @ points as its gradient for both domains.

    The ``points`` have been divided by half the bandwidth.

    ``source`` and ``target`` are passed so that autograd sends that gradient to them. The arguments
    are tensors alone, as torch 2.6 fails to compile this with a ``Whitening`` among them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        target: Tensor,
        row_sums: Tensor,
        coupling: Tensor,
        points: Tensor,
    ) -> Tensor:
        ctx.domain_sizes = source.shape[0], target.shape[0]
        ctx.save_for_backward(coupling, points)
        # Rounding may take the total just below 0. The clamp does not affect ``backward``.
        return row_sums.sum().clamp_min_(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        coupling, points = ctx.saved_tensors
        with no_autocast(grad):
            gradient = coupling.mm(points).mul_(grad + grad)  # The sum is the formula's 2 · grad.
        source_gradient, target_gradient = gradient.split_with_sizes(ctx.domain_sizes)
        return source_gradient, target_gradient, None, None, None
