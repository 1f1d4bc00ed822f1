"""The samples that a teacher is fitted on: random rows of each domain, as a module embeds them.

The teacher is the model that gives the target its pseudo-labels. The trainee is the adapter through
which self-training reaches the module that learns them. Scores are that module's logits or values.

The embeddings are *fixed* if training cannot change them. The only labels in the target's sample
are ``target_labels``, which the user gave to be trained on.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.data.batches import DomainBatch, class_probabilities
from ckb_lightning.data.loaders import TrainLoader
from ckb_lightning.labelling.ensemble import sample_sizes
from ckb_lightning.labelling.samples import max_source_rows
from ckb_lightning.self_training.teacher_model import EmbeddedSample
from ckb_lightning.self_training.trainee import Trainee
from ckb_lightning.self_training.training_sample import TrainingData


class EmbeddedDomains(NamedTuple):
    """A sample of each domain on the CPU, without the rows whose embeddings are not finite.

    Attributes:
        source: The source's sample, or None if the batches have no source.
        target: The target's sample.
        sampler_weights: How often the user's sampler draws a row of each class, relative to the
            mean row. The list is empty in regression, and if it draws no row twice in an epoch.
    """

    source: EmbeddedSample | None
    target: EmbeddedSample
    sampler_weights: list[float]


def embed_domains(data: TrainingData, trainee: Trainee, seed: int) -> EmbeddedDomains:
    """Embed a sample of the source and one of the target. Every rank must take part.

    Args:
        data: The training data.
        trainee: The adapter of the module that embeds the rows.
        seed: The seed for whatever is random in reading the rows, such as augmentation.
    """
    source_batches = []
    target_batches = []
    source_labels: list[Any] = []
    with seeded(seed):
        sample = data.sample(*_sample_sizes(data, trainee))
        for source, target in sample:
            if source is not None:
                groups = _next_groups(sample.source_groups, source_labels, source)
                source_batches.append(_embed_batch(trainee, source, is_source=True, groups=groups))
                source_labels.append(source.labels)
            if target is not None:
                target_batches.append(_embed_batch(trainee, target, is_source=False))

    target_sample = _join(target_batches, trainee)
    if not source_batches:
        return EmbeddedDomains(None, target_sample, sampler_weights=[])

    sampler_weights = []
    if trainee.task.is_classification and sample.source_draws is not None:
        class_count = target_sample.scores.shape[1]
        classes = _class_indices(torch.cat(source_labels).cpu(), class_count)
        sampler_weights = _mean_draws_by_class(sample.source_draws, classes, class_count)
    return EmbeddedDomains(_join(source_batches, trainee), target_sample, sampler_weights)


def _mean_draws_by_class(draws: Tensor, classes: Tensor, class_count: int) -> list[float]:
    """Return how often each class's rows are drawn, relative to the mean. An absent class has 1."""
    if len(draws) != len(classes):  # The user's collate function does not keep one row for each.
        return []
    relative_draws = draws / draws.mean()
    means = [relative_draws[classes == index].mean() for index in range(class_count)]
    return torch.stack(means).nan_to_num(1).tolist()


def _sample_sizes(data: TrainingData, trainee: Trainee) -> tuple[int, int]:
    """Return the maximum number of rows to take of the source, and that of the target."""
    # These are the sizes that the teacher's ensemble, which labels the target, can take.
    source_size, target_size = sample_sizes(trainee.output_count)

    # On fixed embeddings the teacher also fits a model of the source alone, which can use more
    # rows. It gets them if the data is vectors in a ``TrainLoader``, a PairedDataModule's loader.
    loader = data.loaders
    if trainee.has_fixed_embeddings and isinstance(loader, TrainLoader) and loader.has_vectors:
        (vector_width,) = loader.splits[0].rows.shape  # The shape of one row of the first domain.
        source_size = max_source_rows(vector_width, trainee.output_count)
    return source_size, target_size


def _next_groups(
    groups: np.ndarray | None, earlier_labels: list[Any], batch: DomainBatch
) -> Tensor | None:
    """Return a source batch's part of a sample's groups, given the batches' labels before it."""
    if groups is None or batch.labels is None:
        return None
    rows = sum(map(len, earlier_labels)) + np.arange(len(batch.labels))
    return torch.from_numpy(groups.take(rows, mode="wrap"))


def _embed_batch(
    trainee: Trainee, batch: DomainBatch, is_source: bool, groups: Tensor | None = None
) -> EmbeddedSample:
    """Return those of a batch's rows whose embeddings are finite, on the CPU."""
    embeddings, scores = trainee.embed(batch, is_source)
    embeddings = embeddings.float()
    is_finite = embeddings.isfinite().all(1).cpu()
    return EmbeddedSample(
        embeddings=embeddings.cpu()[is_finite],
        labels=_select_rows(batch.labels, is_finite),
        source_ids=_select_rows(batch.source_ids, is_finite),
        scores=scores.float().cpu()[is_finite],
        groups=_select_rows(groups, is_finite),
    )


def _select_rows(tensor: Tensor | None, mask: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.cpu()[mask]


def _join(batches: list[EmbeddedSample], trainee: Trainee) -> EmbeddedSample:
    """Return the batches as one sample, with any labels as class indices or as scaled values."""
    tensors_by_field = zip(*batches, strict=True)
    sample = EmbeddedSample._make(map(_concatenate, tensors_by_field))
    if sample.labels is None:
        return sample

    if trainee.task.is_classification:
        labels = _class_indices(sample.labels, class_count=sample.scores.shape[1])
    else:
        values = sample.labels.reshape(len(sample.labels), -1).float()
        labels = trainee.standardise(values)  # A trainee that scales no labels leaves them.
    return sample._replace(labels=labels)


def _concatenate(tensors: tuple[Any, ...]) -> Tensor | None:
    """Join one field of all batches. A field that the first batch lacks stays None."""
    if tensors[0] is None:
        return None
    return torch.cat(tensors)


def _class_indices(labels: Tensor, class_count: int) -> Tensor:
    """Check labels that are class indices or probabilities, and return them as indices, (rows,).

    A negative label marks an unlabelled row. It passes the check as class 0, and is returned as -1.
    """
    first_column = labels.reshape(len(labels), -1)[:, 0]
    is_unlabelled = first_column < 0
    # This call makes indices one-hot, and raises an ``InputError`` for labels of neither form.
    probabilities = class_probabilities(labels.float().clamp_min(0), class_count)
    return probabilities.argmax(1).masked_fill(is_unlabelled, UNLABELLED)
