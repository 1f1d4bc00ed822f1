"""Finding the batches in which labels show that the model has got worse.

A score has *fallen* if a run of batches is clearly worse than those before it, or if a batch is
clearly worse than its own estimate. Scores are compared as *losses*, for which higher is worse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from ckb_lightning.core.phrases import format_amount
from ckb_lightning.evaluation.costs import MIN_SCORED_ROWS, as_loss, is_clearly_worse
from ckb_lightning.evaluation.score_intervals import RISK
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.monitoring.entries import BatchEntry, issue_codes, main_score_name

#: The chance of finding any fall in a whole history that has none.
_FALSE_ALARM_RATE = 0.01
#: A fall is looked for in runs of up to this many batches.
_MAX_RUN = 12
#: A fall is over once later batches are better than it by this many standard errors.
_RECOVERY_Z_SCORE = 2.5
#: A batch that has drifted is suspect if its score is this many standard errors below the usual.
_SUSPECT_Z_SCORE = 2

#: The scores that may fall, with the words for them.
_SCORE_NAMES = {"accuracy": "accuracy", "auroc": "AUROC", "mae": "mean absolute error"}


class _Loss(NamedTuple):
    """The loss of one batch or of several, with its number of labels and its sampling variance."""

    value: float
    labelled: int
    variance: float

    @classmethod
    def of_batch(cls, batch: BatchEntry, score_name: str) -> "_Loss":
        value = as_loss(batch["scores"][score_name], score_name)
        labelled = batch["labelled"]
        if score_name in batch.get("intervals", {}):
            low, high = batch["intervals"][score_name]
            deviation = (high - low) / 2 / norm.isf(RISK / 2)
        else:  # One row's loss deviates by about its mean, or a fraction by at most a half.
            deviation = (value if score_name == "mae" else 0.5) / labelled**0.5
        return cls(value, labelled, deviation**2)

    @classmethod
    def pooled(cls, losses: Sequence["_Loss"]) -> "_Loss":
        values, labelled, variances = np.array(losses).T
        weights = labelled / labelled.sum()
        return cls(weights @ values, labelled.sum(), weights**2 @ variances)

    def z_score_above(self, other: "_Loss") -> float:
        deviation = (self.variance + other.variance) ** 0.5
        return (self.value - other.value) / max(deviation, np.finfo(float).tiny ** 0.5)


def find_falls(batches: Sequence[BatchEntry], is_in_time: bool) -> dict[str, str]:
    """Return a sentence for each batch whose score has fallen, by the batch's name.

    Args:
        batches: The whole history, in order.
        is_in_time: Whether that is an order in time. If not, no batch is compared with another.
    """
    labelled = [batch for batch in batches if batch["scores"]]
    n_tests = max(len(labelled), 1) * len(_SCORE_NAMES)
    critical_z = norm.isf(_FALSE_ALARM_RATE / n_tests)

    falls: dict[str, str] = {}
    if is_in_time:
        for score_name in _SCORE_NAMES:
            scored = [batch for batch in labelled if _is_comparable(batch, score_name)]
            falls = _falls_over_time(scored, score_name, critical_z) | falls
    for batch in labelled:
        if message := _fall_below_estimate(batch, critical_z):
            falls.setdefault(batch["name"], message)
    return falls


def is_costly(batch: BatchEntry, sound_batches: Sequence[BatchEntry]) -> bool | None:
    """Return whether labels suggest that a batch is worse than usual, or None if they are too few.

    That takes less evidence than a fall. The usual score is that of some earlier batches that have
    labels, or with none the one that the fit expected. With neither, the result is True.
    """
    if batch["labelled"] < MIN_SCORED_ROWS:
        return None
    score_name = main_score_name(batch["scores"])
    fit_score = batch.get("fit_score")
    if sound_batches:
        usual = _Loss.pooled([_Loss.of_batch(sound, score_name) for sound in sound_batches])
    elif fit_score is not None:
        usual = _Loss(as_loss(fit_score, score_name), labelled=0, variance=0)
    else:
        return True

    loss = _Loss.of_batch(batch, score_name)
    is_beyond_chance = loss.z_score_above(usual) > _SUSPECT_Z_SCORE
    return bool(is_beyond_chance and is_clearly_worse(loss.value, usual.value, score_name))


def _is_comparable(batch: BatchEntry, score_name: str) -> bool:
    """Return whether a batch has a score, and a way to tell how uncertain that is."""
    if score_name == "auroc":  # That depends on the rows of the rarer class.
        return "auroc" in batch.get("intervals", {})
    return score_name in batch["scores"]


def _falls_over_time(
    batches: list[BatchEntry], score_name: str, critical_z: float
) -> dict[str, str]:
    """Go through the batches in order, and return a sentence for each that is part of a fall."""
    losses = [_Loss.of_batch(batch, score_name) for batch in batches]

    def pool(indices: list[int]) -> _Loss:
        return _Loss.pooled([losses[index] for index in indices])

    falls: list[tuple[list[int], _Loss]] = []  # Each has its batches, and the usual loss before it.
    usual: list[int] = []
    fallen: list[int] = []
    for index, batch in enumerate(batches):
        if fallen:
            fallen.append(index)
            start, z_score = _best_split([losses[i] for i in fallen], direction=-1)
            midpoint = (pool(usual).value + pool(fallen[:start]).value) / 2
            if z_score > _RECOVERY_Z_SCORE and pool(fallen[start:]).value < midpoint:
                falls.append((fallen[:start], pool(usual)))
                usual, fallen = usual + fallen[start:], []
            continue

        usual.append(index)
        start, z_score = _best_split([losses[i] for i in usual], direction=1)
        before, after = usual[:start], usual[start:]
        is_beyond_chance = z_score > critical_z
        if is_beyond_chance and is_clearly_worse(pool(after).value, pool(before).value, score_name):
            usual, fallen = before, after
        elif batch.get("damaged"):  # It would make a poor score look usual.
            usual.pop()
    if fallen:
        falls.append((fallen, pool(usual)))

    messages: dict[str, str] = {}
    for indices, usual_loss in falls:
        verb = "rose" if score_name == "mae" else "fell"
        message = (
            f"By the labels, the {_SCORE_NAMES[score_name]} {verb} from "
            f"{_format_loss(usual_loss.value, score_name)} to "
            f"{_format_loss(pool(indices).value, score_name)}."
        )
        messages |= {batches[index]["name"]: message for index in indices}
    return messages


def _best_split(losses: list[_Loss], direction: int) -> tuple[int, float]:
    """Return where the last losses begin that differ most from the earlier, and their z-score.

    The ``direction`` is 1 to look for a rise, and -1 for a drop. One loss alone has the z-score 0.
    """
    z_scores = {}
    for start in range(max(len(losses) - _MAX_RUN, 1), len(losses)):
        before, after = _Loss.pooled(losses[:start]), _Loss.pooled(losses[start:])
        z_scores[start] = direction * after.z_score_above(before)
    return max(z_scores.items(), key=lambda item: item[1], default=(0, 0.0))


def _fall_below_estimate(batch: BatchEntry, critical_z: float) -> str | None:
    """Return a sentence if a batch's labels contradict its estimate, and for the worse."""
    estimate = batch["estimate"]
    if not estimate or "estimate_missed" not in issue_codes(batch):
        return None
    score_name = main_score_name(estimate)
    loss = _Loss.of_batch(batch, score_name)
    expected = _Loss(as_loss(estimate[score_name], score_name), labelled=0, variance=0)
    if loss.labelled < MIN_TARGET_ROWS or loss.z_score_above(expected) <= critical_z:
        return None
    return (
        f"By the labels, the {_SCORE_NAMES[score_name]} is {_format_loss(loss.value, score_name)}, "
        f"where {_format_loss(expected.value, score_name)} was expected."
    )


def _format_loss(loss: float, score_name: str) -> str:
    """Return the score that a loss stands for, as text."""
    return format_amount(loss) if score_name == "mae" else f"{1 - loss:.0%}"
