"""Laying a transparent image on a ground that does not hide it.

The *ink* is what an image shows: its pixels, each weighted by its opacity. The *ground* is the
shade of grey that fills the rest. Any one ground would hide the ink of its own colour, as white
does a white symbol, so each image gets a ground that its ink stands out from.
"""

import numpy as np
from PIL import Image

from ckb_lightning.readers.domain import WHITE

#: A ground hides a pixel whose channels all differ from it by fewer grey levels than this.
_MIN_CONTRAST = 32
#: The grounds to choose from. They lie about ``_MIN_CONTRAST`` apart.
_GROUNDS = np.array([255, 223, 191, 159, 127, 95, 63, 31, 0])
#: Moving the ground all the way from white to black must reveal this fraction of the ink. It keeps
#: a cut-out photograph on a light ground, though some of its pixels have every shade.
_COST_OF_MOVING = 0.1
#: The ground of a large image is chosen from about this many of its visible pixels.
_SAMPLE_PIXELS = 2**14
#: An alpha channel that stays below this level, 90% of opaque, would make the whole picture faint.
#: It more likely holds a measurement, such as infrared.
_NEARLY_OPAQUE = 230


def lay_on_ground(image: Image.Image) -> Image.Image:
    """Return a transparent image in RGB: on white as a rule, and on black if its ink is white."""
    rgba = image.convert("RGBA")
    level = _choose_ground(np.asarray(rgba))
    ground = Image.new("RGBA", image.size, (level, level, level, WHITE))
    return Image.alpha_composite(ground, rgba).convert("RGB")


def is_nowhere_opaque(alpha: np.ndarray) -> bool:
    """Return whether an alpha channel of 8 bits shows something, but no pixel nearly in full."""
    return bool(0 < alpha.max() < _NEARLY_OPAQUE)


def _choose_ground(rgba: np.ndarray) -> int:
    """Return the grey level of the ground for bytes (height, width, 4).

    The preferred ground is as much darker than white as there is white in the ink. A ground near
    that one is taken instead if it hides less.
    """
    alpha = rgba[..., 3].ravel()
    if alpha.min() == WHITE or alpha.max() == 0:  # There is no ground to be seen, or no ink.
        return WHITE

    visible = np.flatnonzero(alpha)
    stride = max(len(visible) // _SAMPLE_PIXELS, 1)
    sample = visible[::stride]
    colours = rgba.reshape(-1, 4)[sample, :3].astype(int)

    # These are (grounds, pixels).
    above_ground = colours.max(axis=1) - _GROUNDS[:, None]
    below_ground = _GROUNDS[:, None] - colours.min(axis=1)
    is_hidden = np.maximum(above_ground, below_ground) < _MIN_CONTRAST
    hidden_fractions = np.average(is_hidden, axis=1, weights=alpha[sample].astype(float))

    hidden_by_white = hidden_fractions[0]
    preferred_brightness = 1 - hidden_by_white
    distances = np.abs(_GROUNDS / WHITE - preferred_brightness)
    costs = hidden_fractions + _COST_OF_MOVING * distances
    return int(_GROUNDS[costs.argmin()])
