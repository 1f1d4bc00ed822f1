"""Lightning callbacks that write a run's checkpoint, predictions, summary and pictures."""

from ckb_lightning.callbacks.checkpoint import LastCheckpoint
from ckb_lightning.callbacks.predictions import PredictionWriter
from ckb_lightning.callbacks.report import FitReport

__all__ = ["FitReport", "LastCheckpoint", "PredictionWriter"]
