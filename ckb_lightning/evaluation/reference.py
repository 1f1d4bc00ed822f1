"""What a checkpoint keeps of its fit's data, so that later data can be compared with it.

That data is a labelled *source* and a *target* to predict. Users share checkpoints, so they hold
aggregates, and never a row. A ``Column`` is one watched number of a row, such as an input or the
prediction. Its *events* are yes-or-no questions, such as "at most the median". An *embedding* is
the output of the model's backbone.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from ckb_lightning.core.privacy import MIN_SHARED_ROWS
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.labelling import Estimate


class Moments(NamedTuple):
    """The count, the sum and the sum of squares of the known values in each column, (columns,)."""

    counts: np.ndarray
    sums: np.ndarray
    sums_of_squares: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Sum up the columns of (n, columns) values, in which NaN is a missing one."""
        counts = np.isfinite(values).sum(0)
        return cls(counts, np.nansum(values, 0), np.nansum(values**2, 0))

    def of_column(self, index: int) -> "Moments":
        """Return the moments of one column, as scalars."""
        return Moments(self.counts[index], self.sums[index], self.sums_of_squares[index])

    def mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's mean and standard deviation, which are NaN if it has no value."""
        counts = np.where(self.counts > 0, self.counts, np.nan)
        mean = self.sums / counts
        variance = self.sums_of_squares / counts - mean**2
        return mean, np.sqrt(variance.clip(0))  # Rounding can take a variance below 0.


@dataclass
class Profile:
    """Counts and sums over some rows. The profiles of two parts add up to that of the whole.

    Attributes:
        rows: How many rows each class has, (classes,). A row with no label counts in each class by
            its probability. A regression's rows all count as one class, as do rows that come after
            the fit.
        events: How many rows of each class have each event, (classes, events). The events of all
            columns lie side by side.
        moments: The ``Moments`` of each column's values, and then those of log |value|,
            (2, 3, columns). A change of units shows in the logarithms.
        relatedness: The mean correlation between two rows, for each column. It is above 0 if rows
            belong together, as one customer's do. With None they count as independent.
    """

    rows: np.ndarray
    events: np.ndarray
    moments: np.ndarray
    relatedness: np.ndarray | None = None

    @classmethod
    def from_values(
        cls, columns: Sequence[Column], values: np.ndarray, memberships: np.ndarray | None = None
    ) -> Self:
        """Return the profile of some rows.

        Args:
            columns: The watched columns, which define the events.
            values: Each row's number for each column, (n, columns), with NaN for a missing one.
            memberships: Each row's class probabilities, (n, classes). The default is one class.
        """
        # The weights are (classes, n), so their product with the events counts those by class.
        if memberships is None:
            weights_by_class = np.ones((1, len(values)), np.float32)
        else:
            weights_by_class = memberships.T.astype(np.float32)
        class_counts = weights_by_class.sum(1, dtype=float)

        event_counts = []
        for index, column in enumerate(columns):
            event_counts.append(weights_by_class @ column.events(values[:, index]))

        # A zero has no logarithm, and counts as missing there.
        log_sizes = np.full(values.shape, np.nan)
        np.log(np.abs(values), out=log_sizes, where=values != 0)
        moments = np.array([Moments.from_values(values), Moments.from_values(log_sizes)])
        return cls(class_counts, np.hstack(event_counts, dtype=float), moments)

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(
            self.rows + other.rows, self.events + other.events, self.moments + other.moments
        )

    @property
    def n_rows(self) -> float:
        """The number of rows in all classes together."""
        return self.rows.sum()

    @property
    def value_moments(self) -> Moments:
        """The moments of each column's values."""
        return Moments(*self.moments[0])

    @property
    def log_moments(self) -> Moments:
        """The moments of log |value| in each column, over the values that are not 0."""
        return Moments(*self.moments[1])

    def frequencies(self) -> np.ndarray:
        """Return the fraction of all rows that has each event, (events,)."""
        return self.events.sum(0) / self.n_rows

    def independent_rows(self, n_rows: float | None = None) -> np.ndarray:
        """Return how many independent rows would tell as much of each column, (columns,).

        With ``n_rows``, the figure is for a random sample of that many of the rows.
        """
        relatedness = self.relatedness
        if relatedness is None:
            relatedness = np.zeros(self.moments.shape[-1])
        n_rows = self.n_rows if n_rows is None else n_rows
        return n_rows / (1 + n_rows * relatedness)

    def of_first_columns(self, columns: Sequence[Column]) -> "Profile":
        """Return the profile of some columns that are the first of its own."""
        n_events = sum(column.n_events for column in columns)
        relatedness = None if self.relatedness is None else self.relatedness[: len(columns)]
        moments = self.moments[..., : len(columns)]
        return Profile(self.rows, self.events[:, :n_events], moments, relatedness)

    def without_small_groups(self) -> "Profile":
        """Return a copy with no sum over so few rows that it would give their values away.

        The small classes are pooled into one, which is dropped if it is still small. Moments of
        too few values become 0. After pooling, the classes no longer match the model's by index.
        """
        is_small = self.rows < MIN_SHARED_ROWS
        class_counts = _pool(self.rows, is_small)
        event_counts = _pool(self.events, is_small)
        is_kept = class_counts >= MIN_SHARED_ROWS

        # The first of the three moments is the count, (2, 1, columns). Its mask zeroes all three.
        value_counts = self.moments[:, :1]
        has_enough_values = value_counts >= MIN_SHARED_ROWS
        moments = self.moments * has_enough_values
        return Profile(class_counts[is_kept], event_counts[is_kept], moments, self.relatedness)


@dataclass
class Reference:
    """The summary of a fit's data and of its expected quality, from a sample of each domain.

    Attributes:
        columns: The numbers of a row that are watched.
        target: The profile of the target, by predicted class. It is None if the rows are too few.
        source: The profile of the source, by true class. It is None if the fit had no source, or
            the rows are too few.
        centres: The mean embeddings of the source's classes, or else of the target's, (centres,
            width). Small classes have none, and if all are small there is one for all the rows. It
            is empty if neither domain has a profile.
        confidence: The mean probability of the likeliest class, over the target. It is 0 in
            regression, or if the target has no profile.
        calibrated: Whether the model's probabilities can be read as chances of being right.
        estimate: The estimated accuracy of the likeliest class on the target, if there is one.
        error: In regression, the expected mean absolute error on the target, if there is one.
        error_growth: The factor by which that error allows for the shift from the source.
    """

    columns: list[Column]
    target: Profile | None
    source: Profile | None
    centres: np.ndarray
    confidence: float = 0.0
    calibrated: bool = False
    estimate: Estimate | None = None
    error: float | None = None
    error_growth: float = 1.0

    def distance_to_centres(self, embeddings: np.ndarray) -> np.ndarray:
        """Return how far each of (n, width) embeddings lies from the nearest class centre, (n,).

        Reports show the furthest rows as the most unusual. There has to be at least one centre.
        """
        rows = torch.from_numpy(embeddings)
        centres = torch.from_numpy(self.centres).to(rows)
        return torch.cdist(rows, centres).amin(1).numpy()

    def state(self) -> dict[str, Any]:
        """Return the reference as plain data and tensors, which a checkpoint can hold."""
        return apply_to_collection(asdict(self), np.ndarray, torch.tensor)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a reference from what ``state`` returned."""
        # ``asdict`` made dicts of the nested dataclasses too, so each is rebuilt below.
        state = apply_to_collection(state, torch.Tensor, lambda tensor: tensor.cpu().numpy())
        fields = dict(state)
        for domain in ("source", "target"):
            if state[domain]:
                fields[domain] = Profile(**state[domain])
        fields["columns"] = [Column(**column) for column in state["columns"]]
        if state["estimate"]:
            fields["estimate"] = Estimate(**state["estimate"])
        return cls(**fields)


def _pool(counts: np.ndarray, is_pooled: np.ndarray) -> np.ndarray:
    """Return counts by class, with the marked classes summed into one that comes last."""
    pooled = counts[is_pooled].sum(0, keepdims=True)
    return np.concatenate([counts[~is_pooled], pooled])
