"""Measure the estimators on what goes wrong with people's own tables.

Usage: python benchmarks/own_tables.py DATA PART [--seeds 0 1 2] [--by_task]

The parts are:

regression  The adapted model's error over that of the model that did not adapt, under real shifts.
intervals   How often 90% intervals hold in each quarter of the predictions, with no shift.
people      The estimate's error where each person has five to ten rows.
damage      What the clean rows of a target lose when one column is damaged in its other rows.

DATA holds raw-tables, shifts, wine and tables/bike_hours.csv. Run the script again to resume.
"""

import itertools
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import awkward_tables
from common.awkward_tables import DAMAGES, PERSON, random_halves
from common.domains import LabelledDomain, SourceAndTarget
from common.markdown import print_table
from common.pool import add_pool_arguments, load_or_measure, run_jobs
from common.raw_tables import TABLE_PREFIX, load_table_task, table_tasks
from common.shift_tasks import load_task, read_task_list

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor

#: The share of the labels that a regression's interval is asked to cover.
INTERVAL_LEVEL = 0.9
#: The quarters of the bike rentals that serve as targets, counting from 0.
BIKE_QUARTERS = range(1, 8)
#: Feature sets with named units that adapting changes, on which damage is measured too.
DAMAGED_FEATURE_TASKS = ["heart_disease:ohio:hungary", "gas_drift:batch01:batch02"]
#: The fractions of the target's rows that are damaged.
DAMAGED_FRACTIONS = (0.08, 0.2)
#: The part "damage" takes at most this many rows of each domain, to be quick.
MAX_DAMAGE_ROWS = 1500

Figures = dict[str, float]


class Part(NamedTuple):
    """One of the script's measurements: its tasks, how each is measured, and its report."""

    list_tasks: Callable[[Path], list[str]]
    measure: Callable[[Path, str, int], Figures]
    report: Callable[[pd.DataFrame], None]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=PARTS)
    add_pool_arguments(parser, output="runs/own_tables")
    parser.add_argument("--by_task", action="store_true", help="also print each task")
    options = parser.parse_args()

    part = PARTS[options.part]
    jobs = itertools.product(options.seeds, part.list_tasks(options.data))
    results = run_jobs(partial(run_job, options), jobs, options.jobs)
    # A task's figure is its mean over the seeds.
    means = results.groupby("task", sort=False).mean()
    if options.by_task:
        cells = means.map("{:.3g}".format).reset_index()
        print_table(list(cells), cells.to_numpy())
    part.report(means)


def run_job(options: Namespace, job: tuple[int, str]) -> dict[str, object]:
    """Return a job's row of the results, from its file if an earlier run wrote one."""
    seed, task = job
    file_stem = re.sub(r"\W+", "-", task)
    path = options.output / options.part / f"{file_stem}_{seed}.json"
    measure = partial(PARTS[options.part].measure, options.data, task, seed)
    return {"task": task, **load_or_measure(path, measure)}


# The tasks. One is named "table:NAME:SOURCE:TARGET", "bike:QUARTER", or as in ``shift_tasks.py``.


def load(data: Path, task: str) -> SourceAndTarget[pd.DataFrame]:
    """Return a task's two domains as tables."""
    if task.startswith(TABLE_PREFIX):
        return load_table_task(data, task)
    if task.startswith("bike:"):
        return awkward_tables.bike_quarter(data, quarter=int(task.removeprefix("bike:")))
    source, target = [
        LabelledDomain(pd.DataFrame(domain.inputs).add_prefix("x"), domain.labels)
        for domain in load_task(data, task)
    ]
    return SourceAndTarget(source, target)


# Regression under a shift


def regression_tasks(data: Path) -> list[str]:
    bikes = [f"bike:{quarter}" for quarter in BIKE_QUARTERS]
    lists = read_task_list("regression") + read_task_list("regression_other")
    return table_tasks(data, classes=False) + lists + bikes


def measure_regression(data: Path, task: str, seed: int) -> Figures:
    source, target = load(data, task)

    def fit(adapt: bool) -> AdaptiveRegressor:
        model = AdaptiveRegressor(adapt=adapt, random_state=seed)
        return model.fit(source.inputs, source.labels, X_target=target.inputs)

    model = fit(adapt=True)
    unadapted = fit(adapt=False) if model.adaptation_ else model
    low, high = model.predict_interval(target.inputs, INTERVAL_LEVEL)
    return {
        "error": mean_error(model.predict(target.inputs), target.labels),
        "unadapted": mean_error(unadapted.predict(target.inputs), target.labels),
        "median": mean_error(np.median(source.labels), target.labels),
        "estimate": model.diagnosis_.expected.get("mae", np.nan),
        "covered": 100 * float(((low <= target.labels) & (target.labels <= high)).mean()),
    }


def mean_error(predictions: np.ndarray | float, labels: np.ndarray) -> float:
    return float(np.abs(predictions - labels).mean())


def report_regression(means: pd.DataFrame) -> None:
    sets = {
        "Raw tables": means.index.str.startswith(TABLE_PREFIX),
        "Bike rentals by quarter": means.index.str.startswith("bike:"),
        "Spectrometers": means.index.str.startswith("corn_nir:"),
    }
    sets["The other listed pairs"] = ~np.any(list(sets.values()), axis=0)

    rows = []
    for name, is_member in sets.items():
        tasks = means[is_member]
        ratios = tasks.error / tasks.unadapted
        estimate_error = (tasks.estimate / tasks.error - 1).abs().mean()
        rows.append(
            [
                f"{name}, {len(tasks)} pairs",
                f"{geometric_mean(ratios):.2f} ({ratios.max():.2f})",
                f"{geometric_mean(tasks.error / tasks['median']):.2f}",
                f"{tasks.covered.mean():.0f}% ({tasks.covered.min():.0f}%)",
                f"{estimate_error:.0%} on {tasks.estimate.count()}",
            ]
        )
    header = ["", "Over not adapted", "Over the median", "Covered", "The estimate's error"]
    print_table(header, rows)


def geometric_mean(ratios: pd.Series) -> float:
    return float(np.exp(np.log(ratios).mean()))


# Intervals with no shift


def interval_tasks(data: Path) -> list[str]:
    others = ["bike:4", "housing_region:inland:near_bay", "wine:white:red"]
    return table_tasks(data, classes=False, one_per_table=True) + others


def measure_intervals(data: Path, task: str, seed: int) -> Figures:
    """Return the percentage that is covered in each quarter of the predictions, from the lowest."""
    source, target = random_halves(load(data, task).source, np.random.default_rng(seed))
    model = AdaptiveRegressor(random_state=seed)
    model.fit(source.inputs, source.labels, X_target=target.inputs)

    low, high = model.predict_interval(target.inputs, INTERVAL_LEVEL)
    is_covered = (low <= target.labels) & (target.labels <= high)
    quarters = np.array_split(np.argsort(model.predict(target.inputs)), 4)
    return {f"quarter {n}": 100 * is_covered[rows].mean() for n, rows in enumerate(quarters, 1)}


def report_intervals(means: pd.DataFrame) -> None:
    cells = [f"{column.mean():.0f} ({column.min():.0f})" for _, column in means.items()]
    print_table([f"{len(means)} tables", *means], [["Covered, % (worst)", *cells]])


# Repeated people


def people_tasks(data: Path) -> list[str]:
    tasks = table_tasks(data, classes=True, one_per_table=True)
    return [f"{task}/{kind}" for task in tasks for kind in ("noise", "redrawn")]


def measure_people(data: Path, task: str, seed: int) -> Figures:
    """Return the accuracy on new people and the estimate's error, in points.

    A rare outcome is thinned out of its rarity first, or any estimate would be nearly right.
    """
    task, kind = task.split("/")
    rng = np.random.default_rng(seed)
    halves = random_halves(with_equal_classes(load(data, task).source, rng), rng)
    source, target = [awkward_tables.repeat_people(half, kind, rng) for half in halves]
    people = source.inputs.pop(PERSON)
    target.inputs.pop(PERSON)

    figures = {}
    for name, groups in [("named", people), ("unnamed", None)]:
        model = AdaptiveClassifier(random_state=seed)
        model.fit(source.inputs, source.labels, X_target=target.inputs, groups=groups)
        accuracy = model.score(target.inputs, target.labels)
        estimate = model.diagnosis_.estimate
        assert estimate is not None
        figures[f"{name} accuracy"] = 100 * accuracy
        figures[f"{name} error"] = 100 * abs(estimate.accuracy - accuracy)
        figures[f"{name} covers"] = 100.0 * (estimate.low <= accuracy <= estimate.high)
    return figures


def with_equal_classes(
    domain: LabelledDomain[pd.DataFrame], rng: np.random.Generator
) -> LabelledDomain[pd.DataFrame]:
    """Return all the rows of the rarer class, and as many of the other."""
    rows_by_class = [np.flatnonzero(domain.labels == label) for label in (False, True)]
    n_rows = min(map(len, rows_by_class))
    kept = [rng.permutation(rows)[:n_rows] for rows in rows_by_class]
    return awkward_tables.select(domain, np.concatenate(kept))


def report_people(means: pd.DataFrame) -> None:
    rows = []
    for name in ("named", "unnamed"):
        errors = means[f"{name} error"]
        rows.append(
            [
                f"The group is {name}",
                f"{errors.mean():.1f} ({errors.max():.1f})",
                f"{means[f'{name} covers'].mean():.0f}%",
                f"{means[f'{name} accuracy'].mean():.1f}",
            ]
        )
    print_table([f"{len(means)} tasks", "The estimate's error", "Covered", "Accuracy, %"], rows)


# Damaged cells


def damage_tasks(data: Path) -> list[str]:
    return table_tasks(data, classes=True, one_per_table=True) + DAMAGED_FEATURE_TASKS


def measure_damage(data: Path, task: str, seed: int) -> Figures:
    """Return the points of accuracy that the clean rows lose by each kind and amount of damage.

    The damaged column is the measurement that the model depends on most.
    """
    rng = np.random.default_rng(seed)
    source, target = [
        awkward_tables.select(domain, rng.permutation(domain.n_rows)[:MAX_DAMAGE_ROWS])
        for domain in load(data, task)
    ]

    def fit(target_inputs: pd.DataFrame) -> AdaptiveClassifier:
        model = AdaptiveClassifier(random_state=seed)
        return model.fit(source.inputs, source.labels, X_target=target_inputs)

    undamaged = fit(target.inputs)
    importances = pd.Series(undamaged.feature_importances_, source.inputs.columns)
    column = importances[awkward_tables.measurements(target.inputs)].idxmax()

    losses = {}
    for kind, fraction in itertools.product(DAMAGES, DAMAGED_FRACTIONS):
        is_damaged = np.arange(target.n_rows) < fraction * target.n_rows
        model = fit(awkward_tables.damage(target.inputs, column, kind, is_damaged))
        clean = awkward_tables.select(target, ~is_damaged)
        loss = undamaged.score(clean.inputs, clean.labels) - model.score(clean.inputs, clean.labels)
        losses[f"{kind}, {fraction:.0%}"] = 100 * loss
    return losses


def report_damage(means: pd.DataFrame) -> None:
    rows = [[name, f"{losses.mean():.1f}", f"{losses.max():.1f}"] for name, losses in means.items()]
    print_table([f"Points lost on {len(means)} tasks", "Mean", "Worst"], rows)


PARTS = {
    "regression": Part(regression_tasks, measure_regression, report_regression),
    "intervals": Part(interval_tasks, measure_intervals, report_intervals),
    "people": Part(people_tasks, measure_people, report_people),
    "damage": Part(damage_tasks, measure_damage, report_damage),
}

if __name__ == "__main__":
    main()
