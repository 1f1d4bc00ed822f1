"""The paper's benchmarks: where their domains lie in a download, and what they must hold."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

from ckb_lightning.core.errors import InputError, listing, suggestion, warn
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.digits import read_digits
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions


@dataclass(frozen=True)
class Benchmark:
    """``sizes`` gives each domain's number of samples. ``home`` says where to get the data."""

    title: str
    classes: int
    sizes: dict[str, int]
    home: str

    @property
    def tasks(self) -> list[tuple[str, str]]:
        return list(permutations(self.sizes, 2))  # type: ignore[arg-type]


_OFFICE = {"amazon": 2817, "dslr": 498, "webcam": 795}

BENCHMARKS = {
    "office31": Benchmark(
        "Office-31", 31, _OFFICE, "the Domain Adaptation Project of Saenko et al., 2010"
    ),
    "office31_refurbished": Benchmark(
        "Refurbished Office-31", 31, _OFFICE, "Modern-Office-31, from the Adaptiope project"
    ),
    "office_home": Benchmark(
        "Office-Home",
        65,
        {"art": 2427, "clipart": 4365, "product": 4439, "real_world": 4357},
        "hemanthdv.org/OfficeHome-Dataset (non-commercial use)",
    ),
    "imageclef": Benchmark(
        "ImageCLEF-DA", 12, {"c": 600, "i": 600, "p": 600}, "imageclef.org/2014/adaptation"
    ),
    "office10": Benchmark(
        "Office-Caltech10",
        10,
        {"amazon": 958, "caltech": 1123, "dslr": 157, "webcam": 295},
        "the ten classes that Office-31 and Caltech-256 share (Gong et al., 2012)",
    ),
    "digits": Benchmark("Digits", 10, {"mnist": 60000, "usps": 7291}, "torchvision"),
}


def get_benchmark(name: str) -> Benchmark:
    if name not in BENCHMARKS:
        raise InputError(
            f"There is no benchmark '{name}'{suggestion(name, BENCHMARKS)}. "
            f"Choose from {listing(BENCHMARKS, 10)}."
        )
    return BENCHMARKS[name]


def domain_name(name: str, domain: str) -> str:
    """The benchmark's own spelling of a domain, given any spelling or its first letter."""
    benchmark = get_benchmark(name)
    for known in benchmark.sizes:
        if _plain(domain) in (_plain(known), known[0]):
            return known
    raise InputError(
        f"{benchmark.title} has no domain '{domain}'. Choose from {listing(benchmark.sizes)}, "
        f"and give the data's folder as {setting('root')}."
    )


def check_present(name: str, root: str | None, domain: str) -> None:
    """Say where to get the data if it is missing. The digits are checked when they are read."""
    benchmark = get_benchmark(name)
    if root is None:
        raise InputError(
            f"Set {setting('root')} to the folder of {benchmark.title}. Get it from "
            f"{benchmark.home}."
        )
    if name != "digits":
        _locate(name, Path(root).expanduser(), domain)


def read_domain(
    name: str, root: str | None, domain: str, options: ReadOptions, download: bool, test: bool
) -> Domain:
    """One domain. ``test`` asks for the digits' test split."""
    benchmark, domain = get_benchmark(name), domain_name(name, domain)
    check_present(name, root, domain)
    folder = Path(str(root)).expanduser()
    if name == "digits":
        return read_digits(domain, folder, train=not test, download=download)
    path = _locate(name, folder, domain)
    found = read(path, options)
    if found.labels is None or (name == "imageclef" and len(set(found.labels)) < 2):
        lists = [p for p in _below(folder) if _plain(p.name) == f"{_plain(domain)}listtxt"]
        if lists:
            found = read(lists[0], replace(options, image_root=options.image_root or str(path)))
    classes = 0 if found.labels is None else len(set(found.labels))
    if classes != benchmark.classes:
        raise InputError(
            f"{found.name} has {classes} classes, but {benchmark.title} has {benchmark.classes}. "
            f"Check {setting('root')} and any list files, or get the data from {benchmark.home}."
        )
    if len(found) != benchmark.sizes[domain]:
        warn(
            f"{found.name} has {len(found):,} samples, but {benchmark.title} has "
            f"{benchmark.sizes[domain]:,}. Results will not compare with published ones."
        )
    return found


def _locate(name: str, root: Path, domain: str) -> Path:
    """The domain's folder or feature file, at most three levels below ``root``."""
    benchmark = get_benchmark(name)
    spellings = {_plain(domain), f"{_plain(domain)}10", f"{_plain(domain)}256"}
    matches = []
    for path in _below(root):
        features = path.suffix.lower() in (".npz", ".mat", ".pt")
        stem = re.split(r"_(?!world)", path.stem, flags=re.IGNORECASE)[0] if features else path.name
        if _plain(stem) in spellings and (features or path.is_dir()):
            matches.append(path)
    # Both releases of Office-31 have the same domain names, and may lie under one root.
    modern = [path for path in matches if "modernoffice" in _plain(str(path.resolve()))]
    if name == "office31_refurbished":
        if matches and not modern:
            warn(f"{matches[0]} is not inside Modern-Office-31. Check that it is refurbished.")
        matches = modern or matches
    elif name == "office31":
        if matches and matches == modern:
            warn(f"{matches[0]} is inside Modern-Office-31, so it is not the original Office-31.")
        matches = [path for path in matches if path not in modern] or matches
    if not matches:
        raise InputError(
            f"The domain '{domain}' of {benchmark.title} is not in {root}. Check "
            f"{setting('root')}, or "
            f"get the data from {benchmark.home}."
        )
    nearest = [path for path in matches if len(path.parts) == len(matches[0].parts)]
    if len(nearest) > 1:
        raise InputError(
            f"{listing(nearest)} could each be '{domain}'. Narrow down {setting('root')}."
        )
    return matches[0]


def _below(root: Path) -> Iterator[Path]:
    for pattern in ("*", "*/*", "*/*/*"):
        for path in sorted(root.glob(pattern)):
            if not any(part.startswith((".", "__")) for part in path.relative_to(root).parts):
                yield path


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
