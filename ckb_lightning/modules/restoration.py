"""Functions that make a module again from its checkpoint.

Three entries of a checkpoint matter here. "state_dict" holds the weights. "hyper_parameters" holds
the arguments of the outermost constructor, which may be a user's subclass's. "ckb" describes the
model as plain data, and is called ``saved`` below. Its "settings" are the arguments of this
package's own constructor, and its "forms" say how a subclass's argument was stored if it was
not plain data: as the text of a "path", "described" by a class's name and arguments, or "withheld".

A *distilled* network is the small one that the recommended method, self-training, leaves in place
of the bottleneck and the head if no backbone learns.
"""

import inspect
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.modules.arguments import rebuild_setting
from ckb_lightning.modules.configuration import LOADING_ATTRIBUTE, ConfiguredModule
from ckb_lightning.modules.descriptions import describe
from ckb_lightning.networks.backbones import rebuild_classifier
from ckb_lightning.prediction.checkpoints import Checkpoint, weight_mismatch_error
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.storage.config_migration import migrate_model_settings
from ckb_lightning.storage.files import StrPath

ModuleT = TypeVar("ModuleT", bound=ConfiguredModule)

#: The ``bottleneck`` of a module that is loaded from a distilled network. The distilled layers
#: replace it before the weights are loaded.
_PLACEHOLDER_BOTTLENECK_WIDTH = 256


def restore_module(
    cls: type[ModuleT], checkpoint: Checkpoint, changes: dict[str, Any], strict: bool | None = True
) -> ModuleT:
    """Construct a module with its saved arguments, and load its weights.

    Args:
        cls: The module's class.
        checkpoint: A checkpoint that has been through ``add_missing_module_settings``.
        changes: Constructor arguments that replace the saved ones.
        strict: Whether the weights must match exactly. With None, the module decides.

    Returns:
        The module, in evaluation mode.

    Raises:
        InputError: If the checkpoint does not suit the class or the changes.
    """
    saved = checkpoint["ckb"]
    cls.check_task(saved)  # It refuses a regression's checkpoint for a classifier, and the reverse.
    if "losses" in changes and "self_training" in _parameter_names(cls):
        # New losses replace the whole way of adapting, so the saved self-training is turned off.
        changes = {"self_training": None} | changes

    arguments = _saved_arguments(cls, checkpoint, changes) | changes
    model = _construct(cls, arguments, saved)
    # These are the hooks that Lightning calls before it loads weights.
    model.configure_model()
    model.on_load_checkpoint(checkpoint)

    weights = checkpoint["state_dict"]
    if "losses" in changes:
        weights = _with_fresh_loss_terms(weights, model)
    if strict is None:
        strict = model.strict_loading
    try:
        model.load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        raise weight_mismatch_error(error) from error  # An InputError that names the mismatch.
    return model.eval()


def add_missing_module_settings(
    checkpoint: Checkpoint, hparams_file: StrPath | None = None
) -> Checkpoint:
    """Give a checkpoint a module's settings if it lacks them, as one from ``Predictor.save`` does.

    Args:
        checkpoint: The checkpoint, which is changed in place and returned.
        hparams_file: A YAML or CSV file of constructor arguments that replace the saved ones.
    """
    saved = checkpoint["ckb"]
    arguments = checkpoint.setdefault("hyper_parameters", {})
    if "settings" not in saved:
        # Such a file has no subclass's arguments and no seed of a run, so the seed is set to 0.
        saved.update(settings=_infer_settings(saved), forms={}, seed=0)

    if hparams_file is not None:
        file_arguments = _read_hparams_file(str(hparams_file))
        # The file may be an older release's, so it is brought up to date in place. A regressor's is
        # not, because the migration renames ``num_outputs``, which a regressor still takes.
        if saved["task"] == CLASSIFICATION.name:
            migrate_model_settings(file_arguments)
        arguments.update(file_arguments)
    return checkpoint


def _construct(cls: type[ModuleT], arguments: dict[str, Any], saved: dict[str, Any]) -> ModuleT:
    """Call the constructor so that it builds the saved network, and downloads nothing.

    A subclass's constructor would not pass ``saved`` on, so it is put on the instance first.
    This package's constructor takes it from there, and fills in the settings that the call lacks.
    """
    other_settings = {
        name: value for name, value in saved["settings"].items() if name not in arguments
    }
    model = cls.__new__(cls)
    vars(model)[LOADING_ATTRIBUTE] = saved | {"settings": other_settings}
    cls.__init__(model, **arguments)
    return model


def _saved_arguments(cls: type, checkpoint: Checkpoint, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the saved arguments that a class takes and the user has not changed, as objects."""
    saved = checkpoint["ckb"]
    stored = _stored_arguments(cls, checkpoint)
    arguments = {}
    for name in _parameter_names(cls) - changes.keys():
        # "forms" lists neither this package's own arguments nor a subclass's plain ones.
        default_form = "described" if name in saved["settings"] else "plain"
        form = saved["forms"].get(name, default_form)
        if form == "withheld":
            raise InputError(
                f"A checkpoint holds plain data only, and so lacks '{name}'. Pass it again: "
                f"load_from_checkpoint(path, {name}=...)."
            )
        if name in stored:
            arguments[name] = _from_stored_form(name, stored[name], form)

    # A user's own classifier need not be passed again if the checkpoint describes it.
    if "backbone" not in changes:
        classifier = rebuild_classifier(saved["backbone"])
        if classifier is not None:
            arguments["backbone"] = classifier
    return arguments


def _stored_arguments(cls: type, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the saved call's arguments, and the saved settings that the class names itself."""
    saved = checkpoint["ckb"]
    named_parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    stored = {name: value for name, value in saved["settings"].items() if name in named_parameters}
    stored.update(checkpoint["hyper_parameters"])
    if saved["backbone"]["name"] == "custom":  # The name cannot rebuild the user's own module.
        stored.pop("backbone", None)
    return stored


def _from_stored_form(name: str, value: Any, form: str) -> object:
    if form == "described":
        return rebuild_setting(name, value)
    if form == "path":
        return Path(value)
    return value


def _parameter_names(cls: type) -> set[str]:
    """Return the names that a constructor takes, with its parents' if it passes on **kwargs."""
    names: set[str] = set()
    for base in cls.__mro__:
        constructor = vars(base).get("__init__")
        if constructor is None:
            continue

        _self, *parameters = inspect.signature(constructor).parameters.values()
        passes_on_keywords = False
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                passes_on_keywords = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                names.add(parameter.name)
        if not passes_on_keywords:
            break
    return names


def _with_fresh_loss_terms(
    weights: dict[str, Tensor], model: ConfiguredModule
) -> dict[str, Tensor]:
    """Return the weights with the model's untrained loss terms in place of the saved terms.

    Some terms have parameters, and the saved ones would not match the terms that the user chose.
    """
    prefix = "objective."
    kept = {name: tensor for name, tensor in weights.items() if not name.startswith(prefix)}
    return kept | model.objective.state_dict(prefix=prefix)


def _infer_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a module that would have the network that a ``Predictor`` saved.

    A ``Predictor`` is a trained network without Lightning, and so knows no training settings.
    """
    parameters = inspect.signature(ConfiguredModule).parameters
    settings = describe({name: parameter.default for name, parameter in parameters.items()})

    network = saved["network"]
    settings["backbone"] = saved["backbone"]["name"]
    settings["freeze_backbone"] = network["frozen"]
    if network["layer_order"] == "distilled":
        settings["losses"] = {}
        settings["self_training"] = describe(SelfTraining())
        settings["bottleneck"] = [_PLACEHOLDER_BOTTLENECK_WIDTH]
        settings["open_set"] = bool(saved["schema"]["unknown"])
    else:
        settings["bottleneck"] = network["widths"]
        settings["layer_order"] = network["layer_order"]
        settings["batch_norm"] = "target" if network["target_statistics"] else "mixed"
        settings["in_features"] = saved["backbone"]["width"]
    return settings


def _read_hparams_file(path: str) -> dict[str, Any]:
    if path.lower().endswith(".csv"):
        return dict(load_hparams_from_tags_csv(path))
    return dict(load_hparams_from_yaml(path))
