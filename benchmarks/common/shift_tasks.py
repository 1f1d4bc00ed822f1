"""The shift tasks: named pairs of real domains, loaded as arrays of features.

A task's name is ``SET:SOURCE:TARGET``, such as ``office31_resnet50:amazon:webcam``. Several sources
are joined by ``+``. A fourth field names a variant, which changes the classes of one domain:

=============  ==========================================================================
Variant        Change
=============  ==========================================================================
``tail``       The target keeps all of one random class, and less of each next, to 10%.
``part``       The target keeps a random third of the classes, and at least two.
``half``       The target keeps a random half of its classes.
``one``        The target keeps one random class.
``open``       The source lacks a random third of the classes.
``same``       Both domains are random halves of the source, so there is no shift.
``0-9``        Both domains keep only the classes 0 to 9.
``0-9/20-30``  Both keep the classes 0 to 9, and the target also keeps 20 to 30.
=============  ==========================================================================

A domain is the file ``DATA/shifts/SET/DOMAIN.npz``, with the arrays ``features`` and ``labels``.
Office-31 and the wines lie elsewhere in the data folder, as ``benchmarks/README.md`` shows.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from common.domains import LabelledDomain, SourceAndTarget, concatenate

#: A method harms a task if it ends over this many points of accuracy below not adapting.
HARM_POINTS = 2

#: The folder of the task lists that come with the benchmarks.
TASK_LISTS = Path(__file__).parent.parent / "tasks"
#: The subfolder of ``DATA/office31-features`` that holds each set of Office-31's features.
OFFICE31_FOLDERS = {"office31_resnet50": "resnet50", "office31_dino": "dinov2-small"}
#: These sets' columns have different units, so they are standardised by the source, as a CSV's are.
TABULAR_SETS = {
    "bike_season",
    "dsads_position",
    "dsads_subject",
    "gas_drift",
    "heart_disease",
    "housing_region",
    "wine",
}

#: The seed of the variants' random draws. ``half`` and ``one`` are seeded by the task's name.
VARIANT_SEED = 11
#: In ``tail``, the fraction of its rows that the last class keeps. The first keeps all.
TAIL_FRACTION = 0.1
#: ``part`` keeps one in this many classes in the target, and ``open`` removes one in this many from
#: the source.
CLASS_DIVISOR = 3
#: ``one`` draws from the classes that have at least this many target rows, or else the largest.
MIN_ROWS_OF_ONE_CLASS = 20

ArrayDomain = LabelledDomain[np.ndarray]


def read_task_list(name: str) -> list[str]:
    """Return the tasks of a list, given its path or its name in ``benchmarks/tasks``."""
    path = Path(name)
    if not path.is_file():
        path = TASK_LISTS / f"{name}.txt"
    return path.read_text().split()


def load_task(data: Path, task: str) -> SourceAndTarget[np.ndarray]:
    """Return a task's source and target from the folder ``data``. Several sources are merged."""
    sources, target = load_sources_and_target(data, task)
    return SourceAndTarget(concatenate(sources), target)


def load_sources_and_target(data: Path, task: str) -> tuple[list[ArrayDomain], ArrayDomain]:
    """Return each of a task's sources, and its target, with features in float32."""
    set_name, source_names, target_name, *variants = task.split(":")
    sources = [_read_domain(data, set_name, name) for name in source_names.split("+")]
    target = _read_domain(data, set_name, target_name)

    if set_name == "corn_nir":
        # Each spectrometer measured the same samples, so the domains take alternate rows.
        sources = [_select(source, slice(0, None, 2)) for source in sources]
        target = _select(target, slice(1, None, 2))
    if variants:
        sources, target = _apply_variant(variants[0], task, sources, target)
    if set_name in TABULAR_SETS:
        sources, target = _standardise_by_sources(sources, target)
    return sources, target


def _read_domain(data: Path, set_name: str, domain_name: str) -> ArrayDomain:
    if set_name == "wine":
        path = data / f"wine/winequality-{domain_name}.csv"
        table = pd.read_csv(path, sep=None, engine="python")
        quality = table.pop("quality")
        return LabelledDomain(table.to_numpy("float32"), quality.to_numpy("float32"))

    if set_name in OFFICE31_FOLDERS:
        folder = data / "office31-features" / OFFICE31_FOLDERS[set_name]
    else:
        folder = data / "shifts" / set_name
    arrays = np.load(folder / f"{domain_name}.npz")
    return LabelledDomain(arrays["features"].astype("float32"), arrays["labels"])


def _apply_variant(
    variant: str, task: str, sources: list[ArrayDomain], target: ArrayDomain
) -> tuple[list[ArrayDomain], ArrayDomain]:
    """Return the sources and the target without the rows that a variant drops."""
    if variant in ("half", "one"):
        rng = np.random.default_rng(list(task.encode()))
    else:
        rng = np.random.default_rng(VARIANT_SEED)

    if variant == "same":
        whole = concatenate(sources)
        first, second = np.array_split(rng.permutation(whole.n_rows), 2)
        return [_select(whole, first)], _select(whole, second)

    n_classes = sources[0].labels.max() + 1
    source_classes = np.arange(n_classes)
    if variant == "tail":
        is_kept = _draw_long_tail(target.labels, n_classes, rng)
    elif variant in ("part", "half", "one"):
        target_classes = _draw_target_classes(variant, target.labels, n_classes, rng)
        is_kept = np.isin(target.labels, target_classes)
    elif variant == "open":
        n_unknown = round(n_classes / CLASS_DIVISOR)
        source_classes = rng.permutation(n_classes)[n_unknown:]
        is_kept = target.labels >= 0  # The target keeps every class.
    else:
        class_ranges = [_parse_class_range(text) for text in variant.split("/")]
        source_classes = class_ranges[0]
        is_kept = np.isin(target.labels, np.concatenate(class_ranges))

    sources = [_select(source, np.isin(source.labels, source_classes)) for source in sources]
    return sources, _select(target, is_kept)


def _draw_long_tail(labels: np.ndarray, n_classes: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of the rows to keep, at a rate that falls geometrically from class to class."""
    row_draws = rng.random(len(labels))
    class_ranks = rng.permutation(n_classes)
    kept_fractions = TAIL_FRACTION ** (class_ranks / (n_classes - 1))
    return row_draws < kept_fractions[labels]


def _draw_target_classes(
    variant: str, labels: np.ndarray, n_classes: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the classes that the target keeps in the variant ``part``, ``half`` or ``one``."""
    if variant == "part":
        n_kept = max(2, round(n_classes / CLASS_DIVISOR))
        return rng.permutation(n_classes)[:n_kept]

    class_sizes = np.bincount(labels, minlength=n_classes)[:n_classes]
    if variant == "half":
        present = np.flatnonzero(class_sizes)
        n_kept = round(len(present) / 2)
        return rng.permutation(present)[:n_kept]

    min_rows = min(MIN_ROWS_OF_ONE_CLASS, class_sizes.max())
    large_enough = np.flatnonzero(class_sizes >= min_rows)
    return rng.permutation(large_enough)[:1]


def _parse_class_range(text: str) -> np.ndarray:
    """Return the classes of a range such as ``0-9``, with both ends included."""
    first, last = text.split("-")
    return np.arange(int(first), int(last) + 1)


def _standardise_by_sources(
    sources: list[ArrayDomain], target: ArrayDomain
) -> tuple[list[ArrayDomain], ArrayDomain]:
    """Scale every domain by the mean and the deviation of each column over all the sources."""
    source_inputs = concatenate(sources).inputs
    mean = source_inputs.mean(0)
    deviation = source_inputs.std(0)
    scale = np.where(deviation == 0, 1, deviation)

    def standardise(domain: ArrayDomain) -> ArrayDomain:
        return LabelledDomain((domain.inputs - mean) / scale, domain.labels)

    return [standardise(source) for source in sources], standardise(target)


def _select(domain: ArrayDomain, rows: slice | np.ndarray) -> ArrayDomain:
    return LabelledDomain(domain.inputs[rows], domain.labels[rows])
