"""One linear layer that gives a trained network's scores, which are its logits or its values.

It is either the network's own head with the calibration folded in, or is fitted to its predictions.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import Task
from ckb_lightning.networks.network import Network

#: The fewest rows that a head is fitted on.
_MIN_ROWS = 50
#: The rows are cut into this many parts, and each is predicted by a head that has not seen it.
_FOLDS = 5
#: A fitted head is refused unless it has the same class for this fraction of unseen rows. In
#: regression, it must explain this fraction of the variance of the network's values.
_MIN_AGREEMENT = 0.9
#: The penalty on the squared weights of standardised features, beside the sum of the rows' losses.
_PENALTY = 0.5
_MAX_ITERATIONS = 200


class LinearHead(NamedTuple):
    """The weight (outputs, width) and the bias (outputs,) of a linear layer."""

    weight: Tensor
    bias: Tensor

    @torch.no_grad()
    def copy_to(self, layers: list[Any]) -> None:
        """Give these parameters to some linear layers or 1 x 1 convolutions."""
        for layer in layers:
            layer.weight.copy_(self.weight.view_as(layer.weight))
            layer.bias.copy_(self.bias)


@torch.no_grad()
def own_linear_head(network: Network) -> LinearHead | None:
    """Return all that follows a network's backbone as one layer, or None if it is not linear."""
    calibration = network.calibration
    has_more_layers = len(network.bottleneck) > 0 or len(network.vectors.state_dict()) > 0
    if has_more_layers or calibration.stack is not None or type(network.head) is not nn.Linear:
        return None

    weight = network.head.weight / calibration.temperature
    bias = network.head.bias / calibration.temperature
    if calibration.class_offsets is not None:
        bias = bias + bias.new_tensor(calibration.class_offsets)
    if len(network.labels.std):  # A regression's head gives standardised values.
        weight = weight * network.labels.std[:, None]
        bias = network.labels.inverse_transform(bias)
    return LinearHead(weight, bias)


def fit_linear_head(features: Tensor, scores: Tensor, task: Task) -> tuple[LinearHead, str]:
    """Fit a layer that turns some rows' features into a network's scores for them.

    Args:
        features: The layer's inputs, (rows, width), in random order.
        scores: The network's logits or values, (rows, outputs).
        task: Classification or regression.

    Returns:
        The layer, and a sentence on how well such a layer agrees with the network on unseen rows.

    Raises:
        InputError: If there are too few rows, or the agreement is too low.
    """
    is_finite = features.isfinite().all(1) & scores.isfinite().all(1)  # An image may be unreadable.
    features = features[is_finite]
    predictions = task.to_predictions(scores[is_finite])
    if len(features) < _MIN_ROWS:
        raise InputError(
            f"The original's head must be fitted on {_MIN_ROWS} rows or more, and there are "
            f"{len(features)}. Give more rows of the target."
        )

    folds = torch.arange(len(features)) % _FOLDS
    held_out_scores = torch.empty_like(predictions)
    for fold in range(_FOLDS):
        is_held_out = folds == fold
        head = _fit(features[~is_held_out], predictions[~is_held_out], task)
        held_out_scores[is_held_out] = linear(features[is_held_out], *head)

    if task.is_classification:
        agreement = 1 - task.disagreement(held_out_scores, predictions)
        finding = f"has the model's class for {agreement:.1%} of held-out rows"
    else:
        unexplained = (held_out_scores - predictions).square().mean(0) / predictions.var(0)
        agreement = 1 - float(unexplained.max())
        finding = f"explains {agreement:.1%} of the variance of the model's held-out values"
    if not agreement >= _MIN_AGREEMENT:  # This refuses NaN too.
        raise InputError(
            f"The original with a fitted head only {finding}. Give more rows of the target, export "
            "the model exactly as ONNX or a .pt2 program, or adapt the original with adapt_model."
        )
    return _fit(features, predictions, task), f"The original's fitted head {finding}."


@torch.enable_grad()  # The caller may have turned gradients off.
def _fit(features: Tensor, predictions: Tensor, task: Task) -> LinearHead:
    """Return the ridge or logistic regression of predictions on features."""
    centre = features.mean(0)
    # One scale for all the features keeps those that hardly vary from being blown up.
    scale = (features - centre).square().mean().sqrt().clamp_min(1e-12)
    inputs = (features - centre) / scale
    label_mean, label_std = task.label_scale(predictions)
    labels = (predictions - label_mean) / label_std

    weight = torch.zeros(labels.shape[1], inputs.shape[1], requires_grad=True)
    bias = torch.zeros(labels.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def penalised_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = _PENALTY * weight.square().sum() / len(inputs)
        loss = task.loss(linear(inputs, weight, bias), labels) + penalty
        loss.backward()
        return loss

    optimizer.step(penalised_loss)

    # The scales of the features and of the labels are folded into the layer.
    folded_weight = weight.detach() / scale * label_std[:, None]
    folded_bias = bias.detach() * label_std + label_mean - folded_weight @ centre
    return LinearHead(folded_weight, folded_bias)
