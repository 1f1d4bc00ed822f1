"""How far apart two samples are, and whether chance explains it.

Each distance comes with a permutation test, which deals the rows to the two domains at random many
times, and counts how often they then lie as far apart as the real domains do.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ckb_lightning.core.defaults import DEFAULT_EPSILON
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.functional import mmd
from ckb_lightning.functional._arguments import as_features, as_label_matrices
from ckb_lightning.functional._grams import bures_from_gram, mmd_from_gram
from ckb_lightning.kernels import GaussianKernel
from ckb_lightning.metrics import ConditionalKernelBures

__all__ = ["Comparison", "compare"]

#: The value of the MMD uses at most this many samples of each domain.
_MAX_MMD_SAMPLES = 5000
#: A permuted distance that falls short of the observed one by less than this counts as a tie.
_TIE_TOLERANCE = 1e-6
#: Continuous labels are clustered into groups of this many rows on average.
_ROWS_PER_GROUP = 10


@dataclass
class Comparison:
    """The result of comparing two samples by one distance.

    Attributes:
        value: The squared distance.
        p_value: The p-value of the hypothesis that there is no shift.
    """

    value: float
    p_value: float


@torch.no_grad()
def compare(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor | None = None,
    target_labels: Tensor | None = None,
    *,
    epsilon: float = DEFAULT_EPSILON,
    permutations: int = 199,
    test_size: int = 300,
    seed: int = 0,
) -> dict[str, Comparison]:
    """Measure the distances between two samples, and test each of them for a shift.

    The distances are the maximum mean discrepancy (MMD), kernel Bures, and Conditional Kernel
    Bures (CKB). Their values use every sample, or for MMD up to 5,000 a domain. The tests compute
    a distance for every permutation, so they use a smaller random sample, of ``test_size``.

    CKB's test swaps samples only within a class, so different class shares alone are no shift.
    If both domains' labels are floats, k-means groups the labels for this, which is approximate.
    Beside class indices, the test takes a row of probabilities to be of its likeliest class.

    Args:
        source: The source's features, (n, d).
        target: The target's features, (m, d).
        source_labels: Class indices (n,), or floats (n, k) or (n,).
        target_labels: The target's m labels, in any of those forms.
        epsilon: CKB's regulariser ε.
        permutations: How many each test draws. The smallest p-value is 1 / (permutations + 1).
        test_size: The most samples of a domain that the tests use. More find smaller shifts, at a
            cubic cost.
        seed: The seed for drawing the samples and the permutations.

    Returns:
        A ``Comparison`` under ``"mmd"``, under ``"kernel_bures"`` and, if both domains' labels
        are given, under ``"ckb"``.

    Raises:
        ValueError: If ``permutations`` is below 1, ``test_size`` is below 2, or the shapes do not
            match.

    Example:
        >>> source = torch.randn(30, 2)
        >>> results = compare(source, source + 10, permutations=19)
        >>> results["mmd"].p_value
        0.05
    """
    if permutations < 1 or test_size < 2:
        raise ValueError(
            f"Need permutations ≥ 1 and test_size ≥ 2, got {permutations}, {test_size}."
        )
    # ``as_features`` checks the shapes, and converts both samples to float32 or both to float64.
    # All the work is done on the CPU, where the random generator is.
    source, target = as_features(source.cpu(), target.cpu())

    # After a shuffle, the first rows of a domain are a random sample of it.
    generator = torch.Generator().manual_seed(seed)
    source_order = torch.randperm(len(source), generator=generator)
    target_order = torch.randperm(len(target), generator=generator)
    source = source[source_order]
    target = target[target_order]
    tests = _PermutationTests(source[:test_size], target[:test_size], permutations, generator)

    results = {}
    distance = float(mmd(source[:_MAX_MMD_SAMPLES], target[:_MAX_MMD_SAMPLES]))
    results["mmd"] = Comparison(distance, tests.unconditional_p_value(mmd_from_gram))

    # Equal labels condition on nothing, which turns CKB into kernel Bures.
    distance = _ckb(source, target, torch.zeros(len(source)), torch.zeros(len(target)), epsilon)
    # Given no labels, ``bures_from_gram`` is kernel Bures too.
    results["kernel_bures"] = Comparison(distance, tests.unconditional_p_value(bures_from_gram))

    if source_labels is None or target_labels is None:
        return results
    are_continuous = source_labels.is_floating_point() and target_labels.is_floating_point()
    are_mixed = source_labels.is_floating_point() != target_labels.is_floating_point()
    # Class indices become one-hot rows. The features only give the row counts and the dtype.
    source_labels, target_labels = as_label_matrices(source_labels, target_labels, source, target)
    source_labels = source_labels[source_order]
    target_labels = target_labels[target_order]

    distance = _ckb(source, target, source_labels, target_labels, epsilon)
    if are_mixed:
        # Only rows with equal labels swap, and probabilities would not equal a one-hot row. So for
        # the test, ``hard_labels`` makes each row one-hot at its likeliest class.
        source_labels = CLASSIFICATION.hard_labels(source_labels)
        target_labels = CLASSIFICATION.hard_labels(target_labels)
    p_value = tests.conditional_p_value(
        source_labels[:test_size], target_labels[:test_size], are_continuous, epsilon
    )
    results["ckb"] = Comparison(distance, p_value)
    return results


def _ckb(
    source: Tensor, target: Tensor, source_labels: Tensor, target_labels: Tensor, epsilon: float
) -> float:
    """Return CKB² by way of the torchmetrics class, which takes any number of samples.

    The value is exact for a few thousand samples, and an estimate beyond that.
    """
    # Without the sync, the metric does not gather the rows of other processes in a distributed run.
    metric = ConditionalKernelBures(epsilon=epsilon, sync_on_compute=False)
    metric.update(source, target, source_labels, target_labels)
    return float(metric.compute())


class _PermutationTests:
    """Permutation tests on two samples, which share one Gram matrix of all their rows.

    The first ``n_source`` rows of that matrix count as the source, in all the ``..._from_gram``
    functions. So reordering its rows and columns deals the samples to the domains anew, with no
    kernel to compute again.
    """

    def __init__(
        self, source: Tensor, target: Tensor, permutations: int, generator: torch.Generator
    ) -> None:
        self.kernel = GaussianKernel()
        self.gram = self.kernel(source, target)  # It is (n + m, n + m), with the source first.
        self.n_source = len(source)
        self.permutations = permutations
        self.generator = generator

    def unconditional_p_value(self, distance_from_gram: Callable[[Tensor, int], Tensor]) -> float:
        """Return the p-value of a distance that ignores labels. Any two rows may swap."""

        def distance(order: Tensor) -> Tensor:
            return distance_from_gram(_reordered(self.gram, order), self.n_source)

        one_group = torch.zeros(len(self.gram))
        return self._p_value(distance, one_group)

    def conditional_p_value(
        self, source_labels: Tensor, target_labels: Tensor, are_continuous: bool, epsilon: float
    ) -> float:
        """Return the p-value of CKB. Only rows with like labels may swap."""
        label_gram = self.kernel(source_labels, target_labels)

        def distance(order: Tensor) -> Tensor:
            gram = _reordered(self.gram, order)
            return bures_from_gram(gram, self.n_source, _reordered(label_gram, order), epsilon)

        groups = _label_groups(torch.cat([source_labels, target_labels]), are_continuous)
        return self._p_value(distance, groups)

    def _p_value(self, distance: Callable[[Tensor], Tensor], groups: Tensor) -> float:
        """Return the fraction of row orders whose distance is at least the real order's."""
        observed = distance(torch.arange(len(self.gram)))
        n_as_large = 1  # The real order counts too.
        for _ in range(self.permutations):
            order = _shuffle_within_groups(groups, self.generator)
            if distance(order) >= observed - _TIE_TOLERANCE:
                n_as_large += 1
        return n_as_large / (self.permutations + 1)


def _reordered(gram: Tensor, order: Tensor) -> Tensor:
    return gram[order][:, order]


def _shuffle_within_groups(groups: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random order of the rows, in which each position gets a row of its own group."""
    shuffled_rows = torch.randperm(len(groups), generator=generator)
    # Both lists are sorted by group, so they pair each position with a random row of its group.
    rows_by_group = shuffled_rows[groups[shuffled_rows].argsort(stable=True)]
    positions_by_group = groups.argsort(stable=True)

    order = torch.empty_like(positions_by_group)
    order[positions_by_group] = rows_by_group
    return order


def _label_groups(labels: Tensor, are_continuous: bool) -> Tensor:
    """Return a group for each row of ``labels``, within which rows may swap.

    Each distinct label is a group. Continuous labels with too many distinct values would leave
    nothing to swap, so they are clustered instead.
    """
    distinct_labels, groups = labels.unique(dim=0, return_inverse=True)
    max_groups = max(len(labels) // _ROWS_PER_GROUP, 1)
    if not are_continuous or len(distinct_labels) <= max_groups:
        return groups

    from sklearn.cluster import KMeans

    k_means = KMeans(max_groups, n_init=1, random_state=0)
    return torch.as_tensor(k_means.fit_predict(labels.numpy()))
