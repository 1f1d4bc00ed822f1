"""The training objective and the CKB distance, measured on the rows of a validation.

A validation brings the held-out source and the target in separate batches, often class by class,
but a loss term needs a mixed batch of each domain. So a random sample of each domain's outputs is
kept, and is cut into batches of the training's size at the end. That size matters, because a kernel
distance is larger on smaller batches.

The target's rows get the network's own predictions as labels, as in training. Their own labels are
never given to this file. *Features* are the head's inputs, and *scores* are its logits or values.
"""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ckb_lightning import functional
from ckb_lightning.core.distributed import gather_objects, rank_and_world_size
from ckb_lightning.core.randomness import derive_seed, seeded_torch
from ckb_lightning.losses import DomainOutput, LossTerm
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.modules.tasks import training_task
from ckb_lightning.networks import Outputs

#: The losses are the mean over at most this many batches, which bounds their time and memory.
_MAX_BATCHES = 16
#: A term needs this many rows of each domain to see a spread.
_MIN_ROWS = 2
#: If the training's batch size is not known, a batch has at most this many rows of each domain.
_MAX_GUESSED_BATCH_SIZE = 128
#: A validation logs these names itself. A term that the user calls so is logged as term_NAME.
_TAKEN_NAMES = r"loss|supervised|distance|score|bnm|class_ami|info_max|(source|target)_.*"


class _Rows(NamedTuple):
    """Some rows of one domain, on the CPU. Each has a random priority, by which it is sampled."""

    priorities: Tensor
    features: Tensor
    scores: Tensor
    labels: Tensor


class ValidationLosses:
    """Samples a validation's outputs, and computes a model's losses on them.

    Args:
        model: The module whose objective is measured.
        batch_size: The rows of each domain in a training step. With None, it is taken from the
            first batch that is added.
    """

    def __init__(self, model: NetworkModule, batch_size: int | None) -> None:
        self.model = model
        self.batch_size = batch_size
        self._task = training_task(model.task)
        self._samples: dict[str, _Rows] = {}
        self._batch_counts: Counter[str] = Counter()

    def add_source(self, outputs: Outputs, labels: Tensor) -> None:
        """Add the predictor's outputs for a batch of the source, with the batch's labels."""
        labels = labels.to(outputs.scores.device)
        dense_labels = self._task.dense_labels(labels, self.model.network)
        self._add("source", outputs.features, self._training_scores(outputs), dense_labels)

    def add_target(self, outputs: Outputs) -> None:
        """Add the predictor's outputs for a batch of the target."""
        scores = self._training_scores(outputs)
        labels = self._task.pseudo_labels(scores, hard=self.model.hparams["hard_labels"])
        self._add("target", outputs.features, scores, labels)

    def compute(self) -> dict[str, float]:
        """Return the "loss", the unweighted value of each of its terms, and the "distance".

        Every term counts, even during the warm-up, so that "loss" means one thing for a whole run.
        Without source rows the result is empty, and without target rows it has only "supervised".
        Every rank must call this, and gets the same result.
        """
        samples_by_rank = gather_objects(self._samples)
        sources = self._batches([samples.get("source") for samples in samples_by_rank])
        targets = self._batches([samples.get("target") for samples in samples_by_rank])
        if not sources:
            return {}

        values: dict[str, list[float]] = defaultdict(list)
        # A term may draw random numbers, which must not change those that training draws.
        with seeded_torch(0, self.model.network.head.weight.device):
            for number in range(max(len(sources), len(targets))):
                source = sources[number % len(sources)]
                target = targets[number % len(targets)] if targets else None
                for name, value in self._losses_of_batch(source, target).items():
                    values[name].append(float(value))
        return {name: sum(by_batch) / len(by_batch) for name, by_batch in values.items()}

    def _training_scores(self, outputs: Outputs) -> Tensor:
        """Return a predictor's scores as in training: with no temperature, and standardised."""
        network = self.model.network
        scores = outputs.scores * network.calibration.temperature
        return network.labels(scores.to(network.head.weight.device))

    def _add(self, domain: str, features: Tensor, scores: Tensor, labels: Tensor) -> None:
        row_count = len(features)
        self.batch_size = self.batch_size or min(row_count, _MAX_GUESSED_BATCH_SIZE)
        priorities = self._draw_priorities(domain, row_count)
        labels = labels.to(features.dtype)
        rows = _Rows(priorities, features.cpu(), scores.to(features.dtype).cpu(), labels.cpu())
        self._samples[domain] = self._sample_of([self._samples.get(domain), rows])

    def _draw_priorities(self, domain: str, row_count: int) -> Tensor:
        """Return a random number for each row of a domain's next batch.

        They depend only on that batch's place among those of all ranks, which take turns. So every
        validation samples the same rows, and a curve moves only with the model.
        """
        rank, world_size = rank_and_world_size()
        batch_number = self._batch_counts[domain] * world_size + rank
        self._batch_counts[domain] += 1
        seed = derive_seed(batch_number, int(domain == "target"))
        return torch.rand(row_count, generator=torch.Generator().manual_seed(seed))

    def _sample_of(self, parts: list[_Rows | None]) -> _Rows:
        """Return the rows of all parts that have the highest priorities, in that random order."""
        present = [part for part in parts if part is not None]
        joined = _Rows(*(torch.cat(columns) for columns in zip(*present, strict=True)))
        order = joined.priorities.argsort(descending=True, stable=True)
        kept = order[: _MAX_BATCHES * (self.batch_size or _MIN_ROWS)]
        return _Rows(*(column[kept] for column in joined))

    def _batches(self, samples_by_rank: list[_Rows | None]) -> list[DomainOutput]:
        """Cut one domain's sample into full batches, or a single smaller one, on the device."""
        if all(sample is None for sample in samples_by_rank):
            return []
        sample = self._sample_of(samples_by_rank)
        device = self.model.network.head.weight.device
        rows = DomainOutput(*(column.to(device) for column in sample[1:]))

        row_count = len(sample.priorities)
        size = min(self.batch_size or row_count, row_count)
        starts = range(0, row_count - size + 1, size)
        return [rows.select_rows(torch.arange(start, start + size)) for start in starts]

    def _losses_of_batch(
        self, source: DomainOutput, target: DomainOutput | None
    ) -> dict[str, Tensor]:
        objective = self.model.objective
        class_weights = objective.context.class_weights
        supervised = self._task.weighted_loss(source.scores, source.labels, class_weights, None)
        if target is None or min(len(source.labels), len(target.labels)) < _MIN_ROWS:
            return {"supervised": supervised}

        losses = {"supervised": supervised, "distance": self._distance(source, target)}
        # The terms see the run as finished, until the next training step tells them otherwise.
        active_terms = objective.active_terms(step=None, total_steps=objective.context.steps)
        is_supervised_by_a_term = any(active.term.supervises for active in active_terms)
        loss = torch.zeros_like(supervised) if is_supervised_by_a_term else supervised

        if objective.labeller is not None:  # It is a term that assigns the pseudo-labels itself.
            target = objective.label_target(source, target, stored_labels=None)
        for name, weight, term in active_terms:
            value = _value_of(term, source, objective.usable_rows(term, target))
            logged_name = f"term_{name}" if re.fullmatch(_TAKEN_NAMES, name) else name
            losses[logged_name] = value
            loss = loss + weight * value
        return losses | {"loss": loss}

    def _distance(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        """Return CKB² with the model's ε and kernels, whatever its method is."""
        context = self.model.objective.context
        return functional.conditional_kernel_bures(
            source.features,
            target.features,
            source.labels,
            target.labels,
            epsilon=context.epsilon,
            feature_kernel=context.feature_kernel,
            label_kernel=context.label_kernel,
        )


def _value_of(term: LossTerm, source: DomainOutput, target: DomainOutput) -> Tensor:
    """Return a term's value with gradients turned on, as a gradient penalty needs them."""
    with torch.inference_mode(False), torch.enable_grad():
        return term(_with_gradients(source), _with_gradients(target)).detach()


def _with_gradients(rows: DomainOutput) -> DomainOutput:
    # Tensors from inference mode cannot enter a graph, but their copies can.
    copies = {name: column.clone() for name, column in vars(rows).items() if column is not None}
    copies["features"].requires_grad_()
    copies["scores"].requires_grad_()
    return DomainOutput(**copies)
