"""Tiny data sets of the four tasks with a shifted target, and plain networks that learn them."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import clusters


class Problem(NamedTuple):
    """Both domains' inputs and labels, a new network, the user's loss, and a score up to 1."""

    source: tuple
    target: tuple
    network: nn.Module
    loss: object
    score: object

    def loaders(self, batch_size=32):
        source = DataLoader(TensorDataset(*self.source), batch_size, shuffle=True)
        return source, DataLoader(self.target[0], batch_size, shuffle=True)

    def target_score(self, network):
        return float(self.score(network.eval()(self.target[0]).detach(), self.target[1]))


def perceptron(width, outputs):
    return nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, outputs))


def accuracy(scores, labels):
    return (scores.argmax(1) == labels).float().mean()


def tags(count, offset):
    """Return vectors that are the sum of their labels' directions."""
    directions = 1.5 * torch.randn(4, 12, generator=torch.Generator().manual_seed(1))
    labels = (torch.rand(count, 4) < 0.4).float()
    return labels @ directions + torch.randn(count, 12) + offset, labels


def mosaics(count, offset=0.0, gain=1.0, classes=3):
    """Return images of 8 x 8 pixels in which each class has a colour, and their masks."""
    masks = torch.randint(classes, (count, 4, 4)).repeat_interleave(2, 1).repeat_interleave(2, 2)
    images = torch.eye(3)[masks].movedim(-1, 1) + 0.2 * torch.randn(count, 3, 8, 8)
    return gain * images + offset, masks


def problem(task):
    """Return a task on whose target a network of the source alone does badly."""
    torch.manual_seed(0)
    if task == "segmentation":
        tint = torch.tensor([0.6, 0, -0.3]).view(3, 1, 1)
        layers = nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 3, 1)
        domains = mosaics(64), mosaics(64, tint, gain=0.5)
        return Problem(*domains, nn.Sequential(*layers), functional.cross_entropy, accuracy)

    if task == "multilabel":
        layers = nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4)
        return Problem(
            tags(256, 0),
            tags(256, 3 * torch.randn(12)),
            nn.Sequential(*layers),
            functional.binary_cross_entropy_with_logits,
            lambda scores, labels: ((scores > 0) == labels).float().mean(),
        )

    source, target = clusters([64] * 4, 0), clusters([48] * 4, 1, offset=4)
    if task == "classification":
        return Problem(source, target, perceptron(24, 4), functional.cross_entropy, accuracy)
    source, target = ((inputs, labels[:, None] / 2) for inputs, labels in (source, target))
    return Problem(
        source,
        target,
        perceptron(24, 1),
        functional.mse_loss,
        lambda values, labels: 1 - (values - labels).abs().mean(),
    )


def train(network, loader, loss, steps=100):
    """Train a network on labelled batches in a plain loop, and return it in evaluation mode."""
    optimizer = torch.optim.Adam(network.train().parameters(), 1e-2)
    for _ in range(steps):
        inputs, labels = next(iter(loader))
        optimizer.zero_grad()
        loss(network(inputs), labels).backward()
        optimizer.step()
    return network.eval()


def rare_class(count, offset):
    """Return vectors of two overlapping classes, of which the second is a twentieth."""
    labels = (torch.rand(count) < 0.05).long()
    return torch.randn(count, 6) + 1.5 * torch.eye(6)[labels] + offset, labels


def recall(network, inputs, labels):
    return float(network.eval()(inputs)[labels == 1].argmax(1).float().mean())


TASKS = ["classification", "multilabel", "regression", "segmentation"]
