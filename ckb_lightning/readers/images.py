"""Decoding image files."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ckb_lightning.errors import first_line, warn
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


def to_pixels(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """An upright picture squashed to ``shape``, as bytes (channels, height, width)."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    if channels == 1:
        return np.array(image.convert("L"))[None]
    return np.array(image).transpose(2, 0, 1)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale by the format's range. Wider formats have none, so take the first that fits."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    low, high = min(float(values.min()), 0), float(values.max())
    top = next((top for top in ranges if high <= 1.01 * top and low >= -0.01 * top), None)
    scaled = values / top if top else (values - low) / (high - low)
    return Image.fromarray((scaled.clip(0, 1) * 255).round().astype(np.uint8))


def _decode(path: str, shape: Sequence[int]) -> np.ndarray | str:
    """The pixels, or what is wrong with the file."""
    too_large = f"larger than the limit of {MAX_PIXELS:,} pixels; scale it down"
    try:
        # Given a path, Pillow maps some TIFF files, and scrambles those that it has to turn.
        with open(path, "rb") as file, Image.open(file, formats=_OPENERS) as image:
            if image.width * image.height > MAX_PIXELS:
                return too_large
            if image.format != "MPO" and getattr(image, "is_animated", False):
                warn(
                    f"Some images in {os.path.dirname(path)} have several pages or frames. Only "
                    "the first is read: save the others as files of their own."
                )
            # A JPEG can skip most of the work when it is far larger than needed.
            image.draft(None, (2 * max(shape[1:]),) * 2)
            return to_pixels(image, shape)
    except Image.DecompressionBombError:
        return too_large
    except FileNotFoundError:
        return "no such file"
    except UnidentifiedImageError:
        return "not an image, or damaged"
    except Exception as error:  # Pillow's decoders raise many kinds.
        return first_line(error)


class ImageRows(Rows):
    """Image files. An unreadable one becomes a row of NaN, so that it costs no other row."""

    kind = "images"

    def __init__(self, paths: Sequence[str], shape: Sequence[int]) -> None:
        self.paths, self.shape = paths, list(shape)

    def __len__(self) -> int:
        return len(self.paths)

    def decode(self, indices: Sequence[int] | np.ndarray) -> Iterator[np.ndarray | str]:
        """Each file's pixels as bytes, or what is wrong with it."""
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            for start in range(0, len(indices), 64):
                paths = [self.paths[index] for index in indices[start : start + 64]]
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", module=r"PIL\.")
                    decoded = list(pool.map(lambda path: _decode(path, self.shape), paths))
                yield from decoded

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
