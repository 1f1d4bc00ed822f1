"""Feature extractors: timm, Hugging Face, a few of our own, the user's, or none."""

import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ckb_lightning.errors import InputError, first_line, require, suggestion
from ckb_lightning.networks.signals import RandomKernels
from ckb_lightning.networks.texts import TextEncoder, tokenizer_facts
from ckb_lightning.schema import Schema

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


class Backbone(nn.Module):
    """A feature extractor, with the plain data that rebuilds it without a download.

    Attributes:
        description: ``name``; ``width``, or None if unknown; the ``mean`` and ``std`` of the
            pixels that it expects; ``size`` if it takes only one; a Hugging Face ``config``;
            the kind of input that it ``takes``, unless that is images.
    """

    def __init__(self, module: nn.Module, description: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.description = module, description

    def forward(self, inputs: Any) -> Tensor:
        if not isinstance(inputs, Tensor):
            return self._on_several(inputs).flatten(1)
        size = self.description.get("size")
        if size and list(inputs.shape[-2:]) != size:
            inputs = interpolate(inputs, size, mode="bilinear")
        grey = inputs.ndim == 4 and inputs.shape[1] == 1
        if grey and self.description["name"] not in ("none", "custom", "lenet"):
            inputs = inputs.expand(-1, 3, -1, -1)
        try:
            return self.module(inputs).flatten(1)
        except (AssertionError, RuntimeError) as error:
            if self.description["name"] == "custom" or "size" not in first_line(error):
                raise
            raise InputError(
                f"The backbone '{self.description['name']}' cannot take inputs of shape "
                f"{tuple(inputs.shape[1:])} ({first_line(error)}). Try another --data.image_size."
            ) from error

    def _on_several(self, inputs: Any) -> Tensor:
        """A list or dict of inputs goes in whole, unless ``forward`` has an argument for each."""
        if self.description["name"] != "custom":
            raise InputError(
                f"Each sample has {len(inputs)} inputs, and the backbone "
                f"'{self.description['name']}' takes one. Join them, or pass your own backbone."
            )
        names = inspect.signature(self.module.forward).parameters.keys()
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
) -> Backbone:
    """For images of ``size`` or signals of ``channels``, or else from a ``saved`` description."""
    if isinstance(backbone, nn.Module):
        return Backbone(backbone, saved or {"name": "custom", "width": None, **_IMAGENET})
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
    try:
        if backbone == "lenet":
            module, facts = LeNet(), {"width": 500, "mean": [0.5], "std": [0.5], "size": [28, 28]}
        elif backbone == "alexnet":
            module, facts = _alexnet(pretrained), {"width": 4096, **_IMAGENET}
        elif saved is not None and "config" in saved:
            module, facts = _saved_transformer(saved), saved
        elif saved is None and "/" in backbone and not backbone.startswith(("timm/", "hf-hub:")):
            module, facts = _transformer(backbone, pretrained)
        elif saved is not None:
            module, facts = _timm(saved["architecture"], False, saved.get("size"), local=True)
        else:
            module, facts = _timm(backbone.removeprefix("timm/"), pretrained, size)
    except InputError:
        raise
    except Exception as error:  # Hubs and their HTTP clients raise many kinds.
        raise InputError(
            f"The backbone '{backbone}' could not be loaded ({first_line(error)}). Check its name "
            "and the connection, or start from random weights with --model.pretrained false."
        ) from error
    return Backbone(module, saved or {"name": backbone, **facts})


def check_takes(name: Any, takes: str, schema: Schema) -> None:
    """Refuse a named backbone for data of another kind. A dataset's tensors may be anything."""
    kind = "vectors" if len(schema.shape) == 1 and schema.kind != "texts" else schema.kind
    named = isinstance(name, str) and name != "none"
    if (named or kind == "texts") and kind not in (takes, "tensors"):
        best = {"vectors": "none", "signals": "rocket", "images": "resnet50"}
        best["texts"] = TEXT_ENCODER
        own = None if kind == "vectors" else best[kind]
        raise InputError(
            f"The data are {kind}, but the backbone '{name}' takes "
            f"{takes if named else 'tensors'}. Pass backbone={own!r}, or --model.backbone "
            f"{best[kind]}."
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


def _timm(
    name: str, pretrained: bool, size: Sequence[int] | None, local: bool = False
) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    remote = name.startswith("hf-hub:") and not local
    if not remote and (":" in name or not timm.is_model(name)):
        hint = suggestion(name, [*timm.list_models(), "lenet", "alexnet"])
        raise InputError(
            f"There is no backbone '{name}'{hint}. Use a timm name, a Hugging Face name such as "
            "facebook/dinov2-small, lenet, alexnet, rocket for signals, or none for vectors."
        )
    config = None if remote else timm.models.get_pretrained_cfg(name)
    resized: Any = {"img_size": tuple(size)} if size and config and config.fixed_input_size else {}
    model: Any = timm.create_model(name, pretrained=pretrained, num_classes=0, **resized)
    settings = model.pretrained_cfg
    facts = {
        "architecture": settings["architecture"],
        "width": getattr(model, "head_hidden_size", model.num_features),
        "mean": list(settings["mean"]),
        "std": list(settings["std"]),
    }
    if settings.get("fixed_input_size"):
        facts["size"] = list(resized.get("img_size", settings["input_size"][1:]))
    return model, facts


class _Transformer(nn.Module):
    """The class token of a Hugging Face transformer, or the pooled map of a convolutional one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.train()
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self.has_token = any("cls_token" in name for name, _ in model.named_parameters())
        # These take no part in the output, and DDP refuses parameters that get no gradient.
        for name, parameter in model.named_parameters():
            if "mask_token" in name or (self.has_token and name.startswith("pooler.")):
                parameter.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        return output.last_hidden_state[:, 0] if self.has_token else output.pooler_output


def _transformer(name: str, pretrained: bool) -> tuple[nn.Module, dict[str, Any]]:
    transformers = require("transformers", "huggingface", f"The backbone '{name}'")
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    options = {"trust_remote_code": False, "dtype": torch.float32}
    if pretrained:
        model = transformers.AutoModel.from_pretrained(name, config=config, **options)
    else:
        model = transformers.AutoModel.from_config(config, **options)
    if model.main_input_name == "input_ids":
        facts = tokenizer_facts(transformers, name, config) | {"takes": "texts"}
        facts |= {"width": config.hidden_size, "config": json.loads(config.to_json_string(False))}
        return TextEncoder(model, facts), facts
    pixels = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    return _Transformer(model), {
        "width": (getattr(config, "hidden_sizes", None) or [config.hidden_size])[-1],
        "mean": list(pixels.get("image_mean", _IMAGENET["mean"])),
        "std": list(pixels.get("image_std", _IMAGENET["std"])),
        "config": json.loads(config.to_json_string(use_diff=False)),
    }


def _saved_transformer(saved: dict[str, Any]) -> nn.Module:
    transformers = require("transformers", "huggingface", "This checkpoint's backbone")
    settings = _without_code(saved["config"])
    if "backbone" in settings.get("model_type", "") or "timm" in settings.get("model_type", ""):
        raise InputError("This checkpoint's backbone would be fetched from a hub. It is refused.")
    config = transformers.AutoConfig.for_model(**settings)
    options = {"trust_remote_code": False, "dtype": torch.float32}
    model = transformers.AutoModel.from_config(config, **options)
    return TextEncoder(model, saved) if saved.get("takes") == "texts" else _Transformer(model)


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings through which a saved configuration could name code to load."""
    risky = ("auto_map", "implementation", "backbone", "quantization", "kernel_config", "custom_")
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.startswith("_") and not any(word in key for word in risky)
    }
