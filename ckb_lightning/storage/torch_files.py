"""Reading a file that ``torch.save`` wrote, without ever running code from it."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.storage.size_limits import check_archive_size


def load_tensors(file: Path | IO[bytes], name: str | None = None) -> Any:
    """Read a ``torch.save`` file that holds tensors and plain data only, onto the CPU.

    Args:
        file: Its path, or the open file.
        name: What the messages about its content call it. By default that is its path.

    Raises:
        InputError: If it is missing, damaged, too large, or holds other objects.
    """
    if isinstance(file, Path):
        _check_is_file(file)
    try:
        check_archive_size(file)  # It refuses a small zip file that would fill the memory.
        _verify_checksums(file)
        if not isinstance(file, Path):
            file.seek(0)  # Both checks have moved its position.
        with warnings.catch_warnings():
            # torch warns of any pickle protocol but its default. A load that fails raises anyway.
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(file, map_location="cpu", weights_only=True)
    except InputError:  # The size check's own message must not be caught below.
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{name or file} is not a PyTorch file of tensors and plain data. Pickled objects are "
            "never loaded, because they can run code. Save tensors, lists and dicts only."
        ) from error
    except Exception as error:  # A damaged file can raise almost anything.
        raise InputError(
            f"{name or file} is damaged or is not a PyTorch file ({first_line(error)}). "
            "Copy it again."
        ) from error


def _check_is_file(path: Path) -> None:
    """Refuse a path that is no file. If it is a run's folder, name the checkpoint in it."""
    if path.is_file():
        return
    remedy = "Check the path"
    if path.is_dir():
        checkpoint = next(path.rglob("last.ckpt"), None)
        if checkpoint:
            remedy = f"Give the file itself, such as {checkpoint}"
    raise InputError(f"There is no file at {path}. {remedy}.")


def _verify_checksums(file: Path | IO[bytes]) -> None:
    """Raise ``BadZipFile`` if the content is corrupt, which ``torch.load`` would not notice."""
    if not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        # A file may be saved without checksums, and they are then all 0.
        has_checksums = any(member.CRC for member in archive.infolist())
        if has_checksums and archive.testzip():  # That names the first corrupt member, if any.
            raise zipfile.BadZipFile("a checksum fails")
