"""Texts as a data set's inputs, and a test of whether they are in English.

Texts travel as tensors of bytes, so that only the *backbone*, the pretrained network that embeds
them, has to know its tokeniser.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.schema import TEXT_BYTES
from ckb_lightning.readers.domain import Rows

#: Matches a run of letters of any alphabet, such as "café". Digits and underscores end it.
_WORD = re.compile(r"[^\W\d_]+")

#: The language is judged from at most this many texts, which are evenly spaced.
_MAX_SAMPLED_TEXTS = 2000
#: For texts to be English, stop words such as "the" must make up at least this fraction of all
#: their words.
_MIN_STOP_WORDS_OVERALL = 0.25
#: One text is foreign if stop words make up less than this fraction of its words.
_MIN_STOP_WORDS_IN_TEXT = 0.15
#: A text of fewer words than this is not judged by its stop words.
_MIN_WORDS_TO_JUDGE = 12
#: Texts still count as English with up to this fraction of foreign ones among them.
_MAX_FOREIGN_TEXTS = 0.03

#: A text in over this fraction of the rows is a stock phrase, and its rows are no copies.
_STOCK_PHRASE_FRACTION = 0.02
#: Up to this many rows of one text are copies however short the table is, as several people may
#: each have labelled it.
_MAX_COPIES_IN_SHORT_TABLE = 10


class TextRows(Rows):
    """Texts, each with any other columns of its table, as rows of bytes.

    A row is the text in UTF-8, cut or padded with zeros to ``TEXT_BYTES``, and then the raw bytes
    of its float32 columns. ``TEXT_BYTES`` is far more than a backbone reads. This implements
    ``Rows``, from which loaders ``take`` a batch as uint8.

    Args:
        texts: One text for each row.
        columns: The table's other columns as numbers, (rows, columns). By default there are none.
    """

    kind = "texts"

    def __init__(self, texts: Sequence[str], columns: np.ndarray | None = None) -> None:
        if columns is None:
            columns = np.empty((len(texts), 0))
        self.texts = texts
        self.columns = np.asarray(columns, np.float32)
        column_bytes = self.columns.itemsize * self.columns.shape[1]
        self.shape = [TEXT_BYTES + column_bytes]

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: np.ndarray) -> Tensor:
        rows = []
        for index in indices:
            padded_text = self.utf8_bytes(index).ljust(TEXT_BYTES, b"\0")
            rows.append(padded_text + self.columns[index].tobytes())
        # torch warns of a buffer that cannot be written to, as ``bytes`` cannot.
        buffer = bytearray(b"".join(rows))
        return torch.frombuffer(buffer, dtype=torch.uint8).view(-1, *self.shape)

    def encoded_columns(self) -> np.ndarray:
        """Return the table's other columns as numbers, (rows, columns), without the texts."""
        return self.columns

    def utf8_bytes(self, index: int) -> bytes:
        """Return one text in UTF-8, cut to ``TEXT_BYTES`` and not padded."""
        text = self.texts[index].replace("\0", " ")  # A zero byte would be taken for padding.
        # A character that UTF-8 cannot hold, which is a lone surrogate, becomes "?".
        return text.encode(errors="replace")[:TEXT_BYTES]


def group_repeats(texts: Sequence[str]) -> np.ndarray | None:
    """Return a group for each row (rows,), which a text's copies share, or None with no copies.

    A split keeps a group on one side, so that no model is scored on a text that it has learnt.

    Example:
        >>> group_repeats(["fine", "poor", "fine"]).tolist()
        ['0', '1', '0']
    """
    text_of_row, _ = pd.factorize(np.array(texts, dtype=object))
    _, first_rows, counts = np.unique(text_of_row, return_index=True, return_counts=True)
    max_copies = max(_STOCK_PHRASE_FRACTION * len(texts), _MAX_COPIES_IN_SHORT_TABLE)
    has_copies = (counts > 1) & (counts <= max_copies)
    if not has_copies.any():
        return None

    groups = np.where(has_copies[text_of_row], first_rows[text_of_row], np.arange(len(texts)))
    return groups.astype(str).astype(object)


def is_english(texts: Sequence[str]) -> bool:
    """Return whether texts are plainly English, so that a backbone for English alone will do.

    English stop words must make up much of all the words, and hardly any text may look foreign. A
    text looks foreign if it is long and has few stop words, or if most of its words are not ASCII.

    Example:
        >>> is_english(["This is one of the best books that I have read."])
        True
        >>> is_english(["Das ist eines der besten Bücher, die ich gelesen habe."])
        False
    """
    # The import is here so that scikit-learn's text module is loaded only when it is needed.
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    stride = len(texts) // _MAX_SAMPLED_TEXTS + 1
    sample = texts[::stride]

    total_words = 0
    total_stop_words = 0
    n_foreign_texts = 0
    for text in sample:
        words = _WORD.findall(text.lower())
        n_stop_words = sum(word in ENGLISH_STOP_WORDS for word in words)
        total_words += len(words)
        total_stop_words += n_stop_words
        if _looks_foreign(words, n_stop_words):
            n_foreign_texts += 1

    has_enough_stop_words = total_stop_words >= _MIN_STOP_WORDS_OVERALL * total_words
    has_few_foreign_texts = n_foreign_texts <= _MAX_FOREIGN_TEXTS * len(sample)
    return has_enough_stop_words and has_few_foreign_texts


def _looks_foreign(words: list[str], n_stop_words: int) -> bool:
    """Return whether one text is long and has few stop words, or has mostly non-ASCII words."""
    is_long = len(words) >= _MIN_WORDS_TO_JUDGE
    if is_long and n_stop_words < _MIN_STOP_WORDS_IN_TEXT * len(words):
        return True
    n_non_ascii = sum(not word.isascii() for word in words)
    return n_non_ascii > len(words) / 2
