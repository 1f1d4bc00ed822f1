"""A soft threshold. The method's rules use it so that no small change in the data flips them."""

from typing import NamedTuple


class Ramp(NamedTuple):
    """A function that is 0 up to ``start``, rises in a straight line, and is 1 from ``end`` on.

    Example:
        >>> ramp = Ramp(2, 4)
        >>> ramp(1), ramp(3), ramp(5)
        (0, 0.5, 1)
    """

    start: float
    end: float

    def __call__(self, value: float) -> float:
        fraction = (value - self.start) / (self.end - self.start)
        return min(max(fraction, 0), 1)
