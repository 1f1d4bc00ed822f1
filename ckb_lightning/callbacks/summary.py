"""The content of ``summary.json``."""

from typing import Any

import numpy as np
import torch

from ckb_lightning.advice import words
from ckb_lightning.advice.assessing import assess, is_calibrated
from ckb_lightning.advice.outputs import samples
from ckb_lightning.advice.strangers import strange_rows
from ckb_lightning.callbacks.findings import Findings, warning_signs
from ckb_lightning.data import PairedDataModule
from ckb_lightning.labelling.trust import Trust
from ckb_lightning.metrics.supervised import ClassificationScores, RegressionScores
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.networks.embedding import FrozenBackbone

SUMMARY_VERSION = 1
_UNTRAINED = (
    "No step was trained, as the checkpoint's run had already finished. The model is not adapted "
    "to a new target. Start from it with --init_from, or raise --trainer.max_steps."
)


def summarise(
    model: AdaptationModule,
    data: PairedDataModule | None,
    findings: Findings,
    steps: int,
    trained: bool,
    thorough: bool,
) -> dict[str, Any]:
    """Unless it is ``thorough``, nothing more is computed. It fills in ``findings.strange``."""
    rows = len(findings.predictions)
    summary: dict[str, Any] = {
        "format_version": SUMMARY_VERSION,
        "steps": steps,
        "scores": findings.scores,
        "warnings": [_UNTRAINED] * (not trained) + (warning_signs(findings) if rows else []),
    }
    answered = len(data.trained_rows("target")) if data else 0
    if data is not None:
        counts = {
            "target": rows,
            "scored": len(data.split("test").labelled()),
            "labelled": answered,
        }
        summary["rows"] = counts | {
            "held_out": len(data.split("val")) if data.source_count() else 0
        }
        summary["data"] = data.overview()
        summary["warnings"] += [doubt for part in data.doubts.values() for doubt in part]
    trust = None
    if model.task == "regression":
        known = model.objective.verdict is not None
        summary["verdict"] = words.regression_verdict(model.radius(0.5).tolist() if known else None)
    else:
        trust = _judge(summary, model, data if thorough else None, findings, trained)
    if data is not None and data.source_count() > 1:
        names, verdict = data.domain("source").sources, model.objective.verdict
        usage = verdict.usage if verdict and verdict.usage else [1 / len(names)] * len(names)
        summary["sources"] = dict(zip(names, [*usage, *[0.0] * len(names)], strict=False))
        summary["verdict"].append(words.source_usage(summary["sources"]))
        summary["warnings"] += words.unused_sources(summary["sources"])
    if model.network.takes_embeddings:
        summary["embedding_precision"] = FrozenBackbone(model.network).precision
    return summary | {"next_step": words.next_step(trust, answered > 0)}


def _judge(
    summary: dict[str, Any],
    model: AdaptationModule,
    data: PairedDataModule | None,
    findings: Findings,
    trained: bool,
) -> Trust | None:
    """Add a classifier's estimate, its verdict, and the rows that fit no class."""
    context, rows, adapted = (
        model.objective.context,
        len(findings.predictions),
        bool(model.objective.terms),
    )
    some = samples(model, data) if data is not None and context.unknown is None else None
    # With no step trained, the checkpoint's vote may be on another target.
    trust = assess(model, some, data.answers("target") if data else None, trained)
    calibrated = is_calibrated(model, trust, findings.confidence)
    summary |= {"estimate": None, "confidence_is_calibrated": calibrated}
    if trust is not None:
        summary["estimate"] = {n: getattr(trust, n) for n in ("accuracy", "low", "high")}
        summary["changed"] = trust.changed
        summary["warnings"] += words.harm_warning(trust) * adapted
    if context.unknown is not None:
        summary["verdict"] = words.uncalibrated("With open_set")
    elif context.sourceless:
        summary["verdict"] = words.uncalibrated("With no source")
    else:
        summary["verdict"] = words.verdict(trust, rows, adapted, calibrated)
    if context.unknown is not None and rows:
        found = np.flatnonzero(findings.predictions == context.unknown)
        name, summary["unknown"] = findings.schema.outputs[context.unknown], len(found) / rows
        summary["verdict"].insert(0, words.unknown_rows(name, len(found), rows))
        findings.strange = (
            found if data and data.domain("test") is data.domain("target") else found[:0]
        )
    elif some is not None and data is not None:
        findings.strange = strange_rows(some, findings.schema)
        if share := len(findings.strange) / len(some.rows):
            items = list(map(data.domain("target").item, findings.strange[:200].tolist()))
            summary["strange"] = {"share": share, "items": items}
            summary["warnings"].append(words.strange_warning(share))
    return trust


def target_scores(findings: Findings) -> dict[str, float]:
    """The predictions against the target's labels. Unreadable images do not count."""
    if findings.target_labels is None:
        return {}
    schema = findings.schema
    predictions, labels = map(torch.from_numpy, (findings.predictions, findings.target_labels))
    metric: ClassificationScores | RegressionScores
    if schema.task == "regression":
        metric, known = RegressionScores(schema.label_mean), predictions.isfinite().all(1)
    else:
        metric = ClassificationScores(len(schema.outputs), schema.unknown_index)
        known = predictions >= 0
    return {f"test/{k}": float(v) for k, v in metric(predictions[known], labels[known]).items()}
