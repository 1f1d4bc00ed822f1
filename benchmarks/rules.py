"""Measure what each hand-tuned rule of the ensemble and the blend earns, by taking it out.

Usage: python benchmarks/rules.py DATA [--tasks development shares raw_tables no_shift] [--seeds 0]

The recommended method labels a target with an ensemble of learners, and blends their *consensus*
with the *stack*, its model that does not adapt. This script scores that blend, with no network
distilled after it. It works on the cases of panel.py, and keeps them in the same --output. A *case*
is the learners' and the stack's predictions on one task with one seed, and a *family* is the data
sets that are made from the same data.

A rule earns its place if the accuracy falls or the harm grows without it. The last column says how
far that rests on one data set: it counts the families without which the rule still earns its place.
"""

import itertools
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import pandas as pd
import torch
from common.markdown import print_table
from common.shift_tasks import HARM_POINTS
from common.votes import Case, load_cases, parse_arguments

from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.labelling import blend
from ckb_lightning.labelling.evidence import DEFAULT_RULE, WeightingRule
from ckb_lightning.labelling.ramp import Ramp

#: A soft threshold below any measure that occurs, so that it always gives 1.
ALWAYS = Ramp(-2.0, -1.0)
#: A soft threshold above any measure that occurs, so that it always gives 0.
NEVER = Ramp(1e8, 1e9)


@dataclass(frozen=True)
class Variant:
    """The method with one rule taken out.

    Attributes:
        weighting: How the evidence weighs the learners.
        skew_supports: Whether a widely spread target that leans to one class counts as moved.
        blend_names: Replacements for constants and functions of the module ``blend``, by name.
    """

    weighting: WeightingRule = DEFAULT_RULE
    skew_supports: bool = True
    blend_names: Mapping[str, object] = field(default_factory=dict)


#: The method without each of its rules, by the rule's name in ``docs/method.md``.
VARIANTS = {
    "Overlap": Variant(WeightingRule(unadapted=(0.5, 0.5))),
    "Support": Variant(WeightingRule(support=ALWAYS)),
    "Skew": Variant(WeightingRule(skew_penalty=0)),
    "Skew despite support": Variant(WeightingRule(skew_discount=0)),
    "Spread": Variant(skew_supports=False),
    "Modularity gap": Variant(WeightingRule(modularity_gap=NEVER)),
    "The domains look alike": Variant(blend_names={"_MEAN_TEST_DIGITS": ALWAYS}),
    "The trees are clearly better": Variant(blend_names={"_COST_OVER_GAIN": NEVER}),
    "The outcome is rare": Variant(blend_names={"_PRIOR_SENSITIVITY": NEVER}),
    "Its exception for small sources": Variant(blend_names={"_FEW_ROWS": 0}),
    "Few classes overlap": Variant(blend_names={"_SEPARATE_RECALL": ALWAYS}),
}


def main() -> None:
    options = parse_arguments(__doc__, ["development", "shares", "raw_tables", "no_shift"])
    cases_by_list = load_cases(options)
    all_cases = itertools.chain.from_iterable(cases_by_list.values())
    families = np.array([case.family for case in all_cases])

    with_all_rules = gains_by_list(cases_by_list, Variant())
    rows = [["With every rule", *map(summarise, with_all_rules), ""]]
    for name, variant in VARIANTS.items():
        without_rule = gains_by_list(cases_by_list, variant)
        n_earning = sum(
            earns_its_place(pd.concat(with_all_rules), pd.concat(without_rule), families != family)
            for family in set(families)
        )
        rows.append([name, *map(summarise, without_rule), f"{n_earning} of {len(set(families))}"])
    print_table(["Gain, points (harmed, worst)", *cases_by_list, "Earns its place"], rows)


def gains_by_list(cases_by_list: dict[str, list[Case]], variant: Variant) -> list[pd.Series]:
    """Return for each list the gain over not adapting on each of its cases, in points."""
    with ExitStack() as patches:
        for name, replacement in variant.blend_names.items():
            patches.enter_context(mock.patch.object(blend, name, replacement))
        return [
            pd.Series(gain(case, variant) for case in cases) for cases in cases_by_list.values()
        ]


def gain(case: Case, variant: Variant) -> float:
    """Return the accuracy of a case's blend, less that of the model that does not adapt."""
    if not variant.skew_supports:
        case = replace(case, evidence=replace(case.evidence, support=case.cluster_support))
    consensus = case.consensus(variant.weighting)
    if case.stack is None:
        return case.accuracy(consensus) - case.accuracy(case.votes["source_only"])

    # The test of a shift reads only the shapes of the two domains.
    source = torch.empty(case.source_shape, device="meta")
    shift = blend.shift_strength(case.evidence, source, target=consensus)
    disagreement = CLASSIFICATION.disagreement(case.stack.probabilities, consensus)
    stack_weight = blend.stack_weight(case.stack.held_out, shift, disagreement)
    blended = consensus.lerp(case.stack.probabilities, stack_weight)
    return case.accuracy(blended) - case.accuracy(case.stack.probabilities)


def earns_its_place(with_rule: pd.Series, without_rule: pd.Series, is_counted: np.ndarray) -> bool:
    """Return whether a rule raises the mean gain on some cases, or lowers their total harm."""
    with_rule = with_rule[is_counted]
    without_rule = without_rule[is_counted]
    gains = with_rule.mean() > without_rule.mean()
    prevents_harm = with_rule.clip(upper=0).sum() > without_rule.clip(upper=0).sum()
    return bool(gains or prevents_harm)


def summarise(gains: pd.Series) -> str:
    n_harmed = (gains < -HARM_POINTS).sum()
    return f"{gains.mean():+.1f} ({n_harmed}, {gains.min():+.0f})"


if __name__ == "__main__":
    main()
