"""The encoding of the vectors from which simple models pseudo-label the target.

The vectors are a table's numbers, or the embeddings that a backbone gives. The *source* is the
labelled data, and the *target* is the data to predict. Each public function here learns one step,
and sets it in an ``Encoder``, the layer that applies it to any later row.

A caller first uses ``fit_projection`` if the vectors are very wide, and ``standardise_if_needed``
if they are not. It then uses ``ignore_domain_markers``.
"""

import numpy as np
import scipy.sparse
import torch
from sklearn.linear_model import Ridge
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from ckb_lightning.core.tasks import task_of
from ckb_lightning.encoding.encoder import Encoder
from ckb_lightning.encoding.scaling import deciding_sample, fit_standardisation, has_own_units

#: Very wide rows keep this many principal axes, beside the directions of the labels.
_PRINCIPAL_AXES = 128
#: The randomised SVD that finds the principal axes makes this many power iterations.
_POWER_ITERATIONS = 2
#: The ridge penalty is the mean squared norm of this many of the first rows.
_PENALTY_ROWS = 100
#: A column marks the domain only if less than this fraction of the target has the source's value.
_MAX_MARKER_OVERLAP = 0.5


def standardise_if_needed(
    encoder: Encoder, source: Tensor, labels: Tensor, are_embeddings: bool
) -> None:
    """Have the encoder standardise each column, if the columns seem to have different units.

    Args:
        encoder: The layer to change, which is so far the identity.
        source: The source's vectors, (n, width).
        labels: The source's class indices (n,), or values (n, k).
        are_embeddings: Whether the vectors are known to be a backbone's output. They are then
            standardised only if that clearly helps a linear model on held-out source rows. For
            other vectors, uneven spreads or a mean far from zero can also decide it.
    """
    rows = source.numpy()
    sample = deciding_sample(np.arange(len(rows)))  # The indices of a fixed random sample.
    if not has_own_units(rows[sample], labels.numpy()[sample], are_embeddings):
        return

    # This also finds columns with a long tail, to be read as logarithms. It lists as ``ignored``
    # the columns with one value in all but a few rows, which the encoder will zero. Their mean and
    # deviation would reveal those rows' values to anyone who has the checkpoint.
    scaling = fit_standardisation(rows)
    encoder.set(mean=scaling.mean, std=scaling.std, log_scales=scaling.log_scales)
    is_ignored = np.isin(np.arange(rows.shape[1]), scaling.ignored)
    encoder.ignore(is_ignored)


def fit_projection(
    encoder: Encoder, source: np.ndarray | scipy.sparse.csr_matrix, labels: Tensor
) -> None:
    """Have the encoder project very wide rows onto a few orthonormal axes.

    Principal axes alone would miss a weak signal, so the directions in which a ridge regression
    finds the labels are added.

    Args:
        encoder: The layer to change, which so far at most divides all columns by one number.
        source: A sample of the source's vectors, (n, width).
        labels: The sample's class indices (n,), or values (n, k).
    """
    label_directions = _ridge_directions(source, labels)
    n_axes = min(_PRINCIPAL_AXES, *source.shape)
    _, _, principal_axes = randomized_svd(source, n_axes, n_iter=_POWER_ITERATIONS, random_state=0)

    directions = np.vstack([label_directions, principal_axes])
    orthonormal_basis, _ = np.linalg.qr(directions.T)
    encoder.set(projection=orthonormal_basis)


def ignore_domain_markers(encoder: Encoder, source: Tensor, target: Tensor) -> None:
    """Zero the columns that only say which domain a row is from, such as a site or a year.

    Such a column has one value in the source, and mostly another in the target. Projected vectors
    are left alone, as the encoder zeroes columns before it projects, and not after.

    Args:
        encoder: The layer that gave the vectors. It will zero those columns in later rows.
        source: The source's encoded vectors, (n, width), which are changed in place.
        target: The target's encoded vectors, (m, width), which are changed in place. With no
            target, m is 0.
    """
    if len(encoder.projection) or not len(target):
        return
    first_row = source[0]
    is_constant_in_source = (source == first_row).all(0)
    target_overlap = (target == first_row).float().mean(0)
    is_marker = is_constant_in_source & (target_overlap < _MAX_MARKER_OVERLAP)
    if is_marker.any():
        encoder.ignore(is_marker.numpy())
        source[:, is_marker] = 0
        target[:, is_marker] = 0


def _ridge_directions(source: np.ndarray | scipy.sparse.csr_matrix, labels: Tensor) -> np.ndarray:
    """Return a ridge regression's coefficients for each class or value, (outputs, width)."""
    if task_of(labels).is_classification:  # It goes by dtype: integers are classes.
        _, classes = labels.unique(return_inverse=True)
        labels = torch.nn.functional.one_hot(classes)

    first_rows = source[:_PENALTY_ROWS]
    squared_norms = (first_rows @ first_rows.T).diagonal()
    penalty = float(squared_norms.mean()) or 1.0  # Those rows may be all zeros.
    ridge = Ridge(penalty).fit(source, labels.numpy())
    return np.atleast_2d(ridge.coef_)
