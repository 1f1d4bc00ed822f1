"""Squared distances between two samples, as differentiable functions of torch tensors.

``conditional_kernel_bures`` (CKB) is the distance that this package is named after. The others are
its special cases, other distances between domains, and two measures of how undecided predictions
are. ``sample_pixels`` makes a sample of a feature map. The distances compute in at least float32
with autocast off, and return float64 only for float64 input.
"""

from ckb_lightning.functional._polar import Solver as Solver
from ckb_lightning.functional.distances import bures, conditional_kernel_bures, kernel_bures, mmd
from ckb_lightning.functional.pixels import sample_pixels
from ckb_lightning.functional.relatives import classwise_mmd, classwise_ot, coral, label_mmd
from ckb_lightning.functional.uncertainty import class_confusion, entropy

__all__ = [
    "bures",
    "class_confusion",
    "classwise_mmd",
    "classwise_ot",
    "conditional_kernel_bures",
    "coral",
    "entropy",
    "kernel_bures",
    "label_mmd",
    "mmd",
    "sample_pixels",
]
