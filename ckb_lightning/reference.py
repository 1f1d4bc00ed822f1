"""What a checkpoint knows of its data: aggregates, and never a row."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

#: The levels of the quantiles. The least and the greatest value would each be one row's.
LEVELS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
#: An aggregate of fewer distinct rows would nearly give them away, and is NaN.
_FEWEST_IN_DOMAIN, _FEWEST_IN_CLASS = 20, 5


@dataclass(frozen=True)
class Reference:
    """From a sample of each domain's vectors, as the network takes them.

    Those are a table's encoded columns, or a frozen backbone's embeddings. An image that is not
    embedded has the mean and the deviation of each channel.

    Attributes:
        rows: Each domain's full number of rows, by ``"source"`` and ``"target"``.
        quantiles: Each domain's, (levels, columns).
        class_counts: The sample's source rows in each class. It is empty in regression.
        class_means: Of those rows, (classes, columns).
        class_deviations: Their standard deviations.
    """

    rows: dict[str, int]
    quantiles: dict[str, Tensor]
    class_counts: list[int]
    class_means: Tensor
    class_deviations: Tensor

    @classmethod
    def of(
        cls, rows: dict[str, int], samples: dict[str, Tensor], labels: Tensor | None, classes: int
    ) -> Self:
        """``labels`` are the class indices of the source's sample, if there are any."""
        quantiles = {n: _quantiles(_enough(x, _FEWEST_IN_DOMAIN)) for n, x in samples.items()}
        if labels is None:
            return cls(rows, quantiles, [], torch.empty(0, 0), torch.empty(0, 0))
        members = [samples["source"][labels == number] for number in range(classes)]
        moments = [torch.std_mean(_enough(x, _FEWEST_IN_CLASS), 0) for x in members]
        deviations, means = map(torch.stack, zip(*moments, strict=True))
        return cls(rows, quantiles, list(map(len, members)), means, deviations)


def _quantiles(sample: Tensor) -> Tensor:
    """Each is midway between two values. NumPy sorts many times faster than torch."""
    ordered = np.sort(sample.T.contiguous().numpy())
    places = (np.array(LEVELS) * (len(sample) - 1)).astype(int)
    return torch.tensor((ordered[:, places] + ordered[:, places + 1]).T / 2)


def _enough(sample: Tensor, fewest: int) -> Tensor:
    distinct = len(sample.square().sum(1).add(sample.sum(1)).unique())
    return sample if distinct >= fewest else sample.new_full((2, sample.shape[1]), torch.nan)
