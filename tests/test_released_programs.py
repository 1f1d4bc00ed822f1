"""Programs that follow a release's manual keep working. Never edit the files in ``released``."""

import ast
import inspect
import json
import logging
from importlib import import_module
from operator import attrgetter

import matplotlib
import pytest

from tests import surface
from tests.examples import examples, run_examples, write_inputs
from tests.helpers import ROOT

RELEASED = ROOT / "tests/released"
PINNED = {x.parent.name: json.loads(x.read_text()) for x in RELEASED.glob("*/surface.json")}
#: The changelog has the upgrade step for each of these.
CHANGED = {"DomainOutput": {"clean"}}


#: An example that the manual still has is run there.
CURRENT = {
    block for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) for block in examples(page)
}
PAGES = [x for x in sorted(RELEASED.glob("*/examples/*")) if not set(examples(x)) <= CURRENT]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parts[-3]}-{page.name}")
def test_examples_still_run(page, vectors, images, monkeypatch):
    matplotlib.use("agg")
    logger = logging.getLogger("lightning.pytorch")
    monkeypatch.setattr(logger, "level", logger.level)
    write_inputs(vectors, images)
    assert run_examples(page, monkeypatch)


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_every_name_in_the_reference_takes_its_arguments(release):
    for place, signature in PINNED[release]["reference"].items():
        module, name = place.split(":")
        module = "ckb_lightning.runs.run" if name.startswith("Run") else module
        module = "ckb_lightning.modules.predictions" if name == "Predictions" else module
        value = attrgetter(name)(import_module(module))
        if signature is None or "*args" in signature:
            continue
        old = ast.parse(f"def f{signature.replace('<factory>', '0')}: pass").body[0].args
        now = inspect.signature(value).parameters
        gone = CHANGED.get(name, set())
        positional = [argument.arg for argument in old.args if argument.arg not in gone]
        assert [x for x in now if x != "self"][: len(positional)] == positional, name
        if not any(x.kind == x.VAR_KEYWORD for x in now.values()):
            assert {argument.arg for argument in old.kwonlyargs} <= now.keys(), name


@pytest.mark.parametrize(
    "command", sorted({x for release in PINNED.values() for x in release["flags"]})
)
def test_no_flag_is_gone(command):
    pinned = {flag for release in PINNED.values() for flag in release["flags"].get(command, ())}
    assert pinned <= set(surface.flags(*command.split()))


def test_no_config_is_gone():
    pinned = {name for release in PINNED.values() for name in release["configs"]}
    assert pinned <= set(surface.configs())
