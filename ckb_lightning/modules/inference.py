"""Building, saving, loading and running the network, for both tasks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, ClassVar, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn

from ckb_lightning.descriptions import rebuild
from ckb_lightning.errors import InputError, first_line, listing
from ckb_lightning.files import StrPath
from ckb_lightning.inputs.domain import ReadOptions
from ckb_lightning.losses import Context
from ckb_lightning.modules import predictions
from ckb_lightning.modules.batches import by_domain
from ckb_lightning.modules.checkpoints import FORMAT_VERSION, read_checkpoint, saved_part
from ckb_lightning.modules.objective import Objective
from ckb_lightning.networks import Network, Outputs, build_backbone
from ckb_lightning.schema import Schema, Task


class InferenceModule(LightningModule):
    """Builds its network as soon as the sizes are known: from arguments, data or a checkpoint."""

    task: ClassVar[Task]
    network: Network
    objective: Objective
    #: Classes, columns and scaling. It is None until the model has seen data or a checkpoint.
    schema: Schema | None

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self._settings, self.schema = settings, None
        if settings["num_outputs"] is not None:
            self._build(settings["num_outputs"])

    def forward(self, inputs: Tensor) -> Tensor:
        """Logits, or in regression values. Images are floats in [0, 1], and tables are raw."""
        self._check_built()
        return self.network(inputs)

    def predict(self, data: Any, **reading: Any) -> predictions.Predictions:
        """Predict in one call, with the preprocessing that the model was trained with.

        Args:
            data: Any path that ``PairedDataModule`` takes, an image's path or a list of them, a
                dataset, or a tensor or array. Images are (n, channels, height, width) of any
                size, as uint8 or as floats in [0, 1].
            reading: ``image_root``, ``decimal``, ``label_columns`` or ``exclude_columns``.
        """
        if self.schema is None:
            raise InputError("The model is not trained. Fit it, or use load_from_checkpoint.")
        with torch.no_grad(), self.evaluating():
            return predictions.predict(self.predict_step, self.schema, data, ReadOptions(**reading))

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """A dict of ``predictions``, ``embeddings``, and for classes their probabilities."""
        parts = by_domain(batch, "target")
        outputs = self._infer(parts.get("target", next(iter(parts.values())))[0])
        return {**self._decode(outputs.scores), "embeddings": outputs.features}

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        untaught = self.schema is None and getattr(data, "source", None) is not None
        if untaught and isinstance(schema := getattr(data, "schema", None), Schema):
            self._adopt(schema)
        if stage == "fit":
            self._check_built()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ckb"] = {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "outputs": self.network.head.out_features,
            "schema": self.schema and asdict(self.schema),
            "backbone": self.network.backbone.description,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = saved_part(checkpoint)
        if saved["task"] != self.task:
            right = "CKBRegressor" if saved["task"] == "regression" else "CKBClassifier"
            raise InputError(f"The checkpoint is for {saved['task']}. Load it with {right}.")
        if not hasattr(self, "network"):
            self._build(saved["outputs"], saved=saved["backbone"])
        if saved["schema"] is None:
            return
        schema = Schema(**saved["schema"])
        if self.schema is not None and self.schema.outputs != schema.outputs:
            raise InputError(
                f"The checkpoint predicts {listing(schema.outputs)}, but the model has "
                f"{listing(self.schema.outputs)}. Use the source that it was trained on."
            )
        self._adopt(schema)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: StrPath,
        map_location: Any = "cpu",
        strict: bool | None = True,
        weights_only: bool | None = True,
        **settings: Any,
    ) -> Self:
        """The model, in evaluation mode. Nothing is downloaded, unpickled or imported.

        Args:
            checkpoint_path: A local file.
            map_location: The device to put the model on.
            strict: Whether the weights must match the model exactly.
            weights_only: Accepted as in Lightning. Loading is always weights-only.
            settings: Constructor arguments to change. A custom ``backbone`` must be passed again.
        """
        model = cls.from_saved(read_checkpoint(checkpoint_path), strict is not False, **settings)
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model

    @classmethod
    def from_saved(cls, checkpoint: dict[str, Any], strict: bool = True, **changes: Any) -> Self:
        """``load_from_checkpoint`` for a checkpoint that has already been read."""
        saved, stored = saved_part(checkpoint), checkpoint["hyper_parameters"]
        changes = {"num_outputs" if k == "num_classes" else k: v for k, v in changes.items()}
        settings = rebuild({k: v for k, v in stored.items() if k not in changes}) | changes
        if stored["backbone"] == "custom" and not isinstance(settings["backbone"], nn.Module):
            raise InputError(
                "This checkpoint has a custom backbone, whose code it does not hold. Pass it "
                "again: load_from_checkpoint(path, backbone=YourBackbone())."
            )
        for name, value in (("num_outputs", saved["outputs"]), ("backbone", stored["backbone"])):
            if value != "custom" and (changes.get(name, value) or "none") != value:
                raise InputError(f"The checkpoint's {name} is {value}, and it cannot be changed.")
        settings.pop("num_outputs", None)  # Without it, the constructor downloads nothing.
        model = cls(**settings)
        model.on_load_checkpoint(checkpoint)
        weights = checkpoint["state_dict"]
        if "losses" in changes:  # Other terms start afresh.
            weights = {k: v for k, v in weights.items() if not k.startswith("objective.")}
            weights |= model.objective.state_dict(prefix="objective.")
        try:
            model.load_state_dict(weights, strict=strict)
        except RuntimeError as error:
            detail = first_line(RuntimeError(str(error).partition("\n")[2]))
            raise InputError(
                f"The checkpoint's weights do not fit the model ({detail}). Do not change "
                "settings that shape the network."
            ) from error
        return model.eval()

    def _build(
        self, outputs: int, schema: Schema | None = None, saved: dict[str, Any] | None = None
    ) -> None:
        settings = self._settings
        size = schema.shape[1:] if schema is not None and len(schema.shape) == 3 else None
        backbone = build_backbone(
            settings["backbone"], pretrained=settings["pretrained"], size=size, saved=saved
        )
        facts = backbone.description
        facts["width"] = facts["width"] or settings["in_features"]
        widths, order = settings["bottleneck"], settings["layer_order"]
        apart = settings["batch_norm"] == "target" and bool(settings["losses"])
        self.network = Network(backbone, widths, outputs, order, settings["freeze_backbone"], apart)
        context = Context(
            width=widths[-1],
            outputs=outputs,
            classification=self.task == "classification",
            epsilon=settings["epsilon"],
            feature_kernel=settings["feature_kernel"],
            label_kernel=settings["label_kernel"],
        )
        self.objective = Objective(
            settings["losses"], context, settings["alignment_weight"], settings["warmup"]
        )

    def _adopt(self, schema: Schema) -> None:
        """Fit the network to the data that ``schema`` describes."""
        name = self.hparams["backbone"]
        if len(schema.shape) == 1 and name not in ("none", "custom"):
            raise InputError(
                f"The data are vectors, but the backbone '{name}' takes images. Pass "
                "backbone=None, or --config features."
            )
        if not hasattr(self, "network"):
            self._build(len(schema.outputs), schema)
        count = self.network.head.out_features
        indices = [str(index) for index in range(count)]
        if self.task == "classification" and schema.outputs == indices[: len(schema.outputs)]:
            schema.outputs = indices  # The source may lack the highest class indices.
        if count != len(schema.outputs):
            raise InputError(
                f"The model has {count} outputs, but the source has {len(schema.outputs)}: "
                f"{listing(schema.outputs)}. Leave the number out, and it comes from the data."
            )
        self.network.adopt(schema)
        self.schema = schema

    def _adopt_tensors(self, inputs: Tensor) -> None:
        """With the user's own loaders, the first batch shows what the inputs are like."""
        names = [str(number) for number in range(self.network.head.out_features)]
        self._adopt(Schema(self.task, "tensors", list(inputs.shape[1:]), names))

    def _check_built(self) -> None:
        if not hasattr(self, "network"):
            argument = "num_classes" if self.task == "classification" else "num_outputs"
            raise InputError(f"Pass {argument} to the model, or fit it on a PairedDataModule.")

    def _infer(self, inputs: Tensor) -> Outputs:
        """The network's outputs in float32 or more, for a batch that may be empty."""
        self._check_built()
        head = self.network.head
        if not len(inputs):
            sizes = (0, head.in_features, head.out_features)
            return Outputs(*(torch.empty(0, size, device=self.device) for size in sizes))
        dtype = head.weight.dtype if inputs.is_floating_point() else None
        outputs = self.network.stages(inputs.to(self.device, dtype))
        return Outputs(*(x if x.dtype == torch.float64 else x.float() for x in outputs))

    def _decode(self, scores: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode for the length of a ``with`` block."""
        modes = [(module, module.training) for module in self.network.modules()]
        self.network.eval()
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training
