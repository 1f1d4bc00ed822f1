"""Telling whether a regression's target labels are on the scale of the source's labels.

The *source* is the labelled data that a model learns from, and the *target labels* are the few true
values that a user gives for the data to predict. Labels in another unit, or without a logarithm
that the source's have had, would teach the model nonsense. The target may still be shifted by a few
of the source's standard deviations, which are called *deviations* here.
"""

import numpy as np

from ckb_lightning.core.schema import Schema

#: Half of the labels may not lie further than this many deviations from the source's mean. No
#: shift that a model could adapt to is so large.
_MAX_TYPICAL_DEVIATIONS = 10
#: No label may lie further than this many deviations. A long tail reaches a few tens.
_MAX_DEVIATIONS = 100
#: Labels are in a larger unit if both their size and their spread are this many times smaller than
#: the source's. A shift changes the size alone.
_MAX_SHRINKAGE = 20
#: The spread of the labels is judged only if they have this many different values.
_MIN_DISTINCT_VALUES = 5


def describe_other_scale(table_name: str, values: np.ndarray, schema: Schema) -> str | None:
    """Return a message if some output's labels are not on the source's scale, and else None.

    Args:
        table_name: How the message refers to the labels.
        values: The target labels (labelled rows, outputs).
        schema: The model's outputs, with the mean and the deviation of each in the source. A model
            that records none accepts any labels.
    """
    if not schema.label_mean:
        return None

    outputs = zip(schema.outputs, values.T, schema.label_mean, schema.label_std, strict=True)
    for name, labels, mean, deviation in outputs:
        if _lie_far_out(labels, mean, deviation) or _are_shrunk(labels, mean, deviation):
            of_output = f" of '{name}'" if len(schema.outputs) > 1 else ""
            return (
                f"The labels{of_output} in {table_name} are on another scale than the source's: "
                f"they run from {labels.min():.4g} to {labels.max():.4g}, and the source's have a "
                f"mean of {mean:.4g} and a standard deviation of {deviation:.4g}. Give them in the "
                "source's unit, and transformed as its labels were, such as by a logarithm. If "
                "they are right as they are, add those rows to the source of a new fit instead."
            )
    return None


def _lie_far_out(labels: np.ndarray, mean: float, deviation: float) -> bool:
    """Return whether half of the labels are far from the source's mean, or any is very far."""
    distances = np.abs(labels - mean) / deviation
    return bool(np.median(distances) > _MAX_TYPICAL_DEVIATIONS or distances.max() > _MAX_DEVIATIONS)


def _are_shrunk(labels: np.ndarray, mean: float, deviation: float) -> bool:
    """Return whether the labels huddle near 0, as prices in thousands do beside plain prices."""
    source_reaches_zero = abs(mean) <= deviation  # Small labels are then ordinary ones.
    if source_reaches_zero or len(np.unique(labels)) < _MIN_DISTINCT_VALUES:
        return False
    is_small = np.median(np.abs(labels)) * _MAX_SHRINKAGE < abs(mean)
    is_narrow = labels.std() * _MAX_SHRINKAGE < deviation
    return bool(is_small and is_narrow)
