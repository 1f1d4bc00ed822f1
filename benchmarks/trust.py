"""The estimate, the warning of harm, and what a few labels add, from the panel's votes.

Usage: python benchmarks/trust.py DATA [--tasks development other] [--seeds 0]
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from measuring import print_table
from panel import Case, gather
from scipy.special import expit
from shift_tasks import load
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import one_hot, pad

from ckb_lightning.labelling import Problem
from ckb_lightning.labelling.estimate import (
    Estimate,
    estimate_accuracy,
    interval_half_width,
    margin_logit,
)
from ckb_lightning.labelling.target_labels import apply_target_labels, most_informative


def fit_line(cases: list[Case]) -> tuple[float, float]:
    """``diagnosis.SLOPE`` and ``diagnosis.INTERCEPT``."""
    margins = [[margin_logit(case.consensus())] for case in cases]
    right = np.array([case.accuracy(case.consensus()) / 100 for case in cases])
    model = LogisticRegression(C=100)
    model.fit(2 * margins, np.repeat([1, 0], len(cases)), np.append(right, 1 - right))
    return model.coef_.item(), model.intercept_.item()


def coverage(estimates: list[float], truths: list[float]) -> str:
    found, truth = np.array(estimates), np.array(truths) / 100
    reach = np.array([interval_half_width(x, 1000) for x in found])
    low, high = (np.clip(found + side * reach, 0, 1) for side in (-1, 1))
    covered = ((low <= truth) & (truth <= high)).mean()
    return (
        f"{100 * np.abs(found - truth).mean():.1f}, {covered:.0%}, {100 * (high - low).mean():.0f}"
    )


def judged(case: Case, name: str | None) -> tuple[Estimate, float]:
    """Of one learner's predictions, or the consensus's, with their true accuracy."""
    unadapted = case.votes["source_only"].argmax(1)
    labels = case.consensus() if name is None else case.votes[name]
    return estimate_accuracy(case.consensus(), unadapted, labels.argmax(1)), case.accuracy(labels)


def estimates(lists: dict[str, list[Case]]) -> None:
    every = list({case.task: case for cases in lists.values() for case in cases}.values())
    print("Slope and intercept on all tasks: {:.2f}, {:.2f}\n".format(*fit_line(every)))
    lines = {c.family: fit_line([x for x in every if x.family != c.family]) for c in every}
    rows = defaultdict(list)
    for cases in lists.values():
        margins = [(margin_logit(case.consensus()), *lines[case.family]) for case in cases]
        held_out = [expit(slope * margin + intercept) for margin, slope, intercept in margins]
        truths = [case.accuracy(case.consensus()) for case in cases]
        rows["The consensus, with each set left out"].append(coverage(held_out, truths))
        for name in ("source_only", "ckb", "mcc"):
            found = [judged(case, name) for case in cases]
            rows[f"`{name}`"].append(
                coverage([x.accuracy for x, _ in found], [y for _, y in found])
            )
    print_table(["Error, coverage, width", *lists], ([name, *row] for name, row in rows.items()))
    table = []
    for learner in (None, "ckb", "mcc"):
        warned = np.array([judged(case, learner)[0].suggests_negative_transfer for case in every])
        harmed = np.array([judged(c, learner)[1] < judged(c, "source_only")[1] - 2 for c in every])
        counts = warned.sum(), (warned & harmed).sum(), (harmed & ~warned).sum()
        table.append([f"`{learner or 'recommended'}`", *map(str, counts)])
    print_table([f"Of {len(every)} tasks", "warned", "rightly", "missed"], table)


def with_labels(data: Path, case: Case) -> dict[tuple[str, int], float]:
    """The accuracy on the other rows. A target gives at most half of its rows."""
    xs, ys, xt, _ = map(torch.from_numpy, load(data, case.task))
    torch.manual_seed(0)
    problem, count = Problem(xs, one_hot(ys).float(), xt), int(max(ys.max(), case.truth.max())) + 1
    votes = {name: pad(vote, (0, count - vote.shape[1])) for name, vote in case.votes.items()}
    shuffled = torch.randperm(len(xt))
    pool = shuffled[:1000]
    suggested = pool[most_informative(xt[pool], case.consensus()[pool], 0, 100)]
    found = {}
    for size in (0, 10, 30, 100):
        for name, order in (("Random", shuffled), ("Suggested", suggested)):
            rows = order[: min(size, len(xt) // 2)]
            answers = torch.full((len(xt), count), torch.nan)
            answers[rows] = one_hot(case.truth[rows], count).float()
            others, labels = answers[:, 0].isnan(), case.consensus()
            if size:
                labels = apply_target_labels(problem, votes, case.weights(), answers, True)[0]
            found[name, size] = float((labels.argmax(1) == case.truth)[others].float().mean())
        # Each domain is centred, and the suggested rows count ten times.
        source, target = (x - x.mean(0) for x in problem.reduced)
        inputs = torch.cat([source, target[rows]]) / source.std()
        weights = [1] * len(xs) + [10] * len(rows)
        model = LogisticRegression(max_iter=1000).fit(
            inputs, torch.cat([ys, case.truth[rows]]), weights
        )
        score = model.score(target[others] / source.std(), case.truth[others])
        found["Logistic regression, on the suggested", size] = score
    return found


def main() -> None:
    data, lists = gather(__doc__)
    estimates(lists)
    for name, cases in lists.items():
        results = [with_labels(data, case) for case in cases]
        rows = defaultdict(list)
        for key in results[0]:
            rows[key[0]].append(f"{100 * np.mean([result[key] for result in results]):.1f}")
        print_table([f"Labels, {name}", "0", "10", "30", "100"], ([k, *v] for k, v in rows.items()))


if __name__ == "__main__":
    main()
