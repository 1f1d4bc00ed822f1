"""The form in which every reader returns its data: a ``Domain``, whose inputs are ``Rows``.

A *domain* is one data set, such as the labelled source or the target to adapt to. A *row* is one
sample of it, whether that is a line of a table, an image, a signal or a text. An *item* is the name
that a row has in messages and in the predictions file. The *encoded columns* of a table are the
numbers that its own columns become, such as one column of 0 and 1 for each category. A *feature
file* holds arrays, as a ``.npz`` file does, and a *list* is a text file of images' paths.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.core.schema import Field, InputKind
from ckb_lightning.core.tasks import task_of_raw_labels

#: The column in which the table readers keep the names of a DataFrame's rows. It is not an input.
ITEM_COLUMN = "(item)"
#: The value of a white pixel in an image of 8 bits.
WHITE = 255


@dataclass
class Domain:
    """One data set: its inputs, with whatever labels and names came with them.

    Attributes:
        name: How messages refer to the data set. It is usually the path.
        rows: The inputs.
        items: Each row's name in a predictions file. With None, rows go by their numbers.
        labels: In classification, class names as an object array (rows,), with None for an
            unlabelled row. In regression, floats (rows, outputs), with NaN for one. It is None if
            the data came with no labels at all. In a target these are its own labels, which only
            score the model. Labels that the user gives for training on the target, by the setting
            ``target_labels``, are never held here.
        classes: The class names in order, if the data gives them an order. Otherwise it is empty.
        label_names: The names of a table's label columns.
        columns: The names of a table's encoded columns.
        labels_are_folders: Whether the data is a folder of images, so that any labels are only a
            guess from the names of its subfolders.
        fields: For each input column of a table, how it becomes numbers.
        unused: The names of the table's columns that were found unusable or are ids. Later data may
            have them without a warning.
        running_numbers: The cells, (rows,), of each unused column of a new source that was taken
            for an id by its values alone.
        first_label: 0 or 1, the label of the first class, if a feature file's labels index its
            class names. Otherwise it is None.
        folders: For a list of images with one folder for each class, the class of each folder. A
            later list that numbers its classes differently is matched by these.
        notes: Lines for the user on what was inferred or dropped in reading, with any setting that
            changes it.
        source_names: If several sources were joined into this domain, their names.
        source_indices: If several sources were joined, the index of each row's source, as (rows,).
        groups: The name of each row's group, (rows,), if the user said which rows belong together.
        weights: How much each row of a source counts in training, (rows,), if the user said so.
        first_row: If this is one piece of a large file, the number of its first row in the file.
        row_numbers: If this is only a part of a table, such as its unlabelled rows, the number that
            each of its rows has in the whole table, (rows,).
        reading: What was learnt in reading a source and holds for later data, by the names in
            ``ReadOptions``. It is the channels and the step of a long table of signals.
        raw_table: A target's table as the file has it, without its own labels and the excluded
            columns. Reports show its cells. It is None for a source, and for data that is no table.
        spare_columns: The columns of a target's table that the model does not go by, with any that
            were excluded. One of them may show which rows belong together. No file gets them.
        missing_cells: For each column with missing cells, a mask (rows,) of them. It is filled only
            in data that is read for an existing model, such as a target. The inputs have their
            missing cells filled in, so the checks for drift need these masks.
        earlier_fingerprints: If a fit has replaced a trained model's encoding of the columns, each
            row's fingerprint under the earlier one. A file of labels may name its rows by those.
    """

    name: str
    rows: "Rows"
    items: Sequence[str] | None = None
    labels: np.ndarray | None = None
    classes: list[str] = field(default_factory=list)
    label_names: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    labels_are_folders: bool = False
    fields: list[Field] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    running_numbers: dict[str, np.ndarray] = field(default_factory=dict)
    first_label: int | None = None
    folders: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    source_names: list[str] = field(default_factory=list)
    source_indices: np.ndarray | None = None
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    first_row: int = 0
    row_numbers: np.ndarray | None = None
    reading: dict[str, object] = field(default_factory=dict)
    raw_table: pd.DataFrame | None = None
    spare_columns: pd.DataFrame | None = None
    missing_cells: dict[str, np.ndarray] = field(default_factory=dict)
    earlier_fingerprints: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_class_labels(self) -> bool:
        """Whether it has labels, and they are class names (rows,) and not a regression's values."""
        return self.labels is not None and task_of_raw_labels(self.labels).is_classification

    def item_name(self, index: int) -> str:
        """Return the name of the row at ``index``. By default it is its number in the file."""
        if self.items is not None:
            return self.items[index]
        if self.row_numbers is not None:
            return str(self.row_numbers[index])
        return str(self.first_row + index)


class Rows(ABC):
    """A domain's inputs, which are fetched a batch at a time and so need not fit in memory.

    A subclass gives ``kind``, ``shape``, ``__len__`` and ``take``. The other methods apply to some
    kinds of data only, and by default return None or an empty array.
    """

    #: What a row is: "images", "vectors", "signals", "texts", or a user's own "tensors".
    kind: InputKind
    #: The shape of one row, without the axis of the batch.
    shape: list[int]
    #: Whether the rows are held ready in memory. They are then the same at each fetch, and so cheap
    #: to fetch that worker processes would only slow it down.
    in_memory = False
    #: For images of over 8 bits, the values to read as black and as white. A model's range has a
    #: third value. An image is then refused if its highest value is below that one, or if it lies
    #: far outside the range. With None, black and white are guessed for each image by itself.
    #: ``pixel_ranges.apply_pixel_range`` sets it.
    pixel_range: Sequence[float] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: np.ndarray) -> Tensor:
        """Return the rows at one or more indices, as (indices, *shape). Images lie in [0, 1]."""

    def pixels(self, indices: np.ndarray) -> Tensor | None:
        """Return the images at the indices as uint8, which is a quarter of the size of floats.

        It is None if the rows are not stored as such images, or if any of them is unreadable.
        """
        return None

    @property
    def are_vectors(self) -> bool:
        """Whether each input has one axis, as a table's row has. A text's bytes have one too."""
        return len(self.shape) == 1

    def intensity_ranges(self) -> np.ndarray:
        """Return the lowest and the highest value of each image of over 8 bits, as (images, 2).

        The ``pixel_range`` is chosen from these.
        """
        return np.empty((0, 2))

    def encoded_columns(self) -> np.ndarray:
        """Return all of a table's encoded columns, as (rows, columns). The default has none."""
        return np.empty((len(self), 0))


class ArrayRows(Rows):
    """Inputs that are held in one NumPy array, whose number of axes says what they are.

    Args:
        array: Vectors (rows, width), signals (rows, channels, time), or images as bytes
            (rows, channels, height, width).
        readable: For an array of decoded image files, the indices of those that could be read.
            ``take`` gives NaN for the others. By default all are readable.
    """

    in_memory = True

    def __init__(self, array: np.ndarray, readable: Sequence[int] | None = None) -> None:
        self.array = array
        self.shape = list(array.shape[1:])
        if array.ndim == 4:
            self.kind = "images"
        elif array.ndim == 3:
            self.kind = "signals"
        else:
            self.kind = "vectors"

        self._is_unreadable = None
        if readable is not None and len(readable) < len(array):
            self._is_unreadable = ~np.isin(np.arange(len(array)), readable)

    def __len__(self) -> int:
        return len(self.array)

    def take(self, indices: np.ndarray) -> Tensor:
        # NumPy is slow at widening half precision, so torch converts float16 and bytes. NumPy
        # converts the other types, some of which torch lacks.
        if self.array.dtype in (np.float16, np.uint8):
            selected = np.ascontiguousarray(self.array[indices])
        else:
            selected = np.ascontiguousarray(self.array[indices], dtype=np.float32)
        batch = torch.from_numpy(selected).float()

        if self._is_unreadable is not None:
            batch[self._is_unreadable[indices]] = torch.nan
        # Indexing by an array made a copy, so this leaves the stored array as it is.
        if self.kind == "images":
            batch.div_(WHITE)
        return batch

    def pixels(self, indices: np.ndarray) -> Tensor | None:
        if self._is_unreadable is not None and self._is_unreadable[indices].any():
            return None
        if self.kind != "images" or self.array.dtype != np.uint8:
            return None
        # The array may be a view of images that are stored with their channels last.
        return torch.from_numpy(self.array[indices]).contiguous()

    def encoded_columns(self) -> np.ndarray:
        """Return the array itself, not a copy. For signals and images it has over two axes."""
        return self.array


@contextmanager
def refusing_damaged_file(path: object, kind: str) -> Iterator[None]:
    """Turn whatever a library raises for a bad file into an ``InputError`` that names the file.

    Args:
        path: The file that is read within the block.
        kind: What the file should be, such as "a .npz file".
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged or is not {kind} ({first_line(error)}). Save it again."
        ) from error
