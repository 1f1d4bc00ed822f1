"""The ensemble's votes on the shift tasks, computed once and cached for later analysis.

The recommended method labels a target with an ensemble of learners, called the panel. A learner's
*vote* is its class probabilities for the target's rows. The *evidence* is what the ensemble's tests
found out about the shift, and a *rule* turns it into a weight for each learner. The *consensus* is
the weighted sum of the votes. A fit blends it with the *stack*, its model that does not adapt. Only
the votes and the stack are slow to compute, so other rules are quick to try.

Beside the lists of shift tasks, ``--tasks`` takes ``raw_tables``, which are the pairs of the raw
tables that have a yes-or-no label.
"""

import itertools
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning import AdaptiveClassifier
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.data.split import Split
from ckb_lightning.labelling import Problem, default_panel, label
from ckb_lightning.labelling.evidence import DEFAULT_RULE, Evidence, WeightingRule, cluster_support
from ckb_lightning.labelling.samples import sample_target
from ckb_lightning.labelling.source_model import Source, fit_source_model
from ckb_lightning.labelling.stack_fit import HeldOut
from ckb_lightning.storage.files import atomic_write
from common.domains import LabelledDomain, SourceAndTarget
from common.fits import silence_messages
from common.pool import add_pool_arguments, process_pool
from common.raw_tables import TABLE_PREFIX, load_table_task, table_tasks
from common.shift_tasks import load_task, read_task_list

#: What each learner of the default panel assumes about the shift, such as "no shift", by the
#: learner's name. A rule weighs the assumptions, and the learners that share one split its weight.
LEARNER_ASSUMPTIONS = {name: learner.assumes for name, learner in default_panel().items()}


class StackResult(NamedTuple):
    """What the model that does not adapt makes of a task.

    Attributes:
        probabilities: Its predictions of the target, (target rows, classes).
        held_out: Its cross-validated predictions of the source.
    """

    probabilities: Tensor
    held_out: HeldOut


@dataclass
class Case:
    """The ensemble's votes on one task with one seed, and the labels to score them by.

    Attributes:
        task: The task's name, as ``SET:SOURCE:TARGET``.
        votes: Each learner's class probabilities, (target rows, classes).
        evidence: What the ensemble's tests found out about the shift.
        target_labels: The true class of each target row, (target rows,). No learner saw them.
        stack: The stack's predictions, or None if the task gets no stack.
        source_shape: The source's number of rows, and their width.
        cluster_support: The evidence's support as the target's clusters alone give it.
    """

    task: str
    votes: dict[str, Tensor]
    evidence: Evidence
    target_labels: Tensor
    stack: StackResult | None
    source_shape: tuple[int, ...]
    cluster_support: float

    @property
    def family(self) -> str:
        """The first word of the set's name, which sets that are made from the same data share.

        Cross-validation leaves out a whole family, such as both sets of Office-31's features.
        """
        set_name = self.task.removeprefix(TABLE_PREFIX).split(":")[0]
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


def parse_arguments(description: str | None, task_lists: list[str]) -> Namespace:
    """Parse the command line of a script that analyses the votes, given its default lists."""
    parser = ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", default=task_lists)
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
            jobs = itertools.product(_list_tasks(options.data, list_name), options.seeds)
            paths = pool.map(cache_votes, jobs)
            cases_by_list[list_name] = [_read_case(path) for path in paths]
    return cases_by_list


def _list_tasks(data: Path, list_name: str) -> list[str]:
    if list_name == "raw_tables":
        return table_tasks(data, classes=True)
    return read_task_list(list_name)


def _cache_votes(data: Path, output: Path, job: tuple[str, int]) -> Path:
    """Return the file with the case of one task and seed, after writing it if there is none."""
    task, seed = job
    path = output / f"{task.replace(':', '-')}_{seed}.pt"
    if not path.exists():
        silence_messages()
        case = _measure_case(data, task, seed)
        with atomic_write(path) as temporary:
            torch.save(case, temporary)
    return path


def _read_case(path: Path) -> Case:
    return torch.load(path, weights_only=False)  # This script has written the file.


def _measure_case(data: Path, task: str, seed: int) -> Case:
    if task.startswith(TABLE_PREFIX):
        source_domain, target_domain = _encode(load_table_task(data, task))
    else:
        source_domain, target_domain = load_task(data, task)
    source = Source(torch.from_numpy(source_domain.inputs), torch.from_numpy(source_domain.labels))
    target, target_labels = map(torch.from_numpy, target_domain)

    labelling = label(source.vectors, source.labels, target, seed=seed)  # It fits every learner.
    n_classes = labelling.labels.shape[1]
    problem = Problem(source.vectors, CLASSIFICATION.dense_labels(source.labels, n_classes), target)
    adapting_votes = {
        name: vote for name, vote in labelling.votes.items() if LEARNER_ASSUMPTIONS[name] == "shift"
    }

    sample = sample_target(target, None, CLASSIFICATION, n_classes, np.random.RandomState(seed))
    stack, held_out = fit_source_model(source, sample, n_classes, seed, floor=None)
    stack_result = None
    if stack is not None and held_out is not None:
        stack_result = StackResult(stack(target).softmax(1), held_out)

    return Case(
        task,
        labelling.votes,
        labelling.evidence,
        target_labels,
        stack_result,
        source_shape=tuple(source.vectors.shape),
        cluster_support=cluster_support(problem, adapting_votes),
    )


def _encode(tables: SourceAndTarget[pd.DataFrame]) -> SourceAndTarget[np.ndarray]:
    """Return two tables as the vectors that a fit would make of them."""
    # Only this fit's encoding of the columns is used, so it hardly trains.
    predictor = AdaptiveClassifier(blend=False, steps=1).fit(*tables.source).predictor_

    def encode(table: LabelledDomain[pd.DataFrame]) -> LabelledDomain[np.ndarray]:
        rows = Split(predictor.read(table.inputs).rows, np.arange(table.n_rows))
        vectors = predictor.outputs_of(rows).embeddings
        return LabelledDomain(vectors.numpy(), table.labels.astype(int))

    return SourceAndTarget(*map(encode, tables))
