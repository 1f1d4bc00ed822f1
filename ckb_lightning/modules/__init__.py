"""The LightningModules."""

from ckb_lightning.files import StrPath
from ckb_lightning.modules.base import AdaptationModule
from ckb_lightning.modules.checkpoints import read_checkpoint
from ckb_lightning.modules.classifier import CKBClassifier
from ckb_lightning.modules.predictions import Predictions
from ckb_lightning.modules.regressor import CKBRegressor

__all__ = ["AdaptationModule", "CKBClassifier", "CKBRegressor", "Predictions"]

MODULES: dict[str, type[AdaptationModule]] = {
    "classification": CKBClassifier,
    "regression": CKBRegressor,
}


def load_model(path: StrPath) -> AdaptationModule:
    """A checkpoint's model, whichever its task."""
    checkpoint = read_checkpoint(path)
    return MODULES[checkpoint["ckb"]["task"]].from_saved(checkpoint)
