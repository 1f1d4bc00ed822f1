"""Groups of rows that belong together, such as one patient's visits.

The rows of a group resemble each other. So a split has to keep them on one side, and a mean over
them is less certain than their number suggests.
"""

import numpy as np
import pandas as pd


def first_members(groups: np.ndarray) -> np.ndarray:
    """Return for each row the index of the first row of its group.

    Example:
        >>> first_members(np.array(["ann", "bo", "ann", "cy"])).tolist()
        [0, 1, 0, 3]
    """
    codes, _ = pd.factorize(groups, use_na_sentinel=False)  # NaN is a name like any other.
    _, first_of_group = np.unique(codes, return_index=True)
    return first_of_group[codes]


def mean_group_size(groups: np.ndarray) -> float:
    """Return the size of a row's group, as a mean over the rows.

    Example:
        >>> mean_group_size(np.array(["ann", "bo", "ann", "cy"]))
        1.5
    """
    sizes = np.bincount(first_members(groups))
    return float(np.square(sizes).sum() / len(groups))


def design_effect(values: np.ndarray, groups: np.ndarray | None) -> float:
    """Return how many rows it takes to tell as much about a mean as one independent row would.

    It is Kish's design effect: the mean's variance if whole groups are drawn, over its variance if
    single rows are. Dividing a number of rows by it gives the *effective* number. It is at least 1.

    Args:
        values: A number for each row, such as whether it is predicted correctly, (rows,).
        groups: Each row's group, (rows,). With None, the rows are independent.

    Example:
        >>> round(design_effect(np.repeat([0, 1] * 50, 4), groups=np.repeat(np.arange(100), 4)))
        4
    """
    if groups is None or len(values) < 2:
        return 1.0
    codes, names = pd.factorize(groups, use_na_sentinel=False)
    # This is the effect if each group's rows are all alike. It is taken where the values cannot
    # show how alike they are.
    largest_effect = mean_group_size(groups)

    deviations = values - np.mean(values)
    if len(names) < 2 or not deviations.any():
        return largest_effect

    group_sums = np.bincount(codes, weights=deviations)
    between_groups = np.square(group_sums).sum() * len(names) / (len(names) - 1)
    between_rows = np.square(deviations).sum() * len(values) / (len(values) - 1)
    return float(np.clip(between_groups / between_rows, 1, largest_effect))
