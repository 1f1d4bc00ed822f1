"""What a model takes and gives. It is worked out from the source and saved with the model."""

from dataclasses import dataclass, field
from typing import Literal

Task = Literal["classification", "regression"]


@dataclass
class Schema:
    """Plain data only.

    Attributes:
        task: Classification or regression.
        kind: ``"images"`` are floats in [0, 1]. ``"vectors"`` are the numbers as they stand in
            the file. ``"tensors"`` are whatever a user's own dataset yields.
        shape: One input's shape.
        outputs: The class names, or the names of the predicted values.
        columns: A table's feature columns, in the order that the network takes them.
        mean: Each column's mean in the source. The network standardises with it.
        std: Each column's standard deviation in the source.
        label_mean: In regression, each label's mean in the source.
        label_std: In regression, each label's standard deviation in the source.
    """

    task: Task
    kind: Literal["images", "vectors", "tensors"]
    shape: list[int]
    outputs: list[str]
    columns: list[str] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    label_mean: list[float] = field(default_factory=list)
    label_std: list[float] = field(default_factory=list)
