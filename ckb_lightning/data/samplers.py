"""Chooses the rows of each training batch.

A sampler maps the number of a training step to *positions*, which count the rows of a split from 0.
The result depends only on the seed and the step, so a resumed run repeats the same batches, and
every device can work them out by itself. A *slot* is one of the ``batch_size`` entries of a batch.
*Class-aware sampling* then gives every second slot the same class in both domains' batches.

A ``Split`` is a selection of the rows of one *domain*: the labelled source, or the target to
predict. The target's *labelled* rows are the few that the user gave ``target_labels`` for.
"""

import numpy as np

from ckb_lightning.core.randomness import derive_seed
from ckb_lightning.data.split import Split

#: The target's labelled rows take slots this far apart. The stride is even, so those rows never
#: overwrite the odd slots of class-aware sampling.
_LABELLED_SLOT_STRIDE = 8
#: Class-aware sampling takes as many classes as can each have this many slots.
_SLOTS_PER_CLASS = 3
#: Class-aware sampling takes at least this many classes if the domains share that many, even if
#: each class then has fewer slots.
_MIN_CLASSES_PER_BATCH = 2


def make_sampler(split: Split, batch_size: int, seed: int) -> "ShuffleSampler | MultiSourceSampler":
    """Return the sampler that suits a split, which may join several sources."""
    if split.source_indices is None:
        return ShuffleSampler(len(split), batch_size, seed)
    # ``source_indices`` has the source of every row of the domain, and ``indices`` picks the split.
    return MultiSourceSampler(split.source_indices[split.indices], batch_size, seed)


class ShuffleSampler:
    """Goes through the rows again and again, in a new random order on each pass.

    A pass drops the rows that do not fill a batch. If there are too few rows for even one batch,
    they are repeated.
    """

    def __init__(self, n_rows: int, batch_size: int, seed: int) -> None:
        self.n_rows = n_rows
        self.batch_size = batch_size
        self.seed = seed
        self.batches_per_pass = max(n_rows // batch_size, 1)

        # The order of the latest pass is kept, so that it is not drawn again for every batch.
        self._pass_number = -1
        self._order = np.empty(0, dtype=int)

    def __call__(self, step: int) -> np.ndarray:
        """Return the positions of that step's batch. Copy them before changing them."""
        pass_number, batch_number = divmod(step, self.batches_per_pass)
        if pass_number != self._pass_number:
            rng = np.random.default_rng([self.seed, pass_number])
            shuffled = rng.permutation(self.n_rows)
            # ``np.resize`` cuts off the rows that are left over, or repeats too few rows.
            self._order = np.resize(shuffled, self.batches_per_pass * self.batch_size)
            self._pass_number = pass_number

        start = batch_number * self.batch_size
        return self._order[start : start + self.batch_size]


class MultiSourceSampler:
    """Deals the slots of a batch to several sources in turn, whatever their sizes.

    Args:
        source_ids: The index of the source of each row, (rows,).
        batch_size: The number of slots for all the sources together.
        seed: The seed from which each source's shuffling is derived.
    """

    def __init__(self, source_ids: np.ndarray, batch_size: int, seed: int) -> None:
        self.batch_size = batch_size
        self.seed = seed
        self._rows_by_source = [
            np.flatnonzero(source_ids == source) for source in np.unique(source_ids)
        ]

        n_sources = len(self._rows_by_source)
        self._samplers = []
        for source, rows in enumerate(self._rows_by_source):
            n_slots = len(range(source, batch_size, n_sources))
            self._samplers.append(ShuffleSampler(len(rows), n_slots, derive_seed(seed, source)))

    def __call__(self, step: int) -> np.ndarray:
        """Return the positions of that step's batch."""
        n_sources = len(self._samplers)
        positions = np.empty(self.batch_size, dtype=int)
        for source, sampler in enumerate(self._samplers):
            rows = self._rows_by_source[source]
            positions[source::n_sources] = rows[sampler(step)]
        return positions


def insert_labelled_rows(batch: np.ndarray, labelled_positions: np.ndarray, step: int) -> None:
    """Overwrite evenly spaced slots of a target's batch with its labelled rows, in place.

    Each step goes on through the labelled rows from where the previous step stopped.

    Args:
        batch: The positions of the target's batch.
        labelled_positions: The positions of all the target's rows that have a label.
        step: The number of the training step.
    """
    slots = np.arange(0, len(batch), _LABELLED_SLOT_STRIDE)
    n_inserted = min(len(labelled_positions), len(slots))
    if n_inserted == 0:
        return

    turns = np.arange(step * n_inserted, (step + 1) * n_inserted)
    batch[slots[:n_inserted]] = labelled_positions.take(turns, mode="wrap")


def insert_shared_classes(
    batches: list[np.ndarray],
    source_classes: np.ndarray,
    target_classes: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Overwrite every second slot with rows of a few classes that both domains have, in place.

    This is class-aware sampling, as in CAN (Kang et al., 2019). A slot gets the same class in the
    source's batch and in the target's, so that a loss can compare the domains class by class.

    Args:
        batches: The positions of the source's batch, and those of the target's.
        source_classes: The class of each of the source's rows.
        target_classes: The class that the model guesses for each of the target's rows, or -1 for
            none. No source row has -1, so it is never a shared class.
        rng: Draws the classes, and then their rows.
    """
    slots = np.arange(1, len(batches[0]), 2)
    max_classes = max(len(slots) // _SLOTS_PER_CLASS, _MIN_CLASSES_PER_BATCH)
    shared_classes = np.intersect1d(source_classes, target_classes)
    chosen_classes = rng.permutation(shared_classes)[:max_classes]
    # If no class is shared, there is one group of slots and no class for it. The inner ``zip`` is
    # not strict for that case, in which the loops change nothing.
    slots_by_class = np.array_split(slots, max(len(chosen_classes), 1))

    for batch, row_classes in zip(batches, (source_classes, target_classes), strict=True):
        for class_index, class_slots in zip(chosen_classes, slots_by_class, strict=False):
            members = rng.permutation(np.flatnonzero(row_classes == class_index))
            # A class with fewer rows than slots repeats its rows.
            batch[class_slots] = np.resize(members, len(class_slots))
