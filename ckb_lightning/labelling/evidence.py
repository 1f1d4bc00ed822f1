"""Tests of what the ensemble's learners assume, and the weights that follow from them.

Each learner gives the target soft pseudo-labels, which are its *vote*, and says what it assumes:
"no shift", "shift", "absent classes" or, in regression, "offset". The target has no labels to judge
the votes by. So there are two steps:

1. ``Evidence.gather`` takes its measures of the data and the votes, by the functions below it.
2. ``Evidence.learner_weights`` turns those into a weight for each assumption, by the thresholds of
   a ``WeightingRule``. The learners that make an assumption share its weight.

The learners that assume "shift" are called the *adapting* ones. Two default learners are known
here by name: "equal_shares" pulls its vote towards equal class shares, and "absent_classes" is the
same learner without that pull.

``problem.graph`` joins each target row to its nearest neighbours. A vote's *modularity* is the
fraction of a row's neighbours that get the row's own class, less what chance would give.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.graph import BELOW_ANY_COSINE
from ckb_lightning.labelling.problem import Assumption, Problem
from ckb_lightning.labelling.ramp import Ramp
from ckb_lightning.labelling.subspaces import joint_pca

#: Each learner's class probabilities or values for the target, (m, k), by the learner's name.
Votes = Mapping[str, Tensor]

#: The offset between the domains is measured on at most this many principal axes.
_MAX_OFFSET_AXES = 32
#: ``mean_offset`` uses fewer axes unless both domains together have this many rows for each axis.
_ROWS_PER_OFFSET_AXIS = 4
#: ``mean_offset`` adds this multiple of the mean variance to the diagonal of the covariance within
#: the domains, to keep it invertible.
_OFFSET_RIDGE = 1e-4


@dataclass(frozen=True)
class WeightingRule:
    """The tuned numbers that turn evidence into weights. ``benchmarks/panel.py`` varies them.

    A ``Ramp(start, end)`` is a soft threshold. Called with a measure from ``Evidence``, it gives 0
    up to ``start``, and rises to 1 at ``end``.

    Attributes:
        unadapted: The weight of "no shift" for a target that lies apart from the source, and for
            one that lies among it.
        overlap: The range of overlap in which the target goes from lying apart to lying among.
        support: The range of support in which the adapting learners come to be trusted.
        skew_penalty: How much more support the adapting learners need at a skew of 1.
        skew_discount: The fraction of its weight that "no shift" loses at a skew of 1, if the
            adapting learners are trusted all the same.
        modularity_gap: The range of the modularity gap in which "absent classes" comes to take
            weight from "shift".
        max_absent: The largest fraction of the weight of "shift" that "absent classes" takes.
        artefact: In regression, the range of ``Evidence.shared_offset`` in which "offset" comes to
            take all the weight.
        adapted_in_regression: In regression, the fraction that "shift" has of the weight that
            "offset" leaves. "no shift" has the rest.
    """

    unadapted: tuple[float, float] = (0.25, 0.75)
    overlap: Ramp = Ramp(0, 0.4)
    support: Ramp = Ramp(0.05, 0.12)
    skew_penalty: float = 0.2
    skew_discount: float = 1.0
    modularity_gap: Ramp = Ramp(0.025, 0.06)
    max_absent: float = 0.8
    artefact: Ramp = Ramp(3.5, 7.0)
    adapted_in_regression: float = 0.15


DEFAULT_RULE = WeightingRule()


@dataclass
class Evidence:
    """What the data say about the shift. In regression, only the two offsets are measured.

    Attributes:
        offset: The Mahalanobis distance between the domains' means.
        overlap: How often a target row's nearest neighbour is in the source, from 0 to 1. It is 0.5
            if the domains have one distribution. ``gather`` leaves it None in regression. So do
            ``votes.py`` for one class and ``source_free.py`` for no source, which build an
            ``Evidence`` themselves and never call ``learner_weights`` on it.
        skew: How far the learners that do not adapt lean towards one class, from 0 to 1.
        support: How clearly the adapting learners found classes in the target, from 0 to 1.
        modularity_gap: How much better a vote follows the target's clusters if it lets classes be
            absent than if it pulls towards equal shares.
        shared_offset: In regression, the offset in the half of the columns that moved least.
    """

    offset: float
    overlap: float | None = None
    skew: float = 0.0
    support: float = 1.0
    modularity_gap: float = 0.0
    shared_offset: float = 0.0

    @classmethod
    def gather(
        cls, problem: Problem, votes: Votes, assumptions: Mapping[str, Assumption], task: Task
    ) -> Self:
        """Measure the evidence, given each learner's vote and what that learner assumes."""
        if not task.is_classification:
            return cls(offset=mean_offset(problem), shared_offset=shared_offset(problem))

        def votes_assuming(assumption: Assumption) -> Votes:
            return {name: vote for name, vote in votes.items() if assumptions[name] == assumption}

        skew = class_skew(votes_assuming("no shift"), source_shares=problem.class_shares)
        support = cluster_support(problem, votes_assuming("shift"))
        if not problem.target_looks_like_one_class:
            # The target is spread as widely as all the source's classes together. So a skew does
            # not mean that one class has taken over, but that the target has moved.
            support = max(support, skew)

        return cls(
            offset=mean_offset(problem),
            overlap=neighbour_overlap(problem),
            skew=skew,
            support=support,
            modularity_gap=modularity_gap(problem, votes),
        )

    def trust(self, rule: WeightingRule = DEFAULT_RULE) -> float:
        """Return how far to trust the adapting learners.

        It is 0 if perhaps only the class shares have changed, and 1 if the classes have moved. A
        skew counts against it, as the target may really be mostly of one class.
        """
        return rule.support(self.support - rule.skew_penalty * self.skew)

    def artefact(self, rule: WeightingRule = DEFAULT_RULE) -> float:
        """Return how surely a regression's offset is an instrument's, from 0 to 1.

        The labels' mean may move with the inputs, so an offset is normally real. It is an artefact
        only if most columns have it, and it is huge against their spread.
        """
        return rule.artefact(self.shared_offset)

    def learner_weights(
        self, assumptions: Mapping[str, Assumption], rule: WeightingRule = DEFAULT_RULE
    ) -> dict[str, float]:
        """Return each learner's weight, given what each assumes. The weights sum to 1."""
        if self.overlap is None:  # After ``gather``, that means regression.
            assumption_weights = self._regression_weights(rule)
        else:
            assumption_weights = self._classification_weights(self.overlap, rule)

        all_assumptions = list(assumptions.values())
        weights = {}
        for name, assumption in assumptions.items():
            equal_part = assumption_weights.get(assumption, 0) / all_assumptions.count(assumption)
            weights[name] = equal_part + 1e-9  # The total is then never 0.

        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    def _classification_weights(
        self, overlap: float, rule: WeightingRule
    ) -> dict[Assumption, float]:
        # The more the target lies among the source, the more weight "no shift" starts with.
        when_apart, when_among = rule.unadapted
        unadapted = when_apart + (when_among - when_apart) * rule.overlap(overlap)
        # Where the adapting learners are trusted, a skew is a mistake of the others, which lose
        # weight for it. Through the square, a small skew costs little.
        trust = self.trust(rule)
        unadapted *= 1 - rule.skew_discount * trust * self.skew**2
        # The adapting learners get the rest, as far as they are trusted.
        adapted = (1 - unadapted) * trust
        # If classes seem to be absent, that assumption takes part of the adapting learners' weight.
        absent = adapted * rule.max_absent * rule.modularity_gap(self.modularity_gap)
        return {"no shift": 1 - adapted, "shift": adapted - absent, "absent classes": absent}

    def _regression_weights(self, rule: WeightingRule) -> dict[Assumption, float]:
        artefact = self.artefact(rule)
        return {
            "no shift": (1 - rule.adapted_in_regression) * (1 - artefact),
            "shift": rule.adapted_in_regression * (1 - artefact),
            "offset": artefact,
        }


def class_skew(votes: Votes, source_shares: Tensor) -> float:
    """Return how far all of the votes have moved from the source's class shares towards one class.

    At 1, either the whole target is of that class, or it has moved as a whole in that direction.
    With no votes it is 0.
    """
    if not votes:
        return 0.0
    predicted_shares = torch.stack([vote.mean(0) for vote in votes.values()])
    agreed_shares = predicted_shares.amin(0)  # Every vote gives each class at least this share.
    room_to_grow = (1 - source_shares).clamp_min(1e-6)
    growth = (agreed_shares - source_shares) / room_to_grow
    return float(growth.max().clamp(0, 1))


def cluster_support(problem: Problem, votes: Votes) -> float:
    """Return how clearly some votes found classes in the target, and did not only cut it up.

    Real clusters are *stable*: different learners agree on them (Lange et al., 2004). They also
    have a high modularity. The result is stability times modularity, each scaled from 0 for chance
    to 1. It is 1 if there are fewer than two votes to compare.
    """
    if len(votes) < 2:
        return 1.0
    chance = 1 / problem.labels.shape[1]

    predicted_classes = [vote.argmax(1) for vote in votes.values()]
    matches = [first == second for first, second in combinations(predicted_classes, 2)]
    agreement = float(torch.stack(matches).float().mean())
    stability = max((agreement - chance) / (1 - chance), 0)

    mean_vote = torch.stack(list(votes.values())).mean(0)
    modularity = problem.graph.modularity(mean_vote) / (1 - chance)
    return stability * max(modularity, 0)


def modularity_gap(problem: Problem, votes: Votes) -> float:
    """Return the modularity of the vote "absent_classes", less that of the vote "equal_shares".

    A pull towards equal shares mends mistakes by relabelling whole clusters. But if a class is
    absent it has to cut clusters, and that lowers the modularity. The gap is 0 if either vote is
    missing.
    """
    if "absent_classes" not in votes or "equal_shares" not in votes:
        return 0
    unconstrained = problem.graph.modularity(votes["absent_classes"])
    balanced = problem.graph.modularity(votes["equal_shares"])
    return unconstrained - balanced


def neighbour_overlap(problem: Problem) -> float:
    """Return how often a target row's nearest neighbour is in the source, and not in the target.

    It is corrected for the domains' sizes. So it is a half if they have one distribution, near 0 if
    they lie apart, and up to 1 if the target copies rows of the source.
    """
    source, target = problem.whitened  # Unit vectors, so their products are cosines.
    # The diagonal is masked, so that a row is not its own neighbour.
    nearest_in_target = (target @ target.T).fill_diagonal_(BELOW_ANY_COSINE).amax(1)
    nearest_in_source = (target @ source.T).amax(1)
    fraction = float((nearest_in_source >= nearest_in_target).float().mean())
    # The target's hits are scaled up or down, as if it had as many rows as the source.
    return fraction / (fraction + (1 - fraction) * len(source) / len(target))


def mean_offset(problem: Problem) -> float:
    """Return the Mahalanobis distance between the domains' means, on a few principal axes."""
    max_axes = offset_axes(len(problem.source) + len(problem.target))
    # ``reduced`` is both domains on up to 256 axes. This keeps the leading ``max_axes`` of them.
    source, target = joint_pca(*problem.reduced, max_axes)
    source = source.double()
    target = target.double()

    # With a single axis, ``cov`` gives a scalar.
    covariance = torch.atleast_2d(source.T.cov() + target.T.cov()) / 2
    ridge = _OFFSET_RIDGE * covariance.diagonal().mean() + 1e-12
    covariance += ridge * torch.eye(len(covariance))

    difference = target.mean(0) - source.mean(0)
    squared_distance = difference @ torch.linalg.solve(covariance, difference)
    return float(squared_distance.sqrt())


def shared_offset(problem: Problem) -> float:
    """Return the ``mean_offset`` in the half of the columns whose means moved least.

    Another instrument moves nearly every column. A later date or a new category moves only a few,
    however far, and so does not show here. Columns that are constant in the source do not count.
    """
    varies = problem.source.std(0) > 0
    source = problem.source[:, varies]
    target = problem.target[:, varies]
    if not varies.any():
        return 0.0

    spreads = ((source.var(0) + target.var(0)) / 2).sqrt()
    moves = (target.mean(0) - source.mean(0)).abs() / spreads
    columns = moves <= moves.median()
    return mean_offset(Problem(source[:, columns], problem.labels, target[:, columns]))


def offset_axes(n_rows: int) -> int:
    """Return on how many axes ``mean_offset`` measures, given both domains' total of rows."""
    return max(min(_MAX_OFFSET_AXES, n_rows // _ROWS_PER_OFFSET_AXIS), 1)
