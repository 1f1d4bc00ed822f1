"""The LightningModule."""

import copy
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import IO, Any, ClassVar, Literal, Self

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only
from torchmetrics import Metric

from ckb_lightning.distributed import gather
from ckb_lightning.errors import InputError, first_line, listing, warn
from ckb_lightning.files import StrPath
from ckb_lightning.functional._arguments import upcast
from ckb_lightning.kernels import Kernel
from ckb_lightning.labelling import trust
from ckb_lightning.losses import Context, DomainOutput, LossTerm
from ckb_lightning.losses.term import CleanView
from ckb_lightning.modules import checkpoints, predictions, starting
from ckb_lightning.modules.batches import (
    Part,
    by_domain,
    evaluation_parts,
    fingerprints,
    is_sourceless,
    like,
    training_parts,
)
from ckb_lightning.modules.lifecycle import Lifecycle
from ckb_lightning.modules.logs import log_scores, log_step
from ckb_lightning.modules.objective import Objective
from ckb_lightning.modules.optimizers import build_optimizer
from ckb_lightning.modules.settings import RemembersCall, Settings
from ckb_lightning.modules.tasks import TASKS, check_level
from ckb_lightning.networks import Network, Outputs, build_backbone
from ckb_lightning.networks.augmentation import augment
from ckb_lightning.networks.backbones import check_takes
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.networks.heads import grown
from ckb_lightning.networks.network import evaluating
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.schema import Needs, Schema, Supplier, Task

_WRAPPED_STATE = "_ckb"


class AdaptationModule(RemembersCall, LightningModule):
    """All that ``CKBClassifier`` and ``CKBRegressor`` do.

    The network is built as soon as its sizes are known: from the arguments, the data or a
    checkpoint. A subclass may override any hook without calling ours, except
    ``on_validation_epoch_end`` and ``on_test_epoch_end``, which log the scores.
    """

    task: ClassVar[Task]
    network: Network
    objective: Objective
    #: Classes, columns and scaling. It is None until the model has seen data or a checkpoint.
    schema: Schema | None

    def __init__(
        self,
        num_outputs: int | None = None,
        backbone: str | nn.Module | None = "resnet50",
        *,
        pretrained: bool = True,
        freeze_backbone: bool = False,
        in_features: int | None = None,
        bottleneck: Sequence[int] | int = (1024, 512),
        layer_order: Literal["norm_first", "activation_first"] = "norm_first",
        batch_norm: Literal["mixed", "target"] = "mixed",
        losses: dict[str, LossTerm] | None = None,
        alignment_weight: float = 1.0,
        epsilon: float = 1e-2,
        feature_kernel: Kernel | None = None,
        label_kernel: Kernel | None = None,
        hard_labels: bool = False,
        class_weights: Literal["balanced"] | dict[str, float] | None = None,
        warmup: float = 1 / 30,
        flip: bool | None = None,
        augmentation: Literal["none", "strong"] = "none",
        optimizer: Literal["adam", "sgd"] = "adam",
        lr: float | None = None,
        backbone_lr_scale: float | None = None,
        head_lr_scale: float | None = None,
        weight_decay: float | None = None,
        schedule: Literal["constant", "inverse", "decay"] | None = None,
        embedding_precision: Literal["auto", "float32", "bfloat16"] = "auto",
        open_set: bool = False,
    ) -> None:
        """The defaults are the paper's.

        Args:
            num_outputs: By default it comes from a ``PairedDataModule``.
            backbone: A timm name, a Hugging Face name, ``"lenet"``, ``"alexnet"``, an
                ``nn.Module``, ``"rocket"`` for signals, or None for vectors.
            pretrained: Start a named backbone from its published weights.
            freeze_backbone: Keep its weights and statistics fixed. Image files are then embedded
                once, and cached.
            in_features: The width of the vectors, or of a custom backbone's output. By default it
                comes from the first batch.
            bottleneck: The width of each layer. The loss terms see the last.
            layer_order: Batch norm before the activation, as in the paper, or after it, as in the
                authors' code.
            batch_norm: The statistics that predictions use: a running mix of both domains', as in
                the authors' code, or the target's alone. Source-only training uses the source's.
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
            flip: Mirror training images at random. By default, on for image files unless the
                backbone is a LeNet.
            augmentation: ``"strong"`` warps, blurs and changes the gamma of training images.
            optimizer: Adam, or SGD with Nesterov momentum.
            lr: The base rate. By default 2e-4 for Adam and 1e-3 for SGD. To fine-tune, the
                recommended recipe has its own defaults for this and the next three.
            backbone_lr_scale: The backbone's multiple of it. By default 0.1 for Adam and 1 for SGD,
                or the head's if the backbone starts from random weights.
            head_lr_scale: Every other layer's multiple. By default 1.5 for Adam and 10 for SGD.
            weight_decay: By default 0.01 for Adam and 0.001 for SGD.
            schedule: ``"inverse"`` is (1 + 0.001 step)^-0.75, the default for SGD. ``"decay"``
                falls linearly to 0 over the second half of the run.
            embedding_precision: Of a large frozen backbone on a CPU. ``"auto"`` is bfloat16 if the
                processor has it, unless some of the images are already cached in float32.
            open_set: Add the class ``unknown``, for target rows that fit none of the source's. It
                needs the terms of ``method/recommended``.
        """
        values = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        self._task, self.schema, self._seed = TASKS[self.task], None, torch.initial_seed()
        self._metrics: dict[str, Metric] = {}
        self._answered: dict[str, str] = {}
        self._trained = False
        if open_set and self.task == "regression":
            raise InputError("A regression has no classes, known or unknown. Leave open_set out.")
        values["losses"] = self._task.default_losses() if losses is None else losses
        self._settings = Settings(values, type(self), vars(self).pop("_call"))
        self.save_hyperparameters(self._settings.initial_hparams())
        self.register_state_dict_post_hook(_describe_if_wrapped)
        if (saved := vars(self).pop("_loading", None)) is not None:
            self._restore(saved)
        elif num_outputs is not None:
            self._build(num_outputs + open_set)

    def forward(self, inputs: Any) -> Tensor:
        """Logits, or in regression values. Images are floats in [0, 1], and tables are raw."""
        self._check_built()
        return self.network(inputs)

    # Training

    def compute_loss(
        self, batch: Mapping[str, Any], step: int | None = None, steps: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the unweighted value of each active term by name. Nothing is logged.

        Args:
            batch: ``{"source": (inputs, labels), "target": inputs}``. To train on true labels of
                some target rows, add ``"target_labels"``, with -1 or NaN for the other rows. With
                several sources, ``"source_ids"`` numbers each source row's from 0. A trained model
                may be given no ``"source"``.
            step: With ``steps``, the place in a run, which decides whether the warm-up is over.
                By default it is the Trainer's, and outside a fit every term is active.
            steps: The length of that run.
        """
        source, target = training_parts(batch, self._several)
        if target is not None and is_sourceless(batch):
            return self._loss_without_source(target, self._begin_step(target, step, steps, True))
        if source is None or source.labels is None:
            raise InputError("The batch's source is None, so it has no loss. Skip such a batch.")
        step = self._begin_step(source, step, steps)
        labels = self._task.dense_labels(source.labels, self.network)
        labels = upcast(labels.to(self.network.head.weight.dtype))
        answers = None
        if target is not None and target.labels is not None:
            answers = self._task.dense_answers(target.labels, self.network).to(labels)
            if not self.objective.terms:  # The rest of the target stays out of the network.
                rows = answers.isfinite().all(1)
                labels = torch.cat([labels, answers[rows]])
                source = Part(tree_map(lambda s, t: torch.cat([s, t[rows]]), source[0], target[0]))
        with self.network.on_source(source.origins):
            s = self._forward(source, self.objective.source_weights(labels))
        scores = self.objective.source_scores(s.scores.to(labels.dtype))
        weights = self.objective.context.class_weights, self.objective.usage(source.origins)
        supervised = self._task.supervised_loss(scores, labels, *weights)
        if target is None or not self.objective.terms:
            return supervised + self.objective.idle(), {"supervised": supervised}
        t, known = self._forward(target), _gathered(s, labels)
        known.origins = None if source.origins is None else gather(source.origins)
        views = partial(self._views, target, t, source, s)
        adaptation, terms = self._adaptation(known, t, answers, step, views)
        return supervised + adaptation, {"supervised": supervised} | terms

    def _loss_without_source(
        self, target: Part, step: int | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        with self.evaluating() if self.objective.waits else nullcontext():
            t = self._forward(target)
        answers = target.labels
        if answers is not None:
            answers = self._task.dense_answers(answers, self.network).to(upcast(t.scores))
        adaptation, terms = self._adaptation(
            None, t, answers, step, partial(self._views, target, t)
        )
        return adaptation + 0 * t.scores.sum(), terms

    def _adaptation(
        self,
        source: DomainOutput | None,
        t: Outputs,
        answers: Tensor | None,
        step: int | None,
        views: Any,
    ) -> tuple[Any, dict[str, Tensor]]:
        """The objective's terms, and the loss on the target's answers."""
        guesses = self._task.pseudo_labels(upcast(t.scores.detach()), self._settings["hard_labels"])
        target, own = _gathered(t, guesses), {}
        if answers is not None:
            target.answers = gather(answers)
            own["target_supervised"] = self._task.answers_loss(t.scores.to(answers), answers)
        total, terms = self.objective(source or target, target, step, views)
        return sum(own.values(), total), own | terms

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor | None:
        if isinstance(batch, Mapping) and batch.get("source", ()) is None:
            return None  # A CombinedLoader has run out of labelled rows.
        loss, terms = self.compute_loss(batch)
        log_step(self._trainer, {"loss": loss, **terms})
        return loss

    def configure_optimizers(self) -> Any:
        """One optimiser. Every parameter outside the backbone has the head's rate."""
        self._follow_hparams()
        # Lightning cannot clip a fused optimiser's gradients under mixed precision.
        fused = self._trainer is None or not self.trainer.gradient_clip_val
        if self._trainer and getattr(self.trainer.precision_plugin, "scaler", None) is not None:
            # If the scaler skips the first step, fused SGD goes on with uninitialised momentum.
            fused = fused and self._settings["optimizer"] != "sgd"
        groups = self.network.backbone.parameters(), self._head_parameters()
        self._brief_terms()
        fine_tunes = self.objective.context.fine_tunes
        return build_optimizer(
            *groups, self._settings, lambda: self.objective.steps, fused, fine_tunes
        )

    def _head_parameters(self) -> list[nn.Parameter]:
        """In an order that does not depend on when the network was built."""
        parts = self.network.bottleneck, self.network.head, self.objective, self
        backbone = set(self.network.backbone.parameters())
        ordered = dict.fromkeys(p for part in parts for p in part.parameters())
        return [p for p in ordered if p not in backbone and p.requires_grad]

    def _begin_step(
        self, source: Part, step: int | None, steps: int | None, sourceless: bool = False
    ) -> int | None:
        self._check_built()
        self._follow_hparams()
        self._meet_batch(source)
        self._note_source(sourceless)
        if (step is None) != (steps is None):
            raise InputError("compute_loss takes step and steps together. Give both, or neither.")
        if steps is not None:
            self.objective.plan(steps)
        elif (trainer := self._trainer) and trainer.state.stage and trainer.state.fn == "fit":
            if not self.objective.planned:  # The Tuner runs without callbacks.
                self._plan(trainer, quietly=True)
            return trainer.global_step
        return step

    def _note_source(self, gone: bool) -> None:
        """Refuse what cannot be done without one."""
        objective = self.objective
        if gone and not objective.context.sourceless:
            others = [n for n, t in objective.terms.items() if not (t.polls or t.votes)]
            reasons = {
                "The model is not trained": not self._trained,
                "A regression has no clusters to go by": self.task == "regression",
                "Only method/recommended adapts without one": not objective.polls or others,
                "Unknown rows are found by comparing with the source's": self._settings["open_set"],
            }
            for reason in (reason for reason, holds in reasons.items() if holds):
                raise InputError(f"There is no source. {reason}. Give --data.source.")
        objective.context.sourceless = gone

    def _plan(self, trainer: Trainer, quietly: bool = False) -> None:
        self._follow_hparams()
        objective, steps = self.objective, trainer.estimated_stepping_batches
        # A run with no set length is scheduled as if it had 3,000 steps.
        objective.plan(int(steps) if 0 < steps < float("inf") else 3000)
        objective.planned = True
        objective.context.target_size = getattr(trainer.train_dataloader, "targets", None)
        self._brief_terms()
        late = [name for name, start in objective.starts.items() if start >= objective.steps]
        if late and not quietly:
            warn(
                f"The run ends after {objective.steps} steps, before adaptation by "
                f"{', '.join(late)} starts. Lower the warmup, or the term's start."
            )

    def _brief_terms(self) -> None:
        context, backbone, name = (
            self.objective.context,
            self.network.backbone,
            self._settings["backbone"],
        )
        learns = any(parameter.requires_grad for parameter in backbone.parameters())
        context.fixed_embeddings, context.seed = not learns, self._seed
        pretrained = isinstance(name, str) and self._settings["pretrained"]
        normed = any(hasattr(layer, "running_mean") for layer in backbone.modules())
        polls = any(term.polls for term in self.objective.terms.values())
        context.fine_tunes = polls and learns and pretrained and normed
        if (schema := self.schema) is not None:
            given, opens = self._settings["class_weights"], self._settings["open_set"]
            context.class_weights = (
                None if given is None else self._task.class_weights(given, schema)
            )
            context.foreign = schema.foreign
            context.unknown = (
                schema.outputs.index(schema.unknown) if opens and schema.unknown else None
            )

    def _forward(self, part: Part, weights: Tensor | None = None) -> Outputs:
        inputs, settings = part.inputs, self._settings
        if self.training and _are_images(inputs):
            flip = settings["flip"]
            if flip is None:
                files = self.schema is not None and self.schema.kind == "images"
                flip = files and settings["backbone"] != "lenet"
            inputs = augment(inputs, settings["augmentation"], flip)
        # A single row has no batch statistics, and so takes the running ones.
        with self.evaluating() if part.rows == 1 else nullcontext():
            return self._stages(inputs, weights)

    def _stages(self, inputs: Any, weights: Tensor | None = None) -> Outputs:
        """The network's outputs. If a subclass overrides ``forward``, the scores are its result."""
        if type(self).forward is AdaptationModule.forward:
            return self.network.stages(inputs, weights)
        with self.network.recording() as seen:
            scores = self.network.labels(self.forward(inputs))
        if not seen:
            raise InputError("A subclass's forward must call super().forward or self.network.")
        return seen[-1]._replace(scores=scores)

    @torch.no_grad()
    def _views(
        self, target: Part, t: Outputs, source: Part | None = None, s: Outputs | None = None
    ) -> list[CleanView]:
        """The source's and the target's. With no source, both are the target's."""
        if _are_images(target.inputs):
            with self.evaluating():
                t = self._stages(target.inputs)
                if source is not None:
                    with self.network.on_source(source.origins):
                        s = self._stages(source.inputs)
        views = [
            CleanView(
                gather(fingerprints(part.inputs)), *(gather(x.detach().float()) for x in found)
            )
            for part, found in ((source, s), (target, t))
            if part is not None and found is not None
        ]
        return [views[0], views[-1]]

    # Scoring and predicting

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A batch that names no domain is the source's."""
        for domain, part in evaluation_parts(batch, dataloader_idx, self._trainer, self._several):
            self._score(domain, part, label_free=True)

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            log_scores(self._trainer, "val", self._scores())

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A batch that names no domain is the target's."""
        for domain, part in evaluation_parts(
            batch, dataloader_idx, self._trainer, self._several, "target"
        ):
            if domain == "target":
                self._score(domain, part, label_free=False)

    def on_test_epoch_end(self) -> None:
        if not self._metrics or not self._metrics["target"].update_called:
            raise InputError("Testing needs the target's (inputs, labels). Without them, predict.")
        log_scores(self._trainer, "test", self._metrics["target"].compute())

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """The validation scores over ``batches``, without a Trainer."""
        self._metrics = {}
        with torch.no_grad(), self.evaluating():
            for batch in batches:
                for domain, part in by_domain(batch, "source", self._several).items():
                    self._score(domain, part, label_free=True)
        return {f"val/{name}": float(value) for name, value in self._scores().items()}

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """A dict of ``predictions``, ``embeddings``, and for classes their probabilities."""
        parts = by_domain(batch, "target", self._several)
        outputs = self._infer(parts.get("target") or parts["source"])
        return {**self._task.decode(outputs.scores, self.network), "embeddings": outputs.features}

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
        if self.schema is None:
            raise InputError("The model is not trained. Fit it, or use load_from_checkpoint.")
        if self._several:
            raise InputError("A sample has several inputs. Use predict_step, or Trainer.predict.")
        with torch.no_grad(), self.evaluating():
            found = predictions.predict(
                self.predict_step, self.schema, data, ReadOptions(**reading)
            )
        if interval is not None:
            reach = self.radius(interval)
            found.low, found.high = found.predictions - reach, found.predictions + reach
        return found

    def radius(self, level: float) -> Tensor:
        """How far an interval that holds ``level`` of the true values reaches, by the panel."""
        check_level(level, self.task)
        if (verdict := self.objective.verdict) is None or verdict.deviation is None:
            raise InputError(
                "An interval needs a model from method/recommended, or a random sample of "
                "labels as --data.target_labels."
            )
        scale = self.network.labels.std.cpu() if len(self.network.labels.std) else 1
        return trust.radius(verdict.deviation.cpu() * scale, level)

    def infer(self, inputs: Any) -> Outputs:
        """The backbone's embeddings, the bottleneck's features and the scores of a batch."""
        return self._infer(Part(inputs))

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode for the length of a ``with`` block."""
        return evaluating(self)

    def _infer(self, part: Part) -> Outputs:
        """The network's outputs in float32 or more, for a batch that may be empty."""
        self._check_built()
        head = self.network.head
        if not part.rows:
            sizes = (0, head.in_features, head.out_features)
            return Outputs(*(head.weight.new_empty(0, size).float() for size in sizes))
        inputs, frozen = like(head.weight, part.inputs), FrozenBackbone(self.network)
        embeds = self.network.takes_embeddings and _are_images(inputs) and not inputs.requires_grad
        inputs = frozen(inputs) if embeds and frozen.streamlines else inputs  # As in training.
        return Outputs(*map(upcast, self._stages(inputs)))

    def _score(self, domain: str, part: Part, label_free: bool) -> None:
        self._check_built()
        with self.network.on_source(part.origins) if domain == "source" else nullcontext():
            _, features, scores = self._infer(part)
        scores = self.objective.source_scores(scores) if domain == "source" else scores
        if not self._metrics:
            metrics = self._task.metrics(self.network, self.objective.context.unknown)
            self._metrics = {name: metric.to(scores.device) for name, metric in metrics.items()}
        if part.labels is not None:
            labels = self._task.scored_labels(part.labels.to(scores.device), self.network)
            self._metrics[domain].update(self.network.labels.undo(scores), labels)
        elif domain == "source":
            warn(
                "A validation batch of the source has no labels, so it is not scored. Give "
                "(inputs, labels), a dict with the key 'label', or {'target': inputs}."
            )
        if label_free and domain == "target" and "bnm" in self._metrics:
            self._metrics["bnm"].update(probabilities := scores.softmax(1))
            self._metrics["info_max"].update(probabilities)
            self._metrics["class_ami"].update(probabilities, features)

    def _scores(self) -> dict[str, Tensor]:
        scores: dict[str, Tensor] = {}
        for name, metric in self._metrics.items():
            if metric.update_called and isinstance(value := metric.compute(), dict):
                scores |= {f"{name}_{key}": part for key, part in value.items()}
            elif metric.update_called:
                scores[name] = value
        if "bnm" in scores:  # Each factor is near 0 for one kind of failure.
            agreement = scores["class_ami"].clamp_min(0)
            scores["score"] = scores["bnm"] * agreement * scores.get("source_accuracy", 1)
        return scores

    # Meeting the Trainer and the data

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Any) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, Trainer):
            if not any(isinstance(callback, Lifecycle) for callback in trainer.callbacks):  # type: ignore[attr-defined]
                trainer.callbacks.insert(0, Lifecycle(AdaptationModule))  # type: ignore[attr-defined]
            self._state_needs()

    def needs(self, embeddings: bool = True) -> Needs:
        """What to ask of a DataModule. A frozen backbone may take ``embeddings`` for images."""
        embeddings = embeddings and self.schema is not None and self.network.takes_embeddings
        size = 28 if self._settings["backbone"] == "lenet" else 224
        embedder = FrozenBackbone(self.network) if embeddings else None
        return Needs(
            self.task,
            size,
            self.schema,
            embedder,
            dict(self._answered),
            self._settings["backbone"] in (None, "none"),
            tuple(self._given_classes),
        )

    def _state_needs(self) -> Supplier | None:
        """Tell the DataModule, if it listens. A wrapped model that is trained asks for nothing."""
        data = getattr(self._trainer, "datamodule", None)
        leads = self._trainer is not None and self.trainer.lightning_module is self
        if not isinstance(data, Supplier) or (self.schema is not None and not leads):
            return None
        data.serve(self.needs(embeddings=leads))
        return data

    @property
    def _given_classes(self) -> list[str]:
        built = hasattr(self, "network")
        return self.network.backbone.description.get("classes", []) if built else []

    def _meet_data(self, fitting: bool = False) -> None:
        self._follow_hparams()
        data = self._state_needs() if self.schema is None or fitting else None
        if self.schema is None and data is not None and (schema := data.offer()) is not None:
            self._adopt(schema)
        if self.schema is None:
            return
        added = data.new_classes() if data is not None and fitting else []
        if added:
            warn(f"The target_labels add {len(added)} new class(es): {listing(added)}.")
        if added or (self._settings["open_set"] and self.schema.unknown is None):
            self._adopt(self.schema.extended(added, False))
        if data is not None and fitting:
            self.network.keep_sources(data.source_count())
            self._note_source(not data.source_count())

    def _meet_batch(self, source: Part | None) -> None:
        """With the user's own loaders, the first batch shows what the inputs are like."""
        if self.schema is None and source is not None:
            shape = list(source.inputs.shape[1:]) if isinstance(source.inputs, Tensor) else []
            count = self.network.head.out_features - self._settings["open_set"]
            names = self._given_classes or [str(number) for number in range(count)]
            sample = tree_map_only(Tensor, lambda x: x[:2], source.inputs)
            self._adopt(
                Schema(self.task, "tensors", shape, names), like(self.network.head.weight, sample)
            )

    @property
    def _several(self) -> bool:
        return self.schema is not None and not self.schema.shape

    def _build(
        self, outputs: int, schema: Schema | None = None, saved: dict[str, Any] | None = None
    ) -> None:
        settings = self._settings
        size = schema.shape[1:] if schema is not None and len(schema.shape) == 3 else None
        backbone = build_backbone(
            settings["backbone"],
            pretrained=settings["pretrained"],
            size=size,
            saved=saved,
            channels=schema.shape[0] if schema is not None and len(schema.shape) == 2 else None,
        )
        facts = backbone.description
        facts["width"] = facts["width"] or settings["in_features"]
        if saved is None and settings["freeze_backbone"]:
            facts["precision"] = settings["embedding_precision"]
        widths, order = settings["bottleneck"], settings["layer_order"]
        apart = settings["batch_norm"] == "target" and bool(settings["losses"])
        self.network = Network(backbone, widths, outputs, order, settings["freeze_backbone"], apart)
        self._make_objective()

    def _make_objective(self) -> None:
        head = self.network.head
        context = Context(head.in_features, head.out_features, self.task == "classification")
        self.objective = Objective(self._settings["losses"], context, self._settings).to(
            head.weight
        )
        self._brief_terms()

    def _adopt(self, schema: Schema, sample: Any = None) -> None:
        """Fit the network to the data that ``schema`` describes."""
        name = self._settings["backbone"]
        if schema.kind != "texts":  # Only a backbone's own files say whether it reads texts.
            check_takes(name, "signals" if name == "rocket" else "images", schema)
        if not hasattr(self, "network"):
            self._build(len(schema.outputs) + self._settings["open_set"], schema)
        check_takes(name, self.network.backbone.description.get("takes", "images"), schema)
        count, opens = self.network.head.out_features, self._settings["open_set"]
        indices = [str(index) for index in range(count - opens)]
        if self.task == "classification" and schema.outputs == indices[: len(schema.outputs)]:
            lacking = [0] * (len(indices) - len(schema.outputs))  # The highest indices.
            schema = replace(
                schema, outputs=indices, counts=schema.counts and schema.counts + lacking
            )
        schema = schema.extended([], opens)
        if len(schema.outputs) - len(schema.foreign) <= count < len(schema.outputs):
            self.network.head = grown(self.network.head, count := len(schema.outputs))
            self._make_objective()
        if count != len(schema.outputs):
            raise InputError(
                f"The model has {count} outputs, but the source has {len(schema.outputs)}: "
                f"{listing(schema.outputs)}. Leave the number out, and it comes from the data."
            )
        self.network.adopt(schema, sample)
        self.schema = schema
        self._brief_terms()
        self._state_needs()

    def _check_built(self) -> None:
        if not hasattr(self, "network"):
            argument = "num_classes" if self.task == "classification" else "num_outputs"
            raise InputError(f"Pass {argument} to the model, or fit it on a PairedDataModule.")

    # Saving and loading

    def save_hyperparameters(self, *args: Any, frame: Any = None, **options: Any) -> None:
        """As in Lightning. A subclass's arguments are saved even if it never calls this."""
        caller: Any = inspect.currentframe()
        super().save_hyperparameters(*args, frame=frame or caller.f_back, **options)
        self._settings.note(self.hparams, options.get("ignore"))
        self._hparams_initial = copy.deepcopy(self.hparams)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._save_into(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restore(checkpoints.saved_part(checkpoint))
        for state in (
            checkpoint.get("optimizer_states", ()) if "settings" not in checkpoint["ckb"] else ()
        ):
            if (head := state["param_groups"][-1]).get("name") == "head":
                # Release 0.1.0 left a subclass's own layers out of the optimiser.
                first = head["params"][0]
                head["params"] = list(range(first, first + len(self._head_parameters())))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: StrPath | IO[bytes],
        map_location: Any = "cpu",
        hparams_file: StrPath | bool | None = None,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **settings: Any,
    ) -> Self:
        """The model, in evaluation mode. No weights are downloaded, and nothing is unpickled.

        Args:
            checkpoint_path: A path, an fsspec URL or an open file.
            map_location: The device to put the model on.
            hparams_file: A YAML or CSV file of arguments, over the saved ones. A bool in this
                place is taken as ``strict``.
            strict: Whether the weights must match the model exactly. By default they must.
            weights_only: Accepted as in Lightning. Loading is always weights-only.
            settings: Constructor arguments to change. A custom ``backbone`` must be passed again.
        """
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        if isinstance(hparams_file, bool):
            strict = hparams_file
        elif hparams_file is not None:
            table = str(hparams_file).lower().endswith(".csv")
            read: Any = load_hparams_from_tags_csv if table else load_hparams_from_yaml
            checkpoint["hyper_parameters"] |= read(str(hparams_file))
        model = cls.from_saved(checkpoint, strict, **settings)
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

    @classmethod
    def from_saved(
        cls, checkpoint: dict[str, Any], strict: bool | None = True, **changes: Any
    ) -> Self:
        """``load_from_checkpoint`` for a checkpoint that has already been read."""
        model = checkpoints.construct(cls, checkpoint, changes)
        model.configure_model()
        model.on_load_checkpoint(checkpoint)
        weights = checkpoint["state_dict"]
        if "losses" in changes:  # Other terms start afresh.
            weights = {k: v for k, v in weights.items() if not k.startswith("objective.")}
            weights |= model.objective.state_dict(prefix="objective.")
        try:
            model.load_state_dict(
                weights, strict=model.strict_loading if strict is None else strict
            )
        except RuntimeError as error:
            detail = first_line(RuntimeError(str(error).partition("\n")[2]))
            raise InputError(
                f"The checkpoint's weights do not fit the model ({detail}). Load it with the "
                "class that saved it, with its layers made in __init__ or configure_model, and do "
                "not change settings that shape the network."
            ) from error
        return model.eval()

    def _follow_hparams(self) -> None:
        built = hasattr(self, "network")
        if self._settings.follow(self.hparams, built) and built:
            self.objective.configure(self._settings)
            self._brief_terms()

    def _description(self) -> dict[str, Any]:
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "task": self.task,
            "outputs": self.network.head.out_features,
            "schema": self.schema and asdict(self.schema),
            "backbone": self.network.backbone.description,
            "seed": self._seed,
            "answered": self._answered,
        }

    def _save_into(self, checkpoint: dict[str, Any]) -> None:
        self._follow_hparams()
        checkpoint["hyper_parameters"], forms = self._settings.for_checkpoint(self.hparams)
        checkpoint["ckb"] = self._description() | {
            "settings": self._settings.plain(),
            "forms": forms,
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        """Build the network that ``_description`` describes, or check that this is it."""
        if saved["task"] != self.task:
            right = "CKBRegressor" if saved["task"] == "regression" else "CKBClassifier"
            raise InputError(f"The checkpoint is for {saved['task']}. Load it with {right}.")
        schema = saved["schema"] and Schema(**saved["schema"])
        if not hasattr(self, "network"):
            mine, backbone = self._settings.plain(), saved["backbone"]["name"]
            if backbone == "custom" != mine["backbone"]:
                raise InputError(
                    "This checkpoint has a custom backbone, whose code it does not hold. Pass it "
                    "again: load_from_checkpoint(path, backbone=YourBackbone())."
                )
            own = saved["outputs"] - (len(schema.foreign) if schema else mine["open_set"])
            for name, value in (("num_outputs", own), ("backbone", backbone)):
                if mine[name] not in (None, value):
                    raise InputError(
                        f"The checkpoint's {name} is {value}, and it cannot be changed."
                    )
            self._build(saved["outputs"], saved=saved["backbone"])
        self._seed, self._answered = saved["seed"], dict(saved.get("answered", {}))
        self._trained = True
        if "precision" in self.network.backbone.description:  # The cache must match the weights.
            self.network.backbone.description["precision"] = saved["backbone"].get("precision")
        if schema is not None and schema != self.schema:
            shared = [name for name in schema.outputs if name not in schema.added]
            if self.schema is not None and self.schema.outputs not in (schema.outputs, shared):
                raise InputError(
                    f"The checkpoint predicts {listing(schema.outputs)}, but the model has "
                    f"{listing(self.schema.outputs)}. Use the source that it was trained on."
                )
            self.network.backbone.description["width"] = saved["backbone"]["width"]
            self._adopt(schema)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if (text := state.pop(prefix + _WRAPPED_STATE, None)) is not None:
            self._restore(json.loads(bytes(text.tolist())))
        super()._load_from_state_dict(state, prefix, *rest)


def _describe_if_wrapped(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Lightning calls no hook of a wrapped module, so its description goes among its weights."""
    if prefix and hasattr(model, "network"):
        text = bytearray(json.dumps(model._description()).encode())
        state[prefix + _WRAPPED_STATE] = torch.frombuffer(text, dtype=torch.uint8).clone()


def _gathered(outputs: Outputs, labels: Tensor) -> DomainOutput:
    features, scores = outputs.features.to(labels.dtype), outputs.scores.to(labels.dtype)
    return DomainOutput(gather(features), gather(scores), gather(labels))


def _are_images(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 4
