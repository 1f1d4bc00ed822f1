"""New data, judged batch by batch against the target that a model was adapted to.

A *batch* here is a part of the data that gets a diagnosis of its own: one value or period of the
column ``--by``, or else all of it. A *piece* is as much of a file as is read at a time, and may
have rows of many batches. Each batch keeps only a few unusual rows and a ``BatchSummary`` of
running sums, so memory does not grow with the rows. The summary's *reference* holds aggregates of
the fit's source and target, to compare with.
"""

import heapq
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ckb_lightning.advice.notable_rows import KINDS_WITH_UNUSUAL_ROWS
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.trained_rows import hide_labels
from ckb_lightning.evaluation.batch_summary import BatchSummary
from ckb_lightning.evaluation.changes import FALSE_ALARM_RATE
from ckb_lightning.evaluation.drift import Drift
from ckb_lightning.evaluation.reference import Reference
from ckb_lightning.labelling import Diagnosis
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.prediction.source_copies import SourceCopies
from ckb_lightning.readers.batch_names import BatchNamer, NamedRows, Period
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.text_files import normalise_text
from ckb_lightning.reports.cards import Card, make_card

#: Data that would split into more batches than this is refused.
_MAX_BATCHES = 1000
#: Of each batch's images, texts or signals, this many of the most unusual are kept.
_UNUSUAL_ROWS_PER_BATCH = 6


@dataclass(frozen=True)
class MonitoredBatch:
    """What was found in one batch.

    Attributes:
        name: The batch's value or period, or the name of the data if it was not split.
        days: The first and the last of its dates in days since 1970, if it was split by dates.
        summary: The sums over its rows.
        drift: How it differs from the fit's target.
        diagnosis: That drift for the user, with its estimated accuracy or error, and its issues.
        unusual_rows: The rows that are most unlike the source, the furthest first. Only images,
            texts and signals have any.
    """

    name: str
    days: list[float]
    summary: BatchSummary
    drift: Drift
    diagnosis: Diagnosis
    unusual_rows: list[Card]


def monitor_batches(
    predictor: Predictor, data: DomainPair, data_name: str, by: str | None, period: Period | None
) -> list[MonitoredBatch]:
    """Split new data into batches, predict them, and diagnose each.

    Args:
        predictor: A model that holds a summary of its fit's target.
        data: The new data as a target. ``predictor.attach(data)`` must have been called, so that
            it is read in the model's form.
        data_name: What messages call the data. Without ``by``, it names the only batch.
        by: The column of a table to split by.
        period: The length of a batch, if that column holds dates. By default it is a month.

    Raises:
        InputError: If the data cannot be split so, gives too many batches, or gives no prediction.
    """
    if period and not by:
        raise InputError("--period splits by a date. Name its column with --by.")
    options = data.read_options("target").for_model(data.schema)
    namer = BatchNamer(by, period, options, setting_name="--by") if by else None
    # If each batch is one group, the question is how the groups differ.
    is_split_by_group = _is_same_column(by, options.group_column)
    keeps_unusual_rows = predictor.schema.kind in KINDS_WITH_UNUSUAL_ROWS
    source_copies = SourceCopies(predictor, data.source)

    batches: dict[str, _RunningBatch] = {}
    for piece in data.pieces(by):  # Each keeps the column ``by``, even if the model ignores it.
        # These are any ``target_labels``, or else the labels in the file, or None. They only score.
        labels = data.scorable_labels(piece)
        if labels is not None:
            labels = hide_labels(labels, source_copies.find(piece))
        if is_split_by_group:
            piece.groups = None
        names, days = _name_rows(piece, namer, data_name)
        rows_by_batch = _group_rows(names)
        if len(batches.keys() | rows_by_batch.keys()) > _MAX_BATCHES:
            raise InputError(
                f"'{by}' gives over {_MAX_BATCHES:,} batches, which is the limit. Split by a "
                "column with fewer values, or by a longer --period."
            )

        for name, rows in rows_by_batch.items():
            if name not in batches:
                batches[name] = _RunningBatch(predictor.new_summary())
            batch = batches[name]
            batch.add_days(days[rows])

            # Each part is predicted and added to the summary as the loop asks for it.
            parts = predictor.summarise_in_parts(batch.summary, piece, rows, labels)
            for predicted_rows, embeddings in parts:
                if keeps_unusual_rows:
                    batch.keep_unusual_rows(piece, predicted_rows, embeddings)

    summaries = [batch.summary for batch in batches.values()]
    _report_failed_rows(summaries, data_name)
    drifts = _find_drifts(summaries, _columns_named(by, summaries[0].reference))
    return [
        batch.diagnose(name, drift)
        for (name, batch), drift in zip(batches.items(), drifts, strict=True)
    ]


def _find_drifts(summaries: list[BatchSummary], skipped_columns: Collection[int]) -> list[Drift]:
    """Return each batch's drift, with one rate of false alarms for all the batches together.

    It is Benjamini and Hochberg's procedure: the fewer batches have drifted, the stricter the test
    of each. If none truly has, the chance of any alarm is that of a single test.
    """
    drifts = [Drift() for _ in summaries]
    suspects = list(range(len(summaries)))
    while suspects:
        rate = FALSE_ALARM_RATE * len(suspects) / len(summaries)
        for index in suspects:
            drifts[index] = summaries[index].watched.drift(skipped_columns, rate)
        drifted = [index for index in suspects if drifts[index].kind != "none"]
        if drifted == suspects:
            break
        suspects = drifted
    return drifts


def _columns_named(by: str | None, reference: Reference) -> list[int]:
    """Return the index of the input that defines the batches, if any, which is no drift in them."""
    return [
        index
        for index, column in enumerate(reference.columns)
        if column.role == "input" and _is_same_column(by, column.name)
    ]


def _is_same_column(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    return normalise_text(first).casefold() == normalise_text(second).casefold()


@dataclass(frozen=True)
class _UnusualRow:
    """A row's card, with its embedding's distance from the nearest class of the source.

    If the fit had no source, the classes that it predicted in its target stand in.
    """

    distance: float
    card: Card


class _RunningBatch:
    """The sums over a batch's rows so far, the span of their dates, and the most unusual rows."""

    def __init__(self, summary: BatchSummary) -> None:
        self.summary = summary
        self._days: list[float] = []
        self._unusual_rows: list[_UnusualRow] = []

    def add_days(self, days: np.ndarray) -> None:
        """Widen the span of the batch's dates to some more, of which NaN is none."""
        known_days = np.append(self._days, days[~np.isnan(days)])
        if len(known_days):
            self._days = [float(known_days.min()), float(known_days.max())]

    def keep_unusual_rows(self, piece: Domain, rows: np.ndarray, embeddings: np.ndarray) -> None:
        """Copy those of a piece's ``rows`` that lie further from the source than the ones kept."""
        distance_to_beat = -1.0  # Any row beats this, while there is room for more.
        if len(self._unusual_rows) == _UNUSUAL_ROWS_PER_BATCH:
            distance_to_beat = self._unusual_rows[-1].distance

        distances = self.summary.reference.distance_to_centres(embeddings)
        furthest = heapq.nlargest(_UNUSUAL_ROWS_PER_BATCH, zip(distances, rows, strict=True))
        for distance, row in furthest:
            if distance > distance_to_beat:
                self._unusual_rows.append(_UnusualRow(distance, make_card(piece, row)))

        # This also sorts them, so the last is the one to beat next time.
        self._unusual_rows = heapq.nlargest(
            _UNUSUAL_ROWS_PER_BATCH, self._unusual_rows, key=lambda unusual: unusual.distance
        )

    def diagnose(self, name: str, drift: Drift) -> MonitoredBatch:
        """Return the findings of the finished batch, given its drift."""
        summary = self.summary
        diagnosis = summary.diagnose(drift)
        return MonitoredBatch(
            name=name,
            days=self._days,
            summary=summary,
            drift=drift,
            diagnosis=diagnosis,
            unusual_rows=[unusual.card for unusual in self._unusual_rows],
        )


def _name_rows(piece: Domain, namer: BatchNamer | None, data_name: str) -> NamedRows:
    """Return each row's batch. Data that is not split is one batch."""
    if namer is None:
        return NamedRows(np.full(len(piece), data_name, object), np.full(len(piece), np.nan))
    if piece.raw_table is None:
        raise InputError(f"--by splits a table, and {piece.name} is none. Leave it out.")
    return namer.name_rows(piece.raw_table, piece.name)


def _group_rows(batch_names: np.ndarray) -> Mapping[str, np.ndarray]:
    """Return the indices of the rows that have each name."""
    return pd.Series(batch_names).groupby(batch_names, sort=False).indices


def _report_failed_rows(summaries: list[BatchSummary], data_name: str) -> None:
    """Warn if some rows gave no prediction, and raise an ``InputError`` if none gave one."""
    total_rows = sum(summary.rows for summary in summaries)
    predicted_rows = sum(summary.outcomes.rows for summary in summaries)
    if not predicted_rows:
        raise InputError(f"No row of {data_name} gave a prediction. Check the data.")

    failed_rows = total_rows - predicted_rows
    if failed_rows:
        warn(f"{failed_rows:,} row(s) of {data_name} gave no prediction. 'ckb predict' names them.")
