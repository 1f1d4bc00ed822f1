"""The benchmarks of domain adaptation that Luo and Ren (CVPR 2021) use, and how to read them.

A benchmark has several *domains*, which are data sets with the same classes. A user names a
benchmark, two of its domains, and the folder that it was downloaded to, which is its *root*.
Downloads differ in layout and spelling, so this file searches the root for each domain. It then
checks the numbers of classes and of samples, so that results compare with published ones. The
digits get neither step, as torchvision finds and reads them.

In messages, ``setting`` spells a name as the user would type it: as an argument or as a flag.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import did_you_mean, short_list
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.digits import read_digits
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions

#: The suffixes of *feature files*, which hold a domain as vectors in place of a folder of images.
_FEATURE_SUFFIXES = (".npz", ".mat", ".pt")
#: A domain is looked for up to three levels below the root, nearest first.
_SEARCH_PATTERNS = ("*", "*/*", "*/*/*")


@dataclass(frozen=True)
class Benchmark:
    """What a complete copy of a benchmark holds.

    Attributes:
        title: Its name in messages.
        classes: The number of classes in each domain.
        sizes: The number of samples in each domain, by the domain's name.
        provider: Where a user can get the data.
    """

    title: str
    classes: int
    sizes: dict[str, int]
    provider: str

    @property
    def tasks(self) -> list[tuple[str, str]]:
        """The transfer tasks: every ordered pair (source, target) of two different domains."""
        return list(permutations(self.sizes, 2))


_OFFICE31_SIZES = {"amazon": 2817, "dslr": 498, "webcam": 795}

BENCHMARKS = {
    "office31": Benchmark(
        title="Office-31",
        classes=31,
        sizes=_OFFICE31_SIZES,
        provider="the Domain Adaptation Project of Saenko et al., 2010",
    ),
    "office31_refurbished": Benchmark(
        title="Refurbished Office-31",
        classes=31,
        sizes=_OFFICE31_SIZES,
        provider="Modern-Office-31, from the Adaptiope project",
    ),
    "office_home": Benchmark(
        title="Office-Home",
        classes=65,
        sizes={"art": 2427, "clipart": 4365, "product": 4439, "real_world": 4357},
        provider="hemanthdv.org/OfficeHome-Dataset (non-commercial use)",
    ),
    "imageclef": Benchmark(
        title="ImageCLEF-DA",
        classes=12,
        sizes={"c": 600, "i": 600, "p": 600},
        provider="imageclef.org/2014/adaptation",
    ),
    "office10": Benchmark(
        title="Office-Caltech10",
        classes=10,
        sizes={"amazon": 958, "caltech": 1123, "dslr": 157, "webcam": 295},
        provider="the ten classes that Office-31 and Caltech-256 share (Gong et al., 2012)",
    ),
    "digits": Benchmark(
        title="Digits",
        classes=10,
        sizes={"mnist": 60000, "usps": 7291},
        provider="torchvision",
    ),
}


def read_domain(
    name: str, root: str | None, domain: str, options: ReadOptions, *, download: bool, test: bool
) -> Domain:
    """Read one domain of a benchmark, and warn if it has an unexpected number of samples.

    Args:
        name: The benchmark, as a key of ``BENCHMARKS``. The samples of "digits" are not counted.
        root: The folder that holds the benchmark. None is refused, with advice on where to get it.
        domain: The domain's name, or its first letter.
        options: How to read the domain's files.
        download: Whether torchvision may fetch the digits.
        test: Whether to read the test split of the digits. No other benchmark has one.

    Raises:
        InputError: If the domain is unknown or missing, or has the wrong number of classes.
    """
    benchmark = get_benchmark(name)
    domain = domain_name(name, domain)
    check_domain_present(name, root, domain)
    folder = Path(str(root)).expanduser()  # ``str`` is for the type checker: None was refused.
    if name == "digits":
        return read_digits(domain, folder, train=not test, download=download)

    path = _locate_domain(name, folder, domain)
    data = read(path, options)  # It infers the format. Subfolders of images give their classes.

    # Where the folders do not give the classes, a list of the images may. For ImageCLEF, a single
    # subfolder, which reads as one class, also counts as giving none.
    lacks_classes = data.labels is None or (name == "imageclef" and _count_classes(data) < 2)
    if lacks_classes:
        list_file = _find_list_file(folder, domain)
        if list_file is not None:
            # The list's images are looked up in the domain's folder, unless the user gave another.
            image_root = options.image_root or str(path)
            data = read(list_file, replace(options, image_root=image_root))

    _check_complete(data, benchmark, domain)
    return data


def get_benchmark(name: str) -> Benchmark:
    """Return the benchmark of that name, or raise an ``InputError`` that lists the names."""
    if name not in BENCHMARKS:
        raise InputError(
            f"There is no benchmark '{name}'{did_you_mean(name, BENCHMARKS)}. "
            f"Choose from {short_list(BENCHMARKS, limit=10)}."
        )
    return BENCHMARKS[name]


def domain_name(name: str, domain: str) -> str:
    """Return a domain's name as the benchmark ``name`` spells it.

    Case and punctuation are ignored, and the first letter is enough.

    Raises:
        InputError: If the benchmark has no such domain.

    Example:
        >>> domain_name("office_home", "Real World"), domain_name("office31", "A")
        ('real_world', 'amazon')
    """
    benchmark = get_benchmark(name)
    for candidate in benchmark.sizes:
        if _normalise(domain) in (_normalise(candidate), candidate[0]):
            return candidate
    raise InputError(
        f"{benchmark.title} has no domain '{domain}'. Choose from {short_list(benchmark.sizes)}, "
        f"and give the data's folder as {setting('root')}."
    )


def check_domain_present(name: str, root: str | None, domain: str) -> None:
    """Check that a domain of the benchmark ``name`` is in ``root``, without reading it.

    The files of the digits are checked only when they are read.

    Raises:
        InputError: If it is missing. The message says where to get the data.
    """
    benchmark = get_benchmark(name)
    if root is None:
        raise InputError(
            f"Set {setting('root')} to the folder of {benchmark.title}. Get it from "
            f"{benchmark.provider}."
        )
    if name != "digits":
        _locate_domain(name, Path(root).expanduser(), domain)


def _check_complete(data: Domain, benchmark: Benchmark, domain: str) -> None:
    """Refuse the wrong number of classes, and warn of the wrong number of samples."""
    n_classes = _count_classes(data)
    if n_classes != benchmark.classes:
        raise InputError(
            f"{data.name} has {n_classes} classes, but {benchmark.title} has {benchmark.classes}. "
            f"Check {setting('root')} and any list files, or get the data from "
            f"{benchmark.provider}."
        )
    if len(data) != benchmark.sizes[domain]:
        warn(
            f"{data.name} has {len(data):,} samples, but {benchmark.title} has "
            f"{benchmark.sizes[domain]:,}. Results will not compare with published ones."
        )


def _count_classes(data: Domain) -> int:
    if data.labels is None:
        return 0
    return len(set(data.labels))


def _locate_domain(name: str, root: Path, domain: str) -> Path:
    """Return the domain's folder or feature file that is the fewest levels below ``root``."""
    benchmark = get_benchmark(name)
    matches = [path for path in _walk(root) if _holds_domain(path, domain)]
    if not matches:
        raise InputError(
            f"The domain '{domain}' of {benchmark.title} is not in {root}. Check "
            f"{setting('root')}, or get the data from {benchmark.provider}."
        )

    # Both releases of Office-31 have the same domain names, and may lie under one root.
    if name == "office31_refurbished":
        matches = _prefer_refurbished_office31(matches)
    elif name == "office31":
        matches = _prefer_original_office31(matches)

    min_depth = len(matches[0].parts)  # ``_walk`` yields the nearest first.
    nearest = [path for path in matches if len(path.parts) == min_depth]
    if len(nearest) > 1:
        raise InputError(
            f"{short_list(nearest)} could each be '{domain}'. Narrow down {setting('root')}."
        )
    return nearest[0]


def _holds_domain(path: Path, domain: str) -> bool:
    """Return whether a path is a folder or a feature file that is named after the domain."""
    name = _normalise(domain)
    spellings = {name, f"{name}10", f"{name}256"}  # As in caltech10 and caltech256.
    if path.suffix.lower() in _FEATURE_SUFFIXES:
        # The domain is the file's name up to its first underscore, as in amazon_fc6.mat. The
        # underscore within real_world does not count.
        prefix = re.split(r"_(?!world)", path.stem, flags=re.IGNORECASE)[0]
        return _normalise(prefix) in spellings
    return _normalise(path.name) in spellings and path.is_dir()


def _prefer_refurbished_office31(matches: list[Path]) -> list[Path]:
    """Return the matches inside Modern-Office-31, or else all of them with a warning."""
    refurbished = [path for path in matches if _is_in_modern_office31(path)]
    if refurbished:
        return refurbished
    warn(f"{matches[0]} is not inside Modern-Office-31. Check that it is refurbished.")
    return matches


def _prefer_original_office31(matches: list[Path]) -> list[Path]:
    """Return the matches outside Modern-Office-31, or else all of them with a warning."""
    original = [path for path in matches if not _is_in_modern_office31(path)]
    if original:
        return original
    warn(f"{matches[0]} is inside Modern-Office-31, so it is not the original Office-31.")
    return matches


def _is_in_modern_office31(path: Path) -> bool:
    """Return whether a path is in Modern-Office-31, the download with the refurbished release."""
    return "modernoffice" in _normalise(str(path.resolve()))


def _find_list_file(root: Path, domain: str) -> Path | None:
    """Return the nearest list of the domain's images and labels, such as ``cList.txt``."""
    list_name = f"{_normalise(domain)}listtxt"
    for path in _walk(root):
        if _normalise(path.name) == list_name:
            return path
    return None


def _walk(root: Path) -> Iterator[Path]:
    """Yield the paths below ``root``, nearest first, except hidden ones such as ``__MACOSX``."""
    for pattern in _SEARCH_PATTERNS:
        for path in sorted(root.glob(pattern)):
            parts = path.relative_to(root).parts
            is_hidden = any(part.startswith((".", "__")) for part in parts)
            if not is_hidden:
                yield path


def _normalise(name: str) -> str:
    """Return only a name's letters and digits, in lower case."""
    return re.sub(r"[^a-z0-9]", "", name.lower())
