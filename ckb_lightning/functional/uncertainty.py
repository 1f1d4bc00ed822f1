"""Measures of how undecided a batch of predictions is. They need logits, and no labels."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ckb_lightning.core.tensors import at_least_float32
from ckb_lightning.functional._arguments import no_autocast


def entropy(logits: Tensor, *, multilabel: bool = False) -> Tensor:
    """Return the mean entropy of the predicted class probabilities, in nats.

    Args:
        logits: A classifier's outputs, (n, classes).
        multilabel: Whether a row may have several labels, each with a sigmoid of its own. The
            result is then the mean over rows and labels of $-p log(p) - (1 - p) log(1 - p)$.

    Returns:
        A scalar, from 0 for sure predictions to $log(classes)$ for uniform ones. With
        ``multilabel`` it is at most $log(2)$.

    Raises:
        ValueError: If the logits are empty, or no matrix.

    Example:
        >>> round(float(entropy(torch.zeros(5, 2))), 4)
        0.6931
        >>> round(float(entropy(torch.tensor([[20.0, 20.0, 0.0]]), multilabel=True)), 4)
        0.231
    """
    _check_logits(logits)
    logits = at_least_float32(logits)
    if multilabel:  # Each label of each row is a prediction of two classes: present and absent.
        log_probabilities = logsigmoid(torch.stack([logits.flatten(), -logits.flatten()], 1))
    else:
        log_probabilities = logits.log_softmax(1)
    return _row_entropies(log_probabilities).mean()


def class_confusion(
    logits: Tensor, *, temperature: float = 2.5, class_weights: Tensor | None = None
) -> Tensor:
    """Return the minimum class confusion loss, MCC (Jin et al., 2020).

    Two classes are confused if the same samples give probability to both. With $P$ the softened
    predictions, the loss is the mean off-diagonal mass of the row-normalised matrix $Pᵀ diag(w) P$.
    The weights $w = 1 + exp(-entropy)$ favour sure samples, and are constant in the gradient.

    Args:
        logits: A classifier's outputs, (n, classes).
        temperature: What the logits are divided by. A higher one softens the predictions more.
        class_weights: Each class's weight in the mean, (classes,). They should sum to 1.

    Returns:
        A scalar from 0 to 1.

    Raises:
        ValueError: If the logits are empty, or no matrix.

    Example:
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
