"""Classification."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from torch import nn

from ckb_lightning.errors import InputError
from ckb_lightning.kernels import Kernel
from ckb_lightning.losses import LossTerm
from ckb_lightning.modules import starting
from ckb_lightning.modules.base import AdaptationModule


class CKBClassifier(AdaptationModule):
    """Learns classes from a labelled source, adapted to an unlabelled target.

    By default the objective is the paper's: cross-entropy + 0.05 entropy + CKB² + label MMD².
    """

    task = "classification"

    # Written out for editors, which do not follow **kwargs. A test holds it to the parent's.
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
        num_outputs: int | None = None,
    ) -> None:
        settings = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        count = settings["num_outputs"] = num_outputs if num_classes is None else num_classes
        if count is not None and count < 2:
            raise InputError(f"num_classes must be 2 or more, got {count}.")
        del settings["num_classes"]
        super().__init__(**settings)

    __init__.__doc__ = (AdaptationModule.__init__.__doc__ or "").replace(
        "num_outputs:", "num_outputs: Another name for num_classes.\n            num_classes:"
    )

    @classmethod
    def from_classifier(
        cls,
        classifier: nn.Module,
        classes: Sequence[Any] | None = None,
        head: str | None = None,
        **settings: Any,
    ) -> Self:
        """A copy of your own trained classifier, set to adapt by ``method/recommended``.

        It keeps its layers, its head and its class order, and may be fitted with no source. To load
        its checkpoint, pass a classifier of the same architecture as ``backbone``.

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
