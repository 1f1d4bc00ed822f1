"""Image and text backbones from Hugging Face transformers: from the hub, a folder or a checkpoint.

A *backbone* is a feature extractor. A loaded one comes with its *description*, which is the plain
data that rebuilds it from a checkpoint without a download. ``backbones.Backbone`` lists the keys.
No code is ever run that comes with a model or that a checkpoint names.
"""

import copy
import inspect
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckb_lightning.core.defaults import DEFAULT_IMAGE_SIZE
from ckb_lightning.core.errors import InputError, import_optional
from ckb_lightning.networks.texts import TextEncoder, describe_tokenizer

#: The mean and the standard deviation of ImageNet's RGB pixels, which most backbones expect.
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
#: The options with which ``AutoModel`` makes a model.
_MODEL_OPTIONS = {"trust_remote_code": False, "dtype": torch.float32}
#: A description's mean and standard deviation are rounded to this many decimals, which removes the
#: floating-point error of rescaling them.
_NORMALISATION_DECIMALS = 9
#: A key of a saved configuration could name code to load if it contains one of these words. The
#: word "backbone" is transformers' own here, for another model that a configuration refers to.
_UNSAFE_KEY_PARTS = (
    "auto_map",
    "implementation",
    "backbone",
    "quantization",
    "kernel_config",
    "custom_",
)


def load_transformer(name: str, pretrained: bool) -> tuple[nn.Module, dict[str, Any]]:
    """Return a text or image model as a feature extractor, and its description.

    Of a model for both images and texts, such as CLIP, only the part for images is taken.

    Args:
        name: The model's repository on the hub, or its folder.
        pretrained: Whether to load its weights.
    """
    transformers = import_optional(
        "transformers", extra="huggingface", purpose=f"The backbone '{name}'"
    )
    transformers.logging.disable_progress_bar()

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    if hasattr(config, "mask_ratio"):  # ViT-MAE would hide most patches, at random.
        config.mask_ratio = 0.0

    if pretrained:
        model = transformers.AutoModel.from_pretrained(name, config=config, **_MODEL_OPTIONS)
    else:
        model = transformers.AutoModel.from_config(config, **_MODEL_OPTIONS)

    if model.main_input_name == "input_ids":
        return _wrap_text_model(transformers, name, model, config)
    return _wrap_image_model(transformers, name, model, config)


def restore_transformer(description: dict[str, Any]) -> nn.Module:
    """Rebuild a checkpoint's model with random weights. Nothing is fetched from anywhere.

    Raises:
        InputError: If the description is of a model that would fetch another.
    """
    transformers = import_optional(
        "transformers", extra="huggingface", purpose="This checkpoint's backbone"
    )
    config = restore_config(transformers, description["config"])
    model = transformers.AutoModel.from_config(config, **_MODEL_OPTIONS)
    model.register_load_state_dict_pre_hook(_update_weight_names)

    if description.get("takes") == "texts":
        return TextEncoder(model, description)
    return _Transformer(model, mean_pooling=description.get("mean_pooling", False))


def describe_config(config: Any) -> dict[str, Any]:
    """Return a model's configuration as plain data, with the default settings in it too."""
    return json.loads(config.to_json_string(use_diff=False))


def restore_config(transformers: ModuleType, saved_settings: dict[str, Any]) -> Any:
    """Return a model's configuration from the settings that a checkpoint saved.

    Raises:
        InputError: If it is that of a model that would fetch another.
    """
    settings = _drop_unsafe_settings(saved_settings)
    model_type = settings.get("model_type", "")
    # These types wrap another model, which building them could download.
    if "backbone" in model_type or "timm" in model_type:
        raise InputError("This checkpoint's backbone would be fetched from a hub. It is refused.")
    return transformers.AutoConfig.for_model(**settings)


def with_classifier(model: Any, n_outputs: int, takes_texts: bool) -> nn.Module:
    """Return transformers' classifier around a copy of a bare model. The added layers are random.

    Raises:
        InputError: If transformers has no classifier for that kind of model.
    """
    import transformers

    auto_class: Any = transformers.AutoModelForImageClassification
    if takes_texts:
        auto_class = transformers.AutoModelForSequenceClassification
    config = copy.deepcopy(model.config)
    config.num_labels = n_outputs
    try:
        classifier = auto_class.from_config(config, **_MODEL_OPTIONS)
    except ValueError as error:
        raise InputError(
            f"Transformers has no classifier for a {type(model).__name__}. Export the model as "
            "ONNX or a .pt2 program."
        ) from error
    # Only a pooler may be in one of the two and not in the other.
    classifier.base_model.load_state_dict(model.state_dict(), strict=False)
    return classifier


class _Transformer(nn.Module):
    """Makes an image model give one vector for each image, which is its *embedding*.

    The embedding is the model's class token, or else its pooled output, or else the mean of its
    last states. Renaming this class would change the name of the cache of embeddings on disk.

    Args:
        model: A transformers model that takes ``pixel_values``.
        mean_pooling: Whether the model is meant to be pooled, so that any class token is not used.
    """

    def __init__(self, model: nn.Module, mean_pooling: bool = False) -> None:
        super().__init__()
        self.model = model.train()  # ``from_pretrained`` gives it in evaluation mode.

        self.forward_options = {}
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            self.forward_options["interpolate_pos_encoding"] = True  # It allows any image size.

        has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
        self.uses_class_token = has_class_token and not mean_pooling

        # A mask token or an unused pooler takes no part in the output, and distributed training
        # refuses parameters that get no gradient.
        for name, parameter in model.named_parameters():
            is_unused_pooler = self.uses_class_token and name.startswith("pooler.")
            if is_unused_pooler or "mask_token" in name:
                parameter.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.forward_options)
        if self.uses_class_token:
            return output.last_hidden_state[:, 0]
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output

        states = output.last_hidden_state
        if states.ndim == 3:  # (rows, tokens, width)
            return states.mean(1)
        return states.mean((2, 3))  # (rows, channels, height, width)


def _wrap_text_model(
    transformers: ModuleType, name: str, model: nn.Module, config: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Return a text model joined with its tokeniser, and its description."""
    # This loads the tokeniser, and returns it as plain data. It refuses a model that is no encoder.
    description = describe_tokenizer(transformers, name, config)
    description["takes"] = "texts"
    description["width"] = config.hidden_size
    description["config"] = describe_config(config)
    return TextEncoder(model, description), description


def _wrap_image_model(
    transformers: ModuleType, name: str, model: nn.Module, config: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Return an image model that gives one vector for each image, and its description."""
    processor = _read_image_processor(transformers, name)
    mean_pooling = bool(getattr(config, "use_mean_pooling", False))
    module = _Transformer(model, mean_pooling)

    description: dict[str, Any] = {}
    if mean_pooling:  # Even as False, the key would change the name of the cache of embeddings.
        description["mean_pooling"] = True
    image_size = getattr(config, "image_size", DEFAULT_IMAGE_SIZE)
    description["width"] = _measure_width(module, image_size)
    description["config"] = describe_config(config)
    description |= _describe_normalisation(processor)
    return module, description


@torch.no_grad()
def _measure_width(module: nn.Module, image_size: int | list[int]) -> int:
    """Return the length of a blank image's embedding, and leave the module in training mode."""
    image_height, image_width = np.broadcast_to(image_size, 2)
    module.eval()
    embedding = module(torch.zeros(1, 3, image_height, image_width))
    module.train()
    return embedding.numel()


def _read_image_processor(transformers: ModuleType, name: str) -> dict[str, Any]:
    """Return the settings of the model's image processor. A local folder may have none."""
    if os.path.isdir(name) and not any(Path(name).glob("*processor_config.json")):
        return {}
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    return settings


def _describe_normalisation(processor: dict[str, Any]) -> dict[str, list[float] | bool]:
    """Return the one mean and std that do to pixels in [0, 1] what an image processor would do.

    The result also has ``bgr`` if the processor reverses the channels. If the settings do not say
    whether to normalise, a processor that reverses the channels does not, and any other does.
    """
    reverses_channels = bool(processor.get("do_flip_channel_order"))
    mean = np.zeros(3)
    std = np.ones(3)
    if processor.get("do_normalize", not reverses_channels):
        mean += processor.get("image_mean", IMAGENET["mean"])
        std *= processor.get("image_std", IMAGENET["std"])
    if processor.get("rescale_offset"):  # The processor subtracts 1 after rescaling.
        mean += 1
    if processor.get("include_top"):  # EfficientNet's processor divides by the std twice.
        std *= std

    # The processor starts from pixels of 0 to 255, so this is its value for a white one.
    white = 255
    if processor.get("do_rescale", True):
        white *= processor.get("rescale_factor", 1 / 255)

    description = {
        "mean": (mean / white).round(_NORMALISATION_DECIMALS).tolist(),
        "std": (std / white).round(_NORMALISATION_DECIMALS).tolist(),
    }
    if reverses_channels:
        description["bgr"] = True
    return description


def _update_weight_names(model: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give a checkpoint's weights the names that this release of transformers uses, in place.

    Releases rename weights, and only ``from_pretrained`` maps the old names. This is a hook that
    runs before ``load_state_dict``.
    """
    weights = {}
    for key, tensor in state.items():
        if key.startswith(prefix):
            weights[key.removeprefix(prefix)] = tensor
    if not weights or weights.keys() == model.state_dict().keys():
        return

    # With None for a name, the weights come from ``state_dict``, and nothing is fetched.
    # The call gets a copy of the dict, as the old names in ``weights`` are needed below.
    renamed_model, report = type(model).from_pretrained(
        None, config=model.config, state_dict=dict(weights), output_loading_info=True
    )
    if report["missing_keys"]:  # ``load_state_dict`` will report them.
        return
    for name in weights:
        del state[prefix + name]
    state.update(renamed_model.state_dict(prefix=prefix))


def _drop_unsafe_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a saved configuration without the keys, at any depth, that could name code to load.

    Private keys, which start with an underscore, are dropped too.
    """
    safe_settings = {}
    for key, value in settings.items():
        if key.startswith("_") or any(part in key for part in _UNSAFE_KEY_PARTS):
            continue
        if isinstance(value, dict):
            value = _drop_unsafe_settings(value)
        safe_settings[key] = value
    return safe_settings
