"""Whether a column holds texts or images' paths, which all of its cells decide."""

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import PairedDataModule
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.readers import table_configs
from ckb_lightning.readers.formats import choose_config
from ckb_lightning.readers.options import ReadOptions
from tests.readers.helpers import read_source, small_table

SENTENCES = [f"I think that thing {number} is fine" for number in range(150)]


def config_and_kind(cells):
    """Return the config that a table of one input column gets, and the kind of its rows."""
    small_table(len(cells), v=cells).drop(columns="x").to_csv("table.csv", index=False)
    kind = read_source("table.csv", allow_leakage=True).rows.kind
    return choose_config("table.csv", ReadOptions()), kind


@pytest.mark.parametrize(
    "cells",
    [
        np.repeat(SENTENCES, 3),
        np.repeat(SENTENCES[:40], 9),
        ["ok"] * 300 + SENTENCES,
        [None] * 60 + SENTENCES,
        [*map(str, range(60)), *SENTENCES],
        [f"{number}.jpg" for number in range(25)] + SENTENCES,
    ],
    ids=["thrice", "nine times", "stock phrase", "blanks first", "numbers first", "images first"],
)
def test_neither_repeats_nor_the_first_rows_hide_texts(cells):
    assert config_and_kind(cells) == ("texts", "texts")


@pytest.mark.parametrize("n_names", [4, 40])
def test_names_of_several_words_stay_categories(n_names):
    names = [f"Bank of Town{number}" for number in range(n_names)]
    assert config_and_kind(np.resize(names, 400)) == ("features", "vectors")


def test_repeated_sentences_beside_other_columns_are_no_categories():
    with pytest.warns(InputWarning, match="text_column"):
        domain = read_source(small_table(750, review=np.repeat(SENTENCES, 5)))
    assert domain.columns == ["x"]


def test_a_stray_first_cell_does_not_hide_images():
    paths = ["lost", *(f"{number}.png" for number in range(59))]
    small_table(photo=paths).to_csv("table.csv", index=False)
    assert choose_config("table.csv", ReadOptions()) == "images"


@pytest.mark.parametrize("delimiter", ",;")
def test_a_table_of_numbers_is_not_read_whole_to_choose_its_config(delimiter, monkeypatch):
    small_table(200, v=np.linspace(0, 1, 200)).to_csv("table.csv", index=False, sep=delimiter)
    read_frame = table_configs.read_frame
    monkeypatch.setattr(
        table_configs, "read_frame", lambda *args, n_rows: read_frame(*args, n_rows=n_rows)
    )
    assert choose_config("table.csv", ReadOptions()) == "features"


def test_the_copies_of_a_text_stay_on_one_side_of_the_split():
    texts = np.repeat(SENTENCES[:40], 3)
    table = pd.DataFrame({"text": texts, "rater": list("abc") * 40, "label": list("xxxyyy") * 20})
    data = PairedDataModule(table, table, text_column="text", val_fraction=0.3)
    held_out = set(texts[data.split("val").indices])
    assert held_out
    assert held_out.isdisjoint(texts[data.split("train").indices])
