"""Noticing that two domains are the same, or that a resumed run's are not what they were."""

import hashlib
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.spelling import setting
from ckb_lightning.data.cache import digest, file_digest
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ByteImageRows, ImageRows
from ckb_lightning.readers.overview import shared_share
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.storage import migrations


def content_digest(domain: Domain, with_labels: bool) -> str:
    """Of the values in memory, or of image files' sizes and bytes. A dataset has its length."""
    rows, found = domain.rows, hashlib.sha256(str(len(domain)).encode())
    if isinstance(rows, ImageRows):
        sizes = (os.path.getsize(path) if os.path.exists(path) else 0 for path in rows.paths)
        found.update(repr(sorted(sizes)).encode())
    elif isinstance(rows, TextRows):
        found.update(repr(list(rows.texts)).encode() + rows.columns.tobytes())
    elif isinstance(rows, ByteImageRows):
        found.update(rows.array.tobytes())
    elif rows.in_memory:
        size = min(max(2**24 // math.prod(rows.shape), 1), 1024)
        for part in np.array_split(np.arange(len(rows)), -(-len(rows) // size)):
            found.update(rows.take(part).numpy().tobytes())
    if with_labels and domain.labels is not None:
        found.update(repr(domain.labels.tolist()).encode())
    files = sorted(map(file_digest, rows.paths)) if isinstance(rows, ImageRows) else []
    return found.hexdigest()[:32] + (digest(b"".join(files)).decode() if files else "")


def check_unchanged(then: Mapping[str, list[str]], now: Mapping[str, list[str]]) -> None:
    """Each maps a role to a path and a digest. Data may move, but not change."""
    for role in then.keys() & now.keys():
        (old_path, old), (path, new) = then[role], now[role]
        if migrations.same_digest(old, new):
            continue
        if path and path == old_path:
            raise InputError(
                f"{path} has changed since the checkpoint was saved, so the run cannot go on as it "
                "was. Restore the file, or start a new fit."
            )
        raise InputError(
            f"The {role} is not the one that the checkpoint was trained on, so the run cannot "
            "be resumed. To adapt its model to other data, pass it as --init_from."
        )


def check_distinct(source: Domain, target: Domain, settings: Mapping[str, Any]) -> None:
    if (share := shared_share(source, target)) <= 0.5:
        return
    lists = source.name != target.name and not (
        source.labels_are_folders or target.labels_are_folders
    )
    one_root = settings["image_root"] and not settings["target_image_root"]
    if lists and source.rows.kind == "images" and one_root:
        raise InputError(
            f"{source.name} and {target.name} lead to the same images below "
            f"{settings['image_root']}. Give the target's folder as {setting('target_image_root')}."
        )
    part = "The source and the target are" if share == 1 else f"{share:.0%} of the target is"
    warn(f"{part} the same data. Check both paths.")
