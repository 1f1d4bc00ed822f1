"""What the command line prints."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckb_lightning.errors import InputWarning

# Advice from libraries that does not apply here, or that only their authors can act on.
_NOISE = (
    r".*smaller than the logging interval",
    r".*isinstance\(treespec, LeafSpec\)",
    r"Experiment logs directory .* exists and is not empty",
    r"Found \d+ module\(s\) in eval mode",
    r"LightningCLI's args parameter is intended",
    r"There is a wandb run already in progress",
    r".*No device id is provided via",
)
_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")

_SCORES = {
    "val/source_accuracy": "source accuracy (held out)",
    "val/source_mae": "source MAE (held out)",
    "test/accuracy": "target accuracy",
    "test/mean_class_accuracy": "target accuracy, class mean",
    "test/mae": "target MAE",
    "test/r2": "target R²",
}


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show our warnings as one line each, and drop the noise."""
    with warnings.catch_warnings():
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        usual, shown = warnings.showwarning, set()

        def show(message: Any, category: type[Warning], *place: Any) -> None:
            if not issubclass(category, InputWarning):
                usual(message, category, *place)
            elif str(message) not in shown:
                shown.add(str(message))
                print(f"warning: {message}", file=sys.stderr)

        warnings.showwarning = show  # type: ignore[assignment]
        yield


def quieten_lightning() -> None:
    """Drop its banners and tips. It sets its own level on import, so call this afterwards."""
    for name in _LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)


def summary_text(summary: dict[str, Any], folder: Path, checkpoints: list[Path]) -> str:
    lines = []
    for name, label in _SCORES.items():
        scores = summary["scores"]
        if (value := scores.get(name.replace("val/", "checkpoint/"), scores.get(name))) is not None:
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
