"""A list of sources."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import ConcatDataset, TensorDataset
from torchvision.datasets import ImageFolder

from ckb_lightning import CKBClassifier, InputError, PairedDataModule
from ckb_lightning.labelling import default_panel, label
from ckb_lightning.readers.several_sources import as_sources
from tests.helpers import (
    PAPER,
    RECOMMENDED,
    assert_same_weights,
    ckb,
    clusters,
    fit_args,
    fit_command,
    fitted,
    refusal,
    save,
    small_model,
    summary,
    trainer,
    write_images,
)

NAMES = np.array(["ant", "bee", "cat", "dog"])


def test_sources_may_lack_classes_and_a_shuffled_one_is_not_used(capsys):
    for name, counts, offset in (("a", [30, 30, 30, 0], -1), ("b", [0, 30, 30, 30], 2)):
        inputs, labels = clusters(counts, ord(name), offset)
        save(f"{name}.npz", inputs, NAMES[labels])
    inputs, labels = clusters([30] * 4, 2)
    save("c.npz", inputs, NAMES[labels[torch.randperm(120)]])
    inputs, labels = clusters([25] * 4, 3, 0.5)
    args = "--config", "method/recommended", "--data.source", "c.npz", "--pictures", "true"
    run = fit_command("[a.npz,b.npz]", save("t.npz", inputs, NAMES[labels]), *args, steps=80)
    found = summary(run)
    assert found["scores"]["test/accuracy"] > 0.95 and found["estimate"]["accuracy"] > 0.7
    a, b, c = found["sources"].values()
    assert c == 0 and a + b == pytest.approx(1) and min(a, b) > 0.2
    assert "c.npz 0%" in capsys.readouterr().out and "c.npz was not used" in str(found["issues"])
    ckb("validate", "--ckpt_path", run / "last.ckpt")

    run = fit_command("[a.npz,b.npz,c.npz]", "t.npz", *PAPER, steps=40)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    state, first = model.state_dict(), model.network.bottleneck[0]
    for name, suffix in (("a", "source"), ("b", "source_2"), ("c", "source_3")):
        mean = first(torch.from_numpy(np.load(f"{name}.npz")["features"])).mean(0)
        others = [v for k, v in state.items() if "running_mean_source" in k]
        nearest = min(others, key=lambda kept, mean=mean: float((kept - mean.detach()).norm()))
        assert torch.equal(nearest, state[f"network.bottleneck.1.running_mean_{suffix}"])
    ckb("validate", "--ckpt_path", run / "last.ckpt")
    assert "given twice" in refusal(capsys, *fit_args("[a.npz,./a.npz]", "t.npz"))


@pytest.mark.parametrize("classes", [True, False])
def test_a_source_whose_labels_mean_otherwise_is_outvoted(classes):
    parts = [clusters([30] * 4, seed, 0.1 * seed) for seed in range(4)]
    parts[1] = parts[1][0], 3 - parts[1][1]
    inputs, labels = map(torch.cat, zip(*parts[:3], strict=True))
    panel, origins = default_panel(classes, steps=30), torch.arange(3).repeat_interleave(120)
    found = label(
        inputs, labels if classes else labels.float(), parts[3][0], panel, origins=origins
    )
    guesses = found.labels.argmax(1) if classes else found.labels[:, 0].round()
    assert found.usage[1] == 0 and (guesses == parts[3][1]).float().mean() > 0.9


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


def test_each_source_has_its_turn_and_a_resume_is_exact():
    sources = [clusters([count] * 3, count, count / 20) for count in (10, 40)]

    def parts():
        data = PairedDataModule(sources, clusters([10] * 3, 1)[0], 9, steps_per_epoch=5)
        return small_model(**RECOMMENDED, batch_norm="target", open_set=True), data

    whole, data = parts()
    batch = data.train_dataloader()[7]
    assert batch["source_ids"].tolist() == [0, 1] * 4 + [0]
    assert (torch.cdist(batch["source"][0][::2], sources[0][0]).amin(1) < 0.01).all()
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1)
    fitted(whole, data, 20, callbacks=[saver], enable_checkpointing=True)
    resumed, data = parts()
    trainer(20).fit(resumed, data, ckpt_path="saved/step=5.ckpt")
    assert_same_weights(whole, resumed)
