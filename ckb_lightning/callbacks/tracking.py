"""What a finished fit sends to W&B."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from ckb_lightning.advice.suggesting import least_confident
from ckb_lightning.callbacks.findings import Findings


def send(
    logger: WandbLogger,
    findings: Findings,
    summary: Mapping[str, Any],
    paths: Mapping[str, Path],
    page: Path | None,
    data: Any,
) -> None:
    import wandb

    logger.log_metrics({k: v for k, v in findings.scores.items() if k.startswith("test/")})
    run = logger.experiment
    run.summary.update({name: summary[name] for name in ("verdict", "next_step", "warnings")})
    logger.log_metrics({f"estimate/{k}": v for k, v in (summary.get("estimate") or {}).items()})
    if page is not None:
        run.log(
            {"report": wandb.Html(page.read_text("utf-8"), inject=False, data_is_not_path=True)}
        )
    for name, path in paths.items():
        logger.log_image(f"pictures/{name}", [str(path)])
    if findings.confidence is None:
        return
    target, names = data.domain("test"), findings.schema.outputs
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
