"""The ensemble's votes on the shift tasks, computed once and cached for later analysis.

The recommended method labels a target with an ensemble of learners, called the panel. A learner's
*vote* is its class probabilities for the target's rows. The *evidence* is what the ensemble's tests
found out about the shift, and a *rule* turns it into a weight for each learner. The *consensus* is
the weighted sum of the votes. Only the votes are slow to compute, so other rules are quick to try.
"""

import itertools
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ckb_lightning.labelling import default_panel, label
from ckb_lightning.labelling.evidence import DEFAULT_RULE, Evidence, WeightingRule
from ckb_lightning.storage.files import atomic_write
from common.pool import add_pool_arguments, process_pool
from common.shift_tasks import load_task, read_task_list

#: What each learner of the default panel assumes about the shift, such as "no shift", by the
#: learner's name. A rule weighs the assumptions, and the learners that share one split its weight.
LEARNER_ASSUMPTIONS = {name: learner.assumes for name, learner in default_panel().items()}


@dataclass
class Case:
    """The ensemble's votes on one task with one seed, and the labels to score them by.

    Attributes:
        task: The task's name, as ``SET:SOURCE:TARGET``.
        votes: Each learner's class probabilities, (target rows, classes).
        evidence: What the ensemble's tests found out about the shift.
        target_labels: The true class of each target row, (target rows,). No learner saw them.
    """

    task: str
    votes: dict[str, Tensor]
    evidence: Evidence
    target_labels: Tensor

    @property
    def family(self) -> str:
        """The first word of the set's name, which sets that are made from the same data share.

        Cross-validation leaves out a whole family, such as both sets of Office-31's features.
        """
        set_name = self.task.split(":")[0]
        return set_name.split("_")[0]

    def weights(
        self, rule: WeightingRule = DEFAULT_RULE, without: Collection[str] = ()
    ) -> dict[str, float]:
        """Return each learner's weight under a rule, which by default is the package's.

        The learners that ``without`` names are left out, and the others' weights sum to 1.
        """
        assumptions = {
            name: assumption
            for name, assumption in LEARNER_ASSUMPTIONS.items()
            if name not in without
        }
        return self.evidence.learner_weights(assumptions, rule)

    def consensus(
        self, rule: WeightingRule = DEFAULT_RULE, without: Collection[str] = ()
    ) -> Tensor:
        """Return the sum of the votes under those ``weights``, (target rows, classes)."""
        weights = self.weights(rule, without)
        weighted_votes = [weight * self.votes[name] for name, weight in weights.items()]
        return torch.stack(weighted_votes).sum(0)

    def accuracy(self, probabilities: Tensor) -> float:
        """Return the accuracy, in %, of class probabilities for the target's rows."""
        is_correct = probabilities.argmax(1) == self.target_labels
        return 100 * float(is_correct.float().mean())


def parse_arguments(description: str | None) -> Namespace:
    """Parse the command line of a script that analyses the votes."""
    parser = ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", default=["development", "other"])
    add_pool_arguments(parser, output="runs/panel", seeds=[0])
    return parser.parse_args()


def load_cases(options: Namespace) -> dict[str, list[Case]]:
    """Return the cases of each task list that the command line names, by the list's name.

    Votes that are not yet in the output folder are computed in parallel, and saved there.
    """
    cache_votes = partial(_cache_votes, options.data, options.output)
    cases_by_list = {}
    with process_pool(options.jobs) as pool:
        for list_name in options.tasks:
            jobs = itertools.product(read_task_list(list_name), options.seeds)
            paths = pool.map(cache_votes, jobs)
            cases_by_list[list_name] = [_read_case(path) for path in paths]
    return cases_by_list


def _cache_votes(data: Path, output: Path, job: tuple[str, int]) -> Path:
    """Return the file with the votes on one task and seed, after writing it if there is none."""
    task, seed = job
    path = output / f"{task.replace(':', '-')}_{seed}.pt"
    if path.exists():
        return path

    source, target = load_task(data, task)
    labelling = label(  # This fits every learner, and is the slow step.
        torch.from_numpy(source.inputs),
        torch.from_numpy(source.labels),
        torch.from_numpy(target.inputs),
        seed=seed,
    )
    target_labels = torch.from_numpy(target.labels)
    with atomic_write(path) as temporary:
        torch.save([task, labelling.votes, vars(labelling.evidence), target_labels], temporary)
    return path


def _read_case(path: Path) -> Case:
    task, votes, evidence_fields, target_labels = torch.load(path)
    return Case(task, votes, Evidence(**evidence_fields), target_labels)
