"""The recommended method of domain adaptation, with scikit-learn's interface."""

from ckb_lightning.estimators.base import AdaptiveEstimator
from ckb_lightning.estimators.classifier import AdaptiveClassifier
from ckb_lightning.estimators.regressor import AdaptiveRegressor

__all__ = ["AdaptiveClassifier", "AdaptiveEstimator", "AdaptiveRegressor"]
