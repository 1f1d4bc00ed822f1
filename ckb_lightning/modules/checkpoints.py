"""Reading a checkpoint as plain data, and making its model again."""

import inspect
import io
import os
from pathlib import Path
from typing import IO, Any

import fsspec
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from torch import nn

from ckb_lightning import migrate
from ckb_lightning.descriptions import rebuild
from ckb_lightning.errors import InputError, first_line, listing
from ckb_lightning.files import StrPath, load_tensors
from ckb_lightning.networks.heads import rebuild_layers
from ckb_lightning.schema import Schema


def read_checkpoint(
    source: StrPath | IO[bytes], hparams_file: StrPath | None = None
) -> dict[str, Any]:
    """A checkpoint of this package, from a path, an fsspec URL or an open file."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The file"
    file: Path | IO[bytes] = Path(name).expanduser()
    if not isinstance(source, str | os.PathLike):
        file = io.BytesIO(source.read())
    elif "://" in name:
        try:
            with fsspec.open(name) as remote:
                file = io.BytesIO(remote.read())
        except Exception as error:  # Each file system raises its own kinds.
            raise InputError(f"Cannot read {name} ({first_line(error)}). Check the URL.") from error
    checkpoint = up_to_date(load_tensors(file, name), name)
    if isinstance(hparams_file, bool):
        raise InputError("hparams_file is a path. Pass strict by its name, as strict=False.")
    if hparams_file is not None:
        table = str(hparams_file).lower().endswith(".csv")
        read: Any = load_hparams_from_tags_csv if table else load_hparams_from_yaml
        checkpoint["hyper_parameters"] |= read(str(hparams_file))
    return checkpoint


def up_to_date(checkpoint: Any, name: str = "The file") -> dict[str, Any]:
    """The same dict, in today's format."""
    saved = checkpoint.get("ckb") if isinstance(checkpoint, dict) else None
    if not isinstance(saved, dict) or not isinstance(saved.get("format_version"), int):
        raise InputError(f"{name} is not a ckb_lightning checkpoint. Give the last.ckpt of a fit.")
    if saved["format_version"] > migrate.CHECKPOINT_VERSION:
        raise InputError(
            f"{name} has checkpoint format {saved['format_version']}, and this release reads up "
            f"to {migrate.CHECKPOINT_VERSION}. Upgrade ckb-lightning."
        )
    migrate.checkpoint(checkpoint)
    return checkpoint


def restore(
    cls: Any, checkpoint: dict[str, Any], changes: dict[str, Any], strict: bool | None = True
) -> Any:
    """Call ``cls`` with the saved arguments under ``changes``, and load the weights."""
    saved = checkpoint["ckb"]
    arguments = _arguments(cls, checkpoint, changes)
    if (layers := saved["backbone"].get("layers")) and "backbone" not in changes:
        arguments["backbone"] = rebuild_layers(layers)
    model = cls.__new__(cls)
    unchanged = {n: x for n, x in saved["settings"].items() if n not in {**arguments, **changes}}
    vars(model)["_loading"] = saved | {"settings": unchanged}
    model.__init__(**arguments, **changes)
    model.configure_model()
    model.on_load_checkpoint(checkpoint)
    weights = checkpoint["state_dict"]
    if "losses" in changes:  # Other terms start afresh.
        weights = {k: v for k, v in weights.items() if not k.startswith("objective.")}
        weights |= model.objective.state_dict(prefix="objective.")
    try:
        model.load_state_dict(weights, strict=model.strict_loading if strict is None else strict)
    except RuntimeError as error:
        detail = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise InputError(
            f"The checkpoint's weights do not fit the model ({detail}). Load it with the class "
            "that saved it, with its layers made in __init__ or configure_model, and do not change "
            "settings that shape the network."
        ) from error
    return model.eval()


def check_suits(model: Any, saved: dict[str, Any], schema: Schema | None, backbone: Any) -> None:
    """Refuse a checkpoint of another task, backbone or classes than the model's."""
    if saved["task"] != model.task:
        right = "CKBRegressor" if saved["task"] == "regression" else "CKBClassifier"
        raise InputError(f"The checkpoint is for {saved['task']}. Load it with {right}.")
    if (stored := saved["backbone"]["name"]) == "custom" and not isinstance(backbone, nn.Module):
        raise InputError(
            "This checkpoint has a custom backbone, whose code it does not hold. Pass it again: "
            "load_from_checkpoint(path, backbone=YourBackbone()), or at the command line "
            "--model.backbone your_module.YourBackbone."
        )
    if not hasattr(model, "network"):
        own = saved["outputs"] - (len(schema.foreign) if schema else model.hparams["open_set"])
        for name, value in (("num_outputs", own), ("backbone", stored)):
            if model.hparams[name] not in (None, value):
                raise InputError(f"The checkpoint's {name} is {value}, and it cannot be changed.")
    if schema is not None and model.schema is not None:
        shared = [name for name in schema.outputs if name not in schema.added]
        if model.schema.outputs not in (schema.outputs, shared):
            raise InputError(
                f"The checkpoint predicts {listing(schema.outputs)}, but the model has "
                f"{listing(model.schema.outputs)}. Use the source that it was trained on."
            )


def _arguments(cls: type, checkpoint: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Those of the saved call that ``cls`` takes, and the settings that it names itself."""
    saved, forms = checkpoint["ckb"], checkpoint["ckb"]["forms"]
    named = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    stored = {name: x for name, x in saved["settings"].items() if name in named}
    stored |= checkpoint["hyper_parameters"]
    if saved["backbone"]["name"] == "custom":
        stored.pop("backbone", None)
    arguments = {}
    for name in _parameters(cls) - changes.keys():
        form = forms.get(name, "described" if name in saved["settings"] else "plain")
        if form == "withheld":
            raise InputError(
                f"A checkpoint holds plain data only, and so lacks '{name}'. Pass it again: "
                f"load_from_checkpoint(path, {name}=...)."
            )
        if name in stored:
            arguments[name] = {"described": rebuild, "path": Path}.get(form, lambda x: x)(
                stored[name]
            )
    return arguments


def _parameters(cls: type) -> set[str]:
    """The constructor's, with its parents' if it passes on ``**kwargs``."""
    names: set[str] = set()
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            break
    return names
