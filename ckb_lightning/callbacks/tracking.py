"""What is sent to W&B, so that runs can be compared.

By default that is settings, scores and charts. Whatever may show a row or quote a cell goes only
with ``log_report``.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger, WandbLogger

from ckb_lightning.data.pair import DomainPair
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.reports.findings import Findings
from ckb_lightning.reports.fit import WrittenReport
from ckb_lightning.storage.shipped_configs import method_name

_MOST_CLASSES = 200


def trackers(loggers: Iterable[Logger]) -> list[WandbLogger]:
    return [logger for logger in loggers if isinstance(logger, WandbLogger)]


def identity(model: AdaptationModule, data: DomainPair | None) -> dict[str, str]:
    """Return the names of the method and of the two domains. Data from Python has no name."""
    losses = model.plain_settings()["losses"]
    names = {"method": method_name(losses, self_trains=model.self_training is not None)}
    for role in ("source", "target"):
        if data is None or not (given := data.settings[role]):
            continue
        paths = given if isinstance(given, list) else [given]
        names[f"{role}_name"] = "+".join(Path(path).name.partition(".")[0] for path in paths)
    return names


def run_name(model: AdaptationModule, data: DomainPair) -> str:
    names = {"source_name": "source", "target_name": "target"} | identity(model, data)
    return "{method}: {source_name} → {target_name}".format(**names)


def send_fit(logger: WandbLogger, report: WrittenReport, log_report: bool) -> None:
    summary, findings = report.summary, report.findings
    scores = {name: x for name, x in findings.scores.items() if not name.startswith("val/")}
    logger.log_metrics(scores)
    run = logger.experiment
    run.summary.update({"verdict": summary["verdict"], "next_step": summary["next_step"]})
    run.summary["issues"] = [issue["code"] for issue in summary["issues"]]
    if estimate := summary.get("estimate"):
        estimate = estimate | {"gain": summary["estimated_gain"]}
        logger.log_metrics({f"estimate/{name}": value for name, value in estimate.items()})
    if findings.confidence is not None:
        logger.log_metrics(_by_class(findings))
    for name, path in report.pictures.items():
        logger.log_image(f"pictures/{name}", [str(path)])
    if log_report and report.page is not None:
        _send_page(logger, "report", report.page)


def send_batches(
    logger: WandbLogger, monitored: Mapping[str, Any], page: Path | None, log_report: bool
) -> None:
    """Send what ``ckb monitor`` found, with a step for each batch. Their names may be cells."""
    table = []
    for step, batch in enumerate(monitored["batches"]):
        scores = {f"estimate/{name}": x for name, x in (batch["estimate"] or {}).items()}
        scores |= {f"test/{name}": x for name, x in batch["scores"].items()}
        scores |= {"rows": float(batch["rows"]), "drift": float(batch["drift"])}
        logger.log_metrics(scores, step)
        name = batch["name"] if log_report else f"batch {step}"
        columns = ", ".join(batch["columns"])
        codes = ", ".join(issue["code"] for issue in batch["issues"])
        table.append([name, batch["rows"], batch["drift"], columns, codes, batch["next_step"]])
    logger.log_table("batches", ["name", "rows", "drift", "columns", "issues", "next_step"], table)
    if log_report and page is not None:
        _send_page(logger, "monitor", page)


def _send_page(logger: WandbLogger, name: str, page: Path) -> None:
    import wandb

    html = wandb.Html(page.read_text("utf-8"), inject=False, data_is_not_path=True)
    logger.experiment.log({name: html})


def _by_class(findings: Findings) -> dict[str, float]:
    """Return each class's share of the predictions, and with labels its recall and precision."""
    outcomes = findings.outcomes
    kinds = {
        "share": outcomes.predicted / max(outcomes.rows, 1),
        "recall": outcomes.measured_classes.recalls(),
        "precision": outcomes.measured_classes.precisions(),
    }
    scores = {}
    for kind, values in kinds.items():
        for name, value in zip(findings.schema.outputs[:_MOST_CLASSES], values, strict=False):
            if not np.isnan(value):
                scores[f"class_{kind}/{name}"] = float(value)
    return scores
