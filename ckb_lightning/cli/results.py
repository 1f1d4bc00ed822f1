"""The released home of ``runs.results``."""

from ckb_lightning.runs.results import markdown_table, read_results, write_tables  # noqa: F401
