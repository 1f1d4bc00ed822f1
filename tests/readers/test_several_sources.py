"""Reading a list of sources as one domain."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, TensorDataset
from torchvision.datasets import ImageFolder

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.readers.several_sources import as_sources
from tests.helpers import clusters, write_images
from tests.readers.helpers import NOISE, small_table


@pytest.mark.usefixtures("tiny_tables")
def test_tables_are_matched_by_column_and_keep_every_category():
    a = pd.DataFrame({"x": [1.0, 2, 3, 4], "site": list("ppqq"), "label": list("uuvv")})
    b = pd.DataFrame({"label": list("vvww"), "site": list("rrqq"), "x": [5, None, 7, 8]})
    data = PairedDataModule([a, b], a)
    assert data.schema.columns == ["x", "x missing", "site=p", "site=q", "site=r"]
    assert data.schema.outputs == ["u", "v", "w"]
    assert data.domain("source").rows.take(np.array([4])).tolist() == [[5, 0, 0, 0, 1]]
    with pytest.raises(InputError, match="has no column 'x'"):
        PairedDataModule([a, b.drop(columns="x")], a).setup()
    with pytest.raises(InputError, match="matched by name"):
        PairedDataModule([a, b.assign(label=[0, 0, 1, 1])], a).setup()


def test_every_kind_of_input_can_be_listed(tmp_path, images):
    write_images(tmp_path / "more", 4, classes=("green", "pink"))
    x, y = clusters([4, 4], 0)
    texts = ["a b", "c d", "e f", "g h"], list("uuvv")
    for sources, rows, outputs in (
        ([images / "source", "more"], 32, ["blue", "green", "red", "pink"]),
        ([ImageFolder(images / "source"), "more"], 32, ["blue", "green", "red", "pink"]),
        ([(x, y), (x.numpy(), y + 1)], 16, ["0", "1", "2"]),
        ([TensorDataset(x, y), (x, y)], 16, ["0", "1"]),
        ([(x.view(8, 2, 12), y)] * 2, 16, ["0", "1"]),
        ([texts, texts], 8, ["u", "v"]),
    ):
        data = PairedDataModule(sources, image_size=16, val_fraction=0)
        assert (len(data.split("train")), sorted(data.schema.outputs)) == (rows, sorted(outputs))
        taken = data.domain("source").rows.take(np.array([rows - 1, 0]))
        assert torch.equal(taken[1], data.domain("source").rows.take(np.array([0]))[0])
    samples = [(torch.rand(3, 8, 8), 1), (torch.rand(3, 8, 8), 0)]
    assert as_sources(samples) == [samples]
    both = ConcatDataset([ImageFolder(images / "source"), ImageFolder(images / "target")])
    assert PairedDataModule(both).schema.outputs == ["blue", "green", "red"]
    with pytest.raises(InputError, match="Prepare every source"):
        PairedDataModule([(x, y), (x[:, :5], y)]).setup()


def test_sources_may_hold_signals_of_different_lengths():
    signals = [np.ones((2, length)) for length in range(20, 28)]
    source = (signals, np.arange(8) % 2)
    assert len(as_sources([source, source])) == 2


@pytest.mark.parametrize("sources", [["narrow.svm", "wide.svm"], ["wide.svm", "narrow.svm"]])
def test_libsvm_sources_get_the_width_of_the_widest(sources):
    Path("narrow.svm").write_text("0 1:1\n1 2:1\n")
    Path("wide.svm").write_text("0 1:1\n1 9:7\n")
    rows = PairedDataModule(sources).domain("source").rows
    assert rows.shape == [10]
    assert rows.take(np.arange(4))[:, 9].sum() == 7


@pytest.mark.filterwarnings("ignore:The column 'v'")
@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        (NOISE, {"v", "v missing"}),
        (np.resize(list("ppqq"), 60), {"v=", "v=p", "v=q"}),
        (np.resize(["2024-01-01"] * 2 + ["2024-01-02"] * 2, 60), {"v days", "v missing"}),
    ],
)
def test_a_column_that_is_empty_in_one_source_is_kept_in_either_order(cells, columns):
    small_table(v=np.nan).to_csv("empty.csv", index=False)
    small_table(v=cells).to_csv("filled.csv", index=False)
    for sources in (["empty.csv", "filled.csv"], ["filled.csv", "empty.csv"]):
        assert set(PairedDataModule(sources).schema.columns) == {"x", *columns}


def test_a_column_beside_texts_is_kept_if_only_a_later_source_varies():
    texts = [f"the review number {number}" for number in range(60)]
    first = small_table(review=texts).assign(x=1.0)
    second = small_table(review=texts)
    assert PairedDataModule([first, second], text_column="review").schema.columns == ["x"]


def test_the_first_sources_ids_do_not_return_with_a_later_source():
    first = small_table(id=np.arange(60))
    second = small_table(id=np.arange(60) // 6)
    assert PairedDataModule([first, second]).schema.columns == ["x"]
