"""How far apart two samples are, and whether chance explains it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ckb_lightning.functional import _arguments as arguments
from ckb_lightning.functional import mmd
from ckb_lightning.functional._grams import bures_from_gram, mmd_from_gram
from ckb_lightning.kernels import GaussianKernel
from ckb_lightning.metrics import ConditionalKernelBures

__all__ = ["Comparison", "compare"]

_MOST_FOR_MMD = 5000


@dataclass
class Comparison:
    """A squared distance, and the p-value of the hypothesis that there is no shift."""

    value: float
    p_value: float


@torch.no_grad()
def compare(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor | None = None,
    target_labels: Tensor | None = None,
    *,
    epsilon: float = 1e-2,
    permutations: int = 199,
    test_size: int = 300,
    seed: int = 0,
) -> dict[str, Comparison]:
    """``mmd``, ``kernel_bures`` and, given both domains' labels, ``ckb``.

    The values use every sample, or for MMD up to 5,000 a domain. The permutation tests use up to
    ``test_size`` a domain. CKB's test swaps samples only within a class, so different class shares
    alone are no shift. Continuous labels are grouped by k-means for this, which is approximate.

    Args:
        source: Features, (n, d).
        target: Features, (m, d).
        source_labels: Class indices (n,), or floats (n, k) or (n,).
        target_labels: The same for the target.
        epsilon: CKB's regulariser ε.
        permutations: The smallest p-value is 1 / (permutations + 1).
        test_size: More samples find smaller shifts, at a cubic cost.
        seed: Of the samples and the permutations.
    """
    if permutations < 1 or test_size < 2:
        raise ValueError(
            f"Need permutations ≥ 1 and test_size ≥ 2, got {permutations}, {test_size}."
        )
    generator = torch.Generator().manual_seed(seed)
    source, target = arguments.features(source.cpu(), target.cpu())
    orders = [torch.randperm(len(x), generator=generator) for x in (source, target)]
    s, t = source[orders[0]], target[orders[1]]
    kernel, n = GaussianKernel(), min(len(s), test_size)
    gram = kernel(s[:n], t[:test_size])

    def p_value(statistic: Callable[[Tensor], Tensor], groups: Tensor) -> float:
        observed, places = statistic(torch.arange(len(gram))), groups.argsort(stable=True)
        count = 1
        for _ in range(permutations):
            shuffled = torch.randperm(len(gram), generator=generator)
            order = torch.empty_like(places)
            order[places] = shuffled[groups[shuffled].argsort(stable=True)]
            count += bool(statistic(order) >= observed - 1e-6)
        return count / (permutations + 1)

    def whole(first: Tensor, second: Tensor) -> float:
        metric = ConditionalKernelBures(epsilon=epsilon, sync_on_compute=False)
        metric.update(s, t, first, second)
        return float(metric.compute())

    one_group = torch.zeros(len(gram))
    results = {
        "mmd": Comparison(
            float(mmd(s[:_MOST_FOR_MMD], t[:_MOST_FOR_MMD])),
            p_value(lambda order: mmd_from_gram(gram[order][:, order], n), one_group),
        ),
        "kernel_bures": Comparison(
            whole(torch.zeros(len(s)), torch.zeros(len(t))),  # Equal labels condition on nothing.
            p_value(lambda order: bures_from_gram(gram[order][:, order], n), one_group),
        ),
    }
    if source_labels is not None and target_labels is not None:
        y_s, y_t = arguments.labels(source_labels, target_labels, source, target)
        y_s, y_t = y_s[orders[0]], y_t[orders[1]]
        labels = kernel(y_s[:n], y_t[:test_size])

        def conditional(order: Tensor) -> Tensor:
            return bures_from_gram(gram[order][:, order], n, labels[order][:, order], epsilon)

        groups = _groups(torch.cat([y_s[:n], y_t[:test_size]]), source_labels.is_floating_point())
        results["ckb"] = Comparison(whole(y_s, y_t), p_value(conditional, groups))
    return results


def _groups(labels: Tensor, continuous: bool) -> Tensor:
    distinct, groups = labels.unique(dim=0, return_inverse=True)
    most = max(len(labels) // 10, 1)
    if not continuous or len(distinct) <= most:
        return groups
    from sklearn.cluster import KMeans

    return torch.as_tensor(KMeans(most, n_init=1, random_state=0).fit_predict(labels.numpy()))
