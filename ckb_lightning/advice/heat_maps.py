"""Heat maps of where a model looks in an image, for the report and ``ckb predict --heat_maps``.

The method is HiResCAM (Draelos and Carin, 2020). It takes the backbone's last layer whose output
still has positions in the image, multiplies that output by the gradient of the model's score, and
sums over the channels. The layer is found by trial, so that convolutional networks and vision
transformers both work.

A predictor's network runs in three stages: ``embed`` is the backbone with its preprocessing, the
``bottleneck`` reduces its output, and the ``head`` gives the logits or values.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ckb_lightning.core.errors import InputError
from ckb_lightning.networks.network import evaluating
from ckb_lightning.prediction.predictor import Predictor

#: This many images go through one backward pass.
_IMAGES_PER_BACKWARD_PASS = 4


def heat_maps(predictor: Predictor, images: Tensor) -> Tensor:
    """Return how much each pixel speaks for the predicted class, or raises a regression's value.

    Args:
        predictor: A model of images. Of a regression, only the first output is explained.
        images: Square images with values in [0, 1], (images, channels, height, width).

    Returns:
        Maps on the CPU, (images, height, width). Each is scaled to [0, 1] on its own.

    Raises:
        InputError: If no layer of the backbone has positions in the image.
    """
    network = predictor.network
    # The caller, such as a Trainer, may have turned gradients off in either of two ways.
    with torch.inference_mode(False), torch.enable_grad(), evaluating(predictor):
        # The images require a gradient so that even a frozen backbone's layers get one. A copy
        # leaves the caller's tensor as it is, and can have a gradient even if that tensor was made
        # in inference mode.
        images = images.to(network.head.weight).clone().requires_grad_()

        # Any one score of one image will do for finding the layer.
        first_output = images.new_zeros(1, dtype=torch.long)
        trial_score = partial(_explained_scores, predictor, images[:1], first_output)
        layer = _last_spatial_layer(network.backbone, trial_score)

        batches = images.split(_IMAGES_PER_BACKWARD_PASS)
        grids = [_contributions(predictor, layer, batch) for batch in batches]

    positive_grids = torch.cat(grids).relu()
    maps = interpolate(positive_grids.unsqueeze(1), images.shape[2:], mode="bilinear").squeeze(1)
    peaks = maps.amax((1, 2), keepdim=True).clamp_min(1e-20)  # A map may be all zeros.
    return (maps / peaks).cpu()


def _contributions(predictor: Predictor, layer: nn.Module, images: Tensor) -> Tensor:
    """Return what each of a layer's positions adds to each image's score, (images, side, side)."""
    if predictor.is_classifier:
        output_indices = predictor.predict_batch(images)["predictions"]  # Class indices.
    else:
        output_indices = images.new_zeros(len(images), dtype=torch.long)

    score = partial(_explained_scores, predictor, images, output_indices)
    grids = _sum_to_grid(_gradient_times_activation(layer, score))

    # An image with many channels, such as a satellite's bands, passes through the backbone as
    # several groups of them. The grids then come group by group, with every image in each.
    grids_by_group = grids.unflatten(0, (-1, len(images)))
    return grids_by_group.sum(0)


def _explained_scores(predictor: Predictor, images: Tensor, output_indices: Tensor) -> Tensor:
    """Return one output of the network for each image, (images,). A map explains this number."""
    # Any boosted trees in the model are left out, because they have no gradient. A user's own
    # ``forward`` around the network is not run either.
    network = predictor.network
    scores = network.head(network.bottleneck(network.embed(images)))
    if predictor.is_classifier:
        # What raises every logit alike speaks for no class.
        scores = scores - scores.mean(1, keepdim=True)
    return scores.gather(1, output_indices.unsqueeze(1)).squeeze(1)


def _gradient_times_activation(layer: nn.Module, score: Callable[[], Tensor]) -> Tensor:
    """Run ``score``, and return the layer's last output times the gradient at that output."""
    activations: list[Tensor] = []

    def keep_output(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        activations.append(output)
        return output.clone()  # The next layer may work in place.

    with layer.register_forward_hook(keep_output):
        total_score = score().sum()

    activation = activations[-1]  # A backbone may call one layer several times.
    (gradient,) = torch.autograd.grad(total_score, activation)
    return gradient * activation.detach()


def _last_spatial_layer(backbone: nn.Module, score: Callable[[], Tensor]) -> nn.Module:
    """Run ``score``, and return the last layer whose positions in the image still affect it.

    That need not be the last one that has positions. If a transformer is read from its class token,
    the patches of its final layers get no gradient.
    """
    spatial_outputs: list[tuple[nn.Module, Tensor]] = []

    def keep_if_spatial(layer: nn.Module, _inputs: object, output: object) -> None:
        if not isinstance(output, Tensor) or not output.requires_grad:
            return
        has_positions = _sum_to_grid(output).numel() > 0
        if has_positions:
            spatial_outputs.append((layer, output))

    with ExitStack() as hooks:
        for layer in backbone.modules():
            # Layers of these kinds also occur within attention, where a shape can be mistaken for a
            # grid of positions. Attention's weights, for one, are (images, heads, tokens, tokens).
            may_be_within_attention = isinstance(layer, nn.Dropout | nn.Linear | nn.Identity)
            if not may_be_within_attention:
                hooks.enter_context(layer.register_forward_hook(keep_if_spatial))
        total_score = score().sum()

    for layer, output in reversed(spatial_outputs):
        (gradient,) = torch.autograd.grad(total_score, output, retain_graph=True, allow_unused=True)
        if gradient is not None and _sum_to_grid(gradient.abs()).any():
            return layer
    raise InputError("The backbone has no layer with positions in the image, so no heat map.")


def _sum_to_grid(values: Tensor) -> Tensor:
    """Sum a layer's output over its channels, to give (images, side, side).

    The layout is told from the shape. If it has no square grid of positions, the result is empty.
    """
    # A pooler's output of (images, channels, 1) has three axes too, but no positions.
    if values.ndim == 3 and values.shape[2] > 1:  # (images, tokens, channels)
        side = math.isqrt(values.shape[1])
        if side > 1:
            patches = values[:, -(side**2) :]  # They come after any class token.
            return patches.sum(2).unflatten(1, (side, side))

    if values.ndim == 4:
        if values.shape[2] == values.shape[3] > 1:  # (images, channels, side, side)
            return values.sum(1)
        if values.shape[1] == values.shape[2] > 1:  # (images, side, side, channels)
            return values.sum(3)

    return values.new_empty(0)
