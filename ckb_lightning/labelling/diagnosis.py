"""How far to trust predictions, from what the ensemble's agreement has meant on other shifts."""

import math
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor

from ckb_lightning.core.errors import Issue

#: The logit of the accuracy, as a line in the logit of the margin. ``benchmarks/trust.py`` fits it.
SLOPE, INTERCEPT = 1.4, 0.82
#: The interval reaches this far to each side. Under a shift it also reaches a share of the
#: estimated errors, within two limits.
LEAST_REACH, REACH, REACH_LIMITS = 0.04, 0.6, (0.08, 0.22)
#: A target with fewer distinct rows says too little to adapt to.
FEWEST_ROWS = 20
#: A regression's learners share errors that their disagreement does not show.
_WIDENING = 1.4

SMALL_TARGET = Issue(
    "small_target",
    f"The target has fewer than {FEWEST_ROWS} distinct rows, which is too few to adapt to. The "
    "model has not been adapted.",
)


@dataclass(frozen=True)
class Estimate:
    """An estimate of the accuracy, in shares of the target's rows.

    It is experience from other shifts, and no guarantee.

    Attributes:
        accuracy: The estimate.
        low: The lower end of its interval.
        high: The upper end.
        changed: Where the prediction differs from that of a network that did not adapt.
        gain: The estimate, less that for the network that did not adapt.
        disputed: Where the class depends on whether the class shares or the whole target moved, if
            the data cannot tell. The estimate and its lower end allow for that.
        guessing: Whether held-out rows of the source are predicted no better than by chance.
    """

    accuracy: float
    low: float
    high: float
    changed: float
    gain: float
    disputed: float = 0.0
    guessing: bool = False

    @classmethod
    def around(
        cls, accuracy: float, reach: float, changed: float, gain: float, disputed: float
    ) -> Self:
        low, high = max(accuracy - reach, 0.0), min(accuracy + reach, 1.0)
        return cls(accuracy, low, high, changed, gain, disputed).doubted(disputed)

    def doubted(self, share: float) -> Self:
        """If that share of the predictions may all be wrong, half of it is taken to be."""
        accuracy = min(self.accuracy, 1 - share / 2)
        return replace(self, accuracy=accuracy, low=min(self.low * (1 - share), accuracy))

    @property
    def suggests_negative_transfer(self) -> bool:
        """Whether many predictions changed, and the ensemble finds them worse than before."""
        return self.changed > 0.05 and self.gain < 0


@dataclass(frozen=True)
class Diagnosis:
    """What a fit says of its target, or ``monitor`` of a batch.

    Attributes:
        estimate: Of the accuracy. It is None with no target, in regression, and with unknown
            classes.
        issues: It is empty if nothing was noticed.
        shift: ``"none"``, ``"class_shares"`` or ``"inputs"``. A fit on under 20 rows has None.
        columns: How far each column that moved did so, with those that matter most first.
        expected: Other scores to expect, where they can be told: ``commonest_class_accuracy``;
            of two classes, the positive one's ``auroc``, ``recall`` and ``precision``; and in
            regression the fit's ``mae``, which does not follow drift.
    """

    estimate: Estimate | None
    issues: list[Issue]
    shift: str | None = None
    columns: dict[str, float] = field(default_factory=dict)
    expected: dict[str, float] = field(default_factory=dict)

    def estimates(self) -> dict[str, float] | None:
        """The accuracy with its interval, and the ``expected`` scores, as plain data."""
        ends = ("accuracy", "low", "high") if self.estimate else ()
        return {name: getattr(self.estimate, name) for name in ends} | self.expected or None


def doubts(estimate: Estimate) -> list[Issue]:
    if estimate.guessing:
        message = (
            "On held-out rows of the source, the model does no better than guessing. The inputs "
            "may say nothing of the label: check the label column, or add rows or better inputs."
        )
        return [Issue("no_signal", message)]
    message = (
        "Either some classes have become far more common, or the whole target has moved so that it "
        "looks that way, and the data cannot tell which. The predictions assume the first. Under "
        f"the second, {estimate.disputed:.0%} of them would change. Ten labels will settle it."
    )
    return [Issue("ambiguous_shift", message)] if estimate.disputed else []


def new_class(share: float) -> Issue:
    message = (
        f"About {share:.0%} of the target is a group that fits no class of the source. It may be a "
        "new class, or a known one that has moved far. Label some of its rows."
    )
    return Issue("new_class", message)


def half_width(accuracy: float, rows: int, apart: float = 1.0) -> float:
    """Of an estimate's interval, for domains that are from 0 (alike) to 1 (plainly) ``apart``."""
    luck = 2 * math.sqrt(max(accuracy * (1 - accuracy), 1 / rows) / rows)
    shifted = min(max(REACH * (1 - accuracy), REACH_LIMITS[0]), REACH_LIMITS[1])
    return math.hypot(luck, LEAST_REACH + apart * shifted)


def unused_sources(weights: dict[str, float]) -> list[Issue]:
    cause = "its labels cannot be learnt, or contradict the other sources'. Check it."
    return [Issue("unused_source", f"{n} was not used: {cause}") for n in weights if not weights[n]]


def estimate_accuracy(
    consensus: Tensor, unadapted: Tensor, predictions: Tensor | None = None, disputed: float = 0.0
) -> Estimate:
    """Of some predicted classes (m,), by default the consensus's own.

    Args:
        consensus: Class probabilities, (m, k).
        unadapted: The classes that a model gives with no adapting, (m,).
        predictions: Of any model.
        disputed: As in ``Estimate``.
    """
    predictions = consensus.argmax(1) if predictions is None else predictions
    logits = consensus.clamp_min(1e-9).log()
    chances = (inverse_temperature(logits, expected_accuracy(consensus)) * logits).softmax(1)
    ours, plain = (float(chances.gather(1, x[:, None]).mean()) for x in (predictions, unadapted))
    changed = float((predictions != unadapted).float().mean())
    return Estimate.around(ours, half_width(ours, len(consensus)), changed, ours - plain, disputed)


def margin_logit(consensus: Tensor) -> float:
    """Of the mean lead of a row's first class over its second."""
    first, second = torch.nn.functional.pad(consensus, (0, 1)).topk(2).values.mean(0).tolist()
    return math.log((first - second + 0.01) / (1.01 - first + second))


def expected_accuracy(consensus: Tensor) -> float:
    return 1 / (1 + math.exp(-SLOPE * margin_logit(consensus) - INTERCEPT))


def radius(deviation: Tensor, level: float) -> Tensor:
    """How far a regression's interval reaches, if its errors are normal."""
    return NormalDist().inv_cdf((1 + level) / 2) * _WIDENING * deviation


def inverse_temperature(logits: Tensor, wanted: float) -> float:
    """The factor on the logits, from 1/8 to 8, at which their mean confidence is ``wanted``."""
    power, step = logits.new_zeros(()), 1.5
    for _ in range(10):
        confidence = (logits * 2**power).softmax(1).amax(1).nanmean()
        power, step = power + step * (wanted - confidence).sign().nan_to_num(), step / 2
    return float(2**power)
