"""Models for a new run that start from trained weights: a checkpoint's, or a user's classifier's.

A model's "method" is how it adapts: its loss terms and its self-training. These models take the
method of the shipped config ``method/recommended``, unless the user gives ``losses``.

A checkpoint's entry "ckb", called ``saved`` below, describes its model as plain data. With the
setting ``open_set``, a model has a further class, "unknown", for rows that fit no other.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.modules.descriptions import describe, rebuild
from ckb_lightning.modules.restoration import ModuleT, add_missing_module_settings, restore_module
from ckb_lightning.networks.heads import Headless, copy_module, find_head, grow_head
from ckb_lightning.networks.layer_descriptions import describe_layers
from ckb_lightning.networks.library_models import declared_classes, describe_library_model
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.storage.shipped_configs import find_config

#: The optimiser's defaults for a classifier that was trained elsewhere. There is no weight decay,
#: so that the trained head keeps its scale.
_IMPORTED_CLASSIFIER_RATES = {
    "lr": 1e-3,
    "head_lr_scale": 1.0,
    "backbone_lr_scale": 0.1,
    "weight_decay": 0.0,
}
#: The arguments that decide the shape of the weights, which a new run cannot change.
_ARCHITECTURE_ARGUMENTS = ("bottleneck", "layer_order", "in_features")
#: Matches the names of the batch-norm statistics that are kept for each source.
_SOURCE_STATISTICS = re.compile(r"running_\w+_source(_\d+)?$")


def from_checkpoint(cls: type[ModuleT], checkpoint: Checkpoint, changes: dict[str, Any]) -> ModuleT:
    """Return a model with a checkpoint's network and classes, but not its estimated accuracy.

    Args:
        cls: The module's class.
        checkpoint: The contents of a checkpoint file.
        changes: Constructor arguments that replace the saved ones.

    Raises:
        InputError: If a change would alter the shape of the network.
    """
    # A file from ``Predictor.save`` has no module's settings, so they are inferred, in place.
    checkpoint = add_missing_module_settings(checkpoint)
    saved = checkpoint["ckb"]
    changes = _with_method(changes)
    _check_architecture_is_kept(saved["settings"], changes)

    temperature = saved.get("temperature", 1.0)
    starting_point = {
        "ckb": _description_for_new_run(saved, changes),
        "state_dict": _weights_for_new_run(checkpoint["state_dict"], temperature),
        "hyper_parameters": checkpoint["hyper_parameters"],
    }
    model = restore_module(cls, starting_point, changes)

    if model.schema is not None:  # The new run may be the first with the class "unknown".
        schema = model.schema.extended(added=[], unknown=model.hparams["open_set"])
        model.adopt(schema)  # It grows the head if the schema has gained that class.
    model.warm_start = True  # It lets the next fit's source add classes to the trained ones.
    return model


def from_classifier(
    cls: type[ModuleT],
    classifier: nn.Module,
    classes: Sequence[object] | None,
    head_name: str | None,
    changes: dict[str, Any],
) -> ModuleT:
    """Return a model whose backbone and head are copies of a user's trained classifier.

    Args:
        cls: The module's class.
        classifier: Any module whose logits come from an ``nn.Linear``, its head.
        classes: The class names in the order of the logits, or None for those that the classifier
            declares, or else numbers from 0.
        head_name: The name of the head, or None for the last ``nn.Linear``.
        changes: Constructor arguments that replace the defaults.

    Raises:
        InputError: If the head has fewer than two outputs, or not one for each class.
    """
    head_name, head = find_head(classifier, head_name)
    if classes is None:
        classes = declared_classes(classifier, head.out_features)
    class_names = _class_names(classes, head, head_name)

    # Later settings override earlier ones. The recommended ones come first even if the user gives
    # ``losses``, so that those that are no part of the method still apply. ``_with_method`` then
    # turns self-training off, or without ``losses`` repeats the recommended settings.
    settings = _recommended_settings()
    settings.update(_IMPORTED_CLASSIFIER_RATES)
    settings.update(bottleneck=[], in_features=head.in_features)
    settings.update(_with_method(changes))
    # This is a copy that returns what the head would be given.
    backbone = Headless(classifier, head_name, needs_check=True)
    model = cls(len(class_names), backbone, **settings)

    # A checkpoint can rebuild a sequence of torch's own layers from their description. So the head
    # is described as an ordinary nn.Linear, which grow_head returns even if it adds no output.
    plain_head = grow_head(head, head.out_features)
    plain_classifier = copy_module(classifier, replacements={id(head): plain_head})
    layers = describe_layers(plain_classifier)  # It is None if the classifier has other layers.
    model.network.backbone.description.update(head=head_name, classes=class_names, layers=layers)
    # It can also rebuild a model of timm or of transformers.
    if library_model := describe_library_model(plain_classifier):
        model.network.backbone.description["library_model"] = library_model

    # An open-set model has one more output than the classifier, which starts as the others' mean.
    full_head = grow_head(head, model.network.head.out_features)
    model.network.head.load_state_dict(full_head.state_dict())
    model.trained_output_count = len(class_names)  # A count above 0 marks the model as trained.
    model.warm_start = True
    return model.eval()


def _check_architecture_is_kept(saved_settings: dict[str, Any], changes: dict[str, Any]) -> None:
    for name in _ARCHITECTURE_ARGUMENTS:
        if name not in changes:
            continue
        stored = saved_settings[name]
        given = describe(changes[name])  # As plain data, like the stored value.
        if stored not in (given, [given]):  # A bottleneck of one layer may be given as a number.
            raise InputError(f"The checkpoint's {name} is {stored}, and it cannot be changed.")


def _description_for_new_run(saved: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's description without what held only for the earlier target.

    That is the calibration (the temperature and the class offsets), the estimates of its accuracy,
    the reference that later data is compared with, and the positive class's threshold. The new run
    also gets a seed of its own, and any ``embedding_precision`` that the user asks for.
    """
    description: dict[str, Any] = saved | {
        "temperature": 1.0,
        "class_offsets": None,
        "seed": torch.initial_seed(),
        "estimates": {},
        "reference": None,
        "decision": saved.get("decision", {}) | {"threshold": None},
    }
    precision = changes.get("embedding_precision", "auto")
    if precision != "auto":  # With "auto", a frozen backbone keeps the precision that it had.
        description["backbone"] = saved["backbone"] | {"precision": precision}
    return description


def _weights_for_new_run(weights: dict[str, Tensor], temperature: float) -> dict[str, Tensor]:
    """Return the weights without the earlier sources' batch-norm statistics.

    The new run's sources then start from the statistics that the norm layers themselves hold. A new
    run has no softmax temperature yet, so the earlier one is folded into the head.
    """
    kept = {name: tensor for name, tensor in weights.items() if not _SOURCE_STATISTICS.search(name)}
    for name in ("network.head.weight", "network.head.bias"):
        kept[name] = kept[name] / temperature
    return kept


def _class_names(classes: Sequence[object] | None, head: nn.Linear, head_name: str) -> list[str]:
    """Return a different name for each of the head's outputs, which must be two or more."""
    output_count = head.out_features
    if classes is None:
        classes = range(output_count)
    names = [str(name) for name in classes]

    distinct_count = len(set(names))
    has_one_name_each = distinct_count == len(names) == output_count
    if not has_one_name_each or output_count < 2:
        raise InputError(
            f"The head '{head_name}' has {output_count} output(s), and there are "
            f"{distinct_count} different classes. It needs a name for each, and two or more: give "
            "a single logit a row of zeros before it. If that layer is not the head, pass head=."
        )
    return names


def _with_method(changes: dict[str, Any]) -> dict[str, Any]:
    """Complete the user's arguments to a whole method: their ``losses``, or the recommended one."""
    if changes.get("losses") is not None:
        return {"self_training": None} | changes
    other_changes = {name: value for name, value in changes.items() if name != "losses"}
    return _recommended_settings() | other_changes


def _recommended_settings() -> dict[str, Any]:
    """Return the model's arguments in the shipped config ``method/recommended``."""
    config = yaml.safe_load(find_config("method/recommended").read_text())
    return rebuild(config["model"])  # It turns the description of ``SelfTraining`` into an object.
