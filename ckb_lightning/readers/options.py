"""The settings that say how to read a user's data. Every way in checks and applies them here."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Field, Schema
from ckb_lightning.core.tasks import CLASSIFICATION, Task, task_named

#: The options that a model remembers from its source, and applies to all later data.
REMEMBERED = (
    "label_columns",
    "exclude_columns",
    "id_column",
    "text_column",
    "decimal",
    "missing_values",
    "encoding",
    "delimiter",
    "header",
    "dayfirst",
    "channels_last",
)
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass
class ReadOptions:
    """How to read one domain.

    The first group of fields is the user's, and ``PairedDataModule`` documents it.

    Attributes:
        is_source: Whether every row needs a label.
        side: Which domain to take from a file that holds both.
        task: Whether the labels are classes, or numbers to predict.
        labels_elsewhere: Whether the labels come beside the table, and not in a column of it.
        target_labels_name: The argument that gives labels of target rows, for messages.
        tabular: Whether every column of a table is a value, and never a text or an image's path.
        vectors: Whether the model takes vectors.
        tensors: Whether an array of images passes through as it is.
        raw_arrays: Whether an array reaches the user's own backbone with no encoding.
        finds_bands: Whether image files decide the channels of ``image_shape``.
        image_shape: The (channels, height, width) that images are brought to.
        width: The width of the model's vectors, once it is known.
        steps: The length of the model's signals, once it is known.
        signal_mean: The mean of each of their channels.
        fields: As in the model's ``Schema``, and so are ``fills``, ``unused`` and ``folders``.
        notes: Readers add what they inferred or dropped.
    """

    label_columns: Sequence[str] = ()
    exclude_columns: Sequence[str] = ()
    categorical_columns: Sequence[str] = ()
    id_column: str | None = None
    text_column: str | None = None
    allow_leakage: bool = False
    decimal: Literal[".", ","] | None = None
    missing_values: Sequence[str] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    dayfirst: bool | None = None
    sheet: str | None = None
    first_label: int | None = None
    channels_last: bool | None = None
    image_root: str | None = None

    is_source: bool = True
    side: Literal["source", "target"] | None = None
    task: Task = CLASSIFICATION
    labels_elsewhere: bool = False
    target_labels_name: str = "target_labels"
    tabular: bool = False
    vectors: bool = True
    tensors: bool = False
    raw_arrays: bool = False
    finds_bands: bool = False
    image_shape: Sequence[int] = (3, 224, 224)
    width: int | None = None
    steps: int = 0
    signal_mean: Sequence[float] = ()
    fields: Sequence[Field] = ()
    fills: Sequence[float] = ()
    unused: Sequence[str] = ()
    folders: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.delimiter is not None:
            self.delimiter = _NAMED_DELIMITERS.get(self.delimiter, self.delimiter)
            if len(self.delimiter) > 1:
                raise InputError("delimiter must be one character, or 'tab' or 'space'.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise InputError(
                f"There is no encoding '{self.encoding}'. Give one such as cp1251."
            ) from error

    @classmethod
    def of(cls, settings: Mapping[str, Any], side: Literal["source", "target"]) -> Self:
        """Return one side's options, from the settings of a ``PairedDataModule``."""
        given = {name: value for name, value in settings.items() if value is not None}
        if side == "target":
            for name in ("sheet", "image_root"):
                given[name] = given.get(f"target_{name}", given.get(name))
        given["label_columns"] = given.get("label_column", ())
        given["task"] = task_named(given.get("task"))
        own = {name: value for name, value in given.items() if name in cls.__dataclass_fields__}
        return cls(**own, is_source=side == "source", side=side)

    @property
    def is_learning(self) -> bool:
        """Whether the data decides its own encoding, as no model has one for it yet."""
        return self.width is None and not self.fields

    def remembered(self) -> dict[str, Any]:
        """Return the options that were given and that hold for later data too, as plain data."""
        values = {name: getattr(self, name) for name in REMEMBERED}
        return {name: value for name, value in values.items() if value not in (None, ())}

    def for_model(self, schema: Schema) -> Self:
        """Return the options for reading more data in the form that ``schema`` describes."""
        remembered = schema.reading | self.remembered()
        takes_vectors = len(schema.shape) == 1 and schema.kind != "texts"
        return replace(
            self,
            **remembered,
            is_source=False,
            finds_bands=False,
            task=schema.task,
            image_shape=schema.shape if schema.kind == "images" else self.image_shape,
            width=schema.shape[0] if takes_vectors else None,
            vectors=takes_vectors,
            tensors=schema.kind != "images",
            steps=schema.shape[1] if schema.kind == "signals" else 0,
            signal_mean=schema.mean,
            fields=schema.fields,
            fills=schema.fills,
            unused=schema.unused,
            folders=schema.folders,
            first_label=schema.first_label if self.first_label is None else self.first_label,
        )

    def named_columns(self) -> set[str]:
        """Return the columns that a setting or the model asks for, in folded case."""
        names = [*self.label_columns, *self.categorical_columns, self.id_column, self.text_column]
        names += [known.name for known in self.fields]
        return {name.casefold() for name in names if name}
