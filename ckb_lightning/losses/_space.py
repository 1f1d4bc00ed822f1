"""Coordinates for both domains' embeddings, and the graph of the target's neighbours."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from ckb_lightning.losses._memory import principal_axes

_NEIGHBOURS = 8


class Space:
    """Principal coordinates about the source's mean, with both domains counting equally.

    Neighbours are found in nearly whitened coordinates. These keep the fine structure of the
    target, which the source cannot teach.

    Attributes:
        closeness: How often a target sample's nearest would be in the source, were both domains
            of one size. It is a half if they have one distribution, and near 0 if they lie apart.
    """

    def __init__(self, source: Tensor, target: Tensor) -> None:
        source, target = normalize(source), normalize(target)
        origin, middle = source.mean(0), (source.mean(0) + target.mean(0)) / 2
        axes, values = principal_axes(
            torch.cat([(x - middle) / len(x) ** 0.5 for x in (source, target)])
        )
        source, target = ((x - origin) @ axes for x in (source, target))
        spread = values / values[0]
        self.source, self.target = source / spread**0.25, target / spread**0.25

        others, points = (normalize((x - target.mean(0)) / spread**0.85) for x in (source, target))
        similarity = (points @ points.T).fill_diagonal_(-3)
        share = float(((points @ others.T).amax(1) > similarity.amax(1)).float().mean())
        self.closeness = share / (share + (1 - share) * len(source) / len(target))
        self.graph = Graph(similarity)


class Graph:
    """Joins each point to its most similar others, in both directions.

    A point that is near to everything counts as further away, or it would be everyone's neighbour.
    """

    def __init__(self, similarity: Tensor) -> None:
        count = max(min(_NEIGHBOURS, len(similarity) - 1), 1)
        penalties = 0.75 * similarity.topk(count).values.mean(1)
        other = (similarity - penalties).topk(count).indices.flatten()
        rows = torch.arange(len(similarity), device=other.device)
        own = rows.repeat_interleave(count)
        starts, order = torch.cat([own, other]).sort(stable=True)
        self._ends = torch.cat([other, own])[order]
        self._offsets = torch.searchsorted(starts, rows)

    def mean(self, values: Tensor) -> Tensor:
        """Each point's mean over its neighbours. A mutual neighbour counts twice."""
        return embedding_bag(self._ends, values.contiguous(), self._offsets, mode="mean")

    def agreement(self, labels: Tensor) -> float:
        """The share of a point's neighbours that have its most probable class, on average."""
        hard = torch.zeros_like(labels).scatter_(1, labels.argmax(1, keepdim=True), 1)
        return float((hard * self.mean(hard)).sum(1).mean())
