"""Estimating a model's accuracy on a target that has no labels.

The ensemble's *consensus* is the weighted mean of its learners' class probabilities. The more the
learners agree, the larger is the *margin*, or the lead of a row's likeliest class over its second.
On other shifts the mean margin has predicted the accuracy. So the estimate is experience, and no
guarantee. ``benchmarks/trust.py`` fits the line between the two, and measures how often the
intervals hold.

A fitted model *blends* a network that has learnt the consensus with the *stack*: boosted trees and
linear models that learn only the source. ``estimate_blend_accuracy`` allows for both, and takes the
network to be as accurate as the consensus.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.nn.functional import pad

from ckb_lightning.core.groups import design_effect
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.labelling.stack_fit import HeldOut

#: The slope of the fitted line from the log-odds of the consensus's margin to that of the accuracy.
ACCURACY_SLOPE = 1.4
#: The intercept of the line whose slope is ``ACCURACY_SLOPE``.
ACCURACY_INTERCEPT = 0.82

#: The estimate's own error reaches this far to each side, even with no shift.
_MIN_HALF_WIDTH = 0.04
#: Under a clear shift the estimate's error reaches this much further. The interval then held the
#: accuracy on nine in ten of the shifts that ``benchmarks/trust.py`` measures.
_SHIFT_HALF_WIDTH = 0.12

#: Adapting may have done harm only if it changed more than this fraction of the predictions.
_MANY_CHANGES = 0.05
#: A model counts as better than guessing if its held-out predictions reach this z-score.
_SIGNAL_Z_SCORE = 2.5

#: The first step of the search for a temperature, in doublings. All its steps add up to nearly 3.
_FIRST_TEMPERATURE_STEP = 1.5
#: The number of steps in the search for a temperature, each of which is half the last.
_TEMPERATURE_STEPS = 10


@dataclass(frozen=True)
class Estimate:
    """An estimate of the accuracy on a target. All its figures are fractions of the target's rows.

    It is experience from other shifts, and no guarantee.

    Attributes:
        accuracy: The estimated accuracy.
        low: The lower end of its interval.
        high: The upper end of its interval.
        changed: The rows whose prediction differs from that of the model that did not adapt.
        gain: The estimated accuracy, less that of the model that did not adapt.
        disputed: The rows whose class depends on whether the class shares or the whole target
            moved, if the data cannot tell. The estimate and its lower end allow for them.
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
    def around(cls, accuracy: float, half_width: float, disputed: float) -> Self:
        """Return an estimate with a symmetric interval, lowered for any disputed rows.

        It is not yet compared with another model, so ``changed`` and ``gain`` are 0.
        """
        low = max(accuracy - half_width, 0.0)
        high = min(accuracy + half_width, 1.0)
        estimate = cls(accuracy, low, high, changed=0.0, gain=0.0, disputed=disputed)
        return estimate.allowing_for(disputed)

    def compared_with(
        self, probabilities: Tensor, classes: Tensor, unadapted_classes: Tensor
    ) -> Self:
        """Return the estimate with what adapting changed and gained.

        Args:
            probabilities: The calibrated chance of each class, (m, k).
            classes: The classes that the estimate is for, (m,).
            unadapted_classes: Those of the model that did not adapt, (m,).
        """
        accuracy = _chance_of_being_right(probabilities, classes)
        unadapted_accuracy = _chance_of_being_right(probabilities, unadapted_classes)
        changed = float((classes != unadapted_classes).float().mean())
        return replace(self, changed=changed, gain=accuracy - unadapted_accuracy)

    def without_gain(self) -> Self:
        """Return the estimate for the model that did not adapt, whose interval is as wide."""

        def lowered(accuracy: float) -> float:
            return min(max(accuracy - self.gain, 0.0), 1.0)

        return replace(
            self,
            accuracy=lowered(self.accuracy),
            low=lowered(self.low),
            high=lowered(self.high),
            changed=0.0,
            gain=0.0,
        )

    def allowing_for(self, doubtful_fraction: float) -> Self:
        """Return a lower estimate, given that a fraction of the predictions may all be wrong.

        The accuracy takes at least half of them to be wrong, and the lower end all of them.
        """
        accuracy = min(self.accuracy, 1 - doubtful_fraction / 2)
        low = min(self.low * (1 - doubtful_fraction), accuracy)
        return replace(self, accuracy=accuracy, low=low)

    @property
    def suggests_negative_transfer(self) -> bool:
        """Whether adapting changed many predictions, and is estimated to have lost accuracy."""
        return self.changed > _MANY_CHANGES and self.gain < 0


def estimate_accuracy(
    consensus: Tensor,
    unadapted_classes: Tensor,
    predicted_classes: Tensor | None = None,
    disputed: float = 0.0,
) -> Estimate:
    """Estimate the accuracy of some predictions, by how likely the ensemble finds them.

    Args:
        consensus: The ensemble's class probabilities, (m, k).
        unadapted_classes: The classes that a model gives with no adapting, (m,).
        predicted_classes: The classes to judge, (m,). By default they are the consensus's own.
        disputed: The fraction of the rows that depend on the kind of shift, as in ``Estimate``.
    """
    if predicted_classes is None:
        predicted_classes = consensus.argmax(1)

    calibrated = calibrate(CLASSIFICATION.to_scores(consensus), expected_accuracy(consensus))
    accuracy = _chance_of_being_right(calibrated, predicted_classes)
    estimate = Estimate.around(accuracy, interval_half_width(accuracy, len(consensus)), disputed)
    return estimate.compared_with(calibrated, predicted_classes, unadapted_classes)


def calibrate(logits: Tensor, accuracy: float) -> Tensor:
    """Return probabilities for some logits, (m, k), whose mean confidence is that accuracy."""
    return (logits * inverse_temperature(logits, accuracy)).softmax(1)


def _chance_of_being_right(probabilities: Tensor, classes: Tensor) -> float:
    return float(probabilities.gather(1, classes[:, None]).mean())


def estimate_blend_accuracy(
    ensemble_accuracy: float,
    stack_probabilities: Tensor,
    stack_weight: float,
    held_out: HeldOut,
    shift: float,
    disputed: float,
) -> Estimate:
    """Estimate the accuracy of a blend of the ensemble with the stack, which does not adapt.

    Args:
        ensemble_accuracy: The estimated accuracy of the ensemble alone.
        stack_probabilities: The stack's calibrated probabilities for the target, (m, k).
        stack_weight: The stack's weight in the blend, from 0 to 1.
        held_out: The stack's cross-validated predictions of the source.
        shift: How clearly the domains differ, from 0 to 1.
        disputed: The fraction of the rows that depend on the kind of shift, as in ``Estimate``.
    """
    # Learners find clusters in noise too. So the ensemble is taken to beat the commonest class by
    # at most twice as much as the stack does on the source.
    commonest_share = float(held_out.labels.mean(0).max())
    # The held-out labels are one-hot, so the disagreement with them is the error rate.
    source_accuracy = 1 - CLASSIFICATION.disagreement(held_out.stack_predictions, held_out.labels)
    # A stack that is worse than the commonest class sets the ceiling at its own accuracy.
    ceiling = max(2 * source_accuracy - commonest_share, source_accuracy)

    ensemble_weight = 1 - stack_weight
    ensemble_accuracy = min(ensemble_accuracy, ceiling)
    # The stack is calibrated, so its mean confidence is its expected accuracy.
    stack_accuracy = float(stack_probabilities.amax(1).mean())
    accuracy = stack_weight * stack_accuracy + ensemble_weight * ensemble_accuracy

    is_guessing = _is_guessing(held_out)
    if is_guessing:
        accuracy = min(accuracy, commonest_share)
        disputed = 0.0

    # The estimate rests on both samples, so the smaller one sets its sampling error.
    # Both are taken to come in groups as the source does.
    is_correct = held_out.stack_predictions.argmax(1) == held_out.labels.argmax(1)
    n_rows = min(len(stack_probabilities), len(held_out.labels))
    n_independent_rows = n_rows / design_effect(is_correct.double().numpy(), held_out.groups)
    half_width = interval_half_width(accuracy, n_independent_rows, shift)
    estimate = Estimate.around(accuracy, half_width, disputed)
    return replace(estimate, guessing=is_guessing)


def _is_guessing(held_out: HeldOut) -> bool:
    """Return whether a z-test fails to find a class's probability higher where it is the label."""
    predictions = held_out.stack_predictions - held_out.stack_predictions.mean(0)
    labels = held_out.labels - held_out.labels.mean(0)
    covariances = (predictions * labels).sum(1)
    # The rows' terms average 0 under chance, so their norm estimates the deviation of their sum.
    deviation = covariances.norm() * design_effect(covariances.numpy(), held_out.groups) ** 0.5
    return bool(covariances.sum() <= _SIGNAL_Z_SCORE * deviation)


def expected_accuracy(consensus: Tensor) -> float:
    """Return the accuracy that a consensus with this margin has had on other shifts."""
    log_odds = ACCURACY_SLOPE * margin_logit(consensus) + ACCURACY_INTERCEPT
    return 1 / (1 + math.exp(-log_odds))


def margin_logit(consensus: Tensor) -> float:
    """Return log(m / (1 - m)), the log-odds of the consensus's mean margin m."""
    with_spare_class = pad(consensus, (0, 1))  # There is then a second even with one class.
    first, second = with_spare_class.topk(2).values.mean(0).tolist()
    # The hundredths keep the result finite at a margin of 0 or 1.
    return math.log((first - second + 0.01) / (1.01 - first + second))


def interval_half_width(accuracy: float, n_rows: float, shift: float = 1.0) -> float:
    """Return how far an estimate's interval reaches to each side.

    It joins two independent errors: the luck of the sample, and that of the estimate itself.

    Args:
        accuracy: The estimated accuracy.
        n_rows: How many independent rows the estimate rests on.
        shift: How clearly the domains differ, from 0 to 1.
    """
    variance = max(accuracy * (1 - accuracy), 1 / n_rows)  # Even an accuracy of 1 has an error.
    sampling_error = 2 * math.sqrt(variance / n_rows)  # Two standard errors.
    return math.hypot(sampling_error, _MIN_HALF_WIDTH + shift * _SHIFT_HALF_WIDTH)


def inverse_temperature(logits: Tensor, confidence: float) -> float:
    """Return the factor on the logits, from 1/8 to 8, that gives them this mean confidence.

    It is found by bisection, and rows of NaN are ignored.
    """
    doublings = logits.new_zeros(())
    step = _FIRST_TEMPERATURE_STEP
    for _ in range(_TEMPERATURE_STEPS):
        probabilities = (logits * 2**doublings).softmax(1)
        shortfall = confidence - probabilities.amax(1).nanmean()
        # If every row is NaN, the shortfall is too, and the factor stays 1.
        doublings = doublings + step * shortfall.sign().nan_to_num()
        step /= 2
    return float(2**doublings)
