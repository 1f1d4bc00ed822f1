"""Refusing a new model whose images have a band of measurements that it would read as transparency.

A *band* is a channel of an image, such as red or infrared. A model with no channel for an image's
fourth band takes it for alpha, which is transparency. Real transparency leaves some of the picture
opaque. A band that is nowhere opaque would wash the whole picture out.
"""

from ckb_lightning.core.errors import InputError
from ckb_lightning.readers.datasets import DatasetRows
from ckb_lightning.readers.domain import Domain, Rows
from ckb_lightning.readers.images import ByteImageRows, ImageRows
from ckb_lightning.readers.transparency import is_nowhere_opaque

#: The bands of an RGBA image.
_RGBA_BANDS = 4


def check_no_band_is_taken_for_alpha(domain: Domain) -> None:
    """Raise an ``InputError`` if a TIFF or an array has an alpha band that is nowhere opaque.

    Other formats, such as PNG, are not searched, as their alpha is seldom anything else.
    """
    example = _find_example(domain.rows)
    if example is not None:
        raise InputError(
            f"In {domain.name}, the last band of {example} would be read as transparency, but is "
            "nowhere opaque. If it is a measurement, such as infrared, give both domains as paths "
            "of TIFF files that all have it, or remove it. If it is transparency, save the images "
            "as PNG files."
        )


def _find_example(rows: Rows) -> str | None:
    """Return how a message names the first such image, or None if there is none."""
    if isinstance(rows, ImageRows):
        return rows.find_band_taken_for_alpha()

    index = None
    if isinstance(rows, DatasetRows):
        index = rows.find_band_taken_for_alpha()
    elif isinstance(rows, ByteImageRows):
        index = _find_in_array(rows)
    if index is None:
        return None
    return f"image {index}"


def _find_in_array(rows: ByteImageRows) -> int | None:
    """Return the index of the first such image in an array of bytes, or None."""
    if rows.array.shape[1] != _RGBA_BANDS or rows.shape[0] == _RGBA_BANDS:
        return None
    for index, image in enumerate(rows.array):
        if is_nowhere_opaque(image[-1]):
            return index
    return None
