"""The distances of ``functional`` as ``nn.Module`` losses, for any PyTorch loop.

Each loss holds the settings of its function, has no parameters, and returns a squared distance as a
scalar. Add it, with a weight, to the loss on the source's labels. A *pooled* bandwidth, which the
default kernel has, is the mean squared distance over both samples together.
"""

from torch import Tensor, nn

from ckb_lightning import functional
from ckb_lightning.core.defaults import DEFAULT_EPSILON, DEFAULT_IGNORE_INDEX
from ckb_lightning.functional._arguments import are_class_indices
from ckb_lightning.kernels import Kernel


class CKBLoss(nn.Module):
    """The squared Conditional Kernel Bures distance, as a loss (Luo and Ren, CVPR 2021).

    The loss matches how the features vary given the labels in two domains. Call it with the
    source's features (n, d), the target's features (m, d), the source's labels, and the target's
    labels or predictions. ``functional.conditional_kernel_bures`` has the formula.

    For several labels in a row, pass a 0 or 1 for each label beside the target's sigmoids. For
    feature maps and masks, first draw some pixels with ``functional.sample_pixels``.

    Args:
        epsilon: The regulariser ε. Larger values condition less on the labels.
        feature_kernel: The kernel on features. By default a Gaussian with a pooled bandwidth.
        label_kernel: The kernel on labels. By default a Gaussian with a pooled bandwidth.
        solver: How the nuclear norm is found. ``"exact"`` decomposes a matrix, and
            ``"iterative"`` uses matrix products alone, so a GPU never waits for the host.
        ignore_index: Rows with this class index are void, and are left out. The default is an
            ordinary class if there are more classes than 255: the other domain's probabilities
            have a column for it, or a higher index occurs. With None no row is void.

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
        epsilon: float = DEFAULT_EPSILON,
        feature_kernel: Kernel | None = None,
        label_kernel: Kernel | None = None,
        solver: functional.Solver = "exact",
        ignore_index: int | None = DEFAULT_IGNORE_INDEX,
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.epsilon = epsilon
        self.solver = solver
        self.feature_kernel = feature_kernel
        self.label_kernel = label_kernel

    def forward(
        self, source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor
    ) -> Tensor:
        """Return the squared distance between two batches, as a scalar.

        Args:
            source: The source's features, (n, d).
            target: The target's features, (m, d).
            source_labels: Integer class indices (n,), or floats (n, k) or (n,): probabilities or
                continuous values. No gradient flows to labels.
            target_labels: The target's m labels in any of those forms, usually predictions.

        Returns:
            The distance, or 0 if a domain has no row that is not void.

        Raises:
            ValueError: If a setting is invalid, the shapes do not match, or a domain has more
                than 10,000 samples.
        """
        void = self._void_index(source_labels, target_labels)
        source, source_labels = _without_void(source, source_labels, void)
        target, target_labels = _without_void(target, target_labels, void)
        if not (len(source) and len(target)):
            return 0 * (source.float().sum() + target.float().sum())  # A backward pass works.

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

    def _void_index(self, *labels_by_domain: Tensor) -> int | None:
        """Return the class index that marks a void row among these labels, if one does."""
        if self.ignore_index != DEFAULT_IGNORE_INDEX:
            return self.ignore_index

        for labels in labels_by_domain:
            if labels.ndim == 2 and labels.shape[1] > DEFAULT_IGNORE_INDEX:
                return None
            if are_class_indices(labels) and (labels > DEFAULT_IGNORE_INDEX).any():
                return None
        return DEFAULT_IGNORE_INDEX


def _without_void(features: Tensor, labels: Tensor, void: int | None) -> tuple[Tensor, Tensor]:
    """Return the rows whose class index is not ``void``. Other kinds of label keep every row."""
    # Labels of the wrong length are left for the distance to refuse.
    if void is None or not are_class_indices(labels) or len(labels) != len(features):
        return features, labels
    is_kept = labels.long() != void
    return features[is_kept.to(features.device)], labels[is_kept]


class KernelBuresLoss(nn.Module):
    """The squared kernel Bures distance, as a loss. It is CKB without the labels.

    The loss matches two domains' covariances in a kernel's space. Call it with the source's
    features (n, d) and the target's (m, d). ``functional.kernel_bures`` has the formula.

    Args:
        kernel: The kernel on features. By default a Gaussian with a pooled bandwidth.

    Example:
        >>> import torch
        >>> source, target = torch.randn(16, 8), torch.randn(12, 8, requires_grad=True)
        >>> KernelBuresLoss()(source, target).backward()
    """

    def __init__(self, kernel: Kernel | None = None) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the squared distance between (n, d) and (m, d) features, as a scalar."""
        return functional.kernel_bures(source, target, kernel=self.kernel)


class BuresLoss(nn.Module):
    """The squared Bures distance between two domains' covariance matrices, as a loss.

    The means do not count. Call it with the source's features (n, d) and the target's (m, d).
    ``functional.bures`` has the formula.

    Example:
        >>> import torch
        >>> source = torch.tensor([[-1.0], [1.0]])
        >>> round(float(BuresLoss()(source, 3 * source)), 4)
        4.0
    """

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the squared distance between (n, d) and (m, d) features, as a scalar."""
        return functional.bures(source, target)


class MMDLoss(nn.Module):
    """The squared maximum mean discrepancy, as a loss.

    The loss matches two domains' means in a kernel's space. Call it with the source's features
    (n, d) and the target's (m, d). ``functional.mmd`` has the formula.

    Args:
        kernel: The kernel on features. By default a Gaussian with a pooled bandwidth.

    Example:
        >>> import torch
        >>> source, target = torch.randn(16, 8), torch.randn(12, 8, requires_grad=True)
        >>> MMDLoss()(source, target).backward()
    """

    def __init__(self, kernel: Kernel | None = None) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the squared distance between (n, d) and (m, d) features, as a scalar."""
        return functional.mmd(source, target, kernel=self.kernel)
