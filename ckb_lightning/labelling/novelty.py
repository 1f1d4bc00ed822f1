"""Finding a group of target rows that fits no class of the source."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.labelling.problem import Graph, Problem

#: A row is novel below this share of the source's own lower quartile of fit, up to a ceiling.
_SHARE, _CEILING = 0.65, 0.46
#: Rows that are only hard thin out below the threshold. A group lies well below it: under this
#: multiple there are at least so many rows for each one that is near the threshold.
_WELL_BELOW, _NEAR, _RATIO = 0.8, 1.2, 0.55
#: Below this multiple, a row is novel with or without a group.
_ALONE = 0.55
_FEWEST_KNOWN = 10


def novel_rows(problem: Problem, alone: bool = False) -> Tensor:
    """Whether each target row is in such a group, or with ``alone`` lies very far out by itself."""
    *parts, spread = problem.directions
    source, target = (x / spread**0.25 for x in parts)
    anchors = normalize(problem.labels.T @ normalize(source))
    sample = torch.randperm(len(source))[:1000]
    usual = _fit(source[sample], anchors, Graph(normalize(parts[0][sample] / spread**0.85)), 0)
    # About the target's mean, its commonest class has no direction. The second view mends that.
    plain, balanced = (_fit(target, anchors, problem.graph, balance) for balance in (0, 0.5))
    threshold = min(_SHARE * float(usual.quantile(0.25)), _CEILING)
    fit = torch.maximum(plain, balanced / 1.1) / max(threshold, 1e-6)
    deep = int((fit < _WELL_BELOW).sum())
    grouped = deep > max(_RATIO * (int((fit < _NEAR).sum()) - deep), 4)
    found = fit < (1 if grouped else _ALONE if alone else -torch.inf)
    return found & ((~found).sum() >= _FEWEST_KNOWN)


def _fit(rows: Tensor, anchors: Tensor, graph: Graph, balance: float) -> Tensor:
    """Each row's cosine to its nearest class, smoothed, as a share of a typical class's best.

    A class lies midway between the source's and the rows most like it. ``balance`` moves the
    origin from the rows' mean towards the mean of those classes.
    """
    count, known, origin, centres = len(anchors), len(rows), rows.mean(0), anchors
    for parts in (3, 2):  # A third of a class's share, and then half of it.
        cosines = graph.spread(normalize(rows - origin) @ (centres + anchors).T)
        cores = cosines.topk(_some(known // (parts * count), rows), 0).indices
        members = torch.zeros_like(cosines).scatter_(0, cores, 1 / len(cores)).T
        origin = origin.lerp((members @ rows).mean(0), balance)
        points = normalize(rows - origin)
        cosines = points @ (centres := normalize(normalize(members @ points) + anchors)).T
        level = cosines.topk(_some(len(rows) // (6 * count), rows), 0).values.mean(0).median()
        fit = graph.spread(cosines.amax(1, keepdim=True))[:, 0] / level.clamp_min(1e-6)
        known = int((fit > 0.42).sum())
    return fit


def _some(count: int, rows: Tensor) -> int:
    return min(max(count, 3), len(rows))
