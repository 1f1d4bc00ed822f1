"""The modules and the DataModule from Python."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from ckb_lightning import CKBClassifier, CKBLoss, CKBRegressor, InputError, PairedDataModule
from ckb_lightning.functional import conditional_kernel_bures, entropy, label_mmd
from ckb_lightning.losses import DANNTerm, EntropyTerm, MCCTerm
from tests.helpers import (
    RECOMMENDED,
    accuracy,
    assert_same_weights,
    dataset,
    fitted,
    small_model,
    trainer,
)
from tests.samples import SOURCE, TARGET


def paired(source=120, target=90, **settings):
    """Return a DataModule with so many rows of ``blobs`` in the source and in a shifted target."""
    return PairedDataModule(dataset(source), dataset(target, 3.0), 16, **settings)


def test_step_is_the_papers_objective():
    model = small_model(num_classes=3, warmup=0)
    batch = next(iter(paired().train_dataloader()))
    loss = model.training_step(batch, 0)
    inputs, labels = batch["source"]
    stages = model.network.stages
    s = stages(inputs)
    t = stages(batch["target"])
    p = t.scores.softmax(1)
    expected = cross_entropy(s.scores, labels) + 0.05 * entropy(t.scores) + label_mmd(labels, p)
    expected += conditional_kernel_bures(s.features, t.features, labels, p.detach())
    parameters = list(model.parameters())
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, parameters) for x in (loss, expected)))


def test_defaults_are_the_papers():
    model = CKBClassifier(3, "test_resnet", pretrained=False, backbone_lr_scale=0.1)
    names = [type(layer).__name__ for layer in model.network.bottleneck]
    assert names == ["Linear", "BatchNorm1d", "LeakyReLU", "Linear", "BatchNorm1d", "Tanh"]
    starts = {name: model.objective.first_step(x, 150) for name, x in model.objective.terms.items()}
    assert starts == {"entropy": 10, "ckb": 5, "label_mmd": 5}
    groups = model.configure_optimizers()["optimizer"].param_groups
    assert [group["lr"] for group in groups] == pytest.approx([2e-5, 3e-4])
    assert [group["weight_decay"] for group in groups] == pytest.approx([0.01, 0.01])
    sgd = CKBClassifier(3, nn.Linear(2, 2), optimizer="sgd").configure_optimizers()
    groups = sgd["optimizer"].param_groups
    assert [(group["lr"], group["nesterov"]) for group in groups] == [(1e-3, 1), (1e-2, 1)]
    assert sgd["lr_scheduler"]["scheduler"].lr_lambdas[0](1000) == 2**-0.75


@pytest.mark.parametrize("method", [{}, RECOMMENDED])
@pytest.mark.accuracy
def test_adaptation_beats_source_only(method):
    shift = torch.tensor([6.0, 0, 0, 0, 0, 0]).numpy()
    data = PairedDataModule(dataset(300), dataset(210, shift), 32)
    methods = {"losses": {}}, method
    scores = [accuracy(fitted(small_model(**x), data, 60), data) for x in methods]
    assert scores[1] > scores[0] + 0.3


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, RECOMMENDED])
@pytest.mark.full_training
def test_target_labels_leave_the_weights_bit_identical(method):
    inputs, labels = dataset(90, 1.0).tensors
    models = [
        fitted(small_model(**method), PairedDataModule(dataset(120), target, 16), 15)
        for target in (
            TensorDataset(inputs, labels),
            TensorDataset(inputs, labels[torch.randperm(90)]),
            TensorDataset(inputs),
        )
    ]
    assert_same_weights(models[0], models[1])
    assert_same_weights(models[0], models[2])


def test_stock_callbacks_take_label_free_scores_only():
    best = ModelCheckpoint(monitor="val/score", mode="max")
    callbacks = [best, EarlyStopping("val/bnm", mode="max")]
    fitted(small_model(), paired(), 20, callbacks=callbacks, enable_checkpointing=True)
    assert 0.3 < best.best_model_score <= 1
    with pytest.raises(InputError, match="uses the target's labels"):
        fitted(small_model(), paired(), callbacks=[EarlyStopping("val/target_accuracy")])


@pytest.mark.parametrize(("source", "target"), [(5, 200), (200, 1), (4, 3)])
@pytest.mark.parametrize("method", [{}, RECOMMENDED])
def test_domains_smaller_than_the_batch(source, target, method):
    model = fitted(small_model(**method), paired(source, target, val_fraction=0), 6)
    assert model.global_step == 6
    assert model.predict(torch.ones(6)).confidence.isfinite().all()


def test_a_run_that_ends_before_adaptation_is_refused():
    with pytest.raises(InputError, match="ends after 3 steps, before adaptation"):
        fitted(small_model(warmup=50), paired(), 3)


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, RECOMMENDED])
@pytest.mark.full_training
def test_bf16_trains(method):
    model = fitted(small_model(**method), paired(), 40, precision="bf16-mixed")
    assert accuracy(model, paired()) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, RECOMMENDED])
@pytest.mark.full_training
def test_a_gradient_scaler_skips_a_non_finite_batch(method):
    class Spoil(lightning.Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            if trainer.global_step == 20:
                batch["target"][0] = batch["source"][0][0] = torch.inf

    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    model = fitted(small_model(**method), paired(), 40, plugins=plugin, callbacks=[Spoil()])
    assert scaler.get_scale() == 32
    assert accuracy(model, paired()) > 0.9


def test_divergence_is_an_error():
    broken = TensorDataset(torch.full((20, 6), torch.nan))
    with pytest.raises(InputError, match="diverged"):
        fitted(small_model(), PairedDataModule(dataset(60), broken, 16))


def test_frozen_backbone_keeps_weights_and_statistics():
    backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    model = fitted(small_model(backbone=backbone, freeze_backbone=True), paired())
    torch.testing.assert_close(model.network.backbone.module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_module_trains_alike():
    compiled = small_model(num_classes=3, in_features=6, warmup=0, optimizer="sgd")
    eager = small_model(num_classes=3, in_features=6, warmup=0, optimizer="sgd")
    fitted(eager, paired(), 2)
    fitted(torch.compile(compiled, backend="eager"), paired(), 2)
    assert_same_weights(compiled, eager, 1e-5)


@pytest.mark.slow
def test_regression_with_several_outputs_keeps_its_units():
    x = torch.randn(400, 4)
    y = torch.stack([1000 + 50 * x[:, 0], x[:, 1] - x[:, 2]], 1)
    data = PairedDataModule(TensorDataset(x[:300], y[:300]), TensorDataset(x[300:], y[300:]), 64)
    model = fitted(small_model(CKBRegressor), data, 120)
    scores = trainer().test(model, data, verbose=False)[0]
    error = (model.predict(x[300:]).predictions - y[300:]).abs().mean()
    assert scores["test/r2"] > 0.9
    assert scores["test/mae"] == pytest.approx(float(error), rel=1e-3)
    with pytest.raises(InputError, match="need classes"):
        CKBRegressor(1, None, losses={"mcc": MCCTerm()})


class TestForeignProject:
    def test_our_module_with_its_datamodule(self):
        class Data(lightning.LightningDataModule):
            def train_dataloader(self):
                sets = {"source": dataset(96), "target": dataset(64, 1.0)}
                return {name: DataLoader(rows, 16, shuffle=True) for name, rows in sets.items()}

            def val_dataloader(self):
                return DataLoader(dataset(30), batch_size=16)

            test_dataloader = predict_dataloader = val_dataloader

        runner = trainer(30)
        model = small_model(num_classes=3, backbone=nn.Linear(6, 9))
        runner.fit(model, Data())
        assert runner.callback_metrics["val/source_accuracy"] > 0.9
        assert {"train/ckb", "train/label_mmd", "train/entropy"} <= runner.callback_metrics.keys()
        runner.save_checkpoint("model.ckpt")
        loaded = CKBClassifier.load_from_checkpoint("model.ckpt", backbone=nn.Linear(6, 9))
        assert accuracy(loaded, Data()) > 0.9
        assert len(runner.predict(loaded, Data())[0]["predictions"]) == 16

    class Theirs(lightning.LightningModule):
        def __init__(self, loss=None):
            super().__init__()
            self.body = nn.Linear(6, 8)
            self.head = nn.Linear(8, 3)
            self.loss = loss

        def training_step(self, batch, index):
            inputs, labels = batch["source"]
            target = self.body(batch["target"])
            source = self.body(inputs)
            self.distance = CKBLoss()(source, target, labels, self.head(target).softmax(1))
            return cross_entropy(self.head(source), labels) + (self.loss or 0) * self.distance

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    @pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
    def test_our_datamodule_with_its_module(self):
        model = fitted(self.Theirs(), paired(), 40)
        inputs, labels = dataset(50).tensors
        assert (model.head(model.body(inputs)).argmax(1) == labels).float().mean() > 0.9

    def test_the_loss_alone_reduces_the_distance(self):
        stretched = dataset(96).tensors[0] * torch.tensor([1, 1, 1, 6, 6, 6])
        loaders = {"source": DataLoader(dataset(96), 48), "target": DataLoader(stretched, 48)}
        without, adapted = (fitted(self.Theirs(weight), loaders, 60) for weight in (0, 5))
        assert adapted.distance < without.distance / 3


def test_target_statistics_are_kept_apart_from_the_sources():
    data = PairedDataModule(dataset(300), dataset(210, 8.0), 64, steps_per_epoch=100)
    model = fitted(small_model(batch_norm="target"), data, 100)
    scores = trainer().validate(model, data, verbose=False)[0]
    assert min(scores["val/source_accuracy"], scores["val/target_accuracy"]) > 0.95


def test_one_pass_for_both_domains_changes_nothing(monkeypatch):
    model = CKBClassifier(3, "test_vit", pretrained=False, bottleneck=[8])
    batch = {
        "source": (torch.rand(4, 3, 32, 32), torch.arange(4) % 3),
        "target": torch.rand(3, 3, 32, 32),
    }
    expected = model.compute_loss(batch)[1]
    sizes = []
    monkeypatch.setattr(model.network, "can_embed_together", lambda *_: True)
    model.network.backbone.register_forward_hook(lambda _, given, __: sizes.append(len(given[0])))
    torch.testing.assert_close(model.compute_loss(batch)[1], expected)
    assert sizes == [7]


def test_an_average_of_the_weights_with_own_loaders_and_an_unknown_width():
    both = {
        "source": DataLoader(TensorDataset(*SOURCE), 80, True),
        "target": DataLoader(TARGET[0], 60, True),
    }
    model = fitted(small_model(num_classes=4), both, 40, callbacks=[EMAWeightAveraging(decay=0.5)])
    assert (model.eval()(TARGET[0]).argmax(1) == TARGET[1]).float().mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("term", [EntropyTerm(start=2), DANNTerm()], ids=["entropy", "dann"])
def test_a_compiled_model_is_not_compiled_again_at_each_step(term):
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = small_model(num_classes=3, in_features=6, losses={"term": term})
    count_graphs = LambdaCallback(on_train_batch_end=lambda *_: counts.append(len(graphs)))
    loaders = {"source": DataLoader(dataset(128), 16), "target": DataLoader(dataset(128, 1), 16)}
    trainer(7, callbacks=count_graphs).fit(torch.compile(model, backend=backend), loaders)
    assert 0 < counts[2] == counts[-1]


def test_a_monitored_term_is_logged_at_every_step():
    seen = []

    def record(running, *_):
        seen.append(float(running.callback_metrics["train/supervised"]))

    callbacks = [EarlyStopping("train/supervised"), LambdaCallback(on_train_batch_end=record)]
    data = PairedDataModule(dataset(90), dataset(60, 1), batch_size=8)
    fitted(small_model(), data, 5, callbacks=callbacks)
    assert len(set(seen)) == 5
