"""The texts that ``ckb fit``, ``test``, ``monitor`` and ``suggest`` print when they have finished.

The results come as dicts, in the form of their JSON files. In those, a ``verdict`` is a list of
sentences that judge the result, ``issues`` are warnings with a code each, and ``next_step`` is a
sentence of advice. A printed score's name begins with ``val/`` for held-out source rows, ``test/``
for the target's labelled rows, and ``before/`` for the model that did not adapt. An ``estimate`` is
the accuracy, or a regression's error, that the model is expected to have on the target. It is made
without the target's own labels. Nothing here imports Lightning.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ckb_lightning.core.phrases import format_amount, printable, short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.monitoring.entries import BatchEntry, title_of
from ckb_lightning.monitoring.status import is_damaged
from ckb_lightning.prediction.predictor import Predictor

#: In a list of facts, the titles are padded to this many characters, so that the values line up.
_TITLE_WIDTH = 29
#: The monitor's table shows at most this many batches, which are the last ones.
_MAX_SHOWN_BATCHES = 40
#: A line of the monitor's table names at most this many of the columns that have drifted.
_MAX_SHOWN_COLUMNS = 3
#: The instructions for labelling name at most this many classes.
_MAX_SHOWN_CLASSES = 12

#: The scores that are printed, in this order, each with its title. The H-score is the harmonic mean
#: of the accuracy on known classes and the fraction of the unknown rows that are found.
_SCORE_TITLES = {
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
    "test/median_mae": "always the source's median",
    "test/r2": "target R²",
}
#: These scores are printed as numbers, and all others as percentages.
_REGRESSION_SCORES = ("val/source_mae", "test/mae", "test/median_mae", "test/r2")


class _Fact(NamedTuple):
    """One line of a two-column list, such as "target accuracy" and "91.2% on 500 of 500 rows"."""

    title: str
    value: str


# ckb fit


def format_fit_result(summary: Mapping[str, Any], folder: Path, checkpoints: Sequence[Path]) -> str:
    """Return a fit's scores, its files, the verdict, and what to do next.

    Args:
        summary: The content of the fit's ``summary.json``.
        folder: The folder in which the fit wrote its files.
        checkpoints: The checkpoints that it saved.
    """
    facts = [_Fact("method", summary["method"])]
    facts += _fit_facts(summary) + _file_facts(folder, checkpoints)

    lines = [f"\nFinished after {summary['steps']} steps."]
    lines += _format_facts(facts)
    lines.append("")
    lines += _format_advice(summary)
    # If the next step needs labels, "suggest" is the command that writes a file of rows to label,
    # and "then" is the one that uses that file.
    for name in ("suggest", "then"):
        if name in summary["commands"]:
            lines.append(f"  {summary['commands'][name]}")
    return "\n".join(lines)


def _fit_facts(summary: Mapping[str, Any]) -> list[_Fact]:
    """Return the estimated and the measured scores of a fit."""
    facts = []
    estimate = summary.get("estimate") or {}
    if "accuracy" in estimate:
        text = "{accuracy:.0%}, probably {low:.0%} to {high:.0%}".format(**estimate)
        facts.append(_Fact("estimated target accuracy", text))

    if summary.get("estimated_mae") is not None:
        facts.append(_Fact("estimated target MAE", format_amount(summary["estimated_mae"])))
    facts += _unadapted_facts(summary)

    scores = summary["scores"]
    rows = summary["rows"]
    facts += _score_facts(scores, rows["scored"], rows["target"], rows["held_out"])
    if "positive_class" in summary:
        facts.append(_Fact("positive class", summary["positive_class"]))
    if rows["labelled"]:  # It counts the rows for which the user gave ``target_labels``.
        text = f"{rows['labelled']:,}, which no score counts"
        facts.append(_Fact("target labels trained on", text))
    return facts


def _unadapted_facts(summary: Mapping[str, Any]) -> list[_Fact]:
    """Return a line on the model that did not adapt, if anything is known of it."""
    unadapted = summary["unadapted"]
    score_name = "test/mae" if "estimated_mae" in summary else "test/accuracy"
    figures = []
    if unadapted["score"] is not None:
        figures.append(f"{_format_score(score_name, unadapted['score'])} by the labels")
    if unadapted["estimate"] is not None:
        figures.append(f"estimated at {_format_score(score_name, unadapted['estimate'])}")
    if not figures:
        return []
    return [_Fact("not adapted", ", ".join(figures))]


def _file_facts(folder: Path, checkpoints: Sequence[Path]) -> list[_Fact]:
    """Return the paths of a fit's main files."""
    facts = [_Fact("checkpoint", str(path)) for path in checkpoints]
    facts.append(_Fact("predictions", str(folder / "predictions.csv")))
    report = folder / "report.html"
    if report.is_file():
        facts.append(_Fact("report", str(report)))
    return facts


# ckb test


def format_test_result(
    scores: Mapping[str, float], wanted_accuracy: float, rows_needed: int, predictor: Predictor
) -> str:
    """Return a test's scores, and what they prove if the rows are a random sample.

    Args:
        scores: The test's result, by names such as ``test/accuracy``.
        wanted_accuracy: The accuracy, as a fraction, that the user wants to have proven.
        rows_needed: The fewest rows that can prove that accuracy, if all of them are right.
        predictor: The model, whose positive class and threshold are shown if it has them.
    """
    facts = _score_facts(scores, int(scores["test/rows"]), int(scores["test/target_rows"]))
    if predictor.positive_index is not None:  # The positive class is the one to find.
        facts.append(_Fact("positive class", predictor.classes[predictor.positive_index]))
    threshold = predictor.decision.threshold
    if threshold is not None:
        facts.append(_Fact("its threshold", f"{threshold:.6g}"))

    # Only a classifier that was tested on a random sample has an interval.
    if "test/accuracy_low" not in scores:
        return "\n".join(_format_facts(facts))

    interval = f"{scores['test/accuracy_low']:.1%} to {scores['test/accuracy_high']:.1%}"
    facts.insert(1, _Fact("its 95% interval", interval))  # The accuracy is the first fact.
    lines = _format_facts(facts)
    lines.append(_format_guarantee(scores, wanted_accuracy, rows_needed))
    lines.append("All this holds only if the labelled rows are a random sample.")
    return "\n".join(lines)


def _format_guarantee(scores: Mapping[str, float], wanted_accuracy: float, rows_needed: int) -> str:
    """Say from which confidence the wanted accuracy is proven, or why it is not."""
    # This threshold is on the confidence, and is not the positive class's. A row is *accepted* if
    # its confidence reaches it.
    if "test/threshold" in scores:
        return (
            f"Predictions with a confidence of {scores['test/threshold']:.6g} or more are at least "
            f"{wanted_accuracy:.0%} right. That accepts {scores['test/accepted']:.0%} of the "
            "target."
        )
    return (
        f"These rows do not prove that even the most confident predictions are "
        f"{wanted_accuracy:.0%} right. That takes at least {rows_needed} confident rows with no "
        "mistake. To find predictions that need no review, label more, or lower --wanted_accuracy."
    )


# ckb monitor


def format_monitor_result(result: Mapping[str, Any], folder: Path) -> str:
    """Return a table of the last batches, and then what is wrong now.

    A batch is a group of the new data's rows, such as one month's. Its line has the estimated
    score, the score by its labels if it has any, and under "moved" the columns that have drifted.

    Args:
        result: The content of ``monitor.json``.
        folder: The folder to which that file and its page were written.
    """
    rows = [["batch", "rows", "drift", "estimate", "by labels", "moved"]]
    rows += [_batch_cells(batch) for batch in result["batches"][-_MAX_SHOWN_BATCHES:]]
    lines = [*_align(rows), "", *result["verdict"]]

    status = result["status"]
    (present,) = [batch for batch in result["batches"] if batch["name"] == result["attention"]]
    warnings = [_format_issue(issue) for issue in present["issues"]]
    lines += [line for line in status["cause"] if not any(line in text for text in warnings)]
    lines += [f"In {title_of(present)}:", *present["verdict"], *warnings]
    lines.append(f"Next: {status['next_step']}")
    if status["command"]:
        lines.append(f"  {status['command']}")
    lines.append(f"Wrote {folder / 'monitor.html'} and {folder / 'monitor.json'}")
    return "\n".join(map(printable, lines))


def _batch_cells(batch: BatchEntry) -> list[str]:
    """Return the cells of a batch's line in the monitor's table."""
    estimate = None if is_damaged(batch) or batch.get("capped") else batch["estimate"]
    return [
        printable(batch["name"]),
        f"{batch['rows']:,}",
        "yes" if batch["drift"] else "no",
        _format_main_score(estimate),
        _format_main_score(batch["scores"]),  # They are empty if the batch has no labels.
        short_list(batch["columns"], _MAX_SHOWN_COLUMNS),  # The most important come first.
    ]


def _align(rows: list[list[str]]) -> list[str]:
    """Return the lines of the monitor's table, in which only the count of rows is to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, count, *others in rows:
        cells = [name.ljust(widths[0]), count.rjust(widths[1]), *map(str.ljust, others, widths[2:])]
        lines.append("  ".join(cells).rstrip())
    return lines


def _format_main_score(scores: Mapping[str, float] | None) -> str:
    """Return the accuracy, or a regression's mean absolute error, or nothing without scores."""
    if not scores:
        return ""
    if "accuracy" in scores:
        return f"{scores['accuracy']:.1%}"
    return format_amount(scores["mae"])


# ckb suggest

#: This follows the instructions if the rows have no names of their own.
ITEMS_COUNT_FROM_ZERO = (
    "Its items count the target's rows from 0, so in a spreadsheet with one header, item 0 is row "
    "2. To name the rows by your own ids, add --data.id_column."
)


def format_suggest_result(count: int, path: Path, next_commands: str, schema: Schema) -> str:
    """Return the instructions for filling in a file of rows to label.

    Args:
        count: The number of rows in the file.
        path: The file.
        next_commands: The words that name the commands to give it to, such as "'ckb fit'".
        schema: The model's schema, which has the names of its classes.
    """
    choices = ""
    if schema.task.is_classification:
        choices = f" with one of {short_list(schema.outputs, _MAX_SHOWN_CLASSES)}, or a new class"
    return (
        f"Wrote {count:,} rows to {path}. Fill in its column 'label'{choices}, and pass it to "
        f"{next_commands} as --data.target_labels."
    )


# Parts that several texts share


def _score_facts(
    scores: Mapping[str, float], scored_rows: int, target_rows: int, held_out_rows: int = 0
) -> list[_Fact]:
    """Return a fact for each of the ``scores`` that has a title.

    A score whose title begins with a domain also says how many rows it rests on.

    Args:
        scores: The scores by their logged names, such as ``test/accuracy``.
        scored_rows: The number of the target's rows that were scored.
        target_rows: The number of all the target's rows.
        held_out_rows: The number of the source's rows that were held out and scored.
    """
    facts = []
    for name, title in _SCORE_TITLES.items():
        value = scores.get(name)
        if value is None:
            continue
        text = _format_score(name, value)
        if title.startswith("source"):
            text += f" on {held_out_rows:,} rows"
        elif title.startswith("target"):
            text += f" on {scored_rows:,} of {target_rows:,} rows"
        facts.append(_Fact(title, text))
    return facts


def _format_score(name: str, value: float) -> str:
    if name in _REGRESSION_SCORES:
        return format_amount(value)  # Four significant digits, or a whole number from 1,000 on.
    return f"{value:.1%}"


def _format_facts(facts: Sequence[_Fact]) -> list[str]:
    return [f"  {fact.title:<{_TITLE_WIDTH}}{fact.value}" for fact in facts]


def _format_advice(diagnosis: Mapping[str, Any]) -> list[str]:
    """Return the lines of the verdict, the issues and the next step of a fit."""
    lines = list(diagnosis["verdict"])
    for issue in diagnosis["issues"]:
        if issue["code"] != "data_warning":  # Those were printed as the data was read.
            lines.append(_format_issue(issue))
    lines.append(f"Next: {diagnosis['next_step']}")
    return lines


def _format_issue(issue: Mapping[str, str]) -> str:
    return f"warning [{issue['code']}]: {issue['message']}"
