"""The form of a model's inputs and outputs, as plain data.

A ``Schema`` is learnt once, from the source. It is stored in the checkpoint under the names of its
fields, and all later data is read by it.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Protocol

from torch import Tensor

from ckb_lightning.core.tasks import Task, task_named

InputKind = Literal["images", "vectors", "tensors", "signals", "texts"]

#: The bytes of a text that are kept, which is far more than an encoder reads.
TEXT_BYTES = 8192
#: Of two classes, one with under this fraction of the source is by default the positive one.
_RARE_CLASS_SHARE = 0.4
#: The name under which checkpoints store ``Schema.log_scales``.
_STORED_LOG_SCALES = "knees"


@dataclass
class Field:
    """How one column of a table becomes numbers. ``docs/data.md`` gives the rules.

    Attributes:
        name: The column's header.
        kind: What its cells hold.
        fill: The number that stands in for a missing number or date. It is near the source's
            median.
        flagged: Whether a further encoded column says that the cell was missing.
        offset: A number that is subtracted first, if the column's values are so large that float32
            would lose their differences.
        categories: The categories that get a one-hot column. They are in lower case, unless case
            tells some apart. "" is a missing cell.
        parts: The numbers that a date is encoded as, such as its weekday.
        dayfirst: Whether the source has the day first, in dates such as 1/2/24. It is None if the
            source's dates read the same either way.
        unit: For numbers, the sign that the source writes beside them, such as "%", with which 50%
            is read as 0.5. For dates, the source's time zone, where "UTC" converts any offsets. It
            is "" if the source has no sign or zone. With None, signs and zones are ignored.
        first_year: The earliest year that two digits can stand for. With None, it is 50 years ago.
        reach: A date's count of days is cut off at this distance from ``offset``, as a network
            would otherwise follow a trend for ever. With None it is not cut off.
        pooled_share: The fraction of the source's rows whose category is too rare to be listed.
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
        names = []
        if self.kind == "number":
            names.append(self.name)
        names += [f"{self.name}={category}" for category in self.categories]
        names += [f"{self.name} {part}" for part in self.parts]
        if self.flagged:
            names.append(f"{self.name} missing")
        return names

    @property
    def lacks_categories(self) -> bool:
        """Whether the column is categorical, but lists no category other than the blank."""
        # The blank is "", which ``any`` takes for false.
        return self.kind == "category" and not any(self.categories)

    @property
    def changes_cells(self) -> bool:
        """Whether the column's cells differ from the numbers that the network takes."""
        return self.kind in ("category", "date") or self.flagged or bool(self.offset)


@dataclass
class Schema:
    """What a model takes and gives.

    Attributes:
        task: Whether it predicts classes or values.
        kind: What an input is. ``"images"`` are floats in [0, 1]. ``"vectors"`` are the numbers as
            they stand in the file. ``"signals"`` are (channels, time). ``"texts"`` are UTF-8 bytes,
            followed by the float32 bytes of any ``columns``. ``"tensors"`` are whatever a user's
            own dataset yields.
        shape: One input's shape. It is empty if a sample has several inputs.
        outputs: The names of the classes, or of the predicted values.

        columns: The names of a table's encoded columns, in the order that the network takes them.
        fields: How each of a table's own columns is encoded.
        unused: The source's columns that were dropped.
        reading: The options that the source was read with, such as its delimiter, by their names in
            ``ReadOptions``. They hold for later data too.
        fills: For vectors that do not come from a table, what stands in for a gap in each column.
        pixel_range: Three values for images of over 8 bits: black, white, and a level that a later
            image's brightest pixels must reach, or it is refused as being on another scale. It is
            empty if the fit had no such images. With None, each image goes by its format.

        gap_rules: For each column, ``[low code, high code, fill, is flag]``. The usual codes, such
            as -9999, are gaps from the low code down and from the high code up, and get the fill.
            A *flag* is the column that marks the gaps of the one before it. The list may be empty.
        log_scales: For each column with a long tail, the size from which it is read as a logarithm,
            and 0 for the others. It is empty if there is no such column.
        mean: Each column's or channel's mean in the source, after any logarithm.
        std: Each column's or channel's standard deviation in the source, after any logarithm.
        own_units: Whether the columns have different units, and are each standardised.
        scale: The typical deviation of vectors that are not standardised, if it is far from 1.
            With no backbone, the network divides them by it.
        ignored: The indices of the columns that the network reads as 0. Such a column has one value
            in all but a few source rows, and its stored mean and deviation would give those rows'
            cells away. Or it is a classifier's date or counter, and the target lies outside it.

        label_mean: In regression, each label's mean in the source.
        label_std: In regression, each label's standard deviation in the source.
        label_median: In regression, about each label's median in the source. It is empty in a
            model of an earlier release.
        counts: The number of source rows in each class, where a weighted row counts as its copies.
            It is empty in regression, or if not known.
        first_label: A file of vectors may hold a list ``classes`` of names, and labels that are
            numbers. This is the number of the first name, 0 or 1. It is None if the source has no
            such labels.
        folders: If the source is a list of images, the class that it gives to each folder's images.
        added: The classes that the first source lacks, and that came from a later source or from
            the user's ``target_labels``. In ``outputs`` they follow the first source's classes.
        unknown: The name of the output for rows that fit no class, if there is one.
    """

    task: Task
    kind: InputKind
    shape: list[int]
    outputs: list[str]

    # How a file becomes numbers.
    columns: list[str] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    reading: dict[str, Any] = field(default_factory=dict)
    fills: list[float] = field(default_factory=list)
    pixel_range: list[float] | None = None

    # How the network scales those numbers.
    gap_rules: list[list[float]] = field(default_factory=list)
    log_scales: list[float] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    own_units: bool = False
    scale: float = 1.0
    ignored: list[int] = field(default_factory=list)

    # The labels.
    label_mean: list[float] = field(default_factory=list)
    label_std: list[float] = field(default_factory=list)
    label_median: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    first_label: int | None = None
    folders: dict[str, str] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    unknown: str | None = None

    @property
    def non_source_outputs(self) -> list[int]:
        """The indices in ``outputs`` of the ``added`` classes, and of the ``unknown`` one."""
        names = [*self.added, self.unknown]
        return [index for index, name in enumerate(self.outputs) if name in names]

    @property
    def unknown_index(self) -> int | None:
        """The index of the output for rows that fit no class, if there is one."""
        if not self.unknown:
            return None
        return self.outputs.index(self.unknown)

    @property
    def default_positive(self) -> int | None:
        """The index of the positive class: the first if it is rare, and otherwise the second.

        It is None unless there are exactly two classes. With no ``counts``, neither is rare.
        """
        if not self.task.is_classification or len(self.outputs) != 2:
            return None
        counts = self.counts or [0, 0]
        if counts[0] < _RARE_CLASS_SHARE * sum(counts):
            return 0
        return 1

    @property
    def is_encoded(self) -> bool:
        """Whether any of a table's cells differ from the numbers that the network takes."""
        return any(column.changes_cells for column in self.fields)

    @property
    def without_classes(self) -> "Schema":
        """A copy with no outputs. If two schemas' copies are equal, they read inputs alike."""
        return replace(self, outputs=[], counts=[], added=[], unknown=None)

    def extended(self, added: list[str], unknown: bool) -> "Schema":
        """Return a copy with further classes.

        Args:
            added: The names of the classes to add. They come last, after any new "unknown".
            unknown: Whether to add an output for rows that fit no class, if there is none yet.
        """
        unknown_name = self.unknown
        new_outputs = list(added)
        if unknown and unknown_name is None:
            unknown_name = _free_name_for_unknown(self.outputs + added)
            new_outputs.insert(0, unknown_name)

        counts = self.counts
        if counts:
            counts = counts + [0] * len(new_outputs)
        return replace(
            self,
            outputs=self.outputs + new_outputs,
            counts=counts,
            added=self.added + added,
            unknown=unknown_name,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the schema as the plain data that a checkpoint holds."""
        stored = asdict(self)
        stored["task"] = self.task.name
        stored[_STORED_LOG_SCALES] = stored.pop("log_scales")
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        """Undo ``to_dict``."""
        arguments = dict(stored)
        arguments["task"] = task_named(stored["task"])
        arguments["fields"] = [Field(**entry) for entry in stored.get("fields", [])]
        arguments["log_scales"] = arguments.pop(_STORED_LOG_SCALES, [])
        return cls(**arguments)


def _free_name_for_unknown(class_names: list[str]) -> str:
    """Return "unknown", or a longer name if one of the user's classes is called that."""
    taken = {name.casefold() for name in class_names}
    name = "unknown"
    while name in taken:
        name += " (no source class)"
    return name


class Embedder(Protocol):
    """Turns images, texts or signals into vectors, in a way that never changes.

    A frozen backbone is one. The package ``data`` needs only this much of it, to embed each input
    once.
    """

    def identity(self, shape: list[int]) -> tuple[dict[str, Tensor], str]:
        """Return its weights, and a description of how it prepares inputs of this shape.

        Together they name the cache of its vectors.
        """

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return a batch's vectors, its *embeddings*, (rows, width)."""


def positional_names(width: int) -> list[str]:
    """Return the names that the columns of an array go by."""
    return [f"column {index}" for index in range(width)]
