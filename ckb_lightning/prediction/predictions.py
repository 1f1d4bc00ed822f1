"""The result of predicting, and the checks that go with it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation import columns
from ckb_lightning.evaluation.drift import detect_drift
from ckb_lightning.evaluation.reference import Profile, Reference
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows

#: So many rows of each piece of the data are searched for damaged columns.
_CHECKED_ROWS = 2000


@dataclass
class Predictions:
    """One row per input, in input order. An unreadable image has None and NaN in its row.

    Attributes:
        items: Each input's path, or its row number from 0.
        predictions: A list of labels as the source wrote them. In regression, a tensor (n, k).
        confidence: The predicted class's probability, (n,). None in regression.
        probabilities: (n, classes), in the order of ``model.classes``. None in regression.
        embeddings: The bottleneck's features, (n, width).
        low: In regression, if an interval was asked for, its lower end, (n, k).
        high: Its upper end.
    """

    items: list[str]
    predictions: Any
    confidence: Tensor | None
    probabilities: Tensor | None
    embeddings: Tensor
    low: Tensor | None = None
    high: Tensor | None = None


class Decoded(NamedTuple):
    """A batch's predictions as tensors.

    Attributes:
        predictions: Class indices (n,) with -1 for none, or values (n, outputs).
        confidence: The predicted class's probability, (n,). None in regression.
        probabilities: (n, classes). None in regression.
    """

    predictions: Tensor
    confidence: Tensor | None = None
    probabilities: Tensor | None = None


class ColumnCheck:
    """Warns of the columns that look damaged, in data that may come a piece at a time."""

    def __init__(self, schema: Schema, reference: Reference | None) -> None:
        self.schema, self.reference = schema, reference
        self._columns = []
        if reference is not None and reference.target is not None:
            self._columns = [column for column in reference.columns if column.role == "input"]
        self._profile: Profile | None = None

    def add(self, piece: Domain) -> None:
        if not self._columns:
            return
        rows = np.arange(0, len(piece), len(piece) // _CHECKED_ROWS + 1)
        profile = Profile.from_values(self._columns, columns.input_values(self.schema, piece, rows))
        self._profile = profile if self._profile is None else self._profile + profile

    def warn(self) -> None:
        new = self._profile
        if new is None or new.rows.sum() < MIN_TARGET_ROWS / 2:
            return
        assert self.reference is not None and self.reference.target is not None
        target = self.reference.target
        input_events = target.events[:, : new.events.shape[1]]
        old = Profile(target.rows, input_events, target.moments[..., : len(self._columns)])
        for issue in detect_drift(self._columns, old, new, "the fit's target").issues:
            if issue.code != "new_categories":  # Reading has named them.
                warn(issue.message)


class Failures:
    """The inputs that gave no prediction, in data that may come a piece at a time."""

    _MOST_NAMED = 5

    def __init__(self) -> None:
        self._names: list[str] = []
        self._count = 0

    def add(self, piece: Domain, rows: list[int]) -> None:
        name = (
            piece.rows.describe_unreadable if isinstance(piece.rows, ImageRows) else piece.item_name
        )
        self._names += map(name, rows[: self._MOST_NAMED - len(self._names)])
        self._count += len(rows)

    def report(self, data_name: str, total: int) -> None:
        """Warn of them, or raise an ``InputError`` if all of several inputs have failed."""
        if not self._count:
            return
        names = short_list(self._names)
        if self._count > len(self._names):
            names += f" and {self._count - len(self._names)} more"
        if self._count == total > 1:
            raise InputError(f"No input of {data_name} gave a prediction: {names}. Check them.")
        warn(f"{self._count} input(s) gave no prediction, and their rows are empty: {names}.")
