"""Texts. They travel as bytes, so that only the backbone has to know its tokeniser."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.schema import TEXT_BYTES
from ckb_lightning.readers.domain import Rows


class TextRows(Rows):
    """Each row is UTF-8, padded with zeros, and then the bytes of a table's other ``columns``."""

    kind = "texts"

    def __init__(self, texts: Sequence[str], columns: np.ndarray | None = None) -> None:
        self.texts = texts
        self.columns = np.asarray(
            np.empty((len(texts), 0)) if columns is None else columns, np.float32
        )
        self.shape = [TEXT_BYTES + 4 * self.columns.shape[1]]

    def __len__(self) -> int:
        return len(self.texts)

    def numbers(self) -> np.ndarray:
        return self.columns

    def encoded(self, index: int) -> bytes:
        return self.texts[index].replace("\0", " ").encode(errors="replace")[:TEXT_BYTES]

    def take(self, indices: np.ndarray) -> Tensor:
        rows = (
            self.encoded(i).ljust(TEXT_BYTES, b"\0") + self.columns[i].tobytes() for i in indices
        )
        return torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.uint8).view(-1, *self.shape)


def is_english(texts: Sequence[str]) -> bool:
    """Whether English stop words make up much of the whole, and some of nearly every long text."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    sample = [re.findall(r"[^\W\d_]+", text.lower()) for text in texts[:: len(texts) // 2000 + 1]]
    counts = np.array([(len(x), sum(word in ENGLISH_STOP_WORDS for word in x)) for x in sample])
    words, common = counts.reshape(-1, 2).T
    foreign = (words >= 12) & (common < 0.15 * words)
    foreign |= np.array([2 * sum(not word.isascii() for word in x) > len(x) for x in sample], bool)
    return bool(common.sum() >= 0.25 * words.sum() and foreign.sum() <= 0.03 * len(sample))
