"""Folds batch norm into convolutions, which makes a frozen backbone faster.

In evaluation, batch norm is a fixed scale and shift of each channel. The convolution before it can
absorb those into its own weights.
"""

import copy

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

#: A shortcut is accepted if it changes the output by at most this fraction of its norm.
_RELATIVE_TOLERANCE = 1e-4


def fold_batch_norm(model: nn.Module, sample: Tensor) -> nn.Module:
    """Return a copy for evaluation, with each batch norm that follows a convolution folded into it.

    If folding changes the result, as where another layer also reads a convolution's output, the
    copy has nothing folded.

    Args:
        model: The module to copy. It is left as it is.
        sample: A batch of inputs, which is used to find the pairs and to check the result.
    """
    folded = copy.deepcopy(model).eval()
    names = {layer: name for name, layer in folded.named_modules()}
    convolution_before, expected = _trace_convolutions(folded, sample)

    for norm, convolution in convolution_before.items():
        fused = fuse_conv_bn_eval(convolution, norm)
        # In timm, a norm layer may hold its activation as ``act``, which then takes its place.
        remainder = getattr(norm, "act", nn.Identity())
        folded.set_submodule(names[convolution], fused)
        folded.set_submodule(names[norm], remainder)

    if is_same_output(folded(sample), expected):
        return folded
    return copy.deepcopy(model).eval()


def is_same_output(output: Tensor, expected: Tensor) -> bool:
    """Return whether a model that was made faster still gives its output, but for rounding."""
    error = (output - expected).norm()
    return bool(error <= _RELATIVE_TOLERANCE * expected.norm())


def _trace_convolutions(
    model: nn.Module, sample: Tensor
) -> tuple[dict[nn.BatchNorm2d, nn.Conv2d], Tensor]:
    """Run the model, and find each batch norm that directly takes a convolution's output.

    Returns:
        The convolution before each such batch norm, and the model's output.
    """
    from timm.layers import BatchNormAct2d  # A batch norm with an activation as its ``act``.

    convolution_before = {}
    last_convolution = None
    last_output = None

    def on_convolution(convolution: nn.Conv2d, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_convolution, last_output
        last_convolution = convolution
        last_output = output

    def on_norm(norm: nn.BatchNorm2d, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # With no running statistics, batch norm is no fixed scale and shift.
        if last_convolution is None or norm.running_mean is None:
            return
        if inputs[0] is last_output:
            convolution_before[norm] = last_convolution

    hooks = []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            hooks.append(layer.register_forward_hook(on_convolution))
        # The type must match exactly, as another subclass may do more than scale and shift.
        elif type(layer) in (nn.BatchNorm2d, BatchNormAct2d):
            hooks.append(layer.register_forward_hook(on_norm))

    output = model(sample)
    for hook in hooks:
        hook.remove()
    return convolution_before, output
