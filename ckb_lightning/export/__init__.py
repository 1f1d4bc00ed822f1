"""A trained model in forms that need neither Lightning nor this package."""

from ckb_lightning.export.original import to_original
from ckb_lightning.export.original_files import export_original
from ckb_lightning.export.writer import export

__all__ = ["export", "export_original", "to_original"]
