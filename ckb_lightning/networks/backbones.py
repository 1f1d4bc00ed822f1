"""Feature extractors: timm, Hugging Face, a few of our own, the user's, or none."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ckb_lightning.core.errors import InputError, first_line, suggestion
from ckb_lightning.core.schema import Schema
from ckb_lightning.networks.heads import Headless, copied, rebuild_layers
from ckb_lightning.networks.hugging_face import IMAGENET, saved_transformer, transformer
from ckb_lightning.networks.norms import has_statistics
from ckb_lightning.networks.signals import RandomKernels

#: The backbone that the shipped configs name for each kind of data.
ENCODERS = {
    "images": "vit_small_patch14_dinov2.lvd142m",
    "texts": "intfloat/e5-small-v2",
    "signals": "rocket",
}
#: These families of timm take a GPU's faster layout. Some others need the usual one.
_CHANNELS_LAST = {
    "ResNet",
    "ResNetV2",
    "RegNet",
    "EfficientNet",
    "MobileNetV3",
    "ConvNeXt",
    "DenseNet",
}


class Backbone(nn.Module):
    """A feature extractor, with the plain data that rebuilds it without a download.

    Attributes:
        description: ``name``; ``width``, or None if unknown; the ``mean`` and ``std`` of the
            pixels that it expects; ``size`` if it takes only one; a Hugging Face ``config``;
            the kind of input that it ``takes``, unless that is images. The ``width`` includes any
            ``columns`` beside a text, and the features of each three of an image's ``bands``.
    """

    def __init__(self, module: nn.Module, description: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.description = module, description

    def forward(self, inputs: Any) -> Tensor:
        if self.description.get("takes") == "texts":
            return self.module(inputs)
        if not isinstance(inputs, Tensor):
            return self._on_several(inputs).flatten(1)
        if bands := self.description.get("bands"):  # It sees three at a time, as it was trained.
            groups = inputs[:, [band % bands for band in range(bands + -bands % 3)]].split(3, 1)
            found = self._on_tensor(torch.cat(groups))
            return found.unflatten(0, (len(groups), -1)).transpose(0, 1).flatten(1)
        return self._on_tensor(inputs)

    def _on_tensor(self, inputs: Tensor) -> Tensor:
        size = self.description.get("size")
        if size and list(inputs.shape[-2:]) != size:
            inputs = interpolate(inputs, size, mode="bilinear")
        grey = inputs.ndim == 4 and inputs.shape[1] == 1
        if grey and self.description["name"] not in ("none", "custom", "lenet"):
            inputs = inputs.expand(-1, 3, -1, -1)
        if (
            inputs.is_cuda
            and inputs.ndim == 4
            and type(self.module).__name__ in _CHANNELS_LAST
            and self.description["name"] != "custom"
        ):
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        try:
            return self.module(inputs.flip(1) if self.description.get("bgr") else inputs).flatten(1)
        except (AssertionError, RuntimeError) as error:
            if self.description["name"] == "custom" or "size" not in first_line(error):
                raise
            raise InputError(
                f"The backbone '{self.description['name']}' cannot take inputs of shape "
                f"{tuple(inputs.shape[1:])} ({first_line(error)}). Try another --data.image_size."
            ) from error

    @property
    def is_normed(self) -> bool:
        """Whether it has batch norm, or another layer with running statistics."""
        return any(map(has_statistics, self.modules()))

    def freeze_early_blocks(self) -> None:
        """Of timm's vision transformer, all but the last third. Others stay as they are."""
        blocks: Any = getattr(self.module, "blocks", None)
        if self.description["name"] != "custom" and hasattr(self.module, "patch_embed") and blocks:
            self.module.requires_grad_(False)
            blocks[-max(len(blocks) // 3, 1) :].requires_grad_(True)

    def check_built_for(self, schema: Schema) -> None:
        facts = self.description
        if facts["name"] in ("none", "custom"):
            return
        banded = schema.kind == "images" and schema.shape[0] not in (1, 3)
        if (banded and "bands" not in facts) or (schema.columns and "columns" not in facts):
            raise InputError(
                "The model was built before it saw the data's bands or columns. Leave the number "
                "of classes or outputs out, so that it is built for them."
            )

    def _on_several(self, inputs: Any) -> Tensor:
        """A list or dict of inputs goes in whole, unless ``forward`` has an argument for each."""
        if self.description["name"] != "custom":
            raise InputError(
                f"Each sample has {len(inputs)} inputs, and the backbone "
                f"'{self.description['name']}' takes one. Join them, or pass your own backbone."
            )
        inner = self.module.model[0] if isinstance(self.module, Headless) else self.module
        names = inspect.signature(inner.forward).parameters.keys()
        if isinstance(inputs, Mapping):
            return self.module(**inputs) if inputs.keys() <= names else self.module(inputs)
        return self.module(*inputs) if len(inputs) <= len(names) else self.module(inputs)


def build_backbone(
    backbone: str | nn.Module | None,
    *,
    pretrained: bool,
    size: Sequence[int] | None = None,
    saved: dict[str, Any] | None = None,
    channels: int | None = None,
    columns: int = 0,
) -> Backbone:
    """From a ``saved`` description, or for images of ``size``, with ``channels`` as signals have.

    Texts may have ``columns`` beside them.
    """
    if isinstance(backbone, nn.Module):
        own = (getattr(layer, "pretrained_cfg", None) for layer in backbone.modules())  # timm's.
        known = next((found for found in own if found and "mean" in found), IMAGENET)
        pixels = {key: list(known[key]) for key in ("mean", "std")}
        if saved and "head" in saved and not isinstance(backbone, Headless):
            backbone = Headless(backbone, saved["head"])
        return Backbone(copied(backbone), saved or {"name": "custom", "width": None, **pixels})
    if backbone is None or backbone == "none":
        return Backbone(_Flatten(), saved or {"name": "none", "width": None})
    if backbone == "rocket":
        if (channels := (saved or {}).get("channels", channels)) is None:
            raise InputError(
                "The backbone 'rocket' takes signals of (rows, channels, time), from a "
                "PairedDataModule. Leave the number of classes out, so that it is built for them."
            )
        kernels = {"name": backbone, "width": RandomKernels.width, "channels": channels}
        return Backbone(RandomKernels(channels), saved or kernels | {"takes": "signals"})
    pretrained = pretrained and saved is None
    module: nn.Module
    facts: dict[str, Any]
    try:
        if backbone == "lenet":
            module, facts = LeNet(), {"width": 500, "mean": [0.5], "std": [0.5], "size": [28, 28]}
        elif backbone == "alexnet":
            module, facts = _alexnet(pretrained), {"width": 4096, **IMAGENET}
        elif saved is not None and "config" in saved:
            module, facts = saved_transformer(saved), saved
        elif saved is not None:
            arguments = saved.get("model_args", {})
            module, facts = _timm(saved["architecture"], False, saved.get("size"), arguments)
        elif (name := _timm_name(backbone)) is not None:
            module, facts = _timm(name, pretrained, size)
        else:
            path = Path(backbone).expanduser()
            place = str(path.parent if path.is_file() else path) if path.exists() else backbone
            module, facts = transformer(place, pretrained)
    except InputError:
        raise
    except Exception as error:  # Hubs and their HTTP clients raise many kinds.
        raise InputError(
            f"The backbone '{backbone}' could not be loaded ({first_line(error)}). Check its name "
            "and the connection, or start from random weights with --model.pretrained false."
        ) from error
    if saved is None and columns:
        facts |= {"columns": columns, "width": facts["width"] + columns}
    if saved is None and size and channels not in (None, 1, 3) and facts["width"]:
        facts |= {"bands": channels, "width": facts["width"] * -(-channels // 3)}
    return Backbone(module, saved or {"name": backbone, **facts})


def restore_backbone(saved: dict[str, Any], own: nn.Module | None) -> Backbone:
    """Rebuild a checkpoint's backbone with no download. A custom one is the user's ``own``."""
    if saved["name"] != "custom":
        if own is not None:
            raise InputError(
                f"The checkpoint's backbone is {saved['name']}, and it cannot be changed."
            )
        return build_backbone(saved["name"], pretrained=False, saved=saved)
    if own is None and saved.get("layers"):
        own = rebuild_layers(saved["layers"])
    if own is None:
        raise missing_backbone()
    return build_backbone(own, pretrained=False, saved=saved)


def missing_backbone() -> InputError:
    return InputError(
        "This checkpoint has a custom backbone, whose code it does not hold. Pass it again as "
        "backbone=YourBackbone() when you load it, or at the command line as "
        "--model.backbone your_module.YourBackbone."
    )


def check_takes(name: Any, takes: str, schema: Schema) -> None:
    """Refuse a named backbone for data of another kind. A dataset's tensors may be anything."""
    kind = "vectors" if len(schema.shape) == 1 and schema.kind != "texts" else schema.kind
    named = isinstance(name, str) and name != "none"
    if named and len(schema.shape) == 3 and schema.shape[0] > 16 >= schema.shape[2]:
        raise InputError(
            f"The images have the shape {schema.shape}. Pass them as uint8, or as floats of "
            "(channels, height, width) that are prepared for the backbone. Save images of over 8 "
            "bits as PNG or TIFF files."
        )
    if (named or kind == "texts") and kind not in (takes, "tensors"):
        best = ENCODERS.get(kind)
        raise InputError(
            f"The data are {kind}, which the backbone '{name}' does not take. Pass "
            f"backbone={best!r}, or --model.backbone {best or 'none'}."
        )


class LeNet(nn.Module):
    """CyCADA's LeNet for 28 x 28 images, which it turns grey. Dropout is 0.2, not 0.5."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 20, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(20, 50, 5),
            nn.Dropout2d(0.2),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(800, 500),
            nn.ReLU(),
            nn.Dropout(0.2),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images.mean(1, keepdim=True))


class _Flatten(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs if inputs.is_floating_point() else inputs.float()


def _alexnet(pretrained: bool) -> nn.Module:
    """Up to fc7."""
    from torchvision.models import alexnet

    model = alexnet(weights="IMAGENET1K_V1" if pretrained else None)
    model.classifier = model.classifier[:-1]
    return model


def _timm_name(name: str) -> str | None:
    """How timm spells a model of its own, wherever that is. A Hugging Face model gives None."""
    path = Path(name).expanduser()
    if path.is_file():
        if (
            path.name not in ("model.safetensors", "pytorch_model.bin")
            or not (path.parent / "config.json").is_file()
        ):
            raise InputError(
                f"{name} does not say which model it is for. Give a folder with config.json and "
                "model.safetensors, as timm's save_for_hf and transformers' save_pretrained write."
            )
        path = path.parent
    if (path / "config.json").is_file():
        described = json.loads((path / "config.json").read_text("utf-8"))
        return f"local-dir:{path}" if "architecture" in described else None
    if "/" in name and not name.startswith(("timm/", "hf-hub:", "local-dir:")):
        return None
    return name.removeprefix("timm/")


def _timm(
    name: str, pretrained: bool, size: Sequence[int] | None, saved: dict[str, Any] | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    """``saved`` holds a checkpoint's arguments for the model. It is never fetched from anywhere."""
    import timm

    origin, _, place = name.partition(":")
    if saved is None and origin == "hf-hub":
        described, _, arguments = timm.models.load_model_config_from_hf(place)
        fixed = described.get("fixed_input_size")
    elif saved is None and origin == "local-dir":
        config = json.loads(Path(place, "config.json").read_text("utf-8"))
        arguments = config.get("model_args", {})
        fixed = config.get("pretrained_cfg", config).get("fixed_input_size")
    elif ":" in name or not timm.is_model(name):
        hint = suggestion(name, [*timm.list_models(), "lenet", "alexnet"])
        raise InputError(
            f"There is no backbone '{name}'{hint}. Use a timm name, a Hugging Face name such as "
            "facebook/dinov2-small, a model's folder, lenet, alexnet, rocket for signals, or none "
            "for vectors."
        )
    else:
        arguments = saved or {}
        fixed = getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
    loading = ("pretrained", "checkpoint", "cache", "num_classes")
    arguments = {key: value for key, value in arguments.items() if not key.startswith(loading)}
    resized: Any = {"img_size": tuple(size)} if size and fixed else {}
    model: Any = timm.create_model(
        name, pretrained=pretrained, num_classes=0, **arguments | resized
    )
    settings = model.pretrained_cfg
    facts = {
        "architecture": settings["architecture"],
        "width": getattr(model, "head_hidden_size", model.num_features),
        "mean": list(settings["mean"]),
        "std": list(settings["std"]),
    }
    if arguments:
        facts["model_args"] = arguments
    if settings.get("fixed_input_size"):
        facts["size"] = list(resized.get("img_size", settings["input_size"][1:]))
    return model, facts
