"""Brings whatever a user passes as a domain to a shuffled loader, and reads its first batches."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, SequentialSampler

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tensors import moved_to
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.own_networks.network import OwnNetwork
from ckb_lightning.self_training.teacher import INSPECTED_BATCHES
from ckb_lightning.self_training.training_sample import as_loader

#: The size of the batches of a dataset that comes without a loader.
_BATCH_SIZE = 32


def shuffled_loaders(source: object, target: object) -> dict[str, Iterable[Any]]:
    """Return a loader for each domain that is given, by the domain's name."""
    if target is None:
        raise InputError("There is no target. Call adapt_model(network, source, target).")
    loaders = {"target": _shuffled_loader("target", target)}
    if source is not None:
        loaders["source"] = _shuffled_loader("source", source)
    return loaders


def first_batches(
    loaders: Mapping[str, Iterable[Any]], network: OwnNetwork
) -> tuple[list[DomainBatch], list[DomainBatch]]:
    """Return the first batches of the source, if any, and of the target, on a network's device.

    The target's come without their labels.
    """
    sources = []
    if "source" in loaders:
        sources = list(islice(source_batches(loaders["source"], network), INSPECTED_BATCHES))

    has_several_inputs = bool(sources) and not isinstance(sources[0].inputs, Tensor)
    targets = []
    for batch in islice(loaders["target"], INSPECTED_BATCHES):
        inputs = network.unpack(batch, has_several_inputs).inputs
        targets.append(DomainBatch(moved_to(next(network.module.parameters()), inputs)))
    if not targets:
        raise InputError("The target's loader gave no batch. Check its data.")
    return sources, targets


def source_batches(loader: Iterable[Any], network: OwnNetwork) -> Iterator[DomainBatch]:
    """Yield an epoch of the source, with its inputs on a network's device."""
    weight = next(network.module.parameters())
    for batch in loader:
        inputs, labels, _ = network.unpack(batch)
        if labels is None:
            raise InputError(
                "The source's batches have no labels. Give (inputs, labels), or a dict with the "
                "key 'labels', 'label', 'y' or 'mask'. To adapt without a source, pass None."
            )
        yield DomainBatch(moved_to(weight, inputs), labels)


def _shuffled_loader(name: str, data: Any) -> Iterable[Any]:
    """Return a loader that mixes the rows, unless the user has chosen their order in another way.

    Files are often sorted by class, and a batch of one class would mislead batch norm.
    """
    loader: Any
    if isinstance(data, Dataset | Tensor):
        loader = DataLoader(data, _BATCH_SIZE)  # type: ignore[arg-type]
    elif isinstance(data, Iterable) and not isinstance(data, str | Mapping | tuple | np.ndarray):
        loader = data
    else:
        raise InputError(
            f"The {name} is a {type(data).__name__}. Pass a DataLoader, a Dataset, or for the "
            "target a tensor of its inputs."
        )
    loader = as_loader(name, loader)

    is_in_order = isinstance(loader, DataLoader) and isinstance(loader.sampler, SequentialSampler)
    if not is_in_order or loader.batch_size is None:  # With no size, it has a sampler of batches.
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        shuffle=True,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        drop_last=len(loader) > 1,  # Other rows are left over in each epoch.
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        persistent_workers=loader.persistent_workers,
    )
