"""Mapping the values of an image of over 8 bits to the 256 grey levels that a network gets.

A *pixel range* is the pair of values that are read as black and as white. A model's range has a
third value, the *dimmest peak*: an image whose highest value lies below that is far darker than any
that the model was trained on. A *hot pixel* is a sensor's fault, with a value far beyond the rest.
This module is the arithmetic. ``pixel_ranges.py`` applies it to whole data sets.
"""

import math
from collections.abc import Sequence

import numpy as np

from ckb_lightning.core.errors import InputError
from ckb_lightning.readers.domain import WHITE

#: Values must span this fraction of a pixel range, or it would leave them too few grey levels.
MIN_FILLED_FRACTION = 0.25
#: Values suit a pixel range if they pass either end by no more than this fraction of its width.
RANGE_MARGIN = 0.05

#: Values still fit a range such as 0 to 255 if they pass either end by this fraction of it.
_OVERSHOOT = 0.01
#: An image is on another scale if over this fraction of its values do not suit a model's range.
#: Hot pixels and highlights cover far less.
_MAX_CLIPPED_FRACTION = 0.25
#: The values by which an image marks a pixel that has no data.
_NO_DATA_CODES = (-9999, -32768)
#: Values of this size or more, of either sign, mark a pixel that has no data.
_NO_DATA_MAGNITUDE = 1e30
#: An image's lowest and highest values are taken at these quantiles, which leaves out hot pixels.
_RANGE_QUANTILES = (0.0005, 0.9995)
#: The quantiles of a large image are estimated from about this many of its values.
_QUANTILE_SAMPLE_SIZE = 2**18


def robust_range(values: np.ndarray) -> tuple[float, float]:
    """Return an image's lowest and highest value, ignoring hot pixels and pixels with no data.

    Both are NaN if no pixel has data.
    """
    sample = _sample_values(values)
    if not sample.size:
        return math.nan, math.nan
    lowest, highest = np.quantile(sample, _RANGE_QUANTILES)
    return float(lowest), float(highest)


def _sample_values(values: np.ndarray) -> np.ndarray:
    """Return the values of the pixels that have data, or for a large image an even sample."""
    has_data = (np.abs(values) < _NO_DATA_MAGNITUDE) & ~np.isin(values, _NO_DATA_CODES)
    usable = values[has_data]

    stride = usable.size // _QUANTILE_SAMPLE_SIZE
    # The stride is made odd. It is 0 for a small image, and any other even stride would miss at
    # least every second column of an image whose width is even.
    if stride % 2 == 0:
        stride += 1
    return usable[::stride]


def choose_pixel_range(lowest: float, highest: float) -> list[float]:
    """Return the black and the white for values that lie between ``lowest`` and ``highest``.

    They are those of the bit depth that the values suggest, so that a dark image stays dark. If
    the values are clearly negative or would fill little of that depth's range, black and white are
    ``lowest`` and ``highest``. An image of one value that is not negative keeps the depth's range.

    Example:
        >>> choose_pixel_range(100.0, 3000.0)
        [0.0, 4095.0]
        >>> choose_pixel_range(2900.0, 3000.0)
        [2900.0, 3000.0]
    """
    if highest <= 1 + _OVERSHOOT:  # The values are taken for floats from 0 to 1.
        white = 1.0
    else:
        bit_depth = math.ceil(math.log2(highest + 1))
        white = 2.0**bit_depth - 1

    starts_at_zero = lowest >= -_OVERSHOOT * white
    fills_enough = highest - lowest >= MIN_FILLED_FRACTION * white
    is_constant = highest == lowest
    if starts_at_zero and (fills_enough or is_constant):
        return [0.0, white]
    return [lowest, max(highest, lowest + 1e-6)]  # The width is divided by, and must not be 0.


def fits_zero_to(white: float, lowest: float, highest: float) -> bool:
    """Return whether values from ``lowest`` to ``highest`` lie about between 0 and ``white``."""
    return highest <= (1 + _OVERSHOOT) * white and lowest >= -_OVERSHOOT * white


def to_grey_levels(values: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    """Return an image's values as uint8. Those outside the range are clipped, and NaN is black.

    Args:
        values: The image, of any shape. An infinite value becomes black too.
        pixel_range: The values of black and of white, and for a model's range the dimmest peak.

    Raises:
        InputError: If the range is a model's, and the image is plainly on another scale.
    """
    has_dimmest_peak = len(pixel_range) == 3
    if has_dimmest_peak:
        _check_same_scale(values, pixel_range)

    black, white = pixel_range[:2]
    scaled = np.nan_to_num((values - black) / (white - black), posinf=0, neginf=0)
    return (scaled.clip(0, 1) * WHITE).round().astype(np.uint8)


def _check_same_scale(values: np.ndarray, pixel_range: Sequence[float]) -> None:
    """Refuse an image that is far too dark, overshoots by the range's width, or is much clipped."""
    black, white, dimmest_peak = pixel_range
    sample = _sample_values(values)
    lowest, highest = robust_range(sample)

    margin = RANGE_MARGIN * (white - black)
    n_clipped = np.count_nonzero((sample < black - margin) | (sample > white + margin))
    is_much_clipped = n_clipped > _MAX_CLIPPED_FRACTION * sample.size
    is_far_above = highest > 2 * white - black
    is_far_below = lowest < 2 * black - white
    is_too_dark = lowest < highest < dimmest_peak  # An image of one value never counts as dark.
    if is_far_above or is_far_below or is_too_dark or is_much_clipped:
        # The message is a fragment, as the reader of image files quotes it after the file's path.
        raise InputError(
            f"values from {lowest:g} to {highest:g}, where the model reads {black:g} to {white:g}; "
            "save it on that scale, or fit a new model"
        )
