"""Deciding which variants a benchmark runs, and the key by which it knows their results.

A *variant* is one row of the table: a method, with any flags of its own and one value of each
varied setting. Its *key* is a digest of every setting that the user's flags and configs give it,
and of the code of the user's own classes. A result counts for a variant only if it has that key, so
an edited method runs again.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.data.cache import digest
from ckb_lightning.runs import models
from ckb_lightning.runs.benchmark_settings import checked_settings, shared_settings
from ckb_lightning.runs.config_files import CONFIG_FLAGS, config_indices
from ckb_lightning.runs.implied_configs import names_method
from ckb_lightning.runs.setting_effects import has_effect
from ckb_lightning.runs.setting_keys import keys_of_flags
from ckb_lightning.runs.settings import resolve_run_settings
from ckb_lightning.runs.user_classes import class_paths_in, own_code_of
from ckb_lightning.runs.variants import Variant, labels_of

#: The benchmark sets these for each fit, so the user may not.
_RESERVED_SETTINGS = {"ckpt_path", "seed_everything", "trainer.default_root_dir"}
#: A task sets these, so a variant may not.
_TASK_SETTINGS = {"data.source", "data.target", "data.benchmark", "data.root"}
#: The number of a digest's hexadecimal digits that a key keeps.
KEY_LENGTH = 12


@dataclass(frozen=True)
class CommandLine:
    """A benchmark's command line, from which each fit's is made.

    Attributes:
        args: The words after ``ckb benchmark``.
        former_defaults: Defaults of an older release, which the output folder's first fits had.
    """

    args: Sequence[str]
    former_defaults: Mapping[str, str]

    def for_variant(self, variant: Variant) -> list[str]:
        """Return the arguments of a variant's fits, in which later ones override earlier ones.

        The method's config goes after the user's configs and before the user's flags. The variant's
        own flags come last.
        """
        indices_of_configs = config_indices(self.args)  # Of NAME after -c, and of --config=NAME.
        user_configs = []
        user_flags = []
        for index, arg in enumerate(self.args):
            if index in indices_of_configs:
                user_configs.append(arg.removeprefix("--config="))
            elif arg not in CONFIG_FLAGS:  # The bare -c or --config before a name is dropped.
                user_flags.append(arg)

        args = [f"--{key}={value}" for key, value in self.former_defaults.items()]
        args += [f"--config={name}" for name in [*user_configs, variant.config_file]]
        return [*args, *user_flags, *variant.all_flags]

    def for_task(self, variant: Variant, source: str, target: str) -> list[str]:
        """Return the arguments of a variant's fits on one source and target."""
        # null clears the user's source and target. Otherwise the task's source would be added to
        # the user's, and its target would be refused as a second one.
        cleared = ["--data.source=null", "--data.target=null"]
        task = [f"--data.source={source}", f"--data.target={target}"]
        return [*self.for_variant(variant), *cleared, *task]


@dataclass(frozen=True)
class PlannedVariant:
    """A variant, with the settings that it has now, by dotted keys, and with their key."""

    variant: Variant
    settings: dict[str, Any]
    key: str


def refuse_reserved_flags(args: Sequence[str]) -> None:
    """Refuse the flags that a benchmark sets for each fit."""
    for key in keys_of_flags(args):
        if key in _RESERVED_SETTINGS:
            raise InputError(f"--{key} is set for each run. Use --seeds and --output.")


def plan_variants(
    command_line: CommandLine,
    methods: Sequence[Variant],
    grid: Mapping[str, Sequence[str]],
    first_task: Sequence[str],
) -> list[PlannedVariant]:
    """Return each method at every combination of the varied settings that have an effect on it.

    Args:
        command_line: The benchmark's command line.
        methods: The variants that ``--methods`` names.
        grid: The values of each varied setting, by its key.
        first_task: A source and a target, which show what kind of data the fits have.

    Raises:
        InputError: If a variant's settings are invalid or name no method, or if a varied setting
            has no effect on any method.
    """
    planned = []
    effective_keys = set()
    for method in methods:
        keys = _keys_to_vary(command_line, method, list(grid), first_task)
        effective_keys.update(keys)
        for values in itertools.product(*(grid[key] for key in keys)):
            variant = replace(method, varied=tuple(zip(keys, values, strict=True)))
            planned.append(_plan(command_line, variant))

    for key in grid.keys() - effective_keys:
        raise InputError(
            f"{key} is varied, and has no effect on any of these methods. Check its name, or add a "
            "method that uses it."
        )
    _warn_of_equal_variants(planned)
    return planned


def _keys_to_vary(
    command_line: CommandLine, method: Variant, keys: list[str], first_task: Sequence[str]
) -> list[str]:
    """Return those of the varied settings that a method uses and does not set itself, sorted."""
    if not keys:
        return []
    resolved = resolve_run_settings("benchmark", command_line.for_task(method, *first_task))
    model = models.build_model(resolved, resolved.config.data.task)
    own_keys = keys_of_flags(method.flags)
    return sorted(key for key in keys if key not in own_keys and has_effect(key, model))


def _plan(command_line: CommandLine, variant: Variant) -> PlannedVariant:
    """Check a variant's settings, and find their key."""
    refuse_reserved_flags(variant.all_flags)
    for key in _TASK_SETTINGS.intersection(keys_of_flags(variant.all_flags)):
        raise InputError(f"{key} cannot differ between variants. Name the data with --tasks.")

    given = shared_settings(command_line.for_variant(variant))
    if given.get("ckpt_path"):
        raise InputError("A config sets ckpt_path, which would resume every run. Leave it out.")
    asks_for_recommended = given.get("model.self_training") or given.get("model.open_set")
    if not (names_method(given) or asks_for_recommended):
        raise InputError(
            f"{variant.method} has no model.losses, and so names no method. Add them, or build on "
            f'a method as in --methods "mine=ckb_mmd --config {variant.method}".'
        )

    settings = {key: value for key, value in checked_settings(given).items() if value is not None}
    code = [own_code_of(class_path) for class_path in sorted(set(class_paths_in(settings)))]
    content = json.dumps([settings, "".join(code)], sort_keys=True)
    return PlannedVariant(variant, settings, key=digest(content.encode()).decode()[:KEY_LENGTH])


def _warn_of_equal_variants(planned: Sequence[PlannedVariant]) -> None:
    labels = labels_of(entry.variant for entry in planned)
    for first, second in itertools.combinations(planned, 2):
        if first.key == second.key:
            warn(
                f"'{labels[first.variant]}' and '{labels[second.variant]}' have the same settings. "
                "A flag overrides every method's config, so check for one that hides a change."
            )
