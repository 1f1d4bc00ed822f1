"""What turns a trained network's raw scores into the ones that are reported."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ckb_lightning.labelling.stack import Stack


@dataclass
class Calibration:
    """The steps that follow a network's head in evaluation. By default there are none.

    Attributes:
        temperature: The logits are divided by it.
        stack: The model that did not adapt, which is then blended in.
        class_offsets: What is last added to each logit, to make some classes count more.
    """

    temperature: float = 1.0
    stack: Stack | None = None
    class_offsets: list[float] | None = None

    def __call__(self, embeddings: Tensor, scores: Tensor) -> Tensor:
        scores = scores / self.temperature
        if self.stack is not None:
            scores = self.stack.blend(embeddings, scores)
        if self.class_offsets is not None:
            scores = scores + scores.new_tensor(self.class_offsets)
        return scores

    def save_stack(self, state: dict[str, Any], prefix: str) -> None:
        """Add the stack's tensors to a network's ``state_dict``."""
        if self.stack is not None:
            state.update({f"{prefix}stack.{name}": x for name, x in self.stack.state().items()})

    def load_stack(self, state: dict[str, Any], prefix: str) -> None:
        """Take the stack's tensors out of a network's ``state_dict``."""
        start = f"{prefix}stack."
        names = [name for name in state if name.startswith(start)]
        tensors = {name.removeprefix(start): state.pop(name) for name in names}
        self.stack = Stack.from_state(tensors) if tensors else None
