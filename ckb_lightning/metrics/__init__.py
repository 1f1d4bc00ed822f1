"""torchmetrics for whole data sets: the distance, and scores that need no target labels."""

from ckb_lightning.metrics.distance import ConditionalKernelBures
from ckb_lightning.metrics.label_free import BNM, ClassAMI, InformationMaximisation

__all__ = ["BNM", "ClassAMI", "ConditionalKernelBures", "InformationMaximisation"]
