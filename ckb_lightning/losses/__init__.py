"""Loss classes for any PyTorch loop, and the terms that make up a model's objective."""

from ckb_lightning.losses.adversarial import CDANTerm, DANNTerm
from ckb_lightning.losses.alignment import (
    BuresTerm,
    CKBTerm,
    ClasswiseMMDTerm,
    ClasswiseOTTerm,
    CORALTerm,
    KernelBuresTerm,
    LabelMMDTerm,
    MMDTerm,
)
from ckb_lightning.losses.distances import BuresLoss, CKBLoss, KernelBuresLoss, MMDLoss
from ckb_lightning.losses.neighbours import NeighbourTerm
from ckb_lightning.losses.term import Context, DomainOutput, LossTerm
from ckb_lightning.losses.uncertainty import EntropyTerm, MCCTerm

__all__ = [
    "BuresLoss",
    "BuresTerm",
    "CDANTerm",
    "CKBLoss",
    "CKBTerm",
    "CORALTerm",
    "ClasswiseMMDTerm",
    "ClasswiseOTTerm",
    "Context",
    "DANNTerm",
    "DomainOutput",
    "EntropyTerm",
    "KernelBuresLoss",
    "KernelBuresTerm",
    "LabelMMDTerm",
    "LossTerm",
    "MCCTerm",
    "MMDLoss",
    "MMDTerm",
    "NeighbourTerm",
]
