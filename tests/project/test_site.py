"""The manual's reference is complete, and its site works in a browser, from files and offline."""

import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

from tests import surface
from tests.browser import needs_chromium
from tests.helpers import RELEASED, ROOT

DOCS = ROOT / "docs"
PAGES = sorted(path.stem for path in DOCS.glob("*.md"))
DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 390, "height": 800}

#: This script gives the first words of each element that a selector finds and that is too narrow.
OVERFLOWING = """selector => [...document.querySelectorAll(selector)]
  .filter(element => element.scrollWidth > element.clientWidth + 1)
  .map(element => element.innerText.slice(0, 40))"""


def build_site(root):
    """Build ``root/docs`` into ``root/build/site`` with the arguments that ``make docs`` gives."""
    arguments = re.search(r"sphinx-build (.*)", (ROOT / "Makefile").read_text("utf-8"))[1]
    command = [sys.executable, "-m", "sphinx", *arguments.split()]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def build_stubs(root, **texts):
    """Build a site whose pages have only a title, and any text that is given by a page's name."""
    (root / "docs").mkdir()
    for name in ("conf.py", "site.css"):
        shutil.copy(DOCS / name, root / "docs")
    for name in {*PAGES, *texts}:
        (root / f"docs/{name}.md").write_text(f"# Title\n\n{texts.get(name, '')}\n")
    return build_site(root)


def article(path):
    """Return a built page without its navigation."""
    return BeautifulSoup(path.read_text("utf-8"), "html.parser").article


def names_under(section, label):
    """Return the names in the list that follows a label, in one entry of the built reference."""
    for paragraph in section.find_all("p", recursive=False):
        if paragraph.text == label:
            return [item.code.text for item in paragraph.find_next_sibling().find_all("li")]
    return []


def search(page, site, query):
    """Type a query on the first page, and return the links to its results."""
    page.goto((site / "index.html").as_uri())
    page.get_by_placeholder("Search").fill(query)
    page.keyboard.press("Enter")
    expect(page.locator(".search-summary")).to_contain_text("Search finished")
    return page.locator("ul.search a")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Build a copy of the manual, and return its root folder and the finished process."""
    root = tmp_path_factory.mktemp("site")
    shutil.copytree(DOCS, root / "docs")
    return root, build_site(root)


@pytest.fixture(scope="module")
def site(build):
    """Return the folder of the built site, which is written even if a link is broken."""
    root, _ = build
    return root / "build/site"


@pytest.fixture(scope="module")
def entries(site):
    """Return each entry of the built reference by its name."""
    headings = article(site / "api.html").select("h3, h4")
    return {heading.text.removesuffix("¶"): heading.parent for heading in headings}


@pytest.fixture(scope="module")
def make_api():
    """Return the names in ``make_api.py``."""
    return runpy.run_path(str(DOCS / "make_api.py"))


@pytest.mark.full_training
def test_the_api_reference_is_that_of_the_docstrings(make_api):
    assert make_api["reference"]() == (DOCS / "api.md").read_text("utf-8"), "Run 'make docs'."


@pytest.mark.parametrize(
    ("formula", "tex"),
    [
        ("‖K_ts‖_* / √(n (m + 1))", r"\Vert K_{ts}\Vert_\ast / \sqrt{n (m + 1)}"),
        ("tr[Cᵀ G⁻¹]", r"\mathop{\mathrm{tr}}[C^\top G^{-1}]"),
        (r"\frac{a}{b} \text{rows}", r"\frac{a}{b} \text{rows}"),
    ],
)
def test_a_docstrings_formula_becomes_tex(make_api, formula, tex):
    assert make_api["as_tex"](formula) == tex


def test_signatures_are_read_in_the_form_that_releases_pin():
    pinned = json.loads((RELEASED / "0.3.0/surface.json").read_text())["reference"]
    current = surface.reference()
    for name in (":GaussianKernel", ":InputError", ":Run.fit", ".comparison:compare"):
        assert current[f"ckb_lightning{name}"] == pinned[f"ckb_lightning{name}"]


@pytest.mark.slow
def test_the_site_builds_with_no_broken_link(build):
    _, result = build
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_each_fault_in_a_page_fails_the_build(tmp_path):
    faults = r"[a](no-page.md) [b](data.md#no-section) [c](#not-here) $\nocommand$ $5 `$a`"
    result = build_stubs(tmp_path, usage=faults, unlisted="")
    assert result.returncode != 0
    for fault in ("no-page", "no-section", "not-here", "nocommand", "into code", "unlisted.md"):
        assert fault in result.stderr


@pytest.mark.slow
def test_prices_code_and_flags_stay_text(tmp_path):
    result = build_stubs(tmp_path, usage="Take $x$, `$a$` and --flag, from $5 to $10.")
    assert result.returncode == 0, result.stderr
    paragraph = article(tmp_path / "build/site/usage.html").p
    assert paragraph.text == "Take x, $a$ and --flag, from $5 to $10."
    assert [formula.text for formula in paragraph("math")] == ["x"]


@pytest.mark.slow
def test_no_page_shows_raw_tex(site):
    for name in PAGES:
        text = article(site / f"{name}.html")
        for code in text.select("code, pre"):
            code.decompose()
        assert not re.findall(r"\$\S[^$\n]*\S\$|\$\$|\\[A-Za-z]{2,}|[_^]\{", text.text), name


@pytest.mark.slow
def test_arguments_and_attributes_have_their_own_labels(entries):
    classifier = entries["AdaptiveClassifier"]
    arguments = names_under(classifier, "Arguments")
    attributes = names_under(classifier, "Attributes")
    assert "learners" in arguments
    assert "classes_" in attributes
    assert not set(arguments) & set(attributes)


@pytest.mark.slow
def test_every_list_in_an_entry_has_a_label(entries):
    for name, section in entries.items():
        for items in section.find_all("ul", recursive=False):
            assert items.find_previous_sibling().text in ("Arguments", "Attributes", "Raises"), name


@pytest.mark.slow
def test_every_argument_of_a_class_or_function_is_explained(entries):
    for place, signature in surface.reference().items():
        name = place.partition(":")[2]
        # A short method explains its arguments in a sentence.
        if signature is None or "." in name:
            continue
        section = entries[name]
        explained = names_under(section, "Arguments") or names_under(section, "Attributes")
        arguments = re.findall(r"(?:^\(|, )\**([A-Za-z]\w*)", signature)
        assert set(arguments) <= set(explained), name


@needs_chromium
@pytest.mark.slow
def test_a_search_for_a_word_leads_to_its_page(page, site):
    search(page, site, "libomp").first.click()
    expect(page.locator("article .highlighted").first).to_have_text("libomp")


@needs_chromium
@pytest.mark.slow
def test_a_search_for_a_method_leads_to_its_entry(page, site):
    search(page, site, "predict_interval").first.click()
    heading = page.get_by_role("heading", name="AdaptiveRegressor.predict_interval")
    expect(heading).to_be_in_viewport()


@needs_chromium
@pytest.mark.slow
@pytest.mark.parametrize("section", ["paper.html#the-distance", "api.html#kernel_bures"])
def test_formulas_are_typeset(page, site, section):
    page.goto(f"{site.as_uri()}/{section}")
    formula = page.locator("section:target, section:has(> :target)").locator("math[display=block]")
    expect(formula.first.locator("msqrt")).to_be_in_viewport()
    base, subscript = formula.first.locator("msub").first.locator("> *").all()
    assert subscript.bounding_box()["height"] < base.bounding_box()["height"]


@needs_chromium
@pytest.mark.slow
def test_every_page_fits_a_desktop_and_a_phone(page, site):
    always_fit = "html, .highlight-py pre, .table-wrapper:not(:has(.text-right))"
    for name in PAGES:
        page.set_viewport_size(DESKTOP)
        page.goto((site / f"{name}.html").as_uri())
        assert page.evaluate(OVERFLOWING, f"{always_fit}, .table-wrapper, .formula") == [], name
        page.set_viewport_size(PHONE)
        assert page.evaluate(OVERFLOWING, always_fit) == [], name
