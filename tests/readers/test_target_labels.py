"""The CSV file that labels some rows of the target."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import AdaptiveRegressor, PairedDataModule
from ckb_lightning.core.errors import InputError, InputWarning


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


@pytest.mark.parametrize("text", ["item,label\n0,\n1, \n", "item,label,chosen\n0,,suggested\n"])
def test_a_file_that_was_not_filled_in_is_refused(text):
    with pytest.raises(InputError, match=r"Every label of .*few.csv is blank. Fill in"):
        read(text)


FEATURES = np.random.default_rng(0).normal(size=(100, 3))
VALUES = np.random.default_rng(1).normal(50, 10, size=100)


def match_values(labels, strict=True):
    """Match target labels to a regression whose source has a mean of 50 and a deviation of 10."""
    data = PairedDataModule((FEATURES, VALUES), FEATURES, target_labels=labels, task="regression")
    return data.matched_target_labels(strict=strict)


@pytest.mark.parametrize("values", [VALUES[:20] * 100, VALUES[:20] / 1000, [*VALUES[:19], -9999]])
@pytest.mark.parametrize("door", ["file", "dict", "estimator"])
def test_values_on_another_scale_are_refused(values, door):
    labels = dict(enumerate(values))
    pd.Series(labels, name="label").to_csv("few.csv", index_label="item")
    doors = {
        "file": lambda: match_values("few.csv"),
        "dict": lambda: match_values(labels),
        "estimator": lambda: AdaptiveRegressor().fit(
            FEATURES, VALUES, X_target=FEATURES, y_target=labels
        ),
    }
    with pytest.raises(InputError, match="on another scale than the source's"):
        doors[door]()


@pytest.mark.parametrize(
    "values", [VALUES[:20] + 60, VALUES[:20] - 50, [*VALUES[:19], 400], [0] * 20]
)
def test_shifted_values_and_a_long_tail_are_accepted(values):
    assert len(match_values(dict(enumerate(values))).rows) == 20


def test_values_on_another_scale_still_score_a_trained_model():
    with pytest.warns(InputWarning, match="on another scale"):
        assert match_values({0: 5000}, strict=False).rows == [0]
