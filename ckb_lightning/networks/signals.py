"""A fixed transform for signals (n, channels, time), in the manner of ROCKET."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d

_DILATIONS, _KERNELS, _LENGTH = (1, 2, 4, 8, 16), 128, 9


class RandomKernels(nn.Module):
    """The mean and the peak of the responses to random kernels, each of which sees few channels.

    Half of the kernels sum to zero and find shapes, and the rest also see levels. Unlike ROCKET's
    counts of positive values, both poolings are continuous, so exports agree with the checkpoint.
    """

    width = 2 * _KERNELS * len(_DILATIONS)
    kernels: Tensor
    biases: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        generator, shape = torch.Generator().manual_seed(0), (len(_DILATIONS), _KERNELS, channels)
        kernels = torch.randn(*shape, _LENGTH, generator=generator)
        kernels[:, ::2] -= kernels[:, ::2].mean(3, keepdim=True)
        draws = torch.rand(*shape, 1, generator=generator)
        kernels *= (draws < 1 / channels) | (draws == draws.amin(2, keepdim=True))
        self.register_buffer("kernels", kernels / kernels.norm(dim=(2, 3), keepdim=True))
        self.register_buffer("biases", 0.3 * torch.randn(*shape[:2], generator=generator))

    def forward(self, signals: Tensor) -> Tensor:
        """A signal may end early, in NaN."""
        inside, pooled = ~signals[:, :1].isnan(), []
        lengths = inside.sum(2, keepdim=True).clamp(min=1)
        places = torch.arange(signals.shape[2], device=signals.device).minimum(lengths - 1)
        signals = signals.gather(2, places.expand_as(signals))
        for number, step in enumerate(_DILATIONS):
            edge = step * (_LENGTH // 2)
            padded = nn.functional.pad(signals, (edge, edge), mode="replicate")
            found = conv1d(padded, self.kernels[number], self.biases[number], dilation=step).relu()
            pooled += [(found * inside).sum(2) / lengths[..., 0], (found * inside).amax(2)]
        return torch.cat(pooled, 1).log1p()
