"""Text as people save it."""

import codecs
import re
import unicodedata
from pathlib import Path

from ckb_lightning.errors import InputError


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 with its mark, or else Windows-1252, with every line ending as a newline."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file in a known encoding. Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty. Check the path, or export the file again.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def tidy(text: str) -> str:
    """One spelling of accents and spaces. macOS and Windows write them differently."""
    text = unicodedata.normalize("NFC", text)
    return re.sub("[\u200b\ufeff]", "", text).replace("\xa0", " ").strip()
