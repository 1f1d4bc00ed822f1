"""Self-training on pseudo-labels that the target's own structure has corrected."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from ckb_lightning.losses._memory import MOST_SLOTS, Memory
from ckb_lightning.losses._shift import Shift
from ckb_lightning.losses._survey import survey
from ckb_lightning.losses.term import CleanView, DomainOutput, LossTerm

_NEIGHBOURS = 5
_LEAST_PERIOD = 40


class NeighbourTerm(LossTerm):
    """Better target labels for every term, and a cross-entropy towards them.

    A sample's label mixes the model's prediction on the clean input, its closeness to each class
    centre, and the labels of its nearest neighbours in a memory of the target. Before the term
    starts, it surveys the target for label shift. With no sign of it, the labels are pulled towards
    the source's class shares. With label shift, the survey's labels lead the mix, classes that the
    target lacks fade out, and the source is reweighted in batch norm to match the target. If
    the domains differ in nothing but their shares, the term suspends adaptation, and only adds
    weight to the source's rows of the classes that the target has more of.

    The cross-entropy grows from a tenth of its weight with the cube of the run's progress, so that
    early mistakes are not learnt. On augmented images it also asks for consistency.
    """

    aligns = False
    needs_classes = True

    # The ablations in the benchmarks override these.
    _centre_share: ClassVar[float] = 0.3
    _neighbour_share: ClassVar[float] = 0.5
    _survey = staticmethod(survey)

    def __init__(self, weight: float = 1.0, start: float | None = None) -> None:
        super().__init__(weight, start)
        # Not buffers, which DDP would send to every rank at every step.
        self._state: dict[str, Tensor] = {}

    def get_extra_state(self) -> Any:
        return self._state

    def set_extra_state(self, state: Any) -> None:
        self._state = {name: tensor.clone() for name, tensor in state.items()}

    def lead(self, batch_size: int) -> int:
        return 2 * self._period(batch_size)

    @property
    def suspends_others(self) -> bool:
        return Shift(self._state).waiting or self.keeps_source_statistics

    @property
    def keeps_source_statistics(self) -> bool:
        return Shift(self._state).alike

    def source_weights(self, labels: Tensor) -> Tensor | None:
        self._state = {name: tensor.to(labels.device) for name, tensor in self._state.items()}
        shift = Shift(self._state)
        return shift.weights(labels) if "batch_shares" in self._state and not shift.alike else None

    def observe(self, source: DomainOutput, target: DomainOutput, age: int) -> None:
        view = target.clean
        assert view is not None
        if len(self._state.get("keys", ())) < len(view.keys):
            self._state = self._initial_state(view)
        state, memory, shift = self._state, Memory(self._state), Shift(self._state)
        slots, first = memory.write(view)
        own = view.scores.softmax(1).nan_to_num(1 / view.scores.shape[1])[first]
        shift.see_source(source)
        sums = source.labels.float().T @ normalize(source.features).nan_to_num().float()
        state["source_centres"].lerp_(sums, 0.1)
        if age <= 0 or shift.waiting:
            state["labels"][slots] = own
        period = self._period(len(view.keys))
        surveyed = shift.survey_if_due(self._survey, source, age, period, self.context)
        if age < 0 or shift.waiting:
            return
        if surveyed:
            trust = 1 if self._trusts_survey else state["shift"]
            state["labels"].lerp_(state["surveyed"], trust * shift.clarity)
        if surveyed or age % 100 == 0:
            memory.refit()
        self._relabel(target, self._votes(own, slots, view.keys), slots)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        shift = Shift(self._state)
        if shift.alike:
            # A surplus of up to a quarter may be the estimate's own error.
            surplus = (shift.weights(source.labels) - 1.25).clamp_min(0)
            losses = surplus * cross_entropy(source.scores, source.labels, reduction="none")
            return losses.mean()
        losses = cross_entropy(target.scores, target.labels, reduction="none")
        factor = 0 if shift.waiting else 0.1 + 0.9 * self.context.progress**3
        trust = self._state["apart"] * shift.clarity * target.labels.amax(1)
        return factor * (trust * losses).mean()

    @property
    def _trusts_survey(self) -> bool:
        """Even with no label shift. A backbone that learns soon outgrows the survey's labels."""
        return self.context.fixed_embeddings

    def _slots(self, batch_size: int) -> int:
        return max(min(self.context.target_size or MOST_SLOTS, MOST_SLOTS), batch_size)

    def _period(self, batch_size: int) -> int:
        """Enough steps to fill the memory."""
        return max(_LEAST_PERIOD, math.ceil(self._slots(batch_size) / batch_size))

    def _initial_state(self, view: CleanView) -> dict[str, Tensor]:
        centres = view.features.new_zeros(view.scores.shape[1], view.features.shape[1])
        memory = Memory.initial(self._slots(len(view.keys)), view)
        return memory | Shift.initial(view) | {"source_centres": centres}

    def _votes(self, own: Tensor, slots: Tensor, keys: Tensor) -> Tensor:
        state = self._state
        votes = own.lerp(self._by_centres(slots), self._centre_share)
        near = state["labels"][Memory(state).neighbours(slots, _NEIGHBOURS)].mean(1)
        votes = votes.lerp(near, self._neighbour_share)
        share = 0.15 * self._trusts_survey * (1 - state["shift"]) + 0.6 * state["shift"]
        covered = state["surveyed_keys"][slots] == keys
        return votes.lerp(state["surveyed"][slots], share * covered[:, None])

    def _relabel(self, target: DomainOutput, votes: Tensor, slots: Tensor) -> None:
        state, shift = self._state, Shift(self._state)
        shares = normalize(state["labels"].sum(0), p=1, dim=0) + 1e-4
        power = 0.5 * state["apart"] * (1 - state["shift"])
        correction = (shift.source_shares / shares).clamp(0.1, 10) ** power
        state["labels"][slots] = votes = normalize(votes * correction, p=1)
        target.labels = normalize(votes.square(), p=1).to(target.labels.dtype)
        shift.follow(shares)
        even = torch.full_like(shares, 1 / len(shares))
        target.class_weights = state["apart"] * shift.clarity * even.lerp(shares, state["shift"])

    def _by_centres(self, slots: Tensor) -> Tensor:
        """Class probabilities from the target's class centres, which the source's hold in place."""
        labels, points = self._state["labels"], self._state["points"]
        anchors = 0.2 * labels.sum() / labels.shape[1] * normalize(self._state["source_centres"])
        features, embeddings = (labels.T @ points).tensor_split([anchors.shape[1]], 1)
        centres = torch.cat([normalize(features + anchors), normalize(embeddings)], 1) / 2**0.5
        return (points[slots] @ centres.T / 0.05).softmax(1)
