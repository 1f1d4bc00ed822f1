"""The recommended method in the user's own LightningModule."""

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor, InputError, SelfTraining
from tests.helpers import clusters, trainer

SOURCE = clusters([64] * 4, 0)
TARGET = clusters([48] * 4, 1, offset=4)


class Mine(LightningModule):
    """A user's module, which knows nothing of this package."""

    def __init__(self, outputs=4, loss=cross_entropy):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Flatten(), nn.Linear(24, 32), nn.BatchNorm1d(32), nn.ReLU()
        self.layers = nn.Sequential(*layers, nn.Linear(32, outputs))
        self.loss = loss

    def forward(self, inputs):
        return self.layers(inputs).squeeze(1)

    def training_step(self, batch, index):
        loss = self.loss(self(batch[0]), batch[1])
        self.log("mine", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.03)


def adapted(
    source, target, steps=100, adapt=None, callbacks=(), path=None, architecture=(), **loading
):
    """Train ``Mine`` with ``SelfTraining``, and return its weights loaded into a plain ``Mine``."""
    adapt = adapt or SelfTraining(AdaptiveClassifier(steps=60, random_state=0))

    class Adapted(Mine):
        def training_step(self, batch, index):
            return super().training_step(batch["source"], index) + adapt.loss(batch["target"])

    loaders = {"source": DataLoader(TensorDataset(*source), 64, **loading or {"shuffle": True})}
    loaders["target"] = DataLoader(target, 48, shuffle=not loading)
    runner = trainer(steps, callbacks=[adapt, *callbacks], enable_checkpointing=bool(callbacks))
    model = Adapted(*architecture)
    runner.fit(model, loaders, ckpt_path=path)
    assert "mine" in runner.callback_metrics
    reloaded = Mine(*architecture)
    reloaded.load_state_dict(model.state_dict())
    return reloaded.eval()


def accuracy_of(model, inputs=TARGET[0]):
    """Return a model's accuracy by ``TARGET``'s labels."""
    return float((model(inputs).argmax(1) == TARGET[1]).float().mean())


@pytest.mark.accuracy
def test_the_adapted_weights_load_into_the_users_own_class():
    unadapted = Mine()
    trainer(100).fit(unadapted, DataLoader(TensorDataset(*SOURCE), 64, shuffle=True))
    adapt = SelfTraining(AdaptiveClassifier(steps=60, random_state=0))
    assert accuracy_of(adapted(SOURCE, TARGET[0], adapt=adapt)) > 0.95
    assert accuracy_of(unadapted.eval()) < 0.8
    assert adapt.estimate.high > 0.95


@pytest.mark.slow
def test_other_inputs_are_embedded_by_the_module_itself():
    target = clusters([48] * 4, 1, offset=1.5)[0].view(-1, 4, 6)
    assert accuracy_of(adapted((SOURCE[0].view(-1, 4, 6), SOURCE[1]), target), target) > 0.95


@pytest.mark.slow
def test_a_single_logit_and_a_regression():
    architecture = 1, binary_cross_entropy_with_logits
    model = adapted((SOURCE[0], (SOURCE[1] > 1).float()), TARGET[0], architecture=architecture)
    assert ((model(TARGET[0]) > 0) == (TARGET[1] > 1)).float().mean() > 0.95
    values = SOURCE[1] / 2
    adapt = SelfTraining(AdaptiveRegressor(steps=60, random_state=0))
    model = adapted((SOURCE[0], values), TARGET[0], 200, adapt, architecture=(1, mse_loss))
    assert (model(TARGET[0]) - TARGET[1] / 2).abs().mean() < 0.25
    with pytest.raises(InputError, match="AdaptiveRegressor for values"):
        adapted((SOURCE[0], values), TARGET[0], architecture=(1, mse_loss))


@pytest.mark.slow
def test_rows_that_the_sampler_holds_out_stay_unseen():
    kept = torch.arange(256) % 2 == 0
    corrupted = torch.where(kept, SOURCE[1], 3 - SOURCE[1])
    models = [
        adapted((SOURCE[0], labels), TARGET[0], 20, sampler=SubsetRandomSampler(range(0, 256, 2)))
        for labels in (SOURCE[1], corrupted)
    ]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_a_resume_keeps_the_teacher():
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1)
    one_batch = [x[::4] for x in SOURCE], TARGET[0][::4]  # A DataLoader forgets its place.
    uninterrupted = adapted(*one_batch, 20, callbacks=[saver], shuffle=False)
    resumed = adapted(*one_batch, 20, path="step=12.ckpt", shuffle=False)
    torch.testing.assert_close(uninterrupted.state_dict(), resumed.state_dict(), rtol=0, atol=0)


def test_a_forgotten_line_is_an_error():
    with pytest.raises(InputError, match="callbacks="):
        SelfTraining().loss(TARGET[0])

    class Forgetful(Mine):
        def training_step(self, batch, index):
            return super().training_step(batch["source"], index)

    loaders = {
        "source": DataLoader(TensorDataset(*SOURCE), 64),
        "target": DataLoader(TARGET[0], 48),
    }
    with pytest.raises(InputError, match="Nothing adapted"):
        trainer(3, callbacks=[SelfTraining(start=9)]).fit(Forgetful(), loaders)


@pytest.mark.slow
def test_a_modules_own_features_are_embedded_by_each_domains_statistics():
    """By the source's, a change of contrast would saturate them before the estimator saw them."""
    source = SOURCE[0].view(-1, 4, 6)
    target = clusters([48] * 4, 1)[0].view(-1, 4, 6) * 0.3 + 5
    assert accuracy_of(adapted((source, SOURCE[1]), target), target) > 0.95
