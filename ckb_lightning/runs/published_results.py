"""The target accuracies that the CKB paper reports, which a benchmark's table shows beside ours.

They are in %, from Luo and Ren (CVPR 2021). Those for Refurbished Office-31 are from the paper's
supplement. The rest are second-hand, from summaries of the paper such as the tables of the
repository MaXuSun/DA_and_DG.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from statistics import fmean


@dataclass(frozen=True)
class PublishedResults:
    """The published accuracies on one benchmark. A method goes by its name in ``configs/method``.

    Attributes:
        tasks: The name of each task, as "source → target".
        accuracies: Each method's accuracy on each of those tasks.
        setting: What the figures were measured with, to follow "The published figures are for".
        means: The mean over all tasks, of each method that has no figure for each task.
    """

    tasks: list[str]
    accuracies: dict[str, list[float]]
    setting: str
    means: dict[str, float] = field(default_factory=dict)

    def rows(self, tasks: Sequence[str], has_mean: bool) -> list[list[str]]:
        """Return each method's row for a table of these tasks, which may end in their mean."""
        rows = []
        for method, accuracies in self.accuracies.items():
            by_task = dict(zip(self.tasks, accuracies, strict=True))
            cells = [str(by_task.get(task, "")) for task in tasks]
            if has_mean and all(cells):
                cells.append(f"{fmean(by_task[task] for task in tasks):.1f}")
            elif has_mean:  # The paper lacks one of the tasks, so its mean would not compare.
                cells.append("")
            rows.append([f"{method}, published", *cells])
        return rows

    def caption(self) -> str:
        """Return the sentences that say what the published figures are."""
        text = f"The published figures are for {self.setting}."
        if self.means:
            means = " and ".join(f"{mean} for {method}" for method, mean in self.means.items())
            text += f" Over all {len(self.tasks)} tasks, the paper has {means}."
        return text


def _all_tasks(*domains: str) -> list[str]:
    """Return every task between some domains, source by source."""
    return [f"{source} → {target}" for source, target in permutations(domains, 2)]


_REFURBISHED_OFFICE31 = PublishedResults(
    tasks=_all_tasks("amazon", "dslr", "webcam"),
    accuracies={
        "source_only": [79.2, 76.8, 73.5, 96.3, 74.1, 99.1],
        "rsda_dann": [90.9, 91.8, 87.3, 98.8, 90.5, 99.9],
        "rsda": [93.2, 92.2, 91.7, 99.1, 93.0, 100.0],
        "symnets": [92.4, 91.0, 90.6, 98.0, 89.2, 99.8],
        "can": [94.4, 92.8, 92.3, 98.5, 90.9, 99.7],
        "ckb": [93.0, 92.3, 88.9, 99.3, 86.2, 100.0],
        "ckb_mmd": [92.8, 91.8, 88.9, 99.3, 86.0, 100.0],
    },
    setting="a fine-tuned ResNet-50",
)

#: The published results of each benchmark. The original Office-31 borrows the refurbished one's.
PUBLISHED_RESULTS = {
    "office31_refurbished": _REFURBISHED_OFFICE31,
    "office31": replace(
        _REFURBISHED_OFFICE31,
        setting="a fine-tuned ResNet-50 on Refurbished Office-31, whose Amazon images are cleaner",
    ),
    "office_home": PublishedResults(
        tasks=_all_tasks("art", "clipart", "product", "real_world"),
        accuracies={
            "ckb_mmd": [54.2, 74.1, 77.5, 64.6, 72.2, 71.0, 64.5, 53.4, 78.7, 72.6, 58.4, 82.8]
        },
        setting="a fine-tuned ResNet-50",
        means={"ckb": 68.5, "ckb_mmd": 68.7},
    ),
    "imageclef": PublishedResults(
        tasks=_all_tasks("c", "i", "p"),
        accuracies={"ckb_mmd": [92.2, 79.9, 96.5, 80.7, 96.7, 92.2]},
        setting="a fine-tuned ResNet-50",
        means={"ckb": 90.2, "ckb_mmd": 89.7},
    ),
    "office10": PublishedResults(
        tasks=_all_tasks("amazon", "caltech", "dslr", "webcam"),
        accuracies={
            "ckb_mmd": [87.5, 93.0, 89.8, 93.3, 91.7, 92.9, 92.3, 83.4, 99.7, 92.8, 85.8, 100.0]
        },
        setting="a fine-tuned backbone, which in the authors' code is AlexNet",
        means={"ckb": 91.8, "ckb_mmd": 91.9},
    ),
    "digits": PublishedResults(
        tasks=_all_tasks("mnist", "usps"),
        accuracies={"ckb": [96.3, 96.6], "ckb_mmd": [96.6, 96.3]},
        setting="a LeNet",
    ),
}
