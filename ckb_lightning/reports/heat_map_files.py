"""Heat maps as pictures: each is drawn over its image, and shows where the model looked."""

import math
import re
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from ckb_lightning.advice.heat_maps import heat_maps
from ckb_lightning.core.errors import InputError
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.domain import Domain
from ckb_lightning.storage.files import atomic_write

#: At most this many images are read at a time, while their heat maps are written.
_IMAGES_PER_READ = 64
#: A heat map's file name keeps at most this many characters of the image's file name.
_MAX_NAME_LENGTH = 50
#: The weight of the heat map's colours in a picture. The grey image has the rest.
_HEAT_OPACITY = 0.5


def check_heat_map_request(predictor: Predictor, folder: Path, target: object) -> None:
    """Check a request for heat maps, before any work is done.

    Args:
        predictor: The model to explain.
        folder: Where the pictures would go.
        target: The images as the user gave them, which may be the path of a folder. Pictures
            within that folder would later be read as further images.

    Raises:
        InputError: If the model takes no images, if the folder holds anything that a picture could
            replace, or if it lies within the target.
    """
    if predictor.schema.kind != "images":
        raise InputError("Heat maps need a model that was trained on images. Leave them out.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Give --heat_maps a new name.")
    if isinstance(target, str | Path) and folder.resolve().is_relative_to(Path(target).resolve()):
        raise InputError(f"{folder} would become part of the target. Put the heat maps elsewhere.")


def write_heat_maps(predictor: Predictor, domain: Domain, folder: Path) -> None:
    """Write a PNG file for each readable image, with a name such as "0_cat.png" for row 0."""
    read_count = math.ceil(len(domain) / _IMAGES_PER_READ)
    for rows in np.array_split(np.arange(len(domain)), read_count):
        images = domain.rows.take(rows)
        is_readable = images.flatten(1).isfinite().all(1)  # An unreadable image comes as NaN.
        if not is_readable.any():
            continue

        images = images[is_readable]
        readable_rows = rows[is_readable.numpy()]
        maps = heat_maps(predictor, images)
        for row, image, heat_map in zip(readable_rows, images, maps, strict=True):
            stem = Path(domain.item_name(row)).stem
            safe_stem = re.sub(r"[^\w-]+", "_", stem)[:_MAX_NAME_LENGTH]
            with atomic_write(folder / f"{row}_{safe_stem}.png") as path:
                to_picture(image, heat_map).save(path, "PNG")


def to_picture(image: Tensor, heat_map: Tensor | None = None) -> Image.Image:
    """Turn an image into an RGB picture. With a heat map, the image is grey beneath its colours.

    Args:
        image: Values in [0, 1], (channels, height, width). The first three channels are shown,
            and fewer are repeated.
        heat_map: Values in [0, 1], (height, width).
    """
    channels = [channel % len(image) for channel in range(3)]
    pixels = image.nan_to_num()[channels].permute(1, 2, 0).numpy()

    if heat_map is not None:
        from matplotlib import colormaps  # It is slow to import, and only this branch needs it.

        grey = pixels.mean(2, keepdims=True)
        heat_colours = colormaps["inferno"](heat_map.numpy())[..., :3]
        pixels = (1 - _HEAT_OPACITY) * grey + _HEAT_OPACITY * heat_colours

    return Image.fromarray((255 * pixels).round().astype(np.uint8))
