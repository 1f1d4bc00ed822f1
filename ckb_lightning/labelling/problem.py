"""What a learner is, what it is given, and the views of the data that several learners share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

Assumption = Literal["no shift", "shift", "absent classes", "offset"]
_NEIGHBOURS = 8


class Learner(Protocol):
    """A member of the ensemble. It may draw from torch's generator, which is seeded for it.

    It has an attribute ``assumes`` and a method ``vote(problem)``.
    """

    @property
    def assumes(self) -> Assumption:
        """What it takes the target to be like. It is weighted by the evidence for that."""

    def vote(self, problem: "Problem") -> Tensor:
        """Class probabilities or values for the target's rows, (m, k)."""


@dataclass
class Problem:
    """Both domains' vectors, in float32 on the CPU.

    Attributes:
        source: (n, width).
        labels: (n, k): one-hot classes, each with a row, or standardised values.
        target: (m, width).
    """

    source: Tensor
    labels: Tensor
    target: Tensor

    @classmethod
    def scaled(cls, source: Tensor, labels: Tensor, target: Tensor) -> "Problem":
        """With both domains divided by the source's typical deviation."""
        source, target = (x.detach().cpu().float() for x in (source, target))
        scale = (source - source.mean(0)).square().mean().sqrt().clamp_min(1e-30)
        return cls(source / scale, labels, target / scale)

    def of_present_classes(self) -> "Problem":
        """Without the classes that have no source row."""
        present = self.labels.any(0)
        return self if present.all() else Problem(self.source, self.labels[:, present], self.target)

    @cached_property
    def shares(self) -> Tensor:
        """Each class's share of the source."""
        return self.labels.mean(0)

    @cached_property
    def reduced(self) -> tuple[Tensor, Tensor]:
        """The vectors on at most 256 principal axes."""
        return reduce(self.source, self.target, 256)

    @cached_property
    def single_class(self) -> bool:
        """Whether along the class means the target is spread like one class, not like all."""
        source, target = self.reduced
        means = normalize(self.labels.T, p=1) @ source
        axes = (means - means.mean(0)).T
        parts = target, source, source - self.labels @ means
        found, whole, single = (float((x @ axes).var(0).sum()) for x in parts)
        return found < (whole + single) / 2

    @cached_property
    def rooted(self) -> tuple[Tensor, Tensor]:
        """Power normalisation: signed square roots even out a row's few large coordinates."""
        source, target = (x.sign() * x.abs().sqrt() for x in (self.source, self.target))
        return source, target

    @cached_property
    def directions(self) -> tuple[Tensor, Tensor, Tensor]:
        """Unit roots on their principal axes, about the source's mean, and each axis's spread."""
        source, target = map(normalize, self.rooted)
        middle = (source.mean(0) + target.mean(0)) / 2
        axes, values = principal_axes(
            torch.cat([(x - middle) / len(x) ** 0.5 for x in (source, target)]), 256
        )
        spread = (values / values[0].clamp_min(1e-12)).clamp_min(0.01)
        return (source - source.mean(0)) @ axes, (target - source.mean(0)) @ axes, spread

    @cached_property
    def whitened(self) -> tuple[Tensor, Tensor]:
        """Unit vectors that keep the target's fine structure, for finding neighbours."""
        source, target, spread = self.directions
        source, target = (normalize((x - target.mean(0)) / spread**0.85) for x in (source, target))
        return source, target

    @cached_property
    def smoothed(self) -> Tensor:
        """The target's directions, drawn towards their neighbours', as unit vectors."""
        _, target, spread = self.directions
        return normalize(self.graph.spread((target - target.mean(0)) / spread**0.25))

    @cached_property
    def graph(self) -> "Graph":
        return Graph(self.whitened[1])


class Graph:
    """Joins each of some unit vectors to its most similar others, in both directions.

    A point that is near to everything counts as further away, or it would be everyone's neighbour.
    """

    def __init__(self, points: Tensor) -> None:
        similarity = (points @ points.T).fill_diagonal_(-9)
        count = max(min(_NEIGHBOURS, len(points) - 1), 1)
        similarity -= 0.75 * similarity.topk(count).values.mean(1)
        rows, other = torch.arange(len(points)), similarity.topk(count).indices.flatten()
        own = rows.repeat_interleave(count)
        starts, order = torch.cat([own, other]).sort(stable=True)
        self._ends, self._offsets = torch.cat([other, own])[order], torch.searchsorted(starts, rows)

    def mean(self, values: Tensor) -> Tensor:
        """Each point's mean over its neighbours. A mutual neighbour counts twice."""
        return embedding_bag(self._ends, values.contiguous(), self._offsets, mode="mean")

    def spread(self, labels: Tensor) -> Tensor:
        """Label propagation, in which each row keeps 30% of its own."""
        result = labels
        for _ in range(8):
            result = labels.lerp(self.mean(result), 0.7)
        return result

    def modularity(self, labels: Tensor) -> float:
        """The share of a row's neighbours that have its class, less what chance would give."""
        hard = torch.zeros_like(labels).scatter_(1, labels.argmax(1, keepdim=True), 1)
        return float((hard * self.mean(hard)).sum(1).mean() - hard.mean(0).square().sum())


def reduce(source: Tensor, target: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """About their joint mean, and if they are wider than ``most`` on so many principal axes."""
    both = torch.cat([source, target])
    both -= both.mean(0)
    if both.shape[1] > most:
        both = both @ principal_axes(both, most)[0]
    return both[: len(source)], both[len(source) :]


def principal_axes(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The leading right singular vectors, as columns, and their singular values."""
    _, values, axes = torch.svd_lowrank(rows, min(most, *rows.shape), niter=1)
    return axes, values
