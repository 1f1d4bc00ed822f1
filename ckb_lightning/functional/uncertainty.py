"""Measures of how undecided a batch of predictions is. They need logits, and no labels."""

from torch import Tensor

from ckb_lightning.core.tensors import at_least_float32
from ckb_lightning.functional._arguments import no_autocast


def entropy(logits: Tensor) -> Tensor:
    """Return the mean entropy of the predicted class probabilities, in nats.

    Args:
        logits: A classifier's outputs, (n, classes).

    Returns:
        A scalar, from 0 for sure predictions to log(classes) for uniform ones.

    Raises:
        ValueError: If the logits are empty, or no matrix.

    Example:
        >>> import torch
        >>> round(float(entropy(torch.zeros(5, 2))), 4)
        0.6931
    """
    _check_logits(logits)
    log_probabilities = at_least_float32(logits).log_softmax(1)
    return _row_entropies(log_probabilities).mean()


def class_confusion(
    logits: Tensor, *, temperature: float = 2.5, class_weights: Tensor | None = None
) -> Tensor:
    """Return the minimum class confusion loss, MCC (Jin et al., 2020).

    Two classes are confused if the same samples give probability to both. With P the softened
    predictions, the loss is the mean off-diagonal mass of the row-normalised matrix Pᵀ diag(w) P.
    The weights w = 1 + exp(-entropy) favour sure samples, and are constant in the gradient.

    Args:
        logits: A classifier's outputs, (n, classes).
        temperature: What the logits are divided by. A higher one softens the predictions more.
        class_weights: Each class's weight in the mean, (classes,). They should sum to 1.

    Returns:
        A scalar from 0 to 1.

    Raises:
        ValueError: If the logits are empty, or no matrix.

    Example:
        >>> import torch
        >>> round(float(class_confusion(torch.zeros(5, 4))), 4)
        0.75
    """
    _check_logits(logits)
    with no_autocast(logits):
        log_probabilities = (at_least_float32(logits) / temperature).log_softmax(1)
        probabilities = log_probabilities.exp()
        entropies = _row_entropies(log_probabilities.detach())
        sample_weights = 1 + (-entropies).exp()
        weighted = probabilities * sample_weights[:, None]

        # Only the diagonal and the row sums of Pᵀ diag(w) P are needed, so it is never formed. As
        # each row of P sums to 1, those row sums are the column sums of ``weighted``.
        diagonal = (weighted * probabilities).sum(0)
        row_sums = weighted.sum(0).clamp_min(1e-20)
        confusion = 1 - diagonal / row_sums
        if class_weights is None:
            return confusion.mean()
        return (confusion * class_weights).sum()


def _check_logits(logits: Tensor) -> None:
    if logits.ndim != 2 or 0 in logits.shape:
        raise ValueError(f"Logits must have shape (n, classes), got {tuple(logits.shape)}.")


def _row_entropies(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(1)
