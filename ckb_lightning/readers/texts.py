"""Texts. They travel as bytes, so that only the backbone has to know its tokeniser."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.readers.domain import Rows

#: Far more than any encoder here reads of a text.
MOST_BYTES = 8192


class TextRows(Rows):
    """Each row is UTF-8, padded with zeros."""

    kind = "texts"

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts, self.shape = texts, [MOST_BYTES]

    def __len__(self) -> int:
        return len(self.texts)

    def encoded(self, index: int) -> bytes:
        return self.texts[index].replace("\0", " ").encode(errors="replace")[:MOST_BYTES]

    def take(self, indices: np.ndarray) -> Tensor:
        rows = b"".join(self.encoded(index).ljust(MOST_BYTES, b"\0") for index in indices)
        return torch.frombuffer(bytearray(rows), dtype=torch.uint8).view(-1, MOST_BYTES)
