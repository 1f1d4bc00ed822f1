"""Brings the panel into a training run: remembers batches, calls the vote, and labels rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckb_lightning.labelling.learners import Learner, Network, small_network
from ckb_lightning.labelling.panel import MOST_ROWS, label, plain_float32
from ckb_lightning.labelling.trust import judge

#: A target with fewer distinct rows says too little to adapt to.
FEWEST_ROWS = 20
_MEMORIES = ("source", "target", "answered")


class Rows(NamedTuple):
    """Embeddings, a key that equal rows share, their labels, and how often each was seen."""

    keys: Tensor
    embeddings: Tensor
    labels: Tensor
    counts: Tensor


@dataclass
class Memory:
    """The latest distinct rows of one domain."""

    batches: list[Rows] = field(default_factory=list)
    seen: int = 0

    def add(self, keys: Tensor, embeddings: Tensor, labels: Tensor, most: int) -> None:
        usable = embeddings.isfinite().all(1)
        parts = keys, embeddings, labels, torch.ones_like(keys)
        self.batches.append(Rows(*(part[usable].cpu() for part in parts)))
        self.seen += len(keys)
        if sum(len(batch.keys) for batch in self.batches) > 1.5 * most:
            self.batches = [self.read(most)]

    def distinct(self) -> int:
        return len(torch.cat([batch.keys for batch in self.batches]).unique())

    def read(self, most: int) -> Rows:
        keys, embeddings, labels, counts = map(torch.cat, zip(*self.batches, strict=True))
        distinct, groups = keys.unique(return_inverse=True)
        zeros = torch.zeros_like(distinct)
        latest = zeros.scatter_reduce(0, groups, torch.arange(len(keys)), "amax").sort().values
        kept, totals = latest[-most:], zeros.index_add(0, groups, counts)
        return Rows(keys[kept], embeddings[kept], labels[kept], totals[groups[kept]])


@dataclass
class Verdict:
    """What a run keeps of a vote. It holds no row of either domain.

    Attributes:
        keys: Of the target rows that were voted on, sorted.
        labels: Their consensus, (m, k).
        source_moments: The mean and the deviation of the source's labels, (2, k).
        teacher: The weights of a network that extends the consensus to any other rows.
        unadapted: As in ``Labelling``, from the first vote on each row.
        trust: The fields of a ``Trust``. It is empty in regression.
        deviation: As in ``Labelling``.
    """

    keys: Tensor
    labels: Tensor
    source_moments: Tensor
    teacher: dict[str, Tensor]
    unadapted: Tensor
    trust: dict[str, float]
    deviation: Tensor | None

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each key's place, and whether it is there."""
        self.keys, self.labels = self.keys.to(keys.device), self.labels.to(keys.device)
        places = torch.searchsorted(self.keys, keys).clamp_max(len(self.keys) - 1)
        return places, self.keys[places] == keys

    def labels_for(self, keys: Tensor, embeddings: Tensor, classes: bool) -> tuple[Tensor, Tensor]:
        """Each row's label, and whether it has one."""
        places, known = self.find(keys)
        labels = self.labels[places]
        if not self.teacher:
            return labels, known
        self.teacher = {name: value.to(keys.device) for name, value in self.teacher.items()}
        with torch.device("meta"):
            network = small_network(embeddings.shape[1], labels.shape[1]).eval()
        scores = torch.func.functional_call(network, self.teacher, embeddings)
        taught = (scores.softmax(1) if classes else scores).nan_to_num()
        return torch.where(known[:, None], labels, taught), torch.ones_like(known)


@dataclass
class Tutor:
    """All that ``NeighbourTerm`` remembers. It saves as plain data, so that a resume is exact.

    Attributes:
        source: Emptied after the last vote.
        target: Emptied after the last vote.
        answered: The target's rows that came with a true label.
        verdict: Of the last vote. None before it, or if the target is too small.
        voted_at: The share of the run that had passed then.
        target_size: Its number of rows, where the loader says.
        sharpness: What each of the last batches needed to reach the expected confidence.
    """

    source: Memory = field(default_factory=Memory)
    target: Memory = field(default_factory=Memory)
    answered: Memory = field(default_factory=Memory)
    verdict: Verdict | None = None
    voted_at: float | None = None
    target_size: int | None = None
    sharpness: list[Tensor] = field(default_factory=list)

    def suits(self, keys: Tensor, target_size: int | None) -> bool:
        """Whether a resumed run still has this target, judged by its size and one batch."""
        whole = self.verdict is not None and not self.verdict.teacher
        known = self.verdict.keys.cpu() if self.verdict and whole else keys.cpu()
        return target_size == self.target_size and bool(torch.isin(keys.cpu(), known).any())

    def remember(
        self,
        source: tuple[Tensor, Tensor],
        labels: Tensor,
        target: tuple[Tensor, Tensor],
        answers: Tensor | None,
    ) -> None:
        """Add each domain's keys and embeddings. Equal rows with other labels stay apart."""
        if answers is not None:
            rows = answers.isfinite().all(1)
            self.answered.add(target[0][rows], target[1][rows], answers[rows].float(), MOST_ROWS)
        places = torch.arange(1, labels.shape[1] + 1, device=labels.device)
        keys = source[0] + (labels.float().contiguous().view(torch.int32) * places).sum(1)
        self.source.add(keys, source[1], labels.float(), _most_of_source(labels))
        self.target.add(target[0], target[1], labels.new_zeros(len(target[0]), 0), MOST_ROWS)

    def has_seen_enough(self) -> bool:
        """Whether each memory is full, or has seen its rows twice on average."""
        limits = _most_of_source(self.source.batches[0].labels), MOST_ROWS
        memories = zip((self.source, self.target), limits, strict=True)
        return all(memory.seen >= min(most, 2 * memory.distinct()) for memory, most in memories)

    def vote(self, panel: Mapping[str, Learner], classes: bool, seed: int, steps: int) -> None:
        source = self.source.read(_most_of_source(self.source.batches[0].labels))
        target, earlier, self.verdict = self._target(source.labels.shape[1]), self.verdict, None
        if len(target.keys) < FEWEST_ROWS or len(source.keys) < 2:
            return
        # Rows that the source repeats keep their weight, as they say how likely each label is.
        times = (source.counts // (int(source.counts.float().quantile(0.1)) + 1)).clamp(1, 100)
        rows, known = (x.repeat_interleave(times, 0)[-2 * len(times) - 1000 :] for x in source[1:3])
        answered, given, answers = target.labels.isfinite().all(1), known, target.labels
        if classes:
            given, answers = known.argmax(1), torch.where(answered, answers.argmax(1), -1)
        found = label(rows, given, target.embeddings, panel, seed, answers)
        labels = torch.nn.functional.pad(found.labels, (0, known.shape[1] - found.labels.shape[1]))
        teacher: dict[str, Tensor] = {}
        if (target.counts == 1).float().mean() > 0.05:  # So there are rows that were never seen.
            with plain_float32(seed):
                student = Network(None, steps, classes, decay=1e-3)
                teacher = dict(student.fit(target.embeddings, labels).state_dict())
        unadapted, trust = found.unadapted, {}
        if earlier is not None:
            places, seen = (x.cpu() for x in earlier.find(target.keys))
            unadapted = torch.where(seen, earlier.unadapted.cpu()[places], unadapted)
        if classes and not answered.all():
            trust = vars(judge(labels[~answered], unadapted[~answered]))
            if earlier is not None and earlier.trust:  # A backbone grows sure of its mistakes too.
                trust |= {name: earlier.trust[name] for name in ("accuracy", "low")}
                trust["high"] = max(trust["high"], earlier.trust["high"])
        keys, order = target.keys.sort()
        moments = torch.stack([known.mean(0), known.std(0)])
        parts = moments, teacher, unadapted[order], trust, found.deviation
        self.verdict = Verdict(keys, labels[order], *parts)

    def forget_rows(self) -> None:
        self.source, self.target, self.answered = Memory(), Memory(), Memory()

    def _target(self, outputs: int) -> Rows:
        """The target's rows, with their true labels or NaN."""
        rows = self.target.read(MOST_ROWS)
        rows = rows._replace(labels=torch.full((len(rows.keys), outputs), torch.nan))
        return Memory([rows, *self.answered.batches]).read(2 * MOST_ROWS)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | {"verdict": self.verdict and dict(vars(self.verdict))}
        for name in _MEMORIES:
            state[name] = {
                "batches": list(map(list, state[name].batches)),
                "seen": state[name].seen,
            }
        return state | {"sharpness": list(self.sharpness)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Tutor":
        """Release 0.1.0 kept another memory. A run that resumes from it votes afresh."""
        if "voted_at" not in state:
            return cls()
        fields: dict[str, Any] = {
            **state,
            "verdict": state["verdict"] and Verdict(**state["verdict"]),
        }
        for name in _MEMORIES:
            batches = [Rows(*(x.cpu() for x in rows)) for rows in state[name]["batches"]]
            fields[name] = Memory(batches, state[name]["seen"])
        fields["sharpness"] = list(state["sharpness"])
        return cls(**fields)


def _most_of_source(labels: Tensor) -> int:
    return max(2 * MOST_ROWS, 16 * labels.shape[1])
