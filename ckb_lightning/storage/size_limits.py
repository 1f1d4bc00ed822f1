"""Refusing, before it is loaded, a small file that would expand to fill the memory."""

import os
import zipfile
from pathlib import Path
from typing import IO

from ckb_lightning.core.errors import InputError

_GIB = 2**30
_FLOAT32_BYTES = 4

#: A compressed or sparse input may not expand to more than this, unless it is as large on disk.
MAX_EXPANDED_BYTES = 8 * _GIB


def check_expanded_size(path: object, expanded_bytes: int, stored_bytes: int = 0) -> None:
    """Refuse a compressed file that expands past the limit. One that is as large on disk passes.

    Args:
        path: The file's path. If ``stored_bytes`` is given, any name for the message will do.
        expanded_bytes: The file's size once it is loaded.
        stored_bytes: The file's size as it is stored. With 0, that is looked up at ``path``.
    """
    stored_bytes = stored_bytes or os.path.getsize(str(path))
    if expanded_bytes > max(MAX_EXPANDED_BYTES, stored_bytes):
        raise InputError(
            f"{path} expands to {expanded_bytes / _GIB:.1f} GiB, past the limit of "
            f"{MAX_EXPANDED_BYTES / _GIB:.0f} GiB. If you trust it, save it without compression."
        )


def check_archive_size(file: Path | IO[bytes]) -> None:
    """Refuse a zip archive, such as an .npz file, that expands past the limit. Other files pass."""
    if not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        expanded_bytes = sum(member.file_size for member in archive.infolist())

    if isinstance(file, Path):
        check_expanded_size(file, expanded_bytes)
    else:
        stored_bytes = file.seek(0, os.SEEK_END)  # The caller has to rewind the file.
        check_expanded_size(
            path="The file", expanded_bytes=expanded_bytes, stored_bytes=stored_bytes
        )


def check_dense_size(name: object, rows: int, columns: int, remedy: str) -> None:
    """Refuse to make a float32 matrix that is past the limit. The ``remedy`` starts a sentence."""
    if _FLOAT32_BYTES * rows * columns > MAX_EXPANDED_BYTES:
        raise InputError(
            f"{name} would take {rows:,} x {columns:,} numbers, past the limit of "
            f"{MAX_EXPANDED_BYTES / _GIB:.0f} GiB. {remedy}, or use fewer rows."
        )
