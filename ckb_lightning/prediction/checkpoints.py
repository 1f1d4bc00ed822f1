"""Writing a checkpoint, and reading one of any release as plain data in today's format.

A checkpoint may come from a stranger, so nothing in it may choose code to run. It is read as
tensors and plain values, and any settings that are taken from it pass through ``plain_only``.
"""

import io
import os
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.storage.checkpoint_migration import CHECKPOINT_VERSION, migrate_checkpoint
from ckb_lightning.storage.files import StrPath, atomic_write
from ckb_lightning.storage.torch_files import load_tensors

#: The contents of a checkpoint file. Its entry "ckb" describes the model, and "state_dict" holds
#: the weights. One that a Trainer wrote also has Lightning's own entries.
Checkpoint = dict[str, Any]

#: How the names of the network's weights begin in a checkpoint's "state_dict".
NETWORK_PREFIX = "network."


def read_checkpoint(source: StrPath | IO[bytes]) -> Checkpoint:
    """Read a checkpoint of any release, and return it in today's format.

    Args:
        source: A path, an fsspec URL or an open binary file.

    Raises:
        InputError: If it cannot be read, is no checkpoint of this package, or has a later format.
    """
    if not isinstance(source, str | os.PathLike):
        contents = load_tensors(io.BytesIO(source.read()), name="The file")
        return check_and_migrate(contents)

    name = os.fspath(source)
    if "://" in name:
        contents = load_tensors(_download(name), name)
    else:
        contents = load_tensors(Path(name).expanduser(), name)
    return check_and_migrate(contents, name)


def write_checkpoint(checkpoint: Checkpoint, path: StrPath) -> None:
    """Write a checkpoint, and replace any existing file in one step.

    Raises:
        InputError: If the path is no plain file, or its folder cannot be written to.
        OSError: If the disk is full. The existing file is then left as it was.
    """
    # Given the file itself, ``torch.save`` would hide the cause of a failure to write.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def check_and_migrate(checkpoint: object, name: str = "The file") -> Checkpoint:
    """Check that a file's contents are a checkpoint of ours, and migrate it to today's format.

    Args:
        checkpoint: What the file held. It is changed in place, and returned.
        name: How a message refers to the file.

    Raises:
        InputError: If it is no checkpoint of this package, or has a later format than today's.
    """
    version = _format_version(checkpoint)
    if not isinstance(checkpoint, dict) or not isinstance(version, int):
        raise InputError(f"{name} is not a ckb_lightning checkpoint. Give the last.ckpt of a fit.")
    if version > CHECKPOINT_VERSION:
        raise InputError(
            f"{name} has checkpoint format {version}, and this release reads up "
            f"to {CHECKPOINT_VERSION}. Upgrade ckb-lightning."
        )
    migrate_checkpoint(checkpoint)  # It works in place.
    return checkpoint


def network_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return a network's weights on the CPU, as a checkpoint's "state_dict" holds them."""
    weights = network.state_dict(prefix=NETWORK_PREFIX)
    return {name: tensor.cpu() for name, tensor in weights.items()}


def load_network_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the weights of a model's attribute ``network``. The model must have no other weights.

    A Trainer's checkpoint may have others, such as those of loss terms. They are ignored.

    Raises:
        InputError: If the weights do not fit the network.
    """
    weights = {}
    for name, tensor in checkpoint["state_dict"].items():
        if name.startswith(NETWORK_PREFIX):
            weights[name] = tensor

    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise weight_mismatch_error(error) from error


def weight_mismatch_error(error: RuntimeError) -> InputError:
    """Return the error to show to the user for a failure of ``load_state_dict``."""
    # The first line of torch's message is a heading, and the mismatches follow it.
    _, _, mismatches = str(error).partition("\n")
    first_mismatch = first_line(RuntimeError(mismatches))  # It takes an exception, and gives text.
    return InputError(
        f"The checkpoint's weights do not fit the model ({first_mismatch}). Load it with the class "
        "that saved it, with its layers made in __init__ or configure_model, and do not change "
        "settings that shape the network."
    )


def data_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the plain arguments of the fit's ``PairedDataModule``, such as the data's paths.

    The result is empty if the checkpoint has none, as in a file that ``Predictor.save`` wrote.
    Names that start with "_" are Lightning's own entries, and are left out.
    """
    settings = plain_only(checkpoint.get("datamodule_hyper_parameters", {}))
    return {name: value for name, value in settings.items() if not name.startswith("_")}


def plain_only(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are None, a number, a text, or a list of texts and integers.

    Anything else could name a class to import.

    Example:
        >>> plain_only({"seed": 0, "logger": {"class_path": "some.Class"}})
        {'seed': 0}
    """
    return {name: value for name, value in settings.items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, str | int) for item in value)
    return value is None or isinstance(value, bool | int | float | str)


def _format_version(contents: object) -> object:
    """Return whatever a file holds where a checkpoint has its version, or else None."""
    if not isinstance(contents, dict):
        return None
    description = contents.get("ckb")
    if not isinstance(description, dict):
        return None
    return description.get("format_version")


def _download(url: str) -> IO[bytes]:
    import fsspec

    try:
        with fsspec.open(url) as remote_file:
            return io.BytesIO(remote_file.read())
    except Exception as error:  # Each file system raises its own kinds of error.
        raise InputError(f"Cannot read {url} ({first_line(error)}). Check the URL.") from error
