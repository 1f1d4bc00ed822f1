"""What is watched of a row: a table's own columns, or fixed projections of its embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import numpy as np

from ckb_lightning.core.privacy import shared_quantiles
from ckb_lightning.core.schema import Schema, positional_names
from ckb_lightning.readers.domain import Domain

#: The levels of the quantiles. The least and the greatest value would each be one row's.
LEVELS = (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.98)
#: An array of up to so many numbers a row is watched like a table.
_MOST_UNNAMED = 100
_PROJECTIONS = 32


@dataclass
class Column:
    """One number of each row, and the events on it that are counted.

    Attributes:
        name: A table's column, or a phrase for another ``role``.
        role: Where the number comes from.
        categories: How many codes it has. With 0, it is a quantity.
        edges: For a quantity, the events are "at most this". A date has only the earliest, as it
            always moves on.
        importance: How far predictions change when it is shuffled, as a share of all columns'.
    """

    name: str
    role: Literal["input", "projection", "prediction"]
    categories: int = 0
    edges: list[float] = field(default_factory=list)
    importance: float = 0.0

    @property
    def size(self) -> int:
        return (self.categories or len(self.edges)) + 1

    def events(self, values: np.ndarray) -> np.ndarray:
        """(n, size). The last is a gap, and before it comes a category that the source lacks."""
        cells = values[:, None]
        found = cells == np.arange(self.categories) if self.categories else cells <= self.edges
        return np.hstack([found, np.isnan(cells)])


def columns_of(schema: Schema, samples: Sequence[np.ndarray]) -> list[Column]:
    """For what ``watched`` gives. The edges are the quantiles of each of the ``samples``."""
    columns = [
        Column(x.name, "input", len(x.categories) + 1 if x.categories else 0)
        for x in schema.fields
        if x.kind != "text"
    ]
    columns += [Column(name, "input") for name in positional_names(_unnamed(schema))]
    columns += [Column(f"axis {n}", "projection") for n in range(_projections(schema))]
    classes = len(schema.outputs) * (schema.task.is_classification)
    columns.append(Column("prediction", "prediction", classes))
    dates = {x.name for x in schema.fields if x.kind == "date"}
    for place, column in enumerate(columns):
        if not column.categories:
            edges = sorted(
                {edge for x in samples for edge in shared_quantiles(x[:, place], LEVELS)}
            )
            column.edges = edges[:1] if column.role == "input" and column.name in dates else edges
    return columns


def spans(schema: Schema) -> list[slice]:
    """Where each input column lies among the numbers that the network takes, from their end."""
    widths = [len(x.columns) for x in schema.fields if x.kind != "text"] + [1] * _unnamed(schema)
    ends = np.cumsum([0, *widths]) - sum(widths)
    return [slice(start, start + width or None) for start, width in zip(ends, widths, strict=False)]


def inputs(schema: Schema, domain: Domain, rows: np.ndarray) -> np.ndarray:
    """Each input column's number or category's code, with NaN for a gap."""
    if not schema.fields:
        return _array_inputs(schema, domain, rows)
    fields = [x for x in schema.fields if x.kind != "text"]
    found, numbers = np.empty((len(rows), len(fields)), order="F"), domain.rows.numbers()[rows]
    for place, (own, span) in enumerate(zip(fields, spans(schema), strict=True)):
        block, gaps = numbers[:, span], np.zeros(len(rows), bool)
        if own.kind == "category":
            found[:, place] = np.where(block.any(1), block.argmax(1), block.shape[1])
            gaps |= "" in own.categories and block[:, own.categories.index("")] > 0
        else:
            # Whether a file's numbers stay in float64 depends on its other columns.
            found[:, place] = block[:, 0].astype(np.float32).astype(float) + own.offset
            gaps |= own.flagged and block[:, -1] > 0
        gaps |= own.name in domain.gaps and domain.gaps[own.name][rows]
        found[gaps, place] = np.nan
    return found


def _array_inputs(schema: Schema, domain: Domain, rows: np.ndarray) -> np.ndarray:
    if not _unnamed(schema):
        return np.empty((len(rows), 0))
    values = domain.rows.take(rows).numpy()
    for place, name in enumerate(positional_names(values.shape[1])):
        if name in domain.gaps:
            values[domain.gaps[name][rows], place] = np.nan
    return values


def watched(
    schema: Schema, domain: Domain, rows: np.ndarray, embeddings: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """A number for each row and ``Column``: the inputs, the projections, and the prediction."""
    own = embeddings[:, : embeddings.shape[1] - len(schema.columns)]
    predicted = scores.argmax(1) if schema.task.is_classification else scores[:, 0]
    projected = own @ _axes(own.shape[1], _projections(schema))
    return np.column_stack([inputs(schema, domain, rows), projected, predicted])


def _unnamed(schema: Schema) -> int:
    narrow = not schema.fields and schema.kind == "vectors" and schema.shape[0] <= _MOST_UNNAMED
    return schema.shape[0] if narrow else 0


def _projections(schema: Schema) -> int:
    return 0 if schema.columns and schema.kind != "texts" else _PROJECTIONS


@cache
def _axes(width: int, count: int) -> np.ndarray:
    """They are random, as axes that were fitted would make every later row look different."""
    return np.random.RandomState(0).standard_normal((width, count)).astype(np.float32)
