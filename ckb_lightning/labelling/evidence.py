"""How far the data bear out each assumption. Every weight of the consensus is set here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ckb_lightning.labelling.problem import Assumption, Problem, reduce

Votes = Mapping[str, Tensor]
Weights = dict[Assumption, float]


@dataclass(frozen=True)
class Weighing:
    """The numbers that turn evidence into weights. A pair is the start and the end of a ramp.

    Attributes:
        unadapted: The weight of "no shift" for a target apart from the source, and among it.
        among: The ``overlap`` from which a target counts as lying among the source.
        collapse: The share of one class from which the "no shift" learners count as unanimous.
        modularity_gap: The gain in modularity over which "absent classes" takes over from "shift".
        absent: The most of their joint weight that it takes.
        offset: The ``offset_size`` over which "no shift" loses its weight. In regression, half.
    """

    unadapted: tuple[float, float] = (0.25, 0.75)
    among: float = 0.4
    collapse: float = 0.85
    modularity_gap: tuple[float, float] = (0.025, 0.06)
    absent: float = 0.8
    offset: tuple[float, float] = (10.0, 20.0)


@dataclass
class Evidence:
    """What the tests of the assumptions found.

    Attributes:
        offset: ``offset_size``.
        overlap: The function of that name.
        top_share: The least probability that a "no shift" learner gives its commonest class.
        single_class: ``Problem.single_class``.
        modularity_gap: The modularity of labels that may leave classes out, less that of equal
            shares. They mend mistakes by moving clusters, but cut them if a class is absent.
    """

    offset: float
    overlap: float | None = None
    top_share: float = 0.0
    single_class: bool = False
    modularity_gap: float = 0.0

    @classmethod
    def gather(
        cls, problem: Problem, votes: Votes, assumes: Mapping[str, str], classes: bool
    ) -> Self:
        if not classes:
            return cls(offset_size(problem))
        tops = [float(votes[name].mean(0).max()) for name in votes if assumes[name] == "no shift"]
        tests = (
            overlap(problem),
            min(tops, default=0),
            problem.single_class,
            modularity_gap(problem, votes),
        )
        return cls(offset_size(problem), *tests)

    def weights(
        self, assumes: Mapping[str, Assumption], rule: Weighing | None = None
    ) -> dict[str, float]:
        """Each learner's. Those that assume the same thing share its weight equally."""
        rule, kinds = rule or Weighing(), list(assumes.values())
        groups = self._for_values(rule) if self.overlap is None else self._for_classes(rule)
        raw = {
            name: groups.get(kind, 0) / kinds.count(kind) + 1e-9 for name, kind in assumes.items()
        }
        return {name: weight / sum(raw.values()) for name, weight in raw.items()}

    def _for_classes(self, rule: Weighing) -> Weights:
        low, high = rule.unadapted
        unadapted = low + (high - low) * ramp(self.overlap or 0, 0, rule.among)
        unadapted *= 1 - ramp(self.offset, *rule.offset)
        if self.top_share > rule.collapse:  # Either there is one class, or they are plainly wrong.
            unadapted = float(self.single_class)
        absent = (1 - unadapted) * rule.absent * ramp(self.modularity_gap, *rule.modularity_gap)
        return {"no shift": unadapted, "shift": 1 - unadapted - absent, "absent classes": absent}

    def _for_values(self, rule: Weighing) -> Weights:
        """The labels' mean may move with the inputs, but not where neither domain ever varies."""
        offset = ramp(2 * self.offset, *rule.offset)
        return {"no shift": 0.85 * (1 - offset), "shift": 0.15 * (1 - offset), "offset": offset}


def modularity_gap(problem: Problem, votes: Votes) -> float:
    """``Evidence.modularity_gap``. It is 0 unless both of its learners have voted."""
    pair = [votes[name] for name in ("absent_classes", "equal_shares") if name in votes]
    free, forced = map(problem.graph.modularity, pair) if len(pair) == 2 else (0, 0)
    return free - forced


def overlap(problem: Problem) -> float:
    """How often a target row's nearest would be in the source, were both domains of one size.

    It is a half if they have one distribution, and near 0 if they lie apart.
    """
    source, target = problem.whitened
    own = (target @ target.T).fill_diagonal_(-9).amax(1)
    share = float(((target @ source.T).amax(1) >= own).float().mean())
    return share / (share + (1 - share) * len(source) / len(target))


def offset_size(problem: Problem) -> float:
    """The Mahalanobis distance between the means, on few enough axes to estimate it."""
    most = offset_axes(len(problem.source) + len(problem.target))
    source, target = (x.double() for x in reduce(*problem.reduced, most))
    spread = torch.atleast_2d(source.T.cov() + target.T.cov()) / 2
    spread += (1e-4 * spread.diagonal().mean() + 1e-12) * torch.eye(len(spread))
    offset = target.mean(0) - source.mean(0)
    return float((offset @ torch.linalg.solve(spread, offset)).sqrt())


def offset_axes(rows: int) -> int:
    return max(min(32, rows // 4), 1)


def ramp(value: float, start: float, end: float) -> float:
    return min(max((value - start) / (end - start), 0), 1)
