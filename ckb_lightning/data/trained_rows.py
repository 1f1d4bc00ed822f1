"""Recognises the target rows whose labels a model was trained on, so that no score counts them.

The *target* is the data to predict. Training sees a target row's label if the user gives it in
``target_labels``, or if the row has *leaked*, which means that it is in the labelled source too.
The model then keeps a digest of the row, which finds the row again in later data. There are
three cases:

- A table's row, a vector, a signal, a text, or an image in an array with no names is known by its
  content. It is found even after the rows have been sorted or others have been added.
- An image with a name, such as a file, has to keep both its content and its name.
- A row of a user's own dataset is known only by its number and the data's length. A plain
  ``TensorDataset`` belongs to the first case, as its rows are ``in_memory``.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.duplicates import row_keys
from ckb_lightning.core.errors import warn
from ckb_lightning.core.tasks import task_of
from ckb_lightning.data.cache import file_digest
from ckb_lightning.data.preparation import PreparedRows
from ckb_lightning.readers.domain import ArrayRows, Domain
from ckb_lightning.readers.fingerprints import row_digests
from ckb_lightning.readers.images import ByteImageRows, ImageRows

#: The domains may share this multiple of the rows that are expected to coincide by chance.
_CHANCE_OVERLAP_FACTOR = 1.5
#: The fraction of rows that the domains may share is also raised by this many standard errors.
_CHANCE_OVERLAP_STANDARD_ERRORS = 3
#: Rows are fetched this many at a time to compute their keys, which bounds the memory.
_KEY_BATCH_ROWS = 256


def record_rows(domain: Domain, rows: Sequence[int]) -> dict[str, str]:
    """Return the record by which ``find_recorded_rows`` recognises some rows later.

    The values are the rows' digests. A row that is known by its content alone has its digest as the
    key too. Any other row has its name as the key, or its number if it has no name.
    """
    digests = _content_digests(domain, rows)
    if _is_recognised_by_content(domain):
        return {digest: digest for digest in digests}
    names = [domain.item_name(row) for row in rows]
    return dict(zip(names, digests, strict=True))


def find_recorded_rows(domain: Domain, record: Mapping[str, str]) -> list[int]:
    """Return the indices of the domain's rows that are in a record from ``record_rows``."""
    if not record:
        return []

    # If every digest is just the data's length, the rows were recorded by number. That is so for a
    # user's own dataset, and in older checkpoints also for an array of images with no names.
    if set(record.values()) == {str(len(domain))} and domain.items is None:
        return [row for row in range(len(domain)) if domain.item_name(row) in record]

    candidates = list(range(len(domain)))
    if not _is_recognised_by_content(domain):  # Only the rows with a recorded name are loaded.
        candidates = [row for row in candidates if domain.item_name(row) in record]

    recorded_digests = set(record.values())
    digests = _content_digests(domain, candidates)
    pairs = zip(candidates, digests, strict=True)
    return [row for row, digest in pairs if digest in recorded_digests]


def find_leaked_rows(source: PreparedRows, target: PreparedRows, target_name: str) -> list[int]:
    """Return the indices of the target's rows that are in the source too, and warn of them.

    Only image files, vectors, signals and embeddings are compared. Each domain's ``keys`` are equal
    for equal rows, and belong to the indices in its ``order``.
    """
    if not (_has_content_keys(source) and _has_content_keys(target)):
        return []
    positions = find_shared_rows(source.keys, target.keys, target_name)
    return target.order[positions].tolist()


def content_keys(domain: Domain) -> np.ndarray | None:
    """Return a key for each row, (rows,), which only its copies share. No image is decoded for it.

    It is None for a user's own dataset, which may transform its rows at random, and for no rows.
    """
    if isinstance(domain.rows, ImageRows):
        return np.array([file_digest(path) for path in domain.rows.paths], dtype=object)
    if not _is_recognised_by_content(domain) or len(domain) == 0:
        return None

    batches = np.split(np.arange(len(domain)), range(_KEY_BATCH_ROWS, len(domain), _KEY_BATCH_ROWS))
    return np.concatenate([row_keys(domain.rows.take(batch).numpy()) for batch in batches])


def find_shared_rows(
    source_keys: np.ndarray, target_keys: np.ndarray, target_name: str
) -> np.ndarray:
    """Return the positions of the target's keys that the source has too, and warn of them.

    A table of a few categories repeats its rows without any leak. So there are none unless the
    domains share more rows than chance would give.
    """
    is_shared = pd.Series(target_keys).isin(source_keys).to_numpy()
    if not is_shared.any() or is_shared.mean() <= _max_chance_overlap(source_keys, len(is_shared)):
        return np.empty(0, dtype=int)

    warn(
        f"{is_shared.sum():,} of the {len(target_keys):,} rows of {target_name} are in the source "
        "too, so no score counts them. To score the model, give it rows that it has not seen."
    )
    return np.flatnonzero(is_shared)


def hide_labels(labels: Tensor, rows: Sequence[int]) -> Tensor:
    """Return a copy of the labels with those rows unlabelled: -1 in integers, NaN in floats."""
    indices = torch.tensor(rows, dtype=torch.long)
    return labels.index_fill(0, indices, task_of(labels).missing_label)


def _max_chance_overlap(source_keys: np.ndarray, n_target_rows: int) -> float:
    """Return the largest fraction of the target that could equal a source row by chance.

    The fraction of the source's rows that occur once estimates how often a new row is unseen
    (Good, 1953). So the fraction that occur more often estimates how often it is in the source.
    """
    # ``keep=False`` marks first occurrences too.
    expected = pd.Series(source_keys).duplicated(keep=False).mean()
    halfway_to_all = (1 + expected) / 2  # This cap keeps the tolerated fraction from passing 1.
    tolerated = min(_CHANCE_OVERLAP_FACTOR * expected, halfway_to_all)

    # This adds the binomial variances of two fractions: ``expected``, from the source's rows, and
    # the fraction seen among the target's. The first is doubled, which widens the tolerance.
    variance = expected * (1 - expected) * (2 / len(source_keys) + 1 / n_target_rows)
    return tolerated + _CHANCE_OVERLAP_STANDARD_ERRORS * np.sqrt(variance)


def _has_content_keys(prepared: PreparedRows) -> bool:
    """Return whether the rows' ``keys`` come from their content, and are not mere indices."""
    # Only image files have ``digests``, which are those of their pixels.
    return bool(prepared.digests) or isinstance(prepared.rows, ArrayRows)


def _is_recognised_by_content(domain: Domain) -> bool:
    """Return whether the rows are known by their content alone, the first case in the header."""
    is_unnamed_image_array = isinstance(domain.rows, ByteImageRows) and domain.items is None
    return domain.rows.in_memory or domain.rows.kind == "texts" or is_unnamed_image_array


def _content_digests(domain: Domain, rows: Sequence[int]) -> list[str]:
    """Return a digest for each of those rows. For a user's own dataset, it is just the length."""
    # ``items`` are the rows' names, which image files have.
    is_custom_dataset = domain.items is None and not _is_recognised_by_content(domain)
    if is_custom_dataset:
        # It may transform its rows at random, so only its length can stand for them.
        return [str(len(domain))] * len(rows)
    return row_digests(domain, rows)
