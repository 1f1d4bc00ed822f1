"""The LightningModule: its arguments, and how it trains."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ckb_lightning.distributed import gather
from ckb_lightning.errors import InputError, warn
from ckb_lightning.functional._arguments import upcast
from ckb_lightning.kernels import Kernel
from ckb_lightning.losses import DomainOutput, LossTerm
from ckb_lightning.losses.term import CleanView
from ckb_lightning.modules.batches import (
    Part,
    are_images,
    fingerprints,
    is_sourceless,
    training_parts,
)
from ckb_lightning.modules.logs import log_step
from ckb_lightning.modules.optimizers import build_optimizer
from ckb_lightning.modules.saving import Saving, describe_if_wrapped
from ckb_lightning.modules.scoring import Scoring
from ckb_lightning.modules.settings import Settings
from ckb_lightning.modules.tasks import TASKS
from ckb_lightning.networks import Outputs
from ckb_lightning.networks.augmentation import augment


class AdaptationModule(Scoring, Saving):
    """All that ``CKBClassifier`` and ``CKBRegressor`` do.

    The network is built as soon as its sizes are known: from the arguments, the data or a
    checkpoint. A subclass may override any hook without calling ours, except
    ``on_validation_epoch_end`` and ``on_test_epoch_end``, which log the scores.
    """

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
        self._metrics, self._answered, self._trained = {}, {}, False
        if open_set and self.task == "regression":
            raise InputError("A regression has no classes, known or unknown. Leave open_set out.")
        values["losses"] = self._task.default_losses() if losses is None else losses
        self._settings = Settings(values, type(self), vars(self).pop("_call"))
        self.save_hyperparameters(self._settings.initial_hparams())
        self.register_state_dict_post_hook(describe_if_wrapped)
        if (saved := vars(self).pop("_loading", None)) is not None:
            self._restore(saved)
        elif num_outputs is not None:
            self._build(num_outputs + open_set)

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

    def _forward(self, part: Part, weights: Tensor | None = None) -> Outputs:
        inputs, settings = part.inputs, self._settings
        if self.training and are_images(inputs):
            flip = settings["flip"]
            if flip is None:
                files = self.schema is not None and self.schema.kind == "images"
                flip = files and settings["backbone"] != "lenet"
            inputs = augment(inputs, settings["augmentation"], flip)
        # A single row has no batch statistics, and so takes the running ones.
        with self.evaluating() if part.rows == 1 else nullcontext():
            return self._stages(inputs, weights)

    @torch.no_grad()
    def _views(
        self, target: Part, t: Outputs, source: Part | None = None, s: Outputs | None = None
    ) -> list[CleanView]:
        """The source's and the target's. With no source, both are the target's."""
        if are_images(target.inputs):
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


def _gathered(outputs: Outputs, labels: Tensor) -> DomainOutput:
    features, scores = outputs.features.to(labels.dtype), outputs.scores.to(labels.dtype)
    return DomainOutput(gather(features), gather(scores), gather(labels))
