"""A benchmark's ``settings.json``, which keeps fits with different settings out of one table.

``ckb benchmark`` can be run again on the same output folder, to resume or to add fits. The file
records the settings that all its fits share, and a later command must give the same ones.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.runs.config_files import flatten_groups
from ckb_lightning.runs.parser import BENCHMARK_FLAGS, build_parser, find_model_class, parse
from ckb_lightning.runs.results import read_results
from ckb_lightning.storage.config_migration import (
    BENCHMARK_SETTINGS_VERSION,
    benchmark_defaults,
    benchmark_flags,
)
from ckb_lightning.storage.files import write_json

#: These settings may differ between the fits in one table, and are not recorded.
_UNCHECKED_SETTINGS = {
    "data.source",
    "data.target",
    "data.num_workers",
    "data.download",
    "pictures",
    "trainer.logger",
    "trainer.log_every_n_steps",
    "format_version",
}


def shared_settings(args: Sequence[str], keep_nulls: bool = False) -> dict[str, Any]:
    """Return the settings that a benchmark's command line gives to every fit.

    The keys are dotted, as in ``model.lr``, and the values are fit for JSON. Defaults are left out,
    and so are the benchmark's own flags, such as ``--seeds``. What the user's configs set is kept.
    A setting that is given as null is left out too, unless ``keep_nulls`` is True.
    """
    parser = build_parser("benchmark", find_model_class(args))
    given = parse(parser, args, defaults=False).config
    # The round trip through YAML turns the parser's own objects into plain dicts, lists and text.
    text = parser.dump(given, skip_unset=not keep_nulls, skip_validation=True)
    settings = flatten_groups(yaml.safe_load(text) or {})
    left_out = {*BENCHMARK_FLAGS, "config"}
    return {key: value for key, value in settings.items() if key not in left_out}


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that may change a result, without those such as the logger."""
    return {key: value for key, value in settings.items() if key not in _UNCHECKED_SETTINGS}


def check_and_store_settings(output: Path, shared: Mapping[str, object]) -> dict[str, str]:
    """Check that settings are those of the output folder's earlier fits, and write them there.

    Until a fit has succeeded in the folder, any settings are accepted.

    Args:
        output: The benchmark's folder.
        shared: This command's ``shared_settings``.

    Returns:
        The *former defaults*: settings that the folder's first fits had by default in an older
        release, and that further fits must therefore be given. Usually there are none.

    Raises:
        InputError: If the settings differ, or if the file is from a later release.
    """
    settings = checked_settings(shared)
    path = output / "settings.json"

    former_defaults: dict[str, str] = {}
    has_success = any(result.has_succeeded for result in read_results(output))
    if has_success and path.is_file():
        former_defaults, stored_settings = _read_settings(path)
        # Both sides get the former defaults, so that to give one as a flag is no change.
        changed = _changed_keys(former_defaults | stored_settings, former_defaults | settings)
        if changed:
            raise InputError(
                f"{output} holds runs with other settings ({short_list(changed)}). Restore them to "
                "resume, or choose another --output."
            )

    content = {
        "format_version": BENCHMARK_SETTINGS_VERSION,
        "settings": settings,
        "defaults": former_defaults,
    }
    write_json(path, content)
    return former_defaults


def _read_settings(path: Path) -> tuple[dict[str, str], dict[str, object]]:
    """Return the former defaults and the shared settings in a ``settings.json`` of any release."""
    content = json.loads(path.read_text())
    if content["format_version"] > BENCHMARK_SETTINGS_VERSION:
        raise InputError(f"{path} is from a later release. Upgrade ckb-lightning.")
    former_defaults = benchmark_defaults(content)
    # The stored settings are turned into this release's flags and parsed again. They then have the
    # same form as this command's settings, and the two can be compared.
    stored_args = benchmark_flags(content)
    return former_defaults, shared_settings(stored_args)


def _changed_keys(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """Return the keys of the checked settings that differ. An absent setting counts as None."""
    changed = []
    for key in before | after:
        if key not in _UNCHECKED_SETTINGS and before.get(key) != after.get(key):
            changed.append(key)
    return changed
