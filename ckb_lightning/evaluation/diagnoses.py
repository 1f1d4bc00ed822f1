"""Turning a model's predictions and its checkpoint's ``Reference`` into a ``Diagnosis``.

A diagnosis tells the user what accuracy to expect, what has moved, and which issues need a look.
There are two kinds. That of a fit compares its *target*, the data to predict, with its labelled
*source*. That of a later batch compares the batch with the fit's target.

``Outcomes`` are the sums over the predictions. The ``Reference`` is the summary of the fit's data,
with an ``Estimate`` of its accuracy that was made without labels. A column is *damaged* if it seems
to have a grave fault, such as other units. *Labels* here are true ones that the model was not
trained on. Fewer than ``MIN_TARGET_ROWS`` rows are too few to conclude much from. *Scores* here are
measures of quality, such as recall, and not logits.
"""

import math
from dataclasses import replace

import numpy as np

from ckb_lightning.core.errors import Issue
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import Task
from ckb_lightning.evaluation.column_tally import FIT_TARGET
from ckb_lightning.evaluation.drift import Drift, drift_from_source
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Profile, Reference
from ckb_lightning.labelling import Diagnosis, Estimate
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS, estimate_issues
from ckb_lightning.labelling.estimate import interval_half_width

#: Once a column's distribution has moved this far, on a scale from 0 to 1, the accuracy's interval
#: is as wide as for a wholly different domain.
_FULL_DRIFT = 0.3
#: A regression's true error probably lies within this factor of its estimate, to either side.
_ERROR_FACTOR = 2
#: In a batch that has fully drifted, the factor is greater by this much.
_ERROR_FACTOR_FOR_DRIFT = 1
#: Predictions count as collapsed only if one class has at least this fraction of them.
_COLLAPSE_FRACTION = 0.9
#: In a collapse, the class's mean probability also exceeds its share of the source by this much.
_COLLAPSE_GROWTH = 0.25


def diagnose_fit(outcomes: Outcomes, reference: Reference, schema: Schema) -> Diagnosis:
    """Diagnose a fit's own target, against its source.

    Args:
        outcomes: The sums over the predictions for the target, and over any labels.
        reference: The summary of the fit's data.
        schema: The model's description of its classes, with their counts in the source.
    """
    drift = drift_from_source(reference)  # It is None if the reference lacks either domain.
    # These are the rows that the estimate was made for, so their confidence has not changed.
    estimate = adjusted_estimate(outcomes, reference, confidence_gain=0.0)

    issues = []
    if estimate is not None:
        # These warn that the model does little more than guess, or that the shift is ambiguous.
        issues = estimate_issues(estimate)
    # A *collapse* is one class taking nearly all predictions. The issues above say more than that.
    if not issues:
        issues = _collapse_issues(outcomes, schema)

    is_damaged = drift is not None and drift.is_damaged
    expected = _expected_class_scores(outcomes, reference, estimate, is_damaged)
    if reference.error is not None and not is_damaged:  # Only a regression has an expected error.
        expected = _expected_errors(outcomes, reference.error, outcomes.rows, drift_strength=0)
    return _assemble_diagnosis(outcomes, estimate, expected, drift, issues)


def diagnose_batch(
    outcomes: Outcomes, profile: Profile, reference: Reference, drift: Drift
) -> Diagnosis:
    """Diagnose a batch of new rows, against the fit's target.

    Args:
        outcomes: The sums over the predictions for the batch, and over any labels.
        profile: The distribution of each of the reference's columns in the batch.
        reference: The summary of the fit's data.
        drift: How the batch differs from the fit's target.
    """
    n_independent_rows = float(profile.independent_rows()[-1])  # The last column is the prediction.
    estimate = _batch_estimate(outcomes, reference, drift, n_independent_rows)
    expected = _expected_class_scores(outcomes, reference, estimate, bool(drift.damaged_columns))
    error = _batch_error(outcomes, profile, reference, drift)
    if error is not None:
        expected = _expected_errors(outcomes, error, n_independent_rows, _drift_strength(drift))

    issues = []
    if estimate is not None:
        for doubt in estimate_issues(estimate):  # These are about the fit, and not the batch.
            issues.append(replace(doubt, message=f"The fit found this: {doubt.message}"))
    if outcomes.rows < MIN_TARGET_ROWS and drift.kind == "none":
        message = f"{outcomes.rows} row(s) are too few to show drift. Use larger batches."
        issues.append(Issue(code="small_batch", message=message))

    diagnosis = _assemble_diagnosis(outcomes, estimate, expected, drift, issues)
    if drift.kind != "none":
        (message,) = describe_drift(diagnosis, FIT_TARGET, outcomes.task)
        diagnosis.issues.insert(0, Issue(code="drift", message=message))
    return diagnosis


def describe_drift(diagnosis: Diagnosis, old_name: str, task: Task) -> list[str]:
    """Describe the drift in a diagnosis, for the user.

    Args:
        diagnosis: The diagnosis of a fit or of a batch. Its ``shift`` is the kind of drift: "none",
            "class_shares" or "inputs", or None if there was nothing to compare.
        old_name: What the rows were compared with, such as "the source".
        task: Whether the model predicts classes or values.

    Returns:
        One line of text, or none if no comparison was made.
    """
    if diagnosis.shift is None:
        return []
    if diagnosis.shift == "none":
        return [f"No clear difference from {old_name} was found."]

    if diagnosis.shift == "class_shares":
        finding = "a change in the classes' shares is enough to explain the difference"
    elif task.is_classification:
        finding = "the inputs have moved, by more than other class shares would explain"
    else:
        finding = "the inputs have moved"
    line = f"Compared with {old_name}, {finding}."
    if diagnosis.columns:
        names = short_list(f"'{name}'" for name in diagnosis.columns)
        line += f" The columns that moved, with those that matter most first: {names}."
    return [line]


def _batch_error(
    outcomes: Outcomes, profile: Profile, reference: Reference, drift: Drift
) -> float | None:
    """Return the mean absolute error to expect of a regression's batch, if it can be told.

    It is the mean of the errors that held-out rows had at the batch's predictions. That says
    nothing of inputs which are damaged, or are far from those that the model has met.
    """
    if reference.error is None or not outcomes.rows:
        return None
    if drift.damaged_columns or drift.is_novel:
        return None
    if not outcomes.error_profiles:  # The fit has one figure, which holds for rows like its own.
        return reference.error if drift.kind == "none" else None

    error = outcomes.expected_error_sum / outcomes.rows
    if drift.kind != "none":
        # The profiles allow for the target's shift, which rows like the source's do not have.
        from_source = drift_from_source(reference, profile)
        if from_source is not None and from_source.kind == "none":
            return error / reference.error_growth
    return error


def _batch_estimate(
    outcomes: Outcomes, reference: Reference, drift: Drift, n_independent_rows: float
) -> Estimate | None:
    """Return the accuracy to expect on a new batch, given its confidence and its drift."""
    # The reference holds the mean confidence over the fit's target.
    confidence_gain = outcomes.mean_confidence - reference.confidence
    if drift.issues:  # A faulty column can make a model surer, so only a loss of confidence counts.
        confidence_gain = min(confidence_gain, 0)
    estimate = adjusted_estimate(outcomes, reference, confidence_gain)
    if estimate is None:
        return None

    # The interval widens for a small batch, and for one that is far from the fit's target, but it
    # never narrows.
    margin = interval_half_width(estimate.accuracy, n_independent_rows, _drift_strength(drift))
    low = max(estimate.accuracy - margin, 0)
    high = min(estimate.accuracy + margin, 1)
    estimate = replace(estimate, low=min(low, estimate.low), high=max(high, estimate.high))

    return estimate.allowing_for(_doubtful_fraction(outcomes, drift))


def _drift_strength(drift: Drift) -> float:
    """Return how far a batch counts as another domain, from 0 to 1, by its most moved column."""
    return min(drift.max_shift / _FULL_DRIFT, 1)


def _doubtful_fraction(outcomes: Outcomes, drift: Drift) -> float:
    """Return the fraction of a classifier's predictions that damaged or novel inputs may spoil."""
    n_classes = len(outcomes.predicted)  # It holds a count of predictions for each class.
    return max(drift.corrupted_fraction(n_classes), drift.novelty)


def is_estimate_capped(estimate: Estimate | None, outcomes: Outcomes, drift: Drift) -> bool:
    """Return whether a batch's estimated accuracy is only the cap that its drift sets."""
    doubtful_fraction = _doubtful_fraction(outcomes, drift)
    if estimate is None or not doubtful_fraction:
        return False
    perfect = replace(estimate, accuracy=1.0)
    return estimate.accuracy == perfect.allowing_for(doubtful_fraction).accuracy


def adjusted_estimate(
    outcomes: Outcomes, reference: Reference, confidence_gain: float
) -> Estimate | None:
    """Return the fit's estimate, raised by ``confidence_gain`` (Guillory et al., 2021).

    The gain is the rows' mean confidence less that of the fit's target, and may be negative.

    Class weights or a threshold can pick a class other than the likeliest. That gives up some
    accuracy, which is taken off. The result is None if there is no estimate, or no row.
    """
    estimate = reference.estimate
    if estimate is None or not outcomes.rows:
        return None
    # ``expected_correct`` sums the predicted classes' probabilities, and ``confidence`` sums those
    # of the likeliest classes.
    expected_correct = outcomes.expected.correct.sum()
    accuracy_given_up = (outcomes.confidence - expected_correct) / outcomes.rows

    def adjusted(accuracy: float) -> float:
        return float(np.clip(accuracy + confidence_gain - accuracy_given_up, 0, 1))

    return replace(
        estimate,
        accuracy=adjusted(estimate.accuracy),
        low=adjusted(estimate.low),
        high=adjusted(estimate.high),
    )


def _assemble_diagnosis(
    outcomes: Outcomes,
    estimate: Estimate | None,
    expected: dict[str, float],
    drift: Drift | None,
    issues: list[Issue],
) -> Diagnosis:
    """Return the diagnosis, with an issue if labels contradict the scores to expect.

    ``drift`` is None for a fit that lacks a profile of its source or of its target.
    """
    measured = outcomes.scores()  # It is empty with no labels.
    accuracy_issues = _missed_accuracy_issues(outcomes, measured.get("accuracy"), estimate)
    error_issues = _missed_error_issues(outcomes, measured.get("mae"), expected)
    issues = error_issues + accuracy_issues + issues  # Any faults in columns go before these.
    if drift is None:
        return Diagnosis(estimate, issues, expected=expected)
    return Diagnosis(
        estimate, drift.issues + issues, shift=drift.kind, columns=drift.columns, expected=expected
    )


def _expected_errors(
    outcomes: Outcomes, error: float, n_rows: float, drift_strength: float
) -> dict[str, float]:
    """Return a regression's expected error with its range, and that of the source's median."""
    own_factor = _ERROR_FACTOR + drift_strength * _ERROR_FACTOR_FOR_DRIFT
    # An absolute error deviates by about its own mean, so 2 / √n is two relative standard errors.
    factor = math.exp(math.hypot(math.log(own_factor), 2 / math.sqrt(max(n_rows, 1))))
    errors = {"mae": error, "mae_low": error / factor, "mae_high": error * factor}
    distance_from_median = outcomes.expected_values.scores().get("median_mae")
    if distance_from_median is not None:
        # A true value lies from the median by its prediction's distance, and by that one's error.
        errors["median_mae"] = math.hypot(distance_from_median, error)
    return errors


def _expected_class_scores(
    outcomes: Outcomes, reference: Reference, estimate: Estimate | None, is_damaged: bool
) -> dict[str, float]:
    """Return the scores that the probabilities foretell, or just a baseline if they may mislead.

    The baseline is the accuracy of always predicting the commonest class. An estimate is
    ``disputed`` if some predictions depend on a guess at how the target has moved.
    """
    if estimate is None:
        return {}
    scores = outcomes.expected_scores()
    is_unreliable = is_damaged or estimate.disputed or outcomes.rows < MIN_TARGET_ROWS
    if reference.calibrated and not is_unreliable:
        return scores
    return {name: score for name, score in scores.items() if name == "commonest_class_accuracy"}


def _missed_accuracy_issues(
    outcomes: Outcomes, accuracy: float | None, estimate: Estimate | None
) -> list[Issue]:
    """Return an issue if the accuracy that labels show lies outside the estimate's interval."""
    if estimate is None or accuracy is None:
        return []
    # By luck alone, the labelled rows may differ this much from all rows. It is two standard errors
    # of a sample without replacement, at an accuracy of a half, where 2 √(0.5 · 0.5) is 1.
    sampling_error = max(1 / outcomes.n_labelled - 1 / outcomes.rows, 0) ** 0.5
    if estimate.low - sampling_error <= accuracy <= estimate.high + sampling_error:
        return []
    message = (
        f"The labels show an accuracy of {accuracy:.1%}, and the estimate was "
        f"{estimate.accuracy:.0%}. Go by the labels, and do not rely on the confidence."
    )
    return [Issue(code="estimate_missed", message=message)]


def _missed_error_issues(
    outcomes: Outcomes, error: float | None, expected: dict[str, float]
) -> list[Issue]:
    """Return an issue if enough labels show a regression's error to be far above the estimate."""
    if error is None or "mae" not in expected:
        return []
    if error <= expected["mae_high"] or outcomes.n_labelled < MIN_TARGET_ROWS:
        return []
    message = (
        f"The labels show an error {error / expected['mae']:.1f} times the estimate. "
        "Go by the labels, and do not rely on the intervals."
    )
    return [Issue(code="estimate_missed", message=message)]


def _collapse_issues(outcomes: Outcomes, schema: Schema) -> list[Issue]:
    """Return an issue if nearly the whole target is predicted as one class of the source."""
    # ``counts`` has the source's rows in each class, and is empty in regression.
    if outcomes.rows < MIN_TARGET_ROWS or not sum(schema.counts):
        return []
    mean_probabilities = outcomes.mean_probabilities()
    top_class = int(mean_probabilities.argmax())
    source_share = schema.counts[top_class] / sum(schema.counts)
    n_predicted = outcomes.predicted[top_class]

    is_source_class = top_class not in schema.non_source_outputs  # Not "unknown", or added later.
    is_dominant = n_predicted >= _COLLAPSE_FRACTION * outcomes.rows
    # The probabilities must have moved too, as a rare class may never be the likeliest.
    has_grown = mean_probabilities[top_class] > source_share + _COLLAPSE_GROWTH
    if not (is_source_class and is_dominant and has_grown):
        return []
    message = (
        f"{n_predicted / outcomes.rows:.0%} of the target is predicted as "
        f"'{schema.outputs[top_class]}', which is {source_share:.0%} of the source. Either "
        "that is true, or the model has failed. A few labels will show which."
    )
    return [Issue(code="one_class", message=message)]
