"""The random changes that a user's network sees its inputs with, while its teacher sees none.

Each change is relative to the batch's own values, so the inputs may be normalised in any way.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ckb_lightning.core.tensors import Inputs, are_images
from ckb_lightning.networks.augmentation import augment
from ckb_lightning.own_networks.tasks import NetworkTask, Segmentation, Values

Augmentation = Callable[[Inputs], Inputs]

#: A tensor of four axes counts as images only if its last two are at least this long.
_MIN_IMAGE_SIDE = 16
#: The largest logarithm of the change in an image's contrast, and in that of each channel alone.
_MAX_LOG_CONTRAST = 0.5
_MAX_LOG_CHANNEL_CONTRAST = 0.125
#: The largest change in an image's brightness, and in that of each channel alone. Both are in
#: standard deviations of the batch.
_MAX_BRIGHTNESS = 0.5
_MAX_CHANNEL_BRIGHTNESS = 0.25


def choose_augmentation(choice: bool | Augmentation, task: NetworkTask) -> Augmentation:
    """Return the user's function, or for True the task's default, or for False no change."""
    if callable(choice):
        return choice
    # A value to predict may be a size, a position or a brightness, so no change is safe.
    if not choice or isinstance(task, Values):
        return _unchanged
    if isinstance(task, Segmentation):
        return recolour
    return warp


def warp(inputs: Inputs) -> Inputs:
    """Warp and blur images, and change their gamma. Any other inputs stay as they are."""
    if not are_images(inputs) or not inputs.is_floating_point():
        return inputs
    if min(inputs.shape[2:]) < _MIN_IMAGE_SIDE:
        return inputs
    return augment(inputs, strong=True, flip=False)


def recolour(inputs: Inputs) -> Inputs:
    """Change the contrast, brightness and tint of floats (rows, channels, ...). No pixel moves."""
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point() or inputs.ndim < 3:
        return inputs
    n_rows, n_channels, *size = inputs.shape

    def draw(limit: float, count: int) -> Tensor:
        shape = n_rows, count, *[1] * len(size)
        return limit * (2 * torch.rand(shape, device=inputs.device) - 1)

    log_contrast = draw(_MAX_LOG_CONTRAST, 1) + draw(_MAX_LOG_CHANNEL_CONTRAST, n_channels)
    brightness = draw(_MAX_BRIGHTNESS, 1) + draw(_MAX_CHANNEL_BRIGHTNESS, n_channels)

    values = inputs.float()
    spatial_axes = list(range(2, inputs.ndim))
    means = values.mean(spatial_axes, keepdim=True)
    # Each channel has a deviation of its own, as channels may differ in their units.
    deviations = values.std([0, *spatial_axes], keepdim=True, correction=0)
    recoloured = means + (values - means) * log_contrast.exp() + deviations * brightness
    return recoloured.to(inputs.dtype)


def _unchanged(inputs: Inputs) -> Inputs:
    return inputs
