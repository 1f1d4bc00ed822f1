"""The losses and the distance that a validation logs."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader, TensorDataset

from ckb_lightning import CKBRegressor, PairedDataModule
from ckb_lightning.losses import CKBTerm, LossTerm, SymNetsTerm
from tests.helpers import assert_same_weights, blobs, dataset, fitted, small_model, trainer
from tests.reference import operator_form


def validate(model, source, target, batch_size=64):
    loaders = {"source": DataLoader(source, batch_size), "target": DataLoader(target, batch_size)}
    return trainer().validate(model, loaders, verbose=False)[0]


def test_the_logged_values_are_the_objective_on_the_validation_rows():
    source, target = dataset(30), dataset(24, 1)
    model = small_model(num_classes=3, in_features=6, alignment_weight=2).eval()
    logged = validate(model, source, target)

    with torch.no_grad():
        source_output = model.network.stages(source.tensors[0])
        target_output = model.network.stages(target.tensors[0])
    labels = source.tensors[1]
    arrays = source_output.features, target_output.features, one_hot(labels)
    arrays = [array.double().numpy() for array in (*arrays, target_output.scores.softmax(1))]
    expected_distance = operator_form.distances(*arrays, epsilon=0.01)["conditional_kernel_bures"]

    assert logged["val/supervised"] == pytest.approx(cross_entropy(source_output.scores, labels))
    assert logged["val/ckb"] == pytest.approx(expected_distance, rel=1e-3)
    assert logged["val/distance"] == pytest.approx(logged["val/ckb"])
    total = logged["val/supervised"] + 0.05 * logged["val/entropy"]
    total += 2 * (logged["val/ckb"] + logged["val/label_mmd"])
    assert logged["val/loss"] == pytest.approx(total)


def test_the_targets_own_labels_change_no_loss():
    model = small_model(num_classes=3, in_features=6)
    inputs, labels = dataset(24, 1).tensors
    right = validate(model, dataset(30), TensorDataset(inputs, labels))
    wrong = validate(model, dataset(30), TensorDataset(inputs, labels.roll(1)))
    assert right["val/target_accuracy"] != wrong["val/target_accuracy"]
    assert right["val/loss"] == wrong["val/loss"]


def test_rows_that_come_class_by_class_are_mixed_into_batches():
    model = fitted(small_model(), PairedDataModule(dataset(90), dataset(93)), 30)
    inputs, labels = dataset(300).tensors
    order = labels.argsort()
    source = TensorDataset(inputs[order], labels[order])
    target = TensorDataset(inputs[order.flip(0)])
    # Batches of one class each, paired with another class, would give a value near 1.
    assert validate(model, source, target, batch_size=50)["val/label_mmd"] < 0.1


def test_a_model_without_terms_logs_the_distance_too():
    logged = validate(small_model(num_classes=3, losses={}), dataset(30), dataset(24, 1))
    assert logged["val/loss"] == logged["val/supervised"]
    assert logged["val/distance"] > 0


def test_a_term_that_includes_the_supervised_loss_does_not_count_it_twice():
    model = small_model(num_classes=3, in_features=6, losses={"symnets": SymNetsTerm()})
    logged = validate(model, dataset(30), dataset(24, 1))
    assert logged["val/loss"] == pytest.approx(logged["val/symnets"])


def test_a_regressions_loss_is_in_standardised_units_and_can_stop_a_run():
    inputs, _ = blobs(200)
    source = inputs, (1000 + 50 * inputs[:, :2].sum(1)).astype(np.float32)
    running = trainer(40, callbacks=EarlyStopping("val/loss", patience=100))
    model = small_model(CKBRegressor, losses={"ckb": CKBTerm()})
    running.fit(model, PairedDataModule(source, blobs(100)[0]))
    assert 0 < running.callback_metrics["val/supervised"] < 0.5


class NoisyGradientPenalty(LossTerm):
    def forward(self, source, target):
        noisy = target.features + torch.randn_like(target.features)
        (gradient,) = torch.autograd.grad(noisy.square().sum(), target.features, create_graph=True)
        return gradient.square().mean()


def test_validating_leaves_training_as_it_is_whatever_a_term_does():
    def fit(**settings):
        model = small_model(losses={"bnm": NoisyGradientPenalty()})
        running = trainer(6, **settings)
        running.fit(model, PairedDataModule(dataset(90), dataset(60, 1), batch_size=20))
        return model, running.callback_metrics

    validated, logged = fit()
    assert_same_weights(validated, fit(limit_val_batches=0)[0])
    assert logged["val/term_bnm"] > 1 >= logged["val/bnm"]
