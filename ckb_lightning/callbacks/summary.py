"""The content of ``summary.json``. The console, the report and W&B show what it holds."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ckb_lightning.advice import messages
from ckb_lightning.advice.against import against
from ckb_lightning.advice.assessing import assess, mixed_statistics, source_decline
from ckb_lightning.callbacks.findings import Findings
from ckb_lightning.data import PairedDataModule
from ckb_lightning.errors import Issue
from ckb_lightning.labelling import Diagnosis
from ckb_lightning.labelling.diagnosis import doubts, unused_sources
from ckb_lightning.metrics.supervised import ClassificationScores, RegressionScores
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.monitoring.diagnosing import what_moved
from ckb_lightning.networks.embedding import FrozenBackbone

SUMMARY_VERSION = 1
#: With one of these, the confidence is not to be trusted.
_SHAKEN = {"ambiguous_shift", "estimate_missed", "new_class", "other_units", "swapped_columns"}


def summarise(
    model: AdaptationModule,
    data: PairedDataModule | None,
    findings: Findings,
    steps: int,
    thorough: bool,
    folder: Path,
    previous: AdaptationModule | None,
) -> dict[str, Any]:
    """Unless it is ``thorough``, little more is computed. It fills in ``findings.strange``."""
    summary: dict[str, Any] = {
        "format_version": SUMMARY_VERSION,
        "steps": steps,
        "scores": findings.scores,
    }
    estimate = model.teacher.estimate if model.teacher else None
    found = Diagnosis(estimate, doubts(estimate) if estimate else [])
    if data is not None:
        found = _add_data(summary, model, data, findings, thorough)
    found = replace(
        found,
        issues=found.issues
        + source_decline(findings.history, summary.get("rows", {}).get("held_out") or 1000),
    )
    if model.teacher is not None and model.teacher.adapts:
        summary["adaptation"] = 1 - model.network.stack.share if model.network.stack else 1.0
    if previous is not None and data is not None:
        summary["previous"] = against(model, previous, data)
    if model.network.takes_embeddings:
        summary["embedding_precision"] = FrozenBackbone(model.network).precision
    if model.task == "classification":
        summary["estimate"] = found.estimates()
        summary["confidence_is_calibrated"] = _is_calibrated(model, found, findings)
    else:
        summary["estimated_mae"] = found.expected.get("mae")
    if model.positive is not None:
        name = findings.schema.outputs[model.positive]
        summary |= {"positive_class": name, "threshold": model.threshold}
    if found.estimate is not None:
        summary |= {"changed": found.estimate.changed, "estimated_gain": found.estimate.gain}
    if found.shift is not None:
        summary["shift"] = {"kind": found.shift, "columns": found.columns}
    summary["issues"] = list(map(asdict, found.issues))
    summary["warnings"] = [issue.message for issue in found.issues]
    summary["verdict"] = _verdict(summary, model, found, findings)
    rows = summary.get("rows", {})
    adapted = summary.get("adaptation") != 0 or model.task == "regression"
    accuracy = findings.scores.get("test/accuracy", 0)
    step = messages.step(found, accuracy, rows.get("scored", 0), rows.get("labelled", 0), adapted)
    if step in ("label", "sample") and rows.get("scored", 0) >= 100:
        summary["verdict"].append(messages.UNUSED_LABELS)
    commands = _commands(step, folder, rows.get("target", 0) - rows.get("labelled", 0))
    return summary | {"next_step": messages.STEPS[step][0], "commands": commands}


def _add_data(
    summary: dict[str, Any],
    model: AdaptationModule,
    data: PairedDataModule,
    findings: Findings,
    thorough: bool,
) -> Diagnosis:
    found, findings.strange, share = assess(model, data, findings.outcomes, thorough)
    rows, issues, given = len(findings.predictions), list(found.issues), data.answers("target")
    summary["rows"] = {
        "target": rows,
        "scored": len(data.split("test").labelled()),
        "labelled": len(given.rows)
        if given
        else len(data.trained_rows("target")) * (data.source is None),
        "held_out": len(data.split("val")) if data.source_count() else 0,
    }
    summary["data"] = data.overview()
    if share:
        items = list(map(data.domain("target").item, findings.strange[:200].tolist()))
        summary["strange"] = {"share": share, "items": items}
    if (unknown := model.objective.context.unknown) is not None:
        flagged = np.flatnonzero(findings.predictions == unknown)
        summary["unknown"] = len(flagged) / rows
        findings.strange = flagged if data.domain("test") is data.domain("target") else flagged[:0]
    if thorough and data.source is not None:
        issues += mixed_statistics(model, data, findings.scores.get("val/source_accuracy"))
    if data.source_count() > 1:
        names, teacher = data.domain("source").sources, model.teacher
        usage = (teacher.source_weights if teacher else []) or [1 / len(names)] * len(names)
        summary["sources"] = dict(zip(names, [*usage, *[0.0] * len(names)], strict=False))
        issues += unused_sources(summary["sources"])
    spread = findings.schema.label_std
    if spread and rows > 1 and (np.nanstd(findings.predictions, 0) < 0.05 * np.array(spread)).any():
        message = (
            "The target's predictions are nearly constant. A few labels will show if that is right."
        )
        issues.append(Issue("constant_predictions", message))
    return replace(found, issues=issues + [Issue("data_warning", x) for x in data.warnings])


def _is_calibrated(model: AdaptationModule, found: Diagnosis, findings: Findings) -> bool:
    """Any labels must bear the confidence out, to within three points and chance."""
    outcomes = findings.outcomes
    if not model.is_calibrated or _SHAKEN & {issue.code for issue in found.issues}:
        return False
    gap = abs(outcomes.claimed - outcomes.measured.right)
    return gap <= 0.03 * outcomes.labelled + outcomes.labelled**0.5


def _verdict(
    summary: dict[str, Any], model: AdaptationModule, found: Diagnosis, findings: Findings
) -> list[str]:
    classes, outcomes = model.task == "classification", findings.outcomes
    scores = {name[5:]: x for name, x in findings.scores.items() if name.startswith("test/")}
    lines = messages.measured(scores, outcomes.labelled, model.rare_class)
    estimated = messages.estimated(found, model.rare_class, bool(lines))
    lines += estimated or [messages.no_estimate(_why_not(model))]
    if "unknown" in summary:
        rows = len(findings.predictions)
        lines.append(
            messages.unknown_rows(
                str(findings.schema.unknown), round(summary["unknown"] * rows), rows
            )
        )
    given = summary.get("rows", {}).get("labelled")
    if classes and given and summary.get("adaptation") == 0 and sum(findings.schema.counts):
        now, before = (
            x / x.sum() for x in (outcomes.expected.classes, np.array(findings.schema.counts))
        )
        most = int(np.argmax(now - before))
        lines.append(
            messages.labels_taught(given, findings.schema.outputs[most], now[most], before[most])
        )
    elif model.adapts and found.shift != "none":
        lines += messages.adapting(
            found.estimate, summary.get("adaptation", 1), scores.get("gain"), classes
        )
    lines += what_moved(found, "the source", classes)
    if "previous" in summary:
        lines += [
            x.replace("the other", "the earlier") for x in messages.change(summary["previous"])
        ]
    if "sources" in summary:
        lines.append(messages.source_usage(summary["sources"]))
    if summary.get("threshold") is not None:
        lines.append(messages.threshold(summary["positive_class"], summary["threshold"]))
    if classes:
        lines.append(messages.calibration(summary["confidence_is_calibrated"]))
    return lines


def _why_not(model: AdaptationModule) -> str:
    context = model.objective.context
    if context.unknown is not None:
        return "with open_set nothing shows how many of the unknown rows were missed"
    if context.sourceless:
        return "with no source there are no labelled rows to check the model on"
    if model.objective.self_training:
        return "the target has too few rows without a label, or its columns look damaged"
    return "only method/recommended always gives one"


def _commands(step: str, folder: Path, unlabelled: int) -> dict[str, str]:
    """For a run of ``ckb fit``. The name of a file of labels follows ``fit`` and ``test``."""
    if not (folder / "config.yaml").is_file():
        return {}
    config, checkpoint = (shlex.quote(str(folder / x)) for x in ("config.yaml", "last.ckpt"))
    found = {
        "fit": f"ckb fit --config {config} --data.target_labels",
        "test": f"ckb test --ckpt_path {checkpoint} --data.target_labels",
    }
    _, count, random = messages.STEPS[step]
    if count := min(count, unlabelled):
        flags = f"--count {count}" + " --random true" * random
        output = shlex.quote(str(folder / "labels.csv"))
        found["suggest"] = f"ckb suggest --ckpt_path {checkpoint} {flags} --output {output}"
        found["then"] = f"{found['test' if step == 'check' else 'fit']} {output}"
    return found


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
        metric = ClassificationScores(
            len(schema.outputs), schema.unknown_index, findings.outcomes.positive
        )
        known = predictions >= 0
    chances = [] if findings.chances is None else [torch.from_numpy(findings.chances)]
    found = metric(*(x[known] for x in (predictions, labels, *chances)))
    return {f"test/{name}": float(value) for name, value in found.items()}
