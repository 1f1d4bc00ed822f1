"""The types in which the benchmarks hold their data.

A model learns from a labelled *source* domain, and is adapted to a *target* domain. The benchmarks
know the target's labels too, and use them to score the model.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

#: The type of a domain's rows: an array, a tensor or a data frame.
Inputs = TypeVar("Inputs")


class LabelledDomain(NamedTuple, Generic[Inputs]):
    """The labelled rows of one domain. As a pair of inputs and labels, it can be a fit's source.

    Attributes:
        inputs: One row for each sample.
        labels: Each row's class as an integer or a bool, or its value as a float, (rows,).
    """

    inputs: Inputs
    labels: np.ndarray

    @property
    def is_classification(self) -> bool:
        """Whether the labels are classes, and not values."""
        return self.labels.dtype.kind != "f"

    @property
    def n_rows(self) -> int:
        return len(self.labels)


class SourceAndTarget(NamedTuple, Generic[Inputs]):
    """A source to learn from, and a target to adapt to."""

    source: LabelledDomain[Inputs]
    target: LabelledDomain[Inputs]


def concatenate(domains: list[LabelledDomain[np.ndarray]]) -> LabelledDomain[np.ndarray]:
    """Return one domain with the rows of all, in order."""
    inputs = np.concatenate([domain.inputs for domain in domains])
    labels = np.concatenate([domain.labels for domain in domains])
    return LabelledDomain(inputs, labels)
