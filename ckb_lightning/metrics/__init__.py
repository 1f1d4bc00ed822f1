"""torchmetrics for whole data sets: the CKB distance, and scores that need no labels."""

from ckb_lightning.metrics.distance import ConditionalKernelBures
from ckb_lightning.metrics.label_free import BNM, ClassAMI, InformationMaximisation

__all__ = ["BNM", "ClassAMI", "ConditionalKernelBures", "InformationMaximisation"]
