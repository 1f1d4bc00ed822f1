"""Text as people save it."""

import gzip
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from ckb_lightning.core.errors import InputError, first_line
from ckb_lightning.core.spelling import setting
from ckb_lightning.storage import files

PIECE_BYTES = 2**23
#: A quote that stays open for more lines is taken for a stray one.
_LONGEST_CELL = 10_000


def read_text(
    path: Path, encoding: str | None = None, notes: list[str] | None = None, most: int | None = None
) -> str:
    """UTF-8, UTF-16 or else Windows-1252, with every line ending as a newline.

    Args:
        path: The file, which may end in ``.gz``.
        encoding: Takes the place of Windows-1252.
        notes: Gets a line if the encoding is not UTF-8.
        most: Read only the whole lines within about so many bytes.
    """
    return read_utf8(path, encoding, notes, most).decode()


def read_utf8(path: Path, encoding: str | None, notes: list[str] | None, most: int | None) -> bytes:
    """The same, encoded. A large table of numbers is then never copied."""
    return _as_utf8(path, _read_bytes(path, most), encoding, notes)


def utf8_pieces(path: Path, encoding: str | None, notes: list[str]) -> Iterator[bytes]:
    """The same in pieces of whole lines, none of which ends within quotes. UTF-16 is one piece."""
    with _opened(path) as file:
        data = file.read(PIECE_BYTES) + file.readline()
        data += file.read() if b"\0" in data else b""
        while True:
            lines, quoted = [data], data.count(b'"') % 2
            while quoted and len(lines) < _LONGEST_CELL and (line := file.readline()):
                lines.append(line)
                quoted ^= line.count(b'"') % 2
            yield _as_utf8(path, b"".join(lines), encoding, notes)
            if not (data := file.read(PIECE_BYTES) + file.readline()).strip():
                return


def _as_utf8(path: Path, data: bytes, encoding: str | None, notes: list[str] | None) -> bytes:
    if not data.isascii():
        decoded = UnicodeDammit(data, user_encodings=["utf-8", encoding or "cp1252"])
        if decoded.contains_replacement_characters:
            raise InputError(
                f"{path} cannot be decoded. Name its encoding with {setting('encoding')}."
            )
        data = (decoded.unicode_markup or "").encode()
        if notes is not None and decoded.original_encoding != "utf-8":
            notes.append(f"decoded as {decoded.original_encoding} ({setting('encoding')})")
    if not data or data.isspace():
        raise InputError(f"{path} is empty. Check the path, or export the file again.")
    if b"\0" in data:
        raise InputError(f"{path} holds zero bytes, and so is not text. Save it as UTF-8.")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Copy it again.") from error


def _read_bytes(path: Path, most: int | None) -> bytes:
    with _opened(path) as file:
        if isinstance(file, gzip.GzipFile) and not most:
            files.check_expanded_size(path, file.seek(files.MAX_EXPANDED_BYTES + 1))
            file.seek(0)
        data = file.read(most or -1)
    if len(data) == most:  # A cut must not split a character, nor a UTF-16 newline.
        end = data.rfind(b"\n") + 1 or most
        return data[: end + (data[end : end + 1] == b"\0" and end % 2)]
    return data


def tidy(text: str) -> str:
    """One spelling of accents and spaces. macOS and Windows write them differently."""
    if text.isascii():
        return text.strip()
    text = unicodedata.normalize("NFC", text)
    return re.sub("[\u200b\ufeff]", "", text).replace("\xa0", " ").strip()
