"""The LightningModule. ``compute_loss`` is the paper's objective.

``base.py`` has its arguments, and builds its network.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import IO, Any, Self

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from ckb_lightning.core.distributed import gather
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION
from ckb_lightning.core.tensors import Inputs, are_images, row_count
from ckb_lightning.data import batches
from ckb_lightning.data.batches import Part
from ckb_lightning.data.module import paired_data
from ckb_lightning.functional._arguments import upcast
from ckb_lightning.losses import DomainOutput, Labeller
from ckb_lightning.modules import restoration, warm_start
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.modules.checks import TrainingChecks
from ckb_lightning.modules.handover import HandOver
from ckb_lightning.modules.labeller_callback import Relabelling
from ckb_lightning.modules.optimizers import build_optimizer
from ckb_lightning.modules.scores import Scores
from ckb_lightning.modules.trainee import ModuleTrainee
from ckb_lightning.networks import Outputs
from ckb_lightning.networks.augmentation import augment
from ckb_lightning.networks.network import evaluating
from ckb_lightning.prediction.checkpoints import Checkpoint, read_checkpoint
from ckb_lightning.prediction.predictions import Predictions
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.storage.files import StrPath

#: The validation scores that the progress bar shows.
_SHOWN = ("val/score", "val/source_accuracy", "val/source_mae")


class AdaptationModule(NetworkModule):
    """What ``CKBClassifier`` and ``CKBRegressor`` do in training, validation and prediction."""

    _scores: Scores | None = None

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor | None:
        if self._has_nothing_to_learn(batch):
            return None
        loss, terms = self.compute_loss(batch)
        self._log_losses(loss, terms, batch_idx)
        return loss

    def compute_loss(
        self, batch: Mapping[str, Any], step: int | None = None, steps: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss, and the unweighted value of each active term by name. Nothing is logged.

        By default it is the paper's: cross-entropy + 0.05 entropy + λ₂ (CKB² + label MMD²).

        Args:
            batch: ``{"source": (inputs, labels), "target": inputs}``. To train on true labels of
                some target rows, add ``"target_labels"``, with -1 or NaN for the other rows. With
                several sources, ``"source_ids"`` numbers each source row's from 0. A trained model
                may be given no ``"source"``.
            step: With ``steps``, the place in a run, which decides whether the warm-up is over.
                By default it is the Trainer's, and outside a fit every term is active.
            steps: The length of that run.
        """
        step, steps = self._place_in_run(step, steps)
        source, target = self.outputs(batch)
        if source is None or target is None:
            active = []
        else:
            active = self.objective.active(step, steps)  # By default entropy, CKB and label MMD.
            target = self._with_labellers_labels(source, target, batch, step)

        # The loss on the true labels, unless a term brings its own.
        terms = {}
        if source is not None and not any(term.supervises for _, _, term in active):
            terms["supervised"] = self._supervised_loss(source)
        if target is not None and target.answers is not None:
            terms["target_supervised"] = self._task.answers_loss(target.scores, target.answers)
        loss: Any = sum(terms.values(), self.objective.zero())
        if target is None:
            return loss, terms

        # The terms that adapt to the target.
        for name, weight, term in active:
            terms[name] = term(source, self.objective.rows_for(term, target))
            loss = loss + weight * terms[name]
        for name, weight, value in self.guidance.terms(target):
            terms[name] = value
            loss = loss + weight * value
        return loss, terms

    def outputs(self, batch: Mapping[str, Any]) -> tuple[DomainOutput | None, DomainOutput | None]:
        """Return both domains after the forward pass. The target is None if it is not used."""
        source, target = batches.training_parts(batch, self._takes_several)
        self.adopt_batch(source, target)
        if source is not None:
            source = self._with_labels(source, self._task.dense_labels(source.labels, self.network))
        if target is not None and target.labels is not None:
            target = self._with_labels(
                target, self._task.dense_answers(target.labels, self.network)
            )
        if target is None or (source is not None and not self.adapts):
            # Of the target, only the labelled rows enter the network.
            source = batches.with_labelled_rows(source, target)
            return self._source_output(source, self._augmented(source.inputs)), None
        if source is None:
            return None, _gathered(self._target_output(target, self._augmented(target.inputs)))

        source_inputs = self._augmented(source.inputs)
        if self.network.shares_a_pass(source.inputs, target.inputs) and not self.overrides_forward:
            target_inputs = self._augmented(target.inputs)
            source_inputs, target_inputs = self.network.embed_together(source_inputs, target_inputs)
            source_output = self._source_output(source, source_inputs)
        else:
            source_output = self._source_output(source, source_inputs)
            target_inputs = self._augmented(target.inputs)
        return _gathered(source_output), _gathered(self._target_output(target, target_inputs))

    def configure_optimizers(self) -> Any:
        """Return one optimiser. Every parameter outside the backbone has the head's rate."""
        return build_optimizer(
            self.network.backbone,
            self._head_parameters(),
            {**self.hparams, "backbone": self._objects["backbone"]},
            self.run_length,
            self._fit_trainer(),
            self.objective.context.fine_tunes,
        )

    def configure_callbacks(self) -> list[Callback]:
        """Return those that every fit needs. A wrapper or a subclass includes them in its own."""
        callbacks: list[Callback] = [TrainingChecks(self)]
        if self.self_training is not None:
            callbacks.append(self.self_training)
        if any(isinstance(term, Labeller) for term in self._objects["losses"].values()):
            callbacks.append(Relabelling(self))
        return [*callbacks, HandOver(self)]

    def trainee(self, callback: SelfTraining) -> ModuleTrainee:
        """Let the callback guide the training step, and return this module as it sees it."""
        if callback is not self.self_training:
            self._take_self_training(callback)
        self.guidance = ModuleTrainee(self, callback)
        return self.guidance

    @property
    def adapts(self) -> bool:
        """Whether the target goes through the network in training."""
        uses_target = bool(self.objective.terms) or self.guidance.uses_target
        return uses_target and not self.guidance.stops_adapting

    # The parts of a training step

    def _has_nothing_to_learn(self, batch: Any) -> bool:
        if isinstance(batch, Mapping) and batch.get("source", ()) is None:
            return True  # A CombinedLoader has run out of labelled rows.
        return self.objective.context.sourceless and not self.adapts

    def _place_in_run(self, step: int | None, steps: int | None) -> tuple[int | None, int | None]:
        self._check_built()
        if (step is None) != (steps is None):
            raise InputError("compute_loss takes step and steps together. Give both, or neither.")
        if self.self_training is not None and self.training and not self.guidance.uses_target:
            raise InputError(
                "The recommended method is a callback, which this run lacks. Train under a "
                "Trainer, and return the model's configure_callbacks() from your own module's."
            )
        if step is None and (trainer := self._fit_trainer()):
            return trainer.global_step, self.run_length()
        return step, steps

    def _with_labels(self, part: Part, labels: Tensor) -> Part:
        return part._replace(labels=upcast(labels.to(self.network.head.weight.dtype)))

    def _with_labellers_labels(
        self, source: DomainOutput, target: DomainOutput, batch: Mapping[str, Any], step: int | None
    ) -> DomainOutput:
        labeller = self.objective.labeller
        if labeller is None or not self.objective.has_started(labeller, step):
            return target
        given = batch.get("pseudo_labels")
        return self.objective.labelled(source, target, given and tuple(map(gather, given)))

    def _supervised_loss(self, source: DomainOutput) -> Tensor:
        return self._task.supervised_loss(
            self.guidance.source_scores(source.scores),
            source.labels,
            self.objective.context.class_weights,
            self.guidance.label_weights(source.origins),
        )

    def _source_output(self, source: Part, inputs: Inputs) -> DomainOutput:
        row_weights = self.guidance.statistics_weights(source.labels)
        outputs = self.network.domain_stages(
            self._stages, inputs, True, source.origins, row_weights
        )
        dtype = source.labels.dtype
        features, scores = outputs.features.to(dtype), outputs.scores.to(dtype)
        return DomainOutput(features, scores, source.labels, origins=source.origins)

    def _target_output(self, target: Part, inputs: Inputs) -> DomainOutput:
        outputs = self._stages(inputs, None)
        features, scores = upcast(outputs.features), upcast(outputs.scores)
        labels = self.guidance.target_labels(target)
        if labels is None:
            labels = self._task.pseudo_labels(scores.detach(), self.hparams["hard_labels"])
        labels = labels.to(scores)
        if target.labels is not None:
            labels = torch.where(target.labels.isnan(), labels, target.labels)
        return DomainOutput(features, scores, labels, answers=target.labels)

    def _stages(self, inputs: Inputs, row_weights: Tensor | None) -> Outputs:
        """Run the network. If a subclass overrides ``forward``, the scores are its result."""
        has_batch_statistics = row_count(inputs) > 1
        with nullcontext() if has_batch_statistics else evaluating(self):
            if self.overrides_forward:
                return self.network.stages_through(self.forward, inputs)
            return self.network.stages(inputs, row_weights)

    def _augmented(self, inputs: Inputs) -> Inputs:
        if not (self.training and are_images(inputs)):
            return inputs
        # A change could alter a value, and a dataset's tensors may be anything.
        is_safe = self.task.is_classification and self.predictor.schema.kind == "images"
        flips, strength = self.hparams["flip"], self.hparams["augmentation"]
        if flips is None:
            flips = is_safe and self._objects["backbone"] != "lenet" and self.self_training is None
        is_strong = strength == "strong" or (strength == "auto" and is_safe)
        return augment(inputs, is_strong, flips)

    def _log_losses(self, loss: Tensor, terms: dict[str, Tensor], batch_idx: int) -> None:
        if (trainer := self._fit_trainer()) is None:
            return
        # Lightning reads a progress bar's values at every step, and would wait for the GPU.
        self.log("train/loss", loss, prog_bar=not loss.is_cuda, batch_size=1)
        if _logs_terms(trainer, batch_idx):
            self.log_dict({f"train/{name}": value for name, value in terms.items()}, batch_size=1)

    @property
    def _takes_several(self) -> bool:
        """Whether a sample has several inputs."""
        return self.schema is not None and not self.schema.shape

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Weight averaging copies the module before the fit, and needs every layer's size."""
        if self._fit_trainer() and hasattr(self, "network") and self.network.is_lazy:
            self.prepare_fit()
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    # Scoring and predicting, which the predictor does

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A batch that names no domain is the source's, unless its loader is the target's."""
        default = batches.domain_of(self.trainer.val_dataloaders, dataloader_idx, "source")
        for domain, part in batches.by_domain(batch, default, self._takes_several).items():
            self._scores = self._scores or Scores(self._predictor_for(part.inputs))
            self._scores.add(domain, part)

    def on_validation_epoch_end(self) -> None:
        scores, self._scores = self._scores, None
        if scores is None or self.trainer.sanity_checking:
            return
        data = paired_data(self.trainer)
        for name, value in scores.of_validation(
            data is not None and data.has_learnt_source
        ).items():
            self.log(name, value, prog_bar=name in _SHOWN, sync_dist=True)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A batch that names no domain is the target's."""
        default = batches.domain_of(self.trainer.test_dataloaders, dataloader_idx, "target")
        part = batches.by_domain(batch, default, self._takes_several).get("target")
        if part is not None and part.labels is not None:
            self._scores = self._scores or Scores(self._predictor_for(part.inputs), False)
            self._scores.add("target", part)

    def on_test_epoch_end(self) -> None:
        scores, self._scores = self._scores, None
        if scores is None:
            raise InputError("Testing needs the target's (inputs, labels). Without them, predict.")
        named = {f"test/{name}": value for name, value in scores.of_domain("target").items()}
        self.log_dict(named, sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Return a dict of ``predictions``, ``embeddings``, and for classes their probabilities."""
        parts = batches.by_domain(batch, "target", self._takes_several)
        inputs = (parts.get("target") or parts["source"]).inputs
        return self._predictor_for(inputs).predict_batch(inputs)

    def predict(self, data: Any, interval: float | None = None, **reading: Any) -> Predictions:
        """Predict in one call. The arguments are those of ``Predictor.predict``."""
        if self._given_classes and len(getattr(data, "shape", ())) > 1:
            return self._predictor_for(data).predict(data, interval, **reading)
        return self.predictor.predict(data, interval, **reading)

    def decide_by(self, positive_class: Any = None, threshold: float | None = None) -> None:
        """Name the class to find and its threshold, as ``Predictor.decide_by`` does."""
        self.predictor.decide_by(positive_class, threshold)

    # Loading

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: StrPath | IO[bytes],
        map_location: Any = "cpu",
        hparams_file: StrPath | None = None,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **settings: Any,
    ) -> Self:
        """Return the model, in evaluation mode. Nothing is downloaded, and nothing is unpickled.

        Args:
            checkpoint_path: A path, an fsspec URL or an open file.
            map_location: The device to put the model on.
            hparams_file: A YAML or CSV file of arguments, over the saved ones.
            strict: Whether the weights must match the model exactly. By default they must.
            weights_only: Accepted as in Lightning. Loading is always weights-only.
            settings: Constructor arguments to change. A custom ``backbone`` must be passed again.
        """
        checkpoint = restoration.with_settings(read_checkpoint(checkpoint_path), hparams_file)
        model = restoration.restore(cls, checkpoint, settings, strict)
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, changes: dict[str, Any]) -> Self:
        """Return the model of a checkpoint that has been read, with some arguments changed."""
        return restoration.restore(cls, restoration.with_settings(checkpoint), changes)

    @classmethod
    def start_from(cls, checkpoint_path: StrPath | IO[bytes], **settings: Any) -> Self:
        """Return a checkpoint's network, for a new run on a new target, with or without a source.

        Args:
            checkpoint_path: As for ``load_from_checkpoint``.
            settings: Constructor arguments to change. Without ``losses``, the method is
                ``method/recommended``.
        """
        return warm_start.from_checkpoint(cls, read_checkpoint(checkpoint_path), settings)


class CKBClassifier(AdaptationModule):
    """Learns classes from a labelled source, adapted to an unlabelled target.

    By default the objective is the paper's: cross-entropy + 0.05 entropy + CKB² + label MMD².
    """

    task = CLASSIFICATION

    @classmethod
    def from_classifier(
        cls,
        classifier: nn.Module,
        classes: Sequence[Any] | None = None,
        head: str | None = None,
        **settings: Any,
    ) -> Self:
        """Return a copy of your own trained classifier, set to adapt by ``method/recommended``.

        It keeps its layers, its head and its class order, and may be fitted with no source. Unless
        it is an ``nn.Sequential`` of torch's own layers, its checkpoint needs a classifier of the
        same architecture as ``backbone``.

        Args:
            classifier: Any module whose logits come from an ``nn.Linear``.
            classes: Their names, in order. By default they are numbered from 0.
            head: That layer's name, if it is not the last one that the module registers.
            settings: Constructor arguments.
        """
        return warm_start.from_classifier(cls, classifier, classes, head, settings)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        self._check_built()
        if self.schema is None:
            return [str(index) for index in range(self.network.head.out_features)]
        return self.schema.outputs


class CKBRegressor(AdaptationModule):
    """Learns one or several numbers from a labelled source, adapted to an unlabelled target.

    It takes ``CKBClassifier``'s arguments. By default the objective is the mean squared error +
    CKB², with CKB conditioned on the continuous labels. Labels from a ``PairedDataModule`` are
    standardised for training, and predictions come in their own units.
    """

    task = REGRESSION

    def __init__(
        self,
        num_outputs: int | None = None,
        backbone: str | nn.Module | None = "resnet50",
        **settings: Any,
    ) -> None:
        super().__init__(num_classes=num_outputs, backbone=backbone, **settings)


def _logs_terms(trainer: Trainer, batch_idx: int) -> bool:
    """Logging each term slows a small step. So it waits for the logger, or an epoch's ends."""
    step = trainer.global_step + 1
    interval = trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
    is_due = step % interval == 0 or step == trainer.max_steps
    return is_due or not batch_idx or trainer.is_last_batch or trainer.should_stop


def _gathered(domain: DomainOutput) -> DomainOutput:
    """Return a domain's batch with the rows of every device."""
    parts: dict[str, Any] = {name: x for name, x in vars(domain).items() if x is not None}
    return DomainOutput(**{name: gather(rows) for name, rows in parts.items()})
