"""Whatever a user passes to ``predict``, as a ``Domain`` in the model's form."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Schema
from ckb_lightning.data.settings import reading_options
from ckb_lightning.readers import formats, pixel_ranges
from ckb_lightning.readers.domain import Domain, Rows
from ckb_lightning.readers.images import channels_first
from ckb_lightning.readers.python_objects import as_array
from ckb_lightning.readers.schemas import check_matches_schema


def read_inputs(data: Any, schema: Schema, reading: dict[str, Any]) -> Domain:
    """Read ``data`` as the model's source was read. One input alone counts as a batch of one."""
    is_numeric = isinstance(data, np.ndarray) and data.dtype.kind in "fiub"
    if is_numeric or isinstance(data, Tensor):
        if schema.kind in ("images", "tensors"):
            tensor = data if isinstance(data, Tensor) else torch.tensor(data)
            return Domain("the tensor", _TensorRows(tensor, schema))
        data = as_array(data)
        if data.ndim == len(schema.shape):
            data = data[None]
    domain = formats.read(data, reading_options(reading).for_model(schema))
    check_matches_schema(domain, schema)
    pixel_ranges.apply_pixel_range(domain, schema.pixel_range, is_source=False)
    return domain


class _TensorRows(Rows):
    """Images of any size, or the tensors that a user's own dataset would yield."""

    in_memory = True

    def __init__(self, inputs: Tensor, schema: Schema) -> None:
        self.kind, self.shape = schema.kind, schema.shape
        self.batch = self._as_images(inputs) if self.kind == "images" else self._as_batch(inputs)
        takes_grey_or_colour = self.kind == "images" and self.shape[0] in (1, 3)
        widths = (1, 3) if takes_grey_or_colour else self.shape[:1]
        has_rows = self.batch.ndim == len(self.shape) + 1 and len(self.batch)
        if not has_rows or self.batch.shape[1] not in widths:
            raise InputError(
                f"The model takes inputs of shape {('n', *self.shape)}, got {tuple(inputs.shape)}."
            )
        if not self.batch.isfinite().all():
            raise InputError("The inputs hold NaN or infinite values. Replace them.")
        are_floats = self.kind == "images" and self.batch.dtype != torch.uint8
        if are_floats and (self.batch - 0.5).abs().max() > 0.51:
            raise InputError(
                "Images must be uint8, or floats in [0, 1]. The model normalises them."
            )

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, indices: np.ndarray) -> Tensor:
        batch = self.batch[torch.from_numpy(indices)]
        if self.kind != "images":
            return batch.float() if batch.is_floating_point() else batch
        images = batch / 255 if batch.dtype == torch.uint8 else batch.float()
        if list(images.shape[2:]) != self.shape[1:]:
            images = interpolate(images, self.shape[1:], mode="bilinear", antialias=True)
        if self.shape[0] == 1:
            return images.mean(1, keepdim=True)
        return images.expand(-1, *self.shape)

    def _as_batch(self, inputs: Tensor) -> Tensor:
        return inputs[None] if inputs.ndim == len(self.shape) else inputs

    def _as_images(self, inputs: Tensor) -> Tensor:
        most_channels = max(self.shape[0], 4)
        if inputs.ndim == 3 and min(inputs.shape[0], inputs.shape[2]) > most_channels:
            batch = inputs[:, None]  # Several grey images.
        else:
            batch = self._as_batch(inputs)
        return channels_first(batch) if batch.ndim == 4 else batch
