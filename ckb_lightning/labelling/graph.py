"""The nearest-neighbour graph of a domain, over which pseudo-labels are smoothed and judged."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

#: How many neighbours each point chooses.
_NEIGHBOURS = 8
#: A point's *hubness* is its mean similarity to its own neighbours. When others choose neighbours,
#: this fraction of its hubness counts against the point. Otherwise a hub, which is near to
#: everything, would be everyone's neighbour.
_HUB_PENALTY = 0.75
#: In label propagation, the neighbours have this weight beside a point's own starting value.
_NEIGHBOUR_WEIGHT = 0.7
#: The number of steps of label propagation. They leave 0.7⁸, or 6%, of the way to its fixed point.
_PROPAGATION_STEPS = 8
#: A similarity that is below every cosine, so that a point is never its own neighbour.
BELOW_ANY_COSINE = -9


class NeighbourGraph:
    """An undirected graph that joins each point to its most similar others.

    Args:
        points: Unit vectors, (n, width), so that their products are cosines.
    """

    def __init__(self, points: Tensor) -> None:
        count = max(min(_NEIGHBOURS, len(points) - 1), 1)
        similarity = (points @ points.T).fill_diagonal_(BELOW_ANY_COSINE)
        hubness = similarity.topk(count).values.mean(1)
        similarity -= _HUB_PENALTY * hubness  # Each column, or candidate, loses its own.

        nodes = torch.arange(len(points))
        choosers = nodes.repeat_interleave(count)
        chosen = similarity.topk(count).indices.flatten()

        # Every edge is listed in both directions, and the list is sorted by the node it leaves. So
        # each node's edges are one run, which is what ``embedding_bag`` averages over.
        starts, order = torch.cat([choosers, chosen]).sort(stable=True)
        self._edge_ends = torch.cat([chosen, choosers])[order]
        self._first_edges = torch.searchsorted(starts, nodes)

    def neighbour_mean(self, values: Tensor) -> Tensor:
        """Return each point's mean of ``values``, (n, k), over its neighbours.

        Two points that chose each other count twice.
        """
        return embedding_bag(self._edge_ends, values.contiguous(), self._first_edges, mode="mean")

    def propagate(self, values: Tensor) -> Tensor:
        """Smooth labels or other values, (n, k), by label propagation (Zhou et al., 2004)."""
        smoothed = values
        for _ in range(_PROPAGATION_STEPS):
            smoothed = values.lerp(self.neighbour_mean(smoothed), _NEIGHBOUR_WEIGHT)
        return smoothed

    def modularity(self, probabilities: Tensor) -> float:
        """Return how well the likeliest classes follow the graph's clusters (Newman, 2006).

        It is the fraction of a point's neighbours that have its class, less what chance would give.
        """
        classes = probabilities.argmax(1, keepdim=True)
        one_hot = torch.zeros_like(probabilities).scatter_(1, classes, 1)
        observed = (one_hot * self.neighbour_mean(one_hot)).sum(1).mean()
        by_chance = one_hot.mean(0).square().sum()
        return float(observed - by_chance)
