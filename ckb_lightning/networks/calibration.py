"""The last step of a trained network, which turns its head's scores into the final scores.

The *head* is the network's last linear layer, and *scores* are logits, or in regression values. The
*stack* is boosted trees and linear models that learnt the labelled source from the same embeddings,
without adapting to the target. To *blend* it in is to take a weighted mean of both predictions.
"""

from dataclasses import dataclass

from torch import Tensor

from ckb_lightning.labelling.stack import Stack


@dataclass
class Calibration:
    """The steps that follow a network's head in evaluation. By default they change nothing.

    A fit, or the loading of a checkpoint, sets the attributes from outside this file.

    Attributes:
        temperature: The number that the logits are first divided by.
        stack: The stack, which is then blended in by its own ``blend_weight``, or None.
        class_offsets: The logarithms of the user's class weights, or None. They are added to the
            logits last, which multiplies each class's probability by its weight, up to a factor
            that all the classes share.
        floor: In regression, the lowest score of each output, which may be minus infinity, or None.
    """

    temperature: float = 1.0
    stack: Stack | None = None
    class_offsets: list[float] | None = None
    floor: list[float] | None = None

    def __call__(self, embeddings: Tensor, scores: Tensor) -> Tensor:
        """Return the calibrated scores of a batch.

        Args:
            embeddings: The backbone's output, (rows, width), which the stack predicts from.
            scores: The head's output, (rows, outputs).
        """
        scores = scores / self.temperature
        if self.stack is not None:
            # For classes, this averages probabilities, and returns their logarithms as the logits.
            scores = self.stack.blend(embeddings, scores)
        if self.class_offsets is not None:
            scores = scores + scores.new_tensor(self.class_offsets)
        if self.floor is not None:
            scores = scores.maximum(scores.new_tensor(self.floor))
        return scores

    def save_stack(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add the stack's tensors to the ``state_dict`` of a network whose keys have ``prefix``."""
        if self.stack is None:
            return
        for name, tensor in self.stack.state().items():
            state[f"{prefix}stack.{name}"] = tensor

    def load_stack(self, state: dict[str, Tensor], prefix: str) -> None:
        """Rebuild the stack from a network's ``state_dict``, and remove its tensors from there.

        The stack is no ``nn.Module``, so the network's own hooks call this and ``save_stack``. If
        the state holds no stack, ``stack`` becomes None.
        """
        stack_prefix = f"{prefix}stack."
        tensors = {}
        for key in list(state):
            if key.startswith(stack_prefix):
                tensors[key.removeprefix(stack_prefix)] = state.pop(key)

        if tensors:
            self.stack = Stack.from_state(tensors)
        else:
            self.stack = None
