"""The content of a fit's ``summary.json``, which the console and the page also show.

``advice.review`` judges the fit. This module lays that review out as plain data, and adds its
sentences and the commands to run next. *Scores* here are metrics such as the accuracy.

The target can have two kinds of labels. The user gives ``target_labels`` for a few rows, and the
fit trains on them. The target's *own labels* are those that its file happens to hold, and only
score the model.
"""

import shlex
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

from ckb_lightning.advice.assessment import Training
from ckb_lightning.advice.model_comparison import ModelComparison
from ckb_lightning.advice.next_steps import FitStep
from ckb_lightning.advice.review import DataReview, FitReview
from ckb_lightning.core.defaults import DEFAULT_SUGGESTED_ROWS
from ckb_lightning.core.errors import Issue
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.reports.findings import Findings
from ckb_lightning.reports.verdict import make_verdict

#: The version of the format of ``summary.json``.
SUMMARY_VERSION = 1

#: The summary names at most this many of the rows that fit no class.
_MAX_NOVEL_ITEMS = 200
#: How many rows the command 'ckb suggest' should list, for each next step that needs labels. The
#: sentences in ``messages.FIT_STEP_SENTENCES`` quote the first two counts.
_ROWS_TO_LABEL = {
    FitStep.SETTLE_AMBIGUITY: 10,
    FitStep.FIT_ON_SUGGESTED_ROWS: DEFAULT_SUGGESTED_ROWS,
    FitStep.FIT_ON_RANDOM_SAMPLE: 100,
    FitStep.TEST_ON_RANDOM_SAMPLE: 100,
}


class IssueEntry(TypedDict):
    """Something that the user should know. ``docs/issues.md`` explains each ``code``."""

    code: str
    message: str


class NovelRowsEntry(TypedDict):
    """The ``share`` of the target that fits no class of the source, and some such ``items``."""

    share: float
    items: list[str]


class ShiftEntry(TypedDict):
    """How the target differs from the source.

    Attributes:
        kind: "none", "class_shares" if other shares of the classes would explain it, or "inputs".
        columns: How far each column moved, with those that matter most to the predictions first.
    """

    kind: str
    columns: dict[str, float]


class Summary(TypedDict, total=False):
    """The keys of ``summary.json``, in the file's order. A key that does not apply is left out.

    Attributes:
        format_version: The version of this format.
        method: The name of the shipped method that has the fit's kinds of loss terms, or else
            the terms' own names.
        steps: The number of training steps.
        scores: The final scores: "val/" from the last validation, as on the held-out source,
            "test/" by the target's own labels, and "before/" for the model that did not adapt.
        rows: How many rows the "target" has, how many of them were "scored" by their own labels or
            "labelled" by ``target_labels``, and how many of the source were "held_out".
        data: What was read of each domain, and what was inferred about it.
        strange: The target rows that fit no class of the source, if they form a group.
        unknown: The fraction of the target that is predicted as unknown, if the model can do so.
        sources: How much each source counted, if there are several.
        previous: How the model differs from the one that it started from.
        adaptation: The adapted network's weight in each prediction, from 0 to 1. Models that learnt
            the source alone have the rest. It is left out if the default method did not run, or had
            too few rows to adapt to.
        embedding_precision: The number format in which a frozen backbone ran.
        positive_class: The class that the user wants to find.
        threshold: The probability from which the positive class is predicted. With None, the
            likeliest class is.
        estimate: A classifier's estimated scores, with the accuracy's "low" and "high" ends, or
            None if there is no estimate.
        confidence_is_calibrated: Whether a confidence can be read as the chance of being right.
        estimated_mae: A regression's estimated mean absolute error, or None if there is none.
        estimated_median_mae: That of always predicting the source's median, or None.
        changed: The fraction of the predictions that adapting changed.
        estimated_gain: How much accuracy adapting is estimated to have gained.
        unadapted: The accuracy or the error of the model that did not adapt: its "score" by the
            target's own labels, and its "estimate". Either is None if there is none.
        importances: How far the predictions change when each column is shuffled, as fractions.
        shift: How the target differs from the source.
        issues: What the fit noticed.
        verdict: The results in sentences.
        next_step: A sentence that says what to do next.
        commands: Shell commands for the next step.
    """

    format_version: int
    method: str
    steps: int
    scores: dict[str, float]
    rows: dict[str, int]
    data: dict[str, Any]
    strange: NovelRowsEntry
    unknown: float
    sources: dict[str, float]
    previous: ModelComparison
    adaptation: float
    embedding_precision: str
    positive_class: str
    threshold: float | None
    estimate: dict[str, float] | None
    confidence_is_calibrated: bool
    estimated_mae: float | None
    estimated_median_mae: float | None
    changed: float
    estimated_gain: float
    unadapted: dict[str, float | None]
    importances: dict[str, float]
    shift: ShiftEntry
    issues: list[IssueEntry]
    verdict: list[str]
    next_step: str
    commands: dict[str, str]


def make_summary(
    predictor: Predictor,
    data: DomainPair | None,
    review: FitReview,
    findings: Findings,
    folder: Path,
) -> Summary:
    """Return the content of a fit's ``summary.json``.

    Args:
        predictor: The fitted model.
        data: The source and the target that it was fitted on, or None for the user's own loaders.
        review: The judgement of the fit.
        findings: How the model was trained, and what it predicted.
        folder: The fit's folder, whose files the commands name.
    """
    summary = Summary(
        format_version=SUMMARY_VERSION,
        method=findings.record.training.method,
        steps=findings.record.training.steps,
        scores=review.scores,
    )
    if data is not None:
        summary |= _data_entries(review.data, data)
    if review.comparison is not None:
        summary["previous"] = review.comparison
    summary |= _model_entries(predictor)
    summary |= _diagnosis_entries(predictor, review)
    estimate = review.diagnosis.estimate
    if estimate is not None and _has_unadapted_model(findings.record.training):
        summary["changed"] = estimate.changed
        summary["estimated_gain"] = estimate.gain

    summary["verdict"] = make_verdict(predictor, review, findings)
    summary["next_step"] = messages.FIT_STEP_SENTENCES[review.next_step]
    summary["commands"] = _next_commands(review, folder)
    return summary


def _has_unadapted_model(training: Training) -> bool:
    """Return whether a fit has a model that did not adapt, to measure its changes against.

    Where a backbone learns the source, that model would take a second training.
    """
    return training.has_fixed_embeddings or not training.has_source


def issue_entries(issues: Iterable[Issue]) -> list[IssueEntry]:
    """Return issues as the plain data that a JSON file holds."""
    return [IssueEntry(code=issue.code, message=issue.message) for issue in issues]


def _data_entries(review: DataReview, data: DomainPair) -> Summary:
    entries = Summary(rows=asdict(review.rows), data=review.overview)

    if review.novel_fraction:  # It is 0 unless a group of rows fits no class of the source.
        target = data.domain("target")
        named_rows = review.novel_rows[:_MAX_NOVEL_ITEMS].tolist()
        items = [target.item_name(row) for row in named_rows]
        entries["strange"] = NovelRowsEntry(share=review.novel_fraction, items=items)
    if review.unknown_fraction is not None:
        entries["unknown"] = review.unknown_fraction
    if review.source_weights:
        entries["sources"] = review.source_weights
    return entries


def _model_entries(predictor: Predictor) -> Summary:
    entries = Summary()
    if predictor.estimates.adaptation is not None:
        entries["adaptation"] = predictor.estimates.adaptation
    if predictor.network.takes_embeddings:  # A frozen backbone embedded the rows beforehand.
        entries["embedding_precision"] = FrozenBackbone(predictor.network).precision
    if predictor.positive_index is not None:
        entries["positive_class"] = predictor.classes[predictor.positive_index]
        entries["threshold"] = predictor.decision.threshold
    return entries


def _diagnosis_entries(predictor: Predictor, review: FitReview) -> Summary:
    diagnosis = review.diagnosis
    entries = Summary()
    if predictor.is_classifier:
        entries["estimate"] = diagnosis.estimates()  # All the estimated scores by name, or None.
        entries["confidence_is_calibrated"] = review.is_confidence_calibrated
    else:
        entries["estimated_mae"] = diagnosis.expected.get("mae")
        entries["estimated_median_mae"] = diagnosis.expected.get("median_mae")

    entries["unadapted"] = review.unadapted._asdict()
    if review.importances:
        entries["importances"] = review.importances
    if diagnosis.shift is not None:  # It is None if the domains could not be compared.
        entries["shift"] = ShiftEntry(kind=diagnosis.shift, columns=diagnosis.columns)
    entries["issues"] = issue_entries(diagnosis.issues)
    return entries


def _next_commands(review: FitReview, folder: Path) -> dict[str, str]:
    """Return the shell commands that can follow a fit.

    "unadapted" fits the model that does not adapt.
    "fit" and "test" lack their last argument, which is a file of labels. If the next step needs
    labels, "suggest" writes such a file and "then" uses it. There are no commands if the folder has
    no ``config.yaml``, as under the user's own Trainer.
    """
    if not (folder / "config.yaml").is_file():
        return {}

    config = shlex.quote(str(folder / "config.yaml"))
    checkpoint = shlex.quote(str(folder / "last.ckpt"))
    labels = shlex.quote(str(folder / "labels.csv"))
    commands = {
        "fit": f"ckb fit --config {config} --data.target_labels",
        "test": f"ckb test --ckpt_path {checkpoint} --data.target_labels",
        "unadapted": f"ckb fit --config {config} --adapt false",
    }

    step = review.next_step
    unlabelled_rows = review.data.rows.target - review.data.rows.labelled
    count = min(_ROWS_TO_LABEL.get(step, 0), unlabelled_rows)
    if not count:
        return commands

    flags = f"--count {count}"
    if step.needs_random_sample:
        flags += " --random true"
    commands["suggest"] = f"ckb suggest --ckpt_path {checkpoint} {flags} --output {labels}"

    if step is FitStep.TEST_ON_RANDOM_SAMPLE:
        commands["then"] = f"{commands['test']} {labels}"
    else:
        commands["then"] = f"{commands['fit']} {labels}"
    return commands
