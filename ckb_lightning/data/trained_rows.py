"""Recognising the target rows whose labels a model was trained on, so that no score counts them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import warn
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.data.preparation import Prepared
from ckb_lightning.readers.domain import ArrayRows, Domain
from ckb_lightning.readers.target_labels import row_digests


def digests(domain: Domain, rows: Sequence[int]) -> dict[str, str]:
    """Each row's, by its name if it is an image file or a dataset's, and else by itself."""
    found = _contents(domain, rows)
    return dict(zip(found if _by_content(domain) else map(domain.item, rows), found, strict=True))


def recognised(domain: Domain, trained_on: Mapping[str, str]) -> list[int]:
    """The rows that were trained on, wherever they stand now."""
    if not trained_on:
        return []
    rows, known = range(len(domain)), set(trained_on.values())
    chosen = [row for row in rows if _by_content(domain) or domain.item(row) in trained_on]
    return [row for row, x in zip(chosen, _contents(domain, chosen), strict=True) if x in known]


def copies(source: Prepared, target: Prepared, name: str) -> list[int]:
    """The target's rows that the source has too, if there are more than chance would give.

    A table of a few categories repeats itself. The share of the source's rows that occur once is
    how often a new row would be unseen (Good, 1953).
    """
    if not all(x.digests or isinstance(x.rows, ArrayRows) for x in (source, target)):
        return []
    known, found = pd.Series(source.keys), pd.Series(target.keys)
    shared, repeats = found.isin(known).to_numpy(), known.duplicated(keep=False).mean()
    luck = 3 * np.sqrt(repeats * (1 - repeats) * (2 / len(known) + 1 / len(found)))
    if shared.mean() <= min(1.5 * repeats, (1 + repeats) / 2) + luck:
        return []
    warn(
        f"{shared.sum():,} of the {len(found):,} rows of {name} are in the source too, so no score "
        "counts them. To score the model, give it rows that it has not seen."
    )
    return target.order[shared].tolist()


def _by_content(domain: Domain) -> bool:
    return domain.rows.in_memory or domain.rows.kind == "texts"


def _contents(domain: Domain, rows: Sequence[int]) -> list[str]:
    """A dataset may transform its rows at random, so only its length stands for them."""
    if domain.items is None and not _by_content(domain):
        return [str(len(domain))] * len(rows)
    return row_digests(domain, rows)


def without(labels: Tensor, rows: Sequence[int]) -> Tensor:
    blank = torch.nan if labels.is_floating_point() else UNLABELLED
    return labels.index_fill(0, torch.tensor(rows, dtype=torch.long), blank)
