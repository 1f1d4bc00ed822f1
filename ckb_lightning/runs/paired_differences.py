"""How much one variant's score differs from a baseline's, and how sure that is.

Two runs are a *pair* if they have the same task and the same seed. They then start from the same
weights and see the same batches, so their difference varies less than either score.
"""

import math
from typing import NamedTuple

import pandas as pd
from scipy import stats

#: The probability with which an interval holds the true mean.
CONFIDENCE = 0.95

#: The lower and the upper end of an interval.
Interval = tuple[float, float]


class PairedDifference(NamedTuple):
    """A variant's score minus the baseline's.

    Attributes:
        mean: The mean over all pairs.
        over_seeds: Where that mean would lie with ever more seeds, on these same tasks. With one
            seed it is None.
        over_tasks: Where it would lie with ever more tasks like these. With one task it is None.
        higher: The number of pairs in which the variant has the higher score.
        lower: The number in which it has the lower one.
        pairs: The number of pairs.
    """

    mean: float
    over_seeds: Interval | None
    over_tasks: Interval | None
    higher: int
    lower: int
    pairs: int


def paired_difference(scores: pd.DataFrame, baseline: pd.DataFrame) -> PairedDifference | None:
    """Compare two variants on the tasks that both have run, or return None if there is no pair.

    A seed counts only if it has a pair on all those tasks, so that each task has the same weight.

    Args:
        scores: The variant's scores, with a row for each seed, a column for each task, and NaN
            where a run is missing.
        baseline: The baseline's scores, likewise.

    Example:
        >>> scores, baseline = pd.DataFrame([[3.0], [6.0]]), pd.DataFrame([[1.0], [2.0]])
        >>> paired_difference(scores, baseline).mean
        3.0
    """
    differences = scores - baseline
    differences = differences.dropna(axis="columns", how="all")
    differences = differences.dropna(axis="index", how="any")
    if differences.empty:
        return None

    seed_means = differences.mean(axis="columns")
    task_means = differences.mean(axis="index")
    return PairedDifference(
        mean=float(seed_means.mean()),
        over_seeds=_t_interval(seed_means),
        over_tasks=_t_interval(task_means),
        higher=int((differences > 0).to_numpy().sum()),
        lower=int((differences < 0).to_numpy().sum()),
        pairs=differences.size,
    )


def _t_interval(values: pd.Series) -> Interval | None:
    """Return Student's interval for the mean of independent values, which must be two or more."""
    count = len(values)
    if count < 2:
        return None
    standard_error = values.std() / math.sqrt(count)
    half_width = stats.t.ppf((1 + CONFIDENCE) / 2, df=count - 1) * standard_error
    return float(values.mean() - half_width), float(values.mean() + half_width)
