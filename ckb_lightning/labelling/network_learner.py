"""The learner that trains a small network on the source, with or without an adaptation loss.

A *learner* is one member of the ensemble that gives the target pseudo-labels, which its ``vote``
returns. The width, batch size, learning rate and warm-up below are those of the shipped config
``features``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ckb_lightning.core.tasks import CLASSIFICATION, Task
from ckb_lightning.labelling.problem import Assumption, Problem

#: How many steps each of the method's small networks trains by default.
DEFAULT_STEPS = 400

_HIDDEN_WIDTH = 256
_BATCH_SIZE = 128
_LEARNING_RATE = 1e-3
_WEIGHT_DECAY = 0.01
#: The warm-up, in which there is no adaptation loss, lasts for the steps divided by this.
_WARMUP_PARTS = 5


class Activations(NamedTuple):
    """One domain's batch, as it passes through the network.

    Attributes:
        features: The hidden layer's outputs, (rows, width).
        scores: Logits or values, (rows, outputs).
        labels: The source's one-hot labels or values. For the target they are pseudo-labels in that
            form, which are the network's own predictions.
    """

    features: Tensor
    scores: Tensor
    labels: Tensor


#: An adaptation loss. It takes the source's and the target's batch, and returns a scalar.
Penalty = Callable[[Activations, Activations], Tensor]


@dataclass
class NetworkLearner:
    """A network of one hidden layer, with batch norm and tanh.

    Attributes:
        penalty: The adaptation loss. With none, the target plays no part in training.
        steps: How many batches it trains on.
        task: Whether it predicts classes or values.
    """

    penalty: Penalty | None = None
    steps: int = DEFAULT_STEPS
    task: Task = CLASSIFICATION

    @property
    def assumes(self) -> Assumption:
        """What the learner takes the shift to be. The evidence for that sets its weight."""
        if self.penalty is None:
            return "no shift"
        return "shift"

    def vote(self, problem: Problem) -> Tensor:
        """Train a network, and return its class probabilities or values for the target."""
        source, target = problem.reduced  # Both are centred, and cut to 256 axes if they are wider.
        network = self._train(source, problem.labels, target)
        # In training mode, batch norm takes its statistics from the rows that it is given.
        network.train(self._uses_target_statistics(problem))
        return self.task.to_predictions(network(target).detach())

    def _uses_target_statistics(self, problem: Problem) -> bool:
        """Return whether batch norm should use the target's own statistics to predict it.

        They take out an offset between the domains, but would split a target of one class. A
        network with no adaptation loss must not adapt, so it never uses them.
        """
        if self.penalty is None:
            return False
        return not (self.task.is_classification and problem.target_looks_like_one_class)

    @torch.enable_grad()  # The caller may have turned gradients off.
    def _train(self, source: Tensor, labels: Tensor, target: Tensor) -> nn.Module:
        body = nn.Sequential(
            nn.Linear(source.shape[1], _HIDDEN_WIDTH),
            nn.BatchNorm1d(_HIDDEN_WIDTH),
            nn.Tanh(),
        )
        head = nn.Linear(_HIDDEN_WIDTH, labels.shape[1])
        network = nn.Sequential(body, head)
        optimizer = torch.optim.Adam(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)

        for step in range(self.steps):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * decay_factor(step, self.steps)

            rows = _random_batch(len(source))
            features = body(source[rows])
            source_batch = Activations(features, head(features), labels[rows])
            loss = self.task.loss(source_batch.scores, source_batch.labels)

            if self.penalty is not None and step >= self.steps // _WARMUP_PARTS:
                rows = _random_batch(len(target))
                features = body(target[rows])
                scores = head(features)
                pseudo_labels = self.task.hard_labels(scores.detach())  # One-hot, or the values.
                target_batch = Activations(features, scores, pseudo_labels)
                loss = loss + self.penalty(source_batch, target_batch)

            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return network


def decay_factor(step: int, steps: int) -> float:
    """Return the factor on a learning rate: 1 for half of the run, and then linearly down to 0."""
    return min(1, 2 * (1 - step / steps))


def _random_batch(n_rows: int) -> Tensor:
    """Return a batch of distinct row indices. Rows repeat only if there are too few of them."""
    order = torch.randperm(max(n_rows, _BATCH_SIZE))
    return order[:_BATCH_SIZE] % n_rows


def ckb_penalty(source: Activations, target: Activations) -> Tensor:
    """Return the Conditional Kernel Bures distance between the two batches' features."""
    # The distances load torch's compiler, which takes seconds. Predicting does without them.
    from ckb_lightning.functional import conditional_kernel_bures

    return conditional_kernel_bures(source.features, target.features, source.labels, target.labels)


def mcc_penalty(source: Activations, target: Activations) -> Tensor:
    """Return the minimum class confusion loss (Jin et al., 2020) of the target's batch."""
    # This import is late for the same reason as that in ``ckb_penalty``.
    from ckb_lightning.functional import class_confusion

    return class_confusion(target.scores)
