"""Decoding images of over 8 bits or over three bands, from microscopes, scanners and satellites.

A *band* is a channel of the file, such as red or infrared, and a *deep* image has over 8 bits for
each value. Pillow keeps all the bits of a deep grey image, but would lose bits or bands of the
others, so tifffile and imagecodecs decode those. Each becomes float32 (bands, height, width) in the
file's own units, which ``intensities.py`` then maps to bytes.

A *gap* is a pixel with the value that a GeoTIFF declares to mean no data. It becomes NaN, which
does not count towards the scale and is read as black. A band that a file tags as *alpha* may be
transparency, but programs also tag any fourth band so, such as infrared.
"""

import re
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    EXTRASAMPLES,
    IMAGEDESCRIPTION,
    PHOTOMETRIC_INTERPRETATION,
    SAMPLESPERPIXEL,
)

from ckb_lightning.core.errors import import_optional
from ckb_lightning.readers.intensities import fits_zero_to

#: A TIFF file may have at most this many bands.
MAX_BANDS = 16

#: The largest value of 8 bits.
_MAX_8_BIT = 255
#: The largest value of 16 bits.
_MAX_16_BIT = 65535
#: The values that are tried for white, in order, in Pillow's modes whose format does not fix one:
#: floats ("F") and 32-bit integers ("I").
_USUAL_WHITES = {"F": (1, _MAX_8_BIT, _MAX_16_BIT), "I": (_MAX_8_BIT, _MAX_16_BIT)}

#: TIFF's photometric interpretation for an image in which 0 is white.
_WHITE_IS_ZERO = 0
#: The value of TIFF's tag ExtraSamples if there is one further band, which is no alpha channel.
_ONE_UNSPECIFIED_BAND = (0,)
#: The value of that tag if there is one further band, an alpha channel that leaves the colours as
#: they are. Pillow also assumes this of a file that has no such tag.
_ONE_PLAIN_ALPHA = (2,)
#: The number of the TIFF tag GDAL_NODATA, whose text is the value of a gap.
_NO_DATA_TAG = 42113
#: The axes that are read, in tifffile's letters: channels, samples of a pixel, height and width.
_KEPT_AXES = "CSYX"
#: Matches the description that tifffile gives an array of three axes: '{"shape": [5, 64, 64]}'.
_TIFFFILE_SHAPE = re.compile(r'{"shape": \[(\d+), (\d+), (\d+)\]')

#: What needs an optional package, as the subject of the error that says how to install it.
_NEEDS_EXTRA = "An image of over three bands, or with 16 bits of each colour,"


class Bands(NamedTuple):
    """All the bands of a file.

    Attributes:
        values: Floats (bands, height, width), with NaN for a gap.
        ends_in_alpha: Whether the file tags the last band as alpha.
    """

    values: np.ndarray
    ends_in_alpha: bool

    def for_channels(self, n_channels: int | None) -> np.ndarray:
        """Return the values, without an alpha band that a model of ``n_channels`` has no place for.

        With None, every band is returned.

        Raises:
            ValueError: If nothing of the picture would be left.
        """
        if not self.ends_in_alpha or n_channels in (None, len(self.values)):
            return self.values
        colours = self.values[:-1]
        alpha = self.values[-1]
        if np.ptp(alpha) > 0 and not np.ptp(colours, axis=(1, 2)).any():
            raise ValueError("its picture is in its alpha channel alone; save it as an 8-bit PNG")
        return colours


# Gaps


def declares_gaps(image: Image.Image) -> bool:
    """Return whether an image is a GeoTIFF that has a value for no data."""
    return _tiff_tag(image, _NO_DATA_TAG) is not None


def upright_values(image: Image.Image) -> np.ndarray:
    """Return a Pillow image as floats (bands, height, width), upright and with NaN for a gap."""
    no_data = _tiff_tag(image, _NO_DATA_TAG)
    upright = np.asarray(ImageOps.exif_transpose(image))
    bands = np.atleast_3d(upright).transpose(2, 0, 1)
    return _with_gaps(bands, no_data)


def _with_gaps(bands: np.ndarray, no_data: str | None) -> np.ndarray:
    """Return (bands, height, width) as float32, with NaN for the value that a GeoTIFF's tag names.

    In 8 bits, that value is as a rule 0 or 255, which real data reaches too. So a pixel is then a
    gap only if all its bands have it.
    """
    values = bands.astype(np.float32)
    if no_data is None:
        return values
    try:
        gap_value = float(no_data)
    except ValueError:  # A text that is no number matches no pixel.
        return values

    # Floats are compared in their own precision, as the tag has rounded the value to a text.
    if bands.dtype.kind == "f":
        with np.errstate(over="ignore"):
            gap_value = bands.dtype.type(gap_value)
    is_gap = bands == gap_value
    if bands.dtype == np.uint8:
        is_gap = is_gap.all(axis=0)
    return np.where(is_gap, np.float32(np.nan), values)


# Deep grey images, which Pillow decodes


def is_deep_grey(image: Image.Image) -> bool:
    """Return whether an image has one band of floats, or of integers of 16 or 32 bits."""
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def grey_values(image: Image.Image) -> np.ndarray:
    """Return a deep grey image's values as (1, height, width), upright and with 0 for black."""
    is_inverted = _tiff_tag(image, PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    max_value = 2 ** _bit_depth(image) - 1

    values = upright_values(image)
    # Floats (mode "F") have no largest value to subtract from, and so are never inverted.
    if is_inverted and image.mode != "F":
        return max_value - values
    return values


# Images that Pillow would not decode in full


def is_deep_colour_png(image: ImageFile) -> bool:
    """Return whether an image is a PNG with 16 bits of each colour, of which Pillow keeps 8."""
    if image.format != "PNG":
        return False
    # Only the decoder's arguments show the depth. The image's mode is plain "RGB" or "RGBA".
    return any(str(tile.args).startswith(("RGB;16", "RGBA;16")) for tile in image.tile)


def is_tiff_beyond_pillow(image: ImageFile) -> bool:
    """Return whether an image is a TIFF of which Pillow would drop bits of colour, or a band."""
    if image.format != "TIFF":
        return False
    has_several_bands = _tiff_tag(image, SAMPLESPERPIXEL, default=1) > 1
    is_deep_colour = has_several_bands and _bit_depth(image) > 8
    has_further_band = _tiff_tag(image, EXTRASAMPLES) == _ONE_UNSPECIFIED_BAND
    return is_deep_colour or has_further_band or _has_bands_as_pages(image)


def count_tiff_bands_beside_colours(image: Image.Image) -> int:
    """Return how many bands a grey or RGB TIFF has in all if it has further ones, and else 0."""
    n_bands: int = _tiff_tag(image, SAMPLESPERPIXEL, default=1)
    if image.mode == "LA" and n_bands == 2:
        return n_bands
    if image.mode in ("RGB", "RGBA") and n_bands > 3:
        return n_bands
    return 0


def has_plain_alpha(image: Image.Image) -> bool:
    """Return whether an image's only further band is an alpha channel that Pillow reads as is."""
    extra_samples = _tiff_tag(image, EXTRASAMPLES, default=_ONE_PLAIN_ALPHA)
    return image.mode in ("LA", "RGBA") and extra_samples == _ONE_PLAIN_ALPHA


def _has_bands_as_pages(image: ImageFile) -> bool:
    """Return whether a TIFF has several pages, and a description that suggests they are bands.

    Such a description comes from the microscopy formats ImageJ or OME, or from tifffile with an
    axis of at most ``MAX_BANDS``. Pillow calls a file with several pages "animated".
    """
    description = str(_tiff_tag(image, IMAGEDESCRIPTION, default=""))
    is_imagej_or_ome = "channels=" in description or "<OME" in description

    has_short_axis = False
    shape_match = _TIFFFILE_SHAPE.match(description)
    if shape_match:
        shape = [int(length) for length in shape_match.groups()]
        has_short_axis = min(shape) <= MAX_BANDS

    return (is_imagej_or_ome or has_short_axis) and getattr(image, "is_animated", False)


def read_png_bands(file: BinaryIO) -> Bands:
    """Return the red, the green, the blue and any alpha channel of a deep colour PNG."""
    imagecodecs = import_optional("imagecodecs", extra="formats", purpose=_NEEDS_EXTRA)
    file.seek(0)  # The caller has already read the start of the file with Pillow.
    pixels = imagecodecs.png_decode(file.read())
    values = pixels.transpose(2, 0, 1).astype(np.float32)
    return Bands(values, ends_in_alpha=len(values) > 3)


def read_tiff_bands(file: BinaryIO, max_pixels: int) -> Bands:
    """Return all of a TIFF's bands.

    Of a stack over depth or time, only the first plane is returned.

    Raises:
        Image.DecompressionBombError: If it has more values than an RGB image of ``max_pixels``.
        ValueError: If it has over ``MAX_BANDS`` bands.
    """
    # tifffile decompresses with imagecodecs, so this import only checks that it is installed.
    import_optional("imagecodecs", extra="formats", purpose=_NEEDS_EXTRA)
    file.seek(0)  # The caller has already read the start of the file with Pillow.
    tifffile = import_optional("tifffile", extra="formats", purpose=_NEEDS_EXTRA)
    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]  # A series is a set of pages that form one array.
        if series.size > 3 * max_pixels:
            raise Image.DecompressionBombError
        axes = _name_axes(series.axes, series.shape)
        values = _first_plane(series.asarray(), axes)
        # TIFF gives each extra band a code: 1 or 2 for alpha, and 0 for any other. The keyframe is
        # the page that describes the series. The slice holds the last band's code, or is empty.
        has_alpha = any(series.keyframe.extrasamples[-1:])
        no_data = series.keyframe.tags.valueof(_NO_DATA_TAG)

    height, width = values.shape[-2:]
    bands = values.reshape(-1, height, width)
    if len(bands) > MAX_BANDS:
        raise ValueError(f"{len(bands)} bands, and the limit is {MAX_BANDS}; save fewer")
    return Bands(_with_gaps(bands, no_data), has_alpha)


def _name_axes(axes: str, shape: tuple[int, ...]) -> str:
    """Return tifffile's letters for the axes, with a guess for an array saved without names.

    tifffile calls unnamed axes "QYX". If any axis is short enough, the bands are taken to lie along
    the shorter of the first and the last. That axis becomes "S", beside height "Y" and width "X".
    """
    if axes != "QYX" or min(shape) > MAX_BANDS:
        return axes
    if shape[2] < shape[0]:
        return "YXS"
    return "SYX"


def _first_plane(values: np.ndarray, axes: str) -> np.ndarray:
    """Return the values at index 0 of axes such as depth or time, with height and width last."""
    selection: list[slice | int] = []
    remaining_axes = []
    for axis in axes:
        if axis in _KEPT_AXES:
            selection.append(slice(None))
            remaining_axes.append(axis)
        else:
            selection.append(0)

    plane = values[tuple(selection)]
    height_and_width = (remaining_axes.index("Y"), remaining_axes.index("X"))
    return np.moveaxis(plane, height_and_width, (-2, -1))


# Black and white for one image by itself, where no range was learnt from its data set


def default_range_of_grey(image: Image.Image, values: np.ndarray) -> list[float]:
    """Return the black and the white of a deep grey image, by its format.

    Up to 16 bits, white is the bit depth's largest value. Floats and 32 bits take the first of
    ``_USUAL_WHITES`` that holds their values. If the values do not lie between about 0 and any such
    white, white is the highest value. Black is then the lowest if that is negative, and else 0.
    """
    # ``initial`` also gives an image of nothing but gaps a range.
    lowest = float(np.nanmin(values, initial=0))
    highest = float(np.nanmax(values, initial=lowest))

    whites = _USUAL_WHITES.get(image.mode, ())
    if image.mode != "F" and _bit_depth(image) <= 16:
        whites = (2 ** _bit_depth(image) - 1,)
    for white in whites:
        if fits_zero_to(white, lowest, highest):
            return [0, white]
    return [lowest, highest]


def default_range_of_bands(values: np.ndarray) -> list[float]:
    """Return the black and the white of 8 bits if that holds the values, and else of 16 bits."""
    if np.nanmax(values, initial=0) <= _MAX_8_BIT:
        return [0, _MAX_8_BIT]
    return [0, _MAX_16_BIT]


def _bit_depth(image: Image.Image) -> int:
    """Return the bits of each value of a deep image, by its TIFF tag or else by its mode."""
    # Pillow opens a 16-bit PPM file in "I", its mode for 32 bits.
    has_32_bits = image.mode == "I" and image.format != "PPM"
    depth_of_mode = 32 if has_32_bits else 16
    depth_of_each_band = _tiff_tag(image, BITSPERSAMPLE, default=(depth_of_mode,))
    return depth_of_each_band[0]


def _tiff_tag(image: Image.Image, tag: int, default: object = None) -> Any:
    """Return a tag's value, or the default if the image lacks the tag or is not a TIFF."""
    tags = getattr(image, "tag_v2", {})
    return tags.get(tag, default)
