"""The loaders for training and for evaluation, each of which gives a device its own rows.

They are not ``DataLoader`` objects, so Lightning injects no distributed sampler. Its samplers would
pad the evaluation sets, and give both domains the same indices.

The two *domains* are the labelled source and the target to predict. A loader reads from a
``Split``, which is a selection of a domain's rows. A row's *position* is its number within the
split, and ``split.indices`` maps that to the domain's rows and labels. A *rank* is one process of a
distributed run. A *labelled* row of the target is one of the few for which the user gave a label
to train on. ``rows.are_vectors`` says that each row has one axis, like a table's row or a text.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ckb_lightning.core.distributed import rank_and_world_size
from ckb_lightning.core.groups import first_members
from ckb_lightning.core.randomness import derive_seed
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.samplers import insert_labelled_rows, insert_shared_classes, make_sampler
from ckb_lightning.data.split import Split
from ckb_lightning.data.workers import start_method

#: Vectors are small, so outside a training step their batches are enlarged to this many rows.
VECTORS_PER_BATCH = 512
#: An evaluation batch of vectors is not enlarged beyond this many values in all.
_MAX_VALUES_PER_BATCH = 2**26

#: Makes an evaluation batch from the name of a split, its inputs and its labels.
BatchFormat = Callable[[str, Tensor, Tensor | None], Any]


class PseudoLabels(NamedTuple):
    """The classes that the model now guesses for the target, for a ``TrainLoader``'s batches.

    Attributes:
        classes: The class that is guessed for each position in the target's split, (rows,).
        weights: How much each guess counts, (rows,). A row with 0 has no pseudo-label.
        class_aware: Whether half of each batch has the same few classes in both domains.
    """

    classes: Tensor
    weights: Tensor
    class_aware: bool


class _BatchPlan(NamedTuple):
    """The choice of one training batch, which the main process makes and a worker may load.

    Attributes:
        step: The number of the training step.
        positions: This rank's rows of the source, if there is one, and then of the target.
        pseudo_labels: The classes and the weights of those target rows, or None until they are set.
    """

    step: int
    positions: list[np.ndarray]
    pseudo_labels: tuple[Tensor, Tensor] | None


class _BatchLoader(Dataset[Any]):
    """The base of both loaders: a dataset whose items are whole batches.

    A subclass turns a key into a batch in ``__getitem__``. This class calls that, either in the
    main process or ahead of time in worker processes.

    Attributes:
        has_vectors: Whether every split is vectors in memory, which need no workers.
    """

    def __init__(self, splits: Iterable[Split], n_workers: int) -> None:
        self.rank, self.world_size = rank_and_world_size()
        self.has_vectors = all(split.rows.in_memory and split.rows.are_vectors for split in splits)
        self.n_workers = 0 if self.has_vectors else n_workers
        self._key_sampler = _LazySampler()
        self._worker_pool: DataLoader[Any] | None = None

    def _load_batches(self, keys: Iterable[int | _BatchPlan]) -> Iterator[Any]:
        """Return the batch of each key, in order."""
        if not self.n_workers:
            return map(self.__getitem__, keys)

        self._key_sampler.keys = keys
        if self._worker_pool is None:
            self._worker_pool = DataLoader(
                self,
                batch_size=None,  # Each item is a batch already.
                sampler=self._key_sampler,
                num_workers=self.n_workers,
                multiprocessing_context=start_method(),
                persistent_workers=True,
                pin_memory=torch.cuda.is_available(),
                generator=torch.Generator(),  # It leaves the global generator's state alone.
            )
        return iter(self._worker_pool)

    def __getstate__(self) -> dict[str, object]:
        """Leave out what only the main process needs when this is pickled for a worker."""
        return {**self.__dict__, "_worker_pool": None, "_key_sampler": None}


class _LazySampler:
    """Passes keys to a ``DataLoader`` one at a time, as it asks for them.

    A training batch is thus planned as late as possible, with the newest pseudo-labels.
    The keys are replaced for each epoch, while the ``DataLoader`` and its workers live on.
    """

    keys: Iterable[int | _BatchPlan] = ()

    def __iter__(self) -> Iterator[int | _BatchPlan]:
        yield from self.keys


class TrainLoader(_BatchLoader):
    """Yields the training batches of both domains.

    A batch depends only on the seed, the step and any pseudo-labels. It is a dict with these keys:

    - ``"source"``: ``(inputs, labels)``, unless the fit has no source.
    - ``"source_ids"``: The index of each row's source, if there are several.
    - ``"target"``: The inputs.
    - ``"target_labels"``: The labels that the user gave for a few of the target's rows, if there
      are any. Those rows take turns in every eighth slot of the batch. Unlabelled rows have -1 or
      NaN.
    - ``"pseudo_labels"``: The ``(classes, weights)`` of the target's rows, once they are set.

    Args:
        source: The source's training rows, or None.
        target: The target's rows, with the user's ``target_labels`` if any, and never its own.
        batch_size: The number of rows of each domain on each device.
        steps: The number of batches in an epoch. With None, it is as many as the shorter domain
            fills on one device.
        seed: The seed of the order of the rows, and of a dataset's random transforms.
        n_workers: The number of processes that load batches. With 0, the main process does.

    Attributes:
        splits: The source, if there is one, and then the target.
        pseudo_labels: The target's pseudo-labels, which a callback may set during training.
        keeps_images_as_bytes: Whether images stay bytes until they are moved to their device, which
            is quicker. The DataModule sets it, and ``count_finished_steps`` too.
        count_finished_steps: Returns the Trainer's count of batches. An epoch goes on from there,
            as that count survives both a resume and a reload of the loader. With None, the loader
            counts for itself.
    """

    def __init__(
        self,
        source: Split | None,
        target: Split,
        batch_size: int,
        steps: int | None,
        seed: int,
        n_workers: int,
    ) -> None:
        self.splits: tuple[Split, ...] = (target,)
        if source is not None:
            self.splits = (source, target)
        super().__init__(self.splits, n_workers)

        self.batch_size = batch_size
        self.seed = seed
        self.pseudo_labels: PseudoLabels | None = None
        self.keeps_images_as_bytes = False
        self.count_finished_steps: Callable[[], int] | None = None
        self._next_step = 0

        # More devices make the batch of all the ranks larger, and leave the number of steps alone.
        global_batch_size = batch_size * self.world_size
        min_rows = min(len(split) for split in self.splits)
        self.steps = steps or max(min_rows // batch_size, 1)

        # A sampler maps the number of a step to the positions of that step's batch, for all ranks.
        self._samplers = [
            make_sampler(split, global_batch_size, derive_seed(seed, number))
            for number, split in enumerate(self.splits)
        ]
        # The labelled rows take their turns in this order, which is drawn once.
        rng = np.random.default_rng(seed)
        self._labelled_positions = rng.permutation(_labelled_positions(target))

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield one epoch, from the step at which the previous one stopped."""
        if self.count_finished_steps is not None:
            self._next_step = self.count_finished_steps()

        steps = range(self._next_step, self._next_step + self.steps)
        plans = map(self._plan_batch, steps)
        for batch in self._load_batches(plans):
            self._next_step += 1
            yield batch

    def __getitem__(self, key: int | _BatchPlan) -> dict[str, Any]:
        """Load the batch of a step, given its number or its plan."""
        plan = key if isinstance(key, _BatchPlan) else self._plan_batch(key)
        # These seed a dataset's random transforms, differently for each domain, step and rank.
        seeds = [derive_seed(sampler.seed, plan.step, self.rank) for sampler in self._samplers]
        batch = self._load_batch(plan.positions, seeds)
        if plan.pseudo_labels is not None:
            batch["pseudo_labels"] = plan.pseudo_labels
        return batch

    def sample(self, max_source_rows: int, max_target_rows: int) -> Iterator[dict[str, Any]]:
        """Yield one pass over a random sample of each domain. Every rank gets the same batches.

        Self-training makes its pseudo-labels from this sample. Every batch holds rows of each
        domain, so a domain with very few rows repeats them.

        Args:
            max_source_rows: The maximum number of the source's rows.
            max_target_rows: The maximum number of the target's random rows. All of its labelled
                rows are included as well.
        """
        samples = self._draw_samples(max_source_rows, max_target_rows)

        batch_size = self.batch_size
        if self.splits[0].rows.are_vectors:
            batch_size = max(batch_size, VECTORS_PER_BATCH)
        max_rows = max(len(sample) for sample in samples)
        n_batches = math.ceil(max_rows / batch_size)

        batches_by_split = []
        for sample in samples:
            # A sample with fewer rows than there are batches is repeated, so that no batch is
            # empty.
            padded = np.resize(sample, max(len(sample), n_batches))
            batches_by_split.append(np.array_split(padded, n_batches))

        for number in range(n_batches):
            positions = [batches[number] for batches in batches_by_split]
            # The batch's number seeds any random transforms, so every pass and rank gets the same.
            yield self._load_batch(positions, seeds=[number] * len(positions))

    def sampled_groups(self, max_source_rows: int) -> np.ndarray | None:
        """Return a group's number for each source row that ``sample`` draws, if it has groups."""
        source = self.splits[0]
        if not self._has_source or source.groups is None:
            return None
        positions, _ = self._draw_samples(max_source_rows, max_target_rows=0)
        return first_members(source.groups[source.indices[positions]])

    def state_dict(self) -> dict[str, int]:
        """Return an empty state. Having this method tells Lightning that an epoch can resume."""
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Do nothing, as the Trainer's count of batches is all the state that there is."""

    def __getstate__(self) -> dict[str, object]:
        """Also leave out the counter of steps, which holds the Trainer."""
        return {**super().__getstate__(), "count_finished_steps": None}

    def _plan_batch(self, step: int) -> _BatchPlan:
        """Choose the rows of a step for all the ranks together, and keep those of this rank."""
        pseudo_labels = self.pseudo_labels
        # A sampler may return a view of its own order, which the lines below must not overwrite.
        global_batches = [sampler(step).copy() for sampler in self._samplers]
        if pseudo_labels is not None and pseudo_labels.class_aware:
            self._make_class_aware(global_batches, pseudo_labels, step)
        # This overwrites some slots of the target's batch, in place.
        insert_labelled_rows(global_batches[-1], self._labelled_positions, step)

        start = self.rank * self.batch_size
        positions = [batch[start : start + self.batch_size] for batch in global_batches]
        if pseudo_labels is None:
            return _BatchPlan(step, positions, pseudo_labels=None)

        target_positions = positions[-1]
        classes = pseudo_labels.classes[target_positions]
        weights = pseudo_labels.weights[target_positions]
        return _BatchPlan(step, positions, pseudo_labels=(classes, weights))

    def _make_class_aware(
        self, batches: list[np.ndarray], pseudo_labels: PseudoLabels, step: int
    ) -> None:
        """Give half of the source's batch and of the target's the same classes, in place."""
        source = self.splits[0]
        assert source.labels is not None
        source_classes = source.labels.numpy()[source.indices]
        # A row with no pseudo-label gets -1, which matches no class of the source.
        target_classes = pseudo_labels.classes.where(pseudo_labels.weights > 0, UNLABELLED).numpy()
        rng = np.random.default_rng([self.seed, step])
        insert_shared_classes(batches, source_classes, target_classes, rng)

    def _draw_samples(self, max_source_rows: int, max_target_rows: int) -> list[np.ndarray]:
        """Return random positions in each split. The target's start with its labelled rows."""
        rng = np.random.default_rng(self.seed)
        samples = []
        if self._has_source:
            samples.append(rng.permutation(len(self.splits[0]))[:max_source_rows])

        drawn = rng.permutation(len(self.splits[-1]))[:max_target_rows]
        unlabelled = drawn[~np.isin(drawn, self._labelled_positions)]
        samples.append(np.concatenate([self._labelled_positions, unlabelled]))
        return samples

    def _load_batch(self, positions: list[np.ndarray], seeds: list[int]) -> dict[str, Any]:
        """Load a batch, given each split's positions, and a seed for its random transforms."""
        batch: dict[str, Any] = {}
        if self._has_source:
            source = self.splits[0]
            batch["source"] = source.fetch(
                positions[0], seeds[0], as_bytes=self.keeps_images_as_bytes
            )
            batch |= source.source_ids(positions[0])  # It adds nothing if there is one source.

        target = self.splits[-1]
        inputs, labels = target.fetch(positions[-1], seeds[-1], as_bytes=self.keeps_images_as_bytes)
        batch["target"] = inputs
        if len(self._labelled_positions):
            batch["target_labels"] = labels
        return batch

    @property
    def _has_source(self) -> bool:
        return len(self.splits) == 2


class EvalLoader(_BatchLoader):
    """Yields each row of some splits once, in order.

    Ranks take the batches in turn. Every rank gets the same number of batches, so a rank's last
    batch of a split may be empty.

    Args:
        splits: The splits, by name. A batch holds rows of only one.
        batch_format: Makes a batch from a split's name, inputs and labels.
        batch_size: The number of rows in a batch. Batches of vectors are made larger.
        n_workers: The number of processes that load batches.
    """

    def __init__(
        self, splits: dict[str, Split], batch_format: BatchFormat, batch_size: int, n_workers: int
    ) -> None:
        super().__init__(splits.values(), n_workers)
        self.splits = splits
        self.batch_format = batch_format
        self.batch_size = _evaluation_batch_size(list(splits.values()), batch_size)

        # The split and the first position of each of this rank's batches.
        self._batch_starts: list[tuple[str, int]] = []
        global_batch_size = self.batch_size * self.world_size
        rank_offset = self.rank * self.batch_size
        for name, split in splits.items():
            for global_start in range(0, len(split), global_batch_size):
                self._batch_starts.append((name, global_start + rank_offset))

    def __len__(self) -> int:
        return len(self._batch_starts)

    def __iter__(self) -> Iterator[Any]:
        yield from self._load_batches(range(len(self)))

    def __getitem__(self, number: int) -> Any:
        name, start = self._batch_starts[number]
        split = self.splits[name]
        stop = min(start + self.batch_size, len(split))
        positions = np.arange(start, stop)  # It is empty if this rank starts past the end.

        # The seed gives a dataset's random transforms the same result in every evaluation.
        inputs, labels = split.fetch(positions, seed=start)
        batch = self.batch_format(name, inputs, labels)
        if split.source_indices is None:
            return batch
        # Only a source that joins several has ``source_indices``. A source is only ever formatted
        # by ``validation_batch``, so the batch is a dict.
        return batch | split.source_ids(positions)


def validation_batch(
    name: str, inputs: Tensor, labels: Tensor | None
) -> dict[str, Tensor | tuple[Tensor, Tensor]]:
    """Format a batch as a dict that names its domain."""
    if labels is None:
        return {name: inputs}
    return {name: (inputs, labels)}


def labelled_batch(
    name: str, inputs: Tensor, labels: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Format a batch as ``(inputs, labels)``."""
    return inputs, labels


def prediction_batch(name: str, inputs: Tensor, labels: Tensor | None) -> Tensor:
    """Format a batch as its inputs alone."""
    return inputs


def _evaluation_batch_size(splits: list[Split], batch_size: int) -> int:
    """Return ``batch_size``, or more if the rows are vectors that are narrow enough."""
    if not all(split.rows.are_vectors for split in splits):
        return batch_size
    width = max(split.rows.shape[0] for split in splits)
    vectors_that_fit = min(VECTORS_PER_BATCH, _MAX_VALUES_PER_BATCH // width)
    return max(batch_size, vectors_that_fit)


def _labelled_positions(split: Split) -> np.ndarray:
    if split.labels is None:
        return np.empty(0, dtype=int)
    return np.flatnonzero(is_labelled(split.labels)[split.indices])
