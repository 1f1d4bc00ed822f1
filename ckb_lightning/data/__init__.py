"""Paired loading of a labelled source and an unlabelled target."""

from ckb_lightning.data.module import PairedDataModule

__all__ = ["PairedDataModule"]
