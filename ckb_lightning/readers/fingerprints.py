"""Hashes of a row's content, by which the row is recognised after its file has been reordered.

A *digest* is the long form, which a checkpoint stores for the target rows whose labels it was
trained on, so that those rows can be told from unseen ones later. A *fingerprint* is the short
form, for a column of the file that a user labels. Both hash a row as the model takes it, so they
change if the encoding of a table's columns does. A ``Domain`` is one data set.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from ckb_lightning.readers.domain import Domain

#: How many rows are fetched at a time to be digested.
_DIGEST_BATCH_ROWS = 256
#: How many hexadecimal digits of a row's SHA-256 are in its digest.
_DIGEST_DIGITS = 32
#: How many of those digits are in its fingerprint.
_FINGERPRINT_DIGITS = 12
#: The fingerprint of a row that has a name, such as an id, starts with this letter.
NAMED_ROW = "n"


def row_digests(domain: Domain, rows: Sequence[int]) -> list[str]:
    """Return a digest of the content of each of some rows, which are given by their indices.

    A digest is the start of a SHA-256 in hexadecimal, which is encoded as hexadecimal once more.
    The second encoding adds nothing, but stored checkpoints hold that form, so it has to stay.
    """
    digests = []
    for start in range(0, len(rows), _DIGEST_BATCH_ROWS):
        indices = np.array(rows[start : start + _DIGEST_BATCH_ROWS])
        for row in domain.rows.take(indices).numpy():
            digits = hashlib.sha256(row.tobytes()).hexdigest()[:_DIGEST_DIGITS]
            digests.append(digits.encode().hex())
    return digests


def fingerprints(domain: Domain, rows: Sequence[int]) -> list[str]:
    """Return the fingerprint of each of some rows, for a table of rows to label.

    A row's number alone would name another row once the data is sorted, and an id would be taken
    for a number if a later command lacks the column of ids. A fingerprint is a letter and the first
    digits of the row's SHA-256. The letter is ``NAMED_ROW`` if the rows have names of their own
    (``domain.items``), and otherwise "r". With it, a fingerprint is never read as a number.

    The fingerprints are "" for rows that are neither texts nor held in memory. Image files go by
    their paths, and a user's dataset may transform its rows at random.
    """
    has_fixed_content = domain.rows.in_memory or domain.rows.kind == "texts"
    if not has_fixed_content:
        return [""] * len(rows)

    letter = "r" if domain.items is None else NAMED_ROW
    # This undoes the second encoding of ``row_digests``.
    digits_of_rows = (bytes.fromhex(digest).decode() for digest in row_digests(domain, rows))
    return [letter + digits[:_FINGERPRINT_DIGITS] for digits in digits_of_rows]
