"""The paper's LightningModule: a network, and a sum of loss terms."""

from ckb_lightning.modules.module import AdaptationModule, CKBClassifier, CKBRegressor

__all__ = ["AdaptationModule", "CKBClassifier", "CKBRegressor"]

MODULES: dict[str, type[AdaptationModule]] = {
    "classification": CKBClassifier,
    "regression": CKBRegressor,
}
