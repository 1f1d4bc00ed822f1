"""Tells a segmentation's target that only has other shares of the classes from one that looks new.

The target's batch-norm statistics mend a new look, such as another camera's. But they also centre
a target of mostly empty tiles as if it were full, and the network then finds objects everywhere.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckb_lightning.core.tensors import Inputs
from ckb_lightning.networks.network import evaluating
from ckb_lightning.own_networks.batch_statistics import learning_norms
from ckb_lightning.own_networks.calls import plain_tensor
from ckb_lightning.own_networks.network import OwnNetwork
from ckb_lightning.own_networks.tasks import resized

#: The target's statistics count as harmful if they lower the mean confidence by more than this, in
#: the pixels whose class they change. On new cameras they lowered it by 0.11 at most.
_MAX_CONFIDENCE_LOSS = 0.13
#: A class looks the same in both domains if its mean has moved by less than so many deviations.
_MAX_MOVE = 0.5
#: So many random pixels of each batch show how the classes look.
_SAMPLED_PIXELS = 4096


@torch.no_grad()
def differs_only_in_shares(
    network: OwnNetwork, source: Sequence[Inputs], target: Sequence[Inputs]
) -> bool:
    """Return whether a network is better off with the source's statistics than the target's.

    That takes two signs. The target's statistics make the network less sure, and each class that it
    predicts has the same colours in both domains.
    """
    if not (source and learning_norms(network.module) and _are_maps(source[0])):
        return False
    # The loss is NaN if no pixel changes, and that does not count as harm.
    is_harmful = _confidence_loss(network, target) > _MAX_CONFIDENCE_LOSS
    if not is_harmful:
        return False

    source_pixels, source_classes = _sample_pixels(network, source)
    target_pixels, target_classes = _sample_pixels(network, target)
    moves = []
    for label in target_classes.unique():
        of_source = source_pixels[source_classes == label]
        of_target = target_pixels[target_classes == label]
        if len(of_source) > 1:
            deviation, mean = torch.std_mean(of_source, 0)
            move = ((of_target.mean(0) - mean).abs() / deviation.clamp_min(1e-12)).max()
            moves.append(move.expand(len(of_target)))  # A class counts by its share of the target.
    return bool(moves) and bool(torch.cat(moves).mean() < _MAX_MOVE)


def _are_maps(inputs: Inputs) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim > 2


def _confidence_loss(network: OwnNetwork, target: Sequence[Inputs]) -> float:
    """Return how much less sure each batch's own statistics make the pixels that they change."""
    losses = []
    for inputs in target:
        confidence, classes = _running_scores(network, inputs).softmax(1).max(1)
        new_confidence, new_classes = network.steady_scores(inputs).softmax(1).max(1)
        losses.append((confidence - new_confidence)[classes != new_classes])
    return float(torch.cat(losses).mean())


def _sample_pixels(network: OwnNetwork, batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return random pixels (pixels, channels) of some batches, and their predicted classes."""
    pixels = []
    classes = []
    for inputs in batches:
        scores = _running_scores(network, inputs)
        maps = resized(plain_tensor(inputs).float(), scores.shape[2:])
        all_pixels = maps.movedim(1, -1).flatten(0, -2)
        chosen = torch.randint(len(all_pixels), (_SAMPLED_PIXELS,), device=all_pixels.device)
        pixels.append(all_pixels[chosen])
        classes.append(scores.argmax(1).flatten()[chosen])
    return torch.cat(pixels), torch.cat(classes)


def _running_scores(network: OwnNetwork, inputs: Inputs) -> Tensor:
    """Return the scores with batch norm on its running statistics, which are the source's."""
    with evaluating(network.module):
        return network.scores(inputs)
