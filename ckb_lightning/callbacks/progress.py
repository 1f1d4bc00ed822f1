"""The progress bar that ``ckb fit`` shows while a network trains."""

import math
import sys

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

#: On a terminal, the bar is redrawn at most once in this many seconds.
_TERMINAL_REFRESH_SECONDS = 0.2
#: In a file or a pipe, the bar is redrawn at most once in this many seconds.
_FILE_REFRESH_SECONDS = 10
#: The loss and the scores beside the bar are updated once in this many steps.
_STEPS_BETWEEN_METRICS = 10


class RunProgress(ProgressBar):
    """One bar that counts the steps of a whole run, where Lightning's count those of an epoch.

    Every method overrides one of Lightning's ``ProgressBar``. The Trainer calls the ``on_*`` hooks,
    and the base class calls ``disable`` on every process but the first.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning gives -1 or infinity for a run with no known end.
        steps = trainer.estimated_stepping_batches
        total_steps = steps if 0 < steps < math.inf else None

        refresh_seconds: float = _FILE_REFRESH_SECONDS
        if sys.stdout.isatty():
            refresh_seconds = _TERMINAL_REFRESH_SECONDS

        self._bar = tqdm(
            desc="Training",
            total=total_steps,
            initial=trainer.global_step,
            unit="step",
            file=sys.stdout,
            mininterval=refresh_seconds,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:  # type: ignore[override]
        assert self._bar is not None
        if trainer.global_step % _STEPS_BETWEEN_METRICS == 0:
            # On a GPU the module keeps its loss out of ``progress_bar_metrics``, which Lightning
            # reads at every step. So the loss is fetched here.
            loss = float(trainer.callback_metrics.get("train/loss", math.nan))
            metrics = {"train/loss": loss} | trainer.progress_bar_metrics
            self._bar.set_postfix(metrics, refresh=False)

        # A batch is no step while gradients accumulate, so the bar follows the Trainer's count.
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
