"""The four tasks in a plain loop and in the user's LightningModule, and each teacher's maths."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning_utilities.core.apply_func import apply_to_collection
from sklearn.metrics import average_precision_score
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from ckb_lightning import InputError, SelfTraining, Teacher
from ckb_lightning.own_networks.augmentation import recolour, warp
from ckb_lightning.own_networks.calls import call_network
from ckb_lightning.own_networks.tasks import Segmentation
from ckb_lightning.self_training.neighbour_teacher import Neighbours
from ckb_lightning.self_training.training_sample import TrainingData
from tests.helpers import trainer
from tests.own_tasks import TASKS, perceptron, problem, rare_class, recall, train


def unchanged(inputs):
    return inputs


def loop(teacher, loaders, loss, steps, prepare=unchanged, prepare_target=unchanged):
    """Train a teacher's network as the manual shows, and return the network."""
    network = teacher.network.module
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for (inputs, labels), target in teacher.batches(*loaders, steps):
        optimizer.zero_grad()
        total = loss(network(prepare(inputs)), labels) + teacher.loss(prepare_target(target))
        total.backward()
        optimizer.step()
    return network


class Module(LightningModule):
    def __init__(self, case, adapt):
        super().__init__()
        self.network, self.loss, self.adapt = case.network, case.loss, adapt

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch, index):
        inputs, labels = batch["source"]
        return self.loss(self(inputs), labels) + self.adapt.loss(batch["target"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("door", ["loop", "module"])
def test_each_task_gains_over_the_source_alone(task, door):
    case = problem(task)
    source, target = case.loaders()
    baseline = train(copy.deepcopy(case.network), source, case.loss)
    if door == "loop":
        loop(Teacher(case.network), (source, target), case.loss, steps=100)
    else:
        adapt = SelfTraining()
        loaders = {"source": source, "target": target}
        trainer(100, callbacks=[adapt]).fit(Module(case, adapt), loaders)
    assert case.target_score(case.network) > case.target_score(baseline) + 0.1


@pytest.mark.parametrize("task", TASKS)
def test_a_saved_teacher_resumes_with_the_same_loss(task):
    case = problem(task)
    source, target = [case.source], [case.target[0]]
    teacher = Teacher(case.network, start=0, augment=False)
    for step, (_, batch) in enumerate(teacher.batches(source, target, steps=9)):
        if step == 2:
            expected = teacher.loss(batch)
            break
        teacher.loss(batch)
        case.network[0].weight.data *= 1.5
        torch.save(teacher.state_dict(), "teacher.pt")

    resumed = Teacher(case.network, start=0, augment=False)
    resumed.load_state_dict(torch.load("teacher.pt", weights_only=True))
    losses = [resumed.loss(batch) for _, batch in resumed.batches(source, target, steps=9)]
    assert len(losses) == 7
    torch.testing.assert_close(losses[0], expected)


def test_within_a_run_batch_norm_follows_the_target_alone():
    case = problem("segmentation")
    expected = copy.deepcopy(case.network)
    teacher = Teacher(case.network, start=0, augment=False)
    for step, ((inputs, _), target) in enumerate(teacher.batches(*case.loaders(), steps=9)):
        case.network(inputs)
        teacher.loss(target)
        case.network(inputs)
        expected(target)
        if step == 2:
            break
    torch.testing.assert_close(case.network.state_dict(), expected.state_dict())


def test_dropout_of_the_inputs_and_a_joint_batch_are_not_taken_for_preparation():
    network = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 2))
    source, target = [(torch.rand(32, 6), torch.arange(32) % 2)], [torch.rand(32, 6) + 9]
    teacher = Teacher(network, start=4)
    for (inputs, _), batch in teacher.batches(source, target, steps=5):
        network(torch.cat([batch, inputs]))
        teacher.loss(batch)
    assert teacher.is_teaching


def test_a_teacher_that_was_fitted_to_other_embeddings_is_fitted_anew():
    case = problem("classification")
    loaders = [case.source], [case.target[0]]
    on_inputs = Teacher(case.network, start=0)
    loop(on_inputs, loaders, case.loss, steps=1)
    signals = nn.Unflatten(1, (1, 24)), nn.Conv1d(1, 2, 9), nn.Flatten(), nn.Linear(32, 4)
    teacher = Teacher(nn.Sequential(*signals), start=0)
    teacher.load_state_dict(on_inputs.state_dict() | {"fixed": True})
    loop(teacher, loaders, case.loss, steps=10)
    assert teacher.state_dict()["teacher"]["network"]["project.weight"].shape[1] == 32


def test_batch_norm_ends_with_the_statistics_of_the_unchanged_target():
    case = problem("segmentation")
    network = loop(Teacher(case.network, start=0), case.loaders(), case.loss, steps=3)
    activations = network[0](case.target[0]).detach().transpose(0, 1).flatten(1)
    torch.testing.assert_close(network[1].running_mean, activations.mean(1))
    torch.testing.assert_close(network[1].running_var, activations.var(1), rtol=0.02, atol=0)


def test_the_ensemble_sees_the_embeddings_that_it_was_fitted_to():
    case = problem("classification")
    network = train(nn.Sequential(nn.Flatten(), *case.network), case.loaders()[0], case.loss)
    inputs, labels = case.source
    source, target = [(inputs.view(-1, 4, 6), labels)], [inputs.view(-1, 4, 6) + 0.01]
    teacher = Teacher(network, start=0)
    for _, batch in teacher.batches(source, target, steps=9):
        expected = teacher.loss(batch)
        # Reversing the hidden units changes every embedding, and none of the network's outputs.
        network[1].weight.data = network[1].weight.flip(0)
        network[1].bias.data = network[1].bias.flip(0)
        network[3].weight.data = network[3].weight.flip(1)
        torch.testing.assert_close(teacher.loss(batch), expected)
        break


@pytest.mark.parametrize("side", ["prepare", "prepare_target"])
def test_inputs_that_the_step_prepares_are_refused(side):
    case = problem("classification")
    with pytest.raises(InputError, match="forward=lambda"):
        loop(Teacher(case.network), case.loaders(), case.loss, 20, **{side: lambda x: 2 * x - 1})


def test_a_forward_that_prepares_them_too_is_the_remedy():
    case = problem("classification")

    def prepare(inputs):
        return (inputs - 55) / 15

    source, target = ((15 * inputs + 55, labels) for inputs, labels in (case.source, case.target))
    teacher = Teacher(case.network, forward=lambda inputs: case.network(prepare(inputs)))
    loaders = case._replace(source=source, target=target).loaders()
    assert case.target_score(loop(teacher, loaders, case.loss, 60, prepare)) > 0.95


def test_augmentation_in_the_step_is_not_taken_for_preparation():
    case = problem("segmentation")
    teacher = Teacher(case.network)
    loop(teacher, case.loaders(), case.loss, 10, prepare=recolour, prepare_target=recolour)
    assert teacher.is_teaching


@pytest.mark.slow
@pytest.mark.parametrize("means", ["sampler", "loss"])
def test_the_users_balance_of_the_classes_holds(means):
    source, target = rare_class(2000, 0), rare_class(2000, 0.1)
    weights = torch.tensor([1.0, 19.0])
    sampler, loss = None, nn.CrossEntropyLoss(weights)
    if means == "sampler":
        sampler, loss = WeightedRandomSampler(weights[source[1]], 2000), nn.CrossEntropyLoss()
    labelled = DataLoader(TensorDataset(*source), 64, shuffle=sampler is None, sampler=sampler)

    plain = train(perceptron(6, 2), labelled, loss)
    loaders = labelled, DataLoader(target[0], 64, shuffle=True)
    adapted = loop(Teacher(perceptron(6, 2)), loaders, loss, steps=100)
    assert recall(adapted, *target) > recall(plain, *target) - 0.1 > 0.55


def test_a_small_domain_is_sampled_in_whole_batches_and_once():
    source = DataLoader(TensorDataset(torch.randn(320, 2), torch.zeros(320)), 16)
    target = DataLoader(torch.arange(30.0)[:, None], 16)
    sample = TrainingData({"source": source, "target": target}, unchanged).sample(320, 320)
    batches = [target.inputs for _, target in sample if target is not None]
    assert [len(batch) for batch in batches] == [15, 15]
    assert len(torch.cat(batches).unique()) == 30


@given(st.integers(0, 999))
def test_the_segmentation_loss_is_cross_entropy_and_dice(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(2, 4, 3, 5, generator=generator)
    masks = torch.tensor([0, 1, 3, 255])[torch.randint(4, (2, 3, 5), generator=generator)]

    labels = masks[masks != 255].numpy()
    probabilities = logits.softmax(1).movedim(1, -1)[masks != 255].numpy()
    dice = [
        (2 * probabilities[labels == c, c].sum() + 1)
        / (probabilities[:, c].sum() + (labels == c).sum() + 1)
        for c in np.unique(labels)
    ]
    expected = functional.cross_entropy(logits, masks, ignore_index=255) + 1 - np.mean(dice)
    task = Segmentation()
    torch.testing.assert_close(task.loss(logits, task.as_labels(masks, logits)), expected.float())


@given(st.integers(0, 999))
def test_neighbours_reorder_each_labels_own_probabilities(seed):
    generator = torch.Generator().manual_seed(seed)
    embeddings = torch.randn(40, 5, generator=generator).double()
    probabilities = torch.rand(40, 3, generator=generator).double() ** 4
    labels = Neighbours.of_sample(embeddings, probabilities).label(embeddings, probabilities)

    centred = embeddings - embeddings.mean(0)
    _, nearest = NearestNeighbors(n_neighbors=11, metric="cosine").fit(centred).kneighbors(centred)
    smoothed = probabilities + probabilities[torch.tensor(nearest)].mean(1)
    assert torch.equal(labels.argsort(0), smoothed.argsort(0))
    assert torch.equal(labels.sort(0).values, probabilities.sort(0).values)


def test_neighbours_mend_noisy_probabilities_of_clusters():
    labels = (torch.rand(8, 3) < 0.4).repeat(30, 1)
    embeddings = torch.eye(8).repeat(30, 1) + 0.1 * torch.randn(240, 8)
    noisy = (labels + torch.randn(240, 3)).sigmoid()
    smoothed = Neighbours.of_sample(embeddings, noisy).label(embeddings, noisy)
    assert average_precision_score(labels, smoothed) > average_precision_score(labels, noisy) + 0.1


@pytest.mark.parametrize("augmentation", [recolour, warp])
@given(scale=st.sampled_from([1e-3, 255.0]), offset=st.integers(-1000, 1000))
def test_no_augmentation_assumes_a_range(augmentation, scale, offset):
    images = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    results = []
    for inputs in (images, scale * (images + offset)):
        torch.manual_seed(0)
        results.append(augmentation(inputs))
    assert not torch.allclose(results[0], images, atol=0.05)
    torch.testing.assert_close(results[1] / scale - offset, results[0], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (lambda ids, **others: ids + others["mask"], {"ids": 1, "mask": 2}),
        (lambda ids, mask=0: ids + mask, {"ids": 1, "mask": 2, "row": 7}),
        (lambda batch, **_: batch["ids"] + batch["mask"], {"ids": 1, "mask": 2}),
        (lambda first, second: first + second, [1, 2]),
        (lambda pair, verbose=False: pair[0] + pair[1], [1, 2]),
    ],
)
def test_several_inputs_reach_the_network_as_its_forward_takes_them(forward, inputs):
    assert call_network(forward, apply_to_collection(inputs, int, torch.tensor)) == 3


def test_a_checkpoint_that_is_chosen_by_a_score_is_warned_of():
    case, adapt = problem("segmentation"), SelfTraining()
    callbacks = [adapt, EarlyStopping("val/loss", strict=False)]
    source, target = case.loaders()
    with pytest.warns(UserWarning, match="Use the last weights"):
        trainer(2, callbacks=callbacks).fit(
            Module(case, adapt), {"source": source, "target": target}
        )
