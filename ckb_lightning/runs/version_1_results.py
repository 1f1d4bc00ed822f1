"""Matching results of version 1, which have no key of their settings, with today's variants.

Such a benchmark checked the settings that all its fits shared, but not each method's own file. The
``config.yaml`` in a fit's folder shows what that file said at the time.
"""

from collections.abc import Mapping, Sequence

from ckb_lightning.core.errors import InputError
from ckb_lightning.runs.benchmark_plan import for_task
from ckb_lightning.runs.config_files import flatten_groups, load_config
from ckb_lightning.runs.results import Result
from ckb_lightning.runs.resumption import SAVED_TRAINER_SETTINGS
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve_run_settings
from ckb_lightning.runs.variants import PlannedVariant
from ckb_lightning.storage.shipped_configs import is_shipped_config

#: These differ between the fits of one variant, or do not change a result.
_IGNORED_SETTINGS = {
    "data.source",
    "data.target",
    "data.seed",
    "data.num_workers",
    "trainer.devices",
    "trainer.log_every_n_steps",
}


def agreeing_results(planned: PlannedVariant, results: Sequence[Result]) -> list[Result]:
    """Return a variant's successful results of version 1 that had the settings which it has now."""
    own_results = [result for result in results if result.variant == planned.variant]
    candidates = [
        result for result in own_results if result.entries["key"] is None and result.has_succeeded
    ]
    is_shipped = is_shipped_config(planned.variant.config_file)
    if is_shipped or not candidates:  # The user cannot have edited a shipped method.
        return candidates

    task = candidates[0].entries["source"], candidates[0].entries["target"]
    try:
        run = Run(resolve_run_settings("benchmark", for_task(planned.args, task)))
    except InputError:  # The fit could not be repeated, so nothing shows that it would agree.
        return []
    settings = flatten_groups(run.settings)
    return [result for result in candidates if _had_settings(result, settings)]


def _had_settings(result: Result, settings: Mapping[str, object]) -> bool:
    """Return whether a fit's saved config agrees with these settings on all that both have."""
    saved_configs = sorted(result.folder.glob("version_*/config.yaml"))
    if not saved_configs:
        return False

    saved = flatten_groups(load_config(saved_configs[-1]))
    for name in (saved.keys() & settings.keys()) - _IGNORED_SETTINGS:
        group, _, argument = name.partition(".")
        shapes_fit = group in ("model", "data") or argument in SAVED_TRAINER_SETTINGS
        if shapes_fit and saved[name] != settings[name]:
            return False
    return True
