"""Hugging Face models as backbones, from the hub, a folder, or a checkpoint's plain data."""

import inspect
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError, require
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
    pooling = {"mean_pooling": True} if getattr(config, "use_mean_pooling", False) else {}
    module = _Transformer(model, **pooling)
    with torch.no_grad():
        size = getattr(config, "image_size", 224)
        width = module.eval()(torch.zeros(1, 3, *np.broadcast_to(size, 2))).numel()
    facts = {"width": width, "config": json.loads(config.to_json_string(use_diff=False))}
    return module.train(), pooling | facts | _pixel_facts(pixels)


def _pixel_facts(processor: dict[str, Any]) -> dict[str, Any]:
    """What an image processor's settings do to pixels in [0, 1]."""
    flips = bool(processor.get("do_flip_channel_order"))
    mean, std = np.zeros(3), np.ones(3)
    if processor.get("do_normalize", not flips):
        mean += processor.get("image_mean", IMAGENET["mean"])
        std *= processor.get("image_std", IMAGENET["std"])
    if processor.get("rescale_offset"):
        mean += 1
    if processor.get("include_top"):  # EfficientNet divides twice.
        std *= std
    scale = (
        255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    )
    facts = {"mean": (mean / scale).round(9).tolist(), "std": (std / scale).round(9).tolist()}
    return facts | ({"bgr": True} if flips else {})


def saved_transformer(saved: dict[str, Any]) -> nn.Module:
    transformers = require("transformers", "huggingface", "This checkpoint's backbone")
    settings = _without_code(saved["config"])
    if "backbone" in settings.get("model_type", "") or "timm" in settings.get("model_type", ""):
        raise InputError("This checkpoint's backbone would be fetched from a hub. It is refused.")
    config = transformers.AutoConfig.for_model(**settings)
    options = {"trust_remote_code": False, "dtype": torch.float32}
    model = transformers.AutoModel.from_config(config, **options)
    model.register_load_state_dict_pre_hook(_rename_weights)
    if saved.get("takes") == "texts":
        return TextEncoder(model, saved)
    return _Transformer(model, saved.get("mean_pooling", False))


def _rename_weights(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Releases of transformers rename weights, and only ``from_pretrained`` maps the old names."""
    own = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
    if not own or own.keys() == model.state_dict().keys():
        return
    loaded, report = type(model).from_pretrained(
        None, config=model.config, state_dict=dict(own), output_loading_info=True
    )
    if not report["missing_keys"]:
        for name in own:
            del state[prefix + name]
        state.update(loaded.state_dict(prefix=prefix))


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings through which a saved configuration could name code to load."""
    risky = ("auto_map", "implementation", "backbone", "quantization", "kernel_config", "custom_")
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.startswith("_") and not any(word in key for word in risky)
    }
