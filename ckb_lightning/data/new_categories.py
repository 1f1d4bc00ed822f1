"""Refuses to train a network further on a source whose categories it has no inputs for.

The *source* is the labelled data. Each common category of a table's column is one input of the
network, so a trained network reads any other as none at all, and cannot learn what it means.
"""

import warnings

import pandas as pd

from ckb_lightning.core.errors import InputError, InputWarning
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Field
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.readers import formats
from ckb_lightning.readers.categories import count_new_categories, quote_category
from ckb_lightning.readers.column_roles import find_columns
from ckb_lightning.readers.several_sources import as_sources

#: New categories matter in more than this fraction of the rows, beyond the fraction that the
#: model's own source had in categories too rare to list. It bounds the loss of accuracy.
_MAX_NEW_FRACTION = 0.02


def check_no_category_is_new(data: DomainPair) -> None:
    """Refuse a source if many of its rows have a category that only a new model could learn.

    Args:
        data: A pair with a source, which is read by a trained model's schema.

    Raises:
        InputError: If a column has such categories.
    """
    fields = _fields_with_unlisted_rows(data)
    if not fields:
        return

    tables = _read_cells(data)
    for field in fields:
        columns = [table[find_columns(table, [field.name])[0]] for table in tables]
        cells = pd.concat(columns)
        counts = count_new_categories(cells, field)
        if _are_too_many(counts.sum() / len(cells), field):
            names = short_list(quote_category(name) for name in counts.index)
            raise InputError(
                f"In {counts.sum():,} of the source's {len(cells):,} rows, '{field.name}' has a "
                f"category that the trained network has no input for: {names}. Fit a new model, "
                "without init_from or start_from."
            )


def _are_too_many(fraction_of_rows: float, field: Field) -> bool:
    return fraction_of_rows > field.pooled_share + _MAX_NEW_FRACTION


def _fields_with_unlisted_rows(data: DomainPair) -> list[Field]:
    """Return the fields that give too many of the source's rows no category."""
    if not any(field.categories for field in data.schema.fields):
        return []
    encoded = data.domain("source").rows.encoded_columns()
    fields = []
    start = 0
    for field in data.schema.fields:
        one_hot = encoded[:, start : start + len(field.categories)]
        start += len(field.columns)
        if field.categories and _are_too_many(1 - one_hot.sum(dtype=float) / len(one_hot), field):
            fields.append(field)
    return fields


def _read_cells(data: DomainPair) -> list[pd.DataFrame]:
    """Read each source again as a target is read, which keeps its cells as they were written."""
    options = data.read_options("source").for_model(data.schema)
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # They have been given.
        domains = [formats.read(source, options) for source in as_sources(data.source)]
    return [domain.raw_table for domain in domains if domain.raw_table is not None]
