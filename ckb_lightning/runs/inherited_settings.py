"""The settings that a run takes over from a checkpoint, wherever the user gave none.

This file covers the data, the Trainer, the seed and any *wanted rate*, such as a recall for which a
fit chooses its threshold. The model's own settings are restored with the model. Each function
changes the run's merged settings in place.

A checkpoint keeps the Trainer's settings under ``ckb_trainer``, and the wanted rate under
``ckb_wanted``. Those pass through ``plain_only``, which keeps numbers, text and lists of those.
Anything else could name a class for the parser to import. ``data_settings``, which returns the
data's stored settings, filters them likewise.
"""

from collections.abc import Mapping
from typing import Any

from jsonargparse import Namespace

from ckb_lightning.core.randomness import SEED_LIMIT
from ckb_lightning.prediction.checkpoints import Checkpoint, data_settings, plain_only
from ckb_lightning.runs.decision_request import THRESHOLD_SETTINGS
from ckb_lightning.runs.folders import absolute_unless_url
from ckb_lightning.runs.parser import LENGTH_SETTINGS
from ckb_lightning.runs.resolved_settings import ResolvedSettings
from ckb_lightning.runs.resumption import SAVED_TRAINER_SETTINGS
from ckb_lightning.runs.setting_errors import changed_setting_error
from ckb_lightning.runs.stored_data_settings import check_task, remembered_data_settings

#: A checkpoint from a Trainer of the user's own records no length. A fit that starts from it gets
#: this many steps, as in the shipped configs for fixed vectors.
_FALLBACK_MAX_STEPS = 400
#: The data's settings that belong to one run alone: where its files are, and its seed.
_RUN_SPECIFIC_DATA_SETTINGS = {
    "source",
    "target",
    "target_labels",
    "image_root",
    "target_image_root",
    "sheet",
    "target_sheet",
    "filter_column",
    "filter_values",
    "benchmark",
    "root",
    "download",
    "seed",
}


def inherit_for_new_fit(resolved: ResolvedSettings, initial_checkpoint: Checkpoint) -> None:
    """Take over the settings of ``init_from``, the checkpoint whose weights a new fit starts from.

    The new fit reads its files in the same way and runs as long, but has its own data and seed.

    Raises:
        InputError: If the settings name another task than the checkpoint's.
    """
    config = resolved.config
    check_task(initial_checkpoint, config.data.task)
    config.init_from = absolute_unless_url(config.init_from)

    stored_data = data_settings(initial_checkpoint)
    not_inherited = resolved.names_given_in("data") | _RUN_SPECIFIC_DATA_SETTINGS
    for name, value in stored_data.items():
        if name in vars(config.data) and name not in not_inherited:
            config.data[name] = value

    given_trainer_names = resolved.names_given_in("trainer")
    is_length_given = not given_trainer_names.isdisjoint([*LENGTH_SETTINGS, "max_time"])
    if not is_length_given:
        stored_trainer = initial_checkpoint.get("ckb_trainer", {"max_steps": _FALLBACK_MAX_STEPS})
        for name, value in plain_only(stored_trainer).items():
            if name in LENGTH_SETTINGS:
                config.trainer[name] = value


def inherit_from_checkpoint(
    resolved: ResolvedSettings, checkpoint: Checkpoint, is_resuming: bool
) -> None:
    """Take over the settings of ``ckpt_path``, the checkpoint that a run resumes or uses.

    Args:
        resolved: The run's settings.
        checkpoint: The content of ``ckpt_path``.
        is_resuming: Whether its fit goes on. If not, only the data's settings are taken.

    Raises:
        InputError: If the settings name another task, or for a resumed fit another seed.
    """
    config = resolved.config
    given_data = {name: config.data[name] for name in resolved.names_given_in("data")}
    given_data |= resolved.python_values_in("data")
    # This leaves out the stored settings that no longer hold, such as a replaced target's sheet.
    stored_data = remembered_data_settings(checkpoint, given_data, is_resuming)

    if is_resuming:
        _inherit_seed(resolved, checkpoint, stored_data)
        _inherit_wanted_rate(config, checkpoint)
        _inherit_trainer_settings(resolved, checkpoint)

    # The stored value is taken even where the user gave a null, which counts as not given.
    for name in stored_data.keys() & vars(config.data):
        is_given = f"data.{name}" in resolved.given_keys and config.data[name] is not None
        if not is_given:
            config.data[name] = stored_data[name]


def _inherit_seed(
    resolved: ResolvedSettings, checkpoint: Checkpoint, stored_data: Mapping[str, Any]
) -> None:
    """Give a resumed fit the checkpoint's seed, and refuse another for the run or for its data.

    The data's seed is only checked here. The caller restores it with the data's other settings.
    """
    config = resolved.config
    # The stored seed may be one of torch's 64-bit seeds, but ``seed_everything`` takes 32 bits.
    run_seed = checkpoint["ckb"].get("seed", 0) % SEED_LIMIT
    stored_seeds = {"seed_everything": run_seed, "data.seed": stored_data.get("seed")}
    for key, stored_seed in stored_seeds.items():
        # True and False are no seeds, and isinstance would count them as integers.
        is_seed_given = key in resolved.given_keys and type(config[key]) is int
        if is_seed_given and stored_seed is not None and stored_seed != config[key]:
            raise changed_setting_error(key, config[key], stored_seed)
    config.seed_everything = run_seed


def _inherit_wanted_rate(config: Namespace, checkpoint: Checkpoint) -> None:
    """Restore a setting such as ``wanted_recall``, unless the user has decided the threshold."""
    if all(config[name] is None for name in THRESHOLD_SETTINGS):  # The threshold and wanted rates.
        wanted_rate = plain_only(checkpoint.get("ckb_wanted", {}))
        config.update(Namespace(wanted_rate))


def _inherit_trainer_settings(resolved: ResolvedSettings, checkpoint: Checkpoint) -> None:
    """Restore the Trainer's settings that a checkpoint keeps, unless the user gave them."""
    not_inherited = resolved.names_given_in("trainer")
    if not_inherited.intersection(LENGTH_SETTINGS):
        # A new length replaces the old one, whether that was in steps or in epochs.
        not_inherited.update(LENGTH_SETTINGS)

    stored_trainer = plain_only(checkpoint.get("ckb_trainer", {}))
    for name, value in stored_trainer.items():
        if name in SAVED_TRAINER_SETTINGS and name not in not_inherited:
            resolved.config.trainer[name] = value
