"""One progress bar for a whole fit."""

import sys
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm


class RunProgress(ProgressBar):
    """Counts the run's steps, where Lightning's bars count those of an epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        self._bar = tqdm(
            desc="Training",
            total=steps if 0 < steps < float("inf") else None,
            initial=trainer.global_step,
            unit="step",
            file=sys.stdout,
            mininterval=0.2 if sys.stdout.isatty() else 10,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:  # type: ignore
        assert self._bar is not None
        if trainer.global_step % 10 == 0:
            loss = {"train/loss": float(trainer.callback_metrics.get("train/loss", "nan"))}
            self._bar.set_postfix(loss | trainer.progress_bar_metrics, refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
