"""The module's constructor, and how its settings are saved in a checkpoint and restored.

Beside the weights, a checkpoint holds a "description" of the model under the key "ckb". That is
plain data: the task, the backbone, the network's architecture, the schema of the data (its classes,
shape and scaling) and the constructor's arguments. It is enough to build the same network again,
with no download and no pickle. Below, it is called ``saved``.

The constructor's documentation uses these terms:

- *The paper* is Luo and Ren, "Conditional Bures Metric for Domain Adaptation" (CVPR 2021). CKB is
  its conditional kernel Bures distance.
- The *recommended method* is self-training, in which a second model labels the target.
- A *pooled* bandwidth is the mean squared distance between the rows of both domains together.
- The backbone gives *embeddings*. The bottleneck turns those into *features*, which the head takes.

From ``NetworkModule`` come ``_build``, which makes the network and its loss terms, ``adopt``, which
adjusts them to a schema, and ``_objects``, the arguments that ``hparams`` can only describe.
"""

import inspect
import json
from collections.abc import Sequence
from typing import Any, Literal

import lightning
import torch
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn

from ckb_lightning.core.defaults import DEFAULT_EPSILON, DEFAULT_FALSE_UNKNOWN_RATE
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import task_named
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.kernels import Kernel
from ckb_lightning.labelling.student import Student
from ckb_lightning.losses import LossTerm
from ckb_lightning.modules.arguments import (
    ObjectArguments,
    check_method,
    describe_settings,
    resolve_settings,
)
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.modules.constructor_call import ConstructorCall
from ckb_lightning.modules.factories import OptimizerFactory, SchedulerFactory
from ckb_lightning.modules.tasks import training_task
from ckb_lightning.networks.backbones import missing_backbone_error
from ckb_lightning.prediction.checkpoints import Checkpoint, check_and_migrate
from ckb_lightning.prediction.predictor import describe_network
from ckb_lightning.prediction.subclasses import class_path
from ckb_lightning.self_training import SelfTraining
from ckb_lightning.storage.checkpoint_migration import (
    UNNAMED_SUBCLASS,
    migrate_description,
    migrate_optimizer,
)
from ckb_lightning.storage.shipped_configs import name_of_method

#: Loading puts the checkpoint's description in this attribute before it calls the constructor. It
#: cannot be an argument, because a subclass's constructor would not pass it on.
LOADING_ATTRIBUTE = "_loading"
#: The entry of a state dict that holds the description of a module that another one wraps.
_DESCRIPTION_KEY = "_ckb"


class ConfiguredModule(NetworkModule):
    """Takes the constructor's arguments, and saves and restores them with the network."""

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
        epsilon: float = DEFAULT_EPSILON,
        feature_kernel: Kernel | None = None,
        label_kernel: Kernel | None = None,
        hard_labels: bool = False,
        class_weights: Literal["balanced"] | dict[str, float] | None = None,
        warmup: float = 1 / 30,
        flip: bool | None = None,
        augmentation: Literal["none", "auto", "strong"] = "none",
        optimizer: Literal["adam", "sgd"] | OptimizerFactory = "adam",
        lr: float | None = None,
        backbone_lr_scale: float | None = None,
        head_lr_scale: float | None = None,
        weight_decay: float | None = None,
        schedule: Literal["constant", "inverse", "decay"] | SchedulerFactory | None = None,
        embedding_precision: Literal["auto", "float32", "bfloat16"] = "auto",
        open_set: bool = False,
        unfreeze: float = 0.0,
        false_unknown_rate: float = DEFAULT_FALSE_UNKNOWN_RATE,
        self_training: SelfTraining | None = None,
        schedule_interval: Literal["step", "epoch"] | None = None,
    ) -> None:
        """Set up a model. By default its objective, layers and optimiser are the paper's.

        Args:
            num_classes: The number of classes. By default it comes from a ``PairedDataModule``.
            backbone: What embeds the inputs: a timm name, a Hugging Face name, ``"lenet"``,
                ``"alexnet"``, an ``nn.Module``, ``"rocket"`` for signals, or None for vectors.
                Your own module is copied, and the copy that trains is ``network.backbone.module``.
            pretrained: Start a named backbone from its published weights.
            freeze_backbone: Keep the backbone's weights and statistics fixed. Image files are then
                embedded once, and cached.
            in_features: The width of the input vectors, or of a custom backbone's output. By
                default it comes from the first batch.
            bottleneck: The width of each layer between the backbone and the head. The last one's
                output is the features, which the loss terms see.
            layer_order: Whether the bottleneck has batch norm before each activation, as in the
                paper, or after it, as in the authors' code.
            batch_norm: The statistics that predictions use: the target's, or a running mix of both
                domains' as in the authors' code. Training is the same with either.
            losses: The terms that are added to the supervised loss, by name. With an empty dict and
                no ``self_training``, nothing adapts.
            alignment_weight: λ₂, a factor on the weight of every term that aligns the domains.
            epsilon: CKB's regulariser ε.
            feature_kernel: The kernel on the features. By default it is Gaussian, with a bandwidth
                pooled over both domains.
            label_kernel: The kernel on the labels. By default it is Gaussian, with a bandwidth
                pooled over both domains.
            hard_labels: Give the loss terms the target's predicted classes, not its probabilities.
            class_weights: How much each class counts in the loss, by its name; others count 1.
                With ``"balanced"``, every class of the source counts the same in total.
            warmup: How long to train on the source alone: a fraction of the run if below 1,
                otherwise a number of steps.
            flip: Mirror training images at random. By default that is done as in the paper: when
                image files are classified, unless the backbone is a LeNet or the model self-trains.
            augmentation: ``"strong"`` slightly warps, blurs and changes the gamma of training
                images. ``"auto"`` does so only when image files are classified, as it could change
                a regression's value, and a dataset's tensors may be anything.
            optimizer: The paper's Adam or SGD with Nesterov momentum, or your own: a class, a
                ``functools.partial`` or a function that makes an optimiser from parameter groups.
                An ``lr`` or a ``weight_decay`` that a partial has bound replaces the model's.
            lr: The base learning rate. By default it is 2e-4 for Adam, 1e-3 for SGD, and your own
                optimiser's rate for that. To fine-tune, the recommended method has its own defaults
                for this rate, its two scales and the weight decay.
            backbone_lr_scale: The backbone's multiple of ``lr``. By default it is 1 for SGD and
                otherwise 0.1, or the head's multiple if the backbone starts from random weights.
            head_lr_scale: The multiple of ``lr`` for every layer outside the backbone. By default
                it is 1.5 for Adam, 10 for SGD and 1 for your own optimiser.
            weight_decay: The optimiser's weight decay. By default it is 0.01 for Adam, 0.001 for
                SGD, and your own optimiser's for that.
            schedule: How the learning rate changes. ``"inverse"`` is (1 + 0.001 step)^-0.75, the
                default for SGD. ``"decay"`` falls linearly to 0 over the second half of the run. A
                class, a ``partial`` or a function makes your own scheduler from the optimiser.
            embedding_precision: The precision in which a large frozen backbone runs on a CPU.
                ``"auto"`` is bfloat16 if the processor has it.
            open_set: Add the class ``unknown``, for target rows that fit none of the source's
                classes. It needs ``self_training``.
            unfreeze: The fraction of the run for which a trainable backbone's weights are held
                fixed at first. If it is above 0, only the last third of one of timm's transformers
                ever learns.
            false_unknown_rate: With ``open_set``, about what fraction of the rows of known classes
                may be called unknown. A higher rate finds more of the truly unknown rows.
            self_training: The callback of the recommended method. With it, there are by default no
                ``losses``.
            schedule_interval: Whether your own scheduler counts steps or epochs. By default it
                counts epochs, as in Lightning, except for ``OneCycleLR`` and ``CyclicLR``.
        """
        # This must come first, while the only locals are the arguments and two of Python's own.
        given = dict(locals())
        del given["self"], given["__class__"]
        saved = vars(self).pop(LOADING_ATTRIBUTE, None)
        # This checks the arguments. Any that were left at their defaults take the saved values.
        settings = resolve_settings(given, self.task, constructor=ConfiguredModule, saved=saved)
        super().__init__(ObjectArguments.from_settings(settings))

        # Loading repeats the call of the outermost constructor, which may be a subclass's.
        frame = inspect.currentframe()
        assert frame is not None
        # This gives the arguments of each constructor on the call stack, with the outermost last.
        constructor_calls = collect_init_args(frame, [], classes=(ConfiguredModule,))
        self._call = ConstructorCall(
            outermost_arguments=constructor_calls[-1], base_arguments=given
        )
        self.save_hyperparameters(self._call.subclass_arguments | describe_settings(settings))

        self.register_state_dict_post_hook(_describe_if_wrapped)
        self.register_load_state_dict_pre_hook(_restore_if_wrapped)

        if saved is not None:
            self._restore(saved)
        elif num_classes is not None:
            output_count = num_classes
            if open_set:
                output_count += 1  # The class "unknown".
            self._build(output_count)
        # Otherwise the network is built when the data shows the number of outputs.

    def described_settings(self) -> dict[str, Any]:
        """Return this constructor's arguments as they are now, as plain data.

        The arguments that a subclass adds are left out.
        """
        current = {**self.hparams, **vars(self._objects)}
        names = inspect.signature(ConfiguredModule).parameters
        return describe_settings({name: current[name] for name in names if name in current})

    @property
    def method_name(self) -> str:
        """A name for how the model adapts, such as "ckb_mmd", "recommended" or "source_only"."""
        losses = self.described_settings()["losses"]
        unused = []
        if not self.task.is_classification:  # A regression leaves out the terms that need classes.
            unused = [name for name, term in self.loss_terms.items() if term.needs_classes]
        return name_of_method(losses, self_trains=self.self_training is not None, unused=unused)

    def call_arguments(self) -> dict[str, Any]:
        """Return the arguments that would make this model again, as far as they are plain data.

        They are those of the outermost constructor, which may be a subclass's.
        """
        return self._call.stored_arguments(self.described_settings())

    def _set_self_training(self, callback: SelfTraining) -> None:
        """Go on as if a callback that came with the Trainer had been given to the constructor."""
        self._objects.self_training = callback
        self.hparams.update(describe_settings(vars(self._objects)))
        # This refuses a callback that does not go with the loss terms, as the constructor would.
        check_method(self._objects.losses, callback, open_set=self.hparams["open_set"])

        if self._is_built:
            # Self-training changes the terms' shared context, so it is made again. Whether the fit
            # lacks a source is carried over, and ``adopt`` puts back what the schema had added.
            is_sourceless = self.objective.context.sourceless
            self._build_objective()
            self.objective.context.sourceless = is_sourceless
        if self.schema is not None:
            self.adopt(self.schema)

    # Saving

    def to_checkpoint(self) -> Checkpoint:
        """Return a checkpoint without a Trainer, and so without any optimiser."""
        weights = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        checkpoint = {"state_dict": weights, "pytorch-lightning_version": lightning.__version__}
        self.save_into(checkpoint)
        return checkpoint

    def save_into(self, checkpoint: Checkpoint) -> None:
        """Add the model's description and its constructor's arguments to a checkpoint."""
        settings = self.described_settings()
        checkpoint["hyper_parameters"] = self._call.stored_arguments(settings)
        forms = self._call.stored_forms()  # How each of a subclass's arguments is stored.

        # Weight averaging saves the weights of a wrapped copy, to which ``_describe_if_wrapped``
        # has added a description. The copy knows nothing of the run, so its description is dropped.
        weights = checkpoint["state_dict"]
        weights.pop(_DESCRIPTION_KEY, None)
        checkpoint["ckb"] = self._description() | {"settings": settings, "forms": forms}

        # Under self-training, the softmax temperature is fitted to the very weights that are saved.
        temperature = self.guidance.temperature(weights)
        if temperature is not None:
            checkpoint["ckb"]["temperature"] = temperature

    # Lightning's hook. If a subclass overrides it, ``TrainingChecks`` calls ``save_into`` instead.
    on_save_checkpoint = save_into

    def _description(self) -> dict[str, Any]:
        """Return all but the weights and the constructor's arguments, as plain data."""
        if self.schema is None:  # The model has seen no data, and so has no predictor.
            description = describe_network(self.network, self.task)
        else:
            description = self.predictor.description()
        return description | {"seed": self.seed, "module_class": class_path(self)}

    # Restoring

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Get ready for a checkpoint's weights, and bring an older one up to date in place.

        Lightning calls this hook when it resumes a fit, and so does our ``load_from_checkpoint``.
        """
        self._restore(check_and_migrate(checkpoint)["ckb"])
        if self.schema is not None:
            self.predictor.remember_fit_data(checkpoint)  # It notes how that fit read its data.
        # The oldest checkpoints left a subclass's layers out of the optimiser. This adds them.
        migrate_optimizer(checkpoint, n_head_parameters=len(self._head_parameters()))

        # Lightning has set up the data already, but it must be read by the restored schema.
        data = getattr(self._running_trainer(), "datamodule", None)
        if isinstance(data, DomainPair):
            self.use_data(data, fitting=self._fit_trainer() is not None)

    def _restore(self, saved: dict[str, Any]) -> None:
        """Build the network of a saved description, or check that the existing one suits it."""
        schema = Schema.from_dict(saved["schema"]) if saved["schema"] else None
        self._check_can_restore(saved, schema)

        architecture = saved["network"]
        # Lightning sets the data up first. An untrained model has then learnt an encoding of its
        # own from the source, which need not be as wide as the checkpoint's.
        has_other_width = schema and self.schema and schema.shape != self.schema.shape
        if not self._is_built or has_other_width:
            self._holder.predictor = None
            self._build(architecture["outputs"], saved_backbone=saved["backbone"])
        # A distilled network has the layers of a ``Student``, which ``_build`` does not make. If
        # the widths are the saved ones, the model has those layers already.
        is_distilled = architecture.get("layer_order") == "distilled"
        needs_new_layers = is_distilled and self.network.widths != architecture["widths"]
        if needs_new_layers:
            self._install_distilled_layers(architecture)
        self.seed = saved["seed"]
        self.trained_output_count = architecture["outputs"]

        backbone_description = self.network.backbone.description
        if "precision" in backbone_description:
            # A frozen backbone must embed in the precision that the saved layers were trained on.
            backbone_description["precision"] = saved["backbone"].get("precision")
        if schema is None:  # The model was saved before it had seen any data.
            return

        if needs_new_layers or schema != self.schema:
            # With the embeddings' saved width, ``adopt`` needs no sample of data to size the
            # layers.
            backbone_description["width"] = saved["backbone"]["width"]
            self.adopt(schema)
        self.predictor.restore(saved)  # It takes the calibration and the estimated accuracy.

    def _install_distilled_layers(self, architecture: dict[str, Any]) -> None:
        """Replace the bottleneck and the head by an untrained ``Student`` of the saved size.

        Where no backbone learns, the recommended method has no training loop. It labels the target
        once, and distils those labels into such a small network.
        """
        input_width, projection_width = architecture["widths"]
        student = Student(input_width, projection_width, architecture["outputs"])
        self.network.load_student(student)
        self._build_objective()

    @classmethod
    def check_task(cls, saved: dict[str, Any]) -> None:
        """Refuse a checkpoint's description if its task is not this class's.

        Raises:
            InputError: If the tasks differ. The message names the class to load it with.
        """
        if saved["task"] != cls.task.name:
            module_name = training_task(task_named(saved["task"])).module_name
            raise InputError(f"The checkpoint is for {saved['task']}. Load it with {module_name}.")

    def _check_can_restore(self, saved: dict[str, Any], schema: Schema | None) -> None:
        """Refuse a checkpoint of another task, backbone or classes than the model's."""
        self.check_task(saved)
        self._check_has_custom_code(saved)
        if not self._is_built:
            self._check_arguments_agree(saved, schema)
        if schema is not None and self.schema is not None:
            _check_same_outputs(schema, self.schema)

    def _check_has_custom_code(self, saved: dict[str, Any]) -> None:
        """Refuse a checkpoint that needs a backbone or a ``forward`` that this model lacks."""
        needs_backbone = saved["backbone"]["name"] == "custom"
        if needs_backbone and not isinstance(self._objects.backbone, nn.Module):
            raise missing_backbone_error()

        # This is the name of a subclass with its own forward, or None if there was none. It is
        # ``UNNAMED_SUBCLASS`` for an older checkpoint that shows only some subclass's layers, and
        # such a checkpoint is let through.
        subclass = saved.get("custom_forward")
        needs_forward = subclass not in (None, UNNAMED_SUBCLASS)
        if needs_forward and not self.overrides_forward:
            raise InputError(
                f"The checkpoint predicts through the forward of {subclass}. Load it with that "
                "class."
            )

    def _check_arguments_agree(self, saved: dict[str, Any], schema: Schema | None) -> None:
        """Refuse a ``num_classes`` or a ``backbone`` that differs from the checkpoint's."""
        # num_classes counts the source's classes, and not "unknown" or any that were added.
        added_count = int(self.hparams["open_set"])
        if schema is not None:
            added_count = len(schema.non_source_outputs)

        saved_arguments = {
            "num_classes": saved["network"]["outputs"] - added_count,
            "backbone": saved["backbone"]["name"],
        }
        for name, value in saved_arguments.items():
            if self.hparams[name] not in (None, value):
                raise InputError(f"The checkpoint's {name} is {value}, and it cannot be changed.")


def _check_same_outputs(saved: Schema, current: Schema) -> None:
    """Refuse a checkpoint with other outputs than the model's, apart from classes added later."""
    original_outputs = [name for name in saved.outputs if name not in saved.added]
    if current.outputs not in (saved.outputs, original_outputs):
        raise InputError(
            f"The checkpoint predicts {short_list(saved.outputs)}, but the model has "
            f"{short_list(current.outputs)}. Use the source that it was trained on."
        )


def _describe_if_wrapped(
    model: ConfiguredModule, state: dict[str, Tensor], prefix: str, _: object
) -> None:
    """Put a wrapped module's description among its weights, as the bytes of its JSON.

    Lightning calls no checkpoint hook of a module that is part of another.
    """
    is_wrapped = bool(prefix)
    if not (is_wrapped and model._is_built):
        return

    # The reference, a summary of the fit's data for detecting drift, is left out.
    description = model._description() | {"reference": None}
    json_bytes = bytearray(json.dumps(description).encode())
    # ``frombuffer`` only borrows the bytearray's memory, and the clone has memory of its own.
    state[prefix + _DESCRIPTION_KEY] = torch.frombuffer(json_bytes, dtype=torch.uint8).clone()


def _restore_if_wrapped(
    model: ConfiguredModule, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Build a wrapped module from the description among its weights, before those are loaded."""
    json_bytes = state.pop(prefix + _DESCRIPTION_KEY, None)
    if json_bytes is None:
        return

    saved = json.loads(bytes(json_bytes.tolist()))
    migrate_description(saved, state, prefix)  # It brings an older one up to date, in place.
    model._restore(saved)
