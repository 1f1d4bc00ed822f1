"""``CKBClassifier`` and ``CKBRegressor``, the LightningModules that train the paper's method.

The paper is Luo and Ren, "Conditional Bures Metric for Domain Adaptation" (CVPR 2021). A network
learns from a labelled source domain and an unlabelled target domain. ``compute_loss`` is the
objective, and by default it is the paper's::

    cross-entropy + 0.05 entropy + λ₂ (CKB² + label MMD²)

The cross-entropy is taken on the source, and the entropy on the target. CKB, the conditional kernel
Bures distance, compares the domains' *features* (the head's inputs) given their labels. The label
MMD (maximum mean discrepancy) compares the labels themselves, and λ₂ is the argument
``alignment_weight``. The target has predictions, its *pseudo-labels*, in place of true labels. The
user may give true *target labels* for a few of its rows, and those are trained on.

Two attributes of the module decide what is added to the supervised loss. ``objective`` holds the
loss terms with their weights. ``guidance`` lets the ``SelfTraining`` callback take part in a step,
and changes nothing without that callback. Self-training is the *recommended method*, in which a
second model, the *teacher*, gives the pseudo-labels.

The constructor is in ``configuration.py``, the building of the network in ``base.py``, the forward
pass in ``forward_pass.py``, and validation and prediction in ``inference.py``.
"""

from collections.abc import Mapping, Sequence
from typing import IO, Any, Self

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from ckb_lightning.core.distributed import gather_rows
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION
from ckb_lightning.core.tensors import Inputs, are_images
from ckb_lightning.losses import DomainOutput, Labeller
from ckb_lightning.modules import restoration, warm_start
from ckb_lightning.modules.checks import TrainingChecks, monitored_names
from ckb_lightning.modules.forward_pass import ForwardPass
from ckb_lightning.modules.handover import HandOver
from ckb_lightning.modules.inference import InferenceModule
from ckb_lightning.modules.labeller_callback import Relabelling
from ckb_lightning.modules.objective import ActiveTerm
from ckb_lightning.modules.optimizers import build_optimizer
from ckb_lightning.modules.teacher_guidance import TeacherGuidance
from ckb_lightning.modules.trainee import ModuleTrainee
from ckb_lightning.networks.augmentation import augment
from ckb_lightning.prediction.checkpoints import Checkpoint, read_checkpoint
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.storage.files import StrPath


class AdaptationModule(InferenceModule):
    """The training and the loading that ``CKBClassifier`` and ``CKBRegressor`` have in common.

    From its parents it has the ``network``, the ``objective`` and the ``guidance``. It also has
    ``_training_task``, with the supervised losses of classification or of regression, and
    ``_objects``, with the constructor arguments that ``hparams`` can only describe, such as the
    backbone.
    """

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor | None:
        """Compute and log a batch's loss, or return None to have Lightning skip the batch."""
        if self._has_nothing_to_learn(batch):
            return None
        loss, losses = self.compute_loss(batch)
        self._log_losses(loss, losses, batch_idx)
        return loss

    def compute_loss(
        self, batch: Mapping[str, Any], step: int | None = None, steps: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute the training objective on one batch. Nothing is logged.

        By default it is the paper's: cross-entropy + 0.05 entropy + λ₂ (CKB² + label MMD²).

        Args:
            batch: ``{"source": (inputs, labels), "target": inputs}``. To train on true labels of
                some target rows, add ``"target_labels"``, with -1 or NaN for the other rows. With
                several sources, ``"source_ids"`` gives each source row's source, numbered from 0.
                A trained model may be given no ``"source"``.
            step: The current step of the run, which decides whether the warm-up is over. By
                default it is the Trainer's, and outside a fit every term is active.
            steps: The number of steps in the whole run. Give it together with ``step``.

        Returns:
            The scalar loss, and the unweighted value of each of its active terms by name.

        Raises:
            InputError: If the batch has another form, if only one of ``step`` and ``steps`` is
                given, or if the model is to self-train and the run lacks that callback.

        Example:
            >>> model = CKBClassifier(num_classes=2, backbone=None, in_features=4)
            >>> source = torch.randn(8, 4), torch.arange(8) % 2
            >>> loss, losses = model.compute_loss({"source": source, "target": torch.randn(8, 4)})
            >>> list(losses)
            ['supervised', 'entropy', 'ckb', 'label_mmd']
        """
        self._check_can_compute_loss(step, steps)
        source, target = self.outputs(batch)

        active_terms: list[ActiveTerm] = []
        if source is not None and target is not None:
            active_terms, has_labeller = self._phase_of_run(step, steps)
            if has_labeller:
                target = self._apply_labeller(source, target, batch)

        # Cross-entropy on the true labels, or in regression the squared error. Some terms include
        # the source's part of it, which must not count twice.
        losses = {}
        is_supervised_by_a_term = any(active.term.supervises for active in active_terms)
        if source is not None and not is_supervised_by_a_term:
            losses["supervised"] = self._source_loss(source)
        if target is not None and target.answers is not None:
            target_labels = target.answers  # The rows that the user did not label are NaN.
            target_loss = self._training_task.partial_loss(target.scores, target_labels)
            losses["target_supervised"] = target_loss

        # The sum starts from a 0 that gives every term's parameters a gradient, as DDP needs.
        loss: Any = sum(losses.values(), self.objective.zero_with_gradients())
        if target is None:  # Nothing adapts. Any target labels have joined the source's rows.
            return loss, losses

        # + 0.05 entropy + λ₂ CKB² + λ₂ label MMD², or whichever terms the user chose.
        for name, weight, term in active_terms:
            # This may drop rows of classes that the source lacks, or that a ``Labeller`` rejected.
            target_rows = self.objective.usable_rows(term, target)
            losses[name] = term(source, target_rows)
            loss = loss + weight * losses[name]

        # + the loss against a teacher's pseudo-labels, under self-training. The paper has none.
        for name, weight, value in self.guidance.extra_losses(target):
            losses[name] = value
            loss = loss + weight * value
        return loss, losses

    def outputs(self, batch: Mapping[str, Any]) -> tuple[DomainOutput | None, DomainOutput | None]:
        """Run a training batch through the network.

        Returns:
            The features, scores and labels of the source, and those of the target. The source is
            None if the batch has none, and the target is None if the model does not adapt to it.
            In a distributed run, an adapting model gets the rows of every device.
        """
        return ForwardPass(self, self._augment).run(batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Return one optimiser. Every parameter outside the backbone has the head's rate."""
        # ``hparams`` only describes objects such as a backbone, so they take their places again.
        settings = {**self.hparams, **vars(self._objects)}
        return build_optimizer(
            self.network.backbone,
            self._head_parameters(),
            settings,
            run_length=self.run_length,
            trainer=self._fit_trainer(),
            fine_tunes=self.objective.context.fine_tunes,
        )

    def configure_callbacks(self) -> list[Callback]:
        """Return the callbacks that every fit needs.

        A module that wraps or subclasses this one must include them among its own.
        """
        callbacks: list[Callback] = [TrainingChecks(self)]  # It seeds steps, and spots failures.
        if self.self_training is not None:
            callbacks.append(self.self_training)
        if any(isinstance(term, Labeller) for term in self._objects.losses.values()):
            # A Labeller is a term that assigns pseudo-labels. This runs it on the whole target.
            callbacks.append(Relabelling(self))
        callbacks.append(HandOver(self))  # It completes the predictor, and so must come last.
        return callbacks

    def attach_self_training(self, callback: SelfTraining) -> ModuleTrainee:
        """Let a callback guide the training steps, and return its view of this module.

        ``SelfTraining.setup`` calls this.
        """
        if callback is not self.self_training:  # It was given to the Trainer, and not to the model.
            self._set_self_training(callback)
        trainee = ModuleTrainee(self, callback)
        self.guidance = TeacherGuidance(trainee)
        return trainee

    # The parts of a training step

    def _has_nothing_to_learn(self, batch: object) -> bool:
        """Return whether the source has run out, or there is none and the model does not adapt.

        The second case arises when self-training finds the target too small to adapt to.
        """
        if isinstance(batch, Mapping) and "source" in batch and batch["source"] is None:
            return True  # A CombinedLoader has run out of labelled rows.
        return self.objective.context.sourceless and not self.adapts

    def _check_can_compute_loss(self, step: int | None, steps: int | None) -> None:
        self._check_built()
        if (step is None) != (steps is None):
            raise InputError("compute_loss takes step and steps together. Give both, or neither.")

        is_callback_attached = self.guidance.uses_target  # Only a TeacherGuidance says True.
        if self.self_training is not None and self.training and not is_callback_attached:
            raise InputError(
                "The recommended method is a callback, which this run lacks. Train under a "
                "Trainer, and return the model's configure_callbacks() from your own module's."
            )

    @torch.compiler.disable
    def _phase_of_run(self, step: int | None, steps: int | None) -> tuple[list[ActiveTerm], bool]:
        """Return the terms that count at a step, and whether a ``Labeller`` has started.

        With no step, it is that of the Trainer that is fitting. This also tells the terms how far
        the run has come. It is kept from ``torch.compile``, which would take each step's number
        for a constant and compile again.
        """
        trainer = self._fit_trainer()
        if step is None and trainer is not None:
            step, steps = trainer.global_step, self.run_length()

        active_terms = self.objective.active_terms(step, steps)
        labeller = self.objective.labeller
        return active_terms, labeller is not None and self.objective.has_started(labeller, step)

    def _apply_labeller(
        self, source: DomainOutput, target: DomainOutput, batch: Mapping[str, Any]
    ) -> DomainOutput:
        """Return the target with a ``Labeller``'s pseudo-labels.

        A ``Labeller`` is a loss term that assigns the pseudo-labels itself. The paper has none.
        """
        # A ``PairedDataModule``'s batch has the class and the weight that the callback
        # ``Relabelling`` last gave each row. They are gathered from every device, like the rows.
        stored_labels = batch.get("pseudo_labels")
        if stored_labels is not None:
            classes, weights = stored_labels
            stored_labels = gather_rows(classes), gather_rows(weights)
        return self.objective.label_target(source, target, stored_labels)

    def _source_loss(self, source: DomainOutput) -> Tensor:
        """Return the cross-entropy or the squared error on the source's labels."""
        # Self-training rescales a regression's scores, and weighs the rows of several sources.
        scores = self.guidance.source_scores(source.scores)
        class_weights = self.objective.context.class_weights
        source_ids = source.origins  # With several sources, the one that each row comes from.
        row_weights = self.guidance.loss_weights(source_ids)
        return self._training_task.weighted_loss(scores, source.labels, class_weights, row_weights)

    def _augment(self, inputs: Inputs) -> Inputs:
        """Return training images with random changes, and any other inputs as they are."""
        if not (self.training and are_images(inputs)):
            return inputs

        # A change could alter a regression's value, and a user's own tensors may be anything. The
        # kind is "images" only if the package has recognised the data as such.
        is_safe = self.task.is_classification and self.predictor.schema.kind == "images"
        should_flip = self.hparams["flip"]
        if should_flip is None:  # The default is the paper's, and is off under self-training.
            is_lenet = self._objects.backbone == "lenet"  # The paper's backbone for digits.
            should_flip = is_safe and not is_lenet and self.self_training is None
        strength = self.hparams["augmentation"]
        is_strong = strength == "strong" or (strength == "auto" and is_safe)
        # A strong augmentation warps and blurs the images, and changes their gamma.
        return augment(inputs, strong=is_strong, flip=should_flip)

    @torch.compiler.disable  # It reads the number of the step.
    def _log_losses(self, loss: Tensor, losses: dict[str, Tensor], batch_idx: int) -> None:
        trainer = self._fit_trainer()
        if trainer is None:
            return

        # Lightning reads a progress bar's values at every step, and would wait for the GPU.
        # Giving a ``batch_size`` keeps it from having to guess one from a batch of two domains.
        self.log("train/loss", loss, prog_bar=not loss.is_cuda, batch_size=1)
        if _should_log_each_term(trainer, batch_idx):
            logged = {f"train/{name}": value for name, value in losses.items()}
            self.log_dict(logged, batch_size=1)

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
        """Load a model from its checkpoint. Nothing is downloaded, and nothing is unpickled.

        Args:
            checkpoint_path: A path, an fsspec URL or an open file.
            map_location: The device to put the model on. Lightning's other forms, such as a dict,
                are ignored.
            hparams_file: A YAML or CSV file of constructor arguments that replace the saved ones.
            strict: Whether the weights must match the model exactly. By default they must.
            weights_only: Ignored, and accepted as in Lightning. Loading is always weights-only.
            settings: Constructor arguments to change. A custom ``backbone`` must be passed again.

        Returns:
            The model, in evaluation mode.

        Raises:
            InputError: If the file is not a checkpoint of this package, or does not suit this
                class and these settings.
        """
        checkpoint = read_checkpoint(checkpoint_path)  # It brings an older format up to date.
        # A file from ``Predictor.save`` has no module's settings, so they are inferred.
        checkpoint = restoration.add_missing_module_settings(checkpoint, hparams_file)
        model = restoration.restore_module(cls, checkpoint, settings, strict)
        if isinstance(map_location, str | torch.device):
            return model.to(map_location)
        return model

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, changes: dict[str, Any]) -> Self:
        """Return the model of a checkpoint that has been read already, in evaluation mode.

        Args:
            checkpoint: The contents of a checkpoint file. Missing settings are added in place.
            changes: Constructor arguments that replace the saved ones.
        """
        checkpoint = restoration.add_missing_module_settings(checkpoint)
        return restoration.restore_module(cls, checkpoint, changes)

    @classmethod
    def start_from(cls, checkpoint_path: StrPath | IO[bytes], **settings: Any) -> Self:
        """Load a checkpoint's network for a new run on a new target, with or without a source.

        Args:
            checkpoint_path: A path, an fsspec URL or an open file.
            settings: Constructor arguments to change. Without ``losses``, the method is
                ``method/recommended``.

        Returns:
            A model with the checkpoint's weights and classes, but not the earlier run's estimates,
            such as that of its accuracy.

        Raises:
            InputError: If a setting would change the shape of the network.
        """
        checkpoint = read_checkpoint(checkpoint_path)
        return warm_start.from_checkpoint(cls, checkpoint, settings)


class CKBClassifier(AdaptationModule):
    """Learns classes from a labelled source, adapted to an unlabelled target.

    By default the objective is the paper's: cross-entropy + 0.05 entropy + CKB² + label MMD².
    """

    task = CLASSIFICATION

    @classmethod
    def from_classifier(
        cls,
        classifier: nn.Module,
        classes: Sequence[object] | None = None,
        head: str | None = None,
        **settings: Any,
    ) -> Self:
        """Return a copy of your own trained classifier, set to adapt by ``method/recommended``.

        The copy keeps the classifier's layers, head and class order, and may be fitted with no
        source. Its checkpoint opens by itself if the classifier is a model of timm or Hugging Face,
        or an ``nn.Sequential`` of torch's own layers. Otherwise loading it needs a classifier of
        the same architecture as ``backbone``. ``export.to_original`` gives the classifier back.

        Args:
            classifier: Any module whose logits come from an ``nn.Linear``.
            classes: The class names, in the order of the logits. By default they are a Hugging
                Face model's ``id2label`` or a timm model's ``label_names``, or else numbers from 0.
            head: The name of the ``nn.Linear`` that gives the logits. By default it is the last
                one that the classifier registers.
            settings: Constructor arguments.

        Raises:
            InputError: If the head has fewer than two outputs, or ``classes`` does not have a
                different name for each. The first batch raises it if the head alone does not make
                the classifier's predictions.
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

    By default the objective is the mean squared error + CKB², with CKB conditioned on the
    continuous labels. Labels from a ``PairedDataModule`` are standardised for training, and
    predictions come in their own units.

    Args:
        num_outputs: How many values to predict. A ``PairedDataModule`` supplies it.
        backbone: What embeds the inputs, as for ``CKBClassifier``.
        settings: Any other arguments of ``CKBClassifier``, except ``num_classes``.
    """

    task = REGRESSION

    def __init__(
        self,
        num_outputs: int | None = None,
        backbone: str | nn.Module | None = "resnet50",
        **settings: Any,
    ) -> None:
        super().__init__(num_classes=num_outputs, backbone=backbone, **settings)


def _should_log_each_term(trainer: Trainer, batch_idx: int) -> bool:
    """Return whether the logger writes at this step, or an epoch or the run begins or ends.

    Logging every term at every step would slow down a small network. It is done only if a callback
    or a scheduler monitors a training loss.
    """
    if any(name.startswith("train/") for name in monitored_names(trainer)):
        return True

    step = trainer.global_step + 1  # The Trainer has yet to count the step that is under way.
    interval = trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
    is_logger_due = step % interval == 0
    is_first_or_last_of_epoch = batch_idx == 0 or trainer.is_last_batch
    is_last_of_run = step == trainer.max_steps or trainer.should_stop
    return is_logger_due or is_first_or_last_of_epoch or is_last_of_run
