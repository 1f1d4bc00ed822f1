"""Reading whatever a user passes to ``predict`` into the form that a fitted model takes.

Most data goes to the ``readers`` package, as the fit's data did. This file itself handles a bare
tensor or array for a model of images, or of the tensors that a user's own dataset yields.

The result is a ``Domain``: a data set with a name for messages, and ``Rows`` from which batches are
taken. The *source* is the labelled data that the model learnt. The model's ``Schema`` has the
``kind`` of its inputs, and the ``shape`` of one input.
"""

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
from ckb_lightning.readers.images import ArrayOrTensor, channels_first
from ckb_lightning.readers.numbers import NUMERIC_KINDS
from ckb_lightning.readers.python_objects import as_array
from ckb_lightning.readers.schemas import check_matches_schema

#: The channels of a grey and of a colour image. A model of either takes both.
_GREY_OR_COLOUR = (1, 3)
#: The channels of an RGBA image. A longer axis is taken for the image's height or width, unless the
#: model takes at least as many channels as the axis is long.
_RGBA_CHANNELS = 4
#: A float pixel may lie this far from 0.5, which is the range [0, 1] with a margin of 0.01.
_MAX_DISTANCE_FROM_MID_GREY = 0.51


def read_inputs(data: object, schema: Schema, reading: dict[str, Any]) -> Domain:
    """Read data as the model's source was read.

    Args:
        data: A path, a table, texts, a dataset, or a tensor or array. A tensor or array of one
            input alone counts as a batch of one.
        schema: The kind and the shape of the model's inputs, and how its source was read.
        reading: Arguments of ``PairedDataModule`` on how to read files, which replace the fit's.

    Raises:
        InputError: If the data cannot be read, or does not suit the model.
    """
    is_numeric_array = isinstance(data, np.ndarray) and data.dtype.kind in NUMERIC_KINDS
    if is_numeric_array or isinstance(data, Tensor):
        if schema.kind in ("images", "tensors"):
            return _read_tensor(data, schema)
        # For any other model, such as one of a table, the readers take it as an array of rows.
        data = _with_batch_axis(as_array(data), schema.shape)

    options = reading_options(reading).for_model(schema)  # The fit's settings fill in the rest.
    domain = formats.read(data, options)
    check_matches_schema(domain, schema)
    # Images of over 8 bits get any values for black and white that the fit recorded, in place.
    pixel_ranges.apply_pixel_range(domain, schema.pixel_range, is_source=False)
    return domain


def _read_tensor(data: object, schema: Schema) -> Domain:
    """Wrap a tensor or a numeric array for a model of images or of a dataset's tensors."""
    if not isinstance(data, Tensor):
        data = torch.tensor(data)
    if schema.kind == "images":
        return Domain(name="the tensor", rows=_ImageTensorRows(data, schema))
    return Domain(name="the tensor", rows=_TensorRows(data, schema))


class _TensorRows(Rows):
    """A batch of the tensors that a user's own dataset would yield."""

    in_memory = True  # It tells a loader that worker processes would only slow it down.

    def __init__(self, inputs: Tensor, schema: Schema) -> None:
        self.kind = schema.kind
        self.shape = schema.shape
        self.batch = _with_batch_axis(inputs, self.shape)
        _check_batch(self.batch, inputs.shape, self.shape, allowed_widths=self.shape[:1])

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, indices: np.ndarray) -> Tensor:
        """Return some rows. Floats become float32, and integers stay as they are."""
        rows = self.batch[torch.from_numpy(indices)]
        if rows.is_floating_point():
            return rows.float()
        return rows


class _ImageTensorRows(Rows):
    """A batch of images of any size, which are converted for the model as they are taken."""

    in_memory = True

    def __init__(self, inputs: Tensor, schema: Schema) -> None:
        self.kind = schema.kind
        self.shape = schema.shape
        self.batch = _as_image_batch(inputs, self.shape)

        allowed_channels = self.shape[:1]  # A list of the model's own number of channels.
        if self.shape[0] in _GREY_OR_COLOUR:
            allowed_channels = list(_GREY_OR_COLOUR)
        _check_batch(self.batch, inputs.shape, self.shape, allowed_channels)
        _check_pixel_range(self.batch)

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, indices: np.ndarray) -> Tensor:
        """Return some images as floats in [0, 1], with the model's size and channels."""
        images = _as_float_pixels(self.batch[torch.from_numpy(indices)])

        n_channels, *size = self.shape
        if list(images.shape[2:]) != size:
            images = interpolate(images, size, mode="bilinear", antialias=True)

        if n_channels == 1:
            return images.mean(1, keepdim=True)
        return images.expand(-1, *self.shape)  # This repeats a grey image's one channel.


def _with_batch_axis(inputs: ArrayOrTensor, input_shape: list[int]) -> ArrayOrTensor:
    """Turn one input alone into a batch of one. Anything else is returned as it is."""
    if inputs.ndim == len(input_shape):
        return inputs[None]
    return inputs


def _as_image_batch(inputs: Tensor, image_shape: list[int]) -> Tensor:
    """Arrange one image or several as (n, channels, height, width), if their shape allows it."""
    # Three axes are one image if the first or the last can be its channels, and else grey images.
    max_channels = max(image_shape[0], _RGBA_CHANNELS)
    if inputs.ndim == 3 and min(inputs.shape[0], inputs.shape[2]) > max_channels:
        inputs = inputs[:, None]

    batch = _with_batch_axis(inputs, image_shape)
    if batch.ndim != 4:
        return batch  # ``_check_batch`` refuses it.
    return channels_first(batch)  # It guesses from the shape whether the channels are last.


def _as_float_pixels(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images / 255
    return images.float()


def _check_batch(
    batch: Tensor, given_shape: torch.Size, input_shape: list[int], allowed_widths: list[int]
) -> None:
    """Refuse a batch that is empty, has the wrong shape, or holds a value that is not finite.

    Args:
        batch: The inputs, arranged with the rows as their first axis.
        given_shape: The shape in which the user gave them, which the message quotes.
        input_shape: The shape of one of the model's inputs.
        allowed_widths: The lengths that an input's first axis may have. Its other axes are free.
    """
    has_rows = batch.ndim == len(input_shape) + 1 and len(batch) > 0
    if not has_rows or batch.shape[1] not in allowed_widths:
        raise InputError(
            f"The model takes inputs of shape {('n', *input_shape)}, got {tuple(given_shape)}."
        )
    if not batch.isfinite().all():
        raise InputError("The inputs hold NaN or infinite values. Replace them.")


def _check_pixel_range(images: Tensor) -> None:
    if images.dtype == torch.uint8:
        return
    if (images - 0.5).abs().max() > _MAX_DISTANCE_FROM_MID_GREY:
        raise InputError("Images must be uint8, or floats in [0, 1]. The model normalises them.")
