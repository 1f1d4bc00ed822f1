"""Where a model looks: HiResCAM (Draelos and Carin, 2020) on the backbone's last spatial layer."""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ckb_lightning.core.errors import InputError
from ckb_lightning.networks.network import evaluating
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.domain import Domain
from ckb_lightning.storage.files import replacing


def heat_maps(predictor: Predictor, images: Tensor) -> Tensor:
    """For square images in [0, 1], maps (n, height, width) in [0, 1].

    They show what speaks for the predicted class, or what raises a regression's first value.
    """
    network, classes = predictor.network, predictor.is_classifier

    def score(inputs: Tensor, chosen: Tensor) -> Tensor:
        embeddings = network.embed(inputs)
        found = network.head(network.bottleneck(embeddings))  # Trees have no gradient.
        found = found - found.mean(1, keepdim=True) * classes
        return found.gather(1, chosen[:, None])[:, 0]

    with torch.inference_mode(False), torch.enable_grad(), evaluating(predictor):
        images, parts = images.to(network.head.weight).clone().requires_grad_(), []
        first = images.new_zeros(1, dtype=torch.long)
        layer = _last_spatial_layer(network.backbone, lambda: score(images[:1], first))
        for batch in images.split(4):
            chosen = first.expand(len(batch))
            if classes:
                chosen = predictor.predict_batch(batch)["predictions"].clone()
            grids = _as_grid(_gradient_times_activation(layer, partial(score, batch, chosen)))
            parts.append(grids.unflatten(0, (-1, len(batch))).sum(0))  # Over groups of bands.
    maps = interpolate(torch.cat(parts).relu()[:, None], images.shape[2:], mode="bilinear")[:, 0]
    return (maps / maps.amax((1, 2), keepdim=True).clamp_min(1e-20)).cpu()


def picture(image: Tensor, heat: Tensor | None = None) -> Image.Image:
    """The image's first three bands, or in grey below its heat map."""
    colours = image.nan_to_num()[[band % len(image) for band in range(3)]].permute(1, 2, 0).numpy()
    if heat is not None:
        from matplotlib import colormaps

        colours = (
            0.5 * colours.mean(2, keepdims=True) + 0.5 * colormaps["inferno"](heat.numpy())[..., :3]
        )
    return Image.fromarray((255 * colours).round().astype(np.uint8))


def check_wanted(predictor: Predictor, folder: Path, target: Any) -> None:
    """Refuse other data than images, and a folder in which a picture could do harm."""
    if predictor.schema.kind != "images":
        raise InputError("Heat maps need a model that was trained on images. Leave them out.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Give --heat_maps a new name.")
    if isinstance(target, str | Path) and folder.resolve().is_relative_to(Path(target).resolve()):
        raise InputError(f"{folder} would become part of the target. Put the heat maps elsewhere.")


def write_heat_maps(predictor: Predictor, domain: Domain, folder: Path) -> None:
    """A PNG file for each readable image, named by its row from 0 and by its file."""
    for rows in np.array_split(np.arange(len(domain)), math.ceil(len(domain) / 64)):
        images = domain.rows.take(rows)
        if not (readable := images.flatten(1).isfinite().all(1)).any():
            continue
        maps = heat_maps(predictor, images := images[readable])
        for row, image, heat in zip(rows[readable.numpy()], images, maps, strict=True):
            name = re.sub(r"[^\w-]+", "_", Path(domain.item(row)).stem)[:50]
            with replacing(folder / f"{row}_{name}.png") as path:
                picture(image, heat).save(path, "PNG")


def _gradient_times_activation(layer: nn.Module, score: Callable[[], Tensor]) -> Tensor:
    """Return the layer's last output in computing the ``score``, times the gradient there."""
    activations: list[Tensor] = []

    def note(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        activations.append(output)
        return output.clone()  # The next layer may work in place.

    with layer.register_forward_hook(note):
        total = score().sum()
    (gradient,) = torch.autograd.grad(total, activations[-1])
    return gradient * activations[-1].detach()


def _last_spatial_layer(backbone: nn.Module, score: Callable[[], Tensor]) -> nn.Module:
    """The last whose positions still affect the score. A class token's last layers have none."""
    seen: list[tuple[nn.Module, Tensor]] = []

    def note(layer: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and _as_grid(output).numel():
            seen.append((layer, output))

    with ExitStack() as hooks:
        for layer in backbone.modules():
            if not isinstance(layer, nn.Dropout | nn.Linear | nn.Identity):  # Within attention.
                hooks.enter_context(layer.register_forward_hook(note))
        value = score().sum()
    for layer, output in reversed(seen):
        (gradient,) = torch.autograd.grad(value, output, retain_graph=True, allow_unused=True)
        if gradient is not None and _as_grid(gradient.abs()).any():
            return layer
    raise InputError("The backbone has no layer with positions in the image, so no heat map.")


def _as_grid(values: Tensor) -> Tensor:
    """Summed over channels, as (n, side, side). It is empty if they have no such form."""
    if values.ndim == 3 and (side := math.isqrt(values.shape[1])) > 1:
        return values[:, -(side**2) :].sum(2).unflatten(1, (side, side))  # After any class token.
    if values.ndim == 4 and values.shape[2] == values.shape[3] > 1:
        return values.sum(1)
    if values.ndim == 4 and values.shape[1] == values.shape[2] > 1:
        return values.sum(3)
    return values.new_empty(0)
