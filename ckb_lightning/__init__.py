"""Unsupervised domain adaptation with the Conditional Kernel Bures distance."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckb_lightning.core.errors import InputError
    from ckb_lightning.data.module import PairedDataModule
    from ckb_lightning.estimators import AdaptiveClassifier, AdaptiveRegressor
    from ckb_lightning.kernels import GaussianKernel, LinearKernel
    from ckb_lightning.losses import CKBLoss
    from ckb_lightning.metrics import ConditionalKernelBures
    from ckb_lightning.model_adaptation import adapt_model
    from ckb_lightning.modules import CKBClassifier, CKBRegressor
    from ckb_lightning.prediction.predictor import Predictor
    from ckb_lightning.runs.run import from_config
    from ckb_lightning.runs.serving import monitor
    from ckb_lightning.self_training import SelfTraining, Teacher

__version__ = "0.4.0"

__all__ = [
    "AdaptiveClassifier",
    "AdaptiveRegressor",
    "CKBClassifier",
    "CKBLoss",
    "CKBRegressor",
    "ConditionalKernelBures",
    "GaussianKernel",
    "InputError",
    "LinearKernel",
    "PairedDataModule",
    "Predictor",
    "SelfTraining",
    "Teacher",
    "adapt_model",
    "from_config",
    "monitor",
]

# Names load on first use, so the loss alone does not pay for importing Lightning.
_HOMES = {
    "AdaptiveClassifier": "estimators",
    "AdaptiveRegressor": "estimators",
    "CKBClassifier": "modules",
    "CKBLoss": "losses",
    "CKBRegressor": "modules",
    "ConditionalKernelBures": "metrics",
    "GaussianKernel": "kernels",
    "InputError": "core.errors",
    "LinearKernel": "kernels",
    "PairedDataModule": "data.module",
    "Predictor": "prediction.predictor",
    "SelfTraining": "self_training",
    "Teacher": "self_training",
    "adapt_model": "model_adaptation",
    "from_config": "runs.run",
    "monitor": "runs.serving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
