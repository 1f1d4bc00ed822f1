"""Keeping the command line's output short, by trimming warnings and Lightning's log.

``ckb --help`` imports this file, so it must not import torch.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from ckb_lightning.core.errors import InputWarning
from ckb_lightning.core.phrases import printable

#: Patterns of libraries' warnings that do not apply here, or that only their authors can act on.
_IGNORED_WARNINGS = (
    r".*smaller than the logging interval",
    r".*isinstance\(treespec, LeafSpec\)",
    r"Experiment logs directory .* exists and is not empty",
    r"Found \d+ module\(s\) in eval mode",
    r"There is a wandb run already in progress",
    r".*No device id is provided via",
    r"The '\w+' attribute with value \w+ was provided to the `Field\(\)`",
)
_LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")


@contextmanager
def concise_warnings() -> Iterator[None]:
    """Print each of this package's warnings once, as a single line, within the block.

    Other libraries' warnings are shown as usual, except for the ``_IGNORED_WARNINGS``.
    """
    show_as_usual = warnings.showwarning
    shown_messages: set[str] = set()

    def show_warning(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if not issubclass(category, InputWarning):
            show_as_usual(message, category, filename, lineno, file, line)
        elif str(message) not in shown_messages:
            shown_messages.add(str(message))
            print(f"warning: {printable(str(message))}", file=sys.stderr)

    with warnings.catch_warnings():  # It restores the filters and showwarning afterwards.
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        warnings.showwarning = show_warning
        yield


def quieten_lightning() -> None:
    """Hide Lightning's banners and tips. Call this after importing it, which sets its own level."""
    for name in _LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
