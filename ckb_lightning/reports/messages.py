"""A diagnosis, and what to do next, in sentences."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckb_lightning.core.errors import figure
from ckb_lightning.labelling import Diagnosis, Estimate

_NO_GUARANTEE = "It is no guarantee: no method can see a change in what the labels mean."
DAMAGE = {"other_units", "swapped_columns", "new_gaps", "new_categories"}
UNUSED_LABELS = (
    "The target's own labels only score the model. For it to learn them, make those rows a source."
)
#: Each step's sentence, how many rows 'ckb suggest' lists for it, and whether they are random.
STEPS = {
    "mend": (
        "Check the columns that are named above. If they are wrong, mend them and fit again.",
        0,
        False,
    ),
    "settle": ("Label 10 suggested rows, and fit again with them.", 10, False),
    "label": ("Label the 30 suggested rows, and fit again with them.", 30, False),
    "sample": (
        "Label a random sample, and fit again with it, to learn how common each class is.",
        100,
        True,
    ),
    "check": ("Label a random sample, and test the model on it.", 100, True),
    "use": ("Use the model, and watch new data with 'ckb monitor'.", 0, False),
}


def step(found: Diagnosis, accuracy: float, scored: int, labelled: int, adapted: bool) -> str:
    """The key in ``STEPS``, given the accuracy on so many rows, and the labels trained on."""
    codes = {issue.code for issue in found.issues}
    if codes & {"other_units", "swapped_columns"}:
        return "mend"
    if scored >= 100 and accuracy > 0.9 and "one_class" not in codes:
        return "use"
    if codes & {"ambiguous_shift", "one_class"} and not labelled:
        return "settle"
    doubted = codes & {"estimate_missed", "negative_transfer", "new_class"}
    if (labelled or (found.estimate and found.estimate.accuracy > 0.9)) and not doubted:
        return "use" if scored >= 100 else "check"
    return "label" if adapted else "sample"


def batch_step(found: Diagnosis, labelled: bool, shows_rows: bool) -> str:
    """``shows_rows`` is whether the page has the batch's most unusual ones."""
    codes = {issue.code for issue in found.issues}
    refit = "ckb fit --init_from CHECKPOINT --data.source SOURCE --data.target THESE_ROWS"
    if codes & DAMAGE:
        return "Check the columns that are named. If they are right, adapt the model to these rows."
    if "estimate_missed" in codes or (labelled and found.shift != "none"):
        return f"If the score is too low, fit with some labels: {refit} --data.target_labels LABELS"
    if found.shift == "inputs":
        look = "Look for a new class among the unusual rows on the page. " * shows_rows
        return f"{look}Label a random sample for 'ckb test'. If it scores too low, adapt: {refit}"
    if found.shift == "class_shares":
        return "If the new class shares are a surprise, label a random sample for 'ckb test'."
    return "Wait for more rows." if "small_batch" in codes else "Keep using the model."


def measured(scores: Mapping[str, float], rows: int, positive: str | None) -> list[str]:
    """What labels show. The ``scores`` have no prefix."""
    if "mae" in scores:
        return [f"By {rows:,} labels, the mean absolute error is {figure(scores['mae'])}."]
    if "accuracy" not in scores:
        return []
    return [
        f"By {rows:,} labels, {scores['accuracy']:.1%} of the predictions are right. Always "
        f"answering the commonest class would get {scores['commonest_class_accuracy']:.1%}."
        + _finding(scores, positive, "the model has")
    ]


def estimated(found: Diagnosis, positive: str | None, scored: bool) -> list[str]:
    """``positive`` is the class to find, if it is rare. ``scored`` is whether labels came first."""
    if (estimate := found.estimate) is None:
        if "mae" not in found.expected:
            return []
        return [
            f"The mean absolute error is estimated at {figure(found.expected['mae'])}. "
            + _NO_GUARANTEE
        ]
    text = (
        f"{'Without those labels, the' if scored else 'The'} accuracy is estimated at "
        f"{estimate.accuracy:.0%}, and probably lies between {estimate.low:.0%} and "
        f"{estimate.high:.0%}."
    )
    share = found.expected.get("commonest_class_accuracy")
    if share and not (scored or estimate.disputed):
        text += f" Always answering the commonest class would get about {share:.0%}."
    return [f"{text}{_finding(found.expected, positive, 'expect')} {_NO_GUARANTEE}"]


def _finding(scores: Mapping[str, float], positive: str | None, verb: str) -> str:
    if positive is None or "auroc" not in scores:
        return ""
    flagged = " and no row predicted as it"
    if scores["recall"] and "precision" in scores:
        flagged = (
            f", a recall of {scores['recall']:.0%} and a precision of {scores['precision']:.0%}"
        )
    return (
        f" As '{positive}' is rare, accuracy says little. In finding it, {verb} an AUROC of "
        f"{scores['auroc']:.0%}{flagged}."
    )


def no_estimate(reason: str) -> str:
    return f"There is no estimate of how good the predictions are, because {reason}."


def calibration(calibrated: bool) -> str:
    if calibrated:
        return "A prediction's confidence can be read as its chance of being right."
    return "The confidence is not calibrated: do not read it as the chance of being right."


def adapting(
    estimate: Estimate | None, share: float, gain: float | None, classes: bool
) -> list[str]:
    """Whether it helped, given the adapted network's ``share`` and any measured ``gain``."""
    if share == 0:
        return [
            "The model was not adapted, as that was unlikely to help: the predictions come from "
            "models that learnt the source alone."
        ]
    changed = ""
    if estimate and estimate.changed >= 0.005:
        changed = f" It changed about {estimate.changed:.0%} of the predictions."
    if gain is not None and not (classes and abs(gain) < 0.005):
        size = (
            f"accuracy is {abs(100 * gain):.1f} points"
            if classes
            else f"error is {figure(abs(gain))}"
        )
        better = "better" if gain >= 0 else "worse"
        return [f"By the labels, the {size} {better} than when adapting began.{changed}"]
    if gain is not None:
        return [f"By the labels, adapting made little difference.{changed}"]
    if estimate is None:
        return ["Only labels can show whether adapting helped."]
    if estimate.changed < 0.02:
        return [f"Adapting made little difference.{changed}"]
    unclear = estimate.gain < 0.15 * estimate.changed or estimate.disputed or estimate.guessing
    return [
        ("It is not clear that adapting helped." if unclear else "Adapting probably helped.")
        + changed
    ]


def labels_taught(count: int, name: str, now: float, before: float) -> str:
    return (
        f"The model goes by the source and your {count:,} labels, which set how common each class "
        f"is. It expects '{name}' in {now:.0%} of the target, against {before:.0%} of the source."
    )


def change(found: Mapping[str, Any]) -> list[str]:
    """Of what ``against`` gives."""
    lines = [
        f"{found['changed']:,} of {found['rows']:,} predictions differ from the other model's."
    ]
    if "difference" not in found:
        settle = (
            "To learn which is better, label the rows of 'ckb suggest --against', and pass them "
            "to 'ckb test --against'."
        )
        return [*lines, settle] if found["changed"] else lines
    accuracy = found["score"] == "accuracy"
    size, low, high = (
        f"{100 * found[name]:+.1f}" if accuracy else figure(found[name], "+")
        for name in ("difference", "low", "high")
    )
    winner = "This model" if (found["low"] > 0) == accuracy else "The other"
    clear = found["low"] > 0 or found["high"] < 0
    basis, score = "labels", f"mean absolute error differs by {size}"
    if accuracy:
        basis, score = "labels among those", f"accuracy over all rows differs by {size} points"
    return [
        *lines,
        f"By {found['labelled']:,} {basis}, this model's {score}, with a 95% interval from {low} "
        f"to {high}. " + (f"{winner} is better." if clear else "That does not settle it."),
    ]


def threshold(name: str, value: float) -> str:
    return (
        f"'{name}' is predicted wherever its probability is {value:.4g} or more. 'ckb predict' and "
        "'ckb export' keep that threshold."
    )


def unknown_rows(name: str, count: int, rows: int) -> str:
    return (
        f"{count:,} of {rows:,} rows ({count / rows:.0%}) fit no class of the source, and are "
        f"predicted '{name}'. A new class that resembles a known one is missed."
    )


def source_usage(usage: Mapping[str, float]) -> str:
    shares = ", ".join(f"{Path(name).name} {share:.0%}" for name, share in usage.items())
    return f"How much each source was used: {shares}."
