"""After a fit: did it work, which predictions can be accepted, and what should be labelled?

These functions judge a fitted model on data, and return numbers and rows.
"""

from ckb_lightning.advice.guarantees import accept_above, accuracy_interval
from ckb_lightning.advice.suggestions import suggest

__all__ = ["accept_above", "accuracy_interval", "suggest"]
