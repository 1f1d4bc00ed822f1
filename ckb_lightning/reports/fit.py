"""The end of a fit: its predictions, summary, pictures and page."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.distributed import rank_and_size
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports.findings import Findings, FitRecord, Snapshot
from ckb_lightning.reports.prediction_file import PredictionFile
from ckb_lightning.reports.summary import summarise
from ckb_lightning.storage.files import write_json

_SNAPSHOT_ROWS = 400
#: So many labelled rows of the target score a model before it adapts.
_ROWS_SCORED_BEFORE = 2000


class WrittenReport(NamedTuple):
    """The content of ``summary.json``, what it was made from, and the other files' paths."""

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
    """Write a fit's files. Every rank takes part, and only the first gets a result.

    Args:
        folder: Where to write.
        predictor: The fitted model.
        data: The fit's. With the user's own loaders it is None, and there are no predictions.
        record: What the fit noted.
        pictures: Whether to draw them, and to write the page.
        probabilities: Give the predictions a column for each class.
    """
    findings = Findings(
        predictor.schema, record.history, predictor.new_outcomes(), record.is_adapted_once
    )
    if data is not None:
        _predict_target(folder / "predictions.csv", predictor, data, findings, probabilities)
    rank, _ = rank_and_size()
    if rank:
        return None
    findings.scores = _final_scores(findings)
    summary = summarise(predictor, data, record, findings, folder)
    write_json(folder / "summary.json", summary)
    if not pictures:
        return WrittenReport(summary, findings, {}, None)

    # Matplotlib is slow to import.
    from ckb_lightning.reports.page import write_page
    from ckb_lightning.reports.pictures import draw_all

    if data is None:
        return WrittenReport(summary, findings, draw_all(findings, folder), None)
    if record.before is not None:
        findings.snapshots["before"] = record.before
    findings.snapshots["after"] = snapshot(predictor, data)
    paths, page = draw_all(findings, folder), folder / "report.html"
    write_page(page, predictor, data, summary, paths, findings)
    return WrittenReport(summary, findings, paths, page)


def snapshot(predictor: Predictor, data: DomainPair, of_embeddings: bool = False) -> Snapshot:
    """Return the bottleneck's features of a fixed sample of each domain, or else its inputs."""
    parts: dict[str, list[Tensor]] = {"features": [], "labels": [], "is_target": []}
    splits = {"target": data.split("target")}
    if data.source is not None:
        splits = {"source": data.split("train"), **splits}
    for role, whole in splits.items():
        split = whole.sample(_SNAPSHOT_ROWS)
        embeddings, features, scores = predictor.outputs_of(split, is_source=role == "source")
        labels = scores.argmax(1) if predictor.is_classifier else scores
        if role == "source" and split.labels is not None:
            labels = split.labels[split.indices]
        parts["features"].append(embeddings if of_embeddings else features)
        parts["labels"].append(labels)
        parts["is_target"].append(torch.full((len(split),), role == "target"))
    return {name: torch.cat(values).float().numpy() for name, values in parts.items()}


def score_before_adapting(predictor: Predictor, data: DomainPair) -> dict[str, float]:
    """Return a model's score on a labelled target, which is only ever reported."""
    labelled = data.split("test").labelled().sample(_ROWS_SCORED_BEFORE)
    if labelled.labels is None or not len(labelled):
        return {}
    # The target's batch statistics would already be a kind of adaptation.
    scores = predictor.outputs_of(labelled, is_source=True).scores
    return as_score_before(predictor, scores, labelled.labels[labelled.indices])


def as_score_before(predictor: Predictor, scores: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the accuracy or the error of some logits or values, by its logged name."""
    outcomes = predictor.new_outcomes()
    predictor.count(outcomes, scores, labels)
    measured = outcomes.scores()
    return {f"before/{name}": measured[name] for name in ("accuracy", "mae") if name in measured}


def _predict_target(
    path: Path, predictor: Predictor, data: DomainPair, findings: Findings, probabilities: bool
) -> None:
    """Write the predictions, and put them into the ``findings`` with the labels to compare."""
    labels = data.split("test").labels
    findings.target_labels = None if labels is None else labels.numpy()
    predictions, confidence = [], []
    with PredictionFile(path, predictor, probabilities) as file:
        file.name_rows_by(data.domain("test"))
        for inputs in data.prediction_batches():
            start = file.count
            batch = file.write(predictor.predict_batch(inputs))
            truth = None if labels is None else labels[start : file.count].numpy()
            findings.outcomes.add(batch["predictions"], batch.get("probabilities"), truth)
            predictions.append(batch["predictions"])
            confidence.append(batch.get("confidence"))
    findings.predictions = np.concatenate(predictions)
    if predictor.is_classifier:
        findings.confidence = np.concatenate(confidence)  # type: ignore[arg-type]

    counts = predictor.schema.counts
    findings.source_labels = np.repeat(np.arange(len(counts)), counts or 0)
    if data.source is not None and (source := data.split("train")).labels is not None:
        findings.source_labels = source.labels.numpy()[source.indices]


def _final_scores(findings: Findings) -> dict[str, float]:
    history = findings.history
    scores = {name: pairs[-1][1] for name, pairs in history.items() if name.startswith("val/")}
    scores |= {f"test/{name}": value for name, value in findings.outcomes.scores().items()}
    scores |= {name: pairs[0][1] for name, pairs in history.items() if name.startswith("before/")}
    for name, sign in (("accuracy", 1), ("mae", -1)):
        if f"before/{name}" in scores and f"test/{name}" in scores:
            scores["test/gain"] = sign * (scores[f"test/{name}"] - scores[f"before/{name}"])
    return scores
