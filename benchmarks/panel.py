"""Measure what each learner adds to the ensemble, and how much its weights owe to tuning.

Usage: python benchmarks/panel.py DATA [--tasks development other] [--seeds 0]

The recommended method labels a target with an ensemble of learners, called the panel. Each learner
votes with class probabilities, a rule weighs the votes, and their weighted sum is the consensus.
This script scores the consensus itself, with no fit after it, under other rules and with learners
left out. The votes are kept in --output, so a second run only repeats the analysis. A *case* is the
votes on one task with one seed.

A rule goes by measures of the target. *Support* is how clearly the learners that adapt found
classes in it. The *modularity gap* is how much better its clusters are followed if classes may be
absent. *Skew* is how far the learners that do not adapt lean towards one class. A ``Ramp(a, b)`` is
a soft threshold on a measure, which rises from 0 at a to 1 at b.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from common.markdown import print_table
from common.shift_tasks import HARM_POINTS
from common.votes import LEARNER_ASSUMPTIONS, Case, load_cases, parse_arguments
from torch import Tensor

from ckb_lightning.labelling.evidence import WeightingRule
from ckb_lightning.labelling.ramp import Ramp

#: A range of ``WeightingRule.support`` below any that occurs, so adapting is always trusted.
ALWAYS_TRUSTING = Ramp(-2.0, -1.0)
#: A range of ``WeightingRule.modularity_gap`` above any that occurs, so no class is taken to be
#: absent.
NEVER_ABSENT = Ramp(8.0, 9.0)

#: The values of ``WeightingRule.unadapted`` to try: the weight of the learners that do not adapt,
#: for a target that lies apart from the source and for one that lies among it.
UNADAPTED_GRID = [(0.1, 0.5), (0.25, 0.25), (0.25, 0.75), (0.5, 0.5), (0.5, 0.9)]
#: The values of ``WeightingRule.support`` to try: the range over which adapting comes to be
#: trusted.
SUPPORT_GRID = [ALWAYS_TRUSTING, Ramp(0.0, 0.1), Ramp(0.05, 0.12), Ramp(0.1, 0.3)]
#: The values of ``WeightingRule.modularity_gap`` to try: the range over which classes count as
#: absent.
MODULARITY_GAP_GRID = [Ramp(0.0, 0.03), Ramp(0.025, 0.06), Ramp(0.05, 0.1), NEVER_ABSENT]
#: The values of ``WeightingRule.skew_penalty`` to try: how much more support the learners that
#: adapt need at a skew of 1.
SKEW_GRID = [0.0, 0.2, 0.5]

#: A way to combine a case's votes into class probabilities, (target rows, classes).
Combiner = Callable[[Case], Tensor]


def main() -> None:
    cases_by_list = load_cases(parse_arguments(__doc__, ["development", "other"]))
    all_cases = list(itertools.chain.from_iterable(cases_by_list.values()))
    combiners = build_combiners(choose_held_out_rules(all_cases))

    rows = []
    for name, combine in combiners.items():
        cells = [summarise(cases, combine) for cases in cases_by_list.values()]
        rows.append([name, *cells])
    print_table(["Accuracy, % (harmed, worst)", *cases_by_list], rows)


def choose_held_out_rules(cases: list[Case]) -> dict[str, WeightingRule]:
    """Return, for each family of data sets, the grid's best rule on all the other families.

    A family is the sets that are made from the same data, such as Office-31 under two backbones.
    """
    grid = itertools.product(UNADAPTED_GRID, SUPPORT_GRID, MODULARITY_GAP_GRID, SKEW_GRID)
    rules = [
        WeightingRule(
            unadapted=unadapted, support=support, modularity_gap=modularity_gap, skew_penalty=skew
        )
        for unadapted, support, modularity_gap, skew in grid
    ]
    accuracies = np.empty((len(cases), len(rules)))
    for index, case in enumerate(cases):
        accuracies[index] = [case.accuracy(case.consensus(rule)) for rule in rules]

    families = np.array([case.family for case in cases])
    best_rules = {}
    for family in set(families):
        mean_accuracies = accuracies[families != family].mean(0)
        best_rules[family] = rules[mean_accuracies.argmax()]
    return best_rules


def build_combiners(held_out_rules: dict[str, WeightingRule]) -> dict[str, Combiner]:
    """Return each way to combine the votes, by the name of its row in the table."""
    combiners: dict[str, Combiner] = {
        "The consensus": Case.consensus,
        "Weights chosen on other sets": lambda case: case.consensus(held_out_rules[case.family]),
        "Always trusting": partial(Case.consensus, rule=WeightingRule(support=ALWAYS_TRUSTING)),
        "Equal weights": mean_vote,
    }
    for learner in LEARNER_ASSUMPTIONS:
        combiners[f"Without `{learner}`"] = partial(Case.consensus, without=[learner])
    for learner in LEARNER_ASSUMPTIONS:
        combiners[f"`{learner}` alone"] = partial(single_vote, learner=learner)
    return combiners


def mean_vote(case: Case) -> Tensor:
    votes = list(case.votes.values())
    return torch.stack(votes).mean(0)


def single_vote(case: Case, learner: str) -> Tensor:
    return case.votes[learner]


def summarise(cases: list[Case], combine: Combiner) -> str:
    """Return a cell with the mean accuracy, the number of harmed cases, and the worst change.

    A change is in points, against the learner ``source_only``, which does not adapt. A case is
    harmed if it loses more than ``HARM_POINTS``.
    """
    accuracies = np.array([case.accuracy(combine(case)) for case in cases])
    unadapted = np.array([case.accuracy(case.votes["source_only"]) for case in cases])
    changes = accuracies - unadapted
    n_harmed = (changes < -HARM_POINTS).sum()
    return f"{accuracies.mean():.1f} ({n_harmed}, {changes.min():+.0f})"


if __name__ == "__main__":
    main()
