"""One scale for all the images of a set, where their files do not fix one."""

from collections.abc import Sequence

import numpy as np

from ckb_lightning.errors import InputError
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows
from ckb_lightning.readers.intensities import fitted_range


def learn(domains: Sequence[Domain]) -> list[float]:
    """The range that the last of these is read in. It is empty if all images have 8 bits.

    They share one, so that a darker domain stays darker, unless the last is from another sensor.
    """
    spans = [span for domain in domains if (span := _span(_extents(domain)))]
    if not spans:
        return []
    shared = fitted_range(min(low for low, _ in spans), max(high for _, high in spans))
    return shared if _suits(shared, spans[-1]) else fitted_range(*spans[-1])


def apply(domain: Domain, known: list[float] | None, is_source: bool) -> None:
    """Read its images in the model's ``known`` range. A source from another sensor has its own."""
    if not isinstance(domain.rows, ImageRows) or known is None:
        return
    extents = _extents(domain, None if is_source or not known else 32)
    if not (span := _span(extents)):
        domain.rows.limits = known or None
        return
    own = not known or (is_source and not _suits(known, span))
    low, high = domain.rows.limits = fitted_range(*span) if own else known
    lowest, highest = np.median(extents, 0)
    if highest > 2 * high - low or lowest < 2 * low - high:
        raise InputError(
            f"The images of {domain.name} have values from {span[0]:g} to {span[1]:g}, and the "
            f"model reads {low:g} to {high:g}. Save them on that scale, or fit a new model."
        )
    domain.notes.append(f"values from {low:g} to {high:g} are read as black to white")


def _extents(domain: Domain, most: int | None = None) -> np.ndarray:
    if not isinstance(rows := domain.rows, ImageRows):
        return np.empty((0, 2))
    return rows.extents(range(0, len(rows), -(-len(rows) // most) if most else 1))


def _span(extents: np.ndarray) -> tuple[float, float] | None:
    return (float(extents[:, 0].min()), float(extents[:, 1].max())) if len(extents) else None


def _suits(limits: Sequence[float], span: tuple[float, float]) -> bool:
    """Whether the values lie within the limits, and would have a useful number of grey levels."""
    width = limits[1] - limits[0]
    inside = span[0] >= limits[0] - 0.05 * width and span[1] <= limits[1] + 0.05 * width
    return inside and span[1] - span[0] > width / 4
