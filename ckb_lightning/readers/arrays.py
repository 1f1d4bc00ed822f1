"""Feature files: ``.npz``, ``.npy``, ``.pt`` and ``.mat``. None of them is ever unpickled."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ckb_lightning.core.errors import InputError, listing, require
from ckb_lightning.core.schema import positional_names
from ckb_lightning.core.spelling import regression_setting, setting
from ckb_lightning.readers import fields, signals, sparse, suspect_columns, tables
from ckb_lightning.readers.domain import ArrayRows, Domain, reading
from ckb_lightning.readers.images import ByteImageRows
from ckb_lightning.readers.labels import class_labels, value_labels
from ckb_lightning.readers.numbers import is_code
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.storage.files import check_archive, check_expanded_size, load_tensors

SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".mat")

_KEYS = {
    "features": ("features", "fts", "feas", "fea", "embeddings", "x", "data", "arr_0"),
    "labels": ("labels", "label", "y", "targets", "arr_1"),
    "classes": ("classes",),
}
_SIDES = {"source": ("s", "src", "source"), "target": ("t", "tar", "tgt", "target")}


def read_array(path: Path, options: ReadOptions) -> Domain:
    return from_arrays(path, load_arrays(path, options), options)


def load_arrays(path: Path, options: ReadOptions) -> dict[str, Any]:
    suffix = path.suffix.lower()
    reader = {".npz": _numpy, ".npy": _numpy, ".mat": _matlab}.get(suffix, _torch)
    with reading(path, f"a {suffix} file"):
        try:
            return reader(path, options)
        except ValueError as error:
            if not re.search("pickle|Python objects", str(error)):
                raise
            raise InputError(
                f"{path} holds pickled objects, or is not a NumPy file. Pickles are never loaded, "
                "because they can run code. Save numbers and text only, as in names.astype(str)."
            ) from error


def from_arrays(path: Path, found: dict[str, Any], options: ReadOptions) -> Domain:
    """From ``features``, dense or sparse, and any ``labels`` and ``classes``."""
    features, labels = found["features"], found.get("labels")
    if are_images(features) and not (options.tensors and features.ndim == 3):
        domain = Domain(str(path), ByteImageRows(features, options.image_shape))
    else:
        dense = isinstance(features, np.ndarray)
        features = _matrix(path, features, options) if dense else sparse.checked(path, features)
        placed = (
            options.label_columns and features.ndim == 2 and not _has_no_labels(features, options)
        )
        if labels is None and placed:
            features, labels = _split_columns(path, features, options)
        if dense:
            domain = _dense_domain(path, features, options)
        else:
            domain = Domain(str(path), sparse.SparseRows(features))
    if labels is not None:
        add_labels(domain, labels, found.get("classes"), options)
    return domain


def as_frame(path: Path, features: np.ndarray, options: ReadOptions) -> pd.DataFrame:
    """Return a matrix as a table, with the names that the model knows its columns by."""
    if options.is_learning:
        return pd.DataFrame(features, columns=positional_names(features.shape[1]))
    names = _model_columns(options)
    if features.shape[1] != len(names):
        raise InputError(
            f"{path} has {features.shape[1]} columns, and the source has {len(names)}. "
            "Pass a DataFrame, so that they can be matched by name."
        )
    return pd.DataFrame(features, columns=names)


def _model_columns(options: ReadOptions) -> list[str]:
    """Return the columns that a matrix needs for a model of a table, in order."""
    used = [field.name for field in options.fields]
    positions = positional_names(len(used) + len(options.unused))
    source_was_array = set(positions) == {*used, *options.unused}
    return positions if source_was_array else used


def _has_no_labels(features: Any, options: ReadOptions) -> bool:
    """Return whether a matrix is only as wide as the model's inputs."""
    return features.shape[1] == _input_width(options)


def _input_width(options: ReadOptions) -> int | None:
    return len(_model_columns(options)) if options.fields else options.width


def _dense_domain(path: Path, features: np.ndarray, options: ReadOptions) -> Domain:
    """Return signals or vectors. A matrix gives the same numbers as a table of it would."""
    if features.ndim == 2 and _needs_encoding(features, options):
        frame = as_frame(path, features, options)
        return tables.from_frame(path, frame, replace(options, labels_elsewhere=True))
    gaps: dict[str, np.ndarray] = {}
    if features.ndim == 2 and len(options.fills) == features.shape[1]:
        features, gaps = _filled(features, options)
    _check_finite(path, features)
    return Domain(str(path), ArrayRows(features), gaps=gaps)


def _needs_encoding(features: np.ndarray, options: ReadOptions) -> bool:
    """Return whether a matrix must go through the reader of tables, as that would change it."""
    if not options.is_learning:
        return bool(options.fields)
    if options.raw_arrays:
        return False
    lowest, highest = features.min(0).astype(float), features.max(0).astype(float)
    return bool(
        np.isnan(lowest).any()
        or fields.needs_offset(lowest, highest).any()
        or suspect_columns.has_id_column(features)
        or (options.missing_values and is_code(features, options.missing_values).any())
        or options.exclude_columns
        or options.categorical_columns
    )


def _filled(features: np.ndarray, options: ReadOptions) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the matrix with the source's medians in its gaps, and where those are by column."""
    if not (options.missing_values or np.isnan(features.min())):
        return features, {}
    missing = np.isnan(features) | is_code(features, options.missing_values)
    columns = zip(positional_names(features.shape[1]), missing.T, strict=True)
    gaps = {name: rows for name, rows in columns if rows.any()}
    if gaps:
        options.notes.append(f"missing cells get the source's median: {listing(gaps)}")
    return np.where(missing, options.fills, features), gaps


def are_images(features: Any) -> bool:
    """Bytes with four axes are, and so are those with three if both sides have 16 pixels."""
    sides = sorted(features.shape[1:])[-2:]
    least = {3: 16, 4: 2}.get(features.ndim)
    return least is not None and str(features.dtype).endswith("uint8") and sides[0] >= least


def add_labels(
    domain: Domain, labels: np.ndarray, classes: np.ndarray | None, options: ReadOptions
) -> None:
    if labels.ndim == 2 and len(labels) == 1 != len(domain):
        labels = labels.T
    if labels.shape[:1] != (len(domain),):
        raise InputError(
            f"{domain.name} has features of shape {(len(domain), *domain.rows.shape)} and labels "
            f"of shape {labels.shape}. Save one row of each per sample."
        )
    if not options.task.is_classification:
        domain.labels = value_labels(labels, domain.name, options)
    else:
        _add_classes(domain, labels, classes, options)


def _roles(path: Path, keys: Iterable[Any], options: ReadOptions) -> dict[str, str]:
    """The file's own key for the features, and for the labels and classes if it has them."""
    folded = {str(key).lower(): key for key in keys if not str(key).startswith(("__", "#"))}
    roles = {
        role: folded[name]
        for role, names in _KEYS.items()
        for name in reversed(names)
        if name in folded
    }
    if "features" not in roles:  # The file may hold both domains, as Xs, Ys, Xt and Yt.
        side = options.side or ("source" if options.is_source else "target")
        for role in ("features", "labels"):
            forms = (x for n in _KEYS[role] for end in _SIDES[side] for x in (n + end, end + n))
            plain = {name.replace("_", ""): key for name, key in folded.items()}
            if (key := next((plain[form] for form in forms if form in plain), None)) is not None:
                roles[role] = key
                options.notes.append(f"the {role} are its '{key}'")
    if "features" not in roles:
        raise InputError(
            f"{path} has no 'features' entry; it has: {listing(folded.values()) or 'nothing'}. "
            "Save it with the keys 'features' and, optionally, 'labels' and 'classes'."
        )
    return roles


def _numpy(path: Path, options: ReadOptions) -> dict[str, Any]:
    check_archive(path)
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {"features": loaded}
    with loaded:
        found = {role: loaded[key] for role, key in _roles(path, loaded.files, options).items()}
        if {"format", "shape", "data"} <= set(loaded.files):
            import scipy.sparse

            check_expanded_size(path, 8 * int(loaded["shape"][0]))
            found["features"] = scipy.sparse.load_npz(path)
            if hasattr(found["features"], "check_format"):
                found["features"].check_format()
    return found


def _torch(path: Path, options: ReadOptions) -> dict[str, np.ndarray]:
    loaded = load_tensors(path)
    if isinstance(loaded, torch.Tensor):
        loaded = [loaded]
    if isinstance(loaded, tuple | list):
        loaded = dict(zip(_KEYS, loaded, strict=False))

    def array(value: Any) -> np.ndarray:
        if not isinstance(value, torch.Tensor):
            return np.asarray(value)
        check_expanded_size(path, value.numel() * value.element_size())
        value = value.detach().to_dense()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()

    return {role: array(loaded[key]) for role, key in _roles(path, loaded, options).items()}


def _matlab(path: Path, options: ReadOptions) -> dict[str, np.ndarray]:
    import scipy.io
    import scipy.sparse

    version = scipy.io.matlab.matfile_version(str(path))[0]
    if version == 2:
        return _matlab_hdf5(path, options)
    # Each variable is opened by itself, as SciPy cannot list a file that holds a MATLAB object.
    if version == 1:
        with path.open("rb") as file:
            variables = dict(scipy.io.matlab.varmats_from_mat(file))
    else:
        variables = {name: path for name, *_ in scipy.io.whosmat(path)}
    found = {}
    for role, key in _roles(path, variables, options).items():
        check_expanded_size(path, 8 * math.prod(scipy.io.whosmat(variables[key])[0][1]))
        value = scipy.io.loadmat(variables[key])[key]
        value = value.toarray() if scipy.sparse.issparse(value) else value
        if value.dtype == object:  # A cell array of names.
            value = np.array([cell.item() for cell in value.ravel()])
        found[role] = value
    return found


def _matlab_hdf5(path: Path, options: ReadOptions) -> dict[str, np.ndarray]:
    h5py = require("h5py", "formats", "A MATLAB v7.3 file")

    def array(node: Any) -> np.ndarray:
        if not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
            raise InputError(f"{path} holds a struct, a sparse matrix or a link. Save full arrays.")
        check_expanded_size(path, node.nbytes)
        value = node[()].T  # MATLAB stores columns first.
        if node.attrs.get("MATLAB_class") == b"char":
            return np.array(["".join(map(chr, row)) for row in value])
        if h5py.check_ref_dtype(node.dtype):
            return np.array([array(node.file[cell]).item() for cell in value.ravel()])
        return value

    with h5py.File(path, "r") as file:
        keys = [key for key in file if isinstance(file.get(key, getlink=True), h5py.HardLink)]
        return {role: array(file[key]) for role, key in _roles(path, keys, options).items()}


def _matrix(path: Path, features: np.ndarray, options: ReadOptions) -> np.ndarray:
    if features.ndim == 3 and options.channels_last:
        features = features.transpose(0, 2, 1)
    one_signal = features.ndim == 3 and features.shape[2] > 1 and not options.vectors
    line = (
        features.ndim and features.size and features[0].size == max(features.shape[1:], default=1)
    )
    if line and not one_signal:
        if features.ndim == 3 and features.shape[2] > 1:
            options.notes.append("one channel is read as a vector (see the signals config)")
        features = features.reshape(len(features), -1)  # Such as pooled maps, (n, d, 1, 1).
    if features.ndim not in (2, 3) or not features.size or features.dtype.kind not in "fiub":
        raise InputError(
            f"{path} has features of shape {features.shape} and type {features.dtype}. Save "
            "numbers of shape (samples, width) or (samples, channels, time), or images as uint8, "
            "with at least one sample."
        )
    if features.ndim == 2:
        return features
    doubtful = features.shape[1] > features.shape[2] and options.channels_last is None
    if doubtful and options.is_source:
        raise InputError(
            f"{path} has the shape {features.shape}, with more channels than steps. If it is "
            f"(rows, time, channels), add {setting('channels_last', True)}, and if not, false. "
            "Grey images "
            "need an axis for their one channel."
        )
    return signals.completed(path, features, options)


def _split_columns(
    path: Path, features: Any, options: ReadOptions
) -> tuple[Any, np.ndarray | None]:
    """Take labels out of a bare matrix by column number."""
    width = _input_width(options)
    if width and features.shape[1] != width + len(options.label_columns):
        return features, None
    try:
        columns = [int(column) for column in options.label_columns]
        rest, labels = np.delete(np.arange(features.shape[1]), columns), features[:, columns]
        return features[:, rest], labels if isinstance(labels, np.ndarray) else labels.toarray()
    except (ValueError, IndexError) as error:
        raise InputError(
            f"{path} has {features.shape[1]} unnamed columns and no 'labels' entry. Give "
            f"{setting('label_column')} as a number from 0, or -1 for the last."
        ) from error


def _check_finite(path: Path, features: np.ndarray) -> None:
    for start in range(0, len(features), 4096):
        block = features[start : start + 4096]
        block = block.reshape(len(block), -1)
        with np.errstate(over="ignore"):
            bad = ~np.isfinite(block.astype(np.float32))
        if features.ndim == 3:  # It marks the end of a signal.
            bad &= ~np.isnan(block)
        if bad.any():
            row, column = np.argwhere(bad)[0]
            raise InputError(
                f"{path} holds {block[row, column]} at row {start + row}, column {column} "
                "(counting from 0). Replace NaN, infinite and huge values, or remove their rows. "
                "Signals that are filled up with NaN need an axis for their channels."
            )


def _add_classes(
    domain: Domain, labels: np.ndarray, classes: np.ndarray | None, options: ReadOptions
) -> None:
    path = Path(domain.name)
    labels = labels.reshape(len(labels), -1)
    if labels.shape[1] > 1:
        if labels.dtype.kind not in "fiub" or not (np.count_nonzero(labels, axis=1) == 1).all():
            raise InputError(
                f"{path} has labels of shape {labels.shape}. Multi-label data is not supported: "
                f"save one class per sample, or use {regression_setting()} to predict several "
                "numbers."
            )
        labels = labels.argmax(1)
    labels = labels.ravel()
    if classes is None or labels.dtype.kind in "US":
        domain.labels = class_labels(labels)
        return
    names = class_labels(classes.ravel())
    low, high, from_one = np.nanmin(labels), np.nanmax(labels), options.first_label
    if from_one is None or (labels == 0).any() or high == len(names):
        from_one = int(low >= 1 and (high == len(names) or path.suffix.lower() == ".mat"))
    if from_one or low >= 1:
        options.notes.append(
            f"its labels count the classes from {from_one} ({setting('first_label')})"
        )
    indices = np.nan_to_num(labels.astype(float), nan=-1) - from_one
    if indices.max() >= len(names) or (indices % 1).any() or len(set(names) - {None}) < len(names):
        raise InputError(
            f"{path} has labels from {labels.min()} to {labels.max()} and {len(set(names))} "
            "distinct 'classes'. Each label must be the position of its name in 'classes'."
        )
    domain.labels = np.array([*names, None])[np.maximum(indices, -1).astype(int)]
    domain.classes, domain.first_label = list(names), from_one
