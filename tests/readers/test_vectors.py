"""Vectors in every form: files, arrays, tensors and sparse matrices."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch
from sklearn.datasets import dump_svmlight_file

from ckb_lightning import InputError, PairedDataModule, from_config
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions
from tests.helpers import blobs
from tests.readers.helpers import all_rows

X, Y = blobs(60)
T = blobs(45, 1)[0] * [1, 1, 1, 1, 1, 0]


def libsvm():
    """Write both domains as LIBSVM files, and return their names and the options to read them."""
    dump_svmlight_file(X, Y, "s.libsvm")
    dump_svmlight_file(T, np.zeros(45), "t.txt")
    Path("t.txt.gz").write_bytes(gzip.compress(Path("t.txt").read_bytes()))
    return "s.libsvm", "t.txt.gz", {}


def sparse_files():
    """Write both domains as sparse matrices, and return their names and the options."""
    scipy.sparse.save_npz("s.npz", scipy.sparse.coo_array(np.c_[X, Y]))
    scipy.sparse.save_npz("t.npz", scipy.sparse.csc_array(T))
    return "s.npz", "t.npz", {"label_column": -1}


def one_matlab_file():
    """Write both domains into one MATLAB file, and return its name twice and the options."""
    scipy.io.savemat("both.mat", {"Xs": X, "Ys": Y, "Xt": T})
    return "both.mat", "both.mat", {}


def savetxt():
    """Write both domains as NumPy's text files, and return their names and the options."""
    np.savetxt("s.txt", np.c_[Y, X])
    np.savetxt("t.txt", T)
    return "s.txt", "t.txt", {"label_column": 0}


@pytest.mark.parametrize(
    "make",
    [
        *(libsvm, sparse_files, one_matlab_file, savetxt),
        lambda: ((X, Y), T, {}),
        lambda: ((X.tolist(), Y.tolist()), T.tolist(), {}),
        lambda: ((torch.tensor(X), torch.tensor(Y)), torch.tensor(T), {}),
        lambda: ((pd.DataFrame(X), pd.Series(Y)), T, {}),
        lambda: ((scipy.sparse.csr_array(X), list(Y)), scipy.sparse.csr_array(T), {}),
        lambda: (list(zip(X, Y, strict=True)), [(row, {"site": 1}) for row in T], {}),
    ],
)
def test_every_form_of_vectors(make):
    source, target, options = make()
    run = from_config(source=source, target=target, data=options)
    run.data.setup("fit")
    assert run.settings["model"]["backbone"] == "none"
    assert list(run.data.domain("source").labels) == list(map(str, Y))
    for role, expected in (("source", X), ("target", T)):
        np.testing.assert_allclose(all_rows(run.data.domain(role)), expected, atol=1e-5)


def test_sparse_data_past_the_limit_is_refused():
    Path("wide.svm").write_text("1 5:1 2000000000:1\n0 3:1\n")
    with pytest.raises(InputError, match="limit of 4,194,304"):
        read("wide.svm", ReadOptions())


def test_a_target_counts_its_labels_as_the_source_does():
    for name, labels in (("s", [1, 2, 3]), ("t", [1, 2, 2])):
        np.savez(name, features=np.eye(3), labels=labels, classes=list("abc"))
    assert list(PairedDataModule("s.npz", "t.npz").domain("target").labels) == list("abb")


def test_a_libsvm_file_is_read_in_the_given_encoding():
    Path("rows.libsvm").write_text("0 1:0.5 2:1 # Köln\n1 1:2 2:3\n", encoding="cp1252")
    domain = read("rows.libsvm", ReadOptions(encoding="cp1252"))
    np.testing.assert_array_equal(all_rows(domain), [[0, 0.5, 1], [0, 2, 3]])
