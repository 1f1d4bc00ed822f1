"""The panel's consensus with no fit: what each learner adds, and how much its numbers were tuned.

Usage: python benchmarks/panel.py DATA [--tasks development other] [--seeds 0]
The votes are kept in --output, so a second run only repeats the analysis.
"""

import itertools
import os
from argparse import ArgumentParser
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from measuring import print_table
from shift_tasks import load, task_list
from torch import Tensor

from ckb_lightning.labelling import default_panel, label
from ckb_lightning.labelling.evidence import Evidence, WeightingRule
from ckb_lightning.storage.files import atomic_write

ASSUMES = {name: learner.assumes for name, learner in default_panel().items()}


@dataclass
class Case:
    """One task's votes with one seed."""

    task: str
    votes: dict[str, Tensor]
    evidence: Evidence
    truth: Tensor

    @property
    def family(self) -> str:
        """Sets that are made from the same data are left out together."""
        return self.task.split(":")[0].split("_")[0]

    def weights(self, rule: WeightingRule | None = None, without: Collection[str] = ()) -> dict:
        return self.evidence.weights({n: a for n, a in ASSUMES.items() if n not in without}, rule)

    def consensus(self, rule: WeightingRule | None = None, without: Collection[str] = ()) -> Tensor:
        weights = self.weights(rule, without)
        return torch.stack([w * self.votes[name] for name, w in weights.items()]).sum(0)

    def accuracy(self, labels: Tensor) -> float:
        return 100 * float((labels.argmax(1) == self.truth).float().mean())


def _vote(job: tuple[Path, Path, str, int]) -> Path:
    data, output, task, seed = job
    if not (path := output / f"{task.replace(':', '-')}_{seed}.pt").exists():
        xs, ys, xt, yt = map(torch.from_numpy, load(data, task))
        found = label(xs, ys, xt, seed=seed)
        with atomic_write(path) as temporary:
            torch.save([task, found.votes, vars(found.evidence), yt], temporary)
    return path


def gather(description: str | None) -> tuple[Path, dict[str, list[Case]]]:
    """The data's folder, and the cases of each task list that the command line names."""
    parser = ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", default=["development", "other"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("runs/panel"))
    options, lists = parser.parse_args(), {}
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for name in options.tasks:
            jobs = itertools.product(
                [options.data], [options.output], task_list(name), options.seeds
            )
            saved = map(torch.load, pool.map(_vote, jobs))
            lists[name] = [Case(t, v, Evidence(**e), y) for t, v, e, y in saved]
    return options.data, lists


def held_out_rules(cases: list[Case]) -> dict[str, WeightingRule]:
    """For each family, the best of a grid of rules on all the other families."""
    grid = {
        "unadapted": [(0.1, 0.5), (0.25, 0.25), (0.25, 0.75), (0.5, 0.5), (0.5, 0.9)],
        "support": [(-2.0, -1.0), (0.0, 0.1), (0.05, 0.12), (0.1, 0.3)],
        "modularity_gap": [(0.0, 0.03), (0.025, 0.06), (0.05, 0.1), (8.0, 9.0)],
        "skew": [0.0, 0.2, 0.5],
    }
    rules = [
        replace(WeightingRule(), **dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())  # type: ignore[call-overload]
    ]
    scores = np.array([[case.accuracy(case.consensus(rule)) for rule in rules] for case in cases])
    families = np.array([case.family for case in cases])
    return {name: rules[scores[families != name].mean(0).argmax()] for name in set(families)}


def main() -> None:
    _, lists = gather(__doc__)
    chosen = held_out_rules([case for cases in lists.values() for case in cases])

    def row(name: str, labels: Callable[[Case], Tensor]) -> list[str]:
        cells = [name]
        for cases in lists.values():
            found = np.array([case.accuracy(labels(case)) for case in cases])
            change = found - [case.accuracy(case.votes["source_only"]) for case in cases]
            cells.append(f"{found.mean():.1f} ({(change < -2).sum()}, {change.min():+.0f})")
        return cells

    rows = [row("The consensus", Case.consensus)]
    rows.append(row("Weights chosen on other sets", lambda c: c.consensus(chosen[c.family])))
    rows.append(row("Always trusting", lambda c: c.consensus(WeightingRule(support=(-2.0, -1.0)))))
    rows.append(row("Equal weights", lambda c: torch.stack(list(c.votes.values())).mean(0)))
    for name in ASSUMES:
        rows.append(row(f"Without `{name}`", lambda c, n=name: c.consensus(None, [n])))  # type: ignore[misc]
    for name in ASSUMES:
        rows.append(row(f"`{name}` alone", lambda c, n=name: c.votes[n]))  # type: ignore[misc]
    print_table(["Accuracy, % (harmed, worst)", *lists], rows)


if __name__ == "__main__":
    main()
