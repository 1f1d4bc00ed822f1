"""A trained model in formats that need neither Lightning nor this package."""

from ckb_lightning.export.writing import export

__all__ = ["export"]
