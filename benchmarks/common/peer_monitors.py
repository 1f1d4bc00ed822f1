"""NannyML and Evidently at their defaults, for ``monitoring_peers.py``.

This runs in an environment of their own. It reads a request from a JSON file, and replaces it with
the answer. A *finding* is whether a monitor raises an alarm, with the columns that it names in
order, or None if it names none.
"""

import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

# Both libraries would otherwise report their use to their makers.
os.environ.update(NML_DISABLE_USAGE_LOGGING="1", EVIDENTLY_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

import nannyml
from evidently import Report
from evidently.presets import DataDriftPreset

#: NannyML sets its thresholds from chunks of the reference, of which it needs at least this many.
MIN_CHUNKS = 3
#: Evidently calls a data set drifted if this share of its columns has.
DRIFT_SHARE = 0.5

Finding = tuple[bool, list[str] | None]


def main() -> None:
    warnings.simplefilter("ignore")
    path = Path(sys.argv[1])
    request = json.loads(path.read_text())

    findings = []
    for trial in request["trials"]:
        reference = read(trial["reference"])
        batches = [read(batch).astype(_float_columns(reference)) for batch in trial["batches"]]
        by_nannyml = nannyml_findings(reference, batches)
        by_evidently = [evidently_findings(reference, batch) for batch in batches]
        findings.append([a | b for a, b in zip(by_nannyml, by_evidently, strict=True)])

    batches = [read(batch) for batch in request["to_estimate"]]
    estimates = pd.DataFrame(
        {
            name: nannyml_estimates(read(labelled), batches, request["is_classification"])
            for name, labelled in request["labelled"].items()
        }
    )
    path.write_text(json.dumps({"findings": findings, "estimates": estimates.to_dict("records")}))


def read(text: str) -> pd.DataFrame:
    table = pd.DataFrame(**json.loads(text))
    return table.astype(_float_columns(table))


def _float_columns(table: pd.DataFrame) -> dict[str, type]:
    """Return the type float for each column of numbers, and for each that is wholly blank."""
    blank = table.columns[table.isna().all()]
    return dict.fromkeys([*table.select_dtypes("number"), *blank], float)


def nannyml_findings(
    reference: pd.DataFrame, batches: list[pd.DataFrame]
) -> list[dict[str, Finding]]:
    """Return the univariate calculator's finding on each batch, which is one chunk."""
    names = list(reference.dropna(axis=1, how="all"))
    chunk_size = min(max(map(len, batches)), len(reference) // MIN_CHUNKS)
    calculator = nannyml.UnivariateDriftCalculator(column_names=names, chunk_size=chunk_size)
    calculator.fit(reference)
    calculator.chunker = nannyml.CountBasedChunker(1)

    findings: list[dict[str, Finding]] = []
    for batch in batches:
        last_chunk = calculator.calculate(batch).to_df().iloc[-1]
        results = {name: last_chunk[name]["jensen_shannon"] for name in names}
        distances = {name: r["value"] for name, r in results.items() if r["alert"]}
        columns = sorted(distances, key=distances.__getitem__, reverse=True)
        findings.append({"NannyML": (bool(columns), columns)})
    return findings


def evidently_findings(reference: pd.DataFrame, batch: pd.DataFrame) -> dict[str, Finding]:
    """Return the drift preset's verdict on the data set, and that on any of its columns.

    Evidently refuses a blank column, which counts as naming it.
    """
    reference = reference.dropna(axis=1, how="all")
    blank = [name for name in reference if batch[name].isna().all()]
    names = reference.columns.drop(blank)
    snapshot = Report([DataDriftPreset()]).run(batch[names], reference[names])

    strengths: dict[str, float] = dict.fromkeys(blank, float("inf"))
    for metric in snapshot.dict()["metrics"]:
        config: dict[str, Any] = metric["config"]
        if "column" in config:
            is_p_value = "p_value" in config["method"]
            strength = metric["value"] / config["threshold"]
            if is_p_value:
                strength = 1 / max(strength, 1e-300)
            if strength >= 1:
                strengths[config["column"]] = strength

    columns = sorted(strengths, key=strengths.__getitem__, reverse=True)
    return {
        "Evidently, the data set": (len(columns) >= DRIFT_SHARE * reference.shape[1], None),
        "Evidently, any column": (bool(columns), columns),
    }


def nannyml_estimates(
    labelled: pd.DataFrame, batches: list[pd.DataFrame], is_classification: bool
) -> list[float]:
    """Return CBPE's estimate of each batch's accuracy, or DLE's of its mean absolute error."""
    outputs = {"y_pred": "y_pred", "y_true": "y_true", "chunk_number": MIN_CHUNKS}
    if is_classification:
        metric = "accuracy"
        estimator = nannyml.CBPE(
            [metric], y_pred_proba="y_pred_proba", problem_type="classification_binary", **outputs
        )
    else:
        metric = "mae"
        features = list(labelled.drop(columns=["y_pred", "y_true"]))
        estimator = nannyml.DLE(features, metrics=[metric], **outputs)
    estimator.fit(labelled)
    estimator.chunker = nannyml.CountBasedChunker(1)

    return [
        float(estimator.estimate(batch.drop(columns="y_true")).to_df()[metric, "value"].iloc[-1])
        for batch in batches
    ]


if __name__ == "__main__":
    main()
