"""One call of ``ckb monitor``, from the request to ``monitor.json`` and its page.

New data is split into *batches*, and each is compared with the target that the model was adapted
to. A batch has *drifted* if it clearly differs from that target. Its *estimate* holds the scores
that the model expects there, and its *scores* are measured by any labels.
"""

import os
import zlib
from pathlib import Path
from typing import Any, TypedDict, get_args

from ckb_lightning.core.errors import InputError, recording_warnings
from ckb_lightning.core.phrases import printable, short_list
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.monitoring import history, timeline
from ckb_lightning.monitoring.batches import MonitoredBatch, monitor_batches
from ckb_lightning.monitoring.commands import CallFiles, make_command
from ckb_lightning.monitoring.entries import BatchEntry, Origin, issue_codes, make_entry
from ckb_lightning.monitoring.page import write_page
from ckb_lightning.monitoring.status import (
    Status,
    describe_later_damage,
    judge_history,
    make_status,
    present_batches,
    state_of,
)
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.batch_names import Period
from ckb_lightning.reports import messages
from ckb_lightning.reports.summary import IssueEntry
from ckb_lightning.storage.files import StrPath, check_not_input, write_json


class MonitorReport(TypedDict):
    """The content of ``monitor.json``.

    Attributes:
        format_version: The version of this format.
        outputs: The names of the model's classes or values.
        model: A checksum of the model and its threshold, which keeps other models out of the file.
        calls: How many calls have added to the file.
        status: What is wrong now, if anything.
        verdict: Sentences about all the batches together.
        attention: The name of the batch that the status is about.
        issues: The warnings that came from reading the data.
        batches: The batches of the last call, and any that were kept from earlier ones.
    """

    format_version: int
    outputs: list[str]
    model: str
    calls: int
    status: Status
    verdict: list[str]
    attention: str
    issues: list[IssueEntry]
    batches: list[BatchEntry]


def monitor_data(
    predictor: Predictor,
    data: DomainPair,
    by: str | None,
    period: Period | None,
    output: StrPath | None,
    append: bool,
    files: CallFiles,
) -> dict[str, Any]:
    """Check new data for drift, and write the result to a folder if one is given.

    Args:
        predictor: A model that was fitted with a target.
        data: The new data, as a target.
        by: The column of a table to split into batches by. With None, all rows are one batch.
        period: The length of a batch, if that column holds dates. By default it is a month.
        output: The folder for ``monitor.json`` and ``monitor.html``.
        append: Whether to keep the batches that the folder holds already.
        files: Where the model and the data are, for the command of the next step.

    Returns:
        The content of ``monitor.json``, with the keys of ``MonitorReport``.

    Raises:
        InputError: If the model has no target to compare with, if the data cannot be split so, or
            if the folder holds a file that must not be replaced or cannot be appended to.
    """
    _check_split(by, period)
    predictor.new_summary()  # This raises at once if the model has no target to compare with.
    folder = _output_folder(output)
    predictor.attach(data)  # From here on, the data is read in the model's form.
    model = _model_checksum(predictor)

    def read_history(folder: Path) -> history.History:
        return history.read_history(folder / "monitor.json", append, predictor.classes, model)

    if folder is not None:  # Any refusal comes before the long part of the work.
        check_not_input(folder / "monitor.json", data.settings["target"])
        read_history(folder)

    warnings: list[str] = []
    with recording_warnings(warnings):  # They are still shown, and are also added to the list.
        batches = monitor_batches(predictor, data, _name_of(data), by, period)
    batches.sort(key=lambda batch: timeline.name_sort_key(batch.name))
    entries = _make_entries(batches, predictor, by, period, files)

    def make_report(earlier: history.History) -> tuple[MonitorReport, list[str]]:
        joined, new_names = history.join_batches(earlier.batches, entries)
        ordered = timeline.in_order(joined)
        status = _judge(ordered, files, folder)
        report = MonitorReport(
            format_version=history.MONITOR_VERSION,
            outputs=predictor.classes,
            model=model,
            calls=earlier.calls + 1,
            status=status,
            verdict=[*_sum_up(ordered), status["headline"]],
            attention=status["batches"][-1],
            issues=[IssueEntry(code="data_warning", message=message) for message in warnings],
            batches=ordered,
        )
        return report, new_names

    if folder is None:
        report, _ = make_report(history.NO_HISTORY)
        return dict(report)

    with history.locked(folder):  # Another call may have added to the history in the meantime.
        report, new_names = make_report(read_history(folder))
        write_json(folder / "monitor.json", report)
        cards = {name: batch.unusual_rows for name, batch in zip(new_names, batches, strict=True)}
        write_page(folder / "monitor.html", predictor, _name_of(data), report, cards)
    return dict(report)


def has_alarm(report: dict[str, Any]) -> bool:
    """Return whether a batch of the last call has drifted, or has a score that has fallen."""
    new_batches = [batch for batch in report["batches"] if batch["new"]]
    return any(batch["drift"] or state_of(batch) == "fallen" for batch in new_batches)


def _check_split(by: object, period: object) -> None:
    """Refuse arguments of the wrong kind, which a caller in Python can give."""
    if not isinstance(by, str | None):
        raise InputError("by is the name of one column. To split by several, join them into one.")

    periods = get_args(Period)
    if period is not None and period not in periods:
        raise InputError(f"period is '{period}'. Choose one of {', '.join(periods)}.")


def _output_folder(output: StrPath | None) -> Path | None:
    if output is None:
        return None

    folder = Path(output).expanduser()
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give --output a folder.")
    return folder.absolute()


def _name_of(data: DomainPair) -> str:
    """Return the name of the data's file or folder. An object from Python has none of its own."""
    if isinstance(data.target, str | os.PathLike):
        return printable(Path(data.target).name)
    if data.is_one_table:
        return "unlabelled rows"
    return "new data"


def _model_checksum(predictor: Predictor) -> str:
    """Return a checksum of what a model predicted for its fit's target, and of its threshold.

    Unlike one of the weights, it stays the same when a checkpoint is migrated or saved again.
    """
    reference = predictor.reference
    assert reference is not None and reference.target is not None
    target = reference.target
    class_sizes = target.rows
    prediction_moments = target.value_moments.of_column(-1)  # The prediction is the last column.
    figures = [
        *class_sizes,
        *prediction_moments,
        reference.confidence,
        predictor.decision.threshold or 0,
    ]
    text = " ".join(f"{figure:.5g}" for figure in figures)
    return f"{zlib.crc32(text.encode()):08x}"


def _make_entries(
    batches: list[MonitoredBatch],
    predictor: Predictor,
    by: str | None,
    period: Period | None,
    files: CallFiles,
) -> list[BatchEntry]:
    has_dates = any(batch.days for batch in batches)
    names = [batch.name for batch in batches]
    is_in_time = by is None or has_dates or timeline.are_names_in_time(by, names)

    entries = []
    for batch in batches:
        origin = Origin(
            data=dict(files.data),
            by=by,
            period=period,
            value=batch.name,
            days=batch.days,
            is_in_time=is_in_time,
        )
        entries.append(make_entry(batch, predictor, origin))
    return entries


def _judge(batches: list[BatchEntry], files: CallFiles, folder: Path | None) -> Status:
    """Bring the batches' findings up to date in place, and return the status.

    A history may hold both months and regions. Only the kind that this call added is judged.
    """
    is_in_time = all(timeline.is_in_time(batch) for batch in batches if batch["new"])
    series = [batch for batch in batches if timeline.is_in_time(batch) == is_in_time]
    judge_history(series, is_in_time)

    run = present_batches(series, is_in_time)
    status = make_status(run, is_in_time, make_command(run, files, folder))
    if is_in_time:
        status["cause"] += describe_later_damage(series, present=run[-1])
    return status


def _sum_up(batches: list[BatchEntry]) -> list[str]:
    """Sum all the batches up in sentences."""
    drifted_count = sum(batch["drift"] for batch in batches)
    lines = [f"{drifted_count} of {len(batches)} batch(es) have drifted."]

    # A score that is better than its estimate is not worth a line here.
    contradicted = [
        batch["name"]
        for batch in batches
        if {"estimate_missed", "score_fell"} <= issue_codes(batch)
    ]
    if contradicted:
        lines.append(f"The labels contradict the estimate in {short_list(contradicted)}.")

    corrected = [batch["name"] for batch in batches if batch["new"] and "replaced" in batch]
    if corrected:
        lines.append(f"An earlier version has been replaced for {short_list(corrected)}.")

    if not any(batch["estimate"] for batch in batches):
        reason = "the fit had none, or the inputs are damaged or have moved too far"
        lines.append(messages.describe_missing_estimate(reason))
    return lines
