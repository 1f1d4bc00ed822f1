"""The shell command for the step that a monitoring advises, complete enough to be pasted.

It can name only files. A model or data that was given in memory gets no command.
"""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ckb_lightning.evaluation.costs import MIN_SCORED_ROWS
from ckb_lightning.monitoring.entries import BatchEntry, Origin
from ckb_lightning.monitoring.status import step_for
from ckb_lightning.storage.files import unused_path


class CallFiles(NamedTuple):
    """The files and settings of a call of ``ckb monitor``, with absolute paths.

    Attributes:
        checkpoint: The model's file, or None if the model was given in memory.
        source: The path or the paths of the fit's source, or None.
        data: The settings that name the new data and say how to read it. It is empty if the data
            was given in memory.
        decision: Any ``positive_class`` and ``threshold`` that the user asked for.
    """

    checkpoint: str | None = None
    source: str | list[str] | None = None
    data: Mapping[str, object] = {}
    decision: Mapping[str, object] = {}


def make_command(run: list[BatchEntry], files: CallFiles, folder: Path | None) -> str | None:
    """Return the command for the step of a run of batches, whose last is the present, if any.

    Args:
        run: The batches that share the present state.
        files: Those of this call.
        folder: The folder of the history, or None if none is written.
    """
    origin = run[-1].get("origin")
    if files.checkpoint is None or origin is None or not origin["data"]:
        return None

    step = step_for(run[-1])
    if step == "mend":
        return _check_again(origin, files, folder)
    if origin["by"] and origin["data"].get("filter_column", origin["by"]) != origin["by"]:
        return None  # The rows are those of two filters, and a command takes only one.
    if step == "refit":
        return _refit(_rows_of(run), files)
    if step == "label":
        labels = unused_path((folder or Path.cwd()) / "labels.csv")
        rows = _rows_of(run)
        rows.pop("target_labels", None)
        sample = {"random": True, "count": MIN_SCORED_ROWS, "output": str(labels)}
        return _format("suggest", {"ckpt_path": files.checkpoint} | _as_data_flags(rows) | sample)
    return None


def _check_again(origin: Origin, files: CallFiles, folder: Path | None) -> str:
    flags = {"ckpt_path": files.checkpoint, **_as_data_flags(origin["data"]), **files.decision}
    flags |= {"by": origin["by"], "period": origin["period"]}
    if folder is not None:
        flags |= {"output": str(folder), "append": True}
    return _format("monitor", flags)


def _refit(rows: dict[str, object], files: CallFiles) -> str:
    # The target's own path stands for the labels that it holds.
    data = {"source": files.source, **rows}
    data.setdefault("target_labels", rows["target"])
    if "sheet" in data:  # A fit reads two domains, and this sheet is the target's.
        data["target_sheet"] = data.pop("sheet")
    if "image_root" in data:
        data["target_image_root"] = data.pop("image_root")
    return _format("fit", {"init_from": files.checkpoint} | _as_data_flags(data))


def _rows_of(run: list[BatchEntry]) -> dict[str, object]:
    """Return the settings that read the present's rows, and the run's others of this call.

    The file of an earlier call may since have been replaced by another of the same name.
    """
    present = run[-1]
    origin = present["origin"]
    settings = dict(origin["data"])
    if origin["by"] is None:
        return settings

    batches = [present]
    if present["new"]:
        batches = [batch for batch in run if batch["new"] and step_for(batch) == step_for(present)]
    values = [batch["origin"]["value"] for batch in batches if "origin" in batch]
    return settings | {"filter_column": origin["by"], "filter_values": values}


def _as_data_flags(settings: Mapping[str, object]) -> dict[str, object]:
    return {f"data.{name}": value for name, value in settings.items()}


def _format(command: str, flags: Mapping[str, object]) -> str:
    """Return a command line, in which a flag whose value is None is left out."""
    words = ["ckb", command]
    for name, value in flags.items():
        if value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            words += [f"--{name}", text]
    return shlex.join(words)
