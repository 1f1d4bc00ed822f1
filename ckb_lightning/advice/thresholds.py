"""The threshold on the positive class's probability that gives a wanted rate."""

from typing import Literal

import numpy as np

from ckb_lightning.data import PairedDataModule
from ckb_lightning.errors import InputError
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.outputs import outputs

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


def choose_threshold(
    model: AdaptationModule, data: PairedDataModule, rate: Rate, wanted: float
) -> float:
    """From ``target_labels`` that it has not seen, or else from what it expects of the target.

    Probabilities that are not calibrated expect nothing, and the held-out source then decides.
    """
    given, positive = data.answers(), model.positive
    labelled = given is not None and not set(given.rows) <= set(data.trained_rows())
    if labelled:
        split = data.checked().labelled()
    elif model.is_calibrated:
        split = data.unlabelled()
    elif data.source is None or not len(split := data.split("val")):
        raise InputError(
            "A threshold needs method/recommended, held-out source rows, or --data.target_labels "
            "that the model was not trained on. Give one of those, or --threshold."
        )
    split, on_source = split.sample(_MOST_ROWS), not (labelled or model.is_calibrated)
    chances = outputs(model, split, on_source).scores.softmax(1)[:, positive].numpy()
    truth = chances if split.labels is None else split.labels[split.indices].numpy() == positive
    return threshold_for(chances, truth.astype(float), rate, wanted)
