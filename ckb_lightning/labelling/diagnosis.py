"""How far to trust predictions, from what the ensemble's agreement has meant on other shifts."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor

from ckb_lightning.labelling.voting import Labelling

#: The logit of the accuracy, as a line in the logit of the margin. ``benchmarks/trust.py`` fits it.
SLOPE, INTERCEPT = 1.4, 0.82
#: The interval reaches this far to each side.
HALF_WIDTH = 0.15
#: A target with fewer distinct rows says too little to adapt to.
FEWEST_ROWS = 20
#: A regression's learners share errors that their disagreement does not show.
_WIDENING = 1.4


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
            the data cannot tell. The interval reaches so much lower.
    """

    accuracy: float
    low: float
    high: float
    changed: float
    gain: float
    disputed: float = 0.0

    @classmethod
    def around(
        cls, accuracy: float, rows: int, changed: float, gain: float, disputed: float
    ) -> Self:
        reach = max(HALF_WIDTH, rows**-0.5)  # Few rows are lucky or unlucky.
        low, high = max(accuracy - reach - disputed, 0.0), min(accuracy + reach, 1.0)
        return cls(accuracy, low, high, changed, gain, disputed)

    @property
    def suggests_negative_transfer(self) -> bool:
        """Whether many predictions changed, and the ensemble finds them hardly better or worse."""
        return self.changed > 0.05 and self.gain < 0.15 * self.changed


@dataclass(frozen=True)
class Issue:
    """Something that the user should know about a fit.

    Attributes:
        code: A stable name for its kind.
        message: What was found, and what to do.
    """

    code: str
    message: str


@dataclass(frozen=True)
class Diagnosis:
    """What a fit says of itself.

    Attributes:
        estimate: Of the accuracy on the target. It is None with no target, in regression, and with
            unknown classes.
        issues: It is empty if nothing was noticed.
    """

    estimate: Estimate | None
    issues: list[Issue]


def diagnose(found: Labelling | None, estimate: Estimate | None) -> Diagnosis:
    usage = enumerate(found.usage if found else [])
    unused = unused_sources({f"Source {n} (counting from 0)": weight for n, weight in usage})
    return Diagnosis(estimate, (doubts(estimate) if estimate else []) + unused)


def doubts(estimate: Estimate) -> list[Issue]:
    if estimate.disputed:
        message = (
            "Either some classes have become far more common, or the whole target has moved so "
            "that it looks that way, and the data cannot tell which. The predictions assume the "
            f"first. Under the second, {estimate.disputed:.0%} of them would change. Ten labels "
            "will settle it: label the rows of 'ckb suggest --count 10', and fit again with them."
        )
        return [Issue("ambiguous_shift", message)]
    message = (
        f"Adapting may have done harm: it changed {estimate.changed:.0%} of the predictions, and "
        "the ensemble finds little support for the changes. A few target labels will settle it."
    )
    return [Issue("negative_transfer", message)] if estimate.suggests_negative_transfer else []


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
    return Estimate.around(ours, len(consensus), changed, ours - plain, disputed)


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
