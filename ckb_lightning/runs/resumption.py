"""What a checkpoint remembers of its run, so that it alone can continue it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from ckb_lightning.data.cache import digest
from ckb_lightning.prediction.checkpoints import plain_only
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.settings import KEPT

_WATCHING = ("monitor", "mode", "filename", "dirpath", "save_top_k")
_MARKER = "slurm_job"


class SavedRunSettings(Callback):
    """Writes the settings that shape a run into its checkpoints, as plain data."""

    def __init__(
        self,
        settings: dict[str, Any],
        every_n_steps: int | None,
        log_model: Any,
        request: DecisionRequest,
    ) -> None:
        self.settings = plain_only({name: settings.get(name) for name in KEPT})
        self.every_n_steps, self.log_model = every_n_steps, log_model
        self.request = request

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        run: dict[str, Any] = {"save_every_n_steps": self.every_n_steps, "best": []}
        for callback in trainer.checkpoint_callbacks:
            if type(callback) is ModelCheckpoint and callback.monitor:
                run["best"].append(
                    plain_only({name: getattr(callback, name) for name in _WATCHING})
                )
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if isinstance(logger, WandbLogger):
                made = logger.experiment  # A sweep may have given it another project.
                names = {"project": made.project, "entity": made.entity or None, "id": made.id}
                run["wandb"] = names | {"offline": made.offline, "log_model": self.log_model}
        checkpoint["ckb_trainer"], checkpoint["ckb_run"] = self.settings, run
        checkpoint["ckb_wanted"] = self.request.wanted


def best_checkpoints(run: Mapping[str, Any], folder: Path) -> list[Callback]:
    """The earlier run's. Each goes on in its old folder only if that lies beside the new one."""
    callbacks: list[Callback] = []
    for saved in run.get("best", ()):
        best: Any = {name: saved.get(name) for name in _WATCHING}
        beside = Path(str(best["dirpath"])).parents[1:2] == (folder.resolve().parent,)
        callbacks.append(ModelCheckpoint(**best | ({} if beside else {"dirpath": None})))
    return callbacks


def wandb_logger(tracked: Mapping[str, Any], folder: Path) -> WandbLogger:
    """For the W&B run that the checkpoint was logged to."""
    mode: Any = {"mode": "offline"} if tracked["offline"] else {}
    names = {name: tracked[name] for name in ("project", "entity", "id", "log_model")}
    return WandbLogger(save_dir=folder, settings={"console": "off"}, **names, **mode)


def requeued(folder: Path, settings: Mapping[str, Any], first: bool) -> Path | None:
    """Under SLURM, mark a new run's folder, and find where the same job had got to before."""
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return None
    mark, found = f"{job} {digest(repr(settings).encode()).decode()}", []
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        # The other processes have the parent for their folder.
        markers = (folder.parent if first else folder).glob(f"version_*/{_MARKER}")
        found = [x for m in markers if m.read_text() == mark for x in m.parent.glob("*.ckpt")]
    if first:
        (folder / _MARKER).write_text(mark)
    return max(found, key=os.path.getmtime, default=None)
