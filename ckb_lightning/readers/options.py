"""The settings that say how to read a user's data, which every reader takes as a ``ReadOptions``.

A model's labelled *source* is read first, by the user's settings alone, and decides how its columns
are encoded. Any later data, such as the *target* to adapt to, must come out in the same form, so it
is read by options that ``for_model`` has completed from the model's ``Schema``, the stored record
of what it takes and gives. A *feature file* holds arrays, as a ``.npz`` file does. A *backbone* is
the part of a network that turns an input into a vector.
"""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from ckb_lightning.core.defaults import DEFAULT_IMAGE_SIZE
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Field, Schema
from ckb_lightning.core.tasks import CLASSIFICATION, Task, task_named

#: The options that a model remembers from its source, and applies to all later data.
_REMEMBERED_OPTIONS = (
    "label_columns",
    "exclude_columns",
    "numeric_columns",
    "id_column",
    "group_column",
    "weight_column",
    "series_column",
    "time_column",
    "text_column",
    "decimal",
    "missing_values",
    "encoding",
    "delimiter",
    "header",
    "dayfirst",
    "channels_last",
)
#: The options for which a target may have a value of its own, in a setting with the prefix
#: "target_". Without that setting it shares the source's value.
_TARGET_OVERRIDES = ("sheet", "image_root")
#: The words that a user may write for a delimiter that is hard to type.
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass
class ReadOptions:
    """How to read one domain, which is a source or a target.

    The attributes up to ``image_root`` are the user's settings, and most of them are inferred from
    the data if they are None. The rest are set by the package. Those from ``width`` to ``folders``
    come from a model, and are None, 0 or empty until ``for_model`` fills in those that apply.

    Attributes:
        label_columns: The names of a table's label columns, or their positions, such as "-1".
        exclude_columns: The columns to drop.
        categorical_columns: The columns that hold categories, even if they look like numbers.
        numeric_columns: The columns that hold measurements, even if they look like ids.
        id_column: The column that names the rows, and is no input.
        group_column: The column that says which rows belong together, and is no input.
        weight_column: The column that says how much each source row counts, and is no input.
        series_column: In a long table of signals, the column that names each row's recording.
        time_column: In a long table of signals, the column of each row's time.
        text_column: The column of free text to learn from.
        allow_leakage: Whether to accept a column that gives the label away.
        decimal: The mark before a number's fraction.
        missing_values: The words and numbers that stand for a missing value, such as "-999".
            With None, they are the usual ones, such as "NA". With an empty list, only a blank is.
        encoding: The character set of a text file that is not UTF-8 or UTF-16.
        delimiter: The character between cells, or "tab" or "space".
        header: Whether a table has a row that names its columns.
        dayfirst: Whether 1/2/24 is 1 February, and not 2 January.
        sheet: The name of the sheet to read from a workbook. With None, it is the first visible.
        first_label: Whether a feature file's labels number its classes from 0 or from 1.
        channels_last: Whether signals are (rows, time, channels), and not (rows, channels, time).
        image_root: The folder in which to look for the images that a list or a table names.
        is_source: Whether the data is read as a source, in which every row needs a label.
        side: Which domain this is. Messages name it, and it selects the arrays of a feature file
            that holds both domains. It differs from ``is_source`` in a quick look at a source,
            which needs no labels. With None, those two uses go by ``is_source``.
        part: Whether to read only the rows of a table that have a label, or only the others. With
            None, all rows are read.
        filter_column: The column by which only some rows of a target's table are read.
        filter_values: The values or periods of that column whose rows are read.
        task: Whether the labels are classes, or numbers to predict.
        labels_elsewhere: Whether the labels come beside the table, and not in a column of it.
        target_labels_name: What messages call the argument that gives the true labels of a few
            target rows to train on. The estimators call it "y_target".
        tabular: Whether no column of a table is read as free text or as images' paths. The
            estimators set it.
        vectors: Whether the model takes vectors, so that a signal of one channel is read as one.
        tensors: Whether the model takes vectors, signals or any other tensors, and not images that
            the package resizes. An array of uint8 is then passed on as it is, even if it looks like
            images. The exception is a feature file's array of four axes, which is still resized.
        raw_arrays: Whether the user's own backbone takes an array's numbers just as they are.
        finds_bands: Whether the number of bands (channels) in the image files replaces the first
            entry of ``image_shape``, as it does for a new model.
        image_shape: The (channels, height, width) that images are brought to.
        width: The length of the model's input vectors. It is None if the model takes no vectors.
        steps: The length of the model's signals. It is 0 if the model takes no signals.
        signal_mean: The mean of each channel of the source's signals, which fills a lost channel.
        channel_names: The columns that are the model's channels, if its source was a long table.
        time_step: The time between two steps of that source's signals.
        one_table_sheet: If a fit of the model took its target from its source's table, the sheet
            that the user named for it, or "" for none. Otherwise it is None.
        fields: How each column of the source's table becomes numbers.
        fills: For vectors that are no table, what stands in for a missing cell in each column.
        unused: The source's columns that were dropped, which later data may have without a warning.
        folders: The class of each folder, if the source is a list of image paths and labels. A
            later list that numbers its classes differently is relabelled by its images' folders.
        notes: The lines to which readers add what they inferred or dropped, for the user to check.
            A copy by ``dataclasses.replace`` shares this list, so its notes reach the caller too.

    Raises:
        InputError: If the delimiter is not one character, or the encoding does not exist.
    """

    label_columns: Sequence[str] = ()
    exclude_columns: Sequence[str] = ()
    categorical_columns: Sequence[str] = ()
    numeric_columns: Sequence[str] = ()
    id_column: str | None = None
    group_column: str | None = None
    weight_column: str | None = None
    series_column: str | None = None
    time_column: str | None = None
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
    part: Literal["labelled", "unlabelled"] | None = None
    filter_column: str | None = None
    filter_values: Sequence[str] = ()
    task: Task = CLASSIFICATION
    labels_elsewhere: bool = False
    target_labels_name: str = "target_labels"
    tabular: bool = False
    vectors: bool = True
    tensors: bool = False
    raw_arrays: bool = False
    finds_bands: bool = False
    image_shape: Sequence[int] = (3, DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE)
    width: int | None = None
    steps: int = 0
    signal_mean: Sequence[float] = ()
    channel_names: Sequence[str] = ()
    time_step: float | None = None
    one_table_sheet: str | None = None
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
    def from_settings(cls, settings: Mapping[str, Any], side: Literal["source", "target"]) -> Self:
        """Build the options of the source or the target from the user's data settings.

        Args:
            settings: The arguments of a ``PairedDataModule``, by name. Those that are None, or
                that are not about reading, are ignored.
            side: The domain that is to be read.

        Example:
            >>> settings = {"sheet": "2023", "target_sheet": "2024"}
            >>> ReadOptions.from_settings(settings, "target").sheet
            '2024'
        """
        values = {name: value for name, value in settings.items() if value is not None}
        if side == "target":
            for name in _TARGET_OVERRIDES:
                values[name] = values.get(f"target_{name}", values.get(name))
        else:
            values.pop("filter_column", None)
        # The setting's name is singular, but the data module has made its value a list.
        values["label_columns"] = values.get("label_column", ())
        values["task"] = task_named(values.get("task"))  # None gives classification.

        option_names = cls.__dataclass_fields__
        arguments = {name: value for name, value in values.items() if name in option_names}
        return cls(**arguments, is_source=side == "source", side=side)

    @property
    def learns_encoding(self) -> bool:
        """Whether no model supplies a width or an encoding of columns, so that the data decides."""
        return self.width is None and not self.fields

    @property
    def is_long_table(self) -> bool:
        """Whether a table is read as signals, with a row for each time of each recording."""
        return bool(self.series_column or self.time_column)

    def remembered_settings(self) -> dict[str, Any]:
        """Return the settings that the user gave and that a model stores for later data."""
        values = {name: getattr(self, name) for name in _REMEMBERED_OPTIONS}
        # None and () are the defaults. An empty list is kept, as ``missing_values=[]`` is a choice.
        return {name: value for name, value in values.items() if value not in (None, ())}

    def for_model(self, schema: Schema) -> Self:
        """Return a copy that reads more data in the form that a model takes.

        The copy is not ``is_source``. A caller that reads another source has to set that again.

        Args:
            schema: What the model learnt from its source. The settings that it remembers apply
                wherever these options leave them unset.
        """
        # ``schema.reading`` holds the ``remembered_settings`` that the source was read with. Where
        # both have a setting, that of these options wins.
        remembered = schema.reading | self.remembered_settings()

        image_shape = self.image_shape
        if schema.kind == "images":
            image_shape = schema.shape

        # A text has one axis too, as it travels as a row of bytes.
        takes_vectors = len(schema.shape) == 1 and schema.kind != "texts"
        width = None
        if takes_vectors:
            width = schema.shape[0]

        steps = 0
        if schema.kind == "signals":
            steps = schema.shape[1]

        first_label = self.first_label
        if first_label is None:
            first_label = schema.first_label

        return replace(
            self,
            **remembered,
            is_source=False,
            finds_bands=False,
            task=schema.task,
            image_shape=image_shape,
            width=width,
            vectors=takes_vectors,
            tensors=schema.kind != "images",
            steps=steps,
            signal_mean=schema.mean,
            fields=schema.fields,
            fills=schema.fills,
            unused=schema.unused,
            folders=schema.folders,
            first_label=first_label,
        )

    def named_columns(self) -> set[str]:
        """Return the case-folded names of the columns that a setting or the model asks for."""
        names = [*self.label_columns, *self.categorical_columns, self.id_column, self.text_column]
        names += [self.group_column, self.weight_column, self.series_column, self.time_column]
        names += self.numeric_columns
        names += [source_field.name for source_field in self.fields]
        return {name.casefold() for name in names if name}
