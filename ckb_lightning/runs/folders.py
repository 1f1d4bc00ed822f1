"""Where a run writes."""

import contextlib
import itertools
import os
import re
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only

from ckb_lightning.core.errors import InputError


def is_first_process() -> bool:
    """Known before Lightning connects the processes."""
    rank = rank_zero_only.rank  # type: ignore[attr-defined]
    return rank == 0 and os.environ.get("NODE_RANK", "0") == "0"


def new_run_folder(root: str | Path | None, checkpoint: str | None) -> Path:
    """The next ``version_N`` in ``root``. A resumed run goes beside the one that it continues."""
    if "://" in str(root):
        raise InputError(
            f"A run is written to a local folder, not {root}. Copy it there afterwards."
        )
    local = checkpoint is not None and "://" not in checkpoint
    if (
        root is None
        and checkpoint
        and local
        and re.fullmatch(r"version_\d+", Path(checkpoint).parent.name)
    ):
        root = str(Path(checkpoint).parents[1])
    parent = Path(root or "runs").expanduser()
    if not is_first_process():
        return parent  # Only the first process writes.
    try:
        parent.mkdir(parents=True, exist_ok=True)
        taken = [re.fullmatch(r"version_(\d+)", name) for name in os.listdir(parent)]
        numbers = itertools.count(max((int(match[1]) + 1 for match in taken if match), default=0))
        while True:
            try:
                (folder := parent / f"version_{next(numbers)}").mkdir()
                return folder
            except FileExistsError:  # Another run took it first.
                continue
    except OSError as error:
        raise InputError(
            f"Cannot write to {parent}: {error.strerror}. Set --trainer.default_root_dir."
        ) from error


def remove_unused(folder: Path) -> None:
    """Remove the folder of a run that failed before its first step, if it holds only settings."""
    if not is_first_process():
        return
    with contextlib.suppress(OSError):
        for name in ("config.yaml", "hparams.yaml", "slurm_job"):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()
