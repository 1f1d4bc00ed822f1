"""The bottleneck, which is the few layers between a network's backbone and its head.

The bottleneck takes the *embeddings*, which are the output of the backbone, or feature extractor.
It gives the *features*, which the losses align across the domains, and which the head, or last
linear layer, takes. There are two kinds of bottleneck:

- That of the paper (Luo and Ren, CVPR 2021) is a series of projections with batch norm.
- A *distilled* one is taken from a ``Student``: a small network that was trained separately to
  imitate the predictions of an ensemble. A student's layers are ``project``, ``hidden`` (which a
  ReLU follows) and ``head``.
"""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn
from torch.nn.functional import linear

from ckb_lightning.labelling.student import Student
from ckb_lightning.networks.norms import weighted_batch_norm

#: Whether batch norm comes before or after each activation. "distilled" stands for a bottleneck
#: from ``distilled_bottleneck``, which has no batch norm.
LayerOrder = Literal["norm_first", "activation_first", "distilled"]

#: The negative slope of the LeakyReLU in the paper's bottleneck.
_LEAKY_SLOPE = 0.2


def build_bottleneck(
    embedding_width: int | None, widths: Sequence[int], layer_order: LayerOrder
) -> nn.Sequential:
    """Return the paper's bottleneck, in which a stage is a projection, batch norm and activation.

    The last activation is tanh, and those before it are LeakyReLU.

    Args:
        embedding_width: The width of the backbone's output. With None, the first layer is lazy,
            and takes its width from its first batch.
        widths: The width of each stage's output. With no stages, the features are the embeddings.
        layer_order: "norm_first" or "activation_first".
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
    """Return a student's layers before its head, sharing their parameters with the student.

    A finished student is frozen. Its hidden layer is unfrozen here, in the student too, so that a
    later fit can train it. Its projection stays fixed.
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
        embeddings: The backbone's output, (rows, width).
        row_weights: In training, how much each row counts in the statistics of batch norm, (rows,).
            They give a source batch the target's mix of classes. With None, all rows count alike.
    """
    features = embeddings
    for layer in bottleneck:
        if row_weights is not None and isinstance(layer, nn.BatchNorm1d) and layer.training:
            # Like the layer's own call, this updates its running statistics.
            features = weighted_batch_norm(layer, features, row_weights)
        else:
            features = layer(features)
    return features


def any_precision_layer(layer: nn.Linear) -> nn.Linear:
    """Return a layer that shares this one's parameters, and computes in its input's precision.

    That lets a distilled network predict in float64. A matrix product is rounded differently for
    batches of different sizes. In float32, a row's prediction can thus depend on the size of its
    batch. In float64 the difference is too small to show.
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
