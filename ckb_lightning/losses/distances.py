"""The distances as ``nn.Module`` losses, for any PyTorch loop."""

from torch import Tensor, nn

from ckb_lightning import functional
from ckb_lightning.kernels import Kernel


class CKBLoss(nn.Module):
    """``functional.conditional_kernel_bures`` with its settings fixed.

    Example:
        >>> import torch
        >>> source, target = torch.randn(16, 8), torch.randn(12, 8, requires_grad=True)
        >>> labels, predictions = torch.arange(16) % 3, torch.randn(12, 3).softmax(1)
        >>> CKBLoss()(source, target, labels, predictions).backward()
        >>> target.grad.shape
        torch.Size([12, 8])
    """

    def __init__(
        self,
        epsilon: float = 1e-2,
        feature_kernel: Kernel | None = None,
        label_kernel: Kernel | None = None,
        solver: functional.Solver = "exact",
    ) -> None:
        super().__init__()
        self.epsilon, self.solver = epsilon, solver
        self.feature_kernel, self.label_kernel = feature_kernel, label_kernel

    def forward(
        self, source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor
    ) -> Tensor:
        return functional.conditional_kernel_bures(
            source,
            target,
            source_labels,
            target_labels,
            epsilon=self.epsilon,
            feature_kernel=self.feature_kernel,
            label_kernel=self.label_kernel,
            solver=self.solver,
        )


class KernelBuresLoss(nn.Module):
    """``functional.kernel_bures`` with its kernel fixed."""

    def __init__(self, kernel: Kernel | None = None) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return functional.kernel_bures(source, target, kernel=self.kernel)


class BuresLoss(nn.Module):
    """``functional.bures``."""

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return functional.bures(source, target)


class MMDLoss(nn.Module):
    """``functional.mmd`` with its kernel fixed."""

    def __init__(self, kernel: Kernel | None = None) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        return functional.mmd(source, target, kernel=self.kernel)
