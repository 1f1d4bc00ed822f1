"""The LightningModule. ``compute_loss`` is the paper's objective."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict, replace
from typing import IO, Any, ClassVar, Literal, Self

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn
from torchmetrics import Metric

from ckb_lightning import migrate
from ckb_lightning.data import PairedDataModule
from ckb_lightning.distributed import from_first, gather
from ckb_lightning.errors import InputError, listing, warn
from ckb_lightning.files import StrPath
from ckb_lightning.functional._arguments import upcast
from ckb_lightning.kernels import Kernel
from ckb_lightning.labelling.diagnosis import inverse_temperature, radius
from ckb_lightning.losses import Context, DomainOutput, Labeller, LossTerm
from ckb_lightning.modules import arguments, batches, checkpoints, predictions, starting
from ckb_lightning.modules.batches import Part
from ckb_lightning.modules.objective import Objective
from ckb_lightning.modules.optimizers import build_optimizer
from ckb_lightning.modules.referencing import Referencing
from ckb_lightning.modules.relabelling import Relabelling
from ckb_lightning.modules.sampling import first_batch
from ckb_lightning.modules.self_training import ModelSelfTraining
from ckb_lightning.modules.tasks import TASKS, check_level
from ckb_lightning.modules.teacher import Teacher
from ckb_lightning.modules.upkeep import Upkeep
from ckb_lightning.monitoring.reference import Reference
from ckb_lightning.networks import Network, Outputs, build_backbone
from ckb_lightning.networks.augmentation import augment
from ckb_lightning.networks.backbones import check_takes
from ckb_lightning.networks.embedding import FrozenBackbone, resolved_precision
from ckb_lightning.networks.heads import grown, of_kind
from ckb_lightning.networks.network import evaluating
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.readers.labels import class_named
from ckb_lightning.schema import Schema, Task
from ckb_lightning.tensors import are_images, moved_to, select


class AdaptationModule(LightningModule):
    """All that ``CKBClassifier`` and ``CKBRegressor`` do.

    Attributes:
        network: Backbone, bottleneck and head. It is built once the number of outputs is known.
        objective: The loss terms, with their weights and starts.
        schema: The classes, columns and scaling, once it has seen data or a checkpoint.
        teacher: Under self-training, what gives the pseudo-labels.
        reference: After a fit on a ``PairedDataModule``, aggregates of its data.
        trained_on: Digests of the target rows whose labels it was trained on.
        positive_class: The name of the class to find, if ``decide_by`` has given one.
        threshold: The probability from which that class is predicted, if there is one.
    """

    task: ClassVar[Task]
    network: Network
    objective: Objective

    def __init__(
        self,
        num_classes: int | None = None,
        backbone: str | nn.Module | None = "resnet50",
        *,
        pretrained: bool = True,
        freeze_backbone: bool = False,
        in_features: int | None = None,
        bottleneck: Sequence[int] | int = (1024, 512),
        layer_order: Literal["norm_first", "activation_first"] = "norm_first",
        batch_norm: Literal["mixed", "target"] = "target",
        losses: dict[str, LossTerm] | None = None,
        alignment_weight: float = 1.0,
        epsilon: float = 1e-2,
        feature_kernel: Kernel | None = None,
        label_kernel: Kernel | None = None,
        hard_labels: bool = False,
        class_weights: Literal["balanced"] | dict[str, float] | None = None,
        warmup: float = 1 / 30,
        flip: bool | None = None,
        augmentation: Literal["none", "auto", "strong"] = "none",
        optimizer: Literal["adam", "sgd"] = "adam",
        lr: float | None = None,
        backbone_lr_scale: float | None = None,
        head_lr_scale: float | None = None,
        weight_decay: float | None = None,
        schedule: Literal["constant", "inverse", "decay"] | None = None,
        embedding_precision: Literal["auto", "float32", "bfloat16"] = "auto",
        open_set: bool = False,
        num_outputs: int | None = None,
        unfreeze: float = 0.0,
        false_unknown_rate: float = 0.1,
    ) -> None:
        """The objective, the layers and the optimiser are the paper's by default.

        Args:
            num_classes: By default it comes from a ``PairedDataModule``.
            backbone: A timm name, a Hugging Face name, ``"lenet"``, ``"alexnet"``, an
                ``nn.Module``, ``"rocket"`` for signals, or None for vectors. Of your own module, a
                copy is trained: it is ``network.backbone.module``.
            pretrained: Start a named backbone from its published weights.
            freeze_backbone: Keep its weights and statistics fixed. Image files are then embedded
                once, and cached.
            in_features: The width of the vectors, or of a custom backbone's output. By default it
                comes from the first batch.
            bottleneck: The width of each layer. The loss terms see the last.
            layer_order: Batch norm before the activation, as in the paper, or after it, as in the
                authors' code.
            batch_norm: The statistics that predictions use: the target's, or a running mix of both
                domains' as in the authors' code. Training is the same with either.
            losses: The method, as named terms. An empty dict trains on the source only.
            alignment_weight: λ₂, a factor on the weight of every term that aligns the domains.
            epsilon: CKB's regulariser ε.
            feature_kernel: By default Gaussian, with a pooled bandwidth.
            label_kernel: By default Gaussian, with a pooled bandwidth.
            hard_labels: Give the terms the target's predicted classes, not its probabilities.
            class_weights: How much each class counts, by its name; others count 1. With
                ``"balanced"``, every class of the source counts the same in total.
            warmup: How long to train on the source alone: a share of the run if below 1, otherwise
                a number of steps.
            flip: Mirror training images at random. By default that is as in the paper: for
                the classes of image files, unless the backbone is a LeNet or the model self-trains.
            augmentation: ``"strong"`` slightly warps, blurs and changes the gamma of training
                images. ``"auto"`` does so only for the classes of image files, as it could change
                a value, and a dataset's tensors may be anything.
            optimizer: Adam, or SGD with Nesterov momentum.
            lr: The base rate. By default 2e-4 for Adam and 1e-3 for SGD. To fine-tune, the
                recommended method has its own defaults for this and the next three.
            backbone_lr_scale: The backbone's multiple of it. By default 0.1 for Adam and 1 for SGD,
                or the head's if the backbone starts from random weights.
            head_lr_scale: Every other layer's multiple. By default 1.5 for Adam and 10 for SGD.
            weight_decay: By default 0.01 for Adam and 0.001 for SGD.
            schedule: ``"inverse"`` is (1 + 0.001 step)^-0.75, the default for SGD. ``"decay"``
                falls linearly to 0 over the second half of the run.
            embedding_precision: Of a large frozen backbone on a CPU. ``"auto"`` is bfloat16 if the
                processor has it.
            open_set: Add the class ``unknown``, for target rows that fit none of the source's. It
                needs the terms of ``method/recommended``.
            num_outputs: Another name for ``num_classes``.
            unfreeze: The share of the run for which a backbone that learns keeps its weights. If it
                is above 0, only the last third of one of timm's transformers ever learns.
            false_unknown_rate: With ``open_set``, about what share of the known rows may be called
                unknown. A higher one finds more of those that are.
        """
        given = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        saved = vars(self).pop("_loading", None)  # A checkpoint's description: nothing downloads.
        self._task = TASKS[self.task]
        settings = arguments.checked(given, self._task, AdaptationModule, saved)
        self._objects = {name: settings[name] for name in arguments.OBJECTS}
        call = collect_init_args(inspect.currentframe(), [], classes=(AdaptationModule,))[-1]  # type: ignore[arg-type]
        self._call = arguments.Call(call, given)
        self.save_hyperparameters(self._call.values | arguments.plain(settings))

        self.schema: Schema | None = None
        self.teacher: Teacher | None = None
        self.reference: Reference | None = None
        self.trained_on: dict[str, str] = {}
        self.positive_class: str | None = None
        self.threshold: float | None = None
        self.seed = torch.initial_seed()
        #: The outputs that its weights have been trained for, and whether that was in another run.
        self.learnt_outputs, self.warm_start = 0, False
        self._metrics: dict[str, Metric] = {}
        self._has_callbacks = False
        self.register_state_dict_post_hook(_describe_if_wrapped)
        self.register_load_state_dict_pre_hook(_restore_if_wrapped)
        if saved is not None:
            self._restore(saved)
        elif settings["num_outputs"] is not None:
            self._build(settings["num_outputs"] + open_set)

    # Training

    def compute_loss(
        self, batch: Mapping[str, Any], step: int | None = None, steps: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the unweighted value of each active term by name. Nothing is logged.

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
        self._check_built()
        with self.network.unblended():
            source, target = self.outputs(batch)
        step, steps = self._place(step, steps)
        can_label = self.teacher is not None and self.teacher.can_label
        active = [] if target is None else self.objective.active(step, steps, can_label)
        labeller = self.objective.labeller
        if source and target and labeller and self.objective.has_started(labeller, step):
            given = batch.get("pseudo_labels")
            target = self.objective.labelled(source, target, given and (*map(gather, given),))
        supervised = any(term.supervises for *_, term in active)
        terms = self._supervised(None if supervised else source, target)
        loss: Any = sum(terms.values(), self.objective.zero())
        for name, weight, term in active:
            terms[name] = term(source or target, self.objective.rows_for(term, target))  # type: ignore[arg-type]
            loss = loss + weight * terms[name]
        return loss, terms

    def outputs(self, batch: Mapping[str, Any]) -> tuple[DomainOutput | None, DomainOutput | None]:
        """Both domains after the forward pass. The target is None if nothing adapts to it."""
        source, target = batches.training_parts(batch, self._takes_several)
        self.adopt_batch(source, target)
        if source is not None:
            labels = self._task.dense_labels(source.labels, self.network)
            source = source._replace(labels=upcast(labels.to(self.network.head.weight.dtype)))
        if target is not None and target.labels is not None:
            answers = self._task.dense_answers(target.labels, self.network)
            target = target._replace(labels=upcast(answers.to(self.network.head.weight.dtype)))
        if target is None or (source is not None and not self.adapts):
            # Of the target, only the labelled rows enter the network.
            return self._source_output(batches.with_labelled_rows(source, target)), None
        embedded = None
        together = source and self.network.shares_a_pass(source.inputs, target.inputs)
        if source and together and not self.overrides_forward:
            both = self._augmented(source.inputs), self._augmented(target.inputs)
            first, embedded = self.network.embed_together(*both)
            source = source._replace(inputs=first)
        known = None if source is None else _gathered(self._source_output(source))
        return known, _gathered(self._target_output(target, embedded))

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor | None:
        if isinstance(batch, Mapping) and batch.get("source", ()) is None:
            return None  # A CombinedLoader has run out of labelled rows.
        if self.objective.context.sourceless and not self.adapts:
            return None  # There is nothing to learn from.
        loss, terms = self.compute_loss(batch)
        if trainer := self._fit_trainer():
            # Lightning reads a progress bar's values at every step, and would wait for the GPU.
            self.log("train/loss", loss, prog_bar=not loss.is_cuda, batch_size=1)
        if trainer and _logs_terms(trainer, batch_idx):
            self.log_dict({f"train/{name}": value for name, value in terms.items()}, batch_size=1)
        return loss

    def configure_optimizers(self) -> Any:
        """One optimiser. Every parameter outside the backbone has the head's rate."""
        return build_optimizer(
            self.network.backbone,
            self._head_parameters(),
            {**self.hparams, "backbone": self._objects["backbone"]},
            self.run_length,
            self._fit_trainer(),
            self.objective.context.fine_tunes,
        )

    def configure_callbacks(self) -> list[Callback]:
        """A module that wraps or subclasses this one includes these among its own."""
        self._has_callbacks = True
        self_trains = Objective.pseudo_label_term(self._objects["losses"]) is not None
        relabels = any(isinstance(x, Labeller) for x in self._objects["losses"].values())
        return [
            Upkeep(self),
            *[ModelSelfTraining(self)] * self_trains,
            *[Relabelling(self)] * relabels,
            Referencing(self),
        ]

    def run_length(self) -> int:
        """In steps. A run with no set length is scheduled as if it had 3,000."""
        steps = trainer.estimated_stepping_batches if (trainer := self._fit_trainer()) else 0
        return int(steps) if 0 < steps < float("inf") else 3000

    @property
    def adapts(self) -> bool:
        """It does not under ``method/source_only``, or if the target was found too small."""
        return bool(self.objective.terms) and (self.teacher is None or self.teacher.adapts)

    def _place(self, step: int | None, steps: int | None) -> tuple[int | None, int | None]:
        if (step is None) != (steps is None):
            raise InputError("compute_loss takes step and steps together. Give both, or neither.")
        if step is None and (trainer := self._fit_trainer()):
            step, steps = trainer.global_step, self.run_length()
        if self.objective.self_training and self.training and not self._has_callbacks:
            raise InputError(
                "The recommended method is a callback, which this run lacks. Train under a "
                "Trainer, and return the model's configure_callbacks() from your own module's."
            )
        return step, steps

    def _supervised(
        self, source: DomainOutput | None, target: DomainOutput | None
    ) -> dict[str, Tensor]:
        terms = {}
        if source is not None:
            scores, rows = source.scores, None
            if self.teacher is not None:
                scores = self._on_source_scale(scores)
                rows = self.teacher.row_weights(source.origins)
            classes = self.objective.context.class_weights
            terms["supervised"] = self._task.supervised_loss(scores, source.labels, classes, rows)
        if target is not None and target.answers is not None:
            terms["target_supervised"] = self._task.answers_loss(target.scores, target.answers)
        return terms

    def _source_output(self, source: Part) -> DomainOutput:
        weights = None
        if self.teacher is not None and self.task == "classification":
            weights = self.teacher.prior_ratios(source.labels)
        found = self._pass(source._replace(inputs=self._augmented(source.inputs)), True, weights)
        features, scores = (x.to(source.labels.dtype) for x in (found.features, found.scores))
        return DomainOutput(features, scores, source.labels, origins=source.origins)

    def _target_output(self, target: Part, embedded: Any) -> DomainOutput:
        found = self._pass(Part(embedded or self._augmented(target.inputs)), False)
        features, scores = upcast(found.features), upcast(found.scores)
        context, teacher = self.objective.context, self.teacher
        if teacher is None or not teacher.can_label:
            labels = self._task.pseudo_labels(scores.detach(), self.hparams["hard_labels"])
        else:
            if are_images(target.inputs) or not context.fixed_embeddings:
                found = self.infer(target)  # The teacher knows rows without augmentation.
            own = None if context.fixed_embeddings else found.scores
            seen = (
                teacher.anchored(self.network, target.inputs)
                if teacher.anchor
                else found.embeddings
            )
            labels = teacher.labels(seen, own, context.class_weights).to(scores)
        if target.labels is not None:
            labels = torch.where(target.labels.isnan(), labels, target.labels)
        return DomainOutput(features, scores, labels, answers=target.labels)

    def _augmented(self, inputs: Any) -> Any:
        if not (self.training and are_images(inputs)):
            return inputs
        flip, strength = self.hparams["flip"], self.hparams["augmentation"]
        safe = self.task == "classification" and getattr(self.schema, "kind", None) == "images"
        if flip is None:
            flip = (
                safe and self._objects["backbone"] != "lenet" and not self.objective.self_training
            )
        return augment(inputs, strength == "strong" or (strength == "auto" and safe), flip)

    def _on_source_scale(self, scores: Tensor) -> Tensor:
        regression = self.task == "regression" and self.teacher is not None
        return self.teacher.on_source_scale(scores) if regression else scores  # type: ignore[union-attr]

    def _head_parameters(self) -> list[nn.Parameter]:
        """In an order that does not depend on when the network was built."""
        parts = self.network.bottleneck, self.network.head, self.objective, self
        backbone = set(self.network.backbone.parameters())
        ordered = dict.fromkeys(p for part in parts for p in part.parameters())
        return [p for p in ordered if p not in backbone and p.requires_grad]

    def _running_trainer(self) -> Trainer | None:
        try:
            return self.trainer if self.trainer.state.status == "running" else None
        except RuntimeError:  # It has none.
            return None

    def _fit_trainer(self) -> Trainer | None:
        trainer = self._running_trainer()
        return trainer if trainer and trainer.state.fn == "fit" else None

    # The forward pass

    def forward(self, inputs: Any) -> Tensor:
        """Logits, or in regression values. Images are floats in [0, 1], and tables are raw."""
        self._check_built()
        return self.network(inputs)

    @property
    def overrides_forward(self) -> bool:
        return type(self).forward is not AdaptationModule.forward

    @torch.no_grad()
    def infer(self, part: Part, source: bool = False) -> Outputs:
        """In evaluation mode and in float32 or more. With ``source``, by its batch statistics."""
        self._check_built()
        head, frozen = self.network.head, FrozenBackbone(self.network)
        if not part.rows:
            sizes = (0, head.in_features, head.out_features)
            return Outputs(*(head.weight.new_empty(0, size).float() for size in sizes))
        inputs = moved_to(head.weight, part.inputs)
        if self.network.takes_embeddings and are_images(inputs) and frozen.streamlines:
            inputs = frozen(inputs)  # As in training.
        with evaluating(self):
            return Outputs(*map(upcast, self._pass(part._replace(inputs=inputs), source)))

    def _pass(self, part: Part, source: bool, weights: Tensor | None = None) -> Outputs:
        """Each domain, and each of several sources, is normalised by its own statistics."""
        if not source or part.origins is None or not self.network.sources.layers:
            with self.network.on_source() if source else nullcontext():
                return self._stages(part, weights)
        origins, found = part.origins.to(self.network.head.weight.device), []
        for number in origins.unique().tolist():
            rows = origins == number
            with self.network.on_source(number):
                own = None if weights is None else weights[rows]
                found.append(self._stages(Part(select(part.inputs, rows)), own))
        order = origins.argsort(stable=True).argsort()
        return Outputs(*(torch.cat(stage)[order] for stage in zip(*found, strict=True)))

    def _stages(self, part: Part, weights: Tensor | None) -> Outputs:
        """If a subclass overrides ``forward``, the scores are its result."""
        # A single row has no batch statistics, and so takes the running ones.
        with evaluating(self) if part.rows == 1 else nullcontext():
            if not self.overrides_forward:
                return self.network.stages(part.inputs, weights)
            with self.network.recording() as seen:
                scores = self.network.labels(self.forward(part.inputs))
        if not seen:
            raise InputError("A subclass's forward must call super().forward or self.network.")
        return seen[-1]._replace(scores=scores)

    # Scoring and predicting

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A batch that names no domain is the source's, unless its loader is the target's."""
        default = batches.domain_of(self.trainer.val_dataloaders, dataloader_idx, "source")
        for domain, part in batches.by_domain(batch, default, self._takes_several).items():
            self._score(domain, part)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A batch that names no domain is the target's."""
        default = batches.domain_of(self.trainer.test_dataloaders, dataloader_idx, "target")
        if part := batches.by_domain(batch, default, self._takes_several).get("target"):
            self._score("target", part, label_free=False)

    def on_validation_epoch_end(self) -> None:
        metrics, self._metrics = self._metrics, {}
        if not self.trainer.sanity_checking:
            for name, value in self._task.scores(metrics).items():
                shown = name in ("score", "source_accuracy", "source_mae")
                self.log(f"val/{name}", value, prog_bar=shown, sync_dist=True)

    def on_test_epoch_end(self) -> None:
        metrics, self._metrics = self._metrics, {}
        if not metrics or not metrics["target"].update_called:
            raise InputError("Testing needs the target's (inputs, labels). Without them, predict.")
        self.log_dict(
            {f"test/{k}": v for k, v in metrics["target"].compute().items()}, sync_dist=True
        )

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """The validation scores, without a Trainer."""
        self._metrics = {}
        for batch in loader:
            for domain, part in batches.by_domain(batch, "source", self._takes_several).items():
                self._score(domain, part)
        metrics, self._metrics = self._metrics, {}
        return {f"val/{name}": float(value) for name, value in self._task.scores(metrics).items()}

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """A dict of ``predictions``, ``embeddings``, and for classes their probabilities."""
        parts = batches.by_domain(batch, "target", self._takes_several)
        outputs = self.infer(parts.get("target") or parts["source"])
        return {**self._task.decode(outputs.scores, self), "embeddings": outputs.features}

    def predict(
        self, data: Any, interval: float | None = None, **reading: Any
    ) -> predictions.Predictions:
        """Predict in one call, with the preprocessing that the model was trained with.

        Args:
            data: Any path that ``PairedDataModule`` takes, an image's path or a list of them, a
                DataFrame, a list of texts, a dataset, or a tensor or array. Images are
                (n, channels, height, width) of any size, as uint8 or as floats in [0, 1].
            interval: In regression, the share of true values that ``low`` to ``high`` should hold.
            reading: ``label_columns``, or a DataModule's argument on how to read files.
        """
        schema, shape = self.schema, list(getattr(data, "shape", ()))[1:]
        if schema is None and self._given_classes and shape:
            schema = Schema(self.task, "tensors", shape, self._given_classes)
            schema = schema.extended([], self.hparams["open_set"])
        if schema is None:
            state = "has not been fitted here" if self.learnt_outputs else "is not trained"
            raise InputError(f"The model {state}. Fit it, or use load_from_checkpoint.")
        if self._takes_several:
            raise InputError("A sample has several inputs. Use predict_step, or Trainer.predict.")
        found = predictions.predict(
            self.predict_step, schema, data, ReadOptions(**reading), self.reference
        )
        if interval is not None:
            reach = self.radius(interval)
            found.low, found.high = found.predictions - reach, found.predictions + reach
        return found

    def decide_by(self, positive_class: Any = None, threshold: float | None = None) -> None:
        """Name the class to find, and the probability from which it is predicted.

        Both are saved and exported. Of two classes, the default is one that has under 40% of the
        source, or else the second.
        """
        if self.task != "classification":
            raise InputError("A regression has no positive class or threshold. Leave them out.")
        if self.schema is None:
            raise InputError("The model is not trained. Fit it, or use load_from_checkpoint.")
        if positive_class is not None:
            name = class_named(str(positive_class), self.schema.outputs)
            if self.schema.outputs.index(name) != self.positive:
                self.threshold = None  # It was another class's.
            self.positive_class = name
        if threshold is not None and self.positive is None:
            raise InputError("With over two classes, a threshold needs a positive_class. Name it.")
        if threshold is not None and not 0 < threshold < 1:
            raise InputError(f"threshold is {threshold}. Give a probability, such as 0.2.")
        self.threshold = self.threshold if threshold is None else threshold

    @property
    def positive(self) -> int | None:
        """The index of the class to find, if there is one."""
        if self.schema is None or self.positive_class is None:
            return self.schema and self.schema.positive  # type: ignore[return-value]
        return self.schema.outputs.index(self.positive_class)

    @property
    def rare_class(self) -> str | None:
        """The name of the class to find, if it is under a quarter of the source."""
        if self.positive is None or self.schema is None or not (counts := self.schema.counts):
            return None
        return (
            self.schema.outputs[self.positive] if 4 * counts[self.positive] < sum(counts) else None
        )

    @property
    def is_calibrated(self) -> bool:
        """Whether its probabilities are meant as chances on the target."""
        return bool(self.teacher and self.teacher.estimate and not self.hparams["class_weights"])

    def radius(self, level: float) -> Tensor:
        """Half the width of an interval that should hold ``level`` of the true values."""
        check_level(level, self.task)
        if self.teacher is None or not self.teacher.deviation:
            raise InputError(
                "An interval needs a model from method/recommended, or a random sample of "
                "labels as --data.target_labels."
            )
        scale = self.network.labels.std.cpu() if len(self.network.labels.std) else 1
        return radius(torch.tensor(self.teacher.deviation) * scale, level)

    def fitted_temperature(self, weights: Mapping[str, Any] | None = None) -> float:
        """That at which the mean confidence is the estimate, with these or its own weights."""
        teacher, network = self.teacher, self.network
        if not (teacher and teacher.estimate and teacher.probe) or self.hparams["class_weights"]:
            return network.temperature
        with network.unblended():
            own = None if weights is None else deepcopy(self.state_dict())
            if weights is not None:
                self.load_state_dict({k: x for k, x in weights.items() if ".stack." not in k})
            logits = network.temperature * torch.cat([self.infer(x).scores for x in teacher.probe])
            if own is not None:
                self.load_state_dict(own)
        return 1 / inverse_temperature(logits, teacher.confidence or teacher.estimate.accuracy)

    def _score(self, domain: str, part: Part, label_free: bool = True) -> None:
        self._check_built()
        with self.network.unblended():
            embeddings, features, scores = self.infer(part, source=domain == "source")
        scores = self._on_source_scale(scores) if domain == "source" else scores
        if not self._metrics:
            metrics = self._task.metrics(self)
            self._metrics = {name: metric.to(scores.device) for name, metric in metrics.items()}
        if part.labels is not None:
            final = self.network.blended(embeddings, scores) if part.rows else scores
            self._task.update(self._metrics[domain], final, part.labels.to(scores.device), self)
        elif domain == "source":
            warn(
                "A validation batch of the source has no labels, so it is not scored. Give "
                "(inputs, labels), a dict with the key 'label', or {'target': inputs}."
            )
        if label_free and domain == "target" and "bnm" in self._metrics:
            probabilities = (scores * self.network.temperature).softmax(1)  # As in training.
            self._metrics["bnm"].update(probabilities)
            self._metrics["info_max"].update(probabilities)
            self._metrics["class_ami"].update(probabilities, features)

    # Building the network

    def use_data(self, data: PairedDataModule, fitting: bool = False) -> None:
        """Take the schema from the source, unless there is one, and have the data read by it.

        A ``PairedDataModule`` calls this as it is set up.
        """
        backbone = self._objects["backbone"]
        if self.schema is None and (data.source is not None or self._given_classes):
            self._adopt_source(data.infer_schema(self.task, backbone, self._given_classes))
        if self.schema is None:
            return
        # A module that wraps this one may want the images themselves.
        trainer = self._running_trainer()
        embeds = self.network.takes_embeddings and (not trainer or trainer.lightning_module is self)
        data.read_as(self.schema, FrozenBackbone(self.network) if embeds else None, self.trained_on)
        if fitting:
            self.adopt(data.add_classes(self.warm_start))
            self.network.sources.keep(self.network, data.source_count())
            self._set_sourceless(data.source is None)
            self.objective.context.target_size = len(data.domain("target"))

    def prepare_fit(self) -> None:
        """Give every layer its size, and every rank the same seed."""
        self._check_built()
        self.seed = from_first(self.seed)
        if self.network.is_lazy and (parts := first_batch(self.trainer)):
            self.adopt_batch(*parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Weight averaging copies the module before the fit, and needs every layer's size."""
        if self._fit_trainer() and hasattr(self, "network") and self.network.is_lazy:
            self.prepare_fit()
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    def adopt(self, schema: Schema, sample: Any = None) -> None:
        """Fit the network to the data that ``schema`` describes, adding outputs for new classes."""
        name = self._objects["backbone"]
        if schema.kind != "texts":  # Only a backbone's own files say whether it reads texts.
            check_takes(name, "signals" if name == "rocket" else "images", schema)
        if not hasattr(self, "network"):
            self._build(len(schema.outputs), schema)
        check_takes(name, self.network.backbone.description.get("takes", "images"), schema)
        self.network.backbone.check_built_for(schema)
        count = self.network.head.out_features
        if len(schema.outputs) - len(schema.foreign) <= count < len(schema.outputs):
            self.network.head = grown(self.network.head, len(schema.outputs))
            self.network.stack = self.network.stack and self.network.stack.among(
                slice(count), len(schema.outputs)
            )
            self._build_objective()
        elif count != len(schema.outputs):
            raise InputError(
                f"The model has {count} outputs, but the source has {len(schema.outputs)}: "
                f"{listing(schema.outputs)}. Leave the number out, and it comes from the data."
            )
        self.network.adopt(schema, sample)
        if self._given_classes and (sample is not None or schema.kind != "tensors"):
            self.network.try_out(schema, sample)
        self.schema = schema
        context = self.objective.context
        weights = self.hparams["class_weights"]
        context.class_weights = (
            None if weights is None else self._task.class_weights(weights, schema)
        )
        context.foreign = schema.foreign
        context.unknown = schema.unknown_index if self.hparams["open_set"] else None

    def _adopt_source(self, schema: Schema, sample: Any = None) -> None:
        """``adopt`` for a source's own schema, which may lack the highest class indices."""
        opens = self.hparams["open_set"]
        count = self.network.head.out_features - opens if hasattr(self, "network") else 0
        indices = [str(index) for index in range(count)]
        if self.task == "classification" and schema.outputs == indices[: len(schema.outputs)]:
            lacking = [0] * (count - len(schema.outputs))
            schema = replace(
                schema, outputs=indices, counts=schema.counts and schema.counts + lacking
            )
        self.adopt(schema.extended([], opens), sample)

    def adopt_batch(self, source: Part | None, target: Part | None) -> None:
        """With the user's own loaders, a batch shows the inputs' form, and if there is a source."""
        self._check_built()
        if source is None and target is None:
            raise InputError("The batch's source is None, so it has no loss. Skip such a batch.")
        if self.schema is None:
            inputs = (source or target).inputs  # type: ignore[union-attr]
            shape = list(inputs.shape[1:]) if isinstance(inputs, Tensor) else []
            count = self.network.head.out_features - self.hparams["open_set"]
            names = self._given_classes or [str(number) for number in range(count)]
            sample = moved_to(self.network.head.weight, select(inputs, slice(2)))
            self._adopt_source(Schema(self.task, "tensors", shape, names), sample)
        self._set_sourceless(source is None)

    def _set_sourceless(self, sourceless: bool) -> None:
        if sourceless and not self.objective.context.sourceless:
            starting.check_source_free(self)
        self.objective.context.sourceless = sourceless

    def _build(
        self, outputs: int, schema: Schema | None = None, saved: dict[str, Any] | None = None
    ) -> None:
        settings, shape = self.hparams, schema.shape if schema else []
        backbone = build_backbone(
            self._objects["backbone"],
            pretrained=settings["pretrained"],
            size=shape[1:] if len(shape) == 3 else None,
            saved=saved,
            channels=shape[0] if len(shape) > 1 else None,
            columns=len(schema.columns) if schema and schema.kind == "texts" else 0,
        )
        facts, frozen = backbone.description, settings["freeze_backbone"]
        facts["width"] = facts["width"] or settings["in_features"]
        if saved is None and frozen:
            facts["precision"] = resolved_precision(settings["embedding_precision"])
        if settings["unfreeze"] and settings["pretrained"]:
            backbone.freeze_early_blocks()  # Even at 1e-5, training those wrecks DINOv2's features.
        apart = settings["batch_norm"] == "target" and bool(self._objects["losses"])
        widths = arguments.listed(settings["bottleneck"])
        self.network = Network(backbone, widths, outputs, settings["layer_order"], frozen, apart)
        self._build_objective()

    def _build_objective(self) -> None:
        backbone, objects = self.network.backbone, self._objects
        for term in objects["losses"].values():
            if term.head and self.task == "classification":  # It stays, as the weights suit it.
                backbone.description["classifier"] = term.head
        head = self.network.head = of_kind(
            self.network.head, backbone.description.get("classifier")
        )
        learns = any(parameter.requires_grad for parameter in backbone.parameters())
        pretrained = isinstance(objects["backbone"], str) and self.hparams["pretrained"]
        self_trains = Objective.pseudo_label_term(objects["losses"]) is not None
        gently = (self_trains and backbone.is_normed) or self.hparams["unfreeze"] > 0
        context = Context(
            head.in_features,
            head.out_features,
            self.task == "classification",
            self.hparams["epsilon"],
            objects["feature_kernel"],
            objects["label_kernel"],
            fixed_embeddings=not learns,
            fine_tunes=learns and pretrained and gently,
            seed=self.seed,
            head=head,
        )
        self.objective = Objective(objects["losses"], context, self.hparams).to(head.weight)

    def _check_built(self) -> None:
        if not hasattr(self, "network"):
            argument = "num_classes" if self.task == "classification" else "num_outputs"
            raise InputError(f"Pass {argument} to the model, or fit it on a PairedDataModule.")

    @property
    def _given_classes(self) -> list[str]:
        """Those of a classifier that was trained elsewhere."""
        built = hasattr(self, "network")
        return self.network.backbone.description.get("classes", []) if built else []

    @property
    def _takes_several(self) -> bool:
        return self.schema is not None and not self.schema.shape

    # Checkpoints

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        settings = arguments.plain({**self.hparams, **self._objects}, AdaptationModule)
        checkpoint["hyper_parameters"], forms = self._call.stored(settings)
        # Averaged weights come from a wrapped copy, which knows nothing of the run.
        checkpoint["state_dict"].pop("_ckb", None)
        checkpoint["state_dict"].update(self.network.stack_state("network."))
        checkpoint["ckb"] = self._description() | {
            "settings": settings,
            "forms": forms,
            "temperature": self.fitted_temperature(checkpoint["state_dict"]),
            "teacher": self.teacher and self.teacher.state(),
            "reference": self.reference and self.reference.state(),
        }

    on_save_checkpoint = save_into

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restore(checkpoints.up_to_date(checkpoint)["ckb"])
        migrate.optimizer(checkpoint, len(self._head_parameters()))
        data = getattr(self._running_trainer(), "datamodule", None)
        if isinstance(data, PairedDataModule):
            self.use_data(data, self._fit_trainer() is not None)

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
        """The model, in evaluation mode. No weights are downloaded, and nothing is unpickled.

        Args:
            checkpoint_path: A path, an fsspec URL or an open file.
            map_location: The device to put the model on.
            hparams_file: A YAML or CSV file of arguments, over the saved ones.
            strict: Whether the weights must match the model exactly. By default they must.
            weights_only: Accepted as in Lightning. Loading is always weights-only.
            settings: Constructor arguments to change. A custom ``backbone`` must be passed again.
        """
        checkpoint = checkpoints.read_checkpoint(checkpoint_path, hparams_file)
        model = checkpoints.restore(cls, checkpoint, settings, strict)
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model

    @classmethod
    def start_from(cls, checkpoint_path: StrPath | IO[bytes], **settings: Any) -> Self:
        """A checkpoint's network, for a new run on a new target, with or without a source.

        Args:
            checkpoint_path: As for ``load_from_checkpoint``.
            settings: Constructor arguments to change. Without ``losses``, the method is
                ``method/recommended``.
        """
        return starting.from_checkpoint(cls, checkpoints.read_checkpoint(checkpoint_path), settings)

    def _description(self) -> dict[str, Any]:
        return {
            "format_version": migrate.CHECKPOINT_VERSION,
            "task": self.task,
            "outputs": self.network.head.out_features,
            "schema": self.schema and asdict(self.schema),
            "backbone": self.network.backbone.description,
            "seed": self.seed,
            "trained_on": self.trained_on,
            "decision": [self.positive_class, self.threshold],
            "temperature": self.network.temperature,
            "teacher": self.teacher and replace(self.teacher, network=None, anchor={}).state(),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        """Build the network that ``_description`` describes, or check that this is it."""
        schema = saved["schema"] and Schema(**saved["schema"])
        checkpoints.check_suits(self, saved, schema, self._objects["backbone"])
        if not hasattr(self, "network"):
            self._build(saved["outputs"], saved=saved["backbone"])
        self.seed, self.trained_on = saved["seed"], dict(saved["trained_on"])
        self.positive_class, self.threshold = saved.get("decision", (None, None))
        self.learnt_outputs, self.network.temperature = saved["outputs"], saved["temperature"]
        self.teacher = saved["teacher"] and Teacher.from_state(saved["teacher"])
        self.reference = saved.get("reference") and Reference.from_state(saved["reference"])
        facts = self.network.backbone.description
        if "precision" in facts:  # The cache must match the weights.
            facts["precision"] = saved["backbone"].get("precision")
        if schema is not None and schema != self.schema:
            facts["width"] = saved["backbone"]["width"]
            self.adopt(schema)


class CKBClassifier(AdaptationModule):
    """Learns classes from a labelled source, adapted to an unlabelled target.

    By default the objective is the paper's: cross-entropy + 0.05 entropy + CKB² + label MMD².
    """

    task = "classification"

    @classmethod
    def from_classifier(
        cls,
        classifier: nn.Module,
        classes: Sequence[Any] | None = None,
        head: str | None = None,
        **settings: Any,
    ) -> Self:
        """A copy of your own trained classifier, set to adapt by ``method/recommended``.

        It keeps its layers, its head and its class order, and may be fitted with no source. Unless
        it is an ``nn.Sequential`` of torch's own layers, its checkpoint needs a classifier of the
        same architecture as ``backbone``.

        Args:
            classifier: Any module whose logits come from an ``nn.Linear``.
            classes: Their names, in order. By default they are numbered from 0.
            head: That layer's name, if it is not the last one that the module registers.
            settings: Constructor arguments.
        """
        return starting.from_classifier(cls, classifier, classes, head, settings)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        self._check_built()
        count = self.network.head.out_features
        return self.schema.outputs if self.schema else [str(index) for index in range(count)]


class CKBRegressor(AdaptationModule):
    """Learns one or several numbers from a labelled source, adapted to an unlabelled target.

    It takes ``CKBClassifier``'s arguments. By default the objective is the mean squared error +
    CKB², with CKB conditioned on the continuous labels. Labels from a ``PairedDataModule`` are
    standardised for training, and predictions come in their own units.
    """

    task = "regression"

    def __init__(
        self,
        num_outputs: int | None = None,
        backbone: str | nn.Module | None = "resnet50",
        **settings: Any,
    ) -> None:
        super().__init__(backbone=backbone, num_outputs=num_outputs, **settings)


def _logs_terms(trainer: Any, batch_idx: int) -> bool:
    """Logging each term slows a small step. So it waits for the logger, or an epoch's ends."""
    step = trainer.global_step + 1
    due = step % (trainer.log_every_n_steps or 1) == 0 or step == trainer.max_steps
    return due or not batch_idx or trainer.is_last_batch or trainer.should_stop


def _gathered(domain: DomainOutput) -> DomainOutput:
    """With the rows of every device."""
    return DomainOutput(*(None if x is None else gather(x) for x in vars(domain).values()))  # type: ignore[arg-type]


def _describe_if_wrapped(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Lightning calls no hook of a wrapped module, so its description goes among its weights."""
    if prefix and hasattr(model, "network"):
        text = bytearray(json.dumps(model._description()).encode())
        state[f"{prefix}_ckb"] = torch.frombuffer(text, dtype=torch.uint8).clone()


def _restore_if_wrapped(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (text := state.pop(f"{prefix}_ckb", None)) is not None:
        saved = json.loads(bytes(text.tolist()))
        migrate.description(saved, state, prefix)
        model._restore(saved)
