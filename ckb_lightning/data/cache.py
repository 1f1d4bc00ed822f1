"""Keeps a frozen backbone's embeddings on disk, so that each image or text is embedded once.

A *backbone* is a feature extractor, and an *embedding* is its output for one input. The cache's own
names and messages call embeddings "features".

Each combination of a backbone's weights and preprocessing has a folder. The folder holds ``.npz``
files, the *shards*, which map a key to an embedding. The key is the digest of an image file's
bytes, or of a text, so it survives moving and renaming. For a file with transparency or gaps, it
also covers the rules that decode those. A shard is written whole or not at all, and has three
arrays. ``files`` holds the keys, ``embeddings`` the embeddings, and ``pixels`` each entry's
``pixel_digest``.
"""

import hashlib
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.storage.files import atomic_write

#: The version of the layout. It is part of the folder's name.
FORMAT_VERSION = 1
#: The number of a SHA-256's hexadecimal digits that a digest keeps.
DIGEST_LENGTH = 32
#: New embeddings are computed and written up to this many at a time, as one shard.
_ENTRIES_PER_SHARD = 512


@dataclass
class CacheEntry:
    """What the cache holds for one image or text.

    Attributes:
        embedding: The backbone's output, (width,).
        pixel_digest: The digest of an image's decoded pixels, by which callers order images and
            find duplicates without decoding them again. It is empty for any other input.
    """

    embedding: np.ndarray
    pixel_digest: bytes


class FeatureCache:
    """The stored embeddings of one backbone.

    The cache lies in ``CKB_CACHE_DIR``, or else in the user's cache folder. If it cannot be
    written, there is a warning and the embeddings are still returned.

    Args:
        state: The backbone's ``state_dict``.
        preprocessing: A text that names everything else that the embeddings depend on.
    """

    def __init__(self, state: dict[str, Tensor], preprocessing: str) -> None:
        root = os.environ.get("CKB_CACHE_DIR") or user_cache_path("ckb-lightning", appauthor=False)
        backbone_digest = _backbone_digest(state, preprocessing)
        self.folder = Path(root) / f"features-v{FORMAT_VERSION}" / backbone_digest

    def get_or_compute(
        self, keys: Sequence[bytes], compute: Callable[[list[int]], dict[int, CacheEntry]]
    ) -> dict[bytes, CacheEntry]:
        """Return the entry of each key, after computing and storing those that are missing.

        Args:
            keys: The digest of each image file or text.
            compute: Takes some positions in ``keys``, and returns their entries by position.
                It leaves out any image that cannot be read, and the result then lacks that key.
        """
        entries = self._load(set(keys))
        if all(key in entries for key in keys):
            return entries

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / "lock")
            lock.acquire()
        except OSError as error:
            warn(f"Cannot cache features in {self.folder} ({error.strerror}). Set CKB_CACHE_DIR.")
            all_positions = list(range(len(keys)))
            return _by_key(compute(all_positions), keys)

        try:
            # A concurrent run may have done the work while this one waited for the lock.
            entries = self._load(set(keys))
            self._add_missing(entries, keys, compute)
        finally:
            lock.release()
        return entries

    def _add_missing(
        self,
        entries: dict[bytes, CacheEntry],
        keys: Sequence[bytes],
        compute: Callable[[list[int]], dict[int, CacheEntry]],
    ) -> None:
        """Compute and store what ``entries`` lacks, and add it. A repeated key is computed once."""
        position_of_key = {key: position for position, key in enumerate(keys) if key not in entries}
        missing = list(position_of_key.values())

        for start in range(0, len(missing), _ENTRIES_PER_SHARD):
            positions = missing[start : start + _ENTRIES_PER_SHARD]
            shard = _by_key(compute(positions), keys)
            self._save_shard(shard)
            entries.update(shard)

    def _load(self, keys: set[bytes]) -> dict[bytes, CacheEntry]:
        """Return the entries that the shards hold for those keys."""
        entries: dict[bytes, CacheEntry] = {}
        for path in sorted(self.folder.glob("*.npz")):
            try:
                entries |= _load_shard(path, keys)
            except Exception:  # A damaged shard only costs the time to embed its images again.
                continue
        return entries

    def _save_shard(self, shard: dict[bytes, CacheEntry]) -> None:
        if not shard:
            return

        digest_dtype = f"S{DIGEST_LENGTH}"
        path = self.folder / f"{uuid.uuid4().hex}.npz"
        try:
            with atomic_write(path) as temporary, temporary.open("wb") as file:
                np.savez(
                    file,
                    files=np.array(list(shard), dtype=digest_dtype),
                    pixels=np.array(
                        [entry.pixel_digest for entry in shard.values()], dtype=digest_dtype
                    ),
                    embeddings=np.stack([entry.embedding for entry in shard.values()]),
                )
        except (OSError, InputError):  # ``atomic_write`` raises the second for a read-only folder.
            warn(f"Cannot cache features in {self.folder}. Free some space or set CKB_CACHE_DIR.")


def digest(data: bytes) -> bytes:
    """Return a shortened SHA-256 of some bytes, as hexadecimal digits."""
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH].encode()


def file_digest(path: str) -> bytes:
    """Return the ``digest`` of a file's bytes, or empty bytes if it cannot be read."""
    try:
        with open(path, "rb") as file:
            hasher = hashlib.file_digest(file, "sha256")
    except OSError:
        return b""
    return hasher.hexdigest()[:DIGEST_LENGTH].encode()


def _backbone_digest(state: dict[str, Tensor], preprocessing: str) -> str:
    """Return the name of a backbone's folder: a digest of its weights and its preprocessing."""
    hasher = hashlib.sha256(preprocessing.encode())
    for name, tensor in state.items():
        values = tensor.detach().cpu().reshape(-1)  # A scalar could not be viewed as bytes.
        hasher.update(name.encode())
        # Viewed as bytes, even a dtype that NumPy lacks, such as bfloat16, can be hashed.
        hasher.update(values.view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:DIGEST_LENGTH]


def _by_key(entries: dict[int, CacheEntry], keys: Sequence[bytes]) -> dict[bytes, CacheEntry]:
    """Replace each entry's position by the key at that position."""
    return {keys[position]: entry for position, entry in entries.items()}


def _load_shard(path: Path, wanted_keys: set[bytes]) -> dict[bytes, CacheEntry]:
    """Return the wanted entries of one shard. If it has none, its embeddings are not read."""
    with np.load(path, allow_pickle=False) as shard:
        keys = shard["files"].tolist()
        if wanted_keys.isdisjoint(keys):
            return {}
        embeddings = shard["embeddings"]
        pixel_digests = shard["pixels"].tolist()

    entries = {}
    for key, embedding, pixel_digest in zip(keys, embeddings, pixel_digests, strict=True):
        if key in wanted_keys:
            entries[key] = CacheEntry(embedding, pixel_digest)
    return entries
