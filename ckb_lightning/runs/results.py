"""The files in which a benchmark keeps its results.

A *variant* is one row of the table, and its *key* is a digest of its settings. The folder holds::

    variants/NAME.json           The key and the settings that a variant had when it was last run
    runs/TASK/NAME/SEED/         One fit's files, and its result.json
    runs.csv                     A row for each result

A result is *current* if it has its variant's key, and that variant's files have not been edited
since. Any other stays in ``runs.csv``, and is current again if those settings come back.

A ``result.json`` of version 1 has no key. It is current until its variant is run again. The
variant's file then gives it a key, if it agrees with that run's settings.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ckb_lightning.core.errors import InputError
from ckb_lightning.data.cache import digest
from ckb_lightning.runs.user_classes import content_digest
from ckb_lightning.runs.variants import (
    EPSILON_KEY,
    LAMBDA_KEY,
    PlannedVariant,
    Variant,
    number_text,
)
from ckb_lightning.storage.csv_files import escape_formula
from ckb_lightning.storage.files import atomic_write, write_json

#: The version of the format of ``result.json``, ``runs.csv`` and a variant's file.
FORMAT_VERSION = 2
#: A result gives these varied settings entries of their own, which are None if they did not vary.
_ENTRY_OF_SETTING = {LAMBDA_KEY: "alignment_weight", EPSILON_KEY: "epsilon"}
#: What to do if a variant's file is damaged.
_VARIANT_FILE_REMEDY = "Delete it, and run the command again"
#: The maximum length of the readable part of a folder's name. A longer one loses its start.
_MAX_NAME_LENGTH = 100
#: The number of a digest's hexadecimal digits that keep two similar names apart.
_NAME_DIGEST_LENGTH = 8


@dataclass
class Result:
    """One fit's ``result.json``.

    Attributes:
        folder: The folder that holds the file.
        entries: Its content in today's format, with the "source", "target", "seed", "status", and
            the scores by names such as "test/accuracy".
        is_current: Whether it was made with its variant's latest settings.
    """

    folder: Path
    entries: dict[str, Any]
    is_current: bool = True

    @property
    def variant(self) -> Variant:
        varied = tuple(sorted(self.entries["varied"].items()))
        return Variant(self.entries["method"], self.entries["variant"], varied)

    @property
    def has_succeeded(self) -> bool:
        return self.entries["status"] == "ok"


def job_folder(output: Path, variant: Variant, key: str, task: Sequence[str], seed: int) -> Path:
    """Return the folder of a variant's fit on one ``[source, target]``, with one seed."""
    task_name = _file_name("--".join(task), identity=task)
    return output / "runs" / task_name / _variant_file_name(variant) / f"{key}_seed={seed}"


def result_header(variant: Variant, key: str, task: Sequence[str], seed: int) -> dict[str, Any]:
    """Return the entries of a ``result.json`` that say which fit it is of."""
    source, target = task
    varied = dict(variant.varied)
    header: dict[str, Any] = {"format_version": FORMAT_VERSION, "source": source, "target": target}
    header |= {"method": variant.method, "variant": variant.name, "varied": varied}
    for setting, entry in _ENTRY_OF_SETTING.items():
        header[entry] = float(varied[setting]) if setting in varied else None
    return header | {"seed": seed, "key": key}


def record_variant(output: Path, planned: PlannedVariant, agreeing: Sequence[Result]) -> None:
    """Make a variant's present key the current one.

    Args:
        output: The benchmark's folder.
        planned: The variant, with its key. Its settings are kept for the user to read.
        agreeing: The results of version 1 that were made with the same settings.
    """
    path = _variant_path(output, planned.variant)
    key = planned.key
    # An old result belongs to the first key that it agrees with. A later key with the same settings
    # means that the user's code has changed.
    version_1_keys = {result.folder.relative_to(output).as_posix(): key for result in agreeing}
    if path.is_file():
        version_1_keys |= _read_json(path, _VARIANT_FILE_REMEDY)["version_1_keys"]

    content = {
        "format_version": FORMAT_VERSION,
        "key": key,
        "settings": planned.settings,
        "files": planned.files,
        "is_edited": False,
        "version_1_keys": version_1_keys,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, content)


def note_edited_variants(output: Path) -> None:
    """Mark each variant whose own files have changed since it was last run, and unmark the rest.

    A file that is gone, as on another computer, counts as unchanged.
    """
    for path in output.glob("variants/*.json"):
        record = _read_json(path, _VARIANT_FILE_REMEDY)
        is_edited = any(
            Path(name).is_file() and content_digest(Path(name)) != stored_digest
            for name, stored_digest in record["files"].items()
        )
        if is_edited != record["is_edited"]:
            write_json(path, record | {"is_edited": is_edited})


def read_results(output: Path) -> list[Result]:
    """Return every result in a benchmark's folder.

    Raises:
        InputError: If a file is damaged, or from a later release.
    """
    results = [read_result(path.parent) for path in sorted(output.glob("runs/*/*/*/result.json"))]
    records = {}
    for variant in {result.variant for result in results}:
        path = _variant_path(output, variant)
        if path.is_file():
            records[variant] = _read_json(path, _VARIANT_FILE_REMEDY)

    for result in results:
        record = records.get(result.variant)
        if record is not None:
            name = result.folder.relative_to(output).as_posix()
            key = result.entries["key"] or record["version_1_keys"].get(name)
            result.is_current = key == record["key"] and not record["is_edited"]
    return results


def read_result(folder: Path) -> Result:
    """Return the result in one fit's folder, in today's format."""
    entries = _read_json(folder / "result.json", remedy="Delete it, and that run is repeated")
    if entries["format_version"] == 1:  # It had no names, no key, and a grid of λ and ε alone.
        varied = {}
        for setting, entry in _ENTRY_OF_SETTING.items():
            if entries[entry] is not None:
                varied[setting] = number_text(entries[entry])
        method = entries["method"]
        if not Path(method).suffix:  # It is a shipped method, and no file.
            method = method.removeprefix("method/")
        entries |= {"method": method, "variant": "", "varied": varied, "key": None}
    return Result(folder, entries)


def write_csv(output: Path, results: Sequence[Result]) -> None:
    """Write ``runs.csv``, in which each varied setting has a column."""
    rows = []
    for result in results:
        row = dict(result.entries)
        varied = row.pop("varied")
        row |= {key: value for key, value in varied.items() if key not in _ENTRY_OF_SETTING}
        rows.append(row | {"current": result.is_current})
    with atomic_write(output / "runs.csv") as path:
        pd.DataFrame(rows).map(_escape_formula).to_csv(path, index=False)


def _read_json(path: Path, remedy: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text("utf-8"))
    except ValueError as error:
        raise InputError(f"{path} is damaged. {remedy}.") from error
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} is from a later release. Upgrade ckb-lightning.")
    return content


def _variant_path(output: Path, variant: Variant) -> Path:
    return output / "variants" / f"{_variant_file_name(variant)}.json"


def _variant_file_name(variant: Variant) -> str:
    values = [value for _, value in variant.varied]
    text = "_".join([variant.name or variant.method, *values])
    return _file_name(text, identity=[variant.method, variant.name, variant.varied])


def _file_name(text: str, identity: object) -> str:
    """Turn any text into a file's name, which ends in a digest of the plain data ``identity``."""
    readable = re.sub(r"[^\w.=-]+", "_", text, flags=re.ASCII)[-_MAX_NAME_LENGTH:]
    identity_digest = digest(json.dumps(identity).encode()).decode()
    return f"{readable}-{identity_digest[:_NAME_DIGEST_LENGTH]}"


def _escape_formula(cell: object) -> object:
    """Mark a cell as text if a spreadsheet would otherwise run it as a formula."""
    if isinstance(cell, str):
        return escape_formula(cell)
    return cell
