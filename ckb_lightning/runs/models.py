"""A run's model: a new one, one that starts from a checkpoint, or a checkpoint's own."""

from typing import Any

from torch import nn

from ckb_lightning.core.tasks import TaskName
from ckb_lightning.modules import MODULES, AdaptationModule, warm_start
from ckb_lightning.modules.descriptions import describe, rebuild
from ckb_lightning.modules.restoration import with_settings
from ckb_lightning.networks.embedding import resolved_precision
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.runs.settings import Resolved, refuse_change


def build_model(resolved: Resolved, task: TaskName | None) -> AdaptationModule:
    """Return the model that a run's settings describe."""
    arguments = resolved.arguments("model")
    given = {name: arguments[name] for name in resolved.given_in("model")}
    if resolved.origin is not None:
        given.pop("num_classes", None)
        kind = MODULES[resolved.origin["ckb"]["task"]]
        return warm_start.from_checkpoint(kind, resolved.origin, given)
    if resolved.checkpoint is not None:
        return _restored(with_settings(resolved.checkpoint), given)
    if arguments["freeze_backbone"]:  # So that config.yaml repeats the run anywhere.
        arguments["embedding_precision"] = resolved_precision(arguments["embedding_precision"])
    return _new(task or "classification", arguments)


def untrained_copy(model: AdaptationModule) -> AdaptationModule:
    """Return a new model with the settings, the seed and the self-training of another."""
    arguments = rebuild(model.plain_settings() | {"self_training": None})
    copy = _new(model.task.name, arguments | {"self_training": model.self_training})
    copy.seed = model.seed
    return copy


def starting_predictor(resolved: Resolved) -> Predictor | None:
    """Return the model of ``init_from`` as it was, to compare the new one with."""
    origin = resolved.origin
    if origin is None or origin["ckb"]["schema"] is None:
        return None
    backbone = resolved.arguments("model")["backbone"]
    return Predictor.from_checkpoint(origin, backbone if isinstance(backbone, nn.Module) else None)


def _new(task: str, arguments: dict[str, Any]) -> AdaptationModule:
    outputs = arguments.pop("num_classes")  # A regressor has another name for it.
    return MODULES[task](outputs, **arguments)


def _restored(checkpoint: Checkpoint, given: dict[str, Any]) -> AdaptationModule:
    """Return a checkpoint's model. It is not changed: what the user gave must agree with it."""
    saved = checkpoint["ckb"]
    stored = saved["settings"] | {"num_classes": saved["network"]["outputs"]}
    stored["self_training"] = describe(rebuild(stored["self_training"]))  # With its defaults.
    objects = {}
    for name, value in sorted(given.items()):
        if value is None and name in ("losses", "num_classes"):
            continue
        if isinstance(value, nn.Module):
            objects[name], value = value, "custom"
        elif value is None and name == "backbone":
            value = "none"
        if stored.get(name) not in (described := describe(value), [described]):
            refuse_change(f"model.{name}", described, stored.get(name))
    return MODULES[saved["task"]].from_checkpoint(checkpoint, objects)
