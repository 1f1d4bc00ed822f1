"""The result of ``Predictor.predict``, and the two warnings that come with predicting.

One is of input columns that look damaged, and the other of inputs that gave no prediction. A large
file is predicted a *piece* at a time, so each warning has a class that collects over the pieces.

A ``Domain`` is a data set that has been read, or one piece of it. The *source* is the labelled data
that the model learnt, and the *fit's target* is the data that it was adapted to. A column looks
*damaged* if, beside that target, it seems to have other units, new gaps or another column's values.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.evaluation.column_tally import ColumnTally
from ckb_lightning.evaluation.columns import input_values
from ckb_lightning.evaluation.reference import Reference
from ckb_lightning.evaluation.relatedness import Grouping
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.labelling.intervals import IntervalRule
from ckb_lightning.prediction.decision import Decoded
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows

#: At most so many rows of each piece, evenly spaced, are searched for damaged columns.
_MAX_CHECKED_ROWS = 2000
#: With fewer rows than this in all, no column is called damaged. It is half of the fewest rows
#: that a fit adapts to.
_MIN_CHECKED_ROWS = MIN_TARGET_ROWS / 2
#: A message names at most so many of the inputs that gave no prediction.
_MAX_NAMED_FAILURES = 5


@dataclass
class Predictions:
    """The result of ``predict``, with one row for each input, in input order.

    An input that gave no prediction, such as an unreadable image, has None and NaN in its row.

    Attributes:
        items: Each input's name, such as its path, or else its row number from 0, as text.
        predictions: A list of the predicted class names, as the source wrote them. In regression,
            a tensor of values in the labels' own units, (n, outputs).
        confidence: The predicted class's probability, (n,). It is None in regression.
        probabilities: Every class's probability, (n, classes), in the order of the model's
            ``classes``. It is None in regression.
        embeddings: The features that the model's last layer takes, (n, width). Despite the name,
            they are the output of its bottleneck, and not of its backbone.
        low: The lower end of each value's interval, (n, outputs), if a regression was asked for an
            ``interval``.
        high: The upper end of each value's interval, (n, outputs), if there is one.
    """

    items: list[str]
    predictions: Any  # A list or a tensor. A union would make every caller test which.
    confidence: Tensor | None
    probabilities: Tensor | None
    embeddings: Tensor
    low: Tensor | None = None
    high: Tensor | None = None


def build_predictions(
    domain: Domain,
    schema: Schema,
    decoded: Decoded,
    features: Tensor,
    intervals: IntervalRule | None,
) -> Predictions:
    """Put a data set's predictions in the form that users get, with names in place of indices.

    Args:
        domain: The data that was predicted.
        schema: The model's task and class names.
        decoded: The class indices or values of all the rows.
        features: The bottleneck's output for them, (n, width).
        intervals: What gives each value its interval, if those are wanted.
    """
    result = Predictions(
        items=[domain.item_name(row) for row in range(len(domain))],
        predictions=decoded.predictions,
        confidence=decoded.confidence,
        probabilities=decoded.probabilities,
        embeddings=features,
    )
    if schema.task.is_classification:
        names = [*schema.outputs, None]  # A row with no prediction has the index -1.
        result.predictions = [names[index] for index in decoded.predictions.tolist()]
    if intervals is not None:
        result.low, result.high = intervals(decoded.predictions)
    return result


def warn_of_damaged_columns(domain: Domain, schema: Schema, reference: Reference | None) -> None:
    """Run a ``ColumnCheck`` on data that comes in one piece."""
    column_check = ColumnCheck(schema, reference)
    column_check.add(domain)
    column_check.warn()


def report_failures(domain: Domain, features: Tensor) -> None:
    """Warn or raise as ``Failures`` does, for the rows whose features (n, width) hold NaN."""
    # A row that could not be read comes as NaN, which passes through the network.
    has_failed = features.isnan().any(1)
    failed_rows = has_failed.nonzero()[:, 0].tolist()

    failures = Failures()
    failures.add(domain, failed_rows)
    failures.report(domain.name, len(domain))


class ColumnCheck:
    """Warns of the input columns of new data that look damaged beside the fit's target.

    Call ``add`` for each piece of the data, and then ``warn``.

    Args:
        schema: The model's description of its input columns.
        reference: The summary of the fit's data. Nothing is checked if it is None, if the fit's
            target was too small to be summed up, or if the inputs have no columns, as with images.
    """

    def __init__(self, schema: Schema, reference: Reference | None) -> None:
        self.schema = schema
        self._tally: ColumnTally | None = None
        self._n_rows = 0
        if reference is not None and reference.target is not None:
            inputs = [column for column in reference.columns if column.role == "input"]
            if inputs:
                self._tally = ColumnTally(inputs, reference.target.of_first_columns(inputs))

    def add(self, piece: Domain) -> None:
        """Count an evenly spaced sample of a piece's rows."""
        if self._tally is None:
            return
        stride = len(piece) // _MAX_CHECKED_ROWS + 1
        rows = np.arange(0, len(piece), stride)
        self._tally.add(input_values(self.schema, piece, rows), Grouping.of_rows(piece, rows))
        self._n_rows += len(rows)

    def warn(self) -> None:
        """Give a warning for each fault that the test for drift finds in the rows."""
        if self._tally is None or self._n_rows < _MIN_CHECKED_ROWS:
            return
        for issue in self._tally.drift().issues:
            warn(issue.message)


class Failures:
    """Counts the inputs that gave no prediction, and keeps the names of the first few.

    Call ``add`` for each piece of the data, and then ``report``.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._count = 0

    def add(self, piece: Domain, rows: list[int]) -> None:
        """Note that the rows at these indices of a piece have failed."""
        self._count += len(rows)
        n_names_wanted = _MAX_NAMED_FAILURES - len(self._names)
        for row in rows[:n_names_wanted]:
            if isinstance(piece.rows, ImageRows):
                self._names.append(piece.rows.describe_unreadable(row))  # Its path and the cause.
            else:
                self._names.append(piece.item_name(row))

    def report(self, data_name: str, total: int) -> None:
        """Warn of the failed inputs, if there are any.

        Args:
            data_name: How a message refers to the data.
            total: How many inputs the data has in all.

        Raises:
            InputError: If there are several inputs, and all have failed.
        """
        if not self._count:
            return

        names = short_list(self._names)
        n_unnamed = self._count - len(self._names)
        if n_unnamed > 0:
            names += f" and {n_unnamed} more"

        if total > 1 and self._count == total:
            raise InputError(f"No input of {data_name} gave a prediction: {names}. Check them.")
        warn(f"{self._count} input(s) gave no prediction, and their rows are empty: {names}.")
