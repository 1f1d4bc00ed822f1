"""The target accuracies that the CKB paper reports, which a benchmark's table shows beside ours.

They are in %, from Luo and Ren (CVPR 2021). Those for Refurbished Office-31 are from the paper's
supplement, and the rest are from secondary summaries of the paper.
"""

from typing import NamedTuple


class PublishedTable(NamedTuple):
    """The published accuracies on one benchmark.

    Attributes:
        columns: The name of each task as "source → target", or "mean" for the mean of all tasks.
        accuracies: Each method's accuracy in %, with one figure for each column. A method goes by
            the name of its config in ``configs/method``.
    """

    columns: list[str]
    accuracies: dict[str, list[float]]


_REFURBISHED_OFFICE31 = PublishedTable(
    columns=[
        "amazon → dslr",
        "amazon → webcam",
        "dslr → amazon",
        "dslr → webcam",
        "webcam → amazon",
        "webcam → dslr",
        "mean",
    ],
    accuracies={
        "source_only": [79.2, 76.8, 73.5, 96.3, 74.1, 99.1, 83.2],
        "rsda_dann": [90.9, 91.8, 87.3, 98.8, 90.5, 99.9, 93.2],
        "rsda": [93.2, 92.2, 91.7, 99.1, 93.0, 100.0, 94.9],
        "symnets": [92.4, 91.0, 90.6, 98.0, 89.2, 99.8, 93.5],
        "can": [94.4, 92.8, 92.3, 98.5, 90.9, 99.7, 94.8],
        "ckb": [93.0, 92.3, 88.9, 99.3, 86.2, 100.0, 93.3],
        "ckb_mmd": [92.8, 91.8, 88.9, 99.3, 86.0, 100.0, 93.1],
    },
)

#: The published table of each benchmark. The original Office-31 borrows the refurbished one's.
PUBLISHED_TABLES = {
    "office31_refurbished": _REFURBISHED_OFFICE31,
    "office31": _REFURBISHED_OFFICE31,
    "office_home": PublishedTable(["mean"], {"ckb": [68.5], "ckb_mmd": [68.7]}),
    "imageclef": PublishedTable(["mean"], {"ckb": [90.2], "ckb_mmd": [89.7]}),
    "office10": PublishedTable(["mean"], {"ckb": [91.8], "ckb_mmd": [91.9]}),
    "digits": PublishedTable(
        ["mnist → usps", "usps → mnist"], {"ckb": [96.3, 96.6], "ckb_mmd": [96.6, 96.3]}
    ),
}
