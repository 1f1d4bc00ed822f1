"""The entry that ``monitor.json`` has for each batch of new data.

``batches`` splits the data, and compares each batch with the target that the model was adapted to.
This module turns its findings into plain data and sentences.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

from ckb_lightning.core.errors import Issue
from ckb_lightning.core.phrases import format_amount
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.costs import is_risky, score_at_fit
from ckb_lightning.evaluation.diagnoses import is_estimate_capped
from ckb_lightning.evaluation.histograms import Histogram, make_histograms
from ckb_lightning.evaluation.reference import Profile
from ckb_lightning.evaluation.score_intervals import mean_prediction_interval, score_intervals
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.monitoring.batches import MonitoredBatch
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.reports.summary import IssueEntry, issue_entries

#: Of the scores that labels give a batch, the file keeps these.
_STORED_SCORES = (
    "accuracy",
    "commonest_class_accuracy",
    "auroc",
    "recall",
    "precision",
    "mae",
    "median_mae",
)
#: A batch is recognised by the checksums of at most this many columns.
_MAX_CHECKSUMS = 32
#: A column with fewer cells that are not 0 gets no checksum.
_MIN_NONZERO_CELLS = 20
#: A batch counts as damaged if over this fraction of its rows give no prediction.
_MAX_FAILED_FRACTION = 0.1


class Origin(TypedDict):
    """Where a batch's rows are.

    Attributes:
        data: The flags that make a command read the same data, or none if it was given in memory.
        by: The column that the data was split by, or None.
        period: The length of a batch of dates, if the user gave one.
        value: The batch's name in its own call.
        days: The first and the last of its dates in days since 1970, if it was split by dates.
        is_in_time: Whether the batch has a place in time, as a month or a file has and a region
            has not.
    """

    data: dict[str, object]
    by: str | None
    period: str | None
    value: str
    days: list[float]
    is_in_time: bool


class BatchEntry(TypedDict):
    """One batch, as ``monitor.json`` has it. A batch from release 0.3.0 lacks the optional keys.

    Attributes:
        name: The batch's value or period, or the name of the data if it was not split.
        rows: How many rows it has.
        drift: Whether it clearly differs from the target that the model was adapted to.
        shift: The kind of difference: "none", "class_shares" if other shares of the classes would
            explain it, or "inputs".
        columns: The columns that moved, with those that matter most to the predictions first.
        estimate: The scores to expect, with the accuracy's interval from "low" to "high". It is
            None if there is no estimate.
        labelled: How many rows have a label that scores the model. That is one of the
            ``target_labels`` if any were given, and else one that the data's file holds.
        scores: The scores by the labels that ``labelled`` counts. It is empty if there are none.
        predicted: Each class's share of the predictions, or the mean of each predicted value.
        unusual: The names of the images, texts or signals that are most unlike the source.
        issues: What the user should know about the batch.
        verdict: The measured and the estimated scores in sentences.
        next_step: A sentence that says what to do.
        new: Whether the last call added the batch.
        damaged: The columns that seem to be damaged.
        fit_score: The accuracy or the error that the fit expected, or None.
        risky: Whether the inputs have drifted in a way that may cost accuracy.
        costly: Whether labels show that the drift has, or None if they are too few.
        capped: Whether the estimated accuracy is only a cap that the drift sets.
        histograms: Each column that moved, before and after.
        intervals: The ends of a 95% interval for the main ``scores``, and under "predicted" for the
            first output's or the positive class's entry in ``predicted``.
        origin: Where the rows are.
        checksums: One for each of the first watched columns, by which the rows are recognised.
        confidence: The mean probability of the likeliest class, which serves the same end.
        replaced: The earlier entries of the batch that this one has replaced, the oldest first.
    """

    name: str
    rows: int
    drift: bool
    shift: str | None
    columns: list[str]
    estimate: dict[str, float] | None
    labelled: int
    scores: dict[str, float]
    predicted: dict[str, float]
    unusual: list[str]
    issues: list[IssueEntry]
    verdict: list[str]
    next_step: str
    new: bool
    damaged: NotRequired[list[str]]
    fit_score: NotRequired[float | None]
    risky: NotRequired[bool]
    costly: NotRequired[bool | None]
    capped: NotRequired[bool]
    histograms: NotRequired[list[Histogram]]
    intervals: NotRequired[dict[str, list[float]]]
    origin: NotRequired[Origin]
    checksums: NotRequired[dict[str, int]]
    confidence: NotRequired[float]
    replaced: NotRequired[list["BatchEntry"]]


def issue_codes(batch: BatchEntry) -> set[str]:
    return {issue["code"] for issue in batch["issues"]}


def main_score_name(scores: Mapping[str, float]) -> str:
    """Return "mae" for a regression's measured or estimated scores, and otherwise "accuracy"."""
    return "mae" if "mae" in scores else "accuracy"


def days_of(batch: BatchEntry) -> list[float]:
    """Return the first and the last of a batch's dates, or nothing if they are not known."""
    return batch["origin"]["days"] if "origin" in batch else []


def title_of(batch: BatchEntry) -> str:
    """Return how a sentence names a batch: "week 2" for the value 2 of the column "week"."""
    if "origin" in batch and batch["origin"]["by"] and batch["origin"]["value"].isdigit():
        return f"{batch['origin']['by']} {batch['name']}"
    return batch["name"]


def make_entry(batch: MonitoredBatch, predictor: Predictor, origin: Origin) -> BatchEntry:
    """Return a batch's entry. ``next_step`` and ``costly`` are left to ``judge_history``."""
    summary = batch.summary
    outcomes = summary.outcomes
    watched = summary.watched
    diagnosis = batch.diagnosis

    scores = {name: value for name, value in outcomes.scores().items() if name in _STORED_SCORES}
    if "mae" in scores:
        scores["bias"] = float(outcomes.measured_values.biases()[0])
    intervals = score_intervals(outcomes, watched.profile)
    if outcomes.rows:
        output = predictor.positive_index or 0
        intervals["predicted"] = mean_prediction_interval(outcomes, watched.profile, output)
    # ``predicted`` counts the rows of each class, or sums each of a regression's values.
    mean_predictions = outcomes.predicted / max(outcomes.rows, 1)

    moved = list(diagnosis.columns)
    histograms = []
    if outcomes.rows >= MIN_TARGET_ROWS:  # The shares of fewer rows would give their cells away.
        histograms = make_histograms(
            moved, watched.columns, watched.old, watched.profile, predictor.schema
        )
    fit_score = score_at_fit(outcomes, summary.reference)
    is_capped = is_estimate_capped(diagnosis.estimate, outcomes, batch.drift)
    return BatchEntry(
        name=batch.name,
        rows=summary.rows,
        drift=diagnosis.shift != "none",
        shift=diagnosis.shift,
        columns=moved,
        estimate=diagnosis.estimates(),
        labelled=outcomes.n_labelled,
        scores=scores,
        predicted=dict(zip(predictor.classes, mean_predictions.tolist(), strict=True)),
        unusual=[card["item"] for card in batch.unusual_rows],
        issues=issue_entries(_failure_issues(batch) + diagnosis.issues),
        verdict=_describe_scores(batch, scores, is_capped, predictor),
        next_step="",
        new=True,
        damaged=batch.drift.damaged_columns,
        fit_score=fit_score,
        risky=is_risky(batch.drift, diagnosis, fit_score, outcomes.task),
        costly=None,
        capped=is_capped,
        histograms=histograms,
        intervals=intervals,
        origin=origin,
        checksums=_checksums(watched.columns, watched.profile),
        confidence=outcomes.mean_confidence,
    )


def _failure_issues(batch: MonitoredBatch) -> list[Issue]:
    """Return an issue if many of a batch's rows gave no prediction."""
    n_rows = batch.summary.rows
    n_failed = n_rows - batch.summary.outcomes.rows
    if n_failed <= _MAX_FAILED_FRACTION * n_rows:
        return []
    message = f"{n_failed:,} of {n_rows:,} rows gave no prediction. 'ckb predict' names them."
    return [Issue("failed_rows", message)]


def _describe_scores(
    batch: MonitoredBatch, scores: dict[str, float], is_capped: bool, predictor: Predictor
) -> list[str]:
    """Say what the labels show of a batch, and then what the model expects there."""
    rare_class = predictor.rare_class  # The name of the class to find if it is rare, or None.
    lines = messages.describe_measured_scores(scores, batch.summary.outcomes.n_labelled, rare_class)
    if "bias" in scores:
        direction = "high" if scores["bias"] > 0 else "low"
        lines.append(
            f"On average, the predictions of {predictor.classes[0]} are "
            f"{format_amount(abs(scores['bias']))} too {direction}."
        )

    if batch.drift.damaged_columns:
        return [*lines, "While columns look damaged, no estimate can be relied on."]
    estimate = batch.diagnosis.estimate
    if estimate and is_capped:
        return [
            *lines,
            "The inputs have moved too far for an estimate. The accuracy may be anywhere from "
            f"{estimate.low:.0%} to {estimate.high:.0%}.",
        ]
    estimated = messages.describe_estimated_scores(
        batch.diagnosis, rare_class, follows_measured_scores=bool(scores)
    )
    if not estimated and batch.summary.reference.error is not None:
        estimated = ["The inputs have moved too far for an estimate of the error."]
    return lines + estimated


def _checksums(columns: Sequence[Column], profile: Profile) -> dict[str, int]:
    """Return a checksum of the first columns by their names, whatever the order of the rows.

    A column that is constant or has few cells gets none, as other rows could match it. That also
    keeps anyone from finding a few cells by trying.
    """
    moments = profile.value_moments
    _, deviations = moments.mean_and_std()
    is_telling = (deviations > 0) & (profile.log_moments.counts >= _MIN_NONZERO_CELLS)

    checksums = {}
    for index, column in enumerate(columns[:_MAX_CHECKSUMS]):
        if is_telling[index] and column.role != "prediction":
            text = f"{moments.sums_of_squares[index]:.5g}"  # These digits are alike on any device.
            checksums[column.name] = zlib.crc32(text.encode())
    return checksums
