"""Measure drift alarms, the naming of damaged columns, and the accuracy estimate on raw tables.

Usage: python benchmarks/monitoring.py FOLDER [--seeds 0 1 2] [--speed]

FOLDER holds the raw tables, as for tables.py. A fit gets half of a target, and its model then
monitors three kinds of batch: more of that target, which should raise no alarm; other domains of
the table, which should; and the target with a damaged column, which should be named. Each batch
has a call of its own. Run the script again to resume.
"""

import copy
import itertools
import os
import subprocess
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common.awkward_tables import PERSON, TableDomain, random_halves
from common.fits import fit_quietly, predict_probabilities, predict_values
from common.markdown import print_table
from common.monitored_batches import (
    OTHER_DOMAIN,
    REFERENCE_SIZE,
    REPETITIONS,
    SOUND_BATCH_SIZE,
    Batch,
    damaged_batches,
    other_domain_batches,
    repeat_subjects,
    sample_rows,
)
from common.pool import add_pool_arguments, load_or_measure, run_jobs
from common.raw_tables import TableShift, list_shifts, load_shift
from common.timing import CKB_COMMAND
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from ckb_lightning import PairedDataModule, monitor
from ckb_lightning.monitoring.status import is_damaged, state_of
from ckb_lightning.runs.run import Run

#: The sizes, in rows, of the batches from the fit's own target.
TARGET_BATCH_SIZES = (200, 2000)
#: The number of batches of each of the ``TARGET_BATCH_SIZES``.
N_TARGET_BATCHES = 20
#: The number of batches from each other domain.
N_OTHER_DOMAIN_BATCHES = 5
#: The numbers of rows for each subject that are tried, beside one.
VISITS = (5, 10)
#: The number of batches for each of those, with the subjects named and without.
N_SUBJECT_BATCHES = 6
#: The folds in which the baseline's trees are calibrated.
CALIBRATION_FOLDS = 3
#: The codes of the warnings in a fit's summary whose rate among the fits is reported.
COUNTED_ISSUES = ("new_class", "other_units", "swapped_columns", "no_signal")

#: The pair of domains on which ``--speed`` fits its model.
SPEED_SHIFT = TableShift("flights_airport", "EWR", "JFK")
#: The sizes, in rows, of the files on which ``--speed`` times the commands.
SPEED_FILE_SIZES = (250_000, 1_000_000)
#: The rows in each batch of a file that ``--speed`` writes.
SPEED_BATCH_SIZE = 50_000


def main() -> None:
    options = parse_arguments()
    if options.speed:
        print_command_speed(options.folder)
        return

    jobs = itertools.product(options.seeds, list_shifts(options.folder))
    results = run_jobs(partial(run_job, options), jobs, options.jobs)
    rows = []
    for figure, values in results.items():
        rows.append([figure, f"{100 * values.mean():.1f}", values.count()])
    print_table(["", "%", "Fits"], rows)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    add_pool_arguments(parser, output="runs/monitoring")
    parser.add_argument("--speed", action="store_true", help="time a million rows instead")
    return parser.parse_args()


def run_job(options: Namespace, job: tuple[int, TableShift]) -> dict[str, float]:
    """Return the figures of one seed on one shift, from its file if an earlier run wrote one."""
    seed, shift = job
    path = options.output / f"{shift.file_stem}_{seed}.json"
    return load_or_measure(path, partial(measure, options.folder, shift, seed))


def measure(folder: Path, shift: TableShift, seed: int) -> dict[str, float]:
    """Fit on half of a target, monitor batches with that model, and return fractions by name."""
    source, target = load_shift(folder, shift)
    rng = np.random.default_rng(seed)
    fitted_target, unseen = random_halves(target, rng)
    with tempfile.TemporaryDirectory() as run_folder:
        run = fit(source, fitted_target.inputs, seed, run_folder)

    sound_batches = list(target_batches(unseen.inputs, target.inputs, rng))
    batches = [
        *sound_batches,
        *other_domain_batches(folder, shift, N_OTHER_DOMAIN_BATCHES, rng),
        *damaged_batches(unseen.inputs, source, n_columns=2, rng=rng),
    ]
    reports = [monitor_batch(run, batch) for batch in batches]

    figures = detection_rates(batches, reports)
    figures |= whole_call_alarms(run, sound_batches[:N_TARGET_BATCHES])
    kind = REPETITIONS[seed % len(REPETITIONS)]
    figures |= subject_alarms(run, fitted_target.inputs, unseen.inputs, kind, rng)
    figures |= score_batch_estimates(reports, source.is_classification)
    if source.is_classification:
        figures |= score_accuracy_estimate(run, source, fitted_target)
    else:
        figures |= score_error_estimate(run, fitted_target)

    issue_codes = {issue["code"] for issue in run.summary["issues"]}
    for code in COUNTED_ISSUES:
        figures[f"A fit says {code}"] = float(code in issue_codes)
    return figures


def fit(source: TableDomain, target: pd.DataFrame, seed: int, folder: str) -> Run:
    """Fit with default settings on one device, and leave a checkpoint under ``folder``."""
    configs = [] if source.is_classification else ["regression"]  # A shipped config sets the task.
    return fit_quietly(
        *configs, folder=folder, seed=seed, trainer={"devices": 1}, source=source, target=target
    )


# The batches


def target_batches(
    unseen_inputs: pd.DataFrame, all_inputs: pd.DataFrame, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield batches of the fit's own target, on which any alarm is false."""
    for size in TARGET_BATCH_SIZES:
        if size > len(all_inputs):
            continue
        candidates = unseen_inputs if len(unseen_inputs) >= size else all_inputs
        for _ in range(N_TARGET_BATCHES):
            rows = sample_rows(candidates, size, rng)
            yield Batch(f"Alarms on {size:,} rows of the target", rows)


def monitor_batch(run: Run, batch: Batch) -> dict[str, Any]:
    """Return the report that ``ckb monitor`` gives on one batch."""
    rows = batch.rows if batch.labels is None else batch.rows.assign(label=batch.labels)
    return monitor(run.model, rows, label_column="label")["batches"][0]


# The figures


def detection_rates(batches: list[Batch], reports: list[Any]) -> dict[str, float]:
    """Return how often each kind of batch raised an alarm, or had its damaged column named."""
    outcomes = []
    for batch, report in zip(batches, reports, strict=True):
        if batch.damaged_column:  # "columns" lists those that moved, the most important first.
            outcomes.append((batch.figure, batch.damaged_column in report["columns"][:2]))
            damage = batch.figure.partition(": ")[2]
            outcomes.append((f"Called damaged: {damage}", is_damaged(report)))
        else:
            outcomes.append((batch.figure, report["drift"]))
        if batch.figure == OTHER_DOMAIN:
            outcomes.append(("Called damaged: another domain", is_damaged(report)))
            if report["costly"] and not is_damaged(report):
                outcomes.append(("There, a loss is foreseen without labels", report["risky"]))
            elif state_of(report) == "moved" and report["costly"] is not None:
                outcomes.append(("There, a loss is feared where labels show none", report["risky"]))

    table = pd.DataFrame(outcomes, columns=["figure", "outcome"])
    return table.groupby("figure").outcome.mean().astype(float).to_dict()


def whole_call_alarms(run: Run, batches: list[Batch]) -> dict[str, float]:
    """Return whether any of some sound batches raises an alarm, if one call judges them all."""
    if not batches:
        return {}
    numbered = [batch.rows.assign(batch=number) for number, batch in enumerate(batches)]
    reports = monitor(run.model, pd.concat(numbered, ignore_index=True), by="batch")["batches"]
    has_alarm = any(report["drift"] for report in reports)
    return {f"Alarms on a call with {len(batches)} batches of the target": float(has_alarm)}


def subject_alarms(
    run: Run, fitted: pd.DataFrame, unseen: pd.DataFrame, kind: str, rng: np.random.Generator
) -> dict[str, float]:
    """Return the rate of false alarms if both halves of the target have repeated subjects."""
    whole = pd.concat([fitted, unseen])
    figures = {}
    for visits, group_column in itertools.product(VISITS, [PERSON, None]):
        hidden = [] if group_column else [PERSON]
        draw = partial(repeat_subjects, visits=visits, kind=kind, whole=whole, rng=rng)

        # The model stays as it is, and only its summary of the target is made anew.
        predictor = copy.deepcopy(run.model.predictor)
        reference = draw(fitted, REFERENCE_SIZE).drop(columns=hidden)
        data = PairedDataModule(target=reference, group_column=group_column)
        predictor.attach(data)
        predictor.build_reference(data)

        alarms = []
        for _ in range(N_SUBJECT_BATCHES):
            rows = draw(unseen, SOUND_BATCH_SIZE).drop(columns=hidden)
            alarms.append(predictor.diagnose(rows, group_column=group_column).shift != "none")
        naming = "named" if group_column else "not named"
        figures[f"Alarms with {visits} rows for each subject, {naming}"] = float(np.mean(alarms))
    return figures


def score_batch_estimates(
    reports: list[dict[str, Any]], is_classification: bool
) -> dict[str, float]:
    """Score the monitor's estimates on the batches that have labels, which are of other domains."""
    labelled = [report for report in reports if report["scores"]]
    scores = pd.DataFrame([report["scores"] for report in labelled])
    estimates = pd.DataFrame([report["estimate"] or {} for report in labelled], index=scores.index)

    if is_classification:
        is_covered = scores.accuracy.between(estimates.low, estimates.high)
        return {
            "In another domain, the estimate's error": (estimates - scores).accuracy.abs().mean(),
            "There, the interval covers the truth": is_covered.mean(),
        }

    estimates = estimates.reindex(columns=["mae", "mae_low", "mae_high"]).dropna()
    errors = scores.mae[estimates.index]
    is_covered = errors.between(estimates.mae_low, estimates.mae_high)
    return {
        "In regression, another domain gets an estimate": len(estimates) / len(scores),
        "In regression, its relative error": (estimates.mae / errors - 1).abs().mean(),
        "In regression, its range covers the truth": is_covered.mean(),
    }


def score_accuracy_estimate(run: Run, source: TableDomain, target: TableDomain) -> dict[str, float]:
    """Score the estimate that a fit made of its accuracy on the target that it adapted to."""
    probabilities = predict_probabilities(run, target.inputs)
    is_correct = probabilities.argmax(1).numpy() == target.labels  # Class 1 is the label True.
    accuracy = float(is_correct.mean())

    estimate = run.summary["estimate"]
    is_covered = estimate["low"] <= accuracy <= estimate["high"]
    return {
        "The estimate's error": abs(estimate["accuracy"] - accuracy),
        "That of calibrated trees": calibrated_trees_error(source, target),
        "The interval covers the truth": float(is_covered),
        "The interval's width": estimate["high"] - estimate["low"],
    }


def calibrated_trees_error(source: TableDomain, target: TableDomain) -> float:
    """Return the error of NannyML's way to estimate accuracy, as a baseline for ours.

    Its estimate is the mean confidence of boosted trees that are calibrated on the source.
    """
    text_columns = list(source.inputs.select_dtypes(exclude="number"))
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    trees = HistGradientBoostingClassifier(random_state=0, early_stopping=True)
    model = make_pipeline(
        make_column_transformer((encoder, text_columns), remainder="passthrough"),
        CalibratedClassifierCV(trees, method="isotonic", cv=CALIBRATION_FOLDS),
    )
    model.fit(source.inputs, source.labels)

    mean_confidence = model.predict_proba(target.inputs).max(1).mean()
    accuracy = model.score(target.inputs, target.labels)
    return abs(mean_confidence - accuracy)


def score_error_estimate(run: Run, target: TableDomain) -> dict[str, float]:
    """Score a regression's estimate of its mean absolute error. With none, the figure is NaN."""
    predictions = predict_values(run, target.inputs)
    mae = np.abs(predictions - target.labels).mean()

    estimated_mae = run.summary["estimated_mae"]
    relative_error = np.nan
    if estimated_mae:
        relative_error = abs(estimated_mae / mae - 1)
    return {"In regression, the relative error of the fit's estimate": relative_error}


# The speed of the commands


def print_command_speed(folder: Path) -> None:
    """Print the time and memory of ``ckb predict`` and ``ckb monitor`` on large files."""
    source, target = load_shift(folder, SPEED_SHIFT)
    batch = target.inputs.sample(SPEED_BATCH_SIZE, replace=True, random_state=0)
    command_flags = {"predict": [], "monitor": ["--by", "batch"]}

    rows = []
    with tempfile.TemporaryDirectory() as run_folder:
        checkpoint = fit(source, target.inputs, seed=0, folder=run_folder).folder / "last.ckpt"
        for n_rows in SPEED_FILE_SIZES:
            path = f"{run_folder}/{n_rows}.csv"
            write_repeated_batch(batch, n_rows // SPEED_BATCH_SIZE, path)
            file_flags = ["--ckpt_path", str(checkpoint), "--data.target", path]
            for command, flags in command_flags.items():
                seconds, gibibytes = time_command([command, *flags, *file_flags], run_folder)
                rows.append(
                    [f"`ckb {command}`", f"{n_rows:,}", f"{seconds:.0f}", f"{gibibytes:.2f}"]
                )
    print_table(["Command", "Rows", "Seconds", "Peak GiB"], rows)


def write_repeated_batch(batch: pd.DataFrame, n_copies: int, path: str) -> None:
    """Write a CSV file with copies of one batch, which a column ``batch`` numbers."""
    for number in range(n_copies):
        batch.assign(batch=number).to_csv(path, mode="a", index=False, header=number == 0)


def time_command(arguments: list[str], folder: str) -> tuple[float, float]:
    """Run ``ckb`` in a folder, and return its seconds and its peak memory in GiB."""
    start = time.perf_counter()
    process = subprocess.Popen([*CKB_COMMAND, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _pid, _status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    return seconds, usage.ru_maxrss / 2**20  # Linux gives it in KiB.


if __name__ == "__main__":
    main()
