"""The recommended method for a network that trains: one callback for any LightningModule.

Start with ``callback.py``. The callback fits a ``Teacher``, which gives the target its
pseudo-labels, and reaches the module that learns them through an adapter, the ``Trainee``.
"""

from ckb_lightning.self_training.callback import SelfTraining

__all__ = ["SelfTraining"]
