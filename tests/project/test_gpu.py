"""Mixed precision and synchronisation on a CUDA GPU. These tests skip without one."""

import pytest
import torch

from ckb_lightning import CKBLoss, PairedDataModule, adapt_model
from tests.functional.helpers import random_batch, relative_error, value_and_gradient
from tests.helpers import RECOMMENDED, dataset, small_model, trainer
from tests.own_tasks import TASKS, problem, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def batch():
    """Return the same batch in float64 on the CPU, and in float32 on the GPU."""
    s, ys = random_batch(0, 128, 512, 31)
    t, yt = random_batch(1, 128, 512, 31)
    return (s, t, ys, yt), [x.float().cuda() for x in (s, t, ys, yt)]


@pytest.mark.parametrize("solver", ["exact", "iterative"])
@pytest.mark.parametrize("mode", [torch.float16, torch.bfloat16, "tf32"])
def test_reduced_precision_leaves_the_loss_accurate(solver, mode, monkeypatch):
    exact, on_gpu = batch()
    if mode == "tf32":
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")

    def loss(*args):
        with torch.autocast("cuda", None if mode == "tf32" else mode, enabled=mode != "tf32"):
            return CKBLoss(solver=solver)(*args)

    pairs = zip(
        value_and_gradient(loss, *on_gpu), value_and_gradient(CKBLoss(), *exact), strict=True
    )
    assert all(relative_error(measured.cpu(), expected) < 1e-3 for measured, expected in pairs)


def test_iterative_solver_does_not_wait_for_the_host():
    on_gpu = batch()[1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        value = value_and_gradient(CKBLoss(solver="iterative"), *on_gpu)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert value > 0


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("method", [{}, RECOMMENDED])
def test_mixed_precision_trains(precision, method):
    model = small_model(**method)
    data = PairedDataModule(dataset(120), dataset(90, 3.0), 16)
    runner = trainer(60, accelerator="cuda", devices=1, precision=precision)
    runner.fit(model, data)
    assert runner.test(model, data, verbose=False)[0]["test/accuracy"] > 0.9


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("task", TASKS)
def test_a_users_network_adapts_in_mixed_precision(precision, task):
    case = problem(task)
    network = train(case.network, case.loaders()[0], case.loss)
    settings = {"accelerator": "cuda", "precision": precision}
    adapted = adapt_model(network, *case.loaders(), steps=80, trainer=settings)
    assert case.target_score(adapted) > case.target_score(network) + 0.1
