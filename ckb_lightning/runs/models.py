"""Building a run's LightningModule from its settings.

A model comes about in one of three ways:

- It is new.
- With ``init_from``, it starts a new fit from a checkpoint's weights. Its settings may change.
- With ``ckpt_path``, it is a checkpoint's own model, to resume or to use. Its settings may not.

``resolved.initial_checkpoint`` holds the file of ``init_from``, and ``resolved.checkpoint`` that of
``ckpt_path``.

A checkpoint's entry "ckb" describes its model as plain data. ``describe`` turns a setting into such
data, and ``rebuild`` turns it back.
"""

import inspect
from typing import Any

from torch import nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import CLASSIFICATION, TaskName
from ckb_lightning.modules import MODULES, AdaptationModule, warm_start
from ckb_lightning.modules.arguments import describe_setting, rebuild_setting
from ckb_lightning.modules.descriptions import describe, rebuild
from ckb_lightning.modules.factories import CUSTOM
from ckb_lightning.modules.restoration import add_missing_module_settings
from ckb_lightning.networks.embedding import resolve_precision
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.runs.resolved_settings import ResolvedSettings
from ckb_lightning.runs.setting_errors import changed_setting_error
from ckb_lightning.self_training import SelfTraining


def build_model(resolved: ResolvedSettings, task_name: TaskName | None) -> AdaptationModule:
    """Return the model that a run's settings describe.

    Args:
        resolved: The run's settings.
        task_name: The task of a new model, by default classification. A checkpoint has its own.

    Raises:
        InputError: If a setting conflicts with the checkpoint.
    """
    arguments = resolved.instantiate_arguments("model")
    given = {name: arguments[name] for name in resolved.names_given_in("model")}
    model = _build_model(resolved, task_name, dict(arguments), dict(given))
    if resolved.config.get("adapt", True):
        return model

    changes = _settings_without_adaptation(model)
    return _build_model(resolved, task_name, arguments | changes, given | changes)


def _settings_without_adaptation(model: AdaptationModule) -> dict[str, Any]:
    """Return the arguments that turn a model into the one that does not adapt.

    Above a fixed backbone, that is the recommended method with no weight on its pseudo-labels. A
    network that has to train learns the source alone, with the same augmentation.
    """
    if not model.has_fixed_backbone or type(model) not in MODULES.values():
        changes: dict[str, Any] = {"losses": {}, "self_training": None}
        if model.self_training is not None:  # Without it, the default would be to mirror images.
            changes["flip"] = bool(model.hparams["flip"])
        return changes

    estimator = None
    if model.self_training is not None:
        estimator = model.self_training.estimator
    return {"losses": {}, "self_training": SelfTraining(estimator, weight=0.0)}


def _build_model(
    resolved: ResolvedSettings,
    task_name: TaskName | None,
    arguments: dict[str, Any],
    given: dict[str, Any],
) -> AdaptationModule:
    """Build a model from all its ``arguments``, of which the user has set the ``given`` ones."""
    if resolved.initial_checkpoint is not None:
        given.pop("num_classes", None)  # The checkpoint and the data decide the classes.
        model_class = resolved.subclass or MODULES[resolved.initial_checkpoint["ckb"]["task"]]
        return warm_start.from_checkpoint(model_class, resolved.initial_checkpoint, changes=given)

    if resolved.checkpoint is not None:
        # A checkpoint from ``Predictor.save`` has no module's settings to check ``given`` against.
        # This call infers them from its network, and adds them to the checkpoint in place.
        checkpoint = add_missing_module_settings(resolved.checkpoint)
        model_class = resolved.subclass or MODULES[checkpoint["ckb"]["task"]]
        return _restore_model(model_class, checkpoint, given)

    if arguments.get("freeze_backbone") and "embedding_precision" in arguments:
        # "auto" becomes bfloat16 or float32, whichever is faster on this CPU. config.yaml then
        # records the choice, so that it repeats the run anywhere.
        arguments["embedding_precision"] = resolve_precision(arguments["embedding_precision"])
    if resolved.subclass is not None:
        return resolved.subclass(**_preset_arguments(resolved, arguments), **given)
    return _new_model(task_name or CLASSIFICATION.name, arguments)


def check_resumed_class(model: AdaptationModule, checkpoint: Checkpoint) -> None:
    """Refuse to resume a fit with another class than began it, which may train otherwise.

    Only the names are compared, as a class may have moved to another module.
    """
    saved_path = checkpoint["ckb"].get("module_class")  # An earlier release did not store it.
    if saved_path is None:
        return
    module_name, _, class_name = saved_path.partition(":")
    if class_name != type(model).__qualname__:
        raise InputError(
            f"The checkpoint's fit trained a {class_name}, and cannot go on as a "
            f"{type(model).__name__}. Add --model {module_name}.{class_name}, or start a new fit "
            "with --init_from."
        )


def untrained_copy(model: AdaptationModule) -> AdaptationModule:
    """Return a new model with the settings, the seed and the self-training callback of another.

    A fit with no training loop cannot go on halfway, so ``Run`` resumes it by fitting again. For
    vectors or a table it fits this copy, which learns how to encode the columns anew. The trained
    model would keep its old encoding.
    """
    # Describing and rebuilding the settings gives the copy objects of its own, such as loss terms.
    # The callback is left out of that, as both models share the one object.
    described = model.described_settings() | {"self_training": None}
    arguments = {name: rebuild_setting(name, value) for name, value in described.items()}
    arguments["self_training"] = model.self_training
    copy = _new_model(model.task.name, arguments)
    copy.seed = model.seed
    return copy


def initial_predictor(resolved: ResolvedSettings) -> Predictor | None:
    """Return the model of ``init_from`` as it was, for the report to compare the new model with.

    There is none without ``init_from``, or if its model has no schema, having never seen data.
    """
    checkpoint = resolved.initial_checkpoint
    if checkpoint is None or checkpoint["ckb"]["schema"] is None:
        return None
    backbone = resolved.instantiate_arguments("model").get("backbone")
    if isinstance(backbone, nn.Module):  # A checkpoint cannot rebuild the user's own module.
        return Predictor.from_checkpoint(checkpoint, backbone)
    return Predictor.from_checkpoint(checkpoint)


def _preset_arguments(resolved: ResolvedSettings, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return what the implied configs set for a subclass, and the user does not.

    An argument that the subclass declares keeps its own default. Nor is any other default passed,
    as the subclass may have its own way to fill that in.
    """
    assert resolved.subclass is not None
    declared: set[str] = set()
    for cls in resolved.subclass.__mro__:
        if "__init__" in vars(cls) and not cls.__module__.startswith("ckb_lightning."):
            declared |= inspect.signature(vars(cls)["__init__"]).parameters.keys()

    defaults = resolved.parser.get_defaults().model
    candidates = arguments.keys() - declared - resolved.names_given_in("model")
    return {name: arguments[name] for name in candidates if arguments[name] != defaults[name]}


def _new_model(task_name: TaskName, arguments: dict[str, Any]) -> AdaptationModule:
    # The settings call the number of outputs num_classes, but a regressor's constructor calls it
    # num_outputs. So it is passed by position.
    output_count = arguments.pop("num_classes")
    return MODULES[task_name](output_count, **arguments)


def _restore_model(
    model_class: type[AdaptationModule], checkpoint: Checkpoint, given: dict[str, Any]
) -> AdaptationModule:
    """Return a checkpoint's model, after checking that the ``given`` arguments agree with it.

    Only those that the checkpoint cannot rebuild are passed on, such as the user's own backbone.
    """
    stored_settings = _stored_settings(checkpoint)
    unstored = {}
    for name, value in sorted(given.items()):
        if value is None and name in ("losses", "num_classes"):  # None asks for no change there.
            continue
        if name in checkpoint["ckb"]["forms"]:  # It is a subclass's argument, and no plain data.
            unstored[name] = value
            continue

        description = describe_setting(name, value)
        if description == CUSTOM:
            unstored[name] = value
        stored = stored_settings.get(name)
        # One value also matches a list of that one value, as in bottleneck=256 and [256].
        if stored not in (value, description, [description]):
            raise changed_setting_error(f"model.{name}", description, stored)

    return model_class.from_checkpoint(checkpoint, changes=unstored)


def _stored_settings(checkpoint: Checkpoint) -> dict[str, object]:
    """Return the arguments of a checkpoint's model, in the form that ``describe`` gives."""
    saved = checkpoint["ckb"]
    # "hyper_parameters" has what the outermost constructor was given, which may be a subclass's.
    settings = saved["settings"] | checkpoint["hyper_parameters"]
    settings["num_classes"] = saved["network"]["outputs"]
    # Building the callback and describing it again fills in its defaults, so that it can be
    # compared with the description of a callback that the user gave.
    settings["self_training"] = describe(rebuild(settings["self_training"]))
    return settings
