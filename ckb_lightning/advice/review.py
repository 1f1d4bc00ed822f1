"""Every judgement that the report of a fit contains, as data.

``assess_fit`` gives the diagnosis that the estimators have too. The review adds what takes a whole
run to know: the final scores, issues in the logged history, a comparison with an earlier model,
whether the confidence can be trusted, and what the user should do next. The package ``reports``
turns it into ``summary.json`` and sentences.

A *diagnosis* is an estimate of the accuracy with a list of issues, each of which has a code. The
*outcomes* are running sums over a model's predictions, and over any labels that score them.
*Scores* here are metrics such as the accuracy, and never logits.

The target can have two kinds of labels. The user gives ``target_labels`` for a few rows, and the
fit trains on them. The target's *own labels* are those that its file happens to hold, and only
score the model. The domain "target" holds the rows that the fit adapts to, and "test" those that it
predicts and scores. They are the same rows, unless a benchmark has a separate test set.
"""

import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ckb_lightning.advice.assessment import (
    History,
    assess_fit,
    check_constant_predictions,
    check_mixed_statistics,
    check_source_decline,
    source_weights,
)
from ckb_lightning.advice.fit_record import FitRecord
from ckb_lightning.advice.model_comparison import (
    ModelComparison,
    compare_models,
    is_first_model_better,
)
from ckb_lightning.advice.next_steps import FitStep, choose_fit_step
from ckb_lightning.core.errors import InputWarning, Issue
from ckb_lightning.core.tasks import Task
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.evaluation.costs import MIN_SCORED_ROWS
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.labelling import Diagnosis
from ckb_lightning.labelling.diagnosis import estimate_issues
from ckb_lightning.prediction.predictor import Predictor

#: The held-out source is taken to have this many rows where their number is unknown.
_ASSUMED_HELD_OUT_ROWS = 1000
#: With any of these issues, which ``docs/issues.md`` explains, the confidence is not to be trusted.
_ISSUES_THAT_VOID_CALIBRATION = {
    "ambiguous_shift",
    "estimate_missed",
    "new_class",
    "other_units",
    "swapped_columns",
}
#: On labelled rows, the mean confidence may miss the accuracy by this much, beyond sampling noise.
_CALIBRATION_TOLERANCE = 0.03


@dataclass(frozen=True)
class RowCounts:
    """How many rows played each part in a fit. The fields are keys of ``summary.json``.

    Attributes:
        target: The target rows that were predicted.
        scored: The target rows whose own labels score the model. None of them was trained on.
        labelled: The target rows that have ``target_labels``, which were trained on. A fit with
            neither those nor a source counts the rows that the model learnt in earlier fits.
        held_out: The source rows that were held out, or scored by cross-validation.
    """

    target: int = 0
    scored: int = 0
    labelled: int = 0
    held_out: int = 0


@dataclass(frozen=True)
class DataReview:
    """The part of a review that needs the fit's data. It is empty with the user's own loaders.

    Attributes:
        rows: How many rows played each part.
        overview: What was read of each domain, and what was inferred about it, as plain data.
        novel_rows: The indices of target rows that fit no class of the source. A model with an
            output for unknown rows names them itself. Otherwise a sample is searched for them.
        novel_fraction: The fraction of that sample that is novel, or 0 if none was searched.
        unknown_fraction: The fraction of the target that is predicted as unknown, or None if the
            model has no such output.
        source_weights: How much each source counted, by its name, if there are several.
    """

    rows: RowCounts = RowCounts()
    overview: dict[str, Any] = field(default_factory=dict)
    novel_rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    novel_fraction: float = 0.0
    unknown_fraction: float | None = None
    source_weights: dict[str, float] = field(default_factory=dict)


class UnadaptedQuality(NamedTuple):
    """The accuracy or the mean absolute error of the model that did not adapt.

    Attributes:
        score: The figure by the target's own labels, or None.
        estimate: The figure that is estimated without labels, or None.
    """

    score: float | None
    estimate: float | None


@dataclass(frozen=True)
class FitReview:
    """The result of ``review_fit``.

    Attributes:
        scores: The final scores by name: "val/" from the last validation, as on the held-out
            source, "test/" by the target's own labels, and "before/" for the model that did not
            adapt. "test/gain" is the improvement from "before/" to "test/", if both are there.
        diagnosis: The estimated accuracy, the shift between the domains, and every issue.
        data: What the fit's data shows.
        unadapted: How good the model that did not adapt is.
        importances: How far the predictions change when each column is shuffled, as fractions, with
            the highest first. Images, texts and wide arrays have none.
        comparison: How the model differs from the previous one, if there is one.
        is_confidence_calibrated: Whether a confidence can be read as the chance of being right.
        next_step: What the user should do next.
    """

    scores: dict[str, float]
    diagnosis: Diagnosis
    data: DataReview
    unadapted: UnadaptedQuality
    importances: dict[str, float]
    comparison: ModelComparison | None
    is_confidence_calibrated: bool
    next_step: FitStep


def review_fit(
    predictor: Predictor,
    data: DomainPair | None,
    record: FitRecord,
    outcomes: Outcomes,
    predictions: np.ndarray,
) -> FitReview:
    """Judge a finished fit.

    Given data with enough target rows, this also stores the final estimate of the accuracy in
    ``predictor.reference``, the summary of the fit's data that monitoring compares later data with.

    Args:
        predictor: The model that has just been fitted.
        data: The source and the target that it was fitted on, or None if the user's own loaders
            fed it. There are then no predictions.
        record: What the fit noted while it ran.
        outcomes: The sums over the predictions of the target.
        predictions: Those predictions, as class indices (rows,) or values (rows, outputs).

    Returns:
        All that the report says about the fit.
    """
    scores = _final_scores(record.history, outcomes, predictor.schema.task)

    if data is None:
        diagnosis = _diagnose_without_data(predictor)
        data_review = DataReview()
    else:
        diagnosis, data_review = _review_data(
            predictor, data, record, outcomes, predictions, scores
        )
    rows = data_review.rows

    decline = check_source_decline(record.history, rows.held_out or _ASSUMED_HELD_OUT_ROWS)
    issues = diagnosis.issues + decline
    if _labels_rule_out_harm(scores.get("test/gain"), rows.scored):  # They outrank an estimate.
        issues = [issue for issue in issues if issue.code != "negative_transfer"]
    diagnosis = replace(diagnosis, issues=issues)

    comparison = None
    if record.previous_model is not None and data is not None:
        # What the previous model finds odd in the target, such as a new category, is no news of
        # this one.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            comparison = compare_models(predictor, record.previous_model, data)

    # This is the adapted network's weight in a prediction. It is 0 if the fit chose not to adapt,
    # and None if the fit made no such choice.
    adapted_weight = predictor.estimates.adaptation
    is_earlier_model_better = comparison is not None and is_first_model_better(comparison) is False
    next_step = choose_fit_step(
        diagnosis,
        measured_accuracy=scores.get("test/accuracy", 0),
        scored_rows=rows.scored,
        labelled_rows=rows.labelled,
        is_unadapted_classifier=predictor.is_classifier and adapted_weight == 0,
        is_earlier_model_better=is_earlier_model_better,
    )
    score_name = predictor.schema.task.score_name  # It is "accuracy" or "mae".
    unadapted = UnadaptedQuality(
        score=scores.get(f"before/{score_name}"),
        estimate=diagnosis.expected.get(f"unadapted_{score_name}"),
    )
    return FitReview(
        scores=scores,
        diagnosis=diagnosis,
        data=data_review,
        unadapted=unadapted,
        importances=_importances(predictor),
        comparison=comparison,
        is_confidence_calibrated=_is_confidence_calibrated(predictor, diagnosis, outcomes),
        next_step=next_step,
    )


def _importances(predictor: Predictor) -> dict[str, float]:
    """Return the importance of each input column, with the highest first."""
    if predictor.reference is None or predictor.schema.kind != "vectors":
        return {}
    inputs = [column for column in predictor.reference.columns if column.role == "input"]
    inputs.sort(key=lambda column: column.importance, reverse=True)
    return {column.name: column.importance for column in inputs}


def _final_scores(history: History, outcomes: Outcomes, task: Task) -> dict[str, float]:
    """Return the last validation scores, and the target's scores with and without adapting."""
    scores = {}
    for name, points in history.items():
        if name.startswith("val/"):
            _, last_value = points[-1]
            scores[name] = last_value

    for name, value in outcomes.scores().items():
        scores[f"test/{name}"] = value

    for name, points in history.items():
        if name.startswith("before/"):
            _, first_value = points[0]  # The earliest is from before any adapting.
            scores[name] = first_value

    before = scores.get(f"before/{task.score_name}")
    after = scores.get(f"test/{task.score_name}")
    if before is not None and after is not None:
        scores["test/gain"] = task.improvement(before, after)  # It is positive if an error fell.
    return scores


def _labels_rule_out_harm(gain: float | None, scored_rows: int) -> bool:
    """Return whether the target's own labels show that adapting did not lower the accuracy.

    Enough labels settle that. Fewer do if the gain exceeds its largest standard error, 1 / √rows.
    """
    if gain is None or gain < 0:
        return False
    return scored_rows >= MIN_SCORED_ROWS or gain * math.sqrt(scored_rows) > 1


def _diagnose_without_data(predictor: Predictor) -> Diagnosis:
    """Return any estimate of the accuracy that was made in training, with the issues it implies."""
    estimate = predictor.estimates.estimate
    if estimate is None:
        return Diagnosis(estimate=None, issues=[])
    return Diagnosis(estimate, estimate_issues(estimate))


def _review_data(
    predictor: Predictor,
    data: DomainPair,
    record: FitRecord,
    outcomes: Outcomes,
    predictions: np.ndarray,
    scores: dict[str, float],
) -> tuple[Diagnosis, DataReview]:
    """Run every check that needs the fit's data."""
    assessment = assess_fit(
        predictor, data, record.training, outcomes, record.runs_extra_checks, record.unadapted_model
    )

    novel_rows = assessment.novel_rows
    unknown_fraction = None
    if predictor.schema.unknown_index is not None:  # The model has an output for unknown rows.
        novel_rows = np.flatnonzero(predictions == predictor.schema.unknown_index)
        unknown_fraction = len(novel_rows) / len(predictions)
        if data.domain("test") is not data.domain("target"):
            # The predictions are of a separate test set, so they index no row of the target.
            novel_rows = novel_rows[:0]

    data_review = DataReview(
        rows=_count_rows(predictor, data, len(predictions)),
        overview=data.overview(),
        novel_rows=novel_rows,
        novel_fraction=assessment.novel_fraction,
        unknown_fraction=unknown_fraction,
        source_weights=source_weights(predictor, data),
    )

    issues = list(assessment.diagnosis.issues)
    source_accuracy = scores.get("val/source_accuracy")
    # ``mixes_statistics`` means that batch norm stores one average over both domains.
    checks_batch_norm = record.runs_extra_checks and record.training.mixes_statistics
    if checks_batch_norm and source_accuracy is not None:
        issues += check_mixed_statistics(predictor, data, source_accuracy)
    issues += check_constant_predictions(predictor.schema, predictions)
    # The data has kept every warning that reading it gave.
    issues += [Issue(code="data_warning", message=message) for message in data.warnings]
    return replace(assessment.diagnosis, issues=issues), data_review


def _count_rows(predictor: Predictor, data: DomainPair, predicted_rows: int) -> RowCounts:
    labelled = 0
    target_labels = data.matched_target_labels(role="target")
    if target_labels is not None:
        labelled = len(target_labels.rows)
    elif data.source is None:
        labelled = len(data.trained_rows(role="target"))

    held_out = 0
    if data.source is not None:
        # A method that cross-validates holds no row out, and records how many it scored.
        held_out = len(data.split("val")) or predictor.estimates.source_rows

    scored = len(data.split("test").labelled())
    return RowCounts(target=predicted_rows, scored=scored, labelled=labelled, held_out=held_out)


def _is_confidence_calibrated(
    predictor: Predictor, diagnosis: Diagnosis, outcomes: Outcomes
) -> bool:
    """Return whether the method calibrated the confidence, and nothing since contradicts it."""
    # ``is_calibrated`` is False if the fit set no temperature, or if class weights tilt the result.
    if not predictor.is_classifier or not predictor.estimates.is_calibrated:
        return False

    codes = {issue.code for issue in diagnosis.issues}
    if codes & _ISSUES_THAT_VOID_CALIBRATION:
        return False

    # Summed over the labelled rows, the confidence is the number that should be right.
    expected_correct = outcomes.labelled_confidence
    correct = outcomes.measured_classes.correct.sum()
    # Of n rows, the number right has a standard deviation of at most sqrt(n) / 2. This allows two.
    # With no labels every term is 0, and the test passes.
    sampling_noise = outcomes.n_labelled**0.5
    tolerance = _CALIBRATION_TOLERANCE * outcomes.n_labelled + sampling_noise
    return bool(abs(expected_correct - correct) <= tolerance)
