"""Making a module again from its checkpoint."""

import inspect
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml

from ckb_lightning.core.errors import InputError
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.modules.descriptions import describe, rebuild
from ckb_lightning.networks.heads import rebuild_layers
from ckb_lightning.prediction.checkpoints import Checkpoint, weights_do_not_fit
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.storage import migrations
from ckb_lightning.storage.files import StrPath

Module = TypeVar("Module", bound=NetworkModule)


def with_settings(checkpoint: Checkpoint, hparams_file: StrPath | None = None) -> Checkpoint:
    """Return a checkpoint with a module's settings, which one from ``Predictor.save`` lacks."""
    saved, arguments = checkpoint["ckb"], checkpoint.setdefault("hyper_parameters", {})
    if "settings" not in saved:
        saved |= {"settings": _settings_that_suit(saved), "forms": {}, "seed": 0}
    if hparams_file is not None:
        is_table = str(hparams_file).lower().endswith(".csv")
        read: Any = load_hparams_from_tags_csv if is_table else load_hparams_from_yaml
        given = dict(read(str(hparams_file)))
        if saved["task"] == "classification":
            migrations.model_settings(given)
        arguments |= given
    return checkpoint


def restore(
    cls: type[Module], checkpoint: Checkpoint, changes: dict[str, Any], strict: bool | None = True
) -> Module:
    """Call ``cls`` with the saved arguments under ``changes``, and load the weights."""
    saved = checkpoint["ckb"]
    cls.check_task(saved)
    if "losses" in changes and "self_training" in _parameters(cls):  # They name a whole method.
        changes = {"self_training": None} | changes
    arguments = _arguments(cls, checkpoint, changes)
    if (layers := saved["backbone"].get("layers")) and "backbone" not in changes:
        arguments["backbone"] = rebuild_layers(layers)
    given = arguments | changes
    other_settings = {name: x for name, x in saved["settings"].items() if name not in given}
    model = cls.__new__(cls)
    vars(model)["_loading"] = saved | {"settings": other_settings}
    cls.__init__(model, **given)
    model.configure_model()
    model.on_load_checkpoint(checkpoint)

    weights = checkpoint["state_dict"]
    if "losses" in changes:  # Other terms start afresh.
        weights = {name: x for name, x in weights.items() if not name.startswith("objective.")}
        weights |= model.objective.state_dict(prefix="objective.")
    try:
        model.load_state_dict(weights, strict=model.strict_loading if strict is None else strict)
    except RuntimeError as error:
        raise weights_do_not_fit(error) from error
    return model.eval()


def _settings_that_suit(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a module that has the network of a predictor's description."""
    parameters = inspect.signature(NetworkModule).parameters
    settings = describe({name: parameter.default for name, parameter in parameters.items()})
    network = saved["network"]
    settings |= {"backbone": saved["backbone"]["name"], "freeze_backbone": network["frozen"]}
    if network["layer_order"] == "distilled":
        method = {"losses": {}, "self_training": describe(SelfTraining())}
        return (
            settings | method | {"bottleneck": [256], "open_set": bool(saved["schema"]["unknown"])}
        )
    settings |= {"bottleneck": network["widths"], "layer_order": network["layer_order"]}
    settings["batch_norm"] = "target" if network["target_statistics"] else "mixed"
    return settings | {"in_features": saved["backbone"]["width"]}


def _arguments(cls: type, checkpoint: Checkpoint, changes: dict[str, Any]) -> dict[str, Any]:
    """Return those of the saved call that ``cls`` takes, and the settings that it names itself."""
    saved = checkpoint["ckb"]
    named = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    stored = {name: value for name, value in saved["settings"].items() if name in named}
    stored |= checkpoint["hyper_parameters"]
    if saved["backbone"]["name"] == "custom":
        stored.pop("backbone", None)
    arguments = {}
    for name in _parameters(cls) - changes.keys():
        form = saved["forms"].get(name, "described" if name in saved["settings"] else "plain")
        if form == "withheld":
            raise InputError(
                f"A checkpoint holds plain data only, and so lacks '{name}'. Pass it again: "
                f"load_from_checkpoint(path, {name}=...)."
            )
        if name not in stored:
            continue
        arguments[name] = stored[name]
        if form == "described":
            arguments[name] = rebuild(stored[name])
        elif form == "path":
            arguments[name] = Path(stored[name])
    return arguments


def _parameters(cls: type) -> set[str]:
    """Return the names of a constructor's, with its parents' if it passes on ``**kwargs``."""
    names: set[str] = set()
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            break
    return names
