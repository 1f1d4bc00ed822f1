"""What a random sample of labelled rows proves. Each statement holds with a chance of 95%."""

import math

import numpy as np
from scipy.stats import beta, binomtest

from ckb_lightning.advice.suggestions import CANDIDATES, informative_rows
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.loaders import Split
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor

_RISK = 0.05
#: The shares of the target that a threshold may accept. They split the risk equally.
_SHARES = (1.0, 0.8, 0.6, 0.4, 0.2)


def accuracy_interval(right: int, rows: int) -> tuple[float, float]:
    """Clopper and Pearson's, which is valid at any sample size."""
    low, high = binomtest(right, rows).proportion_ci(1 - _RISK)
    return float(low), float(high)


def accept_above(
    confidence: np.ndarray, checked: np.ndarray, right: np.ndarray, wanted: float
) -> float | None:
    """The lowest of five thresholds from which predictions are proven right ``wanted`` of the time.

    Args:
        confidence: Of every row of the target. It alone sets the five.
        checked: The confidence of a random sample of them.
        right: Whether each of the sample is right.
        wanted: An accuracy, as a fraction.
    """
    for share in _SHARES:
        threshold = float(np.quantile(confidence, 1 - share, method="lower"))
        hits, misses = (int((x & (checked >= threshold)).sum()) for x in (right, ~right))
        if hits and beta.ppf(_RISK / len(_SHARES), hits, misses + 1) >= wanted:
            return threshold
    return None


def rows_needed(wanted: float) -> int:
    """The fewest accepted rows that can prove an accuracy, if all are right."""
    return math.ceil(math.log(_RISK / len(_SHARES)) / math.log(wanted))


def check(predictor: Predictor, data: DomainPair, wanted: float) -> dict[str, float]:
    """Return the rows that ``ckb test`` scores, and for a random sample what they prove."""
    split = data.checked()
    assert split.labels is not None
    scored = is_labelled(split.labels)[split.indices]
    if doubt := _not_random(predictor, data, split.indices[scored]):
        warn(f"{doubt} The scores hold for these rows alone, and there is no interval.")
    found = {"test/rows": float(scored.sum()), "test/target_rows": float(len(data.domain("test")))}
    if not predictor.is_classifier or doubt:
        return found
    # Labels are never a reason to be in the sample, but being trained on is a reason not to be.
    others = ~scored & ~np.isin(split.indices, data.trained_rows())
    rest = Split(split.rows, split.indices[others]).sample(5000).indices
    rows = np.concatenate([split.indices[scored], rest])
    best, confidence, _ = predictor.decode(predictor.outputs_of(Split(split.rows, rows)).scores)
    assert confidence is not None
    count, whole = int(scored.sum()), confidence.numpy()
    right = (best[:count] == split.labels[rows[:count]]).numpy()
    found["test/accuracy_low"], found["test/accuracy_high"] = accuracy_interval(
        int(right.sum()), count
    )
    estimate = predictor.reference and predictor.reference.estimate
    if estimate and found["test/accuracy_high"] < estimate.low:
        warn(f"The labels contradict the fit's estimate of {estimate.accuracy:.0%}. Go by them.")
    if (threshold := accept_above(whole, whole[:count], right, wanted)) is not None:
        found |= {"test/threshold": threshold, "test/accepted": float((whole >= threshold).mean())}
    return found


def conformal_radius(predictor: Predictor, data: DomainPair, level: float) -> list[float]:
    """How far a regression's interval must reach to cover ``level`` of the rows, for each value."""
    split = data.checked()
    assert split.labels is not None
    rows = split.labelled().indices
    if doubt := _not_random(predictor, data, rows):
        raise InputError(doubt)
    if (rank := math.ceil(round((len(rows) + 1) * level, 9))) > len(rows):
        raise InputError(
            f"An interval of {level:.0%} needs {math.ceil(round(level / (1 - level), 9))} labelled "
            f"rows that were not trained on, and there are {len(rows)}. Label more, or lower it."
        )
    errors = (predictor.outputs_of(Split(split.rows, rows)).scores - split.labels[rows]).abs()
    return errors.kthvalue(rank, 0).values.tolist()


def _not_random(predictor: Predictor, data: DomainPair, rows: np.ndarray) -> str | None:
    """Why the labelled ``rows`` are no random sample, if that is known."""
    if (given := data.answers()) is None:
        return None
    trained = data.trained_rows()
    if left_out := len(set(given.rows) & set(trained)):
        warn(f"The model was trained on {left_out} of the target_labels, so they do not count.")
    suggested = set(given.picked)
    few = 3 <= len(rows) <= min(CANDIDATES, len(data.domain("test"))) / 4
    if not given.chosen and few and left_out < len(given.rows):  # The file may have lost its marks.
        again = set(informative_rows(predictor, data, trained, len(rows))) & set(rows)
        suggested = again if len(again) > 0.7 * len(rows) else set()
    if not (count := len(suggested & set(rows))):
        return None
    return (
        f"{count} of the {len(rows)} rows were suggested for being hard, so they are no random "
        "sample. To check the model, label the rows of 'ckb suggest --random true'."
    )
