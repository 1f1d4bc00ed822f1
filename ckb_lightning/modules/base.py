"""The half of the LightningModule that sets it up: its settings, its network and its checkpoints.

``module.py`` has the other half, which trains.
"""

import inspect
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import lightning
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn

from ckb_lightning.core import run_length
from ckb_lightning.core.distributed import from_first
from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task
from ckb_lightning.core.tensors import Inputs, moved_to, select
from ckb_lightning.data.batches import Part
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.kernels import Kernel
from ckb_lightning.labelling.student import Student
from ckb_lightning.losses import Context, LossTerm
from ckb_lightning.modules import arguments
from ckb_lightning.modules.guidance import Guidance
from ckb_lightning.modules.objective import Objective
from ckb_lightning.modules.tasks import TASKS
from ckb_lightning.networks import Network, build_backbone
from ckb_lightning.networks.backbones import check_takes, missing_backbone
from ckb_lightning.networks.embedding import resolved_precision
from ckb_lightning.networks.heads import of_kind
from ckb_lightning.prediction.checkpoints import Checkpoint, up_to_date
from ckb_lightning.prediction.predictor import Predictor, describe_network
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.self_training.training_sample import first_batch
from ckb_lightning.storage import migrations


class NetworkModule(LightningModule):
    """Builds a network and its loss terms to suit the data, and saves and restores them.

    Attributes:
        network: Backbone, bottleneck and head. It is built once the number of outputs is known.
        objective: The loss terms, with their weights and starts.
        guidance: What a callback changes in a training step. By default that is nothing.
        seed: Of all that is random in training.
        learnt_outputs: How many outputs its weights have been trained for.
        warm_start: Whether that was in another run.
        embeds_only: Set it before the network is built, if no Trainer will train it. The bottleneck
            is then left out.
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
        unfreeze: float = 0.0,
        false_unknown_rate: float = 0.1,
        self_training: SelfTraining | None = None,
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
            losses: The terms that are added to the supervised loss, by name. An empty dict
                trains on the source only.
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
                needs ``self_training``.
            unfreeze: The share of the run for which a backbone that learns keeps its weights. If it
                is above 0, only the last third of one of timm's transformers ever learns.
            false_unknown_rate: With ``open_set``, about what share of the known rows may be called
                unknown. A higher one finds more of those that are.
            self_training: The callback of the recommended method. With it, there are by default no
                ``losses``.
        """
        given = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        saved = vars(self).pop("_loading", None)  # A checkpoint's description: nothing downloads.
        self._task = TASKS[self.task.name]
        settings = arguments.checked(given, self._task, NetworkModule, saved)
        self._objects = {name: settings[name] for name in arguments.OBJECTS}
        frame: Any = inspect.currentframe()
        outermost_call = collect_init_args(frame, [], classes=(NetworkModule,))[-1]
        self._call = arguments.Call(outermost_call, given)
        self.save_hyperparameters(self._call.values | arguments.plain(settings))

        self.guidance = Guidance()
        self.seed = torch.initial_seed()
        self.learnt_outputs = 0
        self.warm_start = False
        self.embeds_only = False
        self._held = _Held()
        self.register_state_dict_post_hook(_describe_if_wrapped)
        self.register_load_state_dict_pre_hook(_restore_if_wrapped)
        if saved is not None:
            self._restore(saved)
        elif settings["num_classes"] is not None:
            self._build(settings["num_classes"] + open_set)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits, or in regression values. Images are floats in [0, 1], and tables raw."""
        self._check_built()
        return self.network(inputs)

    @property
    def overrides_forward(self) -> bool:
        return type(self).forward is not NetworkModule.forward

    @property
    def predictor(self) -> Predictor:
        """The trained model, to predict with, save, export or monitor. It shares the network."""
        if self._held.predictor is None:
            state = "has not been fitted here" if self.learnt_outputs else "is not trained"
            raise InputError(f"The model {state}. Fit it, or use load_from_checkpoint.")
        return self._held.predictor

    @property
    def schema(self) -> Schema | None:
        """The classes, columns and scaling, once it has seen data or a checkpoint."""
        return None if self._held.predictor is None else self._held.predictor.schema

    @property
    def self_training(self) -> SelfTraining | None:
        return self._objects["self_training"]

    @property
    def class_weights(self) -> list[float] | None:
        """Each class's weight in the loss, if the user gave any."""
        weights = self.objective.context.class_weights
        return None if weights is None else weights.tolist()

    @property
    def has_fixed_backbone(self) -> bool:
        """Whether the backbone has nothing to learn. That is known before it is built."""
        backbone = self._objects["backbone"]
        if hasattr(self, "network"):
            return self.objective.context.fixed_embeddings
        if isinstance(backbone, nn.Module) and not _learns(backbone):
            return True
        return self.hparams["freeze_backbone"] or backbone in (None, "none", "rocket")

    def run_length(self) -> int:
        """Return the number of steps that the run is scheduled for."""
        trainer = self._fit_trainer()
        return run_length.OPEN_ENDED if trainer is None else run_length.run_length(trainer)

    def adaptation_starts(self) -> dict[str, int]:
        """Return the first step of each term that uses the target, by name."""
        length, objective = self.run_length(), self.objective
        starts = {name: objective.start(term, length) for name, term in objective.terms.items()}
        return starts | self.guidance.starts(length)

    def _running_trainer(self) -> Trainer | None:
        try:
            return self.trainer if self.trainer.state.status == "running" else None
        except RuntimeError:  # It has none.
            return None

    def _fit_trainer(self) -> Trainer | None:
        trainer = self._running_trainer()
        return trainer if trainer and trainer.state.fn == "fit" else None

    # Building the network to suit the data

    def use_data(self, data: DomainPair, fitting: bool = False) -> None:
        """Take the schema from the source, unless there is one, and have the data read by it.

        A ``PairedDataModule`` calls this as it is set up.
        """
        if self.schema is None and (data.source is not None or self._given_classes):
            backbone = self._objects["backbone"]
            self._adopt_source(data.infer_schema(self.task, backbone, self._given_classes))
        if self.schema is None:
            return
        trainer = self._running_trainer()
        is_wrapped = trainer is not None and trainer.lightning_module is not self
        self.predictor.attach(data, embeds=not is_wrapped)  # A wrapper may want the images.
        if fitting:
            self.adopt(data.add_classes(self.warm_start))
            self.network.sources.keep(self.network, data.source_count)
            self._set_sourceless(data.source is None)

    def prepare_fit(self) -> None:
        """Give every layer its size, and every rank the same seed."""
        self._check_built()
        self.seed = from_first(self.seed)
        if self.network.is_lazy and (parts := first_batch(self.trainer)):
            self.adopt_batch(*parts)

    def adopt(self, schema: Schema, sample: Inputs | None = None) -> None:
        """Fit the network to the data that ``schema`` describes, adding outputs for new classes."""
        name = self._objects["backbone"]
        if schema.kind != "texts":  # Only a backbone's own files say whether it reads texts.
            check_takes(name, "signals" if name == "rocket" else "images", schema)
        if not hasattr(self, "network"):
            self._build(len(schema.outputs), schema)
        check_takes(name, self.network.backbone.description.get("takes", "images"), schema)
        self.network.backbone.check_built_for(schema)
        self._match_outputs(schema)
        self.network.adopt(schema, sample)
        if self._given_classes and (sample is not None or schema.kind != "tensors"):
            self.network.try_out(schema, sample)

        if self._held.predictor is None:
            self._held.predictor = self._new_predictor(schema)
        self.predictor.schema = schema
        context = self.objective.context
        context.foreign = schema.foreign
        context.unknown = schema.unknown_index if self.hparams["open_set"] else None
        context.class_weights = None
        if self.hparams["class_weights"] is not None:
            context.class_weights = self._task.class_weights(self.hparams["class_weights"], schema)

    def adopt_batch(self, source: Part | None, target: Part | None) -> None:
        """Learn from a batch of the user's loaders the inputs' form, and if there is a source."""
        self._check_built()
        if (part := source or target) is None:
            raise InputError("The batch's source is None, so it has no loss. Skip such a batch.")
        if self.schema is None:
            sample = moved_to(self.network.head.weight, select(part.inputs, slice(2)))
            self._adopt_source(self._schema_of(part.inputs), sample)
        self._set_sourceless(source is None)

    def _predictor_for(self, inputs: Inputs) -> Predictor:
        """Return the ``predictor``, or before any fit a passing one that takes such inputs."""
        self._check_built()
        if self._held.predictor is not None:
            return self._held.predictor
        return self._new_predictor(self._schema_of(inputs).extended([], self.hparams["open_set"]))

    def _new_predictor(self, schema: Schema) -> Predictor:
        predictor = Predictor(self.network, schema)
        if self.overrides_forward:
            predictor.custom_model = self
        return predictor

    def _schema_of(self, inputs: Inputs) -> Schema:
        """Return what a batch of inputs shows of the data, if no DataModule describes it."""
        shape = list(getattr(inputs, "shape", ()))[1:]
        count = self.network.head.out_features - self.hparams["open_set"]
        names = self._given_classes or [str(number) for number in range(count)]
        return Schema(self.task, "tensors", shape, names)

    def _adopt_source(self, schema: Schema, sample: Inputs | None = None) -> None:
        """Call ``adopt`` for a source's own schema, which may lack the highest class indices."""
        is_open = self.hparams["open_set"]
        count = self.network.head.out_features - is_open if hasattr(self, "network") else 0
        indices = [str(index) for index in range(count)]
        if self.task.is_classification and schema.outputs == indices[: len(schema.outputs)]:
            lacking = [0] * (count - len(schema.outputs))
            counts = schema.counts and schema.counts + lacking
            schema = replace(schema, outputs=indices, counts=counts)
        self.adopt(schema.extended([], is_open), sample)

    def _match_outputs(self, schema: Schema) -> None:
        count, wanted = self.network.head.out_features, len(schema.outputs)
        if wanted - len(schema.foreign) <= count < wanted:
            self.network.add_outputs(wanted)
            self._build_objective()
        elif count != wanted:
            raise InputError(
                f"The model has {count} outputs, but the source has {wanted}: "
                f"{listing(schema.outputs)}. Leave the number out, and it comes from the data."
            )

    def _set_sourceless(self, is_sourceless: bool) -> None:
        if is_sourceless and not self.objective.context.sourceless:
            self._check_can_do_without_source()
        self.objective.context.sourceless = is_sourceless

    def _check_can_do_without_source(self) -> None:
        unknown = self.objective.context.unknown
        if not self.learnt_outputs:
            reason = "The model is not trained"
        elif not self.task.is_classification:
            reason = "A regression has no clusters to go by"
        elif self.self_training is None or self.objective.terms:
            reason = "Only method/recommended adapts without one"
        elif unknown is not None and unknown >= self.learnt_outputs:
            reason = "Unknown rows are found by comparing with the source's"
        else:
            return
        raise InputError(f"There is no source. {reason}. Give {setting('source')}.")

    def _build(
        self, outputs: int, schema: Schema | None = None, saved: dict[str, Any] | None = None
    ) -> None:
        """Make the network, for the data of a ``schema`` or with a ``saved`` kind of backbone."""
        settings, shape = self.hparams, schema.shape if schema else []
        backbone = build_backbone(
            self._objects["backbone"],
            pretrained=settings["pretrained"],
            size=shape[1:] if len(shape) == 3 else None,
            saved=saved,
            channels=shape[0] if len(shape) > 1 else None,
            columns=len(schema.columns) if schema and schema.kind == "texts" else 0,
        )
        facts, is_frozen = backbone.description, settings["freeze_backbone"]
        facts["width"] = facts["width"] or settings["in_features"]
        if saved is None and is_frozen:
            facts["precision"] = resolved_precision(settings["embedding_precision"])
        if settings["unfreeze"] and settings["pretrained"]:
            backbone.freeze_early_blocks()  # Even at 1e-5, training those wrecks DINOv2's features.
        if self.embeds_only:
            self.network = Network.for_embedding(backbone, outputs)
        else:
            widths = arguments.as_widths(settings["bottleneck"])
            self.network = Network(backbone, widths, outputs, settings["layer_order"], is_frozen)
        self._build_objective()

    def _build_objective(self) -> None:
        network, objects, settings = self.network, self._objects, self.hparams
        self_trains = self.self_training is not None
        if settings["batch_norm"] == "target" and (objects["losses"] or self_trains):
            network.keep_statistics_apart()
        facts = network.backbone.description
        for term in objects["losses"].values():
            if term.head and self.task.is_classification:  # It stays, as the weights suit it.
                facts["classifier"] = term.head
        network.head = of_kind(network.head, facts.get("classifier"))

        learns = _learns(network.backbone)
        is_pretrained = isinstance(objects["backbone"], str) and settings["pretrained"]
        is_gentle = (self_trains and network.backbone.is_normed) or settings["unfreeze"] > 0
        context = Context(
            network.head.in_features,
            network.head.out_features,
            self.task.is_classification,
            settings["epsilon"],
            objects["feature_kernel"],
            objects["label_kernel"],
            fixed_embeddings=not learns,
            fine_tunes=learns and is_pretrained and is_gentle,
            head=network.head,
        )
        self.objective = Objective(objects["losses"], context, settings).to(network.head.weight)

    def _take_self_training(self, callback: SelfTraining) -> None:
        """Go on as if a callback that came with the Trainer had been the argument."""
        self._objects["self_training"] = callback
        self.hparams.update(arguments.plain(self._objects))
        arguments.check_method(self._objects["losses"], callback, self.hparams["open_set"])
        if hasattr(self, "network"):
            is_sourceless = self.objective.context.sourceless
            self._build_objective()
            self.objective.context.sourceless = is_sourceless
        if self.schema is not None:
            self.adopt(self.schema)

    def _check_built(self) -> None:
        if not hasattr(self, "network"):
            argument = "num_classes" if self.task.is_classification else "num_outputs"
            raise InputError(f"Pass {argument} to the model, or fit it on a PairedDataModule.")

    def _head_parameters(self) -> list[nn.Parameter]:
        """Return all that trains outside the backbone, in an order that never changes."""
        parts = self.network.bottleneck, self.network.head, self.objective, self
        in_backbone = set(self.network.backbone.parameters())
        ordered = dict.fromkeys(parameter for part in parts for parameter in part.parameters())
        return [x for x in ordered if x not in in_backbone and x.requires_grad]

    @property
    def _given_classes(self) -> list[str]:
        """The classes of a classifier that was trained elsewhere."""
        if not hasattr(self, "network"):
            return []
        return self.network.backbone.description.get("classes", [])

    # Checkpoints

    def plain_settings(self) -> dict[str, Any]:
        """Return this class's arguments as they are now, as plain data."""
        return arguments.plain({**self.hparams, **self._objects}, NetworkModule)

    def to_checkpoint(self) -> Checkpoint:
        """Return a checkpoint without a Trainer, and so without any optimiser."""
        weights = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        checkpoint = {"state_dict": weights, "pytorch-lightning_version": lightning.__version__}
        self.save_into(checkpoint)
        return checkpoint

    def save_into(self, checkpoint: Checkpoint) -> None:
        """Add the model's description and its arguments to a checkpoint."""
        settings = self.plain_settings()
        checkpoint["hyper_parameters"], forms = self._call.stored(settings)
        # Averaged weights come from a wrapped copy, which knows nothing of the run.
        checkpoint["state_dict"].pop("_ckb", None)
        checkpoint["ckb"] = self._description() | {"settings": settings, "forms": forms}
        if (temperature := self.guidance.temperature(checkpoint["state_dict"])) is not None:
            checkpoint["ckb"]["temperature"] = temperature

    on_save_checkpoint = save_into

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._restore(up_to_date(checkpoint)["ckb"])
        if self.schema is not None:
            self.predictor.remember_fit_data(checkpoint)
        migrations.optimizer(checkpoint, len(self._head_parameters()))
        data = getattr(self._running_trainer(), "datamodule", None)
        if isinstance(data, DomainPair):
            self.use_data(data, self._fit_trainer() is not None)

    def _description(self) -> dict[str, Any]:
        if self.schema is None:
            return describe_network(self.network, self.task) | {"seed": self.seed}
        return self.predictor.description() | {"seed": self.seed}

    def _restore(self, saved: dict[str, Any]) -> None:
        """Build the network that a ``_description`` describes, or check that this is it."""
        schema = saved["schema"] and Schema.from_dict(saved["schema"])
        self._check_suits(saved, schema)
        architecture = saved["network"]
        if not hasattr(self, "network"):
            self._build(architecture["outputs"], saved=saved["backbone"])
        is_distilled = architecture.get("layer_order") == "distilled"
        is_rebuilt = is_distilled and self.network.widths != architecture["widths"]
        if is_rebuilt:
            width, axes = architecture["widths"]
            self.network.take_student(Student(width, axes, architecture["outputs"]))
            self._build_objective()
        self.seed, self.learnt_outputs = saved["seed"], architecture["outputs"]
        facts = self.network.backbone.description
        if "precision" in facts:  # The cache must match the weights.
            facts["precision"] = saved["backbone"].get("precision")
        if schema is None:
            return
        if is_rebuilt or schema != self.schema:
            facts["width"] = saved["backbone"]["width"]
            self.adopt(schema)
        self.predictor.restore(saved)

    @classmethod
    def check_task(cls, saved: dict[str, Any]) -> None:
        """Refuse a checkpoint's description if it is of the other task than this class's."""
        if saved["task"] != cls.task.name:
            right = "CKBRegressor" if saved["task"] == "regression" else "CKBClassifier"
            raise InputError(f"The checkpoint is for {saved['task']}. Load it with {right}.")

    def _check_suits(self, saved: dict[str, Any], schema: Schema | None) -> None:
        """Refuse a checkpoint of another task, backbone or classes than the model's."""
        self.check_task(saved)
        backbone = saved["backbone"]["name"]
        if backbone == "custom" and not isinstance(self._objects["backbone"], nn.Module):
            raise missing_backbone()
        subclass = saved.get("custom_forward")
        if subclass not in (None, migrations.UNNAMED_SUBCLASS) and not self.overrides_forward:
            raise InputError(
                f"The checkpoint predicts through the forward of {subclass}. Load it with that "
                "class."
            )
        if not hasattr(self, "network"):
            added = len(schema.foreign) if schema else self.hparams["open_set"]
            stored = {"num_classes": saved["network"]["outputs"] - added, "backbone": backbone}
            for name, value in stored.items():
                if self.hparams[name] not in (None, value):
                    raise InputError(
                        f"The checkpoint's {name} is {value}, and it cannot be changed."
                    )
        if schema is not None and self.schema is not None:
            of_source = [name for name in schema.outputs if name not in schema.added]
            if self.schema.outputs not in (schema.outputs, of_source):
                raise InputError(
                    f"The checkpoint predicts {listing(schema.outputs)}, but the model has "
                    f"{listing(self.schema.outputs)}. Use the source that it was trained on."
                )


class _Held:
    """Keeps the predictor from being registered as a submodule, as it has the same network."""

    predictor: Predictor | None = None


def _learns(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _describe_if_wrapped(model: NetworkModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Lightning calls no hook of a wrapped module, so its description goes among its weights."""
    if prefix and hasattr(model, "network"):
        text = json.dumps(model._description() | {"reference": None})
        state[f"{prefix}_ckb"] = torch.frombuffer(
            bytearray(text.encode()), dtype=torch.uint8
        ).clone()


def _restore_if_wrapped(model: NetworkModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (text := state.pop(f"{prefix}_ckb", None)) is not None:
        saved = json.loads(bytes(text.tolist()))
        migrations.description(saved, state, prefix)
        model._restore(saved)
