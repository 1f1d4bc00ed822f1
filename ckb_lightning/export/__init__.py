"""A trained model in formats that need neither Lightning nor this package."""

from ckb_lightning.export.writer import export

__all__ = ["export"]
