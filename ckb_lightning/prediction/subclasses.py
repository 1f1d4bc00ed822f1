"""Loading a *custom model*: a user's subclass of our LightningModule that overrides ``forward``.

Its predictions must go through that method, whose code no checkpoint holds. So the checkpoint names
the class in its entry "custom_forward", and the user's program must have imported it.
"""

import sys
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tensors import Inputs
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.storage.checkpoint_migration import UNNAMED_SUBCLASS


@runtime_checkable
class CustomModel(Protocol):
    """A subclass of ``CKBClassifier`` or ``CKBRegressor`` that overrides ``forward``.

    This protocol stands in for those classes, because importing them would import Lightning.
    """

    @property
    def predictor(self) -> nn.Module:
        """The ``Predictor`` that predicts through this model."""

    def forward(self, inputs: Inputs) -> Tensor:
        """Return a batch's logits or values, by way of the model's network."""

    def to_checkpoint(self) -> Checkpoint:
        """Return a checkpoint from which ``from_checkpoint`` can rebuild the model."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, changes: dict[str, Any]) -> Self:
        """Return a checkpoint's model, with some of the constructor's arguments changed."""


def load_custom_model(checkpoint: Checkpoint, backbone: nn.Module | None) -> CustomModel:
    """Return a checkpoint's model, as an instance of the subclass that saved it.

    Args:
        checkpoint: A checkpoint whose entry "custom_forward" is set.
        backbone: The user's own backbone, if the model was fitted with one.

    Raises:
        InputError: If the checkpoint does not name the class, or the program has not imported it.
    """
    saved_path = checkpoint["ckb"]["custom_forward"]
    if saved_path == UNNAMED_SUBCLASS:  # An older release did not store the class's name.
        raise InputError(
            "The checkpoint has layers of a subclass, whose code it does not hold. From Python, "
            "use YourClass.load_from_checkpoint(path).predictor."
        )

    module_name, _, class_name = saved_path.partition(":")
    model_class = _find_imported(module_name, class_name)
    # ``issubclass`` refuses a protocol that has a property, so ``isinstance`` tests the class.
    if not (isinstance(model_class, type) and isinstance(model_class, CustomModel)):
        short_name = class_name.rpartition(".")[2]
        raise InputError(
            f"The checkpoint predicts through the forward of {class_name} in {module_name}, whose "
            f"code it does not hold. Add --model {module_name}.{class_name} to a command. From "
            "Python, import that class before you call Predictor.load, or use "
            f"{short_name}.load_from_checkpoint(path).predictor."
        )

    changes = {}
    if backbone is not None:
        changes["backbone"] = backbone
    return model_class.from_checkpoint(checkpoint, changes)


def class_path(model: nn.Module) -> str:
    """Return the name under which a checkpoint stores a model's class, as "module:Class"."""
    model_class = type(model)
    return f"{model_class.__module__}:{model_class.__qualname__}"


def _find_imported(module_name: str, qualified_name: str) -> object:
    """Return what a dotted name stands for in a module that is imported already, or else None.

    A checkpoint must never choose what is imported, so this only looks in existing namespaces.
    """
    current: object = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        if current is None:
            return None
        current = vars(current).get(name)
    return current
