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

from typing import Any

from torch import nn

from ckb_lightning.core.tasks import CLASSIFICATION, TaskName
from ckb_lightning.modules import MODULES, AdaptationModule, warm_start
from ckb_lightning.modules.descriptions import describe, rebuild
from ckb_lightning.modules.restoration import add_missing_module_settings
from ckb_lightning.networks.embedding import resolve_precision
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.runs.resolved_settings import ResolvedSettings
from ckb_lightning.runs.setting_errors import changed_setting_error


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

    if resolved.initial_checkpoint is not None:
        given.pop("num_classes", None)  # The checkpoint and the data decide the classes.
        model_class = MODULES[resolved.initial_checkpoint["ckb"]["task"]]
        return warm_start.from_checkpoint(model_class, resolved.initial_checkpoint, changes=given)

    if resolved.checkpoint is not None:
        # A checkpoint from ``Predictor.save`` has no module's settings to check ``given`` against.
        # This call infers them from its network, and adds them to the checkpoint in place.
        checkpoint = add_missing_module_settings(resolved.checkpoint)
        return _restore_model(checkpoint, given)

    if arguments["freeze_backbone"]:
        # "auto" becomes bfloat16 or float32, whichever is faster on this CPU. config.yaml then
        # records the choice, so that it repeats the run anywhere.
        arguments["embedding_precision"] = resolve_precision(arguments["embedding_precision"])
    return _new_model(task_name or CLASSIFICATION.name, arguments)


def untrained_copy(model: AdaptationModule) -> AdaptationModule:
    """Return a new model with the settings, the seed and the self-training callback of another.

    A fit with no training loop cannot go on halfway, so ``Run`` resumes it by fitting again. For
    vectors or a table it fits this copy, which learns how to encode the columns anew. The trained
    model would keep its old encoding.
    """
    # Describing and rebuilding the settings gives the copy objects of its own, such as loss terms.
    # The callback is left out of that, as both models share the one object.
    arguments = rebuild(model.described_settings() | {"self_training": None})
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
    backbone = resolved.instantiate_arguments("model")["backbone"]
    if isinstance(backbone, nn.Module):  # A checkpoint cannot rebuild the user's own module.
        return Predictor.from_checkpoint(checkpoint, backbone)
    return Predictor.from_checkpoint(checkpoint)


def _new_model(task_name: TaskName, arguments: dict[str, Any]) -> AdaptationModule:
    # The settings call the number of outputs num_classes, but a regressor's constructor calls it
    # num_outputs. So it is passed by position.
    output_count = arguments.pop("num_classes")
    return MODULES[task_name](output_count, **arguments)


def _restore_model(checkpoint: Checkpoint, given: dict[str, Any]) -> AdaptationModule:
    """Return a checkpoint's model, after checking that the ``given`` arguments agree with it.

    Only a module of the user's own is passed on, since the checkpoint cannot rebuild it.
    """
    stored_settings = _stored_settings(checkpoint)
    custom_modules = {}
    for name, value in sorted(given.items()):
        if value is None and name in ("losses", "num_classes"):  # None asks for no change there.
            continue
        if isinstance(value, nn.Module):
            custom_modules[name] = value

        description = _describe_argument(name, value)
        stored = stored_settings.get(name)
        # One value also matches a list of that one value, as in bottleneck=256 and [256].
        if stored not in (description, [description]):
            raise changed_setting_error(f"model.{name}", description, stored)

    model_class = MODULES[checkpoint["ckb"]["task"]]
    return model_class.from_checkpoint(checkpoint, changes=custom_modules)


def _stored_settings(checkpoint: Checkpoint) -> dict[str, object]:
    """Return the arguments of a checkpoint's model, in the form that ``describe`` gives."""
    saved = checkpoint["ckb"]
    settings = saved["settings"] | {"num_classes": saved["network"]["outputs"]}
    # Building the callback and describing it again fills in its defaults, so that it can be
    # compared with the description of a callback that the user gave.
    settings["self_training"] = describe(rebuild(settings["self_training"]))
    return settings


def _describe_argument(name: str, value: object) -> object:
    """Return a model's argument as a checkpoint would store it: as numbers, text, lists, dicts."""
    if isinstance(value, nn.Module):
        return "custom"
    if value is None and name == "backbone":
        return "none"
    return describe(value)
