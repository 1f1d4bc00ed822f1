"""When to survey the target, and what a run keeps of the findings."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.losses._memory import Memory
from ckb_lightning.losses._source import SourceMemory
from ckb_lightning.losses._survey import Survey, ramp
from ckb_lightning.losses.term import CleanView, Context, DomainOutput

Surveyor = Callable[[Tensor, Tensor, Tensor, Tensor], Survey]
_LATEST_START = 0.5


class Shift:
    """All state is in ``tensors``, under names that the memories do not use.

    A flag is a name that is there or not, so that reading it never makes a GPU wait for the host.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    @staticmethod
    def initial(like: CleanView) -> dict[str, Tensor]:
        zeros = like.scores.new_zeros
        return {"source_counts": zeros(like.scores.shape[1]) + 1, "source_accuracy": zeros(())}

    @property
    def known(self) -> bool:
        return "surveyed" in self.tensors

    @property
    def waiting(self) -> bool:
        """Whether a backbone should learn more from the source before any labels are trusted."""
        return "waiting" in self.tensors

    @property
    def alike(self) -> bool:
        return "alike" in self.tensors

    @property
    def source_shares(self) -> Tensor:
        return normalize(self.tensors["source_counts"], p=1, dim=0)

    @property
    def clarity(self) -> Tensor:
        """From 1 to 0 as the source's classes overlap, or are no clusters in the embeddings.

        There, neither the target's clusters nor its predicted shares can be trusted.
        """
        classes, accuracy = len(self.tensors["source_counts"]), self.tensors["source_accuracy"]
        least, chance = 0.75 - 0.3 * ramp(classes, 5, 30), 1 / classes
        fit = (self.tensors["centre_accuracy"] - chance) / (accuracy - chance).clamp_min(1e-6)
        return ((accuracy - least) / 0.1).clamp(0, 1) * ((fit - 0.65) / 0.15).clamp(0, 1)

    def see_source(self, source: DomainOutput) -> None:
        self.tensors["source_counts"] += source.labels.float().sum(0)
        right = source.scores.argmax(1) == source.labels.argmax(1)
        self.tensors["source_accuracy"].lerp_(right.float().mean(), 0.2)

    def weights(self, labels: Tensor) -> Tensor:
        """Weights that give source rows the target's shares. The limits keep a batch alive."""
        ratios = (self.tensors["batch_shares"] / self.source_shares).clamp(0.02, 10)
        return (labels * ratios.to(labels)).sum(1)

    def follow(self, shares: Tensor) -> None:
        """Take these as the target's class shares, as far as the survey bears them out."""
        shifted = self.source_shares.lerp(shares, self.tensors["shift"])
        trust = 0 if self.alike else self.clarity
        self.tensors["batch_shares"] = self.tensors["matched_shares"].lerp(shifted, trust)

    def survey_if_due(
        self, surveyor: Surveyor, source: DomainOutput, age: int, period: int, context: Context
    ) -> bool:
        """A period before the start, at the start, and each period while a reason to wait lasts."""
        state, view = self.tensors, source.clean
        assert view is not None
        if "source_rows" not in state:
            if self.known:  # The last survey has dropped the source's memory.
                return False
            state |= SourceMemory.initial(view)
        SourceMemory(state).write(view, source.labels.argmax(1))
        early = context.progress < _LATEST_START
        overdue = age >= 0 and (not self.known or (self.waiting and not early))
        if not overdue and (age < -period or age % period):
            return False
        found = self._survey(surveyor)
        self._flag("waiting", found.shift > 0.5 and early and not context.fixed_embeddings)
        full = state["source_written"].sum() >= period * len(view.keys)
        if age >= 0 and full and not self.waiting:
            for name in SourceMemory.initial(view):
                del state[name]
        return True

    def _survey(self, surveyor: Surveyor) -> Survey:
        state, filled = self.tensors, Memory(self.tensors).filled
        target = state["embeddings"][filled].float()
        found = surveyor(*SourceMemory(state).read(), target, self.source_shares)
        state["surveyed"], state["surveyed_keys"] = state["labels"].clone(), state["keys"].clone()
        state["surveyed"][filled], state["matched_shares"] = found.labels, found.matched_shares
        for name in ("shift", "apart", "centre_accuracy"):
            state[name] = found.labels.new_tensor(getattr(found, name))
        self._flag("alike", found.alike)
        self.follow(found.labels.mean(0))
        return found

    def _flag(self, name: str, value: bool) -> None:
        self.tensors.pop(name, None)
        if value:
            self.tensors[name] = self.tensors["keys"].new_ones(())
