"""Merging the settings of a run, for the command line and for ``from_config`` alike.

Each of these overrides those before it:

1. The defaults.
2. The *implied* configs: those shipped with the package that suit the data, and the default method.
   A run with ``ckpt_path`` has none.
3. What a checkpoint remembers, with ``ckpt_path`` or ``init_from``.
4. The user's configs and flags, from left to right.
5. Values that were passed from Python.

``ckpt_path`` is a checkpoint to resume or to use, and ``init_from`` one whose weights a new fit
starts from. A *key* is a setting's dotted name, such as ``model.lr``.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.randomness import SEED_LIMIT
from ckb_lightning.modules import MODULES, AdaptationModule
from ckb_lightning.prediction.checkpoints import Checkpoint, read_checkpoint
from ckb_lightning.runs.implied_configs import implied_configs
from ckb_lightning.runs.inherited_settings import inherit_for_new_fit, inherit_from_checkpoint
from ckb_lightning.runs.lightning_forms import translate_flags
from ckb_lightning.runs.parser import build_parser, find_model_class, parse
from ckb_lightning.runs.resolved_settings import ResolvedSettings
from ckb_lightning.runs.setting_errors import check_known, missing_checkpoint_error
from ckb_lightning.runs.setting_keys import keys_of_flags, setting_of
from ckb_lightning.runs.stored_data_settings import labels_are_for_another_target

#: A run has this many epochs unless a length is set. It is the number in the CKB paper.
_DEFAULT_MAX_EPOCHS = 150
#: The Trainer's two limits on the length of a run, each with the value that leaves it unset.
_UNSET_LENGTHS = {"max_epochs": None, "max_steps": -1}


def resolve_run_settings(
    command: str, args: Sequence[str], python_values: Mapping[str, object] | None = None
) -> ResolvedSettings:
    """Return the merged settings of ``ckb COMMAND ARGS``.

    Args:
        command: ``"fit"``, ``"benchmark"``, or ``"validate"``, which needs a checkpoint.
        args: The flags and configs, as on the command line.
        python_values: Further settings by key, which may be objects. They override all others.

    Raises:
        InputError: If a setting is unknown or invalid, or conflicts with the checkpoint.
    """
    args = translate_flags(args)
    model_class = find_model_class(args)
    parser = build_parser(command, model_class)
    python_values = _complete_python_values(python_values or {})
    check_known(python_values, list(parser.get_defaults().keys()))
    is_fit = command in ("fit", "benchmark")

    # A first parse, with no defaults, shows what the user gave. --print_config would print and
    # exit, so it waits for the second.
    user_args = [arg for arg in args if not arg.startswith("--print_config")]
    user_parsed = parse(parser, user_args, defaults=False)
    # A deeper key, such as model.losses.ckb.init_args.weight, is cut to its first two parts. For
    # such a nested setting, ``given`` shows that it was given, but holds only one of its values.
    given = {setting_of(key): value for key, value in user_parsed.config.items()}
    given |= python_values

    # A run's config.yaml has a null ckpt_path, which must not undo an earlier flag.
    checkpoint_path = given.get("ckpt_path") or _checkpoint_flag(args)
    checkpoint = None
    initial_checkpoint = None
    implied_args = []
    if checkpoint_path:
        checkpoint = read_checkpoint(checkpoint_path)
        # The config of a run that began with init_from still names it, and may be used to resume.
        if given.get("init_from") and not user_parsed.config_files:
            raise InputError(
                "--ckpt_path resumes a run, and --init_from starts a new one. Give one."
            )
    elif is_fit:
        initial_checkpoint = _read_initial_checkpoint(given)
        # This looks into the source's file, to see what kind of data it holds.
        implied = implied_configs(given, parser.get_defaults(), user_parsed.config_files)
        implied_args = [f"--config={name}" for name in implied]
    else:
        raise missing_checkpoint_error(command)

    # The second parse puts the defaults and the implied configs beneath the user's settings.
    parsed = parse(parser, [*implied_args, *args])
    parsed.config.ckpt_path = checkpoint_path
    if not 0 <= parsed.config.seed_everything < SEED_LIMIT:  # True and False pass as 1 and 0.
        raise InputError(
            f"seed_everything must be from 0 to {SEED_LIMIT - 1}. Choose another seed."
        )

    flag_keys = {setting_of(key) for key in keys_of_flags(args)}
    resolved = ResolvedSettings(
        config=parsed.config,
        python_values=python_values,
        given_keys=set(given),
        typed_keys=flag_keys | python_values.keys(),
        config_files=user_parsed.config_files,
        checkpoint=checkpoint,
        initial_checkpoint=initial_checkpoint,
        parser=parser,
        subclass=None if model_class in MODULES.values() else model_class,
    )
    # Each of these steps changes ``resolved`` in place.
    if parsed.config.model_class is not None:
        _take_task_from_class(resolved, model_class)
    _leave_rate_to_own_optimizer(resolved)
    _drop_labels_of_another_target(resolved)
    if initial_checkpoint:
        inherit_for_new_fit(resolved, initial_checkpoint)
    if checkpoint:
        inherit_from_checkpoint(resolved, checkpoint, is_resuming=is_fit)
    _settle_run_length(resolved, parsed.shipped_lengths)
    return resolved


def _complete_python_values(python_values: Mapping[str, object]) -> dict[str, object]:
    """Return a copy in which loss terms turn self-training off, unless that is given too.

    As in a config, ``model.losses`` names a whole method, and does not add to the default one.
    """
    completed = dict(python_values)
    if completed.get("model.losses") is not None:
        completed.setdefault("model.self_training", None)
    return completed


def _checkpoint_flag(args: Sequence[str]) -> str | None:
    """Return the first path in ``--ckpt_path PATH``, or else in ``--ckpt_path=PATH``, or None.

    A flag whose value is null is passed over.
    """
    paths = [value for flag, value in pairwise(args) if flag == "--ckpt_path"]
    for arg in args:
        if arg.startswith("--ckpt_path="):
            paths.append(arg.removeprefix("--ckpt_path="))

    for path in paths:
        if path != "null":
            return path
    return None


def _read_initial_checkpoint(given: Mapping[str, Any]) -> Checkpoint | None:
    """Return the checkpoint that ``init_from`` names, if the user gave one."""
    path = given.get("init_from")
    if path is None:
        return None
    if not path:
        raise InputError("init_from is empty. Give a checkpoint's path, or leave it out.")
    return read_checkpoint(path)


def _take_task_from_class(resolved: ResolvedSettings, model_class: type[AdaptationModule]) -> None:
    """Have the data read for the task of the model's class, and refuse any other."""
    task_name = model_class.task.name
    given_task = resolved.python_values.get("data.task") or resolved.config.data.task
    if given_task not in (None, task_name):
        raise InputError(
            f"{model_class.__name__} is for {task_name}, and data.task is {given_task}. Leave that "
            "out, or name another class."
        )
    resolved.config.data.task = task_name


def _leave_rate_to_own_optimizer(resolved: ResolvedSettings) -> None:
    """Drop an implied preset's learning rate, which suits Adam, if the user names another class."""
    parsed_optimizer = resolved.config.model.get("optimizer")
    optimizer = resolved.python_values.get("model.optimizer", parsed_optimizer)
    is_own = optimizer is not None and not isinstance(optimizer, str)
    if is_own and "model.lr" not in resolved.given_keys and "lr" in resolved.config.model:
        resolved.config.model.lr = resolved.parser.get_default("model.lr")


def _drop_labels_of_another_target(resolved: ResolvedSettings) -> None:
    """Unset a config's ``target_labels`` if the user has replaced that config's target.

    They are true labels for a few target rows, and would be matched to the wrong rows of another.
    Labels that come as a flag or from Python are kept.
    """
    # "Typed" settings came as flags or from Python, and not from a config.
    data = vars(resolved.config.data) | resolved.python_values_in("data")
    typed_data = {}
    for name, value in data.items():
        if f"data.{name}" in resolved.typed_keys:
            typed_data[name] = value
    if not labels_are_for_another_target(resolved.config_files, typed_data):
        return

    # A resumed fit needs no warning: it checks its target, and takes the checkpoint's labels.
    if not resolved.checkpoint:
        warn(
            "The config's target_labels are not used, as they are for another target. If they "
            f"suit this one, add --data.target_labels {data['target_labels']}."
        )
    resolved.config.data.target_labels = None
    resolved.given_keys.discard("data.target_labels")


def _settle_run_length(resolved: ResolvedSettings, shipped_lengths: list[tuple[str, int]]) -> None:
    """Let a shipped config's length give way to one of the other kind, or set the default length.

    A Trainer stops at the first of its limits. So a shipped ``max_steps`` would otherwise cut short
    the user's ``max_epochs``, and the other way round. ``shipped_lengths`` has each limit that a
    shipped config set, such as ``("max_steps", 400)``.
    """
    trainer = resolved.config.trainer
    lengths = {}
    for name in _UNSET_LENGTHS:
        lengths[name] = resolved.python_values.get(f"trainer.{name}", trainer[name])

    for name, shipped_length in shipped_lengths:
        has_both_limits = all(length not in (None, -1) for length in lengths.values())
        # A limit that still has the shipped value is taken to be the config's, and not the user's.
        if has_both_limits and lengths[name] == shipped_length:
            lengths[name] = _UNSET_LENGTHS[name]
            trainer[name] = _UNSET_LENGTHS[name]

    if lengths == _UNSET_LENGTHS and trainer.max_time is None:
        trainer.max_epochs = _DEFAULT_MAX_EPOCHS
