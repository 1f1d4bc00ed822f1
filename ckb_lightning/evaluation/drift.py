"""Whether some rows differ from earlier ones, in which columns, and if class shares explain it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from scipy.optimize import nnls
from scipy.stats import norm

from ckb_lightning.core.errors import Issue, listing
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.reference import Profile, Reference

#: The chance of any false alarm in a batch. All its events share it.
RISK = 0.02
#: Many rows prove any small change. So an event's share also has to move by this many of its
#: standard deviations (Cohen's "small" effect), and by this much of all rows.
LEAST_EFFECT, LEAST_SHARE = 0.2, 0.03
#: From this ``Drift.damage``, a model's probabilities no longer tell what to expect.
DAMAGED = 0.05


@dataclass
class Drift:
    """What ``compare`` finds.

    Attributes:
        kind: ``"class_shares"`` if another mix of the same classes explains all that moved, and
            ``"inputs"`` if the classes themselves look different.
        size: The most that any event's share moved, if that is significant.
        columns: How far each input column that moved did so, with those that matter most first.
        issues: Columns that look damaged.
        damage: The share of the columns' importance that those have.
        exposure: The mean size of the moves, by importance, unless class shares explain them.
    """

    kind: Literal["none", "class_shares", "inputs"] = "none"
    size: float = 0.0
    columns: dict[str, float] = field(default_factory=dict)
    issues: list[Issue] = field(default_factory=list)
    damage: float = 0.0
    exposure: float = 0.0

    def corrupted_fraction(self, classes: int) -> float:
        """The share of predictions that the damage may make wrong. It often makes a model surer."""
        return min(2 * self.damage, 1) * (1 - 1 / classes)


def since_source(reference: Reference) -> Drift | None:
    """Of a fit's target. The network has learnt the source's rows, so predictions do not count."""
    if not (reference.source and reference.target):
        return None
    skip = [len(reference.columns) - 1]
    return compare(reference.columns, reference.source, reference.target, "the source", skip)


def compare(
    columns: Sequence[Column], old: Profile, new: Profile, then: str, skip: Collection[int] = ()
) -> Drift:
    """``then`` is what messages call the old rows. The columns at ``skip`` are not looked at."""
    if not (old.rows.sum() and new.rows.sum()):
        return Drift()
    starts = np.cumsum([0, *(column.size for column in columns)])
    used = np.repeat([n not in skip for n in range(len(columns))], np.diff(starts))
    before, now = (x.events.sum(0) / x.rows.sum() for x in (old, new))
    moves = used * _significant(before, now, old.rows.sum(), new.rows.sum())
    if not moves.any():
        return Drift()
    sizes = np.maximum.reduceat(np.abs(moves), starts[:-1])
    moved = [n for n in np.flatnonzero(sizes).tolist() if columns[n].role == "input"]

    swaps = _swaps(columns, old, new, [n for n in moved if sizes[n] > 0.3])
    found: dict[str, dict[int, str]] = {code: {} for code in _ADVICE}
    for n in moved:
        gap, name = starts[n + 1] - 1, f"'{columns[n].name}'"
        if n in swaps:
            found["swapped_columns"][n] = f"{name} looks as '{columns[swaps[n]].name}' did"
        elif moves[gap] > 0:
            found["new_gaps"][n] = f"{name} ({now[gap]:.0%} of rows, from {before[gap]:.0%})"
        elif columns[n].edges[3:] and _zeros(old, n) < 0.2 and _zeros(new, n) > 0.8:
            found["new_gaps"][n] = f"{name} (0 in {_zeros(new, n):.0%} of rows)"
        elif columns[n].categories > 2 and moves[gap - 1] > 0:  # With one, it names the domain.
            found["new_categories"][n] = f"{name} ({now[gap - 1]:.0%} of rows)"
        elif columns[n].edges[1:] and (factor := _rescaling(old, new, n)):
            words = f"{factor:.3g} times" if factor > 1 else f"1/{1 / factor:.3g} of"
            found["other_units"][n] = f"{name} (about {words} its usual size)"
    # Some more gaps or categories are usual in another domain.
    damaged = {*found["other_units"], *swaps}
    damaged |= {n for n in (*found["new_gaps"], *found["new_categories"]) if sizes[n] > 0.5}
    # A damaged column has lost what it says, however much of its spread is left.
    costs = sizes * [(3 if n in damaged else 1) * x.importance for n, x in enumerate(columns)]
    moved.sort(key=lambda n: (-costs[n], -sizes[n]))
    issues = [
        Issue(code, _ADVICE[code].format(listing(cases[n] for n in moved if n in cases), then))
        for code, cases in found.items()
        if cases
    ]
    # Values far outside their range can swamp the other columns.
    swamps = {n: 5 if n in found["other_units"] else 1 for n in damaged}
    explained = not issues and _is_mixture(old, now, new.rows.sum(), used)
    projected = [sizes[n] for n, x in enumerate(columns) if x.role == "projection"]
    exposure = max(sizes @ [x.importance for x in columns], np.mean(projected or 0))
    return Drift(
        "class_shares" if explained else "inputs",
        float(sizes.max()),
        {columns[n].name: float(sizes[n]) for n in moved},
        issues,
        min(sum(float(sizes[n]) * columns[n].importance * swamps[n] for n in damaged), 1.0),
        0.0 if explained else float(exposure),
    )


_ADVICE = {
    "other_units": "These columns may be in other units than in {1}: {0}. Check their units.",
    "swapped_columns": "Columns may have swapped names: {0} in {1}. Check the header.",
    "new_gaps": "These columns are blank more often than in {1}: {0}. Check how the file was made.",
    "new_categories": "These columns have categories that the model never learnt: {0}. If they are "
    "new spellings, change them back.",
}


def _significant(before: np.ndarray, now: np.ndarray, earlier: float, later: float) -> np.ndarray:
    """Each share's change, or 0 where it is small or could be chance.

    It is a z-test with Bonferroni's correction. The variance is the greatest that any share between
    the two has, which keeps it valid for rare events and few rows.
    """
    change = now - before
    middle = np.clip(0.5, np.minimum(before, now), np.maximum(before, now))
    spread = np.sqrt((middle * (1 - middle)).clip(0))
    chance = norm.isf(RISK / 2 / len(change)) * np.sqrt(1 / earlier + 1 / later)
    return change * (np.abs(change) > np.maximum(max(chance, LEAST_EFFECT) * spread, LEAST_SHARE))


def _is_mixture(old: Profile, now: np.ndarray, later: float, used: np.ndarray) -> bool:
    """Whether the old classes, in the shares that fit best, give every event its new share."""
    if not 1 < len(old.rows) <= used.sum() / 4:
        return False
    classes, now = old.events[:, used] / old.rows[:, None], now[used]
    # The last equation makes the shares add up to 1.
    shares = nnls(np.vstack([classes.T, np.full(len(classes), 100)]), np.append(now, 100))[0]
    mixed, earlier = shares @ classes, 1 / (shares**2 / old.rows).sum()
    # Few rows prove no single event wrong, so the mixture also has to explain most of the change.
    chance = (mixed * (1 - mixed)).sum() * (1 / earlier + 1 / later)
    change = np.square(now - old.events[:, used].sum(0) / old.rows.sum()).sum()
    explained = np.square(now - mixed).sum() < chance + 0.1 * change
    return bool(explained and not _significant(mixed, now, earlier, later).any())


def _mean_and_spread(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, square = sums[1:] / np.where(sums[0] > 0, sums[0], np.nan)
    return mean, np.sqrt((square - mean**2).clip(0))


def _zeros(profile: Profile, place: int) -> float:
    """Their share of a column. Some programs write 0 for a blank."""
    given, others = profile.moments[:, 0, place]
    return 1 - others / given if given else 0.0


def _rescaling(old: Profile, new: Profile, place: int) -> float | None:
    """The ratio of the typical sizes, if it is beyond what the column's own spread makes likely."""
    (before, spread), (now, _) = (_mean_and_spread(x.moments[1, :, place]) for x in (old, new))
    beyond = np.clip(3 * spread, np.log(2), np.log(8))
    varied = spread > 1e-4  # One value for each domain is a marker, such as a site's number.
    return float(np.exp(now - before)) if varied and abs(now - before) > beyond else None


def _swaps(
    columns: Sequence[Column], old: Profile, new: Profile, moved: list[int]
) -> dict[int, int]:
    """The columns that have taken each other's mean and spread, and no third column's."""
    numbers = [n for n in moved if columns[n].edges]
    (mean, spread), (now, now_spread) = (_mean_and_spread(x.moments[0]) for x in (old, new))
    others = np.array([x.role == "input" and bool(x.edges) for x in columns])
    slack, found = 0.1 + 3 / new.rows.sum() ** 0.5, {}
    for n in numbers:
        gaps = np.maximum(np.abs(now[n] - mean), np.abs(now_spread[n] - spread) / 2)
        alike = np.flatnonzero(others & (gaps < slack * spread))
        if len(alike) == 1 and alike[0] != n:
            found[n] = int(alike[0])
    for _ in range(len(found)):  # Only cycles are left.
        found = {n: m for n, m in found.items() if m in found and n in found.values()}
    return found
