"""One checkpoint that is always whole."""

import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ckb_lightning.storage.files import StrPath, replacing

_SECONDS_BETWEEN_SAVES = 600


class LastCheckpoint(Checkpoint):
    """Saves after each epoch, every ten minutes within one, and on SIGTERM.

    The file is replaced in one step. Lightning's own saving copies from the temporary folder,
    which a kill can interrupt.

    Args:
        path: The file to keep up to date.
        every_n_steps: Also save this often.
    """

    def __init__(self, path: StrPath, every_n_steps: int | None = None) -> None:
        self.path, self.every_n_steps = Path(path), every_n_steps
        self._time = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        # Not while gradients are half accumulated, and not just before the epoch's own save.
        if batches % trainer.accumulate_grad_batches or trainer.is_last_batch:
            return
        due = bool(self.every_n_steps and trainer.global_step % self.every_n_steps == 0)
        if trainer.global_step % 100 == 0:
            due |= trainer.strategy.broadcast(
                time.monotonic() - self._time > _SECONDS_BETWEEN_SAVES
            )
        if due:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)  # Weight averaging and calibration may have changed the model since.
        self.offer_to_loggers(trainer)

    def offer_to_loggers(self, trainer: Trainer) -> None:
        """Have W&B upload the file, if its logger has ``log_model``."""
        self._stored = ModelCheckpoint()  # The form in which a logger takes a file.
        self._stored.last_model_path = str(self.path)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.after_save_checkpoint(self._stored)

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        """On SIGTERM the first process saves alone, and does not wait for others that have gone."""
        if (
            isinstance(error, SIGTERMException)
            and trainer.is_global_zero
            and trainer.state.fn == "fit"
        ):
            with patch.object(trainer.strategy, "barrier"):
                self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            with replacing(self.path) as temporary:
                trainer.save_checkpoint(temporary, weights_only=False)
                trainer.strategy.checkpoint_io.teardown()  # Waits, if it writes in the background.
        else:  # Every rank takes part, and only the first writes.
            trainer.save_checkpoint(self.path, weights_only=False)
        self._time = time.monotonic()
