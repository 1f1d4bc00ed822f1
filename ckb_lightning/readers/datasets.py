"""Reading a user's own map-style dataset, whose samples are ``input`` or ``(input, label)``.

A map-style dataset is anything with ``__len__`` and ``__getitem__``, as PyTorch's ``DataLoader``
takes it. Its labels are all read at the start, which may take a pass over the samples. Its inputs
are not kept, but are loaded whenever they are fetched. It is either the *source*, whose labels are
trained on, or the *target*, whose own labels only score the model and may be absent.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from ckb_lightning.core.errors import MULTI_LABEL_REMEDY, InputError, warn
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.tasks import UNLABELLED, Task
from ckb_lightning.readers.domain import WHITE, Domain, Rows
from ckb_lightning.readers.images import (
    has_band_taken_for_alpha,
    intensity_range_of,
    stack_intensity_ranges,
    to_pixels,
)
from ckb_lightning.readers.labels import class_labels, value_labels
from ckb_lightning.readers.numbers import NUMERIC_KINDS
from ckb_lightning.readers.options import ReadOptions

#: In a target's labels or in ``class_to_idx``, an integer beyond this is taken for an id, and not
#: for the index of a class.
_MAX_CLASS_INDEX = 100_000


class MapDataset(Protocol):
    """A dataset that gives its samples by index. A sample is whatever the user's code returns."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def read_dataset(dataset: object, options: ReadOptions) -> Domain:
    """Return a map-style dataset as a domain, with its labels if its samples have any.

    A target's samples may carry metadata in the label's place, which is ignored with a note.

    Raises:
        InputError: If it is not a map-style dataset, if it is empty, if its inputs are not tensors,
            arrays or Pillow images, or if its labels do not suit the task.
    """
    side = "source" if options.is_source else "target"
    name = f"the {side} {type(dataset).__name__}"
    if not _is_map_style(dataset) or not len(dataset):
        raise InputError(f"Cannot use {name}. Give a path, or a map-style dataset with items.")

    # Loading a sample may run random transforms. ``seeded`` seeds the random generators for this
    # block, and then puts back the caller's state.
    with seeded(0):
        try:
            domain = Domain(name, DatasetRows(dataset, options))
        except (TypeError, RuntimeError, KeyError) as error:
            raise InputError(
                f"The items of {name} must be a tensor, an array or a Pillow image, alone or in "
                "a pair (input, label)."
            ) from error
        if _label_at(dataset, 0) is None:
            return domain
        raw_labels = _all_labels(dataset)

    if not options.is_source and not _could_be_labels(raw_labels, options.task):
        options.notes.append("what comes beside each input is no label, and is ignored")
        return domain

    labels = np.array(raw_labels)
    if options.task.is_classification:
        _add_class_labels(domain, dataset, labels, options)
    else:
        # A value that is missing, or is a code such as -999, is refused in a source and else NaN.
        domain.labels = value_labels(labels, name, options)
    return domain


class DatasetRows(Rows):
    """The inputs of a user's dataset.

    Tensors and arrays pass through as they are, except that floats become float32. Pillow images
    are prepared like image files: turned upright and resized to ``options.image_shape``. The first
    sample shows which the dataset has. This implements ``Rows``, from which loaders take batches.
    """

    def __init__(self, dataset: MapDataset, options: ReadOptions) -> None:
        self.dataset = dataset
        first_input = _input_at(dataset, 0)
        if isinstance(first_input, Image.Image):
            self.kind = "images"
            self.shape = list(options.image_shape)
        else:
            self.kind = "tensors"
            self.shape = list(torch.as_tensor(first_input).shape)
        # ``in_memory`` tells the loaders that rows are cheap to fetch, and the same at each fetch.
        # A subclass of TensorDataset may transform its samples, so only the class itself counts.
        self.in_memory = type(dataset) is TensorDataset

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: np.ndarray) -> Tensor:
        """Load the inputs at the indices as one batch. Pillow images lie in [0, 1]."""
        if type(self.dataset) is TensorDataset:
            all_inputs = self.dataset.tensors[0]
            batch = all_inputs.index_select(0, torch.as_tensor(indices, device=all_inputs.device))
        else:
            batch = torch.stack([self._tensor_at(int(index)) for index in indices])

        if batch.is_floating_point():
            return batch.float()
        return batch

    def intensity_ranges(self) -> np.ndarray:
        """Return the lowest and the highest value of each image of over 8 bits, as (images, 2).

        A fit chooses from these which values are black and white. The whole dataset is loaded only
        if its first input has over 8 bits, as ``intensity_range_of`` is None for any other image.
        Otherwise the base class gives an empty array.
        """
        if self.kind != "images" or intensity_range_of(_input_at(self.dataset, 0)) is None:
            return super().intensity_ranges()
        images = (_input_at(self.dataset, index) for index in range(len(self)))
        return stack_intensity_ranges(intensity_range_of(image) for image in images)

    def find_band_taken_for_alpha(self) -> int | None:
        """Return the index of a TIFF image whose alpha channel is nowhere opaque.

        The whole dataset is loaded only if its first input is a TIFF with an alpha channel.
        """
        first_input = _input_at(self.dataset, 0)
        is_tiff = isinstance(first_input, Image.Image) and first_input.format == "TIFF"
        if not is_tiff or not first_input.has_transparency_data:
            return None
        for index in range(len(self)):
            if has_band_taken_for_alpha(_input_at(self.dataset, index)):
                return index
        return None

    def _tensor_at(self, index: int) -> Tensor:
        sample_input = _input_at(self.dataset, index)
        if isinstance(sample_input, Image.Image):
            # The inherited ``pixel_range`` is None, unless ``pixel_ranges.py`` has set the values
            # that are black and white in images of over 8 bits.
            pixels = to_pixels(sample_input, self.shape, self.pixel_range)
            return torch.from_numpy(pixels) / WHITE  # From uint8 to floats in [0, 1].
        return torch.as_tensor(sample_input)


def _is_map_style(dataset: object) -> TypeGuard[MapDataset]:
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return is_indexable and not isinstance(dataset, IterableDataset)


# The parts of one sample


def _input_at(dataset: MapDataset, index: int) -> Any:
    """Load a sample, and return its input."""
    sample = dataset[index]
    if _has_parts(sample):
        return sample[0]
    return sample


def _label_at(dataset: MapDataset, index: int) -> object:
    """Load a sample, and return what comes after its input, or None if nothing does."""
    sample = dataset[index]
    if _has_parts(sample) and len(sample) > 1:
        return sample[1]
    return None


def _has_parts(sample: object) -> bool:
    """Return whether a sample is ``(input, ...)``. A sequence of plain numbers is one input."""
    return isinstance(sample, tuple | list) and not isinstance(sample[0], int | float)


# The labels


def _all_labels(dataset: Any) -> list[object]:
    """Return every label as plain Python, without loading the inputs if the dataset allows it."""
    if type(dataset) is TensorDataset:
        return dataset.tensors[1].tolist()
    # Here as above the type must be exact, as a subclass may change the labels that it gives.
    if type(dataset) is Subset:
        parent_labels = _all_labels(dataset.dataset)
        return [parent_labels[index] for index in dataset.indices]

    # ``targets`` are the labels only as long as torchvision's own code makes the samples.
    getitem_module = getattr(type(dataset).__getitem__, "__module__", "")
    is_torchvision = getitem_module.startswith("torchvision.")
    if is_torchvision and hasattr(dataset, "targets") and dataset.target_transform is None:
        return np.asarray(dataset.targets).tolist()

    labels = [_label_at(dataset, index) for index in range(len(dataset))]
    return [_as_plain_python(label) for label in labels]


def _as_plain_python(label: object) -> object:
    """Return a tensor or an array as a number or a list, and anything else as it is."""
    if hasattr(label, "tolist"):
        return label.tolist()
    return label


def _could_be_labels(raw_labels: list[object], task: Task) -> bool:
    """Return whether what comes beside a target's inputs suits the task, and is not metadata."""
    try:
        labels = np.array(raw_labels)
    except ValueError:  # They differ in shape.
        return False

    are_numbers = labels.dtype.kind in NUMERIC_KINDS
    if task.is_classification:
        are_texts = labels.dtype.kind in "US"
        are_ids = labels.dtype.kind in "iu" and labels.max() > _MAX_CLASS_INDEX
        one_per_sample = labels.size == len(labels)
        return (are_numbers or are_texts) and one_per_sample and not are_ids
    return are_numbers


def _add_class_labels(
    domain: Domain, dataset: MapDataset, labels: np.ndarray, options: ReadOptions
) -> None:
    """Store each sample's class name in the domain.

    Integers are class indices, as everywhere in PyTorch, and a target's negative ones mark
    unlabelled samples. Any other labels are themselves the names. So are a source's integers if
    some are negative, as with -1 and 1, because a source has no unlabelled samples.
    """
    if labels.size != len(labels):
        raise InputError(
            f"The labels of {domain.name} have shape {labels.shape}. Give one class an item. "
            f"{MULTI_LABEL_REMEDY}"
        )
    labels = labels.ravel()

    are_integers = labels.dtype.kind in "iu"
    are_indices = are_integers and (labels.min() >= 0 or not options.is_source)
    if not are_indices:
        domain.labels = class_labels(labels)  # Each becomes text, or None if it is blank or NaN.
        return

    declared_names, labels = _shared_class_names(domain.name, dataset, labels)
    names = class_labels(declared_names)
    if len(names) <= labels.max():  # Too few names, so the classes go by their numbers.
        names = class_labels(range(labels.max() + 1))
    # Every negative label is clipped to ``UNLABELLED``, -1, which picks the None after the names.
    domain.labels = np.array([*names, None])[labels.clip(UNLABELLED)]
    domain.classes = list(names)


def _shared_class_names(
    name: str, dataset: MapDataset, labels: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """Return a dataset's class names, if it has any, and its labels as indices into them.

    Each part of a ``ConcatDataset`` numbers its own classes, so they are matched by name.

    Args:
        name: How messages refer to the dataset.
        dataset: The dataset, which may be made of parts.
        labels: The class index that each sample gives, (samples,). A negative one stays as it is.

    Raises:
        InputError: If the parts have different classes, which cannot be matched.
    """
    parts, part_of_sample = _split_into_parts(dataset)
    names_by_part = [list(class_labels(_declared_class_names(part))) for part in parts]
    first_names = names_by_part[0]
    if all(names == first_names for names in names_by_part):
        return first_names, labels

    different_lists = {tuple(names) for names in names_by_part if names}
    if len(different_lists) == 1:  # Nothing suggests that the numbers clash.
        warn(
            f"Only some parts of {name} name their classes, so all the labels are taken as "
            "numbers. They must mean the same in every part."
        )
        return [], labels

    refusal = InputError(
        f"The parts of {name} have different classes, which cannot be matched by name. Give every "
        "part the same 'classes' and numbers, or join plain datasets that each name their classes."
    )
    # If only some names are numbers, one part probably writes 0 and 1 for another's cat and dog.
    are_numbered = {all(entry.isdigit() for entry in map(str, names)) for names in different_lists}
    if len(are_numbered) > 1 or not _gives_labels_of_parts(dataset):
        raise refusal

    all_names = list(dict.fromkeys(chain.from_iterable(names_by_part)))
    index_of_name = {class_name: index for index, class_name in enumerate(all_names)}
    shared_labels = labels.astype(np.int64)
    for part, names in enumerate(names_by_part):
        is_labelled_in_part = (part_of_sample == part) & (labels >= 0)
        part_labels = labels[is_labelled_in_part]
        if (part_labels >= len(names)).any():
            raise refusal
        shared_indices = np.array([index_of_name[class_name] for class_name in names], np.int64)
        shared_labels[is_labelled_in_part] = shared_indices[part_labels]
    return all_names, shared_labels


def _split_into_parts(dataset: Any) -> tuple[list[object], np.ndarray]:
    """Return the datasets inside any ``Subset`` and ``ConcatDataset``, and each sample's part."""
    if isinstance(dataset, Subset):
        parts, part_of_sample = _split_into_parts(dataset.dataset)
        return parts, part_of_sample[np.asarray(dataset.indices, np.int64)]
    if not isinstance(dataset, ConcatDataset):
        return [dataset], np.zeros(len(dataset), np.int64)

    parts = []
    part_numbers = []
    for member in dataset.datasets:
        member_parts, part_of_sample = _split_into_parts(member)
        part_numbers.append(len(parts) + part_of_sample)
        parts += member_parts
    return parts, np.concatenate(part_numbers)


def _gives_labels_of_parts(dataset: object) -> bool:
    """Return whether a dataset's parts are joined by no subclass, which might renumber labels."""
    if isinstance(dataset, Subset):
        return type(dataset) is Subset and _gives_labels_of_parts(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return type(dataset) is ConcatDataset and all(map(_gives_labels_of_parts, dataset.datasets))
    return True


def _declared_class_names(dataset: object) -> Iterable[object]:
    """Return a dataset's class names in the order of their indices, or an empty list.

    They come from ``class_to_idx`` or else from ``classes``, as torchvision's datasets have them.
    """
    if getattr(dataset, "target_transform", None) is not None:  # It may renumber the classes.
        return []

    index_of_class = getattr(dataset, "class_to_idx", None) or {}
    if index_of_class and all(_is_class_index(index) for index in index_of_class.values()):
        # Of several names for one index, the first is kept.
        name_of_index = {index: name for name, index in reversed(index_of_class.items())}
        n_classes = max(name_of_index) + 1
        return [name_of_index.get(index, f"(class {index})") for index in range(n_classes)]
    return getattr(dataset, "classes", [])


def _is_class_index(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < _MAX_CLASS_INDEX
