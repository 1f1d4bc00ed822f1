"""Matching results of version 1, which have no key of their settings, with today's variants.

Such a benchmark checked the settings that all its fits shared, but not each method's own file. The
``config.yaml`` in a fit's folder shows what that file said at the time.
"""

from collections.abc import Mapping, Sequence

from ckb_lightning.runs.benchmark_plan import PlannedVariant
from ckb_lightning.runs.config_files import flatten_groups, load_config
from ckb_lightning.runs.results import Result
from ckb_lightning.storage.shipped_configs import CONFIG_FOLDER


def agreeing_results(planned: PlannedVariant, results: Sequence[Result]) -> list[Result]:
    """Return a variant's successful results of version 1 that had the settings which it has now."""
    candidates = [
        result
        for result in results
        if result.entries["key"] is None
        and result.has_succeeded
        and result.variant == planned.variant
    ]
    method_file = planned.variant.config_file
    if CONFIG_FOLDER in method_file.parents:  # The user cannot have edited a shipped method.
        return candidates

    keys_in_file = flatten_groups(load_config(method_file)).keys()
    settings = {key: value for key, value in planned.settings.items() if key in keys_in_file}
    return [result for result in candidates if _had_settings(result, settings)]


def _had_settings(result: Result, settings: Mapping[str, object]) -> bool:
    """Return whether a fit's saved config has these settings, and no other loss terms."""
    saved_configs = sorted(result.folder.glob("version_*/config.yaml"))
    if not saved_configs:
        return False

    saved = flatten_groups(load_config(saved_configs[-1]))
    terms = settings.get("model.losses")
    if isinstance(terms, dict) and terms.keys() != (saved.get("model.losses") or {}).keys():
        return False
    return _is_contained(settings, saved)


def _is_contained(given: object, saved: object) -> bool:
    """Return whether a saved setting has all that was given. It also has the defaults."""
    if not (isinstance(given, Mapping) and isinstance(saved, Mapping)):
        return saved in (given, [given])  # A bottleneck of one layer may be given as a number.
    return all(_is_contained(value, saved.get(key)) for key, value in given.items())
