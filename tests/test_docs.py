"""The manual's examples run, its links lead somewhere, and its reference is up to date."""

import re
import runpy

import pytest

from tests.examples import examples, run_examples, write_inputs
from tests.helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, vectors, images, monkeypatch):
    write_inputs(vectors, images)
    assert run_examples(page, monkeypatch)


def test_the_api_reference_is_that_of_the_docstrings():
    written = runpy.run_path(str(ROOT / "docs/make_api.py"))["reference"]()
    assert written == (ROOT / "docs/api.md").read_text("utf-8"), "Run 'make docs'."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
