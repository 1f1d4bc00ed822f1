"""``adapt_model``, which adapts a user's trained network and gives it back as its own class."""

from ckb_lightning.model_adaptation.adapt import adapt_model

__all__ = ["adapt_model"]
