"""Recognises the target rows whose labels a model was trained on, so that no score counts them.

The *target* is the data to predict. Training sees a target row's label if the user gives it in
``target_labels``, or if the row has *leaked*, which means that it is in the labelled source too.
The model then keeps a digest of the row, which finds the row again in later data. There are
three cases:

- A table's row, a vector, a signal, a text, or an image in an array with no names is known by its
  content. It is found even after the rows have been sorted or others have been added.
- An image file is known by its bytes, wherever it lies. Any image with a name is also known by that
  name together with its pixels.
- A row of a user's own dataset is known only by its number and the data's length. A plain
  ``TensorDataset`` belongs to the first case, as its rows are ``in_memory``.
"""

import math
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.duplicates import row_keys
from ckb_lightning.core.tasks import task_of
from ckb_lightning.data.cache import file_digest
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.fingerprints import row_digests
from ckb_lightning.readers.images import ByteImageRows, ImageRows

#: The keys of rows are computed from about this many cells at a time, which bounds the memory.
_KEY_BATCH_CELLS = 2**22

#: The digests of each domain's image files, which would otherwise be read for every score.
_FILE_DIGESTS: WeakKeyDictionary[ImageRows, list[str]] = WeakKeyDictionary()


def record_rows(domain: Domain, rows: Sequence[int]) -> dict[str, str]:
    """Return the record by which ``find_recorded_rows`` recognises some rows later.

    The values are the rows' digests. A row that is known by its content alone has its digest as the
    key too. Any other row has its name as the key, or its number if it has no name. An image file
    gets a second entry, of the first kind, for its bytes.
    """
    digests = _content_digests(domain, rows)
    if _is_recognised_by_content(domain):
        return {digest: digest for digest in digests}
    names = [domain.item_name(row) for row in rows]
    record = dict(zip(names, digests, strict=True))
    return record | {digest: digest for digest in _file_digests(domain, rows) if digest}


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
    found = {row for row, digest in pairs if digest in recorded_digests}

    file_digests = _file_digests(domain, range(len(domain)))
    found |= {row for row, digest in enumerate(file_digests) if digest in recorded_digests}
    return sorted(found)


def content_keys(domain: Domain) -> np.ndarray | None:
    """Return a key for each row, (rows,), which only its copies share. No image is decoded for it.

    It is None for a user's own dataset, which may transform its rows at random, and for no rows.
    """
    if isinstance(domain.rows, ImageRows):
        return np.array(_file_digests(domain, range(len(domain))), dtype=object)
    if not _is_recognised_by_content(domain) or len(domain) == 0:
        return None

    batch_rows = _KEY_BATCH_CELLS // math.prod(domain.rows.shape) + 1
    batches = np.split(np.arange(len(domain)), range(batch_rows, len(domain), batch_rows))
    return np.concatenate([row_keys(domain.rows.take(batch).numpy()) for batch in batches])


def hide_labels(labels: Tensor, rows: Sequence[int]) -> Tensor:
    """Return a copy of the labels with those rows unlabelled: -1 in integers, NaN in floats."""
    indices = torch.tensor(rows, dtype=torch.long)
    return labels.index_fill(0, indices, task_of(labels).missing_label)


def _file_digests(domain: Domain, rows: Sequence[int]) -> list[str]:
    """Return the digests of the bytes of some image files, or an empty list for any other data."""
    if not isinstance(domain.rows, ImageRows) or not rows:
        return []
    images = domain.rows
    if images not in _FILE_DIGESTS:
        _FILE_DIGESTS[images] = [file_digest(path).decode() for path in images.paths]
    return [_FILE_DIGESTS[images][row] for row in rows]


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
