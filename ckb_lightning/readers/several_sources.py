"""Joining several labelled sources into one ``Domain``, whose rows remember where they came from.

A *source* is one labelled data set: a path, a DataFrame, a dataset or a pair ``(inputs, labels)``.
A ``Domain`` is a data set once it has been read: its inputs, which are ``Rows``, and its labels.
All sources must be encoded alike, so the later ones are read in the form of the first. For a table
that form is its *fields*, each of which says how one column becomes numbers.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Field
from ckb_lightning.core.tasks import task_of_raw_labels
from ckb_lightning.readers.domain import ArrayRows, Domain, Rows
from ckb_lightning.readers.formats import is_libsvm_file
from ckb_lightning.readers.images import ImageRows
from ckb_lightning.readers.labels import (
    class_key,
    class_labels,
    natural_key,
    values_in_output_order,
)
from ckb_lightning.readers.numbers import is_missing
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.schemas import check_labelled, input_schema
from ckb_lightning.readers.sparse import SparseRows
from ckb_lightning.readers.texts import TextRows, group_repeats

Source = TypeVar("Source")
RowsType = TypeVar("RowsType", bound=Rows)

#: A fit may have at most this many sources.
MAX_SOURCES = 64
#: A pair (inputs, labels) in a list counts as a source only if it has at least this many rows. A
#: shorter pair is taken for one sample, whose input and label happen to be equally long.
_MIN_ROWS_OF_PAIR = 4
#: A column that the first source drops stays dropped if it has more different values than this
#: fraction of the rows, as it then holds ids or free text, and does not merely lack values.
_MAX_DISTINCT_FRACTION = 0.5


class Sources(list[object]):
    """A list that is known to hold one source in each entry, so that nothing has to be guessed.

    The estimators pass their pairs ``(X, y)`` in one.
    """


def as_sources(data: object) -> list[Any]:
    """Return the user's argument ``source`` as a list with one entry for each source.

    A list of paths, DataFrames, datasets or pairs ``(inputs, labels)`` is several sources. None is
    no source. Anything else is one, including a list of samples ``(input, label)``.

    Example:
        >>> as_sources(["north.csv", "south.csv"])
        ['north.csv', 'south.csv']
        >>> as_sources("north.csv")
        ['north.csv']
    """
    if data is None:
        return []
    if isinstance(data, Sources):
        return data
    if isinstance(data, list) and data:
        # A long list of samples is not searched to its end. If all of these entries are sources,
        # and there is one more than the limit, ``read_sources`` refuses the list anyway.
        first_entries = data[: MAX_SOURCES + 1]
        if all(_is_source(entry) for entry in first_entries):
            return data
    return [data]


def read_sources(
    sources: Sequence[Source],
    options: ReadOptions,
    reader: Callable[[Source, ReadOptions], Domain],
) -> Domain:
    """Read one or more sources in one form, and return them as one domain.

    Args:
        sources: What ``as_sources`` returned, with at least one entry.
        options: How to read them. If they hold a model's fields, those give the form. Otherwise the
            first source does, with the categories and filled columns of the others added.
        reader: The function that reads one source.

    Returns:
        The one source, or the rows of all in order, with ``source_names`` and ``source_indices``
        to say where each row came from. Unless the user named groups, the copies of a text are one.

    Raises:
        InputError: If there are over ``MAX_SOURCES``, if one is given twice or lacks labels, or if
            they do not match each other.
    """
    if len(sources) > MAX_SOURCES:
        raise InputError(
            f"The source is a list of {len(sources):,}, and the limit is {MAX_SOURCES} sources. "
            "Merge some, or for one source of texts or images give a pair (inputs, labels)."
        )

    if len(sources) == 1 or options.fields:
        domains = [reader(source, options) for source in sources]
    else:
        domains = _read_in_form_of_first(sources, options, reader)

    for domain in domains:
        check_labelled(domain)
    source = domains[0]
    if len(domains) > 1:
        source = _join_domains(domains)

    if isinstance(source.rows, TextRows) and source.groups is None:
        source.groups = group_repeats(source.rows.texts)
    return source


# Telling a list of sources from a list of samples


def _is_source(entry: object) -> bool:
    """Return whether an entry of a list is a whole source, and not one sample."""
    if not isinstance(entry, tuple) or len(entry) != 2:
        return isinstance(entry, str | os.PathLike | pd.DataFrame | Dataset)

    inputs, labels = entry
    n_inputs = _count_rows(inputs)
    n_labels = _count_rows(labels)
    if n_inputs != n_labels or n_inputs < _MIN_ROWS_OF_PAIR:
        return False

    is_sparse = hasattr(inputs, "toarray")
    if is_sparse or getattr(inputs, "ndim", 1) > 1:
        return True
    # Inputs of one axis are a single sample's vector if their entries are numbers. They are the
    # rows of a source if their entries are texts, paths or arrays.
    first_input = next(iter(inputs))
    return isinstance(first_input, str | os.PathLike) or np.ndim(first_input) > 0


def _count_rows(values: Any) -> int:
    """Return the length of a list or of an array's first axis. A single number or text has 0."""
    if isinstance(values, list):
        return len(values)
    shape = np.shape(values)
    return shape[0] if shape else 0


# Reading the sources alike


def _read_in_form_of_first(
    sources: Sequence[Source],
    options: ReadOptions,
    reader: Callable[[Source, ReadOptions], Domain],
) -> list[Domain]:
    """Read several sources so that all have the same inputs and the same labels for a folder.

    The first gives the form, and the others complete it. Tables and libsvm files are therefore read
    twice: once to find their columns and categories, and once to be encoded by those of all.
    """
    first = reader(sources[0], options)
    # The schema records the first source's form, and ``for_model`` turns it into options below.
    schema = input_schema(first, options.task)

    has_encoded_columns = any(field.kind != "text" for field in schema.fields)
    is_table = has_encoded_columns or options.text_column is not None
    if is_table:
        tables = [first, *(reader(source, options) for source in sources[1:])]
        schema.fields = _shared_fields(sources, tables, options, reader)
    elif schema.kind == "vectors":
        # A libsvm file has no count of columns, and ends with the last one that it uses.
        libsvm_files = [source for source in sources[1:] if is_libsvm_file(source, options)]
        shapes = [reader(source, options).rows.shape for source in libsvm_files]
        schema.shape = max([schema.shape, *shapes])

    domains = []
    if not is_table and schema.shape == first.rows.shape:
        domains.append(first)  # It has the final form already.

    folders = {**options.folders, **first.folders}
    # ``for_model`` gives options for unlabelled data, but these sources still need their labels.
    options = replace(options.for_model(schema), is_source=True)
    for source in sources[len(domains) :]:
        domain = reader(source, replace(options, folders=folders))
        folders = domain.folders | folders  # Each list of images is matched to all before it.
        domains.append(domain)
    return domains


def _shared_fields(
    sources: Sequence[Source],
    tables: Sequence[Domain],
    options: ReadOptions,
    reader: Callable[[Source, ReadOptions], Domain],
) -> list[Field]:
    """Return the fields by which all of several tables are encoded.

    They are the first table's. A column for which it has too few values to give a field, as when it
    is empty, gets that of the next table that has one, if all the tables have that column.

    Args:
        sources: The tables as the user gave them.
        tables: Each of them, as it was read by fields of its own.
        options: How they were read.
        reader: The function that reads one source.
    """
    all_fields = [field for table in tables for field in table.fields]
    field_of_column: dict[str, Field] = {}
    for field in all_fields:
        field_of_column.setdefault(field.name.casefold(), field)

    # For each table, the cells of those columns that only other tables have a field for.
    unencoded_cells = []
    columns_in_all = set(field_of_column)
    for source, table in zip(sources, tables, strict=True):
        encoded_names = {field.name.casefold() for field in table.fields}
        other_names = field_of_column.keys() - encoded_names
        cells_options = options.for_model(input_schema(table, options.task))
        cells_by_name = _read_columns(source, other_names, cells_options, reader)
        unencoded_cells.append(cells_by_name)
        columns_in_all &= encoded_names | cells_by_name.keys()

    fields = list(tables[0].fields)
    for name, cells in unencoded_cells[0].items():
        is_like_id = cells.nunique() > _MAX_DISTINCT_FRACTION * len(cells)
        if name in columns_in_all and not is_like_id and field_of_column[name].kind != "text":
            fields.append(field_of_column[name])

    columns_with_gaps = set()
    for columns in unencoded_cells:
        for name, cells in columns.items():
            if is_missing(cells, options.missing_values).any():
                columns_with_gaps.add(name)
    return [
        _merge_field(field, all_fields, has_gaps=field.name.casefold() in columns_with_gaps)
        for field in fields
    ]


def _read_columns(
    source: Source,
    names: set[str],
    options: ReadOptions,
    reader: Callable[[Source, ReadOptions], Domain],
) -> dict[str, pd.Series]:
    """Return a table's cells in those of some columns that it has, by their case-folded names.

    The ``options`` must be those of a target, as a source does not keep its cells.
    """
    if not names:
        return {}
    table = reader(source, options).raw_table
    if table is None:
        return {}
    return {name.casefold(): table[name] for name in table if name.casefold() in names}


def _merge_field(field: Field, all_fields: Sequence[Field], has_gaps: bool) -> Field:
    """Return one source's field for a column, with the categories of the others added.

    A *flagged* field has a further encoded column that marks its missing cells. The result is
    flagged if the field of any source is.

    Args:
        field: The field to complete.
        all_fields: The fields of every source.
        has_gaps: Whether a source that has no field for the column has missing cells in it.
    """
    categories = set(field.categories)
    flagged = field.flagged
    for other in all_fields:
        if other.name.casefold() == field.name.casefold() and other.kind == field.kind:
            categories.update(other.categories)
            flagged = flagged or other.flagged

    if has_gaps and field.kind == "category":
        categories.add("")  # The category of a missing cell.
    elif has_gaps and field.kind != "text":
        flagged = True
    return replace(field, categories=sorted(categories), flagged=flagged)


# Joining the sources


def _join_domains(domains: list[Domain]) -> Domain:
    """Return the rows of several labelled domains as one, which is otherwise like the first."""
    first = domains[0]
    names = _distinct_names(domains)
    _check_alike(domains, names)

    items = []
    notes = []
    folders: dict[str, str] = {}
    for name, domain in zip(names, domains, strict=True):
        items += [f"{domain.item_name(row)} of {name}" for row in range(len(domain))]
        notes += [f"{os.path.basename(name)}: {note}" for note in domain.notes]
        folders = domain.folders | folders
    lengths = [len(domain) for domain in domains]

    joined = replace(
        first,
        name=", ".join(names),
        rows=_join_rows([domain.rows for domain in domains]),
        items=items,
        notes=notes,
        source_names=names,
        source_indices=np.repeat(np.arange(len(domains)), lengths),
        # The first source's masks of missing cells would be too short for the joined rows.
        missing_cells={},
        folders=folders,
    )
    # Every source has these or none has. A group's name means the same group in all of them.
    if first.groups is not None:
        joined.groups = np.concatenate([np.asarray(domain.groups) for domain in domains])
    if first.weights is not None:
        joined.weights = np.concatenate([np.asarray(domain.weights) for domain in domains])

    labels = np.concatenate([_labels_in_order_of(first, domain) for domain in domains])
    if task_of_raw_labels(labels).is_classification:  # Class names have one axis, and values two.
        joined.labels = class_labels(labels)  # One source's "5" and another's "5.0" become one.
        _check_classes_are_named_alike(joined)
        joined.classes = _merge_classes(domains, joined.labels)
    else:
        joined.labels = labels
    return joined


def _distinct_names(domains: list[Domain]) -> list[str]:
    """Return the sources' names, numbered if two are the same. A file given twice is refused."""
    names = [domain.name for domain in domains]
    if len(set(names)) == len(names):
        return names

    for name in names:
        if names.count(name) > 1 and os.path.exists(name):
            raise InputError(f"{name} is given twice as a source. Leave one out.")
    # Objects from Python have only their type's name, such as "the source DataFrame".
    return [f"{name} {number}" for number, name in enumerate(names, start=1)]


def _check_alike(domains: list[Domain], names: list[str]) -> None:
    """Refuse a source whose inputs or labels have another form than those of the first."""
    first = domains[0]
    for name, domain in zip(names, domains, strict=True):
        assert domain.labels is not None and first.labels is not None
        shapes_differ = domain.rows.shape != first.rows.shape
        only_one_has_texts = (domain.rows.kind == "texts") != (first.rows.kind == "texts")
        labels_differ = domain.labels.shape[1:] != first.labels.shape[1:]
        if shapes_differ or only_one_has_texts or labels_differ:
            raise InputError(
                f"{name} holds {domain.rows.kind} of shape {domain.rows.shape}, and {names[0]} "
                f"holds {first.rows.kind} of shape {first.rows.shape}, or their labels differ in "
                "form. Prepare every source in the same way."
            )


def _labels_in_order_of(first: Domain, domain: Domain) -> np.ndarray:
    """Return a source's labels, with a regression's outputs in the order of the first source's."""
    assert domain.labels is not None
    if domain.has_class_labels:
        return domain.labels
    # The outputs are matched by name. If no name matches, they keep their order.
    return values_in_output_order(domain, first.label_names)


def _check_classes_are_named_alike(joined: Domain) -> None:
    """Refuse a source whose classes are numbers while the others' are words, or the reverse.

    One side then probably writes 0 and 1 for the classes that the other calls cat and dog. A source
    that shares any class with the others is accepted.
    """
    assert joined.labels is not None
    for index, name in enumerate(joined.source_names):
        classes = set(joined.labels[joined.source_indices == index])
        other_classes = set(joined.labels[joined.source_indices != index])
        only_one_is_numbered = _are_numbers(classes) != _are_numbers(other_classes)
        if classes.isdisjoint(other_classes) and only_one_is_numbered:
            raise InputError(
                f"{name} has the classes {short_list(sorted(classes))}, and the other sources "
                f"{short_list(sorted(other_classes))}. Classes are matched by name: "
                "name them alike."
            )


def _merge_classes(domains: list[Domain], labels: np.ndarray) -> list[str]:
    """Return the classes of all the sources, each once.

    Classes that a source lists in its own order (``Domain.classes``) come first, in that order. The
    rest follow, sorted with "a2" before "a10". Classes that are all numbers are simply sorted.
    """
    names = []
    for domain in domains:
        names += domain.classes
    names += sorted(set(labels), key=natural_key)

    # Spellings such as 5 and 5.0 are one class. The dict keeps its first position and its last
    # spelling, which is the one in ``labels`` if any row has that class.
    name_of_key = {class_key(name): name for name in names}
    classes = list(name_of_key.values())
    if _are_numbers(classes):
        classes.sort(key=natural_key)
    return classes


def _are_numbers(class_names: Iterable[str]) -> bool:
    return all(name.isdigit() for name in class_names)


def _join_rows(parts: Sequence[Rows]) -> Rows:
    """Return the inputs of all the sources, as one object of their class where that is possible."""
    if _are_all(parts, ImageRows):
        paths = [path for part in parts for path in part.paths]
        return ImageRows(paths, parts[0].shape)
    if _are_all(parts, TextRows):
        texts = [text for part in parts for text in part.texts]
        # ``columns`` holds the table's other columns as numbers, (rows, columns).
        return TextRows(texts, np.concatenate([part.columns for part in parts]))
    if _are_all(parts, ArrayRows):
        return ArrayRows(np.concatenate([part.array for part in parts]))
    if _are_all(parts, SparseRows):
        return SparseRows(scipy.sparse.vstack([part.matrix for part in parts]))
    return _ChainedRows(parts)


def _are_all(parts: Sequence[Rows], rows_class: type[RowsType]) -> TypeGuard[Sequence[RowsType]]:
    # A subclass does not count, as joining would rebuild it as the base class.
    return all(type(part) is rows_class for part in parts)


class _ChainedRows(Rows):
    """Several sources' inputs end to end, which stay where they are, as in a ``ConcatDataset``.

    It serves for sources whose ``Rows`` cannot be merged, such as users' own datasets.
    """

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts = parts
        #: The index of each part's first row, and then the number of all the rows.
        self.starts = np.cumsum([0] + [len(part) for part in parts])
        self.kind = parts[0].kind
        self.shape = parts[0].shape
        self.in_memory = all(part.in_memory for part in parts)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, indices: np.ndarray) -> Tensor:
        # ``pixel_range`` holds the values of black and white for images of over 8 bits.
        # ``apply_pixel_range`` sets it only on this object, so it is handed on to the parts here.
        for rows in self.parts:
            rows.pixel_range = self.pixel_range

        part_of_row = np.searchsorted(self.starts, indices, side="right") - 1
        batches = []
        for part in np.unique(part_of_row):
            indices_in_part = indices[part_of_row == part] - self.starts[part]
            batches.append(self.parts[part].take(indices_in_part))

        # The batches have the rows sorted by part. The inverse of that order puts them back.
        order_by_part = part_of_row.argsort(kind="stable")
        return torch.cat(batches)[order_by_part.argsort()]

    def intensity_ranges(self) -> np.ndarray:
        """Return the lowest and the highest value of each image of over 8 bits, as (images, 2)."""
        return np.concatenate([rows.intensity_ranges() for rows in self.parts])
