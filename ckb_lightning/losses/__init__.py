"""Loss classes for any PyTorch loop, and the terms that make up a model's objective.

A class named ``...Loss`` is a plain ``nn.Module`` that takes tensors. A class named ``...Term`` is
a ``LossTerm``, which a ``CKBClassifier`` or a ``CKBRegressor`` takes under ``losses``, and which
that model weights, starts and logs. Every term takes the ``weight`` and the ``start`` that
``LossTerm`` describes.
"""

# Every class of these files without a leading underscore is exported, so a new term needs no line
# here. ``__all__`` leaves out the functions, and the classes that they import from elsewhere.
from ckb_lightning.losses.adversarial import *  # noqa: F403
from ckb_lightning.losses.alignment import *  # noqa: F403
from ckb_lightning.losses.contrastive import *  # noqa: F403
from ckb_lightning.losses.distances import *  # noqa: F403
from ckb_lightning.losses.spherical import *  # noqa: F403
from ckb_lightning.losses.symmetric import *  # noqa: F403
from ckb_lightning.losses.term import *  # noqa: F403
from ckb_lightning.losses.uncertainty import *  # noqa: F403

__all__ = sorted(
    name
    for name, value in globals().items()
    if isinstance(value, type) and value.__module__.startswith(__name__)
)
