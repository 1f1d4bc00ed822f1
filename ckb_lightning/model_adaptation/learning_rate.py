"""Measures a learning rate for a network of which nothing is known.

Good rates for Adam differ ten thousand times between a linear layer and a large transformer. They
agree far better in how much one step changes the network's outputs, and that can be measured.
"""

import torch
from torch import nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tensors import Inputs
from ckb_lightning.modules.optimizers import batch_norm_fine_tuning_rate
from ckb_lightning.own_networks.batch_statistics import learning_norms
from ckb_lightning.own_networks.network import OwnNetwork

#: A full step in the direction that suits one batch changes its scores by this fraction of their
#: deviation. The usual rates of U-Nets, ResNets, BERT and DINOv2 give from 0.1 to 0.7.
_CHANGE_PER_STEP = 0.2
#: The trial step is so small that the scores follow it in a straight line.
_TRIAL_RATE = 1e-6
#: The rate is at most this, however little the scores respond.
_MAX_RATE = 1e-2


def choose_learning_rate(network: OwnNetwork, inputs: Inputs) -> float:
    """Return Adam's rate for a network, given a batch of its inputs.

    Behind batch norm, only a step's size relative to the weights matters. A deep network of that
    kind takes far larger steps than its outputs suggest, so it gets at least the rate at which
    ``ckb fit`` would fine-tune it. A transformer would not stand that, even with some batch norm.
    """
    rate = probe_learning_rate(network, inputs)
    has_layer_norm = any(isinstance(layer, nn.LayerNorm) for layer in network.module.modules())
    if has_layer_norm or not learning_norms(network.module):
        return rate
    return max(rate, batch_norm_fine_tuning_rate(network.module))


# cuDNN rounds to TF32, and has no gradient for a recurrent layer in evaluation mode.
@torch.backends.cudnn.flags(enabled=False)
@torch.enable_grad()  # The caller may have turned gradients off.
def probe_learning_rate(network: OwnNetwork, inputs: Inputs) -> float:
    """Return Adam's rate at which one step changes a batch's scores by a set fraction.

    Adam's first step moves each weight by the rate, along the sign of its gradient. The trial takes
    such a step towards random scores, so it needs no labels. The network is left as it is.

    Raises:
        InputError: If the scores are not finite, or depend on no trainable parameter.
    """
    with network.steady(inputs):
        scores = network.scores(inputs)
    if not scores.isfinite().all():
        raise InputError("The network's outputs for the target hold NaN. Check its inputs.")
    if not scores.requires_grad:
        raise InputError(
            "The network's output has no gradient. Have its forward return logits or values, "
            "outside torch.no_grad."
        )

    parameters = network.trainable_parameters()
    gradients = torch.autograd.grad(
        scores, list(parameters.values()), torch.randn_like(scores), materialize_grads=True
    )
    stepped = {}
    for (name, weight), gradient in zip(parameters.items(), gradients, strict=True):
        stepped[name] = weight.detach() + _TRIAL_RATE * gradient.to_dense().sign()

    before = network.steady_scores(inputs)
    change = network.steady_scores(inputs, stepped) - before
    relative_change = float(change.square().mean().sqrt() / before.std())
    if not relative_change > 0:  # It is NaN for a single score.
        return _MAX_RATE
    return min(_TRIAL_RATE * _CHANGE_PER_STEP / relative_change, _MAX_RATE)
