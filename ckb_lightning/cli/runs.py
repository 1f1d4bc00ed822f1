"""A run's folder, its precision and its closing summary."""

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from ckb_lightning.errors import InputError

_SCORES = {
    "val/source_accuracy": "source accuracy (held out)",
    "val/source_mae": "source MAE (held out)",
    "val/score": "label-free score",
    "test/accuracy": "target accuracy",
    "test/mean_class_accuracy": "target accuracy, class mean",
    "test/mae": "target MAE",
    "test/r2": "target R²",
}


def is_first_process() -> bool:
    """Known before Lightning connects the processes."""
    rank = rank_zero_only.rank  # type: ignore[attr-defined]
    return rank == 0 and os.environ.get("NODE_RANK", "0") == "0"


def new_run_folder(root: str | None, checkpoint: str | None) -> Path:
    """The next ``version_N`` in ``root``. A resumed run goes beside the one that it continues."""
    if root is None and checkpoint and re.fullmatch(r"version_\d+", Path(checkpoint).parent.name):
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
    with contextlib.suppress(OSError):
        for name in ("config.yaml", "hparams.yaml"):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def unused_path(path: Path) -> Path:
    """``path``, or the first numbered name beside it that is free."""
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(1))
    return next(p for p in itertools.chain([path], numbered) if not p.exists())


def default_precision(accelerator: Any) -> str:
    """Mixed precision on a CUDA GPU, and float32 elsewhere."""
    if accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def summary_text(summary: dict[str, Any], folder: Path, checkpoints: list[Path]) -> str:
    lines = []
    for name, label in _SCORES.items():
        if (value := summary["scores"].get(name)) is not None:
            lines.append((label, f"{value:.1%}" if "accuracy" in name else f"{value:.4g}"))
    lines += [("checkpoint", str(path)) for path in checkpoints]
    lines.append(("predictions", str(folder / "predictions.csv")))
    if any(folder.glob("*.png")):
        lines.append(("pictures", str(folder / "*.png")))
    return "\n".join(
        [
            f"\nFinished after {summary['steps']} steps.",
            *(f"  {label:<29}{value}" for label, value in lines),
            *(f"warning: {sign}" for sign in summary["warnings"]),
        ]
    )
