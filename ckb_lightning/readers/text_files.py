"""Read a text file, whatever its encoding and line endings, and whether or not it is gzipped.

UTF-8 is recognised, and UTF-16 by its byte order mark. Any other file is tried in the encoding that
the user names, or else in Windows-1252. The readers of tables and of image lists start from here.
"""

import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bs4 import UnicodeDammit

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.core.spelling import setting
from ckb_lightning.storage.size_limits import MAX_EXPANDED_BYTES, check_expanded_size

#: About how many bytes are in each piece of a file that is read a piece at a time.
PIECE_BYTES = 2**23
#: A quote that stays open for more lines than this is taken for a stray one.
_MAX_QUOTED_LINES = 10_000

#: A zero-width space or a byte order mark. Neither shows, so "cat" with one still looks like "cat".
_INVISIBLE_CHARACTER = re.compile("[\u200b\ufeff]")


def read_text(
    path: Path,
    encoding: str | None = None,
    notes: list[str] | None = None,
    max_bytes: int | None = None,
) -> str:
    """Return a file's text, with every line ending as a newline.

    Args:
        path: The file, which may end in ``.gz``.
        encoding: The encoding to try if the file is not UTF-8 or UTF-16. The default is
            Windows-1252.
        notes: A list of lines for the user, to which a line is added if the file is not UTF-8.
        max_bytes: Only the whole lines within about this many bytes are read. With None, all are.

    Raises:
        InputError: If the file is empty, damaged, too large once expanded, or not text.
    """
    return read_utf8(path, encoding, notes, max_bytes).decode()


def read_utf8(
    path: Path, encoding: str | None, notes: list[str] | None, max_bytes: int | None
) -> bytes:
    """Return what ``read_text`` does, but encoded as UTF-8.

    A file of ASCII with plain newlines, as a large table of numbers often is, is not copied.
    """
    data = _read_bytes(path, max_bytes)
    return _to_utf8(path, data, encoding, notes)


def read_utf8_pieces(path: Path, encoding: str | None, notes: list[str]) -> Iterator[bytes]:
    """Yield a file's text as UTF-8, in pieces of whole lines.

    A piece does not end within quotes, unless the quote stays open for ``_MAX_QUOTED_LINES``. The
    arguments are those of ``read_text``.
    """
    with _open_binary(path) as file:
        piece = _read_piece(file)
        # Zero bytes are a sign of UTF-16. It is read as one piece, as a later piece would lack the
        # byte order mark.
        if b"\0" in piece:
            piece += file.read()

        while True:
            piece = _extend_to_closing_quote(piece, file)
            yield _to_utf8(path, piece, encoding, notes)
            piece = _read_piece(file)
            if not piece.strip():  # ``_to_utf8`` would refuse trailing blank lines as empty.
                return


def normalise_text(text: str) -> str:
    """Return a name or a cell stripped, and with one spelling of its accents and spaces.

    macOS and Windows encode accents differently, so texts that look the same would not be equal.
    """
    if text.isascii():
        return text.strip()
    text = unicodedata.normalize("NFC", text)
    text = _INVISIBLE_CHARACTER.sub("", text)
    return text.replace("\N{NO-BREAK SPACE}", " ").strip()


@contextmanager
def _open_binary(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a plain or a gzipped file, and turn damage to the latter into an ``InputError``."""
    try:
        if path.suffix.lower() == ".gz":
            with gzip.open(path) as gzipped_file:
                yield gzipped_file
        else:
            with path.open("rb") as file:
                yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Copy it again.") from error


def _read_bytes(path: Path, max_bytes: int | None) -> bytes:
    """Return a whole file, or the whole lines within about its first ``max_bytes``."""
    with _open_binary(path) as file:
        if isinstance(file, gzip.GzipFile) and not max_bytes:
            # Seeking stops at the end of the data, which measures it without keeping it.
            expanded_size = file.seek(MAX_EXPANDED_BYTES + 1)
            check_expanded_size(path, expanded_size)  # This raises past ``MAX_EXPANDED_BYTES``.
            file.seek(0)
        data = file.read(max_bytes or -1)

    if len(data) == max_bytes:  # The file may go on, so the last line may be cut.
        return _drop_partial_line(data)
    return data


def _drop_partial_line(data: bytes) -> bytes:
    """Return a file's first bytes up to their last newline, so that no character is split."""
    last_newline = data.rfind(b"\n")
    if last_newline < 0:
        return data

    end = last_newline + 1
    # In little-endian UTF-16 a newline is the byte 10 at an even index and then a zero byte, which
    # has to be kept with it.
    if end % 2 == 1 and data[end : end + 1] == b"\0":
        end += 1
    return data[:end]


def _read_piece(file: io.BufferedIOBase) -> bytes:
    """Read ``PIECE_BYTES``, and on to the end of that line."""
    return file.read(PIECE_BYTES) + file.readline()


def _extend_to_closing_quote(piece: bytes, file: io.BufferedIOBase) -> bytes:
    """Add lines from the file until a piece has an even number of quotes, and so no open cell."""
    parts = [piece]
    n_quotes = piece.count(b'"')
    while n_quotes % 2 == 1 and len(parts) < _MAX_QUOTED_LINES:
        line = file.readline()
        if not line:
            break
        parts.append(line)
        n_quotes += line.count(b'"')
    return b"".join(parts)


def _to_utf8(path: Path, data: bytes, encoding: str | None, notes: list[str] | None) -> bytes:
    """Return a file's bytes as UTF-8 with plain newlines, or refuse them if they are no text."""
    if not data.isascii():
        data = _transcode(path, data, encoding, notes)

    if not data or data.isspace():
        raise InputError(f"{path} is empty. Check the path, or export the file again.")
    if b"\0" in data:
        raise InputError(f"{path} holds zero bytes, and so is not text. Save it as UTF-8.")

    if b"\r" in data:
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _transcode(path: Path, data: bytes, encoding: str | None, notes: list[str] | None) -> bytes:
    """Decode bytes by their byte order mark or the first encoding that fits, and return UTF-8."""
    # Beautiful Soup's decoder goes by any byte order mark, then tries these encodings in order, and
    # then guesses. Only as a last resort does it put in replacement characters.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", encoding or "cp1252"])
    if decoded.contains_replacement_characters:
        raise InputError(f"{path} cannot be decoded. Name its encoding with {setting('encoding')}.")
    if notes is not None and decoded.original_encoding != "utf-8":
        notes.append(f"decoded as {decoded.original_encoding} ({setting('encoding')})")
    return (decoded.unicode_markup or "").encode()
