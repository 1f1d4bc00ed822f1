"""Deciding which stored settings of the data still hold, once the user has given others.

A checkpoint and a run's ``config.yaml`` both remember the fit's files and how to read them. Some of
those settings are true of one target only: ``target_labels`` (true labels for a few of its rows),
``target_sheet`` (its sheet in a workbook), ``target_image_root`` (the folder of its images), and
any filter of its rows. Nothing here imports Lightning.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckb_lightning.core.errors import InputError
from ckb_lightning.prediction.checkpoints import Checkpoint, data_settings
from ckb_lightning.runs.config_files import load_config


def remembered_data_settings(
    checkpoint: Checkpoint, given: Mapping[str, Any], is_resuming: bool = False
) -> dict[str, Any]:
    """Return a checkpoint's settings of the data, except those that ``given`` makes out of date.

    The ``given`` settings themselves are not merged in. ``download`` is always off, so that a
    checkpoint alone never makes a command fetch a data set. ``target_labels`` is returned as it
    was stored: a resumed fit keeps it, and the commands after a fit drop it.

    Args:
        checkpoint: The checkpoint of a fit.
        given: The user's own settings of the data, by names such as ``target``.
        is_resuming: Whether the fit goes on, and so still reads its source.

    Raises:
        InputError: If the user gave another task than the checkpoint's.
    """
    check_task(checkpoint, given.get("task"))
    # The stored paths are absolute, and data that was given in memory is stored as None.
    settings = data_settings(checkpoint) | {"download": False}

    target = given.get("target")
    has_new_target = False
    if target is not None:
        # A fit with no target of its own took it from the source's table.
        fit_target = settings.get("target") or settings.get("source")
        has_new_target = os.path.abspath(str(target)) != fit_target

        # Under a benchmark such as Office-31, the source and the target are names of its domains.
        # A target that is a file, or data from Python, has to be read without the benchmark. The
        # benchmark's folder ``root`` and the source's name then mean nothing, and go too.
        inherits_benchmark = settings.get("benchmark") and "benchmark" not in given
        if inherits_benchmark and not _may_be_domain_name(target):
            settings.update(benchmark=None, root=None, source=None)

    outdated = []
    if has_new_target:
        outdated += ["target_sheet", "target_image_root"]
    # Unless the fit goes on, even its own file is meant whole if the user names it.
    if has_new_target or (target is not None and not is_resuming):
        outdated += ["filter_column", "filter_values"]
    if not is_resuming:
        # Only the target is read, so ``sheet`` is the target's. The stored one does not hold for a
        # new file, and a given one must not be overridden by the stored ``target_sheet``.
        if has_new_target:
            outdated.append("sheet")
        if "sheet" in given:
            outdated.append("target_sheet")
    return {name: value for name, value in settings.items() if name not in outdated}


def labels_are_for_another_target(
    config_files: Sequence[Path], typed_data: Mapping[str, object]
) -> bool:
    """Return whether configs give ``target_labels`` for a target that the user has replaced.

    Labels may go by row number, and would then be matched to any other target without an error.
    In a config whose target is null, they are for the unlabelled rows of the source's table.

    Args:
        config_files: The configs, in order.
        typed_data: The data's settings from flags or from Python, by names such as ``target``.
    """
    if "target_labels" in typed_data:
        return False

    configured: dict[str, object] = {}
    for path in config_files:
        configured |= load_config(path).get("data") or {}
    if not configured.get("target_labels") or "target" not in configured:
        return False

    typed_target = typed_data.get("target")
    configured_target = configured["target"]
    if configured_target is None:
        configured_target = configured.get("source")
        if typed_target is None:
            typed_target = typed_data.get("source")
        # Data from Python is stored as null too, so such a target may be the config's own.
        if not isinstance(typed_target, str | os.PathLike):
            return False

    if typed_target is None or not configured_target:
        return False
    return os.path.abspath(str(typed_target)) != os.path.abspath(str(configured_target))


def is_fit_on_one_table(checkpoint: Checkpoint, source: object = None) -> bool:
    """Return whether a checkpoint's fit took its target from the file of its source.

    Args:
        checkpoint: The checkpoint of a fit.
        source: A source that the user gave, which then has to be that file.
    """
    settings = data_settings(checkpoint)
    fit_source = settings.get("source")
    if settings.get("target") is not None or not isinstance(fit_source, str):
        return False
    return source is None or os.path.abspath(os.path.expanduser(str(source))) == fit_source


def check_task(checkpoint: Checkpoint, task_name: str | None) -> None:
    """Raise an ``InputError`` if the user has named a task, and it is not the checkpoint's."""
    stored_name = checkpoint["ckb"]["task"]
    if task_name is not None and task_name != stored_name:
        raise InputError(
            f"The checkpoint is for {stored_name}, not {task_name}. Leave data.task out, and any "
            "config that sets it, such as regression."
        )


def _may_be_domain_name(target: object) -> bool:
    """Return whether a target could be the name of a benchmark's domain, such as ``"webcam"``."""
    if not isinstance(target, str) or ":" in target:  # A colon marks a name such as demo:mnist.
        return False
    return not os.path.exists(os.path.expanduser(target))
