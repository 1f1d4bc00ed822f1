"""How far to trust predictions, from what the panel's votes have meant on other shifts."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

#: The logit of the accuracy, as a line in the logit of the margin. ``benchmarks/trust.py`` fits it.
SLOPE, INTERCEPT = 1.4, 0.82
#: The interval reaches this far to each side.
REACH = 0.15
#: A regression's learners share errors that their disagreement does not show.
_WIDENING = 1.4


@dataclass
class Trust:
    """Shares of the target's rows. It is experience from other shifts, and no guarantee.

    Attributes:
        accuracy: The estimate.
        low: The lower end of its interval.
        high: The upper end.
        changed: Where the prediction differs from that of a network that did not adapt.
        gain: The estimate, less that for the network that did not adapt.
    """

    accuracy: float
    low: float
    high: float
    changed: float
    gain: float

    @property
    def fears_harm(self) -> bool:
        """Whether many predictions changed, and the panel finds them hardly better or worse."""
        return self.changed > 0.05 and self.gain < 0.15 * self.changed


def judge(consensus: Tensor, unadapted: Tensor, predictions: Tensor | None = None) -> Trust:
    """Judge some predicted classes (m,), by default the consensus's own.

    Args:
        consensus: Class probabilities, (m, k).
        unadapted: The classes that a model gives with no adapting, (m,).
        predictions: Of any model.
    """
    predictions = consensus.argmax(1) if predictions is None else predictions
    logits = consensus.clamp_min(1e-9).log()
    chances = (sharpness(logits, expected_accuracy(consensus)) * logits).softmax(1)
    ours, plain = (float(chances.gather(1, x[:, None]).mean()) for x in (predictions, unadapted))
    reach = max(REACH, len(consensus) ** -0.5)  # Few rows are lucky or unlucky.
    low, high = max(ours - reach, 0.0), min(ours + reach, 1.0)
    return Trust(ours, low, high, float((predictions != unadapted).float().mean()), ours - plain)


def margin_logit(consensus: Tensor) -> float:
    """Of the mean lead of a row's first class over its second."""
    first, second = torch.nn.functional.pad(consensus, (0, 1)).topk(2).values.mean(0).tolist()
    return math.log((first - second + 0.01) / (1.01 - first + second))


def expected_accuracy(consensus: Tensor) -> float:
    return 1 / (1 + math.exp(-SLOPE * margin_logit(consensus) - INTERCEPT))


def radius(deviation: Tensor, level: float) -> Tensor:
    """How far a regression's interval reaches, if its errors are normal."""
    return NormalDist().inv_cdf((1 + level) / 2) * _WIDENING * deviation


def sharpness(logits: Tensor, wanted: float) -> Tensor:
    """The factor on the logits, from 1/8 to 8, at which their mean confidence is ``wanted``."""
    power, step = logits.new_zeros(()), 1.5
    for _ in range(10):
        confidence = (logits * 2**power).softmax(1).amax(1).nanmean()
        power, step = power + step * (wanted - confidence).sign().nan_to_num(), step / 2
    return 2**power
