"""How ``SelfTraining`` sees a module of ours, and what it changes in that module's step."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor
from torch.func import functional_call

from ckb_lightning.core.distributed import from_first
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.run_length import step_of
from ckb_lightning.core.tensors import are_images
from ckb_lightning.data.batches import Part
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.labelling.adaptation import STEPS, Recipe
from ckb_lightning.labelling.diagnosis import inverse_temperature
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.losses import Context, DomainOutput
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.modules.guidance import Guidance
from ckb_lightning.networks.network import evaluating
from ckb_lightning.networks.norms import on_source_scale
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.self_training.teacher import Teacher
from ckb_lightning.self_training.trainee import Trainee
from ckb_lightning.self_training.training_sample import training_sample

#: A teacher that will be fitted again trains each of its networks for only so many steps.
_PASSING_TEACHER_STEPS = 150
#: So many vectors of the target, or so many images, set the temperature.
_PROBE_VECTORS, _PROBE_IMAGES = 2048, 256


class ModuleTrainee(Trainee, Guidance):
    """Joins a ``CKBClassifier`` or ``CKBRegressor`` to the callback that self-trains it."""

    def __init__(self, model: NetworkModule, callback: SelfTraining) -> None:
        self.model, self.callback = model, callback
        self.is_classification = model.task.is_classification
        self._probe: list[Part] = []

    # The module as the callback sees it

    @property
    def outputs(self) -> int:
        return self.model.network.head.out_features

    @property
    def has_fixed_embeddings(self) -> bool:
        return self._context.fixed_embeddings

    @property
    def learns_from_scratch(self) -> bool:
        return not self._context.fine_tunes

    def embed(self, part: Part, is_source: bool) -> tuple[Tensor, Tensor]:
        outputs = self.model.predictor.outputs(part, is_source)
        return outputs.embeddings, outputs.scores

    def target_scores(self, part: Part) -> Tensor:
        return self.model.network.stages(part.inputs).scores

    def pseudo_labels(self, teacher: Teacher, part: Part) -> Tensor:
        embeddings, scores = self.embed(part, is_source=False)  # With no augmentation.
        if teacher.anchor:
            embeddings = self._anchored_embeddings(teacher, part.inputs)
        own_logits = None if self.has_fixed_embeddings else scores
        return teacher.labels(embeddings, own_logits, self._context.class_weights)

    def first_step(self, start: float | None, steps: int) -> int:
        if self._context.sourceless:
            return 0
        return step_of(self.model.hparams["warmup"] if start is None else start, steps)

    def recipe(self, steps: int) -> Recipe:
        most_steps = STEPS if self.has_fixed_embeddings else _PASSING_TEACHER_STEPS
        return Recipe(
            steps=min(steps, most_steps),
            seed=self.model.seed % 2**32,
            unknown=self._context.unknown,
            false_unknown_rate=self.model.hparams["false_unknown_rate"],
        )

    def loss_context(self, outputs: int) -> Context:
        return self._context

    def standardised(self, values: Tensor) -> Tensor:
        return copy.deepcopy(self.model.network.labels).cpu().float()(values)

    def trained_model(self) -> tuple[list[int], Stack | None]:
        stack = self.model.network.calibration.stack if self.has_fixed_embeddings else None
        return self.model.predictor.schema.counts, stack

    def anchor(self) -> dict[str, Tensor]:
        """A teacher that followed the changing features of a fine-tuning could collapse."""
        if self.has_fixed_embeddings or not self.model.hparams["unfreeze"]:
            return {}
        backbone = self.model.network.backbone
        learning = {name: x for name, x in backbone.named_parameters() if x.requires_grad}
        tensors = learning | dict(backbone.named_buffers())
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def begin_run(self, trainer: Trainer) -> None:
        with seeded(self.model.seed % 2**32):
            self.model.adopt_batch(*next(training_sample(trainer, 2, 2)))
            self._probe = _unlabelled_target_sample(trainer)

    def end_step(self, teacher: Teacher | None) -> None:
        if teacher is None:
            return
        if teacher.adapts:
            self.model.predictor.estimates = self._estimates(teacher)
        else:
            self.model.network.sources.copy_to_target(self.model.network)

    def end_run(self, teacher: Teacher | None) -> None:
        if (temperature := from_first(self._fitted_temperature())) is not None:
            self.model.network.calibration.temperature = temperature
        if teacher is not None and self._context.sourceless:
            # Only the stack that the model came with still knows what the source taught it.
            self.model.network.calibration.stack = teacher.stack
        self._probe = []

    # The callback as the module sees it

    @property
    def uses_target(self) -> bool:
        return True

    @property
    def stops_adapting(self) -> bool:
        return self.callback.teacher is not None and not self.callback.teacher.adapts

    def starts(self, steps: int) -> dict[str, int]:
        return {"self_training": self.first_step(self.callback.start, steps)}

    def terms(self, target: DomainOutput) -> list[tuple[str, float, Tensor]]:
        if self._teacher is None:
            return []
        loss = self.callback.unweighted_loss(target.scores, target.labels)
        return [("self_training", self.callback.weight, loss)]

    def target_labels(self, target: Part) -> Tensor | None:
        if self._teacher is None:
            return None
        return self.pseudo_labels(self._teacher, target)

    def statistics_weights(self, source_labels: Tensor) -> Tensor | None:
        if self._teacher is None or not self.is_classification:
            return None
        return self._teacher.class_share_weights(source_labels)

    def label_weights(self, source_ids: Tensor | None) -> Tensor | None:
        if self._teacher is None or source_ids is None:
            return None
        return self._teacher.source_row_weights(source_ids)

    def source_scores(self, scores: Tensor) -> Tensor:
        return on_source_scale(scores, self._label_moments(self._teacher))

    def temperature(self, weights: Mapping[str, Any]) -> float | None:
        """The ``weights`` differ from the module's own if a callback averages them."""
        if not self._is_calibrated():
            return None
        own = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(weights)
        try:
            return self._fitted_temperature()
        finally:
            self.model.load_state_dict(own)

    @property
    def _context(self) -> Context:
        return self.model.objective.context

    @property
    def _teacher(self) -> Teacher | None:
        """The teacher, once there is one that gives labels."""
        teacher = self.callback.teacher
        return teacher if teacher is not None and teacher.can_label else None

    @torch.no_grad()
    def _anchored_embeddings(self, teacher: Teacher, inputs: Tensor) -> Tensor:
        network = self.model.network
        teacher.anchor = {name: x.to(inputs.device) for name, x in teacher.anchor.items()}
        with evaluating(network.backbone):
            output = functional_call(network.backbone, teacher.anchor, (network.inputs(inputs),))
        return network.vectors(output)

    def _label_moments(self, teacher: Teacher | None) -> list[list[list[float]]]:
        if teacher is None or self.is_classification:
            return []
        return [teacher.source_moments, teacher.target_moments]

    def _estimates(self, teacher: Teacher) -> FitEstimates:
        label_std = self.model.predictor.schema.label_std or 1
        return FitEstimates(
            estimate=teacher.estimate,
            has_temperature=self._is_calibrated(),
            class_weights=self.model.class_weights,
            deviation=np.multiply(teacher.deviation, label_std).tolist()
            if teacher.deviation
            else [],
            adaptation=1.0,
            source_weights=teacher.source_weights,
            label_moments=self._label_moments(teacher),
        )

    def _is_calibrated(self) -> bool:
        is_weighted = self._context.class_weights is not None
        return bool(self.callback.estimate and self._probe) and not is_weighted

    def _fitted_temperature(self) -> float | None:
        """Return the temperature at which the mean confidence is the estimated accuracy."""
        if (estimate := self.callback.estimate) is None or not self._is_calibrated():
            return None
        with self.model.network.uncalibrated():
            logits = [self.model.predictor.outputs(part).scores for part in self._probe]
        return 1 / inverse_temperature(torch.cat(logits), estimate.accuracy)


def _unlabelled_target_sample(trainer: Trainer) -> list[Part]:
    parts, rows = [], 0
    for _, target in training_sample(trainer, 1, _PROBE_VECTORS):
        if target is None:
            continue
        parts.append(target.unlabelled())
        rows += parts[-1].rows
        if rows >= (_PROBE_IMAGES if are_images(target.inputs) else _PROBE_VECTORS):
            break
    return [part for part in parts if part.rows]
