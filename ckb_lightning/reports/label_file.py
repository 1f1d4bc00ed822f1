"""The CSV file in which a user labels the suggested rows of a target.

The filled-in file is then given to a fit or a test as ``target_labels``. The report's page offers
the same file for download.

An *item* is a row's name, such as an image's path or a row number. The domain "target" holds the
rows that a fit adapts to, and "test" those that it scores. They are the same rows, unless a
benchmark has a separate test set.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ckb_lightning.core.schema import Schema
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.readers.fingerprints import fingerprints
from ckb_lightning.readers.target_labels import label_headers
from ckb_lightning.storage.csv_files import csv_writer, escape_formula
from ckb_lightning.storage.files import StrPath, atomic_write
from ckb_lightning.storage.own_tables import check_replaceable


def write_label_file(path: StrPath, items: Sequence[str], data: DomainPair, chosen: str) -> None:
    """Write a CSV file with a blank label for each item, for the user to fill in.

    The file has no predictions, which would sway whoever labels it. Each row of a table gets a
    fingerprint of its content, by which its label finds it even after a sort.

    Args:
        path: The file to write.
        items: The names of the rows to label.
        data: The target that they are from.
        chosen: How they were chosen: "suggested" to train on, "random" to score the model, or
            "disagreement" to compare two models. Suggested rows are followed by the labels given so
            far, so that the next fit needs only this file.

    Raises:
        InputError: If the path holds labels or other data, which would be lost.
    """
    check_replaceable(Path(path))
    header = label_file_header(data)
    blank_labels = [""] * len(label_headers(data.schema))  # One, or one for each value.

    is_suggested = chosen == "suggested"
    domain = data.domain("target" if is_suggested else "test")
    row_of_item = {domain.item_name(row): row for row in range(len(domain))}
    row_fingerprints = fingerprints(domain, [row_of_item[item] for item in items])

    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv_writer(file)
        writer.writerow(header)
        for item, fingerprint in zip(items, row_fingerprints, strict=True):
            # An apostrophe goes before any text that a spreadsheet would run as a formula.
            writer.writerow([escape_formula(item), *blank_labels, chosen, fingerprint])

        if is_suggested:
            # The labels given so far follow. With ``strict``, a class that the model lacks is an
            # error and is not passed over.
            target_labels = data.matched_target_labels(role="target", strict=True)
            if target_labels is not None:
                writer.writerows(label_file_lines(data, target_labels.rows))


def label_file_header(data: DomainPair) -> list[str]:
    """Return the column names of a file of labels. A regression has a label for each output."""
    return ["item", *label_headers(data.schema), "chosen", "fingerprint"]


def label_file_lines(data: DomainPair, rows: Sequence[int]) -> list[list[str]]:
    """Return the filled-in lines of the file, as cells, for rows that have ``target_labels``."""
    target = data.domain("target")
    lines = []
    for row, fingerprint in zip(rows, fingerprints(target, rows), strict=True):
        item = escape_formula(target.item_name(row))
        labels = label_cells(data, row)
        if data.schema.task.is_classification:
            labels = [spell_class(name, data.schema) for name in labels]
        lines.append([item, *labels, "", fingerprint])  # The column "chosen" stays blank.
    return lines


def spell_class(name: str, schema: Schema) -> str:
    """Return a class as a file of labels has it.

    A class that the source lacks keeps its mark, as the next fit starts from that source again.
    """
    if name in schema.added:
        return f"new:{name}"
    return escape_formula(name)


def label_cells(data: DomainPair, row: int) -> list[str]:
    """Return a row's entry in ``target_labels`` as text: a class's name, or each value."""
    target_labels = data.matched_target_labels(role="target")
    assert target_labels is not None
    label = target_labels.labels[row]

    if data.schema.task.is_classification:
        return [data.schema.outputs[int(label)]]
    # As a float32, 0.1 is written "0.1" and not "0.10000000149011612".
    return [str(np.float32(value)) for value in label.tolist()]
