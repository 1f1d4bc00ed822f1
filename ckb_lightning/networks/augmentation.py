"""Random augmentation of training images.

It works on a whole batch (rows, channels, height, width) on the batch's own device. Each image gets
random values of its own.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, pad

#: The largest rotation, in radians.
_MAX_ROTATION = math.radians(15)
#: The largest logarithm of the zoom. An image grows or shrinks by a factor of up to 1.35.
_MAX_LOG_ZOOM = 0.3
#: The largest logarithm of the factor by which one axis is stretched and the other squeezed.
_MAX_LOG_STRETCH = 0.1
#: The largest horizontal shear.
_MAX_SHEAR = 0.25
#: The largest shift, in coordinates that run from -1 to 1. It is 8% of an image's side.
_MAX_SHIFT = 0.16
#: The weight of the blur is drawn uniformly between plus and minus this, and clamped to [0, 1]. So
#: half of the images stay sharp, and a sixth are fully blurred.
_BLUR_WEIGHT_RANGE = 1.5
#: The largest logarithm of the gamma, which thus lies between about 0.5 and 2.
_MAX_LOG_GAMMA = 0.7


def augment(images: Tensor, strong: bool, flip: bool) -> Tensor:
    """Return a randomly changed batch of images, of the same shape and dtype.

    Args:
        images: Floats in any range, (rows, channels, height, width).
        strong: Whether to warp the images, blur them and change their gamma.
        flip: Whether to mirror each image from left to right, with a probability of a half.
    """
    if flip:
        is_mirrored = _uniform_per_image(images) > 0
        images = torch.where(is_mirrored, images.flip(-1), images)
    if not strong:
        return images

    # These steps run in float32 even under mixed precision, which would round the warp's grid.
    with torch.autocast(images.device.type, enabled=False):
        augmented = _random_warp(images.float())
        augmented = _random_blur(augmented)
        augmented = _random_gamma(augmented)
    return augmented.to(images.dtype)


def _random_warp(images: Tensor) -> Tensor:
    """Rotate, zoom, stretch, shear and shift each image by one affine map."""
    angle = _MAX_ROTATION * _uniform_per_image(images)
    log_zoom = _MAX_LOG_ZOOM * _uniform_per_image(images)
    log_stretch = _MAX_LOG_STRETCH * _uniform_per_image(images)
    shear = _MAX_SHEAR * _uniform_per_image(images)
    shift_x = _MAX_SHIFT * _uniform_per_image(images)
    shift_y = _MAX_SHIFT * _uniform_per_image(images)

    scale_x = (log_zoom + log_stretch).exp()
    scale_y = (log_zoom - log_stretch).exp()
    cos = angle.cos()
    sin = angle.sin()
    first_row = [scale_x * cos, scale_x * (shear - sin), shift_x]
    second_row = [scale_y * sin, scale_y * cos, shift_y]
    matrices = torch.stack(first_row + second_row, 1).view(-1, 2, 3)

    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    # Points beyond the outermost pixels' centres take those pixels' values. padding_mode="border"
    # would do the same, but Apple's GPU lacks it in some versions of torch.
    height, width = images.shape[-2:]
    grid[..., 0].clamp_(1 / width - 1, 1 - 1 / width)
    grid[..., 1].clamp_(1 / height - 1, 1 - 1 / height)
    return grid_sample(images, grid, align_corners=False)


def _random_blur(images: Tensor) -> Tensor:
    """Mix each image with its 3 x 3 box blur, by a random weight."""
    padded = pad(images, (1, 1, 1, 1), mode="replicate")
    row_sums = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    blurred = (row_sums[..., :-2, :] + row_sums[..., 1:-1, :] + row_sums[..., 2:, :]) / 9

    weight = _BLUR_WEIGHT_RANGE * _uniform_per_image(images)
    return torch.lerp(images, blurred, weight.clamp(0, 1))


def _random_gamma(images: Tensor) -> Tensor:
    """Apply a random gamma between each image's darkest and brightest value, whatever they are."""
    image_axes = (1, 2, 3)
    darkest = images.amin(image_axes, keepdim=True)
    brightest = images.amax(image_axes, keepdim=True)
    span = (brightest - darkest).clamp_min(1e-6)  # An image of one value would divide by 0.

    gamma = (_MAX_LOG_GAMMA * _uniform_per_image(images)).exp()
    corrected = ((images - darkest) / span).pow(gamma)
    return darkest + span * corrected


def _uniform_per_image(images: Tensor) -> Tensor:
    """Draw one number in [-1, 1] for each image, as (rows, 1, 1, 1)."""
    return 2 * torch.rand(len(images), 1, 1, 1, device=images.device) - 1
