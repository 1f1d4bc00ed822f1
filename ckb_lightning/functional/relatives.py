"""Ways to compare two domains other than the Bures distances: by labels, covariances or classes.

Like the functions of ``distances``, each returns a differentiable scalar, and computes in at least
float32 with autocast off. MMD is the maximum mean discrepancy: the distance between two samples'
means in a kernel's space. The default kernel is a Gaussian with a *pooled* bandwidth, which is the
mean squared distance over both samples together.

``as_features`` checks both samples and converts them to float32 or float64, and ``check_size``
refuses over 10,000 rows. ``as_label_matrices`` makes class indices one-hot, and gives labels the
features' dtype. ``as_result`` returns the value on the caller's device, and in float64 only if the
input was.
"""

import math

import torch
from torch import Tensor

from ckb_lightning.functional._arguments import (
    as_features,
    as_label_matrices,
    as_result,
    check_size,
    lift_to_zero,
    no_autocast,
)
from ckb_lightning.functional.distances import mmd
from ckb_lightning.kernels import GaussianKernel, Kernel, centred

#: The weight of the entropy in a transport plan, for costs whose mean is about 1.
_SINKHORN_REGULARISATION = 0.05
#: Sinkhorn's algorithm runs for this many iterations, with no test of convergence.
_SINKHORN_ITERATIONS = 100


def label_mmd(
    source_labels: Tensor, target_labels: Tensor, *, kernel: Kernel | None = None
) -> Tensor:
    """Return the squared MMD between two domains' labels, as in Luo and Ren (CVPR 2021).

    The gradient reaches float labels, so it pulls predictions towards the source's class shares.

    Args:
        source_labels: Integer class indices (n,), or floats (n, k) or (n,): probabilities or
            continuous values.
        target_labels: The target's m labels in any of those forms, usually a model's predictions.
        kernel: The kernel on labels. By default a Gaussian with a pooled bandwidth.

    Returns:
        A scalar, which is 0 if both domains have the same distribution of labels.

    Raises:
        ValueError: If the two forms do not match, or a domain has more than 10,000 samples.

    Example:
        >>> balanced, skewed = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 1, 1])
        >>> bool(label_mmd(balanced, balanced) < label_mmd(balanced, skewed))
        True
    """
    dtype = torch.promote_types(source_labels.dtype, target_labels.dtype)
    dtype = torch.promote_types(dtype, torch.float32)
    # The last two arguments are normally the features, and give only the row counts, the device and
    # the dtype. Here the labels stand in for them, as floats of at least 32 bits.
    source_matrix, target_matrix = as_label_matrices(
        source_labels, target_labels, source_labels.to(dtype), target_labels.to(dtype)
    )
    return mmd(source_matrix, target_matrix, kernel=kernel)


def coral(source: Tensor, target: Tensor) -> Tensor:
    """Return the Deep CORAL loss, which compares covariance matrices (Sun and Saenko, 2016).

    With the covariances $Σ$ normalised by $1/(n - 1)$, and the Frobenius norm:

    $$
    ‖Σ_s - Σ_t‖² / (4d²)
    $$

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).

    Returns:
        A scalar, which does not depend on the samples' means.

    Raises:
        ValueError: If the shapes do not match.

    Example:
        >>> features = torch.tensor([[-1.0], [1.0]])
        >>> float(coral(features, 2 * features))
        9.0
    """
    with no_autocast(source):
        source_rows, target_rows = as_features(source, target)
        centred_source = source_rows - source_rows.mean(0)
        centred_target = target_rows - target_rows.mean(0)
        difference = _covariance(centred_source) - _covariance(centred_target)
        # The mean over the d² entries supplies the formula's division by d².
        return as_result(difference.square().mean() / 4, source, target)


def classwise_mmd(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor,
    target_labels: Tensor,
    *,
    kernel: Kernel | None = None,
) -> Tensor:
    """Return the squared MMD between each class's two samples, averaged over the classes.

    A sample counts in each class by its probability. A class counts by the smaller of its shares
    in the two domains, so one that either domain lacks does not count.

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        source_labels: Class indices (n,), or probabilities (n, classes). They get no gradient.
        target_labels: The target's m labels in either form, usually a model's predictions.
        kernel: The kernel on features. By default a Gaussian with a pooled bandwidth.

    Returns:
        A scalar, which is 0 if the domains share no class.

    Raises:
        ValueError: If the shapes do not match, or a domain has more than 10,000 samples.

    Example:
        Unlike ``mmd``, it notices that two classes have changed places.

        >>> features, labels = torch.tensor([[0.0], [1.0]]), torch.tensor([0, 1])
        >>> bool(classwise_mmd(features, features, labels, 1 - labels) > 1)
        True
    """
    kernel = kernel or GaussianKernel()
    with no_autocast(source):
        source_rows, target_rows = as_features(source, target)
        check_size(source_rows, target_rows)
        source_labels, target_labels = as_label_matrices(
            source_labels.detach(), target_labels.detach(), source_rows, target_rows
        )

        # Column c of the weights subtracts the target's mean of class c from the source's.
        source_weights = source_labels / source_labels.sum(0).clamp_min(1e-12)
        target_weights = -target_labels / target_labels.sum(0).clamp_min(1e-12)
        signed_weights = torch.cat([source_weights, target_weights])
        gram = kernel(source_rows, target_rows)  # It is (n + m, n + m), with the source first.
        class_distances = ((gram @ signed_weights) * signed_weights).sum(0)
        if kernel.positive_definite:
            # Only rounding makes them negative. This raises them to 0, and keeps their gradient.
            class_distances = lift_to_zero(class_distances)

        class_weights = torch.minimum(source_labels.mean(0), target_labels.mean(0))
        distance = class_distances @ class_weights / class_weights.sum().clamp_min(1e-12)
        return as_result(distance, source, target)


def classwise_ot(
    source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor
) -> Tensor:
    """Return the optimal transport cost between each class's two samples, averaged over classes.

    Moving a sample costs its squared distance, divided by the mean squared distance over both
    domains. Plans come from 100 Sinkhorn iterations at regularisation 0.05, and are constant in
    the gradient. Only the classes that both domains have count.

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        source_labels: Class indices (n,), or probabilities (n, classes), which are made hard.
        target_labels: The target's m labels in either form, usually a model's predictions.

    Returns:
        A scalar, which is 0 if the domains share no class.

    Raises:
        ValueError: If the shapes do not match, or a domain has more than 10,000 samples.

    Example:
        >>> features, labels = torch.tensor([[0.0], [1.0]]), torch.tensor([0, 1])
        >>> float(classwise_ot(features, features, labels, 1 - labels))
        2.0
    """
    with no_autocast(source):
        source_rows, target_rows = as_features(source, target)
        check_size(source_rows, target_rows)
        source_labels, target_labels = as_label_matrices(
            source_labels, target_labels, source_rows, target_rows
        )

        cost = _relative_costs(source_rows, target_rows)
        is_same_class = source_labels.argmax(1)[:, None] == target_labels.argmax(1)
        plan = _class_plans(cost.detach(), is_same_class)
        # Each class's plan has the mass 1, so the total mass counts the shared classes.
        distance = (plan * cost).sum() / plan.sum().clamp_min(1)
        return as_result(distance, source, target)


def _covariance(centred_rows: Tensor) -> Tensor:
    degrees_of_freedom = max(len(centred_rows) - 1, 1)
    return centred_rows.T @ centred_rows / degrees_of_freedom


def _relative_costs(source: Tensor, target: Tensor) -> Tensor:
    """Return the squared distances from source to target, (n, m), in units of their pooled mean.

    That mean is over all pairs of rows, both within the domains and between them.
    """
    n_source = len(source)
    points = centred(torch.cat([source, target]))  # Their mean is subtracted.
    squared_norms = points.square().sum(1)
    squared_distances = (
        squared_norms[:n_source, None]
        + squared_norms[n_source:]
        - 2 * points[:n_source] @ points[n_source:].T
    )
    # For centred points, the mean squared distance is twice the mean squared norm.
    mean_squared_distance = 2 * squared_norms.detach().mean()
    return squared_distances / mean_squared_distance.clamp_min(1e-30)


def _class_plans(cost: Tensor, is_same_class: Tensor) -> Tensor:
    """Return every class's transport plan of mass 1, solved together as the blocks of one matrix.

    Args:
        cost: The cost of moving each source row to each target row, (n, m).
        is_same_class: Which of those pairs may be matched, (n, m).
    """
    cost = cost.double().masked_fill(~is_same_class, math.inf)
    # Taking off row and column minima leaves the plans as they are, and prevents underflow. A row
    # or column with no partner has an infinite minimum, for which 0 is taken off.
    for axis in (0, 1):
        cost = cost - cost.amin(axis, keepdim=True).nan_to_num(0, 0, 0)
    affinity = torch.exp(-cost / _SINKHORN_REGULARISATION)

    # A sample's mass is one over the size of its class in its own domain, or 0 if the other domain
    # lacks that class. A column sum of ``links`` is the size of that column's class in the source,
    # and a row sum is the size of that row's class in the target. After the division, a sample's
    # nonzero entries all equal its mass, and ``amax`` picks one.
    links = is_same_class.double()
    source_mass = (links / links.sum(0).clamp_min(1)).amax(1)
    target_mass = (links / links.sum(1, keepdim=True).clamp_min(1)).amax(0)

    # Sinkhorn's algorithm rescales the rows and the columns in turn, to give them those masses.
    target_scaling = target_mass
    for _ in range(_SINKHORN_ITERATIONS):
        source_scaling = source_mass / (affinity @ target_scaling).clamp_min(1e-200)
        target_scaling = target_mass / (source_scaling @ affinity).clamp_min(1e-200)
    return source_scaling[:, None] * affinity * target_scaling
