"""One domain's data in the form that every reader produces."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor


class Rows(ABC):
    """Inputs that are fetched a batch at a time."""

    kind: Literal["images", "vectors", "tensors"]
    shape: list[int]
    #: Whether fetching is so cheap that worker processes would only slow it down.
    in_memory = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: np.ndarray) -> Tensor:
        """The rows at one or more indices, stacked."""


class ArrayRows(Rows):
    """Vectors (n, d), or images as bytes (n, channels, height, width).

    If only some rows are ``readable``, the others come as NaN.
    """

    in_memory = True

    def __init__(self, array: np.ndarray, readable: Sequence[int] | None = None) -> None:
        self.array = array
        self.gaps = None
        if readable is not None and len(readable) < len(array):
            self.gaps = ~np.isin(np.arange(len(array)), readable)
        self.kind = "images" if array.ndim == 4 else "vectors"
        self.shape = list(array.shape[1:])

    def __len__(self) -> int:
        return len(self.array)

    def take(self, indices: np.ndarray) -> Tensor:
        # NumPy is slow at widening half precision, and torch lacks some of the other types.
        quick = self.array.dtype in (np.float16, np.uint8)
        chosen = np.ascontiguousarray(self.array[indices], dtype=None if quick else np.float32)
        rows = torch.from_numpy(chosen).float()
        if self.gaps is not None:
            rows[self.gaps[indices]] = torch.nan
        return rows.div_(255) if self.kind == "images" else rows


@dataclass
class Domain:
    """Inputs, with whatever labels came with them.

    Attributes:
        name: How messages refer to it, usually its path.
        rows: The inputs.
        items: Each row's name in a predictions file. By default, its number.
        labels: Class names as an object array (n,) with None for unlabelled rows, or in
            regression floats (n, k) with NaN for them.
        classes: The class names, where the input gives them an order.
        label_names: The names of a table's label columns.
        columns: The names of a table's feature columns.
        labels_are_folders: Whether the labels are only a guess from subfolder names.
    """

    name: str
    rows: Rows
    items: Sequence[str] | None = None
    labels: np.ndarray | None = None
    classes: list[str] = field(default_factory=list)
    label_names: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    labels_are_folders: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def item(self, index: int) -> str:
        return str(index) if self.items is None else self.items[index]


@dataclass
class ReadOptions:
    """How to read a path. ``PairedDataModule`` documents the settings.

    ``columns`` and ``width`` are those that the model takes, once they are known.
    """

    is_source: bool = True
    regression: bool = False
    image_shape: Sequence[int] = (3, 224, 224)
    image_root: str | None = None
    label_columns: Sequence[str] = ()
    exclude_columns: Sequence[str] = ()
    decimal: Literal[".", ","] | None = None
    columns: Sequence[str] = ()
    width: int | None = None
