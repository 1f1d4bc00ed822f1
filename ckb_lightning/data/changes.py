"""Checks on the content of the data that a fit is given.

They catch two mistakes: resuming a run on data that has changed since its checkpoint was saved,
and giving the same data as both the labelled source and the target to predict. A *domain* is either
the source or the target.
"""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.spelling import setting
from ckb_lightning.data.cache import DIGEST_LENGTH, digest, file_digest
from ckb_lightning.readers.domain import Domain, Rows
from ckb_lightning.readers.images import ByteImageRows, ImageRows
from ckb_lightning.readers.overview import shared_fraction
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.storage.checkpoint_migration import is_same_digest

#: Rows are hashed a chunk at a time. A chunk has at most this many rows.
_MAX_CHUNK_ROWS = 1024
#: A chunk of rows to hash has at most this many values, unless a single row has more.
_MAX_CHUNK_VALUES = 2**24
#: The domains count as the same data if more than this fraction of the target is in the source.
_MAX_SHARED_FRACTION = 0.5


def content_digest(domain: Domain, with_labels: bool) -> str:
    """Return a digest of a domain's content, which does not depend on where it is stored.

    It covers the values in memory, or the sizes and bytes of image files. Of a user's own dataset,
    only the length and any labels count, unless it is a plain ``TensorDataset``, which is in
    memory. Checkpoints store the digest, so its recipe must not change.

    Args:
        domain: The data.
        with_labels: Whether the labels count too.
    """
    rows = domain.rows
    hasher = hashlib.sha256(str(len(domain)).encode())
    for chunk in _content_chunks(rows):
        hasher.update(chunk)
    if with_labels and domain.labels is not None:
        hasher.update(repr(domain.labels.tolist()).encode())
    main_digest = hasher.hexdigest()[:DIGEST_LENGTH]

    if not isinstance(rows, ImageRows) or len(rows.paths) == 0:
        return main_digest
    # Of image files, ``main_digest`` covers only the sizes, so a digest of their bytes is appended.
    # Older checkpoints have only the first part, which is why ``is_same_digest`` accepts a prefix.
    # Sorting keeps the files' order out of the second part.
    file_digests = sorted(file_digest(path) for path in rows.paths)
    return main_digest + digest(b"".join(file_digests)).decode()


def check_unchanged(saved: Mapping[str, list[str]], current: Mapping[str, list[str]]) -> None:
    """Refuse to resume a run on other data than it was trained on. The data may have moved.

    Args:
        saved: The checkpoint's ``[path, digest]`` for ``"source"`` and for ``"target"``. The path
            is "" for data in memory. A domain that either mapping lacks is not compared.
        current: The ``[path, digest]`` of each domain that the run has been given.

    Raises:
        InputError: If the two digests of a domain differ.
    """
    for role in saved.keys() & current.keys():
        saved_path, saved_digest = saved[role]
        path, current_digest = current[role]
        if is_same_digest(saved_digest, current_digest):
            continue

        if path and path == saved_path:
            raise InputError(
                f"{path} has changed since the checkpoint was saved, so the run cannot go on as it "
                "was. Restore the file, or start a new fit."
            )
        raise InputError(
            f"The {role} is not the one that the checkpoint was trained on, so the run cannot "
            "be resumed. To adapt its model to other data, pass it as --init_from."
        )


def check_distinct(source: Domain, target: Domain, settings: Mapping[str, Any]) -> None:
    """Warn if most of the target is also in the source.

    Image files are compared by their paths, and texts one by one. Other data counts only if the
    two domains look like the same array.

    Args:
        source: The labelled domain.
        target: The domain to adapt to.
        settings: The user's data settings. ``image_root`` is the folder in which a list file's
            images are looked up, and ``target_image_root`` replaces it for the target.

    Raises:
        InputError: If the likely cause is that two lists of images were both looked up in the
            source's ``image_root``.
    """
    fraction = shared_fraction(source, target)
    if fraction <= _MAX_SHARED_FRACTION:
        return

    has_one_root = settings["image_root"] and not settings["target_image_root"]
    if has_one_root and _are_two_image_lists(source, target):
        raise InputError(
            f"{source.name} and {target.name} lead to the same images below "
            f"{settings['image_root']}. Give the target's folder as {setting('target_image_root')}."
        )

    if fraction == 1:
        warn("The source and the target are the same data. Check both paths.")
    else:
        warn(f"{fraction:.0%} of the target is the same data. Check both paths.")


def _are_two_image_lists(source: Domain, target: Domain) -> bool:
    """Return whether the domains seem to be two different files that each list images.

    That is assumed of images whose classes do not come from their folders.
    """
    if source.labels_are_folders or target.labels_are_folders:
        return False
    return source.name != target.name and source.rows.kind == "images"


def _content_chunks(rows: Rows) -> Iterator[bytes]:
    """Yield the bytes that stand for the rows in a digest. A user's own dataset yields none."""
    if isinstance(rows, ImageRows):  # Image files.
        sizes = sorted(_file_size(path) for path in rows.paths)
        yield repr(sizes).encode()
    elif isinstance(rows, TextRows):  # Texts, with any other columns of their table.
        yield repr(list(rows.texts)).encode() + rows.columns.tobytes()
    elif isinstance(rows, ByteImageRows):  # An array of images, before it is resized.
        yield rows.array.tobytes()
    elif rows.in_memory:
        rows_that_fit = max(_MAX_CHUNK_VALUES // math.prod(rows.shape), 1)
        chunk_size = min(rows_that_fit, _MAX_CHUNK_ROWS)
        n_chunks = math.ceil(len(rows) / chunk_size)
        for indices in np.array_split(np.arange(len(rows)), n_chunks):
            yield rows.take(indices).numpy().tobytes()


def _file_size(path: str) -> int:
    if not os.path.exists(path):
        return 0
    return os.path.getsize(path)
