"""The distances against independent references, and their properties."""

import json

import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckb_lightning import CKBLoss, GaussianKernel, LinearKernel
from ckb_lightning.functional import bures, conditional_kernel_bures, kernel_bures, label_mmd, mmd
from ckb_lightning.functional._grams import LowRank, bures_from_gram, label_whitening
from ckb_lightning.losses import BuresLoss, KernelBuresLoss, MMDLoss
from tests.functional.helpers import random_batch, relative_error, value_and_gradient
from tests.helpers import ROOT
from tests.reference import operator_form

CASES = json.loads((ROOT / "tests/reference/values.json").read_text())
KEYS = ("source", "target", "source_labels", "target_labels")
FIXED = GaussianKernel(4.0)
AT_FIXED_BANDWIDTH = {
    "ckb": lambda s, t, ys, yt: conditional_kernel_bures(
        s, t, ys, yt, feature_kernel=FIXED, label_kernel=FIXED
    ),
    "kernel_bures": lambda s, t, ys, yt: kernel_bures(s, t, kernel=FIXED),
    "bures": lambda s, t, ys, yt: bures(s, t),
    "mmd": lambda s, t, ys, yt: mmd(s, t, kernel=FIXED),
}


DEFAULT = {
    "ckb": conditional_kernel_bures,
    "iterative": CKBLoss(solver="iterative"),
    "per_block": CKBLoss(1e-2, GaussianKernel("per_block"), GaussianKernel("per_block")),
    "kernel_bures": lambda s, t, ys, yt: KernelBuresLoss()(s, t),
    "bures": lambda s, t, ys, yt: BuresLoss()(s, t),
    "mmd": lambda s, t, ys, yt: MMDLoss()(s, t),
}


sizes = st.integers(1, 12)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_values(case):
    s, t, ys, yt = (torch.tensor(case[key], dtype=torch.float64) for key in KEYS)
    on_x, on_y = (GaussianKernel(case[f"{k}_bandwidth"] or "pooled") for k in ("feature", "label"))
    values = {
        "conditional_kernel_bures": CKBLoss(case["epsilon"], on_x, on_y)(s, t, ys, yt),
        "kernel_bures": kernel_bures(s, t, kernel=on_x),
        "bures": bures(s, t),
        "mmd": mmd(s, t, kernel=on_x),
        "label_mmd": label_mmd(ys, yt, kernel=on_y),
    }
    assert {k: float(v) for k, v in values.items()} == pytest.approx(case["expected"], abs=1e-6)


@pytest.mark.parametrize("case", [case for case in CASES if "authors_code" in case])
def test_per_block_matches_the_authors(case):
    s, t, ys, yt = (torch.tensor(case[key], dtype=torch.float64) for key in KEYS)
    kernel = GaussianKernel("per_block")
    values = {
        "conditional_kernel_bures": float(CKBLoss(case["epsilon"], kernel, kernel)(s, t, ys, yt)),
        "label_mmd": float(label_mmd(ys, yt, kernel=kernel)),
    }
    assert values == pytest.approx(case["authors_code"], abs=2e-4)


@given(
    st.integers(0, 999), st.integers(2, 12), st.integers(2, 12), st.sampled_from([1e-4, 0.01, 1])
)
def test_ckb_matches_the_operator_definition(seed, n, m, epsilon):
    s, ys = random_batch(seed, n)
    t, yt = random_batch(seed + 1, m)
    expected = operator_form.distances(s.numpy(), t.numpy(), ys.numpy(), yt.numpy(), epsilon)
    value = conditional_kernel_bures(s, t, ys, yt, epsilon=epsilon)
    assert float(value) == pytest.approx(expected["conditional_kernel_bures"], abs=1e-6)


@pytest.mark.parametrize("soft", [False, True])
@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([1e-4, 0.01, 1]), st.booleans())
def test_the_low_rank_form_for_hard_labels_matches(soft, seed, classes, epsilon, pooled):
    s, ys = random_batch(seed, 100, 32, classes)
    t, yt = random_batch(seed + 1, 97, 32, classes)
    ys, hard = (torch.eye(classes).double()[y] for y in (ys.argmax(1), yt.argmax(1) // 2))
    yt = yt if soft else hard
    kernel = GaussianKernel() if pooled else FIXED
    forms = [isinstance(x, LowRank) for x in label_whitening([ys, yt], kernel, epsilon)]
    assert forms == [True, not soft or classes == 1]
    loss = CKBLoss(epsilon, label_kernel=kernel)
    low_rank = value_and_gradient(loss, s, t, ys, yt)
    dense = value_and_gradient(loss, s, t, ys + 1, yt + 1)  # The same distances, but not one-hot.
    torch.testing.assert_close(low_rank, dense, atol=1e-6, rtol=0)
    _, float32_gradient = value_and_gradient(loss, s.float(), t.float(), ys, yt)
    assert relative_error(float32_gradient, dense[1]) < 0.01
    if pooled and classes > 1:
        expected = operator_form.distances(s.numpy(), t.numpy(), ys.numpy(), yt.numpy(), epsilon)
        assert float(low_rank[0]) == pytest.approx(expected["conditional_kernel_bures"], abs=1e-6)


def test_bures_matches_pot_and_the_linear_kernel():
    s = random_batch(0, 40, 5)[0]
    t = 2 * random_batch(1, 30, 5)[0] + 1
    covariances = [x.T.cov(correction=0).numpy() for x in (s, t)]
    zero = torch.zeros(5, dtype=torch.float64).numpy()
    expected = ot.gaussian.bures_wasserstein_distance(zero, zero, *covariances) ** 2
    assert float(bures(s, t)) == pytest.approx(expected, abs=1e-8)
    assert float(kernel_bures(s, t, kernel=LinearKernel())) == pytest.approx(expected, abs=1e-8)


def test_forms_of_labels_agree():
    s, _ = random_batch(0, 9)
    t, soft = random_batch(1, 7)
    ys = torch.arange(9) % 3
    yt = torch.arange(7) % 2
    hot_s = torch.eye(3)[ys]
    hot_t = torch.eye(3)[yt]
    ckb = CKBLoss()
    torch.testing.assert_close(ckb(s, t, ys, yt), ckb(s, t, hot_s, hot_t))
    torch.testing.assert_close(ckb(s, t, ys, soft), ckb(s, t, hot_s, soft))
    torch.testing.assert_close(ckb(s, t, s[:, 0], t[:, 0]), ckb(s, t, s[:, :1], t[:, :1]))


@pytest.mark.parametrize("name", AT_FIXED_BANDWIDTH)
class TestProperties:
    def test_gradcheck(self, name):
        s, ys = random_batch(0, 7)
        t, yt = random_batch(1, 5)
        inputs = s.requires_grad_(), t.requires_grad_()
        assert torch.autograd.gradcheck(lambda *x: AT_FIXED_BANDWIDTH[name](*x, ys, yt), inputs)

    @given(seed=st.integers(0, 999), counts=st.tuples(sizes, sizes, sizes))
    def test_it_is_a_metric(self, name, seed, counts):
        a, b, c = (random_batch(seed + offset, count) for offset, count in enumerate(counts))

        def distance(first, second):
            return float(AT_FIXED_BANDWIDTH[name](first[0], second[0], first[1], second[1]))

        assert distance(a, a) == pytest.approx(0, abs=1e-9)
        assert distance(a, b) >= 0
        assert distance(a, b) == pytest.approx(distance(b, a), abs=1e-9)
        assert distance(a, c) ** 0.5 <= distance(a, b) ** 0.5 + distance(b, c) ** 0.5 + 1e-6


@pytest.mark.parametrize("name", DEFAULT)
class TestNumerics:
    @pytest.mark.parametrize(
        "fault", ["one class", "collapsed", "constant", "duplicates", "single"]
    )
    def test_degenerate_batches_stay_finite(self, name, fault):
        s, ys = random_batch(0, 8, dtype=torch.float32)
        t, yt = random_batch(1, 8, dtype=torch.float32)
        first = torch.eye(3)[[0] * 8]
        batch = {
            "one class": (s, t, first, first),
            "collapsed": (s, t, ys, first),
            "constant": (torch.full_like(s, 0.3), torch.full_like(t, 0.3), ys, yt),
            "duplicates": (s[[0, 1] * 4], s[[0, 1] * 4], ys, yt),
            "single": (s[:1], t[:1], ys[:1], yt[:1]),
        }[fault]
        value, gradient = value_and_gradient(DEFAULT[name], *batch)
        assert value.isfinite()
        assert gradient.abs().max() < 100

    def test_float32_offset_and_autocast_keep_the_gradient(self, name):
        s, ys = random_batch(0, 40, 64, 8)
        t, yt = random_batch(1, 33, 64, 8)
        exact = value_and_gradient(DEFAULT[name], s, t, ys, yt)[1]
        single = s.float(), t.float(), ys.float(), yt.float()
        moved = value_and_gradient(DEFAULT[name], single[0] + 100, single[1] + 100, *single[2:])[1]
        with torch.autocast("cpu", torch.bfloat16):
            value = DEFAULT[name](single[0].requires_grad_(), single[1].requires_grad_(), ys, yt)
        mixed = torch.cat(torch.autograd.grad(value, single[:2]))
        assert value.dtype == torch.float32
        assert relative_error(moved, exact) < 0.01
        assert relative_error(mixed, exact) < 0.01

    def test_nan_passes_through_without_raising(self, name):
        s, ys = random_batch(0, 8, dtype=torch.float32)
        t, yt = random_batch(1, 8, dtype=torch.float32)
        t[0, 0] = yt[0, 0] = torch.nan
        assert value_and_gradient(DEFAULT[name], s, t, ys, yt)[0].isnan()

    def test_wrong_shapes_are_shown(self, name):
        with pytest.raises(ValueError, match=r"\(4, 3\) and \(5, 2\)"):
            DEFAULT[name](torch.ones(4, 3), torch.ones(5, 2), torch.ones(4), torch.ones(5))


def test_iterative_solver_matches_the_exact_one():
    s, ys = random_batch(0, 128, 64, 31)
    t, yt = random_batch(1, 100, 64, 31)
    exact = value_and_gradient(CKBLoss(), s, t, ys, yt)
    iterative = value_and_gradient(DEFAULT["iterative"], s.float(), t.float(), ys, yt)
    assert relative_error(iterative[0], exact[0]) < 1e-4
    assert relative_error(iterative[1], exact[1]) < 1e-3


def test_iterative_solver_never_reads_a_value_on_the_host():
    """Tensors on the meta device have no values, so any such read would raise."""
    s, ys = (x.to("meta") for x in random_batch(0, 8, dtype=torch.float32))
    kernel = GaussianKernel()
    gram = kernel(s.requires_grad_(), s)
    assert bures_from_gram(gram, 8, kernel(ys, ys), solver="iterative").requires_grad


@pytest.mark.slow
def test_compiled_loss_matches():
    s, ys = random_batch(0, 12, dtype=torch.float32)
    t, yt = random_batch(1, 9, dtype=torch.float32)
    compiled = torch.compile(CKBLoss(), backend="aot_eager", fullgraph=True)
    expected = value_and_gradient(CKBLoss(), s, t, ys, yt)
    torch.testing.assert_close(value_and_gradient(compiled, s, t, ys, yt), expected)


def test_bad_arguments_are_explained():
    x, y = random_batch(0, 4)
    with pytest.raises(ValueError, match=r"labels \(3, 3\) and \(4, 3\)"):
        conditional_kernel_bures(x, x, y[:3], y)
    with pytest.raises(ValueError, match="epsilon must be a positive"):
        conditional_kernel_bures(x, x, y, y, epsilon=0)
    with pytest.raises(ValueError, match="ConditionalKernelBures metric"):
        conditional_kernel_bures(torch.ones(10_001, 3), x, torch.ones(10_001, 3), y)
    with pytest.raises(ValueError, match="'pooled', 'per_block' or a positive"):
        GaussianKernel("median")
