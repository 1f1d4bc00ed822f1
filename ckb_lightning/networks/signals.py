"""The feature extractor "rocket", a fixed random transform of signals in the manner of ROCKET.

It convolves each signal with many random kernels and pools the responses over time. Nothing in it
is trained.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad

#: The spacings of a kernel's taps, which let it see patterns at several time scales.
_DILATIONS = (1, 2, 4, 8, 16)
#: The number of kernels for each dilation.
_KERNELS_PER_DILATION = 128
#: The number of taps of a kernel.
_KERNEL_LENGTH = 9
#: The standard deviation of the random biases.
_BIAS_STD = 0.3


class RandomKernels(nn.Module):
    """Embeds a signal as the mean and the peak of its response to each of many random kernels.

    Each kernel sees only a few channels. Half of the kernels sum to zero, so they respond to a
    signal's shape and ignore a constant offset. Unlike ROCKET's counts of positive values, the mean
    and the peak do not jump with a rounding error, so an exported model agrees with its checkpoint.

    Args:
        n_channels: The number of channels of the signals.

    Attributes:
        width: The length of an embedding, which has a mean and a peak for each kernel.
        kernels: The weights, (dilations, kernels, channels, taps). They are the same in every run.
        biases: The bias of each kernel, (dilations, kernels).
    """

    width = 2 * _KERNELS_PER_DILATION * len(_DILATIONS)
    kernels: Tensor
    biases: Tensor

    def __init__(self, n_channels: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        kernels = _draw_kernels(n_channels, generator)
        biases = torch.randn(len(_DILATIONS), _KERNELS_PER_DILATION, generator=generator)
        self.register_buffer("kernels", kernels)
        self.register_buffer("biases", _BIAS_STD * biases)

    def forward(self, signals: Tensor) -> Tensor:
        """Map (rows, channels, time) to (rows, width), as log(1 + x) of each mean and peak.

        A signal that is shorter than the time axis comes padded with NaN at its end, in every
        channel. The padding counts in neither the mean nor the peak.
        """
        is_present = ~signals[:, :1].isnan()  # (rows, 1, time)
        lengths = is_present.sum(2, keepdim=True).clamp(min=1)

        # The convolutions must see no NaN, so a signal's last value takes the place of its padding.
        times = torch.arange(signals.shape[2], device=signals.device)
        times = times.minimum(lengths - 1)
        signals = signals.gather(2, times.expand_as(signals))

        poolings = []
        for index, dilation in enumerate(_DILATIONS):
            margin = dilation * (_KERNEL_LENGTH // 2)
            padded = pad(signals, (margin, margin), mode="replicate")
            responses = conv1d(padded, self.kernels[index], self.biases[index], dilation=dilation)
            responses = responses.relu()
            responses = responses * is_present
            poolings.append(responses.sum(2) / lengths[..., 0])
            poolings.append(responses.amax(2))
        return torch.cat(poolings, 1).log1p()


def _draw_kernels(n_channels: int, generator: torch.Generator) -> Tensor:
    """Return random kernels of norm 1, as (dilations, kernels, channels, taps)."""
    shape = (len(_DILATIONS), _KERNELS_PER_DILATION, n_channels)
    kernels = torch.randn(*shape, _KERNEL_LENGTH, generator=generator)
    kernels[:, ::2] -= kernels[:, ::2].mean(3, keepdim=True)  # Every second one sums to zero.

    # A kernel keeps each channel with a probability of 1 / channels, and always at least one.
    draws = torch.rand(*shape, 1, generator=generator)
    is_lowest_draw = draws == draws.amin(2, keepdim=True)
    keeps_channel = (draws < 1 / n_channels) | is_lowest_draw
    kernels *= keeps_channel
    return kernels / kernels.norm(dim=(2, 3), keepdim=True)
