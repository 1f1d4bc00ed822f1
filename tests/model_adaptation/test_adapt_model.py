"""``adapt_model`` on plain networks: what it gains, what it keeps, and what it refuses."""

import copy
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from ckb_lightning import InputError, adapt_model
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.model_adaptation.checks import check_loaders
from ckb_lightning.model_adaptation.learning_rate import probe_learning_rate
from ckb_lightning.model_adaptation.source_loss import infer_class_weights
from ckb_lightning.own_networks.network import OwnNetwork
from tests.own_tasks import TASKS, mosaics, perceptron, problem, rare_class, recall, tags, train


def trained(task):
    case = problem(task)
    train(case.network, case.loaders()[0], case.loss)
    return case


def quietly(*args, steps=3, **settings):
    return adapt_model(*args, steps=steps, verbose=False, **settings)


def inspected(network, inputs, labels, task=None):
    own = OwnNetwork(network)
    own.inspect([DomainBatch(inputs, labels)], task, ignore_index=255)
    return own


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_each_task_gains_and_leaves_the_original_alone(task):
    case = trained(task)
    weights = copy.deepcopy(case.network.state_dict())
    adapted = quietly(case.network, *case.loaders(), steps=80)
    assert case.target_score(adapted) > case.target_score(case.network) + 0.1

    assert type(adapted) is nn.Sequential
    assert adapted.state_dict().keys() == weights.keys()
    torch.testing.assert_close(case.network.state_dict(), weights, rtol=0, atol=0)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("task", ["multilabel", "segmentation"])
def test_with_no_source_the_target_alone_is_enough(task):
    case = trained(task)
    adapted = quietly(case.network, None, case.target[0], task, steps=20)
    assert case.target_score(adapted) > case.target_score(case.network) + 0.1


def test_a_sorted_target_does_not_mislead_batch_norm():
    case = problem("classification")
    layers = nn.Linear(24, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)
    network = train(nn.Sequential(*layers), case.loaders()[0], case.loss)
    case = case._replace(target=(case.target[0] + 10, case.target[1]))
    one_class_a_batch = DataLoader(case.target[0], 48)
    adapted = quietly(network, None, one_class_a_batch, "classification", steps=20)
    assert case.target_score(network) < 0.8
    assert case.target_score(adapted) > 0.95


@pytest.mark.parametrize("task", TASKS)
def test_the_targets_labels_change_nothing(task):
    case = problem(task)
    inputs, labels = case.target
    results = []
    for target_labels in (labels, labels.flip(0)):
        torch.manual_seed(0)
        target = [{"x": inputs, "labels": target_labels}]
        results.append(quietly(case.network, case.loaders()[0], target, task).state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_it_says_how_many_predictions_changed(capsys):
    case = trained("segmentation")
    adapted = adapt_model(case.network, *case.loaders(), steps=5)
    before, after = (network(case.target[0]).argmax(1) for network in (case.network, adapted))
    printed = " ".join(capsys.readouterr().out.split())
    assert "5/5" in printed
    assert "for segmentation, in 5 steps" in printed
    assert f"{int((before != after).sum()):,} of 4,096 predicted pixels changed" in printed


def test_frozen_parameters_modes_and_precision_are_kept():
    case = problem("segmentation")
    network = case.network.bfloat16().train()
    network[0].requires_grad_(False).eval()
    images, masks = case.source[0].bfloat16(), case.source[1]
    adapted = quietly(network, [(images, masks)], [images + 1], learning_rate=0.1)
    assert torch.equal(adapted[0].weight, network[0].weight)
    assert not torch.equal(adapted[3].weight, network[3].weight)
    assert adapted[3].weight.dtype == torch.bfloat16
    assert (adapted[0].training, adapted[1].training) == (False, True)


@pytest.mark.parametrize("last_layer", [nn.Softmax(1), nn.Sigmoid()], ids=["softmax", "sigmoid"])
def test_a_network_that_gives_probabilities_trains_as_its_logits_would(last_layer):
    case = problem("segmentation" if isinstance(last_layer, nn.Softmax) else "multilabel")
    results = []
    for network in (case.network, nn.Sequential(*case.network, last_layer)):
        torch.manual_seed(0)
        results.append(quietly(network, *case.loaders(), learning_rate=1e-2)[3].weight)
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_network_that_favours_a_rare_class_goes_on_doing_so():
    source = DataLoader(TensorDataset(*rare_class(2000, 0)), 128, shuffle=True)
    target = rare_class(2000, 0.1)
    network = train(perceptron(6, 2), source, nn.CrossEntropyLoss(torch.tensor([1.0, 19.0])))
    adapted = quietly(network, source, DataLoader(target[0], 128), steps=100)
    assert recall(adapted, *target) > recall(network, *target) - 0.1 > 0.55


@pytest.mark.parametrize("task", ["classification", "multilabel"])
@pytest.mark.parametrize("weight", [1, 19])
def test_class_weights_are_read_off_the_best_classifier(task, weight):
    inputs, labels = rare_class(2000, 0)
    network = nn.Linear(6, 1)
    network.weight.data = torch.tensor([[-1.5, 1.5, 0, 0, 0, 0]])  # Bayes' rule for this data.
    network.bias.data = torch.tensor([weight / 19]).log()
    weights = infer_class_weights(inspected(network, inputs, labels, task), [(inputs, labels)])
    if weight == 1:
        assert weights is None
    else:
        ratio = weights[0] if task == "multilabel" else weights[1] / weights[0]
        assert ratio == pytest.approx(19, rel=0.2)


def test_the_learning_rate_follows_the_scale_of_the_weights():
    inputs, labels = tags(64, 0)
    network = nn.Linear(12, 4)
    rates = []
    for _ in range(2):
        network.weight.data /= 10
        network.bias.data /= 10
        torch.manual_seed(0)
        rates.append(probe_learning_rate(inspected(network, inputs, labels), inputs))
    assert rates[0] == pytest.approx(10 * rates[1], rel=0.02)


def test_a_trainer_keeps_its_settings_and_gets_the_logs():
    case = problem("segmentation")
    logger = CSVLogger("logs")
    settings = {"accelerator": "cpu", "enable_checkpointing": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(logger=logger, precision="bf16-mixed", **settings)
    adapted = quietly(case.network, *case.loaders(), trainer=trainer, steps=5)
    assert (trainer.global_step, trainer.max_steps) == (5, -1)
    assert "train/self_training" in Path(logger.log_dir, "metrics.csv").read_text()
    for before, after in zip(case.network.parameters(), adapted.parameters(), strict=True):
        assert not torch.equal(before, after)
    with pytest.raises(InputError, match="fitted before"):
        quietly(case.network, *case.loaders(), trainer=trainer)


def test_settings_may_give_the_length_in_epochs(capsys):
    case = problem("segmentation")
    adapt_model(case.network, *case.loaders(), trainer={"max_epochs": 3})
    assert "in 6 steps" in capsys.readouterr().out


def test_a_trainer_that_runs_on_does_not_unlearn():
    case = problem("segmentation")
    trainer = lightning.Trainer(min_epochs=4, max_epochs=4, logger=False, accelerator="cpu")
    quietly(case.network, *case.loaders(), trainer=trainer)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0


def test_the_users_loss_and_augmentation_are_used():
    case = problem("segmentation")
    seen = []

    def loss(outputs, masks):
        seen.append("loss")
        return functional.cross_entropy(outputs, masks)

    def augment(images):
        seen.append("augment")
        return images

    quietly(case.network, *case.loaders(), steps=2, loss=loss, augment=augment)
    assert seen == ["loss", "augment"] * 2


def test_a_target_of_mostly_background_keeps_the_sources_statistics(capsys):
    case = trained("segmentation")
    masks = (torch.rand(64, 8, 8) < 0.1) * torch.randint(1, 3, (64, 8, 8))
    images = torch.eye(3)[masks].movedim(-1, 1) + 0.2 * torch.randn(64, 3, 8, 8)
    case = case._replace(target=(images, masks))
    assert case.target_score(adapt_model(case.network, *case.loaders(), steps=30)) > 0.98
    assert "keeps the source's statistics" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("is_flat", [True, False])
def test_every_named_input_reaches_the_network(is_flat):
    class Weighted(nn.Sequential):
        def forward(self, x, lengths):
            return super().forward(x * lengths)

    inputs = {"x": VECTORS, "lengths": torch.ones(24, 1)}
    source = inputs | {"labels": CLASSES} if is_flat else (inputs, CLASSES)
    network = Weighted(nn.Linear(6, 3))
    assert not torch.equal(quietly(network, [source], [inputs])[0].weight, network[0].weight)


def test_the_users_loss_gets_labels_of_the_outputs_shape():
    def loss(values, labels):
        assert values.shape == labels.shape
        return functional.mse_loss(values, labels)

    quietly(nn.Linear(6, 1), [(VECTORS, VECTORS[:, 0])], [VECTORS], loss=loss, steps=1)


@pytest.mark.parametrize("task", TASKS)
def test_loaders_that_do_not_suit_the_network_are_pointed_out(task):
    case = trained(task)
    inputs, labels = case.source
    network = inspected(case.network, inputs, labels)
    with warnings.catch_warnings(action="error"):
        check_loaders(network, [DomainBatch(inputs, labels)], [DomainBatch(case.target[0])])
    with pytest.warns(UserWarning, match="no better on the source than a guess"):
        check_loaders(network, [DomainBatch(inputs, labels.flip(0))], [DomainBatch(inputs)])
    with pytest.warns(UserWarning, match="have the deviation"):
        check_loaders(network, [DomainBatch(inputs, labels)], [DomainBatch(255 * inputs)])
    with pytest.raises(InputError, match="the target's inputs"):
        check_loaders(network, [], [DomainBatch(inputs[:, :2])])


def test_void_pixels_are_not_learnt():
    images, masks = mosaics(32)
    network = nn.Conv2d(3, 3, 1)
    results = []
    for void, filling in ((255, 0), (-100, 9)):
        masks[:, :2], images[:, :, :2] = void, filling
        torch.manual_seed(0)
        source, target = [(images, masks)], [mosaics(32)[0]]
        results.append(quietly(network, source, target, ignore_index=void).weight)
    torch.testing.assert_close(*results)


VECTORS, IMAGES = torch.randn(24, 6), torch.randn(24, 3, 8, 8)
CLASSES, MASKS = torch.arange(24) % 3, torch.arange(24 * 64).view(24, 8, 8) % 2


@pytest.mark.parametrize(
    ("network", "source", "task", "message"),
    [
        (nn.Linear(6, 3), (VECTORS, torch.eye(3)[CLASSES]), None, "sum to 1.*task='multilabel'"),
        (nn.Linear(6, 1), (VECTORS, torch.rand(24)), None, "values or soft labels"),
        (nn.Linear(6, 3), None, None, "no labels to tell the task"),
        (nn.Linear(6, 1), None, "regression", "without its source"),
        (nn.Linear(6, 3), (VECTORS, CLASSES), "detection", "no task 'detection'"),
        (nn.Linear(6, 3), (VECTORS, CLASSES + 1), None, "from 0 to 2.*run from 1 to 3"),
        (nn.Linear(6, 3), (VECTORS, torch.ones(24, 3)), "classification", "sum to 1"),
        (nn.Linear(6, 3), (VECTORS, CLASSES), "multilabel", "a 0 or a 1 for each"),
        (nn.Linear(6, 1), (VECTORS, VECTORS[:, 0].log()), None, "a finite number"),
        (nn.Linear(6, 3), (VECTORS, ["cat"] * 24), None, "labels are a list"),
        (nn.Linear(6, 3), (VECTORS,), None, "no labels"),
        (nn.Linear(5, 3), (VECTORS, CLASSES), None, r"fails on .* \(24, 6\)"),
        (nn.Linear(6, 3).requires_grad_(False), (VECTORS, CLASSES), None, "frozen"),
        (nn.Conv2d(3, 1, 1), (IMAGES, 255 * MASKS), None, "void label.*mask > 0"),
        (nn.Conv2d(3, 1, 1), (IMAGES, MASKS / 255), "segmentation", "too small.*mask > 0"),
        (nn.Conv2d(3, 1, 1), (IMAGES, IMAGES[:, 0].sigmoid()), None, "hold fractions"),
        (nn.Conv2d(3, 2, 1), (IMAGES, -MASKS), None, "ignore_index"),
        (nn.Conv2d(3, 2, 1), (IMAGES, torch.ones(24, 2, 8, 8)), None, "one class in each pixel"),
        (nn.Conv2d(3, 1, 1), (IMAGES, IMAGES[:, :1]), "regression", "one vector for each row"),
        (nn.Linear(8, 2), (IMAGES[:, 0], MASKS[:, 0]), None, "classes first"),
    ],
)
def test_a_doubt_or_a_mistake_is_an_error_that_names_it(network, source, task, message):
    target = [VECTORS if source is None else source[0]]
    with pytest.raises(InputError, match=message):
        quietly(network, source and [source], target, task)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (iter([VECTORS]), "only once"),
        ([], "no batch"),
        ("folder", "DataLoader"),
        (None, "no target"),
    ],
)
def test_a_target_that_cannot_be_read_is_refused(target, message):
    with pytest.raises(InputError, match=message):
        quietly(nn.Linear(6, 3), [(VECTORS, CLASSES)], target)
