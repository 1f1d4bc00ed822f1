"""Other ways to compare two domains. Arguments follow ``conditional_kernel_bures``."""

import math

import torch
from torch import Tensor

from ckb_lightning.functional import _arguments as arguments
from ckb_lightning.functional.distances import mmd
from ckb_lightning.kernels import GaussianKernel, Kernel, centred


def label_mmd(
    source_labels: Tensor, target_labels: Tensor, *, kernel: Kernel | None = None
) -> Tensor:
    """The paper's MMD term, which compares labels. The gradient reaches float labels."""
    dtype = torch.promote_types(source_labels.dtype, target_labels.dtype)
    s, t = (y.to(torch.promote_types(dtype, torch.float32)) for y in (source_labels, target_labels))
    return mmd(*arguments.labels(source_labels, target_labels, s, t), kernel=kernel)


def coral(source: Tensor, target: Tensor) -> Tensor:
    """Deep CORAL (Sun and Saenko, 2016): ‖Σ_s - Σ_t‖² / (4d²), with 1/(n - 1) covariances."""
    with arguments.no_autocast(source):
        pair = [x - x.mean(0) for x in arguments.features(source, target)]
        cov_s, cov_t = (x.T @ x / max(len(x) - 1, 1) for x in pair)
        return arguments.result((cov_s - cov_t).square().mean() / 4, source, target)


def classwise_mmd(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor,
    target_labels: Tensor,
    *,
    kernel: Kernel | None = None,
) -> Tensor:
    """The squared MMD between each class's two samples, averaged over the classes.

    Samples count by their class probability. Each class counts by the smaller of its two shares,
    so one that either domain lacks does not count.
    """
    with arguments.no_autocast(source):
        s, t = arguments.features(source, target)
        arguments.check_size(s, t)
        y_s, y_t = arguments.labels(source_labels.detach(), target_labels.detach(), s, t)
        shares = torch.minimum(y_s.mean(0), y_t.mean(0))
        signs = torch.cat([y_s / y_s.sum(0).clamp_min(1e-12), -y_t / y_t.sum(0).clamp_min(1e-12)])
        kernel = kernel or GaussianKernel()
        per_class = ((kernel(s, t) @ signs) * signs).sum(0)
        per_class = arguments.floored(per_class, kernel.positive_definite)
        value = per_class @ shares / shares.sum().clamp_min(1e-12)
        return arguments.result(value, source, target)


def classwise_ot(
    source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor
) -> Tensor:
    """The transport cost between each class's two samples, averaged over shared classes.

    The cost is the squared distance over its pooled mean. Plans come from 100 Sinkhorn iterations
    at regularisation 0.05, and are constant in the gradient. Soft labels are made hard.
    """
    with arguments.no_autocast(source):
        s, t = arguments.features(source, target)
        arguments.check_size(s, t)
        y_s, y_t = (y.argmax(1) for y in arguments.labels(source_labels, target_labels, s, t))
        points = centred(torch.cat([s, t]))
        norms, n = points.square().sum(1), len(s)
        cost = norms[:n, None] + norms[n:] - 2 * points[:n] @ points[n:].T
        cost = cost / (2 * norms.detach().mean()).clamp_min(1e-30)
        plan = _class_plans(cost.detach(), y_s[:, None] == y_t)
        return arguments.result((plan * cost).sum() / plan.sum().clamp_min(1), source, target)


def _class_plans(cost: Tensor, same_class: Tensor) -> Tensor:
    """Every class's plan of mass one, solved together as the blocks of one matrix."""
    # Taking off row and column minima leaves the plans as they are, and prevents underflow.
    cost = cost.double().masked_fill(~same_class, math.inf)
    for axis in (0, 1):
        cost = cost - cost.amin(axis, keepdim=True).nan_to_num(0, 0, 0)
    affinity = torch.exp(-cost / 0.05)
    # A sample's mass is one over the size of its class, which any partner's count gives.
    links = same_class.double()
    mass_s = (links / links.sum(0).clamp_min(1)).amax(1)
    mass_t = (links / links.sum(1, keepdim=True).clamp_min(1)).amax(0)
    v = mass_t
    for _ in range(100):
        u = mass_s / (affinity @ v).clamp_min(1e-200)
        v = mass_t / (u @ affinity).clamp_min(1e-200)
    return u[:, None] * affinity * v
