"""How a column was distributed before and after it moved, in a few bins that a page can draw.

The bins come from the counts of two ``Profile``s, so no row is needed. A quantity's bins lie
between its ``edges``, which are quantiles of the fit's data.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypedDict

import numpy as np
import pandas as pd

from ckb_lightning.core.phrases import format_amount
from ckb_lightning.core.schema import Field, Schema
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.reference import Profile

#: At most this many of the columns that moved get a histogram.
_MAX_COLUMNS = 20
#: A quantity is cut at the edges below which about these fractions of the earlier rows lay.
_CUT_LEVELS = (0.02, 0.2, 0.4, 0.6, 0.8, 0.98)
#: This many categories get a bin of their own. They are those whose share changed most.
_MAX_CATEGORIES = 6
#: A bin is left out if it has under this fraction of the rows, both before and after.
_MIN_SHARE = 0.005


class Bin(TypedDict):
    """A range of values or a category, with the fraction of the rows in it before and after."""

    name: str
    before: float
    after: float


class Histogram(TypedDict):
    """The ``bins`` of one ``column``."""

    column: str
    bins: list[Bin]


def make_histograms(
    names: Sequence[str], columns: Sequence[Column], old: Profile, new: Profile, schema: Schema
) -> list[Histogram]:
    """Return the histograms of the input columns with these names, in that order.

    Args:
        names: The columns to show.
        columns: All the columns that the two profiles count.
        old: The profile of the earlier rows.
        new: The profile of the later rows.
        schema: The model's description of its table, which names the categories.
    """
    if not names:
        return []
    frequencies = np.column_stack([old.frequencies(), new.frequencies()])  # It is (events, 2).
    by_column = np.split(frequencies, np.cumsum([column.n_events for column in columns]))
    index_of_input = {c.name: index for index, c in enumerate(columns) if c.role == "input"}
    fields = {table_field.name: table_field for table_field in schema.fields}

    histograms = []
    for name in names[:_MAX_COLUMNS]:
        index = index_of_input[name]
        table_field = fields.get(name, Field(name, kind="number"))
        known, blank = by_column[index][:-1], by_column[index][-1]
        if columns[index].categories:
            shares = _category_shares(table_field, known)
        else:
            shares = _range_shares(table_field, columns[index].edges, known, total=1 - blank)

        bins = [
            Bin(name=bin_name, before=round(float(before), 4), after=round(float(after), 4))
            for bin_name, (before, after) in [*shares, ("(blank)", blank)]
            if max(before, after) >= _MIN_SHARE
        ]
        histograms.append(Histogram(column=name, bins=bins))
    return histograms


def _category_shares(table_field: Field, shares: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Name the (categories + 1, 2) shares, and pool those that changed least."""
    listed, unlisted = shares[:-1], shares[-1]
    by_change = np.argsort(-np.abs(listed[:, 1] - listed[:, 0]), kind="stable")
    shown, pooled = by_change[:_MAX_CATEGORIES], by_change[_MAX_CATEGORIES:]

    named = [(table_field.categories[code], listed[code]) for code in shown]
    return [*named, (f"({len(pooled)} others)", listed[pooled].sum(0)), ("(new or rare)", unlisted)]


def _range_shares(
    table_field: Field, edges: list[float], shares_up_to: np.ndarray, total: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """Return the shares between a few of the edges, given those up to each edge, (edges, 2).

    ``total`` is the share that is not blank, before and after.
    """
    if not edges:
        return [("(not blank)", total)]
    cuts = np.arange(len(edges))
    if len(edges) > len(_CUT_LEVELS):  # Keep the edge that is nearest to each level.
        levels = np.array(_CUT_LEVELS) * total[0]
        cuts = np.unique(np.abs(shares_up_to[:, :1] - levels).argmin(0))

    texts = _format_edges(table_field, [edges[cut] for cut in cuts])
    names = [f"up to {texts[0]}", *map(" to ".join, pairwise(texts)), f"over {texts[-1]}"]
    shares = np.diff([np.zeros(2), *shares_up_to[cuts], total], axis=0)
    return list(zip(names, shares.clip(min=0), strict=True))


def _format_edges(table_field: Field, edges: list[float]) -> list[str]:
    """Return rising edges as short texts that all differ. A date counts in days since 1970."""
    if table_field.kind == "date":
        return list(pd.to_datetime(edges, unit="D").strftime("%Y-%m-%d"))
    texts = [format_amount(edge) for edge in edges]
    if len(set(texts)) < len(texts):
        return [f"{edge:,.8g}" for edge in edges]
    return texts
