"""What is sent to Weights & Biases (W&B), so that runs can be compared there.

By default that is settings, scores and charts, which name the classes and the columns. Whatever may
show a row of the user's data, or quote any other cell, is sent only with ``log_report``.

A fit's *verdict* is its results in sentences. Its *estimate* is the accuracy that the model expects
of itself without labels, and the *gain* is how much of that adapting is thought to have added.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger, WandbLogger

from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.settings import SETTINGS_OF_CELLS
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.monitoring.entries import BatchEntry
from ckb_lightning.reports.findings import Findings
from ckb_lightning.reports.fit import WrittenReport

#: At most this many classes get metrics of their own, counting from the first.
_MAX_CLASSES = 200
#: The pictures from which a row's cell can be read: this one plots each target row's true label.
_PICTURES_OF_CELLS = ("predicted_values",)


def wandb_loggers(loggers: Iterable[Logger]) -> list[WandbLogger]:
    """Return those of the loggers that log to W&B."""
    return [logger for logger in loggers if isinstance(logger, WandbLogger)]


def without_cells(data_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data's settings for a logger, without those that quote cells."""
    return {name: value for name, value in data_settings.items() if name not in SETTINGS_OF_CELLS}


def run_identity(model: AdaptationModule, data: DomainPair | None) -> dict[str, str]:
    """Return the names by which runs can be grouped: those of the method and of the two domains.

    Args:
        model: The module that is fitted.
        data: Its source and target, or None for the user's own loaders.

    Returns:
        The "method", and a "source_name" and a "target_name" for data that was given by path. A
        domain's name is that of its file without suffixes. Several sources are joined by "+".
    """
    names = {"method": model.method_name}
    if data is None:
        return names

    for role in ("source", "target"):
        paths = data.settings[role]  # It is None if the domain is absent, or was given in memory.
        if not paths:
            continue
        if not isinstance(paths, list):
            paths = [paths]
        names[f"{role}_name"] = "+".join(_name_without_suffixes(path) for path in paths)
    return names


def run_name(model: AdaptationModule, data: DomainPair) -> str:
    """Return a name for a W&B run, such as "ckb: amazon → webcam"."""
    names = run_identity(model, data)
    source_name = names.get("source_name", "source")
    target_name = names.get("target_name", "target")
    return f"{names['method']}: {source_name} → {target_name}"


def send_fit(logger: WandbLogger, report: WrittenReport, log_report: bool) -> None:
    """Send the results of a fit: its scores, verdict, estimate and pictures.

    Args:
        logger: The logger of the fit's W&B run.
        report: What the fit wrote to its folder.
        log_report: Whether to send ``report.html`` and the picture of predicted values too, which
            show rows of the target.
    """
    summary = report.summary

    # The validation scores have been logged already.
    scores = summary["scores"]
    target_scores = {name: value for name, value in scores.items() if not name.startswith("val/")}
    logger.log_metrics(target_scores)

    # Issues go by their codes alone, because a message may quote a cell.
    run = logger.experiment
    run.summary.update({"verdict": summary["verdict"], "next_step": summary["next_step"]})
    run.summary["issues"] = [issue["code"] for issue in summary["issues"]]

    if summary.get("estimate"):  # A regression lacks the key, and with no estimate it is None.
        logger.log_metrics(_with_prefix("estimate/", summary["estimate"]))
    if "estimated_gain" in summary:
        logger.log_metrics({"estimate/gain": summary["estimated_gain"]})

    has_predicted_classes = report.findings.confidence is not None
    if has_predicted_classes:
        logger.log_metrics(_per_class_metrics(report.findings))

    for name, path in report.pictures.items():
        if log_report or name not in _PICTURES_OF_CELLS:
            logger.log_image(f"pictures/{name}", [str(path)])
    if log_report and report.page is not None:
        _send_page(logger, "report", report.page)


def send_monitoring(
    logger: WandbLogger, monitor_report: Mapping[str, Any], page: Path | None, log_report: bool
) -> None:
    """Send what ``ckb monitor`` found: one step of metrics for each batch, and a table of them all.

    Args:
        logger: The logger of the W&B run.
        monitor_report: The content of ``monitor.json``.
        page: The path of ``monitor.html``, if it was written.
        log_report: Whether to send the page, and the batches' names, which may be cells of the
            data. Otherwise the batches are numbered.
    """
    batches: list[BatchEntry] = monitor_report["batches"]

    table = []
    for step, batch in enumerate(batches):
        logger.log_metrics(_batch_metrics(batch), step)

        name = batch["name"] if log_report else f"batch {step}"
        moved_columns = ", ".join(batch["columns"])  # Those that have drifted.
        codes = ", ".join(issue["code"] for issue in batch["issues"])
        table.append(
            [name, batch["rows"], batch["drift"], moved_columns, codes, batch["next_step"]]
        )

    header = ["name", "rows", "drift", "columns", "issues", "next_step"]
    logger.log_table("batches", header, table)
    if log_report and page is not None:
        _send_page(logger, "monitor", page)


def _batch_metrics(batch: BatchEntry) -> dict[str, float]:
    metrics = _with_prefix("estimate/", batch["estimate"] or {})
    metrics |= _with_prefix("test/", batch["scores"])
    metrics["rows"] = float(batch["rows"])
    metrics["drift"] = float(batch["drift"])  # 1 if it clearly differs from the fit's target.
    return metrics


def _per_class_metrics(findings: Findings) -> dict[str, float]:
    """Return each class's share of the predictions, and its recall and precision.

    Recall and precision go by the labels in the target's file, and are left out where undefined.
    """
    outcomes = findings.outcomes  # Sums over the rows. ``predicted`` has a count for each class.
    values_by_metric = {
        "share": outcomes.predicted / max(outcomes.rows, 1),
        "recall": outcomes.measured_classes.recalls(),
        "precision": outcomes.measured_classes.precisions(),
    }
    class_names = findings.schema.outputs[:_MAX_CLASSES]

    metrics = {}
    for metric, values in values_by_metric.items():
        # ``values`` covers every class, so it is the longer if the names were cut short.
        for class_name, value in zip(class_names, values, strict=False):
            if not np.isnan(value):
                metrics[f"class_{metric}/{class_name}"] = float(value)
    return metrics


def _send_page(logger: WandbLogger, name: str, page: Path) -> None:
    import wandb

    # W&B is to add no stylesheet of its own, and not to mistake the text for a file's path.
    html = wandb.Html(page.read_text("utf-8"), inject=False, data_is_not_path=True)
    logger.experiment.log({name: html})


def _with_prefix(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in values.items()}


def _name_without_suffixes(path: str) -> str:
    name, _, _ = Path(path).name.partition(".")
    return name
