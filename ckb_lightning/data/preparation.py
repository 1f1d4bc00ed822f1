"""The one pass over a *domain*, or data set, that comes before training.

It finds the images that cannot be read, and brings the rows to the form that is fastest to train
on. If the model's *backbone*, or feature extractor, is frozen, that form is its embeddings, and the
backbone is passed as an ``Embedder``. Otherwise small sets of images are kept decoded in memory.

``ImageRows`` are image files, ``TextRows`` are texts with any other columns of their table, and
``ArrayRows`` are one array in memory.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from tqdm.auto import tqdm

from ckb_lightning.core.distributed import rank_and_world_size
from ckb_lightning.core.duplicates import row_keys
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.schema import Embedder
from ckb_lightning.core.spelling import setting
from ckb_lightning.data.cache import CacheEntry, FeatureCache, digest, file_digest
from ckb_lightning.readers.domain import ArrayRows, Domain, Rows
from ckb_lightning.readers.images import ImageRows, may_have_alpha_or_gaps
from ckb_lightning.readers.texts import TextRows

#: A domain's decoded images stay in memory if they take at most this many bytes.
_MAX_BYTES_IN_MEMORY = 2**30
#: The number of image files that are decoded and embedded at a time.
_IMAGE_BATCH_SIZE = 16
#: The number of texts, signals or other rows that are embedded at a time.
_ROW_BATCH_SIZE = 128
#: The number of unreadable images that a message describes. It must equal ``short_list``'s default
#: limit, beyond which entries are only counted.
_MAX_DESCRIBED_IMAGES = 5
#: A progress bar appears once a pass has taken this many seconds.
_PROGRESS_DELAY = 2
#: The version of the rules for transparency, further bands and pixels with no data. It is part of
#: the cache's key for the files that they apply to, and must change whenever those rules do.
_ALPHA_AND_GAP_RULES = b"2"


@dataclass
class PreparedRows:
    """A domain's rows in the form that is fastest to train on.

    Attributes:
        rows: Every row of the domain, readable or not, at its original index.
        order: The indices of the readable rows. Image files are ordered by a digest of their
            pixels. Training then depends on neither file names nor folders, which could give away
            the classes of the data to predict. Any other rows are all readable, and in order.
        digests: For image files, the digest of the pixels of each row in ``order``, or else None.
    """

    rows: Rows
    order: np.ndarray
    digests: list[bytes] | None = None

    @cached_property
    def keys(self) -> np.ndarray:
        """A key for each row in ``order``, which is equal for rows that are known duplicates.

        The keys keep duplicates on one side of a split, and find target rows that are in the source
        too. Rows that are neither image files nor ``ArrayRows`` just get their indices, which
        differ within a domain and say nothing across two.
        """
        if self.digests is not None:
            return np.array(self.digests, object)
        if isinstance(self.rows, ArrayRows):
            return row_keys(self.rows.array)  # A fixed random weighted sum of each row.
        return self.order


def prepare_rows(
    domain: Domain, skip_unreadable: bool, embedder: Embedder | None = None
) -> PreparedRows:
    """Check a domain's rows, and embed them if the backbone is frozen.

    Args:
        domain: The data as it was read.
        skip_unreadable: Whether damaged or missing images are left out with a warning.
        embedder: The model's frozen backbone, if it has one. The rows are then its embeddings.

    Raises:
        InputError: If an image cannot be read and may not be skipped, or if none can be read.
    """
    rows = domain.rows
    if isinstance(rows, ImageRows):
        return _prepare_image_files(domain.name, rows, skip_unreadable, embedder)

    if embedder is not None and isinstance(rows, TextRows):
        rows = ArrayRows(_embed_texts(domain.name, rows, embedder))
    elif embedder is not None:
        rows = ArrayRows(_embed_without_cache(domain.name, rows, embedder))
    return PreparedRows(rows, np.arange(len(rows)))


# Image files


def _prepare_image_files(
    name: str, images: ImageRows, skip_unreadable: bool, embedder: Embedder | None
) -> PreparedRows:
    if embedder is None:
        rows, pixel_digests = _decode_images(name, images)
    else:
        rows, pixel_digests = _embed_images(name, images, embedder)

    unreadable = [index for index in range(len(images)) if index not in pixel_digests]
    if unreadable:
        _report_unreadable(name, images, unreadable, skip_unreadable)

    order = sorted(pixel_digests, key=lambda index: pixel_digests[index])
    # ``order`` is sorted by digest, so the sorted digests line up with it.
    return PreparedRows(rows, np.array(order), sorted(pixel_digests.values()))


def _report_unreadable(
    name: str, images: ImageRows, unreadable: list[int], skip_unreadable: bool
) -> None:
    """Warn that some images are skipped, or raise an ``InputError`` if they cannot be."""
    described = [images.describe_unreadable(index) for index in unreadable[:_MAX_DESCRIBED_IMAGES]]
    only_counted = unreadable[_MAX_DESCRIBED_IMAGES:]  # They become "and 3 more".
    examples = short_list([*described, *only_counted])
    problem = f"{len(unreadable)} image(s) of {name} cannot be read: {examples}."

    if len(unreadable) == len(images):
        raise InputError(f"{problem} None is left: check the files.")
    if not skip_unreadable:
        raise InputError(
            f"{problem} Replace them, or add {setting('skip_unreadable', value=True)}."
        )
    warn(f"{problem} They are skipped.")


def _decode_images(name: str, images: ImageRows) -> tuple[Rows, dict[int, bytes]]:
    """Decode every image once, and keep the pixels in memory if they are small enough.

    Returns:
        The rows, and the digest of the pixels of each readable image by its index.
    """
    shape = (len(images), *images.shape)
    all_pixels = None
    if math.prod(shape) <= _MAX_BYTES_IN_MEMORY:
        all_pixels = np.zeros(shape, dtype=np.uint8)

    pixel_digests = {}
    with _progress_bar(f"Checking {name}", len(images)) as progress:
        for index, pixels in enumerate(images.decode(range(len(images)))):
            progress.update()
            if isinstance(pixels, str):  # An unreadable image gives the reason instead.
                continue
            pixel_digests[index] = digest(pixels.tobytes())
            if all_pixels is not None:
                all_pixels[index] = pixels

    if all_pixels is None:
        return images, pixel_digests
    # A row that is not among the ``readable`` ones is fetched as NaN.
    return ArrayRows(all_pixels, readable=list(pixel_digests)), pixel_digests


def _embed_images(
    name: str, images: ImageRows, embedder: Embedder
) -> tuple[Rows, dict[int, bytes]]:
    """Embed the images through the cache on disk. An unreadable one gets a row of NaN.

    Returns:
        The embeddings, and the digest of the pixels of each readable image by its index.
    """
    keys = [_image_key(path) for path in images.paths]
    # The cache is named by all that the embeddings depend on.
    weights, preprocessing = embedder.identity(images.shape)
    if images.pixel_range:
        # The first two values are black and white in images of over 8 bits. The third only decides
        # which images are refused, so no embedding depends on it.
        preprocessing += f" {images.pixel_range[:2]}"
    cache = FeatureCache(weights, preprocessing)
    with _progress_bar(f"Embedding {name}", len(images)) as progress:
        entries = cache.get_or_compute(
            keys, partial(_compute_image_entries, images, embedder, progress)
        )

    pixel_digests = {
        index: entries[key].pixel_digest for index, key in enumerate(keys) if key in entries
    }
    if not pixel_digests:  # No image is readable, which the caller reports.
        return images, pixel_digests

    any_entry = next(iter(entries.values()))
    blank = CacheEntry(np.full_like(any_entry.embedding, np.nan), pixel_digest=b"")
    embeddings = np.stack([entries.get(key, blank).embedding for key in keys])
    return ArrayRows(embeddings), pixel_digests


def _image_key(path: str) -> bytes:
    """Return an image's key in the cache, which stands for its bytes and how they are decoded."""
    key = file_digest(path)  # A missing file gives b"", and no error.
    if key and may_have_alpha_or_gaps(path):
        return digest(key + _ALPHA_AND_GAP_RULES)
    return key


def _compute_image_entries(
    images: ImageRows, embedder: Embedder, progress: tqdm, indices: list[int]
) -> dict[int, CacheEntry]:
    """Decode and embed the images at ``indices``, and leave out those that cannot be read."""
    entries = {}
    for start in range(0, len(indices), _IMAGE_BATCH_SIZE):
        batch = indices[start : start + _IMAGE_BATCH_SIZE]
        decoded = zip(batch, images.decode(batch), strict=True)
        # An unreadable image gives the reason in place of its pixels.
        readable = {index: pixels for index, pixels in decoded if not isinstance(pixels, str)}
        progress.update(len(batch))
        if not readable:
            continue

        stacked = np.stack(list(readable.values()))
        embeddings = embedder(torch.from_numpy(stacked) / 255)
        for index, embedding in zip(readable, embeddings, strict=True):
            pixel_digest = digest(readable[index].tobytes())
            entries[index] = CacheEntry(embedding.numpy(), pixel_digest)
    return entries


# Other rows


def _embed_texts(name: str, rows: TextRows, embedder: Embedder) -> np.ndarray:
    """Return the texts' embeddings from the cache on disk, followed by any other columns."""
    texts = TextRows(rows.texts)  # Without the columns, so that an entry depends on its text alone.
    # ``seeded`` fixes any random draw within the block, and restores the generators afterwards.
    with _progress_bar(f"Embedding {name}", len(texts)) as progress, seeded(0):
        keys = [digest(texts.utf8_bytes(index)) for index in range(len(texts))]
        weights, preprocessing = embedder.identity(texts.shape)
        cache = FeatureCache(weights, preprocessing)
        entries = cache.get_or_compute(keys, partial(_compute_entries, texts, embedder, progress))

    embeddings = np.stack([entries[key].embedding for key in keys])
    return np.hstack([embeddings, rows.encoded_columns()])


def _embed_without_cache(name: str, rows: Rows, embedder: Embedder) -> np.ndarray:
    """Return the embeddings of signals, arrays or a user's own dataset, which are not cached."""
    indices = list(range(len(rows)))
    # The seed fixes a dataset's random transforms.
    with _progress_bar(f"Embedding {name}", len(rows)) as progress, seeded(0):
        entries = _compute_entries(rows, embedder, progress, indices)
    return np.stack([entry.embedding for entry in entries.values()])


def _compute_entries(
    rows: Rows, embedder: Embedder, progress: tqdm, indices: list[int]
) -> dict[int, CacheEntry]:
    """Embed the rows at ``indices``."""
    entries = {}
    boundaries = range(_ROW_BATCH_SIZE, len(indices), _ROW_BATCH_SIZE)
    for batch in np.split(np.array(indices), boundaries):
        embeddings = embedder(rows.take(batch)).numpy()
        for index, embedding in zip(batch.tolist(), embeddings, strict=True):
            entries[index] = CacheEntry(embedding, pixel_digest=b"")
        progress.update(len(batch))
    return entries


def _progress_bar(description: str, n_rows: int) -> tqdm:
    """Return a progress bar that only the first process shows, and only on a terminal."""
    rank, _ = rank_and_world_size()
    disable = None if rank == 0 else True  # With None, tqdm checks for a terminal.
    return tqdm(desc=description, total=n_rows, unit="row", delay=_PROGRESS_DELAY, disable=disable)
