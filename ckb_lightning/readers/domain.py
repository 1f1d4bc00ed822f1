"""One domain's data in the form that every reader produces."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, first_line
from ckb_lightning.core.schema import Field, Kind

#: The column of a frame that names its rows. It is no input.
ITEMS = "(item)"


@contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Turn whatever a library raises for a bad file into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged or is not {kind} ({first_line(error)}). Save it again."
        ) from error


class Rows(ABC):
    """Inputs that are fetched a batch at a time."""

    kind: Kind
    shape: list[int]
    #: Whether fetching is so cheap that worker processes would only slow it down.
    in_memory = False
    #: For images of over 8 bits, a ``Schema.pixel_range`` or its first two values.
    limits: Sequence[float] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: np.ndarray) -> Tensor:
        """The rows at one or more indices, stacked."""

    def pixels(self, indices: np.ndarray) -> Tensor | None:
        """The same as bytes, if they are images and all can be read."""
        return None

    def extents(self) -> np.ndarray:
        """The lowest and the highest value of each image that has over 8 bits, as (n, 2)."""
        return np.empty((0, 2))

    def numbers(self) -> np.ndarray:
        """All of a table's encoded columns. Other data has none."""
        return np.empty((len(self), 0))


class ArrayRows(Rows):
    """Vectors (n, d), signals (n, channels, time), or images as bytes (n, channels, height, width).

    If only some rows are ``readable``, the others come as NaN.
    """

    in_memory = True

    def __init__(self, array: np.ndarray, readable: Sequence[int] | None = None) -> None:
        self.array = array
        self.gaps = None
        if readable is not None and len(readable) < len(array):
            self.gaps = ~np.isin(np.arange(len(array)), readable)
        self.kind = "images" if array.ndim == 4 else "signals" if array.ndim == 3 else "vectors"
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

    def numbers(self) -> np.ndarray:
        return self.array

    def pixels(self, indices: np.ndarray) -> Tensor | None:
        whole = self.gaps is None or not self.gaps[indices].any()
        stored = self.kind == "images" and self.array.dtype == np.uint8
        return torch.from_numpy(self.array[indices]).contiguous() if whole and stored else None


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
        columns: The names of a table's encoded columns.
        labels_are_folders: Whether the labels are only a guess from subfolder names.
        fields: As in ``Schema``, and so are ``unused``, ``first_label`` and ``folders``.
        notes: What was inferred or dropped in reading it, each with its flag.
        sources: The names of several sources that it joins, and ``origins`` each row's, by number.
        first_row: For a piece of a file, the number of its first row there.
        cells: A target's table as the file has it, without its labels and excluded columns.
        gaps: Where a target's columns are blank, for those that have any such cell.
    """

    name: str
    rows: Rows
    items: Sequence[str] | None = None
    labels: np.ndarray | None = None
    classes: list[str] = field(default_factory=list)
    label_names: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    labels_are_folders: bool = False
    fields: list[Field] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    first_label: int | None = None
    folders: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    origins: np.ndarray | None = None
    first_row: int = 0
    cells: pd.DataFrame | None = None
    gaps: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def item(self, index: int) -> str:
        return str(self.first_row + index) if self.items is None else self.items[index]
