"""One explicit pass over a sample of the training data, beside the Trainer's own."""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, IterableDataset

from ckb_lightning.core.distributed import gather_objects
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded
from ckb_lightning.data.batches import Part, training_parts
from ckb_lightning.data.loaders import TrainLoader

Parts = tuple[Part | None, Part | None]
#: So many batches of a sampler's indices are drawn from, in case it never ends.
_MOST_BATCHES = 100_000


def training_sample(trainer: Trainer, most_source: int, most_target: int) -> Iterator[Parts]:
    """Yield batches that hold about so many random rows of each domain.

    Every rank must take part. The Trainer's loaders stay where they are.
    """
    loaders = trainer.train_dataloader
    if isinstance(loaders, TrainLoader):
        batches = loaders.sample(most_source, most_target)
    else:
        batches = _of_own_loaders(loaders, most_source, most_target)
    data = trainer.datamodule  # type: ignore[attr-defined]
    host = data if is_overridden("on_before_batch_transfer", data) else trainer.lightning_module
    counts = np.zeros(2, int)
    for batch in batches:
        batch = trainer.precision_plugin.convert_input(batch)
        batch = host.on_before_batch_transfer(batch, 0)
        parts = training_parts(trainer.strategy.batch_to_device(batch))
        yield parts
        counts += [2**30 if part is None else part.rows for part in parts]
        if (counts >= [most_source, 2 * most_target]).all():
            return


def first_batch(trainer: Trainer) -> Parts | None:
    """Return a training batch, or None if the loaders run only once or have a form of their own."""
    with seeded(0):
        trainer.fit_loop.setup_data()
        try:
            return next(training_sample(trainer, 2, 2), None)
        except InputError:
            return None


def _of_own_loaders(loaders: Any, most_source: int, most_target: int) -> Iterator[Any]:
    """Return batches of the user's loaders. Each is cut into as many, so that no row repeats."""
    combined = CombinedLoader(loaders, "max_size_cycle")
    names = list(loaders) if isinstance(loaders, dict) else []
    names = names if len(names) == len(combined.flattened) else ["source"] * len(combined.flattened)
    chosen = [
        _indices(loader, most_source if name.startswith("source") else most_target)
        for name, loader in zip(names, combined.flattened, strict=True)
    ]
    count = max((-(-len(rows) // size) for rows, size in filter(None, chosen)), default=0)
    combined.flattened = [
        _second_loader(loader, found and np.resize(found[0], max(len(found[0]), count)), count)
        for loader, found in zip(combined.flattened, chosen, strict=True)
    ]
    return (batch for batch, _, _ in combined)


def _indices(loader: Any, most: int) -> tuple[np.ndarray, int] | None:
    """Return a sample of the rows that a loader visits and its batch size, if it has indices."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if loader.batch_sampler is None:
        return None
    sampler = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
    batches = [list(batch) for batch in islice(sampler, _MOST_BATCHES)]
    rows = np.unique(list(chain(*chain(*gather_objects(batches)))))
    return np.random.default_rng(0).permutation(rows)[:most], max(map(len, batches), default=1)


def _second_loader(loader: Any, rows: np.ndarray | None, count: int) -> Any:
    """Return a second loader of the same data, as persistent workers serve one pass at a time."""
    if isinstance(loader, Iterator):
        raise InputError(
            "Self-training reads the data beside the Trainer, and this loader can be read only "
            "once. Pass a DataLoader, or another iterable that can start again."
        )
    if rows is not None:
        batches = [batch.tolist() for batch in np.array_split(rows, count)]
        return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
    if isinstance(loader, DataLoader):
        return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
    return loader
