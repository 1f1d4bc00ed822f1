"""Run methods over a list of shift tasks, in parallel, and compare them with not adapting.

Usage: python benchmarks/many_shifts.py DATA [--tasks development] [--methods ckb recommended]

A task is a pair of real domains as feature vectors, which common/shift_tasks.py loads. The method
source_only, which does not adapt, is always run as the reference. Run the script again to resume.
The skada methods need: pip install skada==0.6.0
"""

import itertools
import os
import re
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common.domains import LabelledDomain, SourceAndTarget
from common.fits import fit_on_one_device, predict_probabilities, predict_values
from common.markdown import print_table
from common.peer_libraries import SKADA_UNLABELLED, skada_domains
from common.pool import add_pool_arguments, load_or_measure, run_jobs
from common.shift_tasks import HARM_POINTS, ArrayDomain, load_task, read_task_list
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.runs.run import Run

#: The start of the name of a method of skada's.
SKADA_PREFIX = "skada:"
#: The class in skada that each name after ``SKADA_PREFIX`` stands for.
SKADA_ADAPTERS = {
    "coral": "CORALAdapter",
    "linear_ot": "LinearOTMappingAdapter",
    "subspace": "SubspaceAlignmentAdapter",
}
#: The most iterations of the logistic regression that follows an adapter.
LOGISTIC_ITERATIONS = 300
#: The share of the labels that a regression's interval is asked to cover.
INTERVAL_LEVEL = 0.9

CLASSIFICATION_HEADER = [
    "accuracy, %",
    "harmed",
    "worst change",
    "confidence error",
    "AUROC",
    "estimate's error, coverage, width",
]
REGRESSION_HEADER = ["error over source only's", "worst", f"{INTERVAL_LEVEL:.0%} interval covers"]


class Job(NamedTuple):
    """One method on one task, with one seed."""

    seed: int
    task: str
    method: str


def main() -> None:
    options = parse_arguments()
    methods = dict.fromkeys(["source_only", *options.methods])  # In order, without repeats.
    grid = itertools.product(options.seeds, read_task_list(options.tasks), methods)
    jobs = [Job(seed, task, method) for seed, task, method in grid]
    results = run_jobs(partial(run_job, options), jobs, options.jobs)
    print_report(results, options.by_task)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds shifts/SET/DOMAIN.npz; see docs/results.md")
    parser.add_argument(
        "--tasks", default="development", help="a file, or a name in benchmarks/tasks"
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        default=["recommended"],
        help="names, files, estimator, NAME+30 to add 30 suggested labels, or skada:"
        + ", ".join(SKADA_ADAPTERS),
    )
    add_pool_arguments(parser, output="runs/many_shifts")
    parser.add_argument("--by_task", action="store_true", help="also print each task")
    return parser.parse_args()


def run_job(options: Namespace, job: Job) -> dict[str, object]:
    """Return a job's row of the results, from its file if an earlier run wrote one."""
    seed = job.seed
    if job.method.startswith(SKADA_PREFIX):
        seed = 0  # They draw no random numbers, so all seeds share one result.

    method_folder = re.sub(r"[^\w.-]+", "_", job.method)
    path = options.output / method_folder / f"{job.task.replace(':', '-')}_{seed}.json"
    figures = load_or_measure(path, partial(measure, options.data, job.task, job.method, seed))
    return {"task": job.task, "method": job.method, "seed": job.seed, **figures}


def measure(data: Path, task: str, method: str, seed: int) -> dict[str, float]:
    """Return a method's scores on a task, and the seconds that it took."""
    domains = load_task(data, task)
    start = time.perf_counter()
    if method.startswith(SKADA_PREFIX):
        scores = evaluate_skada(method.removeprefix(SKADA_PREFIX), domains)
    elif method == "estimator":
        scores = evaluate_estimator(domains, seed)
    else:
        scores = evaluate_run(method, domains, seed)
    return scores | {"seconds": time.perf_counter() - start}


def evaluate_run(method: str, domains: SourceAndTarget[np.ndarray], seed: int) -> dict[str, float]:
    """Score a fit as ``ckb fit`` makes it from files, with a shipped method or a config file.

    A method such as ``recommended+30`` fits again with the labels of 30 rows that the first fit
    suggests. They are at most half of the target, and are not scored.
    """
    source, target = domains
    method, _, n_labels = method.partition("+")
    configs = [method if os.path.isfile(method) else f"method/{method}"]
    if not source.is_classification:
        configs.append("regression")  # This shipped config sets the task.

    suggested_rows: list[int] = []
    with tempfile.TemporaryDirectory() as folder:
        files = {"source": f"{folder}/source.npz", "target": f"{folder}/target.npy"}
        np.savez(files["source"], features=source.inputs, labels=source.labels)
        np.save(files["target"], target.inputs)
        fit = partial(fit_on_one_device, *configs, folder=folder, seed=seed)

        run = fit(data={**files, "target_labels": None})
        if n_labels:
            n_suggested = min(int(n_labels), target.n_rows // 2)
            # ``suggest`` returns the rows' names, which for an array are their numbers as text.
            suggested_rows = [int(row) for row in run.suggest(n_suggested)]
            run = fit(data={**files, "target_labels": reveal_labels(domains, suggested_rows)})

    scored_inputs = np.delete(target.inputs, suggested_rows, axis=0)
    scored_labels = np.delete(target.labels, suggested_rows)
    if source.is_classification:
        probabilities = predict_probabilities(run, scored_inputs).numpy()
        classes = [int(name) for name in run.data.schema.outputs]  # The class of each column.
        probabilities = expand_classes(probabilities, classes, source)
        return score_classification(probabilities, scored_labels, run.summary["estimate"])
    return score_regression(run, LabelledDomain(scored_inputs, scored_labels))


def reveal_labels(domains: SourceAndTarget[np.ndarray], rows: list[int]) -> dict[int, float]:
    """Return the labels of some target rows, without those of a class that the source lacks."""
    source, target = domains
    labels = {row: target.labels[row] for row in rows}
    if source.is_classification:
        return {row: label for row, label in labels.items() if label in source.labels}
    return labels


def evaluate_estimator(domains: SourceAndTarget[np.ndarray], seed: int) -> dict[str, float]:
    """Score the package's scikit-learn estimator."""
    source, target = domains
    if source.is_classification:
        classifier = AdaptiveClassifier(random_state=seed)
        classifier.fit(source.inputs, source.labels, X_target=target.inputs)
        probabilities = classifier.predict_proba(target.inputs)
        probabilities = expand_classes(probabilities, classifier.classes_, source)
        return score_classification(probabilities, target.labels, classifier.diagnosis_.estimates())

    regressor = AdaptiveRegressor(random_state=seed)
    regressor.fit(source.inputs, source.labels, X_target=target.inputs)
    errors = np.abs(regressor.predict(target.inputs) - target.labels)
    return {"mae": float(errors.mean())}


def evaluate_skada(name: str, domains: SourceAndTarget[np.ndarray]) -> dict[str, float]:
    """Score one of skada's adapters with its defaults, followed by logistic regression."""
    import skada

    source, target = domains
    # In float32, skada's matrix roots fail.
    source_inputs = source.inputs.astype(float)
    target_inputs = target.inputs.astype(float)

    arguments = {}
    if name == "subspace":
        # By default it asks for more components than a small target has rows.
        arguments["n_components"] = min(*source_inputs.shape, target.n_rows)
    adapter = getattr(skada, SKADA_ADAPTERS[name])(**arguments)
    model = skada.make_da_pipeline(adapter, LogisticRegression(max_iter=LOGISTIC_ITERATIONS))

    inputs = np.vstack([source_inputs, target_inputs])
    labels = np.append(source.labels, [SKADA_UNLABELLED] * target.n_rows)
    try:
        model.fit(inputs, labels, sample_domain=skada_domains(source.n_rows, target.n_rows))
    except ValueError as error:  # A singular covariance can break its matrix roots.
        print(f"skada's {name} failed, and counts as not adapting: {error}", file=sys.stderr)
        model = LogisticRegression(max_iter=LOGISTIC_ITERATIONS).fit(source_inputs, source.labels)

    probabilities = model.predict_proba(target_inputs)
    probabilities = expand_classes(probabilities, np.unique(source.labels), source)
    return score_classification(probabilities, target.labels)


def expand_classes(
    probabilities: np.ndarray, classes: Sequence[int] | np.ndarray, source: ArrayDomain
) -> np.ndarray:
    """Move each column to the index of its class, with zeros for classes that the source skips."""
    n_classes = source.labels.max() + 1
    return probabilities @ np.eye(n_classes)[classes]


def score_classification(
    probabilities: np.ndarray, labels: np.ndarray, estimate: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Score class probabilities, and any estimate that the model made of its own accuracy.

    Args:
        probabilities: The predictions, (rows, classes).
        labels: The true classes, (rows,).
        estimate: The estimated ``accuracy`` and its interval's ``low`` and ``high``, from 0 to 1.

    Returns:
        The ``accuracy`` in %, its ``gap`` to the mean confidence in points, and the ``auroc`` with
        which the confidence ranks right rows above wrong ones. With an estimate, also its ``error``
        and its interval's ``width`` in points, and ``covers``: 100 if the interval holds the
        accuracy, or else 0.
    """
    is_correct = probabilities.argmax(1) == labels
    confidence = probabilities.max(1)
    accuracy = is_correct.mean()
    gap = abs(confidence.mean() - accuracy)
    auroc = np.nan
    if 0 < accuracy < 1:
        auroc = roc_auc_score(is_correct, confidence)
    scores = {"accuracy": 100 * accuracy, "gap": float(100 * gap), "auroc": float(auroc)}

    if estimate:
        is_covered = estimate["low"] <= accuracy <= estimate["high"]
        scores["error"] = 100 * abs(estimate["accuracy"] - accuracy)
        scores["covers"] = 100.0 if is_covered else 0.0
        scores["width"] = 100 * (estimate["high"] - estimate["low"])
    return scores


def score_regression(run: Run, target: ArrayDomain) -> dict[str, float]:
    """Return the mean absolute error, and the share of labels within the interval if it has one."""
    predictions = predict_values(run, target.inputs)
    errors = np.abs(predictions - target.labels)

    covered = np.nan
    if run.model.predictor.estimates.deviation:  # Only the recommended method estimates its errors.
        result = run.model.predict(target.inputs, interval=INTERVAL_LEVEL)
        assert result.low is not None and result.high is not None
        is_above_low = result.low.numpy()[:, 0] <= target.labels
        covered = (is_above_low & (target.labels <= result.high.numpy()[:, 0])).mean()
    return {"mae": float(errors.mean()), "covered": float(covered)}


def print_report(results: pd.DataFrame, by_task: bool) -> None:
    """Print a row for each method. A task's figure is its mean over the seeds."""
    is_classification = "mae" not in results
    if is_classification:
        metric = "accuracy"
        header = CLASSIFICATION_HEADER
        summarise = classification_cells
    else:
        metric = "mae"
        header = REGRESSION_HEADER
        summarise = regression_cells

    task_scores = results.pivot_table(metric, index="task", columns="method", sort=False)
    if by_task:
        print_each_task(task_scores)

    rows = []
    for method, runs in results.groupby("method", sort=False):
        cells = summarise(runs, task_scores[method], task_scores["source_only"])
        rows.append([method, *cells, f"{runs.seconds.mean():.1f}"])
    print_table([f"{len(task_scores)} tasks", *header, "seconds"], rows)


def print_each_task(task_scores: pd.DataFrame) -> None:
    rows = []
    for task, scores in task_scores.iterrows():
        cells = [f"{score:.3g}" for score in scores]
        rows.append([task, *cells])
    print_table(["task", *task_scores.columns], rows)


def classification_cells(runs: pd.DataFrame, scores: pd.Series, unadapted: pd.Series) -> list[str]:
    """Summarise one method's runs, given its accuracy and ``source_only``'s on each task."""
    seed_means = runs.groupby("seed").accuracy.mean()
    accuracy_cell = f"{seed_means.mean():.1f}"
    if seed_means.nunique() > 1:
        accuracy_cell += f" ± {seed_means.std():.1f}"

    estimate_scores = runs.reindex(columns=["error", "covers", "width"]).mean()
    estimate_cell = ""
    if estimate_scores.notna().all():
        error, coverage, width = estimate_scores
        estimate_cell = f"{error:.1f}, {coverage:.0f}%, {width:.0f}"

    changes = scores - unadapted
    n_harmed = (changes < -HARM_POINTS).sum()
    return [
        accuracy_cell,
        str(n_harmed),
        f"{changes.min():+.1f}",
        f"{runs.gap.mean():.1f}",
        f"{runs.auroc.mean():.2f}",
        estimate_cell,
    ]


def regression_cells(runs: pd.DataFrame, scores: pd.Series, unadapted: pd.Series) -> list[str]:
    """Summarise one method's runs, given its error and ``source_only``'s on each task."""
    ratios = scores / unadapted
    geometric_mean = np.exp(np.log(ratios).mean())

    coverage = runs.get("covered", pd.Series()).dropna()
    coverage_cell = ""
    if len(coverage):
        coverage_cell = f"{coverage.mean():.0%}, at worst {coverage.min():.0%}"
    return [f"{geometric_mean:.2f}", f"{ratios.max():.2f}", coverage_cell]


if __name__ == "__main__":
    main()
