"""The callback that keeps a run's ``last.ckpt`` up to date, so that a killed run can resume.

Its ``on_*`` methods are hooks of Lightning's ``Callback``, which the Trainer calls. The base class
``Checkpoint`` only marks it as one that saves: the Trainer then runs it after the other callbacks,
and adds no ``ModelCheckpoint`` of its own.
"""

import time
from pathlib import Path
from unittest.mock import patch

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ckb_lightning.storage.files import StrPath, atomic_write

#: Within an epoch, the checkpoint is saved again once it is this many seconds old.
_SECONDS_BETWEEN_SAVES = 600
#: The checkpoint's age is checked only once in this many steps, as each check is an exchange
#: between the processes.
_STEPS_BETWEEN_CLOCK_CHECKS = 100


class LastCheckpoint(Checkpoint):
    """Save one checkpoint after each epoch, about every ten minutes within one, and on SIGTERM.

    It is saved once more when the fit ends.

    The file is replaced in one step, so it is never half written. Lightning's own saving copies
    from the temporary folder, which a kill can interrupt.

    Args:
        path: The file to keep up to date.
        every_n_steps: Also save whenever the number of optimiser steps is a multiple of this.
    """

    def __init__(self, path: StrPath, every_n_steps: int | None = None) -> None:
        self.path = Path(path)
        self.every_n_steps = every_n_steps
        self._last_save_time = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:  # type: ignore[override]
        batches_in_epoch = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        is_accumulating_gradients = batches_in_epoch % trainer.accumulate_grad_batches != 0
        # A checkpoint would lack the gradients accumulated so far. After the last batch, the end of
        # the epoch saves anyway.
        if is_accumulating_gradients or trainer.is_last_batch:
            return

        if self._is_overdue(trainer) or self._is_scheduled(trainer.global_step):
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Weight averaging and calibration may have changed the model since the last epoch ended.
        self._save(trainer)
        self.offer_to_loggers(trainer)

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        """Save if SIGTERM ends a fit."""
        is_terminated_fit = isinstance(error, SIGTERMException) and trainer.state.fn == "fit"
        if is_terminated_fit and trainer.is_global_zero:
            # Saving ends at a barrier, which waits for the other processes. They may have gone, so
            # the barrier is replaced for the moment by a mock that does nothing.
            with patch.object(trainer.strategy, "barrier"):
                self._save(trainer)

    def offer_to_loggers(self, trainer: Trainer) -> None:
        """Have Weights & Biases upload the file, if its logger was made with ``log_model``.

        ``ckb fit`` calls this directly after a fit that has no training loop, and so runs no hook.
        """
        # A logger takes a checkpoint only as the attribute of a ModelCheckpoint. This one saves
        # nothing, and only carries the path, which the logger may not read until the run ends.
        self._offered_checkpoint = ModelCheckpoint()
        self._offered_checkpoint.last_model_path = str(self.path)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.after_save_checkpoint(self._offered_checkpoint)

    def _is_overdue(self, trainer: Trainer) -> bool:
        """Return whether the file is too old, by the first process's clock so that all agree."""
        if trainer.global_step % _STEPS_BETWEEN_CLOCK_CHECKS != 0:
            return False
        age = time.monotonic() - self._last_save_time
        return trainer.strategy.broadcast(age > _SECONDS_BETWEEN_SAVES)

    def _is_scheduled(self, step: int) -> bool:
        if not self.every_n_steps:
            return False
        return step % self.every_n_steps == 0

    def _save(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            with atomic_write(self.path) as temporary:
                trainer.save_checkpoint(temporary, weights_only=False)
                # A plugin may write in the background, and this waits until it has finished.
                trainer.strategy.checkpoint_io.teardown()
        else:
            # Every process has to take part, though only the first writes.
            trainer.save_checkpoint(self.path, weights_only=False)
        self._last_save_time = time.monotonic()
