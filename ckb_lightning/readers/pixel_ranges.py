"""One scale for all the images of a set, where their files do not fix one."""

from collections.abc import Sequence

import numpy as np

from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.intensities import fitted_range


def learn(domains: Sequence[Domain]) -> list[float]:
    """``Schema.pixel_range``, for the last of these that has images of over 8 bits.

    They share one, so that a darker domain stays darker, unless the last is from another sensor.
    """
    extents = [found for domain in domains if len(found := domain.rows.extents())]
    if not extents:
        return []
    shared = fitted_range(*_span(np.concatenate(extents)))
    low, high = shared if _suits(shared, extents[-1]) else fitted_range(*_span(extents[-1]))
    kept = [found for found in extents[:-1] if _suits((low, high), found)] + extents[-1:]
    dimmest = float(np.concatenate(kept)[:, 1].min())
    return [low, high, low + min((dimmest - low) / 2, (high - low) / 15)]


def apply(domain: Domain, known: list[float] | None, is_source: bool) -> None:
    """Read its images in the model's ``known`` range. A source from another sensor has its own."""
    if known is None:
        return
    domain.rows.limits = known or None
    if (is_source or not known) and len(extents := domain.rows.extents()):
        limits = known[:2] if known and _suits(known, extents) else fitted_range(*_span(extents))
        domain.rows.limits = limits
        domain.notes.append("values from {:g} to {:g} are read as black to white".format(*limits))
    elif known:
        domain.notes.append("over 8 bits, {:g} to {:g} is read as black to white".format(*known))


def _span(extents: np.ndarray) -> tuple[float, float]:
    return float(extents[:, 0].min()), float(extents[:, 1].max())


def _suits(limits: Sequence[float], extents: np.ndarray) -> bool:
    """Whether the values lie within the limits, and would have a useful number of grey levels."""
    (low, high), width = _span(extents), limits[1] - limits[0]
    inside = low >= limits[0] - 0.05 * width and high <= limits[1] + 0.05 * width
    return inside and high - low > width / 4
