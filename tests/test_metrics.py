import numpy as np
import pytest
import torch
from scipy.stats import entropy
from sklearn import metrics
from sklearn.datasets import load_digits

from ckb_lightning import ConditionalKernelBures
from ckb_lightning.comparison import compare
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.functional import conditional_kernel_bures, kernel_bures, mmd
from ckb_lightning.metrics import BNM, ClassAMI, InformationMaximisation


@pytest.fixture
def digits():
    """Real digits, and others with less contrast."""
    data = load_digits()
    order = torch.randperm(len(data.data))
    x, y = torch.tensor(data.data).float()[order], torch.tensor(data.target)[order]
    return x[:900], 0.6 * x[900:] + 1, y[:900], y[900:]


def streamed(metric, parts, size=100):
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
    assert metric.compute() == pytest.approx(
        float(conditional_kernel_bures(s, t, ys, yt)), rel=0.05
    )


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


def test_label_free_scores_match_references_and_reject_collapse():
    labels = torch.arange(60) % 3
    features = 9 * torch.eye(3)[labels] + torch.randn(60, 3)
    p = (2 * torch.randn(60, 3) + features / 3).softmax(1)
    assert streamed(BNM(3), [p], 25).compute() == pytest.approx(np.linalg.norm(p, "nuc") / 180**0.5)
    information = (entropy(p.mean(0)) - entropy(p, axis=1).mean()) / np.log(3)
    assert streamed(InformationMaximisation(3), [p], 25).compute() == pytest.approx(
        information, 1e-5
    )
    agreement = metrics.adjusted_mutual_info_score(labels, p.argmax(1))
    assert streamed(ClassAMI(3), [p, features], 25).compute() == pytest.approx(agreement)
    collapsed = torch.eye(3)[[0] * 60]
    assert ClassAMI(3)(collapsed, features) == InformationMaximisation(3)(collapsed) == 0


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_match_scikit_learn_when_classes_are_absent():
    scores, labels = torch.randn(50, 5), torch.arange(50) % 4 - 1
    truth, predicted = labels[labels >= 0], scores.argmax(1)[labels >= 0]
    outcomes = Outcomes(Schema(CLASSIFICATION, "vectors", [1], list("abcde")))
    for logits, part in zip(scores.split(7), labels.split(7), strict=True):
        outcomes.add(logits.argmax(1).numpy(), logits.softmax(1).numpy(), part.numpy())
    found = outcomes.scores()
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    balanced = metrics.balanced_accuracy_score(truth, predicted)
    assert found["mean_class_accuracy"] == pytest.approx(balanced)
    values = torch.randn(50, 2) + 1000
    guesses = values + torch.randn(50, 2) / 2
    outcomes = Outcomes(Schema(REGRESSION, "vectors", [1], ["a", "b"], label_mean=[1000, 1000]))
    for predicted, part in zip(guesses.split(7), values.split(7), strict=True):
        outcomes.add(predicted.numpy(), None, part.numpy())
    found = outcomes.scores()
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(values, guesses), 1e-4)
    assert found["r2"] == pytest.approx(metrics.r2_score(values, guesses), 1e-4)


def classes(shares, spread=1.0, count=30):
    labels = torch.multinomial(torch.tensor(shares), count, replacement=True)
    return 4 * torch.eye(3)[labels] + spread * torch.randn(count, 3), labels


def test_label_shift_alone_is_no_conditional_shift():
    alarms = {"mmd": 0, "ckb": 0}
    for seed in range(100):
        (s, ys), (t, yt) = classes([0.7, 0.2, 0.1]), classes([0.1, 0.2, 0.7])
        results = compare(s, t, ys, yt, permutations=19, seed=seed)
        for name in alarms:
            alarms[name] += results[name].p_value <= 0.05
    assert 1 <= alarms["ckb"] <= 11 and alarms["mmd"] > 90


def test_compare_finds_a_conditional_shift():
    (s, ys), (t, yt) = classes([1.0] * 3), classes([1.0] * 3, spread=3)
    results = compare(s, t, ys, yt, permutations=49)
    assert results["ckb"].p_value == 1 / 50
    expected = mmd(s, t), kernel_bures(s, t), conditional_kernel_bures(s, t, ys, yt)
    assert [result.value for result in results.values()] == pytest.approx(
        [*map(float, expected)], rel=1e-4
    )


@pytest.mark.parametrize("landmarks", [64, 2048])
def test_the_distance_is_ordinary_metric_state_and_ignores_autocast(landmarks):
    batch = torch.randn(300, 5), torch.randn(300, 5), *[torch.arange(300) % 3] * 2
    plain, cast, restored = (ConditionalKernelBures(landmarks=landmarks) for _ in range(3))
    plain.update(*batch)
    with torch.autocast("cpu", torch.bfloat16):
        cast.update(*batch)
        assert cast.compute() == plain.compute()
    plain.persistent(True)
    restored.load_state_dict(plain.state_dict())
    assert restored.compute() == plain.compute()
    plain.reset()
    assert not any(plain.metric_state.values())
