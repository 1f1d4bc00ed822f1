"""The released home of ``default_precision``."""

from ckb_lightning.runs.run import default_precision  # noqa: F401
