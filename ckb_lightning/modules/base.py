"""The base of the LightningModule, which builds a network to suit the data.

A model may be made before it knows its classes or the width of its inputs. It learns them from a
``Schema``, which describes the data: its classes, the shape of an input and the columns' scaling.
To "adopt" a schema is to build or adjust the network for it. The schema comes from a
``PairedDataModule``, from a checkpoint, or from the first batch of the user's own loaders.

A model may have more outputs than its source has classes. The user's ``target_labels``, true labels
for a few target rows, can add classes, and ``open_set`` adds "unknown" for rows that fit none. An
"imported" classifier is one that was trained elsewhere, and copied by ``from_classifier``. A
"lazy" layer has yet to learn the width of its input. The ``Predictor`` is the network together with
its schema, and predicts without Lightning. The objective's ``context`` holds the settings that all
loss terms share.

Subclasses add the constructor's arguments and checkpoints (``configuration.py``), validation and
prediction (``inference.py``), and training (``module.py``).
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from ckb_lightning.core import run_length
from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task
from ckb_lightning.core.tensors import Inputs, moved_to, select_rows
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.data.new_categories import check_no_category_is_new
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.losses import LossTerm
from ckb_lightning.modules.arguments import ObjectArguments
from ckb_lightning.modules.builders import build_network, build_objective, has_trainable_parameters
from ckb_lightning.modules.class_weights import resolve_class_weights
from ckb_lightning.modules.guidance import Guidance
from ckb_lightning.modules.objective import Objective
from ckb_lightning.modules.tasks import training_task
from ckb_lightning.networks import Network
from ckb_lightning.networks.backbones import check_input_kind
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.self_training.training_sample import TRIAL_ROWS, first_batch


class NetworkModule(LightningModule):
    """Holds a network and its loss terms, and builds both to suit the data.

    It reads its settings from ``hparams``, which a subclass fills.

    Args:
        objects: The constructor arguments that may be objects, such as the backbone.

    Attributes:
        task: Classification or regression.
        network: The backbone, bottleneck and head. It exists once the number of outputs is known.
        objective: The loss terms, with their weights and first steps. It is built with the network.
        guidance: What ``SelfTraining`` changes in a training step. By default that is nothing.
        seed: The seed of every random choice in training.
        trained_output_count: How many outputs the weights have been trained for, or 0 if untrained.
        warm_start: Whether the weights were trained in an earlier run than this one.
        embeds_only: Whether to build mere placeholders above the backbone, for a fit that has no
            Trainer and replaces them. Set it before the network is built.
    """

    task: ClassVar[Task]
    network: Network
    objective: Objective

    def __init__(self, objects: ObjectArguments) -> None:
        super().__init__()
        self.guidance = Guidance()
        self.seed = torch.initial_seed()
        self.trained_output_count = 0
        self.warm_start = False
        self.embeds_only = False
        self._training_task = training_task(self.task)  # The task's losses and messages.
        self._objects = objects
        self._holder = _PredictorHolder()

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits, or in regression values. Images are floats in [0, 1], and tables raw."""
        self._check_built()
        return self.network(inputs)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Yield the parameters, with an empty stand-in for a network that is not built yet.

        A stock ``LightningCLI`` makes its optimiser before the model has seen any data, and an
        optimiser refuses an empty list. As the fit starts, the real ones take the stand-in's place.
        """
        yield from super().parameters(recurse)
        if not self._is_built:
            yield nn.Parameter(torch.empty(0))

    @property
    def overrides_forward(self) -> bool:
        """Whether a user's subclass has a ``forward`` of its own."""
        return type(self).forward is not NetworkModule.forward

    @property
    def has_outside_optimizer(self) -> bool:
        """Whether ``configure_optimizers`` was replaced, as by a stock ``LightningCLI``'s flag."""
        return "configure_optimizers" in vars(self)

    @property
    def predictor(self) -> Predictor:
        """The trained model, to predict with, save, export or monitor. It shares the network."""
        if self._holder.predictor is None:
            state = "has not been fitted here" if self.trained_output_count else "is not trained"
            raise InputError(f"The model {state}. Fit it, or use load_from_checkpoint.")
        return self._holder.predictor

    @property
    def schema(self) -> Schema | None:
        """The classes, columns and scaling, once the model has seen data or a checkpoint."""
        if self._holder.predictor is None:
            return None
        return self._holder.predictor.schema

    @property
    def self_training(self) -> SelfTraining | None:
        """The callback that self-trains this model, if there is one."""
        return self._objects.self_training

    @property
    def loss_terms(self) -> Mapping[str, LossTerm]:
        """The loss terms as they were given, by name. The ``objective`` trains copies of them."""
        return self._objects.losses

    @property
    def class_weights(self) -> list[float] | None:
        """Each class's weight in the loss, if the user gave any."""
        weights = self.objective.context.class_weights
        return None if weights is None else weights.tolist()

    @property
    def adapts(self) -> bool:
        """Whether the unlabelled target goes through the network in training.

        Self-training stops that, even for the loss terms, if it finds the target too small.
        """
        uses_target = bool(self.objective.terms) or self.guidance.uses_target
        return uses_target and not self.guidance.stops_adapting

    @property
    def takes_several_inputs(self) -> bool:
        """Whether a sample is a list or a dict of tensors, and so has no single shape."""
        return self.schema is not None and not self.schema.shape

    @property
    def has_fixed_backbone(self) -> bool:
        """Whether the backbone has nothing to learn. That is known before it is built."""
        if self._is_built:
            return self.objective.context.fixed_embeddings

        backbone = self._objects.backbone
        if isinstance(backbone, nn.Module) and not has_trainable_parameters(backbone):
            return True
        # Vectors have no backbone, and "rocket", the one for signals, has fixed random kernels.
        return self.hparams["freeze_backbone"] or backbone in (None, "none", "rocket")

    def run_length(self) -> int:
        """Return the number of steps that the run is scheduled for, or a default outside a fit."""
        trainer = self._fit_trainer()
        if trainer is None:
            return run_length.OPEN_ENDED_STEPS
        return run_length.run_length(trainer)

    def adaptation_first_steps(self) -> dict[str, int]:
        """Return the first step of each loss term, and that of any self-training, by name."""
        total_steps = self.run_length()
        first_steps = {}
        for name, term in self.objective.terms.items():
            first_steps[name] = self.objective.first_step(term, total_steps=total_steps)
        return first_steps | self.guidance.first_steps(total_steps)

    # Adopting the data

    def use_data(self, data: DomainPair, fitting: bool = False) -> None:
        """Agree with the data on a schema. A ``PairedDataModule`` calls this as it is set up.

        A model with no schema learns one from the source, or if it is an imported classifier with
        no source, from the target. The data is then read by the model's schema.

        Args:
            data: The source and the target.
            fitting: Whether the model is about to train on the data. It then gets an output for
                each new class, and batch-norm statistics for each source.
        """
        can_infer_schema = data.source is not None or bool(self._imported_classes)
        if self.schema is None and can_infer_schema:
            schema = data.infer_schema(self.task, self._objects.backbone, self._imported_classes)
            self._adopt_source_schema(schema)
        if self.schema is None:  # There is neither a source nor a trained model to go by.
            return

        # ``attach`` has the data read by the model's schema. With ``embeds``, the data also yields
        # a frozen backbone's cached embeddings in place of images. A module that wraps this one may
        # want the images themselves.
        trainer = self._running_trainer()
        is_wrapped = trainer is not None and trainer.lightning_module is not self
        self.predictor.attach(data, embeds=not is_wrapped)

        if fitting:
            if self.warm_start and data.source is not None:
                check_no_category_is_new(data)
            # New classes come from the ``target_labels``, and in a warm start from the source too.
            extended_schema = data.add_classes(warm_start=self.warm_start)
            self.adopt(extended_schema)
            # Each source gets its own copy of batch norm's running statistics.
            self.network.sources.allocate(self.network, data.source_count)
            self._set_sourceless(data.source is None)

    def prepare_fit(self) -> None:
        """Give every rank the same seed, and size any lazy layer from a training batch.

        The callback ``TrainingChecks`` calls this before the optimiser is made. If the loaders
        cannot spare a batch, the layer stays lazy until the first step.
        """
        self._check_built()
        self.seed = broadcast_from_rank_zero(self.seed)
        if not self.network.is_lazy:
            return

        source_and_target = first_batch(self.trainer)
        if source_and_target is not None:
            self.adopt_batch(*source_and_target)

    def adopt_batch(self, source: DomainBatch | None, target: DomainBatch | None) -> None:
        """Note whether a training batch has a source. A model with no schema infers one from it.

        Raises:
            InputError: If the batch has neither domain, or lacks a source that the model needs.
        """
        self._check_built()
        batch = source or target
        if batch is None:
            raise InputError("The batch's source is None, so it has no loss. Skip such a batch.")

        if self.schema is None:
            first_rows = select_rows(batch.inputs, slice(TRIAL_ROWS))
            sample = moved_to(self.network.head.weight, first_rows)  # To its device and dtype.
            self._adopt_source_schema(self._infer_schema(batch.inputs), sample)
        self._set_sourceless(source is None)

    def adopt(self, schema: Schema, sample: Inputs | None = None) -> None:
        """Build or adjust the network for the data, adding an output for each new class.

        Args:
            schema: The description of the data.
            sample: A few inputs, which show the width of a backbone's output if it is unknown.

        Raises:
            InputError: If the backbone or the number of outputs does not suit the data.
        """
        self._shape_network_for(schema, sample)
        if self._holder.predictor is None:
            self._holder.predictor = self._new_predictor(schema)
        self.predictor.schema = schema
        self._update_loss_context(schema)

    def _adopt_source_schema(self, schema: Schema, sample: Inputs | None = None) -> None:
        """Adopt a source's schema, completed by the model's other classes and ``unknown``."""
        if self.task.is_classification and self._is_built:
            schema = _with_all_class_indices(schema, self._known_output_count)
        # This adds no named class, and adds "unknown" only with ``open_set``.
        schema = schema.extended(added=[], unknown=self.hparams["open_set"])
        self.adopt(schema, sample)

    def _shape_network_for(self, schema: Schema, sample: Inputs | None) -> None:
        """Build the network if need be, check that it suits a schema, and give it the scaling."""
        # The backbone's name is checked before anything is built. That is impossible for texts,
        # because only a backbone's own files say whether it reads them. So the check is repeated
        # on the built backbone, whose description has "takes" unless it is for images.
        backbone = self._objects.backbone
        if schema.kind != "texts":
            input_kind = "signals" if backbone == "rocket" else "images"
            check_input_kind(backbone, input_kind, schema)

        if not self._is_built:
            self._build(len(schema.outputs), schema)
        input_kind = self.network.backbone.description.get("takes", "images")
        check_input_kind(backbone, input_kind, schema)
        # This refuses extra image bands or table columns that the backbone was built without.
        self.network.backbone.check_built_for(schema)

        self._match_outputs(schema)
        self.network.adopt_schema(schema, sample)  # It sets the scaling, and sizes a lazy layer.

        # An imported classifier is tried out now, to fail with a clear message. That takes a sample
        # if the kind is "tensors", as a user's own dataset may yield anything.
        has_trial_inputs = sample is not None or schema.kind != "tensors"
        if self._imported_classes and has_trial_inputs:
            self.network.run_trial_batch(schema, sample)

    def _match_outputs(self, schema: Schema) -> None:
        """Grow the head for classes that the source lacks, and refuse any other mismatch."""
        current_count = self.network.head.out_features
        needed_count = len(schema.outputs)
        source_class_count = needed_count - len(schema.non_source_outputs)
        if source_class_count <= current_count < needed_count:
            self.network.add_outputs(needed_count)
            self._build_objective()  # The terms were set up for the old head.
        elif current_count != needed_count:
            raise InputError(
                f"The model has {current_count} outputs, but the source has {needed_count}: "
                f"{short_list(schema.outputs)}. Leave the number out, and it comes from the data."
            )

    def _update_loss_context(self, schema: Schema) -> None:
        """Tell the loss terms which outputs the source lacks, and how much each class counts."""
        context = self.objective.context
        context.foreign = schema.non_source_outputs  # The indices of those outputs.
        context.unknown = schema.unknown_index if self.hparams["open_set"] else None
        context.class_weights = resolve_class_weights(self.hparams["class_weights"], schema)

    def _infer_schema(self, inputs: Inputs) -> Schema:
        """Return what a batch of inputs shows of the data, when no DataModule describes it."""
        batch_shape = list(getattr(inputs, "shape", ()))  # Several inputs have no one shape.
        names = self._imported_classes or _index_names(self._known_output_count)
        return Schema(self.task, kind="tensors", shape=batch_shape[1:], outputs=names)

    def _set_sourceless(self, is_sourceless: bool) -> None:
        """Record whether the fit lacks a source, and refuse that if the model needs one."""
        if is_sourceless and not self.objective.context.sourceless:
            self._check_can_train_without_source()
        self.objective.context.sourceless = is_sourceless

    def _check_can_train_without_source(self) -> None:
        """Refuse all but a trained classifier that adapts by self-training alone.

        If it has the class "unknown", it must have been trained with that class already.
        """
        unknown_index = self.objective.context.unknown
        if not self.trained_output_count:
            reason = "The model is not trained"
        elif not self.task.is_classification:
            reason = "A regression has no clusters to go by"
        elif self.self_training is None or self.objective.terms:
            reason = "Only method/recommended adapts without one"
        elif unknown_index is not None and unknown_index >= self.trained_output_count:
            reason = "Unknown rows are found by comparing with the source's"
        else:
            return
        # ``setting`` spells the name as the user would type it: as an argument, or as a flag.
        raise InputError(f"There is no source. {reason}. Give {setting('source')}.")

    # The network and its predictor

    def _build(
        self,
        output_count: int,
        schema: Schema | None = None,
        saved_backbone: dict[str, Any] | None = None,
    ) -> None:
        """Build the network and its loss terms, for some data or from a checkpoint."""
        self.network = build_network(
            self._objects.backbone,
            self.hparams,
            output_count,
            schema=schema,
            saved_backbone=saved_backbone,
            embeds_only=self.embeds_only,
        )
        self._build_objective()

    def _build_objective(self) -> None:
        self.objective = build_objective(self.network, self.task, self._objects, self.hparams)

    @property
    def _is_built(self) -> bool:
        return hasattr(self, "network")

    def _check_built(self) -> None:
        if not self._is_built:
            argument = self._training_task.output_count_argument
            raise InputError(f"Pass {argument} to the model, or fit it on a PairedDataModule.")

    @property
    def _known_output_count(self) -> int:
        """The number of outputs, without the one for ``unknown`` that an open-set model has."""
        output_count = self.network.head.out_features
        if self.hparams["open_set"]:
            return output_count - 1
        return output_count

    @property
    def _imported_classes(self) -> list[str]:
        """The classes of an imported classifier. For any other model the list is empty."""
        if not self._is_built:
            return []
        return self.network.backbone.description.get("classes", [])

    def _head_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that train outside the backbone, in an order that never changes.

        A saved optimiser knows them only by position. ``self`` comes last, and adds the layers of a
        user's subclass.
        """
        parameters: list[nn.Parameter] = []
        for module in (self.network.bottleneck, self.network.head, self.objective, self):
            parameters.extend(module.parameters())

        in_backbone = set(self.network.backbone.parameters())
        return [
            parameter
            for parameter in dict.fromkeys(parameters)  # Each once, at its first position.
            if parameter not in in_backbone and parameter.requires_grad
        ]

    def _predictor_for(self, inputs: Inputs) -> Predictor:
        """Return the ``predictor``, or before any fit a temporary one that takes such inputs."""
        self._check_built()
        if self._holder.predictor is not None:
            return self._holder.predictor
        # ``extended`` adds the class "unknown" if the model has ``open_set``.
        schema = self._infer_schema(inputs).extended(added=[], unknown=self.hparams["open_set"])
        return self._new_predictor(schema)

    def _new_predictor(self, schema: Schema) -> Predictor:
        predictor = Predictor(self.network, schema)
        if self.overrides_forward:  # Predictions must then go through that ``forward``.
            predictor.custom_model = self
        return predictor

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Size any lazy layers first, because weight averaging copies the module before a fit."""
        if self._fit_trainer() is not None and self._is_built and self.network.is_lazy:
            self.prepare_fit()

        # The rest is what ``deepcopy`` does by default.
        copy = type(self).__new__(type(self))
        memo[id(self)] = copy
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    # The Trainer

    def _running_trainer(self) -> Trainer | None:
        """Return the Trainer if it is fitting, validating, testing or predicting right now."""
        try:
            trainer = self.trainer
            return trainer if trainer.state.status == "running" else None
        except RuntimeError:  # The module has no Trainer.
            return None

    def _fit_trainer(self) -> Trainer | None:
        """Return the Trainer if it is fitting right now."""
        trainer = self._running_trainer()
        if trainer is not None and trainer.state.fn == "fit":
            return trainer
        return None


class _PredictorHolder:
    """Keeps the predictor from being a submodule, which would save the shared network twice."""

    predictor: Predictor | None = None


def _with_all_class_indices(schema: Schema, class_count: int) -> Schema:
    """Complete a source whose classes are 0, 1, 2 and so on, but stop short of ``class_count``.

    The user may have set ``num_classes`` above the number of classes that the source shows. A
    schema with any other class names is returned as it is.
    """
    all_names = _index_names(class_count)
    seen_count = len(schema.outputs)
    if schema.outputs != all_names[:seen_count]:
        return schema

    row_counts = schema.counts
    if row_counts:
        row_counts = row_counts + [0] * (class_count - seen_count)
    return replace(schema, outputs=all_names, counts=row_counts)


def _index_names(count: int) -> list[str]:
    """Return "0", "1" and so on, the names of outputs that have no other."""
    return [str(index) for index in range(count)]
