"""The recommended method within a Lightning run.

After a warm-up, both domains are embedded in one pass and the estimator is fitted to them. It then
gives every target batch its pseudo-labels.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from sklearn.base import clone
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, pad

from ckb_lightning.data.loaders import TrainLoader
from ckb_lightning.distributed import from_first
from ckb_lightning.errors import InputError
from ckb_lightning.estimators import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.labelling import Estimate
from ckb_lightning.labelling.blending import heed
from ckb_lightning.labelling.ensemble import sample_sizes
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.stacking import MOST_CELLS
from ckb_lightning.losses.pseudo_labels import EMPHASIS
from ckb_lightning.modules.batches import Part, unpack
from ckb_lightning.modules.sampling import training_sample
from ckb_lightning.modules.teacher import Embedded, Teacher
from ckb_lightning.networks.heads import find_head
from ckb_lightning.networks.network import evaluating
from ckb_lightning.networks.norms import has_statistics
from ckb_lightning.randomness import seeded
from ckb_lightning.tensors import are_images

#: The embeddings and the scores of a part, and whether it is the source's.
Embed = Callable[[Part, bool], tuple[Tensor, Tensor]]


class SelfTraining(Callback):
    """The recommended method, as an add-on to your own LightningModule.

    Train on batches ``{"source": (inputs, labels), "target": inputs}``, and add
    ``loss(batch["target"])`` to your own loss. Your layers, metrics and optimiser stay as they are.
    Once adapting has begun, batch norm keeps the target's running statistics (AdaBN).

    Args:
        estimator: By default ``AdaptiveClassifier()``. For values, pass ``AdaptiveRegressor()``.
        start: When adapting begins: a share of the run if below 1, otherwise a step.
        weight: A factor on the loss.
        embed: Makes a vector of each input for the estimator, as a frozen backbone would. By
            default vectors are taken as they are, and other inputs as your last ``nn.Linear`` gets
            them. The estimator is then fitted again as your module learns.
        forward: Gives the logits or values of some inputs. By default it is your module's own.
    """

    def __init__(
        self,
        estimator: AdaptiveClassifier | AdaptiveRegressor | None = None,
        start: float = 0.2,
        weight: float = 1.0,
        embed: Callable[[Any], Tensor] | None = None,
        forward: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self.estimator = AdaptiveClassifier(random_state=0) if estimator is None else estimator
        self.start, self.weight, self.embed, self.forward = start, weight, embed, forward
        self._teacher: Teacher | None = None
        self._module: Any = None
        self._fixed, self._used = True, False
        self._momenta: dict[Any, float | None] = {}

    @property
    def estimate(self) -> Estimate | None:
        """Of the pseudo-labels' accuracy on the target, once adapting has begun."""
        return self._teacher and self._teacher.estimate  # type: ignore[return-value]

    def loss(self, target: Any) -> Tensor:
        """The loss of a target batch against its pseudo-labels. It is 0 until adapting begins."""
        if self._module is None:
            raise InputError("Pass this SelfTraining to the Trainer too, as callbacks=[...].")
        self._used, teacher = True, self._teacher
        if teacher is None or not teacher.can_label:
            return torch.zeros((), device=self._module.device)
        part = unpack(target)
        embeddings, own = self._embedded(part, False) if not self._fixed else (None, None)
        labels = teacher.labels(self._vectors(part.inputs) if self._fixed else embeddings, own)  # type: ignore[arg-type]
        self._track_statistics(True)
        with evaluating(self._module) if part.rows == 1 else nullcontext():
            scores = self._scores(part.inputs)
        self._track_statistics(False)
        loss = (cross_entropy if teacher.classes else mse_loss)(scores, labels.to(scores))
        return self.weight * (EMPHASIS if self._fixed else 1) * loss

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._module = module

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.global_step:
            self._teacher = None

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:  # type: ignore[override]
        steps = trainer.estimated_stepping_batches
        steps = steps if 0 < steps < float("inf") else 3000
        step, teacher = trainer.global_step, self._teacher
        if step < self.start * (steps if self.start < 1 else 1):
            return
        if teacher is None or teacher.is_stale(step / steps, self._fixed):
            source, target = _embed_domains(trainer, self._embedded, sample_sizes(1), 0)
            if source is None:
                raise InputError("The batches have no 'source'. With none, use from_classifier.")
            classes = isinstance(self.estimator, AdaptiveClassifier)
            source, target = (_with_labels(x, classes) for x in (source, target))
            if classes and source.labels.max() >= source.scores.shape[1]:  # type: ignore[union-attr]
                raise InputError(
                    "The labels name more classes than the module has outputs. For values, use "
                    "SelfTraining(AdaptiveRegressor())."
                )
            estimator = clone(self.estimator).set_params(blend=self.estimator.blend and self._fixed)
            fitted = Teacher.fit(estimator, source, target, step / steps)
            self._teacher = _agreed(fitted, teacher)
        if self._teacher and self._teacher.adapts:
            self._momenta = {x: x.momentum for x in module.modules() if has_statistics(x)}
            self._track_statistics(False)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._track_statistics(True)
        self._momenta = {}

    on_exception = on_train_batch_end  # type: ignore[assignment]

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._used:
            raise InputError(
                "Nothing adapted: add SelfTraining.loss(batch['target']) to your loss."
            )
        if self._teacher is None and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise InputError("The run ended before adapting began. Lower SelfTraining's start.")

    def state_dict(self) -> dict[str, Any]:
        return {"teacher": self._teacher and self._teacher.state(), "fixed": self._fixed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._teacher = state_dict["teacher"] and Teacher.from_state(state_dict["teacher"])
        self._fixed, self._used = state_dict["fixed"], True

    def _track_statistics(self, tracking: bool) -> None:
        for layer, momentum in self._momenta.items():
            layer.momentum = momentum if tracking else 0.0

    def _vectors(self, inputs: Any) -> Tensor | None:
        """Embeddings that training does not change, if there are any."""
        if self.embed is not None:
            return self.embed(inputs).flatten(1)
        plain = isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.is_floating_point()
        return inputs if plain else None

    def _scores(self, inputs: Any) -> Tensor:
        scores = (self.forward or self._module)(inputs)
        if not isinstance(scores, Tensor):
            raise InputError("The module's output is no tensor. Give SelfTraining a forward=.")
        scores = scores.reshape(len(scores), -1).float()
        single_logit = scores.shape[1] == 1 and isinstance(self.estimator, AdaptiveClassifier)
        return pad(scores, (1, 0)) if single_logit else scores

    @torch.no_grad()
    def _embedded(self, part: Part, source: bool) -> tuple[Tensor, Tensor]:
        with evaluating(self._module), _own_statistics(self._module, part.rows > 1):
            seen = [self._vectors(part.inputs)]
            self._fixed = seen[0] is not None
            if self._fixed:
                return seen[0], self._scores(part.inputs)  # type: ignore[return-value]
            head = find_head(self._module, None)[1]
            with head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
                scores = self._scores(part.inputs)
        if seen[-1] is None:
            raise InputError(
                "The module's last nn.Linear is not used. Give SelfTraining an embed=."
            )
        return seen[-1].flatten(1), scores


class ModelSelfTraining(Callback):
    """The same for a ``CKBClassifier`` or ``CKBRegressor`` that has a ``NeighbourTerm``."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.global_step:
            self.model.teacher = None
        self.model.network.temperature = 1.0
        with seeded(self.model.seed % 2**32):
            self.model.adopt_batch(*next(training_sample(trainer, 2, 2)))
            self._probe = _probe(trainer)
        if self.model.teacher is not None:
            self.model.teacher.probe = self._probe

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:  # type: ignore[override]
        model, step, steps = self.model, trainer.global_step, self.model.run_length()
        objective, teacher = model.objective, model.teacher
        if step < objective.start(objective.self_training, steps):
            return
        if teacher is None or teacher.is_stale(step / steps, objective.context.fixed_embeddings):
            model.teacher = _agreed(self._fit(trainer, step / steps, steps), teacher)
            model.network.stack, model.teacher.stack = model.teacher.stack, None
            model.teacher.probe = self._probe

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self.model.adapts:
            self.model.network.sources.copy_to_target(self.model.network)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.model.network.temperature = from_first(self.model.fitted_temperature())
        if self.model.teacher is not None:
            self.model.teacher.probe = []

    def _fit(self, trainer: Trainer, progress: float, steps: int) -> Teacher:
        model, context, seed = self.model, self.model.objective.context, self.model.seed % 2**32

        @torch.no_grad()
        def embed(part: Part, source: bool) -> tuple[Tensor, Tensor]:
            if (
                source
                and model.network.backbone.description["name"] == "none"
                and not model.overrides_forward
            ):
                return (found := model.network.embed(part.inputs)), found[:, :0]  # It may be huge.
            return model.infer(part, source)[::2]

        sizes, loader = sample_sizes(context.outputs), trainer.train_dataloader
        if context.fixed_embeddings and isinstance(loader, TrainLoader) and loader.has_vectors:
            sizes = max(sizes[0], MOST_CELLS // loader.splits[0].rows.shape[0]), sizes[1]
        source, target = _embed_domains(trainer, embed, sizes, seed)
        if source is None:
            teacher = Teacher.fit_without_source(
                target := _with_labels(target, True), progress, seed, model.schema.counts
            )
            teacher.stack = _carried_over(model.network.stack, target, teacher.adapts)
            return teacher
        context.voters = {n: pair for n, pair in model.objective.members().items() if pair[0]}
        steps = min(steps, 400 if context.fixed_embeddings else 150)
        learners = model.objective.self_training.panel(steps)
        common = {"blend": context.fixed_embeddings, "steps": steps, "random_state": seed}
        estimator: Any = AdaptiveRegressor(learners, **common)
        if context.classification:
            opens = {"open_set": context.unknown is not None, "unknown_label": context.unknown}
            rate = model.hparams["false_unknown_rate"]
            estimator = AdaptiveClassifier(learners, **common, **opens, false_unknown_rate=rate)
        scale = copy.deepcopy(model.network.labels).cpu().float()
        source, target = (_with_labels(x, context.classification, scale) for x in (source, target))
        teacher = Teacher.fit(estimator, source, target, progress)
        if model.hparams["unfreeze"] and not context.fixed_embeddings:
            backbone = model.network.backbone
            learnt = [(name, x) for name, x in backbone.named_parameters() if x.requires_grad]
            teacher.anchor = {
                n: x.detach().clone() for n, x in [*learnt, *backbone.named_buffers()]
            }
        if teacher.stack and context.class_weights is not None:
            teacher.stack.offset += context.class_weights.cpu().log()
        return teacher


def _carried_over(stack: Stack | None, target: Embedded, adapts: bool) -> Stack | None:
    """With no source, a trained model's stack keeps the share that it would have under a shift."""
    if stack is None or not adapts:
        return stack
    stack = replace(stack, share=stack.least_share)
    if target.labels is not None and (known := target.labels >= 0).any():
        heed(stack, target.embeddings[known], torch.eye(len(stack.offset))[target.labels[known]])
    return stack if stack.share else None


@contextmanager
def _own_statistics(module: nn.Module, active: bool) -> Iterator[None]:
    """Batch norm goes by the batch, as it does in training, and keeps nothing of it."""
    layers: list[Any] = [
        x for x in module.modules() if active and has_statistics(x) and x.track_running_stats
    ]
    for layer in layers:
        layer.training, layer.track_running_stats = True, False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True


def _embed_domains(
    trainer: Trainer, embed: Embed, sizes: tuple[int, int], seed: int
) -> tuple[Embedded | None, Embedded]:
    """A sample of each domain, without the rows whose embeddings are not finite."""
    found: tuple[list[Any], list[Any]] = [], []
    with seeded(seed):
        for parts in training_sample(trainer, *sizes):
            for domain, part in enumerate(parts):
                if part is not None:
                    embeddings, scores = (x.float() for x in embed(part, domain == 0))
                    rows = embeddings.isfinite().all(1).cpu()
                    columns = embeddings, part.labels, part.origins, scores
                    found[domain].append([None if x is None else x.cpu()[rows] for x in columns])
    source, target = (
        [None if column[0] is None else torch.cat(column) for column in zip(*batches, strict=True)]
        for batches in found
    )
    return Embedded(*source) if source else None, Embedded(*target)  # type: ignore[arg-type]


def _with_labels(
    domain: Embedded, classes: bool, scale: Callable[[Tensor], Tensor] = lambda x: x
) -> Embedded:
    """With class indices, or with values (n, k) on the scale of the scores."""
    if domain.labels is None:
        return domain
    labels = domain.labels.reshape(len(domain.labels), -1)
    if not classes:
        return domain._replace(labels=scale(labels.float()))
    if labels.shape[1] == 1 and labels.is_floating_point() and (labels % 1).any():
        raise InputError("The labels are no class indices. For values, use AdaptiveRegressor().")
    return domain._replace(labels=labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0].long())


def _agreed(teacher: Teacher, earlier: Teacher | None) -> Teacher:
    """The first rank's. A backbone grows sure of its mistakes too, so the first estimate stays."""
    if earlier is not None and earlier.estimate and teacher.estimate:
        high = max(earlier.estimate.high, teacher.estimate.high)
        teacher.estimate = replace(earlier.estimate, high=high)
    return Teacher.from_state(from_first(teacher.state()))


def _probe(trainer: Trainer) -> list[Part]:
    """Up to 2,048 vectors of the target, or 256 images, without the rows that have a label."""
    parts, rows = [], 0
    for _, target in training_sample(trainer, 1, 2048):
        if target is not None:
            parts.append(target.unlabelled())
            rows += parts[-1].rows
            if rows >= (256 if are_images(target.inputs) else 2048):
                break
    return [part for part in parts if part.rows]
