"""The entry that ``monitor.json`` has for each batch of new data.

``advice.monitoring`` splits the data into batches, and compares each with the target that the model
was adapted to. This module turns its findings into plain data and sentences.
"""

from typing import NotRequired, TypedDict

from ckb_lightning.advice.batch_names import Period
from ckb_lightning.advice.monitoring import MonitoredBatch, monitor_batches
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.reports.cards import Card, make_card
from ckb_lightning.reports.summary import IssueEntry, issue_entries

#: Of the scores that labels give a batch, the file keeps these.
_STORED_SCORES = ("accuracy", "commonest_class_accuracy", "auroc", "recall", "precision", "mae")


class BatchEntry(TypedDict):
    """One batch, as ``monitor.json`` and its page have it.

    Attributes:
        name: The batch's value or period, or the name of the data if it was not split.
        rows: How many rows it has.
        drift: Whether it clearly differs from the target that the model was adapted to.
        shift: The kind of difference: "none", "class_shares" if other shares of the classes would
            explain it, or "inputs".
        columns: The columns that moved, with those that matter most to the predictions first.
        estimate: The scores to expect, with the accuracy's interval from "low" to "high". It is
            None if there is no estimate.
        labelled: How many rows have a label that scores the model. That is one of the
            ``target_labels`` if any were given, and else one that the data's file holds.
        scores: The scores by the labels that ``labelled`` counts. It is empty if there are none.
        predicted: Each class's share of the predictions, or the mean of each predicted value.
        unusual: The names of the images, texts or signals that are most unlike the source.
        issues: What the user should know about the batch.
        verdict: The measured and the estimated scores in sentences.
        next_step: A sentence that says what to do.
        cards: What the page shows of the unusual rows. The JSON file leaves it out.
        new: Whether the last call added the batch.
    """

    name: str
    rows: int
    drift: bool
    shift: str | None
    columns: list[str]
    estimate: dict[str, float] | None
    labelled: int
    scores: dict[str, float]
    predicted: dict[str, float]
    unusual: list[str]
    issues: list[IssueEntry]
    verdict: list[str]
    next_step: str
    cards: NotRequired[list[Card]]
    new: bool


def make_batch_entries(
    predictor: Predictor, data: DomainPair, data_name: str, by: str | None, period: Period | None
) -> list[BatchEntry]:
    """Have new data monitored, and return an entry for each of its batches, sorted by name.

    Args:
        predictor: A model that was fitted with a target.
        data: The new data as a target. ``predictor.attach(data)`` must have been called, so that
            it is read in the model's form.
        data_name: What messages call the data. Without ``by``, it names the only batch.
        by: The column of a table to split by.
        period: The length of a batch, if that column holds dates. By default it is a month.
    """
    batches = monitor_batches(predictor, data, data_name, by, period, copy_row=make_card)
    return [_make_entry(batch, predictor) for batch in batches]


def _make_entry(batch: MonitoredBatch[Card], predictor: Predictor) -> BatchEntry:
    diagnosis = batch.diagnosis
    outcomes = batch.outcomes
    cards = batch.unusual_rows

    scores = {name: value for name, value in outcomes.scores().items() if name in _STORED_SCORES}
    # ``predicted`` counts the rows of each class, or sums each of a regression's values.
    mean_predictions = outcomes.predicted / max(outcomes.rows, 1)

    # ``rare_class`` is the name of the class to find if it is rare, and else None.
    verdict = messages.describe_measured_scores(scores, outcomes.n_labelled, predictor.rare_class)
    verdict += messages.describe_estimated_scores(
        diagnosis, predictor.rare_class, follows_measured_scores=bool(scores)
    )

    return BatchEntry(
        name=batch.name,
        rows=batch.rows,
        drift=diagnosis.shift != "none",
        shift=diagnosis.shift,
        columns=list(diagnosis.columns),
        estimate=diagnosis.estimates(),
        labelled=outcomes.n_labelled,
        scores=scores,
        predicted=dict(zip(predictor.classes, mean_predictions.tolist(), strict=True)),
        unusual=[card["item"] for card in cards],
        issues=issue_entries(diagnosis.issues),
        verdict=verdict,
        next_step=messages.describe_batch_step(batch.next_step, shows_unusual_rows=bool(cards)),
        cards=cards,
        new=True,
    )
