"""Choosing one scale for all the images of a data set, where their files do not fix one.

An image of over 8 bits does not say which values are black and white: a 12-bit sensor fills a
sixteenth of a 16-bit file. So a fit learns a *pixel range* from its images, and the model keeps it
as ``Schema.pixel_range``. It holds three values: black, white, and the *dimmest peak*. An image's
*peak* is its highest value. When the rows later load an image whose peak lies below the dimmest
peak, they take it to be on another scale, and refuse it.

A *domain* is one data set: the labelled *source*, or the *target* to predict. Below,
``image_ranges`` is an array (images, 2) with the lowest and the highest value of each image of over
8 bits, leaving out its few most extreme pixels.
"""

from collections.abc import Sequence

import numpy as np

from ckb_lightning.readers.alpha_bands import check_no_band_is_taken_for_alpha
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.intensities import MIN_FILLED_FRACTION, RANGE_MARGIN, choose_pixel_range

#: A later image is accepted if its peak, measured from black, is at least the peak of the fit's
#: darkest image divided by this.
_DARKER_THAN_DARKEST = 2
#: A later image is also accepted if its peak, measured from black, is at least the range's width
#: divided by this.
_DARKER_THAN_WHITE = 15


def learn_pixel_range(domains: Sequence[Domain]) -> list[float]:
    """Return the pixel range for a model, from the images of over 8 bits in some domains.

    The domains share one range, so that a darker domain stays darker. If the last of them does not
    suit that range, it is taken to come from another sensor, and the range is chosen for it alone.
    The last has the final say as it is the target, whose kind of image the model is to predict.

    Args:
        domains: The source and then the target. Those with no such images do not count.

    Returns:
        Black, white and the dimmest peak, or an empty list if no image has over 8 bits.

    Raises:
        InputError: If a band of measurements would be read as transparency, and so get no range.
    """
    ranges_by_domain = []
    for domain in domains:
        check_no_band_is_taken_for_alpha(domain)
        image_ranges = domain.rows.intensity_ranges()
        if len(image_ranges):
            ranges_by_domain.append(image_ranges)
    if not ranges_by_domain:
        return []

    *earlier_ranges, last_ranges = ranges_by_domain
    pixel_range = _choose_for(np.concatenate(ranges_by_domain))
    if not _suits(pixel_range, last_ranges):
        pixel_range = _choose_for(last_ranges)

    # A domain from another sensor has no say in the dimmest peak.
    on_same_scale = [ranges for ranges in earlier_ranges if _suits(pixel_range, ranges)]
    on_same_scale.append(last_ranges)
    dimmest_peak = _dimmest_peak(pixel_range, np.concatenate(on_same_scale))
    return [*pixel_range, dimmest_peak]


def apply_pixel_range(domain: Domain, model_range: list[float] | None, is_source: bool) -> None:
    """Set the range in which a domain's images of over 8 bits are read, and add a note of it.

    That is the model's range as a rule. A source from another sensor gets a range of its own, and
    so does any domain if the model's fit had no images of over 8 bits. The rows apply the range as
    they are fetched, and clip the values outside it.

    Args:
        domain: It is changed in place.
        model_range: The model's pixel range. It is empty if the fit had no images of over 8 bits.
            With None, nothing is set, and each image's black and white follow from its own file.
        is_source: Whether the domain is a source.
    """
    if model_range is None:
        return
    # The rows take None for "no range". ``_set_range_by_images`` may replace this below.
    domain.rows.pixel_range = model_range or None

    may_need_own_range = is_source or not model_range
    if may_need_own_range:
        image_ranges = domain.rows.intensity_ranges()
        if len(image_ranges):
            _set_range_by_images(domain, model_range, image_ranges)
            return

    if model_range:
        black, white = model_range[:2]
        domain.notes.append(f"over 8 bits, {black:g} to {white:g} is read as black to white")


def _set_range_by_images(
    domain: Domain, model_range: list[float], image_ranges: np.ndarray
) -> None:
    """Give a domain the model's black and white if its images suit them, and else its own."""
    if model_range and _suits(model_range, image_ranges):
        black, white = model_range[:2]
    else:
        black, white = _choose_for(image_ranges)
    domain.rows.pixel_range = [black, white]  # With no dimmest peak, no image is refused.
    domain.notes.append(f"values from {black:g} to {white:g} are read as black to white")


def _choose_for(image_ranges: np.ndarray) -> list[float]:
    """Return the black and the white of the bit depth that some images' values suggest.

    If the values are negative or would fill little of that range, their own ends are returned.
    """
    lowest, highest = _overall_range(image_ranges)
    return choose_pixel_range(lowest, highest)


def _suits(pixel_range: Sequence[float], image_ranges: np.ndarray) -> bool:
    """Return whether images lie within a range, and would get a useful number of grey levels."""
    black, white = pixel_range[:2]
    width = white - black
    lowest, highest = _overall_range(image_ranges)

    margin = RANGE_MARGIN * width
    is_inside = lowest >= black - margin and highest <= white + margin
    # Images that span only a small part of the range would be left with few of the 256 levels.
    fills_enough = highest - lowest > MIN_FILLED_FRACTION * width
    return is_inside and fills_enough


def _dimmest_peak(pixel_range: Sequence[float], image_ranges: np.ndarray) -> float:
    """Return the value that a later image must reach to count as being on the same scale."""
    black, white = pixel_range
    peak_of_darkest_image = float(image_ranges[:, 1].min())
    by_darkest_image = (peak_of_darkest_image - black) / _DARKER_THAN_DARKEST
    by_width = (white - black) / _DARKER_THAN_WHITE
    return black + min(by_darkest_image, by_width)


def _overall_range(image_ranges: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest value of all the images together."""
    lowest = float(image_ranges[:, 0].min())
    highest = float(image_ranges[:, 1].max())
    return lowest, highest
