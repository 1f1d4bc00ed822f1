"""Reading a list of sources as one domain."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, TensorDataset
from torchvision.datasets import ImageFolder

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.readers.several_sources import as_sources
from tests.helpers import clusters, write_images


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
