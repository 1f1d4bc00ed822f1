"""What a checkpoint knows of its data: aggregates, and never a row."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from ckb_lightning.core.privacy import FEWEST_SHARING
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.labelling import Estimate


@dataclass
class Profile:
    """Sums over some rows. Those of two parts add up to those of the whole.

    Attributes:
        rows: How many are of each class, (classes,). Values, and a new batch, are one class.
        events: How many of those have each event of each ``Column``, (classes, events).
        moments: For each column's values, and then for the logarithms of their sizes: the count,
            the sum and the sum of squares, (2, 3, columns).
    """

    rows: np.ndarray
    events: np.ndarray
    moments: np.ndarray

    @classmethod
    def of(
        cls, columns: Sequence[Column], values: np.ndarray, classes: np.ndarray | None = None
    ) -> Self:
        """``classes`` are each row's class probabilities."""
        weights = np.ones((1, len(values))) if classes is None else classes.T
        weights = weights.astype(np.float32)
        events = [weights @ x.events(values[:, n]) for n, x in enumerate(columns)]
        logs = np.log(np.abs(values), out=np.full(values.shape, np.nan), where=values != 0)
        sums = [
            [np.isfinite(x).sum(0), np.nansum(x, 0), np.nansum(x**2, 0)] for x in (values, logs)
        ]
        return cls(weights.sum(1, dtype=float), np.hstack(events, dtype=float), np.array(sums))

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(*(vars(self)[name] + x for name, x in vars(other).items()))

    def without_small_groups(self) -> "Profile":
        """The small classes become one, which is dropped if it is still small."""
        small = self.rows < FEWEST_SHARING
        rows, events = (
            np.concatenate([x[~small], x[small].sum(0, keepdims=True)])
            for x in (self.rows, self.events)
        )
        kept = rows >= FEWEST_SHARING
        moments = self.moments * (self.moments[:, :1] >= FEWEST_SHARING)
        return Profile(rows[kept], events[kept], moments)


@dataclass
class Reference:
    """From a sample of each domain of a fit.

    Attributes:
        columns: What is watched.
        target: Its rows, by their predicted classes. It is None if they are too few.
        source: Its rows, by their true classes, if the fit had a source.
        centres: The mean embedding of each class of the source, or else of the target.
        confidence: The mean probability of the target's likeliest classes.
        calibrated: Whether the probabilities are meant as chances.
        estimate: Of the accuracy of the likeliest class on the target, if there is one.
        error: In regression, the expected mean absolute error there, if there is one.
    """

    columns: list[Column]
    target: Profile | None
    source: Profile | None
    centres: np.ndarray
    confidence: float = 0.0
    calibrated: bool = False
    estimate: Estimate | None = None
    error: float | None = None

    def strangeness(self, embeddings: np.ndarray) -> np.ndarray:
        """Each row's distance from the nearest of the ``centres``."""
        rows = torch.from_numpy(embeddings)
        return torch.cdist(rows, torch.from_numpy(self.centres).to(rows)).amin(1).numpy()

    def state(self) -> dict[str, Any]:
        return apply_to_collection(asdict(self), np.ndarray, torch.tensor)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        state = apply_to_collection(state, torch.Tensor, lambda x: x.cpu().numpy())
        built = {name: state[name] and Profile(**state[name]) for name in ("source", "target")}
        built["columns"] = [Column(**column) for column in state["columns"]]
        built["estimate"] = state["estimate"] and Estimate(**state["estimate"])
        return cls(**state | built)
