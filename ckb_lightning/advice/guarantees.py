"""What a random sample of labelled target rows proves about a model.

For a classifier, that is an interval for its accuracy and a confidence above which its predictions
can be accepted. Each holds with a chance of 95%. For a regression, it is the width of a prediction
interval. ``ckb test`` and ``ckb predict --interval`` get their figures here.

The labels come from ``data.scoring_split()``. They are the ``target_labels``, which the user gives
for some target rows, less any that the model was trained on. Failing those, they are the labels
that the target's file happens to hold. If a file of ``target_labels`` marks some rows as random,
rows with any other mark are left out. The domain "test" is the whole target, unless a benchmark has
a separate test set.

None of this holds for rows that were chosen for being hard, such as those that ``ckb suggest``
lists, so the functions that take a model first check how the ``target_labels`` were chosen.
"""

import math

import numpy as np
from scipy.stats import beta

from ckb_lightning.advice.suggestions import MAX_CANDIDATES, informative_rows
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.groups import design_effect
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.split import Split
from ckb_lightning.evaluation.score_intervals import RISK, accuracy_interval
from ckb_lightning.labelling.intervals import UNIT_PROFILE, IntervalRule, error_sizes
from ckb_lightning.prediction.predictor import Predictor

#: One threshold is tried for each of these fractions of the target, which it would accept.
_ACCEPTED_FRACTIONS = (1.0, 0.8, 0.6, 0.4, 0.2)
#: The thresholds split the risk equally, so that the 95% holds for whichever one is returned.
_RISK_PER_THRESHOLD = RISK / len(_ACCEPTED_FRACTIONS)
#: At most this many unlabelled rows are predicted, to find the quantiles of the confidence.
_MAX_UNLABELLED_ROWS = 5000

#: A file of labels that does not say how its rows were chosen is compared with the model's
#: suggestions, if it has at least this many rows.
_MIN_RECOGNISED_ROWS = 3
#: A file is not compared with the suggestions if it has more rows than this fraction of the
#: candidates that suggestions are chosen from.
_MAX_RECOGNISED_FRACTION = 0.25
#: A file's rows count as suggested if more than this fraction of them would be suggested again.
_MIN_SUGGESTED_OVERLAP = 0.7

#: A count is rounded to this many decimals first, so that a float's error cannot raise its ceiling.
_COUNT_DECIMALS = 9


def derive_guarantees(
    predictor: Predictor, data: DomainPair, wanted_accuracy: float
) -> dict[str, float]:
    """Return how many labelled rows ``ckb test`` scores, and what they prove.

    Args:
        predictor: The model to test.
        data: A target with labels that the model was not trained on. The caller has checked that
            there are some.
        wanted_accuracy: The accuracy that accepted predictions should have, as a fraction.

    Returns:
        Always "test/rows" and "test/target_rows", which count the scored rows and the whole target.
        For a classifier and a random sample, the accuracy's interval from "test/accuracy_low" to
        "test/accuracy_high". If the wanted accuracy is proven, the "test/threshold" on the
        confidence, and the fraction of the target that is "test/accepted".
    """
    split = data.scoring_split()
    assert split.labels is not None
    is_scored = is_labelled(split.labels)[split.indices]

    bias = _describe_selection_bias(predictor, data, split.indices[is_scored])
    if bias is not None:
        warn(f"{bias} The scores hold for these rows alone, and there is no interval.")

    results = {
        "test/rows": float(is_scored.sum()),
        "test/target_rows": float(len(data.domain("test"))),
    }
    if predictor.is_classifier and bias is None:
        results |= _prove_accuracy(predictor, data, split, is_scored, wanted_accuracy)
    return results


def accept_above(
    confidence: np.ndarray,
    checked: np.ndarray,
    right: np.ndarray,
    wanted: float,
    groups: np.ndarray | None = None,
) -> float | None:
    """Return a confidence from which predictions are proven to have the wanted accuracy.

    Five thresholds are tried, which accept from all of the target down to a fifth of it. Each gets
    an exact binomial test at 1%, so that the result holds with a chance of 95%.

    Args:
        confidence: The model's confidence in every row of the target, (rows,). It alone sets the
            five thresholds.
        checked: Its confidence in a random sample of those rows, (sampled rows,).
        right: Whether the prediction of each sampled row is right, as booleans (sampled rows,).
        wanted: The accuracy to prove, as a fraction.
        groups: The group of each sampled row, if some belong together. They then prove less.

    Returns:
        The lowest of the thresholds that passes its test, or None if none does.

    Example:
        >>> confidence = np.linspace(0.5, 1.0, 501)
        >>> right = confidence > 0.65
        >>> round(accept_above(confidence, confidence, right, wanted=0.9), 2)
        0.7
    """
    for fraction in _ACCEPTED_FRACTIONS:
        # With "lower", the threshold is a confidence that occurs, and is not interpolated.
        threshold = float(np.quantile(confidence, 1 - fraction, method="lower"))
        is_accepted = checked >= threshold
        correct = int((right & is_accepted).sum())
        wrong = int((~right & is_accepted).sum())
        if not correct:
            continue

        accepted_groups = None if groups is None else groups[is_accepted]
        effect = design_effect(right[is_accepted], accepted_groups)
        # This is Clopper and Pearson's one-sided bound.
        lowest_accuracy = beta.ppf(_RISK_PER_THRESHOLD, correct / effect, wrong / effect + 1)
        if lowest_accuracy >= wanted:
            return threshold
    return None


def rows_needed(wanted_accuracy: float) -> int:
    """Return the fewest accepted rows with which ``accept_above`` can prove an accuracy.

    So few suffice only if every one of them is right.

    Example:
        >>> rows_needed(0.9)
        44
    """
    return math.ceil(math.log(_RISK_PER_THRESHOLD) / math.log(wanted_accuracy))


def conformal_intervals(predictor: Predictor, data: DomainPair, level: float) -> IntervalRule:
    """Return what gives a regression's predictions their intervals, by split conformal prediction.

    If the fit has found how the error varies with the prediction, so do the widths.

    Args:
        predictor: A regression model.
        data: A target with a random sample of labels that the model was not trained on.
        level: The fraction of the true values that the interval should cover.

    Raises:
        InputError: If the labelled rows are no random sample, or are too few for the level.
    """
    split = data.scoring_split()
    assert split.labels is not None
    rows = split.labelled().indices

    bias = _describe_selection_bias(predictor, data, rows)
    if bias is not None:
        raise InputError(bias)

    # The sample is worth as many independent rows as it has groups.
    groups = split.groups_of(rows)
    n_groups = len(rows) if groups is None else len(set(groups))
    min_groups = _round_up(level / (1 - level))
    if n_groups < min_groups:
        unit = "rows" if groups is None else "groups"
        raise InputError(
            f"An interval of {level:.0%} needs {min_groups} labelled {unit} that were not trained "
            f"on, and there are {n_groups}. Label more, or lower it."
        )

    predictions = predictor.outputs_of(Split(split.rows, rows)).scores
    profiles = predictor.estimates.error_profiles or [UNIT_PROFILE] * len(predictor.classes)
    relative_errors = (predictions - split.labels[rows]).abs() / error_sizes(profiles, predictions)
    # An interval reaches as far as the error of this rank, counting from the smallest.
    rank = _round_up(len(rows) * (1 + 1 / n_groups) * level)
    multiples = relative_errors.kthvalue(rank, 0).values.tolist()
    return IntervalRule(profiles, multiples, predictor.lowest_values)


def _prove_accuracy(
    predictor: Predictor,
    data: DomainPair,
    split: Split,
    is_scored: np.ndarray,
    wanted_accuracy: float,
) -> dict[str, float]:
    """Return a classifier's interval and threshold, from the rows that ``is_scored`` marks."""
    assert split.labels is not None
    scored_rows = split.indices[is_scored]
    scored_count = len(scored_rows)

    # The thresholds are quantiles of the population that the sample was drawn from. That has
    # unlabelled rows too, but none that the model was trained on.
    is_trained_on = np.isin(split.indices, data.trained_rows())
    unscored = Split(split.rows, split.indices[~is_scored & ~is_trained_on])
    unscored_rows = unscored.sample(_MAX_UNLABELLED_ROWS).indices
    # The scored rows come first, so that ``[:scored_count]`` selects them below.
    population = Split(split.rows, np.concatenate([scored_rows, unscored_rows]))

    decoded = predictor.decode(predictor.outputs_of(population).scores)
    assert decoded.confidence is not None
    confidence = decoded.confidence.numpy()
    is_correct = (decoded.predictions[:scored_count] == split.labels[scored_rows]).numpy()

    groups = split.groups_of(scored_rows)
    effect = design_effect(is_correct, groups)
    low, high = accuracy_interval(is_correct.sum() / effect, scored_count / effect)
    _warn_if_estimate_is_too_high(predictor, highest_accuracy=high)
    results = {"test/accuracy_low": low, "test/accuracy_high": high}

    checked = confidence[:scored_count]
    threshold = accept_above(confidence, checked, is_correct, wanted_accuracy, groups)
    if threshold is not None:
        results["test/threshold"] = threshold
        results["test/accepted"] = float((confidence >= threshold).mean())
    return results


def _warn_if_estimate_is_too_high(predictor: Predictor, highest_accuracy: float) -> None:
    """Warn if the accuracy's interval as the fit estimated it lies above the measured one."""
    if predictor.reference is None:  # This summary of the fit's data holds that estimate.
        return
    estimate = predictor.reference.estimate
    if estimate is not None and highest_accuracy < estimate.low:
        warn(f"The labels contradict the fit's estimate of {estimate.accuracy:.0%}. Go by them.")


def _describe_selection_bias(
    predictor: Predictor, data: DomainPair, rows: np.ndarray
) -> str | None:
    """Return why the labelled ``rows`` are no random sample, or None if no reason is known.

    It also warns of any ``target_labels`` that do not count, because the model was trained on them.
    """
    target_labels = data.matched_target_labels()
    if target_labels is None:
        return None

    trained_rows = data.trained_rows()
    trained_count = len(set(target_labels.rows) & set(trained_rows))
    if trained_count:
        warn(
            f"The model was trained on {trained_count} of the target_labels, so they do not count."
        )

    # The file of 'ckb suggest' marks how each row was chosen, and ``non_random_rows`` are those
    # marked "suggested" or "disagreement". If the file has lost that column, ``choice_methods`` is
    # empty, and the rows are compared with what the model would suggest. That is skipped if all the
    # ``target_labels`` were trained on, as ``rows`` then have the labels of the target's own file.
    suggested_rows = set(target_labels.non_random_rows)
    has_unseen_labels = trained_count < len(target_labels.rows)
    if not target_labels.choice_methods and has_unseen_labels:
        suggested_rows = _recognise_suggested_rows(predictor, data, trained_rows, rows)

    suggested_count = len(suggested_rows & set(rows))
    if not suggested_count:
        return None
    return (
        f"{suggested_count} of the {len(rows)} rows were suggested for being hard, so they are no "
        "random sample. To check the model, label the rows of 'ckb suggest --random true'."
    )


def _recognise_suggested_rows(
    predictor: Predictor, data: DomainPair, trained_rows: list[int], rows: np.ndarray
) -> set[int]:
    """Make the model's suggestions again, and return those among ``rows`` if most of them match."""
    candidate_count = min(MAX_CANDIDATES, len(data.domain("test")))
    max_rows = _MAX_RECOGNISED_FRACTION * candidate_count
    if not _MIN_RECOGNISED_ROWS <= len(rows) <= max_rows:
        return set()

    suggested_again = informative_rows(predictor, data, trained_rows, len(rows))
    matching_rows = set(suggested_again) & set(rows)
    if len(matching_rows) > _MIN_SUGGESTED_OVERLAP * len(rows):
        return matching_rows
    return set()


def _round_up(count: float) -> int:
    return math.ceil(round(count, _COUNT_DECIMALS))
