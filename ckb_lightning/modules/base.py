"""Training, for both tasks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ckb_lightning.descriptions import describe
from ckb_lightning.distributed import gather
from ckb_lightning.errors import InputError, warn
from ckb_lightning.kernels import Kernel
from ckb_lightning.losses import DomainOutput, LossTerm
from ckb_lightning.losses.term import CleanView
from ckb_lightning.modules.batches import fingerprints, training_parts
from ckb_lightning.modules.evaluation import EvaluationModule
from ckb_lightning.modules.optimizers import build_optimizer
from ckb_lightning.modules.settings import check_settings
from ckb_lightning.networks import Outputs
from ckb_lightning.networks.augmentation import augment
from ckb_lightning.randomness import mix, seeded_torch


class AdaptationModule(EvaluationModule):
    """The base of ``CKBClassifier`` and ``CKBRegressor``. The defaults are the paper's.

    Args:
        num_outputs: By default it comes from a ``PairedDataModule``.
        backbone: A timm name, a Hugging Face name, ``"lenet"``, ``"alexnet"``, an ``nn.Module``,
            or None for vectors.
        pretrained: Start a named backbone from its published weights.
        freeze_backbone: Keep its weights and statistics fixed. Image files are then embedded
            once, and cached.
        in_features: The width of the vectors, or of a custom backbone's output. Needed only to
            train on several devices from your own DataModule.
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
        warmup: How long to train on the source alone: a share of the run if below 1, otherwise
            a number of steps.
        flip: Mirror training images at random. By default, on for image files unless the
            backbone is a LeNet.
        augmentation: ``"strong"`` warps, blurs and changes the gamma of training images.
        optimizer: Adam, or SGD with Nesterov momentum.
        lr: The base rate. By default 2e-4 for Adam and 1e-3 for SGD.
        backbone_lr_scale: The backbone's multiple of it. By default 0.1 for Adam and 1 for SGD,
            or the head's if the backbone starts from random weights.
        head_lr_scale: Every other layer's multiple. By default 1.5 for Adam and 10 for SGD.
        weight_decay: By default 0.01 for Adam and 0.001 for SGD.
        schedule: ``"inverse"`` is (1 + 0.001 step)^-0.75, the default for SGD. ``"decay"`` falls
            linearly to 0 over the second half of the run.
    """

    def __init__(
        self,
        num_outputs: int | None = None,
        backbone: str | nn.Module | None = "resnet50",
        *,
        pretrained: bool = True,
        freeze_backbone: bool = False,
        in_features: int | None = None,
        bottleneck: Sequence[int] = (1024, 512),
        layer_order: Literal["norm_first", "activation_first"] = "norm_first",
        batch_norm: Literal["mixed", "target"] = "mixed",
        losses: dict[str, LossTerm] | None = None,
        alignment_weight: float = 1.0,
        epsilon: float = 1e-2,
        feature_kernel: Kernel | None = None,
        label_kernel: Kernel | None = None,
        hard_labels: bool = False,
        warmup: float = 1 / 30,
        flip: bool | None = None,
        augmentation: Literal["none", "strong"] = "none",
        optimizer: Literal["adam", "sgd"] = "adam",
        lr: float | None = None,
        backbone_lr_scale: float | None = None,
        head_lr_scale: float | None = None,
        weight_decay: float | None = None,
        schedule: Literal["constant", "inverse", "decay"] | None = None,
    ) -> None:
        settings = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        settings["losses"] = self._default_losses() if losses is None else losses
        check_settings(settings)
        super().__init__(settings)
        name = "custom" if isinstance(backbone, nn.Module) else backbone or "none"
        self.save_hyperparameters(describe(settings | {"backbone": name}))
        self._seed = torch.initial_seed()
        self._step = ExitStack()

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        source_inputs, labels, target_inputs = training_parts(batch)
        labels = self._dense_labels(labels)
        with self.network.on_source():
            source = self._forward(source_inputs, self.objective.source_weights(labels))
        loss = self._supervised_loss(source.scores.to(labels.dtype), labels)
        values = {"supervised": loss}
        if self.objective.terms:
            target = self._forward(target_inputs)
            pair = _gathered(source, labels), _gathered(target, self._pseudo_labels(target.scores))
            views = partial(self._views, (source_inputs, target_inputs), source, target)
            adaptation, terms = self.objective(*pair, self.global_step, views)
            loss, values = loss + adaptation, values | terms
        self._log_terms({"loss": loss, **values}, len(labels))
        return loss

    def configure_optimizers(self) -> Any:
        network = self.network
        head = [
            p for m in (network.bottleneck, network.head, self.objective) for p in m.parameters()
        ]
        # Lightning cannot clip a fused optimiser's gradients under mixed precision.
        fused = self._trainer is None or not self.trainer.gradient_clip_val
        return build_optimizer(
            network.backbone.parameters(), head, self.hparams, lambda: self.objective.steps, fused
        )

    def on_train_start(self) -> None:
        steps = self.trainer.estimated_stepping_batches
        # A run with no set length is scheduled as if it had 3,000 steps.
        self.objective.plan(int(steps) if 0 < steps < float("inf") else 3000)
        self.objective.context.target_size = getattr(self.trainer.train_dataloader, "targets", None)
        learns = any(parameter.requires_grad for parameter in self.network.backbone.parameters())
        self.objective.context.fixed_embeddings = not learns
        if late := [
            n for n, start in self.objective.starts.items() if start >= self.objective.steps
        ]:
            warn(
                f"The run ends after {self.objective.steps} steps, before adaptation by "
                f"{', '.join(late)} starts. Train for longer, or lower the warmup."
            )
        self.train()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.schema is None:
            self._adopt_tensors(training_parts(batch)[0])
        part = batch_idx % self.trainer.accumulate_grad_batches
        seed = mix(self._seed, self.global_step, part, self.global_rank)
        self._step.close()
        self._step.enter_context(seeded_torch(seed, self.device))
        if getattr(self.trainer.precision_plugin, "scaler", None) is not None:
            self._step.callback(_restore_if_broken, [(b, b.clone()) for b in self._statistics()])

    def on_after_backward(self) -> None:
        if any(term.keeps_source_statistics for term in self.objective.terms.values()):
            self.network.copy_source_statistics()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._step.close()

    def on_train_epoch_end(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.network.head.parameters()):
            raise InputError(
                f"Training diverged: the weights are not finite after step {self.global_step}. "
                "Lower the learning rate, and check the inputs for NaN or huge values."
            )

    def on_train_end(self) -> None:
        if self.global_step <= (self.objective.first_step or -1) < self.objective.steps:
            warn(f"The run stopped at step {self.global_step}, before adaptation started.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["ckb"]["seed"] = self._seed

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._seed = checkpoint["ckb"]["seed"]

    def _default_losses(self) -> dict[str, LossTerm]:
        raise NotImplementedError

    def _dense_labels(self, labels: Tensor) -> Tensor:
        """Source labels as floats (n, outputs), on the scale of the scores."""
        raise NotImplementedError

    def _supervised_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def _pseudo_labels(self, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def _forward(self, inputs: Tensor, weights: Tensor | None = None) -> Outputs:
        if inputs.ndim == 4:
            flip = self.hparams["flip"]
            if flip is None:
                files = self.schema is not None and self.schema.kind == "images"
                flip = files and self.hparams["backbone"] != "lenet"
            inputs = augment(inputs, self.hparams["augmentation"], flip)
        return self.network.stages(inputs, weights)

    @torch.no_grad()
    def _views(self, inputs: Sequence[Tensor], source: Outputs, target: Outputs) -> list[CleanView]:
        if inputs[1].ndim == 4:
            with self.evaluating():
                target = self.network.stages(inputs[1])
        return [
            CleanView(gather(fingerprints(rows)), *(gather(x.detach().float()) for x in outputs))
            for rows, outputs in zip(inputs, (source, target), strict=True)
        ]

    def _statistics(self) -> list[Tensor]:
        return [b for name, b in self.network.named_buffers() if ".running_" in name]

    def _log_terms(self, values: dict[str, Tensor], batch_size: int) -> None:
        """Only at the steps that a logger sees, and at the ends, as logging is slow."""
        if (trainer := self._trainer) is None:
            return
        step, every = self.global_step + 1, trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
        if step % every == 0 or step in (1, trainer.max_steps) or trainer.is_last_batch:
            for name, value in values.items():
                self.log(f"train/{name}", value, prog_bar=name == "loss", batch_size=batch_size)


def _gathered(outputs: Outputs, labels: Tensor) -> DomainOutput:
    features, scores = (part.to(labels.dtype) for part in outputs[1:])
    return DomainOutput(gather(features), gather(scores), gather(labels))


def _restore_if_broken(statistics: list[tuple[Tensor, Tensor]]) -> None:
    """A gradient scaler skips a non-finite batch, but batch norm has already averaged it in."""
    for current, earlier in statistics:
        current.copy_(torch.where(current.isfinite(), current, earlier))
