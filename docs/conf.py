"""Sphinx's settings for the manual's site, which ``make docs`` builds.

The pages are plain Markdown that GitHub also renders, so their navigation is kept here. The site
works from files with no network: its search index is a script, and its formulas are MathML.
"""

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

#: The pages that follow ``index.md``, by their caption. A page that is left out fails the build.
NAVIGATION = {
    "The paper's module": ["module", "research", "choosing", "gpus", "paper"],
    "Your own model": ["own-network"],
    "Your own files": [
        "start-table",
        "start-images",
        "data",
        "own-tables",
        "trust",
        "labels",
        "rare",
        "regression",
        "beyond",
        "deploy",
        "monitor",
        "python",
        "method",
    ],
    "Reference": ["usage", "issues", "files", "api"],
    "Evidence": ["results", "performance", "tested"],
}

project = "ckb-lightning"
extensions = ["myst_parser"]
highlight_language = "text"
smartquotes = False  # They would turn the two hyphens of a flag into a dash.

myst_heading_anchors = 6
myst_enable_extensions = ["dollarmath"]
# As on GitHub, "from $5 to $10" is no formula.
myst_dmath_allow_space = False
myst_dmath_allow_digits = False

html_theme = "furo"
html_title = project
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"
html_copy_source = False
html_show_copyright = False
html_use_index = False
html_show_search_summary = False  # It fetches each page, which a browser refuses to do from files.

logger = logging.getLogger(__name__)


def setup(app: Sphinx) -> None:
    """Register this file's additions with Sphinx."""
    app.connect("source-read", add_navigation)
    app.connect("doctree-read", add_api_names_to_search)
    app.connect("doctree-read", mark_tables_of_figures)
    app.add_html_math_renderer("mathml", (write_formula, None), (write_formula, None))


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Append ``NAVIGATION`` to the text of the first page, as hidden tables of contents."""
    if page != "index":
        return
    source[0] += hidden_toctree(["Overview <self>"])
    for caption, pages in NAVIGATION.items():
        source[0] += hidden_toctree([f":caption: {caption}", "", *pages])


def hidden_toctree(lines: list[str]) -> str:
    """Return MyST's directive for a table of contents that only the sidebar shows."""
    return "\n".join(["", "", "```{toctree}", ":hidden:", *lines, "```", ""])


def add_api_names_to_search(app: Sphinx, document: nodes.document) -> None:
    """Register the reference's entries, so that a search for a part of a name leads to its own."""
    if app.env.docname != "api":
        return
    python = app.env.domains.python_domain
    for section in document.findall(nodes.section):
        if section.parent is not document:
            name = section[0].astext()
            python.note_object(name, "entry", section["ids"][0])


def mark_tables_of_figures(app: Sphinx, document: nodes.document) -> None:
    """Give the class ``figures`` to each table that has a column aligned to the right."""
    for table in document.findall(nodes.table):
        if any("text-right" in cell["classes"] for cell in table.findall(nodes.entry)):
            table["classes"].append("figures")


def write_formula(writer: HTML5Translator, formula: nodes.math | nodes.math_block) -> None:
    """Write a formula's TeX as MathML. TeX that cannot be read fails the build."""
    if "`" in formula.astext():
        logger.warning(r"A formula runs into code. Write a lone dollar as \$.", location=formula)

    is_block = isinstance(formula, nodes.math_block)
    converter = LatexToMathML(fancy_error=False)
    try:
        mathml = converter.convert_with_local_state(formula.astext(), displaystyle=is_block)
    except LatexError as error:
        logger.warning("The formula cannot be typeset: %s", error, location=formula)
        raise nodes.SkipNode from error

    if is_block:
        mathml = f'<div class="formula">{mathml}</div>'
    writer.body.append(mathml)
    raise nodes.SkipNode
