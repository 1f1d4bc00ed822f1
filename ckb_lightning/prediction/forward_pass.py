"""The steps that take one batch through a fitted network, and the precision that they work in.

``Predictor.outputs`` calls them in the order of this file. A network's ``Outputs`` are those of its
three stages: the backbone's *embeddings*, the bottleneck's *features* and the head's *scores*.
Scores are logits, or in regression values, which the head gives standardised.

The *source* is the labelled data that the model learnt, and the *target* is the data to predict.
Each is a *domain*. The model's ``Schema`` has the mean and the deviation of the source's labels.
"""

import torch
from torch import Tensor, nn

from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tensors import Inputs, are_images, at_least_float32, moved_to
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.networks.network import Network, Outputs

#: If a label's mean is over this many standard deviations from 0, float32 keeps under four digits
#: of the label's changes.
_MAX_FLOAT32_OFFSET = 1000


def empty_outputs(network: Network) -> Outputs:
    """Return the outputs of a batch with no rows, without running the network.

    The embeddings have the shape (0, 0), whatever the backbone's width.
    """
    head = network.head
    embeddings = head.weight.new_empty(0, 0).float()
    features = head.weight.new_empty(0, head.in_features).float()
    scores = head.weight.new_empty(0, head.out_features).float()
    return Outputs(embeddings, features, scores)


def prepare_inputs(network: Network, inputs: Inputs) -> Inputs:
    """Move a batch to the network's device, and embed its images in the way that training did.

    On a CPU, training takes a large frozen backbone's embeddings from a faster copy of it. For such
    a backbone the result is those embeddings, and for any other it is still the inputs.
    """
    inputs = moved_to(network.head.weight, inputs)
    frozen_backbone = FrozenBackbone(network)
    # ``takes_embeddings`` means that the network accepts embeddings in place of its inputs.
    if network.takes_embeddings and are_images(inputs) and frozen_backbone.uses_fast_copy:
        return frozen_backbone(inputs)
    return inputs


def run_network(
    network: Network,
    custom_model: nn.Module | None,
    inputs: Inputs,
    is_source: bool,
    source_ids: Tensor | None,
) -> Outputs:
    """Return the output of each stage as float32 or float64. Values are still standardised.

    Args:
        network: The network, which the caller has put in evaluation mode.
        custom_model: The user's module around the network, if its ``forward`` gives the scores.
        inputs: A batch of one domain, on the network's device.
        is_source: Whether that domain is the source. Batch norm may keep statistics for each
            domain, and then uses the source's in place of the target's.
        source_ids: If there are several sources, the index of each row's source.
    """

    def run_stages(rows: Inputs, _row_weights: Tensor | None) -> Outputs:
        if custom_model is not None:
            # This records the stages as ``forward`` calls the network, and takes its scores.
            return network.stages_through(custom_model.forward, rows)
        # A distilled network has the small layers that the default method fits, with no batch norm.
        if network.is_distilled and network.head.weight.is_cpu:
            # In double precision, a row's prediction does not depend on the rest of its batch.
            with torch.autocast("cpu", enabled=False):
                return network.stages(rows, precision=torch.float64)
        return network.stages(rows)

    # This calls ``run_stages`` with the domain's batch norm statistics in place. It also passes
    # row weights, which only training uses.
    outputs = network.domain_stages(run_stages, inputs, is_source, source_ids)
    return Outputs(
        embeddings=at_least_float32(outputs.embeddings),
        features=at_least_float32(outputs.features),
        scores=at_least_float32(outputs.scores),
    )


def to_label_units(scores: Tensor, schema: Schema) -> Tensor:
    """Return a regression's standardised values in the labels' own units. Logits are unchanged."""
    if not schema.label_mean:  # A classifier's is an empty list.
        return scores
    if score_dtype(schema) == torch.float64:
        scores = scores.cpu().double()  # Apple's GPUs lack float64.

    std = scores.new_tensor(schema.label_std)
    mean = scores.new_tensor(schema.label_mean)
    return scores * std + mean


def score_dtype(schema: Schema) -> torch.dtype:
    """Return float32, or float64 for labels with a large offset, such as seconds since 1970."""
    for mean, std in zip(schema.label_mean, schema.label_std, strict=True):
        if abs(mean) > _MAX_FLOAT32_OFFSET * std:
            return torch.float64
    return torch.float32
