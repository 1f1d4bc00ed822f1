"""Random changes to a whole batch of images (n, channels, height, width), on its own device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, pad


def augment(images: Tensor, strong: bool, flip: bool) -> Tensor:
    """Mirror half of the images, and if ``strong`` also warp, blur and change their gamma."""
    if flip:
        images = torch.where(_uniform(images) > 0, images.flip(-1), images)
    if not strong:
        return images
    with torch.autocast(images.device.type, enabled=False):
        changed = _gamma(_blur(_warp(images.float())))
    return changed.to(images.dtype)


def _uniform(images: Tensor) -> Tensor:
    """One number in [-1, 1] for each image."""
    return 2 * torch.rand(len(images), 1, 1, 1, device=images.device) - 1


def _warp(images: Tensor) -> Tensor:
    """Rotate by up to 15°, scale by up to 35%, stretch, shear, and shift by up to 8%."""
    limits = (math.radians(15), 0.3, 0.1, 0.25, 0.16, 0.16)
    angle, zoom, stretch, shear, x, y = (limit * _uniform(images).flatten() for limit in limits)
    wide, tall = (zoom + stretch).exp(), (zoom - stretch).exp()
    cos, sin = angle.cos(), angle.sin()
    rows = [wide * cos, wide * (shear - sin), x, tall * sin, tall * cos, y]
    grid = affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    return grid_sample(images, grid, padding_mode="border", align_corners=False)


def _blur(images: Tensor) -> Tensor:
    padded = pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    blurred = (rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :]) / 9
    return torch.lerp(images, blurred, (1.5 * _uniform(images)).clamp(0, 1))


def _gamma(images: Tensor) -> Tensor:
    """Within each image's own range, so that it also suits normalised tensors."""
    low = images.amin((1, 2, 3), keepdim=True)
    span = (images.amax((1, 2, 3), keepdim=True) - low).clamp_min(1e-6)
    return low + span * ((images - low) / span).pow((0.7 * _uniform(images)).exp())
