"""How a message spells a setting: as a Python argument, or as a flag of the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_AS_FLAGS: ContextVar[bool] = ContextVar("settings_as_flags", default=False)


@contextmanager
def settings_as_flags() -> Iterator[None]:
    """Spell settings as the command line does, in every message made within the block."""
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


def model_setting(name: str) -> str:
    """Return the name of one of the model's settings as the user would type it."""
    if _AS_FLAGS.get():
        return f"--model.{name}"
    return name


def setting(name: str, value: bool | int | list[str] | None = None) -> str:
    """Return a data setting as the user would type it, or only its name if ``value`` is None.

    Example:
        >>> setting("dayfirst", True)
        'dayfirst=True'
        >>> with settings_as_flags():
        ...     setting("dayfirst", True)
        '--data.dayfirst true'
    """
    if _AS_FLAGS.get():
        return _as_flag(name, value)
    if value is None:
        return name
    return f"{name}={value!r}"


def _as_flag(name: str, value: bool | int | list[str] | None) -> str:
    if value is None:
        return f"--data.{name}"
    if isinstance(value, list):
        items = ",".join(value)
        return f"--data.{name} '[{items}]'"
    return f"--data.{name} {str(value).lower()}"


def regression_setting() -> str:
    """Return what the user types to predict numbers in place of classes."""
    if _AS_FLAGS.get():
        return "--config regression"
    return "AdaptiveRegressor or CKBRegressor"
