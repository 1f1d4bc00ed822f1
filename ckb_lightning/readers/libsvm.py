"""Files in libsvm's sparse text format, whose lines are a label and then ``index:value`` pairs."""

import io
import re
from pathlib import Path

from ckb_lightning.core.errors import MULTI_LABEL_REMEDY, InputError, warn
from ckb_lightning.core.phrases import first_line
from ckb_lightning.readers.feature_files import FeatureArrays
from ckb_lightning.readers.options import ReadOptions

#: The suffixes of files that are always in this format.
SUFFIXES = (".libsvm", ".svm", ".svmlight")

#: Matches a whole line of the format, such as "-1 qid:7 3:0.5 12:1e-3 # a comment".
_DATA_LINE = re.compile(
    r"[-+.,\de]+"  # The label, or several with commas.
    r"(?: +qid:\d+)?"  # The number of a query, in data for ranking.
    r"(?:\s+\d+:[-+.\deE]+)+"  # The pairs.
    r"\s*(?:#.*)?"  # A comment.
)
#: Finds a line that starts with several labels, such as "2,5 1:0.3".
_MULTI_LABEL_LINE = re.compile(r"^[-+.\d]+,", re.MULTILINE)

#: The format is recognised from this many characters at the start of a file.
_SNIFFED_CHARACTERS = 20_000
#: Of the first line of data, at most this many characters are matched.
_SNIFFED_LINE_LENGTH = 200


def is_libsvm(text: str) -> bool:
    """Return whether a text is in libsvm's format, by its first line that has a colon."""
    for line in text[:_SNIFFED_CHARACTERS].split("\n"):
        if ":" not in line or line.startswith("#"):
            continue
        if len(line) > _SNIFFED_LINE_LENGTH:
            # Cut at a space, so that no half of a pair is left.
            line, _, _ = line[:_SNIFFED_LINE_LENGTH].rpartition(" ")
        return _DATA_LINE.fullmatch(line) is not None
    return False


def parse_libsvm(path: Path, text: str, options: ReadOptions) -> FeatureArrays:
    """Return a libsvm file's inputs as a sparse matrix, and its labels as floats.

    An index is its column's number from 0, so a file that counts from 1 has one empty column.

    Args:
        path: The file, for messages.
        text: Its content.
        options: Their ``width`` is the number of an existing model's input columns, to which the
            matrix is cut or padded with zeros. If it is None, the file's highest index decides.

    Raises:
        InputError: If the text is not in the format, or if a row has several labels.
    """
    from sklearn.datasets import load_svmlight_file

    if _MULTI_LABEL_LINE.search(text):
        raise InputError(f"{path} gives rows several labels. {MULTI_LABEL_REMEDY}")
    try:
        features, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{path} is not a libsvm file ({first_line(error)}). Write each row as its label, "
            "then index:value pairs in rising order."
        ) from error

    if options.width:  # The format has no count of columns, so files may differ in width.
        n_rows, width = features.shape
        if width > options.width:
            warn(
                f"{path} has indices from {options.width} up, which are ignored, as the model has "
                f"only {options.width} columns."
            )
        features.resize(n_rows, options.width)
    return FeatureArrays(features, labels)
