"""A frozen backbone's embeddings on disk, so that each image is embedded once.

There is a folder for each backbone and preprocessing. It holds ``.npz`` shards, each written
whole or not at all, that map the hash of a file's bytes to its embedding.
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
from ckb_lightning.storage.files import replacing

FORMAT_VERSION = 1
_DIGEST = "S32"


@dataclass
class Entry:
    """An image's embedding, and the digest of its decoded pixels."""

    embedding: np.ndarray
    pixels: bytes


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest()[:32].encode()


def file_digest(path: str) -> bytes:
    """The digest of the file's bytes, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32].encode()
    except OSError:
        return b""


class FeatureCache:
    """The embeddings of one backbone, with its weights and preprocessing."""

    def __init__(self, state: dict[str, Tensor], preprocessing: str) -> None:
        key = hashlib.sha256(preprocessing.encode())
        for name, tensor in state.items():
            key.update(name.encode())
            key.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        root = os.environ.get("CKB_CACHE_DIR") or user_cache_path("ckb-lightning", appauthor=False)
        self.folder = Path(root) / f"features-v{FORMAT_VERSION}" / key.hexdigest()[:32]

    def fill(
        self, files: Sequence[bytes], compute: Callable[[list[int]], dict[int, Entry]]
    ) -> dict[bytes, Entry]:
        """The entries for ``files``. ``compute`` makes missing ones, given their positions."""
        found = self._read(set(files))
        if all(file in found for file in files):
            return found
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / "lock")
            lock.acquire()  # A concurrent run waits, then finds the work done.
        except OSError as error:
            warn(f"Cannot cache features in {self.folder} ({error.strerror}). Set CKB_CACHE_DIR.")
            return {files[i]: entry for i, entry in compute(list(range(len(files)))).items()}
        try:
            found = self._read(set(files))
            missing = list({file: i for i, file in enumerate(files) if file not in found}.values())
            for start in range(0, len(missing), 512):
                shard = {files[i]: e for i, e in compute(missing[start : start + 512]).items()}
                self._write(shard)
                found |= shard
        finally:
            lock.release()
        return found

    def _read(self, wanted: set[bytes]) -> dict[bytes, Entry]:
        found: dict[bytes, Entry] = {}
        for path in sorted(self.folder.glob("*.npz")):
            try:
                with np.load(path, allow_pickle=False) as shard:
                    if wanted.isdisjoint(files := shard["files"].tolist()):
                        continue
                    rows = zip(files, shard["embeddings"], shard["pixels"].tolist(), strict=True)
                    found |= {file: Entry(*entry) for file, *entry in rows if file in wanted}
            except Exception:  # A damaged shard only costs the time to embed its images again.
                continue
        return found

    def _write(self, shard: dict[bytes, Entry]) -> None:
        if not shard:
            return
        try:
            with replacing(self.folder / f"{uuid.uuid4().hex}.npz") as path, path.open("wb") as out:
                np.savez(
                    out,
                    files=np.array(list(shard), dtype=_DIGEST),
                    pixels=np.array([entry.pixels for entry in shard.values()], dtype=_DIGEST),
                    embeddings=np.stack([entry.embedding for entry in shard.values()]),
                )
        except (OSError, InputError):
            warn(f"Cannot cache features in {self.folder}. Free some space or set CKB_CACHE_DIR.")
