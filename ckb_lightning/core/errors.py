"""How the package tells users about their own mistakes."""

import difflib
import signal
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType


class InputError(ValueError):
    """A problem with a file, a setting or the installation. The message names the remedy."""


class Stopped(SystemExit):
    """A fit was ended by a signal. The exit status is the shell's for that signal."""

    def __init__(self, cause: signal.Signals, checkpoint: Path) -> None:
        super().__init__(128 + cause)
        self.cause, self.checkpoint = cause, checkpoint


class InputWarning(UserWarning):
    """Something about the data or the run that the user should know."""


@dataclass(frozen=True)
class Issue:
    """Something that the user should know about a fit or a batch.

    Attributes:
        code: A stable name for its kind. The manual has a section for each.
        message: What was found, and what to do.
    """

    code: str
    message: str


_NOTED: ContextVar[list[str] | None] = ContextVar("noted", default=None)


@contextmanager
def noting(messages: list[str]) -> Iterator[None]:
    """Each new warning within the block is also added to the ``messages``."""
    token = _NOTED.set(messages)
    try:
        yield
    finally:
        _NOTED.reset(token)


def warn(message: str) -> None:
    if (noted := _NOTED.get()) is not None and message not in noted:
        noted.append(message)
    warnings.warn(message, InputWarning, stacklevel=2)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module.split('.')[0]}. Install the '{extra}' extra: "
            f"pip install 'ckb-lightning[{extra}]'"
        ) from error


def listing(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def figure(value: float, sign: str = "") -> str:
    """An error in the labels' units, to about four digits and with no exponent."""
    return format(value, f"{sign},.0f" if abs(value) >= 1000 else f"{sign}.4g")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint at the nearest known name, or an empty string."""
    folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.65)
    return f" (did you mean '{folded[close[0]]}'?)" if close else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
