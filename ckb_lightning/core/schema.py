"""The form of a model's inputs and outputs. It is learnt once, from the source."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Protocol

from torch import Tensor

from ckb_lightning.core.tasks import Task, task_named

Kind = Literal["images", "vectors", "tensors", "signals", "texts"]
#: The bytes of a text that are kept, which is far more than an encoder reads.
TEXT_BYTES = 8192


@dataclass
class Field:
    """How one column of a table becomes numbers. ``docs/data.md`` gives the rules.

    Attributes:
        fill: About the source's median. It stands in for a missing number or date.
        flagged: Whether a further column says that it was missing.
        offset: It is subtracted first, where float32 would lose the column's changes.
        categories: In lower case, unless case tells some apart. "" is a missing cell.
        pooled_share: The share of the source's rows whose category is too rare to be listed.
        parts: A date's columns, from ``readers.dates.PARTS``.
        dayfirst: The source's order for dates such as 1/2/24.
        unit: The sign beside the source's numbers, the zone of its dates, or "" for none. 50% is
            then 0.5, and "UTC" converts offsets. With None, signs and zones are ignored.
        first_year: The earliest that a year of two digits can be. With None, 50 years ago.
        reach: A date's days stop so far from the offset. A network would follow them for ever.
    """

    name: str
    kind: Literal["number", "category", "date", "text"]
    fill: float = 0.0
    flagged: bool = False
    offset: float = 0.0
    categories: list[str] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    dayfirst: bool | None = None
    unit: str | None = None
    first_year: int | None = None
    reach: float | None = None
    pooled_share: float = 0.0

    @property
    def columns(self) -> list[str]:
        """The names of the encoded columns, in order."""
        names = [self.name] if self.kind == "number" else []
        names += [f"{self.name}={category}" for category in self.categories]
        names += [f"{self.name} {part}" for part in self.parts]
        return [*names, f"{self.name} missing"] if self.flagged else names


@dataclass
class Schema:
    """What a model takes and gives, as plain data. It comes from the source, and is saved.

    Attributes:
        task: Classification or regression.
        kind: ``"images"`` are floats in [0, 1]. ``"vectors"`` are the numbers as they stand in
            the file. ``"signals"`` are (channels, time), and ``"texts"`` are UTF-8 bytes,
            followed by the float32 bytes of any ``columns``.
            ``"tensors"`` are whatever a user's own dataset yields.
        shape: One input's shape. It is empty if a sample has several inputs.
        outputs: The class names, or the names of the predicted values.
        columns: A table's encoded columns, in the order that the network takes them.
        mean: Each column's or channel's mean in the source. The network standardises with it.
        std: Each column's standard deviation in the source.
        knees: If there are skewed columns, ``robust.log_scales``. The two above are after them.
        own_units: Whether vectors are standardised column by column.
        ignored: The places of the columns that the network reads as 0.
        fills: For vectors that are no table, what stands in for a gap in each column.
        reading: The ``ReadOptions`` that the source was read with, and that hold for later data.
        label_mean: In regression, each label's mean in the source.
        label_std: In regression, each label's standard deviation in the source.
        scale: The typical deviation of vectors that are not standardised, if it is far from 1.
            With no backbone, the network divides them by it.
        fields: How a table's own columns are encoded.
        unused: The source's columns that were dropped.
        counts: The source's rows in each class.
        first_label: Whether a feature file's labels count its ``classes`` from 0 or from 1.
        folders: The class that the source's list gives the images of each folder.
        added: The classes that ``target_labels`` or a later source gave. They follow the first's.
        unknown: The name of the output for rows that fit no class, if there is one.
        pixel_range: The values that are black and white in images of over 8 bits, and a third
            that a plausible image reaches. It is empty if the fit had no such images. With None,
            each image goes by its format.
    """

    task: Task
    kind: Kind
    shape: list[int]
    outputs: list[str]
    columns: list[str] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    label_mean: list[float] = field(default_factory=list)
    label_std: list[float] = field(default_factory=list)
    scale: float = 1.0
    fields: list[Field] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    first_label: int | None = None
    folders: dict[str, str] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    unknown: str | None = None
    knees: list[float] = field(default_factory=list)
    pixel_range: list[float] | None = None
    own_units: bool = False
    ignored: list[int] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)
    reading: dict[str, Any] = field(default_factory=dict)

    @property
    def foreign(self) -> list[int]:
        """The outputs that are no class of the source."""
        return [n for n, name in enumerate(self.outputs) if name in (*self.added, self.unknown)]

    @property
    def unknown_index(self) -> int | None:
        return self.outputs.index(self.unknown) if self.unknown else None

    @property
    def positive(self) -> int | None:
        """Of two classes, the one to find: one with under 40% of the source, or else the second."""
        counts, binary = self.counts or [0, 0], len(self.outputs) == 2
        return (
            int(counts[0] >= 0.4 * sum(counts)) if binary and self.task.is_classification else None
        )

    @property
    def is_encoded(self) -> bool:
        """Whether a table's cells differ from the numbers that the network takes."""
        return any(x.kind in ("category", "date") or x.flagged or x.offset for x in self.fields)

    @property
    def form(self) -> "Schema":
        """Only what decides how files are read."""
        return replace(self, outputs=[], counts=[], added=[], unknown=None)

    def extended(self, added: list[str], unknown: bool) -> "Schema":
        """With further classes, and with ``unknown`` under a name that no class has."""
        last, name = [], "unknown"
        if unknown and self.unknown is None:
            while name in (output.casefold() for output in self.outputs + added):
                name += " (no source class)"
            last = [name]
        return replace(
            self,
            outputs=self.outputs + last + added,
            counts=self.counts and self.counts + [0] * len(last + added),
            added=self.added + added,
            unknown=name if last else self.unknown,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the schema as the plain data that a checkpoint holds."""
        return asdict(self) | {"task": self.task.name}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        """Undo ``to_dict``."""
        task = task_named(stored["task"])
        fields = [Field(**entry) for entry in stored.get("fields", [])]
        arguments: dict[str, Any] = stored | {"task": task, "fields": fields}
        return cls(**arguments)


class Embedder(Protocol):
    """Turns images, texts or signals into vectors, in a way that never changes."""

    def identity(self, shape: list[int]) -> tuple[dict[str, Tensor], str]:
        """The weights and the preprocessing, which name a cache."""

    def __call__(self, inputs: Tensor) -> Tensor: ...


def positional_names(width: int) -> list[str]:
    """Return the names that the columns of an array go by."""
    return [f"column {place}" for place in range(width)]
