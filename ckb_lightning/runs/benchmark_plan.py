"""Deciding which variants a benchmark runs, and the key by which it knows their results.

A *variant* is one row of the table: a method, with any flags of its own and one value of each
varied setting. Its *key* is a digest of every setting that the user's flags and configs give it,
and of the code of the user's own classes. A result counts for a variant only if it has that key, so
an edited method runs again. A setting goes by its dotted *name*, such as ``model.lr``.
"""

import itertools
import json
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.data.cache import digest
from ckb_lightning.runs import models
from ckb_lightning.runs.benchmark_settings import checked_settings, shared_settings
from ckb_lightning.runs.config_files import CONFIG_FLAGS, config_indices
from ckb_lightning.runs.implied_configs import decides_method
from ckb_lightning.runs.setting_effects import has_effect
from ckb_lightning.runs.setting_keys import keys_of_flags
from ckb_lightning.runs.settings import resolve_run_settings
from ckb_lightning.runs.user_classes import class_paths_in, content_digest, own_files_of
from ckb_lightning.runs.variants import PlannedVariant, Variant, labels_of
from ckb_lightning.storage.shipped_configs import find_config, is_shipped_config

#: The benchmark sets these for each fit, so the user may not.
_RESERVED_SETTINGS = {"ckpt_path", "seed_everything", "trainer.default_root_dir"}
#: A task sets these, so a variant may not.
_TASK_SETTINGS = {"data.source", "data.target", "data.benchmark", "data.root"}
#: The number of a digest's hexadecimal digits that a key keeps.
_KEY_LENGTH = 12


@dataclass(frozen=True)
class Planner:
    """Works out each variant's settings from a benchmark's command line.

    Attributes:
        args: The words after ``ckb benchmark``.
        former_defaults: Defaults of an older release, which the output folder's first fits had.
        copies_folder: A temporary folder. The fits read copies of the user's configs from there, so
            that an edit while the benchmark runs cannot put other settings under a variant's key.
    """

    args: Sequence[str]
    former_defaults: Mapping[str, str]
    copies_folder: Path

    def plan_grid(
        self, methods: Sequence[Variant], grid: Mapping[str, Sequence[str]], task: Sequence[str]
    ) -> list[PlannedVariant]:
        """Return each method at every combination of the varied settings that have an effect on it.

        Args:
            methods: The variants that ``--methods`` names.
            grid: The values of each varied setting, by its name.
            task: A source and a target, which show what kind of data the fits have.

        Raises:
            InputError: If a variant's settings are invalid or name no method, or if a varied
                setting has no effect on any method.
        """
        _refuse_task_settings(grid)
        planned = []
        unused_names = set(grid)
        for method in methods:
            names = self._settings_to_vary(method, grid, task)
            unused_names -= set(names)
            for values in itertools.product(*(grid[name] for name in names)):
                varied = tuple(zip(names, values, strict=True))
                planned.append(self.plan(replace(method, varied=varied)))

        if unused_names:
            raise InputError(
                f"{short_list(sorted(unused_names))} is varied, and has no effect on any of these "
                "methods. Check its name, or add a method that uses it."
            )
        if len(planned) > 1:
            _warn_of_equal_variants(planned, task)
        return planned

    def plan(self, variant: Variant) -> PlannedVariant:
        """Check a variant's settings, and find their key."""
        refuse_reserved_flags(variant.all_flags)
        _refuse_task_settings(keys_of_flags(variant.all_flags))
        args = self._args_of(variant)

        try:
            given = shared_settings(args, keep_nulls=True)  # A null overrides a preset's value.
        except InputError as error:
            raise InputError(f"In '{variant.name or variant.method}': {error}") from error
        if given.get("ckpt_path"):
            raise InputError("A config sets ckpt_path, which would resume every run. Leave it out.")
        asks_for_recommended = given.get("model.self_training") or given.get("model.open_set")
        if not (decides_method(given) or asks_for_recommended):
            raise InputError(
                f"{variant.method} has no model.losses, and so names no method. Add them, or build "
                f'on a method as in --methods "mine=ckb_mmd --config {variant.method}".'
            )

        settings = checked_settings(given)
        code_files = []
        for class_path in sorted(set(class_paths_in(settings))):
            code_files += own_files_of(class_path)
        content = json.dumps([settings, *map(content_digest, code_files)], sort_keys=True)
        key = digest(content.encode()).decode()[:_KEY_LENGTH]

        configs = _own_configs([f"--config={variant.config_file}", *variant.flags]).values()
        files = {str(path.absolute()): content_digest(path) for path in [*code_files, *configs]}
        return PlannedVariant(variant, self._with_copied_configs(args), settings, key, files)

    def _args_of(self, variant: Variant) -> list[str]:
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

        defaults = [f"--{name}={value}" for name, value in self.former_defaults.items()]
        configs = [f"--config={name}" for name in [*user_configs, variant.config_file]]
        return [*defaults, *configs, *user_flags, *variant.all_flags]

    def _with_copied_configs(self, args: Sequence[str]) -> list[str]:
        """Return a command line that names a copy of each config that is the user's own."""
        copied_args = list(args)
        for index, path in _own_configs(args).items():
            copy = shutil.copy(path, self.copies_folder / f"{uuid.uuid4().hex}_{path.name}")
            prefix = "--config=" if args[index].startswith("--config=") else ""
            copied_args[index] = f"{prefix}{copy}"
        return copied_args

    def _settings_to_vary(
        self, method: Variant, grid: Mapping[str, Sequence[str]], task: Sequence[str]
    ) -> list[str]:
        """Return the varied settings that a method uses and does not set itself, sorted."""
        if not grid:
            return []
        unvaried = self.plan(method)
        resolved = resolve_run_settings("benchmark", for_task(unvaried.args, task))
        model = models.build_model(resolved, resolved.config.data.task)

        names = []
        for name in sorted(grid):
            if not has_effect(name, model):
                continue
            # A variant's own flags come last, so no value changes a setting that they give.
            variants = [replace(method, varied=((name, value),)) for value in grid[name]]
            if not method.flags or any(self.plan(other).key != unvaried.key for other in variants):
                names.append(name)
        return names


def for_task(args: Sequence[str], task: Sequence[str]) -> list[str]:
    """Return a variant's command line with a task's source and target."""
    source, target = task
    # null clears the user's source and target. Otherwise the task's source would be added to the
    # user's, and its target would be refused as a second one.
    cleared = ["--data.source=null", "--data.target=null"]
    return [*args, *cleared, f"--data.source={source}", f"--data.target={target}"]


def refuse_reserved_flags(args: Sequence[str]) -> None:
    """Refuse the flags that a benchmark sets for each fit."""
    for name in keys_of_flags(args):
        if name in _RESERVED_SETTINGS:
            raise InputError(f"--{name} is set for each run. Use --seeds and --output.")


def _own_configs(args: Sequence[str]) -> dict[int, Path]:
    """Return the configs that a command line names and that are not shipped, by their index."""
    paths = {}
    for index in config_indices(args):
        path = find_config(args[index].removeprefix("--config="))
        if not is_shipped_config(path):
            paths[index] = path
    return paths


def _refuse_task_settings(names: Iterable[str]) -> None:
    for name in names:
        if name in _TASK_SETTINGS:
            raise InputError(f"{name} cannot differ between variants. Name the data with --tasks.")


def _warn_of_equal_variants(planned: Sequence[PlannedVariant], task: Sequence[str]) -> None:
    """Warn of rows that are the same fit, once the data's preset and the defaults are filled in."""
    labels = labels_of(entry.variant for entry in planned)
    label_of_settings: dict[str, str] = {}
    for entry in planned:
        resolved = resolve_run_settings("benchmark", for_task(entry.args, task))
        settings = json.dumps(resolved.config_as_dict(), sort_keys=True)
        label = labels[entry.variant]
        first_label = label_of_settings.setdefault(settings, label)
        if first_label != label:
            warn(
                f"'{first_label}' and '{label}' have the same settings. A flag overrides every "
                "method's config, and the data's preset may already set what a variant does."
            )
