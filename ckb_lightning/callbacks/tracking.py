"""What a fit sends to W&B, so that runs can be compared."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import WandbLogger

from ckb_lightning.advice.suggesting import least_confident
from ckb_lightning.callbacks.findings import Findings
from ckb_lightning.descriptions import describe
from ckb_lightning.shipped import method_name

_MOST_CLASSES = 200


def identity(model: Any, data: Any) -> dict[str, str]:
    """The method and the two domains. Data from Python has no name."""
    found = {"method": method_name(describe(model.hparams.get("losses") or {}))}
    for role in ("source", "target"):
        if given := data and data.hparams[role]:
            paths = given if isinstance(given, list) else [given]
            found[f"{role}_name"] = "+".join(Path(path).name.partition(".")[0] for path in paths)
    return found


def run_name(model: Any, data: Any) -> str:
    found = {"source_name": "source", "target_name": "target"} | identity(model, data)
    return "{method}: {source_name} → {target_name}".format(**found)


def send(
    logger: WandbLogger,
    findings: Findings,
    summary: Mapping[str, Any],
    paths: Mapping[str, Path],
    page: Path | None,
    data: Any,
) -> None:
    import wandb

    logger.log_metrics({k: v for k, v in findings.scores.items() if not k.startswith("val/")})
    run = logger.experiment
    run.summary.update({name: summary[name] for name in ("verdict", "next_step", "warnings")})
    run.summary["issues"] = [issue["code"] for issue in summary["issues"]]
    if estimate := summary.get("estimate"):
        estimate = estimate | {"gain": summary["estimated_gain"]}
        logger.log_metrics({f"estimate/{name}": value for name, value in estimate.items()})
    if page is not None:
        _log_page(logger, "report", page)
    for name, path in paths.items():
        logger.log_image(f"pictures/{name}", [str(path)])
    if findings.confidence is None:
        return
    target, names = data.domain("test"), findings.schema.outputs
    logger.log_metrics(_by_class(findings))
    order = least_confident(findings.confidence, 32)
    columns = ["item", "prediction", "confidence"]
    rows: list[list[Any]] = [
        [target.item(i), names[int(findings.predictions[i])], float(findings.confidence[i])]
        for i in order
    ]
    if paths and findings.schema.kind == "images" and rows:
        # As bytes: W&B shows floats in [0, 1] as black.
        pixels = (255 * target.rows.take(order)).round().byte().permute(0, 2, 3, 1).numpy()
        columns = ["image", *columns]
        rows = [[wandb.Image(image), *row] for image, row in zip(pixels, rows, strict=True)]
    logger.log_table("least_confident", columns, rows)


def send_batches(logger: WandbLogger, found: Mapping[str, Any], page: Path | None) -> None:
    """What ``ckb monitor`` found, with a step for each batch."""
    rows = []
    for step, batch in enumerate(found["batches"]):
        scores = {f"estimate/{name}": x for name, x in (batch["estimate"] or {}).items()}
        scores |= {f"test/{name}": x for name, x in batch["scores"].items()}
        logger.log_metrics(scores | {name: float(batch[name]) for name in ("rows", "drift")}, step)
        lists = batch["columns"], [issue["code"] for issue in batch["issues"]]
        rows.append(
            [
                batch["name"],
                batch["rows"],
                batch["drift"],
                *map(", ".join, lists),
                batch["next_step"],
            ]
        )
    logger.log_table("batches", ["name", "rows", "drift", "columns", "issues", "next_step"], rows)
    if page is not None:
        _log_page(logger, "monitor", page)


def _log_page(logger: WandbLogger, name: str, page: Path) -> None:
    import wandb

    logger.experiment.log(
        {name: wandb.Html(page.read_text("utf-8"), inject=False, data_is_not_path=True)}
    )


def _by_class(findings: Findings) -> dict[str, float]:
    """Each class's share of the predictions, and with labels its recall and its precision."""
    scores, predicted, truth = {}, findings.predictions, findings.target_labels
    for number, name in enumerate(findings.schema.outputs[:_MOST_CLASSES]):
        scores[f"class_share/{name}"] = float(np.mean(predicted == number))
        if truth is not None:
            groups = {"recall": truth == number, "precision": (predicted == number) & (truth >= 0)}
            for score, rows in groups.items():
                if rows.any():
                    scores[f"class_{score}/{name}"] = float(np.mean((predicted == truth)[rows]))
    return scores
