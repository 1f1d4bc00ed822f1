"""The Conditional Kernel Bures distance (CKB) between whole data sets, as a torchmetrics metric.

Rows first wait in a buffer. While they are few, ``compute`` gives their exact distance. Once they
are many, they are moved into a ``Sketch``: sums of fixed size, from which it is estimated. The
sketch projects each row on a few fixed ones, the *landmarks*.

``update``, ``forward``, ``compute`` and ``merge_state`` override those of ``torchmetrics.Metric``.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torchmetrics import Metric

from ckb_lightning.core.defaults import DEFAULT_EPSILON
from ckb_lightning.core.distributed import gather_objects, rank_and_world_size
from ckb_lightning.core.errors import warn
from ckb_lightning.functional import conditional_kernel_bures
from ckb_lightning.functional._arguments import no_autocast
from ckb_lightning.metrics._sketch import LabelledRows, Sketch

#: The states that hold the batches which are not yet in the sketch.
_BUFFERS = ("source", "source_labels", "target", "target_labels")
_STATES = (*_BUFFERS, "sketch")
#: The fewest landmarks that can be asked for.
_MIN_LANDMARKS = 8
#: The most landmarks that can be asked for. Up to twice as many rows as landmarks get the exact
#: distance, and ``conditional_kernel_bures`` takes at most 10,000 rows of a domain.
_MAX_LANDMARKS = 5000
#: The sketch takes the label kernel's bandwidth from its first rows. ``compute`` warns of
#: unshuffled data if the bandwidth over all rows, divided by that one, is outside this range.
_TYPICAL_BANDWIDTH_RATIOS = (0.8, 1.25)


class ConditionalKernelBures(Metric):
    """The squared Conditional Kernel Bures distance (CKB) over everything seen so far.

    The kernels on features and on labels are Gaussian. Each one's bandwidth is the mean squared
    distance over both domains together.

    The value is exact until both domains together hold more than twice ``landmarks`` samples. From
    then on, samples are projected onto that many landmarks (Nyström's method), in linear time and
    constant memory. Landmarks and bandwidths come from the first samples, so feed shuffled data.
    All samples are kept until both domains have some.

    ``update`` takes the four tensors of ``functional.conditional_kernel_bures``.

    Args:
        num_classes: The number of classes. It is needed only if labels are class indices, and the
            highest class may be absent from the samples that the landmarks are chosen from.
        epsilon: The regulariser ε. Larger values condition less on the labels.
        landmarks: How many samples span the projection, from 8 to 5,000. More are slower and
            closer to the exact value.
        kwargs: Passed on to ``torchmetrics.Metric``. With ``sync_on_compute=False``, ``compute``
            uses only this process's samples.

    Raises:
        ValueError: If ``epsilon`` is not positive, or ``landmarks`` is out of range.

    Example:
        >>> metric = ConditionalKernelBures()
        >>> features, labels = torch.randn(50, 4), torch.arange(50) % 2
        >>> metric.update(features, features, labels, labels)
        >>> bool(metric.compute() < 1e-5)
        True
    """

    higher_is_better = False
    is_differentiable = False
    full_state_update = True  # It tells torchmetrics that ``update`` depends on the state so far.

    source: list[Tensor]
    source_labels: list[Tensor]
    target: list[Tensor]
    target_labels: list[Tensor]
    #: What ``Sketch.to_tensors`` gives. It is empty while the distance is exact.
    sketch: list[Tensor]

    def __init__(
        self,
        num_classes: int | None = None,
        epsilon: float = DEFAULT_EPSILON,
        landmarks: int = 2048,
        **kwargs: Any,
    ) -> None:
        if not 0 < epsilon < math.inf or not _MIN_LANDMARKS <= landmarks <= _MAX_LANDMARKS:
            raise ValueError(
                f"epsilon must be positive and landmarks from {_MIN_LANDMARKS} to "
                f"{_MAX_LANDMARKS:,}, got {epsilon} and {landmarks}."
            )
        # Each process has landmarks of its own, so states cannot be summed by torchmetrics.
        # ``compute`` merges them instead.
        self.across_ranks = kwargs.pop("sync_on_compute", True)
        super().__init__(sync_on_compute=False, **kwargs)

        self.num_classes = num_classes
        self.epsilon = epsilon
        self.landmarks = landmarks
        for name in _STATES:
            self.add_state(name, [])

    def update(
        self, source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor
    ) -> None:
        """Add a batch. Either domain's part of it may be empty.

        Args:
            source: The source's features, (n, d).
            target: The target's features, (m, d).
            source_labels: Class indices (n,), or floats (n, k) or (n,).
            target_labels: The target's m labels, in any of those forms.

        Raises:
            ValueError: If the shapes do not match.
        """
        _check_shapes(source, target, source_labels, target_labels)
        if len(source):
            self.source.append(_detached_copy(source))
            self.source_labels.append(_detached_copy(source_labels))
        if len(target):
            self.target.append(_detached_copy(target))
            self.target_labels.append(_detached_copy(target_labels))

        # Before there is a sketch, rows wait for as long as the distance can be exact. After that,
        # the buffer only gathers small batches, to be added to the sketch together.
        if self.sketch:
            self._flush(if_more_than=self.landmarks)
        else:
            self._flush(if_more_than=self._max_exact_rows)

    def forward(
        self, source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor
    ) -> Tensor:
        """Add a batch that has rows of both domains, and return its own exact distance."""
        self.update(source, target, source_labels, target_labels)
        with torch.no_grad():
            return conditional_kernel_bures(
                source, target, source_labels, target_labels, epsilon=self.epsilon
            )

    def compute(self) -> Tensor:
        """Return the squared distance over all rows so far, on all processes.

        Raises:
            ValueError: If either domain has no row yet.
        """
        if self.sketch:
            self._flush()
            self._warn_if_unshuffled()

        # The states are merged in a new metric, so that this one keeps only its own rows.
        merged = ConditionalKernelBures(self.num_classes, self.epsilon, self.landmarks)
        for state in self._states_of_all_ranks():
            merged.merge_state(state)
        return merged._distance().to(self.device)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add everything that another instance has seen, given that metric or its state."""
        state = _as_state(incoming_state)
        for name in _BUFFERS:
            getattr(self, name).extend(state[name])

        other_sketch = state["sketch"]
        if other_sketch and self.sketch:
            with no_autocast(self.sketch[0]):
                # A ``Sketch`` shares the tensors that it is made from, so this changes the state.
                sketch = Sketch.from_tensors(self.sketch)
                sketch.merge(Sketch.from_tensors(other_sketch))
        elif other_sketch:
            # Later rows are added in place, and must not reach the other instance's sketch.
            self.sketch = [tensor.clone() for tensor in other_sketch]
        self._computed = None  # torchmetrics caches the last result here.

    @property
    def _max_exact_rows(self) -> int:
        return 2 * self.landmarks

    def _warn_if_unshuffled(self) -> None:
        lowest, highest = _TYPICAL_BANDWIDTH_RATIOS
        ratio = Sketch.from_tensors(self.sketch).label_bandwidth_ratio()
        if not lowest < ratio < highest:
            warn("The first samples' labels are not typical of the rest. Shuffle the data.")

    def _states_of_all_ranks(self) -> list[dict[str, list[Tensor]]]:
        """Return every process's state, or only this one's if ``sync_on_compute`` was False."""
        state = {name: getattr(self, name) for name in _STATES}
        _, n_ranks = rank_and_world_size()
        if not self.across_ranks or n_ranks == 1:
            return [state]

        state_on_cpu = {}
        for name, tensors in state.items():
            state_on_cpu[name] = [tensor.cpu() for tensor in tensors]
        return gather_objects(state_on_cpu)

    def _distance(self) -> Tensor:
        """Return the distance of the rows that this instance holds. It is exact if they are few."""
        if self.sketch:
            self._flush()
        else:
            self._flush(if_more_than=self._max_exact_rows)

        if self.sketch:  # The flush may have started one.
            with no_autocast(self.sketch[0]):
                return Sketch.from_tensors(self.sketch).distance(self.epsilon).float()

        if not (self.source and self.target):
            raise ValueError("The distance needs samples of both domains. Call update first.")
        source, target = self._buffered_rows().values()
        return conditional_kernel_bures(
            source.features, target.features, source.labels, target.labels, epsilon=self.epsilon
        )

    def _flush(self, if_more_than: int = 0) -> None:
        """Move the buffered rows into the sketch, if there are more than ``if_more_than``.

        The first such move starts the sketch, and waits for rows of both domains.
        """
        n_source = sum(map(len, self.source))
        n_target = sum(map(len, self.target))
        if n_source + n_target <= if_more_than:
            return
        if not self.sketch and not (n_source and n_target):
            return  # The landmarks have to come from both domains.

        buffered = self._buffered_rows()
        label_width = self._label_width(buffered)
        for domain, (features, labels) in buffered.items():
            buffered[domain] = LabelledRows(features.float(), _as_matrix(labels, label_width))

        with no_autocast(self._first_tensor()):
            if self.sketch:
                sketch = Sketch.from_tensors(self.sketch)
            else:
                # This picks the landmarks among the rows, but does not add the rows yet.
                sketch = Sketch.start(
                    source=buffered[0], target=buffered[1], n_landmarks=self.landmarks
                )
            for domain, rows in buffered.items():
                sketch.add(domain, rows)

        self.sketch = sketch.to_tensors()
        for name in _BUFFERS:
            setattr(self, name, [])

    def _buffered_rows(self) -> dict[int, LabelledRows]:
        """Return the buffered rows of the source (0) and the target (1), if they have any."""
        device = self._first_tensor().device

        def joined(batches: list[Tensor]) -> Tensor:
            return torch.cat([batch.to(device) for batch in batches])

        buffered = {}
        if self.source:
            buffered[0] = LabelledRows(joined(self.source), joined(self.source_labels))
        if self.target:
            buffered[1] = LabelledRows(joined(self.target), joined(self.target_labels))
        return buffered

    def _first_tensor(self) -> Tensor:
        """Return the tensor on whose device the work is done. Merged states may be on others."""
        return [*self.sketch, *self.source, *self.target][0]

    def _label_width(self, buffered: dict[int, LabelledRows]) -> int:
        """Return how many columns class indices get as one-hot rows."""
        if self.sketch:  # The labels that it keeps as landmarks have fixed the width.
            return Sketch.from_tensors(self.sketch).label_map.landmarks.shape[1]
        widths = [_implied_width(rows.labels) for rows in buffered.values()]
        return self.num_classes or max(widths)


def _check_shapes(
    source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor
) -> None:
    are_valid = (
        source.ndim == 2
        and target.ndim == 2
        and source.shape[1] == target.shape[1]
        and source_labels.shape[:1] == source.shape[:1]
        and target_labels.shape[:1] == target.shape[:1]
    )
    if not are_valid:
        shapes = [tuple(tensor.shape) for tensor in (source, target, source_labels, target_labels)]
        raise ValueError(f"Expected (n, d), (m, d), n labels and m labels, got {shapes}.")


def _as_state(metric_or_state: dict[str, Any] | Metric) -> dict[str, Any]:
    if isinstance(metric_or_state, dict):
        return metric_or_state
    return metric_or_state.metric_state


def _detached_copy(batch: Tensor) -> Tensor:
    """Return a copy to buffer, which later changes to the caller's tensor cannot reach."""
    if batch.is_mps:  # Apple's GPUs have no float64, which the sketch needs.
        return batch.detach().to("cpu", copy=True)
    return batch.detach().to(batch.device, copy=True)


def _implied_width(labels: Tensor) -> int:
    """Return the number of columns of a label matrix, or of classes that indices need."""
    if labels.ndim > 1:
        return labels.shape[1]
    return int(labels.max()) + 1


def _as_matrix(labels: Tensor, n_classes: int) -> Tensor:
    """Return labels as a float32 matrix. Class indices become one-hot rows."""
    if labels.is_floating_point() or labels.ndim > 1:
        return labels.reshape(len(labels), -1).float()
    if labels.min() < 0 or labels.max() >= n_classes:
        raise ValueError(
            f"Got class indices from {int(labels.min())} to {int(labels.max())}, but expected 0 to "
            f"{n_classes - 1}. Pass num_classes, and count classes from 0."
        )
    return one_hot(labels.long(), n_classes).float()
