"""Decoding image files."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ckb_lightning.core.errors import InputError, first_line, warn
from ckb_lightning.readers import intensities
from ckb_lightning.readers.domain import Rows

MAX_PIXELS = 120_000_000

# Raster formats only. Pillow hands some others, such as EPS, to outside programs.
_FORMATS = {"JPEG", "PNG", "BMP", "DIB", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA"}
_FORMATS |= {"ICO", "PCX", "QOI", "SGI", "DDS", "PSD"}
_KNOWN = {ext: name for ext, name in Image.registered_extensions().items() if name in _FORMATS}
_OPENERS = [name for name in Image.ID if name in _FORMATS]
SUFFIXES = (*_KNOWN, ".mpo")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def to_pixels(
    image: Image.Image | np.ndarray, shape: Sequence[int], limits: Sequence[float] | None = None
) -> np.ndarray:
    """An upright picture squashed to ``shape``, as bytes (channels, height, width).

    Values of over 8 bits, and an array of bands, are black to white between the ``limits``.
    """
    channels, height, width = shape
    if isinstance(image, Image.Image) and intensities.is_deep_grey(image):
        values = intensities.grey_values(image)
        limits, image = limits or intensities.format_range(image, values), values
    if isinstance(image, np.ndarray):
        limits = limits or (0, 255 if np.nanmax(image) <= 255 else 65535)
        bands: list[Any] = list(map(Image.fromarray, intensities.as_bytes(image, limits)))
    else:
        image = ImageOps.exif_transpose(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        bands = list(image.convert("RGB").split())
    bands = [band.resize((width, height), Image.Resampling.BILINEAR) for band in bands]
    if channels == 1 and len(bands) == 3:
        bands = [Image.merge("RGB", bands).convert("L")]
    if len(bands) != channels and (len(bands), channels) != (1, 3):
        raise ValueError(f"{len(bands)} band(s), where the source's first image has {channels}")
    return np.array(bands * (channels // len(bands)))


def _read(path: str, use: Callable[[Image.Image | np.ndarray], Any]) -> Any:
    """What ``use`` makes of the image or of its bands, or as text what is wrong with the file."""
    too_large = f"larger than the limit of {MAX_PIXELS:,} pixels; scale it down"
    try:
        # Given a path, Pillow maps some TIFF files, and scrambles those that it has to turn.
        with open(path, "rb") as file:
            try:
                image = Image.open(file, formats=_OPENERS)
            except UnidentifiedImageError:
                if not path.lower().endswith((".tif", ".tiff")):
                    raise
                return use(intensities.band_values(file, False, MAX_PIXELS))
            if image.width * image.height > MAX_PIXELS:
                return too_large
            if intensities.loses_bands(image):
                return use(intensities.band_values(file, image.format == "PNG", MAX_PIXELS))
            if image.format != "MPO" and getattr(image, "is_animated", False):
                warn(
                    f"Some images in {os.path.dirname(path)} have several pages or frames. Only "
                    "the first is read: save the others as files of their own, or if they are "
                    "bands, as the samples of one TIFF page."
                )
            return use(image)
    except Image.DecompressionBombError:
        return too_large
    except FileNotFoundError:
        return "no such file"
    except UnidentifiedImageError:
        return "not an image, or damaged"
    except Exception as error:  # The decoders raise many kinds.
        return first_line(error)


def extent_of(image: Image.Image | np.ndarray) -> tuple[float, float] | None:
    if isinstance(image, np.ndarray):
        return intensities.extent(image)
    deep = intensities.is_deep_grey(image)
    return intensities.extent(intensities.grey_values(image)) if deep else None


def known_extents(found: Iterable[Any]) -> np.ndarray:
    """Of what ``extent_of`` gave, as (n, 2)."""
    return np.reshape([x for x in found if isinstance(x, tuple) and np.isfinite(x).all()], (-1, 2))


class ImageRows(Rows):
    """Image files. An unreadable one becomes a row of NaN, so that it costs no other row."""

    kind = "images"

    def __init__(self, paths: Sequence[str], shape: Sequence[int]) -> None:
        self.paths, self.shape = paths, list(shape)

    def __len__(self) -> int:
        return len(self.paths)

    def decode(self, indices: Sequence[int] | np.ndarray) -> Iterator[np.ndarray | str]:
        """Each file's pixels as bytes, or what is wrong with it."""
        return self._each(indices, self._pixels)

    def extents(self) -> np.ndarray:
        return self._extents

    @cached_property
    def _extents(self) -> np.ndarray:
        others = [
            i for i, path in enumerate(self.paths) if not path.lower().endswith((".jpg", ".jpeg"))
        ]
        return known_extents(self._each(others, extent_of))

    def bands(self) -> int:
        """How many the first readable image has. Grey counts as three, as it is made RGB."""
        counts = self._each(
            range(min(len(self), 8)), lambda x: len(x) if isinstance(x, np.ndarray) else 3
        )
        return next((3 if count == 1 else count for count in counts if isinstance(count, int)), 3)

    def take(self, indices: np.ndarray) -> Tensor:
        batch = np.empty((len(indices), *self.shape), dtype=np.float32)
        for row, pixels in zip(batch, self.decode(indices), strict=True):
            row[:] = np.nan if isinstance(pixels, str) else pixels
        return torch.from_numpy(batch).div_(255)

    def pixels(self, indices: np.ndarray) -> Tensor | None:
        found = [image for image in self.decode(indices) if not isinstance(image, str)]
        whole = len(found) == len(indices)
        return torch.from_numpy(np.stack(found)).contiguous() if whole else None

    def problem(self, index: int) -> str:
        """The path of an unreadable file, and the cause."""
        return f"{self.paths[index]} ({next(self.decode([index]))})"

    def _pixels(self, image: Image.Image | np.ndarray) -> np.ndarray:
        if isinstance(image, Image.Image):  # A JPEG that is far too large can skip work.
            image.draft(None, (2 * max(self.shape[1:]),) * 2)
        return to_pixels(image, self.shape, self.limits)

    def _each(
        self, indices: Sequence[int] | np.ndarray, use: Callable[[Any], Any]
    ) -> Iterator[Any]:
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            for start in range(0, len(indices), 64):
                paths = [self.paths[index] for index in indices[start : start + 64]]
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", module=r"PIL\.")
                    found = list(pool.map(lambda path: _read(path, use), paths))
                yield from found


def channels_first(images: Any) -> Any:
    """An array or a tensor of images, which may be (n, height, width, channels)."""
    last = images.shape[3] in (1, 3, 4) and images.shape[1] > 4
    return images.swapaxes(1, 3).swapaxes(2, 3) if last else images


class ByteImageRows(Rows):
    """An array of bytes, whose images are prepared like files."""

    kind = "images"

    def __init__(self, array: np.ndarray, shape: Sequence[int]) -> None:
        self.array = channels_first(array[:, None] if array.ndim == 3 else array)
        self.shape = list(shape)
        if self.array.shape[1] not in (1, 3, 4):
            raise InputError(
                f"The images have the shape {array.shape}. Give (n, height, width, channels) or "
                "(n, channels, height, width) of grey, RGB or RGBA. Save other bands as TIFF files."
            )

    def __len__(self) -> int:
        return len(self.array)

    def take(self, indices: np.ndarray) -> Tensor:
        return self.pixels(indices) / 255

    def pixels(self, indices: np.ndarray) -> Tensor:
        if list(self.array.shape[1:]) == self.shape:
            return torch.from_numpy(self.array[indices]).contiguous()
        images = (x[0] if len(x) == 1 else x.transpose(1, 2, 0) for x in self.array[indices])
        return torch.from_numpy(
            np.stack([to_pixels(Image.fromarray(x), self.shape) for x in images])
        )
