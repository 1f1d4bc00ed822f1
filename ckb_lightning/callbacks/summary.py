"""The content of ``summary.json``."""

import copy
from typing import Any

import numpy as np
import torch

from ckb_lightning.advice import messages
from ckb_lightning.advice.assessing import assess, is_calibrated
from ckb_lightning.advice.novel_rows import novel_group
from ckb_lightning.advice.outputs import samples
from ckb_lightning.callbacks.findings import Findings, warning_signs
from ckb_lightning.data import PairedDataModule
from ckb_lightning.labelling.diagnosis import Estimate, doubts, unused_sources
from ckb_lightning.metrics.supervised import ClassificationScores, RegressionScores
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.networks.norms import has_statistics
from ckb_lightning.tensors import moved_to

SUMMARY_VERSION = 1


def summarise(
    model: AdaptationModule,
    data: PairedDataModule | None,
    findings: Findings,
    steps: int,
    thorough: bool,
) -> dict[str, Any]:
    """Unless it is ``thorough``, nothing more is computed. It fills in ``findings.strange``."""
    rows = len(findings.predictions)
    summary: dict[str, Any] = {
        "format_version": SUMMARY_VERSION,
        "steps": steps,
        "scores": findings.scores,
        "warnings": warning_signs(findings) if rows else [],
    }
    answered = len(data.trained_rows("target")) if data else 0
    if thorough and data is not None and data.source is not None:
        summary["warnings"] += _mixed_statistics_warning(model, data, findings.scores)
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
        summary["warnings"] += data.warnings
    estimate = None
    if model.task == "regression":
        known = model.teacher is not None and model.teacher.deviation
        summary["verdict"] = messages.regression_verdict(
            model.radius(0.5).tolist() if known else None
        )
    else:
        estimate = _add_estimate(summary, model, data if thorough else None, findings)
        if model.positive is not None:
            name = findings.schema.outputs[model.positive]
            summary |= {"positive_class": name, "threshold": model.threshold}
            if model.threshold is not None:
                summary["verdict"].append(messages.threshold(name, model.threshold))
    if model.teacher is not None and model.teacher.adapts:
        summary["adaptation"] = 1 - model.network.stack.share if model.network.stack else 1.0
        summary["verdict"] += messages.adaptation(summary["adaptation"])
    if data is not None and data.source_count() > 1:
        names, teacher = data.domain("source").sources, model.teacher
        usage = (teacher.source_weights if teacher else []) or [1 / len(names)] * len(names)
        summary["sources"] = dict(zip(names, [*usage, *[0.0] * len(names)], strict=False))
        summary["verdict"].append(messages.source_usage(summary["sources"]))
        summary["warnings"] += [issue.message for issue in unused_sources(summary["sources"])]
    if model.network.takes_embeddings:
        summary["embedding_precision"] = FrozenBackbone(model.network).precision
    adapted = summary.get("adaptation") != 0 or model.task == "regression"
    return summary | {"next_step": messages.next_step(estimate, answered > 0, adapted)}


def _add_estimate(
    summary: dict[str, Any],
    model: AdaptationModule,
    data: PairedDataModule | None,
    findings: Findings,
) -> Estimate | None:
    """Add a classifier's estimate, its verdict, and the rows that fit no class."""
    context, rows, adapted = (
        model.objective.context,
        len(findings.predictions),
        bool(model.objective.terms),
    )
    some = samples(model, data) if data is not None and context.unknown is None else None
    estimate = assess(model, some, data.answers("target") if data else None)
    stack = model.network.stack
    moved, clustered = (stack.share < 1, stack.least_share < 1) if stack else (True, True)
    calibrated = is_calibrated(model, findings.confidence)
    summary |= {"estimate": None, "confidence_is_calibrated": calibrated}
    if estimate is not None:
        summary["estimate"] = {n: getattr(estimate, n) for n in ("accuracy", "low", "high")}
        summary["changed"], summary["estimated_gain"] = estimate.changed, estimate.gain
        summary["warnings"] += [issue.message for issue in doubts(estimate) if adapted]
    if context.unknown is not None:
        summary["verdict"] = messages.uncalibrated("With open_set")
    elif context.sourceless:
        summary["verdict"] = messages.uncalibrated("With no source")
    else:
        summary["verdict"] = messages.verdict(estimate, rows, adapted and moved, calibrated)
    if context.unknown is not None and rows:
        found = np.flatnonzero(findings.predictions == context.unknown)
        name, summary["unknown"] = findings.schema.outputs[context.unknown], len(found) / rows
        summary["verdict"].insert(0, messages.unknown_rows(name, len(found), rows))
        findings.strange = (
            found if data and data.domain("test") is data.domain("target") else found[:0]
        )
    elif some is not None and data is not None and clustered:
        findings.strange = novel_group(some, findings.schema)
        if share := len(findings.strange) / len(some.rows):
            items = list(map(data.domain("target").item, findings.strange[:200].tolist()))
            summary["strange"] = {"share": share, "items": items}
            summary["warnings"].append(messages.strange_warning(share))
    return estimate


@torch.no_grad()
def _mixed_statistics_warning(
    model: AdaptationModule, data: PairedDataModule, scores: dict[str, float]
) -> list[str]:
    """Whether the held-out source does much better with its own batch statistics."""
    saved, mixed = scores.get("val/source_accuracy"), model.hparams["batch_norm"] == "mixed"
    held_out = data.split("val").sample(512 if len(data.split("val").rows.shape) == 1 else 64)
    if not (mixed and model.adapts) or saved is None or len(held_out) < 20:
        return []
    inputs, labels = held_out.fetch(np.arange(len(held_out)), seed=0)
    network = copy.deepcopy(model.network).eval()
    for layer in filter(has_statistics, network.modules()):
        layer.train()
    predictions = network(moved_to(network.head.weight, inputs)).argmax(1).cpu()
    trained = float((predictions == labels).float().mean())
    message = (
        f"Source accuracy fell from {trained:.0%} in training to {saved:.0%} in the checkpoint, "
        "whose batch statistics mix two domains that lie far apart. The target suffers too. Use "
        "--model.batch_norm target, or method/recommended."
    )
    return [message] if trained > saved + 0.15 else []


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
        metric = ClassificationScores(len(schema.outputs), schema.unknown_index, findings.positive)
        known = predictions >= 0
    chances = [] if findings.chances is None else [torch.from_numpy(findings.chances)]
    found = metric(*(x[known] for x in (predictions, labels, *chances)))
    return {f"test/{name}": float(value) for name, value in found.items()}
