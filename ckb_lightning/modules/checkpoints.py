"""The part of a checkpoint that is ours, and the checks on it."""

from pathlib import Path
from typing import Any

from ckb_lightning.errors import InputError
from ckb_lightning.files import StrPath, load_tensors

FORMAT_VERSION = 1


def read_checkpoint(path: StrPath) -> dict[str, Any]:
    """A local checkpoint of this package, read as plain data."""
    if "://" in str(path):
        raise InputError(f"{path} is a URL. Download the checkpoint, and give its path.")
    checkpoint = load_tensors(Path(path).expanduser())
    saved_part(checkpoint, str(path))
    return checkpoint


def saved_part(checkpoint: Any, name: str = "The file") -> dict[str, Any]:
    """The format version, the schema and the backbone's description."""
    saved = checkpoint.get("ckb") if isinstance(checkpoint, dict) else None
    if not isinstance(saved, dict) or not isinstance(saved.get("format_version"), int):
        raise InputError(f"{name} is not a ckb_lightning checkpoint. Give the last.ckpt of a fit.")
    if saved["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{name} has checkpoint format {saved['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade ckb-lightning."
        )
    return saved
