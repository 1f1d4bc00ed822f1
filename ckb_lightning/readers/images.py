"""Images as a domain's inputs, from files or from an array of bytes.

An image is prepared by ``to_pixels``: it is turned upright, laid on a ground if it is transparent,
and squashed to the model's size. A *band* is a channel of the file, such as red or infrared, and a
*deep* image has over 8 bits for each value. Where Pillow would lose bits or bands,
``sensor_images.py`` decodes the file into an array of floats (bands, height, width), which stands
in for a Pillow image here. A *pixel range* holds the values of such an array, or of a deep grey
image, that are read as black and as white.

A TIFF's tag "alpha" does not settle whether a band is transparency, as programs give it to any
fourth band. So a new model takes such a band as a channel if all its source's files have one. It is
transparency only to a model that has no channel for it.

The two classes implement ``Rows``, from which loaders fetch a batch by its indices: ``take`` gives
floats in [0, 1], and ``pixels`` gives uint8.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import BinaryIO, TypeAlias, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import first_line
from ckb_lightning.readers import intensities, sensor_images, transparency
from ckb_lightning.readers.domain import WHITE, Rows

#: A Pillow image, or the values (bands, height, width) of one that Pillow cannot hold.
OpenImage: TypeAlias = Image.Image | np.ndarray
Result = TypeVar("Result")
ArrayOrTensor = TypeVar("ArrayOrTensor", np.ndarray, Tensor)

#: An image with more pixels than this is not decoded.
MAX_PIXELS = 120_000_000

#: Pillow's names for the formats that are read. All are raster formats, because Pillow hands some
#: others, such as EPS, to outside programs.
_RASTER_FORMATS = {"JPEG", "PNG", "BMP", "DIB", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM"}
_RASTER_FORMATS |= {"TGA", "ICO", "PCX", "QOI", "SGI", "DDS", "PSD"}
# Asking for the extensions makes Pillow load its plugins, which completes ``Image.ID`` below.
_RASTER_SUFFIXES = [
    suffix for suffix, name in Image.registered_extensions().items() if name in _RASTER_FORMATS
]
_INSTALLED_FORMATS = [name for name in Image.ID if name in _RASTER_FORMATS]
#: The suffixes of image files. A ".mpo" file is a camera's JPEG with further pictures in it.
SUFFIXES = (*_RASTER_SUFFIXES, ".mpo")

#: The numbers of channels of grey, RGB and RGBA images.
_USUAL_CHANNEL_COUNTS = (1, 3, 4)
#: The values of an opaque pixel's alpha: in floats, in 8 bits and in 16 bits.
_OPAQUE_VALUES = (1, 255, 65535)
#: A very large JPEG is decoded at a reduced size, of at least this multiple of the model's size.
_JPEG_OVERSAMPLING = 2
#: The number of bands is taken from the first readable file among this many.
_FILES_PROBED_FOR_BANDS = 8
#: At most this many threads decode files.
_MAX_THREADS = 8
#: The threads are given this many files at a time, which bounds the images that wait in memory.
_FILES_PER_CHUNK = 64
#: A pattern for the names of Pillow's modules, such as "PIL.TiffImagePlugin".
_PILLOW_MODULES = r"PIL\."


class ImageRows(Rows):
    """Image files, which are decoded whenever they are fetched.

    In ``take``, an unreadable file becomes a row of NaN, so that the other rows of its batch are
    not lost. Bytes cannot hold NaN, so ``pixels`` returns None for such a batch. The inherited
    ``pixel_range`` is None until ``pixel_ranges.apply_pixel_range`` sets it.

    Args:
        paths: The path of each row's file.
        shape: The (channels, height, width) that every image is brought to.
    """

    kind = "images"

    def __init__(self, paths: Sequence[str], shape: Sequence[int]) -> None:
        self.paths = paths
        self.shape = list(shape)

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: np.ndarray) -> Tensor:
        batch = np.empty((len(indices), *self.shape), dtype=np.float32)
        for row, pixels_or_error in zip(batch, self.decode(indices), strict=True):
            if isinstance(pixels_or_error, str):
                row[:] = np.nan
            else:
                row[:] = pixels_or_error
        return torch.from_numpy(batch).div_(WHITE)

    def pixels(self, indices: np.ndarray) -> Tensor | None:
        images = [result for result in self.decode(indices) if not isinstance(result, str)]
        if len(images) < len(indices):
            return None
        return torch.from_numpy(np.stack(images)).contiguous()

    def intensity_ranges(self) -> np.ndarray:
        """Return the lowest and the highest value of each deep image, as (images, 2).

        A fit chooses the pixel range from these.
        """
        return self._intensity_ranges

    def decode(self, indices: Sequence[int] | np.ndarray) -> Iterator[np.ndarray | str]:
        """Yield each file's pixels as uint8 of ``shape``, or a text that says what is wrong."""
        return self._map_files(self._prepare, indices, self.shape[0])

    def describe_unreadable(self, index: int) -> str:
        """Return the path of an unreadable file with the cause, as in "a.png (no such file)"."""
        cause = next(self.decode([index]))
        return f"{self.paths[index]} ({cause})"

    def count_channels(self) -> int:
        """Return how many channels the first readable image needs, which a new model then takes.

        It is 3 for a grey image, which is made RGB, and if none of the first files can be read. A
        band that is tagged as alpha counts if every file has it, unless it is opaque in them all.
        """
        without_alpha = self._count_first_channels(n_channels=3)
        with_alpha = self._count_first_channels(n_channels=None)
        if with_alpha == without_alpha:
            return without_alpha

        results = self._map_files(_summarise_bands, range(len(self)), n_channels=None)
        summaries = [result for result in results if not isinstance(result, str)]
        is_in_every_file = all(count == with_alpha for count, _ in summaries)
        is_always_opaque = all(is_opaque for _, is_opaque in summaries)
        if is_in_every_file and not is_always_opaque:
            return with_alpha
        return without_alpha

    def find_band_taken_for_alpha(self) -> str | None:
        """Return the path of a TIFF whose band would be laid on a ground, but is nowhere opaque."""
        indices = [index for index, path in enumerate(self.paths) if _is_tiff_name(path)]
        results = self._map_files(has_band_taken_for_alpha, indices, self.shape[0])
        for index, result in zip(indices, results, strict=True):
            if result is True:  # An unreadable file gives a text.
                return self.paths[index]
        return None

    def _count_first_channels(self, n_channels: int | None) -> int:
        """Return the channels of the first readable image, when opened for a model of so many."""
        first_indices = range(min(len(self), _FILES_PROBED_FOR_BANDS))
        for count_or_error in self._map_files(_count_channels, first_indices, n_channels):
            if isinstance(count_or_error, int):
                return count_or_error
        return 3

    @cached_property
    def _intensity_ranges(self) -> np.ndarray:
        """The result of ``intensity_ranges``, which is kept as it takes a pass over the files."""
        indices = []
        for index, path in enumerate(self.paths):
            if not path.lower().endswith((".jpg", ".jpeg")):  # A JPEG is read at 8 bits.
                indices.append(index)
        return stack_intensity_ranges(self._map_files(intensity_range_of, indices, self.shape[0]))

    def _prepare(self, image: OpenImage) -> np.ndarray:
        """Return the pixels of an opened file, at the model's shape."""
        if isinstance(image, Image.Image):
            min_side = _JPEG_OVERSAMPLING * max(self.shape[1:])
            # ``draft`` lets Pillow decode a JPEG at a reduced size, with sides of at least this.
            image.draft(None, (min_side, min_side))  # Other formats than JPEG ignore this.
            if image.format == "TIFF" and has_band_taken_for_alpha(image):
                warn(
                    "Some TIFF files have a band that is tagged as alpha but is nowhere opaque. "
                    "The model has no channel for it, and reads it as transparency. If it is a "
                    "measurement, such as infrared, fit a new model on files that all have it."
                )
        return to_pixels(image, self.shape, self.pixel_range)

    def _map_files(
        self,
        function: Callable[[OpenImage], Result],
        indices: Sequence[int] | np.ndarray,
        n_channels: int | None,
    ) -> Iterator[Result | str]:
        """Open files in threads, and yield in order the function's result or an error's text.

        The files are opened for a model of ``n_channels``, or with None with all their bands.
        """
        apply = partial(_apply_to_file, function, n_channels=n_channels)
        n_threads = min(torch.get_num_threads(), _MAX_THREADS)
        with ThreadPoolExecutor(n_threads) as pool:
            for start in range(0, len(indices), _FILES_PER_CHUNK):
                paths = [self.paths[index] for index in indices[start : start + _FILES_PER_CHUNK]]
                # Pillow's warnings are hidden. The filter must end before the yield, or it would
                # apply to the caller too.
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", module=_PILLOW_MODULES)
                    results = list(pool.map(apply, paths))
                yield from results


class ByteImageRows(Rows):
    """Images that are held in one uint8 array, and are prepared like image files.

    Args:
        array: Grey images (rows, height, width), or grey, RGB or RGBA images with their channels
            first or last.
        shape: The (channels, height, width) that every image is brought to.

    Raises:
        InputError: If the images have another number of channels.
    """

    kind = "images"

    def __init__(self, array: np.ndarray, shape: Sequence[int]) -> None:
        with_channels = array[:, None] if array.ndim == 3 else array
        self.array = channels_first(with_channels)
        self.shape = list(shape)
        if self.array.shape[1] not in _USUAL_CHANNEL_COUNTS:
            raise InputError(
                f"The images have the shape {array.shape}. Give (n, height, width, channels) or "
                "(n, channels, height, width) of grey, RGB or RGBA. Save other bands as TIFF files."
            )

    def __len__(self) -> int:
        return len(self.array)

    def take(self, indices: np.ndarray) -> Tensor:
        return self.pixels(indices) / WHITE

    def pixels(self, indices: np.ndarray) -> Tensor:
        selected = self.array[indices]
        if list(self.array.shape[1:]) == self.shape:
            # ``self.array`` may be a view of images that are stored with their channels last.
            return torch.from_numpy(selected).contiguous()
        prepared = [to_pixels(_as_pillow_image(image), self.shape) for image in selected]
        return torch.from_numpy(np.stack(prepared))


def is_image_name(name: str) -> bool:
    """Return whether a file's name or path ends in the suffix of an image, in any letter case."""
    return name.lower().endswith(SUFFIXES)


def may_have_alpha_or_gaps(path: str) -> bool:
    """Return whether a file's header shows transparency, further bands, or a value for no data.

    It is True too if Pillow cannot read the header.
    """
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=_INSTALLED_FORMATS) as image,
        ):
            has_further_bands = sensor_images.count_tiff_bands_beside_colours(image) > 0
            has_gaps = sensor_images.declares_gaps(image)
            return image.has_transparency_data or has_further_bands or has_gaps
    except Exception:  # The decoders raise many kinds.
        return True


def _is_tiff_name(name: str) -> bool:
    return name.lower().endswith((".tif", ".tiff"))


def channels_first(images: ArrayOrTensor) -> ArrayOrTensor:
    """Return images as (rows, channels, height, width), if they seem to have their channels last.

    They seem so if the last axis has the length of grey, RGB or RGBA, and the second is longer.

    Example:
        >>> channels_first(np.zeros((10, 32, 48, 3))).shape
        (10, 3, 32, 48)
    """
    last_could_be_channels = images.shape[3] in _USUAL_CHANNEL_COUNTS
    if last_could_be_channels and images.shape[1] > max(_USUAL_CHANNEL_COUNTS):
        # Two swaps move the last axis to second place, by a method that arrays and tensors share.
        return images.swapaxes(1, 3).swapaxes(2, 3)
    return images


# Preparing one image


def to_pixels(
    image: OpenImage, shape: Sequence[int], pixel_range: Sequence[float] | None = None
) -> np.ndarray:
    """Return an image upright and squashed to a shape, as uint8 (channels, height, width).

    Args:
        image: A Pillow image, or an array (bands, height, width).
        shape: The (channels, height, width) of the result. Colour is made grey for one channel,
            and a single band is repeated for three. An alpha channel is a band if that makes the
            numbers agree, and else transparency.
        pixel_range: The values to read as black and as white, for an array and for an image of over
            8 bits. With None, they are guessed from this image alone. A model's range has a third
            value. An image is then refused if its highest value is below that one, or if it lies
            far outside the range.

    Raises:
        ValueError: If the image's bands do not fit the number of channels.
        InputError: If the image is far outside a model's ``pixel_range``.
    """
    n_channels, height, width = shape
    if isinstance(image, Image.Image) and _has_channel_for_alpha(image, n_channels):
        image = sensor_images.upright_values(image)
    bands = _split_into_byte_bands(image, pixel_range)
    bands = [band.resize((width, height), Image.Resampling.BILINEAR) for band in bands]

    if n_channels == 1 and len(bands) == 3:
        bands = [Image.merge("RGB", bands).convert("L")]
    elif n_channels == 3 and len(bands) == 1:
        bands = bands * 3
    if len(bands) != n_channels:
        raise ValueError(f"{len(bands)} band(s), where the source's first image has {n_channels}")
    return np.array(bands)


def _has_channel_for_alpha(image: Image.Image, n_channels: int) -> bool:
    """Return whether an image has an alpha channel, and with it as many bands as a model takes."""
    return image.mode in ("LA", "RGBA") and len(image.getbands()) == n_channels


def _split_into_byte_bands(
    image: OpenImage, pixel_range: Sequence[float] | None
) -> list[Image.Image]:
    """Return each band of an image as a grey image of 8 bits. A Pillow image is turned upright."""
    if isinstance(image, np.ndarray):
        values = image
        pixel_range = pixel_range or sensor_images.default_range_of_bands(values)
    elif sensor_images.is_deep_grey(image):
        values = sensor_images.grey_values(image)
        pixel_range = pixel_range or sensor_images.default_range_of_grey(image, values)
    else:
        return list(_upright_rgb(image).split())

    grey_levels = intensities.to_grey_levels(values, pixel_range)  # This clips to the range.
    return [Image.fromarray(band) for band in grey_levels]


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Return an image in RGB, turned as its EXIF tag says, on a ground, and black in any gaps."""
    upright = ImageOps.exif_transpose(image)
    if upright.has_transparency_data:
        rgb = transparency.lay_on_ground(upright)
    else:
        rgb = upright.convert("RGB")

    if sensor_images.declares_gaps(image):
        is_gap = np.isnan(sensor_images.upright_values(image)).all(axis=0)
        rgb.paste("black", mask=Image.fromarray(is_gap))
    return rgb


def _as_pillow_image(pixels: np.ndarray) -> Image.Image:
    """Return bytes (channels, height, width) as a grey, RGB or RGBA image."""
    if len(pixels) == 1:
        return Image.fromarray(pixels[0])
    return Image.fromarray(pixels.transpose(1, 2, 0))


# Measuring images


def intensity_range_of(image: OpenImage) -> tuple[float, float] | None:
    """Return an image's lowest and highest value, or None if it is an ordinary image of 8 bits.

    The few most extreme pixels are ignored, as are codes for no data. With no data, both are NaN.
    """
    if isinstance(image, np.ndarray):
        return intensities.robust_range(image)
    if sensor_images.is_deep_grey(image):
        return intensities.robust_range(sensor_images.grey_values(image))
    return None


def stack_intensity_ranges(ranges: Iterable[tuple[float, float] | str | None]) -> np.ndarray:
    """Return pairs (lowest, highest) as (images, 2), without None, NaN and the texts of errors."""
    usable = [pair for pair in ranges if isinstance(pair, tuple) and np.isfinite(pair).all()]
    return np.reshape(usable, (-1, 2))


def has_band_taken_for_alpha(image: OpenImage) -> bool:
    """Return whether an image has an alpha channel that is nowhere opaque, as a measurement is."""
    if isinstance(image, np.ndarray) or image.mode not in ("LA", "RGBA"):
        return False
    return transparency.is_nowhere_opaque(np.asarray(image.getchannel("A")))


def _summarise_bands(image: OpenImage) -> tuple[int, bool]:
    """Return an image's number of channels, and whether the last one is opaque throughout."""
    if not isinstance(image, np.ndarray):
        return _count_channels(image), True
    is_opaque = any((image[-1] == value).all() for value in _OPAQUE_VALUES)
    return _count_channels(image), is_opaque


def _count_channels(image: OpenImage) -> int:
    """Return the number of an image's bands, or 3 for one that is made RGB."""
    if isinstance(image, np.ndarray) and len(image) != 1:
        return len(image)
    return 3


# Opening one file


def _apply_to_file(
    function: Callable[[OpenImage], Result], path: str, n_channels: int | None
) -> Result | str:
    """Return the function's result for the image in a file, or a text that says what is wrong.

    Pillow decodes lazily, so a damaged file may fail only within the function.
    """
    try:
        # Pillow gets an open file. Given a path, it maps some TIFF files into memory, and then
        # scrambles those that it has to turn upright.
        with open(path, "rb") as file:
            return function(_open_image(file, path, n_channels))
    except Image.DecompressionBombError:
        return f"larger than the limit of {MAX_PIXELS:,} pixels; scale it down"
    except FileNotFoundError:
        return "no such file"
    except UnidentifiedImageError:
        return "not an image, or damaged"
    except Exception as error:  # The decoders raise many kinds.
        return first_line(error)


def _open_image(file: BinaryIO, path: str, n_channels: int | None) -> OpenImage:
    """Open an image with Pillow, or decode it as an array where Pillow would lose part of it.

    A band that is tagged as alpha is in the array if a model of ``n_channels`` has a place for it,
    or if that is None.
    """
    try:
        image = Image.open(file, formats=_INSTALLED_FORMATS)
    except UnidentifiedImageError:
        if not _is_tiff_name(path):
            raise
        return sensor_images.read_tiff_bands(file, MAX_PIXELS).for_channels(n_channels)

    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError  # ``_apply_to_file`` turns this into a message.
    if sensor_images.is_deep_colour_png(image):
        return sensor_images.read_png_bands(file).for_channels(n_channels)
    if sensor_images.is_tiff_beyond_pillow(image):
        return sensor_images.read_tiff_bands(file, MAX_PIXELS).for_channels(n_channels)

    n_bands = sensor_images.count_tiff_bands_beside_colours(image)
    keeps_further_bands = n_bands > 0 and n_channels in (None, n_bands)
    if keeps_further_bands and not sensor_images.has_plain_alpha(image):
        return sensor_images.read_tiff_bands(file, MAX_PIXELS).values

    # An MPO file is a camera's JPEG. Its further pictures are not worth a warning.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        warn(
            f"Some images in {os.path.dirname(path)} have several pages or frames. Only "
            "the first is read: save the others as files of their own, or if they are "
            "bands, as the samples of one TIFF page."
        )
    if keeps_further_bands:
        return sensor_images.upright_values(image)
    return image
