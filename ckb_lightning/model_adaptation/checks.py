"""Warns of loaders that do not give what a user's network was trained on, before it adapts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckb_lightning.core.errors import warn
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.networks.network import evaluating
from ckb_lightning.own_networks.network import OwnNetwork, as_tensor
from ckb_lightning.own_networks.tasks import MultiLabel, Segmentation, Values, resized

#: A trained classifier gets at least this much more of its source right than a guess would.
_MIN_MARGIN_OVER_GUESSING = 0.1
#: Inputs whose deviations differ by more than this factor were probably prepared differently.
_MAX_SCALE_RATIO = 30


@torch.no_grad()
def check_loaders(
    network: OwnNetwork, source: Sequence[DomainBatch], target: Sequence[DomainBatch]
) -> None:
    """Check the network on the first batches of each domain. There may be none of the source.

    Raises:
        InputError: If the network fails on the target's inputs.
    """
    with evaluating(network.module):
        network.trial_outputs(target[0].inputs, domain="target")
        if not source:
            return
        wins = [_beats_guessing(network, batch) for batch in source]

    if sum(wins) < len(wins) / 2:  # A small batch may be lucky or unlucky.
        warn(
            "The network does no better on the source than a guess. Check that it is trained, and "
            "that the loader's inputs, order of classes and units are those of its training."
        )
    _warn_of_other_scale(source[0].inputs, target[0].inputs)


def _beats_guessing(network: OwnNetwork, batch: DomainBatch) -> bool:
    task = network.task
    scores = network.scores(batch.inputs)
    labels = task.as_labels(as_tensor(batch.labels).to(scores.device), scores)
    if isinstance(task, Values):
        return bool((scores - labels).abs().mean() <= (labels - labels.mean(0)).abs().mean())

    n_classes = scores.shape[1]
    if isinstance(task, MultiLabel):
        n_classes = 2
        is_right = task.decisions(scores) == (labels > 0.5)
    elif isinstance(task, Segmentation):
        is_right = (task.decisions(resized(scores, labels.shape[1:])) == labels)[labels >= 0]
    else:
        is_right = task.decisions(scores) == labels.argmax(1)
    return bool(is_right.float().mean() > 1 / n_classes + _MIN_MARGIN_OVER_GUESSING)


def _warn_of_other_scale(source: object, target: object) -> None:
    if not (isinstance(source, Tensor) and isinstance(target, Tensor)):
        return
    source_scale, target_scale = (float(inputs.float().std()) for inputs in (source, target))
    smaller, larger = sorted([source_scale, target_scale])
    if larger > _MAX_SCALE_RATIO * smaller > 0:
        warn(
            f"The target's inputs have the deviation {target_scale:.3g}, and the source's "
            f"{source_scale:.3g}. The copy will expect the target's, so check that its loader "
            "prepares them as you will when you serve it."
        )
