"""The sentences in which a fit, a monitoring and a comparison tell the user their results.

The console, the JSON files and the pages all show the same sentences. A function that returns a
list gives one line for each entry, and none if it has nothing to say.

A *measured* score comes from true labels, and an *estimated* one from the model alone. Those labels
only score the model, unless a function says that they are ``target_labels``, which a fit trains on.
The *rare class* is the class that the user wants to find, if it is under a quarter of the source.
"""

from collections.abc import Mapping
from pathlib import Path

from ckb_lightning.advice.model_comparison import ModelComparison, is_first_model_better
from ckb_lightning.advice.next_steps import FitStep
from ckb_lightning.core.defaults import DEFAULT_SUGGESTED_ROWS
from ckb_lightning.core.phrases import format_amount
from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling import Diagnosis, Estimate

#: A fraction below this is not worth quoting, as a change in predictions or in accuracy.
_NEGLIGIBLE_FRACTION = 0.005
#: Without labels, adapting "made little difference" if it changed under this fraction of the rows.
_MIN_CHANGED_FRACTION = 0.02
#: Adapting "probably helped" if its estimated gain in accuracy is at least this multiple of the
#: fraction of the predictions that it changed.
_MIN_GAIN_PER_CHANGE = 0.15
#: A sentence names at most this many of the columns that matter most.
_MAX_NAMED_COLUMNS = 5

_NO_GUARANTEE = "It is no guarantee: no method can see a change in what the labels mean."
_MEDIAN = "Always predicting the source's median"

#: The verdict adds this if it asks for labels although the target has many of its *own*, which are
#: those that its file happens to hold.
UNUSED_LABELS = (
    "The target's own labels only score the model. For it to learn them, make those rows a source."
)

#: The verdict says this in place of a gain if the user turned adapting off.
NOT_ADAPTED_ON_REQUEST = "As you asked, the model was not adapted."
#: The verdict says this in place of a gain if the fit chose not to adapt, and had target labels.
NOT_ADAPTED_BUT_FOR_LABELS = (
    "The model goes by the source and your labels, and was not otherwise adapted."
)
#: The verdict says this in place of a gain if the backbone learnt.
COMPARISON_NEEDS_SECOND_FIT = (
    "To see what adapting gained, fit again with --adapt false, which trains the same network on "
    "the source alone. Then compare the two on a few labels, with 'ckb test --against'."
)

#: What to do after a fit. ``templates/report.html`` picks its link by the words "suggested",
#: "random sample" and "fit again" in these sentences.
FIT_STEP_SENTENCES = {
    FitStep.MEND_COLUMNS: (
        "Check the columns that are named above. If they are wrong, mend them and fit again."
    ),
    FitStep.SETTLE_AMBIGUITY: "Label 10 suggested rows, and fit again with them.",
    FitStep.FIT_ON_SUGGESTED_ROWS: (
        f"Label the {DEFAULT_SUGGESTED_ROWS} suggested rows, and fit again with them."
    ),
    FitStep.FIT_ON_RANDOM_SAMPLE: (
        "Label a random sample, and fit again with it, to learn how common each class is."
    ),
    FitStep.TEST_ON_RANDOM_SAMPLE: "Label a random sample, and test the model on it.",
    FitStep.KEEP_EARLIER_MODEL: "Keep using the earlier model, which the labels show to be better.",
    FitStep.USE_MODEL: "Use the model, and watch new data with 'ckb monitor'.",
}


# How good the predictions are


def describe_measured_scores(
    scores: Mapping[str, float], labelled_rows: int, rare_class: str | None
) -> list[str]:
    """Say what true labels show of the predictions.

    Args:
        scores: The measured scores, by names with no prefix, such as "accuracy" or "mae".
        labelled_rows: How many rows they were measured on.
        rare_class: The name of the class to find, if it is rare.
    """
    if "accuracy" in scores:
        overall = (
            f"By {labelled_rows:,} labels, {scores['accuracy']:.1%} of the predictions are right. "
            "Always answering the commonest class would get "
            f"{scores['commonest_class_accuracy']:.1%}."
        )
        sentences = [
            overall,
            *_describe_rare_class(scores, rare_class, verb_phrase="the model has"),
        ]
        return [" ".join(sentences)]

    if "mae" in scores:
        error = format_amount(scores["mae"])
        sentence = f"By {labelled_rows:,} labels, the mean absolute error is {error}."
        if "median_mae" in scores:
            sentence += f" {_MEDIAN} would give {format_amount(scores['median_mae'])}."
        return [sentence]
    return []


def describe_estimated_scores(
    diagnosis: Diagnosis, rare_class: str | None, follows_measured_scores: bool
) -> list[str]:
    """Say what scores the model expects of itself.

    Args:
        diagnosis: The ``estimate`` of the accuracy, if there is one, and the other ``expected``
            scores. A regression has only an expected error.
        rare_class: The name of the class to find, if it is rare.
        follows_measured_scores: Whether the line before this one gives the scores by labels.
    """
    estimate = diagnosis.estimate
    expected = diagnosis.expected
    if estimate is None:
        if "mae" not in expected:
            return []
        error = format_amount(expected["mae"])
        low, high = format_amount(expected["mae_low"]), format_amount(expected["mae_high"])
        sentence = (
            f"The mean absolute error is estimated at {error}, and probably lies between {low} and "
            f"{high}."
        )
        if "median_mae" in expected and not follows_measured_scores:
            sentence += f" {_MEDIAN} would give about {format_amount(expected['median_mae'])}."
        return [f"{sentence} {_NO_GUARANTEE}"]

    opening = "Without those labels, the" if follows_measured_scores else "The"
    sentences = [
        f"{opening} accuracy is estimated at {estimate.accuracy:.0%}, and probably lies between "
        f"{estimate.low:.0%} and {estimate.high:.0%}."
    ]

    # An estimate is "disputed" if the shift has two explanations, with different class shares.
    baseline = expected.get("commonest_class_accuracy")
    if baseline and not follows_measured_scores and not estimate.disputed:
        sentences.append(f"Always answering the commonest class would get about {baseline:.0%}.")

    sentences += _describe_rare_class(expected, rare_class, verb_phrase="expect")
    sentences.append(_NO_GUARANTEE)
    return [" ".join(sentences)]


def describe_missing_estimate(reason: str) -> str:
    """Say that there is no estimate. The reason is a clause that can follow "because"."""
    return f"There is no estimate of how good the predictions are, because {reason}."


def describe_calibration(is_calibrated: bool) -> str:
    if is_calibrated:
        return "If the estimate holds, a prediction's confidence is its chance of being right."
    return "The confidence is not calibrated: do not read it as the chance of being right."


def _describe_rare_class(
    scores: Mapping[str, float], rare_class: str | None, verb_phrase: str
) -> list[str]:
    """Say how well a rare class is found. The verb phrase is "the model has" or "expect"."""
    # Labels give no AUROC unless they have both the rare class and another.
    if rare_class is None or "auroc" not in scores:
        return []

    # A prediction of the class is either a hit, which raises the recall, or a false alarm.
    is_ever_predicted = scores["recall"] > 0 or scores.get("false_alarm_rate", 0) > 0
    if is_ever_predicted and "precision" in scores:
        rates = f", a recall of {scores['recall']:.0%} and a precision of {scores['precision']:.0%}"
    else:
        rates = " and no row predicted as it"
    return [
        f"As '{rare_class}' is rare, accuracy says little.",
        f"In finding it, {verb_phrase} an AUROC of {scores['auroc']:.0%}{rates}.",
    ]


# What adapting did


def describe_adaptation(
    estimate: Estimate | None, adapted_weight: float | None, measured_gain: float | None, task: Task
) -> str:
    """Say whether adapting helped: by the labels if there are any, or else by the estimate.

    Args:
        estimate: The model's estimate of its accuracy, and of what adapting changed.
        adapted_weight: The adapted network's weight in a prediction, from 0 to 1. The rest comes
            from models that learnt the source alone. It is None if the default method, which blends
            the two, did not run or had too few rows to adapt to.
        measured_gain: How much the accuracy rose or the error fell, if labels show it.
        task: The model's task.
    """
    if adapted_weight == 0:
        return (
            "The model was not adapted, as that was unlikely to help: the predictions come from "
            "models that learnt the source alone."
        )

    if measured_gain is not None:
        text = _describe_measured_gain(measured_gain, task)
    elif estimate is not None:
        text = _describe_estimated_gain(estimate)
    else:
        text = "Only labels can show whether adapting helped."

    if estimate is not None and estimate.changed >= _NEGLIGIBLE_FRACTION:
        text += f" It changed about {estimate.changed:.0%} of the predictions."
    return text


def describe_unadapted_model(score: float | None, estimate: float | None, task: Task) -> list[str]:
    """Give the true and the estimated accuracy or error of the model that did not adapt.

    Either may be None, and with neither there is no line.
    """
    if task.is_classification:
        quantity = "an accuracy"
        measured = None if score is None else f"{score:.1%}"
        estimated = None if estimate is None else f"{estimate:.0%}"
    else:
        quantity = "an error"
        measured = None if score is None else format_amount(score)
        estimated = None if estimate is None else format_amount(estimate)

    if measured and estimated:
        figures = f"{quantity} of {measured} by the labels, and {estimated} by the estimate"
    elif measured:
        figures = f"{quantity} of {measured} by the labels"
    elif estimated:
        figures = f"{quantity} that is estimated at {estimated}"
    else:
        return []
    return [f"The model that did not adapt has {figures}."]


def describe_importances(importances: Mapping[str, float]) -> list[str]:
    """Name the columns that matter most, given all of them in that order. There may be none."""
    entries = []
    for name, importance in list(importances.items())[:_MAX_NAMED_COLUMNS]:
        if importance >= _NEGLIGIBLE_FRACTION:
            entries.append(f"'{name}' ({importance:.0%})")
    if not entries:
        return []
    return [f"The predictions depend most on {', '.join(entries)}."]


def describe_class_share_update(
    labelled_rows: int, class_name: str, target_share: float, source_share: float
) -> str:
    """Say how ``target_labels`` moved a class's share, in a model that did not otherwise adapt."""
    return (
        f"The model goes by the source and your {labelled_rows:,} labels, which set how common "
        f"each class is. It expects '{class_name}' in {target_share:.0%} of the target, against "
        f"{source_share:.0%} of the source."
    )


def _describe_measured_gain(gain: float, task: Task) -> str:
    if task.is_classification:
        if abs(gain) < _NEGLIGIBLE_FRACTION:
            return "By the labels, adapting made little difference."
        amount = f"accuracy is {abs(100 * gain):.1f} points"
    else:
        amount = f"error is {format_amount(abs(gain))}"

    direction = "better" if gain >= 0 else "worse"
    return f"By the labels, the {amount} {direction} than without adapting."


def _describe_estimated_gain(estimate: Estimate) -> str:
    if estimate.changed < _MIN_CHANGED_FRACTION:
        return "Adapting made little difference."

    # The estimate means little if it is "disputed", as the shift has two explanations, or if the
    # model is "guessing", and predicts the held-out source no better than chance.
    is_gain_small = estimate.gain < _MIN_GAIN_PER_CHANGE * estimate.changed
    if is_gain_small or estimate.disputed or estimate.guessing:
        return "It is not clear that adapting helped."
    return "Adapting probably helped."


# How two models differ


def describe_comparison(comparison: ModelComparison, other: str = "other") -> list[str]:
    """Say how many predictions differ from another model's, and which model is better.

    Args:
        comparison: The result of comparing the two models in ``advice.model_comparison``.
        other: The adjective for the second model, as in "the earlier model".

    Returns:
        A line with the count. If any prediction differs, a second line says what labels show, or
        how to get such labels.
    """
    changed_rows = comparison["changed"]
    total_rows = comparison["rows"]
    lines = [f"{changed_rows:,} of {total_rows:,} predictions differ from the {other} model's."]

    if "difference" in comparison:  # It is there only if labels could score the two models.
        lines.append(
            f"{_describe_score_difference(comparison)} {_name_better_model(comparison, other)}"
        )
    elif changed_rows:
        lines.append(
            "To learn which is better, label the rows of 'ckb suggest --against', and pass them "
            "to 'ckb test --against'."
        )
    return lines


def _describe_score_difference(comparison: ModelComparison) -> str:
    labelled_rows = comparison["labelled"]
    difference = comparison["difference"]
    low = comparison["low"]
    high = comparison["high"]

    if comparison["score"] == "accuracy":
        return (
            f"By {labelled_rows:,} labels among those, this model's accuracy over all rows differs "
            f"by {100 * difference:+.1f} points, with a 95% interval from {100 * low:+.1f} to "
            f"{100 * high:+.1f}."
        )
    return (
        f"By {labelled_rows:,} labels, this model's mean absolute error differs by "
        f"{format_amount(difference, sign='+')}, with a 95% interval from "
        f"{format_amount(low, sign='+')} to {format_amount(high, sign='+')}."
    )


def _name_better_model(comparison: ModelComparison, other: str) -> str:
    """Name the better model, if the whole interval of the difference lies on one side of 0."""
    is_better = is_first_model_better(comparison)
    if is_better is None:
        return "That does not settle it."
    if is_better:
        return "This model is better."
    return f"The {other} is better."


# What else the user should know of a model


def describe_threshold(positive_class: str, threshold: float) -> str:
    return (
        f"'{positive_class}' is predicted wherever its probability is {threshold:.4g} or more. "
        "'ckb predict' and 'ckb export' keep that threshold."
    )


def describe_unknown_rows(unknown_class: str, unknown_rows: int, total_rows: int) -> str:
    """Say how many rows got the output that a model has for rows of no known class."""
    return (
        f"{unknown_rows:,} of {total_rows:,} rows ({unknown_rows / total_rows:.0%}) fit no class "
        f"of the source, and are predicted '{unknown_class}'. A new class that resembles a known "
        "one is missed."
    )


def describe_source_weights(weights: Mapping[str, float]) -> str:
    """Say how much each of several sources counted. The keys are the sources' paths or names."""
    entries = [f"{Path(name).name} {weight:.0%}" for name, weight in weights.items()]
    return f"How much each source was used: {', '.join(entries)}."
