"""Loading feature files: NumPy's ``.npz`` and ``.npy``, PyTorch's ``.pt`` and MATLAB's ``.mat``.

Such a file holds up to three arrays, each with a *role*: "features", "labels", or "classes", which
are the names that the labels index. *Features* here are the user's inputs, as in scikit-learn. This
module finds and loads the arrays, and ``arrays.py`` checks them and makes a ``Domain``. No pickled
object that could run code is loaded. The ``check_*_size`` functions refuse an array that would
expand beyond both 8 GiB and the size of its file.

One file may hold both *domains*, or *sides*: the labelled source, and the target to predict.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from ckb_lightning.core.errors import InputError, import_optional
from ckb_lightning.core.phrases import short_list
from ckb_lightning.readers.domain import refusing_damaged_file
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.sparse import SparseMatrix
from ckb_lightning.storage.size_limits import check_archive_size, check_expanded_size
from ckb_lightning.storage.torch_files import load_tensors

if TYPE_CHECKING:
    from h5py import File, HLObject

#: The suffixes of feature files.
SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".mat")

#: The keys, in lower case, that a file may use for each role. The first that it has is taken.
#: "arr_0" and "arr_1" are what ``np.savez`` calls arrays that were given no names. The roles are
#: the fields of ``FeatureArrays``, in the order that a tuple in a PyTorch file has them.
_ROLE_KEYS = {
    "features": ("features", "fts", "feas", "fea", "embeddings", "x", "data", "arr_0"),
    "labels": ("labels", "label", "y", "targets", "arr_1"),
    "classes": ("classes",),
}
#: What marks a key as one domain's in a file that holds both, as in "Xs" or "target_labels".
_SIDE_MARKS = {"source": ("s", "src", "source"), "target": ("t", "tar", "tgt", "target")}
#: Keys that start like this are MATLAB's own, such as "__header__" and "#refs#".
_INTERNAL_KEY_PREFIXES = ("__", "#")
#: Keys that ``scipy.sparse.save_npz`` writes for every kind of sparse matrix.
_SPARSE_KEYS = {"format", "shape", "data"}
#: Finds NumPy's refusal to unpickle, as in "Object arrays cannot be loaded when allow_pickle=False"
#: and "Array can't be memory-mapped: Python objects in dtype".
_PICKLE_REFUSAL = re.compile("pickle|Python objects")
#: The size of a float64 or an int64, by which an array's size is estimated from its shape.
_BYTES_PER_NUMBER = 8

#: SciPy's number for the format of MATLAB v5 to v7. That of v4 is 0.
_MATLAB_V5 = 1
#: SciPy's number for the format of MATLAB v7.3, which is HDF5.
_MATLAB_HDF5 = 2


@dataclass
class FeatureArrays:
    """The arrays of a feature file as they were saved, before any check.

    Attributes:
        features: The inputs, dense or sparse, with one row for each sample.
        labels: Each row's class or values, if the file has them.
        classes: The class names that the labels index, if the file has them.
    """

    features: np.ndarray | SparseMatrix
    labels: np.ndarray | None = None
    classes: np.ndarray | None = None


def load_feature_file(path: Path, options: ReadOptions) -> FeatureArrays:
    """Load the arrays of a file that has one of the ``SUFFIXES``.

    Args:
        path: The file.
        options: They say which domain to take from a file that holds both, and get a note of it.

    Raises:
        InputError: If the file is damaged, is too large, holds pickles, or has no features.
    """
    suffix = path.suffix.lower()
    # Any other error within this block becomes an ``InputError`` that calls the file damaged.
    with refusing_damaged_file(path, kind=f"a {suffix} file"):
        try:
            if suffix in (".npz", ".npy"):
                return _load_numpy(path, options)
            if suffix == ".mat":
                return _load_matlab(path, options)
            return _load_torch(path, options)
        except ValueError as error:
            if not _PICKLE_REFUSAL.search(str(error)):
                raise
            raise InputError(
                f"{path} holds pickled objects, or is not a NumPy file. Pickles are never loaded, "
                "because they can run code. Save numbers and text only, as in names.astype(str)."
            ) from error


def side_being_read(options: ReadOptions) -> Literal["source", "target"]:
    """Return which of the two domains the options are for.

    ``options.side`` decides wherever it is set. ``is_source`` alone could mislead, as it is False
    when a source is read without requiring its labels.
    """
    if options.side:
        return options.side
    return "source" if options.is_source else "target"


# NumPy and PyTorch


def _load_numpy(path: Path, options: ReadOptions) -> FeatureArrays:
    """Load a ``.npz`` archive, which may be a sparse matrix, or map a ``.npy`` file into memory."""
    check_archive_size(path)
    # ``mmap_mode`` has no effect on an archive.
    content = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(content, np.ndarray):
        return FeatureArrays(content)

    with content as archive:
        keys = _keys_by_role(path, archive.files, options)
        arrays = {role: archive[key] for role, key in keys.items()}
        # A sparse matrix has the key "data", which was just taken for the features. That entry
        # holds only the stored values, so the whole matrix replaces it.
        if _SPARSE_KEYS.issubset(archive.files):
            n_rows = int(archive["shape"][0])
            arrays["features"] = _load_sparse(path, n_rows)
    return FeatureArrays(**arrays)


def _load_sparse(path: Path, n_rows: int) -> SparseMatrix:
    """Load a matrix that ``scipy.sparse.save_npz`` wrote, and have SciPy check its structure."""
    import scipy.sparse

    # Stored by rows, the matrix takes one number for each row, however empty the row is.
    check_expanded_size(path, _BYTES_PER_NUMBER * n_rows)
    matrix = scipy.sparse.load_npz(path)
    if hasattr(matrix, "check_format"):  # Not every sparse format of SciPy has this check.
        matrix.check_format()
    return matrix


def _load_torch(path: Path, options: ReadOptions) -> FeatureArrays:
    """Load a tensor, a dict, or a sequence in the order (features, labels, classes)."""
    content = load_tensors(path)  # This is ``torch.load`` with ``weights_only``, onto the CPU.
    if isinstance(content, torch.Tensor):
        content = [content]
    if isinstance(content, tuple | list):
        # A sequence may stop short of the labels or the classes. Entries after those are ignored.
        content = dict(zip(_ROLE_KEYS, content, strict=False))

    keys = _keys_by_role(path, content, options)
    arrays = {role: _torch_entry_as_array(path, content[key]) for role, key in keys.items()}
    return FeatureArrays(**arrays)


def _torch_entry_as_array(path: Path, entry: object) -> np.ndarray:
    """Return a tensor, which may be sparse, or a list from a PyTorch file as a dense array."""
    if not isinstance(entry, torch.Tensor):
        return np.asarray(entry)

    check_expanded_size(path, entry.numel() * entry.element_size())
    tensor = entry.detach().to_dense()
    if tensor.dtype == torch.bfloat16:  # NumPy lacks this type.
        tensor = tensor.float()
    return tensor.numpy()


# MATLAB


def _load_matlab(path: Path, options: ReadOptions) -> FeatureArrays:
    """Load the variables of a MATLAB file that have a role, and pass over the others."""
    import scipy.io
    import scipy.sparse

    version, _ = scipy.io.matlab.matfile_version(str(path))
    if version == _MATLAB_HDF5:
        return _load_matlab_hdf5(path, options)

    # SciPy cannot list a file that holds a MATLAB object. So from v5 on, each variable is split off
    # as a file in memory, and is opened by itself.
    if version == _MATLAB_V5:
        with path.open("rb") as file:
            file_of_variable = dict(scipy.io.matlab.varmats_from_mat(file))
    else:
        file_of_variable = {name: path for name, *_ in scipy.io.whosmat(path)}

    arrays = {}
    for role, key in _keys_by_role(path, file_of_variable, options).items():
        shapes = {name: shape for name, shape, _ in scipy.io.whosmat(file_of_variable[key])}
        check_expanded_size(path, _BYTES_PER_NUMBER * math.prod(shapes[key]))
        array = scipy.io.loadmat(file_of_variable[key])[key]
        if scipy.sparse.issparse(array):
            array = array.toarray()
        if array.dtype == object:  # A cell array of names.
            array = np.array([cell.item() for cell in array.ravel()])
        arrays[role] = array
    return FeatureArrays(**arrays)


def _load_matlab_hdf5(path: Path, options: ReadOptions) -> FeatureArrays:
    """Load a MATLAB v7.3 file. Links, which could lead to other files, are not followed."""
    h5py = import_optional("h5py", extra="formats", purpose="A MATLAB v7.3 file")

    def read_variable(node: "HLObject") -> np.ndarray:
        if not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
            raise InputError(f"{path} holds a struct, a sparse matrix or a link. Save full arrays.")
        check_expanded_size(path, node.nbytes)
        array = node[()].T  # MATLAB stores columns first.

        if node.attrs.get("MATLAB_class") == b"char":  # Each row has a name's character codes.
            return np.array(["".join(map(chr, codes)) for codes in array])
        if h5py.check_ref_dtype(node.dtype):  # A cell array, whose cells are stored elsewhere.
            cells = [read_variable(node.file[reference]).item() for reference in array.ravel()]
            return np.array(cells)
        return array

    def is_stored_in(file: "File", key: str) -> bool:
        return isinstance(file.get(key, getlink=True), h5py.HardLink)

    with h5py.File(path, "r") as file:
        stored_keys = [key for key in file if is_stored_in(file, key)]
        keys = _keys_by_role(path, stored_keys, options)
        arrays = {role: read_variable(file[key]) for role, key in keys.items()}
    return FeatureArrays(**arrays)


# Which array is which


def _keys_by_role(path: Path, keys: Iterable[str], options: ReadOptions) -> dict[str, str]:
    """Return the file's key for the features, and for the labels and classes if it has them."""
    keys_by_lower_case = {}
    for key in keys:
        name = str(key)  # A dict in a PyTorch file may have keys of other types.
        if not name.startswith(_INTERNAL_KEY_PREFIXES):
            keys_by_lower_case[name.lower()] = key

    keys_by_role = {}
    for role, usual_names in _ROLE_KEYS.items():
        role_key = _first_match(usual_names, keys_by_lower_case)
        if role_key is not None:
            keys_by_role[role] = role_key

    if "features" not in keys_by_role:
        keys_by_role |= _keys_of_one_side(keys_by_lower_case, options)
    if "features" not in keys_by_role:
        present = short_list(keys_by_lower_case.values()) or "nothing"
        raise InputError(
            f"{path} has no 'features' entry; it has: {present}. "
            "Save it with the keys 'features' and, optionally, 'labels' and 'classes'."
        )
    return keys_by_role


def _keys_of_one_side(
    keys_by_lower_case: Mapping[str, str], options: ReadOptions
) -> dict[str, str]:
    """Return one domain's keys by role, in a file that holds both domains as Xs, Ys, Xt and Yt."""
    marks = _SIDE_MARKS[side_being_read(options)]
    keys_without_underscores = {
        name.replace("_", ""): key for name, key in keys_by_lower_case.items()
    }

    keys_by_role = {}
    for role in ("features", "labels"):
        marked_names = []
        for name in _ROLE_KEYS[role]:
            for mark in marks:
                marked_names += [name + mark, mark + name]

        key = _first_match(marked_names, keys_without_underscores)
        if key is not None:
            keys_by_role[role] = key
            options.notes.append(f"the {role} are its '{key}'")
    return keys_by_role


def _first_match(names: Iterable[str], keys_by_name: Mapping[str, str]) -> str | None:
    """Return the file's key for the first of the ``names`` that it has, if it has any."""
    for name in names:
        if name in keys_by_name:
            return keys_by_name[name]
    return None
