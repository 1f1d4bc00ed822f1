"""Which numbers of a row are watched for drift, and which events on them are counted.

Each watched number is a ``Column``. They come in three roles, always in this order:

1. *Inputs* are the columns of a table as its file has them, or those of a narrow array. A column
   of texts comes last among them, and only whether it is blank is counted.
2. *Projections* of the row's embedding on fixed random axes, for anything but a table without text.
3. The model's *prediction*.

An *event* is a yes-or-no question about one such number: is it at most some quantile, is it some
category, or is it missing? Drift shows as a change in how often the events occur. A *quantity* is a
number that is no category's code, and an *embedding* is the output of the model's backbone.

The model's ``Schema`` describes a table twice. Its ``fields`` are the columns as the file has them.
Its ``columns`` are the *encoded* numbers that the network takes, such as one for each category.
Both are empty for other data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import numpy as np

from ckb_lightning.core.privacy import shared_quantiles
from ckb_lightning.core.schema import Field, Schema, positional_names
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.texts import TextRows

#: The quantiles that become a column's edges. The least and the greatest value are left out, as
#: each would give one row's value away to anyone who has the checkpoint.
_QUANTILE_LEVELS = (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.98)
#: An array of up to this many numbers a row is watched column by column, like a table.
_MAX_ARRAY_COLUMNS = 100
#: An embedding is watched along this many random axes.
_N_PROJECTIONS = 32


@dataclass
class Column:
    """One number of each row, and the events on it that are counted.

    Attributes:
        name: The name of a table's column, or else one such as "column 3" or "axis 3".
        role: Where the number comes from.
        categories: How many category codes the number can be, or 0 if it is a quantity. An input's
            last code is for any category that the training data lacked, or had too few rows of.
        edges: A quantity's thresholds, in rising order. Each has the event "at most this". A date
            has only the earliest, as later dates are to be expected and are no drift.
        importance: How far predictions change when the column is shuffled, as a fraction of the
            total over all input columns. It is 0 for the other roles.
    """

    name: str
    role: Literal["input", "projection", "prediction"]
    categories: int = 0
    edges: list[float] = field(default_factory=list)
    importance: float = 0.0

    @property
    def n_events(self) -> int:
        """The number of events: one for each category or edge, and one for a missing value."""
        if self.categories:
            return self.categories + 1
        return len(self.edges) + 1

    def events(self, values: np.ndarray) -> np.ndarray:
        """Return whether each of n values has each event, (n, events). The last is "missing"."""
        cells = values[:, None]
        is_missing = np.isnan(cells)
        if self.categories:
            return np.hstack([cells == np.arange(self.categories), is_missing])
        return np.hstack([cells <= self.edges, is_missing])


def watched_values(
    schema: Schema, domain: Domain, rows: np.ndarray, embeddings: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Return every watched number of some rows: the inputs, the projections and the prediction.

    Args:
        schema: The model's description of its inputs and outputs.
        domain: The data that the rows belong to.
        rows: The rows' indices in the domain, (n,).
        embeddings: The model's embeddings of the rows, (n, width).
        scores: The model's logits or values for the rows, (n, outputs).

    Returns:
        A number for each row and ``Column``, (n, columns). The prediction is the likeliest class,
        or a regression's first value.
    """
    # For a table with a text, ``embeddings`` ends with the table's encoded columns. They are cut
    # off, being watched as inputs. For a table without text there are no axes to project on.
    backbone_width = embeddings.shape[1] - len(schema.columns)
    backbone_embeddings = embeddings[:, :backbone_width]
    axes = _random_axes(backbone_embeddings.shape[1], _n_projections(schema))
    projections = backbone_embeddings @ axes

    predictions = scores.argmax(1) if schema.task.is_classification else scores[:, 0]
    return np.column_stack([input_values(schema, domain, rows), projections, predictions])


def input_values(schema: Schema, domain: Domain, rows: np.ndarray) -> np.ndarray:
    """Return the watched inputs of some rows: a number or a category's code, or NaN if missing.

    Args:
        schema: The model's description of its inputs and outputs.
        domain: The data that the rows belong to.
        rows: The rows' indices in the domain, (n,).

    Returns:
        An array (n, input columns). It has no columns for images, signals or wide vectors.
    """
    if isinstance(domain.rows, TextRows):
        marks = [0 if domain.rows.texts[row].strip() else np.nan for row in rows]
        return np.column_stack([_table_inputs(schema, domain, rows), marks])
    if schema.fields:
        return _table_inputs(schema, domain, rows)
    return _array_inputs(schema, domain, rows)


def build_columns(schema: Schema, samples: Sequence[np.ndarray]) -> list[Column]:
    """Return the ``Column`` for each watched number of a model.

    Args:
        schema: The model's description of its inputs and outputs.
        samples: The watched numbers of some rows of the source and of the target, each
            (n, columns). The quantiles of every sample become edges. ``shared_quantiles`` picks
            them so that none reveals a single row's value, and gives none for very few values.
    """
    columns = _columns_without_edges(schema)
    time_names = _time_names(schema)
    text = _text_column(schema)
    for index, column in enumerate(columns):
        if column.categories or column == text:
            continue
        edges: set[float] = set()
        for sample in samples:
            edges.update(shared_quantiles(sample[:, index], _QUANTILE_LEVELS))
        column.edges = sorted(edges)
        if column.role == "input" and column.name in time_names:
            column.edges = column.edges[:1]
    return columns


def _text_column(schema: Schema) -> Column | None:
    """Return the column that counts a model's blank texts, or None if it takes no texts."""
    if schema.kind != "texts":
        return None
    names = [table_field.name for table_field in schema.fields if table_field.kind == "text"]
    return Column(names[0] if names else "text", role="input")


def input_slices(schema: Schema) -> list[slice]:
    """Return where each input column lies among the numbers that the network takes.

    One column of a table may be encoded as several numbers, as a category is. The slices count
    from the end, as a text may come before those numbers.
    """
    widths = [len(table_field.columns) for table_field in _watched_fields(schema)]
    widths += [1] * _n_array_columns(schema)

    slices = []
    start = -sum(widths)
    for width in widths:
        stop = start + width
        slices.append(slice(start, stop or None))  # A stop of 0 would give an empty slice.
        start = stop
    return slices


def _time_names(schema: Schema) -> set[str]:
    """Return the names of a table's dates, and of any counters that the model ignores."""
    ignored_names = {schema.columns[index] for index in schema.ignored if schema.columns}
    return ignored_names | {entry.name for entry in schema.fields if entry.kind == "date"}


def _columns_without_edges(schema: Schema) -> list[Column]:
    """Return the columns in the order of ``watched_values``."""
    columns = []
    for table_field in _watched_fields(schema):
        column = Column(table_field.name, role="input")
        if table_field.categories:  # The names of its categories. A quantity has none.
            column.categories = len(table_field.categories) + 1  # One more is for any other.
        columns.append(column)
    for name in positional_names(_n_array_columns(schema)):
        columns.append(Column(name, role="input"))
    if text := _text_column(schema):
        columns.append(text)
    for axis in range(_n_projections(schema)):
        columns.append(Column(f"axis {axis}", role="projection"))

    prediction = Column(name="prediction", role="prediction")
    if schema.task.is_classification:
        prediction.categories = len(schema.outputs)
    return [*columns, prediction]


def _table_inputs(schema: Schema, domain: Domain, rows: np.ndarray) -> np.ndarray:
    """Decode the numbers that the network takes into one value for each column of the table."""
    fields = _watched_fields(schema)
    slices = input_slices(schema)
    encoded = domain.rows.encoded_columns()[rows]
    # "F" stores the array column by column, which is how it is filled.
    values = np.empty((len(rows), len(fields)), order="F")
    for index, table_field in enumerate(fields):
        block = encoded[:, slices[index]]
        if table_field.kind == "category":
            values[:, index] = _decode_categories(table_field, block)
        else:
            values[:, index] = _decode_quantities(table_field, block)

        # The reader has filled the gaps in. ``missing_cells`` says where they were, though only in
        # data that was read for an existing model, such as a target.
        if table_field.name in domain.missing_cells:
            is_missing = domain.missing_cells[table_field.name][rows]
            values[is_missing, index] = np.nan
    return values


def _decode_categories(table_field: Field, one_hot: np.ndarray) -> np.ndarray:
    """Return the code of each one-hot row, or NaN for a blank, which is the category "".

    A row of zeros is a category that the field does not list, and gets the code after the last.
    """
    unlisted_code = one_hot.shape[1]
    codes = np.where(one_hot.any(1), one_hot.argmax(1), unlisted_code).astype(float)
    if "" in table_field.categories:
        is_blank = one_hot[:, table_field.categories.index("")] > 0
        codes[is_blank] = np.nan
    return codes


def _decode_quantities(table_field: Field, block: np.ndarray) -> np.ndarray:
    """Return a number, or the first of the numbers that encode a date, from its encoded columns.

    The reader has subtracted the field's ``offset``, which is added back. A ``flagged`` field has a
    last encoded column that marks the missing cells, which become NaN.
    """
    # The reader gives float32 or float64, depending on the file's other columns. Rounding to
    # float32 makes equal cells equal in any file. The offset is then added in float64.
    quantities = block[:, 0].astype(np.float32).astype(float) + table_field.offset
    if table_field.flagged:
        quantities[block[:, -1] > 0] = np.nan
    return quantities


def _array_inputs(schema: Schema, domain: Domain, rows: np.ndarray) -> np.ndarray:
    """Return the rows of a narrow array with its gaps as NaN, and no columns for other data."""
    if not _n_array_columns(schema):
        return np.empty((len(rows), 0))
    values = domain.rows.take(rows).numpy()  # A copy, in which the reader has filled the gaps in.
    for index, name in enumerate(positional_names(values.shape[1])):
        if name in domain.missing_cells:
            is_missing = domain.missing_cells[name][rows]
            values[is_missing, index] = np.nan
    return values


def _watched_fields(schema: Schema) -> list[Field]:
    """Return a table's columns other than text, which is watched through its embedding."""
    return [table_field for table_field in schema.fields if table_field.kind != "text"]


def _n_array_columns(schema: Schema) -> int:
    """Return the width of an array that is narrow enough to watch by column, and otherwise 0."""
    is_array = not schema.fields and schema.kind == "vectors"
    if is_array and schema.shape[0] <= _MAX_ARRAY_COLUMNS:
        return schema.shape[0]
    return 0


def _n_projections(schema: Schema) -> int:
    """Return how many projections are watched. A table without text needs none."""
    if schema.columns and schema.kind != "texts":
        return 0
    return _N_PROJECTIONS


@cache
def _random_axes(width: int, n_axes: int) -> np.ndarray:
    """Return fixed random axes, (width, n_axes).

    If the axes were fitted to a fit's rows, any later rows would seem to differ along them.
    """
    return np.random.RandomState(0).standard_normal((width, n_axes)).astype(np.float32)
