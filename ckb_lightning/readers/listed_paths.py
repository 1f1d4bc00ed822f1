"""Finding the images that a list names, although the list may come from another computer.

A *list* is a text file or a table of images' paths. An *entry* is one such path as the list writes
it, with forward slashes. It may be relative to the list's folder or to the one above. It may also
start with folders that this computer lacks, as in ``/data/office/amazon/1.jpg``, and the user then
names the local ``office`` as ``image_root``. Each way of reading the entries, or *anchor*, is tried
on a sample of them, and the best is used for all.

A *domain* is one data set. Related ones often lie side by side, as ``office/amazon`` and
``office/webcam`` do, and have files of the same names.
"""

import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.options import ReadOptions

#: Matches a space, an underscore or a hyphen, as in "Real World", "Real_World" and "real-world".
_WORD_SEPARATOR = re.compile(r"[\s_-]")

#: About this many evenly spaced entries are looked for, to judge a way of reading them.
_SAMPLED_ENTRIES = 20
#: An anchor's score is the fraction of the sampled entries that it finds, capped at this. Anchors
#: that find most of them then tie, and the likeliest wins. Without the cap, one missing file could
#: hand the win to another domain's folder.
_MAJORITY = 0.51


class _Anchor(NamedTuple):
    """One way of reading entries: drop their first ``n_dropped`` folders, and start at ``root``."""

    root: str
    n_dropped: int


def locate_images(list_path: Path, entries: list[str], options: ReadOptions) -> list[str]:
    """Return the path on this computer of each entry, and note the first for the user.

    Only a sample is looked for, so some of the paths may not exist.

    Args:
        list_path: The file that holds the entries.
        entries: The images' paths as the file writes them, with forward slashes.
        options: Their ``image_root`` is the folder that holds the images, if the user gave one.

    Raises:
        InputError: If no way of reading the entries finds any of the sampled images.
    """
    stride = max(len(entries) // _SAMPLED_ENTRIES, 1)
    sample = entries[::stride]
    finder = _PathFinder()

    def score(anchor: _Anchor) -> float:
        n_found = sum(os.path.isfile(finder.path_of(entry, anchor)) for entry in sample)
        return min(n_found / len(sample), _MAJORITY)

    # Of several anchors with the same score, ``max`` takes the first, which is the likeliest.
    anchors = _candidate_anchors(list_path, sample, options.image_root)
    best_anchor = max(anchors, key=score)
    if score(best_anchor) == 0:
        where = f" below {options.image_root}" if options.image_root else ""
        raise InputError(
            f"The images that {list_path} lists were not found{where}; the first is {entries[0]}. "
            f"Set {setting('image_root')} to the folder that holds them on this computer."
        )

    paths = [finder.path_of(entry, best_anchor) for entry in entries]
    options.notes.append(f"its first image is {paths[0]} ({setting('image_root')})")
    return paths


def folder_key(name: str) -> str:
    """Return a folder's name in a form that ignores letter case, separators and accents' encoding.

    Example:
        >>> folder_key("Real_World") == folder_key("real world")
        True
    """
    composed = unicodedata.normalize("NFC", name)
    return _WORD_SEPARATOR.sub("", composed).casefold()


def _candidate_anchors(list_path: Path, sample: list[str], image_root: str | None) -> list[_Anchor]:
    """Return the ways of reading the entries, with the likeliest first.

    Those that start at the user's ``image_root`` come first, with the fewest folders dropped.
    """
    anchors = []
    if image_root is not None:
        root = os.path.abspath(os.path.expanduser(image_root))
        # An absolute path loses at least its leading slash, so that it lands below the root.
        min_dropped = 1 if os.path.isabs(sample[0]) else 0
        max_dropped = max(entry.count("/") for entry in sample)
        for n_dropped in range(min_dropped, max_dropped + 1):
            anchors.append(_Anchor(root, n_dropped))
            # The root may be another domain's folder, such as office/webcam for amazon/1.jpg. So
            # the root's parent is tried before the entry loses the name of its own domain.
            anchors.append(_Anchor(os.path.dirname(root), n_dropped))

    # The list's folder, and then the one above it. An absolute entry stays as it is under these.
    anchors.append(_Anchor(str(list_path.parent), 0))
    anchors.append(_Anchor(str(list_path.absolute().parent.parent), 0))
    return anchors


class _PathFinder:
    """Turns entries into paths as the disk spells them, and looks for each folder only once."""

    def __init__(self) -> None:
        self._folders_on_disk: dict[str, str] = {}

    def path_of(self, entry: str, anchor: _Anchor) -> str:
        """Return where an entry's image would be. The file need not exist."""
        remainder = entry.split("/", anchor.n_dropped)[-1]
        folder, file_name = os.path.split(os.path.join(anchor.root, remainder))
        path = os.path.join(self._folder_on_disk(folder), file_name)
        return _with_accents_as_on_disk(path)

    def _folder_on_disk(self, folder: str) -> str:
        if folder not in self._folders_on_disk:
            self._folders_on_disk[folder] = self._search_for(folder)
        return self._folders_on_disk[folder]

    def _search_for(self, folder: str) -> str:
        """Return a folder's path with each name spelt as on disk: Real_World may be Real World."""
        parent, name = os.path.split(folder)
        if os.path.isdir(folder) or not name:
            return folder
        parent = self._folder_on_disk(parent)
        if not os.path.isdir(parent):
            return folder

        matches = [other for other in os.listdir(parent) if folder_key(other) == folder_key(name)]
        if len(matches) == 1:
            name = matches[0]
        return os.path.join(parent, name)


def _with_accents_as_on_disk(path: str) -> str:
    """Return the form of a path that exists, as "é" may be one character (NFC) or two (NFD)."""
    if path.isascii():
        return path
    for spelling in (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)):
        if os.path.exists(spelling):
            return spelling
    return path
