"""Training by two other libraries, pytorch-adapt and skada, under the same conditions as ours.

Both get our network, optimiser, schedule and warm-up, so that only their methods and their training
loops differ. Neither is a dependency of the package, so each is imported only where it is used.
``benchmarks/peers.py`` says how to install them.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

#: The number of Office-31's classes.
N_CLASSES = 31
#: The width of the network's one hidden layer.
BOTTLENECK_WIDTH = 256
#: The rows that each domain gives to a step.
BATCH_SIZE = 128
#: Adam's learning rate in the first half of training.
LEARNING_RATE = 1e-3
#: Adam's weight decay.
WEIGHT_DECAY = 0.01
#: The warm-up, in which the adaptation loss is off, is the number of steps divided by this.
WARMUP_DIVISOR = 5
#: The softmax temperature of minimum class confusion (MCC).
MCC_TEMPERATURE = 2.5

#: skada takes the rows of both domains as one array, and knows the source's by a positive number.
SKADA_SOURCE = 1
#: The negative number by which skada knows the target's rows.
SKADA_TARGET = -2
#: The label by which skada knows that a row has none.
SKADA_UNLABELLED = -1


class TrainingData(NamedTuple):
    """The features of both domains, (rows, width), and the source's class indices, (rows,)."""

    source_features: Tensor
    source_labels: Tensor
    target_features: Tensor

    @property
    def width(self) -> int:
        return self.source_features.shape[1]

    def draw_batch(self) -> "TrainingData":
        """Return a random batch from each domain, drawn without replacement."""
        source_rows = torch.randperm(len(self.source_features))[:BATCH_SIZE]
        target_rows = torch.randperm(len(self.target_features))[:BATCH_SIZE]
        return TrainingData(
            self.source_features[source_rows],
            self.source_labels[source_rows],
            self.target_features[target_rows],
        )


def train_with_pytorch_adapt(
    data: TrainingData, method: str, weight: float, steps: int
) -> nn.Module:
    """Train a new network with pytorch-adapt, and return it.

    Args:
        data: The rows to train on.
        method: The adaptation loss, ``"mcc"`` or ``"bnm"``.
        weight: That loss's factor beside the cross-entropy, after the warm-up.
        steps: The number of optimiser steps.
    """
    from pytorch_adapt import hooks, layers, weighters

    network = build_network(data.width)
    body, head = network
    optimizer = torch.optim.Adam(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    if method == "mcc":
        adaptation_loss = hooks.MCCHook(layers.MCCLoss(T=MCC_TEMPERATURE))
    else:
        adaptation_loss = hooks.BNMHook()

    def training_hook(loss_weight: float) -> hooks.ClassifierHook:
        weighter = weighters.SumWeighter(weights={f"{method}_loss": loss_weight})
        return hooks.ClassifierHook([optimizer], weighter, post=[adaptation_loss])

    # To call a hook is to take one optimiser step.
    warmup_step = training_hook(loss_weight=0)
    adaptation_step = training_hook(weight)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _learning_rate(step, steps)
        batch = data.draw_batch()
        # pytorch-adapt calls the body G and the head C, and any inputs images.
        hook_inputs = {
            "G": body,
            "C": head,
            "src_imgs": batch.source_features,
            "src_labels": batch.source_labels,
            "target_imgs": batch.target_features,
        }
        if _is_warmup(step, steps):
            warmup_step(hook_inputs)
        else:
            adaptation_step(hook_inputs)
    return network


def train_with_skada(data: TrainingData, method: str, weight: float, steps: int) -> nn.Module:
    """Train a new network with skada, and return it.

    Args:
        data: The rows to train on.
        method: The adaptation loss, ``"mcc"``, ``"dan"`` or ``"jdot"``.
        weight: That loss's factor beside the cross-entropy, after the warm-up.
        steps: The number of optimiser steps.
    """
    from skada import deep
    from skorch import NeuralNet
    from skorch.callbacks import Callback

    class Schedule(Callback):
        """Set the loss's weight and the learning rate for each step, and stop after the last."""

        step = 0

        def on_batch_begin(self, net: NeuralNet, **_: object) -> None:
            if self.step == steps:
                raise KeyboardInterrupt  # How skorch is told to stop.
            net.criterion_.reg = 0.0 if _is_warmup(self.step, steps) else weight
            net.optimizer_.param_groups[0]["lr"] = _learning_rate(self.step, steps)
            self.step += 1

    estimator_classes: dict[str, Any] = {
        "mcc": partial(deep.MCC, T=MCC_TEMPERATURE),
        "dan": deep.DAN,
        "jdot": deep.DeepJDOT,
    }
    network = _SkadaNetwork(data.width)
    estimator = estimator_classes[method](
        network,
        layer_name="body",
        callbacks=[Schedule()],
        optimizer=partial(torch.optim.Adam, weight_decay=WEIGHT_DECAY, fused=True),
        batch_size=BATCH_SIZE,
        max_epochs=steps,  # That is ample, and ``Schedule`` ends the training.
        train_split=None,
        verbose=0,
    )

    n_source = len(data.source_features)
    n_target = len(data.target_features)
    features = torch.cat([data.source_features, data.target_features]).numpy()
    labels = np.concatenate([data.source_labels, np.full(n_target, SKADA_UNLABELLED)])
    estimator.fit(features, labels, sample_domain=skada_domains(n_source, n_target))
    return network


def build_network(width: int) -> nn.Sequential:
    """Return our network for features of that width, as two modules: a body and a linear head."""
    body = nn.Sequential(
        nn.Linear(width, BOTTLENECK_WIDTH), nn.BatchNorm1d(BOTTLENECK_WIDTH), nn.Tanh()
    )
    head = nn.Linear(BOTTLENECK_WIDTH, N_CLASSES)
    return nn.Sequential(body, head)


def skada_domains(n_source: int, n_target: int) -> np.ndarray:
    """Return skada's ``sample_domain`` for the source's rows followed by the target's."""
    return np.repeat([SKADA_SOURCE, SKADA_TARGET], [n_source, n_target])


class _SkadaNetwork(nn.Module):
    """Our network as skada needs it: with a named body, and accepting a ``sample_weight``."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body, self.head = build_network(width)

    def forward(self, inputs: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        return self.head(self.body(inputs))


def _learning_rate(step: int, steps: int) -> float:
    """Return a rate that is constant for half of the steps, and then falls linearly to 0."""
    remaining = 1 - step / steps
    return LEARNING_RATE * min(1, 2 * remaining)


def _is_warmup(step: int, steps: int) -> bool:
    return step < steps // WARMUP_DIVISOR
