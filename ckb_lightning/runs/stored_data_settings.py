"""The data's settings that a checkpoint or a config remembers, as far as they still hold."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckb_lightning.core.errors import InputError
from ckb_lightning.prediction.checkpoints import Checkpoint, data_settings
from ckb_lightning.runs.options import load_config


def remembered_data(
    checkpoint: Checkpoint, given: Mapping[str, Any], resuming: bool = False
) -> dict[str, Any]:
    """Return the checkpoint's settings of the data, without those that the ``given`` outdate.

    Args:
        checkpoint: Of a fit.
        given: The user's own settings of the data.
        resuming: Whether the fit goes on, and so still reads its source.
    """
    check_task(checkpoint, given.get("task"))
    settings = data_settings(checkpoint) | {"download": False}
    target = given.get("target")
    if target is None:
        is_another_target = False
    else:
        is_another_target = os.path.abspath(str(target)) != settings.get("target")
        if settings.get("benchmark") and "benchmark" not in given and not _is_domain_name(target):
            settings |= dict.fromkeys(("benchmark", "root", "source"))

    outdated = []
    if is_another_target:
        outdated += ["target_sheet", "target_image_root"]
    if is_another_target and not resuming:
        outdated.append("sheet")
    if "sheet" in given and not resuming:
        outdated.append("target_sheet")
    return {name: value for name, value in settings.items() if name not in outdated}


def labels_are_for_another_target(files: Sequence[Path], typed: Mapping[str, Any]) -> bool:
    """Return whether configs give ``target_labels`` with a target that a flag has replaced.

    Labels may go by row number, and would then be matched to any other target in silence.

    Args:
        files: The configs, in order.
        typed: The settings of the data that were given beside them.
    """
    if typed.get("target") is None or "target_labels" in typed:
        return False
    stored: dict[str, Any] = {}
    for path in files:
        stored |= load_config(path).get("data") or {}
    if not (stored.get("target") and stored.get("target_labels")):
        return False
    return os.path.abspath(str(typed["target"])) != os.path.abspath(str(stored["target"]))


def check_task(checkpoint: Checkpoint, task: str | None) -> None:
    if task not in (None, stored := checkpoint["ckb"]["task"]):
        raise InputError(
            f"The checkpoint is for {stored}, not {task}. Leave data.task out, and any config that "
            "sets it, such as regression."
        )


def _is_domain_name(target: Any) -> bool:
    """Return whether a target could be the name of a benchmark's domain."""
    is_text = isinstance(target, str)
    return is_text and ":" not in target and not os.path.exists(os.path.expanduser(target))
