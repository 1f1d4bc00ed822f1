"""What the command line prints."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckb_lightning.core.errors import InputWarning, figure, listing

if TYPE_CHECKING:  # Help must not wait for torch.
    from ckb_lightning.prediction.predictor import Predictor

# Advice from libraries that does not apply here, or that only their authors can act on.
_NOISE = (
    r".*smaller than the logging interval",
    r".*isinstance\(treespec, LeafSpec\)",
    r"Experiment logs directory .* exists and is not empty",
    r"Found \d+ module\(s\) in eval mode",
    r"There is a wandb run already in progress",
    r".*No device id is provided via",
    r"The '\w+' attribute with value \w+ was provided to the `Field\(\)`",
)
_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")

_SCORES = {
    "val/source_accuracy": "source accuracy (held out)",
    "val/source_mae": "source MAE (held out)",
    "val/source_auroc": "source AUROC (held out)",
    "test/accuracy": "target accuracy",
    "test/commonest_class_accuracy": "always the commonest class",
    "test/h_score": "target H-score",
    "test/unknown_recall": "unknown rows found",
    "test/mean_class_accuracy": "target accuracy, class mean",
    "test/auroc": "AUROC",
    "test/average_precision": "average precision",
    "test/recall": "recall",
    "test/precision": "precision",
    "test/false_alarm_rate": "false alarms",
    "test/mae": "target MAE",
    "test/r2": "target R²",
}


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show our warnings as one line each, and drop the noise."""
    with warnings.catch_warnings():
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        usual, shown = warnings.showwarning, set()

        def show(message: Any, category: type[Warning], *place: Any) -> None:
            if not issubclass(category, InputWarning):
                usual(message, category, *place)
            elif str(message) not in shown:
                shown.add(str(message))
                print(f"warning: {message}", file=sys.stderr)

        warnings.showwarning = show  # type: ignore[assignment]
        yield


def quieten_lightning() -> None:
    """Drop its banners and tips. It sets its own level on import, so call this afterwards."""
    for name in _LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)


def summary_text(summary: dict[str, Any], folder: Path, checkpoints: list[Path]) -> str:
    lines, rows = [], summary["rows"]
    if "accuracy" in (estimate := summary.get("estimate") or {}):
        text = "{accuracy:.0%}, probably {low:.0%} to {high:.0%}".format(**estimate)
        lines.append(("estimated target accuracy", text))
    before = summary["scores"].get("before/accuracy")
    if before is not None and summary.get("adaptation") != 0:
        lines.append(("accuracy before adapting", f"{before:.1%}"))
    lines += _score_lines(summary["scores"], rows["scored"], rows["target"], rows["held_out"])
    if "positive_class" in summary:
        lines.append(("positive class", summary["positive_class"]))
    if rows["labelled"]:
        lines.append(("target labels trained on", f"{rows['labelled']:,}, which no score counts"))
    lines += [("checkpoint", str(path)) for path in checkpoints]
    lines.append(("predictions", str(folder / "predictions.csv")))
    if (folder / "report.html").is_file():
        lines.append(("report", str(folder / "report.html")))
    return "\n".join(
        [
            f"\nFinished after {summary['steps']} steps.",
            *(f"  {label:<29}{value}" for label, value in lines),
            "",
            *summary["verdict"],
            *_issue_lines(summary["issues"]),
            f"Next: {summary['next_step']}",
            *(
                f"  {summary['commands'][x]}"
                for x in ("suggest", "then")
                if x in summary["commands"]
            ),
        ]
    )


def monitor_text(found: Mapping[str, Any], folder: Path) -> str:
    """A line for each of the last batches, and the one that most needs attention in full."""
    batches = found["batches"]
    lines = [f"{'batch':<20}{'rows':>10}  drift  estimate  by labels  moved"]
    for batch in batches[-40:]:
        scores = [
            f"{x['accuracy']:.1%}" if "accuracy" in x else figure(x["mae"]) if x else ""
            for x in (batch["estimate"] or {}, batch["scores"])
        ]
        lines.append(
            f"{batch['name']:<20}{batch['rows']:>10,}  {'yes' if batch['drift'] else 'no':<7}"
            f"{scores[0]:<10}{scores[1]:<11}{listing(batch['columns'], 3)}".rstrip()
        )
    last = next(batch for batch in batches if batch["name"] == found["attention"])
    lines += ["", *found["verdict"], f"In {last['name']}:"]
    lines += [*last["verdict"], *_issue_lines(last["issues"]), f"Next: {last['next_step']}"]
    return "\n".join([*lines, f"Wrote {folder / 'monitor.html'} and {folder / 'monitor.json'}"])


def _issue_lines(issues: list[dict[str, str]]) -> list[str]:
    """Warnings about the data were printed as it was read."""
    return [
        "warning [{code}]: {message}".format(**x) for x in issues if x["code"] != "data_warning"
    ]


def test_text(
    scores: Mapping[str, float], wanted: float, needed: int, predictor: "Predictor"
) -> str:
    lines = _score_lines(scores, int(scores["test/rows"]), int(scores["test/target_rows"]))
    advice = []
    if predictor.positive is not None:
        lines.append(("positive class", predictor.classes[predictor.positive]))
    if (threshold := predictor.decision.threshold) is not None:
        lines.append(("its threshold", f"{threshold:.6g}"))
    if "test/accuracy_low" in scores:
        ends = f"{scores['test/accuracy_low']:.1%} to {scores['test/accuracy_high']:.1%}"
        lines.insert(1, ("its 95% interval", ends))
        advice = [
            f"Predictions with a confidence of {scores['test/threshold']:.6g} or more are at least "
            f"{wanted:.0%} right. That accepts {scores['test/accepted']:.0%} of the target."
            if "test/threshold" in scores
            else f"These rows are too few, or too often wrong, to prove an accuracy of "
            f"{wanted:.0%} above any confidence. That takes {needed} accepted rows if all are "
            "right: label more, or lower --wanted_accuracy.",
            "All this holds only if the labelled rows are a random sample.",
        ]
    return "\n".join([*(f"  {label:<29}{value}" for label, value in lines), *advice])


def suggest_text(count: int, path: Path, commands: str, schema: Any) -> str:
    classes = f" with one of {listing(schema.outputs, 12)}, or a new class" * (
        schema.task.is_classification
    )
    return (
        f"Wrote {count:,} rows to {path}. Fill in its column 'label'{classes}, and pass it to "
        f"{commands} as --data.target_labels."
    )


def comparison_text(results: Mapping[str, Any], counts: list[int], basis: str | None) -> str:
    names = {"mmd": "MMD²", "kernel_bures": "kernel Bures²", "ckb": "CKB²"}
    learnt = "There are no p-values, as the checkpoint learnt from all the rows of one side."
    lacking = "CKB needs labels of the same classes on both sides, or --ckpt_path to predict them."
    return "\n".join(
        [
            f"{counts[0]:,} source and {counts[1]:,} target samples",
            f"{'':<15}{'distance':>10}{'p-value':>10}",
            *(
                f"{names[n]:<15}{x.value:>10.4f}" + (f"{x.p_value:>10.3f}" if x.p_value else "")
                for n, x in results.items()
            ),
            *[learnt] * (results["mmd"].p_value is None),
            lacking if basis is None else f"CKB is conditioned on the {basis} labels.",
        ]
    )


def _score_lines(
    scores: Mapping[str, float], scored: int, target: int, held_out: int = 0
) -> list[tuple[str, str]]:
    lines = []
    for name, label in _SCORES.items():
        if (value := scores.get(name)) is not None:
            rows = f"{held_out:,}" if "source" in name else f"{scored:,} of {target:,}"
            text = f"{value:.1%}" if name[-3:] not in ("mae", "/r2") else figure(value)
            lines.append(
                (label, f"{text} on {rows} rows" if label[:6] in ("source", "target") else text)
            )
    return lines
