"""Random batches and gradients for the tests of the distances."""

import torch


def random_batch(seed, count, width=3, classes=3, dtype=torch.float64):
    """Return Gaussian features, (count, width), and soft labels, (count, classes)."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, width, generator=generator, dtype=dtype)
    return features, (3 * torch.randn(count, classes, generator=generator, dtype=dtype)).softmax(1)


def value_and_gradient(distance, s, t, ys, yt):
    """Return a distance, and its gradient by the source's rows and then the target's."""
    s = s.clone().requires_grad_()
    t = t.clone().requires_grad_()
    value = distance(s, t, ys, yt)
    return value.detach(), torch.cat(torch.autograd.grad(value, (s, t)))


def relative_error(first, second):
    """Return the norm of the difference, as a share of the norm of ``second``."""
    return float((first.double() - second).norm() / second.norm())
