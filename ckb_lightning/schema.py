"""All that the model and the data say to each other: what one has, and what the other needs."""

from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor

Task = Literal["classification", "regression"]


@dataclass
class Schema:
    """What a model takes and gives, as plain data. It comes from the source, and is saved.

    Attributes:
        task: Classification or regression.
        kind: ``"images"`` are floats in [0, 1]. ``"vectors"`` are the numbers as they stand in
            the file. ``"tensors"`` are whatever a user's own dataset yields.
        shape: One input's shape. It is empty if a sample has several inputs.
        outputs: The class names, or the names of the predicted values.
        columns: A table's feature columns, in the order that the network takes them.
        mean: Each column's mean in the source. The network standardises with it.
        std: Each column's standard deviation in the source.
        label_mean: In regression, each label's mean in the source.
        label_std: In regression, each label's standard deviation in the source.
        scale: The typical deviation of vectors that are no table, if it is far from 1. With no
            backbone, the network divides them by it.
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
    scale: float = 1.0


class Embedder(Protocol):
    """Turns images into vectors, in a way that never changes."""

    def identity(self, shape: list[int]) -> tuple[dict[str, Tensor], str]:
        """The weights and the preprocessing, which name a cache."""

    def __call__(self, images: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Needs:
    """What a model asks of the data.

    Attributes:
        task: How to read the labels.
        image_size: Unless the user or the schema gives one.
        schema: The form that a model has already learnt.
        embedder: If the model would rather have embeddings than image files.
        answered: The target rows whose labels it was trained on, as each item's digest.
    """

    task: Task | None = None
    image_size: int = 224
    schema: Schema | None = None
    embedder: Embedder | None = None
    answered: dict[str, str] = field(default_factory=dict, hash=False)


@runtime_checkable
class Supplier(Protocol):
    """A DataModule that takes a model's needs, and says what it has."""

    def serve(self, needs: Needs) -> None: ...

    def offer(self) -> Schema | None: ...
