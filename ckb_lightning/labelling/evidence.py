"""How far the data bear out each assumption. Every weight of the consensus is set here."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from ckb_lightning.labelling.problem import Assumption, Problem, reduce

Votes = Mapping[str, Tensor]
#: By assumption, and what ``source_only`` gets besides.
Weights = dict[str, float]


@dataclass(frozen=True)
class Weighing:
    """The numbers that turn evidence into weights. A pair is the start and the end of a ramp.

    Attributes:
        unadapted: The weight of "no shift" for a target apart from the source, and among it.
        among: The ``overlap`` from which a target counts as lying among the source.
        support: The ``support`` over which the adapting learners come to be trusted.
        skew: How much more of it a ``skew`` of 1 asks for.
        least: The part of their weight that they keep without any.
        modularity_gap: The gain in modularity over which "absent classes" takes over from "shift".
        absent: The most of their joint weight that it takes.
        offset: In regression, the ``offset_size`` over which "offset" takes all the weight.
    """

    unadapted: tuple[float, float] = (0.25, 0.75)
    among: float = 0.4
    support: tuple[float, float] = (0.05, 0.12)
    skew: float = 0.2
    least: float = 0.15
    modularity_gap: tuple[float, float] = (0.025, 0.06)
    absent: float = 0.8
    offset: tuple[float, float] = (5.0, 10.0)


@dataclass
class Evidence:
    """What the tests of the assumptions found. Each is the function of its name, or its size."""

    offset: float
    overlap: float | None = None
    skew: float = 0.0
    support: float = 1.0
    modularity_gap: float = 0.0

    @classmethod
    def gather(
        cls, problem: Problem, votes: Votes, assumes: Mapping[str, str], classes: bool
    ) -> Self:
        if not classes:
            return cls(offset_size(problem))
        plain, adapted = (
            {n: x for n, x in votes.items() if assumes[n] == kind} for kind in ("no shift", "shift")
        )
        skewed, found = skew(plain, problem.shares), support(problem, adapted)
        if not problem.single_class:  # It is spread like all classes, so the skew is an offset.
            found = max(found, skewed)
        return cls(
            offset_size(problem), overlap(problem), skewed, found, modularity_gap(problem, votes)
        )

    def trust(self, rule: Weighing | None = None) -> float:
        """From 0 if only the class shares may have moved, to 1 if the classes plainly have."""
        rule = rule or Weighing()
        return ramp(self.support - rule.skew * self.skew, *rule.support)

    def weights(
        self, assumes: Mapping[str, Assumption], rule: Weighing | None = None
    ) -> dict[str, float]:
        """Each learner's. Those that assume the same thing share its weight equally."""
        rule, kinds = rule or Weighing(), list(assumes.values())
        groups = self._for_values(rule) if self.overlap is None else self._for_classes(rule)
        raw = {
            name: groups.get(kind, 0) / kinds.count(kind) + 1e-9 for name, kind in assumes.items()
        }
        if "source_only" in raw:
            raw["source_only"] += groups.get("source_only", 0)
        return {name: weight / sum(raw.values()) for name, weight in raw.items()}

    def _for_classes(self, rule: Weighing) -> Weights:
        low, high = rule.unadapted
        unadapted = low + (high - low) * ramp(self.overlap or 0, 0, rule.among)
        # Where the adapting learners are trusted, a skew is the others' mistake.
        trust = self.trust(rule)
        adapted = 1 - unadapted * (1 - trust * self.skew**2)
        withheld = adapted * (1 - rule.least) * (1 - trust)
        adapted -= withheld
        absent = adapted * rule.absent * ramp(self.modularity_gap, *rule.modularity_gap)
        own = withheld / 3  # Or else a sure and wrong ``linear`` would always outvote it.
        plain = {"no shift": 1 - adapted - own, "source_only": own}
        return plain | {"shift": adapted - absent, "absent classes": absent}

    def _for_values(self, rule: Weighing) -> Weights:
        """The labels' mean may move with the inputs, but not where neither domain ever varies."""
        offset = ramp(self.offset, *rule.offset)
        return {"no shift": 0.85 * (1 - offset), "shift": 0.15 * (1 - offset), "offset": offset}


def skew(votes: Votes, shares: Tensor) -> float:
    """How far every one of the votes has moved from the source's ``shares`` towards one class.

    At 1, either the target is of that class, or it has moved as a whole in that direction.
    """
    if not votes:
        return 0.0
    found = torch.stack([vote.mean(0) for vote in votes.values()]).amin(0)
    return float(((found - shares) / (1 - shares).clamp_min(1e-6)).max().clamp(0, 1))


def support(problem: Problem, votes: Votes) -> float:
    """Whether the adapting learners found the classes in the target, or only cut it into pieces.

    Real clusters are stable, so that the learners agree on them (Lange et al., 2004), and modular.
    Both are scaled from 0 for chance to 1. Strong agreement also stands in for modularity, as the
    graph is poor if most columns are noise.
    """
    if len(votes) < 2:
        return 1.0
    chance, pairs = 1 / problem.labels.shape[1], combinations(votes.values(), 2)
    same = torch.stack([first.argmax(1) == second.argmax(1) for first, second in pairs])
    stability = max((float(same.float().mean()) - chance) / (1 - chance), 0)
    modularity = problem.graph.modularity(torch.stack([*votes.values()]).mean(0))
    return stability * max(modularity / (1 - chance), stability - 0.5, 0)


def modularity_gap(problem: Problem, votes: Votes) -> float:
    """The modularity of labels that may leave classes out, less that of equal shares.

    Equal shares mend mistakes by moving clusters, but have to cut them if a class is absent.
    """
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
