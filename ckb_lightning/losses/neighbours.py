"""Self-training on pseudo-labels that the target's own structure has corrected."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from ckb_lightning.losses._memory import MOST_SLOTS, Memory
from ckb_lightning.losses._source import SourceMemory
from ckb_lightning.losses._survey import Survey, ramp, survey
from ckb_lightning.losses.term import CleanView, DomainOutput, LossTerm

_NEIGHBOURS = 5
_LEAST_PERIOD = 40


class NeighbourTerm(LossTerm):
    """Better target labels for every term, and a cross-entropy towards them.

    A sample's label mixes the model's prediction on the clean input, its closeness to each class
    centre, and the labels of its nearest neighbours in a memory of the target. Before the term
    starts, it surveys the target for label shift. With no sign of it, the labels are pulled towards
    the source's class shares. With label shift, the survey's labels join the mix, classes that the
    target lacks fade out, and the source is reweighted in batch norm to match the target.

    The cross-entropy grows from a tenth of its weight with the cube of the run's progress, so that
    early mistakes are not learnt. On augmented images it also asks for consistency.
    """

    aligns = False
    needs_classes = True

    # The ablations in the benchmarks override these.
    _centre_share: ClassVar[float] = 0.3
    _neighbour_share: ClassVar[float] = 0.5
    _t0 = 0.15
    _t1 = 0.6
    _l1 = 0.6
    _wait = 0.5
    _pp = 3
    _fade = 0.3
    _pow = 0.5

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
    def postpones(self) -> bool:
        return "waiting" in self._state

    def source_weights(self, labels: Tensor) -> Tensor | None:
        self._state = {name: tensor.to(labels.device) for name, tensor in self._state.items()}
        if "batch_shares" not in self._state:
            return None
        # The limits keep a batch alive.
        ratios = (self._state["batch_shares"] / self._source_shares).clamp(0.02, 10)
        return (labels * ratios.to(labels)).sum(1)

    def observe(self, source: DomainOutput, target: DomainOutput, age: int) -> None:
        view = target.clean
        assert view is not None
        if len(self._state.get("keys", ())) < len(view.keys):
            self._state = self._initial_state(view)
        state, memory = self._state, Memory(self._state)
        slots, first = memory.write(view)
        own = view.scores.softmax(1).nan_to_num(1 / view.scores.shape[1])[first]
        self._see_source(source)
        began = "surveyed" in state and "waiting" not in state and age > 0
        if not began:
            state["labels"][slots] = own
        self._survey_if_due(source, age)
        if age < 0 or self.postpones:
            return
        if age % 100 == 0 or not began:
            memory.refit()
        shift, fading, apart = state["shift"], state["fading"], state["apart"]
        votes = own.lerp(self._by_centres(slots), self._centre_share)
        near = state["labels"][memory.neighbours(slots, _NEIGHBOURS)].mean(1)
        votes = votes.lerp(near, self._neighbour_share)
        surveyed = state["surveyed_keys"][slots] == view.keys
        t0, t1 = (self._t0, self._t1) if self.context.fixed_embeddings else (0, self._l1)
        votes = votes.lerp(state["surveyed"][slots], (t0 + (t1 - t0) * shift) * surveyed[:, None])
        shares = normalize(state["labels"].sum(0), p=1, dim=0) + 1e-4
        # A positive power evens the shares out. A negative one lets absent classes fade.
        power = apart * (self._pow * (1 - shift) - self._fade * fading)
        correction = (self._source_shares / shares).clamp(0.1, 10) ** power
        state["labels"][slots] = votes = normalize(votes * correction, p=1)
        target.labels = normalize(votes.square(), p=1).to(target.labels.dtype)
        self._match_source_to(shares)
        even = torch.full_like(shares, 1 / len(shares))
        target.class_weights = apart * self._clarity * even.lerp(shares, shift)

    def forward(self, source: DomainOutput, target: DomainOutput) -> Tensor:
        losses = cross_entropy(target.scores, target.labels, reduction="none")
        factor = self._state["apart"] * self._clarity * (0.1 + 0.9 * self.context.progress**self._pp)
        weights = self.source_weights(source.labels)
        extra = (weights - 1).clamp_min(0) * cross_entropy(source.scores, source.labels, reduction="none")
        return factor * (losses * target.labels.amax(1)).mean() + (1 - self._state["apart"]) * extra.mean()

    @property
    def _source_shares(self) -> Tensor:
        return normalize(self._state["source_counts"], p=1, dim=0)

    @property
    def _clarity(self) -> Tensor:
        """From 1 to 0 as the source's classes overlap, or are no clusters in the embeddings.

        There, neither the target's clusters nor its predicted shares can be trusted.
        """
        classes, accuracy = self.context.outputs, self._state["source_accuracy"]
        least, chance = 0.75 - 0.3 * ramp(classes, 5, 30), 1 / classes
        fit = (self._state["centre_accuracy"] - chance) / (accuracy - chance).clamp_min(1e-6)
        return ((accuracy - least) / 0.1).clamp(0, 1) * ((fit - 0.65) / 0.15).clamp(0, 1)

    def _slots(self, batch_size: int) -> int:
        return max(min(self.context.target_size or MOST_SLOTS, MOST_SLOTS), batch_size)

    def _period(self, batch_size: int) -> int:
        """Enough steps to fill the memory."""
        return max(_LEAST_PERIOD, math.ceil(self._slots(batch_size) / batch_size))

    def _initial_state(self, view: CleanView) -> dict[str, Tensor]:
        zeros, classes = view.features.new_zeros, view.scores.shape[1]
        return Memory.initial(self._slots(len(view.keys)), view) | {
            "source_centres": zeros(classes, view.features.shape[1]),
            "source_counts": zeros(classes) + 1,
            "source_accuracy": zeros(()),
        }

    def _see_source(self, source: DomainOutput) -> None:
        state, labels = self._state, source.labels.float()
        state["source_counts"] += labels.sum(0)
        right = source.scores.argmax(1) == labels.argmax(1)
        state["source_accuracy"].lerp_(right.float().mean(), 0.2)
        sums = labels.T @ normalize(source.features).nan_to_num().float()
        state["source_centres"].lerp_(sums, 0.1)

    def _survey_if_due(self, source: DomainOutput, age: int) -> None:
        """A period before the start, and at the start. If the memory is not full by then, again."""
        state, view = self._state, source.clean
        assert view is not None
        if "source_rows" not in state:
            if "settled" in state:
                return
            state |= SourceMemory.initial(view)
        memory, period = SourceMemory(state), self._period(len(view.keys))
        memory.write(view, source.labels.argmax(1))
        if not (age >= -period and age % period == 0) and (age < 0 or "surveyed" in state):
            return
        filled = Memory(state).filled
        found = self._survey(*memory.read(), state["embeddings"][filled].float())
        state["surveyed"], state["surveyed_keys"] = state["labels"].clone(), state["keys"].clone()
        state["surveyed"][filled], state["matched_shares"] = found.labels, found.matched_shares
        for name in ("shift", "fading", "apart", "centre_accuracy"):
            state[name] = found.labels.new_tensor(getattr(found, name))
        self._match_source_to(found.labels.mean(0))
        fixed = self.context.fixed_embeddings
        state.pop("waiting", None)
        if not fixed and found.shift > 0.5 and self.context.progress < self._wait:
            state["waiting"] = state["shift"]
        elif age >= 0:
            state["labels"].lerp_(state["surveyed"], (1 if fixed else found.shift) * self._clarity)
            if state["source_written"].sum() >= period * len(view.keys):
                state["settled"] = state["source_written"]
                for name in SourceMemory.initial(view):
                    del state[name]

    def _survey(self, source: Tensor, classes: Tensor, target: Tensor) -> Survey:
        return survey(source, classes, target, self._source_shares)

    def _match_source_to(self, shares: Tensor) -> None:
        shifted = self._source_shares.lerp(shares, self._state["shift"])
        self._state["batch_shares"] = self._state["matched_shares"].lerp(shifted, self._clarity)

    def _by_centres(self, slots: Tensor) -> Tensor:
        """Class probabilities from the target's class centres, which the source's hold in place."""
        labels, points = self._state["labels"], self._state["points"]
        anchors = 0.2 * labels.sum() / labels.shape[1] * normalize(self._state["source_centres"])
        features, embeddings = (labels.T @ points).tensor_split([anchors.shape[1]], 1)
        centres = torch.cat([normalize(features + anchors), normalize(embeddings)], 1) / 2**0.5
        return (points[slots] @ centres.T / 0.05).softmax(1)
