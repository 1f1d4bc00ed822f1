"""The released home of ``runs.configs``."""

from ckb_lightning.runs.configs import FOLDER, find_config, shipped_names  # noqa: F401
