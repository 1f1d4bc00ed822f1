"""The CSV file that labels some rows of the target."""

from pathlib import Path

import numpy as np
import pytest

from ckb_lightning import PairedDataModule
from ckb_lightning.core.errors import InputError


def read(text, encoding="utf-8"):
    """Read a text as a file of target labels, and return the class of each labelled row."""
    np.savez("s.npz", features=np.eye(6), labels=["Käfer", "=x", "True", "NA", "7", "b"])
    Path("few.csv").write_bytes(text.encode(encoding))
    data = PairedDataModule("s.npz", "s.npz", target_labels="few.csv")
    target_labels = data.matched_target_labels()
    return {row: data.schema.outputs[target_labels.labels[row]] for row in target_labels.rows}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("item,label\n0,Käfer\n1,'=x\n2,TRUE\n3,NA\n4,7.0\n5,\n", "utf-8"),
        (
            "Item;Label;note\r\n0; Käfer ;?\r\n1;=x;\r\n;;\r\n2;True;\r\n3;NA;\r\n4,0;7;\r\n",
            "cp1252",
        ),
        ("label\titem\nKäfer\t0\n=x\t1\nTrue\t2\nNA\t3\n7\t4\n7\t4\n \t5\n", "utf-16"),
    ],
)
def test_the_file_as_spreadsheets_save_it(text, encoding):
    assert read(text, encoding) == {0: "Käfer", 1: "=x", 2: "True", 3: "NA", 4: "7"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,label\n0,b\n9,b\n", "row 3: the target has no item '9'"),
        ("item,label\n0,\n\n1,Kafer\n", "row 4: .* no class 'Kafer' .did you mean 'Käfer'"),
        ("item,label\n0,b\n1,b\n0,7\n", "row 4 gives '0' another label than row 2"),
        ("item,prediction\n0,b\n", "no column 'label'"),
    ],
)
def test_mistakes_in_the_file_name_their_row(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
