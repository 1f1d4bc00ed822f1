"""The encoding that the recommended method adds, for a table's numbers or for embeddings."""

from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from ckb_lightning.encoding.encoder import Encoder
from ckb_lightning.encoding.scaling import deciding_sample, has_own_units, standardise

#: Very wide rows keep so many principal axes, beside the directions of the labels.
_PRINCIPAL_AXES = 128


def scale_if_needed(encoder: Encoder, source: Tensor, labels: Tensor, are_embeddings: bool) -> None:
    """Have the encoder standardise vectors that no ``Schema`` describes, if their units differ.

    Args:
        encoder: So far the identity.
        source: The source's vectors, (n, width).
        labels: Their class indices (n,), or values (n, k).
        are_embeddings: Whether the vectors are known to be a network's features.
    """
    sample = deciding_sample(np.arange(len(source)))
    rows = source.numpy()
    if has_own_units(rows[sample], labels.numpy()[sample], are_embeddings):
        scaling = standardise(rows)
        encoder.set(mean=scaling.mean, std=scaling.std, knees=scaling.knees)
        encoder.ignore(np.isin(np.arange(rows.shape[1]), scaling.ignored))


def project_onto_labels(encoder: Encoder, source: Any, labels: Tensor) -> None:
    """Have the encoder project very wide rows onto a few axes.

    Principal axes alone would miss a weak signal, so the directions in which a ridge regression
    finds the labels are added.

    Args:
        encoder: One that applies at most a common scale.
        source: A sample of the source, as an array or a SciPy sparse matrix.
        labels: Their class indices (n,), or values (n, k).
    """
    if not labels.is_floating_point():
        labels = torch.nn.functional.one_hot(labels.unique(return_inverse=True)[1])
    first_rows = source[:100]
    penalty = float((first_rows @ first_rows.T).diagonal().mean()) or 1.0
    label_directions = np.atleast_2d(Ridge(penalty).fit(source, labels.numpy()).coef_)
    count = min(_PRINCIPAL_AXES, *source.shape)
    _, _, principal_axes = randomized_svd(source, count, n_iter=2, random_state=0)
    basis, _ = np.linalg.qr(np.vstack([label_directions, principal_axes]).T)
    encoder.set(projection=basis)


def ignore_domain_markers(encoder: Encoder, source: Tensor, target: Tensor) -> None:
    """Zero the columns that only say which domain a row is from, such as a site or a year.

    They have one value in the source, and mostly another in the target. Both domains' encoded
    vectors are changed in place, and the encoder zeroes those columns from now on.
    """
    if len(encoder.projection) or not len(target):
        return
    is_constant = (source == source[0]).all(0)
    differs_in_target = (target == source[0]).float().mean(0) < 0.5
    markers = is_constant & differs_in_target
    if markers.any():
        encoder.ignore(markers.numpy())
        source[:, markers] = 0
        target[:, markers] = 0
