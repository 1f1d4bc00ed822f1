"""Files of arrays, and those that are unsafe to open."""

import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.storage import size_limits

X = np.arange(12.0).reshape(4, 3)
Y = np.array([1, 5, 5, 1])


def matlab_73(path):
    """Write ``X`` and ``Y`` as MATLAB 7.3 does: transposed, in HDF5 behind a header."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file["feas"] = X.T
        file["labels"] = Y[None].astype(float)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


WRITERS = {
    "a.npz": lambda path: np.savez(path, features=X.astype(np.float16), labels=Y),
    "maps.npz": lambda path: np.savez_compressed(path, X=X[..., None, None], y=Y[:, None] * 1.0),
    "a.npy": lambda path: np.save(path, np.column_stack([X, Y])),
    "dict.pt": lambda path: torch.save({"features": torch.tensor(X), "labels": list("1551")}, path),
    "pair.pt": lambda path: torch.save((torch.tensor(X).bfloat16(), torch.tensor(Y)), path),
    "row.mat": lambda path: scipy.io.savemat(path, {"fts": X, "labels": Y}),
    "column.mat": lambda path: scipy.io.savemat(path, {"feas": X, "labels": Y[:, None]}),
    "v73.mat": matlab_73,
}


@pytest.mark.parametrize("name", WRITERS)
def test_feature_files(name):
    WRITERS[name](name)
    domain = read(name, ReadOptions(label_columns=["-1"]))
    assert domain.rows.take(np.arange(4)).tolist() == X.tolist()
    assert list(domain.labels) == ["1", "5", "5", "1"]


def test_target_with_its_own_class_order(vectors):
    np.savez("t.npz", features=np.ones((2, 6)), labels=[0, 1], classes=["cat", "ant"])
    data = PairedDataModule(vectors / "source.npz", "t.npz")
    assert data.split("target").labels.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"features": np.ones((4, 5))}, "width 5, but the source has vectors of width 6"),
        ({"features": np.where(np.eye(6, k=-2), np.inf, 1)}, "inf at row 2, column 0"),
        ({"features": np.ones((4, 6)), "labels": [1, 2]}, r"labels of shape \(2,\)"),
        ({"features": np.ones((0, 6))}, "at least one sample"),
        ({"vectors": np.ones((4, 6))}, "no 'features' entry; it has: vectors"),
    ],
)
def test_bad_feature_files(vectors, content, message):
    np.savez("t.npz", **content)
    with pytest.raises(InputError, match=message):
        PairedDataModule(vectors / "source.npz", "t.npz").setup("fit")


class Marker:
    """An object that makes a folder if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    np.savez("a.npz", features=np.array([Marker()]))
    np.save("a.npy", np.array([Marker()]))
    torch.save({"features": Marker()}, "a.pt")
    Path("b.npy").write_bytes(pickle.dumps(Marker()))
    for name in ("a.npz", "a.npy", "a.pt", "b.npy"):
        with pytest.raises(InputError, match="never loaded"):
            read(name, ReadOptions())
    assert not Path("unpickled").exists()


def test_archives_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_EXPANDED_BYTES", 10_000)
    np.savez_compressed("a.npz", features=np.zeros((1000, 100)))
    scipy.io.savemat("a.mat", {"fts": np.zeros((1000, 100))}, do_compression=True)
    pd.DataFrame({"a": np.zeros(100_000)}).to_parquet("a.parquet")
    for name in ("a.npz", "a.mat", "a.parquet"):
        with pytest.raises(InputError, match="past the limit"):
            read(name, ReadOptions())
