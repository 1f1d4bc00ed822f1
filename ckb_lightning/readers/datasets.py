"""A user's own map-style dataset, whose items are ``input`` or ``(input, label)``."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.randomness import seeded
from ckb_lightning.readers.domain import Domain, Rows
from ckb_lightning.readers.images import extent_of, known_extents, to_pixels
from ckb_lightning.readers.labels import class_labels, value_labels
from ckb_lightning.readers.options import ReadOptions


class DatasetRows(Rows):
    """Tensors pass through as they are. Pillow images are prepared like image files."""

    def __init__(self, dataset: Any, options: ReadOptions) -> None:
        self.dataset = dataset
        first = _split(dataset[0])[0]
        if isinstance(first, Image.Image):
            self.kind, self.shape = "images", list(options.image_shape)
        else:
            self.kind, self.shape = "tensors", list(torch.as_tensor(first).shape)
        self.in_memory = type(dataset) is TensorDataset

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: np.ndarray) -> Tensor:
        if self.in_memory:
            batch = self.dataset.tensors[0][torch.from_numpy(indices)]
        else:
            batch = torch.stack([self._tensor(_split(self.dataset[int(i)])[0]) for i in indices])
        return batch.float() if batch.is_floating_point() else batch

    def extents(self) -> np.ndarray:
        if self.kind != "images" or extent_of(_split(self.dataset[0])[0]) is None:
            return super().extents()
        return known_extents(extent_of(_split(self.dataset[n])[0]) for n in range(len(self)))

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Image.Image):
            return torch.from_numpy(to_pixels(value, self.shape, self.limits)) / 255
        return torch.as_tensor(value)


def read_dataset(dataset: Any, options: ReadOptions) -> Domain:
    name = f"the {'source' if options.is_source else 'target'} {type(dataset).__name__}"
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, IterableDataset) or not len(dataset):
        raise InputError(f"Cannot use {name}. Give a path, or a map-style dataset with items.")
    with seeded(0):  # Random transforms must not move the caller's generators.
        try:
            domain = Domain(name, DatasetRows(dataset, options))
        except (TypeError, RuntimeError, KeyError) as error:
            raise InputError(
                f"The items of {name} must be a tensor, an array or a Pillow image, alone or in "
                "a pair (input, label)."
            ) from error
        if _split(dataset[0])[1] is None:
            return domain
        found = _labels(dataset)
    if not options.is_source and not _could_be_labels(found, not options.task.is_classification):
        options.notes.append("what comes beside each input is no label, and is ignored")
        return domain
    labels = np.array(found)
    if not options.task.is_classification:
        domain.labels = value_labels(labels, name, options)
        return domain
    if labels.size != len(labels):
        raise InputError(
            f"The labels of {name} have shape {labels.shape}. Multi-label data is not "
            "supported: give one class an item."
        )
    labels = labels.ravel()
    if labels.dtype.kind in "iu" and (labels.min() >= 0 or not options.is_source):
        # Integers are class indices, as everywhere in PyTorch.
        names = class_labels(_class_names(dataset))
        if len(names) <= labels.max():
            names = class_labels(range(labels.max() + 1))
        domain.labels, domain.classes = np.array([*names, None])[labels.clip(-1)], list(names)
    else:
        domain.labels = class_labels(labels)
    return domain


def _could_be_labels(found: list[Any], regression: bool) -> bool:
    """A target's items may carry metadata in a label's place."""
    try:
        labels = np.array(found)
    except ValueError:
        return False
    if regression:
        return labels.dtype.kind in "fiub"
    ids = labels.dtype.kind in "iu" and labels.max() > 100_000
    return labels.dtype.kind in "fiubUS" and labels.size == len(labels) and not ids


def _split(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and not isinstance(item[0], int | float):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _labels(dataset: Any) -> list[Any]:
    """Every label, without loading the inputs where the dataset allows it."""
    if type(dataset) is TensorDataset:
        return dataset.tensors[1].tolist()
    if type(dataset) is Subset:
        labels = _labels(dataset.dataset)
        return [labels[index] for index in dataset.indices]
    stock = getattr(type(dataset).__getitem__, "__module__", "").startswith("torchvision.")
    if stock and hasattr(dataset, "targets") and dataset.target_transform is None:
        return np.asarray(dataset.targets).tolist()
    labels = [_split(dataset[index])[1] for index in range(len(dataset))]
    return [label.tolist() if hasattr(label, "tolist") else label for label in labels]


def _class_names(dataset: Any) -> Any:
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *rest = (list(_class_names(part)) for part in dataset.datasets)
        if all(names == first for names in rest):
            return first
        warn(
            "The parts of the ConcatDataset name their classes differently, so their labels are "
            "taken as numbers. To match classes by name, pass the parts as a list of sources."
        )
    if getattr(dataset, "target_transform", None) is not None:
        return []
    places = getattr(dataset, "class_to_idx", None) or {}
    if places and all(isinstance(place, int) and 0 <= place < 100_000 for place in places.values()):
        named = {place: name for name, place in reversed(places.items())}
        return [named.get(place, f"(class {place})") for place in range(max(named) + 1)]
    return getattr(dataset, "classes", [])
