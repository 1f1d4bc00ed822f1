"""Models whose class has a ``forward`` of its own, which their predictions must go through."""

import sys
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tensors import Inputs
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.storage.checkpoint_migration import UNNAMED_SUBCLASS


@runtime_checkable
class CustomModel(Protocol):
    """A subclass of ``CKBClassifier`` or ``CKBRegressor`` that overrides ``forward``."""

    @property
    def predictor(self) -> nn.Module:
        """The ``Predictor`` that predicts through this model."""

    def forward(self, inputs: Inputs) -> Tensor:
        """Return logits or values, by way of the network."""

    def to_checkpoint(self) -> Checkpoint:
        """Return all that ``from_checkpoint`` needs."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, changes: dict[str, Any]) -> Self:
        """Return the model, with some of the constructor's arguments changed."""


def class_path(model: nn.Module) -> str:
    return f"{type(model).__module__}:{type(model).__qualname__}"


def load_custom_model(checkpoint: Checkpoint, backbone: nn.Module | None) -> CustomModel:
    """Return a checkpoint's model, as an instance of the subclass that saved it.

    Raises:
        InputError: If the program has not imported that class. A checkpoint never chooses what is
            imported.
    """
    if checkpoint["ckb"]["custom_forward"] == UNNAMED_SUBCLASS:
        raise InputError(
            "The checkpoint has layers of a subclass, whose code it does not hold. From Python, "
            "use YourClass.load_from_checkpoint(path).predictor."
        )
    module_name, _, class_name = checkpoint["ckb"]["custom_forward"].partition(":")
    found: Any = sys.modules.get(module_name)
    for name in class_name.split("."):
        found = vars(found).get(name) if found is not None else None
    if not (isinstance(found, type) and isinstance(found, CustomModel)):
        raise InputError(
            f"The checkpoint predicts through the forward of {class_name} in {module_name}, whose "
            "code it does not hold. From Python, import that class before you call Predictor.load, "
            f"or use {class_name.rpartition('.')[2]}.load_from_checkpoint(path).predictor."
        )
    return found.from_checkpoint(checkpoint, {} if backbone is None else {"backbone": backbone})
