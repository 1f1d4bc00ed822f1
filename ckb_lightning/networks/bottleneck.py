"""The bottleneck, which is the few layers between a network's backbone and its head.

The backbone is the feature extractor, and the head is the last linear layer. The bottleneck's
output is the *features*, which the losses align across the domains. There are two kinds:

- That of the paper (Luo and Ren, CVPR 2021) is a series of projections with batch norm.
- A *distilled* one is taken from a ``Student``: a small network that was trained separately to
  imitate the predictions of an ensemble.
"""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn
from torch.nn.functional import linear

from ckb_lightning.labelling.student import Student
from ckb_lightning.networks.norms import weighted_batch_norm

#: Whether batch norm comes before or after each activation. A distilled network has none.
LayerOrder = Literal["norm_first", "activation_first", "distilled"]

#: The negative slope of the LeakyReLU in the paper's bottleneck.
_LEAKY_SLOPE = 0.2


def build_bottleneck(
    embedding_width: int | None, widths: Sequence[int], layer_order: LayerOrder
) -> nn.Sequential:
    """Return the paper's bottleneck, in which a stage is a projection, batch norm and activation.

    The last activation is tanh, and those before it are LeakyReLU.

    Args:
        embedding_width: The width of the backbone's output. With None, the first call settles it.
        widths: The width of each stage's output.
        layer_order: Whether batch norm comes before or after each activation.
    """
    layers: list[nn.Module] = []
    input_width = embedding_width
    for stage, width in enumerate(widths, start=1):
        if input_width:
            layers.append(nn.Linear(input_width, width))
        else:
            layers.append(nn.LazyLinear(width))

        norm = nn.BatchNorm1d(width)
        activation = _activation(is_last=stage == len(widths))
        if layer_order == "norm_first":
            layers += [norm, activation]
        else:
            layers += [activation, norm]
        input_width = width
    return nn.Sequential(*layers)


def distilled_bottleneck(student: Student) -> nn.Sequential:
    """Return a student's layers before its head. They share its parameters.

    A finished student is frozen. Its hidden layer is unfrozen here, in the student too, and its
    projection stays fixed.
    """
    projection = any_precision_layer(student.project)
    hidden = any_precision_layer(student.hidden).requires_grad_()
    return nn.Sequential(projection, hidden, nn.ReLU())


def apply_bottleneck(
    bottleneck: nn.Sequential, embeddings: Tensor, row_weights: Tensor | None
) -> Tensor:
    """Return the features of a batch.

    Args:
        bottleneck: The layers.
        embeddings: Their input, (rows, width).
        row_weights: In training, how much each row counts in the statistics of batch norm, (rows,).
            With None, all count alike.
    """
    features = embeddings
    for layer in bottleneck:
        if row_weights is not None and isinstance(layer, nn.BatchNorm1d) and layer.training:
            features = weighted_batch_norm(layer, features, row_weights)
        else:
            features = layer(features)
    return features


def any_precision_layer(layer: nn.Linear) -> nn.Linear:
    """Return a layer that shares this one's parameters, and computes in its input's precision.

    That lets a distilled network predict in float64, where a row's result does not depend on the
    rest of its batch.
    """
    return _AnyPrecisionLinear(layer)


class _AnyPrecisionLinear(nn.Linear):
    """A linear layer that casts its parameters to its input's dtype.

    The class is private because the command line's help lists public modules as backbones.
    """

    def __init__(self, layer: nn.Linear) -> None:
        # On the meta device, no weights are allocated or drawn.
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight.to(inputs.dtype), self.bias.to(inputs.dtype))


def _activation(is_last: bool) -> nn.Module:
    if is_last:
        return nn.Tanh()
    return nn.LeakyReLU(_LEAKY_SLOPE)
