"""DANN and CDAN against hand-worked values."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from torch.nn.functional import binary_cross_entropy_with_logits

from ckb_lightning.losses import CDANTerm, Context, DANNTerm, DomainOutput


@pytest.mark.parametrize("cls", [DANNTerm, CDANTerm])
def test_adversarial_terms_match_cross_entropy_and_reverse_its_gradient(cls):
    term = cls()
    term.setup(Context(width=4, outputs=3, classification=True, progress=0.1))
    features = torch.randn(10, 4, requires_grad=True)
    scores = torch.randn(10, 3)
    source = DomainOutput(features[:6], scores[:6], scores[:6])
    target = DomainOutput(features[6:], scores[6:], scores[6:])
    value = term(source, target)
    p = scores.softmax(1)
    inputs = features
    shares = torch.ones(10)
    if cls is CDANTerm:
        inputs = torch.einsum("nc,nd->ncd", p, features).flatten(1)
        shares = 1 + torch.tensor(np.exp(-entropy(p, axis=1)))
    shares = torch.cat([part / part.sum() / 2 for part in shares.split(6)])
    logits = term.discriminator(inputs)[:, 0]
    is_source = (torch.arange(10) < 6).float()
    expected = binary_cross_entropy_with_logits(logits, is_source, shares, reduction="sum")
    torch.testing.assert_close(value, expected)
    leaves = features, term.discriminator[0].weight
    gradients = torch.autograd.grad(value, leaves)
    unreversed = torch.autograd.grad(expected, leaves)
    ramp = 2 / (1 + math.exp(-1)) - 1
    torch.testing.assert_close(gradients, (-ramp * unreversed[0], unreversed[1]))
