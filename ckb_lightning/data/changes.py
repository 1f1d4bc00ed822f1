"""Noticing that the data of a resumed run is not what it was."""

import hashlib
import os
from collections.abc import Mapping

import numpy as np

from ckb_lightning.errors import InputError, warn
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows
from ckb_lightning.readers.texts import TextRows


def content_digest(domain: Domain, with_labels: bool) -> str:
    """Of the values in memory, or of the images' sizes on disk. A dataset has only its length."""
    rows, found = domain.rows, hashlib.sha256(str(len(domain)).encode())
    if isinstance(rows, ImageRows):
        sizes = (os.path.getsize(path) if os.path.exists(path) else 0 for path in rows.paths)
        found.update(repr(sorted(sizes)).encode())
    elif isinstance(rows, TextRows):
        found.update(repr(list(rows.texts)).encode())
    elif rows.in_memory:
        for part in np.array_split(np.arange(len(rows)), -(-len(rows) // 1024)):
            found.update(rows.take(part).numpy().tobytes())
    if with_labels and domain.labels is not None:
        found.update(repr(domain.labels.tolist()).encode())
    return found.hexdigest()[:32]


def check_unchanged(then: Mapping[str, list[str]], now: Mapping[str, list[str]]) -> None:
    """Each maps a role to a path and a digest. Another path is the user's own choice."""
    for role in then.keys() & now.keys():
        (old_path, old), (path, new) = then[role], now[role]
        if old != new and path and path == old_path:
            raise InputError(
                f"{path} has changed since the checkpoint was saved, so the run cannot go on as it "
                "was. Restore the file, or start a new fit."
            )
        if old != new:
            warn(f"The {role} is not the one that the checkpoint was trained on.")
