"""CKB on feature maps and on several labels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Bernoulli

from ckb_lightning import CKBLoss
from ckb_lightning.functional import conditional_kernel_bures, entropy, sample_pixels


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 20))
def test_each_class_gives_distinct_pixels_of_its_own(seed, n_axes, per_class):
    generator = torch.Generator().manual_seed(seed)
    masks = torch.tensor([0, 0, 0, 1, 7, 255])[
        torch.randint(6, (2, *[3] * n_axes), generator=generator)
    ]
    numbers = torch.arange(masks.numel()).view_as(masks)
    features = torch.stack([masks, numbers], 1).float()

    rows, classes = sample_pixels(features, masks.byte(), per_class, generator=generator)
    assert torch.equal(rows[:, 0].long(), classes)
    assert len(rows[:, 1].unique()) == len(rows)
    expected = masks[masks != 255].bincount().clamp(max=per_class)
    assert torch.equal(classes.bincount(), expected)


def test_coarse_features_take_the_label_at_their_centre():
    masks = torch.full((1, 1, 3, 6), 255.0)
    masks[0, 0, 1, 1], masks[0, 0, 1, 4] = 2, 1
    features = torch.tensor([[[[10.0, 20.0]]]], requires_grad=True)
    rows, classes = sample_pixels(features, masks)
    assert (rows.tolist(), classes.tolist()) == ([[20], [10]], [1, 2])
    rows.sum().backward()
    assert features.grad.flatten().tolist() == [1, 1]


def test_masks_that_are_no_class_indices_are_refused():
    features, masks = torch.randn(2, 4, 3, 3), torch.full((2, 3, 3), -1)
    with pytest.raises(ValueError, match="ignore_index"):
        sample_pixels(features, masks)
    with pytest.raises(ValueError, match="argmax"):
        sample_pixels(features, torch.randn(2, 5, 3, 3))
    rows, classes = sample_pixels(features.requires_grad_(), masks, ignore_index=-1)
    assert CKBLoss()(rows, torch.randn(6, 4), classes, torch.arange(6)).item() == 0


@pytest.mark.parametrize("is_hard", [True, False])
@pytest.mark.parametrize("void", [255, -100])
def test_void_rows_are_left_out_beside_either_kind_of_label(is_hard, void):
    source, target = torch.randn(2, 20, 4)
    labels = torch.arange(20) % 3
    predictions = torch.randn(20, 3).softmax(1)
    if is_hard:
        predictions = predictions.argmax(1)
    loss = CKBLoss() if void == 255 else CKBLoss(ignore_index=void)
    expected = conditional_kernel_bures(source[5:], target, labels[5:], predictions)
    labels[:5] = void
    assert loss(source, target, labels, predictions) == expected
    assert loss(source[:5], target, labels[:5], predictions) == 0


@pytest.mark.parametrize("others", [torch.arange(280, 300), torch.eye(300)[:20]])
def test_255_is_a_class_among_more_than_255(others):
    source, target = torch.randn(2, 20, 4)
    labels = 254 + torch.arange(20) % 2
    expected = conditional_kernel_bures(source, target, labels, others)
    assert CKBLoss()(source, target, labels, others) == expected


def test_several_labels_count_as_the_set_that_they_form():
    """With one label of two in each row, they are the one-hot rows of two classes."""
    source, target = torch.randn(2, 20, 4)
    classes = torch.arange(20) % 2
    multi_hot = torch.stack([classes, 1 - classes], 1)
    expected = CKBLoss()(source, target, classes, classes)
    torch.testing.assert_close(CKBLoss()(source, target, multi_hot, multi_hot.float()), expected)


@given(st.integers(0, 999), st.sampled_from([0.1, 3, 200]))
def test_the_multilabel_entropy_is_that_of_independent_coins(seed, scale):
    generator = torch.Generator().manual_seed(seed)
    logits = (scale * torch.randn(6, 4, generator=generator)).requires_grad_()
    value = entropy(logits, multilabel=True)
    torch.testing.assert_close(value, Bernoulli(logits=logits).entropy().mean())
    assert torch.autograd.grad(value, logits)[0].isfinite().all()
