"""After a fit: did it work, which predictions can be accepted, and what should be labelled?"""

from ckb_lightning.advice.guarantees import accept_above, accuracy_interval
from ckb_lightning.advice.suggestions import suggest

__all__ = ["accept_above", "accuracy_interval", "suggest"]
