"""Summarise the data that was read, so that the user can check it.

A *domain* is one data set: the labelled *source*, or the *target* to predict. A fit prints the
overview of each before it trains, and stores both in ``summary.json``.
"""

import os
from collections import Counter
from typing import TypedDict

import numpy as np

from ckb_lightning.core.phrases import short_list
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows
from ckb_lightning.readers.texts import TextRows

#: How many evenly spaced rows are compared to tell whether two arrays are the same.
_COMPARED_ROWS = 50


class Overview(TypedDict, total=False):
    """What was read of one domain, as plain data. A key that does not apply is absent.

    Attributes:
        name: How messages refer to the domain, usually its path.
        rows: The number of rows.
        kind: What a row is: "vectors", "images", "signals", "texts" or "tensors".
        shape: The shape of one row, unless it is a text.
        columns: For each kind of column, such as "number" or "date", the names of a table's input
            columns of that kind.
        classes: The number of rows in each class, with the commonest first. A target has them if
            its file holds labels, which are used to measure the model and never to train it.
        sources: If several data sets were joined into one source, the number of rows from each.
        notes: What was inferred or dropped in reading it.
    """

    name: str
    rows: int
    kind: str
    shape: list[int]
    columns: dict[str, list[str]]
    classes: dict[str, int]
    sources: dict[str, int]
    notes: list[str]


def overview(domain: Domain) -> Overview:
    """Return a domain's size, columns, classes and notes, as ``summary.json`` holds them."""
    summary: Overview = {"name": domain.name, "rows": len(domain), "kind": domain.rows.kind}
    if domain.rows.kind != "texts":  # The shape of a text is only that of its padded bytes.
        summary["shape"] = list(domain.rows.shape)

    for field in domain.fields:  # Each describes one input column of a table.
        names_by_kind = summary.setdefault("columns", {})
        names_by_kind.setdefault(field.kind, []).append(field.name)

    if domain.labels is not None and domain.has_class_labels:
        class_counts = Counter(label for label in domain.labels if label is not None)
        summary["classes"] = dict(class_counts.most_common())

    if domain.source_indices is not None:  # For each row, which of the joined sources it is from.
        row_counts = np.bincount(domain.source_indices).tolist()
        summary["sources"] = dict(zip(domain.source_names, row_counts, strict=True))

    summary["notes"] = list(dict.fromkeys(domain.notes))  # Each note once, in order.
    return summary


def format_overview(role: str, summary: Overview) -> list[str]:
    """Format a domain's overview for the console, as a headline and indented details.

    Args:
        role: "source" or "target".
        summary: The domain's overview.
    """
    details = []
    for source, n_rows in summary.get("sources", {}).items():
        details.append(f"{n_rows:,} from {source}")

    if role == "source":  # A target is read with the same columns.
        for kind, names in summary.get("columns", {}).items():
            details.append(f"{len(names):,} {kind} column(s): {short_list(names)}")

    if summary.get("classes"):
        details.append(_describe_classes(role, summary["classes"]))
    details += summary["notes"]

    indented_details = [f"  {line}" for line in details]
    return [_headline(role, summary), *indented_details]


def _headline(role: str, summary: Overview) -> str:
    """Return a line such as "Source: 1,000 images of 3 x 224 x 224 from photos"."""
    origin = summary["name"]
    if "sources" in summary:
        origin = f"{len(summary['sources'])} sources"
    return f"{role.capitalize()}: {summary['rows']:,} {_describe_rows(summary)} from {origin}"


def _describe_rows(summary: Overview) -> str:
    """Return what a domain's rows are, in the plural."""
    if "columns" in summary:  # A table, even if one of its columns is a text.
        return "rows"

    kind = summary["kind"]
    shape = summary.get("shape", [])
    if kind == "signals":
        return f"signals of {shape[0]} channel(s) and {shape[1]} steps"
    if not shape:
        return kind
    size = " x ".join(map(str, shape))
    return f"{kind} of {size}"


def _describe_classes(role: str, class_counts: dict[str, int]) -> str:
    """Return a line such as "2 classes: cat (600), dog (400)"."""
    heading = f"{len(class_counts):,} classes"
    if role != "source":
        heading += ", for scores only"
    counts = short_list(f"{name} ({count:,})" for name, count in class_counts.items())
    return f"{heading}: {counts}"


def shared_fraction(source: Domain, target: Domain) -> float:
    """Return the fraction of the target's rows that are also the source's.

    A large fraction suggests that the user gave the same data twice, which a fit warns of. Image
    files are compared by their paths, and texts as they are. For other data the fraction is 1 if
    both domains look like the same array, and otherwise 0.
    """
    if isinstance(source.rows, ImageRows) and isinstance(target.rows, ImageRows):
        source_paths = {os.path.abspath(path) for path in source.rows.paths}
        is_shared = [os.path.abspath(path) in source_paths for path in target.rows.paths]
        return float(np.mean(is_shared))

    if isinstance(source.rows, TextRows) and isinstance(target.rows, TextRows):
        source_texts = set(source.rows.texts)
        is_shared = [text in source_texts for text in target.rows.texts]
        return float(np.mean(is_shared))

    return float(_look_like_same_array(source, target))


def _look_like_same_array(source: Domain, target: Domain) -> bool:
    """Return whether two domains are in memory, equally long, and equal in a sample of rows."""
    are_in_memory = source.rows.in_memory and target.rows.in_memory
    if len(source) != len(target) or not are_in_memory:
        return False

    indices = np.linspace(0, len(source) - 1, _COMPARED_ROWS, dtype=int)
    source_rows = source.rows.take(indices).numpy()
    target_rows = target.rows.take(indices).numpy()
    return np.array_equal(source_rows, target_rows)
