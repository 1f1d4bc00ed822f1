"""The Markdown tables in which every benchmark prints its results, ready for the manual."""

from collections.abc import Iterable, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose first column is aligned left, and whose others are aligned right.

    Each row is printed as soon as it arrives, so a generator of slow rows shows its progress.
    """
    alignments = ["---"] + ["---:"] * (len(header) - 1)
    print(_format_row(header))
    print(_format_row(alignments))
    for row in rows:
        print(_format_row(row), flush=True)
    print()


def _format_row(cells: Iterable[object]) -> str:
    joined = " | ".join(map(str, cells))
    return f"| {joined} |"
