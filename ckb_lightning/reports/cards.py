"""How the HTML pages show one row of data.

A *card* holds what a person needs to recognise a row: a thumbnail, a text, a plot of a signal, or
the cells of a table. The macro ``show`` in ``templates/parts.html`` draws it.
"""

import math
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd
from torch import Tensor

from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.reports.heat_map_files import to_picture
from ckb_lightning.reports.rendering import thumbnail_uri

#: A card shows at most this many columns of a table.
_MAX_TABLE_COLUMNS = 1000
#: A card shows at most this many values of a row that has no column names.
_MAX_UNNAMED_VALUES = 8
#: A card shows at most this many characters of a text or a cell.
_MAX_TEXT_LENGTH = 3000
#: A card plots at most this many channels of a signal.
_MAX_SIGNAL_CHANNELS = 9
#: A card plots at most this many points of each channel of a signal.
_MAX_SIGNAL_POINTS = 150


class Card(TypedDict):
    """One row as a page shows it. The kind of data decides which keys it has.

    A user can label rows in the report page, and the browser keeps each label under a digest of its
    card. If the keys or their order changed, a later report would no longer find those labels.

    Attributes:
        item: The row's name, such as an image's path or a row number.
        cells: The names and the values of a table's columns.
        hidden: How many further columns are not among the ``cells``.
        text: A text, which may be cut short.
        lines: The points of an SVG polyline for each channel of a signal, within a unit square.
        image: The data URI of an image's thumbnail.
        heat: The data URI of the image's heat map, which a page may add.
        note: A caption, which a page may add.
    """

    item: str
    cells: NotRequired[list[tuple[str, str]]]
    hidden: NotRequired[int]
    text: NotRequired[str]
    lines: NotRequired[list[str]]
    image: NotRequired[str]
    heat: NotRequired[str]
    note: NotRequired[str]


def make_card(domain: Domain, row: int) -> Card:
    """Return the card of a domain's row. A table with a column of texts gets cells and a text."""
    card = Card(item=domain.item_name(row))
    # ``raw_table`` is the table as its file has it. An image or a signal is shown instead of it.
    if domain.raw_table is not None and domain.rows.kind not in ("images", "signals"):
        card["cells"] = _table_cells(domain, row)
        card["hidden"] = max(domain.raw_table.shape[1] - _MAX_TABLE_COLUMNS, 0)
    if isinstance(domain.rows, TextRows):
        card["text"] = _format_cell(domain.rows.texts[row])
    if "cells" in card or "text" in card:
        return card

    # Anything else is shown as the model takes it.
    values = domain.rows.take(np.array([row]))[0]
    if domain.rows.kind == "signals":
        card["lines"] = _signal_lines(values)
    elif domain.rows.kind == "images":
        card["image"] = thumbnail_uri(to_picture(values))
    else:
        card["cells"] = _numbered_cells(values)
        card["hidden"] = values.numel() - len(card["cells"])
    return card


def _table_cells(domain: Domain, row: int) -> list[tuple[str, str]]:
    """Return a row's cells with their columns' names. A column of texts is shown apart."""
    assert domain.raw_table is not None
    # A domain's ``fields`` describe the columns that the model takes.
    text_columns = {field.name.casefold() for field in domain.fields if field.kind == "text"}

    # A table of one row keeps each column's type, where a Series would give them all the same.
    one_row = domain.raw_table.iloc[row : row + 1, :_MAX_TABLE_COLUMNS]
    cells = []
    for name, column in one_row.items():
        if name.casefold() not in text_columns:
            cells.append((name, _format_cell(column.iloc[0])))
    return cells


def _numbered_cells(values: Tensor) -> list[tuple[str, str]]:
    """Return the first values of a row that has no column names, each named by its index."""
    first_values = values.flatten()[:_MAX_UNNAMED_VALUES].tolist()
    return [(f"column {index}", f"{value:.6g}") for index, value in enumerate(first_values)]


def _signal_lines(signal: Tensor) -> list[str]:
    """Return the points "x,y x,y ..." of each channel of a signal (channels, time)."""
    # A signal that is shorter than the others is padded at its end, with NaN in every channel.
    is_padding = signal[0].isnan()
    signal = signal[:, ~is_padding]
    stride = math.ceil(signal.shape[1] / _MAX_SIGNAL_POINTS)
    signal = signal[:_MAX_SIGNAL_CHANNELS, ::stride]

    # All channels share one scale, and SVG measures y downwards from the top.
    value_range = (signal.max() - signal.min()).clamp_min(1e-12)
    depths = 1 - (signal - signal.min()) / value_range

    lines = []
    for channel in depths.tolist():
        points = [f"{step / len(channel):.3f},{depth:.3f}" for step, depth in enumerate(channel)]
        lines.append(" ".join(points))
    return lines


def _format_cell(cell: object) -> str:
    """Return a cell as text: empty if it is missing, 3 for 3.0, and cut short if it is long."""
    if pd.isna(cell):
        return ""

    text = str(cell)
    if isinstance(cell, float | np.floating):
        return text.removesuffix(".0")
    if len(text) > _MAX_TEXT_LENGTH:
        return f"{text[:_MAX_TEXT_LENGTH]}…"
    return text
