"""How poorly each target row fits the source's classes, and from where it counts as unknown.

This is semi-relaxed optimal transport: each class of the source sends one unit of mass to the
target rows most like its own, and a row that receives little belongs to none of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.core.errors import InputError
from ckb_lightning.labelling.clusters import discriminant, moments
from ckb_lightning.labelling.problem import Graph, Problem

#: Of the transport, in units of a cosine.
_TEMPERATURE = 0.1
#: It is added to a row's mass, of which a fair share is 1, so that no row's logarithm dominates.
_FLOOR = 0.1
#: A target's known rows score this much above the source's. It was set on closed targets.
_ALLOWANCE = 0.19
#: So far above the threshold, the odds of being unknown are 4. Their tails are long, to be learnt.
_SOFTNESS = 0.15
_MOST_CALIBRATING, _FEWEST_KNOWN, _FEW_COLUMNS = 2048, 10, 100


class Novelty(NamedTuple):
    """Each target row's score less the threshold, (m,), and the source's classes for it, (m, k)."""

    margins: Tensor
    classes: Tensor

    @property
    def rows(self) -> Tensor:
        """Whether each is unknown. None is if that would leave too few to adapt to."""
        return (self.margins > 0) & ((self.margins <= 0).sum() >= _FEWEST_KNOWN)

    def with_unknown(self, labels: Tensor, unknown: Tensor) -> Tensor:
        """Adds the classes that share ``unknown``, (k,). They win above the threshold."""
        odds = (1 + self.margins.abs().clamp_max(10) / _SOFTNESS) ** (2 * self.margins.sign())
        return normalize(labels + torch.outer(labels.amax(1) * odds, unknown), p=1)


def check_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise InputError(f"false_unknown_rate is {rate}. Give a share, such as 0.1.")


def novelty(problem: Problem, rate: float) -> Novelty:
    """With a threshold that about ``rate`` of the known rows exceed.

    The source's rows calibrate it. They are scored against the target's classes, and so are known
    rows under the same shift. Held-out source rows would show no shift, and set it far too low.
    """
    *parts, spread = problem.directions
    source, target = (x / spread**0.25 for x in parts)
    means, scatter = moments(source, problem.labels)
    project = discriminant(scatter, means, focus=0.8)
    known, new = source @ project, target @ project
    # About the target's mean, its commonest class has no direction. So classes are evened out.
    weights = _received(normalize(known) @ normalize(new - new.mean(0)).T, problem.labels).sum(1)
    known = known - normalize(problem.labels.T, p=1).mean(0) @ known / 2
    cosines = normalize(known) @ normalize(new - ((weights + 1) @ new) / (2 * len(new))).T
    mass = _received(cosines, problem.labels)
    classes = normalize(problem.graph.spread(mass) + 1e-12, p=1)

    sample = torch.randperm(len(source))[:_MOST_CALIBRATING]
    guesses = torch.eye(classes.shape[1])[classes.argmax(1)]
    returned = _received(cosines[sample].T, guesses[:, guesses.any(0)])
    usual = _scores(returned, Graph(normalize(parts[0][sample] / spread**0.85)))
    margins = _scores(mass, problem.graph) - usual.quantile(1 - rate) - _ALLOWANCE

    # In a target of one class, centring leaves only noise. Rows among the source's own are known.
    if torch.cdist(target, means).argmin(1).bincount().max() > 0.9 * len(target):
        own = torch.cdist(source[sample], source).topk(2, largest=False).values[:, 1]
        nearest = problem.graph.spread(torch.cdist(target, source).amin(1, keepdim=True))[:, 0]
        margins = margins.minimum(10 * (nearest / own.quantile(1 - rate).clamp_min(1e-9) - 1))
    apart = lying_apart(problem.source, problem.target)
    return Novelty(margins.where(~apart, margins.clamp_min(1)), classes)


def lying_apart(source: Tensor, target: Tensor) -> Tensor:
    """Whether each target row is far from the source, provided that the others lie among it.

    The transport goes by directions, which say little in a table of a few columns.
    """
    if source.shape[1] > _FEW_COLUMNS:
        return torch.zeros(len(target), dtype=torch.bool)
    usual = torch.cdist(source[:1000], source).topk(2, largest=False).values[:, 1].quantile(0.9)
    distances = torch.cdist(target, source).amin(1) / usual
    far = distances > 2
    is_group = 0.05 < far.float().mean() < 0.6 and (distances[~far] <= 1).float().mean() > 0.75
    return far & bool(is_group and usual > 0)


def _received(cosines: Tensor, labels: Tensor) -> Tensor:
    """The mass that each column gets from each class of the rows. On average, it sums to 1."""
    plan = (cosines / _TEMPERATURE).softmax(1)
    return plan.T @ (labels / labels.sum(0)) * cosines.shape[1] / labels.shape[1]


def _scores(mass: Tensor, graph: Graph) -> Tensor:
    """Neighbours are of one class, so they share their scores."""
    return -graph.spread(graph.spread((mass.amax(1, keepdim=True) + _FLOOR).log()))[:, 0]
