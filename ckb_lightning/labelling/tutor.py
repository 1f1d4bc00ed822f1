"""Brings the panel into a training run: remembers batches, calls the vote, and labels rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckb_lightning.labelling.learners import Learner, Network, small_network
from ckb_lightning.labelling.panel import MOST_ROWS, label, plain_float32
from ckb_lightning.labelling.sourceless import relabel
from ckb_lightning.labelling.trust import judge

#: A target with fewer distinct rows says too little to adapt to.
FEWEST_ROWS = 20
_MEMORIES = ("source", "target", "answered")


class Rows(NamedTuple):
    """Embeddings, a key that equal rows share, their labels, and how often each was seen.

    The ``notes`` of a source row are its source's number. With no source, those of a target row
    are the model's logits.
    """

    keys: Tensor
    embeddings: Tensor
    labels: Tensor
    counts: Tensor
    notes: Tensor


@dataclass
class Memory:
    """The latest distinct rows of one domain."""

    batches: list[Rows] = field(default_factory=list)
    seen: int = 0

    def add(
        self, keys: Tensor, embeddings: Tensor, labels: Tensor, notes: Tensor, most: int
    ) -> None:
        usable = embeddings.isfinite().all(1)
        parts = keys, embeddings, labels, torch.ones_like(keys), notes
        self.batches.append(Rows(*(part[usable].cpu() for part in parts)))
        self.seen += len(keys)
        if sum(len(batch.keys) for batch in self.batches) > 1.5 * most:
            self.batches = [self.read(most)]

    def distinct(self) -> int:
        return len(torch.cat([batch.keys for batch in self.batches]).unique())

    def read(self, most: int) -> Rows:
        keys, embeddings, labels, counts, notes = map(torch.cat, zip(*self.batches, strict=True))
        distinct, groups = keys.unique(return_inverse=True)
        zeros = torch.zeros_like(distinct)
        latest = zeros.scatter_reduce(0, groups, torch.arange(len(keys)), "amax").sort().values
        kept, totals = latest[-most:], zeros.index_add(0, groups, counts)
        return Rows(keys[kept], embeddings[kept], labels[kept], totals[groups[kept]], notes[kept])


@dataclass
class Verdict:
    """What a run keeps of a vote. It holds no row of either domain.

    Attributes:
        keys: Of the target rows that were voted on, sorted.
        labels: Their consensus, (m, k).
        source_moments: The mean and the deviation of the source's labels, (2, k).
        teacher: The weights of a network that extends the consensus to any other rows.
        unadapted: As in ``Labelling``, from the first vote on each row.
        trust: The fields of a ``Trust``. It is empty where none is calibrated.
        deviation: As in ``Labelling``, and so is ``usage``.
    """

    keys: Tensor
    labels: Tensor
    source_moments: Tensor
    teacher: dict[str, Tensor]
    unadapted: Tensor
    trust: dict[str, float]
    deviation: Tensor | None
    usage: list[float]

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

    def remember_source(
        self, keys: Tensor, embeddings: Tensor, labels: Tensor, origins: Tensor | None
    ) -> None:
        """Equal rows with other labels, or from other sources, stay apart."""
        origins = torch.zeros_like(keys) if origins is None else origins
        places = torch.arange(1, labels.shape[1] + 1, device=labels.device)
        keys = keys + (labels.float().contiguous().view(torch.int32) * places).sum(1) + origins
        self.source.add(keys, embeddings, labels.float(), origins, _most_of_source(labels))

    def remember_target(
        self, keys: Tensor, embeddings: Tensor, logits: Tensor, answers: Tensor | None
    ) -> None:
        if answers is not None:
            rows = answers.isfinite().all(1)
            parts = keys, embeddings, answers.float(), logits
            self.answered.add(*(part[rows] for part in parts), MOST_ROWS)  # type: ignore[call-arg,arg-type]
        self.target.add(keys, embeddings, logits[:, :0], logits, MOST_ROWS)

    def has_seen_enough(self) -> bool:
        """Whether each memory is full, or has seen its rows twice on average."""
        memories = [(self.target, MOST_ROWS)]
        memories += [(self.source, _most_of_source(x.labels)) for x in self.source.batches[:1]]
        return all(memory.seen >= min(most, 2 * memory.distinct()) for memory, most in memories)

    def vote(
        self,
        panel: Mapping[str, Learner],
        classes: bool,
        seed: int,
        steps: int,
        unknown: int | None,
    ) -> None:
        source, earlier, self.verdict = self._source(), self.verdict, None
        outputs = (self.target.batches[0].notes if source is None else source.labels).shape[1]
        target = self._target(outputs)
        if len(target.keys) < FEWEST_ROWS or (source is not None and len(source.keys) < 2):
            return
        answered, answers = target.labels.isfinite().all(1), target.labels
        answers = torch.where(answered, answers.argmax(1), -1) if classes else answers
        if source is None:
            found = relabel(target.embeddings, target.notes, answers, seed)
        else:
            given = source.labels.argmax(1) if classes else source.labels
            found = label(
                source.embeddings,
                given,
                target.embeddings,
                panel,
                seed,
                answers,
                source.notes,
                unknown,
            )
        labels = torch.nn.functional.pad(found.labels, (0, outputs - found.labels.shape[1]))
        teacher: dict[str, Tensor] = {}
        if (target.counts == 1).float().mean() > 0.05:  # So there are rows that were never seen.
            with plain_float32(seed):
                student = Network(None, steps, classes, decay=1e-3)
                teacher = dict(student.fit(target.embeddings, labels).state_dict())
        unadapted, trust = found.unadapted, {}
        if earlier is not None:
            places, seen = (x.cpu() for x in earlier.find(target.keys))
            unadapted = torch.where(seen, earlier.unadapted.cpu()[places], unadapted)
        if classes and not answered.all() and source is not None and unknown is None:
            trust = vars(judge(labels[~answered], unadapted[~answered]))
            if earlier is not None and earlier.trust:  # A backbone grows sure of its mistakes too.
                trust |= {name: earlier.trust[name] for name in ("accuracy", "low")}
                trust["high"] = max(trust["high"], earlier.trust["high"])
        keys, order = target.keys.sort()
        known = labels if source is None else source.labels
        moments = torch.stack([known.mean(0), known.std(0)])
        parts = moments, teacher, unadapted[order], trust, found.deviation, found.usage
        self.verdict = Verdict(keys, labels[order], *parts)

    def _source(self) -> Rows | None:
        """Rows that a source repeats keep their weight, as they say how likely each label is."""
        if not self.source.batches:
            return None
        rows = self.source.read(_most_of_source(self.source.batches[0].labels))
        times = torch.ones_like(rows.counts)
        for own in (rows.notes == number for number in rows.notes.unique()):
            usual = int(rows.counts[own].float().quantile(0.1)) + 1
            times[own] = (rows.counts[own] // usual).clamp(1, 100)
        return Rows(*(x.repeat_interleave(times, 0)[-2 * len(times) - 1000 :] for x in rows))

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
