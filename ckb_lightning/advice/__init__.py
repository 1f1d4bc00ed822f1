"""After a fit: did it work, which predictions can be accepted, and what should be labelled?"""

from ckb_lightning.advice.checking import accept_above, accuracy_interval
from ckb_lightning.advice.suggesting import suggest

__all__ = ["accept_above", "accuracy_interval", "suggest"]
