"""The CKB distance of whole data sets, as a torchmetrics metric."""

import pytest
import torch
from sklearn.datasets import load_digits

from ckb_lightning import ConditionalKernelBures
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.functional import conditional_kernel_bures


@pytest.fixture
def digits():
    """Return real digits, others with less contrast, and the labels of each."""
    data = load_digits()
    order = torch.randperm(len(data.data))
    x = torch.tensor(data.data).float()[order]
    y = torch.tensor(data.target)[order]
    return x[:900], 0.6 * x[900:] + 1, y[:900], y[900:]


def streamed(metric, parts, size=100):
    """Update a metric with tensors in batches of ``size`` rows, and return it."""
    for batch in zip(*(part.split(size) for part in parts), strict=True):
        metric.update(*batch)
    return metric


def test_distance_is_exact_when_small_and_resets(digits):
    small = [part[:200] for part in digits]
    metric = streamed(ConditionalKernelBures(), small, 64)
    assert metric.compute() == conditional_kernel_bures(*small)
    metric.reset()
    assert metric(*(part[:50] for part in small)) == metric.compute()


@pytest.mark.parametrize("soft", [False, True])
def test_approximation_is_close_and_holds_few_rows(digits, soft):
    s, t, ys, yt = digits
    if soft:
        yt = (4 * torch.eye(10)[yt] + torch.randn(len(yt), 10)).softmax(1)
    metric = streamed(ConditionalKernelBures(landmarks=384), (s, t, ys, yt))
    assert sum(map(len, metric.source + metric.target)) <= 384
    exact = float(conditional_kernel_bures(s, t, ys, yt))
    assert metric.compute() == pytest.approx(exact, rel=0.05)


def test_sketches_merge(digits):
    halves = [[part[start::2] for part in digits] for start in (0, 1)]
    first, second = (streamed(ConditionalKernelBures(landmarks=384), half) for half in halves)
    first.merge_state(second)
    assert first.compute() == pytest.approx(float(conditional_kernel_bures(*digits)), rel=0.05)


def test_sorted_data_is_noticed(digits):
    s, t, ys, yt = digits
    parts = s[ys.argsort()], t[yt.argsort()], ys.sort().values, yt.sort().values
    with pytest.warns(InputWarning, match="Shuffle"):
        streamed(ConditionalKernelBures(10, landmarks=64), parts).compute()


@pytest.mark.parametrize("landmarks", [64, 2048])
def test_the_distance_is_ordinary_metric_state_and_ignores_autocast(landmarks):
    batch = torch.randn(300, 5), torch.randn(300, 5), *[torch.arange(300) % 3] * 2
    metric, cast, restored = (ConditionalKernelBures(landmarks=landmarks) for _ in range(3))
    metric.update(*batch)
    with torch.autocast("cpu", torch.bfloat16):
        cast.update(*batch)
        assert cast.compute() == metric.compute()
    metric.persistent(True)
    restored.load_state_dict(metric.state_dict())
    assert restored.compute() == metric.compute()
    metric.reset()
    assert not any(metric.metric_state.values())
