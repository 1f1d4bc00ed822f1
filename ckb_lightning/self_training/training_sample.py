"""A pass over a random sample of the training data, apart from the Trainer's own passes.

Self-training reads such a sample to fit its teacher, the model that gives the target its
pseudo-labels. Our LightningModule also reads one batch to size its layers. Neither may disturb the
Trainer's loaders. The ``TrainLoader`` of a ``PairedDataModule`` can sample itself. For a user's own
loaders, second loaders are made over the same datasets.
"""

import copy
import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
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
    """Indices of random rows of a loader's dataset, and the size of that loader's batches."""

    indices: np.ndarray
    batch_size: int

    @property
    def batch_count(self) -> int:
        return math.ceil(len(self.indices) / self.batch_size)


def training_sample(
    trainer: Trainer, max_source_rows: int, max_target_rows: int
) -> Iterator[SourceAndTarget]:
    """Yield batches of random training rows, prepared as for a step. Every rank must take part.

    The limits are approximate. With any loader, the pass ends when the batches run out, or once the
    source has reached its limit and the target twice its own. A loader that cannot be sampled by
    index is read from its start, and only that rule cuts it short.

    Args:
        trainer: The Trainer whose training data is sampled.
        max_source_rows: How many rows of the source to draw.
        max_target_rows: How many rows of the target to draw.

    Raises:
        InputError: If a loader can be read only once, or its batches have an unknown form.
    """
    loaders = trainer.train_dataloader
    if isinstance(loaders, TrainLoader):
        batches = loaders.sample(max_source_rows, max_target_rows)
    else:
        batches = _sample_user_loaders(loaders, max_source_rows, max_target_rows)

    source_rows = 0.0  # The counts are floats, because an absent domain counts as infinite.
    target_rows = 0.0
    for batch in batches:
        # Splitting drops the target's own labels, and keeps only those given to be trained on.
        source, target = split_training_batch(_prepare_batch(trainer, batch))
        yield source, target

        source_rows += _rows_towards_limit(source)
        target_rows += _rows_towards_limit(target)
        has_enough_source = source_rows >= max_source_rows
        has_enough_target = target_rows >= _TARGET_LIMIT_FACTOR * max_target_rows
        if has_enough_source and has_enough_target:
            return


def first_batch(trainer: Trainer) -> SourceAndTarget | None:
    """Return a small training batch before the fit has begun.

    It is None if the loaders are empty, can be read only once, or give batches of an unknown form.
    """
    with seeded(seed=0):  # It puts the global random state back afterwards.
        trainer.fit_loop.setup_data()  # The Trainer has not asked for its loaders yet.
        try:
            return next(training_sample(trainer, TRIAL_ROWS, TRIAL_ROWS), None)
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


def _sample_user_loaders(
    loaders: object, max_source_rows: int, max_target_rows: int
) -> Iterator[Any]:
    """Return batches over a sample of each of the user's loaders, in the form that they give.

    The loaders that can be sampled by index get the same number of batches, so that none of them
    has to start again and repeat its rows.
    """
    combined = CombinedLoader(loaders, mode="max_size_cycle")
    names = _loader_names(loaders, len(combined.flattened))
    samples = []
    for name, loader in zip(names, combined.flattened, strict=True):
        max_rows = max_source_rows if name.startswith("source") else max_target_rows
        samples.append(_sample_rows(loader, max_rows))

    # Assigning to ``flattened`` swaps the loaders in ``combined``, and keeps their nesting.
    batch_counts = [sample.batch_count for sample in samples if sample is not None]
    batch_count = max(batch_counts, default=0)
    combined.flattened = [
        _second_loader(loader, sample, batch_count)
        for loader, sample in zip(combined.flattened, samples, strict=True)
    ]
    return (batch for batch, _batch_index, _loader_index in combined)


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
    visited_rows = np.unique(list(chain.from_iterable(all_batches)))
    # The seed is fixed, so every rank draws the same rows.
    shuffled_rows = np.random.default_rng(0).permutation(visited_rows)
    return _RowSample(shuffled_rows[:max_rows], batch_size)


def _second_loader(
    loader: Iterable[object], sample: _RowSample | None, batch_count: int
) -> Iterable[object]:
    """Return a new loader of the same data, which has no worker processes.

    The user's ``DataLoader`` is not reused, because persistent workers serve one pass at a time.

    Args:
        loader: The user's loader. If it is no ``DataLoader``, it is returned itself.
        sample: The rows to load, or None to load all in order.
        batch_count: The number of batches to cut the sample into.
    """
    if isinstance(loader, Iterator):
        raise InputError(
            "Self-training reads the data beside the Trainer, and this loader can be read only "
            "once. Pass a DataLoader, or another iterable that can start again."
        )
    if not isinstance(loader, DataLoader):
        return loader
    if sample is None:
        return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)

    # Rows repeat only if a batch would otherwise be empty.
    indices = np.resize(sample.indices, max(len(sample.indices), batch_count))
    batches = [batch.tolist() for batch in np.array_split(indices, batch_count)]
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
