"""Calibrates an adapted classifier within its own last layer, so that it needs no further one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.labelling.estimate import inverse_temperature
from ckb_lightning.model_adaptation.summary import predict_scores
from ckb_lightning.own_networks.network import CONVOLUTIONS, OwnNetwork

#: The probabilities may differ by this much from those that the temperature should give.
_TOLERANCE = 0.02


@torch.no_grad()
def calibrate(
    adapted: nn.Module, like: OwnNetwork, batches: Sequence[DomainBatch], accuracy: float | None
) -> float | None:
    """Scale a classifier's head in place, so that its mean confidence is its estimated accuracy.

    Args:
        adapted: The classifier.
        like: An inspected network of the same architecture.
        batches: Inputs of the target.
        accuracy: The estimated accuracy on the target, or None if there is no estimate.

    Returns:
        The temperature that the logits are now divided by. It is None, and nothing has changed, if
        there is no estimate or no layer whose weights scale the logits.
    """
    if accuracy is None:
        return None
    logits = predict_scores(adapted, like, batches)
    factor = inverse_temperature(logits, confidence=accuracy)
    expected = (factor * logits).softmax(1)

    heads = [layer for layer in adapted.modules() if _could_be_head(layer, logits.shape[1])]
    for layers in (heads[-1:], heads):  # A distilled transformer averages two heads.
        parameters = list(nn.ModuleList(layers).parameters())
        originals = [weight.clone() for weight in parameters]
        _assign(parameters, [factor * weight for weight in originals])
        probabilities = predict_scores(adapted, like, batches).softmax(1)
        if torch.allclose(probabilities, expected, atol=_TOLERANCE):
            return 1 / factor
        _assign(parameters, originals)
    return None


def _could_be_head(layer: Any, n_classes: int) -> bool:
    """Return whether a layer trains, and has an output for each class or one for two classes."""
    if not isinstance(layer, (nn.Linear, *CONVOLUTIONS)):
        return False
    n_outputs = len(layer.weight)
    has_right_width = n_outputs == n_classes or (n_outputs, n_classes) == (1, 2)
    return has_right_width and all(weight.requires_grad for weight in layer.parameters())


def _assign(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
