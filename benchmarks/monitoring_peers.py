"""Compare ``ckb monitor`` with NannyML and Evidently at their defaults, on the raw tables.

Usage: python benchmarks/monitoring_peers.py FOLDER PYTHON [--seeds 0]

FOLDER holds the raw tables, as for tables.py. The two libraries need older versions of our
dependencies, so PYTHON is the interpreter of an environment of their own, which has:

    pip install nannyml==0.13.1 evidently==0.7.23 "pandas<3" scikit-learn==1.6.1

All three judge the same batches against the same reference, which is half of a target. The model
is ours, and learns three quarters of the source. NannyML's estimate needs labelled rows that the
model has not learnt, and gets the last quarter. It is also tried with the reference's labels, which
our estimate never sees. Run the script again to resume.
"""

import copy
import itertools
import json
import subprocess
import tempfile
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common.awkward_tables import PERSON, TableDomain, random_halves, select
from common.domains import LabelledDomain
from common.markdown import print_table
from common.monitored_batches import (
    REFERENCE_SIZE,
    SOUND_BATCH_SIZE,
    Batch,
    damaged_batches,
    other_domain_batches,
    repeat_subjects,
)
from common.pool import add_pool_arguments, load_or_measure, run_jobs
from common.raw_tables import TableShift, list_shifts, load_shift

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor, PairedDataModule

#: The numbers of rows for each subject in the sound batches. No monitor is told the subjects.
VISITS = (1, 5, 10)
#: The number of batches of each kind, and of each other domain.
N_BATCHES = 3
#: The fraction of the source that is kept from the model, for NannyML.
HELD_OUT_FRACTION = 0.25
OURS = "ckb monitor"

Model = AdaptiveClassifier | AdaptiveRegressor


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("python", help="the interpreter that has NannyML and Evidently")
    add_pool_arguments(parser, output="runs/monitoring_peers", seeds=[0])
    options = parser.parse_args()

    jobs = itertools.product(options.seeds, list_shifts(options.folder))
    means = run_jobs(partial(run_job, options), jobs, options.jobs).mean()
    table = means.rename(lambda name: tuple(name.split(" | ")))
    table = table.set_axis(pd.MultiIndex.from_tuples(table.index)).unstack(sort=False)
    cells = (100 * table).map("{:.1f}".format).replace("nan", "")
    print_table(["%", *cells], [[figure, *row] for figure, row in cells.iterrows()])


def run_job(options: Namespace, job: tuple[int, TableShift]) -> dict[str, float]:
    seed, shift = job
    path = options.output / f"{shift.file_stem}_{seed}.json"
    return load_or_measure(path, partial(measure, options, shift, seed))


def measure(options: Namespace, shift: TableShift, seed: int) -> dict[str, float]:
    """Return each monitor's figures on one pair of domains, by "figure | monitor"."""
    source, target = load_shift(options.folder, shift)
    rng = np.random.default_rng(seed)
    reference, unseen = random_halves(target, rng)
    is_held_out = rng.random(source.n_rows) < HELD_OUT_FRACTION
    learnt, held_out = select(source, ~is_held_out), select(source, is_held_out)

    model_class = AdaptiveClassifier if source.is_classification else AdaptiveRegressor
    categories = list(source.inputs.select_dtypes(exclude="number"))
    model = model_class(random_state=seed, categorical_columns=categories)
    model.fit(learnt.inputs, learnt.labels, X_target=reference.inputs)

    other_domains = list(other_domain_batches(options.folder, shift, N_BATCHES, rng))
    damaged = list(damaged_batches(unseen.inputs, source, n_columns=1, rng=rng))
    trials = [(reference.inputs, other_domains + damaged)]
    for visits in VISITS:
        kind = "redrawn" if visits > 1 else "copies"
        draw = partial(repeat_subjects, visits=visits, kind=kind, whole=target.inputs, rng=rng)
        figure = f"False alarms with {visits} row(s) for each subject"
        batches = [
            Batch(figure, draw(unseen.inputs, SOUND_BATCH_SIZE).drop(columns=PERSON))
            for _ in range(N_BATCHES)
        ]
        trials.append((draw(reference.inputs, REFERENCE_SIZE).drop(columns=PERSON), batches))

    request = {
        "trials": [
            {"reference": as_json(rows), "batches": [as_json(batch.rows) for batch in batches]}
            for rows, batches in trials
        ],
        "is_classification": source.is_classification,
        "labelled": {
            "NannyML": with_predictions(model, held_out),
            "NannyML, with the target's labels": with_predictions(model, reference),
        },
        "to_estimate": [
            with_predictions(model, LabelledDomain(batch.rows, np.asarray(batch.labels)))
            for batch in other_domains
        ],
    }
    answer = ask_peers(options.python, request)

    outcomes = []
    for (rows, batches), peers_findings in zip(trials, answer["findings"], strict=True):
        our_findings = find_drift(model, rows, batches)
        for batch, ours, peers in zip(batches, our_findings, peers_findings, strict=True):
            for monitor, (has_alarm, columns) in ({OURS: ours} | peers).items():
                if not batch.damaged_column:
                    outcomes.append((f"{batch.figure} | {monitor}", has_alarm))
                elif columns is not None:
                    is_named = has_alarm and batch.damaged_column in columns[:2]
                    outcomes.append((f"{batch.figure} | {monitor}", is_named))
    for batch, estimates in zip(other_domains, answer["estimates"], strict=True):
        outcomes += estimate_errors(model, batch, estimates)
    table = pd.DataFrame(outcomes, columns=["figure", "outcome"]).astype({"outcome": float})
    return table.groupby("figure", sort=False).outcome.mean().to_dict()


def find_drift(
    model: Model, reference: pd.DataFrame, batches: list[Batch]
) -> list[tuple[bool, list[str]]]:
    """Return whether we raise an alarm on each batch, and the columns that we name in order."""
    predictor = copy.deepcopy(model.predictor_)
    data = PairedDataModule(target=reference)
    predictor.attach(data)
    predictor.build_reference(data)
    # The importances go by the source too, which this data lacks.
    rebuilt, fitted = predictor.reference, model.predictor_.reference
    assert rebuilt is not None and fitted is not None
    for column, fitted_column in zip(rebuilt.columns, fitted.columns, strict=True):
        column.importance = fitted_column.importance

    diagnoses = [predictor.diagnose(batch.rows) for batch in batches]
    return [(diagnosis.shift != "none", list(diagnosis.columns)) for diagnosis in diagnoses]


def estimate_errors(
    model: Model, batch: Batch, peers_estimates: dict[str, float]
) -> list[tuple[str, float]]:
    """Return each estimate's error on a labelled batch, or nothing if we give no estimate."""
    ours = model.diagnose(batch.rows).estimates() or {}
    if isinstance(model, AdaptiveClassifier):
        accuracy = model.score(batch.rows, batch.labels)
        estimates = {OURS: ours["accuracy"]} | peers_estimates
        figure = "The estimated accuracy's error"
        return [(f"{figure} | {name}", abs(value - accuracy)) for name, value in estimates.items()]

    if "mae" not in ours:
        return []
    error = np.abs(model.predict(batch.rows) - batch.labels).mean()
    estimates = {OURS: ours["mae"]} | peers_estimates
    figure = "The estimated MAE's relative error"
    return [(f"{figure} | {name}", abs(value / error - 1)) for name, value in estimates.items()]


def with_predictions(model: Model, domain: TableDomain) -> str:
    """Return a domain's rows as JSON, with their labels and the model's outputs."""
    rows = domain.inputs.assign(y_true=1 * domain.labels, y_pred=1 * model.predict(domain.inputs))
    if isinstance(model, AdaptiveClassifier):
        rows["y_pred_proba"] = model.predict_proba(domain.inputs)[:, 1]
    return as_json(rows)


def as_json(table: pd.DataFrame) -> str:
    return table.to_json(orient="split", index=False, double_precision=15)


def ask_peers(python: str, request: dict[str, Any]) -> dict[str, Any]:
    """Have the other environment run ``common/peer_monitors.py``, and return its answer."""
    script = Path(__file__).parent / "common/peer_monitors.py"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exchange.json")
        path.write_text(json.dumps(request))
        subprocess.run([python, "-I", script, path], check=True, stdout=subprocess.DEVNULL)
        return json.loads(path.read_text())


if __name__ == "__main__":
    main()
