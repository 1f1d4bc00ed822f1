"""The CKB distance between whole data sets."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torchmetrics import Metric

from ckb_lightning.core.distributed import gather_objects, rank_and_size
from ckb_lightning.core.errors import warn
from ckb_lightning.functional import conditional_kernel_bures
from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.metrics._sketch import Pair, Sketch

_ROWS = (("source", "source_labels"), ("target", "target_labels"))
_STATES = (*_ROWS[0], *_ROWS[1], "sketch")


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
        for name in _STATES:  # The rows that wait to be added to the sketch, and its tensors.
            self.add_state(name, [])

    sketch: list[Tensor]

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
        for names, pair in zip(_ROWS, pairs, strict=True):
            for name, rows in zip(names, pair, strict=True) if len(pair[0]) else ():
                # Apple's GPUs have no float64, which the sketch needs.
                getattr(self, name).append(
                    rows.detach().to("cpu" if rows.is_mps else rows.device, copy=True)
                )
        self._flush(above=self.landmarks if self.sketch else 2 * self.landmarks)

    def forward(self, *batch: Tensor, **named: Tensor) -> Tensor:
        """Add a batch, and return its own exact distance."""
        self.update(*batch, **named)
        with torch.no_grad():
            return conditional_kernel_bures(*batch, **named, epsilon=self.epsilon)  # type: ignore

    def merge_state(self, incoming_state: Any) -> None:
        """Add everything that another instance has seen."""
        state = incoming_state if isinstance(incoming_state, dict) else incoming_state.metric_state
        for name in _STATES[:-1]:
            getattr(self, name).extend(state[name])
        if state["sketch"] and self.sketch:
            with no_autocast(self.sketch[0]):
                Sketch.over(self.sketch).absorb(Sketch.over(state["sketch"]))
        elif state["sketch"]:
            self.sketch = [tensor.clone() for tensor in state["sketch"]]
        self._computed = None

    def compute(self) -> Tensor:
        if self.sketch:
            self._flush(above=0)
            if not 0.8 < Sketch.over(self.sketch).bandwidth_drift() < 1.25:
                warn("The first samples' labels are not typical of the rest. Shuffle the data.")
        whole = ConditionalKernelBures(self.num_classes, self.epsilon, self.landmarks)
        states = [{name: getattr(self, name) for name in _STATES}]
        if self.across_ranks and rank_and_size()[1] > 1:
            states = gather_objects({k: [x.cpu() for x in v] for k, v in states[0].items()})
        for state in states:
            whole.merge_state(state)
        whole._flush(above=0 if whole.sketch else 2 * self.landmarks)
        if whole.sketch:
            with no_autocast(whole.sketch[0]):
                return Sketch.over(whole.sketch).distance(self.epsilon).float().to(self.device)
        if len(sides := whole._waiting()) < 2:
            raise ValueError("The distance needs samples of both domains. Call update first.")
        (source, source_labels), (target, target_labels) = sides.values()
        return conditional_kernel_bures(
            source, target, source_labels, target_labels, epsilon=self.epsilon
        ).to(self.device)

    def _waiting(self) -> dict[int, Pair]:
        """The features and labels of each side that has any, on one device."""
        first = [*self.sketch, *self.source, *self.target][:1]  # type: ignore[misc]
        return {
            side: tuple(torch.cat([x.to(first[0].device) for x in getattr(self, n)]) for n in names)  # type: ignore[misc]
            for side, names in enumerate(_ROWS)
            if getattr(self, names[0])
        }

    def _flush(self, above: int) -> None:
        """Move the waiting rows into the sketch, if there are more than ``above``."""
        counts = [sum(map(len, getattr(self, name))) for name, _ in _ROWS]
        if sum(counts) <= above or not (self.sketch or all(counts)):
            return
        sides, sketch = self._waiting(), Sketch.over(self.sketch) if self.sketch else None
        if sketch is not None:
            width = sketch.labels.landmarks.shape[1]
        else:
            widths = [y.shape[1] if y.ndim > 1 else int(y.max()) + 1 for _, y in sides.values()]
            width = self.num_classes or max(widths)
        sides = {i: (x.float(), _as_matrix(y, width)) for i, (x, y) in sides.items()}
        with no_autocast(next(iter(sides.values()))[0]):
            sketch = sketch or Sketch(list(sides.values()), self.landmarks)
            for side, (features, labels) in sides.items():
                sketch.add(side, features, labels)
        self.sketch = sketch.tensors()
        for name in _STATES[:-1]:
            setattr(self, name, [])


def _as_matrix(labels: Tensor, width: int) -> Tensor:
    if labels.is_floating_point() or labels.ndim > 1:
        return labels.reshape(len(labels), -1).float()
    if labels.min() < 0 or labels.max() >= width:
        raise ValueError(
            f"Got class indices from {int(labels.min())} to {int(labels.max())}, but expected 0 to "
            f"{width - 1}. Pass num_classes, and count classes from 0."
        )
    return one_hot(labels.long(), width).float()
