"""The batches of earlier calls, as ``monitor.json`` keeps them, and how new ones join them.

A new batch whose name is taken is one of three things:

- The *same* rows again, perhaps with labels that came late. The entry with more labels stands.
- A *correction* of the earlier batch, which it replaces.
- Other rows, as when each day's file has the same name. It gets a number, as in "today.csv (2)".

An entry that gives way is kept within the one that stands, unless it has the same rows and no
scores of its own.
"""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from ckb_lightning.core.errors import InputError
from ckb_lightning.monitoring import timeline
from ckb_lightning.monitoring.entries import BatchEntry, days_of
from ckb_lightning.monitoring.status import is_damaged

#: The version of the format of ``monitor.json``. Keys may be added within a version.
MONITOR_VERSION = 1
#: Two runs on the same rows give mean predictions that differ by less than this fraction.
_PREDICTION_TOLERANCE = 1e-5


class History(NamedTuple):
    """The batches that a folder holds, and the number of calls that have added to them."""

    batches: list[BatchEntry]
    calls: int


NO_HISTORY = History([], calls=0)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other calls from changing its history within the block."""
    lock = FileLock(folder / ".monitor.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise InputError(
            f"Cannot write {folder}: {error.strerror}. Choose another place."
        ) from error
    try:
        yield
    finally:
        lock.release()


def read_history(path: Path, append: bool, outputs: list[str], model: str) -> History:
    """Return what to keep of an existing ``monitor.json``.

    Without ``append`` that is nothing. The file of a single call may then be replaced, but one that
    several calls have built up never is.

    Args:
        path: The file, which need not exist.
        append: Whether its batches are to be kept.
        outputs: The names of the model's classes or values.
        model: The model's checksum.

    Raises:
        InputError: If the file is damaged, is for another model, or would lose a history.
    """
    if not path.exists():
        return NO_HISTORY

    try:
        stored = json.loads(path.read_text("utf-8-sig"))
        is_readable = stored["format_version"] <= MONITOR_VERSION
        # A file from release 0.3.0 names neither its model nor its number of calls.
        is_same_model = stored["outputs"] == outputs and stored.get("model", model) == model
        is_readable &= all(
            batch.keys() >= BatchEntry.__required_keys__ for batch in stored["batches"]
        )
        has_earlier_batches = not all(batch["new"] for batch in stored["batches"])
        history = History(stored["batches"], stored.get("calls", 1 + has_earlier_batches))
    except (ValueError, KeyError, TypeError, AttributeError):
        is_readable = False
    if not is_readable:
        raise InputError(f"{path} is damaged, or is not from this release. Give another --output.")

    if not append:
        if history.calls > 1:
            raise InputError(
                f"{path} holds several calls' batches. Add --append, or give another --output."
            )
        return NO_HISTORY

    if not is_same_model:
        raise InputError(
            f"{path} is the history of another model, or of another threshold. Give this one an "
            "--output of its own."
        )
    return history


def join_batches(
    earlier: list[BatchEntry], new: list[BatchEntry]
) -> tuple[list[BatchEntry], list[str]]:
    """Return all the batches, and the name that each new one has among them."""
    batches: dict[str, BatchEntry] = {batch["name"]: batch | {"new": False} for batch in earlier}
    new_names = []
    for batch in new:
        matches = _earlier_versions(batch, batches)
        name = matches[0] if matches else _free_name(batch["name"], batches)
        entry: BatchEntry = batch | {"name": name}
        for match in matches:
            entry = _update(batches[match], entry)
        for match in matches[1:]:
            del batches[match]
        batches[name] = entry
        new_names.append(name)
    return list(batches.values()), new_names


def _free_name(name: str, history: dict[str, BatchEntry]) -> str:
    numbered_names = (f"{name} ({number})" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered_names) if free not in history)


def _earlier_versions(batch: BatchEntry, history: dict[str, BatchEntry]) -> list[str]:
    """Return the names of the entries that a batch repeats or corrects.

    They are several only if a period has come in parts, and now comes whole.
    """
    same_name = re.compile(re.escape(batch["name"]) + r"( \(\d+\))?")
    namesakes = [name for name in history if same_name.fullmatch(name)]
    repeated = [name for name in namesakes if _has_same_rows(history[name], batch)]
    if repeated:
        return repeated[-1:]

    # Once a history spans a year, a month that names no year may be the next year's.
    place = timeline.place_in_year(batch)
    may_recur = place is not None and len(history) >= place[1] - 1
    is_period = batch["origin"]["by"] and batch["origin"]["is_in_time"]
    if is_period and not may_recur and not timeline.is_blank(batch):
        return [name for name in namesakes if _covers_same_period(history[name], batch)]
    return [name for name in namesakes if _is_mended_copy(history[name], batch)][-1:]


def _has_same_rows(old: BatchEntry, new: BatchEntry) -> bool:
    """Return whether two batches seem to have the same rows, as far as their results can tell."""
    old_figures, new_figures = (list(batch["predicted"].values()) for batch in (old, new))
    old_figures.append(old.get("confidence", new["confidence"]))
    new_figures.append(new["confidence"])
    return (
        old["rows"] == new["rows"]
        and np.allclose(old_figures, new_figures, rtol=_PREDICTION_TOLERANCE, atol=0)
        and all(_compare_checksums(old, new).values())
    )


def _covers_same_period(old: BatchEntry, new: BatchEntry) -> bool:
    """Return whether a period's new rows are another version of the old, and no further part.

    They have to be at least half as many, and their dates have to span half of the old ones.
    """
    if new["rows"] < old["rows"] / 2:
        return False
    old_days, new_days = days_of(old), days_of(new)
    if not old_days or not new_days:
        return True
    overlap = min(old_days[1], new_days[1]) - max(old_days[0], new_days[0])
    return overlap >= (old_days[1] - old_days[0]) / 2


def _is_mended_copy(old: BatchEntry, new: BatchEntry) -> bool:
    """Return whether a batch has an earlier one's rows, but for columns that had moved in those."""
    is_unchanged = _compare_checksums(old, new)
    changed_columns = {name for name in is_unchanged if not is_unchanged[name]}
    return (
        old["rows"] == new["rows"]
        and bool(old["columns"])
        and any(is_unchanged.values())
        and changed_columns <= set(old["columns"])
    )


def _compare_checksums(old: BatchEntry, new: BatchEntry) -> dict[str, bool]:
    """Return whether each column is the same, among those that have a checksum in both batches."""
    old_checksums = old.get("checksums", {})
    return {
        name: checksum == old_checksums[name]
        for name, checksum in new.get("checksums", {}).items()
        if name in old_checksums
    }


def _update(old: BatchEntry, new: BatchEntry) -> BatchEntry:
    """Return the entry that stands of two for one batch, with the other kept within it."""
    old, new = old.copy(), new.copy()
    replaced = [*old.pop("replaced", []), *new.pop("replaced", [])]
    has_same_rows = _has_same_rows(old, new)

    standing, other = new, old
    if has_same_rows and old["labelled"] > new["labelled"]:
        standing, other = old, new
    elif old["labelled"] and not new["labelled"] and not is_damaged(old):
        standing = _with_scores_of(old, new)

    says_more = not has_same_rows or other["scores"] not in ({}, standing["scores"])
    other = other | {"new": False}
    if says_more and other not in replaced:
        replaced.append(other)

    standing = standing | {"new": True}
    if replaced:
        standing["replaced"] = replaced
    return standing


def _with_scores_of(old: BatchEntry, new: BatchEntry) -> BatchEntry:
    """Return a correction that has no labels, with the scores of the sound version before it."""
    old_intervals = old.get("intervals", {})
    score_intervals = {name: ends for name, ends in old_intervals.items() if name in old["scores"]}
    contradictions = [issue for issue in old["issues"] if issue["code"] == "estimate_missed"]
    return new | {
        "labelled": old["labelled"],
        "scores": old["scores"],
        "intervals": new["intervals"] | score_intervals,
        "issues": new["issues"] + contradictions,
        "verdict": old["verdict"][:1] + new["verdict"],  # The first line is about the labels.
    }
