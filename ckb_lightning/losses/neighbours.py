"""Self-training on pseudo-labels that the target's own structure has corrected."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from ckb_lightning.losses._memory import Memory
from ckb_lightning.losses._shares import Shares
from ckb_lightning.losses.term import CleanView, DomainOutput, LossTerm

_MOST_SLOTS = 4096
_NEIGHBOURS = 5
_STEPS_TO_ESTIMATE = 80


class NeighbourTerm(LossTerm):
    """Better target labels for every term, and a cross-entropy towards them.

    A sample's label mixes the model's prediction on the clean input, its closeness to each class
    centre, and the labels of its nearest neighbours in a memory of the target. With no sign of
    label shift, the labels are pulled towards the source's class shares. With label shift, classes
    that the target lacks fade out, and the source is reweighted in batch norm to match the target.

    The cross-entropy grows from a tenth of its weight with the cube of the run's progress, so that
    early mistakes are not learnt. On augmented images it also asks for consistency.
    """

    aligns = False
    needs_classes = True

    # The ablations in the benchmarks override these.
    _centre_share: ClassVar[float] = 0.3
    _neighbour_share: ClassVar[float] = 0.5
    _finds_shift: ClassVar[bool] = True

    def __init__(self, weight: float = 1.0, start: float | None = None) -> None:
        super().__init__(weight, start)
        # Not buffers, which DDP would send to every rank at every step.
        self._state: dict[str, Tensor] = {}

    def get_extra_state(self) -> Any:
        return self._state

    def set_extra_state(self, state: Any) -> None:
        self._state = {name: tensor.clone() for name, tensor in state.items()}

    def lead(self, batch_size: int) -> int:
        return max(_STEPS_TO_ESTIMATE, math.ceil(1.25 * self._slots(batch_size) / batch_size))

    def source_weights(self, labels: Tensor) -> Tensor | None:
        if not self._state:
            return None
        self._state = {name: tensor.to(labels.device) for name, tensor in self._state.items()}
        return Shares(self._state).weights(labels, self._state["batch_shares"])

    def observe(self, source: DomainOutput, target: DomainOutput, age: int) -> None:
        view = target.clean
        assert view is not None
        if not self._state or len(self._state["keys"]) < len(view.keys):
            self._state = self._initial_state(source, view)
        state, memory, shares = self._state, Memory(self._state), Shares(self._state)
        slots, first = memory.write(view)
        own = view.scores.softmax(1).nan_to_num(1 / view.scores.shape[1])[first]
        shares.see_source(source)
        sums = source.labels.T @ normalize(source.features).nan_to_num()
        state["source_centres"].lerp_(sums.float(), 0.1)
        if age <= 0:
            state["labels"][slots] = own
        if age < 0:
            shares.estimate(source, target)
            if not self._finds_shift:
                state["shift"].zero_()
            else:
                trust = shares.trust if view.from_images else shares.clarity
                state["batch_shares"] = shares.source.lerp(state["target_shares"], trust)
            return
        if age % 100 == 0:
            memory.refit()
        votes = own.lerp(self._by_centres(slots), self._centre_share)
        near = state["labels"][memory.neighbours(slots, _NEIGHBOURS)].mean(1)
        votes = votes.lerp(near, self._neighbour_share)
        state["target_shares"] = normalize(state["labels"].sum(0), p=1, dim=0) + 1e-4
        # A positive power evens the shares out. A negative one lets absent classes fade.
        power = 0.5 * shares.doubt * (1 - shares.shift) - 0.3 * shares.shift
        correction = (shares.source / state["target_shares"]).clamp(0.1, 10) ** power
        state["labels"][slots] = votes = normalize(votes * correction, p=1)
        target.labels = normalize(votes.square(), p=1).to(target.labels.dtype)
        state["batch_shares"] = shares.source.lerp(state["target_shares"], shares.shift)
        even = torch.full_like(shares.source, 1 / len(shares.source))
        weights = even.lerp(state["target_shares"], shares.shift)
        target.class_weights = shares.doubt * shares.clarity * weights

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        losses = cross_entropy(target.scores, target.labels, reduction="none")
        ramp = Shares(self._state).clarity * (0.1 + 0.9 * self.context.progress**3)
        return ramp * (losses * target.labels.amax(1)).mean()

    def _slots(self, batch_size: int) -> int:
        return max(min(self.context.target_size or _MOST_SLOTS, _MOST_SLOTS), batch_size)

    def _initial_state(self, source: DomainOutput, view: CleanView) -> dict[str, Tensor]:
        centres = view.features.new_zeros(view.scores.shape[1], view.features.shape[1])
        memory = Memory.initial(self._slots(len(view.keys)), view)
        state = memory | Shares.initial(source.labels) | {"source_centres": centres}
        return state | {"batch_shares": Shares(state).source}

    def _by_centres(self, slots: Tensor) -> Tensor:
        """Class probabilities from the target's class centres, which the source's hold in place."""
        labels, points = self._state["labels"], self._state["points"]
        anchors = 0.2 * labels.sum() / labels.shape[1] * normalize(self._state["source_centres"])
        features, embeddings = (labels.T @ points).tensor_split([anchors.shape[1]], 1)
        centres = torch.cat([normalize(features + anchors), normalize(embeddings)], 1) / 2**0.5
        return (points[slots] @ centres.T / 0.05).softmax(1)
