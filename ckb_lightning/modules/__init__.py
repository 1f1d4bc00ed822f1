"""The LightningModule, and the callback that self-trains it or any other."""

from torch import nn

from ckb_lightning.files import StrPath
from ckb_lightning.modules.checkpoints import read_checkpoint, restore
from ckb_lightning.modules.module import AdaptationModule, CKBClassifier, CKBRegressor
from ckb_lightning.modules.predictions import Predictions

__all__ = ["AdaptationModule", "CKBClassifier", "CKBRegressor", "Predictions"]

MODULES: dict[str, type[AdaptationModule]] = {
    "classification": CKBClassifier,
    "regression": CKBRegressor,
}


def load_model(path: StrPath, backbone: nn.Module | None = None) -> AdaptationModule:
    """A checkpoint's model, whichever its task."""
    checkpoint = read_checkpoint(path)
    return restore(
        MODULES[checkpoint["ckb"]["task"]],
        checkpoint,
        {} if backbone is None else {"backbone": backbone},
    )
