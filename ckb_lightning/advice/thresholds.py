"""The threshold on the positive class's probability that gives a wanted rate."""

from typing import Literal

import numpy as np

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor

Rate = Literal["recall", "precision", "false_alarm_rate"]
_MOST_ROWS = 20_000


def threshold_for(chances: np.ndarray, truth: np.ndarray, rate: Rate, wanted: float) -> float:
    """The highest with that recall, or the lowest with that precision or false-alarm rate.

    ``truth`` is 1 for a positive row and 0 for another, or the chance that it is positive.
    """
    levels, place = np.unique(-chances.astype(float), return_inverse=True)
    hits, alarms = (np.bincount(place, x).cumsum() for x in (truth, 1 - truth))
    if not (hits[-1] and alarms[-1]):
        raise InputError("A threshold needs rows of the positive class, and others. Give more.")
    rates = {
        "recall": hits / hits[-1],
        "precision": hits / (hits + alarms),
        "false_alarm_rate": alarms / alarms[-1],
    }[rate]
    met = np.flatnonzero(rates <= wanted if rate == "false_alarm_rate" else rates >= wanted)
    if not len(met):
        best = rates.min() if rate == "false_alarm_rate" else rates.max()
        raise InputError(
            f"No threshold gives a {rate.replace('_', ' ')} of {wanted:g}. The best is {best:.3g}: "
            f"change --wanted_{rate}."
        )
    last = met[0 if rate == "recall" else -1]
    return float(-levels[last : last + 2].mean())  # Midway, so that rounding moves no row.


def choose_threshold(predictor: Predictor, data: DomainPair, rate: Rate, wanted: float) -> float:
    """From ``target_labels`` that it has not seen, or else from what it expects of the target.

    Probabilities that are not calibrated expect nothing, and the held-out source then decides.
    """
    positive, estimates = predictor.positive, predictor.estimates
    is_source = False
    if data.unseen_answers() is not None:
        split = data.checked().labelled()
    elif estimates.has_temperature:
        split = data.unlabelled()
    elif data.source is not None and len(data.split("val")):
        split, is_source = data.split("val"), True
    else:
        raise InputError(
            f"A threshold needs an estimate of the accuracy, {setting('target_labels')} that the "
            f"model was not trained on, or a fit that holds out rows by {setting('val_fraction')}. "
            "Give one of those, or --threshold."
        )
    split = split.sample(_MOST_ROWS)
    probabilities = predictor.outputs_of(split, is_source).scores.softmax(1).numpy()
    if split.labels is not None:
        truth = split.labels[split.indices].numpy() == positive
    else:  # The class weights move the decisions, and not what is likely.
        chances = probabilities / (estimates.class_weights or 1)
        truth = chances[:, positive] / chances.sum(1)
    return threshold_for(probabilities[:, positive], truth.astype(float), rate, wanted)
