"""The recommended method for a network that trains: one callback for any LightningModule."""

from ckb_lightning.self_training.callback import SelfTraining

__all__ = ["SelfTraining"]
