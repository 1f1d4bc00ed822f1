"""Find the inputs of a table that name people or things which the target does not have.

A *repeated id* is a column that is named like an id, such as ``patient_id``, and whose many values
are each shared by several rows. A model can learn such a column by heart, and then scores well on
held-out rows of the source. That is of use if the target has the same ids, as with a chain's shops
in a later year. If it has others, the column only says which rows belong together.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ckb_lightning.core.errors import warn
from ckb_lightning.core.schema import Field
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.id_columns import is_named_like_id
from ckb_lightning.readers.options import ReadOptions

#: A repeated id with more values than this more likely names people than a few kinds or sites.
_MANY_IDS = 20
#: The target has other ids if its rows are known less than this fraction as often as the source's.
_MIN_KNOWN_RATIO = 0.5


def find_repeated_ids(source: Domain, options: ReadOptions) -> list[Field]:
    """Return the source's inputs that are repeated ids, except any that a setting names."""
    named_columns = options.named_columns()
    repeated_ids = []
    for field in source.fields:
        is_named_by_user = field.name.casefold() in named_columns
        may_be_id = field.kind in ("number", "category") and is_named_like_id(field.name)
        if may_be_id and not is_named_by_user:
            n_ids = len(np.unique(_id_of_each_row(source, field)))
            if _MANY_IDS < n_ids < len(source):
                repeated_ids.append(field)
    return repeated_ids


def has_other_ids(target: Domain, source: Domain, field: Field) -> bool:
    """Return whether most of the target's values of a repeated id are new to the model."""
    source_ids = _id_of_each_row(source, field)
    target_ids = _id_of_each_row(target, field)
    known_ids = source_ids[~np.isnan(source_ids)]
    known_in_source = len(known_ids) / len(source_ids)
    known_in_target = np.isin(target_ids, known_ids).mean()
    return bool(known_in_target < _MIN_KNOWN_RATIO * known_in_source)


def options_without(ids: Sequence[Field], source: Domain, options: ReadOptions) -> ReadOptions:
    """Return the options by which some repeated ids are no inputs, and warn of each.

    The first id that has no blank cell names the groups, unless the source has groups already. The
    others are excluded.
    """
    complete = [field.name for field in ids if not field.flagged and "" not in field.categories]
    group_column = options.group_column
    if source.groups is None and complete:
        group_column = complete[0]

    excluded = list(options.exclude_columns)
    for field in ids:
        outcome = "It says which rows belong together instead."
        if field.name != group_column:
            outcome = "It is left out."
            excluded.append(field.name)
        warn(
            f"The column '{field.name}' is not an input, as it seems to be an id that several "
            f"rows share, and the target has other ids. {outcome} To keep it as an input, name it "
            f"in {setting('numeric_columns')} or {setting('categorical_columns')}."
        )
    return replace(options, group_column=group_column, exclude_columns=excluded, notes=[])


def _id_of_each_row(domain: Domain, field: Field) -> np.ndarray:
    """Return a column's numbers, or the indices of its categories with NaN for an unlisted one."""
    start = domain.columns.index(field.columns[0])
    encoded = domain.rows.encoded_columns()[:, start : start + len(field.columns)]
    if field.kind == "number":
        return encoded[:, 0]
    return np.where(encoded.any(1), encoded.argmax(1), np.nan)
