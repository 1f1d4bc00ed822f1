"""The LightningModules."""

from ckb_lightning.modules.base import AdaptationModule
from ckb_lightning.modules.classifier import CKBClassifier
from ckb_lightning.modules.predictions import Predictions
from ckb_lightning.modules.regressor import CKBRegressor

__all__ = ["AdaptationModule", "CKBClassifier", "CKBRegressor", "Predictions"]
