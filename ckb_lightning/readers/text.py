"""Text as people save it."""

import gzip
import re
import unicodedata
import zlib
from pathlib import Path

from charset_normalizer import from_bytes

from ckb_lightning import files
from ckb_lightning.errors import InputError, first_line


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
    data = _read_bytes(path, most)
    if not data.strip():
        raise InputError(f"{path} is empty. Check the path, or export the file again.")
    known = ["utf_8", "utf_16", encoding or "cp1252"]
    found = from_bytes(data, cp_isolation=known, threshold=100, preemptive_behaviour=False)
    # The first that decodes it all: a table's few words say little about its language.
    best = min(found, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if best is None or "\0" in (text := str(best)):
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or {known[-1]}. Name its encoding with "
            "--data.encoding, or save it as UTF-8."
        )
    if notes is not None and "utf_8" not in best.could_be_from_charset:
        notes.append(f"decoded as {best.encoding} (--data.encoding)")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.rstrip("\x1a")


def _read_bytes(path: Path, most: int | None) -> bytes:
    if path.suffix.lower() == ".gz":
        try:
            with gzip.open(path) as file:
                size = 0  # It is measured before it is kept.
                while not most and (block := len(file.read(2**24))):
                    files.check_expanded_size(path, size := size + block)
                file.seek(0)
                data = file.read(most or -1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is damaged ({first_line(error)}). Copy it again.") from error
    else:
        with path.open("rb") as plain:
            data = plain.read(most or -1)
    if len(data) == most:
        end = data.rfind(b"\n") + 1 or most
        return data[: end + (data[end : end + 1] == b"\0" and end % 2)]
    return data


def tidy(text: str) -> str:
    """One spelling of accents and spaces. macOS and Windows write them differently."""
    if text.isascii():
        return text.strip()
    text = unicodedata.normalize("NFC", text)
    return re.sub("[\u200b\ufeff]", "", text).replace("\xa0", " ").strip()
