"""How undecided a batch of predictions is. Both functions take (n, classes) logits."""

from torch import Tensor

from ckb_lightning.functional import _arguments as arguments


def entropy(logits: Tensor) -> Tensor:
    """The mean entropy of the predictions, in nats."""
    return _entropies(_checked(logits).log_softmax(1)).mean()


def class_confusion(
    logits: Tensor, *, temperature: float = 2.5, class_weights: Tensor | None = None
) -> Tensor:
    """Minimum class confusion (Jin et al., 2020).

    The mean off-diagonal mass of the row-normalised matrix Pᵀ diag(w) P, where P holds the
    softened predictions and w = 1 + exp(-entropy) is constant in the gradient. Given
    ``class_weights`` that sum to 1, the mean over the classes is weighted.
    """
    with arguments.no_autocast(logits):
        log_p = (_checked(logits) / temperature).log_softmax(1)
        p = log_p.exp()
        weighted = p * (1 + (-_entropies(log_p.detach())).exp())[:, None]
        confusion = 1 - (weighted * p).sum(0) / weighted.sum(0).clamp_min(1e-20)
        return confusion.mean() if class_weights is None else (confusion * class_weights).sum()


def _entropies(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(1)


def _checked(logits: Tensor) -> Tensor:
    if logits.ndim != 2 or 0 in logits.shape:
        raise ValueError(f"Logits must have shape (n, classes), got {tuple(logits.shape)}.")
    return arguments.upcast(logits)
