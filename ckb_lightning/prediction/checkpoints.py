"""Writing a checkpoint, and reading one of any release as plain data in today's format."""

import io
import os
from pathlib import Path
from typing import IO, Any

import torch

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.storage.checkpoint_migration import CHECKPOINT_VERSION, migrate_checkpoint
from ckb_lightning.storage.files import StrPath, atomic_write
from ckb_lightning.storage.torch_files import load_tensors

#: A checkpoint's entry "ckb" describes the model, and "state_dict" holds its weights.
Checkpoint = dict[str, Any]


def read_checkpoint(source: StrPath | IO[bytes]) -> Checkpoint:
    """Read a checkpoint of this package from a path, an fsspec URL or an open file."""
    if not isinstance(source, str | os.PathLike):
        return up_to_date(load_tensors(io.BytesIO(source.read()), "The file"))
    name = os.fspath(source)
    file = _download(name) if "://" in name else Path(name).expanduser()
    return up_to_date(load_tensors(file, name), name)


def write_checkpoint(checkpoint: Checkpoint, path: StrPath) -> None:
    """Replace a file in one step. A full disk raises an ``OSError``, and leaves the old file."""
    content = io.BytesIO()
    torch.save(checkpoint, content)  # Given the file, it would hide the cause of a failure.
    with atomic_write(path) as temporary:
        temporary.write_bytes(content.getbuffer())


def up_to_date(checkpoint: Any, name: str = "The file") -> Checkpoint:
    """Check that an object is a checkpoint of ours, and migrate it in place."""
    saved = checkpoint.get("ckb") if isinstance(checkpoint, dict) else None
    if not isinstance(saved, dict) or not isinstance(saved.get("format_version"), int):
        raise InputError(f"{name} is not a ckb_lightning checkpoint. Give the last.ckpt of a fit.")
    if saved["format_version"] > CHECKPOINT_VERSION:
        raise InputError(
            f"{name} has checkpoint format {saved['format_version']}, and this release reads up "
            f"to {CHECKPOINT_VERSION}. Upgrade ckb-lightning."
        )
    migrate_checkpoint(checkpoint)
    return checkpoint


def data_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings of the data that a checkpoint's fit used. It may have none."""
    settings = plain_only(checkpoint.get("datamodule_hyper_parameters", {}))
    return {name: value for name, value in settings.items() if not name.startswith("_")}


def plain_only(settings: dict[str, Any]) -> dict[str, Any]:
    """Keep only numbers, text and lists of those. Anything else could name a class to import."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list):
            return all(isinstance(item, str | int) for item in value)
        return value is None or isinstance(value, bool | int | float | str)

    return {name: value for name, value in settings.items() if is_plain(value)}


def weights_do_not_fit(error: RuntimeError) -> InputError:
    """Return the error to show for a failure of ``load_state_dict``."""
    detail = first_line(RuntimeError(str(error).partition("\n")[2]))
    return InputError(
        f"The checkpoint's weights do not fit the model ({detail}). Load it with the class "
        "that saved it, with its layers made in __init__ or configure_model, and do not change "
        "settings that shape the network."
    )


def _download(url: str) -> IO[bytes]:
    import fsspec

    try:
        with fsspec.open(url) as remote:
            return io.BytesIO(remote.read())
    except Exception as error:  # Each file system raises its own kinds.
        raise InputError(f"Cannot read {url} ({first_line(error)}). Check the URL.") from error
