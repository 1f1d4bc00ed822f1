"""The batches that a ``PairedDataModule`` gives."""

import random

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import TensorDataset

from ckb_lightning import PairedDataModule
from ckb_lightning.data import loaders
from ckb_lightning.data.loaders import PseudoLabels
from tests.helpers import assert_same_weights, clusters, fitted, small_model
from tests.samples import SOURCE, TARGET


def test_images_can_travel_as_bytes(images):
    data = PairedDataModule(images / "source", images / "target", 8, image_size=16)
    for rows in (data.split("train").rows, data.domain("source").rows):
        loader = data.train_dataloader()
        loader.splits[0].rows = rows
        loader.keeps_images_as_bytes = True
        small, loader.keeps_images_as_bytes = loader[3], False
        assert small["source"][0].values.dtype == small["target"].values.dtype == torch.uint8
        torch.testing.assert_close(move_data_to_device(small, torch.device("cpu")), loader[3])


def test_class_aware_batches_pair_the_accepted_rows():
    inputs, labels = clusters([30] * 10, 0)
    target = torch.arange(300.0)[:, None].expand(-1, 24).contiguous()
    loader = PairedDataModule((inputs, labels), target, 24, val_fraction=0).train_dataloader()
    loader.pseudo_labels = PseudoLabels(
        labels, (torch.arange(300) % 2 * (labels < 8)).float(), True
    )
    for batch in loader:
        guessed, weights = batch["pseudo_labels"]
        known = batch["source"][1]
        assert torch.equal(guessed, labels[batch["target"][:, 0].long()])
        assert weights[1::2].all()
        assert torch.equal(guessed[1::2], known[1::2])
        assert known[1::2].unique(return_counts=True)[1].tolist() == [3] * 4


def test_an_epoch_has_as_many_steps_on_any_number_of_devices(monkeypatch):
    monkeypatch.setattr(loaders, "rank_and_world_size", lambda: (0, 4))
    assert len(PairedDataModule(SOURCE, TARGET[0], 10).train_dataloader()) == 12


def test_loader_covers_each_domain_in_its_own_order():
    rows = TensorDataset(torch.arange(40.0)[:, None], torch.arange(40) % 2)
    data = PairedDataModule(rows, rows, 8, val_fraction=0.2)
    loader = data.train_dataloader()
    first, second = ([batch["source"][0] for batch in loader] for _ in range(2))
    held = next(iter(data.val_dataloader()))["source"]
    assert torch.cat([*first, held[0]]).flatten().sort().values.tolist() == list(range(40))
    assert held[1].bincount().tolist() == [4, 4]
    assert not torch.equal(first[0], second[0])
    batch = next(iter(PairedDataModule(rows, rows, 8, val_fraction=0).train_dataloader()))
    assert not torch.equal(batch["source"][0], batch["target"])


class Noisy(torch.utils.data.Dataset):
    """A data set that draws from every random generator, as random transforms do."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randn(6) + random.random() + np.random.rand(), "ab"[index % 2]


def test_workers_do_not_change_random_transforms():
    runs = [PairedDataModule(Noisy(), Noisy(), 8, num_workers=count) for count in (0, 1)]
    assert_same_weights(*(fitted(small_model(), data) for data in runs))
