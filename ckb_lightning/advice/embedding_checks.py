"""Two checks of a fitted classifier that work on the embeddings of a sample of both domains.

One estimates the accuracy of a method that made no estimate of its own. The other looks for *novel*
rows: a group of target rows that fit no class of the source, and may be a new class. ``assess_fit``
draws one sample for both.

An *embedding* is the backbone's output for a row, which the *bottleneck* reduces to fewer features
for the head. The *ensemble* is a set of simple learners that label the target, and its *consensus*
is the weighted mean of their probabilities. ``target_labels`` are the true labels that the user may
have given for a few target rows, to train on.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ckb_lightning.core.defaults import DEFAULT_FALSE_UNKNOWN_RATE
from ckb_lightning.core.randomness import seeded_float32
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import UNLABELLED
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.labelling import Estimate, Problem, default_panel, label
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.labelling.estimate import estimate_accuracy
from ckb_lightning.labelling.network_learner import DEFAULT_STEPS
from ckb_lightning.labelling.novelty import score_novelty
from ckb_lightning.prediction.predictor import Predictor

#: The sample has at most this many target rows, if they are vectors.
_SAMPLED_VECTORS = 2000
#: The sample has at most this many target rows, if they are larger inputs such as images.
_SAMPLED_LARGE_INPUTS = 800
#: The sample's limit for source rows is this multiple of its limit for target rows.
_SOURCE_SAMPLE_FACTOR = 2
#: Embeddings that are wider than this are replaced by the bottleneck's features.
_MAX_EMBEDDING_WIDTH = 4096

#: A row is clearly novel if its novelty score is this far above the threshold for being novel.
#: Rows of known classes that are merely hard to classify exceed the threshold by less.
_CLEAR_NOVELTY_MARGIN = 0.6
#: Clearly novel rows count as a group if they are more than this fraction of the target.
_MIN_GROUP_FRACTION = 0.05
#: With this many of a group's rows labelled, the model has learnt what the group is.
_LABELS_TO_LEARN_GROUP = 3


class EmbeddingSample(NamedTuple):
    """The embeddings of n source rows and m target rows.

    Attributes:
        source: The source's embeddings, (n, width). Features stand in for very wide embeddings, in
            both domains.
        source_labels: The source's class indices, (n,).
        target: The target's embeddings, (m, width).
        target_logits: The model's logits for the target, (m, classes).
        target_rows: The index of each sampled row in the whole target, (m,).
    """

    source: Tensor
    source_labels: Tensor
    target: Tensor
    target_logits: Tensor
    target_rows: np.ndarray


def sample_embeddings(predictor: Predictor, data: DomainPair) -> EmbeddingSample | None:
    """Embed a fixed sample of each domain.

    Returns:
        The sample, or None if there is nothing to judge by: there is no labelled source, a domain
        has fewer than two rows, or an embedding is not finite.
    """
    if data.source is None:
        return None

    source = data.split("train").weighted()  # The source's rows that were not held out.
    are_vectors = source.rows.are_vectors
    max_target_rows = _SAMPLED_VECTORS if are_vectors else _SAMPLED_LARGE_INPUTS
    source = source.sample(_SOURCE_SAMPLE_FACTOR * max_target_rows)
    # This is the whole target but for its outliers, with any labels hidden.
    target = data.unlabelled_target().sample(max_target_rows)
    if len(source) < 2 or len(target) < 2 or source.labels is None:
        return None

    source_outputs = predictor.outputs_of(source, is_source=True)
    target_outputs = predictor.outputs_of(target)
    if target_outputs.embeddings.shape[1] > _MAX_EMBEDDING_WIDTH:
        source_vectors = source_outputs.features
        target_vectors = target_outputs.features
    else:
        source_vectors = source_outputs.embeddings
        target_vectors = target_outputs.embeddings
    if not (source_vectors.isfinite().all() and target_vectors.isfinite().all()):
        return None

    return EmbeddingSample(
        source=source_vectors,
        source_labels=source.labels[source.indices],
        target=target_vectors,
        target_logits=target_outputs.scores,
        target_rows=target.indices,
    )


def estimate_by_ensemble(
    sample: EmbeddingSample, data: DomainPair, steps: int, unadapted: Predictor | None
) -> Estimate | None:
    """Estimate a model's accuracy on the target by how far a new ensemble agrees with it.

    The ensemble is the default method's. It learns from the sample and any ``target_labels``, and
    only the other rows are judged.

    Args:
        sample: The embeddings of both domains, with the model's logits.
        data: The source and the target that the model was fitted on.
        steps: How long the model trained. The ensemble's networks train no longer.
        unadapted: The model to estimate the gain over. With None, it is the ensemble's learner that
            does not adapt.

    Returns:
        The estimate, or None if every sampled row has one of the ``target_labels``.
    """
    target_labels = data.matched_target_labels(role="target")
    if target_labels is None:
        labels = torch.full((len(sample.target_rows),), UNLABELLED)
    else:
        labels = target_labels.labels[sample.target_rows]
    is_unlabelled = labels < 0
    if not is_unlabelled.any():
        return None

    learners = default_panel(steps=min(steps, DEFAULT_STEPS))
    # This runs the ensemble. ``answers`` are true labels of target rows, with -1 for none.
    labelling = label(sample.source, sample.source_labels, sample.target, learners, answers=labels)

    # ``labelling.labels`` is the consensus, (m, classes).
    # The model's last classes may have no row in the sample, and then the ensemble lacks them.
    missing_classes = sample.target_logits.shape[1] - labelling.labels.shape[1]
    consensus = pad(labelling.labels, (0, missing_classes))
    predictions = sample.target_logits.argmax(1)
    unadapted_classes = labelling.unadapted_classes
    if unadapted is not None:
        rows = replace(data.split("target"), indices=sample.target_rows)
        unadapted_classes = unadapted.outputs_of(rows).scores.argmax(1)
    return estimate_accuracy(
        consensus[is_unlabelled], unadapted_classes[is_unlabelled], predictions[is_unlabelled]
    )


def find_novel_rows(predictor: Predictor, sample: EmbeddingSample, data: DomainPair) -> np.ndarray:
    """Return the indices in the target of the sampled rows that may be a new class.

    The result is empty unless they form a group, which the user has not labelled yet.
    """
    no_rows = sample.target_rows[:0]

    # The search takes each class to be a cluster, and is skipped if the fit found otherwise. The
    # "stack" is the part of the model that learnt the source alone, and ``min_blend_weight`` is its
    # weight under a large shift. That is 1 if adapting by clusters is never to be trusted.
    stack = predictor.network.calibration.stack
    are_classes_clusters = stack is None or stack.min_blend_weight < 1
    if not are_classes_clusters:
        return no_rows

    novel_rows = _find_distant_group(sample, predictor.schema)
    target_labels = data.matched_target_labels(role="target")
    if target_labels is None:
        return novel_rows

    labelled_count = np.isin(target_labels.rows, novel_rows).sum()
    if labelled_count >= _LABELS_TO_LEARN_GROUP:
        return no_rows
    return novel_rows


def _find_distant_group(sample: EmbeddingSample, schema: Schema) -> np.ndarray:
    """Return the target rows that lie far from every source class, if enough clearly do."""
    no_rows = sample.target_rows[:0]

    # Number the classes that occur in the sample from 0, without gaps.
    _, class_indices = sample.source_labels.unique(return_inverse=True)
    has_several_classes = class_indices.any()
    if min(len(sample.source), len(sample.target)) < MIN_TARGET_ROWS or not has_several_classes:
        return no_rows

    # A margin is a row's novelty less the threshold, so it is positive for a novel row.
    # The threshold is set so that about the given fraction of the known rows exceeds it.
    with seeded_float32(seed=0):
        # A ``Problem`` holds the source, its labels and the target, in the form that learners take.
        problem = Problem.scaled(sample.source, one_hot(class_indices).float(), sample.target)
        margins = score_novelty(problem, DEFAULT_FALSE_UNKNOWN_RATE).margins

    # A model may have gained classes beyond those of the source that it first learnt, as from the
    # ``target_labels``. A row that it gives such a class is explained already, and is not novel.
    predictions = sample.target_logits.argmax(1)
    has_added_class = torch.isin(predictions, torch.tensor(schema.non_source_outputs))
    margins[has_added_class] = 0

    is_clearly_novel = margins > _CLEAR_NOVELTY_MARGIN
    if is_clearly_novel.float().mean() <= _MIN_GROUP_FRACTION:
        return no_rows
    is_novel = margins > 0
    return sample.target_rows[is_novel.numpy()]
