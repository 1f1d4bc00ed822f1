"""What ``SelfTraining`` needs of the module that it trains, and how it gets that of any module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.functional import pad

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.run_length import step_of
from ckb_lightning.core.tensors import Inputs
from ckb_lightning.data.batches import Part
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.losses import Context
from ckb_lightning.networks.heads import find_head
from ckb_lightning.networks.network import evaluating
from ckb_lightning.networks.norms import has_statistics
from ckb_lightning.self_training.teacher import Teacher


class Trainee:
    """A module as self-training sees it. The defaults suit one that says nothing of itself.

    Attributes:
        is_classification: Whether its scores are logits, and not values.
    """

    is_classification: bool

    @property
    def outputs(self) -> int:
        """How many classes or values it has at least. That sets the size of the samples."""
        return 1

    @property
    def has_fixed_embeddings(self) -> bool:
        """Whether training leaves the vectors that the teacher sees as they are."""
        raise NotImplementedError

    @property
    def learns_from_scratch(self) -> bool:
        """Whether those vectors start out poor, and the first teacher with them."""
        return False

    def embed(self, part: Part, is_source: bool) -> tuple[Tensor, Tensor]:
        """Return a batch's embeddings and scores, in evaluation mode and with no gradient."""
        raise NotImplementedError

    def target_scores(self, part: Part) -> Tensor:
        """Return the scores of a batch of the target, as in training."""
        raise NotImplementedError

    def pseudo_labels(self, teacher: Teacher, part: Part) -> Tensor:
        """Return the teacher's labels for a batch of the target."""
        raise NotImplementedError

    def first_step(self, start: float | None, steps: int) -> int:
        """Return when adapting begins in a run of so many steps. ``start`` may ask for a time."""
        raise NotImplementedError

    def recipe(self, steps: int) -> Recipe:
        """Return the method's settings for a run of so many steps, unless the user gives any."""
        return Recipe()

    def loss_context(self, outputs: int) -> Context:
        """Return the settings for the loss terms that train members of the ensemble."""
        return Context(0, outputs, self.is_classification)

    def standardised(self, values: Tensor) -> Tensor:
        """Return a regression's labels on the scale of the scores."""
        return values

    def trained_model(self) -> tuple[list[int], Stack | None]:
        """Return its source's class counts and its stack, to adapt it by with no source."""
        raise InputError("The batches have no 'source'. With none, use from_classifier.")

    def anchor(self) -> dict[str, Tensor]:
        """Return the weights through which a new teacher is to go on seeing, if there are any."""
        return {}

    def resume(self, has_fixed_embeddings: bool) -> None:
        """Called with what the run that is resumed had found."""

    def begin_run(self, trainer: Trainer) -> None:
        """Called before the first step, also of a resumed run."""

    def begin_step(self, teacher: Teacher) -> None:
        """Called before each step once there is a teacher."""

    def end_step(self, teacher: Teacher | None) -> None:
        """Called after each step, and after an error."""

    def end_run(self, teacher: Teacher | None) -> None:
        """Called after the last step."""


class PlainTrainee(Trainee):
    """Any LightningModule. Once adapting has begun, its batch norm keeps the target's statistics.

    Args:
        module: The user's.
        is_classification: Whether its scores are logits.
        embed: Makes a fixed vector of each input, if that is not the input itself.
        forward: Gives the scores of some inputs, if the module's own ``forward`` does not.
    """

    #: Adapting begins after this share of the run.
    WARMUP = 0.2

    def __init__(
        self,
        module: LightningModule,
        is_classification: bool,
        embed: Callable[[Inputs], Tensor] | None,
        forward: Callable[[Inputs], Tensor] | None,
    ) -> None:
        self.module, self.is_classification = module, is_classification
        self._embed, self._forward = embed, forward or module
        self._is_fixed = True  # Until the first batch shows otherwise.
        self._momenta: dict[Any, float | None] = {}

    @property
    def has_fixed_embeddings(self) -> bool:
        return self._is_fixed

    def resume(self, has_fixed_embeddings: bool) -> None:
        self._is_fixed = has_fixed_embeddings

    @torch.no_grad()
    def embed(self, part: Part, is_source: bool) -> tuple[Tensor, Tensor]:
        with evaluating(self.module), _by_batch_statistics(self.module, part.rows > 1):
            vectors = self._fixed_vectors(part.inputs)
            self._is_fixed = vectors is not None
            if vectors is not None:
                return vectors, self._scores(part.inputs)
            head_inputs: list[Tensor] = []
            _, head = find_head(self.module, None)
            with head.register_forward_pre_hook(lambda _, given: head_inputs.append(given[0])):
                scores = self._scores(part.inputs)
        if not head_inputs:
            raise InputError(
                "The module's last nn.Linear is not used. Give SelfTraining an embed=."
            )
        return head_inputs[-1].flatten(1), scores

    def target_scores(self, part: Part) -> Tensor:
        self._track_statistics(True)
        with evaluating(self.module) if part.rows == 1 else nullcontext():
            scores = self._scores(part.inputs)
        self._track_statistics(False)
        return scores

    @torch.no_grad()
    def pseudo_labels(self, teacher: Teacher, part: Part) -> Tensor:
        vectors = self._fixed_vectors(part.inputs)
        self._is_fixed = vectors is not None
        if vectors is not None:
            return teacher.labels(vectors)
        return teacher.labels(*self.embed(part, is_source=False))

    def first_step(self, start: float | None, steps: int) -> int:
        return step_of(self.WARMUP if start is None else start, steps)

    def begin_step(self, teacher: Teacher) -> None:
        if teacher.adapts:
            layers = filter(has_statistics, self.module.modules())
            self._momenta = {layer: layer.momentum for layer in layers}  # type: ignore[misc]
            self._track_statistics(False)

    def end_step(self, teacher: Teacher | None) -> None:
        self._track_statistics(True)
        self._momenta = {}

    def _track_statistics(self, is_tracking: bool) -> None:
        for layer, momentum in self._momenta.items():
            layer.momentum = momentum if is_tracking else 0.0

    def _fixed_vectors(self, inputs: Inputs) -> Tensor | None:
        if self._embed is not None:
            return self._embed(inputs).flatten(1)
        are_vectors = isinstance(inputs, Tensor) and inputs.ndim == 2 and inputs.is_floating_point()
        return inputs if are_vectors else None

    def _scores(self, inputs: Inputs) -> Tensor:
        scores = self._forward(inputs)
        if not isinstance(scores, Tensor):
            raise InputError("The module's output is no tensor. Give SelfTraining a forward=.")
        scores = scores.reshape(len(scores), -1).float()
        if self.is_classification and scores.shape[1] == 1:  # The logit of the second class.
            return pad(scores, (1, 0))
        return scores


@contextmanager
def _by_batch_statistics(module: nn.Module, is_active: bool) -> Iterator[None]:
    """Have batch norm go by the batch within the block, as in training, and keep nothing of it."""
    layers: list[Any] = []
    if is_active:
        layers = [x for x in module.modules() if has_statistics(x) and x.track_running_stats]
    for layer in layers:
        layer.training, layer.track_running_stats = True, False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True
