"""The content of ``summary.json``. The console, the report and W&B show what it holds."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ckb_lightning.advice import assessment
from ckb_lightning.advice.assessment import Training
from ckb_lightning.advice.model_comparison import against
from ckb_lightning.core.errors import Issue
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.evaluation.diagnoses import what_moved
from ckb_lightning.labelling import Diagnosis
from ckb_lightning.labelling.diagnosis import doubts
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.reports.findings import Findings, FitRecord

SUMMARY_VERSION = 1
#: With one of these issues, the confidence is not to be trusted.
_SHAKEN = {"ambiguous_shift", "estimate_missed", "new_class", "other_units", "swapped_columns"}
#: The summary names so many of the rows that fit no class.
_MOST_STRANGE_ITEMS = 200

Summary = dict[str, Any]


def summarise(
    predictor: Predictor,
    data: DomainPair | None,
    record: FitRecord,
    findings: Findings,
    folder: Path,
) -> Summary:
    """Return the summary of a fit, and fill in ``findings.strange``."""
    summary: Summary = {
        "format_version": SUMMARY_VERSION,
        "steps": record.training.steps,
        "scores": findings.scores,
    }
    estimate = predictor.estimates.estimate
    diagnosis = Diagnosis(estimate, doubts(estimate) if estimate else [])
    if data is not None:
        diagnosis = _add_data(summary, predictor, data, record, findings)
    rows = summary.get("rows", {})
    decline = assessment.source_decline(record.history, rows.get("held_out") or 1000)
    diagnosis = replace(diagnosis, issues=diagnosis.issues + decline)
    if record.previous is not None and data is not None:
        summary["previous"] = against(predictor, record.previous, data)
    _add_model(summary, predictor)
    _add_diagnosis(summary, predictor, diagnosis, findings)
    summary["verdict"] = _verdict(summary, predictor, record.training, diagnosis, findings)

    is_adapted = summary.get("adaptation") != 0 or not predictor.is_classifier
    accuracy = findings.scores.get("test/accuracy", 0)
    scored, labelled = rows.get("scored", 0), rows.get("labelled", 0)
    step = messages.step(diagnosis, accuracy, scored, labelled, is_adapted)
    if step in ("label", "sample") and scored >= 100:
        summary["verdict"].append(messages.UNUSED_LABELS)
    summary["next_step"] = messages.STEPS[step][0]
    summary["commands"] = _commands(step, folder, unlabelled=rows.get("target", 0) - labelled)
    return summary


def _add_data(
    summary: Summary, predictor: Predictor, data: DomainPair, record: FitRecord, findings: Findings
) -> Diagnosis:
    """Add what takes the fit's data to know, and return the diagnosis."""
    diagnosis, findings.strange, strange_share = assessment.assess_fit(
        predictor, data, record.training, findings.outcomes, record.thorough
    )
    summary["rows"] = _row_counts(predictor, data, len(findings.predictions))
    summary["data"] = data.overview()
    if strange_share:
        shown = findings.strange[:_MOST_STRANGE_ITEMS].tolist()
        items = [data.domain("target").item(row) for row in shown]
        summary["strange"] = {"share": strange_share, "items": items}
    if (unknown := predictor.schema.unknown_index) is not None:
        flagged = np.flatnonzero(findings.predictions == unknown)
        summary["unknown"] = len(flagged) / len(findings.predictions)
        findings.strange = flagged if data.domain("test") is data.domain("target") else flagged[:0]
    if usage := assessment.source_usage(predictor, data):
        summary["sources"] = usage

    issues = list(diagnosis.issues)
    source_accuracy = findings.scores.get("val/source_accuracy")
    if record.thorough and record.training.mixes_statistics and source_accuracy is not None:
        issues += assessment.mixed_statistics(predictor, data, source_accuracy)
    issues += _constant_predictions(findings)
    issues += [Issue("data_warning", message) for message in data.warnings]
    return replace(diagnosis, issues=issues)


def _row_counts(predictor: Predictor, data: DomainPair, target_rows: int) -> dict[str, int]:
    labelled = held_out = 0
    if answers := data.answers("target"):
        labelled = len(answers.rows)
    elif data.source is None:
        labelled = len(data.trained_rows("target"))
    if data.source is not None:
        held_out = len(data.split("val")) or predictor.estimates.source_rows
    scored = len(data.split("test").labelled())
    return {"target": target_rows, "scored": scored, "labelled": labelled, "held_out": held_out}


def _constant_predictions(findings: Findings) -> list[Issue]:
    spread = np.array(findings.schema.label_std)
    if not len(spread) or len(findings.predictions) < 2:
        return []
    if not (np.nanstd(findings.predictions, 0) < 0.05 * spread).any():
        return []
    message = (
        "The target's predictions are nearly constant. A few labels will show if that is right."
    )
    return [Issue("constant_predictions", message)]


def _add_model(summary: Summary, predictor: Predictor) -> None:
    if predictor.estimates.adaptation is not None:
        summary["adaptation"] = predictor.estimates.adaptation
    if predictor.network.takes_embeddings:
        summary["embedding_precision"] = FrozenBackbone(predictor.network).precision
    if predictor.positive is not None:
        summary["positive_class"] = predictor.classes[predictor.positive]
        summary["threshold"] = predictor.decision.threshold


def _add_diagnosis(
    summary: Summary, predictor: Predictor, diagnosis: Diagnosis, findings: Findings
) -> None:
    if predictor.is_classifier:
        summary["estimate"] = diagnosis.estimates()
        summary["confidence_is_calibrated"] = _is_calibrated(predictor, diagnosis, findings)
    else:
        summary["estimated_mae"] = diagnosis.expected.get("mae")
    if diagnosis.estimate is not None:
        summary["changed"] = diagnosis.estimate.changed
        summary["estimated_gain"] = diagnosis.estimate.gain
    if diagnosis.shift is not None:
        summary["shift"] = {"kind": diagnosis.shift, "columns": diagnosis.columns}
    summary["issues"] = [asdict(issue) for issue in diagnosis.issues]


def _is_calibrated(predictor: Predictor, diagnosis: Diagnosis, findings: Findings) -> bool:
    """Any labels must bear the confidence out, to within three points and chance."""
    codes = {issue.code for issue in diagnosis.issues}
    if not predictor.estimates.is_calibrated or _SHAKEN & codes:
        return False
    outcomes = findings.outcomes
    gap = abs(outcomes.labelled_confidence - outcomes.measured_classes.right.sum())
    return bool(gap <= 0.03 * outcomes.labelled + outcomes.labelled**0.5)


def _verdict(
    summary: Summary,
    predictor: Predictor,
    training: Training,
    diagnosis: Diagnosis,
    findings: Findings,
) -> list[str]:
    """Return the summary in sentences."""
    outcomes, schema = findings.outcomes, predictor.schema
    lines = messages.measured(outcomes.scores(), outcomes.labelled, predictor.rare_class)
    estimated = messages.estimated(diagnosis, predictor.rare_class, bool(lines))
    lines += estimated or [messages.no_estimate(_why_no_estimate(predictor, training))]
    if "unknown" in summary:
        rows = len(findings.predictions)
        flagged = round(summary["unknown"] * rows)
        lines.append(messages.unknown_rows(str(schema.unknown), flagged, rows))
    lines += _effect_of_adapting(summary, predictor, training, diagnosis, findings)
    lines += what_moved(diagnosis, "the source", predictor.is_classifier)
    if "previous" in summary:
        changes = messages.change(summary["previous"])
        lines += [line.replace("the other", "the earlier") for line in changes]
    if "sources" in summary:
        lines.append(messages.source_usage(summary["sources"]))
    if summary.get("threshold") is not None:
        lines.append(messages.threshold(summary["positive_class"], summary["threshold"]))
    if predictor.is_classifier:
        lines.append(messages.calibration(summary["confidence_is_calibrated"]))
    return lines


def _effect_of_adapting(
    summary: Summary,
    predictor: Predictor,
    training: Training,
    diagnosis: Diagnosis,
    findings: Findings,
) -> list[str]:
    adaptation, counts = summary.get("adaptation"), np.array(predictor.schema.counts)
    labelled = summary.get("rows", {}).get("labelled")
    if predictor.is_classifier and labelled and adaptation == 0 and counts.sum():
        now, before = findings.outcomes.expected_shares(), counts / counts.sum()
        grown = int(np.argmax(now - before))
        name = predictor.classes[grown]
        return [messages.labels_taught(labelled, name, now[grown], before[grown])]
    has_adapted = adaptation is not None or (
        training.has_loss_terms and not training.is_recommended
    )
    if not has_adapted or diagnosis.shift == "none":
        return []
    share = 1 if adaptation is None else adaptation
    gain = findings.scores.get("test/gain")
    return messages.adapting(diagnosis.estimate, share, gain, predictor.is_classifier)


def _why_no_estimate(predictor: Predictor, training: Training) -> str:
    if predictor.schema.unknown is not None:
        return "with open_set nothing shows how many of the unknown rows were missed"
    if not training.has_source:
        return "with no source there are no labelled rows to check the model on"
    if training.is_recommended:
        return "the target has too few rows without a label, or its columns look damaged"
    return "only method/recommended always gives one"


def _commands(step: str, folder: Path, unlabelled: int) -> dict[str, str]:
    """Return the next commands after ``ckb fit``. A file of labels follows ``fit`` and ``test``."""
    if not (folder / "config.yaml").is_file():
        return {}
    config, checkpoint, labels = (
        shlex.quote(str(folder / name)) for name in ("config.yaml", "last.ckpt", "labels.csv")
    )
    commands = {
        "fit": f"ckb fit --config {config} --data.target_labels",
        "test": f"ckb test --ckpt_path {checkpoint} --data.target_labels",
    }
    _, count, is_random = messages.STEPS[step]
    if count := min(count, unlabelled):
        flags = f"--count {count} --random true" if is_random else f"--count {count}"
        commands["suggest"] = f"ckb suggest --ckpt_path {checkpoint} {flags} --output {labels}"
        commands["then"] = f"{commands['test' if step == 'check' else 'fit']} {labels}"
    return commands
