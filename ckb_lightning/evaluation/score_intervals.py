"""How far a score on some rows may lie from that on all rows like them, as a 95% interval.

Rows that belong together count for less than independent ones. Their labels are taken to be as
related as the most related of the columns in their ``Profile``.
"""

import math

from scipy.stats import beta, t

from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Profile

#: The chance that the truth lies outside an interval.
RISK = 0.05


def accuracy_interval(right: float, rows: float) -> tuple[float, float]:
    """Return a 95% confidence interval for the accuracy, from a random sample of predictions.

    It is Clopper and Pearson's interval, which is valid at any sample size. For rows that come in
    groups, pass their effective numbers, which need not be whole (Korn and Graubard, 1998).

    Args:
        right: How many predictions of the sample are right.
        rows: The size of the sample.

    Returns:
        The lower and the upper end, as fractions.

    Example:
        >>> low, high = accuracy_interval(right=167, rows=200)
        >>> print(f"{low:.1%} to {high:.1%}")
        77.6% to 88.4%
    """
    wrong = rows - right
    low = beta.ppf(RISK / 2, right, wrong + 1) if right else 0
    high = beta.ppf(1 - RISK / 2, right + 1, wrong) if wrong else 1
    return float(low), float(high)


def score_intervals(outcomes: Outcomes, profile: Profile) -> dict[str, list[float]]:
    """Return the ends for the accuracy, the AUROC or the mean absolute error, where measured."""
    scores = outcomes.scores()
    if not scores:
        return {}
    n_rows = float(profile.independent_rows(outcomes.n_labelled).min())

    if "mae" in scores:
        error = scores["mae"]
        # A few errors show little of their spread, which is usually about their mean.
        spread = outcomes.measured_values.absolute_error_std()
        margin = _margin(math.hypot(spread, error / n_rows**0.5), n_rows)
        return {"mae": [max(error - margin, 0.0), error + margin]}

    intervals = {"accuracy": _share_interval(scores["accuracy"], n_rows)}
    if "auroc" in scores:
        # An AUROC varies at most as much as a share among the rows of the rarer class does
        # (Birnbaum and Klose, 1957).
        rarer_share = outcomes.measured_classes.ranking.counts.sum(1).min() / outcomes.n_labelled
        intervals["auroc"] = _share_interval(scores["auroc"], rarer_share * n_rows)
    return intervals


def mean_prediction_interval(outcomes: Outcomes, profile: Profile, output: int) -> list[float]:
    """Return the ends for one class's share of the predictions, or for one output's mean."""
    mean = float(outcomes.predicted[output] / outcomes.rows)
    n_rows = float(profile.independent_rows()[-1])  # The last column is the prediction.
    if outcomes.task.is_classification:
        return _share_interval(mean, n_rows)
    # That tally takes the predictions for their own labels.
    margin = _margin(float(outcomes.expected_values.label_stds()[output]), n_rows)
    return [mean - margin, mean + margin]


def _share_interval(share: float, n_rows: float) -> list[float]:
    return list(accuracy_interval(min(share, 1) * n_rows, n_rows))


def _margin(deviation: float, n_rows: float) -> float:
    """Return how far Student's interval of a mean reaches to each side."""
    return float(t.isf(RISK / 2, max(n_rows - 1, 1)) * deviation / n_rows**0.5)
