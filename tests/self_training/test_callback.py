"""The ``SelfTraining`` callback: its arguments, its checkpoints, and its use in a wrapper."""

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, TensorDataset

from ckb_lightning import (
    AdaptiveClassifier,
    CKBClassifier,
    InputError,
    PairedDataModule,
    SelfTraining,
)
from tests.helpers import (
    RECOMMENDED,
    assert_same_weights,
    clusters,
    dataset,
    fitted,
    small_model,
    trainer,
)
from tests.samples import SOURCE, TARGET


@pytest.mark.slow
def test_self_training_is_the_same_as_an_argument_and_as_a_trainers_callback():
    def fit(model, **settings):
        return fitted(model, PairedDataModule(dataset(96), dataset(81, 1.5), 16), 15, **settings)

    as_argument = fit(small_model(self_training=SelfTraining()))
    assert_same_weights(as_argument, fit(small_model(losses={}), callbacks=[SelfTraining()]))
    assert as_argument.self_training.estimate.accuracy > 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"open_set": True}, "to the model"), ({"exclude_columns": ["a"]}, "to the PairedDataModule")],
)
def test_an_argument_that_self_trainings_estimator_would_ignore_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        small_model(self_training=SelfTraining(AdaptiveClassifier(**arguments)))


@pytest.mark.slow
def test_whatever_is_saved_is_calibrated():
    saver = ModelCheckpoint(
        ".", "{step}", save_top_k=-1, every_n_train_steps=30, save_weights_only=True
    )
    source = clusters([100] * 4, 0, spread=3)
    target, _ = clusters([100] * 4, 1, 0.5, 3)
    model = small_model(**RECOMMENDED)
    callbacks = {"callbacks": [saver, EMAWeightAveraging(decay=0.9)], "enable_checkpointing": True}
    fitted(model, PairedDataModule(source, target, 64), 100, **callbacks)
    saved = [CKBClassifier.load_from_checkpoint(f"step={step}.ckpt") for step in (30, 90)]
    for each in (model, *saved):
        confidence = float(each.predict(target).confidence.mean())
        assert confidence == pytest.approx(model.self_training.estimate.accuracy, abs=0.005)


def test_a_validation_loss_changes_nothing():
    def run(logs):
        class Own(CKBClassifier):
            def validation_step(self, batch, index):
                if logs:
                    self.log("val_loss", self.compute_loss(batch)[0], batch_size=1)

        both = {
            "source": DataLoader(TensorDataset(*SOURCE), 80),
            "target": DataLoader(TARGET[0], 60),
        }
        model = small_model(Own, num_classes=4, **RECOMMENDED)
        trainer(12).fit(model, both, CombinedLoader(both, "min_size"))
        return model

    assert_same_weights(run(True), run(False))


@pytest.mark.parametrize("forwards", [True, False])
def test_a_wrapper_self_trains_with_our_callbacks_and_is_told_if_it_lacks_them(forwards):
    class Wrapper(LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = small_model(**RECOMMENDED)

        def configure_callbacks(self):
            return self.inner.configure_callbacks() if forwards else []

        def training_step(self, batch, index):
            return self.inner.compute_loss(batch)[0]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    data = PairedDataModule(SOURCE, TARGET[0])
    if not forwards:
        with pytest.raises(InputError, match="configure_callbacks"):
            fitted(Wrapper(), data, 40, limit_val_batches=0)
        return
    model = fitted(Wrapper(), data, 40, limit_val_batches=0).inner
    assert model.self_training.estimate
    assert model.predict(TARGET[0]).predictions == list(map(str, TARGET[1].tolist()))


@pytest.mark.slow
def test_each_source_has_its_turn_and_a_resume_is_exact():
    sources = [clusters([count] * 3, count, count / 20) for count in (10, 40)]

    def parts():
        data = PairedDataModule(sources, clusters([10] * 3, 1)[0], 9, steps_per_epoch=5)
        return small_model(**RECOMMENDED, batch_norm="target", open_set=True), data

    uninterrupted, data = parts()
    batch = data.train_dataloader()[7]
    assert batch["source_ids"].tolist() == [0, 1] * 4 + [0]
    assert (torch.cdist(batch["source"][0][::2], sources[0][0]).amin(1) < 0.01).all()
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1)
    fitted(uninterrupted, data, 20, callbacks=[saver], enable_checkpointing=True)
    resumed, data = parts()
    trainer(20).fit(resumed, data, ckpt_path="saved/step=5.ckpt")
    assert_same_weights(uninterrupted, resumed)
