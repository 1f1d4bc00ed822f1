"""Cutting a split into batches for a network, and joining the outputs of those batches.

A ``Split`` is a selection of a data set's rows. A row's *position* counts within the split, and its
*index* within the whole data set.

A network has three stages. Its backbone gives *embeddings*, its bottleneck turns those into
*features*, and its head gives *scores*, which are logits or a regression's values.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.tensors import Inputs, moved_to
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.data.loaders import VECTORS_PER_BATCH
from ckb_lightning.data.split import Split
from ckb_lightning.networks.network import Network, Outputs, evaluating
from ckb_lightning.readers.sparse import SparseRows

#: The rows in a batch of larger inputs, such as images.
_LARGE_INPUTS_PER_BATCH = 32


def batch_positions(split: Split) -> list[np.ndarray]:
    """Return the positions of each batch's rows, in order. An empty split has one empty batch."""
    are_vectors = split.rows.are_vectors
    batch_size = VECTORS_PER_BATCH if are_vectors else _LARGE_INPUTS_PER_BATCH
    boundaries = range(batch_size, len(split), batch_size)
    return np.split(np.arange(len(split)), boundaries)


def load_batch(network: Network, split: Split, positions: np.ndarray) -> DomainBatch:
    """Return the rows at some positions as a batch for the network, without their labels."""
    # This says which of several labelled sources each row is from. It is None for any other data.
    source_ids = split.source_ids(positions).get("source_ids")
    inputs = _load_inputs(network, split, positions)
    return DomainBatch(inputs, labels=None, source_ids=source_ids)


def batch_labels(split: Split) -> Iterator[Tensor | None]:
    """Yield the labels of each batch, or None for each if the split has none.

    ``Split.fetch`` would round a regression's labels to float32. These keep their full precision.
    """
    for positions in batch_positions(split):
        if split.labels is None:
            yield None
        else:
            yield split.labels[split.indices[positions]]


@torch.no_grad()
def embed_split(network: Network, split: Split) -> Tensor:
    """Return the embeddings as the bottleneck takes them, as (n, width) float32 on the CPU."""
    embeddings = []
    with evaluating(network):  # Each layer gets its own mode back afterwards.
        for positions in batch_positions(split):
            # The inputs go to the weight's device, and floats also take its dtype.
            inputs = moved_to(network.head.weight, _load_inputs(network, split, positions))
            embeddings.append(network.embed(inputs).float().cpu())
    return torch.cat(embeddings)


def join_outputs(batches: Iterable[Outputs], score_dtype: torch.dtype) -> Outputs:
    """Concatenate the outputs of several batches on the CPU. All but the scores become float32."""
    embeddings = []
    features = []
    scores = []
    for batch in batches:
        embeddings.append(batch.embeddings.float().cpu())
        features.append(batch.features.float().cpu())
        scores.append(batch.scores.cpu().to(score_dtype))
    return Outputs(torch.cat(embeddings), torch.cat(features), torch.cat(scores))


def join_features_and_scores(batches: Iterable[Outputs]) -> tuple[Tensor, Tensor]:
    """Concatenate the features, as float32, and the scores on the CPU.

    The embeddings are dropped batch by batch, to save memory.
    """
    features = []
    scores = []
    for batch in batches:
        features.append(batch.features.float().cpu())
        scores.append(batch.scores.cpu())
    return torch.cat(features), torch.cat(scores)


def _load_inputs(network: Network, split: Split, positions: np.ndarray) -> Inputs:
    """Load some rows as the network's inputs.

    A network may project very wide rows onto fewer axes. Sparse rows are then projected here, so
    that they are never made dense. The result is then marked as embeddings, so that the network
    does not project it again.
    """
    # ``network.vectors`` is the layer after the backbone. An empty ``projection`` means none.
    projects_inputs = len(network.vectors.projection) > 0 and not network.has_backbone
    if projects_inputs and isinstance(split.rows, SparseRows) and len(positions):
        indices = split.indices[positions]
        return network.embed_sparse(split.rows.matrix[indices])

    # The seed fixes any random transforms in a user's own dataset.
    inputs, _labels = split.fetch(positions, seed=0)
    return inputs
