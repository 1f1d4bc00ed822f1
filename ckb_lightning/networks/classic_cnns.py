"""LeNet and AlexNet, two older backbones that timm lacks and the CKB paper's benchmarks use.

Each loader returns the module and its *description*: the width of its output, and the pixels that
it expects. ``Backbone`` lists the keys.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.networks.hugging_face import IMAGENET

#: The width of LeNet's output.
_LENET_WIDTH = 500
#: The rate of LeNet's dropout. CyCADA's is 0.5.
_LENET_DROPOUT = 0.2
#: The width of AlexNet's layer fc7.
_ALEXNET_WIDTH = 4096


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
        self.layers = layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        grey_images = images.mean(1, keepdim=True)
        return self.layers(grey_images)


def load_lenet() -> tuple[nn.Module, dict[str, Any]]:
    """Return a LeNet with random weights, and its description."""
    description = {"width": _LENET_WIDTH, "mean": [0.5], "std": [0.5], "size": [28, 28]}
    return LeNet(), description


def load_alexnet(pretrained: bool) -> tuple[nn.Module, dict[str, Any]]:
    """Return torchvision's AlexNet up to its layer fc7, and its description."""
    from torchvision.models import alexnet

    model = alexnet(weights="IMAGENET1K_V1" if pretrained else None)
    model.classifier = model.classifier[:-1]
    return model, {"width": _ALEXNET_WIDTH, **IMAGENET}
