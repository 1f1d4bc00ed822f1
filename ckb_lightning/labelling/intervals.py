"""How large a regression's errors are at each predicted value, and the intervals that follow.

Errors often grow with the prediction, so one width would be too narrow for the high predictions and
too wide for the low. An ``ErrorProfile`` therefore has a curve of the typical error's *size*
against the prediction. An interval reaches a multiple of that size to each side. The multiple is a
quantile of held-out errors, each divided by its own size, as in normalised conformal prediction
(Papadopoulos et al., 2008).
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

#: The curve has a point for about this many held-out rows, within the limits below.
_ROWS_PER_POINT = 75
#: The fewest and the most points of the curve.
_POINT_LIMITS = (2, 10)
#: Each point's size is drawn towards the mean error, as if by this many rows.
_PRIOR_ROWS = 3
#: The multiples are stored for intervals that hold these fractions of the true values.
_LEVELS = (0.0, 0.2, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98)
#: The mean absolute value of a normal error, in standard deviations.
MEAN_NORMAL_ERROR = math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class ErrorProfile:
    """The errors of one output of a regression, as plain data that a checkpoint can hold.

    Attributes:
        predictions: The points of the curve, in rising order. Each is the mean of many rows.
        sizes: The mean absolute error around each of those predictions.
        multiples: For each of a fixed list of levels, how many sizes an interval has to reach.
    """

    predictions: list[float]
    sizes: list[float]
    multiples: list[float]

    @classmethod
    def from_errors(cls, predictions: np.ndarray, errors: np.ndarray) -> Self:
        """Learn the profile from held-out rows' predictions and absolute errors, both (n,)."""
        n_points = np.clip(len(errors) // _ROWS_PER_POINT, *_POINT_LIMITS)
        bins = np.array_split(np.argsort(predictions, kind="stable"), n_points)
        prior = _PRIOR_ROWS * max(float(errors.mean()), 1e-30)  # No size is then 0.
        curve = cls(
            predictions=[float(predictions[rows].mean()) for rows in bins],
            sizes=[float(errors[rows].sum() + prior) / (len(rows) + _PRIOR_ROWS) for rows in bins],
            multiples=[],
        )

        # The factor is conformal prediction's allowance for a finite sample.
        levels = np.minimum(np.array(_LEVELS) * (1 + 1 / len(errors)), 1)
        multiples = np.quantile(errors / curve.size_at(predictions), levels)
        return replace(curve, multiples=multiples.tolist())

    @classmethod
    def normal(cls, deviation: float) -> Self:
        """Return the profile of normal errors that have one standard deviation everywhere."""
        multiples = [_z_score(level) / MEAN_NORMAL_ERROR for level in _LEVELS]
        return cls(predictions=[0.0], sizes=[MEAN_NORMAL_ERROR * deviation], multiples=multiples)

    def scaled(self, factor: float) -> Self:
        """Return the profile of errors that are this many times as large."""
        return replace(self, sizes=[size * factor for size in self.sizes])

    def in_units(self, mean: float, std: float) -> Self:
        """Return the profile in the labels' own units, if it was learnt on standardised labels."""
        predictions = [prediction * std + mean for prediction in self.predictions]
        return replace(self.scaled(std), predictions=predictions)

    def size_at(self, predictions: np.ndarray) -> np.ndarray:
        """Return the mean absolute error to expect of each prediction."""
        return _interpolate(predictions, self.predictions, self.sizes)

    def multiple(self, coverage: float) -> float:
        """Return how many sizes an interval must reach to hold this fraction of the true values."""
        z_scores = [_z_score(level) for level in _LEVELS]
        return float(_interpolate(np.array(_z_score(coverage)), z_scores, self.multiples))


#: The profile whose size is 1 at every prediction. It has no multiples of its own.
UNIT_PROFILE = ErrorProfile(predictions=[0.0], sizes=[1.0], multiples=[])


class IntervalRule(NamedTuple):
    """Gives any predictions their intervals. Each list has an entry for each output.

    Attributes:
        profiles: The size of the error at each prediction.
        multiples: How many such sizes an interval reaches to each side.
        floor: The lowest value that the output can have, which may be minus infinity.
    """

    profiles: list[ErrorProfile]
    multiples: list[float]
    floor: list[float]

    @classmethod
    def constant(cls, radii: list[float]) -> Self:
        """Return the rule by which all the intervals of an output reach equally far."""
        return cls([UNIT_PROFILE] * len(radii), radii, floor=[-math.inf] * len(radii))

    def __call__(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lower and the upper ends for predictions (n, outputs), in the same shape."""
        sizes = error_sizes(self.profiles, predictions)
        radii = sizes * sizes.new_tensor(self.multiples)
        low = (predictions - radii).maximum(sizes.new_tensor(self.floor))
        return low, predictions + radii


def error_sizes(profiles: list[ErrorProfile], predictions: Tensor) -> Tensor:
    """Return the mean absolute error to expect of each of the predictions, (n, outputs)."""
    columns = predictions.cpu().double().numpy().T
    sizes = [profile.size_at(column) for profile, column in zip(profiles, columns, strict=True)]
    return torch.from_numpy(np.stack(sizes, axis=1)).to(predictions)


def _z_score(coverage: float) -> float:
    """Return how many deviations to each side hold this fraction of a normal distribution."""
    return NormalDist().inv_cdf((1 + coverage) / 2)


def _interpolate(x: np.ndarray, points: list[float], values: list[float]) -> np.ndarray:
    """Follow straight lines between some points. Beyond an end, the line goes on only if it rises.

    The slope there is taken from the middle point, as that of the last two would be noisy.
    """
    result = np.interp(x, points, values)
    middle = (len(points) - 1) / 2
    for end, inner in [(0, math.ceil(middle)), (-1, math.floor(middle))]:
        run = points[end] - points[inner]
        rise = values[end] - values[inner]
        if run and rise > 0:
            result = result + rise * np.maximum((x - points[end]) / run, 0)
    return result
