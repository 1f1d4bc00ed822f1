"""Small pieces of text that many messages are built from."""

import difflib
import re
from collections.abc import Iterable

#: How alike two names must be, by difflib's ratio, for one to be suggested in place of the other.
_MIN_SIMILARITY = 0.65
#: Another library's error is quoted up to this many characters.
_MAX_QUOTED_CHARACTERS = 200


def short_list(names: Iterable[object], limit: int = 5) -> str:
    """Return one string with the first few names, and a count of the rest.

    Example:
        >>> short_list(["ant", "bee", "cat", "dog"], limit=2)
        'ant, bee and 2 more'
    """
    words = [str(name) for name in names]
    shown = ", ".join(words[:limit])
    if len(words) > limit:
        return f"{shown} and {len(words) - limit} more"
    return shown


def format_amount(value: float, sign: str = "") -> str:
    """Format a number with four significant digits or, from 1,000 on, as a whole number.

    With ``sign="+"``, a positive number gets its sign too.

    Example:
        >>> format_amount(0.123456), format_amount(123456.7, "+")
        ('0.1235', '+123,457')
    """
    if abs(value) >= 1000:
        return f"{value:{sign},.0f}"
    return f"{value:{sign}.4g}"


def format_share(fraction: float) -> str:
    """Format a fraction as a whole percentage, or with one decimal if it is under 1%.

    Example:
        >>> format_share(0.412), format_share(0.004)
        ('41%', '0.4%')
    """
    if 0 < fraction < 0.01:
        return f"{fraction:.1%}"
    return f"{fraction:.0%}"


def printable(text: str) -> str:
    r"""Return a text in which each control character is spelt out, so that no terminal obeys it.

    Example:
        >>> print(printable("red\x1b[31m"))
        red\x1b[31m
    """
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def did_you_mean(name: str, known_names: Iterable[str]) -> str:
    """Return a hint at the known name that is most like ``name``, or "" if none is like it.

    Example:
        >>> did_you_mean("lable", ["Label", "size"])
        " (did you mean 'Label'?)"
    """
    by_folded_name = {known.casefold(): known for known in known_names}
    matches = difflib.get_close_matches(
        name.casefold(), by_folded_name, n=1, cutoff=_MIN_SIMILARITY
    )
    if not matches:
        return ""
    return f" (did you mean '{by_folded_name[matches[0]]}'?)"


def first_line(error: BaseException) -> str:
    """Return the start of another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:_MAX_QUOTED_CHARACTERS]
