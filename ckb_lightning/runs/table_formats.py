"""Writing a table of text as Markdown or as LaTeX. No character of a cell is taken for markup."""

import re
from dataclasses import dataclass

#: The characters that Markdown would act on. An underscore within a word is not among them.
_MARKDOWN_SPECIALS = r"[\\`*|<>&$~]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])"
#: How LaTeX spells its own special characters, and the symbols that the tables use.
_LATEX_SPELLINGS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, it would open an argument of the line break before it.
    "*": "{*}",
    "→": r"$\to$",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "ε": r"$\varepsilon$",
}


@dataclass(frozen=True)
class Table:
    """A table whose first column names its rows, and whose other columns hold figures."""

    header: list[str]
    rows: list[list[str]]
    caption: str

    def as_markdown(self) -> str:
        """Return the table, with its caption as a paragraph below it."""
        header, *rows = [map(_escape_markdown, cells) for cells in [self.header, *self.rows]]
        alignments = ["---"] + ["---:"] * (len(self.header) - 1)
        lines = [f"| {' | '.join(cells)} |" for cells in [header, alignments, *rows]]
        return "\n".join([*lines, "", _escape_markdown(self.caption), ""])

    def as_latex(self) -> str:
        """Return a ``table`` environment, which needs the package booktabs."""
        header, *rows = [_latex_row(cells) for cells in [self.header, *self.rows]]
        alignments = "l" + "r" * (len(self.header) - 1)
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_escape_latex(self.caption)}}}",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join([*lines, ""])


def _escape_markdown(text: str) -> str:
    return re.sub(_MARKDOWN_SPECIALS, r"\\\g<0>", _on_one_line(text))


def _latex_row(cells: list[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_latex(text: str) -> str:
    escaped = _on_one_line(text).translate(str.maketrans(_LATEX_SPELLINGS))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped)  # A number's sign is no hyphen.


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
