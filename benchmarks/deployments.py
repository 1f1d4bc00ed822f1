"""Measure three harder settings: unknown classes, several sources, and no source at all.

Usage: python benchmarks/deployments.py DATA PART [--tasks LIST] [--seeds 0]

PART is open_set, where the target has classes that the source lacks; several, where there are
several sources; or no_source, where a trained model adapts without its source. The tasks are those
of common/shift_tasks.py. Run the script again to resume.
"""

import itertools
import re
import tempfile
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common.domains import LabelledDomain, concatenate
from common.fits import fit_on_one_device
from common.markdown import print_table
from common.pool import add_pool_arguments, load_or_measure, run_jobs
from common.shift_tasks import HARM_POINTS, ArrayDomain, load_sources_and_target, read_task_list
from sklearn.neighbors import NearestNeighbors

from ckb_lightning.runs.run import Run

#: The shipped configs of the default method, and of the one that does not adapt.
RECOMMENDED = "method/recommended"
SOURCE_ONLY = "method/source_only"

#: The class index that stands for the prediction "unknown".
UNKNOWN = -1
#: A baseline calls a row unknown if its novelty is above this quantile of the held-out source's.
NOVELTY_QUANTILE = 0.9


@dataclass
class Experiment:
    """One task with one seed. Its fits never get the target's labels.

    Attributes:
        sources: The task's labelled sources.
        target: The domain to adapt to, and to score on.
        seed: The seed of every fit.
        folder: The folder under which the fits write their files.
    """

    sources: list[ArrayDomain]
    target: ArrayDomain
    seed: int
    folder: str

    def fit(self, sources: list[ArrayDomain], *configs: str, **settings: Any) -> Run:
        """Fit to the target and the given sources, if any, with shipped ``configs`` by name."""
        return fit_on_one_device(
            *configs,
            folder=self.folder,
            seed=self.seed,
            source=sources or None,
            target=self.target.inputs,
            **settings,
        )

    def predict(self, run: Run) -> np.ndarray:
        """Return the class index that a run predicts for each target row, or ``UNKNOWN``."""
        class_names = run.model.predict(self.target.inputs).predictions
        return np.array([UNKNOWN if name == "unknown" else int(name) for name in class_names])

    def accuracy(self, run: Run) -> float:
        """Return a run's accuracy on the target, in %."""
        is_correct = self.predict(run) == self.target.labels
        return 100 * float(is_correct.mean())


def main() -> None:
    options = parse_arguments()
    default_list = "development" if options.part == "no_source" else options.part
    tasks = read_task_list(options.tasks or default_list)
    jobs = itertools.product(options.seeds, tasks)
    results = run_jobs(partial(run_job, options), jobs, options.jobs)
    print_report(results, options.by_task)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for many_shifts.py")
    parser.add_argument("part", choices=PARTS)
    parser.add_argument(
        "--tasks", help="by default the part's own list, or for no_source, development"
    )
    add_pool_arguments(parser, output="runs/deployments")
    parser.add_argument("--by_task", action="store_true")
    return parser.parse_args()


def run_job(options: Namespace, job: tuple[int, str]) -> dict[str, object]:
    """Return the results of one seed on one task, from its file if an earlier run wrote one."""
    seed, task = job
    file_stem = re.sub(r"[:/]", "_", task)
    path = options.output / options.part / f"{file_stem}_{seed}.json"
    figures = load_or_measure(path, partial(measure, options.data, options.part, task, seed))

    # The report averages the tasks that differ only in their domains.
    set_name, _source, _target, *variants = task.split(":")
    group = ":".join([set_name, *variants])
    return {"task": task, "group": group, "seed": seed, **figures}


def measure(data: Path, part: str, task: str, seed: int) -> dict[str, float]:
    """Return the figures of one part on one task, in %."""
    sources, target = load_sources_and_target(data, task)
    with tempfile.TemporaryDirectory() as folder:
        experiment = Experiment(sources, target, seed, folder)
        return PARTS[part](experiment)


def measure_open_set(experiment: Experiment) -> dict[str, float]:
    """Score how we detect unknown classes, beside two baselines on a network that does not adapt.

    The baselines give each row a novelty: its distance to the nearest source row, or minus its
    highest logit. A row is unknown if that exceeds a threshold which the held-out source sets.
    """
    source = experiment.sources[0]
    target = experiment.target
    is_unknown = ~np.isin(target.labels, source.labels)

    # The shipped config "open_set" lets the recommended method predict "unknown".
    open_set_run = experiment.fit(experiment.sources, "open_set")
    scores = score_open_set(experiment.predict(open_set_run), target.labels, is_unknown)

    unadapted_run = experiment.fit(experiment.sources, SOURCE_ONLY)
    train_inputs = source.inputs[unadapted_run.data.split("train").indices]
    held_out_inputs = source.inputs[unadapted_run.data.split("val").indices]
    baselines = {
        "neighbour": partial(distance_to_nearest, train_inputs),
        "logit": partial(negative_top_logit, unadapted_run),
    }
    for baseline, novelty in baselines.items():
        threshold = np.quantile(novelty(held_out_inputs), NOVELTY_QUANTILE)
        is_novel = novelty(target.inputs) > threshold
        predictions = np.where(is_novel, UNKNOWN, experiment.predict(unadapted_run))
        for name, value in score_open_set(predictions, target.labels, is_unknown).items():
            scores[f"{name}, {baseline}"] = value
    return scores


def distance_to_nearest(train_inputs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return each row's cosine distance to its nearest training row, about the training mean."""
    mean = train_inputs.mean(0)
    search = NearestNeighbors(n_neighbors=1, metric="cosine").fit(train_inputs - mean)
    distances, _ = search.kneighbors(inputs - mean)
    return distances[:, 0]


def negative_top_logit(run: Run, inputs: np.ndarray) -> np.ndarray:
    """Return minus each row's highest logit, which is large where the model is unsure."""
    network = run.model.eval()
    logits = network(torch.tensor(inputs)).detach()
    return -logits.amax(1).numpy()


def score_open_set(
    predictions: np.ndarray, labels: np.ndarray, is_unknown: np.ndarray
) -> dict[str, float]:
    """Return the H-score if some rows are of unknown classes, or else the rate of false unknowns.

    The H-score is the harmonic mean of the known classes' mean accuracy and the recall of the
    unknown rows. Both figures are in %, and the one that does not apply is NaN.
    """
    is_rejected = predictions == UNKNOWN
    if not is_unknown.any():
        return {"H-score": np.nan, "false unknowns": 100 * float(is_rejected.mean())}

    is_correct = predictions == labels
    known_classes = set(labels[~is_unknown])
    accuracy = np.mean([is_correct[labels == known].mean() for known in known_classes])
    recall = is_rejected[is_unknown].mean()
    h_score = 2 * accuracy * recall / (accuracy + recall)
    return {"H-score": 100 * float(h_score), "false unknowns": np.nan}


def measure_several_sources(experiment: Experiment) -> dict[str, float]:
    """Compare a list of sources with each alone, with all merged, and with a useless one added."""

    def accuracy_from(sources: list[ArrayDomain]) -> float:
        return experiment.accuracy(experiment.fit(sources, RECOMMENDED))

    sources = experiment.sources
    single_accuracies = [accuracy_from([source]) for source in sources]

    run = experiment.fit(sources, RECOMMENDED)
    accuracy = experiment.accuracy(run)
    estimated_accuracy = 100 * run.summary["estimate"]["accuracy"]  # The fit's own, with no labels.

    shuffled_labels = np.random.default_rng(0).permutation(sources[0].labels)
    useless_source = LabelledDomain(sources[0].inputs, shuffled_labels)
    return {
        "mean single": float(np.mean(single_accuracies)),
        "best single": max(single_accuracies),
        "merged": accuracy_from([concatenate(sources)]),
        "several": accuracy,
        "with a shuffled one": accuracy_from([*sources, useless_source]),
        "the estimate's error": abs(estimated_accuracy - accuracy),
    }


def measure_no_source(experiment: Experiment) -> dict[str, float]:
    """Train on the source alone, and then adapt that checkpoint with only the target at hand."""
    source_run = experiment.fit(experiment.sources, SOURCE_ONLY, save_checkpoint=True)
    before = experiment.accuracy(source_run)

    adapted_run = experiment.fit([], init_from=source_run.folder / "last.ckpt")
    after = experiment.accuracy(adapted_run)
    return {"source only": before, "adapted": after, "gain": after - before}


#: The measurement that each PART on the command line stands for.
PARTS = {
    "open_set": measure_open_set,
    "several": measure_several_sources,
    "no_source": measure_no_source,
}


def print_report(results: pd.DataFrame, by_task: bool) -> None:
    """Print the mean figures of each group or task, and how often adapting with no source harms."""
    score_names = list(results.columns.drop(["task", "group", "seed"]))
    row_key = "task" if by_task else "group"
    means = results.groupby(row_key, sort=False)[score_names].mean()
    means.loc["mean"] = results[score_names].mean()

    rows = []
    for name, scores in means.iterrows():
        cells = ["" if np.isnan(score) else f"{score:.1f}" for score in scores]
        rows.append([name, *cells])
    print_table(["%", *score_names], rows)

    if "gain" in results:  # Only no_source measures it.
        gains = results.groupby("task").gain.mean()
        n_harmed = (gains < -HARM_POINTS).sum()
        print(f"Harmed: {n_harmed} of {len(gains)}. Worst change: {gains.min():+.1f}.")


if __name__ == "__main__":
    main()
