"""A selection of a domain's rows, such as the source's training rows or its validation rows.

A *domain* is one data set: the labelled source, which may join several, or the target to predict.
Two ways to number a row are kept apart here and in the loaders. Its *index* counts within the whole
domain, and its *position* counts within a split.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.duplicates import first_copies
from ckb_lightning.core.groups import first_members
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.row_weights import count_copies
from ckb_lightning.core.tasks import task_of
from ckb_lightning.core.tensors import Inputs, is_labelled
from ckb_lightning.readers.domain import Rows


@dataclass
class Split:
    """Some of a domain's rows, in a fixed order. Making one copies no data.

    Attributes:
        rows: The inputs of the whole domain.
        indices: The index in the domain of each of the split's rows.
        labels: The labels of the whole domain, by index, or None. They are class indices (rows,)
            with -1 for an unlabelled row, or values (rows, outputs) with NaN for one.
        source_indices: If the domain joins several sources, the index of the source of each of its
            rows.
        groups: The group of each row of the domain, if the user said which rows belong together.
        weights: How much each row of the domain counts, if the user gave weights. They take effect
            through ``weighted``.
    """

    rows: Rows
    indices: np.ndarray
    labels: Tensor | None = None
    source_indices: np.ndarray | None = None
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def sample(self, max_rows: int) -> "Split":
        """Return a random subset of at most ``max_rows``, in order. Every call gives the same."""
        shuffled = np.random.default_rng(0).permutation(len(self))
        return self._select(np.sort(shuffled[:max_rows]))

    def labelled(self) -> "Split":
        """Return the rows that have a label."""
        if self.labels is None:
            return self._select(np.zeros(len(self), dtype=bool))
        return self._select(is_labelled(self.labels)[self.indices])

    def weighted(self) -> "Split":
        """Return the split with each row repeated in proportion to its weight, if it has any."""
        if self.weights is None:
            return self
        copies = count_copies(self.weights[self.indices])
        return replace(self, indices=np.repeat(self.indices, copies), weights=None)

    def groups_of(self, indices: np.ndarray) -> np.ndarray | None:
        """Return the groups of the domain's rows at these indices, or None if it has no groups."""
        if self.groups is None:
            return None
        return self.groups[indices]

    def hold_out(self, fraction: float, seed: int, keys: np.ndarray) -> tuple["Split", "Split"]:
        """Divide the rows into a training split and a validation split.

        The division is stratified by class and by source, and every stratum keeps a row for
        training. The split must have labels.

        The rows of a group stay on one side, so that validation sees no training row's group. If
        the user named no groups, duplicate rows count as one. But if more than five rows, and over
        2% of all, are equal, they are an ordinary common value, and each is drawn by itself.

        A group counts towards the stratum of its first row. It stays in training if one of its
        strata would otherwise have no row there.

        Args:
            fraction: The fraction of each stratum to hold out. A group counts once.
            seed: The seed of the random choice.
            keys: A key for each position, which is equal for rows that are duplicates.

        Returns:
            The rows to train on, and the rows that are held out.
        """
        strata = self._strata()
        # For each row, this is the position of the first row of its group.
        groups = self.groups_of(self.indices)
        first_member = first_copies(keys) if groups is None else first_members(groups)

        # Only the first of each group is drawn.
        shuffled = np.random.default_rng(seed).permutation(len(self))
        candidates = shuffled[first_member[shuffled] == shuffled]
        is_drawn = np.zeros(len(self), dtype=bool)
        for stratum in np.unique(strata):
            members = candidates[strata[candidates] == stratum]
            # The limit leaves the stratum a row for training.
            n_held_out = min(round(fraction * len(members)), len(members) - 1)
            is_drawn[members[:n_held_out]] = True

        training_strata = strata[~is_drawn[first_member]]
        is_drawn[first_member[~np.isin(strata, training_strata)]] = False
        is_held_out = is_drawn[first_member]
        return self._select(~is_held_out), self._select(is_held_out)

    def fetch(
        self, positions: np.ndarray, seed: int, as_bytes: bool = False
    ) -> tuple[Inputs, Tensor | None]:
        """Load a batch.

        Args:
            positions: The batch's positions in this split.
            seed: The seed of any random transforms in a user's own dataset.
            as_bytes: Whether images come as ``ByteImages`` where they can, in place of floats.

        Returns:
            The inputs, and the labels or None. A regression's labels are float32.
        """
        indices = self.indices[positions]
        inputs = self._load_inputs(indices, seed, as_bytes)
        if self.labels is None:
            return inputs, None

        labels = self.labels[torch.from_numpy(indices)]
        if task_of(labels).is_classification:  # It goes by dtype: integers are classes.
            return inputs, labels
        return inputs, labels.float()

    def source_ids(self, positions: np.ndarray) -> dict[str, Tensor]:
        """Return the entry ``"source_ids"`` of a batch, which says which source each row is from.

        The dict is empty unless there are several sources.
        """
        if self.source_indices is None:
            return {}
        indices = self.indices[positions]
        return {"source_ids": torch.from_numpy(self.source_indices[indices])}

    def _select(self, selection: np.ndarray) -> "Split":
        """Return the rows at some positions, or those that a mask marks."""
        return replace(self, indices=self.indices[selection])

    def _strata(self) -> np.ndarray:
        """Return a number for each position, which rows of one class and one source share.

        In regression, all rows count as one class.
        """
        assert self.labels is not None
        if task_of(self.labels).is_classification:
            classes = self.labels.numpy()[self.indices]
        else:
            classes = np.zeros(len(self))

        if self.source_indices is None:
            return classes
        n_classes = classes.max() + 1
        return classes + n_classes * self.source_indices[self.indices]

    def _load_inputs(self, indices: np.ndarray, seed: int, as_bytes: bool) -> "Tensor | ByteImages":
        if len(indices) == 0:
            return torch.empty(0, *self.rows.shape)
        if as_bytes:
            pixels = self.rows.pixels(indices)  # It is None unless all are readable uint8 images.
            if pixels is not None:
                return ByteImages(pixels)
        if self.rows.in_memory:
            return self.rows.take(indices)
        with seeded(seed):  # A user's own dataset may transform its rows at random.
            return self.rows.take(indices)


class ByteImages:
    """A batch of uint8 images that turns into floats in [0, 1] when it is moved to a device.

    Bytes are a quarter of the size of floats, so they reach a GPU sooner. A ``DataLoader`` calls
    ``pin_memory`` and Lightning calls ``to``, as they would on a tensor.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def pin_memory(self) -> "ByteImages":
        return ByteImages(self.values.pin_memory())

    def to(self, device: torch.device, **_: object) -> Tensor:
        """Return the images as floats on the device. Lightning's other arguments are ignored."""
        # Only a copy from pinned memory can run while the CPU goes on.
        on_device = self.values.to(device, non_blocking=self.values.is_pinned())
        return on_device / 255
