"""Recognising the target rows whose labels a model was trained on, so that no score counts them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.data.cache import digest
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import UNLABELLED


def digests(domain: Domain, rows: Sequence[int]) -> dict[str, str]:
    """By item. A dataset may transform its rows at random, so only its length stands for them."""
    if domain.items is None and not domain.rows.in_memory:
        return dict.fromkeys(map(domain.item, rows), str(len(domain)))
    contents = (domain.rows.take(np.array([row])).numpy().tobytes() for row in rows)
    return {domain.item(row): digest(data).hex() for row, data in zip(rows, contents, strict=True)}


def recognised(domain: Domain, answered: Mapping[str, str]) -> list[int]:
    """The rows that have both the name and the content of one that was trained on."""
    rows = [row for row in range(len(domain) * bool(answered)) if domain.item(row) in answered]
    found = digests(domain, rows)
    return [row for row in rows if found[domain.item(row)] == answered[domain.item(row)]]


def without(labels: Tensor, rows: Sequence[int]) -> Tensor:
    blank = torch.nan if labels.is_floating_point() else UNLABELLED
    return labels.index_fill(0, torch.tensor(rows, dtype=torch.long), blank)
