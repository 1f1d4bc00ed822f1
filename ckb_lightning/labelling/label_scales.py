"""The scale on which the stack's members learn a regression's labels: plain or logarithmic.

The *stack* is the model of the source that does not adapt, and is a weighted mean of its *members*.
Amounts such as prices and counts are never negative, and their causes tend to multiply them. The
members then learn their logarithms, if cross-validation finds that better.

The labels here may have been standardised, so their true zero need not lie at 0. An output's
*floor* is that zero if no prediction may fall below it, and otherwise minus infinity.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ckb_lightning.core.privacy import shared_quantiles

#: Labels have a floor only if their mean is within this many deviations of zero. Further out, that
#: none is negative says nothing, as with temperatures in summer.
_MAX_DEVIATIONS_FROM_ZERO = 3
#: Before the logarithm, this quantile of the positive labels is added, so that a zero stays finite.
_SMALL_LABEL_QUANTILE = 0.01
#: A logarithm is predicted as at most that of this quantile of the labels, plus ``_HEADROOM``.
_LARGE_LABEL_QUANTILE = 0.999
#: The headroom in deviations of the logarithms. A trend would otherwise grow exponentially.
_HEADROOM = 0.5


def find_floor(labels: Tensor, zero: Tensor) -> Tensor:
    """Return each output's floor, (outputs,), given labels (n, outputs) and their true zero."""
    is_never_negative = labels.amin(0) >= zero
    is_near_zero = labels.mean(0) - zero < _MAX_DEVIATIONS_FROM_ZERO * labels.std(0, correction=0)
    return torch.where(is_never_negative & is_near_zero, zero, -torch.inf)


@dataclass(frozen=True)
class LabelScale:
    """How labels become the standardised numbers that the members learn. Each tensor is (outputs,).

    Attributes:
        is_logarithmic: Whether an output becomes ``log(label - origin)``.
        origin: A point below the labels of such an output. It is 0 for the others.
        mean: The mean of the labels, or of their logarithms.
        deviation: Their standard deviation.
        limit: The highest standardised logarithm that may be predicted.
    """

    is_logarithmic: Tensor
    origin: Tensor
    mean: Tensor
    deviation: Tensor
    limit: Tensor

    @classmethod
    def fit(cls, labels: Tensor, floor: Tensor) -> Self:
        """Return the scale that takes the logarithm of each output that has a finite ``floor``."""
        is_logarithmic = floor.isfinite()
        origin = torch.zeros_like(floor)
        highest = torch.zeros_like(floor)
        for output in is_logarithmic.nonzero()[:, 0].tolist():
            amounts = (labels[:, output] - floor[output]).numpy()
            # A checkpoint stores these, so they must not be any single row's label.
            levels = [_SMALL_LABEL_QUANTILE, _LARGE_LABEL_QUANTILE]
            quantiles = shared_quantiles(amounts[amounts > 0], levels)
            if not quantiles:  # Nearly every label is zero.
                is_logarithmic[output] = False
                continue
            small, large = quantiles
            origin[output] = floor[output] - small
            highest[output] = large + small

        values = torch.where(is_logarithmic, (labels - origin).log(), labels)
        mean = values.mean(0)
        deviation = values.std(0).clamp_min(1e-12)  # A constant output is divided by this.
        limit = ((highest.log() - mean) / deviation + _HEADROOM).where(is_logarithmic, 0)
        return cls(is_logarithmic, origin, mean, deviation, limit)

    def standardise(self, labels: Tensor) -> Tensor:
        """Return what the members learn for these labels, (n, outputs)."""
        values = torch.where(self.is_logarithmic, (labels - self.origin).log(), labels)
        return (values - self.mean) / self.deviation

    @property
    def log_deviation(self) -> Tensor:
        """The ``deviation`` of each logarithmic output, and 0 for the others."""
        return self.deviation.where(self.is_logarithmic, 0)

    def final_map(self, predictions: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factor and the offset that turn ``undo_logarithms`` into the labels' units.

        The exponential of a mean logarithm is too small. So its factor is the one that gives the
        held-out predictions the mean of their labels, much as in Duan's smearing (1983).

        Args:
            predictions: Standardised predictions of held-out rows, (n, outputs).
            labels: Those rows' labels, (n, outputs).
        """
        amounts = undo_logarithms(predictions, self.log_deviation, self.limit)
        smearing = (labels - self.origin).mean(0) / amounts.mean(0)
        factor = torch.where(self.is_logarithmic, smearing, self.deviation)
        offset = torch.where(self.is_logarithmic, self.origin, self.mean)
        return factor, offset

    def restore(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return standardised predictions of held-out rows in the units of their ``labels``."""
        factor, offset = self.final_map(predictions, labels)
        return undo_logarithms(predictions, self.log_deviation, self.limit) * factor + offset


def undo_logarithms(predictions: Tensor, log_deviation: Tensor, limit: Tensor) -> Tensor:
    """Return the exponential of each logarithmic output, up to a factor. The others stay."""
    amounts = (predictions.minimum(limit) * log_deviation).exp()
    return torch.where(log_deviation > 0, amounts, predictions)
