"""Loaders that shard themselves by rank.

They are not ``DataLoader`` objects, so Lightning injects no sampler: its samplers would pad the
evaluation sets, and give both domains the same indices.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ckb_lightning.core.distributed import rank_and_size
from ckb_lightning.core.randomness import mix, seeded
from ckb_lightning.core.robust import originals
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.readers.domain import Rows


class Pixels:
    """Images that reach a GPU as bytes, a quarter of the size, and become floats there."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def pin_memory(self) -> "Pixels":
        return Pixels(self.values.pin_memory())

    def to(self, device: torch.device, **_: Any) -> Tensor:
        return self.values.to(device, non_blocking=self.values.is_pinned()) / 255


@dataclass
class Split:
    """Some of a domain's rows, in order. ``labels`` and ``origins`` cover the whole domain."""

    rows: Rows
    indices: np.ndarray
    labels: Tensor | None = None
    origins: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def sample(self, most: int) -> "Split":
        """At most so many rows, always the same ones."""
        positions = np.sort(np.random.default_rng(0).permutation(len(self))[:most])
        return replace(self, indices=self.indices[positions])

    def labelled(self) -> "Split":
        """The rows that have a label."""
        known = False if self.labels is None else is_labelled(self.labels)[self.indices]
        return replace(self, indices=self.indices[np.broadcast_to(known, len(self))])

    def hold_out(self, fraction: float, seed: int, keys: np.ndarray) -> tuple["Split", "Split"]:
        """The rows to train on, and ``fraction`` of each class. Every class keeps a row.

        Rows with the same of the ``keys`` are copies, and stay on one side.
        """
        assert self.labels is not None
        labels = self.labels.numpy()[self.indices]
        groups = labels if labels.ndim == 1 else np.zeros(len(self))
        if self.origins is not None:
            groups = groups + (groups.max() + 1) * self.origins[self.indices]
        shuffled = np.random.default_rng(seed).permutation(len(self))
        held, first = np.zeros(len(self), dtype=bool), originals(keys)
        shuffled = shuffled[first[shuffled] == shuffled]
        for group in np.unique(groups):
            members = shuffled[groups[shuffled] == group]
            held[members[: min(round(fraction * len(members)), len(members) - 1)]] = True
        held = held[first] & np.isin(groups, groups[~held[first]])
        return replace(self, indices=self.indices[~held]), replace(self, indices=self.indices[held])

    def fetch(
        self, positions: np.ndarray, seed: int, raw: bool = False
    ) -> tuple[Any, Tensor | None]:
        """With ``raw``, images come as ``Pixels``."""
        indices = self.indices[positions]
        inputs: Any
        if not len(indices):
            inputs = torch.empty(0, *self.rows.shape)
        elif raw and (pixels := self.rows.pixels(indices)) is not None:
            inputs = Pixels(pixels)
        elif not self.rows.in_memory:
            with seeded(seed):  # For the dataset's own random transforms.
                inputs = self.rows.take(indices)
        else:
            inputs = self.rows.take(indices)
        if self.labels is None:
            return inputs, None
        labels = self.labels[torch.from_numpy(indices)]
        return inputs, labels.float() if labels.is_floating_point() else labels

    def source_ids(self, positions: np.ndarray) -> dict[str, Tensor]:
        """The part of a batch that says which source each row is from, if there are several."""
        if self.origins is None:
            return {}
        return {"source_ids": torch.from_numpy(self.origins[self.indices[positions]])}


class Shuffle:
    """Maps a step to positions. Each pass over a domain has an order of its own.

    A pass drops the rows that do not fill a batch. A domain smaller than the batch is repeated.
    """

    def __init__(self, size: int, batch_size: int, seed: int) -> None:
        self.size, self.batch_size, self.seed = size, batch_size, seed
        self.batches = max(size // batch_size, 1)
        self._pass, self._order = -1, np.empty(0, dtype=int)

    def __call__(self, step: int) -> np.ndarray:
        number, batch = divmod(step, self.batches)
        if number != self._pass:
            order = np.random.default_rng([self.seed, number]).permutation(self.size)
            self._pass, self._order = number, np.resize(order, self.batches * self.batch_size)
        return self._order[batch * self.batch_size : (batch + 1) * self.batch_size]


class Turns:
    """A ``Shuffle`` for several sources, which take the places of a batch in turn."""

    def __init__(self, origins: np.ndarray, batch_size: int, seed: int) -> None:
        self.members = [np.flatnonzero(origins == number) for number in np.unique(origins)]
        self.batch_size, self.seed, count = batch_size, seed, len(self.members)
        self.shuffles = [
            Shuffle(len(rows), len(range(number, batch_size, count)), mix(seed, number))
            for number, rows in enumerate(self.members)
        ]

    def __call__(self, step: int) -> np.ndarray:
        positions = np.empty(self.batch_size, dtype=int)
        for number, (rows, shuffle) in enumerate(zip(self.members, self.shuffles, strict=True)):
            positions[number :: len(self.members)] = rows[shuffle(step)]
        return positions


def _order(split: Split, batch_size: int, seed: int) -> Shuffle | Turns:
    if split.origins is None:
        return Shuffle(len(split), batch_size, seed)
    return Turns(split.origins[split.indices], batch_size, seed)


class Guide(NamedTuple):
    """A pseudo-label and its weight for each place in the target's split.

    With ``class_aware``, half of each batch has the same few classes in both domains.
    """

    classes: Tensor
    weights: Tensor
    class_aware: bool


class _Plan(NamedTuple):
    step: int
    places: list[np.ndarray]
    pseudo_labels: tuple[Tensor, Tensor] | None


class _Relay:
    """A sampler that draws each key as late as it can, so that a new ``Guide`` takes effect."""

    keys: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.keys


class _Batches(Dataset[Any]):
    """Whole batches by key, fetched here or ahead of time by worker processes."""

    def __init__(self, splits: list[Split], workers: int) -> None:
        self.rank, self.ranks = rank_and_size()
        self.has_vectors = all(s.rows.in_memory and len(s.rows.shape) == 1 for s in splits)
        self.workers = 0 if self.has_vectors else workers
        self._keys = _Relay()
        self._loader: DataLoader[Any] | None = None

    def fetch(self, keys: Iterable[Any]) -> Iterator[Any]:
        if not self.workers:
            return map(self.__getitem__, keys)
        self._keys.keys = keys
        if self._loader is None:
            self._loader = DataLoader(
                self,
                batch_size=None,
                sampler=self._keys,
                num_workers=self.workers,
                persistent_workers=True,
                pin_memory=torch.cuda.is_available(),
                generator=torch.Generator(),
            )
        return iter(self._loader)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loader": None, "_keys": None, "trainer": None}


class TrainLoader(_Batches):
    """Batches ``{"source": (inputs, labels), "target": inputs}``, as a function of the step.

    If the target has labels, they are the user's ``target_labels``, and come under that key. Their
    rows then take turns in every eighth place of the batch. Several sources add ``source_ids``, and
    with none there is no ``source``. A ``guide`` adds ``pseudo_labels``.
    """

    def __init__(
        self,
        source: Split | None,
        target: Split,
        batch_size: int,
        steps: int | None,
        seed: int,
        workers: int,
    ) -> None:
        self.splits = (target,) if source is None else (source, target)
        super().__init__(list(self.splits), workers)
        self.batch_size, self.seed = batch_size, seed
        self.shuffles = [
            _order(split, batch_size * self.ranks, mix(seed, side))
            for side, split in enumerate(self.splits)
        ]
        # More devices make each batch larger, and leave the number of steps as it is.
        self.steps = steps or max(min(map(len, self.splits)) // batch_size, 1)
        self.trainer: Any = None
        self.guide: Guide | None = None
        self.raw, self._position = False, 0
        known = () if target.labels is None else is_labelled(target.labels)[target.indices]
        self._answers = np.random.default_rng(seed).permutation(np.flatnonzero(known))

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, key: int | _Plan) -> dict[str, Any]:
        step, places, guessed = key if isinstance(key, _Plan) else self._plan(key)
        batch = self._batch(places, [mix(x.seed, step, self.rank) for x in self.shuffles])
        return batch if guessed is None else batch | {"pseudo_labels": guessed}

    def _plan(self, step: int) -> _Plan:
        mine = slice(self.rank * self.batch_size, (self.rank + 1) * self.batch_size)
        places = [shuffle(step).copy() for shuffle in self.shuffles]
        if self.guide and self.guide.class_aware:
            self._draw_by_class(self.guide, places, np.random.default_rng([self.seed, step]))
        if count := min(len(self._answers), len(places[-1][::8])):
            turns = np.arange(step * count, (step + 1) * count)
            places[-1][: 8 * count : 8] = self._answers.take(turns, mode="wrap")
        places, guide = [positions[mine] for positions in places], self.guide
        return _Plan(step, places, guide and (guide.classes[places[-1]], guide.weights[places[-1]]))

    def _draw_by_class(
        self, guide: Guide, places: list[np.ndarray], random: np.random.Generator
    ) -> None:
        """Every second place gets one of three rows, or more, of a class that both domains have."""
        source = self.splits[0]
        assert source.labels is not None
        guessed = guide.classes.where(guide.weights > 0, -1)
        sides = source.labels.numpy()[source.indices], guessed.numpy()
        room = len(places[0][1::2])
        chosen = random.permutation(np.intersect1d(*sides))[: max(room // 3, 2)]
        for labels, positions in zip(sides, places, strict=True):
            for name, own in zip(
                chosen, np.array_split(np.arange(room), max(len(chosen), 1)), strict=False
            ):
                members = random.permutation(np.flatnonzero(labels == name))
                positions[2 * own + 1] = np.resize(members, len(own))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """It goes on from the Trainer's count of batches, which survives a resume and a reload."""
        if self.trainer is not None:
            self._position = self.trainer.fit_loop.epoch_loop.batch_progress.total.processed
        for batch in self.fetch(
            map(self._plan, range(self._position, self._position + self.steps))
        ):
            self._position += 1
            yield batch

    def sample(self, most_source: int, most_target: int) -> Iterator[dict[str, Any]]:
        """So many random rows of each domain once, and the target's labelled rows, on any rank."""
        random, sizes = np.random.default_rng(self.seed), (most_source, most_target)
        pairs = zip(self.splits, sizes[-len(self.splits) :], strict=True)
        chosen = [random.permutation(len(split))[:most] for split, most in pairs]
        chosen[-1] = np.concatenate(
            [self._answers, chosen[-1][~np.isin(chosen[-1], self._answers)]]
        )
        size = max(self.batch_size, 512 if len(self.splits[0].rows.shape) == 1 else 1)
        count = math.ceil(max(map(len, chosen)) / size)
        parts = [np.array_split(np.resize(rows, max(len(rows), count)), count) for rows in chosen]
        for number, places in enumerate(zip(*parts, strict=True)):
            yield self._batch(list(places), [number] * len(places))

    def _batch(self, places: list[np.ndarray], seeds: list[int]) -> dict[str, Any]:
        parts = zip(self.splits, places, seeds, strict=True)
        *source, (inputs, answers) = (
            split.fetch(rows, seed, self.raw) for split, rows, seed in parts
        )
        batch = {"source": source[0], **self.splits[0].source_ids(places[0])} if source else {}
        return (
            batch | {"target": inputs} | ({"target_labels": answers} if len(self._answers) else {})
        )

    # With these two, Lightning knows that the loader resumes within an epoch.
    def state_dict(self) -> dict[str, int]:
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        pass


class EvalLoader(_Batches):
    """Each row once, in order. Ranks take batches in turn, and get empty ones at the end.

    Args:
        splits: By name.
        form: Makes a batch from a split's name, inputs and labels.
    """

    def __init__(
        self,
        splits: dict[str, Split],
        form: Callable[[str, Tensor, Tensor | None], Any],
        batch_size: int,
        workers: int,
    ) -> None:
        super().__init__(list(splits.values()), workers)
        self.splits, self.form, self.batch_size = splits, form, batch_size
        self.plan = [
            (name, (turn * self.ranks + self.rank) * batch_size)
            for name, split in splits.items()
            for turn in range(math.ceil(len(split) / (batch_size * self.ranks)))
        ]

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, number: int) -> Any:
        name, start = self.plan[number]
        split = self.splits[name]
        positions = np.arange(start, min(start + self.batch_size, len(split)))
        batch = self.form(name, *split.fetch(positions, seed=start))
        return batch if split.origins is None else batch | split.source_ids(positions)

    def __iter__(self) -> Iterator[Any]:
        yield from self.fetch(range(len(self)))


def by_domain(name: str, inputs: Tensor, labels: Tensor | None) -> dict[str, Any]:
    return {name: inputs if labels is None else (inputs, labels)}


def labelled(name: str, inputs: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return inputs, labels


def unlabelled(name: str, inputs: Tensor, labels: Tensor | None) -> Tensor:
    return inputs
