"""A pass over a random sample of the training data, apart from the run's own passes.

Self-training reads such a sample to fit its teacher, the model that gives the target its
pseudo-labels. Our LightningModule also reads one batch to size its layers. Neither may disturb the
run's loaders. The ``TrainLoader`` of a ``PairedDataModule`` can sample itself. For a user's own
loaders, second loaders are made over the same datasets.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ckb_lightning.core.distributed import gather_objects
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded
from ckb_lightning.data.batches import DomainBatch, split_training_batch
from ckb_lightning.data.loaders import TrainLoader

#: The source's rows of a batch and the target's. A domain that the batch lacks is None.
SourceAndTarget = tuple[DomainBatch | None, DomainBatch | None]

#: The number of rows of each domain in a batch that is read only to learn the form of the inputs.
TRIAL_ROWS = 2
#: At most this many batches of indices are read from a user's sampler, in case it never ends.
_MAX_SAMPLER_BATCHES = 100_000
#: A pass may read this multiple of ``max_target_rows``. A ``TrainLoader`` yields the target rows
#: that the user labelled as well as random ones, and the teacher can use that many of each kind.
_TARGET_LIMIT_FACTOR = 2


class _RowSample(NamedTuple):
    """Distinct random rows of a loader's dataset.

    Attributes:
        indices: Their indices in the dataset.
        draws: How often the loader's sampler draws each of them in an epoch.
        batch_size: The size of the loader's batches.
    """

    indices: np.ndarray
    draws: np.ndarray
    batch_size: int


@dataclass
class Sample:
    """The batches of one pass, which can be read once.

    Attributes:
        batches: Each batch's source and target.
        source_draws: How often the user's sampler draws each of the source's rows in an epoch, in
            the order of the batches. It is None unless it draws some row twice.
        source_groups: The group of each of the source's distinct draws, in the order of the
            batches, if its rows have groups. Any further rows repeat the first ones.
    """

    batches: Iterator[SourceAndTarget]
    source_draws: Tensor | None = None
    source_groups: np.ndarray | None = None

    def __iter__(self) -> Iterator[SourceAndTarget]:
        return self.batches


@dataclass
class TrainingData:
    """A run's loaders, with what brings their batches to the form that a step gets.

    Attributes:
        loaders: One loader of both domains, or a dict of loaders by domain.
        prepare: Converts a batch, and moves it to the device.
    """

    loaders: Any
    prepare: Callable[[Any], Any]

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        """Return a Trainer's training data."""
        return cls(trainer.train_dataloader, partial(_prepare_batch, trainer))

    def sample(self, max_source_rows: int, max_target_rows: int) -> Sample:
        """Return batches of random rows, prepared as for a step. Every rank must take part.

        The limits are approximate. With any loader, the pass ends when the batches run out, or once
        the source has reached its limit and the target twice its own. A loader that cannot be
        sampled by index is read from its start, and only that rule cuts it short.

        Raises:
            InputError: If a loader can be read only once, or its batches have an unknown form.
        """
        limits = max_source_rows, max_target_rows
        if isinstance(self.loaders, TrainLoader):
            groups = self.loaders.sampled_groups(max_source_rows)
            return Sample(self._read(self.loaders.sample(*limits), {}, *limits), None, groups)

        combined = CombinedLoader(self.loaders, mode="max_size_cycle")
        names = _loader_names(self.loaders, len(combined.flattened))
        row_samples = {}
        second_loaders = []
        for name, loader in zip(names, combined.flattened, strict=True):
            _check_can_restart(name, loader)
            max_rows = max_source_rows if name.startswith("source") else max_target_rows
            row_samples[name] = _sample_rows(loader, max_rows)
            second_loaders.append(_second_loader(loader, row_samples[name]))
        # Assigning to ``flattened`` swaps the loaders in ``combined``, and keeps their nesting.
        combined.flattened = second_loaders

        batch_counts = {}
        if "target" in names:  # Each domain has a loader of its own.
            batch_counts = dict(zip(names, map(_batch_count, second_loaders), strict=True))
        batches = (batch for batch, _batch_index, _loader_index in combined)
        sample = Sample(self._read(batches, batch_counts, *limits))

        source_rows = row_samples.get("source")
        if source_rows is not None and source_rows.draws.max() > 1:
            sample.source_draws = torch.from_numpy(source_rows.draws).float()
        return sample

    def first_batches(
        self, max_rows: int, max_batches: int
    ) -> tuple[list[DomainBatch], list[DomainBatch]]:
        """Return the first batches of a ``sample``: the source's, if any, and the target's."""
        pairs = list(islice(self.sample(max_rows, max_rows), max_batches))
        sources = [source for source, _ in pairs if source is not None]
        targets = [target for _, target in pairs if target is not None]
        return sources, targets

    def sample_target(self, max_rows: int) -> Iterator[DomainBatch]:
        """Yield the target's batches of a ``sample`` that has as few source rows as it can."""
        for _, target in self.sample(max_source_rows=1, max_target_rows=max_rows):
            if target is not None:
                yield target

    def _read(
        self,
        batches: Iterable[Any],
        batch_counts: Mapping[str, float],
        max_source_rows: int,
        max_target_rows: int,
    ) -> Iterator[SourceAndTarget]:
        """Prepare and split batches until both domains have enough rows.

        The shorter of two loaders starts again, so that the user's hooks get whole batches. Its
        domain is None from there on, which ``batch_counts`` tells by the domain's name.
        """
        source_rows = 0.0  # The counts are floats, because an absent domain counts as infinite.
        target_rows = 0.0
        for index, batch in enumerate(batches):
            # Splitting drops the target's own labels, and keeps only those given to be trained on.
            source, target = split_training_batch(self.prepare(batch))
            if index >= batch_counts.get("source", math.inf):
                source = None
            if index >= batch_counts.get("target", math.inf):
                target = None
            yield source, target

            source_rows += _rows_towards_limit(source)
            target_rows += _rows_towards_limit(target)
            has_enough_source = source_rows >= max_source_rows
            has_enough_target = target_rows >= _TARGET_LIMIT_FACTOR * max_target_rows
            if has_enough_source and has_enough_target:
                return


def as_loader(name: str, batches: Iterable[Any]) -> Iterable[Any]:
    """Return a domain's batches as one checked loader. Lightning would take a list for several."""
    if isinstance(batches, list):
        batches = DataLoader(batches, batch_size=None)  # type: ignore[arg-type]
    _check_can_restart(name, batches)
    return batches


def _check_can_restart(name: str, loader: object) -> None:
    """Refuse a loader that can be read only once, or that has no batch."""
    if isinstance(loader, Iterator):
        raise InputError(
            f"Self-training reads the data more than once, and the {name}'s loader can be read "
            "only once. Pass a DataLoader, or another iterable that can start again."
        )
    if _batch_count(loader) == 0:
        raise InputError(
            f"The {name}'s loader has no batch. Check its data, or turn drop_last off if it has "
            "fewer rows than a batch."
        )


def first_batch(trainer: Trainer) -> SourceAndTarget | None:
    """Return a small training batch before the fit has begun.

    It is None if the loaders are empty, can be read only once, or give batches of an unknown form.
    """
    with seeded(seed=0):  # It puts the global random state back afterwards.
        trainer.fit_loop.setup_data()  # The Trainer has not asked for its loaders yet.
        try:
            return next(iter(TrainingData.of(trainer).sample(TRIAL_ROWS, TRIAL_ROWS)), None)
        except InputError:
            return None


def _prepare_batch(trainer: Trainer, batch: object) -> object:
    """Convert a batch's precision and move it to the device, with the hooks that a step gets."""
    # As in Lightning, the DataModule's hook takes precedence over the module's.
    hook_owner = trainer.datamodule  # type: ignore[attr-defined]
    if not is_overridden("on_before_batch_transfer", hook_owner):
        hook_owner = trainer.lightning_module

    batch = trainer.precision_plugin.convert_input(batch)
    dataloader_index = 0
    batch = hook_owner.on_before_batch_transfer(batch, dataloader_index)
    return trainer.strategy.batch_to_device(batch)


def _rows_towards_limit(batch: DomainBatch | None) -> float:
    """Return a domain's number of rows in a batch. An absent domain has reached any limit."""
    if batch is None:
        return math.inf
    return batch.n_rows


def _batch_count(loader: object) -> float:
    """Return a loader's number of batches, or infinity if it does not say."""
    count = sized_len(loader)
    return math.inf if count is None else count


def _loader_names(loaders: object, loader_count: int) -> list[str]:
    """Return the keys of a flat dict of loaders. In any other collection, all count as sources."""
    if isinstance(loaders, dict) and len(loaders) == loader_count:
        return list(loaders)
    return ["source"] * loader_count


def _sample_rows(loader: object, max_rows: int) -> _RowSample | None:
    """Draw from the rows that a loader visits on any rank, or return None if it has no indices."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if loader.batch_sampler is None:
        return None

    # A copy of the sampler is read, so that the original keeps its state. The dataset is shared.
    sampler = copy.deepcopy(loader.batch_sampler, memo={id(loader.dataset): loader.dataset})
    local_batches = [list(batch) for batch in islice(sampler, _MAX_SAMPLER_BATCHES)]
    batch_size = max(map(len, local_batches), default=1)

    all_batches = chain.from_iterable(gather_objects(local_batches))  # Those of every rank.
    drawn_rows, draws = np.unique(list(chain.from_iterable(all_batches)), return_counts=True)
    # The seed is fixed, so every rank takes the same rows.
    chosen = np.random.default_rng(0).permutation(len(drawn_rows))[:max_rows]
    return _RowSample(drawn_rows[chosen], draws[chosen], batch_size)


def _second_loader(loader: Iterable[object], sample: _RowSample | None) -> Iterable[object]:
    """Return a new loader of the same data, which has no worker processes.

    The user's ``DataLoader`` is not reused, because persistent workers serve one pass at a time.

    Args:
        loader: The user's loader. If it is no ``DataLoader``, it is returned itself.
        sample: The rows to load, or None to load all in order.
    """
    if not isinstance(loader, DataLoader):
        return loader
    if sample is None:
        return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)

    # The batches are of about equal size, as a short one would give batch norm poor statistics.
    batch_count = math.ceil(len(sample.indices) / sample.batch_size)
    batches = [batch.tolist() for batch in np.array_split(sample.indices, batch_count)]
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
