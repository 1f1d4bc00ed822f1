"""What a checkpoint remembers of its run, so that the checkpoint alone can continue it.

Lightning saves the weights and the progress. The callback ``SavedRunSettings`` adds three entries:

- ``ckb_trainer``: the Trainer's settings that shape the run.
- ``ckb_run``: how the run saves checkpoints, and which Weights & Biases (W&B) run it logs to.
- ``ckb_wanted``: any rate, such as a recall, for which the fit is to choose a threshold.

The functions here rebuild the callbacks and the logger from ``ckb_run``, and find the checkpoint of
a job that SLURM has requeued.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from ckb_lightning.data.cache import digest
from ckb_lightning.prediction.checkpoints import Checkpoint, plain_only
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.folders import is_first_process

#: The values of ``WandbLogger``'s ``log_model``, which says whether checkpoints are uploaded.
LogModel = bool | Literal["all"]

#: The Trainer's settings that shape a run, and that a checkpoint therefore keeps.
SAVED_TRAINER_SETTINGS = (
    "max_epochs",
    "max_steps",
    "min_epochs",
    "min_steps",
    "precision",
    "log_every_n_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "check_val_every_n_epoch",
    "val_check_interval",
    "limit_train_batches",
    "limit_val_batches",
    "devices",
    "num_nodes",
    "sync_batchnorm",
)
#: The arguments from which a ``ModelCheckpoint`` that keeps the best epoch is rebuilt.
_MODEL_CHECKPOINT_ARGUMENTS = ("monitor", "mode", "filename", "dirpath", "save_top_k")
#: The file in a run's folder that says which SLURM job wrote it.
_SLURM_MARKER = "slurm_job"


class SavedWandbRun(TypedDict):
    """The W&B run that a fit logged to, with what is needed to go on logging to it."""

    project: str
    entity: str | None
    id: str
    offline: bool
    log_model: LogModel


class SavedRun(TypedDict, total=False):
    """A checkpoint's entry ``ckb_run``.

    Attributes:
        save_every_n_steps: How often ``last.ckpt`` is saved besides every epoch, or None for never.
        best: The arguments of each ``ModelCheckpoint`` that monitors a score.
        wandb: The W&B run, if the fit logged to one.
    """

    save_every_n_steps: int | None
    best: list[dict[str, Any]]
    wandb: SavedWandbRun


class SavedRunSettings(Callback):
    """A callback that writes a run's settings into its checkpoints, as numbers, text and lists.

    Args:
        settings: The Trainer's arguments. Only the ``SAVED_TRAINER_SETTINGS`` are kept.
        every_n_steps: How often ``last.ckpt`` is saved besides every epoch, or None for never.
        log_model: Whether the W&B logger uploads checkpoints.
        request: The user's positive class and threshold. Only a wanted rate is kept here, as the
            model saves the rest itself.
    """

    def __init__(
        self,
        settings: Mapping[str, object],
        every_n_steps: int | None,
        log_model: LogModel,
        request: DecisionRequest,
    ) -> None:
        # ``plain_only`` keeps None, numbers, text, and lists of text and integers.
        self.settings = plain_only({name: settings.get(name) for name in SAVED_TRAINER_SETTINGS})
        self.every_n_steps = every_n_steps
        self.log_model = log_model
        self.request = request

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add the three entries. The Trainer calls this, and so does a fit that has no loop."""
        run: SavedRun = {
            "save_every_n_steps": self.every_n_steps,
            "best": _describe_best_checkpoint_callbacks(trainer),
        }
        if trainer.is_global_zero:  # Only the first process has a W&B run.
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger):
                    run["wandb"] = self._describe_wandb_run(logger)

        checkpoint["ckb_trainer"] = self.settings
        checkpoint["ckb_run"] = run
        checkpoint["ckb_wanted"] = self.request.wanted_rate  # Such as {"wanted_recall": 0.9}, or {}

    def _describe_wandb_run(self, logger: WandbLogger) -> SavedWandbRun:
        # W&B's own run object is asked, as a sweep may have overridden the logger's project.
        wandb_run = logger.experiment
        return {
            "project": wandb_run.project,
            "entity": wandb_run.entity or None,
            "id": wandb_run.id,
            "offline": wandb_run.offline,
            "log_model": self.log_model,
        }


def _describe_best_checkpoint_callbacks(trainer: Trainer) -> list[dict[str, Any]]:
    """Return the arguments of each ``ModelCheckpoint`` that monitors a score."""
    descriptions = []
    for callback in trainer.checkpoint_callbacks:
        # A subclass is left out, as these arguments would not rebuild it.
        if type(callback) is ModelCheckpoint and callback.monitor:
            arguments = {name: getattr(callback, name) for name in _MODEL_CHECKPOINT_ARGUMENTS}
            descriptions.append(plain_only(arguments))
    return descriptions


def saved_run_of(checkpoint: Checkpoint | None) -> SavedRun:
    """Return what a checkpoint remembers of its run. With no checkpoint, the result is empty."""
    if checkpoint is None:
        return {}
    return checkpoint.get("ckb_run", {})


def rebuild_best_checkpoint_callbacks(earlier_run: SavedRun, folder: Path) -> list[Callback]:
    """Return the ``ModelCheckpoint`` callbacks of an earlier run, for the run that resumes it.

    Each goes on writing where it did only if the earlier run's folder lies beside the new
    ``folder``. Otherwise its ``dirpath`` is left unset, and the caller points it into ``folder``.
    """
    callbacks: list[Callback] = []
    for saved in earlier_run.get("best", []):
        arguments: dict[str, Any] = {name: saved.get(name) for name in _MODEL_CHECKPOINT_ARGUMENTS}

        # By default the dirpath is ROOT/version_N/checkpoints, and the new folder ROOT/version_M.
        # ``str`` turns a dirpath of None into a path with one parent, which fails the test.
        parents = Path(str(arguments["dirpath"])).parents
        has_same_root = len(parents) > 1 and parents[1] == folder.resolve().parent
        if not has_same_root:
            arguments["dirpath"] = None
        callbacks.append(ModelCheckpoint(**arguments))
    return callbacks


def rebuild_wandb_logger(wandb_run: SavedWandbRun, folder: Path) -> WandbLogger:
    """Return a logger that continues a W&B run, and keeps its local files in ``folder``."""
    init_arguments: dict[str, Any] = {}
    if wandb_run["offline"]:
        init_arguments["mode"] = "offline"
    return WandbLogger(
        save_dir=folder.absolute(),  # W&B's service may have another working folder.
        project=wandb_run["project"],
        entity=wandb_run["entity"],
        id=wandb_run["id"],
        log_model=wandb_run["log_model"],
        **init_arguments,
    )


def track_slurm_job(folder: Path, settings: Mapping[str, object]) -> Path | None:
    """Mark a new run's folder with its SLURM job, and find where a requeued job had got to.

    A requeued job runs the same command again, and so gets a new folder. The mark lets it find its
    earlier folders. Outside SLURM, this does nothing.

    Args:
        folder: The new run's folder. Any process but the first has the parent folder instead.
        settings: The run's settings. They are part of the mark, as one job may run several fits.

    Returns:
        The latest checkpoint with the same mark if the job was requeued, and otherwise None.
    """
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id is None:
        return None
    settings_digest = digest(repr(settings).encode()).decode()
    mark = f"{job_id} {settings_digest}"

    checkpoints: list[Path] = []
    restart_count = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if restart_count:
        root = folder.parent if is_first_process() else folder
        for marker in root.glob(f"version_*/{_SLURM_MARKER}"):
            if marker.read_text() == mark:
                checkpoints.extend(marker.parent.glob("*.ckpt"))

    if is_first_process():
        (folder / _SLURM_MARKER).write_text(mark)
    return max(checkpoints, key=os.path.getmtime, default=None)
