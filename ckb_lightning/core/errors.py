"""How the package tells users about problems: errors, warnings, and the issues in a report."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

#: Ends the refusal of labels that only a user's own network can learn.
MULTI_LABEL_REMEDY = (
    "Multi-label data and masks need a network of your own, and ckb_lightning.adapt_model."
)


class InputError(ValueError):
    """A problem with a file, a setting or the installation. The message names the remedy."""


class InputWarning(UserWarning):
    """Something about the data or the run that the user should know."""


class Stopped(SystemExit):
    """Raised when a signal ends a fit. The exit status is the shell's for that signal.

    Attributes:
        cause: The signal.
        checkpoint: The file from which the fit can go on. It may not exist yet.
    """

    def __init__(self, cause: signal.Signals, checkpoint: Path) -> None:
        super().__init__(128 + cause)  # A shell reports 128 plus the signal's number.
        self.cause = cause
        self.checkpoint = checkpoint


@dataclass(frozen=True)
class Issue:
    """Something that the user should know about a fit or a batch.

    Attributes:
        code: A stable name for its kind. The manual has a section for each.
        message: What was found, and what to do.
    """

    code: str
    message: str


_RECORDED_WARNINGS: ContextVar[list[str] | None] = ContextVar("recorded_warnings", default=None)


def warn(message: str) -> None:
    """Issue an ``InputWarning``, and record its message if ``recording_warnings`` is active."""
    recorded = _RECORDED_WARNINGS.get()
    if recorded is not None and message not in recorded:
        recorded.append(message)
    warnings.warn(message, InputWarning, stacklevel=2)


@contextmanager
def recording_warnings(messages: list[str]) -> Iterator[None]:
    """Append each distinct message that ``warn`` is given within the block to ``messages``.

    The warnings are still issued. The list lets a run's report repeat them.
    """
    token = _RECORDED_WARNINGS.set(messages)
    try:
        yield
    finally:
        _RECORDED_WARNINGS.reset(token)


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The module's full name.
        extra: The extra of this package that installs it.
        purpose: What needs it, as the first words of the message "... needs <package>".

    Raises:
        InputError: If it is not installed. The message gives the command that installs it.
    """
    try:
        return import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise InputError(
            f"{purpose} needs {package}. Install the '{extra}' extra: "
            f"pip install 'ckb-lightning[{extra}]'"
        ) from error
