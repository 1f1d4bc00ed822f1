"""Writing files so that nothing is lost: never half of a file, and never over an input."""

import itertools
import json
import mimetypes
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckb_lightning.core.errors import InputError

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` once the block ends without an error.

    So a kill or a full disk leaves the old file whole. Missing folders are made, and a link is
    followed.

    Raises:
        InputError: If ``path`` is no plain file, or its folder cannot be written to.
    """
    path = Path(os.path.realpath(Path(path).expanduser()))
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is not a plain file. Give a file name.")

    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()  # A folder that cannot be written to fails here, before the block runs.
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error

    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: StrPath, content: object) -> None:
    """Write plain data as indented JSON, all at once."""
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n")


def check_not_input(output: StrPath, *inputs: StrPath | None) -> None:
    """Refuse an output file that is one of a command's inputs, under any name.

    An input that is None or empty is skipped. An output that is an existing image is refused too,
    as it may belong to an input that is a folder or a list of images.
    """
    output_path = Path(output).expanduser()
    if not output_path.is_file():
        return

    media_type, _ = mimetypes.guess_type(output_path)
    if media_type and media_type.startswith("image/"):
        raise InputError(f"{output} is an image. Give --output another name.")

    for name in filter(None, inputs):
        input_path = Path(name).expanduser()
        if os.path.exists(input_path) and output_path.samefile(input_path):
            raise InputError(f"{output} is one of the inputs. Give --output another name.")


def unused_path(path: Path) -> Path:
    """Return ``path``, or if that exists the first free one of NAME_1, NAME_2 and so on."""
    candidate = path
    numbers = itertools.count(1)
    while candidate.exists():
        candidate = path.with_stem(f"{path.stem}_{next(numbers)}")
    return candidate
