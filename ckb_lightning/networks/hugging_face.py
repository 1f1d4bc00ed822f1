"""Hugging Face models as backbones, from the hub, a folder, or a checkpoint's plain data."""

import inspect
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.errors import InputError, require
from ckb_lightning.networks.texts import TextEncoder, tokenizer_facts

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


class _Transformer(nn.Module):
    """A model's class token, or else its pooled output, or else the mean of its last states."""

    def __init__(self, model: Any, mean_pooling: bool = False) -> None:
        super().__init__()
        self.model = model.train()
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self.has_token = any("cls_token" in name for name, _ in model.named_parameters())
        self.has_token &= not mean_pooling
        # These take no part in the output, and DDP refuses parameters that get no gradient.
        for name, parameter in model.named_parameters():
            if "mask_token" in name or (self.has_token and name.startswith("pooler.")):
                parameter.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        if self.has_token:
            return output.last_hidden_state[:, 0]
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        states = output.last_hidden_state
        return states.mean(1 if states.ndim == 3 else (2, 3))


def transformer(name: str, pretrained: bool) -> tuple[nn.Module, dict[str, Any]]:
    transformers = require("transformers", "huggingface", f"The backbone '{name}'")
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    if hasattr(config, "mask_ratio"):  # ViT-MAE would hide most patches, at random.
        config.mask_ratio = 0.0
    options = {"trust_remote_code": False, "dtype": torch.float32}
    if pretrained:
        model = transformers.AutoModel.from_pretrained(name, config=config, **options)
    else:
        model = transformers.AutoModel.from_config(config, **options)
    if model.main_input_name == "input_ids":
        facts = tokenizer_facts(transformers, name, config) | {"takes": "texts"}
        facts |= {"width": config.hidden_size, "config": json.loads(config.to_json_string(False))}
        return TextEncoder(model, facts), facts
    pixels = {}
    if not os.path.isdir(name) or any(Path(name).glob("*processor_config.json")):
        pixels = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    widths = getattr(config, "neck_hidden_sizes", None) or getattr(config, "hidden_sizes", None)
    pooling = {"mean_pooling": True} if getattr(config, "use_mean_pooling", False) else {}
    return _Transformer(model, **pooling), pooling | {
        "width": (widths or [config.hidden_size])[-1],
        "mean": list(pixels.get("image_mean", IMAGENET["mean"])),
        "std": list(pixels.get("image_std", IMAGENET["std"])),
        "config": json.loads(config.to_json_string(use_diff=False)),
    }


def saved_transformer(saved: dict[str, Any]) -> nn.Module:
    transformers = require("transformers", "huggingface", "This checkpoint's backbone")
    settings = _without_code(saved["config"])
    if "backbone" in settings.get("model_type", "") or "timm" in settings.get("model_type", ""):
        raise InputError("This checkpoint's backbone would be fetched from a hub. It is refused.")
    config = transformers.AutoConfig.for_model(**settings)
    options = {"trust_remote_code": False, "dtype": torch.float32}
    model = transformers.AutoModel.from_config(config, **options)
    if saved.get("takes") == "texts":
        return TextEncoder(model, saved)
    return _Transformer(model, saved.get("mean_pooling", False))


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings through which a saved configuration could name code to load."""
    risky = ("auto_map", "implementation", "backbone", "quantization", "kernel_config", "custom_")
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.startswith("_") and not any(word in key for word in risky)
    }
