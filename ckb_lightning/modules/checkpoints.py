"""Reading a checkpoint as plain data, and repeating the call that made its model."""

import inspect
import io
import os
import re
from pathlib import Path
from typing import IO, Any

import fsspec

from ckb_lightning.descriptions import rebuild
from ckb_lightning.errors import InputError, first_line
from ckb_lightning.files import StrPath, load_tensors

#: Version 2 only adds entries. Whatever version 1 lacks has a default where it is read.
FORMAT_VERSION = 2
#: The arguments that release 0.1.0 lacked, with the values that describe what it did.
_RELEASED: dict[str, Any] = {
    "class_weights": None,
    "embedding_precision": "float32",
    "open_set": False,
}


def read_checkpoint(source: StrPath | IO[bytes]) -> dict[str, Any]:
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
    checkpoint = load_tensors(file, name)
    saved_part(checkpoint, name)
    return checkpoint


def saved_part(checkpoint: Any, name: str = "The file") -> dict[str, Any]:
    """The format version, the schema and the backbone's description."""
    saved = checkpoint.get("ckb") if isinstance(checkpoint, dict) else None
    if not isinstance(saved, dict) or not isinstance(saved.get("format_version"), int):
        raise InputError(f"{name} is not a ckb_lightning checkpoint. Give the last.ckpt of a fit.")
    if saved["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{name} has checkpoint format {saved['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade ckb-lightning."
        )
    return saved


def saved_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """``AdaptationModule``'s own. Release 0.1.0 kept them among the hyperparameters alone."""
    return _RELEASED | (checkpoint["ckb"].get("settings") or checkpoint["hyper_parameters"])


def construct(cls: Any, checkpoint: dict[str, Any], changes: dict[str, Any]) -> Any:
    """Call ``cls`` with the saved arguments that it takes, under ``changes``."""
    saved, ours = saved_part(checkpoint), saved_settings(checkpoint)
    stored, forms = ours | checkpoint.get("hyper_parameters", {}), saved.get("forms", {})
    if cls.task == "classification":
        stored["num_classes"] = stored.get("num_classes") or ours.get("num_outputs")
    if saved["backbone"]["name"] == "custom":
        stored.pop("backbone", None)
    names = _parameters(cls)
    if (whole := checkpoint.get("hparams_name")) in names and forms.get(whole) == "withheld":
        changes = {whole: checkpoint["hyper_parameters"]} | changes  # save_hyperparameters(config)
    arguments = {}
    for name in names - changes.keys():
        if forms.get(name) == "withheld":
            raise InputError(
                f"A checkpoint holds plain data only, and so lacks '{name}'. Pass it again: "
                f"load_from_checkpoint(path, {name}=...)."
            )
        if name in stored:
            form = forms.get(name, "described" if name in ours else "plain")
            arguments[name] = {"described": rebuild, "path": Path}.get(form, lambda x: x)(
                stored[name]
            )
    while True:
        model = cls.__new__(cls, **arguments, **changes)
        vars(model)["_loading"] = saved  # So that the constructor downloads nothing.
        try:
            model.__init__(**arguments, **changes)
            return model
        except TypeError as error:  # A subclass sets this one itself, beside its **kwargs.
            fixed = re.search(r"multiple values for (?:keyword )?argument '(\w+)'", str(error))
            if not fixed or fixed[1] not in arguments:
                raise
            del arguments[fixed[1]]


def _parameters(cls: type) -> set[str]:
    """The constructor's, with its parents' if it passes on ``**kwargs``."""
    names: set[str] = set()
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            break
    return names
