"""Keeps a table's categories out of the model if only one group of rows has them.

A *group* is a set of rows that belong together, such as one patient's visits. A model stores the
names of its categories, and lists one only if several rows have it. But those rows may all be one
person's, and the category their name or address. Such a category says nothing of other groups, so
it is *pooled* with the rare ones: it gets no column of its own.
"""

from dataclasses import replace

import numpy as np

from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Field
from ckb_lightning.readers.domain import ArrayRows, Domain
from ckb_lightning.readers.fields import column_names
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.texts import TextRows


def pool_categories_of_one_group(source: Domain, options: ReadOptions) -> Domain:
    """Return a source without the one-hot columns whose rows all lie in one group.

    A column of the table that is left with no category is dropped. A source is returned as it is if
    it has no groups, if its groups are only repeats of one text, or if no input would be left.
    """
    if source.rows.kind == "texts" and not options.group_column:
        return source
    if source.groups is None or not any(field.categories for field in source.fields):
        return source

    matrix = source.rows.encoded_columns()
    encoded = dict(zip(source.columns, matrix.T, strict=True))
    fields = [_pool_field(field, encoded, source.groups) for field in source.fields]
    changed = [new.name for new, old in zip(fields, source.fields, strict=True) if new != old]
    dropped = [field.name for field in fields if field.lacks_categories]
    fields = [field for field in fields if field.name not in dropped]
    if not changed or not fields:
        return source

    columns = column_names(fields)
    kept = np.ascontiguousarray(matrix[:, np.isin(source.columns, columns)])
    rows: ArrayRows | TextRows = ArrayRows(kept)
    if isinstance(source.rows, TextRows):
        rows = TextRows(source.rows.texts, kept)

    note = f"categories that only one group has are not used: {short_list(changed)}"
    return replace(
        source,
        rows=rows,
        columns=columns,
        fields=fields,
        unused=[*source.unused, *dropped],
        notes=[*source.notes, note],
    )


def _pool_field(field: Field, encoded: dict[str, np.ndarray], groups: np.ndarray) -> Field:
    """Return a field that lists only the blank, and the categories that several groups have.

    Args:
        field: The recipe for one of the table's columns.
        encoded: The values of each encoded column, (rows,), by its name.
        groups: Each row's group, (rows,).
    """
    if field.kind != "category":
        return field

    categories = []
    pooled_share = field.pooled_share
    for category, column in zip(field.categories, field.columns, strict=True):
        is_member = encoded[column] > 0
        member_groups = groups[is_member]
        has_several_groups = (member_groups != member_groups[:1]).any()
        if has_several_groups or category == "":
            categories.append(category)
        else:
            pooled_share += float(is_member.mean())
    return replace(field, categories=categories, pooled_share=pooled_share)
