"""Random batches and gradients for the tests of the distances."""

import torch


def random_batch(seed, count, width=3, classes=3, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, width, generator=generator, dtype=dtype)
    return features, (3 * torch.randn(count, classes, generator=generator, dtype=dtype)).softmax(1)


def value_and_gradient(distance, s, t, ys, yt):
    s, t = s.clone().requires_grad_(), t.clone().requires_grad_()
    value = distance(s, t, ys, yt)
    return value.detach(), torch.cat(torch.autograd.grad(value, (s, t)))


def relative_error(first, second):
    return float((first.double() - second).norm() / second.norm())
