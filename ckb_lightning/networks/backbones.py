"""The backbone, which is the feature extractor that turns each input into an embedding.

``build_backbone`` makes one from a name, a folder or the user's own module. Every kind is wrapped
in a ``Backbone``, beside a *description*: the plain data that a checkpoint keeps in order to
rebuild it without a download. A custom backbone's code is no part of its description.

A *custom* backbone is the user's own module. *Bands* are the channels of an image that is neither
grey nor RGB, such as a satellite's. A ``Schema`` describes the data that a model takes.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tensors import Inputs
from ckb_lightning.networks.heads import Headless, copy_module
from ckb_lightning.networks.hugging_face import IMAGENET, load_transformer, restore_transformer
from ckb_lightning.networks.layer_descriptions import rebuild_layers
from ckb_lightning.networks.library_models import rebuild_library_model
from ckb_lightning.networks.norms import has_running_statistics
from ckb_lightning.networks.signals import RandomKernels
from ckb_lightning.networks.timm_models import load_timm_model, restore_timm_model, timm_name

#: The backbone that the shipped configs name for each kind of data. "rocket" is a fixed set of
#: random convolutions.
DEFAULT_BACKBONES = {
    "images": "vit_small_patch14_dinov2.lvd142m",
    "texts": "intfloat/e5-small-v2",
    "signals": "rocket",
}
#: These classes of timm get images in the faster channels-last memory layout, except on Apple's
#: GPU. Some other classes need the usual layout.
_CHANNELS_LAST_FAMILIES = {
    "ResNet",
    "ResNetV2",
    "RegNet",
    "EfficientNet",
    "MobileNetV3",
    "ConvNeXt",
    "DenseNet",
}
#: The number of channels that a pretrained image backbone takes.
_RGB_CHANNELS = 3
#: An image is taken to have the shape (height, width, channels), which is refused, if its first
#: axis is longer than this and its last axis is not.
_MAX_PLAUSIBLE_CHANNELS = 16
#: A vision transformer's number of blocks is divided by this, and fine-tuning trains that many of
#: its last blocks. Training every block of DINOv2 collapsed it to one class.
_TRAINED_BLOCKS_DIVISOR = 3
#: The width of LeNet's output.
_LENET_WIDTH = 500
#: The rate of LeNet's dropout. CyCADA's is 0.5.
_LENET_DROPOUT = 0.2
#: The width of AlexNet's layer fc7.
_ALEXNET_WIDTH = 4096


class Backbone(nn.Module):
    """A feature extractor, wrapped so that it maps a batch to embeddings (rows, width).

    Images are first brought to the size, the channels and the layout that the module expects.

    Attributes:
        module: The feature extractor itself.
        description: The plain data that rebuilds it. Its main keys are these, of which only the
            first two are always there:

            - ``name``: What the user called it, "custom" for their own module, or "none".
            - ``width``: The length of an embedding, or None while that is unknown.
            - ``takes``: "texts" or "signals". Without it, a named backbone takes images.
            - ``mean``, ``std``: The normalisation of the pixels that it expects.
            - ``size``: The (height, width) that images are resized to, if it takes only one size.
            - ``channels``: For "rocket", the number of channels of the signals.
            - ``bgr``: Whether it expects the colours in reverse order.
            - ``bands``: The number of channels, for images that are neither grey nor RGB. Each
              three of them get an embedding, and ``width`` counts them all.
            - ``columns``: The number of a table's columns beside a text. ``width`` counts them.
            - ``architecture`` or ``config``: What rebuilds a model of timm or of transformers.
            - ``head``: If the module is a user's trained classifier, the name of the last layer
              that was taken off it. ``layers`` rebuilds the classifier, if it has only torch's own
              layers, and ``library_model`` if it is one of timm or of transformers.
            - ``precision``, ``classifier``: Other code keeps here the precision that a frozen
              backbone embeds in, and the special kind of head that a loss needs.
    """

    def __init__(self, module: nn.Module, description: dict[str, Any]) -> None:
        super().__init__()
        self.module = module
        self.description = description

    @property
    def is_custom(self) -> bool:
        """Whether the module is the user's own."""
        return self.description["name"] == "custom"

    @property
    def is_named(self) -> bool:
        """Whether the module was built from a name, and so is neither custom nor absent."""
        return self.description["name"] not in ("none", "custom")

    @property
    def takes_texts(self) -> bool:
        return self.description.get("takes") == "texts"

    @property
    def has_running_statistics(self) -> bool:
        """Whether it has batch norm, or another layer with running statistics."""
        return any(has_running_statistics(layer) for layer in self.modules())

    def forward(self, inputs: Inputs) -> Tensor:
        if self.takes_texts:
            return self.module(inputs)
        if not isinstance(inputs, Tensor):
            return self._embed_several_inputs(inputs).flatten(1)
        if n_bands := self.description.get("bands"):
            return self._embed_bands(inputs, n_bands)
        return self._embed_tensor(inputs)

    def pixel_normalisation(self, n_channels: int) -> tuple[list[float], list[float]]:
        """Return the mean and the standard deviation by which to normalise an image's channels.

        Both are empty if the backbone expects no normalisation.
        """
        # A custom module gets a grey image as one channel, so three values for RGB would not fit.
        if n_channels == 1 and self.is_custom:
            return [0.5], [0.5]

        mean = self.description.get("mean", [])
        std = self.description.get("std", [])
        if not _is_multiband(n_channels):
            return mean, std
        # The bands go in three at a time, so the lists for RGB are repeated and cut to length.
        return (mean * n_channels)[:n_channels], (std * n_channels)[:n_channels]

    def freeze_early_blocks(self) -> None:
        """Freeze all but the last third of a timm vision transformer. Others stay as they are."""
        blocks = getattr(self.module, "blocks", None)
        if self.is_custom or not hasattr(self.module, "patch_embed") or not blocks:
            return

        n_trained = max(len(blocks) // _TRAINED_BLOCKS_DIVISOR, 1)
        self.module.requires_grad_(False)
        blocks[-n_trained:].requires_grad_(True)

    def check_built_for(self, schema: Schema) -> None:
        """Refuse data with bands, or with columns beside texts, unless ``width`` allows for them.

        Both make the embeddings wider, so the next layer would not fit. Only a named backbone is
        checked.

        Raises:
            InputError: If the backbone was built before such data was seen.
        """
        if not self.is_named:
            return

        has_bands = schema.kind == "images" and _is_multiband(schema.shape[0])
        lacks_bands = has_bands and "bands" not in self.description
        lacks_columns = schema.columns and "columns" not in self.description
        if lacks_bands or lacks_columns:
            raise InputError(
                "The model was built before it saw the data's bands or columns. Leave the number "
                "of classes or outputs out, so that it is built for them."
            )

    def _embed_tensor(self, inputs: Tensor) -> Tensor:
        inputs = self._to_expected_form(inputs)
        try:
            return self.module(inputs).flatten(1)
        except (AssertionError, RuntimeError) as error:
            # A named model's complaint about a size is put down to the size of the images.
            if self.is_custom or "size" not in first_line(error):
                raise
            raise InputError(
                f"The backbone '{self.description['name']}' cannot take inputs of shape "
                f"{tuple(inputs.shape[1:])} ({first_line(error)}). Try another --data.image_size."
            ) from error

    def _to_expected_form(self, inputs: Tensor) -> Tensor:
        """Give images the size, the channels and the memory layout that the module expects."""
        size = self.description.get("size")
        if size and list(inputs.shape[-2:]) != size:
            inputs = interpolate(inputs, size, mode="bilinear")

        if inputs.ndim == 4 and not self.is_custom:
            needs_rgb = self.description["name"] not in ("none", "lenet")  # LeNet works in grey.
            if needs_rgb and inputs.shape[1] == 1:
                inputs = inputs.expand(-1, _RGB_CHANNELS, -1, -1)
            if not inputs.is_mps and type(self.module).__name__ in _CHANNELS_LAST_FAMILIES:
                inputs = inputs.contiguous(memory_format=torch.channels_last)

        if self.description.get("bgr"):
            inputs = inputs.flip(1)
        return inputs

    def _embed_bands(self, images: Tensor, n_bands: int) -> Tensor:
        """Embed the bands three at a time, as the module was trained, and join the embeddings."""
        n_groups = math.ceil(n_bands / _RGB_CHANNELS)
        # The last group is filled up with the first bands.
        bands = [number % n_bands for number in range(n_groups * _RGB_CHANNELS)]
        groups = images[:, bands].split(_RGB_CHANNELS, 1)

        embeddings = self._embed_tensor(torch.cat(groups))  # (groups * rows, width)
        by_group = embeddings.unflatten(0, (n_groups, -1))
        return by_group.transpose(0, 1).flatten(1)

    def _embed_several_inputs(self, inputs: Sequence[Tensor] | Mapping[str, Tensor]) -> Tensor:
        """Run a custom module on a list or dict of inputs.

        They are unpacked if its ``forward`` has a parameter for each, and else are one argument.
        """
        if not self.is_custom:
            raise InputError(
                f"Each sample has {len(inputs)} inputs, and the backbone "
                f"'{self.description['name']}' takes one. Join them, or pass your own backbone."
            )

        user_module = self.module
        # ``Headless`` wraps a classifier without its last layer, and passes any arguments on.
        if isinstance(user_module, Headless):
            user_module = user_module.classifier
        parameter_names = inspect.signature(user_module.forward).parameters.keys()

        if isinstance(inputs, Mapping):
            if inputs.keys() <= parameter_names:
                return self.module(**inputs)
        elif len(inputs) <= len(parameter_names):
            return self.module(*inputs)
        return self.module(inputs)


def build_backbone(
    backbone: str | nn.Module | None,
    *,
    pretrained: bool,
    size: Sequence[int] | None = None,
    saved: dict[str, Any] | None = None,
    channels: int | None = None,
    columns: int = 0,
) -> Backbone:
    """Build the backbone that a user asked for, or rebuild the one of a checkpoint.

    Args:
        backbone: The name or the folder of a timm or Hugging Face model; "lenet", "alexnet" or
            "rocket"; the user's own module, which is copied; or None or "none" for vectors.
        pretrained: Whether a named model starts from its published weights.
        size: The (height, width) of the images, or None for other data or if it is unknown.
        saved: A checkpoint's description of the backbone. It takes the place of the other
            keyword arguments, and nothing is downloaded.
        channels: The number of channels of the images or the signals.
        columns: The number of a table's columns beside the texts.

    Raises:
        InputError: If there is no such backbone, or it cannot be loaded.

    Example:
        >>> backbone = build_backbone("lenet", pretrained=False)
        >>> backbone(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 500])
    """
    if isinstance(backbone, nn.Module):
        return _custom_backbone(backbone, saved)
    if backbone is None or backbone == "none":
        return Backbone(_Flatten(), saved or {"name": "none", "width": None})
    if backbone == "rocket":
        return _signal_backbone(channels, saved)

    try:
        if saved is not None:
            return Backbone(_restore_module(backbone, saved), saved)
        module, details = _load_module(backbone, pretrained, size)
    except InputError:
        raise
    except Exception as error:  # Hubs and their HTTP clients raise many kinds.
        raise InputError(
            f"The backbone '{backbone}' could not be loaded ({first_line(error)}). Check its name "
            "and the connection, or start from random weights with --model.pretrained false."
        ) from error

    description = {"name": backbone, **details}
    if columns:
        description["columns"] = columns
        description["width"] += columns
    # Signals have channels too, but only images have a ``size``.
    if size and channels is not None and _is_multiband(channels) and description["width"]:
        description["bands"] = channels
        description["width"] *= math.ceil(channels / _RGB_CHANNELS)
    return Backbone(module, description)


def restore_backbone(saved: dict[str, Any], custom_module: nn.Module | None) -> Backbone:
    """Rebuild a checkpoint's backbone with no download. The caller then loads its weights.

    Args:
        saved: The checkpoint's description of the backbone.
        custom_module: The user's module, if the backbone was custom. It is not needed if the
            checkpoint describes it, as it does a library's model or a sequence of torch's layers.

    Raises:
        InputError: If a module is given for a named backbone, or is missing for a custom one.
    """
    name = saved["name"]
    if name != "custom":
        if custom_module is not None:
            raise InputError(f"The checkpoint's backbone is {name}, and it cannot be changed.")
        return build_backbone(name, pretrained=False, saved=saved)

    if custom_module is None:
        custom_module = rebuild_classifier(saved)
    if custom_module is None:
        raise missing_backbone_error()
    return build_backbone(custom_module, pretrained=False, saved=saved)


def rebuild_classifier(saved: dict[str, Any]) -> nn.Module | None:
    """Return the user's classifier with random weights, if a checkpoint's description has it."""
    if saved.get("layers"):
        return rebuild_layers(saved["layers"])
    if saved.get("library_model"):
        return rebuild_library_model(saved["library_model"])
    return None


def missing_backbone_error() -> InputError:
    """Return the error for a checkpoint that is opened without its custom backbone."""
    return InputError(
        "This checkpoint has a custom backbone, whose code it does not hold. Pass it again as "
        "backbone=YourBackbone() when you load it, or at the command line as "
        "--model.backbone your_module.YourBackbone."
    )


def check_input_kind(name: object, takes: str, schema: Schema) -> None:
    """Refuse a backbone that does not take the kind of data that the schema describes.

    A custom backbone, or none at all, is refused only for texts. Data of the kind "tensors" comes
    from a user's own dataset, and may be anything. So it passes, unless it has one axis and counts
    as vectors, or looks like images of the shape (height, width, channels).

    Args:
        name: The backbone as the user gave it.
        takes: The kind of input that the backbone takes: "images", "texts" or "signals".
        schema: The form of the data.

    Raises:
        InputError: If the kinds differ, or images seem to have their channels last.
    """
    is_named = isinstance(name, str) and name != "none"
    if is_named and _seems_channels_last(schema.shape):
        raise InputError(
            f"The images have the shape {schema.shape}. Pass them as uint8, or as floats of "
            "(channels, height, width) that are prepared for the backbone. Save images of over 8 "
            "bits as PNG or TIFF files."
        )

    kind = schema.kind
    if len(schema.shape) == 1 and kind != "texts":
        kind = "vectors"
    if kind in (takes, "tensors"):
        return
    if is_named or kind == "texts":
        recommended = DEFAULT_BACKBONES.get(kind)
        raise InputError(
            f"The data are {kind}, which the backbone '{name}' does not take. Pass "
            f"backbone={recommended!r}, or --model.backbone {recommended or 'none'}."
        )


def _custom_backbone(module: nn.Module, saved: dict[str, Any] | None) -> Backbone:
    """Wrap a copy of the user's module. ``saved`` is a checkpoint's description of it, if any."""
    if not saved:
        description = {"name": "custom", "width": None, **_declared_normalisation(module)}
        return Backbone(copy_module(module), description)

    # The checkpoint was made from a whole classifier, whose head has to come off again.
    if "head" in saved and not isinstance(module, Headless):
        module = Headless(module, head=saved["head"])
    return Backbone(copy_module(module), saved)


def _declared_normalisation(module: nn.Module) -> dict[str, list[float]]:
    """Return the pixels' mean and std of any timm model within the module, or else ImageNet's."""
    config = IMAGENET
    for layer in module.modules():
        timm_config = getattr(layer, "pretrained_cfg", None)
        if timm_config and "mean" in timm_config:
            config = timm_config
            break
    return {"mean": list(config["mean"]), "std": list(config["std"])}


def _signal_backbone(n_channels: int | None, saved: dict[str, Any] | None) -> Backbone:
    """Build the backbone "rocket", or rebuild it from a checkpoint's description."""
    if saved:
        n_channels = saved.get("channels", n_channels)
    if n_channels is None:
        raise InputError(
            "The backbone 'rocket' takes signals of (rows, channels, time), from a "
            "PairedDataModule. Leave the number of classes out, so that it is built for them."
        )

    description = {
        "name": "rocket",
        "width": RandomKernels.width,
        "channels": n_channels,
        "takes": "signals",
    }
    # A checkpoint's description is kept whole, as other code may have added keys to it.
    return Backbone(RandomKernels(n_channels), saved or description)


def _load_module(
    name: str, pretrained: bool, size: Sequence[int] | None
) -> tuple[nn.Module, dict[str, Any]]:
    """Return the feature extractor of that name or path, and its description."""
    if name == "lenet":
        return LeNet(), {"width": _LENET_WIDTH, "mean": [0.5], "std": [0.5], "size": [28, 28]}
    if name == "alexnet":
        return _load_alexnet(pretrained)

    name_in_timm = timm_name(name)  # It is None for a model of Hugging Face transformers.
    if name_in_timm is not None:
        return load_timm_model(name_in_timm, pretrained, size)

    path = Path(name).expanduser()
    if path.is_file():  # The user named the weights within the model's folder.
        return load_transformer(str(path.parent), pretrained)
    if path.exists():
        return load_transformer(str(path), pretrained)
    return load_transformer(name, pretrained)


def _load_alexnet(pretrained: bool) -> tuple[nn.Module, dict[str, Any]]:
    """Return torchvision's AlexNet up to its layer fc7, and its description."""
    from torchvision.models import alexnet

    model = alexnet(weights="IMAGENET1K_V1" if pretrained else None)
    model.classifier = model.classifier[:-1]
    return model, {"width": _ALEXNET_WIDTH, **IMAGENET}


def _restore_module(name: str, saved: dict[str, Any]) -> nn.Module:
    """Return the feature extractor that a checkpoint describes, with random weights."""
    if name in ("lenet", "alexnet"):
        module, _ = _load_module(name, pretrained=False, size=None)
        return module
    if "config" in saved:  # Only a model of transformers has this key.
        return restore_transformer(saved)
    return restore_timm_model(saved)


def _is_multiband(n_channels: int) -> bool:
    """Return whether an image with this many channels is neither grey nor RGB."""
    return n_channels not in (1, _RGB_CHANNELS)


def _seems_channels_last(shape: Sequence[int]) -> bool:
    if len(shape) != 3:
        return False
    return shape[0] > _MAX_PLAUSIBLE_CHANNELS and shape[2] <= _MAX_PLAUSIBLE_CHANNELS


class LeNet(nn.Module):
    """CyCADA's LeNet with less dropout, for images of 28 x 28 pixels, which it turns grey."""

    def __init__(self) -> None:
        super().__init__()
        layers = nn.Sequential(
            nn.Conv2d(1, 20, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(20, 50, 5),
            nn.Dropout2d(_LENET_DROPOUT),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(800, _LENET_WIDTH),  # 50 channels of 4 x 4.
            nn.ReLU(),
            nn.Dropout(_LENET_DROPOUT),
        )
        # This memory layout changes only how the convolutions' weights are stored.
        self.layers = layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        grey_images = images.mean(1, keepdim=True)
        return self.layers(grey_images)


class _Flatten(nn.Module):
    """Stands in for no backbone. It only casts to floats, as ``Backbone`` does the flattening."""

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_floating_point():
            return inputs
        return inputs.float()
