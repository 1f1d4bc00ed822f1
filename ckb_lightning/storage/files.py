"""Writing files so that a kill never leaves half of one, and reading them safely."""

import csv
import itertools
import json
import mimetypes
import os
import pickle
import re
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from ckb_lightning.core.errors import InputError, first_line

StrPath = str | os.PathLike[str]

MAX_EXPANDED_BYTES = 8 * 2**30
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` once the block ends without an error."""
    path = Path(os.path.realpath(Path(path).expanduser()))
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is not a plain file. Give a file name.")
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def as_text(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    formula = cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{cell}" if formula and not _NUMBER.fullmatch(cell) else cell


def csv_writer(file: Any) -> Any:
    """Rows end in LF. Told so directly, the writer would leave a cell with a CR unquoted."""
    return csv.writer(SimpleNamespace(write=lambda row: file.write(row[:-2] + "\n")))


def write_json(path: StrPath, content: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n")


def check_expanded_size(path: object, size: int, stored: int = 0) -> None:
    """Refuse a compressed file that would fill the memory."""
    if size > max(MAX_EXPANDED_BYTES, stored or os.path.getsize(str(path))):
        raise InputError(
            f"{path} expands to {size / 2**30:.1f} GiB, past the limit of "
            f"{MAX_EXPANDED_BYTES / 2**30:.0f} GiB. If you trust it, save it without compression."
        )


def check_dense_size(name: object, rows: int, columns: int, remedy: str) -> None:
    if 4 * rows * columns > MAX_EXPANDED_BYTES:
        raise InputError(
            f"{name} would take {rows:,} x {columns:,} numbers, past the limit of "
            f"{MAX_EXPANDED_BYTES / 2**30:.0f} GiB. {remedy}, or use fewer rows."
        )


def check_archive(file: Path | IO[bytes]) -> None:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        name, stored = (file, 0) if isinstance(file, Path) else ("The file", file.seek(0, 2))
        check_expanded_size(name, size, stored)


def _check_sums(file: Path | IO[bytes]) -> None:
    """``torch.load`` does not. A file may be saved without them, and then has zeros."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile("a checksum fails")


def load_tensors(path: Path | IO[bytes], name: str | None = None) -> Any:
    """Read a ``torch.save`` file that holds tensors and plain data only."""
    if isinstance(path, Path) and not path.is_file():
        inside = next(path.rglob("last.ckpt"), None) if path.is_dir() else None
        remedy = f"Give the file itself, such as {inside}" if inside else "Check the path"
        raise InputError(f"There is no file at {path}. {remedy}.")
    try:
        check_archive(path)
        _check_sums(path)
        if not isinstance(path, Path):
            path.seek(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{name or path} is not a PyTorch file of tensors and plain data. Pickled objects are "
            "never loaded, because they can run code. Save tensors, lists and dicts only."
        ) from error
    except Exception as error:
        raise InputError(
            f"{name or path} is damaged or is not a PyTorch file ({first_line(error)}). "
            "Copy it again."
        ) from error


def check_not_input(output: StrPath, *inputs: StrPath | None) -> None:
    """Refuse to write over a file that the command reads, under any name, or an input's image."""
    if not (written := Path(output).expanduser()).is_file():
        return
    image = (mimetypes.guess_type(written)[0] or "").startswith("image/")
    paths = [Path(path).expanduser() for path in inputs if path]
    if image or any(os.path.exists(path) and written.samefile(path) for path in paths):
        kind = "an image" if image else "one of the inputs"
        raise InputError(f"{output} is {kind}. Give --output another name.")


def unused_path(path: Path) -> Path:
    """Return ``path``, or the first numbered name beside it that is free."""
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(1))
    return next(free for free in itertools.chain([path], numbered) if not free.exists())
