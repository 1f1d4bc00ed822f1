"""Turns a feature map and its mask into the rows that a distance between domains takes."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ckb_lightning.core.defaults import DEFAULT_IGNORE_INDEX


def sample_pixels(
    features: Tensor,
    masks: Tensor,
    per_class: int = 32,
    *,
    ignore_index: int | None = DEFAULT_IGNORE_INDEX,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw random pixels of each class from a batch of feature maps, without replacement.

    A distance cannot take all the pixels of a batch, and a plain sample would miss the small
    classes. For an unlabelled domain, pass its predicted masks, with ``ignore_index`` wherever the
    prediction is too unsure to use.

    Args:
        features: Feature maps (n, d, height, width), or with one or three spatial axes.
        masks: Class indices (n, height, width), or (n, 1, height, width). They may be finer or
            coarser than the features. A feature then has the label that lies at its centre.
        per_class: How many pixels to draw of each class. A class that has fewer gives them all.
        ignore_index: The void label, whose pixels are never drawn. With None there is none.
        generator: The source of randomness, on the masks' device. By default it is torch's own.

    Returns:
        The pixels' features (pixels, d), with their gradient, and their classes (pixels,). There
        are no rows if every pixel is void.

    Raises:
        ValueError: If the shapes do not match, the masks hold anything but class indices and the
            void label, or ``per_class`` is below 1.

    Example:
        >>> masks = torch.tensor([[[0, 0, 0], [0, 1, 255]]])
        >>> rows, classes = sample_pixels(torch.randn(1, 8, 2, 3), masks, per_class=2)
        >>> rows.shape, classes
        (torch.Size([3, 8]), tensor([0, 0, 1]))
    """
    if per_class < 1:
        raise ValueError(f"per_class must be 1 or more, got {per_class}.")
    labels = _labels_of_features(features, masks)

    is_labelled = torch.ones_like(labels, dtype=torch.bool)
    if ignore_index is not None:
        is_labelled = labels != ignore_index
    if (labels[is_labelled] < 0).any():
        raise ValueError(
            f"The masks hold the label {int(labels[is_labelled].min())}, which is no class index. "
            "If it marks void pixels, pass it as ignore_index."
        )

    drawn = [labels.new_empty(0)]
    for label in labels[is_labelled].unique():
        pixels = (labels == label).nonzero().squeeze(1)
        order = torch.randperm(len(pixels), generator=generator, device=pixels.device)
        drawn.append(pixels[order[:per_class]])
    chosen = torch.cat(drawn)

    # Indexing the maps where they lie spares a copy of all their pixels.
    by_pixel = features.movedim(1, -1)
    positions = torch.unravel_index(chosen, by_pixel.shape[:-1])
    return by_pixel[positions], labels[chosen]


def _labels_of_features(features: Tensor, masks: Tensor) -> Tensor:
    """Return the class index at each position of the feature maps, as one flat tensor."""
    if masks.ndim == features.ndim and masks.shape[1] == 1:
        masks = masks.squeeze(1)
    has_spatial_axes = 3 <= features.ndim <= 5
    if not has_spatial_axes or masks.ndim != features.ndim - 1 or len(masks) != len(features):
        raise ValueError(
            "Expected features (n, d, height, width) and masks (n, height, width), got "
            f"{tuple(features.shape)} and {tuple(masks.shape)}. For logits, pass their argmax(1)."
        )
    if masks.is_floating_point() and (masks % 1).any():
        raise ValueError("The masks hold fractions. Pass class indices.")

    resized = interpolate(masks[:, None].float(), features.shape[2:], mode="nearest-exact")
    return resized.flatten().long()
