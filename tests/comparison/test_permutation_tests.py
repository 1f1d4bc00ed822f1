"""The permutation tests tell a conditional shift from a change of class shares."""

import pytest
import torch

from ckb_lightning.comparison import compare
from ckb_lightning.functional import conditional_kernel_bures, kernel_bures, mmd


def classes(shares, spread=1.0, count=30):
    """Return points and labels of three Gaussian classes, drawn with the given shares."""
    labels = torch.multinomial(torch.tensor(shares), count, replacement=True)
    return 4 * torch.eye(3)[labels] + spread * torch.randn(count, 3), labels


@pytest.mark.slow
def test_label_shift_alone_is_no_conditional_shift():
    alarms = {"mmd": 0, "ckb": 0}
    for seed in range(100):
        s, ys = classes([0.7, 0.2, 0.1])
        t, yt = classes([0.1, 0.2, 0.7])
        results = compare(s, t, ys, yt, permutations=19, seed=seed)
        for name in alarms:
            alarms[name] += results[name].p_value <= 0.05
    assert 1 <= alarms["ckb"] <= 11
    assert alarms["mmd"] > 90


def test_compare_finds_a_conditional_shift():
    s, ys = classes([1.0] * 3)
    t, yt = classes([1.0] * 3, spread=3)
    results = compare(s, t, ys, yt, permutations=49)
    assert results["ckb"].p_value == 1 / 50
    expected = mmd(s, t), kernel_bures(s, t), conditional_kernel_bures(s, t, ys, yt)
    values = [result.value for result in results.values()]
    assert values == pytest.approx([*map(float, expected)], rel=1e-4)


def test_a_conditional_shift_is_found_from_the_targets_probabilities():
    labels = torch.arange(60) % 2
    source = torch.randn(60, 3) + 4 * labels[:, None]
    target = 4 * torch.randn(60, 3) + 4 * labels[:, None]
    probabilities = (8 * torch.eye(2)[labels] + 0.1 * torch.randn(60, 2)).softmax(1)
    assert compare(source, target, labels, probabilities, permutations=19)["ckb"].p_value == 0.05
