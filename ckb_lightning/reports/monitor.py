"""The files of ``ckb monitor``: ``monitor.json``, and the page ``monitor.html``.

New data is split into *batches*, and each is compared with the target that the model was adapted
to. A batch has *drifted* if it clearly differs from that target. Its *estimate* holds the scores
that the model expects there, and its *scores* are measured by any labels. Both are metrics such as
the accuracy. Its *cards* are what the page shows of its most unusual rows, such as a thumbnail or a
text for each. The JSON file has no cards, so batches of earlier calls have none.

This module checks the request, joins the batches to those of earlier calls, sums them up, and
writes both files.
"""

import itertools
import json
import os
from pathlib import Path
from typing import Any, TypedDict, get_args

from ckb_lightning.advice.batch_names import Period, batch_sort_key
from ckb_lightning.advice.next_steps import DAMAGED_COLUMN_ISSUES
from ckb_lightning.core.errors import InputError, recording_warnings
from ckb_lightning.core.phrases import short_list
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.reports.charts import make_charts
from ckb_lightning.reports.monitored_batches import BatchEntry, make_batch_entries
from ckb_lightning.reports.rendering import render_page
from ckb_lightning.reports.summary import IssueEntry
from ckb_lightning.storage.files import StrPath, check_not_input, write_json

#: The version of the format of ``monitor.json``.
MONITOR_VERSION = 1


class MonitorReport(TypedDict):
    """The content of ``monitor.json``.

    Attributes:
        format_version: The version of this format.
        outputs: The names of the model's classes or values.
        verdict: Sentences about all the batches together.
        attention: The name of the batch of the last call that most needs attention.
        issues: The warnings that came from reading the data.
        batches: The batches of the last call, and any that were kept from earlier ones.
    """

    format_version: int
    outputs: list[str]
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
) -> dict[str, Any]:
    """Check new data for drift, and write the result to a folder if one is given.

    Args:
        predictor: A model that was fitted with a target.
        data: The new data, as a target.
        by: The column of a table to split into batches by. With None, all rows are one batch.
        period: The length of a batch, if that column holds dates. By default it is a month.
        output: The folder for ``monitor.json`` and ``monitor.html``.
        append: Whether to keep the batches that the folder holds already.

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

    earlier_batches = []
    if folder is not None:
        earlier_batches = _read_history(folder / "monitor.json", append, data.schema.outputs)

    data_name = _name_of(data)
    warnings: list[str] = []
    with recording_warnings(warnings):  # They are still shown, and are also added to the list.
        new_batches = make_batch_entries(predictor, data, data_name, by, period)
    batches = _join_batches(earlier_batches, new_batches)
    if by:  # The names are values or periods. Otherwise the batches stay in the order of the calls.
        batches.sort(key=lambda batch: batch_sort_key(batch["name"]))

    report = MonitorReport(
        format_version=MONITOR_VERSION,
        outputs=data.schema.outputs,
        verdict=_verdict(batches),
        attention=_most_urgent_batch(batches)["name"],
        issues=[IssueEntry(code="data_warning", message=message) for message in warnings],
        batches=[_without_cards(batch) for batch in batches],
    )
    if folder is not None:
        # This raises if the file to write is the monitored data itself.
        check_not_input(folder / "monitor.json", data.settings["target"])
        write_json(folder / "monitor.json", report)
        _write_page(folder / "monitor.html", predictor, data_name, report, batches)
    return dict(report)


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
    return folder


def _name_of(data: DomainPair) -> str:
    """Return the name of the data's file or folder. An object from Python has none of its own."""
    if isinstance(data.target, str | os.PathLike):
        return Path(data.target).name
    if data.is_one_table:
        return "unlabelled rows"
    return "new data"


def _read_history(path: Path, append: bool, outputs: list[str]) -> list[BatchEntry]:
    """Return the batches to keep from an existing ``monitor.json``.

    Without ``append`` there are none. The file of a single call may then be replaced, but a
    history that still holds an earlier call's batches never is.
    """
    if not path.exists():
        return []

    try:
        stored: MonitorReport = json.loads(path.read_text("utf-8"))
        is_readable = stored["format_version"] <= MONITOR_VERSION
        has_same_outputs = stored["outputs"] == outputs
        # A batch is "new" if the last call added it.
        is_from_one_call = all(batch["new"] for batch in stored["batches"])
    except (ValueError, KeyError, TypeError):
        is_readable = False
    if not is_readable:
        raise InputError(f"{path} is damaged, or is not from this release. Give another --output.")

    if not append:
        if not is_from_one_call:
            raise InputError(
                f"{path} holds several calls' batches. Add --append, or give another --output."
            )
        return []

    if not has_same_outputs:
        raise InputError(
            f"{path} is for a model that predicts something else. Give another --output."
        )
    return stored["batches"]


def _join_batches(earlier: list[BatchEntry], new: list[BatchEntry]) -> list[BatchEntry]:
    """Add this call's batches to the earlier ones, each under a name of its own."""
    batches: dict[str, BatchEntry] = {}
    for batch in earlier:
        batches[batch["name"]] = batch | {"new": False}
    for batch in new:
        name = _name_in_history(batch, batches)
        batches[name] = batch | {"name": name, "new": True}
    return list(batches.values())


def _name_in_history(batch: BatchEntry, history: dict[str, BatchEntry]) -> str:
    """Return the name to store a batch under.

    The same rows under the same name replace their earlier entry. Other rows under a name that is
    taken get a number, as in "march.csv (2)".
    """
    name = batch["name"]
    numbers = itertools.count(2)
    while name in history and not _has_same_rows(history[name], batch):
        name = f"{batch['name']} ({next(numbers)})"
    return name


def _has_same_rows(first: BatchEntry, second: BatchEntry) -> bool:
    """Return whether two batches seem to have the same rows, as far as their results can tell.

    "rows" is a count, and "predicted" has each class's share of the predictions or each mean value.
    """
    return (
        first["rows"] == second["rows"]
        and first["predicted"] == second["predicted"]
        and first["estimate"] == second["estimate"]
    )


def _verdict(batches: list[BatchEntry]) -> list[str]:
    """Sum all the batches up in sentences."""
    drifted_count = sum(batch["drift"] for batch in batches)
    lines = [f"{drifted_count} of {len(batches)} batch(es) have drifted."]

    # The issue "estimate_missed" says that the scores by labels contradict the estimate.
    contradicted = [batch["name"] for batch in batches if "estimate_missed" in _issue_codes(batch)]
    if contradicted:
        lines.append(f"The labels contradict the estimate in {short_list(contradicted)}.")

    if not any(batch["estimate"] for batch in batches):
        # The diagnosis withholds a regression's estimated error if columns look damaged.
        reason = "the fit had none, or the columns look damaged"
        lines.append(messages.describe_missing_estimate(reason))
    return lines


def _most_urgent_batch(batches: list[BatchEntry]) -> BatchEntry:
    """Return the batch of this call that most needs attention. Of equals, it is the last."""
    new_batches = [batch for batch in batches if batch["new"]]
    return max(reversed(new_batches), key=_urgency)  # ``max`` returns the first of equals.


def _urgency(batch: BatchEntry) -> tuple[bool, bool, bool, float]:
    """Rank a batch by a contradicted estimate, then damaged columns, drift, and a low accuracy."""
    codes = _issue_codes(batch)
    is_estimate_contradicted = "estimate_missed" in codes
    has_damaged_columns = bool(codes & DAMAGED_COLUMN_ISSUES)

    scores = batch["scores"] or batch["estimate"] or {}
    accuracy = scores.get("accuracy", 1)  # A batch that has no accuracy ranks as a perfect one.
    return is_estimate_contradicted, has_damaged_columns, batch["drift"], -accuracy


def _issue_codes(batch: BatchEntry) -> set[str]:
    return {issue["code"] for issue in batch["issues"]}


def _without_cards(batch: BatchEntry) -> BatchEntry:
    """Return a copy of a batch for the JSON file, without any cards."""
    stored = batch.copy()
    stored.pop("cards", None)
    return stored


def _write_page(
    path: Path,
    predictor: Predictor,
    data_name: str,
    report: MonitorReport,
    batches_with_cards: list[BatchEntry],
) -> None:
    # The page follows the predictions of the class to find, or else of the first output.
    charted_output = predictor.classes[predictor.positive_index or 0]
    render_page(
        template_name="monitor.html",
        path=path,
        name=data_name,
        verdict=report["verdict"],
        attention=report["attention"],
        issues=report["issues"],
        batches=batches_with_cards,
        charts=make_charts(batches_with_cards, charted_output, predictor.schema.task),
    )
