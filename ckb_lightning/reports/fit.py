"""The files that a fit ends with: its predictions, summary, pictures and page.

The callback ``FitReport`` calls ``write_report`` under a Trainer, and ``Run`` calls it for a fit
that has no training loop.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ckb_lightning.advice.fit_record import FitRecord, take_snapshot
from ckb_lightning.advice.review import review_fit
from ckb_lightning.core.distributed import rank_and_world_size
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports.findings import Findings
from ckb_lightning.reports.prediction_file import PredictionFile
from ckb_lightning.reports.summary import make_summary
from ckb_lightning.storage.files import write_json


class WrittenReport(NamedTuple):
    """What ``write_report`` has written, for callers that pass it on to the user or a logger.

    Attributes:
        summary: The content of ``summary.json``, with the keys of ``summary.Summary``.
        findings: The predictions and labels that the report was made from.
        pictures: The path of each picture, by its name.
        page: The path of ``report.html``, if it was written.
    """

    summary: dict[str, Any]
    findings: Findings
    pictures: dict[str, Path]
    page: Path | None


def write_report(
    folder: Path,
    predictor: Predictor,
    data: DomainPair | None,
    record: FitRecord,
    pictures: bool,
    probabilities: bool,
) -> WrittenReport | None:
    """Write ``predictions.csv``, ``summary.json``, the PNG pictures and ``report.html``.

    Every process of a distributed fit must call this, because they share the predicting. On the
    first process, ``review_fit`` also stores the final estimate of the accuracy in the predictor.

    Args:
        folder: Where to write.
        predictor: The fitted model.
        data: The source and the target that it was fitted on. With the user's own loaders it is
            None, and only the summary and the training curves are written.
        record: What the fit noted while it ran.
        pictures: Whether to draw the pictures, and to write the page.
        probabilities: Whether to give the predictions a column for each class.

    Returns:
        What was written, or None on any process but the first.
    """
    if data is None:
        findings = Findings(predictor.schema, record, outcomes=predictor.new_outcomes())
    else:
        path = folder / "predictions.csv"
        findings = _write_predictions(path, predictor, data, record, probabilities)

    rank, _ = rank_and_world_size()
    if rank != 0:
        return None

    review = review_fit(predictor, data, record, findings.outcomes, findings.predictions)
    summary = make_summary(predictor, data, review, findings, folder)
    write_json(folder / "summary.json", summary)
    if not pictures:
        return WrittenReport(dict(summary), findings, pictures={}, page=None)

    # These are imported only when needed, as the pictures need Matplotlib, which is slow to import.
    from ckb_lightning.reports.page import write_page
    from ckb_lightning.reports.pictures import save_pictures

    if data is not None:
        # A snapshot is the model's features of a sample of both domains, for one of the pictures.
        if record.snapshot_before is not None:
            findings.snapshots["before"] = record.snapshot_before
        findings.snapshots["after"] = take_snapshot(predictor, data)
    saved = save_pictures(findings, folder)
    paths = {name: picture.path for name, picture in saved.items()}

    page = None
    if data is not None:
        page = folder / "report.html"
        write_page(page, predictor, data, summary, saved, findings, review)
    return WrittenReport(dict(summary), findings, paths, page)


def _write_predictions(
    path: Path, predictor: Predictor, data: DomainPair, record: FitRecord, probabilities: bool
) -> Findings:
    """Predict the whole target into a CSV file, and return the predictions with the labels.

    The domain "test" is the target, unless a benchmark has a separate test set. Its labels are the
    target's own, which its file happens to hold and which only score the model.
    """
    outcomes = predictor.new_outcomes()  # An empty tally, from which the scores will follow.
    labels = data.split("test").labels  # Every row has an entry, which is -1 or NaN for no label.
    own_labels = None if labels is None else labels.numpy()

    predictions = []
    confidences = []
    with PredictionFile(path, predictor, probabilities) as file:
        file.name_rows_by(data.domain("test"))  # The first column gets their names or numbers.
        for inputs in data.prediction_batches():
            first_row = file.count
            batch = file.write(predictor.predict_batch(inputs))

            # The batches have every row in order, and ``write`` joins those of all the processes.
            batch_labels = None
            if own_labels is not None:
                batch_labels = own_labels[first_row : file.count]
            outcomes.add(batch["predictions"], batch.get("probabilities"), batch_labels)

            predictions.append(batch["predictions"])
            if predictor.is_classifier:
                confidences.append(batch["confidence"])

    return Findings(
        schema=predictor.schema,
        record=record,
        outcomes=outcomes,
        predictions=np.concatenate(predictions),
        confidence=np.concatenate(confidences) if confidences else None,
        source_labels=_source_labels(predictor, data),
        own_target_labels=own_labels,
    )


def _source_labels(predictor: Predictor, data: DomainPair) -> np.ndarray:
    """Return the labels of the source's training rows.

    With no source, they are made up from the number of rows that the model recalls of each class.
    That is enough for the picture of the class shares.
    """
    if data.source is not None:
        source = data.split("train")
        if source.labels is not None:
            return source.labels.numpy()[source.indices]

    class_counts = predictor.schema.counts
    if not class_counts:  # The model is a regression, or was trained elsewhere.
        return np.empty(0, int)
    return np.repeat(np.arange(len(class_counts)), class_counts)
