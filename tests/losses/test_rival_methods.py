"""CAN, SymNets and RSDA against their papers' formulas, written out row by row."""

import itertools
import math

import numpy as np
import pytest
import torch
import yaml
from scipy.stats import norm
from torch import nn

from ckb_lightning import CKBClassifier, PairedDataModule, losses
from ckb_lightning.core.spherical_layer import SphericalLinear
from ckb_lightning.export import export
from ckb_lightning.losses import Context, DomainOutput
from ckb_lightning.losses.spherical import _SphericalPerceptron
from ckb_lightning.modules.descriptions import rebuild
from ckb_lightning.storage.shipped_configs import find_config
from tests.helpers import (
    accuracy,
    assert_same_weights,
    ckb,
    clusters,
    dataset,
    fit_args,
    fit_command,
    fitted,
    save,
    small_model,
    trainer,
)

METHODS = ["can", "symnets", "rsda", "rsda_dann"]


def terms(name):
    """Return the loss terms of a shipped method, by name."""
    return rebuild(yaml.safe_load(find_config(f"method/{name}").read_text())["model"])["losses"]


def ready(term, head=None, progress=0.1):
    """Return a term in float64, set up for four features and three classes."""
    term.setup(Context(4, 3, True, progress=progress, head=head))
    return term.double()


def domains(head=None):
    """Return a random source's and target's outputs. The target lacks the last class."""
    head = head or nn.Linear(4, 3).double()
    features = [torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (9, 8)]
    labels = torch.eye(3).double()[torch.arange(9) % 3], torch.eye(3).double()[torch.arange(8) % 2]
    return [DomainOutput(x, head(x), y) for x, y in zip(features, labels, strict=True)]


def test_the_contrastive_discrepancy():
    source, target = domains()
    target.weights = (torch.arange(8) > 0).double()

    def discrepancy(s, t):
        both = np.vstack([s, t])
        width = np.mean([np.sum((a - b) ** 2) for a in both for b in both])

        def mean_kernel(first, second):
            gaps = [np.sum((a - b) ** 2) / width for a in first for b in second]
            return sum(np.mean(np.exp(-np.array(gaps) / 2.0**power)) for power in range(-2, 3))

        def mmd(c, d):  # The target lacks class 2, and its first row is rejected.
            a, b = s[c::3], t[2 - d :: 2]
            return mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)

        return (mmd(0, 0) + mmd(1, 1)) / 2 - (mmd(0, 1) + mmd(1, 0)) / 2

    layers = (
        (source.features, target.features),
        (source.scores.softmax(1), target.scores.softmax(1)),
    )
    expected = sum(discrepancy(s.detach().numpy(), t.detach().numpy()) for s, t in layers)
    assert ready(losses.CANTerm())(source, target).item() == pytest.approx(expected)


def test_spherical_k_means_and_its_filters():
    def at(degrees, labels=None):
        angles = torch.tensor(degrees).deg2rad()
        points = torch.stack([angles.cos(), angles.sin()], 1) * (1 + torch.rand(len(angles), 1))
        return DomainOutput(points, points, labels)

    source = at([0.0, 90, 200], torch.eye(3))
    # The row at 50° starts nearer to class 1, and its neighbours draw it over.
    target = at([30.0, 35, 40, 45, 50, 120, 125, 130, 135, 165, 230])
    assigned = losses.CANTerm(distance=0.04, fewest=1).assign(source, target)
    assert assigned.tolist() == [[1, 0, 0]] * 5 + [[0, 1, 0]] * 4 + [[0, 0, 0]] * 2


def test_symnets_gives_each_loss_to_its_own_parameters():
    head = nn.Linear(4, 3).double()
    term = ready(losses.SymNetsTerm(), head)
    source, target = domains(head)
    y = source.labels.argmax(1)
    rows = range(9)
    vs, vt = term.source_head(source.features), head(source.features)
    us, ut = term.source_head(target.features), head(target.features)
    p = torch.cat([vs, vt], 1).softmax(1)
    q = torch.cat([us, ut], 1).softmax(1)
    classifiers = -sum(v.softmax(1)[rows, y].log().mean() for v in (vs, vt))
    classifiers = classifiers - q[:, 3:].sum(1).log().mean() - p[:, :3].sum(1).log().mean()
    category = -(p[rows, y].log().mean() + p[rows, y + 3].log().mean()) / 2
    confusion = -(q[:, 3:].sum(1).log().mean() + q[:, :3].sum(1).log().mean()) / 2
    both = q[:, :3] + q[:, 3:]
    entropy = -(both * both.log()).sum(1).mean()
    ramp = 2 / (1 + math.exp(-1)) - 1
    features = category + ramp * (confusion + entropy)
    value = term(source, target)
    for expected, leaves in (
        (classifiers, (head.weight, term.source_head.weight)),
        (features, (source.features, target.features)),
    ):
        gradients = torch.autograd.grad(value, leaves, retain_graph=True)
        expected_gradients = torch.autograd.grad(expected, leaves, retain_graph=True)
        torch.testing.assert_close(gradients, expected_gradients)


def test_the_spherical_layers():
    head = SphericalLinear(4, 3).double()
    layer = _SphericalPerceptron(4, 6).double()
    x = torch.randn(4, dtype=torch.float64)
    z = 10 * x / x.norm()
    expected = torch.stack([w @ z / w.norm() for w in head.weight]) + 10 * head.bias.tanh()
    torch.testing.assert_close(head(x), expected)
    angle = (z[-1] / 10).acos()
    pole = 10 * torch.eye(4).double()[-1]
    v = layer.linear((angle / angle.sin() * (z - angle.cos() * pole))[:-1])
    angle = v.norm() / 10
    pole = 10 * torch.eye(6).double()[-1]
    moved = (angle.cos() * pole + angle.sin() / angle * torch.cat([v, v.new_zeros(1)])).relu()
    torch.testing.assert_close(layer(x[None])[0], 10 * moved / moved.norm())


def test_mstn_moves_its_centroids_only_in_training():
    term = ready(losses.MSTNTerm(), progress=1)
    kept = np.zeros((2, 3, 4))
    for _ in range(2):
        pair = domains()
        for side, k in itertools.product(range(2), range(3)):
            x = pair[side].features.detach()
            y = (pair[0].labels, pair[1].scores)[side].argmax(1)
            mean = (x / x.norm(dim=1, keepdim=True))[y == k].mean(0).nan_to_num()
            kept[side, k] = 0.7 * kept[side, k] + 0.3 * mean.numpy()
        pairs = [(a, b) for a, b in zip(*kept, strict=True) if a.any() and b.any()]
        expected = sum(1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)
        term.eval()(*domains())
        assert term.train()(*pair).item() == pytest.approx(math.tanh(5) * expected)


def test_the_gaussian_uniform_weights_and_their_loss():
    noise = torch.randn(60, 4, dtype=torch.float64) * (0.1 + (torch.arange(60) >= 45)[:, None])
    points = torch.tensor([2.0, 0, 0, 0]) + noise
    target = DomainOutput(points, torch.tensor([1.0, 0, 0]).expand(60, 3), None)
    unit = points.numpy() / np.linalg.norm(points, axis=1, keepdims=True)
    d = 1 - unit @ unit.mean(0) / np.linalg.norm(unit.mean(0))
    d = np.concatenate([d - d.min(), d.min() - d])
    d = d / d.std()
    share, sigma, delta = (0.1, 1, 2.5)
    for _ in range(50):
        is_correct = share * norm.pdf(d, 0, sigma)
        gamma = is_correct / (is_correct + (1 - share) / (2 * delta))
        share = min(gamma.mean(), 0.5)
        sigma = np.sqrt(np.average(d**2, weights=gamma) + 1e-3)
        delta = np.sqrt(3 * np.average(d**2, weights=1 - gamma))
    assigned = losses.RobustLabelTerm().assign(None, target)
    np.testing.assert_allclose(assigned[:, 0], np.where(gamma < 0.5, 0, gamma)[:60], atol=1e-6)
    assert assigned[:45, 0].min() > 0.5 > assigned[45:, 0].mean()
    assert not assigned[:, 1:].any()

    source, target = domains()
    target.weights = torch.rand(8, dtype=torch.float64)
    errors = 1 - target.scores.softmax(1)[range(8), target.labels.argmax(1)]
    expected = (target.weights * errors).sum() / target.weights.sum()
    torch.testing.assert_close(losses.RobustLabelTerm()(source, target), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_each_trains_with_any_loaders_and_is_saved(name):
    data = PairedDataModule(dataset(120), dataset(90, 3.0), 16)
    runner = trainer(40)
    model = small_model(losses=terms(name))
    runner.fit(model, data)
    assert accuracy(model, data) > 0.9
    runner.save_checkpoint("model.ckpt")
    loaded = CKBClassifier.load_from_checkpoint("model.ckpt")
    rows = torch.randn(5, 6)
    torch.testing.assert_close(loaded(rows), model.eval()(rows))
    loaders = {
        n: torch.utils.data.DataLoader(dataset(96, x), 32)
        for n, x in (("source", 0), ("target", 3))
    }
    model = small_model(num_classes=3, losses=terms(name))
    fitted(model, loaders, 40, precision="bf16-mixed")
    assert accuracy(model, data) > 0.9


def test_a_spherical_head_is_exported():
    model = small_model(losses=terms("rsda"))
    fitted(model, PairedDataModule(dataset(60), dataset(50), 16))
    program = torch.export.load(export(model, "model.pt2")[0]).module()
    rows = torch.randn(5, 6)
    assert isinstance(model.network.head, SphericalLinear)
    torch.testing.assert_close(program(rows), model.predict(rows).probabilities)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["can", "rsda"])
def test_a_resume_keeps_the_pseudo_labels(name):
    files = [save(f"{n}.npz", *clusters([20] * 4, n, n, 2)) for n in range(2)]
    saving = "{class_path: ModelCheckpoint, init_args: {every_n_train_steps: 27, filename: middle}}"
    flags = "--config", f"method/{name}", "--trainer.limit_val_batches", 0
    flags += "--trainer.callbacks+", saving
    uninterrupted = fit_command(*files, *flags, steps=40)
    middle = uninterrupted / "checkpoints/middle.ckpt"
    ckb(*fit_args(*files, "--ckpt_path", middle, root="again", steps=40))
    assert_same_weights(uninterrupted, next(uninterrupted.parents[1].glob("again/*")))


def test_ckb_takes_a_labellers_labels_and_leaves_out_its_rejects():
    model = small_model(num_classes=3, losses={"ckb": losses.CKBTerm(), "can": losses.CANTerm(0)})
    source = torch.randn(12, 6)
    target = torch.randn(12, 6)
    labels = torch.arange(12) % 3
    kept = torch.arange(12) >= 3
    batch = {"source": (source, labels), "target": target, "pseudo_labels": (labels, kept.float())}
    values = model.compute_loss(batch)[1]
    known, new = model.outputs(batch)
    expected = losses.CKBLoss()(known.features, new.features[kept], labels, labels[kept])
    assert list(values) == ["supervised", "ckb"]
    assert values["ckb"].item() == pytest.approx(expected.item())
