"""The folder in which a fit writes its files, such as ``runs/version_3``.

A fit on several devices is several processes, of which only the first writes.
"""

import contextlib
import os
import re
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only

from ckb_lightning.core.errors import InputError

_RUN_FOLDER_NAME = re.compile(r"version_(\d+)")
#: The files that a fit writes before its first step. They hold no result: ``slurm_job`` only marks
#: the folder with the cluster's job.
_SETTINGS_FILES = ("config.yaml", "hparams.yaml", "slurm_job")


def new_run_folder(root: str | Path | None, resume_path: str | None) -> Path:
    """Create the next ``version_N`` folder, and return it.

    Any process but the first creates nothing, and gets the parent folder.

    Args:
        root: The parent folder. By default a resumed run goes beside the one that it continues,
            and any other run goes in ``runs``.
        resume_path: The path or URL of the checkpoint that the run resumes, if there is one.

    Raises:
        InputError: If ``root`` is a URL, or cannot be written to.
    """
    if is_url(str(root)):
        raise InputError(
            f"A run is written to a local folder, not {root}. Copy it there afterwards."
        )
    if root is None and resume_path:
        root = _root_of_checkpoint(resume_path)
    parent = Path(root or "runs").expanduser()
    if not is_first_process():
        return parent

    try:
        parent.mkdir(parents=True, exist_ok=True)
        return _create_next_version(parent)
    except OSError as error:
        raise InputError(
            f"Cannot write to {parent}: {error.strerror}. Set --trainer.default_root_dir."
        ) from error


def remove_unused_folder(folder: Path) -> None:
    """Remove the folder of a run that failed before its first step, if it holds only settings."""
    if not is_first_process():
        return
    with contextlib.suppress(OSError):
        for name in _SETTINGS_FILES:
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()  # This fails if anything else is there.


def is_first_process() -> bool:
    """Return whether this is a run's first process, even before Lightning has set up the ranks."""
    # Until then, the first process on every node may have the rank 0. So the node is checked too.
    rank = rank_zero_only.rank  # type: ignore[attr-defined]
    return rank == 0 and os.environ.get("NODE_RANK", "0") == "0"


def is_url(path: str) -> bool:
    return "://" in path


def absolute_unless_url(path: str) -> str:
    """Return a local path in its absolute form, and a URL as it is."""
    if is_url(path):
        return path
    return os.path.abspath(os.path.expanduser(path))


def _root_of_checkpoint(checkpoint_path: str) -> Path | None:
    """Return ``ROOT`` for a local path ``ROOT/version_N/NAME``, and None for any other."""
    if is_url(checkpoint_path):
        return None
    folder = Path(checkpoint_path).parent
    if not _RUN_FOLDER_NAME.fullmatch(folder.name):
        return None
    return folder.parent


def _create_next_version(parent: Path) -> Path:
    """Create and return a ``version_N`` folder whose number is above all others in ``parent``."""
    number = 0
    for name in os.listdir(parent):
        if match := _RUN_FOLDER_NAME.fullmatch(name):
            number = max(number, int(match[1]) + 1)

    while True:
        folder = parent / f"version_{number}"
        try:
            folder.mkdir()
        except FileExistsError:  # Another run took this number first.
            number += 1
        else:
            return folder
