"""The entry point of the ensemble, which gives a target soft pseudo-labels.

The *ensemble* is a group of simple *learners*, each of which gives the target pseudo-labels. Those
are their *votes*, and the weighted mean of the votes is the *consensus*. Around that, this file
sets aside the *novel* rows, which fit no class of the source. It also corrects the consensus by any
*target labels*: the few true labels of the target that the user gave.

The learners get the data as a ``Problem``. ``Problem.scaled`` makes one in float32 on the CPU, with
both domains divided by the source's typical deviation.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ckb_lightning.core.defaults import DEFAULT_FALSE_UNKNOWN_RATE
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded_float32
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, Task, task_of
from ckb_lightning.labelling.classical_learners import source_squared_error
from ckb_lightning.labelling.novelty import Novelty, score_novelty
from ckb_lightning.labelling.panel import default_panel
from ckb_lightning.labelling.problem import Learner, Problem
from ckb_lightning.labelling.several_sources import vote_by_source
from ckb_lightning.labelling.target_labels import apply_target_labels
from ckb_lightning.labelling.votes import Labelling, take_votes

#: A fit gives the ensemble up to this many rows of the target, and twice as many of the source.
#: Time and memory grow with the square of the rows.
SAMPLE_ROWS = 4096
#: With very many classes the samples grow, so that each class has about this many target rows, up
#: to twice ``SAMPLE_ROWS`` in all.
_TARGET_ROWS_PER_CLASS = 8
#: With very many classes, the source's sample grows to about this many rows for each.
_SOURCE_ROWS_PER_CLASS = 16


class SampleSizes(NamedTuple):
    """The most rows of each domain that a fit gives to the ensemble."""

    source: int
    target: int


def sample_sizes(n_outputs: int) -> SampleSizes:
    """Return the sizes of the ensemble's samples, given the number of classes or values."""
    source = max(2 * SAMPLE_ROWS, _SOURCE_ROWS_PER_CLASS * n_outputs)
    target = max(SAMPLE_ROWS, _TARGET_ROWS_PER_CLASS * n_outputs)
    return SampleSizes(source, min(target, 2 * SAMPLE_ROWS))


def label(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    panel: Mapping[str, Learner] | None = None,
    seed: int = 0,
    answers: Tensor | None = None,
    origins: Tensor | None = None,
    unknown: int | None = None,
    false_unknown_rate: float = DEFAULT_FALSE_UNKNOWN_RATE,
) -> Labelling:
    """Give a target's vectors soft pseudo-labels, by an ensemble of learners.

    Args:
        source: The source's vectors, (n, width).
        labels: The source's integer class indices (n,), or its float values (n,) or (n, k).
        target: The target's vectors, (m, width). The limit is 16,384 rows.
        panel: The ensemble's learners, by name. By default they are those of ``default_panel``.
        seed: The seed of the learners' random choices.
        answers: The target labels: true labels of some target rows, in the form of ``labels``. The
            rest are -1 or NaN. They may name classes that the source lacks.
        origins: With several sources, the source of each row of ``source``, numbered from 0. Each
            source then also labels the target alone, and an unreliable one is left out.
        unknown: The index of a further class, for the rows that fit none of the source's.
        false_unknown_rate: About what fraction of the rows that do fit one may count as novel.

    Returns:
        The consensus, with each learner's vote and weight.

    Raises:
        InputError: If the shapes do not agree, a domain is too small or too large, or a value is
            not finite.

    Example:
        >>> labels = torch.arange(60) % 3
        >>> source = 5 * torch.eye(3)[labels] + torch.randn(60, 3)
        >>> labelling = label(source, labels, source + 1, default_panel(steps=10))
        >>> labelling.labels.shape
        torch.Size([60, 3])
    """
    _check_inputs(source, labels, target)
    task = task_of(labels)  # Integers mean classification, and floats regression.
    labels = labels.cpu()
    if panel is None:
        panel = default_panel(classes=task.is_classification)
    if answers is not None:
        answers = answers.cpu()
    if origins is not None:
        origins = origins.cpu()

    ensemble = _Ensemble(panel, origins, seed)
    with seeded_float32(seed):  # It also turns off autocast and inference mode.
        if task.is_classification:
            return _label_classes(
                source, labels, target, answers, ensemble, unknown, false_unknown_rate
            )
        return _label_values(source, labels, target, answers, ensemble)


def _check_inputs(source: Tensor, labels: Tensor, target: Tensor) -> None:
    inputs = (source, labels, target)
    have_one_width = source.ndim == 2 and source.shape[1:] == target.shape[1:]
    if not have_one_width or len(labels) != len(source):
        shapes = [tuple(tensor.shape) for tensor in inputs]
        raise InputError(f"Expected (n, width), n labels and (m, width), got {shapes}.")

    # A fit passes up to twice its largest sample: labelled rows, and as many unlabelled ones.
    max_target_rows = 4 * SAMPLE_ROWS
    if min(len(source), len(target)) < 2 or len(target) > max_target_rows:
        raise InputError(
            f"Each domain needs 2 rows or more, and the target at most {max_target_rows:,}. For a "
            "larger one, use AdaptiveClassifier or AdaptiveRegressor."
        )

    if not all(tensor.isfinite().all() for tensor in inputs):
        raise InputError("The inputs hold NaN or infinite values. Replace them.")


class _Ensemble(NamedTuple):
    """The learners, their seed, and the source that each source row comes from.

    ``source_ids`` is None or all 0 if there is only one source.
    """

    panel: Mapping[str, Learner]
    source_ids: Tensor | None
    seed: int

    def vote(self, problem: Problem, task: Task) -> Labelling:
        """Run the learners, and weigh their votes. Several sources also each vote alone."""
        if self.source_ids is not None and self.source_ids.any():
            return vote_by_source(problem, self.source_ids, self.panel, task, self.seed)
        return take_votes(problem, self.panel, task, self.seed)


def _label_classes(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    target_labels: Tensor | None,
    ensemble: _Ensemble,
    unknown: int | None,
    false_unknown_rate: float,
) -> Labelling:
    """Do the work of ``label`` for classes. The learners see one-hot labels."""
    if target_labels is None:
        target_labels = CLASSIFICATION.no_labels(len(target), outputs=1)  # Every row gets -1.
    # There is a column for every class up to the highest that any argument names.
    n_classes = max(int(labels.max()), int(target_labels.max()), unknown or 0) + 1
    target_labels = CLASSIFICATION.dense_labels(target_labels, n_classes)  # One-hot, or NaN for -1.
    problem = Problem.scaled(source, torch.eye(n_classes)[labels], target)

    novel_rows = _find_novel_rows(problem, target_labels, unknown, false_unknown_rate)
    if novel_rows is None:
        labelling = ensemble.vote(problem, CLASSIFICATION)
    else:
        # Novel rows would pull the source's classes towards them, so the learners do not see them.
        known_rows = problem.target[~novel_rows.novelty.is_novel]
        known_problem = Problem(problem.source, problem.labels, known_rows)
        labelling = ensemble.vote(known_problem, CLASSIFICATION)
        labelling.labels = novel_rows.complete(labelling.labels)
        for name, vote in labelling.votes.items():
            labelling.votes[name] = novel_rows.complete(vote)

    _correct(labelling, problem, target_labels, CLASSIFICATION)
    return labelling


class _NovelRows(NamedTuple):
    """The target rows that fit no class of the source, and the classes that they get instead.

    Attributes:
        novelty: How poorly each target row fits.
        new_class_shares: How a novel row's probability is divided among the classes, (k,).
    """

    novelty: Novelty
    new_class_shares: Tensor

    def complete(self, known_probabilities: Tensor) -> Tensor:
        """Extend the probabilities of the rows that are not novel to the whole target."""
        is_known = ~self.novelty.is_novel  # A known row is one that fits a class of the source.
        # The novel rows keep the probabilities that the search for them gave. Then every row gets
        # some probability of the new classes. Only in a row that fits poorly does that exceed the
        # probability of its likeliest source class.
        probabilities = self.novelty.probabilities.index_put((is_known,), known_probabilities)
        return self.novelty.add_new_classes(probabilities, self.new_class_shares)


def _find_novel_rows(
    problem: Problem, target_labels: Tensor, unknown: int | None, false_unknown_rate: float
) -> _NovelRows | None:
    """Look for novel rows. Return None if they could get no class, or the source has only one.

    They get the class ``unknown``, or else any class that the source lacks and that some novel row
    is labelled with. The ``target_labels`` are one-hot, with NaN for unlabelled rows.
    """
    is_source_class = problem.labels.any(0)
    target_labels = target_labels.nan_to_num()  # An unlabelled row becomes all zeros.
    new_labels = target_labels * ~is_source_class
    has_class_to_give = unknown is not None or new_labels.any()
    if not has_class_to_give or is_source_class.sum() < 2:
        return None

    # A row's margin is positive if it is novel. The probabilities are of the source's classes.
    margins, probabilities = score_novelty(problem.without_empty_classes(), false_unknown_rate)
    # A row whose target label is a class of the source is never novel.
    is_labelled_as_known = (target_labels - new_labels).any(1)
    identity = torch.eye(len(is_source_class))
    novelty = Novelty(
        margins=margins.masked_fill(is_labelled_as_known, -torch.inf),
        probabilities=probabilities @ identity[is_source_class],  # The other classes get 0.
    )

    if unknown is not None:
        return _NovelRows(novelty, identity[unknown])

    # The new classes that some novel row is labelled with get equal shares.
    is_named = new_labels[novelty.is_novel].sum(0).sign()  # It is 1 or 0 for each class.
    if not is_named.any():
        return None
    return _NovelRows(novelty, is_named / is_named.sum())


def _label_values(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    target_labels: Tensor | None,
    ensemble: _Ensemble,
) -> Labelling:
    """Do the work of ``label`` for values. The learners see them standardised."""
    labels = labels.float().reshape(len(labels), -1)
    mean, deviation = REGRESSION.label_scale(labels)
    problem = Problem.scaled(source, (labels - mean) / deviation, target)

    labelling = ensemble.vote(problem, REGRESSION)
    labelling.labels = labelling.labels * deviation + mean
    for name, vote in labelling.votes.items():
        labelling.votes[name] = vote * deviation + mean
    if target_labels is not None:
        _correct(labelling, problem, target_labels, REGRESSION)

    # The expected error has two parts: a ridge regression's leave-one-out error on the source, and
    # the learners' disagreement.
    # Of several sources, only those with a weight in the consensus (their ``usage``) count.
    if ensemble.source_ids is not None and labelling.usage:
        is_used = torch.tensor(labelling.usage)[ensemble.source_ids] > 0
        problem = problem.with_source_rows(is_used)
    source_variance = source_squared_error(problem) * deviation**2
    labelling.deviation = (source_variance + _variance_of_votes(labelling)).sqrt()
    return labelling


def _variance_of_votes(labelling: Labelling) -> Tensor:
    """Return the votes' weighted squared distance from the consensus, as a mean over the rows."""
    total = torch.zeros_like(labelling.labels)
    for name, vote in labelling.votes.items():
        total += labelling.weights[name] * (vote - labelling.labels).square()
    return total.mean(0)


def _correct(labelling: Labelling, problem: Problem, target_labels: Tensor, task: Task) -> None:
    """Correct a labelling in place by the target labels, which are NaN in the other rows.

    The learners are weighed anew, and the errors that remain are corrected in similar rows too.
    """
    if not target_labels.isfinite().any():
        return
    target_labels = target_labels.float().reshape(labelling.labels.shape)
    # This is how far the data bore out the learners that adapt. The lower it is, the more the
    # target labels count in the new weights.
    trust = labelling.evidence.trust()
    correction = apply_target_labels(
        problem, labelling.votes, labelling.weights, target_labels, task, trust
    )
    labelling.labels = correction.consensus
    labelling.weights = correction.weights
    labelling.leave_one_out_predictions = correction.leave_one_out_predictions
