"""The manual's examples give what it shows, and it explains every issue and logged key."""

import re
import shutil

import pytest
from lightning.pytorch.loggers import WandbLogger

from ckb_lightning.evaluation.drift import _ADVICE
from tests.examples import (
    check_output,
    examples,
    page_parameter,
    run_examples,
    shows_output,
    write_inputs,
)
from tests.helpers import PAPER, ROOT, fit_command

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
FIRST = ROOT / "docs/start-table.md"


@pytest.fixture(scope="module")
def first_table(tmp_path_factory):
    """Run and check ``start-table.md``, and return the folder that other pages continue from."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("first_table")
        patch.chdir(folder)
        assert run_examples(FIRST, patch)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page_parameter(page) for page in PAGES if examples(page) and page != FIRST],
    ids=lambda page: page.name,
)
def test_examples_run(page, vectors, images, monkeypatch, request):
    if shows_output(page):
        shutil.copytree(request.getfixturevalue("first_table"), ".", dirs_exist_ok=True)
    if not shows_output(page) or page.name == "README.md":
        write_inputs(vectors, images)
    assert run_examples(page, monkeypatch)


def test_other_output_than_a_page_shows_is_noticed():
    check_output("accuracy   80%, ... on 1,000 rows\n...", "  accuracy 78%, or so, on 1,024 rows")
    for printed in (
        "accuracy 70% on 1,000 rows",
        "accuracy 80% on 500 rows",
        "error 80% on 1,000 rows",
    ):
        with pytest.raises(AssertionError):
            check_output("accuracy 80% on 1,000 rows", printed)


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_outside_the_site_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_every_issue_code_has_a_section_in_the_manual():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "ckb_lightning").rglob("*.py"))
    used = {*re.findall(r'Issue(?:Entry)?\(\s*(?:code=)?"(\w+)"', source), *_ADVICE}
    page = (ROOT / "docs/issues.md").read_text("utf-8")
    assert used == set(re.findall(r"^### `(\w+)`", page, re.M))


@pytest.mark.slow
def test_every_key_that_a_fit_sends_to_wandb_is_explained(vector_files, monkeypatch):
    logged = set()
    log = WandbLogger.log_metrics

    def recording_log(logger, metrics, step=None):
        logged.update(metrics)
        log(logger, metrics, step)

    monkeypatch.setattr(WandbLogger, "log_metrics", recording_log)
    fit_command(*vector_files, *PAPER, "--config", "wandb", steps=20)

    section = (ROOT / "docs/research.md").read_text("utf-8").partition("## What is logged")[2]
    first_cells = "".join(re.findall(r"^\| (.*?) \|", section, re.M))
    keys = re.findall(r"`(.*?)`", first_cells)
    patterns = [re.sub(r"\*|NAME", ".+", key) for key in keys]
    explained = "|".join(patterns).replace("TERM", "(entropy|ckb|label_mmd)")
    assert {"val/loss", "val/distance", "train/ckb"} <= logged
    assert [key for key in logged if not re.fullmatch(explained, key)] == []
