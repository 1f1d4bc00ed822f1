"""Finds the rows of a target that are copies of rows of the labelled source.

A model has learnt the labels of such rows, so no score may count them. Rows are compared by their
*keys*, which are equal only for equal rows. But equal rows need not be copies: in a table of a few
categories, or among short texts, different people give the same row by chance.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ckb_lightning.core.duplicates import is_common_case, row_keys
from ckb_lightning.core.errors import warn
from ckb_lightning.data.preparation import PreparedRows
from ckb_lightning.readers.domain import ArrayRows, Domain

#: The domains may share this multiple of the rows that are expected to coincide by chance.
_CHANCE_OVERLAP_FACTOR = 1.5
#: The fraction of rows that the domains may share is also raised by this many standard errors.
_CHANCE_OVERLAP_STANDARD_ERRORS = 3

#: Whether vectors can coincide is judged on at most this many distinct rows, and this many cells.
_SAMPLE_ROWS = 2000
_SAMPLE_CELLS = 2**22
#: They can if over this fraction of those rows agree with another in half of the columns.
_MIN_NEAR_COINCIDENCE = 0.01


class SourceKeys(NamedTuple):
    """What it takes to recognise the rows of a source.

    Attributes:
        keys: A key for each row that may have copies, (rows,).
        chance_rate: The fraction of new rows that are expected to equal one of them by chance.
    """

    keys: np.ndarray
    chance_rate: float

    @classmethod
    def of(cls, source: Domain, keys: np.ndarray) -> Self:
        """Judge from a source's own repeats how often its rows coincide by chance.

        The fraction of the rows that occur once estimates how often a new row is unseen (Good,
        1953). That holds only if the repeats are chance, and were not made by oversampling.
        Among rows that cannot coincide, only a common case such as a blank image is no copy.
        """
        is_repeated = pd.Series(keys).duplicated(keep=False)  # This marks first occurrences too.
        if not is_repeated.any():
            return cls(keys, chance_rate=0.0)
        if _can_coincide(source, keys):
            return cls(keys, float(is_repeated.mean()))
        return cls(keys[~is_common_case(keys)], chance_rate=0.0)

    def find_copies(self, target_keys: np.ndarray, target_name: str) -> np.ndarray:
        """Return the positions of the target's keys that the source has too, and warn of them.

        There are none unless the domains share more rows than chance would give.
        """
        is_shared = pd.Series(target_keys).isin(self.keys).to_numpy()
        if not is_shared.any() or is_shared.mean() <= self._max_chance_overlap(len(is_shared)):
            return np.empty(0, dtype=int)

        warn(
            f"{is_shared.sum():,} of the {len(is_shared):,} rows of {target_name} are in the "
            "source too, so no score counts them. To score the model, give it rows that it has not "
            "seen."
        )
        return np.flatnonzero(is_shared)

    def _max_chance_overlap(self, n_target_rows: int) -> float:
        """Return the largest fraction of a target that could equal a source row by chance."""
        rate = self.chance_rate
        halfway_to_all = (1 + rate) / 2  # This cap keeps the tolerated fraction from passing 1.
        tolerated = min(_CHANCE_OVERLAP_FACTOR * rate, halfway_to_all)

        # This adds the binomial variances of two fractions: the rate, from the source's rows, and
        # the fraction seen among the target's. The first is doubled, which widens the tolerance.
        variance = rate * (1 - rate) * (2 / len(self.keys) + 1 / n_target_rows)
        return tolerated + _CHANCE_OVERLAP_STANDARD_ERRORS * np.sqrt(variance)


def find_leaked_rows(
    source: Domain, source_rows: PreparedRows, target_rows: PreparedRows, target_name: str
) -> list[int]:
    """Return the indices of the rows of a fit's target that are in its source, and warn of them.

    Only image files, vectors, signals and embeddings are compared.
    """
    if not (_has_content_keys(source_rows) and _has_content_keys(target_rows)):
        return []
    positions = SourceKeys.of(source, source_rows.keys).find_copies(target_rows.keys, target_name)
    return target_rows.order[positions].tolist()  # The keys belong to the indices in ``order``.


def _has_content_keys(prepared: PreparedRows) -> bool:
    """Return whether the rows' ``keys`` come from their content, and are not mere indices."""
    # Only image files have ``digests``, which are those of their pixels.
    return bool(prepared.digests) or isinstance(prepared.rows, ArrayRows)


def _can_coincide(source: Domain, keys: np.ndarray) -> bool:
    """Return whether two unrelated rows of such data may be equal, apart from a common case.

    Texts may, and images and signals may not. Where vectors are equal by chance, many more are
    equal in half of their columns. Measurements that have only been oversampled never are.
    """
    if source.rows.kind == "texts":
        return True
    if not source.rows.are_vectors:
        return False
    if source.rows.shape[0] == 1:  # One column has no halves to judge by.
        return True

    _, distinct_rows = np.unique(keys, return_index=True)
    n_rows = min(_SAMPLE_ROWS, _SAMPLE_CELLS // source.rows.shape[0] + 2)
    stride = len(distinct_rows) // n_rows + 1
    sample = source.rows.take(distinct_rows[::stride]).numpy()

    # The columns are dealt out by their number of values, so that each half gets some fine ones.
    n_values = (np.diff(np.sort(sample, axis=0), axis=0) != 0).sum(0)
    columns = np.argsort(n_values, kind="stable")
    for half in (columns[::2], columns[1::2]):
        is_near_twin = pd.Series(row_keys(sample[:, half])).duplicated(keep=False)
        if is_near_twin.mean() > _MIN_NEAR_COINCIDENCE:
            return True
    return False
