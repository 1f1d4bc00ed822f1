"""Predictions and a checkpoint's ``Reference`` become a ``Diagnosis``."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ckb_lightning.core.errors import Issue, listing
from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation.drift import DAMAGED, Drift, compare, since_source
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Profile, Reference
from ckb_lightning.labelling import Diagnosis, Estimate
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS, doubts, half_width

#: Drift of this size counts as another domain, in the width of the interval.
_FULL_DRIFT = 0.3


def diagnose_fit(outcomes: Outcomes, reference: Reference, schema: Schema) -> Diagnosis:
    """Of the fit's own target, against its source."""
    drift, estimate = since_source(reference), _estimate(outcomes, reference, 0.0)
    issues = (estimate and doubts(estimate)) or _collapse(outcomes, schema)
    return _diagnosis(outcomes, reference, estimate, drift, issues)


def diagnose_batch(
    outcomes: Outcomes, profile: Profile, reference: Reference, skip: Collection[int] = ()
) -> Diagnosis:
    """Of new rows, against the fit's target. ``skip`` is as for ``compare``."""
    assert reference.target is not None
    drift = compare(reference.columns, reference.target, profile, "the fit's target", skip)
    gained = outcomes.confidence / max(outcomes.rows, 1) - reference.confidence
    gained = min(gained, 0) if drift.damage > DAMAGED else gained  # Damage can make it surer.
    estimate, issues = _estimate(outcomes, reference, gained), []
    if estimate is not None:
        apart = min(drift.size / _FULL_DRIFT, 1)
        reach = half_width(estimate.accuracy, outcomes.rows, apart)
        low, high = max(estimate.accuracy - reach, 0), min(estimate.accuracy + reach, 1)
        estimate = replace(estimate, low=min(low, estimate.low), high=max(high, estimate.high))
        estimate = estimate.doubted(
            max(drift.corrupted_fraction(len(outcomes.predicted)), drift.exposure)
        )
        issues += [replace(x, message=f"The fit found this: {x.message}") for x in doubts(estimate)]
    if outcomes.rows < FEWEST_ROWS and drift.kind == "none":
        message = f"{outcomes.rows} row(s) are too few to show drift. Use larger batches."
        issues.append(Issue("small_batch", message))
    found = _diagnosis(outcomes, reference, estimate, drift, issues)
    if drift.kind != "none":
        (message,) = what_moved(found, "the fit's target", reference.columns[-1].categories > 0)
        found.issues.insert(0, Issue("drift", message))
    return found


def what_moved(found: Diagnosis, then: str, classes: bool) -> list[str]:
    """``then`` names what the rows were compared with."""
    if found.shift is None:
        return []
    if found.shift == "none":
        return [f"No clear difference from {then} was found."]
    what = "the inputs have moved" + ", by more than other class shares would explain" * classes
    if found.shift == "class_shares":
        what = "a change in the classes' shares is enough to explain the difference"
    names = listing(f"'{name}'" for name in found.columns)
    columns = f" The columns that moved, with those that matter most first: {names}." * bool(names)
    return [f"Compared with {then}, {what}.{columns}"]


def _estimate(outcomes: Outcomes, reference: Reference, gained: float) -> Estimate | None:
    """The fit's, moved by as much as the confidence (Guillory et al., 2021).

    Class weights or a threshold give up some accuracy, which is taken off.
    """
    if reference.estimate is None or not outcomes.rows:
        return None
    lost = (outcomes.confidence - outcomes.expected.right.sum()) / outcomes.rows
    ends = {name: getattr(reference.estimate, name) for name in ("accuracy", "low", "high")}
    moved: dict[str, Any] = {
        name: float(np.clip(x + gained - lost, 0, 1)) for name, x in ends.items()
    }
    return replace(reference.estimate, **moved)


def _diagnosis(
    outcomes: Outcomes,
    reference: Reference,
    estimate: Estimate | None,
    drift: Drift | None,
    issues: list[Issue],
) -> Diagnosis:
    damaged = drift is not None and drift.damage > DAMAGED
    expected = outcomes.expected_scores() if estimate else {}
    shaky = damaged or (estimate and estimate.disputed) or outcomes.rows < FEWEST_ROWS
    if shaky or not reference.calibrated:
        expected = {n: x for n, x in expected.items() if n == "commonest_class_accuracy"}
    if reference.error is not None and not damaged:
        expected["mae"] = reference.error
    measured = outcomes.scores()
    if estimate and "accuracy" in measured:
        luck = max(1 / outcomes.labelled - 1 / outcomes.rows, 0) ** 0.5  # Of the labelled part.
        if not estimate.low - luck <= measured["accuracy"] <= estimate.high + luck:
            message = (
                f"The labels show an accuracy of {measured['accuracy']:.1%}, and the estimate was "
                f"{estimate.accuracy:.0%}. Go by the labels, and do not rely on the confidence."
            )
            issues = [Issue("estimate_missed", message), *issues]
    erred = measured.get("mae", 0) > 2 * expected.get("mae", np.inf)
    if erred and outcomes.labelled >= FEWEST_ROWS:
        message = (
            f"The labels show an error {measured['mae'] / expected['mae']:.1f} times the estimate. "
            "Go by the labels, and do not rely on the intervals."
        )
        issues = [Issue("estimate_missed", message), *issues]
    if drift is None:
        return Diagnosis(estimate, issues, expected=expected)
    return Diagnosis(estimate, drift.issues + issues, drift.kind, drift.columns, expected)


def _collapse(outcomes: Outcomes, schema: Schema) -> list[Issue]:
    """The probabilities must have moved too, as a rare class may never be the likeliest."""
    if outcomes.rows < FEWEST_ROWS or not sum(schema.counts):
        return []
    shares, source = outcomes.expected_shares(), np.array(schema.counts)
    top = int(shares.argmax())
    grown = shares[top] > source[top] / source.sum() + 0.25
    if top in schema.foreign or not grown or outcomes.predicted[top] < 0.9 * outcomes.rows:
        return []
    message = (
        f"{outcomes.predicted[top] / outcomes.rows:.0%} of the target is predicted as "
        f"'{schema.outputs[top]}', which is {source[top] / source.sum():.0%} of the source. Either "
        "that is true, or the model has failed. A few labels will show which."
    )
    return [Issue("one_class", message)]
