"""One pass over a domain before training: to find bad images, and to embed what is frozen."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from tqdm.auto import tqdm

from ckb_lightning.core.distributed import rank_and_size
from ckb_lightning.core.errors import InputError, listing, warn
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.robust import row_keys
from ckb_lightning.core.schema import Embedder
from ckb_lightning.core.spelling import setting
from ckb_lightning.data.cache import Entry, FeatureCache, digest, file_digest
from ckb_lightning.readers.domain import ArrayRows, Domain, Rows
from ckb_lightning.readers.images import ImageRows
from ckb_lightning.readers.texts import TextRows

_KEPT_BYTES = 2**30


@dataclass
class Prepared:
    """A domain's rows in their fastest form, and the indices of the readable ones.

    Images are ordered by a digest of their pixels. Training then depends on neither file names
    nor folders, which in a target would reveal its labels.
    """

    rows: Rows
    order: np.ndarray
    digests: list[bytes] | None = None

    @cached_property
    def keys(self) -> np.ndarray:
        """In ``order``. Rows that are known to have the same content have the same."""
        if self.digests is not None:
            return np.array(self.digests, object)
        return row_keys(self.rows.array) if isinstance(self.rows, ArrayRows) else self.order


def prepare(domain: Domain, skip_unreadable: bool, frozen: Embedder | None = None) -> Prepared:
    """With a ``frozen`` backbone, the rows are its embeddings."""
    rows = domain.rows
    if not isinstance(rows, ImageRows):
        rows = rows if frozen is None else ArrayRows(_vectors(domain, frozen))
        return Prepared(rows, np.arange(len(rows)))
    fast, digests = _decoded(domain, rows) if frozen is None else _embedded(domain, rows, frozen)
    if bad := [index for index in range(len(rows)) if index not in digests]:
        names = listing([*map(rows.problem, bad[:5]), *bad[5:]])
        problem = f"{len(bad)} image(s) of {domain.name} cannot be read: {names}."
        if not digests:
            raise InputError(f"{problem} None is left: check the files.")
        if not skip_unreadable:
            raise InputError(f"{problem} Replace them, or add {setting('skip_unreadable', True)}.")
        warn(f"{problem} They are skipped.")
    order = np.array(sorted(digests, key=digests.__getitem__))
    return Prepared(fast, order, sorted(digests.values()))


def _progress(verb: str, domain: Domain, total: int) -> tqdm:
    quiet = True if rank_and_size()[0] else None
    return tqdm(desc=f"{verb} {domain.name}", total=total, unit="row", delay=2, disable=quiet)


def _vectors(domain: Domain, embed: Embedder) -> np.ndarray:
    """Texts go through the cache, and their other columns follow as they are."""
    rows = TextRows(domain.rows.texts) if isinstance(domain.rows, TextRows) else domain.rows

    def compute(indices: list[int]) -> dict[int, Entry]:
        entries: dict[int, Entry] = {}
        for batch in np.split(np.array(indices), range(128, len(indices), 128)):
            found = zip(batch.tolist(), embed(rows.take(batch)).numpy(), strict=True)
            entries |= {index: Entry(row, b"") for index, row in found}
            bar.update(len(batch))
        return entries

    with _progress("Embedding", domain, len(rows)) as bar, seeded(0):  # For random transforms.
        if not isinstance(rows, TextRows):
            return np.stack([entry.embedding for entry in compute(list(range(len(rows)))).values()])
        keys = [digest(rows.encoded(index)) for index in range(len(rows))]
        found = FeatureCache(*embed.identity(rows.shape)).fill(keys, compute)
    return np.hstack([np.stack([found[key].embedding for key in keys]), domain.rows.numbers()])


def _decoded(domain: Domain, rows: ImageRows) -> tuple[Rows, dict[int, bytes]]:
    """Keeps the pixels in memory if they are small."""
    shape = (len(rows), *rows.shape)
    kept = np.zeros(shape, dtype=np.uint8) if math.prod(shape) <= _KEPT_BYTES else None
    digests = {}
    with _progress("Checking", domain, len(rows)) as bar:
        for index, pixels in enumerate(rows.decode(range(len(rows)))):
            bar.update()
            if not isinstance(pixels, str):
                digests[index] = digest(pixels.tobytes())
                if kept is not None:
                    kept[index] = pixels
    return rows if kept is None else ArrayRows(kept, readable=list(digests)), digests


def _embedded(domain: Domain, rows: ImageRows, embed: Embedder) -> tuple[Rows, dict[int, bytes]]:
    def compute(indices: list[int]) -> dict[int, Entry]:
        entries = {}
        for start in range(0, len(indices), 16):
            batch = indices[start : start + 16]
            decoded = zip(batch, rows.decode(batch), strict=True)
            good = {index: pixels for index, pixels in decoded if not isinstance(pixels, str)}
            bar.update(len(batch))
            if not good:
                continue
            embeddings = embed(torch.from_numpy(np.stack(list(good.values()))) / 255)
            for (index, pixels), row in zip(good.items(), embeddings, strict=True):
                entries[index] = Entry(row.numpy(), digest(pixels.tobytes()))
        return entries

    files = [file_digest(path) for path in rows.paths]
    weights, preprocessing = embed.identity(rows.shape)
    cache = FeatureCache(weights, preprocessing + (f" {rows.limits[:2]}" if rows.limits else ""))
    with _progress("Embedding", domain, len(rows)) as bar:
        found = cache.fill(files, compute)
    digests = {index: found[file].pixels for index, file in enumerate(files) if file in found}
    if not digests:
        return rows, digests
    missing = np.full_like(next(iter(found.values())).embedding, np.nan)
    embeddings = np.stack([found[file].embedding if file in found else missing for file in files])
    return ArrayRows(embeddings), digests
