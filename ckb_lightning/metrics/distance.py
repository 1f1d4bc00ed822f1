"""The CKB distance between whole data sets."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torchmetrics import Metric

from ckb_lightning.distributed import gather_objects
from ckb_lightning.errors import warn
from ckb_lightning.functional import conditional_kernel_bures
from ckb_lightning.metrics._sketch import Pair, Sketch


class ConditionalKernelBures(Metric):
    """The squared CKB distance, with pooled Gaussian kernels, over everything seen so far.

    It is exact until both domains together hold more than twice ``landmarks`` samples. From then
    on it projects samples onto that many landmarks (Nyström), in linear time and constant memory.
    Landmarks and bandwidths come from the first samples, so feed shuffled data.

    Args:
        num_classes: Needed only if the first samples' class indices may miss the highest.
        epsilon: The regulariser ε.
        landmarks: More are slower and closer to the exact value.

    Example:
        >>> metric = ConditionalKernelBures()
        >>> x, y = torch.randn(50, 4), torch.arange(50) % 2
        >>> metric.update(x, x, y, y)
        >>> bool(metric.compute() < 1e-5)
        True
    """

    higher_is_better, is_differentiable, full_state_update = False, False, True

    def __init__(
        self,
        num_classes: int | None = None,
        epsilon: float = 1e-2,
        landmarks: int = 2048,
        **kwargs: Any,
    ) -> None:
        if not 0 < epsilon < math.inf or not 8 <= landmarks <= 5000:
            raise ValueError(
                f"epsilon must be positive and landmarks from 8 to 5,000, got {epsilon} and "
                f"{landmarks}."
            )
        # Each process has landmarks of its own, so states are merged and not summed.
        self.across_ranks = kwargs.pop("sync_on_compute", True)
        super().__init__(sync_on_compute=False, **kwargs)
        self.num_classes, self.epsilon, self.landmarks = num_classes, epsilon, landmarks
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._waiting: tuple[list[Pair], list[Pair]] = ([], [])
        self._sketch: Sketch | None = None

    def update(
        self, source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor
    ) -> None:
        """Add a batch, with the exact function's arguments. Either domain's part may be empty."""
        pairs = [(source, source_labels), (target, target_labels)]
        if any(x.ndim != 2 or y.shape[:1] != x.shape[:1] for x, y in pairs) or (
            source.shape[1] != target.shape[1]
        ):
            shapes = [tuple(x.shape) for x in (source, target, source_labels, target_labels)]
            raise ValueError(f"Expected (n, d), (m, d), n labels and m labels, got {shapes}.")
        for waiting, (features, labels) in zip(self._waiting, pairs, strict=True):
            if len(features):
                waiting.append((features.detach().clone(), labels.detach().clone()))
        self._flush(above=2 * self.landmarks if self._sketch is None else self.landmarks)

    def forward(self, *batch: Tensor, **named: Tensor) -> Tensor:
        """Add a batch, and return its own exact distance."""
        self.update(*batch, **named)
        with torch.no_grad():
            return conditional_kernel_bures(*batch, **named, epsilon=self.epsilon)  # type: ignore

    def merge_state(self, incoming_state: Any) -> None:
        """Add everything that another instance has seen."""
        self._merge(incoming_state._waiting, incoming_state._sketch)
        self._computed = None

    def compute(self) -> Tensor:
        if self._sketch is not None:
            self._flush(above=0)
            if not 0.8 < self._sketch.bandwidth_drift() < 1.25:
                warn("The first samples' labels are not typical of the rest. Shuffle the data.")
        whole = ConditionalKernelBures(self.num_classes, self.epsilon, self.landmarks)
        state = self._waiting, self._sketch
        for waiting, sketch in gather_objects(state) if self.across_ranks else [state]:
            whole._merge(waiting, sketch)
        whole._flush(above=2 * self.landmarks if whole._sketch is None else 0)
        if whole._sketch is not None:
            return whole._sketch.distance(self.epsilon).float().to(self.device)
        if not all(whole._waiting):
            raise ValueError("The distance needs samples of both domains. Call update first.")
        (source, source_labels), (target, target_labels) = map(self._joined, whole._waiting)
        return conditional_kernel_bures(
            source, target, source_labels, target_labels, epsilon=self.epsilon
        )

    def _merge(self, waiting: tuple[list[Pair], list[Pair]], sketch: Sketch | None) -> None:
        for mine, theirs in zip(self._waiting, waiting, strict=True):
            mine += theirs
        if sketch is not None and self._sketch is not None:
            self._sketch.absorb(sketch)
        elif sketch is not None:
            self._sketch = copy.deepcopy(sketch)

    def _joined(self, batches: list[Pair]) -> Pair:
        device = batches[0][0].device if self._sketch is None else self._sketch.moments.device
        features, labels = zip(*[(x.to(device), y.to(device)) for x, y in batches], strict=True)
        return torch.cat(features), torch.cat(labels)

    def _flush(self, above: int) -> None:
        """Move the waiting rows into the sketch, if there are more than ``above``."""
        count = sum(len(features) for side in self._waiting for features, _ in side)
        if count <= above or (self._sketch is None and not all(self._waiting)):
            return
        sides = {i: self._joined(batches) for i, batches in enumerate(self._waiting) if batches}
        if self._sketch is not None:
            width = self._sketch.labels.landmarks.shape[1]
        else:
            widths = [y.shape[1] if y.ndim > 1 else int(y.max()) + 1 for _, y in sides.values()]
            width = self.num_classes or max(widths)
        sides = {i: (x.float(), _as_matrix(y, width)) for i, (x, y) in sides.items()}
        with torch.autocast(next(iter(sides.values()))[0].device.type, enabled=False):
            self._sketch = self._sketch or Sketch(list(sides.values()), self.landmarks)
            for side, (features, labels) in sides.items():
                self._sketch.add(side, features, labels)
        self._waiting = ([], [])


def _as_matrix(labels: Tensor, width: int) -> Tensor:
    if labels.is_floating_point() or labels.ndim > 1:
        return labels.reshape(len(labels), -1).float()
    if labels.min() < 0 or labels.max() >= width:
        raise ValueError(
            f"Got class indices from {int(labels.min())} to {int(labels.max())}, but expected 0 to "
            f"{width - 1}. Pass num_classes, and count classes from 0."
        )
    return one_hot(labels.long(), width).float()
