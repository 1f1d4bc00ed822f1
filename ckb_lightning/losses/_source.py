"""Recent backbone embeddings of the source, class by class."""

import torch
from torch import Tensor

from ckb_lightning.losses._memory import MOST_SLOTS, rooted
from ckb_lightning.losses.term import CleanView


class SourceMemory:
    """Each class has as many slots as any other, so that a rare one is not lost.

    All state is in ``tensors``, under names that ``Memory`` does not use.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    @staticmethod
    def initial(like: CleanView) -> dict[str, Tensor]:
        width, classes = like.embeddings.shape[1], like.scores.shape[1]
        slots = min(max(MOST_SLOTS // classes, 16), 256)
        return {
            "source_rows": like.scores.new_zeros(classes, slots, width, dtype=torch.float16),
            "source_keys": like.keys.new_zeros(classes, slots),
            "source_written": like.keys.new_zeros(classes),
        }

    def write(self, view: CleanView, classes: Tensor) -> None:
        keys, written = self.tensors["source_keys"], self.tensors["source_written"]
        members = classes[:, None] == torch.arange(len(written), device=classes.device)
        places = ((written + members.cumsum(0) - 1) * members).sum(1) % keys.shape[1]
        self.tensors["source_rows"][classes, places] = rooted(view.embeddings).nan_to_num().half()
        keys[classes, places] = view.keys
        written.add_(members.sum(0))

    def read(self) -> tuple[Tensor, Tensor]:
        """The embeddings and their classes, with each sample once."""
        keys, order = self.tensors["source_keys"].sort(stable=True)
        first = keys.diff(prepend=keys[:, :1] - 1) != 0
        classes, places = (first & (order < self.tensors["source_written"][:, None])).nonzero().T
        return self.tensors["source_rows"][classes, order[classes, places]].float(), classes
