"""Small networks of the kind that users bring, and the plain loop that trains them on a source."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

#: The learning rate rises over this fraction of a run, and then falls linearly to 0.
WARMUP = 0.1

Loss = Callable[[Tensor, Tensor], Tensor]


class UNet(nn.Module):
    """A U-Net of three levels, with batch norm or else group norm."""

    def __init__(self, n_classes: int, has_batch_norm: bool) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return _convolution_block(inputs, outputs, stride, has_batch_norm)

        deepest = nn.Sequential(block(48, 64, 2), block(64, 64))
        self.down = nn.ModuleList([block(3, 16), block(16, 32, 2), block(32, 48, 2), deepest])
        self.up = nn.ModuleList([block(112, 48), block(80, 32), block(48, 16)])
        self.head = nn.Conv2d(16, n_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = [images.contiguous(memory_format=torch.channels_last)]
        for layer in self.down:
            maps.append(layer(maps[-1]))
        return self.head(_decode(self.up, maps))


class PretrainedUNet(nn.Module):
    """The first two stages of an ImageNet ResNet-18, with a small decoder."""

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.encoder = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(0, 1, 2)
        )
        self.up = nn.ModuleList([_convolution_block(192, 32), _convolution_block(96, 16)])
        self.head = nn.Conv2d(16, n_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        # Doubling pixels from -1 to 1 is about ImageNet's normalisation.
        maps = self.encoder(2 * images.contiguous(memory_format=torch.channels_last))
        logits = self.head(_decode(self.up, maps))
        return interpolate(logits, scale_factor=2, mode="bilinear")


def digit_network(has_batch_norm: bool) -> nn.Sequential:
    """Return two convolutions and two linear layers, for grey images of 28 x 28 pixels."""
    norm = nn.BatchNorm2d if has_batch_norm else nn.Identity
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, 2), norm(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), norm(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def perceptron(width: int, n_outputs: int, has_batch_norm: bool = False) -> nn.Sequential:
    """Return a network of one hidden layer, for vectors."""
    norm = nn.BatchNorm1d if has_batch_norm else nn.Identity
    return nn.Sequential(nn.Linear(width, 128), norm(128), nn.ReLU(), nn.Linear(128, n_outputs))


def train(
    network: nn.Module, batch_loss: Callable[[], Tensor], steps: int, learning_rate: float
) -> None:
    """Minimise a loss with Adam. ``batch_loss`` draws a batch, and runs the network on it."""
    optimizer = torch.optim.Adam(network.train().parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (WARMUP * steps), 1 - step / steps)
    )
    for _ in range(steps):
        optimizer.zero_grad()
        batch_loss().backward()
        optimizer.step()
        schedule.step()


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    """Yield a loader's batches, epoch after epoch."""
    while True:
        yield from loader


def _convolution_block(
    inputs: int, outputs: int, stride: int = 1, has_batch_norm: bool = True
) -> nn.Module:
    norm = nn.BatchNorm2d(outputs) if has_batch_norm else nn.GroupNorm(4, outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm, nn.ReLU())


def _decode(layers: nn.ModuleList, maps: list[Tensor]) -> Tensor:
    """Enlarge the last of an encoder's maps in steps, joining it with the earlier ones."""
    features = maps[-1]
    for layer, skipped in zip(layers, reversed(maps[:-1]), strict=False):
        features = layer(torch.cat([interpolate(features, scale_factor=2), skipped], 1))
    return features
