"""Kernels. Each maps two samples to the Gram matrix of both together."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

__all__ = ["GaussianKernel", "Kernel", "LinearKernel"]


class Kernel(ABC):
    """Base class. Write a kernel as a dataclass, so that checkpoints can describe it."""

    @abstractmethod
    def __call__(self, source: Tensor, target: Tensor) -> Tensor:
        """The (n + m, n + m) Gram matrix of (n, d) source rows followed by (m, d) target rows."""

    @property
    def positive_definite(self) -> bool:
        """Whether the matrix comes from one kernel, so that distances cannot be negative."""
        return True


@dataclass(frozen=True)
class LinearKernel(Kernel):
    """k(a, b) = ⟨a - μ, b - μ⟩. The pooled mean μ changes no distance and saves precision."""

    def __call__(self, source: Tensor, target: Tensor) -> Tensor:
        points = centred(torch.cat([source, target]))
        return points @ points.T


@dataclass(frozen=True)
class GaussianKernel(Kernel):
    """k(a, b) = exp(-‖a - b‖² / bandwidth).

    Args:
        bandwidth: ``"pooled"`` takes the mean squared distance over both samples together.
            ``"per_block"`` takes it within the source, within the target and between them, as
            the paper's authors do; a distance can then fall below zero. Or a positive number.
            No gradient flows through the bandwidth.
    """

    bandwidth: Literal["pooled", "per_block"] | float = "pooled"

    def __post_init__(self) -> None:
        value = self.bandwidth
        named = value in ("pooled", "per_block")
        if not named and (isinstance(value, str) or not 0 < value < math.inf):
            raise ValueError(
                f"bandwidth must be 'pooled', 'per_block' or a positive number, got {value!r}."
            )

    @property
    def positive_definite(self) -> bool:
        return self.bandwidth != "per_block"

    def __call__(self, source: Tensor, target: Tensor) -> Tensor:
        points = torch.cat([source, target])
        if self.bandwidth != "per_block":
            return _gaussian(points, None if self.bandwidth == "pooled" else self.bandwidth)
        n = len(source)
        fixed = centred(points.detach())
        s, t = fixed[:n], fixed[n:]
        between = s.square().sum(1).mean() + t.square().sum(1).mean() - 2 * s.mean(0) @ t.mean(0)
        cross = _gaussian(points, between.clamp_min(1e-30))[n:, :n]
        top, bottom = [_gaussian(source), cross.T], [cross, _gaussian(target)]
        return torch.cat([torch.cat(top, 1), torch.cat(bottom, 1)])


def centred(points: Tensor) -> Tensor:
    """Rows minus their mean, as a constant. Identical rows give exact zeros."""
    shifted = points - points[:1].detach()
    return shifted.sub_(shifted.detach().mean(0))


def _gaussian(points: Tensor, bandwidth: Tensor | float | None = None) -> Tensor:
    if points.requires_grad:
        return _GaussianGram.apply(points, bandwidth)
    return gaussian_parts(points - points[0], bandwidth)[0]


def gaussian_parts(
    points: Tensor, bandwidth: Tensor | float | None
) -> tuple[Tensor, Tensor | float]:
    """The Gram matrix and half the bandwidth, with no gradient. One point must lie at 0."""
    gram = torch.mm(points, points.T)
    half_norms = gram.diagonal() * 0.5
    gram.sub_(half_norms).sub_(half_norms.unsqueeze(1))
    # Identical points have no spread. Any bandwidth then gives a matrix of ones.
    half = gram.mean().neg_().clamp_min_(1e-30) if bandwidth is None else bandwidth / 2
    return gram.div_(half).clamp_max_(0).exp_(), half


class _GaussianGram(torch.autograd.Function):
    """Keeps one square matrix for the backward pass, which is one matrix product."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, bandwidth: Tensor | float | None) -> Tensor:
        points = points - points[0]
        gram, ctx.half = gaussian_parts(points, bandwidth)
        ctx.save_for_backward(gram, points)
        return gram

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        gram, points = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            pull = (grad + grad.T).mul_(gram).div_(ctx.half)
            pull.diagonal().sub_(pull.sum(1))
            return pull.mm(points), None
