"""The part of the module that writes and reads checkpoints."""

import copy
import inspect
import json
from dataclasses import asdict
from typing import IO, Any, Self

import torch
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml

from ckb_lightning.errors import InputError, first_line, listing
from ckb_lightning.files import StrPath
from ckb_lightning.modules import checkpoints, starting
from ckb_lightning.modules.building import Building
from ckb_lightning.schema import Schema

_WRAPPED_STATE = "_ckb"


class Saving(Building):
    def save_hyperparameters(self, *args: Any, frame: Any = None, **options: Any) -> None:
        """As in Lightning. A subclass's arguments are saved even if it never calls this."""
        caller: Any = inspect.currentframe()
        super().save_hyperparameters(*args, frame=frame or caller.f_back, **options)
        self._settings.note(self.hparams, options.get("ignore"))
        self._hparams_initial = copy.deepcopy(self.hparams)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._save_into(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restore(checkpoints.saved_part(checkpoint))
        for state in (
            checkpoint.get("optimizer_states", ()) if "settings" not in checkpoint["ckb"] else ()
        ):
            if (head := state["param_groups"][-1]).get("name") == "head":
                # Release 0.1.0 left a subclass's own layers out of the optimiser.
                first = head["params"][0]
                head["params"] = list(range(first, first + len(self._head_parameters())))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: StrPath | IO[bytes],
        map_location: Any = "cpu",
        hparams_file: StrPath | bool | None = None,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **settings: Any,
    ) -> Self:
        """The model, in evaluation mode. No weights are downloaded, and nothing is unpickled.

        Args:
            checkpoint_path: A path, an fsspec URL or an open file.
            map_location: The device to put the model on.
            hparams_file: A YAML or CSV file of arguments, over the saved ones. A bool in this
                place is taken as ``strict``.
            strict: Whether the weights must match the model exactly. By default they must.
            weights_only: Accepted as in Lightning. Loading is always weights-only.
            settings: Constructor arguments to change. A custom ``backbone`` must be passed again.
        """
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        if isinstance(hparams_file, bool):
            strict = hparams_file
        elif hparams_file is not None:
            table = str(hparams_file).lower().endswith(".csv")
            read: Any = load_hparams_from_tags_csv if table else load_hparams_from_yaml
            checkpoint["hyper_parameters"] |= read(str(hparams_file))
        model = cls.from_saved(checkpoint, strict, **settings)
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model

    @classmethod
    def start_from(cls, checkpoint_path: StrPath | IO[bytes], **settings: Any) -> Self:
        """A checkpoint's network, for a new run on a new target, with or without a source.

        Args:
            checkpoint_path: As for ``load_from_checkpoint``.
            settings: Constructor arguments to change. Without ``losses``, the method is
                ``method/recommended``.
        """
        return starting.from_checkpoint(cls, checkpoints.read_checkpoint(checkpoint_path), settings)

    @classmethod
    def from_saved(
        cls, checkpoint: dict[str, Any], strict: bool | None = True, **changes: Any
    ) -> Self:
        """``load_from_checkpoint`` for a checkpoint that has already been read."""
        model = checkpoints.construct(cls, checkpoint, changes)
        model.configure_model()
        model.on_load_checkpoint(checkpoint)
        weights = checkpoint["state_dict"]
        if "losses" in changes:  # Other terms start afresh.
            weights = {k: v for k, v in weights.items() if not k.startswith("objective.")}
            weights |= model.objective.state_dict(prefix="objective.")
        try:
            model.load_state_dict(
                weights, strict=model.strict_loading if strict is None else strict
            )
        except RuntimeError as error:
            detail = first_line(RuntimeError(str(error).partition("\n")[2]))
            raise InputError(
                f"The checkpoint's weights do not fit the model ({detail}). Load it with the "
                "class that saved it, with its layers made in __init__ or configure_model, and do "
                "not change settings that shape the network."
            ) from error
        return model.eval()

    def _description(self) -> dict[str, Any]:
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "task": self.task,
            "outputs": self.network.head.out_features,
            "schema": self.schema and asdict(self.schema),
            "backbone": self.network.backbone.description,
            "seed": self._seed,
            "answered": self._answered,
        }

    def _save_into(self, checkpoint: dict[str, Any]) -> None:
        self._follow_hparams()
        checkpoint["hyper_parameters"], forms = self._settings.for_checkpoint(self.hparams)
        checkpoint["ckb"] = self._description() | {
            "settings": self._settings.plain(),
            "forms": forms,
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        """Build the network that ``_description`` describes, or check that this is it."""
        if saved["task"] != self.task:
            right = "CKBRegressor" if saved["task"] == "regression" else "CKBClassifier"
            raise InputError(f"The checkpoint is for {saved['task']}. Load it with {right}.")
        schema = saved["schema"] and Schema(**saved["schema"])
        if not hasattr(self, "network"):
            mine, backbone = self._settings.plain(), saved["backbone"]["name"]
            if backbone == "custom" != mine["backbone"]:
                raise InputError(
                    "This checkpoint has a custom backbone, whose code it does not hold. Pass it "
                    "again: load_from_checkpoint(path, backbone=YourBackbone())."
                )
            own = saved["outputs"] - (len(schema.foreign) if schema else mine["open_set"])
            for name, value in (("num_outputs", own), ("backbone", backbone)):
                if mine[name] not in (None, value):
                    raise InputError(
                        f"The checkpoint's {name} is {value}, and it cannot be changed."
                    )
            self._build(saved["outputs"], saved=saved["backbone"])
        self._seed, self._answered = saved["seed"], dict(saved.get("answered", {}))
        self._trained, self._knows_unknown = True, bool(schema and schema.unknown)
        if "precision" in self.network.backbone.description:  # The cache must match the weights.
            self.network.backbone.description["precision"] = saved["backbone"].get("precision")
        if schema is not None and schema != self.schema:
            shared = [name for name in schema.outputs if name not in schema.added]
            if self.schema is not None and self.schema.outputs not in (schema.outputs, shared):
                raise InputError(
                    f"The checkpoint predicts {listing(schema.outputs)}, but the model has "
                    f"{listing(self.schema.outputs)}. Use the source that it was trained on."
                )
            self.network.backbone.description["width"] = saved["backbone"]["width"]
            self._adopt(schema)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if (text := state.pop(prefix + _WRAPPED_STATE, None)) is not None:
            self._restore(json.loads(bytes(text.tolist())))
        super()._load_from_state_dict(state, prefix, *rest)


def describe_if_wrapped(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Lightning calls no hook of a wrapped module, so its description goes among its weights."""
    if prefix and hasattr(model, "network"):
        text = bytearray(json.dumps(model._description()).encode())
        state[prefix + _WRAPPED_STATE] = torch.frombuffer(text, dtype=torch.uint8).clone()
