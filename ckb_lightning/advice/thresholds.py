"""The decision threshold that gives a wanted recall, precision or false-alarm rate.

A classifier with a threshold predicts its *positive* class, the one that the user wants to find,
wherever that class's probability reaches the threshold. The flags ``--wanted_recall``,
``--wanted_precision`` and ``--wanted_false_alarm_rate`` are served here.
"""

from typing import Literal

import numpy as np

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.split import Split
from ckb_lightning.prediction.predictor import Predictor

Rate = Literal["recall", "precision", "false_alarm_rate"]

#: A threshold is chosen on a sample of at most this many rows.
_MAX_ROWS = 20_000


def choose_threshold(predictor: Predictor, data: DomainPair, rate: Rate, wanted: float) -> float:
    """Return the threshold at which a classifier should reach a wanted rate on the target.

    It goes by the first of these that there is:

    1. True labels of target rows (``target_labels``) that the model was not trained on.
    2. The model's own probabilities on the target, if the fit calibrated them. It does so if it
       could estimate its accuracy.
    3. The held-out rows of the source.

    Args:
        predictor: A classifier with a positive class.
        data: Its target, with any ``target_labels`` and source.
        rate: Which rate to reach.
        wanted: The value of that rate, between 0 and 1.

    Raises:
        InputError: If there is none of the three, or if no threshold gives the rate.
    """
    split, is_source = _choose_rows(predictor, data)
    split = split.sample(_MAX_ROWS)
    # The model needs ``is_source``, as it may keep each domain's batch statistics apart.
    logits = predictor.outputs_of(split, is_source).scores
    probabilities = logits.softmax(1).numpy()
    positive = predictor.positive_index

    if split.labels is not None:  # They are None only if the choice goes by the probabilities.
        labels = split.labels[split.indices].numpy() == positive
    else:
        # The probabilities stand in for labels. Class weights are taken out of them, since those
        # move the decisions and not what is likely.
        unweighted = probabilities / (predictor.estimates.class_weights or 1)
        labels = unweighted[:, positive] / unweighted.sum(1)
    return threshold_for_rate(probabilities[:, positive], labels.astype(float), rate, wanted)


def threshold_for_rate(
    probabilities: np.ndarray, labels: np.ndarray, rate: Rate, wanted: float
) -> float:
    """Return the threshold that reaches a wanted rate on some rows.

    For a recall it is the highest such threshold, which flags the fewest rows. For a precision or a
    false-alarm rate it is the lowest, which finds the most.

    Args:
        probabilities: The model's probability of the positive class, (rows,).
        labels: 1.0 for a positive row and 0.0 for another, or the chance that it is positive.
        rate: Which rate to reach.
        wanted: The least recall or precision, or the greatest false-alarm rate.

    Raises:
        InputError: If the rows are all positive or all negative, or no threshold gives the rate.

    Example:
        >>> probabilities = np.array([0.875, 0.75, 0.5, 0.25])
        >>> labels = np.array([1.0, 0.0, 1.0, 0.0])
        >>> threshold_for_rate(probabilities, labels, "recall", 1.0)
        0.375
    """
    # Each distinct probability is a cut. Negating them sorts the cuts from highest to lowest, so
    # that a cumulative sum counts the rows that each cut flags.
    negated_cuts, cut_of_row = np.unique(-probabilities.astype(float), return_inverse=True)
    true_positives = np.bincount(cut_of_row, weights=labels).cumsum()
    false_positives = np.bincount(cut_of_row, weights=1 - labels).cumsum()
    positives = true_positives[-1]
    negatives = false_positives[-1]
    if not positives or not negatives:
        raise InputError("A threshold needs rows of the positive class, and others. Give more.")

    rates = {
        "recall": true_positives / positives,
        "precision": true_positives / (true_positives + false_positives),
        "false_alarm_rate": false_positives / negatives,
    }
    good_cuts = _cuts_that_reach(rates[rate], rate, wanted)
    cut = good_cuts[0] if rate == "recall" else good_cuts[-1]

    # Go halfway to any next lower probability, so that rounding moves no row across the threshold.
    return float(-negated_cuts[cut : cut + 2].mean())


def _choose_rows(predictor: Predictor, data: DomainPair) -> tuple[Split, bool]:
    """Return the rows to choose a threshold on, and whether they are the source's."""
    if data.unseen_target_labels() is not None:  # Some ``target_labels`` were not trained on.
        return data.scoring_split().labelled(), False  # The rows that have those labels.
    if predictor.estimates.has_temperature:  # The fit has calibrated the probabilities.
        return data.unlabelled_target(), False  # All but its outliers, with any labels hidden.
    if data.source is not None and len(data.split("val")):  # The source's held-out rows.
        return data.split("val").weighted(), True

    raise InputError(
        f"A threshold needs an estimate of the accuracy, {setting('target_labels')} that the "
        f"model was not trained on, or a fit that holds out rows by {setting('val_fraction')}. "
        "Give one of those, or --threshold."
    )


def _cuts_that_reach(values: np.ndarray, rate: Rate, wanted: float) -> np.ndarray:
    """Return the indices of the rate's ``values`` that are good enough, or raise if none is."""
    if rate == "false_alarm_rate":
        is_reached = values <= wanted
        best = values.min()
    else:
        is_reached = values >= wanted
        best = values.max()

    if not is_reached.any():
        raise InputError(
            f"No threshold gives a {rate.replace('_', ' ')} of {wanted:g}. The best is {best:.3g}: "
            f"change --wanted_{rate}."
        )
    return np.flatnonzero(is_reached)
