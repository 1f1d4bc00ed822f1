"""The package's LightningModule: a network, trained on a weighted sum of loss terms.

Start with ``compute_loss`` in ``module.py``. By default it is the objective of *the paper*: Luo and
Ren, "Conditional Bures Metric for Domain Adaptation" (CVPR 2021).
"""

from ckb_lightning.modules.module import AdaptationModule, CKBClassifier, CKBRegressor

__all__ = ["AdaptationModule", "CKBClassifier", "CKBRegressor"]

#: The module's class for each task, by the task's name.
MODULES: dict[str, type[AdaptationModule]] = {
    "classification": CKBClassifier,
    "regression": CKBRegressor,
}
