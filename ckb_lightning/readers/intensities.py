"""Images of over 8 bits or over three bands, from microscopes, scanners and satellites."""

import math
import re
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from ckb_lightning.core.errors import InputError, require

MOST_BANDS = 16
#: TIFF's tags.
_BITS, _PHOTOMETRIC, _DESCRIPTION, _SAMPLES, _EXTRA_SAMPLES = 258, 262, 270, 277, 338


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def grey_values(image: Image.Image) -> np.ndarray:
    """Those of an image that ``is_deep_grey``, upright, as (1, height, width)."""
    inverted, bits = _tag(image, _PHOTOMETRIC) == 0, _bits(image)
    values = np.asarray(ImageOps.exif_transpose(image), dtype=np.float32)[None]
    return 2**bits - 1 - values if inverted and image.mode != "F" else values


def loses_bands(image: Image.Image) -> bool:
    """Whether Pillow would keep only the top 8 bits of each colour, or drop a band."""
    if image.format == "PNG":
        return any(str(tile.args).startswith(("RGB;16", "RGBA;16")) for tile in image.tile)  # type: ignore[attr-defined]
    deep_colour = _tag(image, _SAMPLES, 1) > 1 and _bits(image) > 8
    unnamed_band = _tag(image, _EXTRA_SAMPLES) == (0,)
    text = str(_tag(image, _DESCRIPTION, ""))
    sizes = re.match(r'{"shape": \[(\d+), (\d+), (\d+)\]', text)  # As tifffile saves any array.
    paged = (
        "channels=" in text
        or "<OME" in text
        or (sizes and min(map(int, sizes.groups())) <= MOST_BANDS)
    )
    paged = bool(paged) and getattr(image, "is_animated", False)
    return image.format == "TIFF" and (deep_colour or unnamed_band or paged)


def band_values(file: IO[bytes], is_png: bool, most_pixels: int) -> np.ndarray:
    """All bands but an alpha channel, as (bands, height, width). Of a stack, the first plane."""
    purpose = "An image of over three bands, or with 16 bits of each colour,"
    codecs = require("imagecodecs", "formats", purpose)
    file.seek(0)
    if is_png:
        return codecs.png_decode(file.read())[..., :3].transpose(2, 0, 1).astype(np.float32)
    with require("tifffile", "formats", purpose).TiffFile(file) as tiff:
        series = tiff.series[0]
        if series.size > 3 * most_pixels:
            raise Image.DecompressionBombError
        named = series.axes
        if named == "QYX" and min(series.shape) <= MOST_BANDS:  # Its axes were saved with no names.
            named = "YXS" if series.shape[2] < series.shape[0] else "SYX"
        first = tuple(slice(None) if axis in "CSYX" else 0 for axis in named)
        axes = [axis for axis in named if axis in "CSYX"]
        values = np.moveaxis(series.asarray()[first], (axes.index("Y"), axes.index("X")), (-2, -1))
        has_alpha = any(series.keyframe.extrasamples[-1:])
    values = values.reshape(-1, *values.shape[-2:]).astype(np.float32)
    if len(values) > MOST_BANDS:
        raise ValueError(f"{len(values)} bands, and the limit is {MOST_BANDS}; save fewer")
    return values[:-1] if has_alpha else values


def extent(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, but for hot pixels and the codes that mark a gap."""
    usable = values[(np.abs(values) < 1e30) & ~np.isin(values, (-9999, -32768))]
    if not usable.size:
        return math.nan, math.nan
    low, high = np.quantile(usable[:: usable.size // 2**18 | 1], (0.0005, 0.9995))
    return float(low), float(high)


def fitted_range(low: float, high: float) -> list[float]:
    """That of the bit depth which the values suggest, unless they would fill little of it."""
    top = 1.0 if high <= 1.01 else 2.0 ** math.ceil(math.log2(high + 1)) - 1
    is_plain = low >= -0.01 * top and (high - low >= top / 4 or high == low)
    return [0.0, top] if is_plain else [low, max(high, low + 1e-6)]


def format_range(image: Image.Image, values: np.ndarray) -> list[float]:
    """For an image by itself. Floats and 32 bits have no range, so take the first that fits."""
    low, high = min(float(np.nanmin(values)), 0), float(np.nanmax(values))
    tops = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, ())
    if image.mode != "F" and _bits(image) <= 16:
        tops = (2 ** _bits(image) - 1,)
    fits = (top for top in tops if high <= 1.01 * top and low >= -0.01 * top)
    return [0, top] if (top := next(fits, None)) else [low, high]


def as_bytes(values: np.ndarray, limits: Sequence[float]) -> np.ndarray:
    """A pixel with no value is black. With a model's three ``limits``, another scale is refused."""
    if len(limits) == 3:
        (low, high), (black, white, least) = extent(values), limits
        if high > 2 * white - black or low < 2 * black - white or low < high < least:
            raise InputError(
                f"values from {low:g} to {high:g}, where the model reads {black:g} to {white:g}; "
                "save it on that scale, or fit a new model"
            )
    scaled = np.nan_to_num((values - limits[0]) / (limits[1] - limits[0]), posinf=0, neginf=0)
    return (scaled.clip(0, 1) * 255).round().astype(np.uint8)


def _bits(image: Image.Image) -> int:
    wide = image.mode == "I" and image.format != "PPM"
    return _tag(image, _BITS, (32 if wide else 16,))[0]


def _tag(image: Image.Image, number: int, default: Any = None) -> Any:
    return getattr(image, "tag_v2", {}).get(number, default)
