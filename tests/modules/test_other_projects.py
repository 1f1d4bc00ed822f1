"""The module as another Lightning project would use it."""

import io
from pathlib import Path

import fsspec
import pytest
import torch
from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from ckb_lightning import CKBClassifier, InputError, PairedDataModule
from ckb_lightning.callbacks import FitReport, LastCheckpoint, PredictionWriter
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.losses import CKBTerm
from tests.helpers import (
    RECOMMENDED,
    assert_same_weights,
    column,
    dataset,
    fitted,
    small_model,
    trainer,
)

SOURCE = dataset(96)
TARGET = dataset(81, 1.5)
X, Y = TARGET.tensors
BATCH = {"source": SOURCE[:32], "target": X[:32]}
WRONG = TensorDataset(X, (Y + 1) % 3)


def paired():
    """Return ``SOURCE`` and ``TARGET`` in our DataModule."""
    return PairedDataModule(SOURCE, TARGET, 16)


def loaders(source=SOURCE, target=TARGET):
    """Return two domains in plain DataLoaders."""
    return {"source": DataLoader(source, 16), "target": DataLoader(target, 16)}


def saved(model, *data, steps=10, **settings):
    """Train a model, by default on ``paired()``, and return the path of its checkpoint."""
    runner = trainer(steps, **settings)
    runner.fit(model, *(data or [paired()]))
    runner.save_checkpoint("model.ckpt")
    return "model.ckpt"


def accuracy_of(model, inputs=X):
    """Return a model's accuracy on ``TARGET``, whose inputs may come in another form."""
    return float((model.eval()(inputs).argmax(1) == Y).float().mean())


class Tempered(CKBClassifier):
    """A subclass with its own argument and layer, which overrides a hook without calling ours."""

    def __init__(self, temperature=1.0, **settings):
        super().__init__(**settings)
        self.temperature = temperature
        self.extra = nn.Linear(6, 1)

    def compute_loss(self, batch):
        loss, terms = super().compute_loss(batch)
        own = self.extra(batch["target"]).square().mean() / self.temperature
        return loss + own, terms | {"own": own}

    def on_train_start(self):
        pass


class Fixed(CKBClassifier):
    """A subclass whose constructor takes none of our arguments."""

    def __init__(self, width=8):
        super().__init__(backbone=None, bottleneck=[width], lr=0.01)
        self.save_hyperparameters()


class Wrapper(LightningModule):
    """Another project's module, which holds ours and calls its ``compute_loss``."""

    def __init__(self):
        super().__init__()
        self.inner = small_model(num_classes=3, in_features=6)

    def forward(self, inputs):
        return self.inner(inputs)

    def training_step(self, batch, index):
        loss, terms = self.inner.compute_loss(batch)
        self.log_dict(terms)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def test_a_subclass_keeps_its_argument_and_trains_its_layer():
    model = small_model(Tempered, temperature=3.0, schedule="decay")
    before = model.extra.weight.clone()
    loaded = Tempered.load_from_checkpoint(saved(model, steps=30))
    assert loaded.temperature == 3
    assert loaded.objective.context.width == 16
    assert model.objective.context.steps == 30
    assert "train/own" in model.trainer.callback_metrics
    assert (loaded.extra.weight - before).abs().max() > 0.05
    assert accuracy_of(loaded) > 0.9


def test_a_subclass_forward_is_trained_and_predicts():
    class Mixed(CKBClassifier):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.mix = nn.Linear(3, 3)

        def forward(self, inputs):
            return self.mix(super().forward(inputs))

    model = fitted(small_model(Mixed), paired(), 40)
    assert accuracy_of(model) > 0.9
    torch.testing.assert_close(model.predict(X).probabilities, model(X).softmax(1))


def test_a_subclass_that_fixes_our_arguments_loads():
    model = Fixed(5)
    loaded = Fixed.load_from_checkpoint(saved(model))
    assert loaded.hparams.width == loaded.network.head.in_features == 5
    assert_same_weights(loaded, model)


def test_a_wrapper_trains_saves_and_loads():
    model = Wrapper()
    path = saved(model, loaders(), steps=30)
    assert {"supervised", "ckb"} <= model.trainer.callback_metrics.keys()
    torch.testing.assert_close(Wrapper.load_from_checkpoint(path).eval()(X), model.eval()(X))
    assert accuracy_of(model) > 0.9


def test_compute_loss_needs_no_trainer():
    model = small_model(num_classes=3, alignment_weight=2)
    loss, terms = model.compute_loss(BATCH)
    aligning = 2 * (terms["ckb"] + terms["label_mmd"])
    torch.testing.assert_close(loss, terms["supervised"] + 0.05 * terms["entropy"] + aligning)
    assert list(model.compute_loss(BATCH, step=0, steps=100)[1]) == ["supervised"]


@pytest.mark.slow
@pytest.mark.parametrize("cls", [CKBClassifier, Tempered])
def test_a_stock_command_line_fits_and_validates(cls, vectors):
    args = [f"--data.{name}={vectors / name}.npz" for name in ("source", "target")]
    args += ["--trainer.accelerator=cpu"]
    model = ["--model.backbone=none", "--model.num_classes=3", "--trainer.max_epochs=2"]
    fit = LightningCLI(cls, PairedDataModule, args=["fit", *args, *model]).trainer
    path = f"--ckpt_path={fit.checkpoint_callback.best_model_path}"
    scores = LightningCLI(cls, PairedDataModule, args=["validate", *args, path]).trainer
    assert scores.callback_metrics["val/score"] == fit.callback_metrics["val/score"]


def test_the_tuner_works_with_another_datamodule():
    class Own(LightningDataModule):
        def train_dataloader(self):
            return loaders()

    model = small_model(num_classes=3, lr=0.123)
    runner = trainer(5)
    suggested_lr = Tuner(runner).lr_find(model, datamodule=Own(), num_training=30).suggestion()
    runner.fit(model, Own())
    assert runner.optimizers[0].param_groups[-1]["lr"] == pytest.approx(1.5 * suggested_lr)


@pytest.mark.slow
@pytest.mark.parametrize("batch_norm", ["mixed", "target"])
def test_an_exponential_average_is_what_the_checkpoint_holds(batch_norm):
    average = EMAWeightAveraging(decay=0.7)
    model = small_model(batch_norm=batch_norm)
    loaded = CKBClassifier.load_from_checkpoint(saved(model, steps=40, callbacks=[average]))
    unaveraged = fitted(small_model(batch_norm=batch_norm), paired(), 40)
    assert_same_weights(loaded, average._average_model.module)
    assert accuracy_of(loaded) > 0.9
    assert not torch.equal(loaded(X), unaveraged.eval()(X))


@pytest.mark.parametrize("batch_norm", ["mixed", "target"])
def test_stochastic_weight_averaging(batch_norm):
    average = StochasticWeightAveraging(0.01, 2)
    model = small_model(batch_norm=batch_norm)
    fitted(model, paired(), -1, max_epochs=6, callbacks=[average])
    assert average.n_averaged == 5
    assert accuracy_of(model) > 0.9
    assert torch.equal(model.network.head.weight, average._average_model.network.head.weight)


def test_synchronised_batch_norm_keeps_both_domains_statistics():
    model = fitted(small_model(batch_norm="target"), paired())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert sum(isinstance(layer, nn.SyncBatchNorm) for layer in converted.modules()) == 1
    torch.testing.assert_close(dict(converted.state_dict()), before)


def test_checkpoint_callbacks_with_background_saving():
    best = ModelCheckpoint(".", monitor="val/score", mode="max")
    callbacks = [best, LastCheckpoint("last.ckpt")]
    plugins = [AsyncCheckpointIO()]
    settings = {"callbacks": callbacks, "plugins": plugins, "enable_checkpointing": True}
    model = fitted(small_model(), paired(), 20, **settings)
    assert_same_weights(CKBClassifier.load_from_checkpoint("last.ckpt"), model)
    assert accuracy_of(CKBClassifier.load_from_checkpoint(best.best_model_path)) > 0.9


def test_loading_takes_what_lightning_takes():
    model = small_model()
    content = Path(saved(model)).read_bytes()
    with fsspec.open("memory://model.ckpt", "wb") as file:
        file.write(content)
    for source in (io.BytesIO(content), "memory://model.ckpt"):
        assert_same_weights(CKBClassifier.load_from_checkpoint(source), model)
    Path("hparams.yaml").write_text("epsilon: 0.5")
    loaded = CKBClassifier.load_from_checkpoint("model.ckpt", "cpu", "hparams.yaml")
    assert loaded.objective.context.epsilon == 0.5


def test_a_changed_hyperparameter_takes_effect():
    changed = small_model()
    direct = small_model(epsilon=0.5)
    changed.hparams.epsilon = 0.5
    for model in (changed, direct):
        torch.manual_seed(0)
        fitted(model, paired())
    assert_same_weights(changed, direct)


def test_the_logged_loss_is_that_of_the_step():
    class Watch(Callback):
        def on_train_batch_end(self, runner, module, outputs, *_):
            seen.append(runner.callback_metrics["train/loss"] == outputs["loss"])

    seen = []
    fitted(small_model(), paired(), 7, callbacks=[Watch()])
    assert seen == [True] * 7


def test_a_frozen_batch_norm_stays_frozen():
    backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6).eval())
    model = fitted(small_model(backbone=backbone), paired())
    assert not model.network.backbone.module[1].running_mean.any()


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
@pytest.mark.parametrize("method", [{"losses": {"ckb": CKBTerm()}}, RECOMMENDED])
def test_every_combined_loader_trains_though_a_last_batch_has_one_row(mode, method):
    model = small_model(num_classes=3, **method)
    assert accuracy_of(fitted(model, CombinedLoader(loaders(), mode), 40)) > 0.9


@pytest.mark.parametrize(
    "mode", [None, "list", "min_size", "max_size_cycle", "max_size", "sequential"]
)
def test_target_labels_stay_out_of_the_source_score(mode):
    model = fitted(small_model(), paired(), 30)
    both = loaders(target=WRONG)
    given = {None: both, "list": list(both.values())}.get(mode) or CombinedLoader(both, mode)
    scores = trainer().validate(model, given, verbose=False)[0]
    assert scores["val/source_accuracy"] > 0.9 > 0.1 > scores["val/target_accuracy"]
    assert scores["val/score"] > 0.5


def test_dict_batches():
    source = StackDataset(image=SOURCE.tensors[0], label=SOURCE.tensors[1])
    target = StackDataset(image=X, label=Y)
    model = small_model(num_classes=3)
    runner = trainer(30)
    runner.fit(model, loaders(source, target), loaders(source, target))
    assert runner.callback_metrics["val/source_accuracy"] > 0.9
    assert accuracy_of(model) > 0.9


@pytest.mark.parametrize("method", [{}, RECOMMENDED])
def test_a_backbone_with_two_inputs(method):
    class Two(nn.Module):
        def forward(self, left, right):
            return torch.cat([left, right], 1)

    def halves(data):
        return [((x[:2], x[2:]), y) for x, y in data]

    model = small_model(num_classes=3, backbone=Two(), **method)
    path = saved(model, loaders(halves(SOURCE), halves(TARGET)), steps=30)
    loaded = CKBClassifier.load_from_checkpoint(path, backbone=Two())
    assert accuracy_of(loaded, (X[:, :2], X[:, 2:])) > 0.9


def test_our_callbacks_with_own_loaders():
    model = small_model(num_classes=3)
    report = FitReport("run")
    runner = trainer(30, callbacks=[report, PredictionWriter("out.csv")])
    with pytest.warns(InputWarning, match="writes no predictions"):
        runner.fit(model, loaders(), loaders())
    assert report.summary["scores"]["val/source_accuracy"] > 0.9
    assert Path("run/curves.png").exists()
    runner.predict(model, DataLoader(TARGET, batch_size=16))
    assert list(map(int, column("out.csv"))) == model.eval()(X).argmax(1).tolist()


def test_multi_label_data_is_refused():
    several = TensorDataset(X, (X[:, :3] > 0).float())
    with pytest.raises(InputError, match="Multi-label"):
        fitted(small_model(num_classes=3), loaders(several))
    for name in "ab":
        Path(f"{name}.png").touch()
    Path("list.txt").write_text("a.png 0 1 1\nb.png 1 0 0\n")
    with pytest.raises(InputError, match="Multi-label"):
        PairedDataModule("list.txt").domain("source")
